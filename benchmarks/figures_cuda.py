"""The figures of the GPU benchmarks. As a program, it sums up the file that `--record` wrote."""

import json
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

HEADER = (
    "| case | ours, ms | fastest in torch | ratio | ratio to deterministic | share of copy |\n"
    "|---|--:|---|--:|--:|--:|"
)


class Figure(NamedTuple):
    case: str
    milliseconds: float
    peer: str
    ratio: float | None
    deterministic_ratio: float | None  # torch has no deterministic form of some ops
    share_of_copy: float | None
    is_wide: bool

    def row(self) -> str:
        pairs = (self.ratio, ".2f"), (self.deterministic_ratio, ".2f"), (self.share_of_copy, ".0%")
        cells = " | ".join(format(value, style) if value else "none" for value, style in pairs)
        return f"| {self.case} | {self.milliseconds:.3g} | {self.peer} | {cells} |"


def summary(figures: list[Figure]) -> Iterator[str]:
    """Geometric means, beside the targets for an H100."""
    for rival, target, values in [
        ("torch's fastest spelling", 1.5, [each.ratio for each in figures]),
        ("its deterministic mode", 3, [each.deterministic_ratio for each in figures]),
        ("a copy, on wide rows", 0.7, [each.share_of_copy for each in figures if each.is_wide]),
    ]:
        if known := [value for value in values if value]:
            yield (
                f"- Speed over {rival}: {statistics.geometric_mean(known):.2f} (target {target}) "
                f"in {len(known)} cases, lowest {min(known):.2f}"
            )


def record(path: Path, title: str, figure: Figure) -> None:
    with path.open("a", encoding="utf-8") as file:
        print(json.dumps([title, *figure]), file=file)


def _main(path: Path) -> None:
    rows = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    for heading, word in ("all segment ops", "segment"), ("all ops", ""):
        figures = [Figure(*cells) for title, *cells in rows if word in title]
        print(f"\n### {heading}, in all dtypes\n", *summary(figures), sep="\n")


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
