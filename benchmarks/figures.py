"""The data file, which has a row for each measured case."""

import csv
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

PATH = Path(__file__).parents[1] / "docs/benchmarks.csv"
OTHER_SHAPES = ": other shapes"  # ends the title of a table that extends another


class Figure(NamedTuple):
    case: str
    ours: float
    peer: str
    theirs: float
    unit: str = "ms"
    over_floor: float | None = None

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours


class Key(NamedTuple):
    family: str
    table: str
    case: str


def read(path: Path) -> dict[Key, Figure]:
    with path.open(encoding="utf-8", newline="") as file:
        return {
            Key(row["family"], row["table"], row["case"]): Figure(
                row["case"],
                float(row["ours"]),
                row["peer"],
                float(row["theirs"]),
                row["unit"],
                float(row["over_floor"]) if row["over_floor"] else None,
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
