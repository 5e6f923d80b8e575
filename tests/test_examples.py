"""The examples, in the docstrings, the docs and examples/, do what they say."""

import doctest
import operator
import re
import subprocess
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


PUBLIC_NAMES = {*tfops.__all__, *(f"nn.{name}" for name in tfops.nn.__all__)} - {"nn"}


@pytest.mark.parametrize("name", sorted(PUBLIC_NAMES))
def test_docstring(name):
    run_doctest(operator.attrgetter(name)(tfops).__doc__, name)


def test_docs():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    run_doctest("\n".join(re.findall(r"```pycon\n(.*?)```", text, re.DOTALL)), "docs")


def gcn_accuracy(*options):
    output = subprocess.check_output(
        [sys.executable, ROOT / "examples/gcn.py", *options], text=True
    )
    return float(re.search(r"mean test accuracy: ([\d.]+)%", output)[1])


@pytest.mark.parametrize("options", [[], ["--compile"]], ids=["eager", "compiled"])
def test_gcn_splits_the_karate_club(options):
    assert gcn_accuracy(*options) >= 90


def test_gcn_learns_from_the_edges_of_a_file(tmp_path):
    # Two cliques. No two nodes share a feature, so only the edges can pass a label on.
    labels = np.arange(20) // 10
    edges = np.stack(np.nonzero((labels[:, None] == labels) & ~np.eye(20, dtype=bool)))
    known = np.arange(20) % 10 == 0
    path = tmp_path / "graph.npz"
    np.savez(path, x=np.eye(20), edge_index=edges, y=labels, train_mask=known, test_mask=~known)
    assert gcn_accuracy("--graph", path) == 100
