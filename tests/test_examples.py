"""The examples, in the docstrings, the docs and examples/, do what they say."""

import doctest
import operator
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import torch_tfops as tfops

ROOT = Path(__file__).parents[1]


def run_doctest(text, name):
    names = {"torch": torch, "tfops": tfops}
    test = doctest.DocTestParser().get_doctest(text, names, name, name, 0)
    result = doctest.DocTestRunner().run(test)
    assert result.attempted > 0
    assert result.failed == 0


PUBLIC_NAMES = {
    *tfops.__all__,
    *(
        f"{part}.{name}"
        for part in ("export", "image", "nn")
        for name in getattr(tfops, part).__all__
    ),
} - {"export", "image", "nn"}


@pytest.mark.parametrize("name", sorted(PUBLIC_NAMES))
def test_docstring(name):
    run_doctest(operator.attrgetter(name)(tfops).__doc__, name)


def test_docs():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    run_doctest("\n".join(re.findall(r"```pycon\n(.*?)```", text, re.DOTALL)), "docs")


@pytest.fixture
def run_example(monkeypatch, capsys):
    """Runs an example as a program, and returns what it prints."""

    def run(name, *options):
        monkeypatch.syspath_prepend(ROOT / "examples")
        monkeypatch.setattr(sys, "argv", [name, *map(str, options)])
        runpy.run_path(f"{ROOT}/examples/{name}.py", run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture
def accuracy(run_example):
    return lambda *args: float(re.search(r"mean test accuracy: ([\d.]+)%", run_example(*args))[1])


def test_per_example_gradients_match_a_loop(run_example):
    assert "the 9 gradients agree" in run_example("per_example", "--batch=9")


@pytest.mark.parametrize("name", ["gcn", "gat"])
@pytest.mark.parametrize(
    "options",
    [[], pytest.param(["--compile"], marks=pytest.mark.exhaustive)],
    ids=["eager", "compiled"],
)
def test_it_splits_the_karate_club(accuracy, name, options):
    assert accuracy(name, "--seeds=2", "--epochs=200", *options) >= 90


@pytest.mark.parametrize("name", ["gcn", "gat"])
def test_it_learns_from_the_edges_of_a_file(accuracy, name, tmp_path):
    # Two cliques. No two nodes share a feature, so only the edges can pass a label on.
    labels = np.arange(20) // 10
    edges = np.stack(np.nonzero((labels[:, None] == labels) & ~np.eye(20, dtype=bool)))
    known = np.arange(20) % 10 == 0
    path = tmp_path / "graph.npz"
    np.savez(
        path,
        x=np.eye(20),
        edge_index=edges,
        y=labels,
        train_mask=known,
        test_mask=~known,
        val_mask=known,
    )
    assert accuracy(name, "--graph", path, "--seeds=1", "--epochs=100") == 100
