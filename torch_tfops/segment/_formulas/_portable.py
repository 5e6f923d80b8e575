"""The formula primitives in torch's own ops. Unlike the kernels, they build a row for each edge."""

import torch
from torch import Tensor

from torch_tfops._torch.lowering import keeps_gradients
from torch_tfops.segment._edges._portable import _rows, scaled
from torch_tfops.segment._edges._primitives import Gather
from torch_tfops.segment._formulas._terms import SIDES, Formula
from torch_tfops.segment._ids._portable import checked_ids, checked_indices
from torch_tfops.segment._rows._portable import reduce as reduce_rows
from torch_tfops.segment._rows._portable import zero_dropped
from torch_tfops.segment._rows._products import per_row


def evaluate(*, formula: Formula, by_edge: bool, heads: int, width: int, gather: Gather) -> Tensor:
    ids, indices = _checked_edges(gather, formula.by_index)

    def read(side: str, operand: Tensor) -> Tensor:
        if side != "edge":
            operand = _rows(operand, ids.clamp(min=0) if side == "id" else indices)
        return zero_dropped(operand, ids) if keeps_gradients() else operand

    values = None
    for side in SIDES:
        if (term := formula.term(side)) is not None:
            rows = read(side, term)
            if (scale := formula.scale_of(side)) is not None:
                rows = rows * read("edge", scale)
            values = rows if values is None else values + rows
    if values is not None:
        values = _apply(formula.function, formula.slope, values)
    for side in SIDES:
        if (factor := formula.factor(side)) is not None:
            rows = read(side, factor)
            if values is not None and formula.function in ("exp", "step"):
                rows = torch.where((values == 0) & ~rows.isfinite(), 0, rows)
            values = rows if values is None else values * rows
    assert values is not None
    for dim, size in (2, width), (1, heads):
        values = values.sum(dim, keepdim=True) if size == 1 else values
    values = values.expand(-1, heads, width)
    if by_edge:
        return zero_dropped(values, ids)
    return reduce_rows(values, ids, gather.num_segments, "sum")


def winners(data: Tensor, weights: Tensor | None, best: Tensor, *, gather: Gather) -> Tensor:
    gather = gather._replace(num_segments=best.shape[0])
    ids, indices = _checked_edges(gather, None if gather.edges.indices is None else data)
    edges = torch.arange(ids.shape[0], device=ids.device)
    rows = scaled(_rows(data, edges if gather.edges.indices is None else indices), weights)
    wins = rows == _rows(best, ids.clamp(min=0))
    wins = wins | rows.isnan() if rows.is_floating_point() else wins
    candidates = torch.where(wins, per_row(edges, rows), ids.shape[0])
    firsts = reduce_rows(candidates, ids, gather.num_segments, "min")
    return firsts.masked_fill(firsts >= ids.shape[0], -1)


def _checked_edges(gather: Gather, table: Tensor | None) -> tuple[Tensor, Tensor]:
    """The ids and, if there is a table, the indices."""
    indices, ids = gather.edges[:2]
    ids = checked_ids(ids, gather.num_segments, gather.op)
    if table is None or indices is None:
        return ids, ids
    return ids, checked_indices(indices, ids, table.shape[0], gather.op)


def _apply(function: str, slope: float, x: Tensor) -> Tensor:
    if function == "exp":
        return torch.where(x > 0, 0, x).exp()
    if function == "half_square":
        return x * x / 2
    if function == "step":
        return torch.where(x > 0, 1, torch.full_like(x, slope))
    return x.relu() if slope == 0 else torch.where(x > 0, x, x * slope)
