"""Writes `docs/numpy.md` from the translator's table. Run it after changing that."""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import Any

from treadle.frontend.arrays.numpy_calls import IN_SCIPY
from treadle.frontend.ndarrays import table

PAGE = Path(__file__).resolve().parents[1] / "docs" / "numpy.md"

HEAD = """# Supported NumPy

These are all the parts of NumPy that [compiled code](jit.md) may use on arrays. Any other function, and any
parameter that is not shown, is a `td.CompileError` that names it. A function that gives one array also takes
`out`. `tools/numpy_page.py` writes this page from the table that the compiler uses.
"""


def quoted(names: Any) -> str:
    return ", ".join(f"`{name}`" for name in names)


def parameters_of(definition: Any) -> list[str]:
    given = list(inspect.signature(definition).parameters.values())
    # The translator's own definitions take its state first.
    given = given if definition.__module__.startswith("treadle.lang.") else given[1:]
    return ["*" * (each.kind is each.VAR_POSITIONAL) + each.name for each in given]


def page() -> str:
    lines = [HEAD]
    for title, group in table.GROUPS.items():
        lines += [f"## {title}", "", "| Function | Parameters |", "|---|---|"]
        lines += [f"| `np.{name}` | {quoted(parameters_of(group[name]))} |" for name in sorted(group)]
        lines.append("")
    members = sorted([*table.PROPERTIES, "dtype", "itemsize", "nbytes"])
    lines += [
        "`np.mgrid` and `np.ogrid` take slices, with a complex step too.",
        "",
        "## Ufuncs",
        "",
        "Each takes `out`, `dtype`, and `where` with `out`. Those of two operands have `outer` and `at`.",
        f"{quoted(table.REDUCES)} have `reduce`, and {quoted(table.ACCUMULATES)} have `accumulate`.",
        "",
        quoted(table.UFUNCS),
        "",
        f"From `scipy.special`: {quoted(IN_SCIPY)}.",
        "",
        "## Arrays",
        "",
        f"Attributes: {quoted(members)}.",
        "",
        f"Methods: {quoted(sorted(table.METHODS))}.",
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
