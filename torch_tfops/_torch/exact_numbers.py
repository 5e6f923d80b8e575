"""Rewrites arithmetic with Python numbers that ONNX export would otherwise change.

It rounds each to float32, which in float64 turns the lowest finite value into -inf. And its
optimiser drops the addition of a scalar within 1e-8 of 0, such as a small `epsilon`, and the
multiplication by one within 1e-5 of 1.
"""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from torch_tfops._torch.lowering import is_lowering

_aten = torch.ops.aten
_NEUTRAL = {_aten.add: 0, _aten.sub: 0, _aten.mul: 1, _aten.div: 1}
_OTHERS = _aten.rsub, _aten.eq, _aten.ne, _aten.lt, _aten.le, _aten.gt, _aten.ge, _aten.masked_fill
# Each op that takes a number, and its form that takes a tensor there.
_ON_TENSORS = {
    **{op: ops.Tensor for ops in (*_NEUTRAL, *_OTHERS) for op in (ops.Scalar, ops.Tensor)},
    _aten.where.ScalarSelf: _aten.where.self,
    _aten.where.ScalarOther: _aten.where.self,
    _aten.clamp.default: _aten.clamp.Tensor,
}
_FILLS = [op.default for op in (_aten.scalar_tensor, _aten.full, _aten.full_like, _aten.new_full)]
_MANTISSA_BITS, _FLOAT32_EXPONENT = 53, 126


def exact_numbers(args: Sequence[Any]) -> Any:
    """A context for one of our ops, given its arguments. It acts only while that is lowered."""
    if is_lowering() and any(type(arg) is float or _is_double(arg) for arg in args):
        return _ExactNumbers()
    return contextlib.nullcontext()


class _ExactNumbers(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = _exact_form(op, *args, **kwargs or {})
        return op(*args, **kwargs or {}) if result is NotImplemented else result


def _exact_form(op: Any, *args: Any, **kwargs: Any) -> Any:
    if op in _FILLS and _would_round(args[-1]):
        ones = op(*args[:-1], 1.0, **kwargs)
        return ones * _as_double(args[-1], ones.device) if _is_double(ones) else NotImplemented
    if op not in _ON_TENSORS:
        return NotImplemented
    if _looks_neutral(op, *args):
        x, number = args
        vector = _as_double(number, x.device) if _is_double(x) else x.new_full((), number)
        out = _ON_TENSORS[op](x, vector.unsqueeze(0), **kwargs)  # the optimiser sees only scalars
        return out if x.ndim else out.squeeze(0)
    if any(map(_would_round, args)) and (like := next(filter(_is_double, args), None)) is not None:
        exact = [_as_double(x, like.device) if type(x) in (int, float) else x for x in args]
        return _ON_TENSORS[op](*exact, **kwargs)
    return NotImplemented


# The same as decompositions, for the rest of a program.
EXACT_FORMS = {op: functools.partial(_exact_form, op) for op in (*_ON_TENSORS, *_FILLS)}


def _is_double(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float64


def _looks_neutral(op: Any, x: Any, *rest: Any) -> bool:
    neutral = _NEUTRAL.get(op.overloadpacket)
    if neutral is None or len(rest) != 1 or type(rest[0]) is not float or rest[0] == neutral:
        return False
    is_wide = isinstance(x, Tensor) and x.dtype in (torch.float32, torch.float64)
    return is_wide and math.isclose(rest[0], neutral, rel_tol=2e-5, abs_tol=2e-8)


def _would_round(number: Any) -> bool:
    if type(number) is not float or not math.isfinite(number):
        return False
    mantissa, exponent = math.frexp(number)
    return abs(exponent - 1) > _FLOAT32_EXPONENT or not (mantissa * 2**24).is_integer()


def _as_double(number: float, device: torch.device) -> Tensor:
    """An integer times powers of two, since a tensor constant could not stand in a loop's body."""
    if not _would_round(number):
        return torch.full((), number, dtype=torch.float64, device=device)
    mantissa, exponent = math.frexp(number)
    whole = torch.full((), int(mantissa * 2**_MANTISSA_BITS), dtype=torch.int64, device=device)
    value = whole.double() * 2.0**-_MANTISSA_BITS
    while exponent:
        step = max(min(exponent, _FLOAT32_EXPONENT), -_FLOAT32_EXPONENT)
        value, exponent = value * 2.0**step, exponent - step
    return value
