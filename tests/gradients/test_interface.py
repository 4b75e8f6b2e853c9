"""What `td.grad` and its like take, give and refuse."""

import dataclasses
import gc
import pickle

import numpy as np
import pytest

import treadle as td
from treadle import Array, f32, f64, i32, vec2

X = np.float32([1, 2, 3])


@td.kernel
def weighted(x: Array[f32], k: float, n: int = 1) -> f32:
    total = 0.0
    for i in range(len(x)):
        x[i] *= x[i]
        total += k * n * x[i]
    return total


def test_a_call_has_the_value_and_the_effects_of_the_function(compute_tier):
    value, (d_k, d_x) = td.value_and_grad(weighted, ("k", 0))(x := X.copy(), 0.5, n=2)
    assert (value, d_k, d_x.tolist(), x.tolist(), d_x.dtype) == (14, 28, [2, 4, 6], [1, 4, 9], np.float32)
    with td.trace() as report:
        value, d_x = td.value_and_grad(weighted)(x := td.resident(X), 0.5)
    assert (type(value), type(d_x), report.readbacks) == (td.Scalar, td.Resident, 0)
    assert (d_x.read().tolist(), x.read().tolist()) == ([1, 2, 3], [1, 4, 9])
    assert pickle.loads(pickle.dumps(td.grad(weighted, "k")))(X.copy(), 3) == 14


def test_a_gradient_in_a_slice_writes_the_slice(cpu):
    whole = td.resident(np.float32([1, 2, 3, 4]))
    assert td.grad(weighted)(whole[::2], 1.0).read().tolist() == [2, 6]
    assert whole.read().tolist() == [1, 2, 9, 4]


def test_other_floats_need_no_further_recording_and_keep_their_digits(cpu):
    function = td.jit(lambda x, k: np.sum(x * x * (k / 3)))
    gradient = td.value_and_grad(function)
    for dtype in (f32, f64):
        for k in (0.1, 0.2, 0.3, 0.7):
            value, slope = gradient(x := X.astype(dtype), k)
            assert (value, value.dtype, slope.tolist()) == (function(x, k), dtype, (2 * x * (k / 3)).tolist())
    assert len(gradient._recordings) == 3


@td.struct
class Body:
    place: vec2
    kind: i32
    mass: f32


@dataclasses.dataclass
class World:
    bodies: Array[Body]
    wind: vec2
    count: i32


def test_a_gradient_has_the_type_of_its_parameter(compute_tier):
    @td.kernel
    def energy(world: World, probe: Body) -> f32:
        total = 0.0
        for i in range(world.count):
            body = world.bodies[i]
            total += body.mass * body.kind * td.dot(body.place, world.wind) * probe.mass
        return total

    bodies = np.array([((1, 2), 3, 4), ((5, 6), 7, 8)], Body.dtype)
    d_world, d_probe = td.grad(energy, (0, 1))(World(bodies, vec2(1, 10), 1), Body(vec2(0), 5, 2.0))
    assert d_world.bodies.tobytes() == np.array([((24, 240), 0, 126), ((0, 0), 0, 0)], Body.dtype).tobytes()
    assert (list(d_world.wind), d_world.count, d_probe.mass, d_probe.kind) == ([24, 48], 0, 252, 0)


def test_a_pullback_serves_many_times_whatever_becomes_of_the_arguments(compute_tier):
    _, pullback = td.vjp(weighted)(x := td.resident(X), 0.5)
    x.fill(9)
    for _ in range(2):
        assert pullback(2.0).read().tolist() == [2, 4, 6]
        assert pullback(x=np.float32([1, 0, 2])).read().tolist() == [2, 0, 12]
    assert pullback().read().tolist() == [0, 0, 0]
    with pytest.raises(ValueError, match=r"cotangent of `x` must have the shape \(3,\), not \(2,\)"):
        pullback(x=np.float32([1, 2]))
    with pytest.raises(TypeError, match="`k`, which is no array"):
        pullback(k=1.0)


def test_a_gradient_may_be_called_in_a_program_and_saved(compute_tier, tmp_path):
    @td.program
    def descend(x: Array[f32], rate: float):
        for _ in td.loop(max_iterations=2):
            step(td.grad(swung)(x), rate, x)

    x, plain = td.resident(X), X.copy()
    descend.plan(x, 0.1).save(tmp_path / "descend.trdl")
    descend(x, 0.1), td.load(tmp_path / "descend.trdl")(x, 0.2)
    for rate in (0.1, 0.1, 0.2, 0.2):
        step(td.grad(swung)(plain), rate, plain)
    assert x.read().tolist() == plain.tolist() != X.tolist()


@td.kernel
def step(slope: Array[f32], rate: float, x: Array[f32]):
    for i in range(len(x)):
        x[i] -= rate * slope[i]


@td.jit
def swung(x, steps=40):
    y = x.copy()
    for _ in range(steps):
        y[1:] += 0.01 * np.sin(y[:-1])
        y[:] = y[np.arange(len(y)) // 2] * 0.1 + 0.9 * y
    return y.sum() + y.max()


def test_memory_grows_as_the_root_of_a_loops_length(cpu):
    def peak(steps):
        x, gradient = td.full(10_000, 0.5), td.grad(swung)
        gc.collect()  # Otherwise an earlier gradient's arrays might be freed between the two readings.
        before = td.memory().bytes
        gradient(x, steps).read()
        return td.memory().bytes - before

    assert 0 < peak(1000) <= 4 * peak(100)


def test_a_loop_with_no_bound_gets_the_room_that_it_needs(cpu):
    @td.jit
    def grown(x):
        while x.sum() < 3000:
            x += 1e-3 * x
        return x.sum()

    for gradient in (lambda x: td.grad(grown)(x), lambda x: td.vjp(grown)(x)[1](1.0)):
        np.testing.assert_allclose(gradient(x := np.ones(3)), x, rtol=1e-9)


def test_a_result_may_have_a_size_that_depends_on_data(cpu):
    kept, pullback = td.vjp(td.jit(lambda x: x[x > 1] ** 2))(X)
    assert (kept.tolist(), pullback(np.float32([1, 10])).tolist()) == ([4, 9], [0, 4, 60])


def test_stop_gradient_and_custom_gradient_in_a_kernel(compute_tier):
    rounded = td.custom_gradient(lambda x, k: np.rint(x * k), lambda d, x, k: (d * k, None))

    @td.kernel
    def loss(x: Array[f32]) -> f32:
        total = 0.0
        for i in range(len(x)):
            total += x[i] * td.stop_gradient(x[i]) + rounded(x[i], 10.0)
        return total

    value, slope = td.value_and_grad(loss)(X)
    assert (value, loss(X), slope.tolist()) == (74, 74, [11, 12, 13])


def test_stop_gradient_and_custom_gradient_in_a_program(compute_tier):
    doubled = td.jit(lambda x: 2 * x)
    odd = td.custom_gradient(doubled, lambda d, x: td.jit(lambda d, x: d * x)(d, x))

    @td.program
    def loss(x):
        total = td.scalar(0.0)
        for _ in td.loop(max_iterations=3):
            step(x, -1.0, frozen := td.stop_gradient(x))
            total += td.sum(odd(x)) + td.sum(frozen) + td.stop_gradient(td.max(x))
        return total

    value, slope = td.value_and_grad(loss)(X)
    assert (value, loss(X), slope.tolist()) == (81, 81, [6, 9, 12])


@pytest.mark.parametrize("dtype", [f32, f64])
def test_the_checker_finds_the_worst_element_of_a_wrong_gradient(dtype, cpu):
    def loss_with(backward):
        helper = td.custom_gradient(lambda x: np.sin(x), backward)

        @td.kernel
        def loss(k: float, x: Array[dtype]):
            total = 0.0
            for i in range(len(x)):
                x[i] = helper(x[i])
                total += k * x[i]
            return total

        return loss

    x = np.linspace(0, 1, 30, dtype=dtype)
    td.check_grad(loss_with(lambda d, x: d * np.cos(x)), 2.0, x, wrt=("k", "x"))
    assert x[-1] == 1
    for wrong in (
        lambda d, x: d * np.cos(x) * (1.1 if 0.5 < x < 0.52 else 1),
        lambda d, x: d * np.cos(x) / (x < 0.5 or x > 0.52),
    ):
        with pytest.raises(AssertionError, match=r"at x\[15\]"):
            td.check_grad(loss_with(wrong), 2.0, x, wrt="x")


def test_the_checker_allows_for_rounding_and_for_the_end_of_a_domain(cpu):
    td.check_grad(td.jit(lambda x: np.log(x).sum()), np.float32([1e-5, 1, 1000]))
    td.check_grad(td.jit(lambda x: np.sqrt(x).sum()), np.array([1e-7, 0.5, 1]))
    td.check_grad(td.jit(lambda x: np.sin(x.astype(np.float32)).sum() * np.float64(1)), np.float64(X))
    halved = td.custom_gradient(lambda x: x * x, lambda d, x: d * x)
    for offset, message in ((1e4, "differs"), (1e9, "cannot be checked")):
        with pytest.raises(AssertionError, match=message):
            td.check_grad(td.jit(lambda x: halved(x[0]) + offset), X)


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: td.grad(weighted, "y"), ValueError, r"parameters of `weighted` are \(x, k, n\)"),
        (lambda: td.grad(weighted, 3), ValueError, "`wrt` is 3"),
        (lambda: td.grad(weighted, "n")(X.copy(), 1.0), TypeError, "`n`, which holds no floats"),
        (lambda: td.grad(step, "x")(X, 1.0, X.copy()), TypeError, "returns nothing"),
        (lambda: td.grad(td.jit(lambda x: x * x))(X), TypeError, "returns an array"),
        (lambda: td.grad(len), TypeError, "@td.kernel, @td.jit or @td.program"),
        (lambda: td.grad(td.jit(lambda x, at: x[at]))(X, np.int64(3)), IndexError, "index 3"),
        (lambda: td.grad(td.jit(lambda x: np.abs(np.exp(1j * x)).sum()))(X), td.CompileError, "complex"),
        (lambda: td.grad(td.grad(weighted, "k"), "k")(X.copy(), 1.0), td.CompileError, "a gradient cannot"),
        (lambda: td.grad(td.kernel(through_bits))(X), td.CompileError, "its bits"),
        (lambda: td.grad(through_an_entry)(X), td.CompileError, "the entry `twice`"),
    ],
)
def test_what_cannot_be_differentiated_is_an_error(attempt, error, message, cpu):
    with pytest.raises(error, match=message):
        attempt()


def through_bits(x: Array[f32]) -> f32:
    return td.bitcast(td.bitcast(x[0], i32) + 1, f32)


@td.compute(workgroup_size=1)
def twice(x: Array[f32]):
    x[td.global_id().x] *= 2


@td.program
def through_an_entry(x):
    twice.dispatch(3, x)
    return td.sum(x)
