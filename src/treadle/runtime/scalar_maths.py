"""Arithmetic on Scalars. Each operation is a tiny kernel, so it means just what it would in one."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from treadle import frontend, ir, lang
from treadle.drivers.base import Driver
from treadle.drivers.host import HOST
from treadle.errors import CompileError
from treadle.ir.primitives import fold
from treadle.lang.types import F32_OVERFLOW, NumberType, SequenceType, ValueType, resolve_value, scalar_type
from treadle.runtime import calls, queue
from treadle.runtime.deferral import Pending
from treadle.runtime.routines import Routine
from treadle.runtime.scalars import Loose, Scalar, as_snapshot, scalar
from treadle.runtime.settings import pinned_to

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
    scalars = _typed(mixed)
    scalars = [operands[0], *scalars] if name == "where" else scalars
    made: Scalar = apply(*_routine(name, tuple(each._type for each in scalars)), scalars)
    stays_loose = Loose in map(type, mixed) and all(map(_is_loose, mixed)) and made.dtype.kind != "b"
    return Loose(made) if stays_loose else made


def _is_loose(operand: Any) -> bool:
    return type(operand) in (int, float, Loose)


def _typed(operands: Sequence[Any]) -> list[Scalar]:
    """A Python number takes the other operand's type, as a literal does."""
    made = [None if _is_loose(each) else scalar(each) for each in operands]
    floats = [type(each) is float or (type(each) is Loose and each.dtype.kind == "f") for each in operands]
    others = [each for each in (*made, *operands) if isinstance(each, Scalar)]
    other = others[0]._type.unit if others else None
    if other is None or other is ir.BOOL:
        other = ir.F32 if any(floats) else ir.I32

    def literal(given: Any, is_float: bool) -> Scalar:
        return retyped(given, scalar_type(ir.F32 if is_float and not other.is_float else other.loaded))

    return [
        literal(*rest) if each is None else each for each, *rest in zip(made, operands, floats, strict=True)
    ]


def retyped(value: Any, type: ValueType) -> Scalar:
    """A number or a Scalar as a Scalar of a type. A literal is rounded only once."""
    return scalar(value.literal if isinstance(value, Loose) and value.literal is not None else value, type)


@functools.lru_cache(maxsize=1024)
def _routine(name: str, types: tuple[ValueType, ...]) -> tuple[Routine, ValueType]:
    try:
        made = frontend.translate_helper(_OPERATIONS[name], types)
    except CompileError as error:
        shown = " and ".join(map(str, types))
        raise TypeError(
            f"`{name}` does not apply to Scalars of {shown}: {error.message}. Convert one with astype()"
        ) from None
    assert made.result
    made.function.name = name
    return Routine(made.function, is_scalar=True), made.result


def convert(value: Scalar, target: ValueType) -> Scalar:
    if isinstance(target, NumberType):
        target = _shaped_like(value._type, target)
    if target == value._type:
        return value
    if target.shape != value.shape or not (target.unit and value._type.unit):
        raise TypeError(f"a Scalar of {value._type} cannot be converted to {target}")
    made: Scalar = apply(_conversion(value._type.unit, target.unit, target.count), target, [value])
    return made


def fitted(value: Scalar, target: ValueType, use: str) -> Scalar:
    """Converts as an argument is: a number that does not fit is an `OverflowError`, or marks the result."""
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
    return Routine(ir.Function("astype", (), params, checks, tuple(results)), is_scalar=True)


def apply(routine: Routine, result: ValueType, scalars: list[Scalar]) -> Any:
    """Runs where the operands are, whatever the order of tiers: moving them would mean waiting."""
    with queue.LOCK:
        operands = calls.Operands()
        operands.is_queued, operands.scalars = True, scalars
        operands.numbers = [number for each in scalars for number in each._numbers]
        home: Driver = next((each._driver for each in scalars if each._driver), HOST)
        is_here = home is HOST and not any(isinstance(each._mark, Pending) for each in scalars)
        folded = _folded(routine.function, operands.numbers) if is_here else None
        if folded is not None:
            return calls.scalars_of(
                result, folded, queue.mark_for(routine.name, (), 0, (each._mark for each in scalars))
            )
        return calls.run(routine, operands, result, pinned_to(home))


def _folded(function: ir.Function, numbers: Sequence[ir.Number]) -> tuple[ir.Number, ...] | None:
    """The results, where they need no compiler."""
    if function.body:
        return None
    known: dict[ir.Value, Any] = dict(zip(function.params, numbers, strict=True))
    for value in ir.postorder(function.results, known):
        if isinstance(value, ir.Op):
            args = [known[arg] for arg in value.args]
            if value.name == "select":
                known[value] = args[1] if args[0] else args[2]
            else:
                known[value] = fold(value.name, value.type, value.args[0].type, args)
        else:
            known[value] = ir.number_of(value)
        if known[value] is None:
            return None
    return tuple(known[result] for result in function.results)
