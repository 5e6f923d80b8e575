"""The benchmark records what it measures, and the manual shows what is recorded."""

import subprocess
import sys
from pathlib import Path

from benchmarks import docs

ROOT = Path(__file__).parents[1]


def test_the_manual_shows_the_recorded_figures():
    for page in docs.PAGES:
        text = page.read_text(encoding="utf-8")
        assert "<!-- generated" in text
        assert text == docs.filled(text, docs.read_tables()), "run python -m benchmarks.docs"


def test_a_run_replaces_only_its_own_rows(tmp_path):
    figures, path = docs.figures, tmp_path / "figures.csv"

    def record(family, cases, ours, whole_family):
        rows = {figures.Key(family, family, c): figures.Figure(c, ours, "peer", 1.0) for c in cases}
        figures.record(path, rows, whole_family, ["first", "second"])
        return [(key.case, figure.ours) for key, figure in figures.read(path).items()]

    record("second", "x", 1.0, "second")
    assert record("first", "ab", 2.0, "first") == [("a", 2), ("b", 2), ("x", 1)]
    assert record("first", "a", 3.0, None) == [("a", 3), ("b", 2), ("x", 1)]
    assert record("first", "b", 4.0, "first") == [("b", 4), ("x", 1)]


def test_everyday_calls_run_without_tensorflow_or_jax(tmp_path):
    path = tmp_path / "figures.csv"
    program = "import sys, benchmarks.__main__ as benchmarks; benchmarks.main()"
    program += "; assert not {'tensorflow', 'jax'} & {*sys.modules}"
    options = ["--family=everyday", "-k=sum 64x8", "--rounds=1", f"--record={path}"]
    subprocess.run([sys.executable, "-c", program, *options], cwd=ROOT, check=True)
    passes = [key.table.removeprefix("Everyday calls, ") for key in docs.figures.read(path)]
    assert passes == ["forward", "with backward", "no accelerator"]
