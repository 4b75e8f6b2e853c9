"""Scalars: arithmetic that equals NumPy's and never waits, and their use as arguments."""

import operator
import pickle
from typing import TypeVar

import numpy as np
import pytest

import treadle as td
from tests.samples import extremes, failed, placed, ramp, same, saxpy, shift, stir, total
from treadle import Array, f32, f64, i32, i64, u8, u32, u64

T = TypeVar("T")

COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
BITWISE = [operator.and_, operator.or_, operator.xor]
PAIRS = {
    np.float32: [(0.1, 0.7), (-7.5, 2), (3, 3), (1, 0), (np.inf, -1), (np.nan, 1), (-0.0, 5)],
    np.float64: [(0.1, 0.7), (-7.5, 2), (1e300, 1e-300)],
    np.int32: [(-7, 2), (7, -2), (5, 0), (2**31 - 1, 2), (-(2**31), -1), (4, 4)],
    np.uint32: [(7, 2), (0, 1), (2**32 - 1, 3), (5, 0)],
    np.int64: [(-(2**40), 7), (2**62, 4)],
}


@td.kernel
def first(x: Array[T]) -> T:
    return x[0]


def returned(value, dtype):
    """A Scalar that a kernel has left on the present tier."""
    return first(td.resident([value], dtype))


def agree(result, expected):
    assert isinstance(result, td.Scalar)
    same(result.read(), expected)
    assert np.isnan(expected) or np.signbit(result.read()) == np.signbit(expected)


@pytest.mark.parametrize("dtype", PAIRS)
def test_operators_equal_numpys_and_do_not_wait(compute_tier, dtype):
    is_float = np.dtype(dtype).kind == "f"
    functions = [(op, op) for op in COMPARISONS + ARITHMETIC + ([operator.truediv] if is_float else BITWISE)]
    functions += [(td.minimum, np.minimum), (td.maximum, np.maximum)]
    functions += [(op, op) for op in (lambda a, b: -a, lambda a, b: abs(a), lambda a, b: +a)]
    other = (lambda a, b: td.sqrt(b), lambda a, b: np.sqrt(b)) if is_float else (lambda a, b: ~a,) * 2
    results = []
    with td.trace() as report, np.errstate(all="ignore"):
        for pair in PAIRS[dtype]:
            a, b = (returned(each, dtype) for each in pair)
            results += [(ours(a, b), theirs(*map(dtype, pair))) for ours, theirs in [*functions, other]]
    assert report.readbacks == 0
    for result, expected in results:
        agree(result, expected)


def test_a_python_number_takes_the_other_operands_type(compute_tier):
    x, n, u = returned(0.1, f32), returned(7, i32), returned(7, u32)
    agree(x + 0.2, np.float32(0.1) + np.float32(0.2))
    agree(1 / x, 1 / np.float32(0.1))
    agree(x**2, np.float32(0.1) * np.float32(0.1))
    agree(returned(0.1, f64) * 0.3, np.float64(0.1) * 0.3)
    agree(np.float32(2) * x, np.float32(0.2))
    agree(2 - n, np.int32(-5))
    agree(n / 2, np.float32(3.5))
    agree(n * 0.5, np.float32(3.5))
    agree(n**3, np.int32(343))
    agree(1 << n, np.int32(128))
    agree(n >> 1, np.int32(3))
    agree(3 - u, np.uint32(2**32 - 4))
    agree(n + x, np.float32(7) + np.float32(0.1))
    agree(sum([x, x]), np.float32(0.2))
    with pytest.raises(OverflowError):
        n + 2**31


def test_logic_and_where(compute_tier):
    x = returned(2.0, f32)
    with td.trace() as report:
        yes, no = x > 1, x < 1
        logic = [yes & no, yes | no, yes ^ yes, ~no, yes & True]
        chosen = [td.where(yes, x, 0), td.where(no, x, -1), td.where(no, 1, 2), td.where(True, 0.5, x)]
    assert report.readbacks == 0
    assert [each.read() for each in logic] == [False, True, False, True, True]
    for result, expected in zip(chosen, [f32(2), f32(-1), i32(2), f32(0.5)], strict=True):
        agree(result, expected)


@pytest.mark.parametrize(
    ("value", "source", "target", "expected"),
    [
        (-2.7, f32, i32, np.int32(-2)),
        (1e20, f32, i32, np.int32(2**31 - 1)),
        (-1.0, f32, u32, np.uint32(0)),
        (float("nan"), f32, int, np.int32(0)),
        (0.1, f32, np.float64, np.float64(np.float32(0.1))),
        (-1, i32, u32, np.uint32(2**32 - 1)),
        (-1, i32, i64, np.int64(-1)),
        (2**24 + 1, i32, float, np.float32(2**24)),
        (300, i32, u8, np.uint8(44)),
        (2, i32, bool, np.True_),
        (True, bool, f32, np.float32(1)),
    ],
)
def test_astype(compute_tier, value, source, target, expected):
    agree(returned(value, source).astype(target), expected)


def test_conversions_to_python(compute_tier):
    x, n = returned(-2.5, f32), returned(2, i32)
    assert "Scalar" in repr(x)
    assert (float(x), int(x), bool(x), bool(x > 0)) == (-2.5, -2, True, False)
    assert (f"{x:.2f}", str(n), "abc"[n]) == ("-2.50", "2", "c")
    assert type(x.read()) is np.float32 and np.asarray(n).dtype == np.int32
    assert (x.dtype, x.shape) == (np.float32, ())
    assert float(pickle.loads(pickle.dumps(x))) == -2.5


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        (0.1, None, np.float32(0.1)),
        (3, None, np.int32(3)),
        (True, None, np.True_),
        (3, f32, np.float32(3)),
        (np.float64(0.1), None, np.float64(0.1)),
        (2**63, u64, np.uint64(2**63)),
        (np.array(2, np.uint32), None, np.uint32(2)),
        (td.vec2(1, 2), None, np.array([1, 2], np.float32)),
        ((1, 2), td.ivec2, np.array([1, 2], np.int32)),
    ],
)
def test_making_one(value, dtype, expected):
    same(td.scalar(value, dtype).read(), expected)


@pytest.mark.parametrize(
    ("misuse", "error"),
    [
        (lambda: td.scalar("1"), TypeError),
        (lambda: td.scalar(1.5, i32), TypeError),
        (lambda: td.scalar(2**31), OverflowError),
        (lambda: td.scalar(1e39), OverflowError),
        (lambda: td.scalar(1) + td.scalar(1, u32), TypeError),
        (lambda: td.scalar(1.0) & 1, TypeError),
        (lambda: td.scalar(1.0) + "1", TypeError),
        (lambda: td.scalar(1.0) + td.zeros(1), TypeError),
        (lambda: td.scalar(1.0) * ramp(100), TypeError),
        (lambda: td.scalar(1.0)[0], TypeError),
        (lambda: range(td.scalar(1.0)), TypeError),
        (lambda: float(td.scalar(td.vec2(1, 2))), TypeError),
        (lambda: td.scalar(td.vec2(1, 2))[2], IndexError),
        (lambda: td.scalar(td.vec2(1, 2)) + td.scalar(td.vec3(1, 2, 3)), TypeError),
    ],
)
def test_misuse(misuse, error):
    with pytest.raises(error):
        misuse()


def test_vectors(compute_tier):
    v = returned((1, 2, 3), td.vec3)
    assert v.shape == (3,)
    assert (2 * v + td.vec3(1, 1, 1)).read().tolist() == [3, 5, 7]
    assert td.maximum(v, 2).read().tolist() == [2, 2, 3]
    same((v / 2).astype(i32).read(), np.array([0, 1, 1], np.int32))
    assert float(v[-1]) == 3


def test_only_a_call_with_something_resident_gives_scalars(compute_tier):
    assert type(total(ramp(4))) is np.float32
    assert [type(each) for each in extremes(ramp(4))] == [np.float32] * 2
    low, high = extremes(td.resident(ramp(4)))
    assert isinstance(low, td.Scalar) and (float(low), float(high)) == (0, 3)

    @td.kernel
    def twice(x: f32) -> f32:
        return 2 * x

    for _ in range(2):
        assert type(twice(1.0)) is np.float32
        agree(twice(td.scalar(1.0)), np.float32(2))


def test_it_is_immutable(compute_tier):
    r = td.resident(ramp(4))
    before = alias = total(r)
    shift(r, 1.0)
    alias += 1
    assert (float(before), float(alias), float(total(r))) == (6, 7, 10)


def test_thousands_are_alive_at_once(compute_tier):
    r = td.zeros(2)
    sums = []
    for _ in range(3000):
        shift(r, 1.0)
        sums.append(total(r))
    assert [float(each) for each in sums[::97]] == list(range(2, 6001, 194))


def test_as_an_argument_it_is_not_read_back(compute_tier):
    x, y = td.resident(ramp(4)), td.zeros(4)
    with td.trace() as report:
        for _ in range(3):
            saxpy(total(x) / 2, x, y)
    assert report.readbacks == 0
    same(y, 9 * ramp(4))


def test_as_an_argument_on_another_tier(compute_tier):
    amount, r = returned(2.0, f32), td.zeros(3)
    for name in ("cpu", compute_tier):
        with td.using(prefer=[name]):
            shift(r, amount)
            shift(r, returned(1.0, f32) + amount)
    same(r, np.full(3, 10, np.float32))


def test_as_an_argument_on_every_tier(tier):
    r = placed(ramp(4))
    shift(r, r[3] * 2)
    shift(r, td.scalar(1))
    same(r, ramp(4) + 7)


def test_as_a_loop_bound_and_an_index(compute_tier):
    @td.kernel
    def spread(x: Array[f32], at: i32, n: i32, out: Array[f32]) -> None:
        for i in range(n):
            out[i] = x[at]

    for n in (3, 0, 5, -1):
        out = td.zeros(5)
        spread(td.resident(ramp(4)), returned(-1, i32), returned(n, i32), out)
        same(out, np.where(np.arange(5) < n, 3, 0).astype(np.float32))
    spread(td.resident(ramp(4)), 0, returned(6, i32), out)
    with pytest.raises(IndexError):
        out.read()


@pytest.mark.parametrize(("value", "dtype"), [(2**31, u32), (2**40, i64), (-(2**31) - 1, i64), (2**63, u64)])
def test_one_that_does_not_fit_its_parameter_never_wraps(compute_tier, value, dtype):
    r = td.zeros(2, i32)
    stir(r, returned(5, dtype))
    assert r.read().tolist() == [5, 5]
    with pytest.raises(OverflowError, match="i32"):
        stir(r, returned(value, dtype))
        r.read()


def test_a_wide_float_for_a_narrow_parameter(compute_tier):
    for value in (0.1, -np.inf, np.nan, 3.4e38):
        shift(r := td.zeros(1), returned(value, f64))
        same(r, np.array([value], np.float32))
    with pytest.raises(OverflowError, match="f32"):
        shift(r, returned(-1e39, f64))
        r.read()


def test_a_float_is_refused_for_an_integer(compute_tier):
    with pytest.raises(TypeError, match=r"`stir`.*`by`.*astype"):
        stir(td.zeros(2, i32), returned(1.0, f32))


def test_marks_pass_through_scalars(compute_tier):
    bad, r = total(failed()), td.zeros(3)
    shift(r, bad * 0)
    filled = td.zeros(3)
    filled.fill(bad)
    for each in (bad, bad.astype(i32), td.where(True, 1.0, bad), r, r[0], filled, td.resident(bad)):
        with pytest.raises(IndexError, match="gather"):
            each.read()
