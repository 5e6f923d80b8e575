"""The usual calls go straight to the kernels, which check them. Any other call gives None."""

from typing import Any

from torch import Tensor

from torch_tfops._torch.autograd import is_ordinary
from torch_tfops.segment._edges._primitives import GatherReduce
from torch_tfops.segment._ids._primitives import SortedEnds
from torch_tfops.segment._rows._primitives import LINEAR

_NONE = (None,) * 6  # for the gate, and for a grouping of the indices


def attempt_sorted(
    op: str, data: Any, weights: Any, indices: Any, ids: Any, count: Any, reduction: str
) -> Tensor | None:
    ends = SortedEnds.attempt(ids, count, op) if _is_usual(weights, reduction) else None
    edges = indices, ids, None, ends
    return None if ends is None else attempt_edges(op, data, weights, edges, reduction)


def attempt_edges(op: str, data: Any, weights: Any, edges: Any, reduction: str) -> Tensor | None:
    """`edges` are those of `Edges`, with `ends`."""
    if not _is_usual(weights, reduction):
        return None
    if weights is not None:
        has_columns = isinstance(data, Tensor) and data.ndim > 1
        if not has_columns or edges[0] is None or weights.ndim not in (1, 2):
            return None
        weights = weights.unsqueeze(1) if weights.ndim == 1 else weights
        if weights.shape[1] not in (1, data.shape[1]):  # the kernels take any divisor of a row
            return None
    return GatherReduce.attempt(
        data, weights, edges[-1].numel(), *edges, *_NONE, reduction, None, op
    )


def _is_usual(weights: Any, reduction: str) -> bool:
    return reduction in LINEAR if weights is None else reduction == "sum" and is_ordinary(weights)
