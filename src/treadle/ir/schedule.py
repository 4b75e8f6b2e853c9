"""Gives every operation one place: the innermost block that holds all its uses, outside needless loops."""

from __future__ import annotations

from collections.abc import Iterable

from treadle.ir.statements import Attempt, Block, For, If, Statement
from treadle.ir.traversal import blocks, inputs, outputs, postorder
from treadle.ir.values import Op, Value

_Path = tuple[tuple[int, int], ...]
"""From the root down to a statement: at each level, the number of the block and the position in it."""


def schedule(body: Block, results: Iterable[Value] = ()) -> dict[Statement | None, list[Op]]:
    """The operations to evaluate, in order, just before each statement. Under None: after the body.

    The operations that merge a reduction's neighbours are not scheduled, since they run many times over.
    """
    at: dict[tuple[int, int], Statement | None] = {}
    repeats: list[bool] = []
    depth: dict[Value, int] = {}
    latest: dict[Value, _Path] = {}

    def use(value: Value, path: _Path) -> None:
        if value.args:
            latest[value] = _common(latest[value], path) if value in latest else path

    def visit(block: Block, above: _Path, is_loop: bool, level: int) -> None:
        number = len(repeats)
        repeats.append(is_loop)
        for position, statement in enumerate(block):
            path = (*above, (number, position))
            at[number, position] = statement
            for value in inputs(statement):
                use(value, path)
            for value in outputs(statement):
                inside = isinstance(statement, For) or value in getattr(statement, "counters", ())
                depth[value] = level + inside
            for inner in blocks(statement):
                visit(inner, path, not isinstance(statement, (If, Attempt)), level + 1)

    visit(body, (), False, 0)
    end = (0, len(at))
    at[end] = None
    for value in results:
        use(value, (end,))

    operations = [value for value in postorder(list(latest)) if isinstance(value, Op)]
    for operation in operations:
        depth[operation] = max(depth.get(arg, 0) for arg in operation.args)
    placed: dict[Statement | None, list[Op]] = {}
    for operation in reversed(operations):
        path = latest[operation]
        loops = (level for level in range(depth[operation] + 1, len(path)) if repeats[path[level][0]])
        path = path[: next(loops, len(path))]
        placed.setdefault(at[path[-1]], []).append(operation)
        for arg in operation.args:
            use(arg, path)
    return {statement: found[::-1] for statement, found in placed.items()}


def _common(a: _Path, b: _Path) -> _Path:
    """The last place that comes before both."""
    for level, (step_a, step_b) in enumerate(zip(a, b, strict=False)):
        if step_a[0] != step_b[0]:
            return a[:level]
        if step_a[1] != step_b[1]:
            return (*a[:level], min(step_a, step_b))
    return a if len(a) < len(b) else b
