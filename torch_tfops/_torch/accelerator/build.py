"""Names and compiles the accelerator. setup.py runs this too, so it imports nothing of ours."""

import os
import shlex
import subprocess
import sysconfig
import tempfile
from hashlib import sha256
from pathlib import Path

import torch

FOLDER = Path(__file__).resolve().parent


def file_name() -> str:
    """Differs with the build of torch, the Python and the sources, so no other one is loaded."""
    torch_build = torch.__version__, torch.version.git_version, torch.compiled_with_cxx11_abi()
    versions = repr((torch_build, sysconfig.get_config_var("SOABI"))).encode()
    sources = b"".join(map(Path.read_bytes, sorted([*FOLDER.glob("*.h"), *FOLDER.glob("*.cpp")])))
    return "accelerator-{}-{}.so".format(*(sha256(x).hexdigest()[:12] for x in (versions, sources)))


def build(folder: Path = FOLDER) -> None:
    target, root = folder / file_name(), Path(torch.__file__).parent
    headers = (
        root / "include",
        root / "include/torch/csrc/api/include",
        sysconfig.get_path("include"),
    )
    command = [
        *shlex.split(os.environ.get("CXX", "c++")),
        *("-std=c++20", "-O2", "-DNDEBUG", "-Wall", "-shared", "-fPIC", "-fvisibility=hidden"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-isystem{path}" for path in headers),
        *shlex.split(os.environ.get("CXXFLAGS", "")),
        FOLDER / "module.cpp",
        *(f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"),
        *shlex.split(os.environ.get("LDFLAGS", "")),
    ]
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:  # no process may load half a file
        subprocess.run([*map(str, command), "-o", f"{scratch}/built"], check=True)
        for stale in folder.glob(target.name.rpartition("-")[0] + "-*"):
            stale.unlink()
        os.replace(f"{scratch}/built", target)
