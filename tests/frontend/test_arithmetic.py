"""The rules of arithmetic, against NumPy, with operands read from arrays so that nothing is folded."""

import math
import operator

import numpy as np
import pytest

import treadle as td
from tests.oracle import agrees, assert_same, floats, integers
from treadle import Array, Array2D, f32, f64, i32, i64, u32, u64

pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning")

INTEGERS = [i32, u32, i64, u64]
NAN, INF = math.nan, math.inf


def apply(function, result, x, y=None):
    """`function` of each pair of elements, or of each element."""
    left, right = x.dtype, (x if y is None else y).dtype
    binary = (lambda a, b: function(a)) if y is None else function

    @td.kernel
    def elementwise(x: Array[left], y: Array[right], out: Array[result]) -> None:
        for i in range(len(out)):
            out[i] = binary(x[i], y[i])

    out = np.zeros(len(x), result)
    elementwise(x, x if y is None else y, out)
    return out


def apply_all(functions, result, x, y):
    """One column for each function, from one kernel."""
    left, right = x.dtype, y.dtype

    @td.kernel
    def table(x: Array[left], y: Array[right], out: Array2D[result]) -> None:
        for i, j in td.grid(len(x), len(functions)):
            for k, function in enumerate(functions):
                if j == k:
                    out[i, j] = function(x[i], y[i])

    out = np.zeros((len(x), len(functions)), result)
    table(x, y, out)
    return out.T


def edges(dtype):
    info = np.iinfo(dtype)
    small = [0, 1, 2, 3, 5, 6, 7, 31, 32, 33, 63, 64, 65, 1000, info.max // 2 + 1, info.max - 1, info.max]
    return np.array(small + ([-n for n in small] + [info.min] if info.min else []), dtype)


def pairs(values):
    return [axis.ravel() for axis in np.meshgrid(values, values)]


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_operators_at_the_edges(tier, dtype):
    names = ["add", "sub", "mul", "floordiv", "mod", "and_", "or_", "xor"]
    functions = [getattr(operator, name) for name in names] + [np.minimum, np.maximum]
    functions += [lambda a, b: a << b, lambda a, b: a >> b, lambda a, b: -a, lambda a, b: ~a]
    functions += [lambda a, b: abs(a), lambda a, b: a**3, lambda a, b: a ** (b & 63)]
    x, y = pairs(edges(dtype))
    for function, actual in zip(functions, apply_all(functions, dtype, x, y), strict=True):
        assert_same(actual, function(x, y))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_constant_divisors_and_shifts(tier, dtype):
    constants = [0, 1, 2, 7, 32, 64, 1000] + ([-1, -2, -7] if np.iinfo(dtype).min else [])
    operators = [lambda a, c: a // c, lambda a, c: a % c, lambda a, c: a << c, lambda a, c: a >> c]
    functions = [lambda a, b, f=f, c=c: f(a, c) for f in operators for c in constants]
    x = edges(dtype)
    for function, actual in zip(functions, apply_all(functions, dtype, x, x), strict=True):
        assert_same(actual, function(x, x))


def test_division_and_shifts_floor(tier):
    assert apply(lambda a, b: a // b, i32, i32([-7, 5]), i32([2, 0])).tolist() == [-4, 0]
    assert apply(lambda a, b: a % b, i32, i32([-6, -1, 5]), i32([5, 2, 0])).tolist() == [4, 1, 0]
    assert apply(lambda a, b: a >> b, i32, i32([-1, -9, 9]), i32([1, 32, 32])).tolist() == [-1, -1, 0]


@pytest.mark.parametrize("dtype", [*INTEGERS, f32, f64])
def test_comparisons(tier, dtype):
    values = edges(dtype) if dtype in INTEGERS else np.array([0, -0.0, 1, -1, INF, -INF, NAN], dtype)
    functions = [lambda a, b: a < b, lambda a, b: a <= b, lambda a, b: a > b, lambda a, b: a >= b]
    functions += [lambda a, b: a == b, lambda a, b: a != b, lambda a, b: not a < b, lambda a, b: bool(a)]
    x, y = pairs(values)
    for function, actual in zip(functions, apply_all(functions, i32, x, y), strict=True):
        assert actual.tolist() == [int(function(a, b)) for a, b in zip(x, y, strict=True)]


@pytest.mark.parametrize(("dtype", "has_f64"), [(f32, True), (f32, False), (f64, True)])
def test_float_operators_round_as_numpy_does(tier, dtype, has_f64):
    rng = np.random.default_rng(1)
    x, y = (rng.uniform(-1, 1, (2, 20_000)) * 2.0 ** rng.integers(-30, 30, (2, 20_000))).astype(dtype)
    special = pairs(np.array([0, -0.0, 1, -1, 3, INF, -INF, NAN], dtype))
    x, y = np.concatenate([x, special[0]]), np.concatenate([y, special[1]])
    functions = [operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, operator.mod]
    functions += [lambda a, b: np.sqrt(a), lambda a, b: a * b + a, lambda a, b: (a + b) - a]
    functions += [lambda a, b: a / 3, lambda a, b: 1 / a, lambda a, b: a * 0.1 * 10, lambda a, b: a + 0.0]
    functions += [lambda a, b: a * 0, lambda a, b: a - a, lambda a, b: -a, lambda a, b: 0 - a]
    with td.using(limits={"f64": has_f64}):
        results = apply_all(functions, dtype, x, y)
    for function, actual in zip(functions, results, strict=True):
        assert_same(actual, function(x, y))


@pytest.mark.parametrize("has_f64", [True, False])
def test_fma_rounds_once(tier, has_f64):
    x, y = floats(5000), floats(5000, seed=1)
    # The error of a product is exact in f64, and is an f32.
    expected = (x.astype(f64) * y - x * y).astype(f32)
    with td.using(limits={"f64": has_f64}):
        assert_same(apply(lambda a, b: td.fma(a, b, -(a * b)), f32, x, y), expected)


@pytest.mark.parametrize("dtype", [f32, f64])
def test_rounding_and_signs(tier, dtype):
    values = [0, 0.3, 0.5, 0.49999997, 1.5, 2.5, 2.7, 8388609, 1e20, INF]
    x, y = pairs(np.array([*values, *(-v for v in values), -0.0], dtype))
    unary = [np.floor, np.ceil, np.trunc, np.rint, np.round, abs, np.sign, td.fract]
    functions = [np.copysign, *(lambda a, b, f=f: f(a) for f in unary)]
    for function, actual in zip(functions, apply_all(functions, dtype, x, y), strict=True):
        assert_same(actual, function(x, y))


@pytest.mark.parametrize("function", [round, math.floor, math.ceil, math.trunc, int])
def test_pythons_rounding_gives_integers(tier, function):
    x = f32([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 2.7, -2.7, 1e9])
    assert apply(function, i32, x).tolist() == [function(value) for value in x.tolist()]


def test_a_rounded_float_stored_as_a_float_does_not_saturate(tier):
    x = f32([1e20, -3e9, 2.5])
    assert apply(math.floor, f32, x).tolist() == [math.floor(value) for value in x.tolist()]
    assert apply(lambda a: a - math.floor(a), f32, x).tolist() == [0, 0, 0.5]


@pytest.mark.parametrize("name", ["isnan", "isinf", "isfinite"])
def test_classification(tier, name):
    x = f32([0, -1, 3e38, INF, -INF, NAN, -NAN])
    assert_same(apply(getattr(math, name), i32, x), getattr(np, name)(x).astype(i32))


@pytest.mark.parametrize("source", [f32, f64])
@pytest.mark.parametrize("target", INTEGERS)
def test_float_to_integer_truncates_and_saturates(tier, source, target):
    sizes = [0, 0.9, 1.9, 2**31 - 128, 2**31, 2**32 - 256, 2**32, 2**63, 2**64, 1e30, INF]
    x = np.array([*sizes, *(-size for size in sizes)], source)
    info = np.iinfo(target)
    expected = [int(min(max(value, info.min), info.max)) for value in x.tolist()]
    assert apply(target, target, np.append(x, source(NAN))).tolist() == [*expected, 0]


@pytest.mark.parametrize("source", INTEGERS)
@pytest.mark.parametrize("target", [*INTEGERS, f32, f64])
def test_casts_of_integers(tier, source, target):
    x = np.concatenate([edges(source), np.frombuffer(np.random.default_rng(0).bytes(4000), source)])
    assert_same(apply(target, target, x), x.astype(target))


def test_casts_between_floats(tier):
    x = np.append(floats(500, dtype=f64), [1e300, -1e300, NAN, -0.0])
    assert_same(apply(f32, f32, x), x.astype(f32))
    assert_same(apply(f64, f64, x.astype(f32)), x.astype(f32).astype(f64))


@pytest.mark.parametrize("function", [min, max, np.minimum, np.maximum])
def test_min_and_max_keep_nan_and_the_first_of_equals(tier, function):
    x, y = f32([-1, NAN, 0.0, -0.0]), f32([NAN, -1, -0.0, 0.0])
    assert_same(apply(function, f32, x, y), f32([NAN, NAN, 0.0, -0.0]))


def test_corners_of_powers_and_tanh(tier):
    assert apply(lambda a, b: a**b, f32, f32([-1, -2, 0]), f32([2, 3, 0])).tolist() == [1, -8, 1]
    assert apply(math.tanh, f32, f32([45, -45])).tolist() == [1, -1]


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 4, -1, -2, -3, 0.5, -0.5, 1.5, -1.5, 7, 2.2])
def test_constant_exponents(tier, exponent):
    x = np.concatenate([floats(500), f32([0, -0.0, 1, -1, 1e9, 1e-9, INF, -INF, NAN])])
    # An array for the exponent keeps NumPy from taking 0.5 as a square root.
    expected = np.power(x.astype(f64), np.full(len(x), f32(exponent), f64)).astype(f32)
    normal = (expected == 0) | ~(abs(expected) < np.finfo(f32).tiny)
    actual = apply(lambda a: a**exponent, f32, x)
    np.testing.assert_array_max_ulp(actual[normal], expected[normal], 4)
    assert_same(actual[x == 0], expected[x == 0])


def test_a_negative_integer_power_fails(tier):
    with pytest.raises(ValueError, match="negative power"):
        apply(lambda a, b: a**b, i32, i32([2, 2]), i32([1, -1]))


def test_a_literal_takes_the_other_operands_type(tier):
    x = floats(100, dtype=f64)
    assert_same(apply(lambda a: a * 0.1 + math.pi / 3, f64, x), x * 0.1 + math.pi / 3)
    assert_same(apply(lambda a: a * (0.1 if a > 0 else 0.3), f64, x), x * np.where(x > 0, 0.1, 0.3))
    assert_same(apply(lambda a: a * 0x9E3779B9 + 1, u32, edges(u32)), edges(u32) * 0x9E3779B9 + 1)
    assert_same(apply(lambda a: a + (1 << 40), i64, edges(i64)), edges(i64) + (1 << 40))


def test_a_local_takes_the_type_of_what_is_stored_in_it(tier):
    @td.kernel
    def rows(x: Array2D[f64], bits: Array2D[u32], out: Array[f64]) -> None:
        for i in range(len(out)):
            total = 0
            scale = 0.1
            mixed = 0xFFFFFFFF
            for j in range(x.shape[1]):
                total += x[i, j] * scale
                scale *= 0.7
                mixed ^= bits[i, j]
            out[i] = total + f64(mixed)

    agrees(rows, floats(9, 5, dtype=f64), integers(9, 5, dtype=u32), np.zeros(9))


def test_an_integer_with_a_float_gives_that_float(tier):
    n, x = integers(200, low=-(2**30), high=2**30), floats(200)
    assert_same(apply(lambda a, b: a * b, f32, n, x), n.astype(f32) * x)
    assert_same(apply(lambda a: a * 0.1, f32, n), n.astype(f32) * f32(0.1))
    assert_same(apply(lambda a, b: a / b, f32, n, n[::-1]), n.astype(f32) / n[::-1].astype(f32))


def test_an_integer_with_a_literal_keeps_the_precision_of_its_use(tier):
    n, x = integers(200, low=-(2**30), high=2**30), floats(200, dtype=f64)
    assert_same(apply(lambda a, b: b * (a + 0.1), f64, n, x), x * (n + 0.1))
    assert_same(apply(lambda a: a / 3, f64, n), n / 3)


def test_numpys_limits_and_logical_functions(tier):
    functions = [lambda a, b: a + np.finfo(f32).eps, lambda a, b: b * np.iinfo(i32).max]
    functions += [np.logical_and, np.logical_xor, lambda a, b: np.logical_not(a) or np.logical_or(a > 1, b)]
    x, y = pairs(f32([0, 1, 2]))
    for function, actual in zip(functions, apply_all(functions, f32, x, y), strict=True):
        assert_same(actual, f32([function(a, b) for a, b in zip(x, y, strict=True)]))


def test_cube_roots(tier):
    x = np.concatenate([floats(500) * 10 ** np.linspace(-30, 30, 500, dtype=f32), f32([0, -8, INF, NAN])])
    np.testing.assert_array_max_ulp(apply(math.cbrt, f32, x), np.cbrt(x.astype(f64)).astype(f32), 4)


def test_mixed_widths_give_the_wider(tier):
    n, x = integers(200, low=-(2**30), high=2**30), floats(200)
    assert_same(apply(lambda a, b: a * b, i64, n, n.astype(i64)), n * n.astype(i64))
    assert_same(apply(lambda a, b: a * b, f64, x, x.astype(f64)), x * x.astype(f64))
    assert_same(apply(lambda a: a / 7, f64, n.astype(i64)), n.astype(i64) / 7)


def test_a_bool_counts_as_an_integer(tier):
    x = floats(50)
    assert apply(lambda a: (a > 0) + (a > 1) - (a < 0), i32, x).tolist() == [
        (a > 0) + (a > 1) - (a < 0) for a in x.tolist()
    ]
    assert_same(apply(lambda a: (a > 0) * a, f32, x), (x > 0) * x)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_popcount(tier, dtype):
    mask = (1 << np.iinfo(dtype).bits) - 1
    assert apply(td.popcount, dtype, edges(dtype)).tolist() == [
        (value & mask).bit_count() for value in edges(dtype).tolist()
    ]


@pytest.mark.parametrize(("real", "word"), [(f32, u32), (f32, i32), (f64, u64)])
def test_bitcast(tier, real, word):
    x = floats(50, dtype=real)
    assert_same(apply(lambda a: td.bitcast(a, word), word, x), x.view(word))
    assert_same(apply(lambda a: td.bitcast(a, real), real, x.view(word)), x)


def test_a_copy_keeps_every_bit(tier):
    bits = u32([1, 0x80000001, 0x7FC01234, 0xFFC00001, 0x7F800001, 0x80000000])
    assert_same(apply(lambda a: a, f32, bits.view(f32)).view(u32), bits)


def test_shader_functions(tier):
    x, y = floats(300), floats(300, seed=1)
    t = np.clip((x + 1) / f32(3), 0, 1)
    functions = [lambda a, b: td.clamp(a, -1, 2), lambda a, b: td.mix(a, b, 0.25)]
    functions += [lambda a, b: td.smoothstep(-1, 2, a), lambda a, b: min(a, b, 0.5)]
    expected = [np.clip(x, -1, 2), x * 0.75 + y * 0.25, t * t * (3 - 2 * t), np.minimum(x, y).clip(max=0.5)]
    assert_same(apply_all(functions, f32, x, y), expected)


@pytest.mark.parametrize("name", ["arcsin", "arccos", "arctan", "exp", "log1p", "tanh", "sqrt", "exp2"])
def test_numpys_own_names(tier, name):
    x = np.linspace(0, 1, 50, dtype=f32)
    function = getattr(np, name)
    np.testing.assert_array_max_ulp(apply(function, f32, x), function(x.astype(f64)).astype(f32), 4)


def test_fmod_keeps_the_dividends_sign(tier):
    x, y = floats(200) * 50, floats(200, seed=1)
    assert_same(apply(math.fmod, f32, x, y), np.fmod(x, y))
    n, m = pairs(edges(i32))
    assert_same(apply(np.fmod, i32, n, m), np.fmod(n, m))


def test_fast_maths_is_close_and_repeatable(tier):
    @td.kernel(math="fast")
    def wave(x: Array[f32], out: Array[f32]) -> None:
        for i in range(len(x)):
            out[i] = math.sin(x[i]) * math.exp(x[i]) / math.sqrt(1 + x[i] * x[i]) + x[i] % 1.5

    x, first, second = floats(999), np.zeros(999, f32), np.zeros(999, f32)
    wave(x, first)
    wave(x, second)
    assert_same(first, second)
    np.testing.assert_allclose(first, np.sin(x) * np.exp(x) / np.sqrt(1 + x * x) + x % 1.5, atol=2e-3)


@pytest.mark.parametrize("dtype", [i32, u32])
def test_a_negation_survives_a_chain_of_extremes(tier, dtype):
    functions = [
        lambda a, b: max(a, -b << 12, -(a & 255)),
        lambda a, b: min(a, -b << 3, -(a & 255)),
        lambda a, b: max(a ^ b, -a, -b),
        lambda a, b: min(0 - a, 0 - b, a & b),
        lambda a, b: max(a, b, -(a ^ b)),
    ]
    x, y = pairs(edges(dtype))
    expected = [list(map(function, x, y)) for function in functions]
    assert_same(apply_all(functions, dtype, x, y), np.array(expected, dtype))


@pytest.mark.parametrize("dtype", [f32, f64])
def test_a_choice_against_zero_keeps_the_sign_of_a_zero(tier, dtype):
    functions = [
        lambda a, b: a if a < 0 else 0.0,
        lambda a, b: a if a > 0 else -0.0,
        lambda a, b: 0.0 if a > 0 else a,
        lambda a, b: a if a <= 0 else 0.0,
        lambda a, b: 0.0 if a >= 0 else a,
    ]
    x = np.array([-1, -0.0, 0.0, 1, np.nan], dtype)
    expected = [list(map(function, x, x)) for function in functions]
    assert_same(apply_all(functions, dtype, x, x), np.array(expected, dtype))


def test_a_narrow_store_takes_the_low_bits_of_a_float(compute_tier):
    @td.kernel
    def low_bits(x: Array[f64], words: Array[u32], octets: Array[td.u8]) -> None:
        for i in range(len(x) // 2):
            words[2 * i] = u32(td.bitcast(x[i] + 0.1, u64))
            octets[2 * i] = td.u8(td.bitcast(f32(x[i]) + 0.1, u32))

    low_bits(x := np.arange(8.0), words := np.zeros(8, u32), octets := np.zeros(8, np.uint8))
    assert words[::2].tolist() == (x[:4] + 0.1).view(u64).astype(u32).tolist()
    assert octets[::2].tolist() == (f32(x[:4]) + f32(0.1)).view(u32).astype(np.uint8).tolist()


@pytest.mark.parametrize("whole", [int, i64])
def test_a_local_array_survives_a_64_bit_division(compute_tier, whole):
    @td.kernel
    def look_up(where: Array[u64], pairs: Array[td.ivec2], x: Array[f64], out: Array[f64]) -> None:
        for i in range(1, len(out), 3):
            table = td.local(td.ivec2, 20)
            table[where[1]] = pairs[1]
            out[i] = table[(whole(x[i]) & 1023) % 20].y

    x, out = np.full(60, -78.4) + np.arange(60), np.zeros(60)
    look_up(np.full(2, 7, u64), np.int32([[1, 2], [3, 8]]), x, out)
    assert out[1::3].tolist() == [8 * ((int(each) & 1023) % 20 == 7) for each in x[1::3]]
