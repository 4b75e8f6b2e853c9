"""Sphinx's settings for `make docs`, which builds the README and the pages under docs/ as they are."""

import re
import shutil
from pathlib import Path

project = html_title = "Treadle"
root_doc = "README"
include_patterns = ["README.md", "docs/*.md"]
exclude_patterns = [".*", "build"]
extensions = ["myst_parser"]
myst_heading_anchors = 4
smartquotes = False
html_theme = "furo"
html_show_copyright = html_show_sphinx = html_copy_source = False

CONTENTS = re.compile(r"^\| ([\w ]+) \| \|\n\|[-|]+\n((?:\|.*\n)+)", re.MULTILINE)


def add_sidebar(app, name, source):
    """The README's tables of pages are the only list of them, so the sidebar is made from those."""
    if name == root_doc:
        for caption, rows in CONTENTS.findall(source[0]):
            pages = "\n".join(re.findall(r"\]\((docs/[\w-]+)\.md\)", rows))
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{pages}\n```\n"


def add_index(app, error):
    if not error:
        shutil.copy(Path(app.outdir, f"{root_doc}.html"), Path(app.outdir, "index.html"))


def setup(app):
    app.connect("source-read", add_sidebar)
    app.connect("build-finished", add_index)
