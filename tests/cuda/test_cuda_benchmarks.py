"""The GPU benchmarks run, on small inputs and on the CPU."""

import sys

import pytest
import torch

import torch_tfops as tfops
from benchmarks import figures, harness, on_gpu
from benchmarks.__main__ import main
from benchmarks.pooling import cuda as pooling


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs the benchmarks with a command line, and returns what they print."""
    monkeypatch.setattr(harness, "FAILED", [])
    monkeypatch.setattr(harness, "_arrays_to_copy", lambda: torch.ones(2, 1000).unbind())

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["benchmarks", *map(str, arguments)])
        main()
        return capsys.readouterr().out

    return call


def options(family, scale, wanted, table="16$|32$"):
    chosen = f"--family={family}", f"--table={table}", f"-k={wanted}"
    return "--device=cuda", "--dry-run", "--rounds=1", f"--scale={scale}", *chosen


@pytest.mark.parametrize(
    ("family", "scale", "wanted", "row", "rows", "summaries"),
    [
        # Rows of 32 bfloat16 are not wide, so only float32 is compared with a copy.
        ("segment", 0.002, "into 16,", "| max 1000x32 into 16, uniform |", 2, 3 + 2),
        ("segment", 0.002, "sum 10000x16", "| sum 10000x16 into 2700, uniform", 4, 4),
        ("segment_gather", 0.004, "x64", "| messages, 4000 edges, 400x64", 4, 6),
        ("segment_gather", 0.001, "1000x8", "| softmax 1000x8 in 100", 4, 4),
        ("everyday", 1, "8x", "| batch norm 4x8x8x32, training", 2, 2),
        ("everyday", 1, "256 of", "| sparse sum, 256 of 1000x32 into", 4, 2),
        ("pooling", 0.01, "stride 2, backward", "| max 1x112x112x64 NHWC, window 3", 2, 6),
        ("batch_norm", 0.03, "14x14", "| NHWC 1x14x14x512, ", 4, 6),
        ("elementwise", 0.004, "softplus", "| softplus_grad |", 2, 6),
        ("scatter", 0.001, "200x64", " 200x64 into 21 on dim 0", 20, 4),
        ("embedding", 0.002, "gradient", "4 bags of 20 from 200x", 8, 4),
        ("pyg", 0.1, "GATv2Conv,", "| GATv2Conv, sum, 1000 nodes", 1, 2),
    ],
)
def test_it_prints_its_tables(run, family, scale, wanted, row, rows, summaries):
    output = run(*options(family, scale, wanted))
    assert (output.count(row), output.count("- Speed over")) == (rows, summaries)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "family", ["segment", "segment_gather", "everyday", "scatter", "embedding"]
)
def test_every_case_runs_and_has_a_peer(run, family):
    assert "other shapes" in run(*options(family, 0.002, "", ""))


@pytest.mark.exhaustive
def test_the_compiled_cases_run(run):
    assert run(*options("compiled", 0.01, "")).count(", 1000 edges, backward |") == 2


def test_the_summary_is_of_all_that_was_recorded(run, tmp_path):
    rows = [
        ("segment", figures.Figure("wide", 1, "add", 1, "ms", 1.25, 2)),
        ("segment_gather", figures.Figure("narrow", 1, "add", 4)),
        ("pooling", figures.Figure("max", 1, "torch", 16, "ms", 5, 8)),
    ]
    figures.write(tmp_path / "figures", [(figures.Key(f, f, x.case), x) for f, x in rows])
    output = run("--summarize", tmp_path / "figures")
    assert [line.partition(": ")[2] for line in output.splitlines() if ": " in line] == [
        "2.00 in 2 cases, lowest 1.00",
        "2.00 in 1 cases, lowest 2.00",
        "0.80 in 1 cases, lowest 0.80",
        "4.00 in 3 cases, lowest 1.00",
        "4.00 in 2 cases, lowest 2.00",
        "0.40 in 2 cases, lowest 0.20",
    ]


def test_a_wrong_result_fails_its_case_alone_and_a_bad_peer_fails_none(run, capsys, monkeypatch):
    x = torch.ones(4)

    def wrong():
        return [tfops.tanh_grad(x / 2, x.add_(1))]

    def refused():
        raise NotImplementedError("no kernel")

    def cases(*_):
        yield harness.Case("first", 0, {"tfops": wrong})
        yield harness.Case("second", 0, {"tfops": lambda: [x], "a": refused, "b": lambda: [-x]})

    monkeypatch.setattr(pooling, "TABLES", on_gpu.tables("ops", cases, dtypes=["float32"]))
    with pytest.raises(SystemExit, match="1 of the cases failed"):
        run(*options("pooling", 1, ""))
    output, errors = capsys.readouterr()
    assert "FAILED\tfirst\tresult 0 differs from the CPU's" in errors
    assert "left out a: no kernel" in errors
    assert "| second |" in output
    assert "| b |" in output
