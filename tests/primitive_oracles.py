"""What each primitive must give, from Python's integers, exact rationals and NumPy's floats.

Nothing here comes from the compiler. An oracle gives None for operands whose result is unspecified.
"""

import itertools
import math
import operator
import random
from fractions import Fraction

import numpy as np


def _width(number):
    return 8 * number.itemsize


def _unsigned(number):
    return int(number) % 2 ** _width(number)


def _arithmetic(function):
    """Integers are exact here, and `expected` wraps them."""
    return lambda *operands: function(*(x if x.dtype.kind == "f" else int(x) for x in operands))


def _first_of(better):
    return lambda a, b: a + b if np.isnan(a) or np.isnan(b) else b if better(b, a) else a


def _nearest(exact, kind):
    """An exact number, rounded once to a float type with ties to even."""
    limits = np.finfo(kind)
    if abs(exact) >= Fraction(2) ** limits.maxexp * (1 - Fraction(1, 2 ** (limits.nmant + 2))):
        return kind(math.inf if exact > 0 else -math.inf)
    guess = kind(max(min(float(exact), float(limits.max)), float(limits.min)))
    near = filter(np.isfinite, [guess, np.nextafter(guess, limits.max), np.nextafter(guess, limits.min)])
    return min(near, key=lambda x: (abs(Fraction(float(x)) - exact), int(x.view(f"u{x.itemsize}")) % 2))


def _fma(a, b, c):
    if not np.isfinite([a, b]).all():
        return a * b + c
    if not np.isfinite(c):
        return c
    exact = Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c))
    return _nearest(exact, type(a)) if exact else a * b + c


def _cast(x, kind):
    if kind is np.bool_:
        return x != 0
    if issubclass(kind, np.floating):
        return kind(x) if x.dtype.kind == "f" else _nearest(Fraction(int(x)), kind)
    if x.dtype.kind != "f":
        return int(x)
    limits = np.iinfo(kind)
    return 0 if np.isnan(x) else math.trunc(sorted([limits.min, float(x), limits.max])[1])


def _convert(x, kind):
    return int(x) if np.isfinite(x) and np.iinfo(kind).min <= int(x) <= np.iinfo(kind).max else None


def _real(function, limit=math.inf):
    return lambda *operands: (
        None if limit < abs(operands[0]) < math.inf else function(*map(np.float64, operands))
    )


ORACLES = {
    **{name: _arithmetic(getattr(operator, name)) for name in ("add", "sub", "mul", "neg", "abs")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le")},
    "div": operator.truediv,
    "floordiv": lambda a, b: int(a) // int(b) if b else 0,
    "mod": lambda a, b: int(a) % int(b) if b else 0,
    "min": _first_of(operator.lt),
    "max": _first_of(operator.gt),
    "and": _arithmetic(operator.and_),
    "or": _arithmetic(operator.or_),
    "xor": _arithmetic(operator.xor),
    "not": lambda a: not a if a.dtype.kind == "b" else -1 - int(a),
    "shl": lambda a, b: int(a) * 2 ** int(b) if 0 <= b < _width(a) else 0,
    "shr": lambda a, b: int(a) // 2 ** (int(b) if 0 <= b < _width(a) else _width(a)),
    "popcount": lambda a: f"{_unsigned(a):b}".count("1"),
    "clz": lambda a: f"{_unsigned(a):0{_width(a)}b}1".index("1"),
    **{name: getattr(np, name) for name in ("sqrt", "floor", "ceil", "trunc", "rint")},
    "fma": _fma,
    "select": lambda condition, a, b: (b, a)[int(condition)],
    "pick": lambda index, *choices: dict(enumerate(choices)).get(int(index)),
    "cast": _cast,
    "bitcast": lambda x, kind: np.frombuffer(x.tobytes(), kind)[0],
    **{
        name: _real(getattr(np, name))
        for name in ["exp", "expm1", "log", "log1p", "log2", "log10", "sinh", "cosh", "tanh", "hypot"]
    },
    **{name: _real(getattr(np, name), 1e5) for name in ("sin", "cos", "tan")},
    **{name: _real(getattr(np, f"arc{name[1:]}")) for name in ("asin", "acos", "atan", "atan2")},
    "erf": _real(math.erf),
    "pow": _real(operator.pow),
    "quot": lambda a, b: int(a) // int(b) if a >= 0 and b > 0 else None,
    "rem": lambda a, b: int(a) % int(b) if a >= 0 and b > 0 else None,
    "lsh": lambda a, b: int(a) * 2 ** int(b) if 0 <= b < _width(a) else None,
    "rsh": lambda a, b: int(a) // 2 ** int(b) if 0 <= b < _width(a) else None,
    "convert": _convert,
}


def expected(name, kind, operands):
    """The result as a NumPy scalar of the type `kind`, or None."""
    with np.errstate(all="ignore"):
        value = ORACLES[name](*operands, *[kind] * (name in ("cast", "bitcast", "convert")))
        if value is None or not issubclass(kind, np.integer):
            return value if value is None else kind(value)
    return np.uint64(int(value) % 2**64).astype(kind)


def edges(kind):
    """The most telling ones come first, for where only a few can be combined."""
    if kind is np.bool_:
        return [np.False_, np.True_]
    if issubclass(kind, np.integer):
        limits = np.iinfo(kind)
        numbers = [0, 1, -1, 7, 16, limits.min, limits.max, limits.bits - 1, limits.bits, -7, 2, 33, -16]
        numbers += [limits.min + 1, limits.max - 1, 2**31, 2**32 - 1, 2**32, 2**24 + 1, 2**53 + 1]
        # Rounding this to an f64 first would leave a tie, and so give the wrong f32.
        numbers.append(2**60 + 2**36 + 1)
        return list(dict.fromkeys(np.uint64(number % 2**64).astype(kind) for number in numbers))
    limits = np.finfo(kind)
    numbers = [0.0, -0.0, 1.0, -2.0, 3.0, math.inf, -math.inf, math.nan, limits.max, 1 + limits.eps]
    numbers += [limits.eps - 1, limits.tiny, -limits.smallest_subnormal, 0.5, -0.5, 1.5, 2.5, 0.1, -1.0]
    numbers += [np.nextafter(kind(0.5), 0), 0.5 / limits.eps + 0.5, 1 / limits.eps + 1, 2.0**31, -(2.0**31)]
    numbers += [
        2.0**32,
        2.0**63,
        -(2.0**63),
        2.0**64,
        *(np.nextafter(kind(2.0**n), 0) for n in (31, 32, 63, 64)),
    ]
    return list(map(kind, numbers))


def _any(kind, chance):
    if kind is np.bool_:
        return kind(chance.random() < 0.5)
    if issubclass(kind, np.floating):
        return kind(chance.uniform(-2, 2) * 2.0 ** chance.choice([0, 0, chance.randint(-24, 40)]))
    return np.uint64(chance.getrandbits(64)).astype(kind) >> kind(chance.randrange(8 * kind().itemsize))


def operands(kinds, count):
    """That many tuples of operands: every combination of as many edge cases as fit, then seeded ones."""
    chance = random.Random(0)
    most = int((0.9 * count) ** (1 / len(kinds)))
    found = list(itertools.product(*(edges(kind)[:most] for kind in kinds)))
    while len(found) < count:
        found.append(tuple(_any(kind, chance) for kind in kinds))
        if len(kinds) == 3 and issubclass(kinds[0], np.floating) and len(found) % 2:
            # All that is left of such a sum is the error of the product.
            a, b, _ = found[-1]
            found[-1] = a, b, -a * b
    return found
