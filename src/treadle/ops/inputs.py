"""Checks what a user gives an operation, and describes it to kernels."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypeVar

import numpy as np

from treadle import ir
from treadle.ir.types import MAX_ELEMENTS
from treadle.lang import Array, i32, u8
from treadle.lang.callables import Constant
from treadle.lang.types import ArrayType, NumberType, ValueType, WeakType, type_of
from treadle.ops.bundles import Typed, Viewed, element_of, flat, in_chunks, kernel
from treadle.ops.sources import Source, key_at, unchanged
from treadle.runtime import deferral, host_arrays
from treadle.runtime.contents import as_contents, is_single, natural_dtype
from treadle.runtime.creation import blank, copy, resident
from treadle.runtime.host_arrays import HostArray
from treadle.runtime.residents import Resident
from treadle.runtime.scalars import Scalar, as_snapshot
from treadle.runtime.storage import Storage, borrowed_storage
from treadle.structured.counts import Count, Counted, count_of, counted_like, is_resident, parts

T = TypeVar("T")
K = TypeVar("K")

LARGEST_VALUE = 64
"""In bytes. Larger elements are moved by their indices, and a function sees such a row as an array."""


def _seen_as_resident(array: HostArray) -> Resident:
    """With no copy, for passes that only read it before the operation returns."""
    if deferral.active() or not array.size:
        return resident(array)
    return Resident(array.shape, array.dtype, borrowed_storage(array))


def array_from(given: Any, name: str) -> Any:
    """Anything resident as it is, and any other array as a Resident."""
    if is_resident(given):
        parts(given)[0]._live_storage()
        return given
    array = host_arrays.view_of(given)
    if array is None and isinstance(given, (list, tuple, range)):
        given = list(given)
        array = as_contents(given, natural_dtype(given))
    if array is None or not array.ndim:
        raise TypeError(f"`{name}` must be an array, not {host_arrays.why_no_array(given)}")
    host_arrays.require_size(array.shape)
    try:
        element = element_of(array.dtype)
    except TypeError as error:
        raise TypeError(f"`{name}`: {error}; convert the array with astype()") from None
    return _seen_as_resident(host_arrays.dense(array).view(element.dtype))


def apart_from(array: Any, *others: Any) -> Any:
    """A copy if it shares its memory with another, since a recorded operation takes distinct inputs."""
    elements, count = parts(array)
    is_shared = any(is_resident(other) and parts(other)[0]._storage is elements._storage for other in others)
    return counted_like(copy(elements), count) if is_shared else array


def size_from(given: Any, name: str) -> int:
    if isinstance(given, (Scalar, Count)) or not hasattr(given, "__index__"):
        raise TypeError(
            f"`{name}` is the size of a result, so it must be an integer on the host, not a "
            f"{type(given).__name__}; convert it with int()"
        )
    size = operator.index(given)
    if not 0 <= size < MAX_ELEMENTS:
        raise ValueError(f"`{name}` must be at least 0 and below 2**31 - 1, not {size}")
    return size


def as_argument(given: Any, dtype: np.dtype[Any]) -> Any:
    """A Python number takes the values' type if it is of their kind and fits, as a literal would."""
    if type(given) is float:
        return np.float64(given) if dtype == np.float64 else np.float32(given)
    if type(given) is int:
        own = [dtype] if dtype.kind in "iu" and dtype.itemsize >= 4 else []
        for each in (*own, np.dtype(np.int32), np.dtype(np.int64), np.dtype(np.uint64)):
            if np.iinfo(each).min <= given <= np.iinfo(each).max:
                return each.type(given)
        raise OverflowError(f"{given} in `args` does not fit 64 bits")
    return given


def _bound_argument(given: Any) -> Any:
    if not is_resident(given):
        return given
    array = parts(given)[0]
    row = array.shape[1:]
    is_vector = row and array.dtype.itemsize == 4 and row in ((2,), (3,), (4,), (2, 2), (3, 3), (4, 4))
    element = element_of(array.dtype, row if is_vector else ())
    return Typed(ArrayType(element, 1 if is_vector else array.ndim), given)


def _common_length(values: Array[T], others: Array[K], header: Array[i32]) -> None:
    if len(values) != len(others):
        raise ValueError("the arrays given to an operation differ in their counts")
    header[0] = len(values)


def _first_key(source: Source):  # type: ignore[no-untyped-def]
    return key_at(source, 0)


@dataclass(slots=True)
class Items:
    """The elements along the first axis of an array, each with a key."""

    values: Resident
    capacity: int
    count: Count | None = None
    key: Callable[..., Any] | None = None
    keys: Resident | None = None
    args: tuple[Any, ...] = ()
    is_resident: bool = True
    """Whether the results are to be."""

    @property
    def element(self) -> ValueType:
        return element_of(self.values.dtype, self.values.shape[1:])

    @property
    def itemsize(self) -> int:
        return self.values.dtype.itemsize * math.prod(self.values.shape[1:])

    @property
    def stored(self) -> Any:
        """What makes a loaded value fit to be stored again."""
        return u8 if self.values.dtype == np.uint8 and self.values.ndim == 1 else unchanged

    @property
    def widest(self) -> int:
        """How many elements a GPU can load at once."""
        sizes = (self.itemsize, 1 if self.keys is None else self.keys.dtype.itemsize)
        return min(4 if size in (1, 4) else 2 if size == 8 else 1 for size in sizes)

    def source(self, width: int = 1) -> Source:
        values, keys, capacity = self.values, self.keys, self.capacity
        if 0 < self.itemsize <= LARGEST_VALUE or values.ndim == 1:
            viewed = in_chunks(values, self.element, capacity, width)
        else:
            viewed = Viewed(values, element_of(values.dtype), (capacity, *values.shape[1:]))
        return Source(
            viewed,
            None if keys is None else in_chunks(keys, element_of(keys.dtype), capacity, width),
            self.key,
            tuple(map(_bound_argument, self.args)),
            np.int32(capacity),
            None if self.count is None else flat(self.count._header),
            width,
        )

    def key_dtype(self, name: str, kinds: str) -> np.dtype[Any]:
        """Raises `TypeError` unless a key is one number of these kinds."""
        found: ValueType | None
        if self.key is not None:
            instance, _ = kernel(_first_key)._bind((self.source(),))
            if recorder := deferral.active():
                recorder.depends_on(instance.captures)
            found = instance.result
        else:
            found = self.element if self.keys is None else element_of(self.keys.dtype)
        if not isinstance(found, NumberType) or found.dtype.kind not in kinds:
            wanted = "one number" if "f" in kinds else "an integer"
            remedy = "that gives one" if "f" in kinds else "that gives one, such as `lambda v: int(v)`"
            raise TypeError(
                f"`{name}` must be {wanted} for each element, not {found}; pass a function {remedy}"
            )
        return found.dtype

    def blank_like(self) -> Resident:
        return blank((self.capacity, *self.values.shape[1:]), self.values.dtype)

    def result(self, elements: Resident) -> Resident | Counted:
        """Counted in is counted out."""
        return counted_like(elements, self.count)

    def describe(self, storages: list[Storage]) -> Any:
        """All that passes depend on but the arrays, which go to `storages`. None if a Scalar is among it."""
        found: list[Any] = [self.capacity, self.key and Constant(self.key)]
        header = None if self.count is None else self.count._header
        for each in (self.values, self.keys, header, *self.args):
            found.append(_description(each, storages))
        return None if any(isinstance(each, Scalar) for each in self.args) else tuple(found)

    def pair_with(self, other: Any, name: str) -> Resident:
        """Gives the elements of an array that must be as long. Counts are compared on the device."""
        elements, count = parts(other)
        if count is None and len(elements) == self.capacity:
            return elements
        if count is None and (self.count is None or len(elements) > self.capacity):
            raise ValueError(
                f"`{name}` has {len(elements):,} elements where {self.capacity:,} are needed; "
                "give it one for each"
            )
        header, capacity = blank(1, np.int32), min(self.capacity, len(elements))
        kernel(_common_length)(with_count(self.values, self.count), other, header)
        self.capacity, self.count = capacity, count_of(header, capacity)
        return elements


def _description(given: Any, storages: list[Storage]) -> Any:
    if type(given) is Resident:
        storages.append(given._storage)
        return given._key
    if isinstance(given, Counted):
        return _description(given._elements, storages), _description(given._header, storages)
    if given is None or isinstance(given, Scalar):
        return None
    if callable(given):
        return Constant(given)
    if type(given) is Typed:
        return given.declared, repr(given.value)
    if isinstance(given, np.number):
        return type(given), given.tobytes()
    declared, value = given if type(given) is Typed else (type_of(given), given)
    return declared, repr(declared.flatten(value))


def with_count(elements: Resident, count: Count | None) -> Resident | Counted:
    """For a kernel's `Array` parameter. Unlike a result, it shares the count."""
    return elements if count is None else Counted(elements, count._header)


def items_of(values: Any, key: Any = None, args: Any = (), name: str = "key") -> Items:
    """`name` is what the operation calls its key."""
    stays = is_resident(values) or is_resident(key)
    values = array_from(values, "values")
    elements, count = parts(values)
    items = Items(elements, len(elements), count, is_resident=stays)
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"`args` must be a tuple, not a {type(args).__name__}; write `args=(value,)`")
    if args and not callable(key):
        raise TypeError(
            f"`args` go to a function, and `{name}` is not one; pass a function or leave them out"
        )
    if callable(key):
        items.key = key
        for given in args:
            _add_argument(items, given)
    elif key is not None:
        key = apart_from(array_from(key, name), values)
        if key.ndim != 1:
            raise ValueError(f"`{name}` must be a function or have one axis, but it has {key.ndim}")
        items.keys = items.pair_with(key, name)
    return items


def _add_argument(items: Items, given: Any) -> None:
    given = as_snapshot(given)
    items.is_resident |= is_resident(given) or isinstance(given, Scalar)
    if is_resident(given):
        # With a count of its own, which no other operand then shares.
        given = counted_like(*parts(apart_from(given, items.values, *items.args)))
    elif isinstance(given, np.ndarray) and not is_single(given):
        given = array_from(given, "args")
    elif isinstance(given, np.ndarray) and not given.ndim:
        given = given[()]
    elif isinstance(given, (bool, IntEnum, tuple)):
        given = Typed(type_of(given), given)
    typed = as_argument(given, items.values.dtype)
    if type(given) in (int, float) and typed.dtype in (np.int32, np.float32):
        # It may yet meet a 64-bit array among the other arguments.
        typed = Typed(WeakType(ir.BY_DTYPE[typed.dtype]), given)
    items.args += (typed,)
