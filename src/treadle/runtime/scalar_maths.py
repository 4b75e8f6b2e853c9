"""Arithmetic on Scalars. Each operation is a tiny kernel, so it means just what it would in one."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from treadle import frontend, ir, lang
from treadle.backends.cpu.driver import HOST
from treadle.errors import CompileError
from treadle.graph.routines import Routine
from treadle.graph.symbols import folded
from treadle.lang.types import F32_OVERFLOW, NumberType, SequenceType, ValueType, resolve_value, scalar_type
from treadle.runtime import calls, deferral, queue, weak_scalars
from treadle.runtime.deferral import Pending
from treadle.runtime.executor import home_of
from treadle.runtime.operands import Operands
from treadle.runtime.scalars import Scalar, as_snapshot, scalar
from treadle.runtime.settings import pinned_to
from treadle.runtime.translations import translated
from treadle.runtime.weak_scalars import WeakScalar, Widening, is_literal, is_weak, widening_of

_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "divide": lambda a, b: a / b,
    "floor_divide": lambda a, b: a // b,
    "remainder": lambda a, b: a % b,
    "power": lambda a, b: a**b,
    "square": lambda a: a**2,
    "bitwise_and": lambda a, b: a & b,
    "bitwise_or": lambda a, b: a | b,
    "bitwise_xor": lambda a, b: a ^ b,
    "left_shift": lambda a, b: a << b,
    "right_shift": lambda a, b: a >> b,
    "less": lambda a, b: a < b,
    "less_equal": lambda a, b: a <= b,
    "equal": lambda a, b: a == b,
    "not_equal": lambda a, b: a != b,
    "negative": lambda a: -a,
    "absolute": lambda a: abs(a),
    "invert": lambda a: ~a,
    "logical_not": lambda a: not a,
    "square_root": lambda a: lang.sqrt(a),
    "minimum": lambda a, b: min(a, b),
    "maximum": lambda a, b: max(a, b),
    "where": lambda condition, a, b: a if condition else b,
}


def compute(name: str, operands: Sequence[Any]) -> Scalar:
    operands = [as_snapshot(each) for each in operands]
    if name == "power" and type(operands[1]) is int and operands[1] == 2:
        name, operands = "square", operands[:1]
    mixed = operands[1:] if name == "where" else operands
    scalars = _typed(mixed, becomes_float=name in ("divide", "square_root"))
    scalars = [operands[0], *scalars] if name == "where" else scalars
    routine, result = _routine(name, tuple(each._type for each in scalars))
    made: Scalar = apply(routine, result, scalars)
    if not (weak_scalars.are_made() and isinstance(result, NumberType) and result.itemsize == 4):
        return made
    kinds = [scalar(each).dtype.kind for each in mixed if not is_weak(each)]
    is_sum = name in ("add", "subtract") and result.scalar is ir.I32
    counts = is_sum and any(getattr(each, "counts", False) for each in mixed[: 1 + (name == "add")])
    has_weak_base = name in ("power", "left_shift", "right_shift") and is_weak(mixed[0])
    if not (counts or has_weak_base or set(kinds) <= set("iub" if result.scalar.is_float else "b")):
        return made
    make: Callable[..., Scalar] = functools.partial(_compute_on, name)
    if routine.function.body and (recorder := deferral.active()):
        make = recorder.at_this_point(make)
    are_literals = WeakScalar in map(type, mixed) and all(map(is_literal, mixed))
    return WeakScalar(made, Widening(make, operands), is_literal=are_literals, counts=counts)


def _compute_on(name: str, *operands: Scalar) -> Scalar:
    return compute(name, operands)


def _is_float(operand: Any) -> bool:
    return type(operand) is float or (
        isinstance(operand, (Scalar, np.generic, np.ndarray)) and operand.dtype.kind == "f"
    )


def _typed(operands: Sequence[Any], *, becomes_float: bool) -> list[Scalar]:
    """A Python number takes the other operand's type, as a literal does, and a weak Scalar its width."""
    made = [each if is_weak(each) else scalar(each) for each in operands]
    scalars = [each for each in made if isinstance(each, Scalar)]
    scalars.sort(key=lambda each: is_weak(each) + is_literal(each))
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
    """A number or a Scalar as a Scalar of a type. A literal is rounded only once."""
    is_plain = isinstance(value, WeakScalar) and value.literal is not None
    return scalar(value.literal if is_plain else value, type)


def _version_for(value: Scalar, target: ValueType) -> Scalar:
    """A weak Scalar has 64 bits for a 64-bit type, and so has a weak integer that becomes a float."""
    widening = widening_of(value)
    becomes_float = target.dtype.kind == "f" and value.dtype.kind != "f"
    return widening.result() if widening and (target.dtype.itemsize == 8 or becomes_float) else value


@functools.lru_cache(maxsize=1024)
def _routine(name: str, types: tuple[ValueType, ...]) -> tuple[Routine, ValueType]:
    routine, result, _ = translated(
        _OPERATIONS[name], types, ("scalar", name), lambda: _translate(name, types)
    )
    assert result
    routine.is_scalar = True
    return routine, result


def _translate(name: str, types: tuple[ValueType, ...]) -> frontend.Translation:
    from treadle.compiler.passes.simplify import simplify

    try:
        made = frontend.translate_helper(_OPERATIONS[name], types)
    except CompileError as error:
        shown = " and ".join(map(str, types))
        raise TypeError(
            f"`{name}` does not apply to Scalars of {shown}: {error.message}. Convert one with astype()"
        ) from None
    return made._replace(function=simplify(replace(made.function, name=name), forward_stores=False))


def convert(value: Scalar, target: ValueType) -> Scalar:
    if isinstance(target, NumberType):
        target = _shaped_like(value._type, target)
    value = _version_for(value, target)
    if target == value._type:
        return value
    if target.shape != value.shape or not (target.unit and value._type.unit):
        raise TypeError(f"a Scalar of {value._type} cannot be converted to {target}")
    made: Scalar = apply(_conversion(value._type.unit, target.unit, target.count), target, [value])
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
        return convert(value, target)
    message = f"the Scalar of {value._type} for {use} does not fit {target}"
    made: Scalar = apply(_conversion(source, unit, target.count, message), target, [value])
    return made


def _conditions_to_fit(number: ir.Value, target: ir.ScalarType) -> Iterator[ir.Value]:
    source = number.type
    if source.is_int and not target.is_float:
        if source.highest > target.highest:
            yield number <= target.highest
        if source.lowest < target.lowest:
            yield number >= target.lowest
    elif source is ir.F64 and target is ir.F32:
        yield ~((number >= F32_OVERFLOW) & (number < math.inf))
        yield ~((number <= -F32_OVERFLOW) & (number > -math.inf))


def _shaped_like(model: ValueType, number: NumberType) -> ValueType:
    if not isinstance(model, SequenceType):
        return number
    return resolve_value(np.dtype((number.dtype, model.shape)))


@functools.lru_cache(maxsize=1024)
def _conversion(source: ir.ScalarType, target: ir.ScalarType, count: int, complaint: str = "") -> Routine:
    """With a complaint, it fails for a number that does not fit."""
    params = tuple(ir.Param("value", source.loaded) for _ in range(count))
    results = [ir.cast(param, target.loaded) for param in params]
    results = [result & 0xFF for result in results] if target is ir.U8 else results
    site = ir.Site(0, OverflowError, complaint, None)
    checks: ir.Block = [
        ir.Check(condition, site)
        for param in (params if complaint else ())
        for condition in _conditions_to_fit(param, target)
    ]
    return Routine.of(ir.Function("astype", (), params, checks, tuple(results)), is_scalar=True)


def apply(routine: Routine, result: ValueType, scalars: list[Scalar]) -> Any:
    """Runs where the operands are, and with no compiler if that is the host."""
    with queue.LOCK:
        operands = Operands((), [x for each in scalars for x in each._numbers], [x._mark for x in scalars])
        home = home_of(operands.numbers)
        is_here = home is HOST and Pending not in map(type, operands.marks)
        if is_here and (numbers := folded(routine.function, operands.numbers)):
            return calls.scalars_of(result, numbers, queue.mark_for(routine.name, (), 0, operands.marks))
        return calls.run(routine, operands, result, pinned_to(home))
