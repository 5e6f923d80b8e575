"""Segment ops on DTensors: edge values across ranks, and what the ranks send each other."""

import functools
import math

import pytest
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.testing import assert_close

import torch_tfops as tfops
from tests.helpers.distributed.checks import check, place, whole
from tests.helpers.distributed.ranks import on_ranks

REDUCTIONS = "sum", "mean", "min", "max"
ROWS, COLUMNS, SEGMENTS = 101, 3, 4
NAN, INF = math.nan, math.inf


def grouped(reduction, data, ids, count, weights=None, indices=None, **options):
    segments = tfops.Segments(ids, count)
    options.update(weights=weights, indices=indices)
    return tfops.segment_reduce(data, segments, reduction, **options)


def function_of(kind, reduction, **options):
    if kind == "grouped":
        return functools.partial(grouped, reduction, **options)
    return functools.partial(getattr(tfops, f"{kind}_{reduction}"), **options)


KINDS = "unsorted_segment", "segment", "grouped"
OTHERS = "sqrt_n", "softmax", "logsumexp", "argmax"
each_kind = pytest.mark.parametrize("kind", KINDS)
each_reduction = pytest.mark.parametrize(
    ("kind", "reduction"),
    [
        *((kind, r) for kind in KINDS for r in REDUCTIONS),
        *((KINDS[0], r) for r in OTHERS),
        *(("grouped", r) for r in ("logsumexp", "argmax", "var")),
        *(("segment", r) for r in ("softmax", "log_softmax")),
    ],
)


def sample(kind, rows=ROWS):
    """Few values, so there are ties across ranks. The last segment is empty."""
    data = torch.randint(-3, 3, (rows, COLUMNS)).double()
    ids = torch.randint(-1, SEGMENTS - 1, (rows,))
    return data, ids.abs().sort().values if kind == "segment" else ids, SEGMENTS


@each_reduction
@on_ranks(2)
def test_only_results_cross_between_shards_of_rows(mesh, kind, reduction):
    # Segments gathers sharded ids, once, as it is built.
    for ids in None, Replicate(), *[Shard(0)] * (kind != "grouped"):
        sent = check(mesh, function_of(kind, reduction), sample(kind), [Shard(0), ids], order=2)
        assert 0 < max(sent) <= SEGMENTS * COLUMNS, sent


@each_reduction
@on_ranks(2)
def test_shards_of_columns_send_nothing(mesh, kind, reduction):
    assert check(mesh, function_of(kind, reduction), sample(kind), [Shard(1)], order=2) == []


@each_reduction
@on_ranks(2)
def test_empty_shards(mesh, kind, reduction):
    function = function_of(kind, reduction)
    for rows in 0, 1:
        check(mesh, function, sample(kind, rows), [Shard(0), Shard(0)])
    data, *rest = sample(kind, 5)
    check(mesh, function, (data[:, :1], *rest), [Shard(1)])


@each_reduction
@on_ranks(2)
def test_partial_inputs_and_gradients(mesh, kind, reduction):
    function, (data, *rest) = function_of(kind, reduction), sample(kind)
    check(mesh, function, (data, *rest), [Partial()])
    check(mesh, function, (data, *rest), [Partial(), Shard(0)], upstream=Shard(1))
    check(mesh, function, (data[:, :1], *rest), [Shard(0)], upstream=Partial())


@each_reduction
@on_ranks(2)
def test_values_that_are_not_finite_on_either_rank(mesh, kind, reduction):
    pairs = [NAN, 1], [1, NAN], [-NAN, 1], [-INF, -INF], [INF, INF], [INF, -INF], [-0.0, 0.0]
    for dtype in torch.float32, torch.float64:
        data = torch.tensor(pairs, dtype=dtype).T
        check(mesh, function_of(kind, reduction), (data, torch.tensor([0, 0]), 2), [Shard(0)])


@on_ranks(2)
def test_ties_on_all_ranks_share_the_gradient(mesh):
    data = place(torch.tensor([7.0, 7.0, NAN, 7.0, 2.0]), mesh, Shard(0)).requires_grad_()
    tfops.unsorted_segment_max(data, [0, 0, -1, 0, 0], 1).sum().backward()
    assert data.grad.placements == (Shard(0),), data.grad.placements
    assert_close(whole(data.grad), torch.tensor([1, 1, 0, 1, 0]) / 3)


@each_kind
@on_ranks(2)
def test_empty_value_is_only_for_a_segment_that_is_empty_everywhere(mesh, kind):
    for dtype, fill in (torch.float32, 9), (torch.int64, 2**62 + 1):
        data = place(torch.tensor([-4, -6, -1, -2], dtype=dtype), mesh, Shard(0))
        out = function_of(kind, "max", empty_value=fill)(data, [0, 0, 2, 2], 3)
        assert_close(whole(out), torch.tensor([-4, fill, -1], dtype=dtype), rtol=0, atol=0)


@each_kind
@on_ranks(2)
def test_halves_are_rounded_once(mesh, kind):
    for dtype, large in (torch.bfloat16, 256), (torch.float16, 2048):
        data = place(torch.tensor([large, 1, 1, 0], dtype=dtype), mesh, Shard(0))
        for reduction, expected in ("sum", large + 2), ("mean", (large + 2) / 4):
            out = whole(function_of(kind, reduction)(data, [0] * 4, 1))
            assert_close(out, torch.tensor([expected], dtype=dtype), rtol=0, atol=0)


@each_kind
@on_ranks(2)
def test_dtypes_that_back_ends_lack(mesh, kind):
    ids = torch.tensor([0, 0, 0, 2])
    values = {
        torch.int16: [30000, 30000, 30000, -5],
        torch.uint64: [1, 3, 2**63 + 4, 2**63],
        torch.complex64: [1j, 2, 3 - 1j, 4],
    }
    for dtype, data in values.items():
        for reduction in REDUCTIONS[:2] if dtype.is_complex else REDUCTIONS:
            args = torch.tensor(data, dtype=dtype), ids, 3
            check(mesh, function_of(kind, reduction), args, [Shard(0)])


@on_ranks(2)
def test_sorted_ids_give_the_length_and_are_checked_across_ranks(mesh):
    for ids in [0, 2, 2, 2, 5], [3], []:
        args = torch.randn(len(ids)), torch.tensor(ids, dtype=torch.int32)
        check(mesh, tfops.segment_mean, args, [Shard(0), Shard(0)])
    data, ids = (place(torch.tensor([0, 3, 1, 4]), mesh, Shard(0)) for _ in range(2))
    with pytest.raises(ValueError, match=r"each shard: segment_ids has 1 .* must not decrease"):
        tfops.segment_sum(data, ids)


@pytest.mark.parametrize("reduction", [*REDUCTIONS, "sqrt_n"])
@on_ranks(2)
def test_weighted_rows_stay_on_their_ranks(mesh, reduction):
    data, ids, count = sample("grouped")
    args = data.masked_fill(ids[:, None] < 0, NAN), ids, count, torch.rand(ROWS).double() + 1
    sent = check(mesh, function_of("grouped", reduction), args, [Shard(0), None, None, Shard(0)])
    assert max(sent) <= SEGMENTS * COLUMNS, sent


@pytest.mark.parametrize(
    "reduction",
    [
        "mean",
        "max",
        *(pytest.param(r, marks=pytest.mark.exhaustive) for r in ("prod", "logsumexp")),
    ],
)
@on_ranks(2)
def test_messages_along_edges(mesh, reduction):
    function, (_, ids, count) = function_of("grouped", reduction), sample("grouped")
    nodes, sources = torch.randint(-2, 3, (5, 3, 2)).double(), torch.randint(5, (ROWS,))
    for heads in (), (3,), (3, 2):
        args = nodes, ids, count, torch.randint(1, 3, (ROWS, *heads)).double(), sources
        sent = check(mesh, function, args, [Shard(0), None, None, Shard(0), Shard(0)])
        assert reduction == "prod" or max(sent) <= nodes.numel(), sent
        if reduction in REDUCTIONS:
            check(mesh, function, args, [Shard(1)])
            check(mesh, function, args, [Shard(2)])


@on_ranks(2)
def test_a_table_cut_by_columns_sends_nothing(mesh):
    _, bags, count = sample("segment")
    args = torch.randn(9, 5), torch.randint(9, (ROWS,)), bags, count
    assert check(mesh, tfops.sparse_segment_mean, args, [Shard(1)]) == []
    check(mesh, tfops.sparse_segment_mean, (args[0][:, :1], *args[1:]), [Shard(0)], 1, Partial())


@on_ranks(2)
def test_ids_of_several_dimensions(mesh):
    args = torch.randn(4, 2, 3), torch.randint(-1, 3, (4, 2)), 3
    for function in tfops.unsorted_segment_max, tfops.unsorted_segment_softmax:
        for dim in 0, 2:
            assert max([0, *check(mesh, function, args, [Shard(dim)])]) <= 3 * 3
    with pytest.raises(RuntimeError, match="flatten"):
        check(mesh, tfops.unsorted_segment_max, (args[0][:3], args[1][:3], 3), [Shard(0)])


@on_ranks(2)
def test_a_sparse_gradient_is_refused(mesh):
    table = place(torch.ones(4, 2), mesh, Shard(1))
    with pytest.raises(NotImplementedError, match="sparse_segment_sum: sparse_gradient=True"):
        tfops.sparse_segment_sum(table, [0], [0], sparse_gradient=True)


@on_ranks(2)
def test_shards_that_torch_would_not_cut_are_refused(mesh):
    local = torch.ones(3 if mesh.get_local_rank() else 1)
    data = DTensor.from_local(local, mesh, [Shard(0)], shape=(4,), stride=(1,))
    with pytest.raises(ValueError, match=r"must be cut into \[2, 2\] along dimension 0"):
        tfops.unsorted_segment_argmax(data, [0] * 4, 1)
