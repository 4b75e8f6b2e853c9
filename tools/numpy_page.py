"""Writes `docs/numpy.md` from the translator's table. Run it after changing that."""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import Any

from treadle.frontend.arrays.numpy_calls import IN_SCIPY
from treadle.frontend.ndarrays import table

PAGE = Path(__file__).resolve().parents[1] / "docs" / "numpy.md"

HEAD = """# Supported NumPy

<!-- tools/numpy_page.py writes this page from the compiler's own table. Edit that script, not the page. -->

This page lists every part of NumPy that [compiled code](jit.md) can use on arrays: the functions, by \
topic, then the [ufuncs](#ufuncs), and the [attributes and methods](#arrays) of an array.

Each function takes the parameters that stand beside it, with the meanings that they have in NumPy. A \
function that returns one array also takes `out`. Any other function or parameter is a \
[`td.CompileError`](errors.md#compileerror) that names it. A few results \
[differ from NumPy's](jit.md#differences-from-numpy), mostly in their last bits.
"""
NOTES = {"New arrays": ["`np.mgrid` and `np.ogrid` work too, also with a complex step, as in `0:1:5j`.", ""]}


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
        lines += ["", *NOTES.get(title, ())]
    members = sorted([*table.PROPERTIES, "dtype", "itemsize", "nbytes"])
    lines += [
        "## Ufuncs",
        "",
        f"From NumPy: {quoted(table.UFUNCS)}.",
        "",
        f"From `scipy.special`: {quoted(IN_SCIPY)}.",
        "",
        "Every ufunc takes `out` and `dtype`. It also takes `where`, but only together with `out`.",
        "",
        "| Method | Ufuncs that have it |",
        "|---|---|",
        "| `outer`, `at` | All those with two operands |",
        f"| `reduce` | {quoted(table.REDUCES)} |",
        f"| `accumulate` | {quoted(table.ACCUMULATES)} |",
        "",
        "## Arrays",
        "",
        f"An array has these attributes: {quoted(members)}.",
        "",
        f"It has these methods: {quoted(sorted(table.METHODS))}.",
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
