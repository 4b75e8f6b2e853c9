"""`Scalar`: a number or vector that stays where a call left it."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle import ir
from treadle.backends.base import DeviceNumber
from treadle.lang.types import (
    NumberType,
    RecordType,
    SequenceType,
    ValueType,
    VectorType,
    resolve_value,
    type_of,
)
from treadle.lang.vectors import swizzle
from treadle.runtime import deferral, queue


def _compute(name: str, *operands: Any) -> Scalar:
    from treadle.runtime.scalar_maths import compute

    return compute(name, operands)


def _binary(name: str, *, reflected: bool = False) -> Callable[[Scalar, Any], Scalar]:
    def method(self: Scalar, other: Any) -> Any:
        if not isinstance(other, (Scalar, int, float, np.generic, np.ndarray)):
            return NotImplemented
        return _compute(name, other, self) if reflected else _compute(name, self, other)

    return method


class Scalar:
    """An immutable number or vector on the device. Kernels return them, and `td.scalar` makes one.

    Arithmetic and comparisons give Scalars without waiting. `read()`, `float()`, `int()` and `bool()` wait.
    """

    __slots__ = ("__weakref__", "_driver", "_mark", "_numbers", "_type")
    __array_ufunc__ = None

    def __init__(self, type: ValueType, numbers: tuple[Any, ...], mark: Any = None) -> None:
        if not isinstance(type, ValueType):
            raise TypeError("a Scalar is made by td.scalar(value, dtype), or returned by a kernel")
        self._type = type
        self._numbers = numbers
        self._mark = mark
        self._driver = numbers[0].driver if numbers[0].__class__ is DeviceNumber else None
        if mark.__class__ is deferral.Pending:
            mark.recorder.track(self)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._type.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._type.shape

    def read(self) -> Any:
        """Waits, and gives a NumPy value. Raises the error of a call that it depends on."""
        with queue.LOCK:
            if (self._driver or self._mark) and (recorder := deferral.active()):
                return self._type.build(recorder.read(self))
            deferral.require_settled([self._mark])
            if self._driver:
                self._numbers, self._driver = tuple(queue.on_host(self._numbers)), None
            queue.raise_marked(self._mark)
        return self._type.build(self._numbers)

    def astype(self, dtype: Any) -> Scalar:
        """Converts as a kernel does: a float truncates and saturates, and an integer wraps."""
        from treadle.runtime.scalar_maths import convert

        return convert(self, resolve_value(dtype))

    def __getitem__(self, index: int) -> Scalar:
        if not isinstance(self._type, (SequenceType, RecordType)):
            raise TypeError(f"a Scalar of {self._type} has no components")
        parts = [part for _, part in self._type.parts()]
        if not -len(parts) <= (at := operator.index(index)) < len(parts):
            raise IndexError(f"index {index} is out of range for a {self._type}")
        start = sum(part.count for part in parts[:at])
        return Scalar(parts[at], self._numbers[start : start + parts[at].count], self._mark)

    def __getattr__(self, name: str) -> Any:
        """A struct's field, or a vector's components."""
        held = None if name.startswith("_") else self._type
        if isinstance(held, RecordType) and name in held.names:
            return self[held.names.index(name)]
        if isinstance(held, VectorType) and (places := swizzle(name, held.length)):
            part = VectorType(held.scalar, len(places)) if len(places) > 1 else held.element
            return Scalar(part, tuple(self._numbers[at] for at in places), self._mark)
        raise AttributeError(f"a Scalar has no attribute {name!r}")

    def _number(self) -> Any:
        if not isinstance(self._type, NumberType):
            raise TypeError(f"a Scalar of {self._type} is not one number; use read()")
        return self.read()

    def __float__(self) -> float:
        return float(self._number())

    def __int__(self) -> int:
        return int(self._number())

    def __index__(self) -> int:
        if self.dtype.kind not in "iu":
            raise TypeError(f"a Scalar of {self._type} is not an integer; convert it with int()")
        return int(self)

    def __bool__(self) -> bool:
        return bool(self._number())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        return np.asarray(self.read(), dtype)

    def __format__(self, spec: str) -> str:
        return format(self.read(), spec)

    def __str__(self) -> str:
        return str(self.read())

    def __repr__(self) -> str:
        """It never waits, so a debugger may show it."""
        is_known = not self._mark and all(isinstance(each, (int, float)) for each in self._numbers)
        return f"Scalar({self._type.build(self._numbers) if is_known else '...'}, {self._type})"

    def __reduce__(self) -> tuple[Any, ...]:
        return scalar, (self.read(),)

    def __deepcopy__(self, memo: Any) -> Scalar:
        """A snapshot is immutable, so a copy need not wait for its value."""
        snapshot: Scalar = as_snapshot(self)
        return snapshot

    __add__, __radd__ = _binary("add"), _binary("add", reflected=True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", reflected=True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", reflected=True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", reflected=True)
    __floordiv__, __rfloordiv__ = _binary("floor_divide"), _binary("floor_divide", reflected=True)
    __mod__, __rmod__ = _binary("remainder"), _binary("remainder", reflected=True)
    __pow__, __rpow__ = _binary("power"), _binary("power", reflected=True)
    __and__, __rand__ = _binary("bitwise_and"), _binary("bitwise_and", reflected=True)
    __or__, __ror__ = _binary("bitwise_or"), _binary("bitwise_or", reflected=True)
    __xor__, __rxor__ = _binary("bitwise_xor"), _binary("bitwise_xor", reflected=True)
    __lshift__, __rlshift__ = _binary("left_shift"), _binary("left_shift", reflected=True)
    __rshift__, __rrshift__ = _binary("right_shift"), _binary("right_shift", reflected=True)
    __lt__, __gt__ = _binary("less"), _binary("less", reflected=True)
    __le__, __ge__ = _binary("less_equal"), _binary("less_equal", reflected=True)
    __eq__, __ne__ = _binary("equal"), _binary("not_equal")  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]

    def __neg__(self) -> Scalar:
        return _compute("negative", self)

    def __pos__(self) -> Scalar:
        return self

    def __abs__(self) -> Scalar:
        return _compute("absolute", self)

    def __invert__(self) -> Scalar:
        return _compute("logical_not" if self.dtype.kind == "b" else "invert", self)

    def __treadle_sqrt__(self) -> Scalar:
        return _compute("square_root", self)


def as_snapshot(value: Any) -> Any:
    """A count as the Scalar that it is now. Anything else as it is."""
    return value.__treadle_scalar__() if hasattr(type(value), "__treadle_scalar__") else value


def scalar(value: Any, dtype: Any = None) -> Scalar:
    """A Scalar that holds a number or vector. Without a `dtype`, a float is `f32` and an integer `i32`."""
    value = as_snapshot(value)
    if isinstance(value, Scalar):
        return value if dtype is None else value.astype(dtype)
    if isinstance(value, np.ndarray) and type(value) is np.ndarray and dtype is None:
        dtype = np.dtype((value.dtype, value.shape))
    held = type_of(value) if dtype is None else resolve_value(dtype)
    numbers = zip(held.leaves, held.flatten(value), strict=True)
    return Scalar(held, tuple(ir.const(leaf.loaded, number).value for (_, leaf), number in numbers))


def minimum(a: Any, b: Any) -> Scalar:
    """The lesser of two Scalars or numbers, or NaN if either is. It does not wait."""
    return _compute("minimum", a, b)


def maximum(a: Any, b: Any) -> Scalar:
    """The greater of two Scalars or numbers, or NaN if either is. It does not wait."""
    return _compute("maximum", a, b)


def where(condition: Any, a: Any, b: Any) -> Scalar:
    """`a if condition else b` for Scalars or numbers. It does not wait."""
    return _compute("where", scalar(condition).astype(bool), a, b)
