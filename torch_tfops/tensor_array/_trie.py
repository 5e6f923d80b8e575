"""An immutable list whose update copies a few short tuples, and shares the rest with the original.

It is a tree of tuples, `WIDTH` wide, in which None stands for a part that was never set. Nothing
is ever changed in place, so old versions cost nothing to use, and Dynamo can trace every step.
"""

from collections.abc import Sequence
from typing import Any

BITS = 5
WIDTH = 1 << BITS

# The root, and how far to shift an index to find its place in the root.
Trie = tuple[Any, int]

EMPTY: Trie = (None, 0)
_BLANK = (None,) * WIDTH


def get(trie: Trie, index: int) -> Any:
    node, shift = trie
    if index >> shift >= WIDTH:
        return None
    while node is not None and shift >= 0:
        node = node[(index >> shift) % WIDTH]
        shift -= BITS
    return node


def put(trie: Trie, index: int, item: Any) -> Trie:
    while index >> trie[1] >= WIDTH:
        trie = _deepen(trie)
    root, shift = trie
    return _put(root, shift, index, item), shift


def from_list(items: Sequence[Any]) -> Trie:
    nodes, shift = tuple(items), 0
    while True:
        nodes += _BLANK[: -len(nodes) % WIDTH]
        if len(nodes) <= WIDTH:
            return nodes or None, shift
        nodes = tuple(nodes[start : start + WIDTH] for start in range(0, len(nodes), WIDTH))
        shift += BITS


def items(trie: Trie) -> list[tuple[int, Any]]:
    """The indices that are set, in order, each with its item."""
    root, shift = trie
    found = [] if root is None else [(0, root)]
    for _ in range(shift // BITS + 1):
        found = [
            (start * WIDTH + offset, child)
            for start, node in found
            for offset, child in enumerate(node)
            if child is not None
        ]
    return found


def differences(first: Trie, second: Trie) -> list[tuple[int, Any, Any]]:
    """The indices that hold different objects, with both. Shared parts are not visited."""
    while first[1] < second[1]:
        first = _deepen(first)
    while second[1] < first[1]:
        second = _deepen(second)
    found = [(0, first[0], second[0])]
    for _ in range(first[1] // BITS + 1):
        found = [
            (start * WIDTH + offset, left, right)
            for start, lefts, rights in found
            for offset, (left, right) in enumerate(
                zip(lefts or _BLANK, rights or _BLANK, strict=True)
            )
            if left is not right
        ]
    return found


def _deepen(trie: Trie) -> Trie:
    return (trie[0], *_BLANK[1:]), trie[1] + BITS


def _put(node: Any, shift: int, index: int, item: Any) -> tuple[Any, ...]:
    children = list(_BLANK if node is None else node)
    offset = (index >> shift) % WIDTH
    children[offset] = _put(children[offset], shift - BITS, index, item) if shift else item
    return tuple(children)
