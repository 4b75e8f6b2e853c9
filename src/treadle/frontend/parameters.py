"""Declares each kind of parameter: its buffers and numbers in the IR, and its value inside the function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from treadle import ir
from treadle.frontend.builder import Builder
from treadle.frontend.conversions import unpacked
from treadle.frontend.values import COMPUTED, ArrayView, Data
from treadle.lang.callables import Constant
from treadle.lang.types import ArrayType, ValueType, WeakType, scalar_type


class Declared(NamedTuple):
    """A parameter's value, with the buffers and numbers that a call must pass for it, in this order."""

    value: Any
    buffers: tuple[ir.Buffer, ...] = ()
    params: tuple[ir.Param, ...] = ()


@dataclass(frozen=True)
class Deferred:
    """A parameter whose value needs a `Builder` or the other parameters, and is made as each pass starts."""

    start: Callable[[Builder, Mapping[str, Any]], Any]
    count: Any = None
    """Its count on the device, which other parameters may share."""


@functools.singledispatch
def declare(type: Any, name: str) -> Declared:
    """Declares a parameter. Each kind of type registers a rule, and this one is for compiled-in values."""
    assert isinstance(type, Constant), type
    return Declared(type.value)


@declare.register
def declare_array(type: ArrayType, name: str) -> Declared:
    assert isinstance(type.element, ValueType)
    extents = tuple(ir.Param(f"{name}.shape[{axis}]", ir.I32) for axis in range(type.ndim))
    buffer = ir.Buffer(name, extents, type.element.itemsize, type.element.unit)
    return Declared(ArrayView(buffer, type.element), (buffer,), extents)


@declare.register
def declare_value(type: ValueType, name: str) -> Declared:
    params = tuple(ir.Param(name, storage.loaded) for _, storage in type.leaves)
    return Declared(unpacked(Data(type, params)), (), params)


@declare.register
def _declare_weak(type: WeakType, name: str) -> Declared:
    """Declares an `int` or `float`. If its 64 bits turn out to be unused, `translate` narrows it."""
    param = ir.Param(name, type.scalar)
    narrow = ir.F32 if param.type.is_float else ir.I32
    value = Data(scalar_type(narrow), (ir.cast(param, narrow),), COMPUTED)

    def start(b: Builder, others: Mapping[str, Any]) -> Data:
        b.wide_parameters.append(param)
        b.widths.define(key := b.inferred.key(param), "parameter" if narrow.is_float else "integer")
        return replace(value, origin=key, wide=(param,))

    return Declared(value if param.type is narrow else Deferred(start), (), (param,))
