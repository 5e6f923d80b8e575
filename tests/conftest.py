import importlib
import importlib.util

import pytest
import torch

from tests.helpers.instruction_sets import using_isa
from torch_tfops._core import native

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
# The first torch on which an optional package fails to import.
KNOWN_NOT_TO_IMPORT = {"torch_geometric": "2.16"}  # it calls torch.jit.script
# Parts of test ids: the call paths, patches, loops, compilation and stored files.
ESSENTIAL = [
    "test_any_argument_gives",
    "test_gradients_have_the_bits",
    "test_the_accelerator_runs",
    "some-call_paths",
    "test_patches.py",
    "test_recycling.py",
    "test_loops_compile.py",
    "test_compile.py",
    "test_releases.py",
]

# Convolutions on a GPU must keep float32's precision, and repeat their gradients for gradcheck.
torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic = False, True
# An op with no vmap rule must fail, and not pass by looping.
torch._C._functorch._set_vmap_fallback_enabled(False)
# In a CUDA build of torch 2.14, a fake mode pretends to have a GPU. If the first backward pass came
# after one, autograd would start a thread for it, and then refuse to run in a forked worker.
torch.ones((), requires_grad=True).backward()


def _skip_without_torchscript(*args, **kwargs):
    pytest.skip("this torch has no TorchScript")


def _import_or_skip(name):
    """Unlike pytest's own, this fails for a package that is installed but cannot be imported."""
    package = name.partition(".")[0]
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} is not installed", allow_module_level=True)
    if torch.__version__ >= KNOWN_NOT_TO_IMPORT.get(package, "3"):
        pytest.skip(f"{package} is known not to import on this torch", allow_module_level=True)
    return importlib.import_module(name)


pytest.importorskip = _import_or_skip
if not hasattr(torch.jit, "script"):  # torch 2.16 removed these
    torch.jit.script = torch.jit.trace = _skip_without_torchscript


def is_essential(test):
    # That one takes a minute, and tests our own code more than torch's.
    return any(name in test for name in ESSENTIAL) and "test_without_its_target" not in test


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run tests marked exhaustive")
    parser.addoption("--brief", action="store_true", help="of the table, only representative ops")
    parser.addoption("--essential", action="store_true", help="only what a torch upgrade may break")


def pytest_collection_modifyitems(config, items):
    def is_left_out(item):
        if item.get_closest_marker("exhaustive") and not config.getoption("exhaustive"):
            return True
        if config.getoption("essential") and not is_essential(item.nodeid):
            return True
        info = item.callspec.params.get("info") if hasattr(item, "callspec") else None
        is_brief = config.getoption("brief") or config.getoption("essential")
        return is_brief and not getattr(info, "representative", True)

    config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
    items[:] = [item for item in items if not is_left_out(item)]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(params=[*(native.ISAS or ["cpu"]), *DEVICES[1:]])
def kernel_device(request):
    """A device for each build of the kernels: the CPU once per instruction set, and CUDA."""
    if request.param in native.ISAS:
        with using_isa(request.param):
            yield "cpu"
    else:
        yield request.param


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
