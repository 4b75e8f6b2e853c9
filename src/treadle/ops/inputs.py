"""Checks what a user gives an operation, and brings its results to where the input was."""

from __future__ import annotations

import contextlib
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle.ir.types import MAX_ELEMENTS
from treadle.lang.types import EncodedType, NumberType, ValueType
from treadle.ops.elements import element_of
from treadle.ops.functions import Translated, translated
from treadle.ops.kernels import common_length, kernel
from treadle.runtime import deferral, host_arrays
from treadle.runtime.contents import as_contents, is_single, natural_dtype
from treadle.runtime.creation import allocated, borrowed, copy, handed_over
from treadle.runtime.placement import may_have_gpu
from treadle.runtime.residents import Resident, adopted, storage_of
from treadle.runtime.scalars import Scalar, as_snapshot
from treadle.runtime.settings import current, overriding
from treadle.structured.counts import Count, Counted, count_of, counted_like, header_of, is_resident, parts


def array_from(given: Any, name: str) -> Any:
    """Returns anything resident as it is, and any other array as a Resident."""
    if is_resident(given := adopted(given)):
        storage_of(elements := parts(given)[0])
        _element(elements.dtype, name)
        return given
    array = host_arrays.view_of(given)
    if array is None and isinstance(given, (list, tuple, range)):
        given = list(given)
        array = as_contents(given, natural_dtype(given))
    if array is None or not array.ndim:
        raise TypeError(f"`{name}` must be an array, not {host_arrays.why_no_array(given)}")
    host_arrays.require_size(array.shape)
    return borrowed(host_arrays.dense(array).view(_element(array.dtype, name).dtype))


def _element(dtype: np.dtype[Any], name: str) -> ValueType:
    try:
        element = element_of(dtype)
    except TypeError as error:
        raise TypeError(f"`{name}`: {error}; convert the array with astype()") from None
    if isinstance(element, EncodedType):
        raise TypeError(
            f"`{name}`: an operation takes no {element}; convert the array with astype(), or use NumPy's "
            "function in one that has @td.jit"
        )
    return element


def on_host(made: Any) -> Any:
    """Turns an operation's results, which nobody else holds, into NumPy values."""
    if isinstance(made, tuple):
        return tuple(map(on_host, made))
    if isinstance(made, Counted):
        count, elements = len(made), on_host(parts(made)[0])
        return elements[:count] if 4 * count > len(elements) else elements[:count].copy()
    if isinstance(made, Resident):
        return handed_over(made)
    return made.read() if isinstance(made, Scalar) else made


def placed(stays: bool) -> contextlib.AbstractContextManager[Any]:
    """Unless the results stay resident, the calls in the block are placed as calls on host arrays are."""
    if stays or (settings := current()).prefer or deferral.active() or not may_have_gpu(settings):
        return contextlib.nullcontext()
    return overriding({"is_on_host": True})


def apart_from(array: Any, *others: Any) -> Any:
    """Copies the array if it shares its memory with one of the others, which a kernel might write."""
    elements, count = parts(array)
    is_shared = any(is_resident(x) and storage_of(parts(x)[0]).overlaps(storage_of(elements)) for x in others)
    return counted_like(copy(elements), count) if is_shared else array


def with_count(elements: Resident, count: Count | None) -> Resident | Counted:
    """Pairs elements with a count, for a kernel's `Array` parameter. The count is shared, not copied."""
    return elements if count is None else Counted(elements, header_of(count))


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


@dataclass(slots=True)
class OperationInput:
    """The first `capacity` elements along the first axis of an array, or as many as `count` says."""

    values: Resident
    capacity: int
    count: Count | None
    is_resident: bool
    """Whether the results are to stay resident."""
    keys: Resident | None = None
    function: Translated | None = None

    def key_dtype(self, name: str, kinds: str) -> np.dtype[Any]:
        """Returns the keys' dtype. Raises `TypeError` unless a key is one number of these kinds."""
        array = self.values if self.keys is None else self.keys
        found: Any = self.function.result if self.function else element_of(array.dtype)
        if array.ndim > 1 and not self.function:
            found = f"a row of shape {array.shape[1:]}"
        if not isinstance(found, NumberType) or found.dtype.kind not in kinds:
            wanted = "one number" if "f" in kinds else "an integer"
            remedy = "that gives one" if "f" in kinds else "that gives one, such as `lambda v: int(v)`"
            raise TypeError(
                f"`{name}` must be {wanted} for each element, not {found}; pass a function {remedy}"
            )
        return found.dtype

    def pair_with(self, other: Any, name: str) -> Resident:
        """Returns the elements of an array that must be as long. Counts are compared on the device."""
        elements, count = parts(other)
        if count is None and len(elements) == self.capacity:
            return elements
        if count is None and (self.count is None or len(elements) > self.capacity):
            raise ValueError(
                f"`{name}` has {len(elements):,} elements where {self.capacity:,} are needed; "
                "give it one for each"
            )
        header, capacity = allocated((1,), np.dtype(np.int32), True), min(self.capacity, len(elements))
        kernel(common_length)(with_count(self.values, self.count), other, header)
        self.capacity, self.count = capacity, count_of(header, capacity)
        return elements


def input_from(
    values: Any, key: Any = None, args: Any = (), name: str = "key", *initial: Any
) -> OperationInput:
    """Checks the values and the key, which messages call `name`. The caller holds the queue's lock."""
    values, key = adopted(values), adopted(key)
    stays = is_resident(values) or is_resident(key) or any(isinstance(each, Scalar) for each in initial)
    elements, count = parts(values := array_from(values, "values"))
    made = OperationInput(elements, len(elements), count, stays)
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"`args` must be a tuple, not a {type(args).__name__}; write `args=(value,)`")
    if callable(key):
        given: list[Any] = []
        for each in map(as_snapshot, map(adopted, args)):
            made.is_resident |= is_resident(each) or isinstance(each, Scalar)
            given.append(_argument_from(each, elements, *given))
        made.function = translated(name, key, given, elements, initial)
    elif args:
        raise TypeError(
            f"`args` go to a function, and `{name}` is not one; pass a function or leave them out"
        )
    elif key is not None:
        key = array_from(key, name)
        if key.ndim != 1:
            raise ValueError(f"`{name}` must be a function or have one axis, but it has {key.ndim}")
        made.keys = made.pair_with(key, name)
    return made


def _argument_from(given: Any, *others: Any) -> Any:
    if is_resident(given):
        # A counted array gets a count of its own, which no other operand then shares.
        return counted_like(*parts(apart_from(given, *others)))
    if isinstance(given, np.ndarray) and not is_single(given):
        return array_from(given, "args")
    return given[()] if isinstance(given, np.ndarray) and not given.ndim else given
