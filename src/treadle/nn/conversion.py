"""Converts what a user gives (numbers, lists, arrays and Residents) into the storage of a tensor."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

import treadle as td
from treadle.backends.registry import BACKENDS
from treadle.nn.elementwise import CASTS, A, R
from treadle.nn.graph import BOOL, F32, I32, DType, NodeView, lasting, lasting_copy, stored

_BY_KIND = {"f": F32, "i": I32, "u": I32, "b": BOOL}


def tensor_type(dtype: Any) -> DType:
    """Gives the dtype in which a tensor holds numbers of a given one: `f32`, `i32` or `bool`."""
    found = _BY_KIND.get(np.dtype(dtype).kind)
    if found is None:
        raise TypeError(f"a tensor holds floats, integers or bools, not {np.dtype(dtype)}")
    return found


def refuse_masks(values: Any) -> None:
    """Refuses masked arrays, also inside lists, since `np.asarray` would silently drop their masks."""
    if isinstance(values, np.ndarray) and hasattr(values, "mask"):
        raise TypeError("a masked array's mask would be ignored; pass `a.filled(value)` or `a.data`")
    if isinstance(values, (list, tuple, deque)) and not {int, float, bool}.issuperset(map(type, values)):
        for each in values:
            refuse_masks(each)


def _is_on_a_gpu(values: Any) -> bool:
    """Whether it is another library's array, in memory that a tier can use."""
    find = getattr(type(values), "__dlpack_device__", None)
    return bool(find and any(find(values)[0] in each.dlpack_types for each in BACKENDS.values()))


def host_array(values: Any, dtype: DType | None = None) -> Any:
    refuse_masks(values)
    if _is_on_a_gpu(values):
        values = np.reshape(copy := td.resident(values).read(), getattr(values, "shape", copy.shape))
    # PyTorch may hold a tensor's sign apart from its elements.
    array = np.asarray(values.resolve_neg() if hasattr(values, "resolve_neg") else values)
    natural = tensor_type(array.dtype)
    dtype = dtype or natural
    if dtype == I32 and array.size and not np.can_cast(array.dtype, I32):
        for number in (array.min(), array.max()):
            if not -(2**31) <= number.item() < 2**31:
                raise OverflowError(f"{number} does not fit an i32 tensor; pass dtype=td.f32")
    return array.astype(dtype, copy=False)


@td.kernel
def convert(cast: Callable[..., Any], source: td.Array[A], out: td.Array[R]) -> None:
    for i in range(len(out)):
        out[i] = cast(source[i])


def _exactly(number: Any) -> Any:
    narrowed = td.i32(number)
    if td.i64(narrowed) != td.i64(number) or (narrowed < 0) != (number < 0):
        raise OverflowError("an integer does not fit an i32 tensor; pass dtype=td.f32")
    return narrowed


def value_of(values: Any, dtype: DType | None = None) -> NodeView:
    """Makes a private copy, so that later changes of `values` do not reach work that is still pending."""
    if isinstance(values, (td.Scalar, td.Resident)) or _is_on_a_gpu(values):
        resident = values if isinstance(values, td.Resident) else td.resident(values)
        return stored(resident_as(resident, dtype), tuple(getattr(values, "shape", resident.shape)))
    array = host_array(values, dtype)
    return stored(td.resident(array.reshape(-1)), array.shape)


def resident_as(values: td.Resident, dtype: DType | None) -> td.Resident:
    natural = tensor_type(values.dtype)
    dtype = dtype or natural
    if dtype == values.dtype:
        return lasting_copy(values)
    made = td.zeros(values.size, dtype)
    may_overflow = dtype == I32 == natural and not np.can_cast(values.dtype, I32)
    with lasting():
        convert(_exactly if may_overflow else CASTS.get(dtype, td.f64), values.ravel(), made)
    return made
