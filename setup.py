"""Builds the kernels, on torch's stable ABI, and the accelerator, for the torch at hand.

TFOPS_NATIVE          0 builds nothing, so every op runs its portable form (default: 1 on Linux)
TFOPS_DTYPES          comma-separated dtypes to build kernels for (default: all)
TFOPS_MAX_ISA         baseline, avx2, avx512 or native: the last instruction set (default: native)
TFOPS_MIN_ISA         the first one (default: baseline)
TFOPS_CUDA            0 leaves the CUDA kernels out, 1 insists on them (default: if there is a GPU)
TFOPS_ACCELERATOR     0 leaves the accelerator out, 1 insists on it (default: if possible)
TORCH_CUDA_ARCH_LIST  the GPUs to build for, as torch reads it (default: those of this machine)
CUDA_HOME             the CUDA toolkit, if it is not the one on PATH or in /usr/local/cuda
CXX, CXXFLAGS         the compiler of the CPU library, and more flags; LDFLAGS for its linker
MAX_JOBS              how many compilers run at once
"""

import importlib.metadata
import importlib.util
import os
import re
import runpy
import shlex
import shutil
import site
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

SOURCES = Path(__file__).resolve().parent / "csrc"
ACCELERATOR = "torch_tfops/_torch/accelerator"
CXX = os.environ.get("CXX", "c++")

# In rising order: the linker keeps the first copy of an inline function that several objects
# share, and that must be one that every caller's processor can run.
AVX2 = ["-mavx2", "-mf16c"]
INSTRUCTION_SETS = {
    "baseline": [],
    "avx2": AVX2,
    "avx512": [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"],
}

CXX_FLAGS = [
    *("-std=c++20", "-O2", "-ftree-vectorize", "-fPIC", "-fvisibility=hidden", "-Wall"),
    "-fno-math-errno",
    "-fno-strict-aliasing",  # vectors are stored through pointers to their elements
    "-ffp-contract=off",  # every instruction set rounds alike
]

# Code for 8.0 also runs on 8.6 and 8.9, and likewise within each major version. The driver compiles
# the PTX for any other GPU, unless it is older than nvcc, so newer ones get code where nvcc has it.
DEFAULT_GPUS = "7.5 8.0 9.0+PTX"
NEWER_GPUS = {"sm_100": "10.0", "sm_120": "12.0"}

NVCC_FLAGS = [
    *("-std=c++20", "-O2", "-Xcompiler=-fPIC,-fvisibility=hidden", "-DUSE_CUDA"),
    "--expt-relaxed-constexpr",  # kernels call torch's complex operators and std::numeric_limits
    "--fmad=false",  # kernels for aligned and unaligned rows round alike
]


def find_torch() -> bool:
    """pip hides the user's packages from a build, but their torch is the one to build against."""
    if importlib.util.find_spec("torch") is None:
        user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
        for folder in [*user, *site.getsitepackages()]:
            if has_supported_torch(folder):
                sys.path.append(folder)
                break
    return importlib.util.find_spec("torch") is not None


def has_supported_torch(folder: str) -> bool:
    """pip is about to replace an older one."""
    found = importlib.metadata.distributions(name="torch", path=[folder])
    return any([*map(int, torch.version.split(".")[:2])] >= [2, 11] for torch in found)


def torch_folder() -> Path:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise SystemExit("torch_tfops: install torch first, or drop --no-build-isolation")
    return Path(spec.origin).parent


def chosen_dtypes() -> list[str]:
    known = re.findall(r'X\("(\w+)"', (SOURCES / "common/dtypes.h").read_text(encoding="utf-8"))
    chosen = os.environ.get("TFOPS_DTYPES", "").lower().replace(",", " ").split() or known
    if unknown := [name for name in chosen if name not in known]:
        raise SystemExit(f"TFOPS_DTYPES has {', '.join(unknown)}; choose from {', '.join(known)}")
    return [name for name in known if name in chosen]


def read_instruction_set(variable: str, default: str) -> int:
    if (name := os.environ.get(variable, "").lower() or default) == "native":
        flags = Path("/proc/cpuinfo").read_text(encoding="utf-8").split()
        name = "avx512" if "avx512vl" in flags else "avx2" if "avx2" in flags else "baseline"
    if name not in INSTRUCTION_SETS:
        raise SystemExit(f"{variable} is {name}; choose from {', '.join(INSTRUCTION_SETS)}, native")
    return list(INSTRUCTION_SETS).index(name)


def chosen_instruction_sets(compiler: list[str]) -> list[str]:
    first = read_instruction_set("TFOPS_MIN_ISA", "baseline")
    last = read_instruction_set("TFOPS_MAX_ISA", "native")
    if first > last:
        raise SystemExit("TFOPS_MIN_ISA must not come after TFOPS_MAX_ISA")
    target = subprocess.check_output([*compiler, "-dumpmachine"], text=True)
    return list(INSTRUCTION_SETS)[first : last + 1] if target.startswith("x86_64") else ["baseline"]


def dispatch_flags(isas: list[str]) -> list[str]:
    """For csrc/cpu/isa.h. Kernels do without them, so another choice reuses their objects."""
    nearest = {
        "BASELINE": isas[0],
        "AVX2": "avx2" if "avx2" in isas else isas[0],
        "AVX512": isas[-1],
    }
    flags = [f"-DTFOPS_FOR_{name}={namespace}" for name, namespace in nearest.items()]
    return [*flags, f'-DTFOPS_BUILT_ISAS="{",".join(isas)}"']


def shared_flags() -> list[str]:
    return [
        "-DTORCH_TARGET_VERSION=0x020b000000000000",
        '-DTFOPS_DTYPES="' + "".join(f"{name}," for name in chosen_dtypes()) + '"',
        f"-I{SOURCES}",
        *("-isystem", str(torch_folder() / "include")),
    ]


class NinjaFile:
    """Compiles objects, then links them in the order in which they were added."""

    def __init__(self) -> None:
        self.objects: list[str] = []
        self.headers: dict[str, list[str]] = {}
        self.lines = ["rule run", "  command = $line", "  description = $out"]

    def _add(self, output: str, inputs: list[str], command: list[str]) -> None:
        paths = " ".join(re.sub(r"([$ :])", r"$\1", path) for path in inputs)
        line = shlex.join(command).replace("$", "$$")
        self.lines += [f"build {output}: run {paths}", f"  line = {line}"]

    def _translate(self, output: str, source: Path, needs: list[str], command: list[str]) -> None:
        arguments = ["-MD", "-MF", f"{output}.d", "-c", str(source), "-o", output]
        self._add(output, [str(source), *needs], [*command, *arguments])
        self.lines += [f"  depfile = {output}.d", "  deps = gcc"]

    def precompile(self, variant: str, command: list[str]) -> list[str]:
        """Returns `command` with the common headers parsed already."""
        self.headers[variant] = [f"{variant}/precompiled.h.gch"]
        source = SOURCES / "common/precompiled.h"
        self._translate(self.headers[variant][0], source, [], [*command, "-xc++-header"])
        return [*command, "-include", f"{variant}/precompiled.h"]

    def compile(self, source: Path, variant: str, command: list[str]) -> None:
        self.objects.append(f"{variant}/{source.relative_to(SOURCES)}.o")
        self._translate(self.objects[-1], source, self.headers.get(variant, []), command)

    def link(self, output: str, linker: list[str], flags: list[str]) -> None:
        torch_cpu = [f"-L{torch_folder() / 'lib'}", "-ltorch_cpu"]
        command = [*linker, "-shared", *self.objects, *torch_cpu, *flags, "-o", output]
        self._add(output, self.objects, command)

    def run(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "build.ninja").write_text("\n".join(self.lines) + "\n", encoding="utf-8")
        jobs = os.environ.get("MAX_JOBS") or str(os.cpu_count())
        subprocess.run(["ninja", "-C", folder, "-j", jobs], check=True)


def cpu_library(output: str) -> NinjaFile:
    compiler = shlex.split(CXX)
    isas = chosen_instruction_sets(compiler)
    command = [*compiler, *CXX_FLAGS, *shared_flags()]
    command += shlex.split(os.environ.get("CXXFLAGS", ""))
    ninja = NinjaFile()
    for name in dict.fromkeys(["baseline", *isas]):
        for_isa = ninja.precompile(name, [*command, *INSTRUCTION_SETS[name], f"-DTFOPS_ISA={name}"])
        for source in sorted((SOURCES / "cpu").rglob("*.cpp")):
            if not source.stem.endswith("_kernel") and name == "baseline":
                ninja.compile(source, name, [*for_isa, *dispatch_flags(isas)])
            elif source.stem.endswith("_kernel") and name in isas:
                ninja.compile(source, name, for_isa)
    ninja.link(output, compiler, shlex.split(os.environ.get("LDFLAGS", "")))
    return ninja


def find_nvcc() -> str | None:
    if home := os.environ.get("CUDA_HOME"):
        return shutil.which(f"{home}/bin/nvcc")
    return shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")


def why_no_cuda() -> str | None:
    """What keeps the CUDA library from being built. A GPU is not needed."""
    if not (torch_folder() / "lib/libtorch_cuda.so").exists():
        return "torch is not a CUDA build"
    if (nvcc := find_nvcc()) is None:
        return "nvcc was not found; set CUDA_HOME"
    if nvcc_release() < (12, 0):
        return f"{nvcc} is older than CUDA 12, and has no C++20"
    return None


def ask_nvcc(option: str) -> str:
    return subprocess.check_output([str(find_nvcc()), option], text=True)


def nvcc_release() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"release (\d+)\.(\d+)", ask_nvcc("--version"))[0]))


def warn_if_nvcc_is_newer() -> None:
    """The library has a runtime of its own, so only the driver can be too old for it."""
    import torch

    ours, theirs = nvcc_release(), tuple(map(int, str(torch.version.cuda).split(".")[:2]))
    if ours > theirs:
        what = "the kernels" if ours[0] > theirs[0] else "their PTX, on a GPU that needs it"
        print(
            f"torch_tfops: nvcc is CUDA {ours[0]}.{ours[1]}, but torch has {torch.version.cuda}. "
            f"A driver that runs torch may refuse {what}; run `python -m torch_tfops check`.",
            file=sys.stderr,
        )


def read_switch(name: str) -> str:
    if (switch := os.environ.get(name, "")) not in ("", "0", "1"):
        raise SystemExit(f"{name} must be 0 or 1, got {switch!r}")
    return switch


def wants_kernels() -> bool:
    if (switch := read_switch("TFOPS_NATIVE")) == "1" and sys.platform != "linux":
        raise SystemExit(
            f"TFOPS_NATIVE is 1, but the kernels build only on Linux, not {sys.platform}"
        )
    return switch != "0" and sys.platform == "linux"


def wants_cuda() -> bool:
    if (switch := read_switch("TFOPS_CUDA")) == "0":
        return False
    reason = why_no_cuda()
    if reason and switch == "1":
        raise SystemExit(f"TFOPS_CUDA is 1, but {reason}")
    return reason is None and bool(switch or os.environ.get("TORCH_CUDA_ARCH_LIST") or has_gpu())


def has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def gpu_flags() -> list[str]:
    from torch.utils.cpp_extension import _get_cuda_arch_flags

    if not (os.environ.get("TORCH_CUDA_ARCH_LIST") or has_gpu()):  # or torch asks the GPUs
        known = ask_nvcc("--list-gpu-code").split()
        newer = [gpu for code, gpu in NEWER_GPUS.items() if code in known]
        os.environ["TORCH_CUDA_ARCH_LIST"] = " ".join([DEFAULT_GPUS, *newer])
    return _get_cuda_arch_flags()


def cuda_sources(family: str = "*") -> list[Path]:
    paths = [*SOURCES.glob("cuda/*"), *SOURCES.glob(f"cuda/{family}/*")]
    return sorted(path for path in paths if path.suffix in (".cu", ".cpp"))


def nvcc_command() -> list[str]:
    # nvcc would split an option's value at its commas.
    flags = [flag.replace(",", r"\,") for flag in shared_flags()]
    return [str(find_nvcc()), *NVCC_FLAGS, *gpu_flags(), *flags]


def cuda_library(output: str) -> NinjaFile:
    warn_if_nvcc_is_newer()
    command = nvcc_command()
    ninja = NinjaFile()
    for source in cuda_sources():
        ninja.compile(source, "nvcc", command)
    # nvcc links its own runtime statically, so it need not be the version that torch has.
    ninja.link(output, command[:1], ["-ltorch_cuda", "-Xlinker=--exclude-libs=ALL"])
    return ninja


def build_accelerator(root: Path) -> None:
    """The package runs without it, so a torch that it does not compile for stops no install."""
    if (switch := read_switch("TFOPS_ACCELERATOR")) == "0":
        return
    try:
        builder = runpy.run_path(str(SOURCES.parent / ACCELERATOR / "build.py"))
        if not (root / ACCELERATOR / builder["file_name"]()).exists():
            builder["build"](root / ACCELERATOR)
    except (ImportError, OSError, subprocess.CalledProcessError) as error:
        if switch == "1":
            raise SystemExit("torch_tfops: cannot build the accelerator") from error
        print("torch_tfops: cannot build the accelerator, which is left to its first use")


CPU, CUDA = "torch_tfops._core.libtfops_cpu", "torch_tfops._core.libtfops_cuda"
LIBRARIES = {CPU: cpu_library, CUDA: cuda_library}
# An empty file. Without it, a missing CPU library is an error at import.
PORTABLE = "torch_tfops._core.portable_build"
ADVICE = {
    CPU: "It needs GCC 12 or Clang 19, or later. TFOPS_NATIVE=0 builds a slower package without.",
    CUDA: "TFOPS_CUDA=0 builds the package without it.",
}


class BuildWithNinja(build_ext):
    def run(self) -> None:
        names = [ext.name for ext in self.extensions]
        # An earlier build's library must not outlive a build that leaves it out.
        for name in {*LIBRARIES, PORTABLE}.difference(names):
            Path(self.get_ext_fullpath(name)).unlink(missing_ok=True)
        Path(self.get_ext_fullpath(CPU)).parent.mkdir(parents=True, exist_ok=True)
        if PORTABLE in names:
            Path(self.get_ext_fullpath(PORTABLE)).touch()
            return
        # An editable install would otherwise compile everything again, in a temporary folder.
        if in_place := self.inplace or self.editable_mode:
            self.build_temp = "build/in-place"
        with ThreadPoolExecutor() as pool:  # its one file would otherwise leave cores idle
            root = SOURCES.parent if in_place else Path(self.build_lib)
            accelerator = pool.submit(build_accelerator, root)
            for name in names:
                self.build_library(name)
            accelerator.result()

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + (".so" if "libtfops" in fullname else "")

    def build_library(self, name: str) -> None:
        target = Path(self.get_ext_fullpath(name))
        folder = Path(self.build_temp, target.stem)
        try:
            LIBRARIES[name](target.name).run(folder)
        except (OSError, subprocess.CalledProcessError) as error:
            raise SystemExit(f"torch_tfops: cannot build {target.name}. {ADVICE[name]}") from error
        target.unlink(missing_ok=True)  # a running process may have the old file mapped
        self.copy_file(str(folder / target.name), str(target))


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2] if wants_kernels() else "any"


if __name__ == "__main__":
    # pip runs this once to learn what the build needs, and again when that is installed.
    lacks_torch = wants_kernels() and not find_torch()
    names = [CPU] if wants_kernels() else [PORTABLE]
    if wants_kernels() and not lacks_torch and wants_cuda():
        names.append(CUDA)
    setup(
        setup_requires=["torch>=2.11", "numpy"] if lacks_torch else [],
        ext_modules=[Extension(name, sources=[]) for name in names],
        cmdclass={"build_ext": BuildWithNinja, "bdist_wheel": WheelForAnyPython},
    )
