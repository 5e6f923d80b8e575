"""When the CUDA library is built and loaded, and what happens without it."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from setuptools import Distribution, Extension

import torch_tfops


@pytest.fixture
def machine(build_script, monkeypatch, tmp_path):
    """Sets up a mock torch and CUDA toolkit for setup.py to find."""

    def set_up(switch="", cuda_torch=True, nvcc="13.0", has_gpu=True, gpus=""):
        for folder in ("lib", "bin"):
            (tmp_path / folder).mkdir()
        if cuda_torch:
            (tmp_path / "lib/libtorch_cuda.so").touch()
        if nvcc:
            (tmp_path / "bin/nvcc").write_text(f"#!/bin/sh\necho 'tools, release {nvcc}, V1'\n")
            (tmp_path / "bin/nvcc").chmod(0o755)
        monkeypatch.setattr(build_script, "torch_folder", lambda: tmp_path)
        monkeypatch.setattr(build_script, "has_gpu", lambda: has_gpu)
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", gpus)
        monkeypatch.setenv("CUDA_HOME", str(tmp_path))
        monkeypatch.setenv("TFOPS_CUDA", switch)

    return set_up


LACKS = [
    ({"cuda_torch": False}, "torch is not a CUDA build"),
    ({"nvcc": None}, "nvcc was not found"),
    ({"nvcc": "11.8"}, "older than CUDA 12"),
]


@pytest.mark.parametrize("nvcc", ["12.0", "13.0"])
@pytest.mark.parametrize(("switch", "built"), [("", True), ("1", True), ("0", False)])
def test_the_switch(build_script, machine, switch, built, nvcc):
    machine(switch, nvcc=nvcc)
    assert build_script.wants_cuda() is built


@pytest.mark.parametrize(
    ("switch", "gpus", "built"), [("", "", False), ("1", "", True), ("", "9.0", True)]
)
def test_without_a_gpu_the_library_is_built_only_on_request(
    build_script, machine, switch, gpus, built
):
    machine(switch, has_gpu=False, gpus=gpus)
    assert build_script.wants_cuda() is built


@pytest.mark.parametrize(("lack", "reason"), LACKS)
def test_a_missing_tool_is_an_error_only_on_request(
    build_script, machine, monkeypatch, lack, reason
):
    machine(**lack)
    assert not build_script.wants_cuda()
    monkeypatch.setenv("TFOPS_CUDA", "1")
    with pytest.raises(SystemExit, match=reason):
        build_script.wants_cuda()


def test_an_unknown_switch_is_refused(build_script, machine):
    machine("off")
    with pytest.raises(SystemExit, match="TFOPS_CUDA must be 0 or 1, got 'off'"):
        build_script.wants_cuda()


@pytest.mark.parametrize(
    ("gpus", "known", "targets"),
    [
        ("", "sm_90", {"sm_75", "sm_80", "sm_90", "compute_90"}),
        ("", "sm_100 sm_120", {"sm_75", "sm_80", "sm_90", "compute_90", "sm_100", "sm_120"}),
        ("8.6;8.9+PTX", "sm_100", {"sm_86", "sm_89", "compute_89"}),
    ],
)
def test_the_list_of_gpus(build_script, monkeypatch, gpus, known, targets):
    monkeypatch.setattr(build_script, "ask_nvcc", lambda option: known)
    monkeypatch.setattr(build_script, "has_gpu", lambda: False)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", gpus)
    flags = [flag for flag in build_script.nvcc_command() if flag.startswith("-gencode")]
    assert {flag.split(",code=")[1] for flag in flags} == targets


@pytest.mark.parametrize(
    ("nvcc", "refused"),
    [("12.6", ""), ("12.8", ""), ("12.10", "their PTX"), ("13.0", "the kernels")],
)
def test_an_nvcc_that_is_newer_than_torchs_is_named(
    build_script, machine, monkeypatch, capsys, nvcc, refused
):
    machine(nvcc=nvcc, gpus="9.0")
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    build_script.cuda_library("library.so")
    warning = capsys.readouterr().err
    assert f"may refuse {refused}" in warning if refused else not warning


def test_a_build_without_cuda_removes_an_old_library(build_script, monkeypatch, tmp_path):
    old = tmp_path / "torch_tfops/_core/libtfops_cuda.so"
    old.parent.mkdir(parents=True)
    old.touch()
    package = Distribution({"ext_modules": [Extension(build_script.CPU, sources=[])]})
    command = build_script.BuildWithNinja(package)
    command.build_lib = str(tmp_path)
    command.ensure_finalized()
    monkeypatch.setattr(command, "build_library", lambda name: None)
    monkeypatch.setenv("TFOPS_ACCELERATOR", "0")
    command.run()
    assert not old.exists()


@pytest.fixture
def package(tmp_path):
    """A copy of the package that has no CUDA library."""
    ignore = shutil.ignore_patterns("libtfops_cuda.so")
    return shutil.copytree(
        Path(torch_tfops.__file__).parent, tmp_path / "torch_tfops", ignore=ignore
    )


def run_beside(package, script):
    command = [sys.executable, "-c", script]
    return subprocess.run(command, cwd=package.parent, capture_output=True, text=True)


@pytest.mark.parametrize("torch_cuda", [None, "13.0"])
def test_the_library_is_loaded_only_beside_a_cuda_torch(package, torch_cuda):
    (package / "_core/libtfops_cuda.so").write_text("not a library")
    run = run_beside(
        package,
        f"import torch; torch.version.cuda = {torch_cuda!r}; import torch_tfops as tfops\n"
        "print(tfops.unsorted_segment_sum(torch.ones(2), [0, 0], 1))",
    )
    if torch_cuda:
        assert "ImportError: torch_tfops cannot load its cuda kernels" in run.stderr
    else:
        assert run.stdout == "tensor([2.])\n", run.stderr


def test_without_the_library_cuda_gets_the_portable_form_and_one_warning(package):
    run = run_beside(
        package,
        "import warnings, torch, torch_tfops\n"
        "warnings.simplefilter('always')\n"
        "cuda = torch.DispatchKeySet(torch.DispatchKey.CUDA)\n"
        "args, ops = (torch.ones(2), torch.tensor([0, 0])), torch.ops.tfops\n"
        "print(ops._segment_reduce.default.redispatch(cuda, *args, 1, 'sum', None))\n"
        "print(ops._segment_spread.default.redispatch(cuda, *args, 'mean'))",
    )
    assert run.stdout == "tensor([2.])\ntensor([0.5000, 0.5000])\n", run.stderr
    assert run.stderr.count("UserWarning: torch_tfops has no CUDA kernels") == 1
    assert "TFOPS_CUDA=1 pip install" in run.stderr


def test_unchecked_cuda_arguments_reach_only_a_cuda_kernel(package):
    """A portable form would take an index of floats, or of the wrong length."""
    run = run_beside(
        package,
        "import os, torch\n"
        "os.environ['TFOPS_ACCELERATOR'] = '0'  # which would see through the disguise\n"
        "library = torch.library.Library('tfops', 'IMPL')\n"
        "library.impl('_segment_add', print, 'CUDA')\n"
        "torch.library._impls.clear()  # or torch 2.11 refuses a second kernel from Python\n"
        "from torch_tfops.segment._internal import Add, AddAlong\n"
        "x, ids = torch.ones(2), torch.tensor([0, 0])\n"
        "torch.Tensor.is_cpu, torch.Tensor.is_cuda = False, True\n"
        "print(Add.attempt(x, ids, 1, 'sum').tolist())\n"
        "print(AddAlong.attempt(x, ids, 0, 1, False, False, 'test'))",
    )
    assert run.stdout == "[2.0]\nNone\n", run.stderr
