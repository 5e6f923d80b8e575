"""The CUDA kernels of gathers, softmax and argmax against the CPU's."""

import pytest
import torch
from torch.testing import assert_close

from tests.helpers.cuda.harness import (
    assert_same,
    clean_state,  # noqa: F401
    emulator_only,
    run_cuda,
    take_failed_assertions,
)
from tests.helpers.cuda.segment_cases import method, use_method  # noqa: F401
from torch_tfops._core import dtypes, native

pytestmark = pytest.mark.kernel

OPS = torch.ops.tfops
GATHER, DOT = OPS._segment_gather_reduce.default, OPS._segment_gather_dot.default
NO_BACK = None, None
NO_GATE = (None,) * 4 + NO_BACK


def make_ids(lengths=(3, 0, 140, 1, 0), dropped=4):
    ids = torch.arange(-1, len(lengths)).repeat_interleave(torch.tensor([dropped, *lengths]))
    return ids[torch.randperm(len(ids))]


def make_edges(kind, rows=6):
    """Indices, ids, order and ends, for five segments."""
    ids = make_ids(dropped=0).sort().values if kind == "sorted" else make_ids()
    indices = torch.randint(rows, ids.shape).masked_fill(ids < 0, -5).int()
    order, ends = OPS._segment_group(ids, 5, "test")
    return (
        indices,
        ids,
        *{"sorted": (None, ends), "grouped": (order, ends), "plain": (None, None)}[kind],
    )


def signs(shape, dtype):
    """Values whose sums and products are exact in any order."""
    return (torch.randint(2, shape) * 2 - 1).to(dtype)


def weighted_calls(dtype, heads, width, edges, rows=6):
    table, grad = signs((rows, heads, width), dtype), signs((5, heads, width), dtype)
    weights = signs((len(edges[1]), heads), dtypes.accumulator(dtype))
    gates = [NO_GATE]
    if dtype.itemsize >= 4:
        gates += [(-table, weights.flip(0), grad, None, *NO_BACK)]
        gates += [(table, None, grad, weights.flip(0), *NO_BACK)]
        for reduction, fill in ("prod", None), ("min", None), ("max", table.new_tensor(7)):
            yield GATHER, (table, weights, 5, *edges, *NO_GATE, reduction, fill, "test")
        yield (
            GATHER,
            (table, None, 5, *edges, table, None, grad, None, *NO_BACK, "sum", None, "test"),
        )
    for gate in gates:
        yield GATHER, (table, weights, 5, *edges, *gate, "sum", None, "test")
        yield DOT, (table, grad, heads, *edges, *gate, "test")


@pytest.mark.parametrize("name", native.DTYPES)
@pytest.mark.parametrize("kind", ["plain", "sorted", "grouped"])
@pytest.mark.usefixtures("method")
def test_without_weights(name, kind):
    dtype, (indices, *rest) = getattr(torch, name), make_edges(kind)
    for reduction, width in ("mean", 1), ("prod" if dtype.is_complex else "max", 8):
        for index, rows in (indices, 6), (None, len(indices)):
            args = (
                signs((rows, width), dtype),
                None,
                5,
                index,
                *rest,
                *NO_GATE,
                reduction,
                None,
                "test",
            )
            assert_same(run_cuda(GATHER, *args), GATHER(*args))


@pytest.mark.parametrize(
    ("dtype", "heads", "width", "kind"),
    [
        (torch.float32, 1, 1, "plain"),
        (torch.float32, 1, 36, "sorted"),
        (torch.float32, 4, 1, "grouped"),
        (torch.float32, 2, 19, "plain"),
        (torch.float64, 3, 4, "grouped"),
        (torch.float16, 2, 4, "sorted"),
        (torch.bfloat16, 1, 264, "grouped"),
        (torch.float32, 2, 0, "plain"),
    ],
    ids=str,
)
def test_weights_and_gates(dtype, heads, width, kind):
    for op, args in weighted_calls(dtype, heads, width, make_edges(kind)):
        assert_same(run_cuda(op, *args), op(*args))


def test_the_lookups_of_one_call():
    table, edges = signs((6, 4), torch.float32), make_edges("sorted")
    for op, *args in [
        (OPS._segment_sorted_lookup.default, *edges[:2], None, "mean", False),
        (OPS._segment_sparse_lookup.default, None, 5, *edges, "sum"),
    ]:
        assert_same(run_cuda(op, table, *args, "test"), op(table, *args, "test"))


def test_alignment_changes_no_bit_of_a_dot():
    table, grad, edges = torch.randn(6, 41), torch.randn(5, 40), make_edges("grouped")
    unaligned = run_cuda(DOT, table[:, 1:], grad, 1, *edges, *NO_GATE, "test")
    assert_same(run_cuda(DOT, table[:, 1:].clone(), grad, 1, *edges, *NO_GATE, "test"), unaligned)


@emulator_only
@pytest.mark.parametrize(
    ("argument", "value", "rows"),
    [
        (0, 6, 6),
        (0, -1, 6),
        (0, 0, 0),
        (1, 5, 6),
        (2, 10**6, 6),
        (2, -1, 6),
        (3, 10**6, 6),
        (3, -9, 6),
    ],
)
def test_bad_edges_assert_and_touch_nothing(argument, value, rows):
    edges = make_edges("grouped")
    edges[argument][edges[2][0] if argument < 2 else 2] = value
    for op, args in weighted_calls(torch.float16, 1, 4, edges, rows):
        run_cuda(op, *args)
        assert take_failed_assertions() > 0 or (op is DOT and argument == 3)  # which needs no ends
    run_cuda(GATHER, torch.ones(rows, 4), None, 5, *edges, *NO_GATE, "max", None, "test")
    assert take_failed_assertions() > 0


@pytest.mark.parametrize("step", [1, 2])
def test_sorted_ids_of_any_dtype_and_stride(step):
    for dtype in torch.int32, torch.int64:
        ids = make_ids((3, 0, 2200, 70, 0), dropped=0).sort().values.to(dtype)
        ids = ids.repeat_interleave(step)[::step]
        edges = None, ids, None, OPS._segment_sorted_ends(ids, 5, "test")
        args = signs((len(ids), 4), torch.float32), None, 5, *edges, *NO_GATE, "mean", None, "test"
        assert_same(run_cuda(GATHER, *args), GATHER(*args))


@emulator_only
@pytest.mark.parametrize("bad", [-1, -(2**31), 5, 2**31 - 1])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_sorted_ids_that_belie_their_ends_touch_nothing(dtype, bad):
    use_method("radix sort")
    indices, ids, _, ends = make_edges("sorted")
    edges = indices, torch.full_like(ids, bad, dtype=dtype), None, ends
    for op, args in weighted_calls(torch.float32, 1, 4, edges):
        run_cuda(op, *args)
    take_failed_assertions()


def special_values(shape, dtype):
    data = torch.randint(-3, 4, shape).to(dtype)
    if dtype.is_floating_point:
        data[:, 0] = -torch.inf
        data[::50, -1] = torch.inf
        data[7::60, shape[1] // 2] = torch.nan
    return data


@pytest.mark.parametrize("name", [name for name in native.DTYPES if "complex" not in name])
@pytest.mark.parametrize("width", [3, 8])
@pytest.mark.usefixtures("method")
def test_winners(name, width):
    ids = make_ids()
    args = special_values((len(ids), width), getattr(torch, name)), ids, 5, width == 3
    assert_same(run_cuda(OPS._segment_winners.default, *args), OPS._segment_winners(*args))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("width", "count"), [(5, 5), (16, 5), (4, 0)])
@pytest.mark.usefixtures("method")
def test_softmax_and_logsumexp(dtype, width, count):
    ids = make_ids().clamp(max=count - 1)
    data = special_values((len(ids), width), dtype)
    softmax = OPS._segment_softmax(data, ids, count, None, None)
    for op, args in [
        (OPS._segment_softmax.default, (data, ids, count, None, None)),
        (OPS._segment_logsumexp.default, (data, ids, count)),
        (
            OPS._segment_softmax_vjp.default,
            (torch.randn_like(data), softmax, ids, count, None, None),
        ),
    ]:
        assert_close(run_cuda(op, *args), op(*args), equal_nan=True)


@pytest.mark.parametrize("kind", ["sorted", "grouped"])
@pytest.mark.parametrize(("width", "count"), [(5, 5), (16, 5), (4, 0)])
def test_softmax_follows_a_grouping(kind, width, count):
    _, ids, order, ends = make_edges(kind)
    segments = ids.clamp(max=count - 1), count, order, ends[:count]
    data = special_values((len(ids), width), torch.float32)
    softmax = OPS._segment_softmax(data, *segments[:2], None, None)
    assert_close(run_cuda(OPS._segment_softmax.default, data, *segments), softmax, equal_nan=True)
    args = torch.randn_like(data), softmax, *segments
    found = run_cuda(OPS._segment_softmax_vjp.default, *args)
    assert_close(found, OPS._segment_softmax_vjp(*args[:4], None, None), equal_nan=True)
