"""Declares each kind of parameter: its buffers and numbers in the IR, and its value inside the function."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from treadle import ir
from treadle.frontend.builder import Builder
from treadle.frontend.conversions import unpacked
from treadle.frontend.values import AXES, COMPUTED, PYTHON, ArrayView, Data
from treadle.lang.callables import Constant
from treadle.lang.types import (
    ArrayType,
    LaidOutArray,
    ValueType,
    WeakComplex,
    WeakType,
    resolve_value,
    scalar_type,
)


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
    parts: Mapping[str, Any] = field(default_factory=dict)
    """The values of a bundle's items, by the names under which other parameters may refer to them."""


def with_parts(values: Mapping[str, Any]) -> dict[str, Any]:
    found = dict(values)
    for value in values.values():
        found = with_parts(value.parts) | found if isinstance(value, Deferred) else found
    return found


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
    return Declared(ArrayView.whole(buffer, type.element), (buffer,), extents)


def _declare_without_axes(type: LaidOutArray, name: str) -> Declared:
    """Such an array is a number, unless the function's text shows that it is changed."""
    memory, number = declare_array(ArrayType(type.element, 1), name), declare(type.element, name)

    def start(b: Builder, others: object) -> Any:
        writes, nodes = b.frame.definition.writes, ast.walk(b.frame.definition.node)
        outputs = {
            getattr(x.value, "id", None) for x in nodes if isinstance(x, ast.keyword) and x.arg == "out"
        }
        is_changed = name in writes.mutated or name in writes.augmented or name in outputs
        return replace(memory.value, shape=(), indices=(ir.ZERO,)) if is_changed else number.value

    return Declared(Deferred(start), memory.buffers, (*memory.params, *number.params))


@declare.register
def _declare_laid_out(type: LaidOutArray, name: str) -> Declared:
    """See `runtime/layouts.py` for the numbers that a call passes."""
    if not type.ndim:
        return _declare_without_axes(type, name)
    if type.shares and not type.is_strided:
        return Declared(Deferred(lambda b, others: others[str(type.shares)]))
    memory = declare_array(ArrayType(type.element, 1 if type.is_strided else type.ndim), name)
    view, axes = memory.value, [AXES[axis] for axis in type.order]
    if not type.is_strided:
        shape = tuple(view.shape[type.order.index(axis)] for axis in range(type.ndim))
        return memory._replace(value=replace(view, shape=shape, indices=tuple(axes)))
    extents = tuple(ir.Param(f"{name}.shape[{axis}]", ir.I32) for axis in range(type.ndim))
    offset, *strides = (
        ir.Param(f"{name}.strides", ir.I32) for _ in range(1 + type.ndim - type.has_unit_stride)
    )
    index: ir.Value = offset
    for axis, stride in zip(axes, [*strides, ir.ONE], strict=False):
        index += axis * stride
    view = replace(view, shape=extents, indices=(index,), is_dense=False)
    params = (*extents, offset, *strides)
    if type.shares:
        shared = Deferred(lambda b, others: replace(view, buffer=others[str(type.shares)].buffer))
        return Declared(shared, (), params)
    return Declared(view, memory.buffers, (*memory.params, *params))


@declare.register
def _declare_complex(type: WeakComplex, name: str) -> Declared:
    made = declare_value(resolve_value(type.dtype), name)
    return made._replace(value=replace(made.value, weak=PYTHON))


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
