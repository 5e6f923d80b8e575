"""Breaks long lines inside their brackets, much as a formatter would."""

import itertools
import re

WIDTH = 100
INDENT = "    "
_TOKENS = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|#.*|[][(){},]""")


def wrapped(line: str) -> list[str]:
    """A line with nothing in brackets stays as it is."""
    if len(line) <= WIDTH or not (groups := _bracketed(line)):
        return [line]
    cuts = max(groups, key=lambda cuts: cuts[-1] - cuts[0])
    margin = line[: len(line) - len(line.lstrip())]
    inner, head, tail = margin + INDENT, line[: cuts[0] + 1], margin + line[cuts[-1] :]
    items = [line[start + 1 : end].strip() for start, end in itertools.pairwise(cuts)]
    items = [item for item in items if item]
    whole = inner + line[cuts[0] + 1 : cuts[-1]]
    if len(whole) <= WIDTH or len(items) == 1:
        middle = wrapped(whole)
    elif all(re.fullmatch(r"[-+\d.e]+|True|False", item) for item in items):
        middle = _filled(items, inner)
    else:
        middle = [part for item in items for part in wrapped(f"{inner}{item},")]
    return [*_wrapped_head(head), *middle, *_wrapped_tail(tail, margin)]


def _wrapped_head(head: str) -> list[str]:
    """A name stands in for its last character, which is an unmatched bracket."""
    *others, last = wrapped(f"{head[:-1]}_")
    return [*others, last[:-1] + head[-1]]


def _wrapped_tail(tail: str, margin: str) -> list[str]:
    """A name stands in for its first character, which is an unmatched bracket."""
    first, *others = wrapped(f"{margin}_{tail[len(margin) + 1 :]}")
    return [tail[: len(margin) + 1] + first[len(margin) + 1 :], *others]


def _bracketed(line: str) -> list[list[int]]:
    """For each outermost pair of brackets that holds something, their places and its commas'."""
    groups: list[list[int]] = []
    depth = 0
    for token in _TOKENS.finditer(line):
        if token[0] in "([{":
            depth += 1
            if depth == 1:
                groups.append([token.start()])
        elif token[0] in ")]},":
            if depth == 1:
                groups[-1].append(token.start())
            depth -= token[0] != ","
    return [cuts for cuts in groups if cuts[-1] - cuts[0] > 1]


def _filled(items: list[str], margin: str) -> list[str]:
    lines = [f"{margin}{items[0]},"]
    for item in items[1:]:
        if len(lines[-1]) + len(item) + 2 <= WIDTH:
            lines[-1] += f" {item},"
        else:
            lines.append(f"{margin}{item},")
    return lines
