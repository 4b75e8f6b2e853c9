"""Flattens branches that are nested deeper than a shader compiler accepts, as a long `elif` chain is.

The arms of such branches are numbered in preorder, and one variable holds the number of the last arm that was
entered. An arm has been entered just when that number is its own or a descendant's, so its code can stand
at the top level under that test.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from treadle import ir
from treadle.errors import Declined


@dataclass
class _Arm:
    """The range of numbers of an arm and its descendants."""

    first: int = 0
    last: int = 0


@dataclass
class _Segment:
    """Consecutive statements of one arm, up to its end or to a branch that is flattened too."""

    arm: _Arm
    statements: ir.Block = field(default_factory=list)
    choice: tuple[ir.Value, _Arm, _Arm] | None = None
    """The condition of that branch, and its two arms."""


def limit_nesting(block: ir.Block, levels: int) -> ir.Block:
    """The same code within so many levels of branches and loops. What fits already is left as it is.

    Raises `Declined` if the loops, which cannot be flattened, leave no room.
    """
    heights = _heights(block)
    flat: ir.Block = []
    for statement in block:
        if heights[statement] <= levels:
            flat.append(statement)
        elif levels <= 1:
            raise Declined("its loops are nested too deeply for a shader; merge some, or split the kernel")
        elif isinstance(statement, ir.If):
            flat += _flattened(statement, heights, levels)
        else:
            assert isinstance(statement, (ir.For, ir.Loop))
            flat.append(replace(statement, body=limit_nesting(statement.body, levels - 1)))
    return flat


def _heights(block: ir.Block) -> dict[ir.Statement, int]:
    """How many levels of nesting each statement holds."""
    heights: dict[ir.Statement, int] = {}
    for statement in reversed(list(ir.walk(block))):
        inner = (heights[each] for nested in ir.blocks(statement) for each in nested)
        heights[statement] = 1 + max(inner, default=0) if statement.nested else 0
    return heights


def _segments(root: ir.If, heights: Mapping[ir.Statement, int], levels: int) -> Iterator[_Segment]:
    """Cuts the code at each branch that holds more than `levels`. Arms have their numbers at the end."""
    pending: list[tuple[_Arm, Iterator[ir.Statement]]] = [(_Arm(), iter([root]))]
    count = 0
    while pending:
        arm, statements = pending[-1]
        if not arm.first:
            arm.first = count = count + 1
        segment = _Segment(arm)
        for statement in statements:
            if isinstance(statement, ir.If) and heights[statement] > levels:
                segment.choice = statement.condition, (then := _Arm()), (otherwise := _Arm())
                pending += [(otherwise, iter(statement.otherwise)), (then, iter(statement.then))]
                break
            segment.statements.append(statement)
        else:
            pending.pop()
            arm.last = count
        if segment.statements or segment.choice:
            yield segment


def _flattened(root: ir.If, heights: Mapping[ir.Statement, int], levels: int) -> ir.Block:
    entered = ir.Var("arm", ir.I32)
    segments = list(_segments(root, heights, levels - 1))
    for segment in segments:
        if segment.choice:
            condition, then, otherwise = segment.choice
            number = ir.select(condition, ir.const(ir.I32, then.first), ir.const(ir.I32, otherwise.first))
            segment.statements.append(ir.Set(entered, number))
    blocks = _through_variables([segment.statements for segment in segments])
    flat = blocks[0]
    for segment, block in zip(segments[1:], blocks[1:], strict=True):
        now = ir.Get(entered)
        is_entered = (now >= segment.arm.first) & (now <= segment.arm.last)
        flat += [now, ir.If(is_entered, limit_nesting(block, levels - 1))]
    return flat


def _through_variables(blocks: list[ir.Block]) -> list[ir.Block]:
    """The blocks, changed so that a value that one defines and another uses passes through a variable."""
    defined = {statement for block in blocks for statement in block if isinstance(statement, ir.Value)}
    needs = [[leaf for leaf in ir.free_values(block) if leaf in defined] for block in blocks]
    homes = {leaf: ir.Var("held", leaf.type) for needed in needs for leaf in needed}
    rewritten = []
    for block, needed in zip(blocks, needs, strict=True):
        rewriter = ir.Rewriter()
        for leaf in needed:
            rewriter.mapping[leaf] = rewriter.emit(ir.Get(homes[leaf]))
        for statement in block:
            rewriter.statement(statement)
            if isinstance(statement, ir.Value) and statement in homes:
                rewriter.emit(ir.Set(homes[statement], rewriter.value(statement)))
        rewritten.append(rewriter.out)
    return rewritten
