"""Compiles csrc/cuda with nvcc, which needs neither a GPU nor a CUDA build of torch."""

import os
import re
import subprocess

import pytest

REPORT = re.compile(
    r"Compiling entry function '(\w+)' for '(\w+)'\n.*\n"
    r" *(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads"
)


@pytest.mark.parametrize(
    ("gpus", "dtypes"),
    [
        pytest.param("9.0", "float32 bfloat16", id="common"),
        pytest.param("8.0 9.0", "", id="all", marks=pytest.mark.exhaustive),
    ],
)
def test_no_kernel_spills_registers(build_script, family, gpus, dtypes, monkeypatch, tmp_path):
    if build_script.find_nvcc() is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs nvcc")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", gpus)
    monkeypatch.setenv("TFOPS_DTYPES", dtypes)
    command = [*build_script.nvcc_command(), "-Xptxas=-v", "-Werror=all-warnings"]
    sources = build_script.cuda_sources(family)
    if dtypes:  # the emulator's build checks the bindings, and nothing here runs the host's code
        sources = [path for path in sources if path.suffix == ".cu" or path.stem == "queue"]
        command.append("-Xcompiler=-O0")
    # As one file, since nvcc spends longer on torch's headers than on most of ours.
    together = tmp_path / "together.cu"
    together.write_text("".join(f'#include "{path}"\n' for path in sources))
    run = subprocess.run([*command, "-c", together], cwd=tmp_path, capture_output=True, text=True)
    log = run.stdout + run.stderr
    assert run.returncode == 0, log

    kernels = REPORT.findall(log)
    assert len(kernels) == log.count("Compiling entry function")
    wanted = {f"sm_{gpu.replace('.', '')}" for gpu in gpus.split()}
    assert {arch for name, arch, *_ in kernels if "tfops" in name} == wanted
    # A stack frame means an array in local memory, which is as slow as a spill.
    assert [kernel for kernel in kernels if kernel[2:] != ("0", "0", "0")] == []
