"""The internal ops check their own arguments, since anyone can call them."""

import pytest
import torch

import torch_tfops
from tests.helpers.kernel_errors import KernelValueError

pytestmark = pytest.mark.kernel

ROWS, SEGMENTS, IDS = torch.ones(5, 3), torch.ones(2, 3), torch.tensor([0, 1, 1, -1, 0])
CALLS = [
    ("_segment_reduce", (ROWS, IDS, 2, "max", torch.tensor(0.0))),
    ("_segment_reduce", (ROWS, IDS, 2, "mean", None)),
    ("_segment_spread", (SEGMENTS, IDS, "sum")),
    ("_segment_spread", (SEGMENTS, IDS, "mean")),
    *[("_segment_reduce_jvp", (ROWS, ROWS, SEGMENTS, IDS, name)) for name in ("max", "prod")],
    *[("_segment_reduce_vjp", (SEGMENTS, ROWS, SEGMENTS, IDS, name)) for name in ("max", "prod")],
]


def spoiled(name, arg):
    """Bad forms of an argument, with a pattern for the error that they get."""
    if arg is IDS:
        yield "ids must be less than num_segments", (IDS + 1, IDS + 2**40)
        yield "must be int32 or int64", (IDS.float(), IDS.short())
        yield "must be 1-D", (IDS[None], IDS[0])
        yield "must be on one device", (IDS.to("meta"),)
        if name != "_segment_spread":
            yield r"segment_ids has \d+ ids", (IDS[:4], IDS.repeat(2))
    elif arg is ROWS or arg is SEGMENTS:
        yield "must have shape|segment_ids has", (arg[:1], arg[:0])
        yield "must have shape|must have rows", (arg[0, 0],)
        yield "is not supported|must have the dtype", (arg.bool(), arg.to(torch.float8_e5m2))
        yield "Sparse", (arg.to_sparse(),)
        if "reduce_" in name:
            yield "must have shape", (arg[:, :2], arg[:, 0], arg.repeat(1, 2))
            yield "must have the dtype|has no derivative", (arg.double(), arg.long())
    elif isinstance(arg, torch.Tensor):
        yield "empty_value must have", (arg.half(), torch.ones(0), torch.ones(2))
    elif isinstance(arg, str):
        yield "reduction must be sum", ("", "median", "product")
        if name != "_segment_reduce":
            yield ": only ", ("max" if name == "_segment_spread" else "sum",)
    elif isinstance(arg, int):
        yield "must not be negative", (-1,)
        yield "ids must be less than num_segments", (0, 1)
        yield "out of memory", (2**48, 2**63 - 1)
    else:
        yield "only min and max take an empty_value", (torch.tensor(0.0),)


@pytest.mark.parametrize(("name", "args"), CALLS)
def test_each_bad_argument_raises(name, args):
    op = getattr(torch.ops.tfops, name)
    assert op(*args).shape[1:] == (3,)
    for position, arg in enumerate(args):
        for message, forms in spoiled(name, arg):
            for bad in forms:
                with pytest.raises((ValueError, IndexError, RuntimeError), match=message):
                    op(*args[:position], bad, *args[position + 1 :])


@pytest.mark.parametrize("count", [2**47, 2**56, 2**57, 2**58, 2**59, 2**61, 2**62, 2**63 - 1])
@pytest.mark.parametrize("width", [1, 4, 64])
def test_no_number_of_segments_overflows_a_size(count, width):
    ops, data, ids = torch.ops.tfops, torch.ones(9, width), torch.arange(9) % 2
    calls = [
        lambda: torch_tfops.unsorted_segment_softmax(data, ids, count),
        lambda: ops._segment_softmax(data, ids, count, None, None),
        lambda: ops._segment_softmax_vjp(data, data, ids, count, None, None),
        lambda: ops._segment_logsumexp(data, ids, count),
        lambda: ops._segment_winners(data, ids, count, True),
        lambda: ops._segment_sorted_ends(ids.sort().values, count, "test"),
    ]
    for call in calls:
        with pytest.raises((RuntimeError, ValueError), match=r"out of memory|too large"):
            call()


def test_no_expanded_operand_overflows_a_size():
    ops, ids, one = torch.ops.tfops, torch.tensor([0, 1]), torch.ones(1, 1)
    tall, wide, no_gate = one.expand(2**60, 4), one.expand(2, 2**61), [None] * 6
    calls = [
        lambda: ops._segment_spread(tall, ids, "mean"),
        lambda: ops._segment_reduce_vjp(tall, torch.ones(2, 4), tall, ids, "prod"),
        lambda: ops._segment_reduce(tall, ids[:1].expand(2**60), 1, "sum", None),
        lambda: ops._segment_gather_dot(wide, wide, 1, ids, ids, None, None, *no_gate, "test"),
        lambda: ops._segment_gather_dot(
            wide[:, :0], wide[:, :0], 2**62, ids, ids, None, None, *no_gate, "test"
        ),
        lambda: ops._segment_gather_reduce(
            wide, torch.ones(2, 1), 2, ids, ids, None, None, *no_gate, "sum", None, "test"
        ),
    ]
    for call in calls:
        with pytest.raises(RuntimeError, match="out of memory"):
            call()
    assert ops._segment_group(ids[:0].expand(2**60, 0), 0, "test")[0].shape == (2**60, 0)


def test_dtypes_without_a_kernel_raise():
    with pytest.raises(KernelValueError, match="must be real, got complex64"):
        torch.ops.tfops._segment_reduce(ROWS.cfloat(), IDS, 2, "max", None)
    with pytest.raises(KernelValueError, match="int64 has no derivative"):
        torch.ops.tfops._segment_spread(SEGMENTS.long(), IDS, "sum")
