"""Tells whether an array's elements share a shape, at a constant cost for each write.

For each shape less its first extent, a tally holds the number of elements, and the sums of their
rows and of the squares of those. The rows are all equal just if their variance is 0.
"""

from collections import Counter
from collections.abc import Iterable

from torch_tfops.tensor_array._spec import Shape

Tally = Counter[tuple[Shape | None, int]]


def tally(shapes: Iterable[Shape]) -> Tally:
    sums: Tally = Counter()
    for shape in shapes:
        for power in range(3):
            sums[shape[1:] if shape else None, power] += shape[0] ** power if shape else 1
    return sums


def common_shapes(sums: Tally) -> list[Shape]:
    """One for each kind of element, with no rows where the rows differ."""
    shapes: list[Shape] = []
    for rest in [rest for rest, power in sums if power == 0]:
        count, rows, squares = (sums[rest, power] for power in range(3))
        shared = rows // count if count * squares == rows * rows else 0
        shapes.append(() if rest is None else (shared, *rest))
    return shapes
