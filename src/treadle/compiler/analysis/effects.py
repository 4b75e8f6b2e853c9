"""Lists what a block reads and writes. The race proof, bindings and error marks all start from this."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from treadle import ir


class Effects:
    """A block's accesses to buffers and variables, each in the order of the source."""

    def __init__(self, block: ir.Block) -> None:
        self.accesses: dict[ir.Buffer, list[ir.Access]] = {}
        self.written: set[ir.Buffer] = set()
        self.assigned: dict[ir.Var, list[ir.Set]] = {}
        self.read: dict[ir.Var, list[ir.Get]] = {}
        self.can_fail = False
        self.loops = False
        for statement in ir.walk(block):
            if isinstance(statement, ir.Access):
                self.accesses.setdefault(statement.buffer, []).append(statement)
                if statement.writes:
                    self.written.add(statement.buffer)
            elif isinstance(statement, ir.Set):
                self.assigned.setdefault(statement.var, []).append(statement)
            elif isinstance(statement, ir.Get):
                self.read.setdefault(statement.var, []).append(statement)
            elif isinstance(statement, (ir.Check, ir.Bound)):
                self.can_fail = True
            elif isinstance(statement, (ir.For, ir.Loop)):
                self.loops = True
            elif isinstance(statement, ir.SubroutineCall):
                callee = effects_of(statement.function)
                given = dict(zip(statement.function.buffers, statement.buffers, strict=True))
                self.accesses |= {
                    x: [] for x in map(given.get, callee.accesses) if x and x not in self.accesses
                }
                self.written.update(filter(None, map(given.get, callee.written)))
                self.can_fail |= callee.can_fail


@functools.lru_cache(maxsize=256)
def effects_of(function: ir.Function) -> Effects:
    """Returns a function's effects, which are found only once. The caller must not modify them."""
    return Effects(function.body)


def can_fail(block: ir.Block) -> bool:
    """As `Effects(block).can_fail`, but it stops at the first check."""
    return any(
        effects_of(each.function).can_fail
        if isinstance(each, ir.SubroutineCall)
        else isinstance(each, (ir.Check, ir.Bound))
        for each in ir.walk(block)
    )


def sources(values: list[ir.Value], block: ir.Block) -> set[ir.Value | ir.Var]:
    """Returns what the values are computed from, through the block's checks and variables."""
    assigned = Effects(block).assigned
    found: set[ir.Value | ir.Var] = set()
    while values:
        leaves = [leaf for leaf in ir.leaves(values) if leaf not in found]
        found.update(leaves)
        values = [leaf.index for leaf in leaves if isinstance(leaf, ir.Bound)]
        for var in {leaf.var for leaf in leaves if isinstance(leaf, ir.Get)} - found:
            found.add(var)
            values += (each.value for each in assigned.get(var, ()))
    return found


def is_loaded(values: Iterable[ir.Value]) -> bool:
    """Whether any of the values is computed from a load."""
    return any(isinstance(leaf, ir.Load) for leaf in ir.leaves(values))


def holds(statement: ir.Statement, kind: type | tuple[type, ...]) -> bool:
    """Returns whether a statement is of a kind, or has one inside it."""
    return any(isinstance(inner, kind) for inner in ir.walk([statement]))


def types_used(function: ir.Function) -> set[ir.ScalarType]:
    return {value.type for value in ir.postorder([*ir.roots(function.body), *function.results])}
