"""The GPU benchmarks run, on small inputs and on the CPU."""

import importlib
import runpy
import sys
from pathlib import Path

import pytest
import torch

import torch_tfops as tfops


@pytest.fixture
def run(monkeypatch, capsys):
    """Calls a function or runs a module with a command line, and returns what it prints."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    monkeypatch.setattr("benchmarks.harness_cuda.SAMPLE_SECONDS", 0)

    def call(program, *arguments):
        monkeypatch.setattr(sys, "argv", ["benchmark", *map(str, arguments)])
        if callable(program):
            program()
        else:
            monkeypatch.delitem(sys.modules, f"benchmarks.{program}", raising=False)
            runpy.run_module(f"benchmarks.{program}", run_name="__main__")
        return capsys.readouterr().out

    return call


def options(scale, wanted):
    return "--device=cpu", "--rounds=1", f"--scale={scale}", f"-k={wanted}"


@pytest.mark.parametrize(
    ("module", "scale", "wanted", "row", "rows", "summaries"),
    [
        # Rows of 32 bfloat16 are not wide, so only float32 is compared with a copy.
        ("segment.cuda", 0.002, "into 16,", "| max 1000x32 into 16, uniform |", 2, 3 + 2),
        ("segment.cuda", 0.002, "sum 10000x16", "| sum 10000x16 into 2700, uniform", 4, 4),
        ("segment.gather_cuda", 0.001, "x64", "| messages, 1000 edges, 100x64", 4, 6),
        ("segment.gather_cuda", 0.001, "1000x8", "| softmax 1000x8 in 100", 4, 4),
        ("everyday.cuda", 1, "8x", "| batch norm 4x8x8x32, training", 2, 2),
        ("everyday.cuda", 1, "256 of", "| sparse sum, 256 of 1000x32 into", 4, 2),
        ("pooling.cuda", 0.01, "stride 2, backward", "| max 1x112x112x64 NHWC, window 3", 2, 6),
        ("batch_norm.cuda", 0.03, "14x14", "| NHWC 1x14x14x512, ", 4, 6),
        ("elementwise.cuda", 0.001, "s", "| softplus_grad |", 2, 6),
    ],
)
def test_it_prints_its_tables(run, module, scale, wanted, row, rows, summaries):
    output = run(module, *options(scale, wanted))
    assert (output.count(row), output.count("- Speed over")) == (rows, summaries)


@pytest.mark.exhaustive
@pytest.mark.parametrize("shapes", [[], ["--other-shapes"]], ids=["core", "other"])
@pytest.mark.parametrize("module", ["segment.cuda", "segment.gather_cuda", "everyday.cuda"])
def test_every_case_runs_and_has_a_peer(run, module, shapes):
    output = run(module, *options(0.002, ""), *shapes)
    assert "- Speed over" in output
    assert "| none | none |" not in output


def test_the_summary_is_of_all_that_was_recorded(run, tmp_path):
    figures, path = importlib.import_module("benchmarks.figures_cuda"), tmp_path / "figures"
    figures.record(path, "segment ops", figures.Figure("wide", 1, "add", 1, 2, 0.8, True))
    figures.record(path, "segment ops", figures.Figure("narrow", 1, "add", 4, None, 0.1, False))
    figures.record(path, "pooling", figures.Figure("max", 1, "torch", 16, 8, 0.2, True))
    lines = [line.partition(": ")[2] for line in run("figures_cuda", path).splitlines()]
    assert [line for line in lines if line] == [
        "2.00 (target 1.5) in 2 cases, lowest 1.00",
        "2.00 (target 3) in 1 cases, lowest 2.00",
        "0.80 (target 0.7) in 1 cases, lowest 0.80",
        "4.00 (target 1.5) in 3 cases, lowest 1.00",
        "4.00 (target 3) in 2 cases, lowest 2.00",
        "0.40 (target 0.7) in 2 cases, lowest 0.20",
    ]


def test_a_wrong_result_fails_its_case_alone_and_a_bad_peer_fails_none(run, capsys):
    harness, x = importlib.import_module("benchmarks.harness_cuda"), torch.ones(4)

    def wrong():
        return [tfops.tanh_grad(x / 2, x.add_(1))]

    def refused():
        raise NotImplementedError("no kernel")

    def trials(dtype, options):
        yield harness.Trial("first", 0, {"tfops": wrong})
        yield harness.Trial("second", 0, {"tfops": lambda: [x], "a": refused, "b": lambda: [-x]})

    with pytest.raises(SystemExit, match="1 of the cases failed"):
        run(lambda: harness.main("ops", trials, ["float32"]), *options(1, ""))
    output, errors = capsys.readouterr()
    assert "FAILED\tfirst, float32\tresult 0 differs from the CPU's" in errors
    assert "left out a: no kernel" in errors
    assert "| second |" in output
    assert "| b |" in output
