"""A *formula*: the value that each edge computes. `_edges/_terms.py` says what an edge is.

Each operand has a *side*, which picks its row for an edge: the edge's index into a table, its
segment id, or the edge's own position.
"""

from typing import Any, NamedTuple

from torch import Tensor

SIDES = "index", "id", "edge"

# The derivative of a step is 0.
_DERIVATIVES = {"exp": "exp", "half_square": "rectifier", "rectifier": "step"}


class Formula(NamedTuple):
    """`function(scale * index_term + id_term + edge_term)`, times the three factors.

    Each operand is optional, and has the shape [rows, heads, width], where heads and width
    broadcast. `scale` has a row for each edge. The functions are:

    one          for a formula without terms
    exp          of the argument or 0, whichever is less, so that infinities can tie
    half_square  `x * x / 2`
    rectifier    `x` above 0, and `slope * x` elsewhere
    step         1 above 0, and `slope` elsewhere

    Once a product that starts from exp or step is 0, it stays 0, even beside a NaN. Every
    derivative of a formula is a formula.
    """

    index_factor: Tensor | None = None
    id_factor: Tensor | None = None
    edge_factor: Tensor | None = None
    index_term: Tensor | None = None
    id_term: Tensor | None = None
    edge_term: Tensor | None = None
    scale: Tensor | None = None
    scales_id_term: bool = False  # rather than index_term
    function: str = "one"
    slope: float = 1.0

    @property
    def operands(self) -> tuple[Any, ...]:
        return self[:7]

    @property
    def scaled_side(self) -> str:
        return "id" if self.scales_id_term else "index"

    @property
    def by_index(self) -> Tensor | None:
        """Any operand that is read through the indices."""
        return self.index_term if self.index_factor is None else self.index_factor

    def factor(self, side: str) -> Any:
        return getattr(self, f"{side}_factor")

    def term(self, side: str) -> Any:
        return getattr(self, f"{side}_term")

    def scale_of(self, side: str) -> Tensor | None:
        return self.scale if side == self.scaled_side else None

    def with_factor(self, side: str, factor: Tensor | None) -> "Formula":
        changes: dict[str, Any] = {f"{side}_factor": factor}
        return self._replace(**changes)

    def times(self, side: str, factor: Tensor | None) -> "Formula":
        if factor is None:
            return self
        present = self.factor(side)
        return self.with_factor(side, factor * present if isinstance(present, Tensor) else factor)

    def derivative(self) -> "Formula | None":
        """The derivative in the function's argument, or None if that is 0."""
        if self.function not in _DERIVATIVES:
            return None
        slope = self.slope if self.function == "rectifier" else 1.0
        return self._replace(function=_DERIVATIVES[self.function], slope=slope)

    def transposed(self) -> "Formula":
        return self._replace(
            index_factor=self.id_factor,
            id_factor=self.index_factor,
            index_term=self.id_term,
            id_term=self.index_term,
            scales_id_term=not self.scales_id_term,
        )


class Target(NamedTuple):
    """What a formula is summed into. A `heads` or `width` of 1 sums that dimension."""

    by_edge: bool  # a row for each edge, and not for each segment
    heads: int
    width: int

    @property
    def side(self) -> str:
        return "edge" if self.by_edge else "id"

    def shape(self, gather: Any) -> tuple[int, int, int]:
        rows = gather.edges.ids.shape[0] if self.by_edge else gather.num_segments
        return rows, self.heads, self.width
