"""The public unsorted ops in `torch.ops.tfops`. They check their arguments, and call primitives."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from torch_tfops._core.composite import composite
from torch_tfops._core.dtypes import widened
from torch_tfops.segment import _checks
from torch_tfops.segment._checks import op_name
from torch_tfops.segment._rows._primitives import LINEAR, Add, Reduce, Winners
from torch_tfops.segment._rows._softmax_primitives import LogSumExp, Softmax


def _reduce(
    reduction: str,
    data: Tensor,
    segment_ids: Tensor,
    count: int,
    *,
    empty_value: float | None = None,
) -> Tensor:
    rows, ids = _checks.unsorted_rows(reduction, data, segment_ids, count)
    if reduction in LINEAR:
        return Add.op(rows, ids, count, reduction)
    if reduction in ("argmin", "argmax"):
        return Winners.op(rows, ids, count, reduction == "argmax")
    if reduction == "logsumexp":
        return LogSumExp.op(widened(rows), ids, count).to(data.dtype)
    if reduction == "softmax":
        out = Softmax.op(widened(rows), ids, count, None, None).to(data.dtype)
        return out if segment_ids.ndim == 1 else out.view(data.shape)
    fill = None if empty_value is None else _checks.fill_for(op_name(reduction), data, empty_value)
    return Reduce.op(rows, ids, count, reduction, fill)


def _define(reduction: str) -> Callable[..., Tensor]:
    options = ", *, Scalar? empty_value=None" if reduction in ("min", "max") else ""
    arguments = f"Tensor data, Tensor segment_ids, SymInt num_segments{options}"
    schema = f"{op_name(reduction)}({arguments}) -> Tensor"
    return composite(schema, functools.partial(_reduce, reduction))


def attempt(reduction: str, data: Any, ids: Any, count: Any) -> Tensor | None:
    if reduction == "sqrt_n" and isinstance(data, Tensor) and data.is_complex():
        return None  # the kernel takes it, but the op does not
    if reduction in LINEAR:
        return Add.attempt(data, ids, count, reduction)
    if reduction in ("min", "max", "prod"):
        return Reduce.attempt(data, ids, count, reduction, None)
    if reduction == "softmax":
        return Softmax.attempt(data, ids, count, None, None)
    if reduction == "logsumexp":
        return LogSumExp.attempt(data, ids, count)
    return Winners.attempt(data, ids, count, reduction == "argmax")


UNSORTED = {reduction: _define(reduction) for reduction in _checks.DTYPES}
