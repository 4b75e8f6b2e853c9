"""Maths functions against mpmath, and exactly rounded operations against NumPy and fractions."""

import functools
import math
from fractions import Fraction

import mpmath
import numpy as np
import pytest
from scipy import special

import treadle as td
from treadle import Array, f32, f64
from treadle.lang.maths import corrected
from treadle.lang.maths.formats import format_of

pytestmark = [
    pytest.mark.parametrize("dtype", [f32, f64], ids=["f32", "f64"]),
    pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning"),
]

UNARY = ["exp", "expm1", "log", "log1p", "log2", "log10", "erf"]
UNARY += ["sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"]
UNARY += ["asinh", "acosh", "atanh", "erfc", "gamma", "lgamma"]
IN_SCIPY = {"erf": special.erf, "erfc": special.erfc, "gamma": special.gamma, "lgamma": special.gammaln}
BINARY = ["atan2", "hypot", "pow"]
PERIODIC = ["sin", "cos", "tan"]
OPERATIONS = {
    **{name: getattr(math, name) for name in [*UNARY, "atan2", "hypot", "sqrt"]},
    "pow": lambda a, b: a**b,
    "divide": lambda a, b: a / b,
    "remainder": lambda a, b: a % b,
    "floor_divide": lambda a, b: a // b,
    "fma": td.fma,
}


@functools.cache
def kernel_for(name, dtype, arity):
    operation = OPERATIONS[name]

    def unary(x: Array[dtype], out: Array[dtype]) -> None:
        for i in range(len(out)):
            out[i] = operation(x[i])

    def binary(x: Array[dtype], y: Array[dtype], out: Array[dtype]) -> None:
        for i in range(len(out)):
            out[i] = operation(x[i], y[i])

    def ternary(x: Array[dtype], y: Array[dtype], z: Array[dtype], out: Array[dtype]) -> None:
        for i in range(len(out)):
            out[i] = operation(x[i], y[i], z[i])

    return td.kernel((unary, binary, ternary)[arity - 1])


def run(name, *arguments):
    out = np.zeros_like(arguments[0])
    kernel_for(name, out.dtype.type, len(arguments))(*arguments, out)
    return out


def columns(dtype, *groups):
    """Groups of arguments, joined into one array for each parameter."""
    return [np.concatenate(parts).astype(dtype) for parts in zip(*groups, strict=True)]


def any_bits(rng, dtype, count):
    return np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype)


def special_values(dtype, arity):
    """Every combination of the values at which functions have corners."""
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 0.5, 1 - info.epsneg, 1, 1 + info.eps, 2, 2.5, 3, 45]
    sizes = np.array([*sizes, 2.0**info.nmant + 1, info.max, np.inf, np.nan], dtype)
    return [axis.ravel() for axis in np.meshgrid(*[np.concatenate([sizes, -sizes])] * arity)]


def promised(tier, dtype, *arrays):
    """Where a tier must be right: a GPU may flush subnormals, and what rounds up from one."""
    if tier == "cpu":
        return np.ones(len(arrays[0]), bool)
    *arguments, result = arrays
    tiny = np.finfo(dtype).tiny
    flushed = [(a != 0) & (abs(a) < tiny) for a in arguments] + [(result != 0) & (abs(result) <= tiny)]
    return ~np.any(flushed, axis=0)


def same_bits(a, b):
    return ((a == b) & (np.signbit(a) == np.signbit(b))) | (np.isnan(a) & np.isnan(b))


def assert_all(correct, arguments, actual, expected):
    wrong = np.flatnonzero(~correct)
    examples = [([a[i] for a in arguments], actual[i], expected[i]) for i in wrong[:5]]
    assert not examples, f"{len(wrong)} wrong, as (arguments, actual, expected): {examples}"


def sample(name, dtype):
    rng = np.random.default_rng(list(name.encode()))
    count = 4000 if dtype is f32 else 120
    info = np.finfo(dtype)
    edge = math.log(info.max)

    def within(low, high):
        return rng.uniform(low, high, count).astype(dtype)

    if name in BINARY:
        groups = [special_values(dtype, 2), (any_bits(rng, dtype, count), any_bits(rng, dtype, count))]
        groups += [(within(-3, 3) * size, within(-3, 3) * size) for size in (1, 9 * info.tiny, info.max / 4)]
        if name == "pow":
            bases = [within(0.7, 1.42), within(1.39, 1.42), within(0.999, 1.001), within(0, 1e6)]
            groups += [(base, within(-edge - 5, edge + 1) / np.log(base)) for base in bases]
            groups += [(within(-9, 9), np.rint(within(-30, 30)))]
        return columns(dtype, *groups)

    small = within(-1, 1) * 2 ** within(-info.nmant - 4, 0)
    parts = [*special_values(dtype, 1), any_bits(rng, dtype, count), within(-1, 1), within(-7, 7), small]
    parts += [1 + small, within(-99, 99) * info.tiny, within(-1.2 * edge, edge), within(edge - 1, edge + 1)]
    x = np.concatenate([*parts, within(-190, 190), within(0, 30)])
    if name in ("gamma", "lgamma"):
        # SciPy's releases differ at the poles, and near its zeros lgamma has only a small absolute error.
        is_pole, is_near_zero = (x <= 0) & (x == np.floor(x)), (name == "lgamma") & (x < -0.1) & (x > -20)
        return [x[~(is_pole | is_near_zero)]]
    if name not in PERIODIC:
        return [x]
    multiples = (np.arange(63662) * (np.pi / 2)).astype(dtype)
    closest = multiples[np.argsort(abs(np.sin(2 * multiples.astype(f64))))[:count]]
    # Of all the floats of each type, this one lies closest to a multiple of pi/2.
    hardest = np.array([16367173 * 2.0**72 if dtype is f32 else 6381956970095103 * 2.0**797], dtype)
    return [np.concatenate([x, within(-2e5, 2e5), within(-9e9, 9e9), closest, hardest, -hardest])]


@functools.cache
def truth(name, dtype):
    """Arguments, the true results as doubles, and how many ulp each true result lies above its double."""
    arguments = sample(name, dtype)
    wide = [a.astype(f64) for a in arguments]
    values = (IN_SCIPY.get(name) or getattr(np, name))(*wide)
    excess = np.zeros_like(values)
    if dtype is f64:
        others = {"log2": lambda x: mpmath.log(x, 2), "lgamma": lambda x: mpmath.loggamma(x).real}
        function = {"pow": mpmath.power, **others}.get(name) or getattr(mpmath, name)
        ordinary = np.all([np.isfinite(a) & (a != 0) for a in (*wide, values)], axis=0)
        # SciPy gives up near the ends of the range of floats.
        ordinary |= (name in IN_SCIPY) & (abs(wide[0]) < 200) & (abs(wide[0]) > 0)
        with mpmath.workprec(100):
            for i in np.flatnonzero(ordinary):
                exact = function(*(mpmath.mpf(float(a[i])) for a in wide))
                values[i] = float(exact)
                excess[i] = (exact - float(exact)) / math.ulp(values[i])
    return arguments, values, excess


@pytest.mark.parametrize("name", UNARY + BINARY)
def test_within_four_ulp_and_the_same_bits_on_every_tier(tier, name, dtype):
    arguments, values, excess = truth(name, dtype)
    actual = run(name, *arguments)
    with td.using(prefer=["cpu"]):
        on_cpu = run(name, *arguments)

    info = np.finfo(dtype)
    ulp = np.ldexp(1.0, np.maximum(np.frexp(values)[1] - 1, info.minexp) - info.nmant)
    close = (abs((actual - values) / ulp - excess) <= 4) & (np.signbit(actual) == np.signbit(values))
    rounded = values.astype(dtype)
    correct = np.where(np.isfinite(rounded) & (values != 0), close, same_bits(actual, rounded))
    exempt = ~promised(tier, dtype, *arguments, on_cpu)
    assert_all(correct | exempt, arguments, actual, values)
    assert_all(same_bits(actual, on_cpu) | exempt, arguments, actual, on_cpu)


def test_gamma_at_its_poles_and_lgamma_near_its_zeros(tier, dtype):
    poles = np.array([-1, -2, -1e30, -np.inf], dtype)
    assert np.isnan(run("gamma", poles)).all() and (run("lgamma", poles) == np.inf).all()
    zeros = np.array([0.0, -0.0], dtype)
    assert run("gamma", zeros).tolist() == [np.inf, -np.inf] and (run("lgamma", zeros) == np.inf).all()
    x = (np.arange(-2000, -10) / 100 + 0.003).astype(dtype)
    expected = [float(mpmath.loggamma(float(each)).real) for each in x]
    np.testing.assert_allclose(run("lgamma", x), expected, 4 * np.finfo(dtype).eps, 16 * np.finfo(dtype).eps)


def test_scipys_names_take_arrays(cpu, dtype):
    x = np.linspace(0.1, 9, 50, dtype=dtype)
    for name, function in IN_SCIPY.items():
        made = td.jit(lambda x, function: function(x))(x, function)
        np.testing.assert_array_equal(made, run(name, x), strict=True)


def test_logarithms_of_powers_are_exact(tier, dtype):
    twos = np.arange(np.finfo(dtype).minexp, np.finfo(dtype).maxexp)
    np.testing.assert_array_equal(run("log2", np.ldexp(dtype(1), twos)), twos)
    tens = range(11 if dtype is f32 else 23)
    np.testing.assert_array_equal(run("log10", np.array([float(10**n) for n in tens], dtype)), tens)


def test_representable_powers_are_exact(tier, dtype):
    limit = 2 ** (np.finfo(dtype).nmant + 1)
    cases = [(base, n, base**n) for base in range(-300, 300) for n in range(54) if abs(base**n) < limit]
    cases += [(base * base, 0.5, base) for base in range(4096)] + [(2, n, 2.0**n) for n in range(-126, 128)]
    x, y, expected = np.array(cases, dtype).T.copy()
    np.testing.assert_array_equal(run("pow", x, y), expected)


def assert_equals_numpy(tier, name, arguments, *intermediates):
    actual, expected = run(name, *arguments), getattr(np, name)(*arguments)
    exempt = ~promised(tier, actual.dtype, *arguments, *intermediates, expected)
    assert_all(same_bits(actual, expected) | exempt, arguments, actual, expected)


def division_cases(dtype):
    rng = np.random.default_rng(1)
    precision = np.finfo(dtype).nmant + 1
    # For an odd divisor, some dividend has a quotient as close to a midpoint as any can be.
    hard = []
    for divisor in (rng.integers(2 ** (precision - 1), 2**precision, 2000) | 1).tolist():
        for miss in (1, -1):
            midpoint = miss * pow(divisor, -1, 2**precision) % 2**precision + 2**precision
            hard.append(((midpoint * divisor - miss) >> precision, divisor))
    ties = np.arange(1, 500) * np.finfo(dtype).smallest_subnormal, np.arange(1, 500) % 7 + 2
    arbitrary = any_bits(rng, dtype, 50_000), any_bits(rng, dtype, 50_000)
    ordinary = rng.normal(size=(2, 50_000))
    return columns(dtype, special_values(dtype, 2), arbitrary, np.array(hard).T, ties, ordinary)


def test_division_rounds_correctly(tier, dtype):
    assert_equals_numpy(tier, "divide", division_cases(dtype))


def root_cases(dtype):
    rng = np.random.default_rng(2)
    fraction_bits = np.finfo(dtype).nmant
    # The roots of floats just above 1 and just below 4 lie very near midpoints.
    steps = np.arange(2000) * 2.0**-fraction_bits
    parts = [any_bits(rng, dtype, 50_000), 1 + steps, 4 - 2 * steps, np.arange(4096) ** 2]
    return columns(dtype, special_values(dtype, 1), *[[part] for part in parts])


def test_square_root_rounds_correctly(tier, dtype):
    assert_equals_numpy(tier, "sqrt", root_cases(dtype))


@pytest.mark.parametrize("ulps", [-4, 0, 4])
def test_a_corrected_estimate_rounds_correctly_however_far_off_it_may_be(cpu, dtype, ulps, monkeypatch):
    fmt = format_of(np.dtype(dtype))
    monkeypatch.setattr(corrected, "approximate_divide", lambda a, b: a / b * (1 + ulps * fmt.epsilon))

    @td.kernel
    def both(x: Array[dtype], y: Array[dtype], quotients: Array[dtype], roots: Array[dtype]) -> None:
        for i in range(len(x)):
            quotients[i], roots[i] = (
                corrected.corrected_div(fmt, x[i], y[i]),
                corrected.corrected_sqrt(fmt, y[i]),
            )

    (x, y), (radicands,) = division_cases(dtype), root_cases(dtype)
    x, y = np.concatenate([x, radicands[::-1]]), np.concatenate([y, radicands])
    both(x, y, quotients := np.empty_like(x), roots := np.empty_like(x))
    assert_all(same_bits(quotients, x / y) & same_bits(roots, np.sqrt(y)), (x, y), quotients, x / y)


@pytest.mark.parametrize("name", ["remainder", "floor_divide"])
def test_floored_division_equals_numpy(tier, name, dtype):
    rng = np.random.default_rng(3)
    groups = [special_values(dtype, 2), (any_bits(rng, dtype, 5000), any_bits(rng, dtype, 5000))]
    groups += [(rng.uniform(-size, size, 2000), rng.uniform(-3, 3, 2000)) for size in (9, 1e7, 1e16)]
    groups += [(rng.integers(-99, 99, 2000) / 10, rng.integers(-9, 9, 2000) / 10)]
    arguments = columns(dtype, *groups)
    assert_equals_numpy(tier, name, arguments, np.fmod(*arguments))


def exact_fma(dtype, x, y, z):
    if not (math.isfinite(x) and math.isfinite(y)) or x == 0 or y == 0:
        return x * y + z
    if not math.isfinite(z):
        return z
    info = np.finfo(dtype)
    exact = Fraction(x) * Fraction(y) + Fraction(z)
    exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
    ulp = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    size = round(abs(exact) / ulp) * ulp
    size = math.inf if size > float(info.max) else float(size)
    return -size if exact < 0 else size


@functools.cache
def fma_cases(dtype):
    rng = np.random.default_rng(4)
    info, count = np.finfo(dtype), 1000
    a, b, c = rng.uniform(-2, 2, (3, count)).astype(dtype)
    # Products of short integers are often midpoints, which the smallest addend must tip.
    short = rng.integers(-(2 ** (info.nmant // 2 + 2)), 2 ** (info.nmant // 2 + 2), (2, count))
    arguments = columns(
        dtype,
        [axis[::7] for axis in special_values(dtype, 3)],
        [any_bits(rng, dtype, count) for _ in range(3)],
        (a, b, -a * b),
        (a, b, c * 2.0 ** rng.integers(-120, 60, count)),
        (*short, rng.integers(-1, 2, count) * 2.0 ** rng.integers(-120, 0, count)),
        (a * (4 * info.tiny), b, c * (4 * info.tiny)),
        (a * (info.max / 2), b, c * (info.max / 2)),
    )
    rows = zip(*(column.tolist() for column in arguments), strict=True)
    return arguments, np.array([exact_fma(dtype, *row) for row in rows], dtype)


def test_fma_rounds_once(tier, dtype):
    arguments, expected = fma_cases(dtype)
    actual = run("fma", *arguments)
    exempt = ~promised(tier, dtype, *arguments, expected)
    assert_all(same_bits(actual, expected) | exempt, arguments, actual, expected)
