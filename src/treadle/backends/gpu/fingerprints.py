"""Recognises copies of the same code, so that a kernel that a program uses many times is compiled once."""

from __future__ import annotations

from collections.abc import Container, Hashable
from typing import Any, NamedTuple

from treadle import ir

_IGNORED = frozenset(["span", "label"])


class Fingerprint(NamedTuple):
    key: Hashable
    """It is equal for two blocks of one function that differ only in their variables and arrays."""
    buffers: tuple[ir.Buffer, ...]
    """The block's arrays, in an order that makes those of two such blocks correspond."""


def fingerprint(block: ir.Block, fixed: Container[ir.Buffer]) -> Fingerprint:
    """The `fixed` buffers, such as the device's own, correspond only to themselves."""
    walker = _Fingerprinter(fixed)
    for statement in ir.walk(block):
        lengths = [len(inner) for inner in ir.blocks(statement)]
        walker.rows.append((type(statement), *walker.fields(statement, statement.nested), *lengths))
        walker.numbers.setdefault(statement, len(walker.rows))
    buffers = tuple(each for each in walker.numbers if isinstance(each, ir.Buffer))
    return Fingerprint(tuple(walker.rows), buffers)


class _Fingerprinter:
    """Describes each thing in a row when it is first met, and from then on by the number of that row."""

    def __init__(self, fixed: Container[ir.Buffer]) -> None:
        self._fixed = fixed
        self.rows: list[Hashable] = []
        self.numbers: dict[Any, int] = {}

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
            return self.numbers.get(thing) or self._add(thing, tuple(self.fields(thing, ("name",))))
        if isinstance(thing, ir.Reduction):
            return tuple(self.fields(thing))
        if isinstance(thing, frozenset):
            return tuple(map(self._key, sorted(thing, key=lambda buffer: buffer.name)))
        return tuple(map(self._key, thing)) if type(thing) is tuple else thing

    def _value(self, value: ir.Value) -> Hashable:
        """Equal static values are one object already, and so stand for themselves."""
        if value.static:
            return value
        for each in ir.postorder([value], self.numbers):
            if each.static or isinstance(each, ir.Builtin):
                self._add(each, each)
            elif isinstance(each, ir.Op):
                self._add(each, (each.name, each.type, each.fast, *[self.numbers[arg] for arg in each.args]))
            else:
                self._add(each, each.type)
        return self.numbers[value]
