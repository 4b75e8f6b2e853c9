"""Looks up the names that a kernel takes from outside, and turns the host's objects into its values."""

from __future__ import annotations

import sys
from dataclasses import replace
from enum import IntEnum
from functools import partial
from types import MethodType, ModuleType
from typing import Any, TypeVar

import numpy as np

from treadle import ir
from treadle.frontend import frames
from treadle.frontend.arrays import memory
from treadle.frontend.builder import Builder
from treadle.frontend.captures import MISSING, contents
from treadle.frontend.conversions import convert
from treadle.frontend.parameters import declare_array
from treadle.frontend.scalars import promotion
from treadle.frontend.values import ArrayView, Data, NamedItems, Partial, constant, is_literal, shown
from treadle.lang.types import ArrayType, StructType, ValueType, resolve, resolve_value, type_of
from treadle.lang.vectors import Shaped


def lookup(b: Builder, name: str) -> Any:
    """Finds a name as Python would: among the locals, the closure, the globals and then the builtins."""
    owner: Any = b.frame
    while isinstance(owner, frames.Frame):
        if owner.has_local(name):
            return frames.read(b, owner, name)
        owner = owner.owner
    free = owner.__code__.co_freevars
    if name in free:
        found = (contents if b.frame.is_library else b.captures.cell)(owner.__closure__[free.index(name)])
    else:
        found = (
            owner.__globals__.get(name, MISSING)
            if b.frame.is_library
            else b.captures.entry(owner.__globals__, name)
        )
        if found is MISSING:
            found = b.captures.outer_name(owner, name)
    if found is MISSING:
        raise b.error(f"name `{name}` is not defined", "Define or import it before the kernel's first call.")
    return capture(b, found, name)


def capture(b: Builder, value: Any, name: str) -> Any:
    """Turns a host object into the value that a kernel sees, or refuses one that cannot be compiled in."""
    if is_literal(value) or isinstance(value, (type, ModuleType, np.dtype)):
        return value
    if isinstance(value, TypeVar):
        return b.frame.bindings.get(value, value)
    if isinstance(value, (np.number, np.bool_, np.void, IntEnum, Shaped)):
        return _constant(b, value, name)
    if isinstance(value, complex):
        wide, weak, _ = promotion.kind_for(np.dtype(complex), is_weak=True)
        return Data(wide, (ir.const(ir.F64, value.real), ir.const(ir.F64, value.imag)), weak)
    if isinstance(value, (int, float)):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, (tuple, list)) and value is not sys.float_info:
        held = b.captures.items(value) if isinstance(value, list) else value
        items = tuple(capture(b, item, name) for item in held)
        return NamedItems.of(type(value), items) if hasattr(value, "_fields") else items
    if isinstance(value, MethodType):
        return Partial(value.__func__, (capture(b, value.__self__, name),))
    if isinstance(value, partial):
        keys = b.captures.keys(value.keywords)
        keywords = {key: capture(b, b.captures.entry(value.keywords, key), key) for key in keys}
        return Partial(capture(b, value.func, name), capture(b, value.args, name), keywords)
    if isinstance(layout := vars(type(value)).get("__treadle_type__"), StructType):
        return _struct(b, value, layout, name)
    if hasattr(type(value), "__treadle_parameter__"):
        kind = type(value).__name__ + "[T]" * hasattr(value, "dtype")
        raise b.error(
            f"`{name}` is a captured td.{kind}, and only numbers and functions are compiled in",
            f"Pass it to the kernel as an argument, as in `{name}: td.{kind}`.",
        )
    if hasattr(type(value), "__treadle_sqrt__"):
        raise b.error(
            f"`{name}` is a captured Scalar, whose value is on the device, so it cannot be compiled in",
            f"Pass it as an argument: to a kernel as `{name}: f32`, or to an operation's function with "
            f"`args=({name},)`. In a program, annotated and carried numbers are Scalars.",
        )
    if hasattr(type(value), "__array__") or hasattr(type(value), "__dlpack__"):
        if b.frame.has_wide_defaults and b.arrays.can_allocate:
            return _array(b, value, name)
        raise b.error(
            f"`{name}` is a captured array, and only numbers and functions are compiled in",
            f"Pass it to the kernel as an argument, as in `{name}: Array[f32]`.",
        )
    return value


def _array(b: Builder, value: Any, name: str) -> ArrayView:
    """Makes a parameter of a captured array, which each call then passes."""
    if isinstance(value, np.matrix):
        raise b.error(f"`{name}` is an np.matrix, whose `*` is a product", "Use `np.asarray` of it, and `@`.")
    if id(value) not in b.arrays.captured:
        dtype, rank = b.captures.array(value)
        try:
            declared = ArrayType(resolve_value(dtype), rank or 1)
        except TypeError as error:
            raise b.error(f"`{name}` cannot be used: {error}", "Convert it with `astype`.") from None
        view = b.inferred.captured.setdefault(id(value), declare_array(declared, name).value)
        b.arrays.captured[id(value)] = view if rank else replace(view, shape=(), indices=(ir.ZERO,))
        b.sizes.learn(dict(zip(view.shape, value.shape or (1,), strict=True)))
        b.arrays.note_argument(view)
    found = b.arrays.captured[id(value)]
    return found if found.shape else memory.load(b, found.place(()))


def _constant(b: Builder, value: Any, name: str, type: ValueType | None = None) -> Data:
    if isinstance(value, (np.ndarray, np.void)):
        b.captures.components(value)
    try:
        type = type or type_of(value)
        numbers = type.flatten(value)
    except (TypeError, OverflowError) as error:
        raise b.error(
            f"`{name}` cannot be compiled in: {error}", "Convert it to a kernel type first."
        ) from None
    return Data(
        type, tuple(ir.const(leaf.loaded, x) for (_, leaf), x in zip(type.leaves, numbers, strict=True))
    )


def _struct(b: Builder, value: Any, layout: StructType, name: str) -> Data:
    leaves: list[ir.Value] = []
    for field, item in zip(layout.names, layout.items, strict=True):
        leaves += field_value(b, b.captures.attribute(value, field), item, f"{name}.{field}").leaves
    return Data(layout, tuple(leaves))


def field_value(b: Builder, held: Any, type: ValueType, name: str) -> Data:
    """Captures a field of a struct on the host, where a plain array may stand for a vector."""
    if isinstance(held, np.ndarray):
        return _constant(b, held, name, type)
    return convert(b, capture(b, held, name), type, f"`{name}`")


def attribute(b: Builder, owner: Any, name: str) -> Any:
    if isinstance(owner, tuple) and name in ("append", "extend", "insert", "pop", "remove", "clear"):
        raise b.error(
            f"a list cannot grow or shrink in compiled code, so it has no `{name}`",
            "Make an array beforehand, as in `out = np.empty(steps)`, and store to `out[step]`.",
        )
    try:
        found = (b.captures.fixed_attribute if b.frame.is_library else b.captures.attribute)(owner, name)
    except Exception as error:
        raise b.error(f"cannot read `{name}` of {shown(owner)}: {error}", "Check the name.") from None
    return capture(b, found, name)


def plain(value: Any) -> Any:
    """Replaces the constants in a value by Python numbers, for use as a key or a size."""
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    return value if constant(value) is None else constant(value)


def defaulted(b: Builder, type: Any) -> Any:
    """Gives the dtype that `int`, `float` or `complex` stands for, which depends on the decorator."""
    for python, narrow in ((int, np.int32), (float, np.float32), (complex, np.complex64)):
        if type is python:
            return np.dtype(python if b.frame.has_wide_defaults else narrow)
    return type


def as_type(b: Builder, value: Any) -> ValueType:
    try:
        found = resolve(defaulted(b, value), b.frame.bindings)
    except TypeError as error:
        reason = f"{shown(value)} is not a type" if isinstance(value, Data) else str(error)
        remedy = "Name a type of the kernel language, such as f32 or vec3. A class may be a @dataclass."
        raise b.error(reason, remedy) from None
    if isinstance(found, ArrayType):
        raise b.error(f"{found} has no size, so it cannot be made in a kernel", "Use `td.local(T, n)`.")
    return found
