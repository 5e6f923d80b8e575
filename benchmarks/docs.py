"""Rewrites the manual's chart, and its tables of figures, from docs/benchmarks.csv."""

import re
from statistics import geometric_mean

from benchmarks import figures
from benchmarks.figures import OTHER_SHAPES, Figure

DOCS = figures.PATH.parent
PAGES = DOCS / "benchmarks.md", DOCS / "compile.md", DOCS / "pyg.md"
_GENERATED = re.compile(r"(<!-- generated: (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)

Tables = dict[str, list[Figure]]


def read_tables() -> Tables:
    tables: Tables = {}
    for key, figure in figures.read(figures.PATH).items():
        tables.setdefault(key.table, []).append(figure)
    return tables


def races(tables: Tables) -> Tables:
    """The tables of our time against a peer's, each with its other shapes."""
    return {
        title: rows + tables.get(title + OTHER_SHAPES, [])
        for title, rows in tables.items()
        if rows[0].unit == "ms" and title != "Growth" and not title.endswith(OTHER_SHAPES)
    }


def _mean(rows: list[Figure]) -> str:
    return f"{geometric_mean(row.ratio for row in rows):.2f}" if rows else ""


def _summary(tables: Tables) -> list[list[str]]:
    lines = [["Workloads", "Ratio", "On other shapes", "Slower cases", "Lowest"]]
    for title, rows in races(tables).items():
        ratios = [row.ratio for row in rows]
        means = _mean(tables[title]), _mean(tables.get(title + OTHER_SHAPES, []))
        slower = f"{sum(ratio < 1 for ratio in ratios)} of {len(rows)}"
        lines.append([title, *means, slower, f"{min(ratios):.2f}"])
    return lines


def _pyg(tables: Tables, what: str) -> list[list[str]]:
    switched, fused = tables[f"{what}, aggr= alone"], tables[f"{what}, fused layers"]
    csr = {row.case: row.theirs for row in tables[f"{what}, fused beside CSR"]}
    lines = [["Model", "Stock", "`aggr=`", "Fused", "Stock, CSR"]]
    for first, second in zip(switched, fused, strict=True):
        cells = [
            f"{amount:.0f}" + f" ({first.theirs / amount:.2f})" * (first.unit == "ms")
            if amount
            else ""
            for amount in (first.ours, second.ours, csr.get(first.case))
        ]
        lines.append([first.case, f"{first.theirs:.0f}", *cells])
    return lines


def _stock_layers(tables: Tables) -> list[list[str]]:
    whole = races(tables)
    large = whole["Stock graph layers"]
    columns = [large, tables["Peak memory of stock graph layers"]]
    columns += [whole["Stock graph layers on 600 nodes"], tables["Compiling stock graph layers"]]
    ratios = [{row.case: f"{row.ratio:.2f}" for row in rows} for rows in columns]
    return [
        ["Layer", "Step, ms", "Ratio", "Memory", "On 600 nodes", "Compiling"],
        *([x.case, f"{x.ours:.0f}", *(each.get(x.case, "") for each in ratios)] for x in large),
    ]


def _first_calls(tables: Tables) -> list[list[str]]:
    rows = tables["First call of a compiled model"]
    return [
        ["First call, with an empty cache", "`torch.compile`, s", "`tf.function`, s"],
        *([x.case, f"{x.ours:.0f}", f"{x.theirs:.1f}"] for x in rows),
    ]


_MAKERS = {"summary": _summary, "stock layers": _stock_layers, "first calls": _first_calls}


def filled(page: str, tables: Tables) -> str:
    def fill(match: re.Match[str]) -> str:
        make = _MAKERS.get(match[2])
        head, *body = make(tables) if make else _pyg(tables, match[2])
        lines = [head, ["---", *["--:"] * (len(head) - 1)], *body]
        return match[1] + "".join(f"| {' | '.join(line)} |\n" for line in lines) + match[3]

    return _GENERATED.sub(fill, page)


def main() -> None:
    from benchmarks import chart  # which needs matplotlib

    tables = read_tables()
    for page in PAGES:
        page.write_text(filled(page.read_text(encoding="utf-8"), tables), encoding="utf-8")
    ratios = {title: [row.ratio for row in rows] for title, rows in races(tables).items()}
    chart.draw(ratios, DOCS / "benchmarks.svg")


if __name__ == "__main__":
    main()
