"""Imports run one way, and private torch names stay in one package."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import torch_tfops
from torch_tfops._torch import lazy

PACKAGE = Path(torch_tfops.__file__).parent
FILES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(PACKAGE.rglob("*.py"))
}

# Each may import those before it.
BASE = ["_torch", "_dtensor", "_core"]
# With the other families that each needs.
FAMILIES = {
    "batch_norm": [],
    "convolution": [],
    "elementwise": ["batch_norm"],
    "embedding": ["segment"],
    "image": ["pooling", "segment"],
    "parallel_for": [],
    "pooling": [],
    "segment": [],
    "tensor_array": ["segment"],
}
ON_THE_FAMILIES = ["nn", "pyg", "scatter", "export", "convert", "distributed"]


def nodes(module):
    return ast.walk(ast.parse(FILES[module].read_text(encoding="utf-8")))


def imported_names(module):
    for node in nodes(module):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield ast.literal_eval(node.args[0])


def imports(module):
    names = (name for name in imported_names(module) if name.startswith("torch_tfops"))
    return {name if name in FILES else name.rpartition(".")[0] for name in names}


def part(module):
    return module.removeprefix("torch_tfops.").partition(".")[0]


def test_there_is_no_circle():
    graphlib.TopologicalSorter({module: imports(module) for module in FILES}).prepare()


@pytest.mark.parametrize("name", sorted({*map(part, FILES)} - {"torch_tfops"}))
def test_a_part_imports_only_those_below_it(name):
    if name in BASE:
        allowed = BASE[: BASE.index(name)]
    elif name in FAMILIES:
        allowed = BASE + FAMILIES[name]
    elif name == "__main__":
        allowed = [*BASE, "convert", "torch_tfops"]
    else:
        assert name in ON_THE_FAMILIES
        allowed = [*BASE, *FAMILIES, "torch_tfops"]
    used = {part(other) for module in FILES if part(module) == name for other in imports(module)}
    assert used <= {name, *allowed}


def test_private_torch_names_stay_in_one_package():
    private = re.compile(r"torch(\.\w+)*\._(?!_)")
    found = []
    for module in (module for module in FILES if part(module) != "_torch"):
        attributes = (ast.unparse(x) for x in nodes(module) if isinstance(x, ast.Attribute))
        found += [(module, x) for x in (*imported_names(module), *attributes) if private.match(x)]
    assert found == []


@pytest.mark.parametrize("name", lazy.NAMES)
def test_this_torch_has_each_name_that_compilation_needs(name):
    assert getattr(lazy, name) is not None


WITHOUT_THE_NAMES = """
import pkgutil, sys, torch

def resolve_name(name, resolve=pkgutil.resolve_name):
    return resolve(name + "renamed" if name.startswith("torch") else name)

pkgutil.resolve_name = resolve_name
import torch_tfops as tfops

assert not {"torch._dynamo", "torch._inductor", "torch.distributed.tensor"} & set(sys.modules)
x = torch.tensor([1.0, -2.0, 4.0], requires_grad=True)
tfops.unsorted_segment_sum(tfops.relu(x), [0, 0, 1], 2).sum().backward()
print(*(y.tolist() for y in (x.grad, tfops.scan(torch.add, x), tfops.vectorized_map(torch.neg, x))))
for function in tfops.relu, lambda x: tfops.scan(torch.add, x):
    try:
        print(torch.compile(function, backend="eager")(x).tolist())
    except Exception as error:
        print(" ".join(str(error).split()))
"""


def test_eager_ops_outlive_the_names_that_compilation_needs():
    command = [sys.executable, "-c", WITHOUT_THE_NAMES]
    values, relu, scan = subprocess.check_output(command, text=True).splitlines()
    assert values == "[1.0, 0.0, 1.0] [1.0, -1.0, 3.0] [-1.0, 2.0, -4.0]"
    error = re.compile(r"cannot compile .* which has no torch\._")
    assert error.search(scan)
    assert error.search(relu) or relu == "[1.0, 0.0, 4.0]"  # torch 2.11 traces it with none of them
