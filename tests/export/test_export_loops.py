"""Loops in ONNX: nested in each other and in branches, and over no rows."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import torch_tfops as tfops
from tests.helpers.export.programs import Call, Onnx, export
from torch_tfops.export import lower

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

T = torch.tensor
slow = pytest.mark.exhaustive


def doubled(x, n):
    return tfops.while_loop(lambda i, _: i < n, lambda i, x: (i + 1, x * 2), (0, x))[1]


def repeat(step, x, n):
    return tfops.while_loop(lambda i, _: i < n, lambda i, x: (i + 1, step(x, i)), (0, x))[1]


def while_in_while(x, n):
    return repeat(doubled, x, n)


def while_in_map(x, n):
    return tfops.map_fn(lambda row: doubled(row, n), x)


def while_in_branch(x, n):
    return torch.cond(n > 1, lambda x: doubled(x, n), torch.neg, (x,))


def scan_in_while(x, n):
    return repeat(lambda x, _: tfops.scan(torch.add, x), x, n)


def branch_in_while(x, n):
    return repeat(lambda x, i: torch.cond(i > 0, torch.neg, torch.square, (x,)), x, n)


def indexing_cond(x, n):
    return tfops.while_loop(lambda i: x[i, 0] > 0, lambda i: i + 1, [0], maximum_iterations=n)[0]


def to_onnx(way, function, args):
    if way == "direct":
        return Onnx(Call(function), tuple(args))
    return Onnx(lower(export(function, args), differentiable=way == "differentiable"))


def cases(programs, quick):
    ways = "direct", "differentiable", "for inference"
    pairs = [(program, way) for program in programs for way in ways]
    params = [pytest.param(*pair, marks=[] if pair in quick else slow) for pair in pairs]
    return pytest.mark.parametrize(("program", "way"), params)


@cases(
    [while_in_while, while_in_map, while_in_branch, scan_in_while, branch_in_while, indexing_cond],
    [(while_in_while, "direct"), (while_in_map, "for inference")],
)
def test_nested_loops(program, way):
    x = T([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
    model = to_onnx(way, program, (x, T(2)))
    for n in map(T, (3, 0, 1)):
        assert_close(model(x, n), [program(x, n)])


def over_rows(x, start):
    return (
        tfops.map_fn(lambda row: (row * start, row.sum() > 0), x),
        tfops.scan(torch.add, x, start),
        tfops.scan(torch.add, x),
        tfops.scan(torch.add, x, reverse=True),
        tfops.foldl(torch.add, x, start),
        tfops.foldr(torch.add, x, start),
    )


@pytest.mark.parametrize("differentiable", [False, pytest.param(True, marks=slow)])
def test_no_rows_give_nothing_or_the_initial_value(differentiable):
    start, rows = T([1.0, 2.0]), torch.export.Dim.DYNAMIC
    program = torch.export.export(
        Call(over_rows), (torch.ones(4, 2), start), dynamic_shapes=(({0: rows}, None),)
    )
    model = Onnx(lower(program, differentiable=differentiable))
    empty = torch.ones(0, 2)
    expected = [empty, torch.ones(0, dtype=torch.bool), empty, empty, empty, start, start]
    assert_close(model(empty, start), expected)
    for x in torch.randn(1, 2), torch.randn(5, 2):
        assert_close(model(x, start), tree_leaves(over_rows(x, start)))


@slow
def test_a_scan_of_any_length_is_packaged(tmp_path):
    start, rows = T([1.0, 2.0]), torch.export.Dim.DYNAMIC
    program = torch.export.export(
        Call(over_rows), (torch.ones(4, 2), start), dynamic_shapes=(({0: rows}, None),)
    )
    lowered, path = lower(program, differentiable=False), f"{tmp_path}/package.pt2"
    package = torch._inductor.aoti_load_package(
        torch._inductor.aoti_compile_and_package(lowered, package_path=path)
    )
    x = torch.randn(7, 2)
    assert_close(package(x, start), over_rows(x, start))
