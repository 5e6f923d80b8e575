"""The segment reductions in NumPy, in 64 bits, and inputs for comparing with them."""

import numpy as np
import torch

import torch_tfops as tfops
from tests.helpers.op_info import INTEGERS
from tests.helpers.op_table import OPS

REDUCTIONS = ("sum", "mean", "sqrt_n", "prod", "min", "max")
DTYPES = {
    name: next(op for op in OPS if op.name == f"unsorted_segment_{name}").dtypes
    for name in REDUCTIONS
}
_UFUNCS = {"prod": np.multiply, "min": np.minimum, "max": np.maximum}


def function(reduction):
    return getattr(tfops, f"unsorted_segment_{reduction}")


def make_ids(kind, rows, count):
    position = torch.rand(rows, dtype=torch.float64)
    ids = (count * position ** (6 if "skewed" in kind else 1)).long()
    if "dropped" in kind:
        ids[torch.rand(rows) < 0.2] = -1
    return ids.sort().values if "sorted" in kind else ids


def make_data(reduction, shape, dtype):
    """Values whose sums and products are exact in float32, in any order, with ties and zeros."""
    if dtype in INTEGERS:
        bits = torch.randint(-(2**62), 2**62, shape) * 2 + 1  # odd, or products would reach 0
        return bits.to(dtype)
    if reduction == "prod":
        rarity = 8 / max(shape[0], 32)
        draw = torch.rand(shape)
        real = (
            torch.where(draw < rarity, 2.0, 1.0) * (draw > rarity / 8) * torch.randn(shape).sign()
        )
        return _turn(real, dtype)
    return _turn(torch.randint(-8, 9, shape).float(), dtype)


def _turn(real, dtype):
    if not dtype.is_complex:
        return real.to(dtype)
    imaginary = torch.rand(real.shape) < 0.5
    return torch.complex(real * ~imaginary, real * imaginary).to(dtype)


def _wide(tensor):
    if tensor.dtype in INTEGERS:
        return tensor.numpy().astype(np.int64 if tensor.dtype.is_signed else np.uint64)
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float64)).numpy()


def _scatter(ufunc, start, rows, ids, count):
    totals = np.full((count, *rows.shape[1:]), start, rows.dtype)
    order = np.argsort(ids, kind="stable")[(ids < 0).sum() :]
    present, starts = np.unique(ids[order], return_index=True)
    if len(order):
        totals[present] = ufunc(totals[present], ufunc.reduceat(rows[order], starts))
    return totals


def _divisors(reduction, ids, count):
    sizes = np.bincount(ids[ids >= 0], minlength=count).clip(min=1)[:, None]
    return {"sum": 1, "mean": sizes, "sqrt_n": np.sqrt(sizes)}[reduction]


def reduce(reduction, data, ids, count):
    """For 2-D `data`."""
    dtype, ids = data.dtype, ids.numpy()
    limits = torch.iinfo(dtype) if dtype in INTEGERS else torch.finfo(dtype)
    start = {"prod": 1, "min": limits.max, "max": limits.min}.get(reduction, 0)
    totals = _scatter(_UFUNCS.get(reduction, np.add), start, _wide(data), ids, count)
    if reduction in ("mean", "sqrt_n"):
        totals = totals / _divisors(reduction, ids, count)
        if dtype in INTEGERS:
            dtype = torch.float32 if dtype.itemsize <= 2 else torch.float64
    return torch.from_numpy(totals).to(dtype)


def derivatives(reduction, data, ids, count, tangent, upstream):
    """The jvp of `tangent` and the vjp of `upstream`, for 2-D `data`."""
    x, segments = _wide(data), ids.numpy()

    def total(rows, ufunc=np.add, start=0):
        return _scatter(ufunc, start, rows, segments, count)

    if reduction == "prod":
        is_zero = (x == 0).astype(np.int64)
        nonzero = x + is_zero
        others = total(nonzero, np.multiply, 1)[segments] / nonzero
        slopes = others * (total(is_zero)[segments] == is_zero)
    elif reduction in ("min", "max"):
        wins = (x == _wide(reduce(reduction, data, ids, count))[segments]).astype(np.float64)
        slopes = wins / total(wins)[segments].clip(min=1)
    else:
        slopes = (np.ones((count, 1)) / _divisors(reduction, segments, count))[segments]
    slopes = slopes * (segments >= 0)[:, None]
    results = total(slopes * _wide(tangent)), slopes.conj() * _wide(upstream)[segments]
    return tuple(torch.from_numpy(result).to(data.dtype) for result in results)
