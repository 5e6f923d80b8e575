"""The manual covers the product, and what it names exists."""

import operator
import re
import runpy
from pathlib import Path

import pytest

import torch_tfops as tfops

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def read(path):
    return (ROOT / path).read_text(encoding="utf-8")


def expand(pattern):
    """As a shell does with braces."""
    if not (braces := re.search(r"\{(.*?)\}", pattern)):
        return [pattern]
    before, after = pattern[: braces.start()], pattern[braces.end() :]
    return [name for part in braces[1].split(",") for name in expand(before + part + after)]


def names_in_column(column):
    table = read("docs/names.md")
    cells = [line.split("|")[column] for line in table.splitlines() if line.startswith("| `")]
    return {name for cell in cells for code in cell.split("`")[1::2] for name in expand(code)}


def test_the_api_page_is_current():
    assert read("docs/api.md") == runpy.run_path(ROOT / "scripts/api_page.py")["page"]() + "\n"


def test_the_table_of_names_has_everything_from_tensorflow():
    public = {*tfops.__all__, *(f"nn.{name}" for name in tfops.nn.__all__)} - {"export", "nn"}
    public = public - {"image"} | set(expand("image.{resize,ResizeMethod,extract_patches}"))
    added = expand("unsorted_segment_{softmax,logsumexp,argmax,argmin}")
    assert names_in_column(2) == public - {
        "arrange_filters",
        "Segments",
        "segment_reduce",
        "segment_softmax",
        "segment_log_softmax",
        "nn.update_statistics",
        "embedding_bag",
        "nn.EmbeddingBag",
        *added,
    }


def test_tensorflow_has_the_names_in_the_table():
    tf = pytest.importorskip("tensorflow")
    for name in names_in_column(1):
        assert callable(operator.attrgetter(name.removeprefix("tf."))(tf))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w/.]+\.(?:md|svg))#?([\w-]*)\)", read(page)):
        headings = re.findall(r"^#+ (.*)", read(page.parent / path), re.MULTILINE)
        assert anchor in [
            "",
            *(re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings),
        ]


def test_the_readme_lists_every_page():
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= set(
        re.findall(r"docs/\w+\.md", read(PAGES[0]))
    )


def test_source_files_that_are_cited_with_their_folder_exist():
    folders = "torch_tfops", "csrc", "tests", "benchmarks", "examples", "scripts"
    files = "".join(f"{path.as_posix()}\n" for x in folders for path in (ROOT / x).rglob("*.*"))
    assert [
        (source.name, cited)
        for source in [*PAGES, *ROOT.glob("torch_tfops/**/*.py")]
        for pattern in re.findall(r"`([\w/{},]+/[\w{},]+\.(?:py|h|cpp|cu))`", read(source))
        for cited in expand(pattern)
        if f"/{cited}\n" not in files
    ] == []
