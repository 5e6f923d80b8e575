import importlib.util
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(params=sorted(path.name for path in ROOT.glob("csrc/cuda/*") if path.is_dir()))
def family(request):
    return request.param


@pytest.fixture(scope="session")
def build_script():
    """setup.py as a module, so that tests compile what a real build does, with its flags."""
    spec = importlib.util.spec_from_file_location("setup", ROOT / "setup.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
