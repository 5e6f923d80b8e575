"""The gather kernels, on every instruction set, against a loop."""

import pytest
import torch
from torch.testing import assert_close

import torch_tfops as tfops
from tests.helpers.instruction_sets import using_isa
from tests.helpers.op_info import COMPLEX, INTEGERS, random_tensor
from tests.helpers.segment.messages import FUSED, graph, looped, with_gradients
from torch_tfops._core import native

pytestmark = pytest.mark.kernel


def fused(ids, count, reduction, indices):
    segments = tfops.Segments(ids, count)
    return lambda x, w: tfops.segment_reduce(x, segments, reduction, indices=indices, weights=w)


def check(data, weights, indices, ids, count, reduction):
    found = with_gradients(fused(ids, count, reduction, indices), data, weights)
    wide = [
        x if x is None else x.to(torch.promote_types(x.dtype, torch.float64))
        for x in (data, weights)
    ]
    expected = with_gradients(lambda x, w: looped(x, ids, count, reduction, indices, w), *wide)
    assert_close(found, [x.to(data.dtype) for x in expected])


def halves(*shape, dtype=torch.float64, device="cpu"):
    """Few distinct values, so that there are ties and zeros, and products are exact."""
    return (torch.randint(-2, 5, shape) / 2).to(device, dtype)


@pytest.mark.parametrize("reduction", FUSED)
@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str
)
def test_every_shape_of_row_and_head(kernel_device, dtype, reduction):
    indices, ids = graph(9, 30, 8, kernel_device)
    rows = [(), (3,), (7,), (12,), (27,), (64,), (131,), (2, 1), (3, 5), (3, 8), (2, 48), (19, 1)]
    for row in rows:
        data = halves(9, *row, dtype=dtype, device=kernel_device)
        check(data, None, indices, ids, 8, reduction)
        for heads in {(), row[:1]}:
            weights = halves(30, *heads, dtype=dtype, device=kernel_device)
            if reduction in ("mean", "sqrt_n"):
                weights = weights.abs() + 1
            check(data, weights, indices, ids, 8, reduction)


@pytest.mark.parametrize("reduction", FUSED)
@pytest.mark.parametrize("weighted", [False, True])
def test_without_indices(kernel_device, reduction, weighted):
    for width in 1, 40:
        _, ids = graph(1, 50, 6, kernel_device)
        weights = halves(50, device=kernel_device).abs() + 1 if weighted else None
        check(halves(50, width, device=kernel_device), weights, None, ids, 6, reduction)


@pytest.mark.parametrize("reduction", ["sum", "mean", "max"])
@pytest.mark.parametrize("heads", [None, (), (5,)])
def test_long_segments_and_popular_rows(kernel_device, reduction, heads):
    indices = (torch.rand(20_000, device=kernel_device) ** 8 * 50).long()
    ids = (torch.rand(20_000, device=kernel_device) ** 8 * 30).long()
    weights = None if heads is None else halves(20_000, *heads, device=kernel_device).abs() + 1
    check(halves(50, 5, 16, device=kernel_device), weights, indices, ids, 31, reduction)


@pytest.mark.parametrize(
    ("nodes", "edges", "count", "width"),
    [
        (300, 200_003, 129, 1),  # blocks of a scatter
        (150_001, 70_001, 140_001, 3),  # its owners, and far tables
        (900, 301, 700, 40),  # wide rows that scatter
        (131, 40_009, 40_000, 33),  # a sort in buckets
        (40_000, 33_000, 3, 16),  # fewer segments than buckets
        (500, 9_001, 35_000, 65),  # dot products in grouped order
    ],
)
@pytest.mark.parametrize("id_dtype", [torch.int32, torch.int64], ids=str)
def test_sums_by_every_walk(kernel_device, set_threads, nodes, edges, count, width, id_dtype):
    set_threads(3)
    indices, ids = graph(nodes, edges, count, kernel_device)
    kept = ids >= 0

    def plain(x, w):
        rows = x[indices[kept]] * (1 if w is None else w[kept, None])
        return x.new_zeros(count, width).index_add_(0, ids[kept], rows)

    data, weights = (
        halves(*shape, dtype=torch.float32, device=kernel_device)
        for shape in [(nodes, width), (edges,)]
    )
    for factors in None, weights:
        found = with_gradients(
            fused(ids.to(id_dtype), count, "sum", indices.to(id_dtype)), data, factors
        )
        assert_close(found, with_gradients(plain, data, factors), rtol=0, atol=0)


@pytest.mark.parametrize("width", [1, 12])
def test_bits_of_a_scattered_gather_repeat(set_threads, width):
    indices, ids = graph(3_000, 200_000, 2_000)
    inputs, results = (torch.randn(3_000, width), torch.rand(200_000)), []
    for threads, isa in zip((1, 2, 7), native.ISAS * 3, strict=False):
        set_threads(threads)
        with using_isa(isa):
            results.append(with_gradients(fused(ids, 2_000, "sum", indices), *inputs))
    assert_close(results[1:], [results[0]] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", COMPLEX, ids=str)
@pytest.mark.parametrize("reduction", ["sum", "mean", "prod"])
def test_complex_tables(kernel_device, dtype, reduction):
    data = torch.complex(*halves(2, 6, 3, device=kernel_device)).to(dtype)
    check(data, None, *graph(6, 12, 5, kernel_device), 5, reduction)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_tables(kernel_device, dtype):
    data, (indices, ids) = (
        random_tensor((6, 19), dtype, kernel_device),
        graph(6, 12, 5, kernel_device),
    )
    for reduction in "sum", "prod", "min", "max":
        expected = looped(data.long(), ids, 5, reduction, indices)
        assert_close(fused(ids, 5, reduction, indices)(data, None), expected.to(dtype))
    assert_close(
        fused(ids, 5, "mean", indices)(data, None).double(),
        looped(data.double(), ids, 5, "mean", indices),
        rtol=1e-6,
        atol=0,
    )


@pytest.mark.parametrize("reduction", ["sum", "mean", "max"])
def test_bits_depend_on_neither_threads_nor_instruction_set_nor_strides(set_threads, reduction):
    indices, ids = graph(300, 30_000, 200)
    ids[:9000] = 3
    indices[:9000] %= 300
    data, weights = torch.randn(300, 2, 24), torch.rand(30_000, 2)
    expected = with_gradients(fused(ids, 200, reduction, indices), data, weights)

    def every_other(tensor):
        return torch.stack([tensor, tensor], -1)[..., 0]

    strided = fused(ids.int(), 200, reduction, every_other(indices.int()))
    for isa, threads in zip(native.ISAS, [1, 3, 5], strict=False):
        set_threads(threads)
        with using_isa(isa):
            found = with_gradients(strided, every_other(data), every_other(weights))
        assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("reduction", FUSED)
def test_dropped_edges_and_unused_rows_get_exactly_zero(kernel_device, reduction):
    data = torch.tensor([2.0, torch.nan], device=kernel_device)
    weights = torch.tensor([1.0, torch.nan], device=kernel_device)
    reduce = fused(torch.tensor([0, -1], device=kernel_device), 1, reduction, [0, 1])
    out, by_data, by_weights = with_gradients(reduce, data, weights)
    assert (out.tolist(), by_data.tolist(), by_weights[1].item()) == ([2], [-2, 0], 0)


@pytest.mark.parametrize("reduction", FUSED)
@pytest.mark.parametrize(
    ("nodes", "edges", "count", "width"), [(0, 3, 2, 4), (3, 0, 2, 4), (3, 3, 0, 4), (3, 3, 2, 0)]
)
def test_nothing_to_reduce(kernel_device, reduction, nodes, edges, count, width):
    ids = torch.full((edges,), -1, device=kernel_device)
    data = torch.ones(nodes, width, device=kernel_device)
    for weights in None, torch.ones(edges, device=kernel_device):
        out, *grads = with_gradients(fused(ids, count, reduction, ids), data, weights)
        assert_close(out, data.new_full((count, width), reduction == "prod"))
        assert not any(grad.any() for grad in grads)


@pytest.mark.parametrize("bad", [-1, 2, 2**32])
@pytest.mark.parametrize(("repeats", "width"), [(1, 3), (5, 40), (20_000, 40)])
def test_a_bad_index_is_refused_with_no_grouping(bad, repeats, width):
    indices, ids = torch.tensor([[0, bad, 9], [1, 0, -1]]).repeat(1, repeats)
    with pytest.raises(IndexError, match=f"indices has {bad} at position 1"):
        torch.ops.tfops._segment_gather_reduce(
            torch.ones(2, width), None, 2, indices, ids, *[None] * 8, "sum", None, "test"
        )


@pytest.mark.parametrize(
    ("ends", "order", "message"),
    [
        ([2, 1], None, "ends must rise"),
        ([-1, 3], None, "ends must rise"),
        ([1, 4], None, "ends must rise"),
        ([1, 3], [0, 1, 3], "order must hold"),
        ([1, 3], [0, -1, 2], "order must hold"),
        ([1, 3], [0, 1], r"order must be int64 of shape \[3\]"),
    ],
)
def test_a_malformed_grouping_is_refused(ends, order, message):
    ids, order = torch.tensor([0, 1, 1]), order and torch.tensor(order)
    with pytest.raises((ValueError, IndexError), match=message):
        torch.ops.tfops.segment_reduce(torch.ones(2, 3), ids, torch.tensor(ends), order, "sum", ids)
