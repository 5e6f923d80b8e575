"""The internal ops check their own arguments, since anyone can call them."""

import pytest
import torch

import torch_tfops  # noqa: F401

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
    if arg is IDS:
        yield from (IDS + 1, IDS + 2**40, IDS.float(), IDS.short(), IDS[None], IDS[0])
        yield IDS.to("meta")
        if name != "_segment_spread":
            yield from (IDS[:4], IDS.repeat(2))
    elif arg is ROWS or arg is SEGMENTS:
        yield from (arg[:1], arg[:0], arg[0, 0], arg.bool(), arg.to(torch.float8_e5m2))
        yield arg.to_sparse()
        if "reduce_" in name:
            yield from (arg[:, :2], arg[:, 0], arg.double(), arg.long(), arg.repeat(1, 2))
    elif isinstance(arg, torch.Tensor):
        yield from (arg.half(), torch.ones(0), torch.ones(2))
    elif isinstance(arg, str):
        yield from ("", "median")
        yield {"_segment_spread": "max", "_segment_reduce": "product"}.get(name, "sum")
    elif isinstance(arg, int):
        yield from (-1, 0, 1, 2**48, 2**63 - 1)
    else:
        yield torch.tensor(0.0)


@pytest.mark.parametrize(("name", "args"), CALLS)
def test_each_bad_argument_raises(name, args):
    op = getattr(torch.ops.tfops, name)
    assert op(*args).shape[1:] == (3,)
    for position, arg in enumerate(args):
        for bad in spoiled(name, arg):
            with pytest.raises((ValueError, IndexError, RuntimeError)):
                op(*args[:position], bad, *args[position + 1 :])


def test_dtypes_without_a_kernel_raise():
    with pytest.raises(ValueError, match="must be real, got complex64"):
        torch.ops.tfops._segment_reduce(ROWS.cfloat(), IDS, 2, "max", None)
    with pytest.raises(ValueError, match="int64 has no derivative"):
        torch.ops.tfops._segment_spread(SEGMENTS.long(), IDS, "sum")
