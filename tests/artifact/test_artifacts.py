"""`plan.save` and `td.load`, as a user meets them."""

import dataclasses
import enum
import os
import struct

import numpy as np
import pytest

import treadle as td
from tests import saved_programs
from tests.processes import ROOT, run_script
from tests.samples import inner, saxpy
from tests.saved_programs import CORPUS, N, Pair, contents, floats
from treadle import Array, f32, f64, i32, vec2, vec4


@pytest.fixture
def through(tmp_path):
    def save_and_load(program, *args, **kwargs):
        program.plan(*args, **kwargs).save(tmp_path / "a.trdl")
        return td.load(tmp_path / "a.trdl")

    return save_and_load


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Every file is written once, on the CPU tier, and then loaded on each."""
    folder = tmp_path_factory.mktemp("saved")
    with td.using(prefer=["cpu"]):
        for name, (program, make) in CORPUS.items():
            program.plan(*make(0)).save(folder / f"{name}.trdl")
    return folder


@pytest.mark.parametrize("name", CORPUS)
def test_a_loaded_plan_gives_the_bits_of_its_program(name, saved, compute_tier):
    program, make = CORPUS[name]
    loaded = td.load(saved / f"{name}.trdl")
    for seed in (1, 0):
        ours, theirs = make(seed), make(seed)
        with td.trace() as report:
            result = loaded(*ours)
        assert compute_tier in {group.tier for group in report.groups}
        assert contents(result) == contents(program.py_func(*theirs))
        assert contents(ours) == contents(theirs)


def test_it_takes_as_many_dispatches_as_its_program(saved, compute_gpu):
    for name in ("relax", "resources", "nested"):
        program, make = CORPUS[name]
        counts = []
        for run in (program, td.load(saved / f"{name}.trdl")):
            with td.trace() as report:
                run(*make(0))
            counts.append((report.dispatches, [group.calls for group in report.groups]))
        assert counts[0] == counts[1]


def test_it_runs_on_every_tier_that_takes_the_program(saved, tier):
    x, index = floats(3), np.arange(N, dtype=np.int32) % 5
    expected = np.float32(-2.0) * x + saved_programs.WEIGHTS[index]
    assert np.array_equal(td.load(saved / "weighed.trdl")(x, index), expected)


def test_an_entry_with_a_barrier_needs_a_gpu_as_before(through, compute_gpu):
    loaded = through(saved_programs.mirrored, floats(0))
    assert np.array_equal(loaded(floats(1)), floats(1).reshape(-1, 16)[:, ::-1].ravel())
    with td.using(prefer=["cpu"]), pytest.raises(td.TierError, match="no form"):
        loaded(floats(1))


def test_draws_go_to_the_tier_of_the_canvas(saved, canvas_on):
    ours, theirs, rest = canvas_on(16, 12), canvas_on(16, 12), saved_programs.some_scene(1)[1:]
    td.load(saved / "picture.trdl")(ours, *rest)
    saved_programs.picture(theirs, *rest)
    assert len(np.unique(ours.read())) > 4
    assert np.array_equal(ours.read(), theirs.read())


def test_a_file_is_the_same_whichever_tier_planned_it(saved, tmp_path, compute_gpu):
    program, make = CORPUS["operations"]
    program.plan(*make(0)).save(tmp_path / "a.trdl")
    assert (tmp_path / "a.trdl").read_bytes() == (saved / "operations.trdl").read_bytes()


def test_another_process_needs_no_source(saved, tmp_path):
    np.save(tmp_path / "bodies.npy", (args := saved_programs.some_bodies(1))[0])
    script = f"""
        bodies = np.load("bodies.npy")
        model = np.array(((1.0, 2.0), 1.5, 1), bodies.dtype)
        centre, third = td.load({str(saved / "structs.trdl")!r})(bodies, model, [[0, 1], [-1, 1]], stride=2)
        print(centre.tobytes().hex(), third.kind)
    """
    centre, third = saved_programs.structs(*args)
    assert run_script(tmp_path, script).stdout.split() == [centre.tobytes().hex(), str(third.kind)]


def test_the_file_of_revision_1_still_runs(compute_tier):
    loaded = td.load(ROOT / "tests" / "revision_1.trdl")
    x = np.array([3, -1, 4, -1, 5, -9, 2, 6], np.float32)
    doubled, steps, total = loaded(x.copy(), 100.0)
    assert (steps, total) == (4, 144.0)
    assert np.array_equal(doubled, 16 * x)


def test_a_failure_shows_its_line(saved, compute_tier):
    with pytest.raises(IndexError, match=r'(?s)look_up.*"saved_programs.py", line \d+.*table\[index\[i\]\]'):
        td.load(saved / "weighed.trdl")(floats(0), np.full(N, N, np.int32))
    assert str(ROOT).encode() not in (saved / "weighed.trdl").read_bytes()


def test_captured_residents_and_scalars_are_its_own(through, compute_tier):
    state, step = td.resident(floats(1)), td.resident(np.float32([0.5, 1.0]))
    gain = inner(step, td.copy(step))
    untouched = td.zeros(1 << 20)

    @td.program
    def advance(x: Array[f32]):
        saxpy(gain, x, state)
        return state, untouched[5]

    loaded, x = through(advance, floats(2)), floats(2)
    once = np.float32(1.25) * x + floats(1)
    assert np.array_equal(loaded(x)[0], once)
    assert np.array_equal(loaded(x)[0], np.float32(1.25) * x + once)
    assert np.array_equal(state.read(), floats(1))
    assert os.path.getsize(loaded._path) < 10_000


def test_an_argument_that_is_captured_too_is_the_argument(through):
    state = td.zeros(N)

    @td.program
    def bump(x: Array[f32]):
        saxpy(1.0, td.full(N, 2.0, f32), state)
        return x[0]

    assert through(bump, state)(np.ones(N, np.float32)) == 3


def test_a_captured_canvas_is_its_own(through):
    canvas = td.Canvas(16, 12)

    @td.program
    def paint(field: td.Array2D[f32]):
        saved_programs.shade.draw(canvas, field, 1.0)

    loaded = through(paint, field := np.ones((12, 16), np.float32))
    loaded(field)
    assert (loaded.canvases[0].read() == (255, 0, 0, 255)).all()
    assert (canvas.read() == (0, 0, 0, 255)).all()


def test_a_texture_is_an_argument(through, webgpu):
    @td.fragment
    def show(pos: vec2, image: td.Texture) -> vec4:
        return image.load(int(pos.x), int(pos.y))

    @td.program
    def paint(canvas, image):
        show.draw(canvas, image)

    runtime, canvas = td.Runtime(), td.Canvas(4, 4, "webgpu")
    first, second = np.random.default_rng(0).integers(0, 256, (2, 4, 4, 4), np.uint8)
    through(paint, canvas, runtime.texture(first))(canvas, runtime.texture(second))
    assert np.array_equal(canvas.read(), second)

    @td.program
    def paint_image(canvas, image: td.Texture):
        show.draw(canvas, image)

    through(paint_image, canvas, second)(canvas, first)
    assert np.array_equal(canvas.read(), first)


def test_residents_stay_on_the_device_and_in_a_fuse_scope(saved, compute_tier):
    loaded, x = td.load(saved / "relax.trdl"), td.resident(floats(0))
    with td.trace() as report, td.fuse():
        result = loaded(x, limit=td.scalar(0.01))
    assert report.readbacks == 0
    assert isinstance(result[0], td.Resident)
    assert contents(result) == contents(saved_programs.relax(floats(0), 0.01))


@pytest.mark.parametrize("length", [0, 5])
def test_operations_take_arrays_of_any_length(through, length, compute_tier):
    @td.program
    def sums(x: Array[i32], rows: Array[td.mat3]):
        return td.inclusive_scan(x), td.copy(rows)

    x, rows = np.arange(length, dtype=np.int32), floats(0, length, 3, 3)
    assert contents(through(sums, x, rows)(x, rows)) == contents((np.cumsum(x, dtype=np.int32), rows))


def test_wide_numbers_survive(through, compute_tier):
    @td.program
    def total(x: Array[f64]):
        return td.sum(x) + 1e-300

    x = floats(0).astype(np.float64)
    assert contents(through(total, x)(x)) == contents(total(x))


def test_a_reduction_under_two_conditions_stays_parallel(through, compute_gpu):
    @td.kernel
    def least(x: Array[f32], mask: Array[f32]) -> i32:
        best, at = 9.0, -1
        for i in range(len(x)):
            if x[i] < best and mask[i] > 0.0:
                best, at = x[i], i
        return at

    @td.program
    def masked(x: Array[f32], mask: Array[f32]):
        return least(x, mask)

    x, mask = floats(1), floats(2)
    assert through(masked, x, mask)(x, mask) == np.where(mask > 0, x, 9).argmin()


def test_a_loop_that_runs_in_order_still_does(through):
    @td.kernel
    def running(x: Array[f32]) -> None:
        for i in range(1, len(x)):
            x[i] += x[i - 1]

    @td.program
    def prefix(x: Array[f32]):
        running(x)

    with pytest.warns(td.SequentialWarning):
        loaded = through(prefix, x := floats(0))
    loaded(x)
    assert np.array_equal(x, np.cumsum(floats(0)))
    with td.using(prefer=["webgl2"]), pytest.raises(td.TierError):
        loaded(x)


def test_a_method_is_saved_without_its_object(through):
    class Model:
        weights = td.resident(floats(1))

        @td.program
        def score(self, x: Array[f32]):
            return inner(self.weights, x)

    assert through(Model().score, floats(2))(floats(3)) == inner(floats(1), floats(3))


class Mode(enum.Enum):
    QUICK, SLOW = "q", "s"


@td.program
def repeated(x: Array[f32], times: i32, mode=Mode.QUICK, kernel=saxpy, tilt=np.float32(2)):  # noqa: B008
    for _ in range(times):
        kernel(tilt, td.copy(x), x)


def test_what_a_recording_relies_on_must_stay(through):
    loaded = through(repeated, floats(0), 2)
    loaded(x := np.ones(N, np.float32), td.scalar(2), Mode.QUICK, saxpy)
    assert (x == 9).all()
    for name, value in {"times": 3, "mode": Mode.SLOW, "kernel": inner, "tilt": np.float32(3)}.items():
        with pytest.raises(TypeError, match=f"program `repeated`, parameter `{name}`"):
            loaded(x, **{"times": 2, name: value})


def test_a_dataclass_is_matched_by_its_fields(saved):
    other = dataclasses.make_dataclass("Other", ["label", "right", "left"])
    result = td.load(saved / "nested.trdl")(
        other("pair", floats(2), floats(1)), {"gain": 3}, floats(7), scale=0
    )
    assert result["answer"].dot == inner(floats(1), floats(2))
    assert np.array_equal(result[7].left, floats(1))


SHARED = floats(0)


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        (
            (Pair(floats(0, 5), floats(1)), {"gain": 3}, floats(2)),
            r"`pair.left`.*shape \(48,\), but got.*\(5,\)",
        ),
        ((Pair(floats(0), np.zeros(N)), {"gain": 3}, floats(2)), "`pair.right`.*float32.*but got.*float64"),
        ((Pair(floats(0), floats(1), "x"), {"gain": 3}, floats(2)), "`pair.label`.*'pair', but got 'x'"),
        (((floats(0), floats(1)), {"gain": 3}, floats(2)), "a Pair with the fields left, right, label"),
        ((Pair(floats(0), floats(1)), {"gain": 4}, floats(2)), r"options\['gain'\].*3, but got 4"),
        ((Pair(floats(0), floats(1)), {}, floats(2)), "a dict with the keys"),
        ((Pair(floats(0), floats(1)), {"gain": 3}), "`rest`.*a tuple of 1"),
        ((Pair(SHARED, SHARED), {"gain": 3}, floats(2)), "the same object as `pair.left`"),
        ((Pair(SHARED, SHARED[:]), {"gain": 3}, floats(2)), "overlaps"),
        ((Pair(SHARED, np.broadcast_to(SHARED[0], N)), {"gain": 3}, floats(2)), "read-only"),
        ((), "missing a required argument: 'pair'"),
    ],
)
def test_a_wrong_argument_is_named(saved, args, complaint):
    with pytest.raises(TypeError, match=complaint):
        td.load(saved / "nested.trdl")(*args)


def test_what_a_file_cannot_hold_is_refused_and_leaves_the_old_file(tmp_path):
    class Options:
        gain = 2.0

    @td.program
    def scaled(x: Array[f32], options):
        saxpy(options.gain, td.copy(x), x)

    (path := tmp_path / "a.trdl").write_bytes(b"old")
    with pytest.raises(td.ArtifactError, match=r"`scaled` cannot be saved.*`options` takes a Options"):
        scaled.plan(floats(0), Options()).save(path)
    assert path.read_bytes() == b"old"


def test_a_failed_write_leaves_nothing_behind(tmp_path):
    (folder := tmp_path / "a.trdl").mkdir()
    with pytest.raises(OSError, match=r"a\.trdl"):
        saved_programs.halved.plan(floats(0)).save(folder)
    assert os.listdir(tmp_path) == ["a.trdl"]


def test_a_program_cannot_call_a_loaded_plan(saved):
    loaded = td.load(saved / "entry.trdl")

    @td.program
    def outer(x: Array[f32]):
        return loaded(x)

    with pytest.raises(td.CompileError, match="calling a loaded plan"):
        outer(floats(0))


def test_another_revision_gives_both_numbers_and_the_command(saved, tmp_path):
    data = (saved / "entry.trdl").read_bytes()
    assert data[:8] == b"TRDL" + struct.pack("<I", 1)
    (tmp_path / "a.trdl").write_bytes(data[:4] + struct.pack("<I", 7) + data[8:])
    with pytest.raises(td.ArtifactError, match=r"revision 7.*revision 1.*treadle build .* -o .*a\.trdl"):
        td.load(tmp_path / "a.trdl")
    with pytest.raises(FileNotFoundError):
        td.load(tmp_path / "absent.trdl")
