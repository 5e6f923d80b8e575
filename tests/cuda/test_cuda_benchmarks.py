"""The GPU benchmarks run, on small inputs and on the CPU."""

import runpy
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("name", "scale", "wanted", "row", "rows", "summaries"),
    [
        # Rows of 32 bfloat16 are not wide, so only float32 is compared with a copy.
        ("segment", 0.002, "into 16,", "| max 1000x32 into 16, uniform |", 2, 3 + 2),
        (
            "pooling",
            0.01,
            "stride 2, backward",
            "| max 1x112x112x64 NHWC, window 3, stride 2",
            2,
            4,
        ),
        ("batch_norm", 0.03, "14x14", "| NHWC 1x14x14x512, ", 4, 4),
        ("elementwise", 0.001, "s", "| softplus_grad |", 2, 4),
    ],
)
def test_it_prints_its_tables(name, scale, wanted, row, rows, summaries, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    options = ["--device=cpu", f"--scale={scale}", "--rounds=1", f"-k={wanted}"]
    monkeypatch.setattr(sys, "argv", [name, *options])
    runpy.run_module(f"benchmarks.{name}.cuda", run_name="__main__")
    output = capsys.readouterr().out
    assert (output.count(row), output.count("- Speed over")) == (rows, summaries)
