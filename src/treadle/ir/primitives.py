"""Every pure operation, declared once with its signature and its reference meaning.

All are total: none traps or touches memory, so any may be moved, repeated or dropped.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from treadle.ir.types import BOOL, Number, ScalarType


class Primitive(NamedTuple):
    arity: int
    """0 for any number of operands."""
    kinds: str
    """The NumPy kinds that the operands may have."""
    meaning: Callable[..., Any] | None
    """A function of NumPy scalars, or None where the operation is never folded."""
    compares: bool = False
    machine: bool = False
    """Made only by legalisation. Its result is unspecified outside the domain in its comment."""


def _unsigned(value: Any) -> int:
    return int(value) % (1 << 8 * int(value.itemsize))


def _min(a: Any, b: Any) -> Any:
    return b if b < a or b != b else a


def _max(a: Any, b: Any) -> Any:
    return b if b > a or b != b else a


def _quot(a: Any, b: Any) -> int:
    return abs(int(a)) // abs(int(b)) * (1 if (a < 0) == (b < 0) else -1) if b else 0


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
    "fma": Primitive(3, "f", None),
    "floor": Primitive(1, "f", np.floor),
    "ceil": Primitive(1, "f", np.ceil),
    "trunc": Primitive(1, "f", np.trunc),
    "rint": Primitive(1, "f", np.rint),
    # select(condition, if_true, if_false), and pick(index, *choices) with an i32 index in range.
    "select": Primitive(3, "iufbV", None),
    "pick": Primitive(0, "iufb", None),
    # Integers wrap; a float truncates and saturates, and NaN gives 0; to bool is `!= 0`.
    "cast": Primitive(1, "iufb", None),
    "bitcast": Primitive(1, "iuf", None),
    **{name: Primitive(arity, "f", None) for name, arity in MATHS.items()},
    # Truncating division by anything but 0 and -1. `rem` is only given operands that are not negative.
    "quot": Primitive(2, "iu", _quot, machine=True),
    "rem": Primitive(2, "iu", lambda a, b: int(a) - int(b) * _quot(a, b), machine=True),
    # Shifts by less than the width. The right shift is arithmetic for a signed type.
    "lsh": Primitive(2, "iu", lambda a, b: int(a) << (int(b) & 63), machine=True),
    "rsh": Primitive(2, "iu", lambda a, b: int(a) >> (int(b) & 63), machine=True),
    # A float to an integer type that holds its truncation.
    "convert": Primitive(1, "f", None, machine=True),
    # quad(four u32), and lane(quad, constant 0 to 3).
    "quad": Primitive(4, "u", None, machine=True),
    "lane": Primitive(2, "Vi", None, machine=True),
}


def cast_number(number: Number, source: ScalarType, target: ScalarType) -> Number:
    if target is BOOL:
        return bool(number)
    if target.is_float:
        with np.errstate(over="ignore"):
            return float(np.array(number, source.dtype).astype(target.dtype))
    if not source.is_float:
        return target.wrap(int(number))
    return 0 if math.isnan(number) else int(min(max(number, target.lowest), target.highest))


def fold(name: str, result: ScalarType, source: ScalarType, numbers: list[Number]) -> Number | None:
    """The result of an operation on constants of type `source`, or None if it is not folded."""
    if name in ("cast", "convert"):
        return cast_number(numbers[0], source, result)
    if name == "bitcast":
        bits: Number = np.array(numbers[0], source.dtype).view(result.dtype).item()
        # A Python float cannot hold every NaN of f32.
        return bits if bits == bits else None
    meaning = PRIMITIVES[name].meaning
    if meaning is None:
        return None
    with np.errstate(all="ignore"):
        value = meaning(*map(source.dtype.type, numbers))
    return result.wrap(int(value)) if result.is_int else float(value) if result.is_float else bool(value)
