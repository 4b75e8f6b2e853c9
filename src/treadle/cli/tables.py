"""Output in columns. Into a pipe it has no colour, and no line is wrapped or cut."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from treadle.runtime.timings import Timings

_ENDLESS = 1 << 14


def show(rows: Iterable[Sequence[str]], headings: Sequence[str], *, numbers: Sequence[str] = ()) -> None:
    """Prints a table. The columns whose headings are among `numbers` are aligned to the right."""
    table = Table(box=None, pad_edge=False, show_header=any(headings))
    for heading in headings:
        table.add_column(heading, justify="right" if heading in numbers else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    console = Console()
    if console.is_terminal:
        console.print(table)
        return
    console.width = _ENDLESS
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def _duration(seconds: float) -> str:
    return f"{seconds * 1e3:,.3f} ms"


def show_passes(timings: Timings) -> None:
    if not timings.passes:
        print("No pass ran.")
        return
    rows = [
        [
            each.name,
            each.tier,
            str(each.workgroup or "-"),
            "indirect" if each.indirect else "direct",
            f"{total.runs:,}" if each.clock else "-",
            *([_duration(total.seconds / total.runs), _duration(total.seconds)] if each.clock else "--"),
            each.clock or "-",
        ]
        for each, total in timings.passes.items()
    ]
    headings = ["pass", "tier", "workgroup", "launch", "runs", "time", "total", "clock"]
    print()
    show(rows, headings, numbers=("workgroup", "runs", "time", "total"))
