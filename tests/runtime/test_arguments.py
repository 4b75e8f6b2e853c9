"""What a call accepts and refuses. Refusals are also tried after good calls have opened the short path."""

import array
import ctypes
import enum
import pickle
import tracemalloc
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import pytest

import treadle as td
from tests.samples import add, add_2d, ramp, same, saxpy, shift, stir, total
from treadle import Array, f32, f64, i32, i64, u8, u32, u64

T = TypeVar("T")
Real = TypeVar("Real", f32, f64)


class Mode(enum.IntEnum):
    OFF = 0
    ON = 1


@td.struct
class Line:
    slope: f32
    offset: i32


class OnlyDLPack:
    def __init__(self, values, device=1):
        self.__dlpack__ = values.__dlpack__
        self.__dlpack_device__ = lambda: (device, 0)


def fresh(kernel):
    return td.kernel(kernel.py_func)


def read_only(values):
    values.flags.writeable = False
    return values


def misaligned(values):
    made = np.zeros(values.nbytes + 1, np.uint8)[1:].view(values.dtype).reshape(values.shape)
    made[...] = values
    return made


def windows(n):
    return np.lib.stride_tricks.as_strided(ramp(n), (n,), (0,))


WRONG = {
    "dtype": (lambda: (1.0, np.arange(4.0), ramp(4)), r"`x`.*float64.*astype\(np.float32\)"),
    "dtype of one size": (lambda: (1.0, ramp(4), ramp(4, np.int32)), r"`y`.*int32"),
    "resident dtype": (lambda: (1.0, td.arange(4), td.zeros(4)), r"`x`.*int32"),
    "rank": (lambda: (1.0, ramp(4).reshape(4, 1), ramp(4)), r"`x`.*\(4, 1\).*reshape"),
    "resident rank": (lambda: (1.0, td.zeros(4), td.zeros((4, 1))), r"`y`.*reshape"),
    "no axes": (lambda: (1.0, np.array(1, np.float32), ramp(4)), r"`x`.*shape"),
    "list": (lambda: (1.0, [1.0] * 4, ramp(4)), r"`x`.*list.*np.asarray"),
    "None": (lambda: (1.0, ramp(4), None), r"`y`.*NoneType"),
    "number for array": (lambda: (1.0, 2.0, ramp(4)), r"`x`.*float"),
    "Scalar for array": (lambda: (1.0, td.scalar(2.0), ramp(4)), r"`x`.*Scalar"),
    "array for number": (lambda: (ramp(4), ramp(4), ramp(4)), r"`a`.*array"),
    "Resident for number": (lambda: (td.zeros(1), ramp(4), ramp(4)), r"`a`.*r\[0\]"),
    "text": (lambda: ("1", ramp(4), ramp(4)), r"`a`.*str"),
    "complex": (lambda: (np.complex64(1), ramp(4), ramp(4)), r"`a`.*complex"),
    "vector Scalar": (lambda: (td.scalar(td.vec2(1, 2)), td.zeros(4), td.zeros(4)), r"`a`.*vec2"),
    "read-only": (lambda: (1.0, ramp(4), read_only(ramp(4))), r"`y`.*read-only.*copy"),
    "masked": (lambda: (1.0, np.ma.masked_equal(ramp(4), 1), ramp(4)), r"`x`.*mask"),
    "other device": (lambda: (1.0, OnlyDLPack(ramp(4), device=2), ramp(4)), r"`x`.*CPU"),
    "same array": (lambda: (1.0, x := ramp(4), x), r"`y`.*overlaps `x`.*copy"),
    "shifted": (lambda: (1.0, (x := ramp(7))[3:], x[:4]), r"`y`.*overlaps `x`"),
    "reversed": (lambda: (1.0, (x := ramp(4))[::-1], x), r"`y`.*overlaps `x`"),
    "through a buffer": (lambda: (1.0, memoryview(x := ramp(4)), x), r"`y`.*overlaps `x`"),
    "overlaps itself": (lambda: (1.0, ramp(4), windows(4)), r"`y`.*overlap"),
    "same Resident": (lambda: (1.0, r := td.zeros(4), r), r"`y`.*same Resident.*td.copy"),
    "too few": (lambda: (1.0, ramp(4)), r"missing.*'y'"),
    "too many": (lambda: (1.0, ramp(4), ramp(4), 1), r"too many"),
}


@pytest.fixture
def warm_saxpy(tier):
    for _ in range(2):
        for factor in (1.0, td.scalar(1.0), np.float32(1)):
            saxpy(factor, ramp(4), ramp(4))
            saxpy(factor, td.zeros(4), td.zeros(4))
    return saxpy


@pytest.mark.parametrize("case", WRONG)
def test_a_wrong_argument_names_the_kernel_the_parameter_and_the_fix(warm_saxpy, case):
    make, pattern = WRONG[case]
    for kernel in (fresh(saxpy), warm_saxpy):
        with pytest.raises(TypeError, match=f"`saxpy`.*{pattern}"), td.trace() as report:
            kernel(*make())
        assert not report.groups


def test_host_arrays_may_share_what_is_not_written(tier):
    for _ in range(2):
        x, out = read_only(ramp(4)), ramp(4)
        add(x, x, out)
        same(out, 2 * x)
        table = ramp(8).reshape(4, 2)
        saxpy(1.0, table[:, 0], table[:, 1])
        assert table.tolist() == [[0, 1], [2, 5], [4, 9], [6, 13]]
        halves = ramp(8)
        saxpy(1.0, halves[:4], halves[4:])
        assert halves.tolist() == [0, 1, 2, 3, 4, 6, 8, 10]


LAYOUTS = {
    "contiguous": np.array,
    "transposed": np.asfortranarray,
    "strided": lambda a: np.repeat(np.repeat(a, 2, 0), 3, 1)[::2, ::3],
    "reversed": lambda a: a[::-1, ::-1].copy()[::-1, ::-1],
    "byte-swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "misaligned": misaligned,
    "field": lambda a: np.rec.fromarrays([a.astype(np.uint8), a]).view(np.ndarray)["f1"],
    "subclass": lambda a: a.copy().view(type("Subclass", (np.ndarray,), {})),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(3, 5), (1, 1), (0, 5), (3, 0)])
def test_any_layout_is_read_and_written(tier, layout, shape):
    values = ramp(shape[0] * shape[1]).reshape(shape)
    for arrange in (np.array, LAYOUTS[layout], LAYOUTS[layout], np.array):
        x, y = arrange(values), arrange(10 * values)
        add_2d(x, y)
        assert (x.tolist(), y.tolist()) == (values.tolist(), (11 * values).tolist())


def test_writing_a_column_changes_only_that_column(tier):
    table = np.zeros((5, 3), np.float32)
    saxpy(2.0, np.broadcast_to(np.float32(1), 5), table[:, 1])
    assert table.tolist() == [[0, 2, 0]] * 5


def test_memory_maps(tier, tmp_path):
    ramp(1000).tofile(tmp_path / "x")
    x = np.memmap(tmp_path / "x", np.float32, "r")
    y = np.memmap(tmp_path / "y", np.float32, "w+", shape=1000)
    saxpy(2.0, x, y)
    y.flush()
    same(np.fromfile(tmp_path / "y", np.float32), 2 * ramp(1000))
    with pytest.raises(TypeError, match="read-only"):
        saxpy(2.0, y, x)


@pytest.mark.parametrize("kind", ["array", "memoryview", "ctypes", "dlpack"])
def test_buffers_and_dlpack(tier, kind):
    holder = {"array": array.array("f", [1, 2, 3]), "ctypes": (ctypes.c_float * 3)(1, 2, 3)}.get(
        kind, ramp(3) + 1
    )
    passed = {"memoryview": memoryview, "dlpack": OnlyDLPack}.get(kind, lambda each: each)(holder)
    out = np.zeros(3, np.float32)
    for _ in range(2):
        shift(passed, 1.0)
        saxpy(1.0, passed, out)
    assert (list(holder), out.tolist()) == ([3, 4, 5], [5, 7, 9])


def test_bytes_are_an_array_of_u8(compute_tier):
    @td.kernel
    def upper(text: Array[u8], out: Array[u8]) -> None:
        for i in range(len(text)):
            out[i] = td.u8(text[i] & ~32)

    upper(b"hello", out := bytearray(b"......."))
    assert out == b"HELLO.."
    with pytest.raises(TypeError, match="read-only"):
        upper(b"hello", b"other")


def test_empty_arrays(compute_tier):
    for make in (np.asarray, td.resident):
        saxpy(1.0, make(ramp(0)), make(ramp(0)))
        assert float(total(make(ramp(0)))) == 0


def test_an_empty_host_array_may_be_both_read_and_written(compute_tier):
    @td.kernel
    def copy_some(x: Array[f32], y: Array[f32], seen: Array[f32]) -> None:
        for i in range(len(seen)):
            seen[i] = 1
            if i < len(y):
                y[i] = x[i]

    copy_some(empty := ramp(0), empty, seen := ramp(3))
    assert seen.tolist() == [1, 1, 1]


def test_an_array_that_is_too_large(tier):
    with pytest.raises(ValueError, match=r"`x`.*2,147,483,647"):
        saxpy(1.0, np.broadcast_to(np.float32(0), 2**31), ramp(4))


def test_an_array_that_changes_between_calls_is_looked_at_again(tier):
    x = ramp(4)
    for _ in range(2):
        shift(x, 1.0)
    x.resize(6, refcheck=False)
    shift(x, 1.0)
    assert x.tolist() == [3, 4, 5, 6, 1, 1]
    with pytest.raises(TypeError, match="read-only"):
        shift(read_only(x), 1.0)


def test_a_packed_array_is_vectors_or_rows(compute_tier):
    @td.kernel
    def swap(points: Array[td.vec3]) -> None:
        for i in range(len(points)):
            points[i] = points[i].zyx

    r = td.resident(ramp(6).reshape(2, 3))
    swap(r)
    add_2d(np.ones((2, 3), np.float32), r)
    assert r.read().tolist() == [[3, 2, 1], [6, 5, 4]]
    for wrong in (td.zeros((2, 4)), td.zeros(6), np.zeros((3, 2), np.float32)):
        with pytest.raises(TypeError, match=r"`points`.*\(i, 3\)"):
            swap(wrong)


def storing(declared, stored=None):
    stored = stored or declared

    @td.kernel
    def store(value: declared, unused: declared, out: Array[stored]) -> None:
        for i in range(len(out)):
            out[i] = value

    return store


@pytest.mark.parametrize(
    ("declared", "good", "bad"),
    [
        (i32, [-(2**31), 2**31 - 1], [2**31, -(2**31) - 1, 2**100]),
        (i32, [np.int64(-5)], [np.int64(2**31)]),
        (u32, [0, 2**32 - 1], [-1, 2**32]),
        (u32, [np.int32(5)], [np.int32(-1)]),
        (i64, [-(2**63), 2**63 - 1], [2**63]),
        (u64, [2**64 - 1], [-1, 2**64]),
        (f32, [0.1, 3.4e38, float("inf"), float("nan")], [3.5e38, -1e300]),
        (f32, [np.float64(0.1)], [np.float64(1e39)]),
        (f32, [3, 2**100, True], [2**128, 10**400]),
        (f64, [0.1, 2**100], [10**400]),
        (td.ivec2, [(1, -2)], [(1, 2**31)]),
    ],
)
@pytest.mark.parametrize("make", [np.array, td.resident])
def test_a_number_that_does_not_fit(tier, declared, good, bad, make):
    store = storing(declared)
    out = make(td.zeros(1, declared))
    for value in good * 2:
        store(value, value, out)
        same(out, np.array([value], out.dtype))
    for value in bad:
        with pytest.raises(OverflowError, match=r"`store`.*`value`"):
            store(value, good[0], out)
        with pytest.raises(OverflowError, match=r"`store`.*`unused`"):
            store(good[0], value, out)
    same(out, np.array([good[-1]], out.dtype))


@pytest.mark.parametrize(
    ("declared", "good", "bad"),
    [
        (i32, 1, [1.0, np.float32(1), None, np.timedelta64(1, "s")]),
        (bool, True, [1, 0.0, "yes"]),
        (Mode, 1, [2, enum.IntEnum("Other", "ONE").ONE]),
        (td.vec2, (1, 2), [(1,), (1, 2, 3), ("a", "b"), 1.0, "ab", td.vec3(1, 2, 3)]),
        (td.ivec2, np.array([1, 2]), [np.array([1.0, 2.0]), np.array([1, 2, 3]), np.array([[1, 2]])]),
        (td.Fixed[f32, 2], [1, 2], [[1], [1, [2]], td.zeros(2)]),
        (Line, Line(1.0, 2), [(1.0, 2), {"slope": 1.0}]),
    ],
)
def test_a_value_of_the_wrong_kind(compute_tier, declared, good, bad):
    store, out = storing(declared), td.zeros(1, declared)
    for _ in range(2):
        store(good, good, out)
    for value in bad:
        with pytest.raises(TypeError, match=r"`store`.*`value`"):
            store(value, good, out)


def test_a_value_is_taken_as_it_was_at_the_call(compute_tier):
    store, weights = storing(td.Fixed[f32, 2]), ramp(2)
    outs = [td.zeros((1, 2)) for _ in range(3)]
    for out in outs:
        store(weights, weights, out)
        weights += 1
    assert [out.read()[0].tolist() for out in outs] == [[0, 1], [1, 2], [2, 3]]


def test_an_argument_that_breaks_the_proof_is_noticed_at_any_call(tier):
    @td.kernel
    def scatter(x: Array[f32], stride: i32) -> None:
        for i in td.parallel(4):
            x[stride * i] = 1.0

    for r in (td.zeros(4), ramp(4)):
        for kind in (int, td.scalar):
            for _ in range(2):
                scatter(r, kind(1))
            with pytest.raises(td.RaceError):
                scatter(r, kind(0))


def test_a_shorter_array_is_noticed_at_any_call(tier):
    for make in (np.asarray, td.resident):
        for _ in range(2):
            saxpy(1.0, make(ramp(4)), make(ramp(4)))
        for _ in range(2):
            with pytest.raises(IndexError, match="saxpy"):
                saxpy(1.0, make(ramp(3)), out := make(ramp(4)))
                np.asarray(out)


@td.kernel
def scale(x: Array[T], factor: T, out: Array[T]) -> None:
    for i in range(len(out)):
        out[i] = x[i] * factor


@pytest.mark.parametrize("make", [np.array, td.resident])
def test_a_type_variable_is_fixed_at_each_call(tier, make):
    for dtype in (np.float32, np.int32, np.uint32, np.float32, np.int32, np.float64, np.int64):
        out = make(ramp(3, dtype))
        scale(make(ramp(3, dtype)), 3, out)
        same(out, 3 * ramp(3, dtype))


def test_a_type_variable_must_agree_with_itself_and_its_constraints(tier):
    @td.kernel
    def halve(x: Array[Real]) -> None:
        for i in range(len(x)):
            x[i] /= 2

    for _ in range(2):
        scale(ramp(3), 0.5, ramp(3))
        halve(ramp(3))
    with pytest.raises(TypeError, match=r"`out`.*int32"):
        scale(ramp(3), 0.5, ramp(3, np.int32))
    with pytest.raises(TypeError, match=r"`factor`.*i32"):
        scale(ramp(3, np.int32), 0.5, ramp(3, np.int32))
    with pytest.raises(TypeError, match=r"`x`.*Real must be one of f32, f64"):
        halve(ramp(3, np.int32))
    with pytest.raises(TypeError, match=r"`x`.*object"):
        scale(ramp(3, object), 1, ramp(3, object))


def test_a_type_variable_for_numbers_alone(compute_tier):
    @td.kernel
    def plus(a: T, b: T) -> T:
        return a + b

    cases = [(1, 2, i32(3)), (1, 0.5, f32(1.5)), (np.float64(1), 0.1, f64(1.1)), (2, np.uint32(1), u32(3))]
    cases += [(td.scalar(1, u32), 2, u32(3)), (td.scalar(1.0), 2, f32(3))]
    for a, b, expected in cases * 2:
        same(plus(a, b), expected)


@td.kernel
def apply(function: Callable[[f32], f32], x: Array[f32]) -> None:
    for i in range(len(x)):
        x[i] = function(x[i])


def test_functions_as_arguments(tier):
    def times(factor):
        return lambda value: factor * value

    def plus_offset(value):
        return value + offset

    r, expected = td.resident(ramp(3)), ramp(3)
    for offset in (1.0, 2.0):
        for function in (plus_offset, times(offset), times(-3.0), abs, plus_offset):
            apply(function, r)
            expected = function(expected)
    same(r, expected)
    with pytest.raises(TypeError, match=r"`apply`.*`function`"):
        apply(2.0, r)


def test_a_function_that_is_made_again_is_not_compiled_again(cpu):
    def call():
        apply(lambda value: value + 1, ramp(3))

    call()
    known = len(apply._instances)
    call()
    assert len(apply._instances) == known


def test_keywords_and_defaults(tier):
    @td.kernel
    def affine(x: Array[f32], /, self: f32 = 2.0, *, offset: f32 = 1.0) -> None:
        for i in range(len(x)):
            x[i] = self * x[i] + offset

    r = td.zeros(1)
    for _ in range(2):
        r.fill(1)
        affine(r)
        affine(r, 3.0)
        affine(r, offset=0.0, self=0.5)
        assert r.read()[0] == 5
    saxpy(y=r, a=2.0, x=np.ones(1, np.float32))
    assert r.read()[0] == 7
    for args, kwargs in [
        ((r, 1.0, 1.0), {}),
        ((r,), {"ofset": 1.0}),
        ((r, 1.0), {"self": 1.0}),
        ((), {"x": r}),
    ]:
        with pytest.raises(TypeError, match="`affine`"):
            affine(*args, **kwargs)


def test_a_kernel_looks_like_its_function():
    assert (stir.__name__, stir.__doc__) == ("stir", "Calls of it do not commute.")
    stir.py_func(values := [1, 2], 3)
    assert values == [34, 65]
    assert pickle.loads(pickle.dumps(stir)) is stir


def test_what_cannot_be_a_kernel():
    with pytest.raises(TypeError, match="def"):
        td.kernel("fast")
    with pytest.raises(ValueError, match="fast"):
        td.kernel(stir.py_func, math="quick")


def test_contiguous_arrays_are_not_copied_on_the_cpu(cpu):
    x, y = (np.ones((1000, 1000), np.float32) for _ in range(2))
    kernel = fresh(add_2d)
    kernel(x[:9], y[:9])
    total(x[0])
    tracemalloc.start()
    kernel(x, y)
    total(x.ravel())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 10
