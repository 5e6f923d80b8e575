"""The data file, which has a row for each measured case."""

import csv
from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

PATH = Path(__file__).parents[1] / "docs/benchmarks.csv"
OTHER_SHAPES = ": other shapes"  # ends the title of a table that extends another


class Figure(NamedTuple):
    case: str
    ours: float
    peer: str
    theirs: float
    unit: str = "ms"
    over_floor: float | None = None  # our time over that of copying as many bytes
    deterministic: float | None = None  # on a GPU, the fastest peer's time in that mode of torch's

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours


class Key(NamedTuple):
    family: str
    table: str
    case: str


def summary(figures: list[Figure]) -> str:
    """Geometric means of our speed over each rival."""
    ratios = {
        "the fastest peer": [x.ratio for x in figures],
        "deterministic torch": [x.deterministic / x.ours for x in figures if x.deterministic],
        "a copy": [1 / x.over_floor for x in figures if x.over_floor],
    }
    return "\n".join(
        f"- Speed over {rival}: {geometric_mean(found):.2f} in {len(found)} cases, "
        f"lowest {min(found):.2f}"
        for rival, found in ratios.items()
        if found
    )


def read(path: Path) -> dict[Key, Figure]:
    with path.open(encoding="utf-8", newline="") as file:
        return {
            Key(row["family"], row["table"], row["case"]): Figure(
                row["case"],
                float(row["ours"]),
                row["peer"],
                float(row["theirs"]),
                row["unit"],
                *(float(row[x]) if row.get(x) else None for x in ("over_floor", "deterministic")),
            )
            for row in csv.DictReader(file)
        }


def write(path: Path, rows: Iterable[tuple[Key, Figure]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*Key._fields, *Figure._fields[1:], "ratio"])
        for key, figure in rows:
            cells = *key, *figure[1:], figure.ratio
            writer.writerow(f"{cell:.4g}" if isinstance(cell, float) else cell for cell in cells)


def record(
    path: Path, measured: dict[Key, Figure], whole_family: str | None, order: list[str]
) -> None:
    """Replaces the measured rows. A family that ran whole also loses the cases that it dropped."""
    old = read(path) if path.exists() else {}
    rows = {key: figure for key, figure in old.items() if key.family != whole_family} | measured
    tables = list(dict.fromkeys(key.table for key in rows))
    write(
        path,
        sorted(
            rows.items(), key=lambda row: (order.index(row[0].family), tables.index(row[0].table))
        ),
    )
