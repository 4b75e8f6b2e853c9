"""The functions that make Residents."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from treadle.backends.host import data_of
from treadle.backends.registry import HOST
from treadle.lang.types import ValueType, resolve_value
from treadle.runtime import deferral, host_arrays, queue
from treadle.runtime.contents import as_contents, element_type, natural_dtype
from treadle.runtime.residents import Resident, as_resident, holding
from treadle.runtime.scalars import Scalar, as_snapshot
from treadle.runtime.storage import borrowed_storage


def resident(value: Any, dtype: Any = None) -> Resident:
    """Makes a `td.Resident`, an array that stays on the device, with a private copy of `value`.

    Without a `dtype`, an array keeps its own, while Python's floats become `f32` and its integers `i32`. A
    single number, vector or struct becomes an array of one element.
    """
    element = None if dtype is None else resolve_value(dtype)
    value = as_snapshot(as_resident(value))
    if isinstance(value, Scalar):
        return full(1, value, dtype)
    if isinstance(value, Resident):
        if (element or resolve_value(value.dtype)).dtype == value.dtype:
            return copy(value)
        value = value.read()
    element = element or resolve_value(natural_dtype(value))
    data = as_contents(value, element.dtype, any_kind=True)
    if element.shape and data.shape in (element.shape, (0,)):
        data = data.reshape(-1, *element.shape)
    if data.shape[data.ndim - len(element.shape) :] != element.shape:
        raise ValueError(
            f"an array of {element} must end in the axes {element.shape}, but this one is {data.shape}"
        )
    return holding(data)


def _shape_of(shape: Any) -> tuple[int, ...]:
    try:
        extents = tuple(
            map(operator.index, shape if isinstance(shape, (tuple, list, np.ndarray)) else (shape,))
        )
    except TypeError:
        raise TypeError(f"a shape is an integer or a tuple of integers, not {shape!r}") from None
    if any(extent < 0 for extent in extents):
        raise ValueError(f"the shape {extents} has a negative extent")
    return extents or (1,)


def allocated(shape: tuple[int, ...], dtype: np.dtype[Any], is_blank: bool = False) -> Resident:
    """A Resident of zeros, or a blank one with unspecified contents. It takes no memory until it is used."""
    made = Resident(shape, dtype)
    made._storage.pattern, made._storage.is_blank = bytes(dtype.itemsize), is_blank
    return made


def _zeroed(shape: Any, element: ValueType) -> Resident:
    return allocated(_shape_of(shape) + element.shape, element.dtype)


def zeros(shape: Any, dtype: Any = np.float32) -> Resident:
    """Makes a Resident of zeros.

    A vector or matrix `dtype` adds its own axes to the shape, so `td.zeros(n, td.vec3)` has the shape
    `(n, 3)`.
    """
    return _zeroed(shape, resolve_value(dtype))


def borrowed(array: host_arrays.HostArray) -> Resident:
    """Wraps a dense host array without copying it, for calls that only read it. Recording takes a copy."""
    if deferral.active() or not array.size:
        return resident(array)
    return Resident(array.shape, array.dtype, borrowed_storage(array))


def handed_over(made: Resident) -> host_arrays.HostArray:
    """Reads a Resident that nobody else holds, so that its memory on the host need not be copied."""
    if HOST not in made._storage.valid or deferral.active():
        return made.read()
    queue.raise_marked(made._storage.mark)
    return data_of(made._storage.allocations[HOST]).view(made.dtype).reshape(made.shape)


def _like(model: Any) -> tuple[tuple[int, ...], np.dtype[Any]]:
    model = as_resident(model)
    if isinstance(model, Resident):
        model._live_storage()
        return model.shape, model.dtype
    return np.shape(model), natural_dtype(model)


def zeros_like(model: Any, dtype: Any = None) -> Resident:
    """Makes a Resident of zeros, with the shape of an array or Resident and by default its dtype."""
    shape, own = _like(model)
    return zeros(shape, own if dtype is None else dtype)


def full(shape: Any, value: Any, dtype: Any = None) -> Resident:
    """Makes a Resident in which every element is `value`: a number, a vector, a struct or a Scalar.

    Without a `dtype` it has the value's type, where a Python float is `f32` and an integer `i32`.
    """
    value = as_snapshot(value)
    is_typed = isinstance(value, Scalar) and dtype is None
    made = _zeroed(shape, value._type if is_typed else element_type(value, dtype))
    made.fill(value)
    return made


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Resident:
    """Makes a Resident of evenly spaced numbers, as `np.arange` does, but by default of `i32` or `f32`."""
    if step == 0:
        raise ValueError("the step of td.arange cannot be 0")
    start, stop = (0, start) if stop is None else (start, stop)
    host_arrays.require_size((max(int((stop - start) / step), 0),))
    values = np.arange(start, stop, step)
    return resident(values, (float if values.dtype.kind == "f" else int) if dtype is None else dtype)


def copy(source: Any) -> Resident:
    """Makes a new Resident with the contents of a Resident or an array. It does not wait for the device."""
    return source.__deepcopy__(None) if isinstance(source, Resident) else resident(source)
