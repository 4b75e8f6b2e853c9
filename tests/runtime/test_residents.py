"""Residents: making, reading, writing, viewing and destroying them."""

import copy
import gc
import itertools
import pickle
from typing import TypeVar

import numpy as np
import pytest

import treadle as td
from tests.conftest import TIERS, require
from tests.samples import add, add_2d, placed, ramp, same, saxpy, shift
from treadle import Array, f32, f64, i32, i64, u8, u32, u64
from treadle.backends.host import HostAllocation

T = TypeVar("T")
DTYPES = [np.float32, np.float64, np.int32, np.uint32, np.int64, np.uint64, np.uint8, np.bool_]


@td.struct
class Body:
    position: td.vec3
    tag: i32


@td.kernel
def touch(x: Array[T]) -> None:
    for i in range(len(x)):
        x[i] = x[i]


@td.kernel
def touch_bytes(x: Array[u8]) -> None:
    for i in range(len(x)):
        x[i] = td.u8(x[i])


def test_it_takes_a_private_copy(tier):
    source = ramp(5)
    r = td.resident(source)
    source[:] = -1
    shift(r, 1.0)
    same(r.read(), ramp(5) + 1)
    assert (source == -1).all()


def test_every_read_is_a_fresh_array(tier):
    r = placed(ramp(5))
    first = r.read()
    first[:] = 9
    second = np.asarray(r)
    shift(r, 1.0)
    same(second, ramp(5))
    same(np.from_dlpack(r), ramp(5) + 1)
    same(np.asarray(r, np.float64), ramp(5, np.float64) + 1)
    assert list(r) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        (2.5, None, np.array([2.5], np.float32)),
        (3, None, np.array([3], np.int32)),
        (True, None, np.array([True])),
        (np.float64(2.5), None, np.array([2.5])),
        (np.array(7, np.uint32), None, np.array([7], np.uint32)),
        (3, u64, np.array([3], np.uint64)),
        ([1, 2.5], None, np.array([1, 2.5], np.float32)),
        ([[1, 2], [3, 4]], None, np.array([[1, 2], [3, 4]], np.int32)),
        ([], None, np.zeros(0, np.float32)),
        (range(3), None, ramp(3, np.int32)),
        (b"ab", None, np.array([97, 98], np.uint8)),
        ([2**40], i64, np.array([2**40])),
        ([0.1], f64, np.array([0.1])),
        (np.arange(3), None, np.arange(3)),
        (np.arange(3), float, ramp(3)),
        (np.arange(3.0), "int32", ramp(3, np.int32)),
        (ramp(3).astype(">f4"), None, ramp(3)),
        (ramp(6).reshape(2, 3).T, None, ramp(6).reshape(2, 3).T),
        (td.vec3(1, 2, 3), None, np.array([[1, 2, 3]], np.float32)),
        ([1, 2], td.ivec2, np.array([[1, 2]], np.int32)),
        ([td.vec2(1, 2), td.vec2(3, 4)], None, np.array([[1, 2], [3, 4]], np.float32)),
        (td.mat2(1, 2, 3, 4), None, np.array([[[1, 2], [3, 4]]], np.float32)),
        (Body(td.vec3(1, 2, 3), 4), None, np.array([((1, 2, 3), 4)], Body.dtype)),
        ([Body(td.vec3(1, 2, 3), 4)] * 2, None, np.array([((1, 2, 3), 4)] * 2, Body.dtype)),
        (np.zeros(2, Body.dtype), Body, np.zeros(2, Body.dtype)),
    ],
)
def test_what_a_value_becomes(value, dtype, expected):
    r = td.resident(value, dtype)
    assert (r.shape, r.dtype, len(r)) == (expected.shape, expected.dtype, len(expected))
    assert (r.ndim, r.size, r.nbytes) == (expected.ndim, expected.size, expected.nbytes)
    same(r.read(), expected)


def test_pythons_complex_numbers_have_parts_of_32_bits():
    np.testing.assert_array_equal(td.resident([1j]).read(), np.array([1j], np.complex64), strict=True)


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: td.resident("text"), TypeError),
        (lambda: td.resident(None), TypeError),
        (lambda: td.resident({1: 2}), TypeError),
        (lambda: td.resident([1j], f32), TypeError),
        (lambda: td.resident(np.zeros(2, "datetime64[s]")), TypeError),
        (lambda: td.resident(np.zeros(2, np.complex64), f32), TypeError),
        (lambda: td.resident(np.ma.masked_equal(ramp(3), 1)), TypeError),
        (lambda: td.resident([[1], [2, 3]]), ValueError),
        (lambda: td.resident(ramp(4), td.vec3), ValueError),
        (lambda: td.resident(2**31), OverflowError),
        (lambda: td.resident([2**70]), OverflowError),
        (lambda: td.resident([-1], u32), OverflowError),
        (lambda: td.resident([256], u8), OverflowError),
        (lambda: td.resident([float("nan")], i32), OverflowError),
        (lambda: td.resident(1e39), OverflowError),
        (lambda: td.zeros(-1), ValueError),
        (lambda: td.zeros(2.5), TypeError),
        (lambda: td.zeros(2**31), ValueError),
        (lambda: td.zeros((2**16, 2**16)), ValueError),
        (lambda: td.zeros(3, str), TypeError),
        (lambda: td.full(3, 1.5, i32), TypeError),
        (lambda: td.full(3, 300, u8), OverflowError),
        (lambda: td.arange(0, 5, 0), ValueError),
        (lambda: td.arange(2**40), ValueError),
        (lambda: td.Resident([1.0], f32), TypeError),
    ],
)
def test_what_cannot_be_a_resident(make, error):
    with pytest.raises(error):
        make()


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: td.zeros(3), np.zeros(3, np.float32)),
        (lambda: td.zeros((2, 0, 3), u8), np.zeros((2, 0, 3), np.uint8)),
        (lambda: td.zeros(np.int64(2), td.vec3), np.zeros((2, 3), np.float32)),
        (lambda: td.zeros(2, Body), np.zeros(2, Body.dtype)),
        (lambda: td.zeros_like(np.ones((2, 2))), np.zeros((2, 2))),
        (lambda: td.zeros_like(td.arange(3), bool), np.zeros(3, bool)),
        (lambda: td.zeros_like(td.zeros(2, Body)), np.zeros(2, Body.dtype)),
        (lambda: td.full((2, 2), 1.5), np.full((2, 2), 1.5, np.float32)),
        (lambda: td.full(2, 7), np.full(2, 7, np.int32)),
        (lambda: td.full(2, 7, f64), np.full(2, 7.0)),
        (lambda: td.full(2, td.vec2(1, 2)), np.array([[1, 2]] * 2, np.float32)),
        (lambda: td.full(2, 1.0, td.vec2), np.ones((2, 2), np.float32)),
        (lambda: td.full(2, td.scalar(3, u32)), np.full(2, 3, np.uint32)),
        (lambda: td.arange(4), ramp(4, np.int32)),
        (lambda: td.arange(4, dtype=f32), ramp(4)),
        (lambda: td.arange(9, 0, -4), np.array([9, 5, 1], np.int32)),
        (lambda: td.arange(0, 1, 0.25), ramp(4) / 4),
        (lambda: td.arange(3, 1), ramp(0, np.int32)),
        (lambda: td.copy(ramp(3)), ramp(3)),
        (lambda: td.resident(td.arange(3), f32), ramp(3)),
    ],
)
def test_the_other_ways_to_make_one(make, expected):
    same(make().read(), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("n", [0, 1, 7, 1031])
def test_every_type_and_length_survives_the_device(tier, dtype, n):
    values = (np.arange(n) * 37 % 251 % (2 if dtype is np.bool_ else 251)).astype(dtype)
    r = td.resident(values)
    (touch_bytes if dtype is np.uint8 else touch)(r)
    same(r, values)
    same(td.copy(r), values)
    r.write(values[::-1])
    same(r, values[::-1])
    r.fill(dtype(1))
    same(r, np.ones(n, dtype))
    if n:
        assert r[-1].dtype == dtype and r[-1].read() == 1


def test_transfers_and_copies_keep_every_bit(tier):
    bits = np.array([0x7FC00001, 0xFF800001, 0x80000000, 0x00000001, 0x7F800000], np.uint32)
    r = placed(ramp(5))
    r.write(bits.view(np.float32))
    same(td.copy(r).read().view(np.uint32), bits)
    r.fill(-0.0)
    assert np.signbit(r.read()).all()


def test_a_transfer_of_many_megabytes(tier):
    values = np.random.default_rng(0).random(5_000_003, np.float32)
    r = placed(values)
    same(r, values)
    r.fill(3.0)
    assert (r.read() == 3).all()


def test_it_is_uploaded_once_and_never_read_back(tier):
    with td.trace() as report:
        x, y = td.resident(ramp(100)), td.zeros(100)
        assert report.uploads == 0
        for _ in range(5):
            saxpy(1.0, x, y)
        duplicate = td.copy(y)
        y.write(x)
        y.fill(2.0)
    assert (report.uploads, report.readbacks) == (int(tier != "cpu"), 0)
    same(duplicate, 5 * ramp(100))


@pytest.mark.parametrize("order", list(itertools.permutations(TIERS, 3)), ids="-".join)
def test_it_moves_between_tiers(order):
    x, y = td.resident(ramp(9)), td.zeros(9)
    for name in order * 2:
        require(name)
        with td.using(prefer=[name]):
            saxpy(1.0, x, y)
            shift(x, 1.0)
    same(y, 6 * ramp(9) + 15)


@pytest.mark.parametrize("change", ["write", "fill", "copy"])
def test_a_change_from_the_host_reaches_every_tier_that_had_the_old_contents(tier, change):
    r, out = td.resident(ramp(4)), td.zeros(4)
    for name in (tier, "cpu", tier):
        with td.using(prefer=[name]):
            add(r, ramp(4), out)
    ones = np.ones(4, np.float32)
    {"write": lambda: r.write(ones), "fill": lambda: r.fill(1), "copy": lambda: r.write(placed(ones))}[
        change
    ]()
    for name in ("cpu", tier):
        with td.using(prefer=[name]):
            add(r, ramp(4), out)
            same(out, ramp(4) + 1)


def test_write_takes_the_value_as_it_was(tier):
    r, source, other = placed(ramp(4)), ramp(4) + 10, placed(ramp(4) + 20)
    r.write(source)
    source[:] = 0
    same(r, ramp(4) + 10)
    r.write(other)
    shift(other, 1.0)
    same(r, ramp(4) + 20)
    r.write(r)
    r.write(r.read().tolist())
    same(r, ramp(4) + 20)


@pytest.mark.parametrize("source", [np.asarray, td.resident, placed])
def test_write_may_change_the_size(tier, source):
    r = placed(ramp(4))
    for n in (300, 0, 2):
        r.write(source(ramp(n)))
        shift(r, 1.0)
        assert r.shape == (n,)
        same(r, ramp(n) + 1)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda r: r.write([0.5] * 4), TypeError),
        (lambda r: r.write(td.zeros(4)), TypeError),
        (lambda r: r.write(np.full(4, 2**40)), OverflowError),
        (lambda r: r.write(3), ValueError),
        (lambda r: r.write("1234"), TypeError),
        (lambda r: r.fill(0.5), TypeError),
        (lambda r: r.fill(td.scalar(0.5)), TypeError),
        (lambda r: r.fill(td.scalar(2**31, u32)), OverflowError),
        (lambda r: r.fill(2**31), OverflowError),
        (lambda r: r.fill([1, 2, 3]), ValueError),
        (lambda r: r.fill(None), TypeError),
        (lambda r: r.__setitem__(0, 0.5), TypeError),
    ],
)
def test_a_refused_change_leaves_the_contents(change, error):
    r = td.arange(4)
    with pytest.raises(error):
        change(r)
    same(r, ramp(4, np.int32))


def test_fill_with_a_vector_a_struct_and_a_scalar(tier):
    r = placed(ramp(3003).reshape(1001, 3))
    r.fill(td.vec3(1, 2, 3))
    same(r, np.tile(ramp(3) + 1, (1001, 1)))
    r.fill(r[5, 1] * 2)
    same(r, np.full((1001, 3), 4, np.float32))
    bodies = td.zeros(5, Body)
    touch(bodies)
    bodies.fill(Body(td.vec3(1, 2, 3), 4))
    same(bodies, np.array([((1, 2, 3), 4)] * 5, Body.dtype))
    assert bodies[2].read().tag == 4


def test_an_element_is_a_snapshot(tier):
    r = placed(ramp(12).reshape(4, 3))
    picked = [r[1, 2], r[-1, -3], r[np.int64(2), 0], r[td.scalar(-1), 1], r[1, td.scalar(1)]]
    row = r[2]
    r.fill(0)
    assert all(isinstance(each, td.Scalar) for each in picked)
    assert [float(each) for each in picked] == [5, 9, 6, 10, 4]
    assert row.read().tolist() == [6, 7, 8]


def test_indexing_does_not_wait(compute_gpu):
    r, index = placed(ramp(12).reshape(4, 3)), td.arange(3)
    touch(index)
    with td.trace() as report:
        picked = [r[3, 1], r[index[2], index[1]], r[-index[1], -index[1]]]
    assert report.readbacks == 0
    assert [float(each) for each in picked] == [10, 7, 11]


@pytest.mark.parametrize("index", [(4, 0), (-5, 0), (0, 3), (0, -4), (2**31 - 1, 1), (1, 2**31 - 1)])
def test_an_index_out_of_range(tier, index):
    r = placed(ramp(12).reshape(4, 3))
    with pytest.raises(IndexError):
        r[index]
    with pytest.raises(IndexError):
        r[tuple(map(td.scalar, index))].read()
    same(r, ramp(12).reshape(4, 3))


@pytest.mark.parametrize("index", [slice(1.0, 3), 1.0, [0, 1], (), True, td.scalar(1.0)], ids=repr)
def test_what_is_no_index(index):
    with pytest.raises(TypeError):
        td.zeros(4)[index]


def test_views_are_the_same_resident(tier):
    r = td.resident(ramp(6))
    grid = r.reshape(2, -1)
    assert (grid.shape, r.reshape((3, 2)).shape, grid.ravel().shape) == ((2, 3), (3, 2), (6,))
    shift(r, 1.0)
    add_2d(np.ones((2, 3), np.float32), grid)
    same(r, ramp(6) + 2)
    with pytest.raises(TypeError, match="same Resident"):
        saxpy(1.0, r, grid.ravel())
    with pytest.raises(ValueError, match="reshape"):
        r.reshape(4, 2)
    del r
    gc.collect()
    same(grid, ramp(6).reshape(2, 3) + 2)


USES = {
    "read": lambda r: r.read(),
    "read_async": lambda r: r.read_async(),
    "asarray": np.asarray,
    "write": lambda r: r.write(ramp(4)),
    "source of a write": lambda r: td.zeros(4).write(r),
    "fill": lambda r: r.fill(0),
    "index": lambda r: r[0],
    "reshape": lambda r: r.reshape(2, 2),
    "copy": td.copy,
    "call": lambda r: shift(r, 0.0),
}


@pytest.mark.parametrize("use", USES)
def test_using_a_destroyed_resident_or_its_view(tier, use):
    r = placed(ramp(4))
    view = r.ravel()
    shift(r, 0.0)
    view.destroy()
    r.destroy()
    for each in (r, view):
        with pytest.raises(TypeError, match="destroyed"):
            USES[use](each)


def test_a_view_does_not_outlive_a_change_of_size(tier):
    r = placed(ramp(100))
    view = r.ravel()
    r.write(ramp(2))
    with pytest.raises(TypeError, match="size changed"):
        shift(view, 0.0)
    view.destroy()
    same(r, ramp(2))


def test_new_zeros_never_show_what_a_freed_buffer_held(tier):
    for _ in range(3):
        r = td.zeros(100_000)
        shift(r, 1.0)
        assert (r.read() == 1).all()
        r.destroy()


def test_host_memory_is_reused_only_after_its_last_view_has_gone():
    view = HostAllocation(1 << 20).data[8:].view(np.float32)
    address = view.ctypes.data - 8
    other = HostAllocation(1 << 20)
    assert other.handle != address
    del view
    assert HostAllocation(1 << 20).handle == address


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda r: pickle.loads(pickle.dumps(r))])
def test_pythons_own_copies_are_independent(tier, duplicate):
    r = placed(ramp(4))
    other = duplicate(r)
    shift(r, 1.0)
    same(other, ramp(4))


def test_numpy_never_computes_with_one_by_accident():
    r = td.zeros(3)
    for accident in (
        lambda: ramp(3) + r,
        lambda: r * 2,
        lambda: bool(r),
        lambda: r == 0,
        lambda: r != ramp(3),
    ):
        with pytest.raises((TypeError, ValueError)):
            accident()


def test_a_buffer_is_sound_after_its_resident_died_in_a_cycle(tier):
    @td.kernel
    def double(a: td.Array[td.f32]) -> None:
        for i in range(len(a)):
            a[i] *= 2

    for _ in range(3):
        cycle = [td.resident(np.ones(77, np.float32))]
        double(cycle[0])
        assert cycle[0].read().sum() == 154
        cycle.append(cycle)
        del cycle
        gc.collect()
