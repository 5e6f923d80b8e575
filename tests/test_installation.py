"""What a user sees after installing: the report, the switches and the built packages."""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torch_tfops
from torch_tfops._core import native

pytestmark = pytest.mark.native

ROOT = Path(__file__).parents[1]


def python(*args, cwd=None, **environment):
    command = [sys.executable, *map(str, args)]
    return subprocess.run(
        command, cwd=cwd, env={**os.environ, **environment}, capture_output=True, text=True
    )


def succeed(*args, **options):
    result = python(*args, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def report(**options):
    lines = succeed("-m", "torch_tfops", **options).splitlines()
    return {name: value.strip() for name, value in (line.split(":", 1) for line in lines)}


def test_the_report_and_the_best_instruction_set():
    facts = report(TFOPS_ISA="")
    assert facts["torch_tfops"] == torch_tfops.__version__
    assert facts["torch"] == torch.__version__
    assert facts["instruction set"].split()[0] == native.ISAS[-1]
    assert "float32" in facts["dtypes"]
    assert facts["native kernels"].startswith("cpu")


def test_forcing_an_instruction_set():
    assert report(TFOPS_ISA="Baseline")["instruction set"].startswith("baseline")
    error = python("-m", "torch_tfops", TFOPS_ISA="mmx").stderr
    assert "TFOPS_ISA must be one of baseline" in error
    assert "'mmx'" in error


def test_a_missing_library_is_an_error(tmp_path):
    package = Path(torch_tfops.__file__).parent
    shutil.copytree(package, tmp_path / "torch_tfops", ignore=shutil.ignore_patterns("*.so"))
    error = python("-c", "import torch_tfops", cwd=tmp_path).stderr
    assert "ImportError: torch_tfops cannot load its cpu kernels" in error


@pytest.mark.parametrize(
    ("switches", "message"),
    [
        ({"TFOPS_DTYPES": "float32,float33"}, "TFOPS_DTYPES has float33"),
        ({"TFOPS_MIN_ISA": "avx2", "TFOPS_MAX_ISA": "baseline"}, "must not come after"),
        ({"CXX": "no-such-compiler"}, "TFOPS_NATIVE=0 builds a slower package"),
    ],
)
def test_a_build_that_cannot_work_stops(tmp_path, switches, message):
    command = "setup.py", "build_ext", "-b", tmp_path, "-t", tmp_path
    result = python(*command, cwd=ROOT, TFOPS_ACCELERATOR="0", TFOPS_CUDA="0", **switches)
    assert result.returncode != 0
    assert message in result.stderr


def install_from_the_sdist(folder, *options, **switches):
    succeed("setup.py", "egg_info", "-e", folder, "sdist", "-d", folder, cwd=ROOT)
    (sdist,) = folder.glob("*.tar.gz")
    site = folder / "site"
    options += "--no-index", "--no-deps", "--no-cache-dir", "--target", site
    succeed("-m", "pip", "install", *options, sdist, **switches)
    return site


def test_a_portable_build_needs_no_compiler_and_says_so_once(tmp_path):
    site = install_from_the_sdist(
        tmp_path, "--no-build-isolation", TFOPS_NATIVE="0", CXX="no-such-compiler"
    )
    assert not list(site.rglob("*.so"))
    assert "py3-none-any" in next(site.glob("*.dist-info/WHEEL")).read_text(encoding="utf-8")
    program = (
        "import runpy, torch, torch_tfops as tfops\n"
        "print(tfops.unsorted_segment_mean([2.0, 9.0, 5.0], [0, 1, 0], 2).tolist())\n"
        "tfops.nn.EmbeddingBag(3, 2)(torch.tensor([[0, 2]])).sum().backward()\n"
        "runpy.run_module('torch_tfops', run_name='__main__')\n"
        "tfops.unsorted_segment_sum(torch.ones(1), torch.tensor([7]), 1)"
    )
    result = python("-c", program, cwd=site)
    assert result.stdout.startswith("[3.5, 9.0]\n")
    assert re.search(r"native kernels: +none", result.stdout)
    assert result.stderr.count("built without kernels") == 1
    assert "segment_ids has 7 at position 0" in result.stderr


@pytest.mark.parametrize("isa", ["baseline", pytest.param("avx512", marks=pytest.mark.exhaustive)])
def test_a_small_build_from_the_sdist_runs_outside_the_checkout(tmp_path, isa):
    switches = {"TFOPS_DTYPES": "Int64, uint8", "TFOPS_CUDA": "0", "TFOPS_MAX_ISA": isa}
    switches["TFOPS_MIN_ISA"] = "baseline" if isa == "baseline" else native.ISAS[-1]
    # The isolated build can get no torch but the user's.
    tools = tmp_path / "tools"
    succeed("-m", "pip", "download", "--dest", tools, "setuptools>=77", "ninja")
    site = install_from_the_sdist(tmp_path, **switches, PIP_FIND_LINKS=str(tools), CXXFLAGS="-O0")

    facts = report(cwd=site)
    assert facts["dtypes"] == "int64, uint8"
    assert facts["call path"] == "accelerator"
    assert facts["instruction set"].split()[0] == (isa if isa == "baseline" else native.ISAS[-1])
    assert (site / "torch_tfops/py.typed").exists()
    program = (
        "import torch_tfops as tfops\n"
        "print(tfops.unsorted_segment_mean([2, 9, 5], [0, 1, 0], 2).tolist())\n"
        "tfops.unsorted_segment_sum([2.0], [0], 1)"
    )
    result = python("-c", program, cwd=site)
    assert result.stdout == "[3.5, 9.0]\n"
    assert "no float32 kernels" in result.stderr
    assert "TFOPS_DTYPES" in result.stderr


def test_no_kernel_calls_into_another_instruction_set():
    """A build may leave that one out, as `./dev example` does, and would then fail to load."""
    sources = [path for path in (ROOT / "csrc").rglob("*") if path.is_file()]
    named = re.compile(rb"\b(?:baseline|avx2|avx512)::")
    assert len(sources) > 50
    assert [path for path in sources if named.search(path.read_bytes())] == []


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 instructions")
def test_only_the_matrix_product_fuses_a_multiply_and_add():
    """Any other kernel would then round differently from the other instruction sets."""
    library = Path(torch_tfops.__file__).parent / "_core/libtfops_cpu.so"
    code = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", library], text=True)
    assert "ret" in code
    fusing = [x.split()[1] for x in code.split("\n\n") if re.search(r"\bvfn?m(add|sub)", x)]
    assert [name for name in fusing if "multiply_tile" not in name] == []
