"""Other libraries' arrays on the GPU, as arguments. `Exported` stands for any library that has DLPack."""

import gc
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import treadle as td
from tests.samples import add, add_2d, failed, gather, placed, ramp, same, saxpy, shift, total
from treadle import Array, Array2D, f32, i32, linalg, mat2, nn, vec3
from treadle.backends.cuda.stream import until
from treadle.runtime import dlpack, libraries
from treadle.runtime.settings import current
from treadle.runtime.tiers import driver_for


class Exported:
    """A view of device memory, which indexes as NumPy does."""

    def __init__(self, ghost, device=(2, 0)):
        self.ghost, self.device = ghost, device

    def __getitem__(self, index):
        return Exported(self.ghost[index])

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, *, stream=None, max_version=None):
        return dlpack.capsule_of(self.ghost, self.device, max_version)


def exported(values, view=lambda array: array):
    """Gives a Resident, and a view of its memory as another library's array."""
    owner = td.resident(values)
    return owner, Exported(
        view(dlpack.ghost_of(td.share(owner).__dlpack__(max_version=(1, 0)), is_read_only=False))
    )


VIEWS = {
    "whole": lambda a: a,
    "odd length": lambda a: a[:1001],
    "unaligned": lambda a: a[1:1025],
    "every third": lambda a: a[2::3],
    "reversed": lambda a: a[::-1],
    "empty": lambda a: a[5:5],
}
each_view = pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)


@each_view
def test_a_kernel_works_in_place_and_touches_nothing_else(cuda, view):
    expected = ramp(4096)
    owner, x = exported(expected, view)
    with td.trace() as report:
        shift(x, 0.5)
        result = total(x)
    assert (report.tier, report.uploads, report.readbacks, type(result)) == ("cuda", 0, 0, td.Scalar)
    view(expected)[:] += 0.5
    same(owner, expected)
    with td.using(prefer=["cpu"]):
        assert result.read() == total(view(expected))


steps = st.builds(slice, st.integers(0, 2), st.none(), st.integers(1, 2)) | st.just(slice(None, None, -1))


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.permutations(range(3)), st.tuples(steps, steps, steps))
def check_layouts(order, index):
    @td.kernel
    def number(x: td.Array3D[f32]):
        for i, j, k in td.grid(*x.shape):
            x[i, j, k] += 10000 * i + 100 * j + k

    def view(array):
        return array.transpose(order)[index]

    owner, x = exported(expected := ramp(5 * 6 * 7).reshape(5, 6, 7), view)
    number(x)
    same(td.copy(x), view(owner.read()))
    view(expected)[:] += np.tensordot([10000, 100, 1], np.indices(view(expected).shape), 1)
    same(owner, expected)


def test_any_layout_of_three_axes(cuda):
    check_layouts()


def test_vectors_and_matrices_whose_components_lie_apart(cuda):
    @td.kernel
    def turn(points: Array[vec3], frames: Array[mat2], pick: i32):
        for i in range(len(points)):
            points[i] = points[i].zxy + frames[i][0, 1] + frames[i][pick, pick]

    points, frames = ramp(30).reshape(3, 10), ramp(40).reshape(2, 2, 10)
    owner, ours = exported(points, np.transpose)
    turn(ours, exported(frames, np.transpose)[1], 1)
    same(owner, points[[2, 0, 1]] + frames[1, 0] + frames[1, 1])


@each_view
@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.float64])
def test_operations_take_them_with_no_copy(cuda, view, dtype):
    values = np.random.default_rng(0).integers(0, 200, 4096).astype(dtype)
    x, plain = exported(values, view)[1], view(values)
    with td.trace() as report:
        found = td.sort_by(x), td.inclusive_scan(x), td.compact(x, lambda v: v > 50), td.sum(x)
    assert (report.uploads, report.readbacks) == (0, 0)
    expected = np.sort(plain), np.cumsum(plain), plain[plain > 50], plain.sum()
    assert all(np.array_equal(ours.read(), right) for ours, right in zip(found, expected, strict=True))


def test_operations_on_rows_and_into_a_view(cuda):
    values = ramp(60).reshape(6, 10)
    owner, x = exported(values, np.transpose)
    same(td.take(x, [7, 59]), values.T.take([7, 59]))
    same(td.take(x, [3], axis=0), values.T[[3]])
    td.scatter_add(x[:, 0], [2, 2, 9], x[:3, 0])
    np.add.at(values[0], [2, 2, 9], values[0, :3].copy())
    same(owner, values)


@each_view
def test_a_fuse_scope_fuses_them(cuda, view):
    (first, x), (second, y) = exported(ramp(4096), view), exported(expected := ramp(4096), view)
    with td.fuse() as scope:
        shift(x, 1.0)
        saxpy(2.0, x, y)
    view(expected)[:] += 2 * view(first.read())
    same(second, expected)
    assert len(scope.report.groups) == 1 or not view(expected).size


def test_views_that_overlap_keep_their_order_in_a_fuse_scope(cuda):
    (_, x), out = exported(np.zeros(8192, f32)), td.zeros(4096)
    with td.fuse():
        shift(x[2048:6144], 1.0)
        add(x[:4096], x[:4096], out)
    same(out, np.repeat(f32([0, 2]), 2048))


@td.program
def relax(x, y):
    for _ in td.loop(max_iterations=3):
        saxpy(1.0, x, y)
        saxpy(-0.5, y, x)
    return total(x), td.sort_by(y)


def test_a_program_takes_any_layout_at_each_call(cuda, tmp_path):
    relax.plan(td.zeros(512), td.zeros(512)).save(tmp_path / "relax.trdl")
    for program in (relax, td.load(tmp_path / "relax.trdl"), relax.py_func):
        for index in (slice(512), slice(1, 513), slice(None, None, 2), slice(512)):
            (owner, x), expected, y = exported(ramp(1024)), ramp(1024), td.full(512, 1.0)
            found = program(x[index], y)
            with td.using(prefer=["cpu"]):
                right = relax(expected[index], np.ones(512, f32))
            same(owner, expected)
            assert found[0].read() == right[0] and np.array_equal(found[1], right[1])


class Described(Exported):
    """An array of a library that can be asked, so that its calls have a fast path."""

    __module__ = "described"
    nbytes, itemsize = property(lambda self: self.ghost.nbytes), property(lambda self: self.ghost.itemsize)


@pytest.fixture
def described(cuda, monkeypatch):
    def describe(array):
        return array.ghost.ctypes.data, array.ghost.shape, (array.ghost.dtype, array.ghost.flags.c_contiguous)

    monkeypatch.setitem(libraries.LIBRARIES, "described", libraries.ArrayLibrary(lambda device: 0, describe))
    return lambda x: Described(x.ghost)


def test_repeated_calls_need_no_export_and_still_check_their_arrays(described, monkeypatch):
    (owner, x), expected, exports = exported(ramp(64)), ramp(64), []
    export, axpy = Exported.__dlpack__, td.kernel(saxpy.py_func)
    monkeypatch.setattr(
        Exported, "__dlpack__", lambda *args, **more: exports.append(1) or export(*args, **more)
    )
    for _ in range(3):
        exports.clear()
        for first, second in [(0, 32), (4, 48), (1, 33), (2, 35)]:
            for length in (8, 7):
                axpy(1.0, described(x[first:][:length]), described(x[second:][:length]))
                expected[second:][:length] += expected[first:][:length]
    assert not exports
    axpy(1.0, described(x[:16:2]), described(x[32:40]))
    expected[32:40] += expected[:16:2]
    with pytest.raises(TypeError, match="overlaps"):
        axpy(1.0, described(x[:8]), described(x[4:12]))
    same(owner, expected)


def test_a_repeated_call_holds_its_array_and_reports_its_failure(described):
    (_, x), values, index = exported(np.zeros(4, f32)), placed(ramp(4)), td.full(4, 9)
    for _ in range(3):
        gather(values, index, out := described(x))
        held = weakref.ref(out)
        del out
        with pytest.raises(IndexError):
            td.wait()
        assert held() is None


def test_solvers_take_them(cuda):
    matrix = linalg.csr(np.diag(f32([1, 2, 4])))
    (_, b), (owner, out) = exported(f32([1, 0, 4, 0, 16]), lambda a: a[::2]), exported(np.zeros(3, f32))
    linalg.spmv(matrix, b, out)
    same(owner, f32([1, 8, 64]))
    np.testing.assert_allclose(linalg.cg(matrix, b).x.read(), [1, 2, 4], rtol=1e-5)


def test_a_resident_may_be_made_of_one(cuda):
    owner, x = exported(values := ramp(12).reshape(3, 4), np.transpose)
    made, converted, written = td.resident(x), td.resident(x, i32), td.zeros_like(x)
    written.write(x)
    owner.fill(0.0)
    same(made, values.T), same(converted, values.T.astype(i32)), same(written, values.T)


def test_it_may_be_copied_where_cuda_is_not_preferred(cuda):
    x = exported(ramp(7))[1]
    with td.using(prefer=["cpu"]):
        same(td.resident(x[::2]), ramp(7)[::2])


def test_tensors_and_meshes_take_a_copy(cuda):
    x = exported(values := ramp(6).reshape(3, 2))[1]
    (layer := nn.Linear(2, 3, bias=False)).load_state_dict({"weight": x})
    same((nn.Device().tensor(x) + x).data(), 2 * values)
    same(layer.weight.data(), values)
    assert repr(td.Mesh(x)) == "Mesh(1 triangles)"


@pytest.mark.parametrize("call", [lambda x: shift(x, 1.0), td.sum, lambda x: relax(x, td.zeros(4))])
def test_without_the_tier_the_error_says_why(call):
    with td.using(cuda_device=99), pytest.raises(td.TierError, match=r"(?s)cuda: .*copy it to the CPU"):
        call(Exported(ramp(4)))


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda r, x: saxpy(1.0, x[:8], x[4:12]), "overlaps `x`"),
        (lambda r, x: saxpy(1.0, x, x), "overlaps `x`"),
        (lambda r, x: saxpy(1.0, r, x), "overlaps `x`"),
        (lambda r, x: relax(x[:8], x[4:12]), "overlaps"),
        (lambda r, x: shift(Exported(read_only(x.ghost[:])), 1.0), "read-only"),
        (lambda r, x: td.scatter_add(Exported(read_only(x.ghost[:])), [0], 1.0), "read-only"),
        (lambda r, x: shift(Exported(np.lib.stride_tricks.as_strided(x.ghost, [4], [0])), 1.0), "overlap"),
        (lambda r, x: shift(Exported(x.ghost.view(np.float16)), 1.0), "holds float16; convert"),
        (lambda r, x: add_2d(x, x), "shape"),
        (lambda r, x: shift(Exported(x.ghost, (2, 1)), 1.0), r"GPU 1.*cuda_device=1"),
    ],
)
def test_a_wrong_one_is_refused(cuda, call, words):
    owner, x = exported(ramp(16))
    with pytest.raises(TypeError, match=words):
        call(owner, x)
    same(owner, ramp(16))


@td.kernel
def running(x: Array[f32]):
    for i in range(1, len(x)):
        x[i] += x[i - 1]


@td.fragment
def shade(position: td.vec2, field: Array2D[f32]) -> td.vec4:
    return td.vec4(field[0, 0])


@pytest.mark.filterwarnings("ignore::treadle.SequentialWarning")
def test_it_is_never_moved_to_another_tier(cuda):
    owner, x = exported(ramp(16))
    for prefer in (None, ["cpu", "cuda"]):
        with td.using(prefer=prefer), td.trace() as report:
            with pytest.raises(td.TierError, match=r"(?s)in order.*td\.resident"):
                running(x)
            shift(x, 0.0)
            relax(x[:0], td.zeros(0))
        assert {group.tier for group in report.groups} == {"cuda"}
    with td.using(prefer=["cpu"]), pytest.raises(td.TierError, match="`prefer` leaves"):
        shift(x, 1.0)
    with pytest.raises(td.TierError, match=r"td\.resident"):
        shade.draw(td.Canvas(2, 2, "cpu"), Exported(x.ghost.reshape(4, 4)))
    same(owner, ramp(16))


def test_a_failure_is_raised_once_by_a_wait_or_by_the_next_call(cuda):
    (_, out), other = exported(np.zeros(2, f32)), td.zeros(2)
    shift(other, 0.0), shift(other, 0.0)
    for notice in (
        td.wait,
        lambda: shift(other, 1.0),
        lambda: td.sum(other),
        lambda: relax(other, td.zeros(2)),
    ):
        gather(ramp(4), np.int32([1, 9]), out)
        until(driver_for("cuda", current()).stream.is_idle)
        with pytest.raises(IndexError, match="index 9"):
            notice()
        shift(out, 1.0)
        td.wait()
    same(other, np.zeros(2, f32))


def test_a_failed_value_that_reaches_one_is_raised_again(cuda):
    bad = failed()
    with pytest.raises(IndexError):
        bad.read()
    saxpy(1.0, bad, exported(np.zeros(4, f32))[1])
    with pytest.raises(IndexError):
        td.wait()


def test_it_is_held_no_longer_than_it_is_needed(cuda):
    x = exported(ramp(16))[1][::2]
    memory = weakref.ref(x.ghost)
    shift(x, 1.0)
    del x
    td.wait()
    gc.collect()
    assert memory() is None
