"""Spells out a `tree` loop that does not run in parallel, so that it folds its terms as a parallel one would.

The terms are taken in blocks, each of which is a whole tree. A stack holds one finished subtree for each
binary digit of the count of blocks, and two of one size are merged as a carry is in counting.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import mul
from typing import TypeGuard

from treadle import ir
from treadle.compiler.analysis.effects import Effects
from treadle.compiler.analysis.folds import identity
from treadle.compiler.passes.simplify import simplify
from treadle.ir.counting import unflatten

_BLOCK = 16
_LEVELS = 28
_LEFT_TO_RIGHT = 3
"""The tree of up to this many terms is their sum from left to right."""


class _Variants(ir.If):
    """A branch whose two arms hold the same statements, so that each is copied with values of its own."""


class TreeSpeller(ir.Cloner):
    def statement(self, statement: ir.Statement) -> None:
        if isinstance(statement, Indices):
            self.mapping.update(zip(statement.values, self.values(statement.values.values()), strict=True))
        elif isinstance(statement, _Variants):
            arms = []
            for arm in ir.blocks(statement):
                outer, self.mapping = self.mapping, dict(self.mapping)
                arms.append(self.block(arm))
                self.mapping = outer
            self.emit(ir.If(self.value(statement.condition), *arms))
        elif is_tree(statement):
            self.extend(_in_tree_order(statement))
        else:
            super().statement(statement)


def is_tree(statement: ir.Statement) -> TypeGuard[ir.For]:
    return isinstance(statement, ir.For) and statement.mode == "tree"


def spell_trees(function: ir.Function) -> ir.Function:
    """Every back end must do this, once it has decided which invocation folds which terms."""
    return (
        simplify(TreeSpeller().function(function)) if any(map(is_tree, ir.walk(function.body))) else function
    )


def box_of(loop: ir.For) -> list[ir.For] | None:
    """Returns the axes of an array statement's loop, or None if a saved plan has put others in that mode."""
    nest = [loop]
    while nest[-1].nest == "axis" and len(nest[-1].body) == 1 and isinstance(nest[-1].body[0], ir.For):
        nest.append(nest[-1].body[0])
    is_regular = all(axis.start is ir.ZERO and axis.step is ir.ONE for axis in nest)
    is_box = {axis.index for axis in nest}.isdisjoint(ir.leaves(axis.stop for axis in nest))
    return nest if is_regular and is_box and not any(ir.jumps(nest[-1].body)) else None


def size_of(box: Sequence[ir.For]) -> ir.Value:
    return reduce(mul, (ir.op("max", axis.stop, ir.const(axis.stop.type, 0)) for axis in box))


def _table(name: str, length: int, type: ir.ScalarType) -> ir.Buffer:
    return ir.Buffer(name, (ir.const(ir.I32, length),), type.size, type, "local")


def _load(out: ir.Block, table: ir.Buffer, index: ir.Value) -> ir.Value:
    assert table.unit
    out.append(made := ir.Load(table, (index,), ir.ZERO, table.unit))
    return made


def _store(table: ir.Buffer, index: ir.Value, value: ir.Value) -> ir.Store:
    return ir.Store(table, (index,), ir.ZERO, value.type, value)


def _count(stop: ir.Value, start: ir.Value = ir.ZERO) -> ir.For:
    return ir.For(ir.Slot("term", ir.I32), start, stop, ir.ONE, [])


def _reads(out: ir.Block, variables: Sequence[ir.Var]) -> list[ir.Value]:
    out += (gets := [ir.Get(var) for var in variables])
    return list(gets)


@dataclass(eq=False)
class Indices(ir.Statement):
    """Says what the indices of the original loops are from here on. Copying the code puts those in."""

    values: dict[ir.Slot, ir.Value]


def _in_tree_order(loop: ir.For) -> ir.Block:
    nest = box_of(loop) or []
    body = nest[-1].body if nest else []
    updates = [x for x in body if isinstance(x, ir.Set) and _is_total(x, body)]
    if not updates:
        return [replace(loop, mode="plain")]
    count, effects = size_of(nest), Effects(body)
    totals = [update.var for update in updates]
    operator = getattr(updates[0].value, "name", "add")
    neutral = [identity(operator, var.type) for var in totals]
    restart: ir.Block = list(map(ir.Set, totals, neutral))

    def terms(first: ir.Value, length: ir.Value) -> ir.For:
        """A loop over some of the terms, whose body only names the indices of each."""
        made = _count(length)
        position = unflatten(first + made.index, [axis.stop for axis in nest])
        made.body.append(Indices({axis.index: x for axis, x in zip(nest, position, strict=True)}))
        return made

    out: ir.Block = []
    starts = _reads(out, totals)
    tree = _in_blocks(count, totals, operator, terms, [*restart, *body])
    if effects.loops:
        out += tree
    else:
        few = terms(ir.ZERO, count)
        few.body += body
        out.append(_Variants(count <= _LEFT_TO_RIGHT, [*map(ir.Set, totals, neutral), few], tree))
    folded = _reads(out, totals)
    return out + [
        ir.Set(var, ir.op(operator, *pair)) for var, *pair in zip(totals, starts, folded, strict=True)
    ]


def _is_total(update: ir.Set, body: ir.Block) -> bool:
    """Whether it updates a value from earlier iterations, unlike the variables that only a term uses."""
    first = next(
        each for each in ir.walk(body) if isinstance(each, (ir.Get, ir.Set)) and each.var is update.var
    )
    return isinstance(first, ir.Get) and first in update.value.args


def _in_blocks(
    count: ir.Value,
    totals: Sequence[ir.Var],
    operator: str,
    terms: Callable[[ir.Value, ir.Value], ir.For],
    body: ir.Block,
) -> ir.Block:
    """Gives code that leaves the root of the tree in `totals`. `body` leaves one term there."""
    neutral = [identity(operator, var.type) for var in totals]
    leaves = [_table("terms", _BLOCK, var.type) for var in totals]
    stacks = [_table("subtrees", _LEVELS, var.type) for var in totals]
    blocks = _count((count - 1 >> _BLOCK.bit_length() - 1) + 1)
    length = ir.op("min", count - blocks.index * _BLOCK, _BLOCK)

    filling = terms(blocks.index * _BLOCK, length)
    filling.body += body
    filling.body += [
        _store(x, filling.index, y) for x, y in zip(leaves, _reads(filling.body, totals), strict=True)
    ]
    padding = _count(ir.const(ir.I32, _BLOCK), length)
    padding.body += (_store(table, padding.index, x) for table, x in zip(leaves, neutral, strict=True))
    blocks.body += [*map(ir.Fresh, leaves), filling, padding]
    for var, table in zip(totals, leaves, strict=True):
        level = [_load(blocks.body, table, ir.const(ir.I32, at)) for at in range(_BLOCK)]
        while len(level) > 1:
            level = [ir.op(operator, *pair) for pair in zip(level[::2], level[1::2], strict=True)]
        blocks.body.append(ir.Set(var, level[0]))

    def merge(out: ir.Block, height: ir.Value) -> None:
        for var, stack, held in zip(totals, stacks, _reads(out, totals), strict=True):
            out.append(ir.Set(var, ir.op(operator, _load(out, stack, height), held)))

    carries = _count(ir.op("popcount", blocks.index & ~(blocks.index + 1)))
    merge(carries.body, carries.index)
    blocks.body.append(carries)
    blocks.body += [
        _store(x, carries.stop, y) for x, y in zip(stacks, _reads(blocks.body, totals), strict=True)
    ]

    heights = _count(ir.const(ir.I32, 32) - ir.op("clz", blocks.stop))
    heights.body.append(is_there := ir.If(ir.op("ne", blocks.stop >> heights.index & 1, 0), []))
    merge(is_there.then, heights.index)
    return [*map(ir.Fresh, stacks), blocks, *map(ir.Set, totals, neutral), heights]
