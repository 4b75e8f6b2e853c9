"""Which values and which control flow differ between the iterations that share a vector."""

from __future__ import annotations

from treadle import ir
from treadle.backends.cpu.passes.interiors import Interior

_Path = tuple[tuple[ir.Statement, int], ...]
"""The statements around a place, outermost first, each with the number of the block that leads there."""


class LaneDivergence:
    """What differs between a loop's lanes. With no loop it describes scalar code, where nothing does."""

    def __init__(self, loop: ir.Parallel | None = None) -> None:
        self.varying: set[ir.Value | ir.Var] = set()
        self.divergent: set[ir.Statement] = set()
        """The branches and loops that lanes go through differently, and the checks that only some fail."""
        self.blended: set[ir.Statement] = set()
        """The assignments that must leave the lanes that are switched off as they were."""
        self._paths: dict[ir.Statement, _Path] = {}
        if loop is None:
            return
        self._locate(loop.body, ())
        self._private = private_buffers(loop)
        partials = {var for reduction in loop.reductions for var in reduction.partials}
        self._homes = {var: depth for var, depth in self._find_homes().items() if var not in partials}
        self.varying.add(loop.counters[-1])
        operations = [value for value in ir.postorder(ir.roots(loop.body)) if value.args]
        known = -1
        while known != (known := len(self.varying) + len(self.divergent)):
            for operation in operations:
                if not self.varying.isdisjoint(operation.args):
                    self.varying.add(operation)
            for statement, path in self._paths.items():
                self._update(statement, path)

    def _locate(self, block: ir.Block, path: _Path) -> None:
        for statement in block:
            self._paths[statement] = path
            for number, inner in enumerate(ir.blocks(statement)):
                self._locate(inner, (*path, (statement, number)))

    def _find_homes(self) -> dict[ir.Var, int]:
        """Finds the variables that one block sets first and alone uses, each with the depth of that block.

        Lanes that do not enter the block never read the variable, so branches further out do not matter.
        """
        homes: dict[ir.Var, _Path] = {}
        for statement, path in self._paths.items():
            if isinstance(statement, (ir.Get, ir.Set)):
                home = homes.setdefault(statement.var, path if isinstance(statement, ir.Set) else ())
                if path[: len(home)] != home:
                    homes[statement.var] = ()
        return {var: len(home) for var, home in homes.items()}

    def _splits(self, path: _Path) -> bool:
        return any(around in self.divergent for around, _ in path)

    def _update(self, statement: ir.Statement, path: _Path) -> None:
        deciding = [statement.condition] if isinstance(statement, ir.Check) else ir.inputs(statement)
        varies = not self.varying.isdisjoint(deciding)
        match statement:
            case ir.Get() if statement.var in self.varying:
                self.varying.add(statement)
            case ir.Set():
                if self._splits(path[self._homes.get(statement.var, 0) :]):
                    self.blended.add(statement)
                if varies or statement in self.blended:
                    self.varying.add(statement.var)
            case ir.Load() if varies or statement.buffer in self._private:
                self.varying.add(statement)
            case ir.Store() if self._splits(path):
                self.blended.add(statement)
            case ir.Atomic():
                self.varying.add(statement)
            case ir.If() if varies and not isinstance(statement, Interior):
                self.divergent.add(statement)
            case ir.For() if varies:
                self.divergent.add(statement)
                if statement.start in self.varying:
                    self.varying.add(statement.index)
            case ir.Check() if varies or self._splits(path[_innermost(path, (ir.Attempt,)) :]):
                self.divergent.add(statement)
            case ir.Break() | ir.Continue():
                depth = _innermost(path, (ir.For, ir.Loop))
                if self._splits(path[depth:]):
                    self.divergent.add(path[depth][0])


def _innermost(path: _Path, kinds: tuple[type, ...]) -> int:
    return max((depth for depth, (around, _) in enumerate(path) if isinstance(around, kinds)), default=0)


def private_buffers(loop: ir.Parallel) -> set[ir.Buffer]:
    """Returns the local buffers of which each iteration has its own."""
    writes = (access for access in ir.walk(loop.body) if isinstance(access, (ir.Store, ir.Atomic)))
    return {access.buffer for access in writes if access.buffer.space != "storage"}
