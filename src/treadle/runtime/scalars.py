"""`Scalar`: a number or vector that stays where a call left it, and its arithmetic."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from treadle import ir
from treadle.backends.base import DeviceNumber
from treadle.backends.registry import HOST
from treadle.graph.routines import Routine
from treadle.graph.symbols import folded
from treadle.lang.types import (
    EncodedType,
    NumberType,
    RecordType,
    SequenceType,
    TupleType,
    ValueType,
    VectorType,
    resolve_value,
    scalar_type,
    type_of,
)
from treadle.lang.vectors import swizzle
from treadle.runtime import calls, deferral, queue, scalar_routines
from treadle.runtime.deferral import Pending
from treadle.runtime.executor import home_of
from treadle.runtime.operands import Operands
from treadle.runtime.settings import pinned_to


def _binary(name: str, *, reflected: bool = False) -> Callable[[Arithmetic, Any], Scalar]:
    def method(self: Arithmetic, other: Any) -> Any:
        if not isinstance(other, (Arithmetic, int, float, np.generic, np.ndarray)):
            return NotImplemented
        return _compute(name, other, self) if reflected else _compute(name, self, other)

    return method


class Arithmetic:
    """The operators of a Scalar, and of whatever stands for one through `__treadle_scalar__`."""

    __slots__ = ()
    __array_ufunc__ = None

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
        return as_snapshot(self)  # type: ignore[no-any-return]

    def __abs__(self) -> Scalar:
        return _compute("absolute", self)

    def __invert__(self) -> Scalar:
        value = as_snapshot(self)
        return _compute("logical_not" if value.dtype.kind == "b" else "invert", value)

    def __treadle_sqrt__(self) -> Scalar:
        return _compute("square_root", self)

    def astype(self, dtype: Any) -> Scalar:
        """Gives a Scalar of another type, without waiting.

        It converts as a kernel does: a float becomes an integer by truncating and saturating, and an integer
        that does not fit wraps.
        """
        return _convert(as_snapshot(self), resolve_value(dtype))


class Scalar(Arithmetic):
    """An immutable number or vector that stays on the device, so that using it need not wait.

    A call with a Resident among its arguments returns its numbers as Scalars, and `td.scalar` makes one. Any
    parameter that takes a number takes a Scalar too.

    Arithmetic and comparisons give new Scalars without waiting, and mean what they do in a kernel. `read()`,
    `float()`, `int()`, `bool()` and printing wait for the value.
    """

    __slots__ = ("__weakref__", "_driver", "_mark", "_numbers", "_type")

    def __init__(self, type: ValueType, numbers: tuple[Any, ...], mark: Any = None) -> None:
        if not isinstance(type, ValueType):
            raise TypeError("a Scalar is made by td.scalar(value, dtype), or returned by a kernel")
        self._type = type
        self._numbers = numbers
        self._mark = mark
        self._driver = numbers[0].driver if numbers[0].__class__ is DeviceNumber else None
        if mark.__class__ is Pending:
            mark.recorder.track(self)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy dtype of the number, or of a vector's components."""
        return self._type.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the value: `()` for a number, and `(n,)` for a vector."""
        return self._type.shape

    def read(self) -> Any:
        """Waits, and gives a NumPy value. If a call that it depends on has failed, raises that error."""
        with queue.LOCK:
            if (self._driver or self._mark) and (recorder := deferral.active()):
                return self._type.build(recorder.read(self))
            deferral.require_settled([self._mark])
            if self._driver:
                self._numbers, self._driver = tuple(queue.on_host(self._numbers)), None
            queue.raise_marked(self._mark)
        return self._type.build(self._numbers)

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
        """Shows the value only if that needs no waiting, so that a debugger may call it."""
        is_known = not self._mark and all(isinstance(each, (int, float)) for each in self._numbers)
        return f"Scalar({self._type.build(self._numbers) if is_known else '...'}, {self._type})"

    def __reduce__(self) -> tuple[Any, ...]:
        return scalar, (self.read(),)

    def __deepcopy__(self, memo: Any) -> Scalar:
        """A snapshot is immutable, so a copy need not wait for its value."""
        snapshot: Scalar = as_snapshot(self)
        return snapshot


# Other packages use these, since a public class must not gain public attributes.
value_type: Callable[[Scalar], ValueType] = operator.attrgetter("_type")
raw_numbers: Callable[[Scalar], tuple[Any, ...]] = operator.attrgetter("_numbers")
mark_of: Callable[[Scalar], Any] = operator.attrgetter("_mark")


def seen_as(value: Scalar, type: ValueType | None = None) -> Scalar:
    """Gives the same numbers as a Scalar that is not weak, of its own type or one with equal leaves."""
    return Scalar(type or value._type, value._numbers, value._mark)


def as_snapshot(value: Any) -> Any:
    """Returns a count's present value as a Scalar, and any other value unchanged."""
    return value.__treadle_scalar__() if hasattr(type(value), "__treadle_scalar__") else value


def scalar(value: Any, dtype: Any = None) -> Scalar:
    """Makes a `td.Scalar` that holds a number or a vector.

    Without a `dtype`, a Python float becomes `f32` and an integer `i32`.
    """
    value = as_snapshot(value)
    if isinstance(value, Scalar):
        return value if dtype is None else value.astype(dtype)
    if isinstance(value, np.ndarray) and type(value) is np.ndarray and dtype is None:
        dtype = np.dtype((value.dtype, value.shape))
    held = type_of(value) if dtype is None else resolve_value(dtype)
    numbers = zip(held.leaves, held.flatten(value), strict=True)
    return Scalar(held, tuple(ir.const(leaf.loaded, number).value for (_, leaf), number in numbers))


def minimum(a: Any, b: Any) -> Scalar:
    """Gives the lesser of two Scalars or numbers as a Scalar, or NaN if either is NaN. It does not wait."""
    return _compute("minimum", a, b)


def maximum(a: Any, b: Any) -> Scalar:
    """Gives the greater of two Scalars or numbers as a Scalar, or NaN if either is NaN. It does not wait."""
    return _compute("maximum", a, b)


def where(condition: Any, a: Any, b: Any) -> Scalar:
    """Gives `a if condition else b` as a Scalar, for Scalars or numbers. Unlike `if`, it does not wait."""
    return _compute("where", scalar(condition).astype(bool), a, b)


def scalars_of(type: ValueType, numbers: Sequence[Any], mark: queue.Mark | Pending | None) -> Any:
    """Wraps a call's result numbers as a Scalar, or as a tuple of Scalars for a tuple type."""
    if not isinstance(type, TupleType):
        return Scalar(type, tuple(numbers), mark)
    remaining = iter(numbers)
    return tuple(scalars_of(item, [next(remaining) for _ in range(item.count)], mark) for item in type.items)


def _compute(name: str, *given: Any) -> Scalar:
    operands = [as_snapshot(each) for each in given]
    if name == "power" and type(operands[1]) is int and operands[1] == 2:
        name, operands = "square", operands[:1]
    mixed = operands[1:] if name == "where" else operands
    scalars = _typed(mixed, becomes_float=name in ("divide", "square_root"))
    scalars = [operands[0], *scalars] if name == "where" else scalars
    routine, result = scalar_routines.operation(name, tuple(each._type for each in scalars))
    made: Scalar = apply(routine, result, scalars)
    if not (makes_weak_scalars() and isinstance(result, NumberType) and result.itemsize == 4):
        return made
    kinds = [scalar(each).dtype.kind for each in mixed if not is_weak(each)]
    is_sum = name in ("add", "subtract") and result.scalar is ir.I32
    counts = is_sum and any(getattr(each, "counts", False) for each in mixed[: 1 + (name == "add")])
    has_weak_base = name in ("power", "left_shift", "right_shift") and is_weak(mixed[0])
    if not (counts or has_weak_base or set(kinds) <= set("iub" if result.scalar.is_float else "b")):
        return made
    make: Callable[..., Scalar] = functools.partial(_compute, name)
    if routine.function.body and (recorder := deferral.active()):
        make = recorder.at_this_point(make)
    are_literals = WeakScalar in map(type, mixed) and all(map(is_literal, mixed))
    return WeakScalar(made, Widening(make, operands), is_literal=are_literals, counts=counts)


def _is_float(operand: Any) -> bool:
    return type(operand) is float or (
        isinstance(operand, (Scalar, np.generic, np.ndarray)) and operand.dtype.kind == "f"
    )


def _typed(operands: Sequence[Any], *, becomes_float: bool) -> list[Scalar]:
    """A Python number takes the other operand's type, as a literal does, and a weak Scalar its width."""
    made = [each if is_weak(each) else scalar(each) for each in operands]
    scalars = [each for each in made if isinstance(each, Scalar)]
    scalars.sort(key=lambda each: is_weak(each) + is_literal(each))
    if scalars and isinstance(scalars[0]._type, EncodedType):
        dtype = scalars[0].dtype
        return [x if isinstance(x, Scalar) else scalar(x, np.result_type(dtype, x)) for x in made]
    has_float = any(map(_is_float, made))
    other = scalars[0]._type.unit if scalars else None
    if other is None or other is ir.BOOL:
        other = ir.F32 if has_float else ir.I32

    def typed(given: Any) -> Scalar:
        if not is_weak(given):
            assert isinstance(given, Scalar)
            return given
        is_rounded = (has_float or becomes_float) and widening_of(given)
        if _is_float(given) or other.is_float or (is_rounded and other.size < 8):
            return retyped(given, scalar_type(ir.F64 if other.size == 8 else ir.F32))
        return retyped(given, scalar_type(other.loaded)) if is_literal(given) or other.size == 8 else given

    return list(map(typed, made))


def retyped(value: Any, type: ValueType) -> Scalar:
    """Converts a number or a Scalar to a Scalar of the type. A literal is rounded only once."""
    is_plain = isinstance(value, WeakScalar) and value.literal is not None
    return scalar(value.literal if is_plain else value, type)


def _version_for(value: Scalar, target: ValueType) -> Scalar:
    """Returns a weak Scalar's 64-bit version if it meets a 64-bit type or turns from int to float."""
    widening = widening_of(value)
    becomes_float = target.dtype.kind == "f" and value.dtype.kind != "f"
    return widening.result() if widening and (target.dtype.itemsize == 8 or becomes_float) else value


def _convert(value: Scalar, target: ValueType) -> Scalar:
    if isinstance(target, NumberType):
        target = _shaped_like(value._type, target)
    value = _version_for(value, target)
    if target == value._type:
        return value
    if target.shape != value.shape or not (target.unit and value._type.unit):
        raise TypeError(f"a Scalar of {value._type} cannot be converted to {target}")
    made: Scalar = apply(
        scalar_routines.conversion(value._type.unit, target.unit, target.count), target, [value]
    )
    return made


def fitted(value: Scalar, target: ValueType, use: str) -> Scalar:
    """Converts as an argument is: a number that does not fit is an `OverflowError`, or marks the result."""
    value = _version_for(value, target)
    if value._type == target:
        return value
    source, unit = value._type.unit, target.unit
    kinds = value.dtype.kind + target.dtype.kind
    loses_kind = "V" in kinds or kinds in ("fi", "fu", "fb", "ib", "ub")
    if value.shape != target.shape or loses_kind or not (source and unit):
        remedy = "; convert it with astype()" * isinstance(value._type, NumberType)
        raise TypeError(f"expected {target}, but got a Scalar of {value._type}{remedy}")
    if not value._driver and not value._mark:
        target.flatten(value._type.build(value._numbers))
        return _convert(value, target)
    message = f"the Scalar of {value._type} for {use} does not fit {target}"
    made: Scalar = apply(scalar_routines.conversion(source, unit, target.count, message), target, [value])
    return made


def _shaped_like(model: ValueType, number: NumberType) -> ValueType:
    if not isinstance(model, SequenceType):
        return number
    return resolve_value(np.dtype((number.dtype, model.shape)))


def apply(routine: Routine, result: ValueType, scalars: list[Scalar]) -> Any:
    """Runs a scalar routine where its operands lie. On the host it is folded, with no compiler."""
    with queue.LOCK:
        operands = Operands((), [x for each in scalars for x in each._numbers], [x._mark for x in scalars])
        home = home_of(operands.numbers)
        is_here = home is HOST and Pending not in map(type, operands.marks)
        if is_here and (numbers := folded(routine.function, operands.numbers)):
            return scalars_of(result, numbers, queue.mark_for(routine.name, (), 0, operands.marks))
        return scalars_of(result, *calls.submit(routine, operands, pinned_to(home)))


_in_program: ContextVar[bool] = ContextVar("treadle_weak_scalars", default=False)


@contextlib.contextmanager
def weak_arithmetic() -> Iterator[None]:
    """Makes the block's arithmetic give weak Scalars. They keep their operands alive, so only programs do."""
    token = _in_program.set(True)
    try:
        yield
    finally:
        _in_program.reset(token)


def makes_weak_scalars() -> bool:
    return _in_program.get()


class Widening:
    """How to compute a weak Scalar in 64 bits, given its sources in 64 bits."""

    def __init__(self, make: Callable[..., Scalar], sources: Sequence[Any] = ()) -> None:
        self._make, self._sources = make, sources
        self._made: Scalar | None = None

    @property
    def is_done(self) -> bool:
        return self._made is not None

    def result(self) -> Scalar:
        # A loop that ran eagerly leaves a chain as long as itself, which recursion could not follow.
        stack = [self]
        while stack:
            top = stack[-1]
            waiting = [found for each in top._sources if (found := widening_of(each)) and not found.is_done]
            stack += waiting
            if not waiting and not stack.pop().is_done:
                top._made, top._sources = top._make(*map(widened, top._sources)), ()
        assert self._made is not None
        return self._made


class WeakScalar(Scalar):
    """A program's number that has no width: Python's own, an `int` or `float` argument, or a result of those.

    It has 32 bits. Where it reaches a 64-bit type it is computed again in 64 bits, from its sources on, as in
    a kernel. That happens only on demand, so other programs need no 64-bit device.
    """

    __slots__ = ("counts", "is_literal", "literal", "widening")

    def __init__(
        self,
        made: Scalar,
        widening: Widening | None = None,
        *,
        is_literal: bool = False,
        counts: bool = False,
    ) -> None:
        super().__init__(made._type, made._numbers, made._mark)
        self.widening = widening
        """How to compute it in 64 bits, or None if the 32-bit number is exact."""
        self.is_literal = is_literal
        """Whether it is made only of literals, so that it takes any type that it meets, `u32` for one."""
        self.counts = counts
        """Whether it is a loop-carried integer or a sum with one, which stays weak when an `i32` is added."""
        self.literal: ir.Number | None = None
        """The Python number that it was made from, if no arithmetic has been done on it."""


def widening_of(value: Any) -> Widening | None:
    return value.widening if isinstance(value, WeakScalar) else None


def is_weak(value: Any) -> bool:
    return type(value) in (int, float) or isinstance(value, WeakScalar)


def is_literal(value: Any) -> bool:
    return type(value) in (int, float) or (isinstance(value, WeakScalar) and value.is_literal)


def wide_type(is_float: bool) -> NumberType:
    return scalar_type(ir.F64 if is_float else ir.I64)


def widened(value: Any) -> Scalar:
    """Returns a number or a Scalar as a 64-bit Scalar. A bool stays as it is."""
    if widening := widening_of(value):
        return widening.result()
    if type(value) in (int, float):
        return scalar(value, wide_type(type(value) is float))
    made = scalar(value)
    return made if made.dtype.kind == "b" else made.astype(wide_type(made.dtype.kind == "f"))
