"""Flattens branches that are nested deeper than a shader compiler accepts, as a long `elif` chain is.

The arms of such branches are numbered in preorder, and one variable holds the number of the last arm that was
entered. An arm has been entered just when that number is its own or a descendant's, so its code can stand
at the top level under that test. No arm has the number 0, so a `continue` becomes an assignment of that.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from treadle import ir
from treadle.errors import Declined


@dataclass
class _Arm:
    """The range of numbers of an arm and its descendants."""

    first: int = 0
    last: int = 0


@dataclass
class _ArmPiece:
    """Consecutive statements of one arm, up to its end or to a branch that is flattened too."""

    arm: _Arm
    statements: ir.Block = field(default_factory=list)
    choice: tuple[ir.Value, _Arm, _Arm] | None = None
    """The condition of that branch, and its two arms."""


class _Extent(NamedTuple):
    levels: int
    """How deep the branches and loops in a statement go."""
    continues: int
    """How many `continue`s leave it. Compilers put what follows each into an `else`, which is a level too."""


def limit_nesting(block: ir.Block, levels: int) -> ir.Block:
    """Returns the same code within so many levels of branches and loops. What fits already is left as it is.

    Raises `Declined` if the loops, which cannot be flattened, leave no room.
    """
    extents = _extents(block)
    flat: ir.Block = []
    for statement in block:
        if extents[statement].levels <= levels:
            flat.append(statement)
        elif levels <= 1:
            raise Declined("its loops are nested too deeply for a shader; merge some, or split the kernel")
        elif isinstance(statement, ir.If):
            flat += _flattened(statement, extents, levels)
        else:
            assert isinstance(statement, (ir.For, ir.Loop))
            if any(extents[each].continues for each in statement.body):
                body = _flattened(ir.If(ir.TRUE, statement.body), extents, levels - 1)
            else:
                body = limit_nesting(statement.body, levels - 1)
            flat.append(replace(statement, body=body))
    return flat


def _extents(block: ir.Block) -> dict[ir.Statement, _Extent]:
    extents: dict[ir.Statement, _Extent] = {}
    for statement in reversed(list(ir.walk(block))):
        inner = [extents[each] for nested in ir.blocks(statement) for each in nested]
        levels = bool(statement.nested) + max((each.levels for each in inner), default=0)
        continues = isinstance(statement, ir.Continue) + sum(each.continues for each in inner)
        is_loop = isinstance(statement, (ir.For, ir.Loop))
        extents[statement] = _Extent(levels + continues, 0) if is_loop else _Extent(levels, continues)
    return extents


def _segments(root: ir.If, is_cut: Callable[[ir.If], bool]) -> Iterator[_ArmPiece]:
    """Cuts the code at the root and at the chosen branches. Arms have their numbers once it has ended."""
    pending: list[tuple[_Arm, Iterator[ir.Statement]]] = [(_Arm(), iter([root]))]
    count = 0
    while pending:
        arm, statements = pending[-1]
        if not arm.first:
            arm.first = count = count + 1
        segment = _ArmPiece(arm)
        for statement in statements:
            if isinstance(statement, ir.If) and (statement is root or is_cut(statement)):
                segment.choice = statement.condition, (then := _Arm()), (otherwise := _Arm())
                pending += [(otherwise, iter(statement.otherwise)), (then, iter(statement.then))]
                break
            segment.statements.append(statement)
        else:
            pending.pop()
            arm.last = count
        if segment.statements or segment.choice:
            yield segment


def _flattened(root: ir.If, extents: Mapping[ir.Statement, _Extent], levels: int) -> ir.Block:
    """If the branch holds a `continue`, it must be the whole body of its loop."""
    entered = ir.Var("arm", ir.I32)
    segments = list(
        _segments(root, lambda each: extents[each].levels >= levels or extents[each].continues > 0)
    )
    for segment in segments:
        if segment.choice:
            condition, then, otherwise = segment.choice
            number = ir.select(condition, ir.const(ir.I32, then.first), ir.const(ir.I32, otherwise.first))
            segment.statements.append(ir.Set(entered, number))
        for position, statement in enumerate(segment.statements):
            if isinstance(statement, ir.Continue):
                segment.statements[position:] = [ir.Set(entered, ir.ZERO)]
    blocks = _through_variables([segment.statements for segment in segments])
    flat = blocks[0]
    for segment, block in zip(segments[1:], blocks[1:], strict=True):
        now = ir.Get(entered)
        is_entered = (now >= segment.arm.first) & (now <= segment.arm.last)
        flat += [now, ir.If(is_entered, limit_nesting(block, levels - 1))]
    return flat


def _through_variables(blocks: list[ir.Block]) -> list[ir.Block]:
    """Changes the blocks so that a value that one defines and another uses passes through a variable."""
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
