"""Builds each family's CUDA kernels for the host, with sanitizers, and runs its tests on them."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import filelock
import pytest

HERE = Path(__file__).parent
HELPERS = HERE.parent / "helpers/cuda"
# One of each kind of kernel. All fourteen take four times as long to build.
COMMON_DTYPES = "float32 bfloat16 int32"
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
# Each check becomes a call, which traffic.cpp hears first.
CHECKS = [f"__asan_{kind}{size}" for kind in ("load", "store") for size in (1, 2, 4, 8, 16, "N")]
SMALL_SORT = "cuda/segment/small_groups.cu"
# The emulator's stand-ins for torch's CUDA functions must win over real ones.
LINK_FLAGS = [*SANITIZERS, "-Wl,-Bsymbolic", *(f"-Wl,--wrap={name}" for name in CHECKS)]


def with_limits(text):
    """Makes each kernel tell the emulator its launch bounds and its shared memory."""
    text = re.sub(r"__launch_bounds__\(([^,)]+)[^{]*\{", r"\g<0> EMULATED_BOUNDS(\1)", text)
    return re.sub(r"(?m)^( *)__shared__ (.*);", r"\1EMULATED_SHARED(\2)", text)


def copy_with_limits(sources, copies):
    """Leaves an unchanged file alone, or ninja would compile it again."""
    for source in sources.glob("cuda/**/*.*"):
        copy, text = copies / source.relative_to(sources), with_limits(source.read_text())
        if not copy.exists() or copy.read_text() != text:
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(text)


class Emulator:
    def __init__(self, build_script, family, dtypes=COMMON_DTYPES):
        self.script, self.family = build_script, family
        # One folder, so that the families share their common objects.
        self.folder = HERE.parents[1] / "build/emulator" / ("some" if dtypes else "all")
        self.library = self.folder / f"lib{family}.so"
        copies = self.folder / "sources"
        self.compiler = shlex.split(build_script.CXX)
        with mock.patch.dict(os.environ, TFOPS_DTYPES=dtypes):
            command = [
                *self.compiler,
                *("-std=c++20", "-Og", "-g1", "-fPIC", "-fvisibility=hidden", "-DUSE_CUDA"),
                *("-fno-strict-aliasing", "-ffp-contract=off", *SANITIZERS),
                "--param=asan-instrumentation-with-call-threshold=0",
                f"-I{copies}",
                *build_script.shared_flags(),
            ]
        ninja = build_script.NinjaFile()
        self.command = ninja.precompile("host", command)
        self.command += [f"-I{HELPERS / 'emulator'}", "-include", "cuda_runtime.h", "-xc++"]
        sources = build_script.cuda_sources(family)
        copied = [copies / source.relative_to(build_script.SOURCES) for source in sources]
        with mock.patch.object(build_script, "SOURCES", copies):
            for copy in copied:
                ninja.compile(copy, "host", self.command)
        plain = [*self.compiler, "-std=c++20", "-O1", "-fPIC", "-fvisibility=hidden"]
        with mock.patch.object(build_script, "SOURCES", HELPERS):
            for source in sorted(HELPERS.glob("emulator/*.cpp")):
                sources.append(source)
                ninja.compile(source, "plain", plain)
        ninja.link(self.library.name, self.compiler, LINK_FLAGS)
        self.folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self.folder / "lock"):  # pytest's workers share the build
            copy_with_limits(build_script.SOURCES, copies)
            ninja.run(self.folder)
        self.objects = dict(zip(sources, ninja.objects, strict=True))

    def with_fault(self, name, before, after, folder):
        """A library in which the first `before` of one source file has become `after`."""
        source = self.script.SOURCES / name
        text = source.read_text()
        assert before in text
        faulty = folder / source.name
        faulty.write_text(with_limits(text.replace(before, after, 1)))
        subprocess.run(
            [*self.command, "-c", faulty, "-o", folder / "faulty.o"], cwd=self.folder, check=True
        )
        ninja = self.script.NinjaFile()
        others = (path for key, path in self.objects.items() if key != source)
        ninja.objects = ["faulty.o", *(str(self.folder / path) for path in others)]
        ninja.link("libfaulty.so", self.compiler, LINK_FLAGS)
        ninja.run(folder)
        return folder / "libfaulty.so"

    def test_files(self):
        paths = sorted(HERE.glob(f"test_cuda_{self.family}*.py"))
        paths = [path for path in paths if not path.stem.endswith("_gpu")]
        return [*paths, HERE / "test_cuda_each_family.py"]

    def run_tests(self, library, *options):
        runtimes = [
            subprocess.check_output([*self.compiler, f"-print-file-name={name}"], text=True).strip()
            for name in ("libasan.so", "libstdc++.so")
        ]
        environment = {
            **os.environ,
            "TFOPS_EMULATOR": str(library),
            "TFOPS_EMULATED_FAMILY": self.family,
            "LD_PRELOAD": " ".join(runtimes),
            # Fresh memory is filled with ones: NaN as a float, and out of bounds as an index.
            "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:protect_shadow_gap=0:"
            "malloc_fill_byte=255:max_malloc_fill_size=16777216:malloc_context_size=2:"
            "allocator_may_return_null=1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "OMP_NUM_THREADS": "1",
        }
        command = [sys.executable, "-m", "pytest", *self.test_files(), "-q", "--noconftest"]
        command += ["--capture=sys", "-p", "no:cacheprovider", *options]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.run(command, env=environment, check=False, **output)


@pytest.mark.parametrize(
    "dtypes",
    [
        pytest.param(COMMON_DTYPES, id="common"),
        pytest.param("", id="all", marks=pytest.mark.exhaustive),
    ],
)
def test_kernels_match_the_cpu(build_script, family, dtypes):
    emulator = Emulator(build_script, family, dtypes)
    run = emulator.run_tests(emulator.library, "-rs")
    assert run.returncode == 0, run.stdout
    skips = [line for line in run.stdout.splitlines() if line.startswith("SKIPPED")]
    assert all(dtypes and "left out of this build" in line for line in skips), run.stdout


@pytest.mark.parametrize(
    ("name", "before", "after", "test", "symptom"),
    [
        pytest.param(
            "cuda/segment/groups.cu",
            "if (row >= ids.rows) return;",
            "if (row > ids.rows) return;",
            "test_awkward_widths",
            "AddressSanitizer: heap-buffer-overflow",
            id="off by one",
        ),
        pytest.param(
            SMALL_SORT,
            "__syncthreads();",
            "",
            "test_grouping_is_a_stable_sort",
            "Tensor-likes are not equal",
            id="missing barrier",
        ),
        *[
            pytest.param(
                name,
                *change,
                "test_grouping_is_a_stable_sort",
                symptom,
                id=symptom,
                marks=pytest.mark.exhaustive,
            )
            for name, *change, symptom in [
                (SMALL_SORT, "(kMostWarps* kWarpSize)", "(kBlockSize)", "kernel's launch bounds"),
                (SMALL_SORT, "__launch_bounds__(kMostWarps* kWarpSize)", "", "needs launch bounds"),
                (SMALL_SORT, "int starts[kMostSpan]", "int starts[4096]", "limit on shared memory"),
                ("cuda/segment/groups.cu", "call.device_index", "0", "not on the tensors' device"),
            ]
        ],
    ],
)
def test_a_planted_fault_is_caught(build_script, tmp_path, name, before, after, test, symptom):
    emulator = Emulator(build_script, "segment")
    run = emulator.run_tests(emulator.with_fault(name, before, after, tmp_path), "-x", "-k", test)
    assert run.returncode != 0
    assert symptom in run.stdout
