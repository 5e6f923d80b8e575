"""The usual calls go straight to the kernels, which check them. Any other call gives None."""

from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_tfops._core import dtypes
from torch_tfops._torch.autograd import is_ordinary
from torch_tfops.segment._edges._primitives import GatherReduce
from torch_tfops.segment._ids._primitives import SortedEnds
from torch_tfops.segment._rows._primitives import LINEAR


def attempt_sorted(
    op: str, data: Any, weights: Any, indices: Any, ids: Any, count: Any, reduction: str
) -> Tensor | None:
    if reduction not in LINEAR or is_dynamo_compiling():
        return None
    if weights is not None and reduction != "sum":
        return None
    if (ends := SortedEnds.attempt(dtypes.INTEGERS, ids, count, op)) is None:
        return None
    return attempt_edges(op, data, weights, (indices, ids, None, ends), reduction)


def attempt_edges(
    op: str, data: Any, weights: Any, edges: tuple[Any, Any, Any, Tensor], reduction: str
) -> Tensor | None:
    if reduction not in LINEAR or is_dynamo_compiling():
        return None
    if weights is not None:
        if not (is_ordinary(weights) and isinstance(data, Tensor) and data.ndim > 1):
            return None
        if reduction != "sum" or edges[0] is None or weights.ndim not in (1, 2):
            return None
        if weights.ndim == 1:
            weights = weights.unsqueeze(1)
        elif weights.shape[1] not in (1, data.shape[1]):  # the kernels take any divisor of a row
            return None
    rest = None, None, None, None, reduction, None, op
    return GatherReduce.attempt(dtypes.FLOATS, data, weights, edges[3].numel(), *edges, *rest)
