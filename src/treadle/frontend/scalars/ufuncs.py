"""Applies NumPy's elementwise functions and Python's operators to single numbers, under NumPy's rules.

NumPy itself says which types a function computes in. The operands are converted to those, and the kernel
language's own translation of the function does the rest.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle import ir
from treadle.frontend import calls, gradients
from treadle.frontend.builder import Builder
from treadle.frontend.refusals import unavailable
from treadle.frontend.registry import INTRINSICS
from treadle.frontend.scalars import dtypes, promotion
from treadle.frontend.values import BOOL, Data, Leaves, is_encoded, is_scalar, number
from treadle.lang.maths import complexes

OPERATORS: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "fmod": np.fmod,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "min": np.minimum,
    "max": np.maximum,
    "neg": np.negative,
    "pos": np.positive,
    "invert": np.invert,
    "abs": np.absolute,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_COMPARISONS = {OPERATORS[name]: name for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_KEEPING_BOOLS = ("and", "or", "xor", "min", "max", "invert")
_LARGEST_EXPONENT = 100


def applies(b: Builder, *values: Any) -> bool:
    """Whether NumPy's rules decide an operation. A kernel has no rules of its own for encoded numbers."""
    return (b.numpy_rules or any(map(is_encoded, values))) and all(map(is_scalar, values))


def by_operator(b: Builder, name: str, *values: Any) -> Data:
    """Among Python's own numbers, the result is one too, and bools count as integers."""
    is_python = all(map(promotion.is_python, values))
    if is_python and name not in _KEEPING_BOOLS:
        is_bool = [promotion.type_of(value) is promotion.BOOL for value in values]
        values = tuple(
            dtypes.cast(b, value, np.dtype(int), is_weak=True) if flag else value
            for value, flag in zip(values, is_bool, strict=True)
        )
    types = [promotion.type_of(value) for value in values]
    if name == "pow" and types == [int, int] and _gives_a_fraction(b, values[1]):
        values = dtypes.cast(b, values[0], np.dtype(float), is_weak=True), values[1]
    if name in ("min", "max") and int in types and (dtype := promotion.result_type(*types)).kind in "iu":
        # Python's own functions give one of their operands, which the other's dtype may not hold.
        is_python |= not all(dtypes.surely_fits(b, x, dtype) for x in values if promotion.type_of(x) is int)
        values = tuple(dtypes.as_python(b, x) for x in values) if is_python and dtype != np.uint64 else values
    made = apply(b, OPERATORS[name], values)
    return dtypes.as_python(b, made) if is_python else made


def _gives_a_fraction(b: Builder, exponent: Any) -> bool:
    """Whether a power of Python's integers is a float. If the exponent's sign is unknown, it is not."""
    leaf = _integer(b, exponent)[0]
    return not b.sizes.at_most(0, leaf) and b.sizes.at_most(leaf, 0)


def apply(b: Builder, ufunc: np.ufunc, values: Sequence[Any], dtype: promotion.Dtype | None = None) -> Data:
    types = [promotion.type_of(value) for value in values]
    if all(isinstance(each, type) for each in types):
        types = [np.dtype(each) for each in types]
    if ufunc in _COMPARISONS and all(np.dtype(each).kind in "iu" for each in types):
        return _compared(b, _COMPARISONS[ufunc], values)
    try:
        signature: Any = (*[None] * len(values), dtype)
        *taken, result = ufunc.resolve_dtypes((*types, None), signature=signature)
    except TypeError as error:
        b.check(ir.FALSE, TypeError, str(error))
        raise b.error(str(error), "Convert the operands with `astype`.") from None
    for value, each in zip(values, taken, strict=True):
        dtypes.require_fit(b, value, each)
    operands = [dtypes.working(b, value, each) for value, each in zip(values, taken, strict=True)]
    with b.under_rules(numpy=False):
        leaves = (_of_complex if taken[0].kind == "c" else _of_real)(b, ufunc, operands)
    if taken[0].kind == "c":
        leaves = gradients.refused(
            b, "arithmetic on complex numbers", [x for each in operands for x in each], leaves
        )
    return dtypes.encoded(b, result, *(ir.cast(leaf, dtypes.scalar_for(result)) for leaf in leaves))


def _of_real(b: Builder, ufunc: np.ufunc, operands: Sequence[Leaves]) -> Leaves:
    values = [Data(number(leaf).type, (leaf,), is_byte=leaf.type is ir.BOOL) for (leaf,) in operands]
    made: Data = INTRINSICS[id(ufunc)].handler(b, *values)
    return made.leaves


def _of_complex(b: Builder, ufunc: np.ufunc, operands: Sequence[Leaves]) -> Leaves:
    def call(function: Any, *pairs: Leaves) -> Leaves:
        made = calls.call(b, function, [number(leaf) for pair in pairs for leaf in pair], {})
        return tuple(each.leaf for each in (made if isinstance(made, tuple) else (made,)))

    def power(base: Leaves, times: int) -> Leaves:
        if times == 1:
            return base
        square = call(complexes.square, power(base, times // 2))
        return call(complexes.multiply, square, base) if times % 2 else square

    real, imaginary = map(ir.number_of, operands[-1])
    if ufunc is np.power and imaginary == 0 and real and real in range(-_LARGEST_EXPONENT, _LARGEST_EXPONENT):
        product = power(operands[0], abs(int(real)))
        return product if real > 0 else call(complexes.reciprocal, product)
    if ufunc.__name__.startswith("logical_"):
        return _of_real(b, ufunc, [(ir.cast(x, ir.BOOL) | ir.cast(y, ir.BOOL),) for x, y in operands])
    if not hasattr(complexes, ufunc.__name__):
        remedy = "Write it with `np.exp`, `np.log` and `np.sqrt`, which take complex numbers."
        raise b.error(f"{unavailable(b, ufunc).message} for complex numbers", remedy)
    return call(getattr(complexes, ufunc.__name__), *operands)


def _compared(b: Builder, name: str, values: Sequence[Any]) -> Data:
    """Compares two integers by their values, whatever their types."""
    sides = [ir.cast(*_integer(b, value)) for value in values]
    if any(isinstance(side, ir.Const) for side in sides):
        (other, *_) = [side for side in sides if not isinstance(side, ir.Const)] or sides
        if all(other.type.lowest <= (ir.number_of(side) or 0) <= other.type.highest for side in sides):
            sides = [ir.cast(side, other.type) for side in sides]
    common = sides[0].type if sides[0].type is sides[1].type else ir.I64
    left, right = (ir.cast(side, common) for side in sides)
    holds = ir.op(name, left, right) if name in ("eq", "ne") else getattr(operator, name)(left, right)
    if common is ir.I64:
        # A `u64` with its top bit set is above every signed number.
        for side, wide, above in zip(sides, (left, right), ((1, 0), (0, 1)), strict=True):
            if side.type is ir.U64:
                holds = ir.select(wide < 0, ir.const(ir.BOOL, getattr(operator, name)(*above)), holds)
    return Data(BOOL, (holds,), is_byte=True)


def _integer(b: Builder, value: Any) -> tuple[ir.Value, ir.ScalarType]:
    """Gives an integer, and the narrowest type that is sure to hold it."""
    if type(value) is int:
        return (given := ir.const(ir.I64 if value <= ir.I64.highest else ir.U64, value)), given.type
    (leaf,) = dtypes.decoded(b, dtypes.as_python(b, value) if value.weak else value)
    is_extended = leaf.type is ir.I64 and ir.is_op(leaf, "cast") and leaf.args[0].type is ir.I32
    return leaf, ir.I32 if is_extended else leaf.type
