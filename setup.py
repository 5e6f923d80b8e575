"""Builds the native libraries with ninja. They use torch's stable ABI and no Python API.

TFOPS_DTYPES    comma-separated dtypes to build kernels for (default: all)
CXX, CXXFLAGS   the compiler, and more flags for it; LDFLAGS for the linker
MAX_JOBS        how many compilers run at once
"""

import importlib.util
import os
import re
import shlex
import subprocess
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

SOURCES = Path(__file__).resolve().parent / "csrc"
CXX = os.environ.get("CXX", "c++")

# In rising order: the linker keeps the first copy of an inline function that several objects
# share, and that must be one that every caller's processor can run.
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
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


def shared_flags() -> list[str]:
    return [
        "-DTORCH_TARGET_VERSION=0x020a000000000000",
        '-DTFOPS_DTYPES="' + "".join(f"{name}," for name in chosen_dtypes()) + '"',
        f"-I{SOURCES}",
        *("-isystem", str(torch_folder() / "include")),
    ]


class NinjaFile:
    """Compiles objects, then links them in the order in which they were added."""

    def __init__(self) -> None:
        self.objects: list[str] = []
        self.lines = ["rule run", "  command = $line", "  description = $out"]

    def _add(self, output: str, inputs: list[str], command: list[str]) -> None:
        paths = " ".join(re.sub(r"([$ :])", r"$\1", path) for path in inputs)
        line = shlex.join(command).replace("$", "$$")
        self.lines += [f"build {output}: run {paths}", f"  line = {line}"]

    def compile(self, source: Path, variant: str, command: list[str]) -> None:
        output = f"{variant}/{source.relative_to(SOURCES)}.o"
        arguments = ["-MD", "-MF", f"{output}.d", "-c", str(source), "-o", output]
        self._add(output, [str(source)], [*command, *arguments])
        self.lines += [f"  depfile = {output}.d", "  deps = gcc"]
        self.objects.append(output)

    def link(self, output: str, libraries: list[str]) -> None:
        flags = [f"-L{torch_folder() / 'lib'}", *shlex.split(os.environ.get("LDFLAGS", ""))]
        command = [*shlex.split(CXX), "-shared", *self.objects, *flags, *libraries, "-o", output]
        self._add(output, self.objects, command)

    def run(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "build.ninja").write_text("\n".join(self.lines) + "\n", encoding="utf-8")
        jobs = os.environ.get("MAX_JOBS") or str(os.cpu_count())
        subprocess.run(["ninja", "-C", folder, "-j", jobs], check=True)


def cpu_library(output: str) -> NinjaFile:
    compiler = shlex.split(CXX)
    target = subprocess.check_output([*compiler, "-dumpmachine"], text=True)
    command = [*compiler, *CXX_FLAGS, *shared_flags(), *shlex.split(os.environ.get("CXXFLAGS", ""))]
    ninja = NinjaFile()
    for name, flags in INSTRUCTION_SETS.items():
        if name == "baseline" or target.startswith("x86_64"):
            pattern = "*.cpp" if name == "baseline" else "*_kernel.cpp"
            for source in sorted((SOURCES / "cpu").rglob(pattern)):
                ninja.compile(source, name, [*command, *flags, f"-DTFOPS_ISA={name}"])
    ninja.link(output, ["-ltorch_cpu"])
    return ninja


LIBRARIES = {"torch_tfops._core.libtfops_cpu": cpu_library}


class BuildWithNinja(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return fullname.replace(".", "/") + ".so"

    def build_extension(self, ext: Extension) -> None:
        target = Path(self.get_ext_fullpath(ext.name))
        folder = Path(self.build_temp, target.stem)
        LIBRARIES[ext.name](target.name).run(folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # a running process may have the old file mapped
        self.copy_file(str(folder / target.name), str(target))


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


if __name__ == "__main__":
    setup(
        ext_modules=[Extension(name, sources=[]) for name in LIBRARIES],
        cmdclass={"build_ext": BuildWithNinja, "bdist_wheel": WheelForAnyPython},
    )
