"""The CUDA kernels of formulas, a gather's winners and distinct indices, against portable forms."""

import itertools
import random

import pytest
import torch
from torch.testing import assert_close

from tests.helpers.cuda.harness import (
    EMULATOR,
    assert_same,
    clean_state,  # noqa: F401
    control,
    emulator_only,
    run_cuda,
    take_failed_assertions,
)
from tests.helpers.cuda.segment_cases import mixed_ids, use_method
from torch_tfops.segment._edges._sparse_primitives import Distinct
from torch_tfops.segment._formulas._primitives import Evaluate, GatherWinners
from torch_tfops.segment._formulas._terms import Formula
from torch_tfops.segment._ids._primitives import Group

pytestmark = pytest.mark.kernel

ROWS, COUNT = 6, 7
FUNCTIONS = "one", "exp", "half_square", "rectifier", "step"


def make_edges(is_grouped):
    """The index of a dropped edge is not checked."""
    ids = mixed_ids()
    indices = torch.randint(ROWS, ids.shape).masked_fill(ids < 0, -5).int()
    return indices, ids, *(Group.op(ids, COUNT, "test") if is_grouped else (None, None))


def operand(choose, rows, heads, width, dtype):
    """Broadcast, expanded, or with gaps that spoil its alignment."""
    heads, width, gap = choose([heads, heads, 1]), choose([width, width, 1]), choose([0, 0, 1])
    values = (torch.randint(-4, 5, (rows, heads, width + gap)) / 2).to(dtype)[..., gap:]
    return choose([values, values, values[..., :1].expand_as(values)])


def arguments(formula, by_edge, heads, width, edges):
    return *formula, by_edge, heads, width, COUNT, *edges, None, None, "test"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("heads", "width"), [(1, 1), (3, 5), (2, 4), (1, 36)])
@pytest.mark.parametrize("by_edge", [False, True])
def test_random_formulas(by_edge, heads, width, dtype):
    choose = random.Random(width).choice
    use_method("radix sort" if heads == 1 else "counting sort")
    results = itertools.cycle([(heads, width), (heads, 1), (1, width), (1, 1)])
    for function, result in zip(FUNCTIONS, results, strict=False):
        edges = make_edges(choose([False, True]))
        sides = [ROWS, COUNT, len(edges[1])]
        operands = [
            operand(choose, rows, heads, width, dtype) for rows in [*sides, *sides, sides[2]]
        ]
        operands = [x if at in (0, 4) else choose([x, x, None]) for at, x in enumerate(operands)]
        operands = operands[:3] + [None] * 4 if function == "one" else operands
        scales_id_term = operands[3] is None or choose([False, True])
        formula = Formula(*operands, scales_id_term, function, choose([0.0, 0.25, 1.0]))
        args = arguments(formula, by_edge, *result, edges)
        wide = [x.double() if torch.is_tensor(x) and x.dtype == dtype else x for x in args]
        found, expected = run_cuda(Evaluate.overload, *args), Evaluate.portable(*wide).to(dtype)
        if function == "exp":  # whose terms cancel
            assert_close(
                found, expected, rtol=0, atol=64 * torch.finfo(dtype).eps * expected.abs().max()
            )
        else:
            assert_same(found, expected)


@pytest.mark.parametrize("by_edge", [False, True])
def test_a_closed_edge_hides_a_nan(by_edge):
    term = torch.tensor([-torch.inf, 0.0]).view(2, 1, 1)
    factor = torch.tensor([torch.nan, 3.0]).view(2, 1, 1)
    formula = Formula(edge_factor=factor, edge_term=term, function="exp")
    args = arguments(formula, by_edge, 1, 1, (None, torch.arange(2), None, None))
    assert run_cuda(Evaluate.overload, *args).flatten()[:2].tolist() == [0, 3]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32], ids=str)
@pytest.mark.parametrize("is_grouped", [False, True])
def test_winners(dtype, is_grouped):
    use_method("atomics")
    indices, ids, *grouping = make_edges(is_grouped)
    for width, has_indices in (3, True), (4, True), (4, False):
        data = torch.randint(-2, 3, (ROWS if has_indices else len(ids), 2, width)).to(dtype)
        best = torch.randint(-2, 3, (COUNT, 2, width)).to(dtype)
        weights = None
        if dtype == torch.float32 and has_indices:
            data[-1, 0, 0], weights = torch.nan, torch.randint(-1, 3, (len(ids), 2)).float()
        args = data, weights, best, indices if has_indices else None, ids, *grouping, "test"
        assert_same(run_cuda(GatherWinners.overload, *args), GatherWinners.portable(*args))


@pytest.mark.parametrize(
    ("edges", "rows"), [(0, 3), (1, 1), (300, 7), (300, 2**32 - 1), (6000, 900)]
)
def test_distinct(edges, rows):
    if EMULATOR:
        control("runs_backwards").value = rows == 7
    for lowest, top in (0, 5), (-2, 5), (-2, 0):
        ids = torch.randint(lowest, top, (edges,), dtype=torch.int32)
        indices = torch.randint(rows, (2 * edges,))[::2].masked_fill_(ids < 0, -7)
        args = indices, ids, rows, "test"
        assert_same(run_cuda(Distinct.overload, *args), Distinct.portable(*args))


@emulator_only
@pytest.mark.parametrize(("index", "id", "rows"), [(-1, 0, 2), (2, 0, 2), (0, 0, 0), (0, COUNT, 2)])
def test_a_bad_edge_asserts(index, id, rows):
    table, edges = torch.ones(rows, 1, 4), (torch.tensor([index]), torch.tensor([id]), None, None)
    calls = [
        (Evaluate, *arguments(Formula(table), by_edge, 1, 4, edges)) for by_edge in (False, True)
    ]
    calls += [(GatherWinners, table, None, torch.ones(COUNT, 1, 4), *edges, "test")]
    calls += [(Distinct, *edges[:2], rows, "test")] * (id == 0)
    for primitive, *args in calls:
        run_cuda(primitive.overload, *args)
        assert take_failed_assertions() > 0
