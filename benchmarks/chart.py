"""Draws the chart: a line for each table, and a dot for each case."""

import statistics
from pathlib import Path

from matplotlib import pyplot

FASTER, SLOWER = "#1f6fb2", "#c8501e"


def draw(tables: dict[str, list[float]], path: Path) -> None:
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(8, 0.24 * len(tables) + 0.8), layout="constrained")
    for line, ratios in enumerate(tables.values()):
        colors = [FASTER if ratio >= 1 else SLOWER for ratio in ratios]
        axes.scatter(ratios, [line] * len(ratios), s=22, c=colors, alpha=0.6, linewidths=0)
        axes.vlines(statistics.geometric_mean(ratios), line - 0.35, line + 0.35, "black")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_xscale("log")
    ticks = [0.1, 0.2, 0.5, 1, 2, 5, 10, 20]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_yticks(range(len(tables)), tables)
    axes.set_ylim(len(tables) - 0.4, -0.6)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("times as fast as the fastest peer; a bar is the geometric mean")
    figure.savefig(path, metadata={"Date": None, "Creator": None})
