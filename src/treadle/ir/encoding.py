"""Functions of the IR as bytes, and values as plain data, for the cache and its keys.

Unlike a saved plan, whose format is fixed and checked, this follows the IR's classes field by field, and only
the same build of Treadle reads it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from treadle import codec
from treadle.ir import statements
from treadle.ir.statements import Buffer, Function, Statement, Var
from treadle.ir.traversal import postorder
from treadle.ir.values import Builtin, Const, Op, Param, Slot, Value, builtin, const, op

_Layout = tuple[tuple[str, ...], Callable[..., Any]]
"""The attributes of a class that are encoded, and what makes an instance from their values."""


def _layout(kind: type) -> _Layout:
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    names = tuple(field.name for field in fields if field.init)
    return names, lambda *values: kind(**dict(zip(names, values, strict=True)))


_LAYOUTS: dict[type, _Layout] = {
    Op: (("name", "type", "fast"), lambda name, type, fast, *args: op(name, *args, type=type, fast=fast)),
    Const: (("type", "value"), const),
    Builtin: (("name", "axis", "type"), builtin),
    **{kind: (("name", "type"), kind) for kind in (Param, Slot, Var)},
    **{
        kind: _layout(kind)
        for kind in vars(statements).values()
        if isinstance(kind, type) and (dataclasses.is_dataclass(kind) or issubclass(kind, Statement))
    },
}
_TAGS = {kind: tag for tag, kind in enumerate(_LAYOUTS, codec.FIRST_FREE_TAG)}
_MAKERS = [make for _, make in _LAYOUTS.values()]


class _FunctionEncoder(codec.Encoder):
    def __init__(self) -> None:
        super().__init__()
        self._objects: dict[Any, int] = {}

    def convert(self, value: Any) -> int:
        if type(value) not in _TAGS:
            return super().convert(value)
        if value not in self._objects:
            # A chain of operations can be too long to recurse along.
            for each in postorder([value], self._objects) if type(value) is Op else [value]:
                if each not in self._objects:
                    parts = [getattr(each, name) for name in _LAYOUTS[type(each)][0]]
                    parts += each.args if type(each) is Op else ()
                    self._objects[each] = self.add((_TAGS[type(each)], *map(self.number, parts)))
        return self._objects[value]

    def ordered(self, items: frozenset[Buffer]) -> Iterable[Buffer]:
        return sorted(items, key=lambda buffer: (self._objects.get(buffer, -1), buffer.name))


def encode(function: Function) -> bytes:
    """All of a function, with its names, sites and spans. Functions that are built alike give equal bytes."""
    return _FunctionEncoder().encode(function)


def decode(data: bytes) -> Function:
    """A copy of the function that was encoded, with parameters, buffers and variables of its own."""
    function: Function = codec.decode(data, _MAKERS)
    return function


def describe(values: Iterable[Value], leaf: Callable[[Value], object]) -> tuple[Any, ...]:
    """Plain data that says how some values are computed. `leaf` names the leaves but for constants."""
    roots = list(values)
    numbers: dict[Value, int] = {}
    rows: list[object] = []
    for value in postorder(roots):
        numbers[value] = len(rows)
        if isinstance(value, Op):
            rows.append((value.name, value.type, value.fast, *[numbers[arg] for arg in value.args]))
        else:
            rows.append((value.type, value.value) if isinstance(value, Const) else (leaf(value),))
    return tuple(rows), tuple(numbers[value] for value in roots)
