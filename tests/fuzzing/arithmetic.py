"""The kernel language's numbers, computed by NumPy. Nothing here comes from Treadle.

A weak number, which is one that its author gave no width, carries its computation in 32 bits and its
computation in 64. Each use picks one, so this file needs no inference of widths such as the compiler's.
Literals stay Python's own numbers until they meet something else.
"""

import functools
import math
import operator
from fractions import Fraction

import numpy as np

from . import Discard

F32, F64, I32, I64, U32, U64, U8, BOOL = map(np.dtype, ("f4", "f8", "i4", "i8", "u4", "u8", "u1", "?"))
_LEAST_NORMAL = {np.float32: np.float32(2.0**-126), np.float64: np.float64(2.0**-1022)}


def _normal(bits):
    """A GPU may flush a subnormal number to zero, so a case that meets one is outside the promise."""
    if tiny := _LEAST_NORMAL.get(type(bits)):
        if bits and -tiny < bits < tiny:
            raise Discard("a subnormal number")
    elif type(bits) is np.ndarray:
        for component in bits:
            _normal(component)
    return bits


def _without_nan(bits):
    if bits.dtype.kind == "f" and np.isnan(bits).any():
        raise Discard("the bits of a NaN")
    return bits


class Typed:
    """A scalar or a vector. A vector may be a view of an array's element, so that its parts can be stored."""

    __slots__ = ("bits",)

    def __init__(self, bits):
        self.bits = _normal(bits)

    def __bool__(self):
        return bool(self.bits)

    def __index__(self):
        return operator.index(self.bits)


class Vector(Typed):
    __slots__ = ()

    def __getitem__(self, index):
        return typed(self.bits[index if isinstance(index, list) else operator.index(index)])

    def __setitem__(self, index, value):
        self.bits[index if isinstance(index, list) else operator.index(index)] = stored_as(
            value, self.bits.dtype
        )

    def __getattr__(self, letters):
        return self[_positions(letters)]

    def __setattr__(self, letters, value):
        if letters == "bits":
            super().__setattr__(letters, value)
        else:
            self[_positions(letters)] = value


def _positions(letters):
    if not set(letters) <= set("xyzw"):
        raise AttributeError(letters)
    positions = ["xyzw".index(letter) for letter in letters]
    return positions if len(positions) > 1 else positions[0]


def typed(bits):
    return Vector(bits) if bits.ndim else Typed(bits)


class Weak:
    """A number with no width, as computed for each kind of use.

    `narrow` is for a use as a 32-bit type, and `wide` for one as a 64-bit type. An integer that becomes an
    `f32` has `middle`, in which its integers have 64 bits and its floats 32. With `keeps_64`, the number
    comes from a 64-bit value and only `wide` is computed. With `saturates`, that value was a float.
    """

    __slots__ = ("keeps_64", "middle", "narrow", "saturates", "wide")

    def __init__(self, narrow, middle, wide, keeps_64=False, saturates=False):
        if keeps_64 and wide.dtype == F64:
            narrow = middle = wide.astype(F32)
        elif keeps_64:
            narrow, middle = (min(max(wide, -(2**31)), 2**31 - 1) if saturates else wide), wide
            narrow = np.int64(narrow).astype(I32)
        self.narrow, self.middle, self.wide = _normal(narrow), middle, _normal(wide)
        self.keeps_64, self.saturates = keeps_64, saturates

    @property
    def bits(self):
        """What an unannotated result holds."""
        return self.wide if self.keeps_64 else self.narrow

    def __bool__(self):
        return bool(self != 0)

    def __index__(self):
        return operator.index(_agreed(self.bits, self.wide))


def _agreed(narrow, wide):
    """A comparison or an index of weak numbers alone may be computed in either width."""
    if narrow != wide:
        raise Discard("a comparison or an index that depends on the width")
    return narrow


def is_literal(value):
    return type(value) in (int, float)


def weak(literal):
    if isinstance(literal, float):
        return Weak(np.float32(literal), np.float32(literal), np.float64(literal))
    wide = np.int64(literal)
    return Weak(np.int32(literal), wide, wide) if _fits_32(literal) else Weak(None, None, wide, keeps_64=True)


def _fits_32(literal):
    return type(literal) is float or -(2**31) <= literal < 2**31


def number(value):
    """A Python bool or a NumPy scalar is typed, and any other Python number is weak."""
    if isinstance(value, (Typed, Weak)):
        return value
    return weak(value) if is_literal(value) else typed(np.asarray(value)[()])


def is_float(value):
    return number(value).bits.dtype.kind == "f"


def _converted(bits, dtype):
    """A float becomes an integer by truncating and saturating, and NaN gives 0."""
    if bits.dtype == dtype:
        return bits
    if bits.dtype.kind != "f" or dtype.kind in "fb":
        return _normal(bits.astype(dtype))
    if bits.ndim:
        return np.array([_converted(component, dtype) for component in bits])
    limits = np.iinfo(dtype)
    return dtype.type(0 if np.isnan(bits) else int(min(max(float(bits), limits.min), limits.max)))


def bits_as(value, dtype):
    """What a use as `dtype` sees: 64 bits reach a weak number's sources, and so does becoming a float."""
    if is_literal(value) and (dtype.kind == "f" or type(value) is int):
        return _normal(dtype.type(value))
    value = number(value)
    if isinstance(value, Typed) or (value.keeps_64 and is_float(value)):
        return _converted(value.bits, dtype)
    if value.saturates and dtype == U32:
        # A cast to `u32` has room for larger numbers than an `i32` has, and wraps the negative ones.
        return np.int64(min(max(value.wide, -(2**31)), 2**32 - 1)).astype(U32)
    return _converted(
        value.wide if dtype.itemsize == 8 else value.middle if dtype == F32 else value.narrow, dtype
    )


def stored_as(value, dtype):
    """As `bits_as`, where there is no cast."""
    if dtype.kind != "f" and is_float(value):
        raise TypeError("storing a float in an integer needs a cast")
    return bits_as(value, dtype)


@functools.cache
def _common_type(a, b):
    a, b = sorted((a, b), key=lambda dtype: (dtype.kind == "f", dtype.itemsize))
    if b.kind == "f" or a.kind in ("b", b.kind) or (b.kind == "i" and a.itemsize < b.itemsize):
        return b
    raise TypeError(f"mixing {a} and {b} needs a cast")


def apply(function, *values, makes_float=False, compares=False, wraps=False):
    """Applies a function of NumPy values to the operands, in their common type.

    After a function that `wraps`, a 64-bit weak integer no longer saturates when it is used in 32 bits.
    """
    dtype, has_weak_float = None, makes_float
    has_weak = keeps_64 = saturates = False
    for value in values:
        if is_literal(value):
            has_weak = True
            has_weak_float |= type(value) is float
            keeps_64 |= not _fits_32(value)
        elif type(value) is Weak:
            has_weak = True
            has_weak_float |= value.wide.dtype == F64
            keeps_64 |= value.keeps_64
            saturates |= value.saturates
        else:
            own = number(value).bits.dtype
            dtype = own if dtype is None else _common_type(dtype, own)
    if dtype is not None and has_weak_float and dtype.kind != "f":
        # The float that is made of 32-bit integers is weak, though they are typed.
        dtype = F64 if dtype.itemsize == 8 else None
    if compares and has_weak and dtype == U64:
        # As in NumPy and in Python, a negative integer is less than every unsigned one.
        return number(function(*[x if is_literal(x) else int(_fullest(x)) for x in values]))
    if dtype is not None and not (has_weak and dtype == BOOL):
        return typed(function(*[bits_as(value, dtype) for value in values]))
    wide = function(*[bits_as(value, F64 if has_weak_float else I64) for value in values])
    narrow = wide if keeps_64 else function(*[bits_as(x, F32 if has_weak_float else I32) for x in values])
    if compares:
        return Typed(_agreed(narrow, wide))
    middle = narrow if has_weak_float or keeps_64 else function(*map(_middle, values))
    return Weak(narrow, middle, wide, keeps_64, saturates and not wraps)


def _fullest(value):
    return value.wide if type(value) is Weak else number(value).bits


def _middle(integer):
    return integer.middle if type(integer) is Weak else bits_as(integer, I64)


def lifted(function, **options):
    return lambda *values: apply(function, *values, **options)


def promoted(value, like):
    """The value in the type that it has in common with `like`."""
    return apply(lambda a, _: a, value, like)


def widthless(value):
    """A typed 32-bit integer as a part of a weak computation."""
    return Weak(bits_as(value, I32), bits_as(value, I64), bits_as(value, I64))


def _keeping_weakness(function, wraps):
    """A weak number that is shifted by, or raised to, a typed 32-bit integer stays weak."""

    def compute(a, b):
        if not isinstance(a, Typed) and isinstance(b, Typed) and b.bits.dtype == I32:
            b = widthless(b)
        return apply(function, a, b, wraps=wraps)

    return compute


def _floor_divide(a, b):
    _normal(a % b)
    return a // b


def _power(base, exponent):
    if base.dtype.kind == "f":
        raise TypeError("a power of floats is a maths function, whose last bits are Treadle's own")
    return np.power(base, exponent)


def _define_operators():
    binary = {name: lifted(getattr(operator, name)) for name in ("add", "sub", "mod")}
    binary |= {
        name: lifted(getattr(operator, f"__{name}__"), wraps=True) for name in ("mul", "and", "or", "xor")
    }
    binary["truediv"] = lifted(operator.truediv, makes_float=True)
    binary["floordiv"] = lifted(_floor_divide)
    for name, function in {"lshift": operator.lshift, "rshift": operator.rshift, "pow": _power}.items():
        binary[name] = _keeping_weakness(function, wraps=name != "rshift")
    for cls in (Typed, Weak):
        for name, function in binary.items():
            setattr(cls, f"__{name}__", function)
            setattr(cls, f"__r{name}__", lambda a, b, function=function: function(b, a))
        for name in ("lt", "le", "gt", "ge", "eq", "ne"):
            setattr(cls, f"__{name}__", lifted(getattr(operator, name), compares=True))
        for name in ("neg", "abs", "invert"):
            setattr(cls, f"__{name}__", lifted(getattr(operator, name)))


_define_operators()


def _componentwise(function):
    def compute(*operands):
        arrays = np.broadcast_arrays(*operands)
        results = [function(*row) for row in zip(*(array.flat for array in arrays), strict=True)]
        return np.array(results, arrays[0].dtype).reshape(arrays[0].shape)[()]

    return lifted(compute)


def _fma(a, b, c):
    if not all(map(np.isfinite, (a, b))):
        return a * b + c
    if not np.isfinite(c):
        return c
    exact = Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c))
    if exact == 0:
        return a * b + c
    unit = Fraction(2) ** (abs(exact.numerator).bit_length() - exact.denominator.bit_length())
    unit = max(unit / 2 ** np.finfo(a.dtype).nmant, Fraction(float(np.finfo(a.dtype).smallest_subnormal)))
    rounded = round(exact / unit) * unit
    size = math.inf if abs(rounded) >= 2**1024 else float(abs(rounded))
    return a.dtype.type(size if exact > 0 else -size)


def _has_64_bits(value):
    return value.keeps_64 if isinstance(value, Weak) else value.bits.dtype.itemsize == 8


def to_int(value):
    if is_literal(value):
        return int(value)
    value = number(value)
    if isinstance(value, Weak) and not is_float(value):
        return value
    keeps_64 = _has_64_bits(value)
    middle = _converted(value.bits, I64)
    if middle != bits_as(value, I64):
        # A weak float is rounded once, from its 64 bits if anything else needs those, and else from its 32.
        raise Discard("rounding a weak float whose two widths give different integers")
    return Weak(bits_as(value, I32), middle, bits_as(value, I64), keeps_64, keeps_64 and is_float(value))


def to_float(value):
    if is_literal(value):
        return float(value)
    return Weak(bits_as(value, F32), bits_as(value, F32), bits_as(value, F64), _has_64_bits(number(value)))


def rounding(function):
    """Python's rounding functions give an integer, which for a typed `f64` is a typed `i64`."""

    def compute(value):
        whole = apply(function, value)
        if not abs(whole.bits) < 2.0**63:
            # Used as a float, such a number keeps its value and does not saturate.
            raise Discard("rounding a float that no integer holds")
        return Typed(bits_as(whole, I64)) if type(whole) is Typed and _has_64_bits(whole) else to_int(whole)

    return compute


def bitcast(value, type):
    return typed(_without_nan(value.bits).view(type.dtype))


minimum = lifted(lambda a, b: np.where((b < a) | (b != b), b, a)[()])
maximum = lifted(lambda a, b: np.where((b > a) | (b != b), b, a)[()])
sqrt = lifted(np.sqrt, makes_float=True)
copysign = lifted(lambda a, b: np.copysign(a, _without_nan(b)))
popcount = _componentwise(lambda x: (int(x) % 256**x.itemsize).bit_count())
fma = _componentwise(_fma)


class Type:
    """A scalar or vector type. Calling it casts."""

    def __init__(self, dtype, *shape):
        self.dtype, self.shape = np.dtype(dtype), shape

    def __call__(self, *parts):
        if self.dtype == U8:
            return Typed(bits_as(*parts, U8).astype(I32))
        if not self.shape:
            return Typed(bits_as(*parts, self.dtype))
        components = [component for part in parts for component in np.ravel(bits_as(part, self.dtype))]
        return Vector(np.full(self.shape, components, self.dtype))
