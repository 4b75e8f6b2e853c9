"""The reference is up to date, and every public name has a docstring, a place in it and a pin."""

import re
from collections import Counter

import pytest

from tests.processes import ROOT, run_script
from tests.project.test_public_names import PINS
from tools import reference_pages
from tools.docstrings import MODULES, OPTIONAL, docstring, exports, module_for
from tools.reference_pages import PAGES, PLACED, anchor, own_members, page, spelling

SHOWN = [each for path in PLACED for each in (path, *own_members(path))]


@pytest.mark.parametrize("name", PAGES)
def test_a_page_is_that_of_the_docstrings(name):
    assert (ROOT / "docs" / name).read_text("utf-8") == page(name), "run python tools/reference_pages.py"


def test_every_public_name_has_one_place():
    exported = [path for prefix in MODULES for path in exports(prefix, module_for(prefix))]
    assert sorted(PLACED) == sorted(exported)


def test_everything_public_has_a_docstring():
    assert [path for path in SHOWN if not docstring(path)] == []


def test_everything_that_is_shown_is_pinned():
    unpinned = sorted({*map(spelling, SHOWN)} - {*PINS})
    assert unpinned == [], "add these to public_names.txt, or to INTERNAL in tools/docstrings.py"


@pytest.mark.parametrize("name", PAGES)
def test_each_heading_has_an_anchor_of_its_own(name):
    anchors = Counter(map(anchor, re.findall(r"^#+ (.*)", page(name), re.MULTILINE)))
    assert [each for each, count in anchors.items() if count > 1] == []


def test_a_docstring_becomes_markdown():
    text = "Gives a `td.Plan`, or\na `td.Plan`.\n\n    x = 1\n\n    y = 2\n\n- `nn.op` and\n  more\n- last"
    assert reference_pages._markdown(text, "api.md", set()) == (
        "Gives a [`td.Plan`](#class-tdplan), or a `td.Plan`.\n\n```py\nx = 1\n\ny = 2\n```\n\n"
        "- [`nn.op`](api-tensors.md#nnop) and more\n- last"
    )


def test_the_pages_are_the_same_without_the_optional_packages(tmp_path):
    script = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
sys.modules.update(dict.fromkeys({[*OPTIONAL.values(), "scipy"]}))
from tools.reference_pages import page
print(ascii(page("api-libraries.md")))
"""
    assert run_script(tmp_path, script).stdout.strip() == ascii(page("api-libraries.md"))
