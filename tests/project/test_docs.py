"""The manual's examples print what its pages show, and its links and generated pages are up to date."""

import re
import runpy

import pytest

from tests.processes import ROOT, environment
from tools import outputs

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
WITH_EXAMPLES = [page for page in PAGES if outputs.EXAMPLE.search(page.read_text("utf-8"))]


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_the_examples_of_a_page_print_what_it_shows(page):
    text = page.read_text("utf-8")
    if "import dask" in text:
        pytest.importorskip("dask")
    assert outputs.with_outputs(text, environment()) == text, f"run python tools/outputs.py {page}"


@pytest.mark.parametrize(
    ("shown", "now"),
    [
        ("", "2 apples\n"),
        ("3 apples\n", "2 apples\n"),
        ("... apples\n", "... apples\n"),
        ("... pears\n", "2 apples\n"),
    ],
)
def test_an_output_is_rewritten_unless_it_matches(shown, now):
    def page(output):
        return '```python\nprint(1 + 1, "apples")\n```\n' + (output and f"\n```text\n{output}```\n")

    assert outputs.with_outputs(page(shown)) == page(now)


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"`[^`]*`", "", prose_of(page))
    for file, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors_of(target), f"{file}#{anchor}"


def test_the_files_that_the_architecture_names_exist():
    text = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    paths = set(re.findall(r"`([\w/]+(?:\.py|/))`", text))
    assert len(paths) > 50
    assert [x for x in paths if not ((ROOT / x).exists() or (ROOT / "src/treadle" / x).exists())] == []


def test_the_page_of_supported_numpy_is_that_of_the_table():
    tool = runpy.run_path(str(ROOT / "tools" / "numpy_page.py"))
    assert tool["PAGE"].read_text(encoding="utf-8") == tool["page"](), "run python tools/numpy_page.py"
