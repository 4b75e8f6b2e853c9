"""Every pure operation, declared once with its signature and its reference meaning.

All are total: none traps or touches memory, so any may be moved, repeated or dropped.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.ir.types import BOOL, BY_DTYPE, I32, QUAD, U8, U32, Number, ScalarType


class Primitive(NamedTuple):
    arity: int
    """0 for any number of operands."""
    kinds: str
    """The NumPy kinds that the operands may have."""
    meaning: Callable[..., Any] | None
    """A function of NumPy scalars. It is None for the `MATHS`, which are defined in other primitives."""
    compares: bool = False
    converts: bool = False
    """Whether its author chooses the result's type. `meaning` and `domain` then take that type last."""
    machine: bool = False
    """Whether only legalisation and the back ends make it."""
    domain: Callable[..., Any] | None = None
    """If there is one, the result is unspecified for operands of which it does not hold."""


def _unsigned(value: Any) -> int:
    return int(value) % (1 << 8 * int(value.itemsize))


def _min(a: Any, b: Any) -> Any:
    return b if b < a or b != b else a


def _max(a: Any, b: Any) -> Any:
    return b if b > a or b != b else a


def _quot(a: Any, b: Any) -> int:
    return abs(int(a)) // abs(int(b)) * (1 if (a < 0) == (b < 0) else -1) if b else 0


def _has_quotient(a: Any, b: Any) -> bool:
    """Drivers differ on negative operands."""
    return bool(a >= 0 and b > 0)


def _is_short_shift(a: Any, b: Any) -> bool:
    return 0 <= int(b) < 8 * int(a.itemsize)


def _fma(a: Any, b: Any, c: Any) -> Any:
    from fractions import Fraction

    if not (np.isfinite(a) and np.isfinite(b) and a and b):
        # The product is zero, infinite or NaN, and so needs no rounding.
        return a * b + c
    if not np.isfinite(c):
        return c
    exact = Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c))
    # The denominator is a power of two, so the lengths give the exponent. Rounding to a binary64 first would
    # round an f32 twice.
    limits = np.finfo(a.dtype)
    exponent = (
        max(exact.numerator.bit_length() - exact.denominator.bit_length(), limits.minexp) - limits.nmant
    )
    size = np.ldexp(a.dtype.type(round(abs(exact) / Fraction(2) ** exponent)), exponent)
    return -size if exact < 0 else size


def _cast(a: Any, type: ScalarType) -> Number:
    return cast_number(a.item(), BY_DTYPE[a.dtype], type)


def _holds_truncation(a: Any, type: ScalarType) -> bool:
    return type.lowest - 1 < float(a) < type.highest + 1


MATHS = {
    **dict.fromkeys(["exp", "expm1", "log", "log1p", "log2", "log10", "erf"], 1),
    **dict.fromkeys(["sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"], 1),
    **dict.fromkeys(["atan2", "hypot", "pow"], 2),
}
"""The functions that `treadle.lang.maths` defines, with their arities."""

PRIMITIVES: dict[str, Primitive] = {
    "add": Primitive(2, "iuf", np.add),
    "sub": Primitive(2, "iuf", np.subtract),
    "mul": Primitive(2, "iuf", np.multiply),
    "div": Primitive(2, "f", np.divide),
    "floordiv": Primitive(2, "iu", np.floor_divide),
    "mod": Primitive(2, "iu", np.remainder),
    "neg": Primitive(1, "iuf", np.negative),
    "abs": Primitive(1, "iuf", np.absolute),
    "min": Primitive(2, "iuf", _min),
    "max": Primitive(2, "iuf", _max),
    "and": Primitive(2, "iub", np.bitwise_and),
    "or": Primitive(2, "iub", np.bitwise_or),
    "xor": Primitive(2, "iub", np.bitwise_xor),
    "not": Primitive(1, "iub", np.invert),
    "shl": Primitive(2, "iu", lambda a, b: int(a) << min(_unsigned(b), 64)),
    "shr": Primitive(2, "iu", lambda a, b: int(a) >> min(_unsigned(b), 64)),
    "popcount": Primitive(1, "iu", lambda a: _unsigned(a).bit_count()),
    "clz": Primitive(1, "iu", lambda a: 8 * a.itemsize - _unsigned(a).bit_length()),
    "eq": Primitive(2, "iufb", np.equal, compares=True),
    "ne": Primitive(2, "iufb", np.not_equal, compares=True),
    "lt": Primitive(2, "iuf", np.less, compares=True),
    "le": Primitive(2, "iuf", np.less_equal, compares=True),
    "sqrt": Primitive(1, "f", np.sqrt),
    "fma": Primitive(3, "f", _fma),
    "floor": Primitive(1, "f", np.floor),
    "ceil": Primitive(1, "f", np.ceil),
    "trunc": Primitive(1, "f", np.trunc),
    "rint": Primitive(1, "f", np.rint),
    "select": Primitive(3, "iufbV", lambda condition, if_true, if_false: if_true if condition else if_false),
    "pick": Primitive(
        0,
        "iufb",
        lambda index, *choices: choices[index],
        domain=lambda index, *choices: 0 <= index < len(choices),
    ),
    # Integers wrap; a float truncates and saturates, and NaN gives 0; to bool is `!= 0`.
    "cast": Primitive(1, "iufb", _cast, converts=True),
    "bitcast": Primitive(1, "iuf", lambda a, type: a.view(type.dtype), converts=True),
    **{name: Primitive(arity, "f", None) for name, arity in MATHS.items()},
    # Division that truncates, and its remainder.
    "quot": Primitive(2, "iu", _quot, machine=True, domain=_has_quotient),
    "rem": Primitive(2, "iu", lambda a, b: int(a) - int(b) * _quot(a, b), machine=True, domain=_has_quotient),
    # The right shift is arithmetic for a signed type.
    "lsh": Primitive(2, "iu", lambda a, b: int(a) << (int(b) & 63), machine=True, domain=_is_short_shift),
    "rsh": Primitive(2, "iu", lambda a, b: int(a) >> (int(b) & 63), machine=True, domain=_is_short_shift),
    "convert": Primitive(1, "f", _cast, converts=True, machine=True, domain=_holds_truncation),
    # A lane is chosen by a constant from 0 to 3.
    "quad": Primitive(4, "u", lambda *words: np.array(words).view(QUAD.dtype)[0], machine=True),
    "lane": Primitive(2, "Vi", lambda quad, lane: np.frombuffer(quad, U32.dtype)[lane], machine=True),
}

_CHOOSERS = {"select": BOOL, "pick": I32}
"""The type of the first operand, for the primitives that choose among the others."""


def is_well_typed(name: str, result: ScalarType, operands: Sequence[ScalarType]) -> bool:
    """Whether a primitive takes operands of these types, and can give that result."""
    primitive, chooser = PRIMITIVES[name], _CHOOSERS.get(name)
    if name == "lane":
        return (result, *operands) == (U32, QUAD, I32)
    if name == "quad":
        return (result, *operands) == (QUAD, U32, U32, U32, U32)
    alike = set(operands[1:] if chooser else operands)
    if len(alike) != 1 or primitive.arity not in (0, len(operands)) or chooser not in (None, operands[0]):
        return False
    (source,) = alike
    if source.dtype.kind not in primitive.kinds or U8 in (source, result):
        return False
    if name == "bitcast":
        return result.size == source.size
    if primitive.converts:
        return result.is_int if name == "convert" else result is not QUAD
    return result is (BOOL if primitive.compares else source)


def cast_number(number: Number, source: ScalarType, target: ScalarType) -> Number:
    if target is BOOL:
        return bool(number)
    if target.is_float:
        with np.errstate(over="ignore"):
            return float(np.array(number, source.dtype).astype(target.dtype))
    if not source.is_float:
        return target.wrap(int(number))
    return 0 if math.isnan(number) else int(min(max(number, target.lowest), target.highest))


def apply(name: str, result: ScalarType, operands: Sequence[Any]) -> Any:
    """The meaning of any primitive but the `MATHS`, from NumPy scalars to one. NumPy may warn of overflow."""
    primitive = PRIMITIVES[name]
    assert primitive.meaning, name
    value = primitive.meaning(*operands, result) if primitive.converts else primitive.meaning(*operands)
    if isinstance(value, np.generic) and value.dtype == result.dtype:
        return value
    return result.dtype.type(result.wrap(int(value)) if result.is_int else value)


def is_specified(name: str, result: ScalarType, operands: Sequence[Any]) -> bool:
    primitive = PRIMITIVES[name]
    if primitive.domain is None:
        return True
    return bool(primitive.domain(*operands, result) if primitive.converts else primitive.domain(*operands))


def fold(name: str, result: ScalarType, source: ScalarType, numbers: list[Number]) -> Number | None:
    """The result of an operation on constants of type `source`, or None if it is not folded."""
    if name in MATHS or name in _CHOOSERS or result is QUAD:
        return None
    with np.errstate(all="ignore"):
        value: Number = apply(name, result, [source.dtype.type(number) for number in numbers]).item()
    # A Python float cannot hold every NaN of f32.
    return None if name == "bitcast" and value != value else value
