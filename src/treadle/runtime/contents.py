"""Turns what a user gives into the bytes of a Resident."""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np

from treadle.lang.types import ValueType, resolve_value, type_of
from treadle.lang.vectors import Shaped
from treadle.runtime import host_arrays
from treadle.runtime.host_arrays import HostArray

_NARROWED = {"f": "f4", "c": "c8", "i": "i4", "u": "i4"}


def is_single(value: Any) -> bool:
    """Whether it is one number, vector, matrix or struct."""
    if isinstance(value, np.ndarray):
        return not value.ndim or (isinstance(value, Shaped) and value.shape == value.extents)
    return isinstance(value, (int, float, complex, np.generic)) or hasattr(type(value), "__treadle_type__")


def _first_leaf(value: Any) -> Any:
    while isinstance(value, (list, tuple)) and value:
        value = value[0]
    return value


def natural_dtype(value: Any) -> np.dtype[Any]:
    """An array keeps its dtype, while Python's floats are `f32` and its integers `i32`."""
    array = host_arrays.view_of(value)
    if array is None:
        array = _as_array(value)
        if array.dtype.kind in _NARROWED and not isinstance(_first_leaf(value), (np.generic, np.ndarray)):
            return np.dtype(_NARROWED[array.dtype.kind])
    return host_arrays.native(array.dtype)


def _refuse_masks(value: Any) -> None:
    """Refuses masked arrays inside a list, whose masks `np.asarray` would silently drop."""
    if isinstance(value, np.ndarray):
        host_arrays.view_of(value)
    elif isinstance(value, (list, tuple, deque)) and not {int, float, bool}.issuperset(map(type, value)):
        for item in value:
            _refuse_masks(item)


def _as_array(value: Any) -> HostArray:
    first = _first_leaf(value)
    if hasattr(type(first), "__treadle_type__") and first is not value:
        return np.stack([_as_array(item) for item in value])
    _refuse_masks(value)
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError("the rows differ in length; a Resident must be rectangular") from None
    if array.dtype.kind == "O" and isinstance(first, int):
        raise OverflowError("an integer among the values does not fit 64 bits")
    if array.dtype.kind not in "biufcV":
        raise TypeError(f"expected numbers, vectors or structs, but got a {type(first).__name__}")
    return array


def as_contents(value: Any, dtype: np.dtype[Any], *, any_kind: bool = False) -> HostArray:
    """Returns a dense array of at least one axis, perhaps the value itself. One value becomes an array.

    Floats become integers only with `any_kind`. A number that does not fit is an `OverflowError`.
    """
    array = host_arrays.view_of(value)
    if array is None and dtype.names and _is_plain(value):
        _refuse_masks(value)
        array = np.array(value, dtype)
    elif array is None:
        array = _as_array(value)
    if host_arrays.native(array.dtype) != dtype:
        array = _converted(array, dtype, any_kind)
    return host_arrays.dense(array[np.newaxis] if is_single(value) or not array.ndim else array)


def _is_plain(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and not hasattr(type(_first_leaf(value)), "__treadle_type__")


def _converted(array: HostArray, dtype: np.dtype[Any], any_kind: bool) -> HostArray:
    kinds = array.dtype.kind + dtype.kind
    loses_kind = kinds in ("fi", "fu", "fb", "ib", "ub") and not any_kind and array.size
    loses_kind = loses_kind or (kinds[0] == "c" and kinds[1] != "c")
    if array.dtype.names != dtype.names or array.dtype.kind not in "biufcV" or loses_kind:
        raise TypeError(f"cannot store values of {array.dtype} as {dtype}; convert them with astype() first")
    if dtype.kind in "iu" and array.size and array.dtype.kind != "b":
        limits = np.iinfo(dtype)
        for extreme in (array.min().item(), array.max().item()):
            if not limits.min - 1 < extreme < limits.max + 1:
                raise OverflowError(
                    f"{extreme} does not fit {dtype}, which holds {limits.min} to {limits.max}"
                )
    try:
        with np.errstate(over="raise"):
            return array.astype(dtype, order="C")
    except FloatingPointError:
        raise OverflowError(f"a value does not fit {dtype}; use f64") from None


def pattern_of(value: Any, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    """Returns the bytes that repeat in an array that is filled with the value."""
    if isinstance(value, float) and dtype.kind in "iu" and value.is_integer():
        value = int(value)
    if dtype.names and isinstance(value, int) and value == 0:
        return bytes(dtype.itemsize)
    any_kind = dtype.kind == "b" and isinstance(value, int)
    data = as_contents(value, dtype, any_kind=any_kind)
    row = data.shape[1:] if is_single(value) or (dtype.names and isinstance(value, tuple)) else data.shape
    if shape[len(shape) - len(row) :] != row or not data.size:
        raise ValueError(
            f"a value of shape {row} cannot fill an array of shape {shape}; write() takes whole arrays"
        )
    return data.tobytes()


def element_type(value: Any, dtype: Any) -> ValueType:
    """Returns the element type of an array that is filled with the value."""
    if dtype is not None:
        return resolve_value(dtype)
    return type_of(value) if is_single(value) else resolve_value(natural_dtype(value))
