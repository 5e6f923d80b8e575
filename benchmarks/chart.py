"""Draws docs/benchmarks.svg from the tables in docs/benchmarks.md: a dot for each case."""

import re
import statistics
from pathlib import Path

from matplotlib import pyplot

PAGE = Path(__file__).parents[1] / "docs/benchmarks.md"
FASTER, SLOWER = "#1f6fb2", "#c8501e"


def ratios_by_table() -> dict[str, list[float]]:
    found = {}
    for section in re.split(r"^#+ ", PAGE.read_text(encoding="utf-8"), flags=re.MULTILINE):
        title, *lines = section.splitlines() or [""]
        rows = [line.split("|") for line in lines if line.startswith("| ")]
        if rows and " fastest peer " in rows[0]:
            found[title] = [float(row[rows[0].index(" ratio ")]) for row in rows[1:]]
    return found


def main() -> None:
    tables = ratios_by_table()
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(8, 0.3 * len(tables) + 0.8), layout="constrained")
    for line, ratios in enumerate(tables.values()):
        colors = [FASTER if ratio >= 1 else SLOWER for ratio in ratios]
        axes.scatter(ratios, [line] * len(ratios), s=22, c=colors, alpha=0.6, linewidths=0)
        axes.vlines(statistics.geometric_mean(ratios), line - 0.35, line + 0.35, "black")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_xscale("log")
    ticks = [0.2, 0.5, 1, 2, 5, 10, 20]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_yticks(range(len(tables)), tables)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("times as fast as the fastest peer; a bar is the geometric mean")
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
