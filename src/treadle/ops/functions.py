"""Translates a user's `key`, `keep` or `combine` when the operation is called, and binds its `args`.

The operation's kernels later inline that IR, and never see the Python function. So its errors are raised at
the call, and what it captures is taken as it is then, however much later the operation is compiled.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from treadle import ir
from treadle.frontend import ParameterSpec
from treadle.graph.routines import Routine
from treadle.lang import i32, u32
from treadle.lang.bundles import AnyType, BundleType, as_element
from treadle.lang.callables import Constant
from treadle.lang.types import ArrayType, ValueType, WeakType, scalar_type
from treadle.ops.elements import element_of, folded_type, is_passed_by_value
from treadle.ops.kernels import kernel
from treadle.runtime import deferral
from treadle.runtime.arguments import Binding
from treadle.runtime.kernels import instance_of
from treadle.runtime.operands import Operands
from treadle.runtime.residents import Resident
from treadle.structured.counts import is_resident, parts

T = TypeVar("T")

_VECTOR_ROWS = ((2,), (3,), (4,), (2, 2), (3, 3), (4, 4))


def key(args: AnyType, function: AnyType, value: T):  # type: ignore[no-untyped-def]
    return function(as_element(value), *args)


def key_of_row(args: AnyType, function: AnyType, values: AnyType, index: i32):  # type: ignore[no-untyped-def]
    # The index is in range, and saying so spares a check.
    return function(values[i32(min(u32(index), u32(len(values) - 1)))], *args)


def combine(args: AnyType, function: AnyType, left: T, right: T) -> T:
    return function(as_element(left), as_element(right), *args)  # type: ignore[no-any-return]


class Translated(NamedTuple):
    """A user's function, whose routine takes the operands of `args` first and then the values."""

    routine: Routine
    result: ValueType | None
    operands: Operands


def as_argument(given: Any, dtype: np.dtype[Any]) -> Any:
    """A Python number takes the values' type if it is of their kind and fits, as a literal would."""
    if type(given) is float:
        return np.float64(given) if dtype == np.float64 else np.float32(given)
    if type(given) is int:
        own = [ir.BY_DTYPE[dtype]] if dtype.kind in "iu" and dtype.itemsize >= 4 else []
        for each in (*own, ir.I32, ir.I64, ir.U64):
            if each.lowest <= given <= each.highest:
                return each.dtype.type(given)
        raise OverflowError(f"{given} in `args` does not fit 64 bits")
    return given


def _declared(given: Any, dtype: np.dtype[Any]) -> Any:
    """Returns the type of the parameter that takes one of `args`."""
    if is_resident(given):
        array = parts(given)[0]
        row = array.shape[1:] if array.dtype.itemsize == 4 and array.shape[1:] in _VECTOR_ROWS else ()
        return ArrayType(element_of(array.dtype, row), array.ndim - len(row))
    if given is None or isinstance(given, ValueType) or callable(given):
        return Constant(given)
    if type(given) not in (int, float):
        return TypeVar("OwnType")
    scalar = ir.BY_DTYPE[as_argument(given, dtype).dtype]
    # A 32-bit number stays weak, since it may yet meet a 64-bit array among the other arguments.
    return WeakType(scalar) if scalar in (ir.I32, ir.F32) else scalar_type(scalar)


def translated(
    name: str, function: Any, args: Sequence[Any], values: Resident, initial: Sequence[Any]
) -> Translated:
    """Translates the function that the operation calls `name`. Any `initial` is bound after `args`."""
    dtype, row = values.dtype, values.shape[1:]
    parameters = [ParameterSpec(f"args[{at}]", _declared(each, dtype)) for at, each in enumerate(args)]
    caller: Any
    types: list[Any]
    if name == "combine":
        caller, types = combine, [element := folded_type(dtype, row), element]
        parameters += [ParameterSpec("initial", element)] * len(initial)
        initial = [
            np.full(element.shape, x) if element.shape and isinstance(x, (int, float)) else x for x in initial
        ]
    elif is_passed_by_value(dtype, row):
        caller, types = key, [element_of(dtype, row)]
    else:
        caller, types = key_of_row, [ArrayType(element_of(dtype), values.ndim), scalar_type(ir.I32)]
    binding = Binding("the operation", parameters, [*args, *initial])
    given = BundleType(tuple(binding.types[: len(args)]))
    instance = instance_of(kernel(caller), (given, Constant(function), *types))
    binding.settle(instance.routine.param_types)
    if recorder := deferral.active():
        recorder.depends_on(instance.captures)
    return Translated(instance.routine, instance.result, binding)
