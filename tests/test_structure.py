"""Imports run one way, and private torch names stay where they are allowed."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import torch_tfops
from tests.helpers.processes import run_python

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
    "loops": ["tensor_array"],
    "parallel_for": [],
    "pooling": [],
    "segment": [],
    "tensor_array": ["segment"],
}
ON_THE_FAMILIES = ["nn", "pyg", "scatter", "export", "convert", "distributed", "_backend"]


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
    elif name == "_check":
        allowed = [*BASE, "scatter", "torch_tfops"]
    elif name == "__main__":
        allowed = [*BASE, "_check", "convert", "scatter", "torch_tfops"]
    else:
        assert name in ON_THE_FAMILIES
        allowed = [*BASE, *FAMILIES, "torch_tfops"]
    used = {part(other) for module in FILES if part(module) == name for other in imports(module)}
    assert used <= {name, *allowed}


def test_a_family_is_entered_by_its_public_names_or_its_one_internal_module():
    assert [
        (module, other)
        for module in FILES
        for other in imports(module)
        if part(other) in FAMILIES and part(other) != part(module)
        if other.removesuffix("._internal") != f"torch_tfops.{part(other)}"
    ] == []


def test_private_torch_names_stay_in_two_packages():
    private = re.compile(r"torch(\.\w+)*\._(?!_)")
    found = []
    allowed = "torch_tfops._torch", "torch_tfops.loops._compiler"
    for module in (module for module in FILES if not module.startswith(allowed)):
        attributes = (ast.unparse(x) for x in nodes(module) if isinstance(x, ast.Attribute))
        found += [(module, x) for x in (*imported_names(module), *attributes) if private.match(x)]
    assert found == []


def test_importing_the_package_imports_no_compiler():
    program = """
import sys, torch, torch_tfops as tfops
tfops.scan(torch.add, tfops.unsorted_segment_sum(tfops.relu(torch.ones(2)), [0, 1], 2))
print({"torch._dynamo", "torch._inductor", "torch.distributed.tensor"} & set(sys.modules))
"""
    assert run_python("-c", program) == ["set()"]
