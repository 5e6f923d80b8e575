"""Names and compiles the accelerator. setup.py runs this too, so it imports nothing of ours."""

import os
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from hashlib import sha256
from pathlib import Path

import torch

FOLDER = Path(__file__).resolve().parent


def digest(value: object) -> str:
    return sha256(repr(value).encode()).hexdigest()[:12]


def file_name() -> str:
    """Differs with the build of torch, the Python and the sources, so no other one is loaded."""
    torch_build = torch.__version__, torch.version.git_version, torch.compiled_with_cxx11_abi()
    sources = [path.read_bytes() for path in sorted([*FOLDER.glob("*.h"), *FOLDER.glob("*.cpp")])]
    versions = torch_build, sysconfig.get_config_var("SOABI")
    return f"accelerator-{digest(versions)}-{digest(sources)}.so"


def compile_command() -> list[str]:
    """It lacks only `-o`. Raises FileNotFoundError without a compiler or Python's headers."""
    name, *options = shlex.split(os.environ.get("CXX") or "c++")
    if (compiler := shutil.which(name)) is None:
        raise FileNotFoundError(f"there is no C++ compiler named {name}; install one, or set CXX")
    root, python = Path(torch.__file__).parent, Path(sysconfig.get_path("include"))
    if not (python / "Python.h").exists():
        raise FileNotFoundError(f"Python's headers are not in {python}; install python3-dev")
    headers = root / "include", root / "include/torch/csrc/api/include", python
    return [
        *(compiler, *options),
        *("-std=c++20", "-O2", "-DNDEBUG", "-Wall", "-shared", "-fPIC", "-fvisibility=hidden"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-isystem{path}" for path in headers),
        *shlex.split(os.environ.get("CXXFLAGS", "")),
        str(FOLDER / "module.cpp"),
        *(f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"),
        *shlex.split(os.environ.get("LDFLAGS", "")),
    ]


def build(folder: Path) -> None:
    target = folder / file_name()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:  # no process may load half a file
        subprocess.run([*compile_command(), "-o", f"{scratch}/built"], check=True)
        os.chmod(f"{scratch}/built", 0o755)
        for stale in folder.glob(target.name.rpartition("-")[0] + "-*.so"):  # of other sources
            stale.unlink()
        os.replace(f"{scratch}/built", target)
