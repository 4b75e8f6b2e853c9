"""Counts inside a kernel. Reading one loads its header word and clamps that to the maximum."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from treadle import ir
from treadle.frontend.arrays import access
from treadle.frontend.builder import Builder
from treadle.frontend.parameters import Declared, Deferred, declare, declare_array
from treadle.frontend.scalars.weak import weak_number
from treadle.frontend.values import Data, Volatile
from treadle.lang.resources import CountedType, CountType, header_buffer, header_load, saturated


@dataclass(frozen=True)
class CountValue(Volatile):
    """A count on the device. It is loaded at each use, so it follows the kernel's own appends."""

    header: ir.Buffer
    maximum: ir.Value
    producer: str = ""
    """The name of the list or counter through which the kernel reaches it, if any."""

    def word(self, b: Builder) -> ir.Value:
        load = b.emit(header_load(self.header, b.span()))
        b.uses.note(load, self.producer, "count")
        return load

    def load(self, b: Builder) -> Data:
        return weak_number(saturated(self.word(b), self.maximum))


@access.attribute.register
def _(owner: CountValue, b: Builder, name: str) -> Any:
    if name != "maximum":
        raise b.error(f"a count has no `{name}` in a kernel", "Use it as an integer, or take its `maximum`.")
    return weak_number(owner.maximum)


def with_count(
    declared: Declared, name: str, shares: str | None, make: Callable[[Builder, CountValue], Any]
) -> Declared:
    """Adds a count to a parameter whose first number is the maximum. `make` gives the name's value."""
    own = CountValue(header_buffer(name), declared.params[0])

    def start(b: Builder, others: Mapping[str, Any]) -> Any:
        return make(b, others[shares].count if shares else own)

    return Declared(
        Deferred(start, own), declared.buffers + (() if shares else (own.header,)), declared.params
    )


def declare_maximum(name: str) -> Declared:
    return Declared(None, (), (ir.Param(f"{name}.maximum", ir.I32),))


@declare.register
def _(type: CountType, name: str) -> Declared:
    return with_count(declare_maximum(name), name, type.shares, lambda b, count: count)


@declare.register
def _(type: CountedType, name: str) -> Declared:
    array = declare_array(type, name)

    def in_use(b: Builder, count: CountValue) -> Any:
        return replace(array.value, shape=(count.load(b).leaf, *array.value.shape[1:]))

    return with_count(array, name, type.shares, in_use)
