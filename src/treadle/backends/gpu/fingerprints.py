"""Recognises copies of the same code, so that a kernel that a program uses many times is compiled once."""

from __future__ import annotations

from collections.abc import Container, Hashable
from typing import Any, NamedTuple

from treadle import ir
from treadle.compiler.passes.subroutines import CallRewriter

_IGNORED = frozenset(["span", "label"])


class DispatchConstant(ir.Param):
    """A constant in which copies of the same code may differ, so that one shader can serve them all."""

    def __init__(self, constant: ir.Const) -> None:
        super().__init__("constant", constant.type)
        self.constant = constant


class ConstantFolder(ir.Rewriter):
    """Puts each `DispatchConstant`'s value in its place."""

    def leaf(self, value: ir.Value) -> ir.Value:
        return value.constant if isinstance(value, DispatchConstant) else value


class Inliner(CallRewriter):
    """A GPU has no calls among its dispatches. The constants that the calls pass are those that vary."""

    def inline(self, call: ir.SubroutineCall) -> None:
        arguments = (DispatchConstant(x) if isinstance(x, ir.Const) else x for x in call.arguments)
        super().inline(ir.changed(call, arguments=tuple(arguments)))


class Fingerprint(NamedTuple):
    key: Hashable
    """It is equal for two blocks of one function that differ only in their variables and in what follows."""
    buffers: tuple[ir.Buffer, ...]
    constants: tuple[DispatchConstant, ...]
    """Both are in an order that makes those of two such blocks correspond."""
    first_site: int
    """The order of the first check's site, from which the key counts the others."""


def fingerprint(block: ir.Block, fixed: Container[ir.Buffer]) -> Fingerprint:
    """The `fixed` buffers, such as the device's own, correspond only to themselves."""
    walker = _Fingerprinter(fixed)
    for statement in ir.walk(block):
        lengths = [len(inner) for inner in ir.blocks(statement)]
        walker.rows.append((type(statement), *walker.fields(statement, statement.nested), *lengths))
        walker.numbers.setdefault(statement, len(walker.rows))
    buffers = tuple(each for each in walker.numbers if isinstance(each, ir.Buffer))
    constants = tuple(each for each in walker.numbers if isinstance(each, DispatchConstant))
    return Fingerprint(tuple(walker.rows), buffers, constants, walker.first_site)


class _Fingerprinter:
    """Describes each thing in a row when it is first met, and from then on by the number of that row."""

    def __init__(self, fixed: Container[ir.Buffer]) -> None:
        self._fixed = fixed
        self.rows: list[Hashable] = []
        self.numbers: dict[Any, int] = {}
        self.first_site = 0

    def fields(self, thing: object, skipped: tuple[str, ...] = ()) -> list[Hashable]:
        held = vars(thing).items()
        return [self._key(each) for name, each in held if name not in _IGNORED and name not in skipped]

    def _add(self, thing: object, row: Hashable) -> int:
        self.rows.append(row)
        return self.numbers.setdefault(thing, len(self.rows))

    def _key(self, thing: Any) -> Hashable:
        if isinstance(thing, ir.Value):
            return self._value(thing)
        if isinstance(thing, ir.Var):
            return self.numbers.get(thing) or self._add(thing, thing.type)
        if isinstance(thing, ir.Buffer) and thing not in self._fixed:
            # What it aliases matters only if the block uses that too.
            memory = self.numbers.setdefault((thing.memory,), len(self.rows))
            row = (memory, *self.fields(thing, ("name", "alias_of")))
            return self.numbers.get(thing) or self._add(thing, row)
        if isinstance(thing, ir.Site):
            self.first_site = self.first_site or thing.order
            return thing.order - self.first_site, thing.tied, thing.packing.format
        if isinstance(thing, ir.Reduction):
            return tuple(self.fields(thing))
        if isinstance(thing, frozenset):
            return tuple(map(self._key, sorted(thing, key=lambda buffer: buffer.name)))
        return tuple(map(self._key, thing)) if type(thing) is tuple else thing

    def _value(self, value: ir.Value) -> Hashable:
        for each in ir.postorder([value], self.numbers):
            if isinstance(each, (ir.Const, ir.Builtin, ir.Param)) and not isinstance(each, DispatchConstant):
                self._add(each, each)
            elif isinstance(each, ir.Op):
                self._add(each, (each.name, each.type, each.fast, *[self.numbers[arg] for arg in each.args]))
            else:
                self._add(each, (type(each).__name__, each.type))
        return self.numbers[value]
