"""A parameter that is a named tuple of arrays, numbers and constants.

It lets one kernel serve inputs with and without a count, a key array or a user's further arguments. In a
bundle a `Viewed` is an array, a NumPy number or a Scalar is passed at run time, and all else is compiled in.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from treadle.frontend.builder import Builder
from treadle.frontend.parameters import Declared, Deferred, declare
from treadle.frontend.values import NamedItems
from treadle.lang.callables import Constant
from treadle.lang.types import ArrayType, ValueType, fixed_type, resolve_value, type_of
from treadle.runtime.arguments import Binding, bind
from treadle.runtime.entries import Entry
from treadle.runtime.kernels import Kernel
from treadle.runtime.residents import Resident
from treadle.runtime.scalars import Scalar

Fields = TypeVar("Fields")


class BundleType(NamedTuple):
    cls: Any = None
    items: tuple[Any, ...] = ()


class Viewed(NamedTuple):
    """An array's memory as elements of any type."""

    array: Resident
    element: ValueType
    extents: tuple[int, ...]


class Typed(NamedTuple):
    """An argument that is bound as a kernel's parameter of this type would bind it."""

    declared: Any
    value: Any


@functools.lru_cache(maxsize=1024)
def element_of(dtype: np.dtype[Any], shape: tuple[int, ...] = ()) -> ValueType:
    return resolve_value(np.dtype((dtype, shape)))


@functools.lru_cache(maxsize=1024)
def chunk_of(element: ValueType, width: int) -> ValueType:
    return element if width == 1 else fixed_type(element, width)


def in_chunks(array: Resident, element: ValueType, length: int, width: int = 1) -> Viewed:
    """The last chunk may reach into the padding that brings a GPU's buffer to a multiple of 16 bytes."""
    return Viewed(array, chunk_of(element, width), (-(-length // width),))


def flat(array: Resident, width: int = 1) -> Viewed:
    return in_chunks(array, element_of(array.dtype), math.prod(array.shape), width)


def bundle(cls: type[Fields]) -> type[Fields]:
    """Makes a named tuple a kind of parameter."""
    cls.__treadle_parameter__ = BundleType  # type: ignore[attr-defined]
    return cls


_constant = functools.lru_cache(maxsize=1024, typed=True)(Constant)


@bind.register
def _bind_bundle(declared: BundleType, value: Any, into: Binding) -> Any:
    kind = type(value)
    if kind is Viewed:
        into.add_array(value.array._live_storage(), value.extents)
        return ArrayType(value.element, len(value.extents))
    if value is None or isinstance(value, (int, ValueType, type)):
        return _constant(value)
    if kind is np.int32 or kind is np.uint32:
        into.numbers.append(int(value))
        return element_of(value.dtype)
    if kind is Typed:
        return bind(value.declared, value.value, into)
    if isinstance(value, tuple):
        return BundleType(kind, tuple([_bind_bundle(declared, item, into) for item in value]))
    if isinstance(value, Scalar):
        return bind(value._type, value, into)
    return Constant(value) if callable(value) else bind(type_of(value), value, into)


@declare.register
def _declare_bundle(type: BundleType, name: str) -> Declared:
    fields = getattr(type.cls, "_fields", None)
    names = fields or [f"{name}[{position}]" for position in range(len(type.items))]
    parts = [declare(item, each) for item, each in zip(type.items, names, strict=True)]

    def start(b: Builder, others: Mapping[str, Any]) -> Any:
        items = [x.start(b, others) if isinstance(x := part.value, Deferred) else x for part in parts]
        return NamedItems.of(type.cls, items) if fields else tuple(items)

    buffers = tuple(buffer for part in parts for buffer in part.buffers)
    return Declared(Deferred(start), buffers, tuple(param for part in parts for param in part.params))


@functools.cache
def entry(function: Callable[..., None], threads: int) -> Entry:
    """Made at its first use, which keeps `import treadle` quick."""
    return Entry(function, (threads, 1, 1), "exact", {})


@functools.cache
def kernel(function: Callable[..., Any]) -> Kernel:
    return Kernel(function, "exact", {})
