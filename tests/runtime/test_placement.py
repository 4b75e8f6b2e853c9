"""Where calls go with no `prefer` list. A software adapter is made to pass for a GPU, beside 16 cores."""

import math

import numpy as np
import pytest

import treadle as td
from tests.conftest import DRAWING_TIERS, missing_tiers, require
from tests.processes import run_script
from treadle import Array, Array2D, f32, i32, nn
from treadle.backends import base
from treadle.backends.cuda.backend import CUDA
from treadle.runtime import placement, settings, tiers

FIRST = "webgpu" if "cuda" in missing_tiers() else "cuda"


def pretend(monkeypatch, *, has_gpu):
    monkeypatch.setattr(base, "_may_have_gpu", lambda: has_gpu)
    monkeypatch.setattr(placement, "thread_count", lambda: 16)
    monkeypatch.setattr(CUDA, "may_have_hardware", lambda: has_gpu and FIRST == "cuda")
    for tier in DRAWING_TIERS[:-1]:
        require(tier)
        monkeypatch.setattr(tiers.driver_for(tier, settings.current()), "is_software", not has_gpu)
    settings.invalidate()


@pytest.fixture
def gpu(monkeypatch):
    pretend(monkeypatch, has_gpu=True)
    yield
    settings.invalidate()


@pytest.fixture
def slow_cpu(gpu, monkeypatch):
    """Lets small work count as large, since the adapter that runs it may be slow."""
    monkeypatch.setattr(placement, "_CORE_RATE", 1e7)


@pytest.fixture(params=[True, False], ids=["hardware", "software"])
def any_adapter(request, monkeypatch):
    pretend(monkeypatch, has_gpu=request.param)
    yield
    settings.invalidate()


def axpy(a: f32, x: Array[f32], y: Array[f32]):
    for i in range(len(y)):
        y[i] += a * x[i]


saxpy, fast_saxpy = td.kernel(axpy), td.kernel(math="fast")(axpy)


@td.kernel
def pull(x: Array[f32], out: Array[f32], n: int):
    for i in range(len(out)):
        total = 0.0
        for j in range(n):
            total += 1.0 / math.sqrt(1.0 + (x[i] - x[j]) ** 2)
        out[i] = total


@td.kernel
def pull_of_later_ones(x: Array[f32], out: Array[f32]):
    for i in range(len(out)):
        for j in range(i + 1, len(x)):
            out[i] += 1.0 / math.sqrt(1.0 + (x[i] - x[j]) ** 2)


@td.kernel
def product(a: Array2D[f32], b: Array2D[f32], c: Array2D[f32]):
    for i in range(len(c)):
        for j in range(c.shape[1]):
            for k in range(len(b)):
                c[i, j] += a[i, k] * b[k, j]


@td.kernel
def smooth(x: Array[f32], n: int):
    for i in range(1, len(x)):
        for _ in range(n):
            x[i] += math.sin(x[i - 1])


@td.kernel
def count(keys: Array[f32], bins: Array[i32]):
    for i in range(len(keys)):
        bins[int(keys[i])] += 1


def zeros(*shape):
    """Memory that is never touched costs nothing."""
    return np.zeros(shape, np.float32)


def tier_of(function, *args):
    with td.trace() as report:
        function(*args)
    return report.tier


def explained(kernel, *args):
    return kernel.explain(*args).partition("this call would run on ")[2]


@pytest.mark.parametrize("cores", [1, 16])
@pytest.mark.parametrize("n", [0, 10**3, 10**6, 5 * 10**7])
def test_saxpy_on_host_arrays_goes_to_the_cpu_at_any_size(gpu, monkeypatch, n, cores):
    monkeypatch.setattr(placement, "thread_count", lambda: cores)
    assert explained(saxpy, 2.0, zeros(n), zeros(n)).startswith("cpu: it should take")


def test_much_work_on_little_data_goes_to_the_gpu(gpu):
    for n, tier in ((256, "cpu"), (65536, FIRST)):
        assert explained(pull, zeros(n), zeros(n), n).startswith(tier)
        assert explained(pull_of_later_ones, zeros(n), zeros(n)).startswith(tier)
    for n, tier in ((64, "cpu"), (2048, FIRST)):
        assert explained(product, zeros(n, n), zeros(n, n), zeros(n, n)).startswith(tier)


def test_work_that_is_not_parallel_stays_on_the_cpu(gpu):
    assert explained(pull, zeros(10**7), zeros(4), 10**7).startswith("cpu: it should take")
    assert explained(smooth, zeros(10**5), 10**5).startswith("cpu: a loop of it must run in order")


def test_the_fast_path_leaves_the_cpu_when_a_number_makes_the_work_large(slow_cpu):
    x, out = zeros(500), zeros(500)
    assert [tier_of(pull, x, out, n) for n in (2, 2, 3, 500, 500, 4)] == ["cpu"] * 3 + [FIRST] * 2 + ["cpu"]
    assert (out == 4).all()


def test_the_tier_of_an_entry_or_of_fast_maths_does_not_depend_on_size(gpu):
    @td.compute(workgroup_size=4)
    def mark(x: Array[f32]):
        x[td.global_id().x] = 1.0

    assert tier_of(fast_saxpy, 2.0, zeros(4), zeros(4)) == tier_of(mark.dispatch, 1, zeros(4)) == FIRST

    @td.program
    def marking(x: Array[f32]):
        mark.dispatch(1, x)

    assert tier_of(marking, zeros(4)) == FIRST


def test_a_prefer_list_is_followed_whatever_the_size(gpu):
    with td.using(prefer=["webgl2", "cpu"]):
        assert tier_of(saxpy, 2.0, zeros(4), zeros(4)) == "webgl2"
        assert explained(count, zeros(4), np.zeros(4, np.int32)).endswith("it cannot run on webgl2")


def test_operations_on_host_arrays_go_by_their_work(gpu, monkeypatch):
    x = np.arange(3000, dtype=np.int32)
    operations = [td.sum, td.inclusive_scan, lambda x: td.take(x, x), lambda x: td.scatter_add(x * 0, x, 1)]
    assert {tier_of(operation, x) for operation in operations} == {"cpu"}
    assert tier_of(td.sum, td.resident(x)) == FIRST
    monkeypatch.setattr(placement, "_CORE_RATE", 1e5)
    settings.invalidate()
    assert tier_of(td.inclusive_scan, x) == FIRST


def test_a_program_on_host_arrays_goes_by_the_work_of_all_its_trips(slow_cpu):
    table = np.ones(500, np.float32)

    @td.program
    def steps(x: Array[f32], trips):
        scratch = td.zeros_like(x)
        for _ in td.loop(max_iterations=trips):
            saxpy(1.0, table, scratch)
            scratch = td.copy(scratch)
        saxpy(1.0, scratch, x)

    for trips, tier in ((2, "cpu"), (60, FIRST)):
        assert tier_of(steps, x := zeros(500), trips) == tier
        assert (x == trips).all()
    assert tier_of(steps, td.zeros(500), 2) == FIRST


def test_a_program_goes_by_the_work_that_its_numbers_ask_for(slow_cpu, tmp_path):
    @td.program
    def step(x: Array[f32], out: Array[f32], pairs: i32, gain: f32):
        pull(x, out, 2 * pairs)
        saxpy(gain, x, out)

    step.plan(zeros(500), zeros(500), 1, 1.0).save(tmp_path / "step.trdl")
    for run in (step, td.load(tmp_path / "step.trdl")):
        for pairs, tier in ((1, "cpu"), (250, FIRST), (2, "cpu")):
            assert tier_of(run, zeros(500), out := zeros(500), pairs, 0.5) == tier
            assert (out == 2 * pairs).all()


def test_a_resident_moves_to_the_first_gpu_and_stays_on_any(gpu):
    x, y, bins = td.zeros(8), td.zeros(8), td.zeros(2, np.int32)
    with td.using(prefer=["cpu"]):
        saxpy(1.0, x, y)
    assert tier_of(saxpy, 1.0, x, y) == FIRST
    x, y = td.zeros(8), td.zeros(8)
    with td.using(prefer=["webgl2"]):
        saxpy(1.0, x, y)
    assert explained(saxpy, 1.0, x, y) == "webgl2: its Residents lie on webgl2"
    assert tier_of(saxpy, 1.0, x, y) == "webgl2"
    assert tier_of(count, y, bins) == FIRST


def test_a_software_adapter_keeps_no_resident(monkeypatch):
    pretend(monkeypatch, has_gpu=False)
    x, y = td.zeros(8), td.zeros(8)
    with td.using(prefer=["webgpu"]):
        saxpy(1.0, x, y)
    assert tier_of(saxpy, 1.0, x, y) == "cpu"


@td.fragment
def shade(position: td.vec2, levels: Array[f32]) -> td.vec4:
    return td.vec4(levels[0], 0.0, 0.0, 1.0)


@pytest.mark.parametrize("how", ["calls", "fused", "program"])
@pytest.mark.parametrize("tier", DRAWING_TIERS)
def test_a_loop_of_kernels_and_draws_settles(any_adapter, tier, how):
    canvas, (force, speed, place) = td.Canvas(4, 4, tier=tier), (td.full(8, 1.0) for _ in range(3))

    def step(force, speed, place):
        saxpy(1.0, force, speed)
        saxpy(1.0, speed, place)

    step = {"calls": step, "fused": fused(step), "program": td.program(step)}[how]
    for _ in range(5):
        with td.trace() as report:
            step(force, speed, place)
            shade.draw(canvas, place)
    assert (report.tier, report.uploads, report.readbacks) == (tier, 0, 0)
    assert place.read()[0] == 21


def fused(function):
    def run(*args):
        with td.fuse():
            function(*args)

    return run


def test_calls_follow_a_buffer_that_was_given_out(any_adapter):
    import wgpu

    runtime = td.Runtime(wgpu.gpu.request_adapter_sync().request_device_sync())
    x, y = td.full(8, 1.0), td.zeros(8)
    runtime.buffer(y)
    for _ in range(2):
        with td.trace() as report:
            saxpy(1.0, x, y)
    assert (report.tier, report.uploads, report.readbacks) == ("webgpu", 0, 0)


def test_no_driver_is_loaded_for_calls_that_cannot_gain(tmp_path):
    run_script(
        tmp_path,
        """
        import sys
        from treadle.backends import base

        base._may_have_gpu = lambda: True

        @td.kernel
        def double(x: Array[f32]):
            for i in range(len(x)):
                x[i] *= 2.0

        @td.program
        def twice(x: Array[f32]):
            double(x)
            double(x)

        x = np.ones(10**6, np.float32)
        double(x), twice(x)
        assert td.sum(x) == 8 * len(x) and len(td.inclusive_scan(x[:0])) == 0
        assert not {"wgpu", "moderngl", "cffi"} & sys.modules.keys()
        """,
    )


def test_a_default_device_for_tensors_is_the_gpu(gpu):
    assert nn.Device().tier == FIRST


def test_a_program_of_tensors_starts_on_their_tier(gpu, monkeypatch):
    x = nn.Device("cpu").tensor([1.0, 2.0])

    @td.program
    def double():
        return x * 2

    monkeypatch.setattr(placement.Placer, "place", lambda *args: pytest.fail("it needs no placement"))
    assert double().tolist() == double().tolist() == [2, 4]
