"""Translates the functions on numbers from the builtins, `math`, NumPy and Treadle."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from treadle import ir
from treadle.frontend import calls, expressions, gradients, host
from treadle.frontend.builder import Builder
from treadle.frontend.captures import MISSING
from treadle.frontend.conversions import Kind, convert, items_of, materialise, scalar_of, with_scalar
from treadle.frontend.originals import math, np, operator
from treadle.frontend.registry import intrinsic
from treadle.frontend.scalars import arithmetic, casts, weak
from treadle.frontend.scalars.arithmetic import binary, componentwise, operand, primitive
from treadle.frontend.values import Data, Leaves, constant, is_float, is_literal, is_number, number, shown
from treadle.ir.primitives import MATHS
from treadle.lang import intrinsics, maths
from treadle.lang.maths import derived
from treadle.lang.maths.power import cube_root
from treadle.lang.types import ShapedType, scalar_type


def _folded(function: Callable[..., Any], *values: Any) -> Any:
    """Evaluates a function of literals with Python's precision. Gives None if that is not possible."""
    try:
        return function(*values) if all(map(is_literal, values)) else None
    except (ValueError, OverflowError):
        return None


def real(b: Builder, name: str, *values: Any) -> Any:
    """Translates `sqrt`, or one of the IR's maths functions."""
    folded = _folded(getattr(math, name), *values)
    if folded is not None:
        return folded
    if name == "pow":
        return arithmetic.power(b, values[0], values[1], floats=True)
    if name == "hypot" and len(values) > 2:
        return real(b, name, real(b, name, *values[:-1]), values[-1])
    return primitive(b, name, *values, floats=True)


def _register(arity: int, compute: Callable[..., Any], name: str, *functions: Any) -> None:
    """Translates a call of any of the functions, with one or two arguments, as `compute(b, name, ...)`."""
    if arity == 1:
        intrinsic(*functions)(lambda b, x, /: compute(b, name, x))
    else:
        intrinsic(*functions)(lambda b, x, y, /: compute(b, name, x, y))


for _name, _arity in {**MATHS, "sqrt": 1}.items():
    _register(_arity, real, _name, *(getattr(home, _name) for home in (math, np) if hasattr(home, _name)))
intrinsic(math.hypot, np.hypot)(lambda b, x, y, /, *rest: real(b, "hypot", x, y, *rest))
intrinsic(intrinsics.sqrt)(lambda b, x: real(b, "sqrt", x))
intrinsic(np.float_power)(
    lambda b, x, y, /: real(b, "pow", convert(b, x, scalar_type(ir.F64), "the base"), y)
)
intrinsic(math.pow)(lambda b, x, y, /: real(b, "pow", x, arithmetic.as_exponent(b, x, y)))


@intrinsic(math.log)
def _log(b: Builder, x: Any, base: Any = None, /) -> Any:
    return real(b, "log", x) if base is None else binary(b, "div", real(b, "log", x), real(b, "log", base))


def rounded(b: Builder, name: str, value: Any) -> Any:
    """Rounds as NumPy does, which keeps the type."""
    value = operand(b, value)
    if is_literal(value):
        return float(getattr(np, name)(value)) if is_float(value) else value
    return primitive(b, name, value) if is_float(value) else value


def _to_integer(b: Builder, name: str, value: Any) -> Any:
    """Rounds as Python does, which gives an integer."""
    whole = rounded(b, name, value)
    if is_literal(whole) and math.isfinite(whole):
        return int(whole)
    return casts.from_whole(b, whole) if is_float(whole) else whole


for _name in ("floor", "ceil", "trunc"):
    _register(1, _to_integer, _name, getattr(math, _name))
    _register(1, rounded, _name, getattr(np, _name))
_register(1, rounded, "rint", np.rint)


@intrinsic(np.round, np.around)
def _round_to(b: Builder, x: Any, /, decimals: Any = 0) -> Any:
    places = constant(decimals)
    if not isinstance(places, int) or abs(places) > 30 or (places < 0 and not is_float(x)):
        raise b.error(
            "the digits to round to must be a small constant, and not negative for an integer",
            "Scale the number yourself, as in `round(x * scale) / scale`.",
        )
    if places == 0 or not is_float(x):
        return rounded(b, "rint", x)
    there, back = ("mul", "div") if places > 0 else ("div", "mul")
    scale = 10.0 ** abs(places)
    return binary(b, back, rounded(b, "rint", binary(b, there, x, scale)), scale)


@intrinsic(round)
def _round(b: Builder, x: Any, /, ndigits: Any = None) -> Any:
    if is_literal(x) and type(ndigits) is int:
        return round(x, ndigits)
    return _to_integer(b, "rint", x) if ndigits is None else _round_to(b, x, ndigits)


@intrinsic(abs, np.abs)
def _abs(b: Builder, x: Any, /) -> Any:
    for special in () if is_literal(x) else (arithmetic.by_numpy, arithmetic.overload):
        if (result := special(b, "abs", x)) is not NotImplemented:
            return result
    return abs(x) if is_literal(x) else x if arithmetic.is_bool(x) else primitive(b, "abs", x)


@intrinsic(math.fabs, np.fabs)
def _fabs(b: Builder, x: Any, /) -> Any:
    return float(abs(x)) if is_literal(x) else primitive(b, "abs", x, floats=True)


def _extreme(b: Builder, name: str, x: Any, y: Any) -> Any:
    if is_literal(x) and is_literal(y):
        chosen = y if y != y or (y < x if name == "min" else y > x) else x
        return float(chosen) if is_float(x) or is_float(y) else chosen
    if (result := arithmetic.by_numpy(b, name, x, y)) is not NotImplemented:
        return result
    logical = "and" if name == "min" else "or"
    return componentwise(
        b, lambda p, q: b.op(logical if p.type is ir.BOOL else name, p, q), (x, y), bools=True
    )


def _register_extreme(name: str, builtin: Any, pairwise: Any, *whole: Any) -> None:
    def of_many(b: Builder, first: Any, /, *rest: Any) -> Any:
        items = (first, *rest) if rest else _numbers(b, first)
        if not items:
            raise b.error(f"`{name}` of nothing has no value", "Give it one or more numbers.")
        return reduce(lambda x, y: _extreme(b, name, x, y), items)

    intrinsic(builtin)(of_many)
    _register(2, _extreme, name, pairwise)
    intrinsic(*whole)(lambda b, items, /: of_many(b, tuple(_flattened(b, items))))


BY_NAME: dict[str, Callable[..., Any]] = {
    "abs": _abs,
    "min": lambda b, x, y: _extreme(b, "min", x, y),
    "max": lambda b, x, y: _extreme(b, "max", x, y),
}
"""The functions that `arithmetic.by_numpy` treats as operators."""
_register_extreme("min", min, np.minimum, np.min, np.amin)
_register_extreme("max", max, np.maximum, np.max, np.amax)


def _numbers(b: Builder, value: Any) -> list[Any]:
    """The items of a tuple or a `Fixed`, or all the components of a vector or matrix."""
    is_shaped = isinstance(value, Data) and isinstance(value.type, ShapedType)
    return _flattened(b, value) if is_shaped else list(items_of(b, value))


def _flattened(b: Builder, value: Any) -> list[Any]:
    """Every number in a value, at any depth, as NumPy's reductions take them."""
    return [value] if is_number(value) else [x for item in items_of(b, value) for x in _flattened(b, item)]


@intrinsic(sum)
def _sum(b: Builder, items: Any, /, start: Any = 0) -> Any:
    return reduce(partial(binary, b, "add"), items_of(b, items), start)


intrinsic(np.sum)(lambda b, items, /: _sum(b, tuple(_flattened(b, items))))


def _truths(b: Builder, items: Any) -> list[ir.Value]:
    return [arithmetic.truth(b, item) for item in _numbers(b, items)]


def _any(b: Builder, items: Any, /) -> Data:
    return number(reduce(operator.or_, _truths(b, items), ir.FALSE))


def _all(b: Builder, items: Any, /) -> Data:
    return number(reduce(operator.and_, _truths(b, items), ir.TRUE))


intrinsic(any)(_any)
intrinsic(all)(_all)
intrinsic(np.any)(lambda b, items, /: _any(b, tuple(_flattened(b, items))))
intrinsic(np.all)(lambda b, items, /: _all(b, tuple(_flattened(b, items))))
intrinsic(divmod)(lambda b, x, y, /: (binary(b, "floordiv", x, y), binary(b, "mod", x, y)))
intrinsic(math.fmod)(lambda b, x, y, /: binary(b, "fmod", binary(b, "mul", x, 1.0), y))
intrinsic(math.exp2, np.exp2)(lambda b, x, /: real(b, "pow", 2.0, x))
intrinsic(math.cbrt, np.cbrt)(lambda b, x, /: _cube_root(b, x))
intrinsic(np.square)(lambda b, x, /: binary(b, "mul", x, operand(b, x) if arithmetic.is_bool(x) else x))
intrinsic(math.radians, np.radians, np.deg2rad)(lambda b, x, /: binary(b, "mul", x, math.pi / 180))
intrinsic(math.degrees, np.degrees, np.rad2deg)(lambda b, x, /: binary(b, "mul", x, 180 / math.pi))


_register(2, binary, "add", operator.add, np.add)
_register(2, binary, "sub", operator.sub, np.subtract)
_register(2, binary, "mul", operator.mul, np.multiply)
_register(2, binary, "div", operator.truediv, np.divide)
_register(2, binary, "floordiv", operator.floordiv, np.floor_divide)
_register(2, binary, "mod", operator.mod, np.mod)
_register(2, binary, "fmod", np.fmod)
_register(2, binary, "shl", operator.lshift, np.left_shift)
_register(2, binary, "shr", operator.rshift, np.right_shift)
_register(2, binary, "pow", operator.pow, np.power, pow)
_register(2, binary, "and", operator.and_, np.bitwise_and)
_register(2, binary, "or", operator.or_, np.bitwise_or)
_register(2, binary, "xor", operator.xor, np.bitwise_xor)
_register(1, arithmetic.unary, "neg", operator.neg, np.negative)
_register(1, arithmetic.unary, "pos", operator.pos, np.positive, np.conjugate)
_register(1, arithmetic.unary, "invert", operator.invert, np.invert)
for _name, _ufunc in zip(
    ("eq", "ne", "lt", "le", "gt", "ge"),
    (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal),
    strict=True,
):
    _register(2, arithmetic.compare, _name, getattr(operator, _name), _ufunc)


def _derived(function: Any, definition: Any, b: Builder, /, *values: Any) -> Any:
    """Translates a function that the kernel language defines in terms of the others."""
    folded = None if isinstance(function, np.ufunc) else _folded(function, *values)
    if folded is not None:
        return folded
    is_real = function in derived.OF_FLOATS
    return componentwise(
        b,
        partial(arithmetic.from_library, b, definition),
        values,
        floats=is_real,
        tests=function is np.signbit,
    )


for _function, _definition in derived.DEFINITIONS.items():
    intrinsic(_function)(partial(_derived, _function, _definition))


def _special(name: str, b: Builder, value: Any, /) -> Any:
    def compute(x: ir.Value) -> ir.Value:
        return arithmetic.from_library(b, maths.function(name, x.type.dtype), x, name=name)

    folded = _folded(getattr(math, name), value)
    return componentwise(b, compute, [value], floats=True) if folded is None else folded


for _name in ("erfc", "gamma", "lgamma"):
    intrinsic(getattr(math, _name))(partial(_special, _name))


def _logical(b: Builder, name: str, *values: Any) -> Any:
    return primitive(b, name, *(arithmetic.compare(b, "ne", value, 0) for value in values), bools=True)


def _limits(b: Builder, name: str, type: Any) -> Any:
    described = host.as_type(b, type)
    try:
        return getattr(np, name)(described.dtype)
    except ValueError:
        remedy = "Use `np.finfo` for a float type, and `np.iinfo` for an integer type."
        raise b.error(f"`{name}` cannot describe {described}", remedy) from None


for _name in ("and", "or", "xor", "not"):
    _register(1 if _name == "not" else 2, _logical, _name, getattr(np, f"logical_{_name}"))
_register(1, _limits, "finfo", np.finfo)
_register(1, _limits, "iinfo", np.iinfo)


@intrinsic(np.where)
def _where(b: Builder, test: Any, x: Any, y: Any, /) -> Any:
    if is_number(test):
        return expressions.choose(b, arithmetic.truth(b, test), lambda: x, lambda: y)
    tests = _truths(b, operand(b, test, keep_bool=True))
    sides = [componentwise(b, lambda *pair, side=side: pair[side], (x, y), bools=True) for side in (0, 1)]
    kind = Kind(with_scalar(test.type, sides[0].leaf.type), sides[0].weak)

    def make(wide: bool) -> Leaves:
        columns = [weak.leaves_of(b, side, kind, wide, "an argument of `where`") for side in sides]
        return tuple(ir.select(*row) for row in zip(tests, *columns, strict=True))

    return weak.derived(b, kind, sides, make)


def _bits(x: ir.Value) -> ir.Value:
    return ir.bitcast(x, x.type.unsigned)


def _magnitude(x: ir.Value) -> ir.Value:
    return _bits(x) & x.type.signed.highest


_AGAINST_INFINITY: dict[str, Callable[..., ir.Value]] = {
    "isnan": operator.gt,
    "isinf": partial(ir.op, "eq"),
    "isfinite": operator.lt,
}


def _classify(b: Builder, name: str, x: Any) -> Any:
    """Compares a float's bits with those of infinity, since shader compilers assume that there is no NaN."""

    def test(y: ir.Value) -> ir.Value:
        return _AGAINST_INFINITY[name](_magnitude(y), _bits(ir.const(y.type, math.inf)))

    folded = _folded(getattr(math, name), x)
    return componentwise(b, test, (x,), floats=True, tests=True) if folded is None else folded


for _name in _AGAINST_INFINITY:
    _register(1, _classify, _name, getattr(math, _name), getattr(np, _name))


def _cube_root(b: Builder, x: Any) -> Any:
    if b.is_differentiated:
        return componentwise(b, partial(arithmetic.from_library, b, cube_root), [x], floats=True)
    return calls.call(b, cube_root, [x], {})


@intrinsic(math.copysign, np.copysign)
def _copysign(b: Builder, x: Any, y: Any, /) -> Any:
    def compute(size: ir.Value, sign: ir.Value) -> ir.Value:
        if b.is_differentiated:
            return ir.select(ir.bitcast(sign, sign.type.signed) < 0, -ir.op("abs", size), ir.op("abs", size))
        return ir.bitcast(_magnitude(size) | (_bits(sign) & (1 << size.type.bits - 1)), size.type)

    folded = _folded(math.copysign, x, y)
    return componentwise(b, compute, (x, y), floats=True) if folded is None else folded


@intrinsic(np.sign)
def _sign(b: Builder, x: Any, /) -> Any:
    def compute(y: ir.Value) -> ir.Value:
        one = ir.const(y.type, 1)
        return ir.select(y > 0, one, ir.select(y < 0, -one, ir.op("abs", y)))

    return componentwise(b, compute, (x,))


@intrinsic(intrinsics.clamp)
def _clamp(b: Builder, x: Any, low: Any, high: Any) -> Any:
    return _extreme(b, "min", _extreme(b, "max", x, low), high)


@intrinsic(np.ndarray.clip)
def _clip(b: Builder, x: Any, /, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else _extreme(b, "max", x, min)
    return x if max is None else _extreme(b, "min", x, max)


@intrinsic(np.clip)
def _numpy_clip(
    b: Builder,
    x: Any,
    /,
    a_min: Any = MISSING,
    a_max: Any = MISSING,
    *,
    min: Any = MISSING,
    max: Any = MISSING,
) -> Any:
    if a_min is MISSING and a_max is MISSING:
        return _clip(b, x, *(None if end is MISSING else end for end in (min, max)))
    if a_min is MISSING or a_max is MISSING or min is not MISSING or max is not MISSING:
        raise b.error(
            "`np.clip` takes both `a_min` and `a_max`, or else `min` and `max`",
            "Write None for an end that is open, as in `np.clip(x, None, 1.0)`.",
        )
    return _clip(b, x, a_min, a_max)


@intrinsic(intrinsics.mix)
def _mix(builder: Builder, a: Any, b: Any, t: Any) -> Any:
    rest = binary(builder, "sub", 1, t)
    return binary(builder, "add", binary(builder, "mul", a, rest), binary(builder, "mul", b, t))


@intrinsic(intrinsics.fract)
def _fract(b: Builder, x: Any) -> Any:
    return binary(b, "sub", x, rounded(b, "floor", x))


@intrinsic(intrinsics.smoothstep)
def _smoothstep(b: Builder, low: Any, high: Any, x: Any) -> Any:
    t = _clamp(b, binary(b, "div", binary(b, "sub", x, low), binary(b, "sub", high, low)), 0.0, 1.0)
    return binary(b, "mul", binary(b, "mul", t, t), binary(b, "sub", 3, binary(b, "mul", 2, t)))


@intrinsic(intrinsics.fma, *([vars(math)["fma"]] if hasattr(math, "fma") else []))
def _fma(builder: Builder, a: Any, b: Any, c: Any) -> Any:
    return primitive(builder, "fma", a, b, c, floats=True)


@intrinsic(intrinsics.bitcast)
def _bitcast(b: Builder, x: Any, type: Any) -> Any:
    target = scalar_of(host.as_type(b, type))
    x = operand(b, x, keep_bool=True)
    is_open = is_literal(x) or (x.weak and x.leaf.type is not ir.U32 and is_number(x))
    if target is not None and target.size >= 4 and is_open:
        unsigned = is_literal(x) and x > target.signed.highest
        wanted = target.unsigned if unsigned else target.signed
        x = convert(
            b, x, scalar_type((ir.F64 if target.size == 8 else ir.F32) if is_float(x) else wanted), "x"
        )
    if target is None or target.size < 4 or x.leaf.type.size != target.size:
        raise b.error(
            f"`bitcast` needs number types of one size, not {shown(x)} and {host.as_type(b, type)}",
            "Cast to a type of the right size first.",
        )
    leaves = tuple(ir.bitcast(leaf, target) for leaf in x.leaves)
    if x.leaf.type.is_float and not target.is_float:
        leaves = gradients.refused(b, "a number that passes through its bits", x.leaves, leaves)
    return Data(with_scalar(x.type, target), leaves)


def _count_bits(b: Builder, name: str, x: Any) -> Any:
    arithmetic.require_integers(b, f"`{name}`", x)
    return primitive(b, name, materialise(b, operand(b, x), "the argument"))


def _approximate(b: Builder, name: str, *values: Any) -> Any:
    return componentwise(b, lambda *leaves: ir.op(name, *leaves, fast=True), values, floats=True)


intrinsic(intrinsics.popcount)(lambda b, x: _count_bits(b, "popcount", x))
intrinsic(intrinsics.clz)(lambda b, x: _count_bits(b, "clz", x))
_register(2, _approximate, "div", intrinsics.approximate_divide)
_register(1, _approximate, "sqrt", intrinsics.approximate_sqrt)
