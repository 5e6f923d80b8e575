"""Each patch fits this torch, and switches off alone if its target is gone."""

import importlib.util
import json
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.helpers.processes import ROOT, run_python
from torch_tfops._torch import lazy, patches
from torch_tfops._torch.patches import PATCHES, Patch

NAMES = [name for name in PATCHES if patches.is_needed(name)]
if not importlib.util.find_spec("torch_geometric") or torch.__version__ >= "2.16":
    NAMES.remove("FusedAggregation")
if not importlib.util.find_spec("onnxscript"):
    NAMES.remove("nested loops in ONNX")


def test_each_row_names_a_test_that_exists():
    source = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("tests/**/test_*.py"))
    assert [name for name, row in PATCHES.items() if f"def {row.test}(" not in source] == []


@pytest.mark.parametrize("name", NAMES)
def test_this_torch_has_each_target(name, monkeypatch):
    find = patches._find
    monkeypatch.setattr(patches, "_find", lambda target: (find(target)[0], lambda new: None))
    assert (patches.wraps if PATCHES[name].arguments else patches.extends)(name)(id)() == ""


@pytest.mark.parametrize("name", lazy.NAMES)
def test_this_torch_has_each_name_that_compilation_needs(name):
    assert getattr(lazy, name) is not None


def test_without_its_target_a_patch_warns_once_and_the_program_stays_right():
    names = [*NAMES, "speculate_subgraph"]
    lines = run_python("-m", "tests.helpers.without_patches", *names)
    assert [json.loads(line)[0] for line in lines] == names
    for name, warned, error in map(json.loads, lines):
        assert not error, f"without {name}:\n{error}"
        assert len(warned) == 1, (name, warned)
        assert "\n" not in warned[0]
        assert PATCHES.get(name, PATCHES["loops in Dynamo"]).without in warned[0]


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        (lambda a, b, new=1: a + b + new, 16),
        (lambda a, b, new: a + b + new, 16),
        (lambda a: a, None),
    ],
)
def test_a_target_may_gain_arguments_but_not_lose_any(target, expected, monkeypatch):
    module = SimpleNamespace(target=target)
    monkeypatch.setitem(sys.modules, "some_module", module)
    monkeypatch.setitem(PATCHES, "row", Patch("some_module:target", "", "it is off", arguments=2))
    install = patches.wraps("row")(lambda target, *args, **kwargs: 2 * target(*args, **kwargs))
    if expected is None:
        with pytest.warns(UserWarning, match="it is off, since some_module:target has changed"):
            assert install()
        assert module.target is target
    else:
        assert (install(), module.target(1, 2, new=5)) == ("", expected)


WITHOUT_THE_NAMES = """
import pkgutil, sys, torch

def resolve_name(name, resolve=pkgutil.resolve_name):
    return resolve(name + "renamed" if name.startswith("torch") else name)

pkgutil.resolve_name = resolve_name
import torch_tfops as tfops

x = torch.tensor([1.0, -2.0, 4.0], requires_grad=True)
tfops.unsorted_segment_sum(tfops.relu(x), [0, 0, 1], 2).sum().backward()
print(*(y.tolist() for y in (x.grad, tfops.scan(torch.add, x), tfops.vectorized_map(torch.neg, x))))
"""


def test_eager_ops_outlive_every_name_that_compilation_needs():
    assert run_python("-c", WITHOUT_THE_NAMES) == [
        "[1.0, 0.0, 1.0] [1.0, -1.0, 3.0] [-1.0, 2.0, -4.0]"
    ]
