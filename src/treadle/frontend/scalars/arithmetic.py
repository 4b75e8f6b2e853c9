"""Operators on numbers, and componentwise on vectors and matrices."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from types import FunctionType
from typing import Any

from treadle import ir
from treadle.frontend import calls, gradients
from treadle.frontend.builder import Builder
from treadle.frontend.conversions import Kind, common, convert, kind_of, scalar_of, with_scalar
from treadle.frontend.scalars import weak
from treadle.frontend.values import (
    BOOL,
    COMPUTED,
    I32,
    U8,
    ArrayView,
    Data,
    Leaves,
    Restricted,
    Weak,
    class_of,
    constant,
    is_encoded,
    is_float,
    is_literal,
    is_number,
    is_of,
    number,
    shown,
    struct_class,
)
from treadle.ir.primitives import PRIMITIVES
from treadle.lang import maths
from treadle.lang.maths.power import integer_power
from treadle.lang.types import EnumType, FixedType, NumberType, ShapedType, VectorType, scalar_type

_METHODS = {"div": "truediv", "shl": "lshift", "shr": "rshift"}
"""The stems of Python's special methods, for the operators that the IR calls something else."""
_LOGICAL = ("and", "or", "xor")
_MIXING = (*_LOGICAL, "mul", "pow", "shl")
"""The operators that hashes are made of, whose results are meant to wrap."""
_LARGEST_FOLD = 4096
"""The largest exponent or shift that is folded at compile time. No type holds a larger result."""


def operand(b: Builder, value: Any, keep_bool: bool = False) -> Any:
    """Promotes a value for arithmetic: enums and u8 become i32, and a bool becomes an integer."""
    if is_literal(value):
        return int(value) if isinstance(value, bool) and not keep_bool else value
    if isinstance(value, Data) and (is_number(value) or isinstance(value.type, ShapedType)):
        if isinstance(value.type, EnumType) and constant(value) is not None:
            return constant(value)
        if isinstance(value.type, EnumType) or value.type == U8:
            return Data(I32, value.leaves)
        if value.leaf.type is ir.BOOL and not keep_bool:
            leaves = tuple(ir.cast(leaf, ir.I32) for leaf in value.leaves)
            return Data(with_scalar(value.type, ir.I32), leaves, Weak(0, 1) if is_number(value) else None)
        return value
    is_array = isinstance(value, ArrayView) or (isinstance(value, Data) and isinstance(value.type, FixedType))
    remedy = "Work on its elements, in a loop." if is_array else "Use numbers, vectors or matrices."
    raise b.error(f"there is no arithmetic on {shown(value)}", remedy)


def is_bool(value: Any) -> bool:
    return isinstance(value, bool) or (isinstance(value, Data) and value.leaf.type is ir.BOOL)


def as_vector(b: Builder, value: Any) -> Any:
    """Makes a vector of a tuple or list of two to four numbers, as NumPy does beside an array."""
    items = weak.make_fixed(b, value) if isinstance(value, tuple) and value else value
    if isinstance(items, Data) and isinstance(items.type, FixedType):
        element = items.type.element
        if isinstance(element, NumberType) and 2 <= items.type.length <= 4:
            return replace(items, type=VectorType(element.scalar.loaded, items.type.length))
    return value


def componentwise(
    b: Builder,
    compute: Callable[..., ir.Value],
    values: Sequence[Any],
    *,
    floats: bool = False,
    bools: bool = False,
    tests: bool = False,
) -> Data:
    """Applies `compute` to the operands' leaves, in their common type.

    With `floats`, integers become floats first. With `bools`, operands that are all bool stay so. With
    `tests`, `compute` gives a bool.
    """
    keep_bool = bools and all(map(is_bool, values))
    if any(isinstance(value, Data) and isinstance(value.type, ShapedType) for value in values):
        values = [as_vector(b, value) for value in values]
    values = [operand(b, value, keep_bool) for value in values]
    kind = common(b, [kind for value in values if (kind := kind_of(value))])
    scalar = scalar_of(kind.type)
    assert scalar is not None
    if floats and not scalar.is_float:
        kind = as_float(kind)

    def make(wide: bool) -> Leaves:
        columns = [weak.leaves_of(b, value, kind, wide) for value in values]
        return tuple(compute(*row) for row in zip(*columns, strict=True))

    if tests:
        leaves = make(False)
        return Data(
            with_scalar(kind.type, ir.BOOL), make(True) if weak.tests_wide(b, kind, values) else leaves
        )
    if keep_bool:
        return Data(kind.type, make(False), is_byte=kind.is_byte)
    return weak.derived(b, Kind(kind.type, kind.weak and kind.weak._replace(computed=True)), values, make)


def as_float(kind: Kind) -> Kind:
    """The float that an integer becomes. It is weak, unless the integer is a typed one of 64 bits."""
    if kind.weak is None and kind.type.alignment == 8:
        return Kind(with_scalar(kind.type, ir.F64))
    made = kind.weak or COMPUTED
    return Kind(with_scalar(kind.type, ir.F64 if made.keeps_width else ir.F32), made)


def primitive(b: Builder, name: str, *values: Any, floats: bool = False, bools: bool = False) -> Data:
    tests = PRIMITIVES[name].compares
    return componentwise(b, partial(b.op, name), values, floats=floats, bools=bools, tests=tests)


def require_integers(b: Builder, what: str, *values: Any) -> None:
    for value in values:
        if is_float(value):
            raise b.error(
                f"{what} needs integers, not {shown(value)}", "Use `int(x)`, or `td.bitcast` for the bits."
            )


def overload(b: Builder, name: str, *values: Any) -> Any:
    """Calls a struct's own method for an operator, or gives NotImplemented."""
    stem = _METHODS.get(name, name)
    for method, ordered in ((f"__{stem}__", values), (f"__r{stem}__", values[::-1])):
        if (cls := class_of(ordered[0])) and calls.defines(cls, method):
            return calls.call(b, b.captures.attribute(cls, method), ordered, {})
    return NotImplemented


def by_numpy(b: Builder, name: str, *values: Any) -> Any:
    """Applies an operator to arrays, or to numbers under NumPy's rules. Otherwise gives NotImplemented."""
    if any(isinstance(value, ArrayView) for value in values):
        from treadle.frontend.ndarrays import elementwise

        return elementwise.by_operator(b, name, *values)
    if b.numpy_rules or any(map(is_encoded, values)):
        from treadle.frontend.scalars import ufuncs

        if ufuncs.applies(b, *values):
            return ufuncs.by_operator(b, name, *values)
    return NotImplemented


def binary(b: Builder, name: str, left: Any, right: Any) -> Any:
    if is_literal(left) and is_literal(right) and name != "fmod":
        folded = _fold(name, left, right)
        if folded is not None:
            return folded
    for special in (by_numpy, overload, _sequences, _bools):
        result = special(b, name, left, right)
        if result is not NotImplemented:
            return result
    if name in (*_LOGICAL, "shl", "shr"):
        require_integers(b, "a bitwise operator", left, right)
    if name in ("pow", "shl", "shr"):
        right = as_exponent(b, left, right)
    if name == "sub":
        left, right = _signed(left), _signed(right)
    if name == "pow":
        result = power(b, left, right)
    elif name in ("floordiv", "mod", "fmod"):
        result = componentwise(b, lambda x, y: _divide(b, name, x, y), (left, right))
    else:
        result = primitive(b, name, left, right, floats=name == "div", bools=name in _LOGICAL)
    if name in _MIXING and result.weak and result.weak.keeps_width:
        return replace(result, weak=result.weak._replace(wraps=True))
    return result


def as_exponent(b: Builder, base: Any, exponent: Any) -> Any:
    """Makes an exponent or a shift count weak if its base is, so that it does not decide the width."""
    kind = kind_of(operand(b, base))
    return weak.loosened(operand(b, exponent)) if kind and kind.weak else exponent


def _signed(value: Any) -> Any:
    """Makes `int(x)` of a `u64` signed, for a difference. Elsewhere it is unsigned to keep its top bit."""
    if isinstance(value, Data) and value.weak and value.weak.keeps_width and value.leaf.type is ir.U64:
        return value.part(with_scalar(value.type, ir.I64), lambda xs: tuple(ir.cast(x, ir.I64) for x in xs))
    return value


def _fold(name: str, left: Any, right: Any) -> Any:
    """Gives Python's result for literals, or None where Python has none and the language's rule applies."""
    if name in ("pow", "shl") and isinstance(right, int) and right > _LARGEST_FOLD:
        return None
    try:
        folded = getattr(operator, f"__{_METHODS.get(name, name)}__")(left, right)
    except (ArithmeticError, TypeError, ValueError):
        return None
    return folded if is_literal(folded) else None


def _sequences(b: Builder, name: str, left: Any, right: Any) -> Any:
    """Joins tuples, and repeats a tuple or a list, as in `[0.0] * 8`."""
    if name == "add" and isinstance(left, tuple) and isinstance(right, tuple):
        return left + right
    if name == "add" and all(isinstance(x, Data) and isinstance(x.type, FixedType) for x in (left, right)):
        # On the host a Fixed may be a list, which would join, or an array, which would add.
        raise b.error(
            "`+` of two lists is ambiguous", "Write `[*a, *b]` to join them, or use vectors to add."
        )
    for items, times in ((left, right), (right, left)) if name == "mul" else ():
        times = constant(times) if isinstance(items, tuple) else times
        if type(times) is int and isinstance(items, tuple):
            return items * times
        if type(times) is int and isinstance(items, Data) and isinstance(items.type, FixedType):
            if times <= 0:
                return weak.make_fixed(b, [])
            repeated = FixedType(items.type.element, items.type.length * times)
            return items.part(repeated, partial(operator.mul, times))
    return NotImplemented


def _bools(b: Builder, name: str, left: Any, right: Any) -> Any:
    """Adds or multiplies bools. NumPy's sum is `or` and its product `and`, while Python's sum counts them.

    Bools from an array follow NumPy. Comparisons are counted, but give NumPy's answer where a bool is wanted.
    """
    if name == "mul" and is_bool(left) and is_bool(right):
        return primitive(b, "and", left, right, bools=True)
    truths = [value if is_bool(value) else getattr(value, "any_true", None) for value in (left, right)]
    if name != "add" or any(each is None for each in truths):
        return NotImplemented
    either = primitive(b, "or", *truths, bools=True)
    is_numpys = either.is_byte and is_bool(left) and is_bool(right)
    return either if is_numpys else replace(primitive(b, "add", left, right), any_true=either)


def _divide(b: Builder, name: str, left: ir.Value, right: ir.Value) -> ir.Value:
    if not left.type.is_float:
        if name != "fmod":
            return ir.op(name, left, right)
        floored = ir.op("mod", left, right)
        return ir.select(((left ^ right) < 0) & ir.op("ne", floored, 0), floored - right, floored)
    return from_library(b, maths.function(name, left.type.dtype), left, right, name=name)


def from_library(b: Builder, function: Callable[..., Any], *leaves: ir.Value, name: str = "") -> ir.Value:
    operands = [number(leaf) for leaf in leaves]
    result = gradients.by_library(
        b, name or function.__name__, operands, lambda: calls.call(b, function, operands, {})
    )
    return (
        result.leaf
        if is_of(result, NumberType) and not result.weak
        else convert(b, result, scalar_type(leaves[0].type), "the result").leaf
    )


def power(b: Builder, base: Any, exponent: Any, floats: bool = False) -> Data:
    def compute(x: ir.Value, y: ir.Value) -> ir.Value:
        known = ir.number_of(y)
        if x.type.is_float:
            if known in (0.5, -0.5, 1.5, -1.5):
                return _half_power(b, x, known)
            if known is None or known not in range(-4, 5):
                return b.op("pow", x, y)
            product = _multiplied(b, x, abs(int(known)))
            if known >= 0:
                return product
            # The reciprocal goes last for accuracy, unless the product overflowed on the way.
            inverse = b.op("div", 1, product)
            if known == -1:
                return inverse
            return ir.select(ir.op("eq", inverse, 0), _multiplied(b, b.op("div", 1, x), -int(known)), inverse)
        if known is not None and known >= 0:
            return _multiplied(b, x, int(known))
        message = "an integer cannot be raised to a negative power"
        if known is not None:
            raise b.error(message, "Make the base a float, as in `float(x) ** -1`.")
        if y.type.is_signed:
            b.check(y >= 0, ValueError, message)
        return from_library(b, integer_power, x, y)

    return componentwise(b, compute, (base, exponent), floats=floats)


def _half_power(b: Builder, x: ir.Value, exponent: float) -> ir.Value:
    """Uses a square root, which is far cheaper than `pow` but must be corrected at -0 and minus infinity."""
    size = ir.op("abs", x)
    root = b.op("sqrt", x if b.fast else ir.select((x < 0) & (size < math.inf), x, size))
    root = root if exponent > 0 else b.op("div", 1, root)
    return root if abs(exponent) < 1 else b.op("mul" if exponent > 0 else "div", root, size)


def _multiplied(b: Builder, x: ir.Value, times: int) -> ir.Value:
    if times < 2:
        return x if times else ir.const(x.type, 1)
    half = _multiplied(b, x, times // 2)
    square = b.op("mul", half, half)
    return b.op("mul", square, x) if times % 2 else square


def unary(b: Builder, name: str, value: Any) -> Any:
    """Translates the operator `neg`, `pos` or `invert`."""
    for special in () if is_literal(value) else (by_numpy, overload):
        if (result := special(b, name, value)) is not NotImplemented:
            return result
    if name == "invert":
        require_integers(b, "`~`", value)
        value = getattr(value, "any_true", None) or value
        if is_bool(value) or not is_literal(value):
            return primitive(b, "not", value, bools=True)
    value = operand(b, value)
    if is_literal(value):
        return getattr(operator, name)(value)
    return value if name == "pos" else primitive(b, "neg", _signed(value))


def compare(b: Builder, name: str, left: Any, right: Any) -> Any:
    """Translates the operator `eq`, `ne`, `lt`, `le`, `gt` or `ge`."""
    if is_literal(left) and is_literal(right):
        return getattr(operator, name)(left, right)
    for special in (by_numpy, overload):
        if (result := special(b, name, left, right)) is not NotImplemented:
            return result
    if name in ("eq", "ne") and struct_class(left):
        pairs = zip(left.leaves, convert(b, right, left.type, "the left side").leaves, strict=True)
        equal = reduce(operator.and_, (ir.op("eq", *pair) for pair in pairs))
        return number(equal if name == "eq" else ~equal)
    if name in ("gt", "ge"):
        name, left, right = "l" + name[1], right, left
    result = primitive(b, name, left, right, bools=name in ("eq", "ne"))
    for side, other, is_left in ((left, right, True), (right, left, False)):
        is_signed = isinstance(side, Data) and side.weak and is_number(side) and side.leaf.type.is_signed
        if is_signed and isinstance(other, Data) and other.leaf.type is ir.U64:
            # A weak integer takes the unsigned type, but if it is negative it is below all of that type.
            is_negative = convert(b, side, scalar_type(ir.I64), "an operand").leaf < 0
            holds = ir.const(ir.BOOL, name == "ne" or (name != "eq" and is_left))
            result = Data(result.type, tuple(ir.select(is_negative, holds, leaf) for leaf in result.leaves))
    return result


def truth(b: Builder, value: Any) -> ir.Value:
    if isinstance(value, Data) and is_number(value):
        return ir.cast(weak.tested_leaves(b, value)[0], ir.BOOL)
    if is_encoded(value):
        return convert(b, value, BOOL, "a condition").leaf
    if isinstance(value, ArrayView) and b.numpy_rules:
        from treadle.frontend.ndarrays import views

        message = (
            "The truth value of an array with more than one element is ambiguous. Use a.any() or a.all()"
        )
        return truth(b, views.only_element(b, value, ValueError, message))
    if isinstance(value, (Data, ArrayView, Restricted)):
        raise b.error(
            f"{shown(value)} is neither true nor false",
            "Test one number, or use `any(...)`, `all(...)` or `len(...)`.",
        )
    can_change = not (is_literal(value) or isinstance(value, (tuple, FunctionType)))
    return ir.const(ir.BOOL, b.captures.truth(value) if can_change else bool(value))
