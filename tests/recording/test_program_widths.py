"""A program passes its Python numbers on unrounded, and computes with them as a kernel would."""

import numpy as np
import pytest

import treadle as td
from tests.oracle import assert_same
from treadle import Array, f32, f64, i32, i64


@td.kernel
def put(value: f64, out: Array[f64]) -> None:
    out[0] = value


@td.kernel
def add(step: float, out: Array[f64]) -> None:
    for i in range(len(out)):
        out[i] += step


@td.kernel
def put32(value: f32, out: Array[f32]) -> None:
    out[0] = value


@td.kernel
def first(x: Array[i32]) -> i32:
    return x[0]


def passed_on(dt, n):
    return dt


def computed(dt, n):
    return (dt * 0.3 + 1 / n) ** 2 + n * n * n % 0.7


def carried(dt, n):
    t = 0.0
    for step in td.loop(max_iterations=10):
        t += dt
        if step % 3 == 0:
            t = t * 1.1 + step / 7
    return t


def chosen(dt, n):
    late = 0.3 % dt
    for _ in td.loop(max_iterations=3):
        late = late % 0.07 + (dt if n > 3 else 0.2)
    return late


def in_python(function, dt, n, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(td, "loop", lambda max_iterations: range(max_iterations))
        return function(dt, n)


@pytest.mark.parametrize("function", [passed_on, computed, carried, chosen])
def test_weak_numbers_reach_f64_unrounded(compute_tier, function, monkeypatch):
    inner = td.program(function)

    @td.program
    def program(dt: float, n: int, typed: Array[f64], weak: Array[f64], filled: Array[f64]):
        value = inner(dt, n)
        put(value, typed)
        add(value, weak)
        filled.fill(value)

    for dt, n in ((0.1, 100_000), (0.7, 3), (td.scalar(0.1, f64), 5)):
        expected = in_python(function, float(dt), n, monkeypatch)
        for run in (program, program.py_func):
            outs = [np.zeros(1) for _ in range(3)]
            run(dt, n, *outs)
            assert [out[0] for out in outs] == [expected] * 3


def test_each_use_in_a_program_has_its_own_width(compute_tier, tmp_path):
    @td.program
    def both(dt: float, narrow: Array[f32], wide: Array[f64]):
        t = 0.0
        for _ in td.loop(max_iterations=10):
            t += dt
        put32(t, narrow)
        put(t, wide)
        return t, td.f64(t), t * td.scalar(1, f64)

    narrow, wide = np.zeros(1, f32), np.zeros(1)
    both.plan(0.5, narrow, wide).save(tmp_path / "both.trdl")
    in_32, in_64 = sum([f32(0.1)] * 10), np.cumsum([0.1] * 10)[-1]
    for run in (both, both.py_func, td.load(tmp_path / "both.trdl")):
        narrow[0] = wide[0] = 0
        for actual, expected in zip(
            (*run(0.1, narrow, wide), narrow[0], wide[0]), (in_32, in_64, in_64, in_32, in_64), strict=True
        ):
            assert_same(actual, expected)


def test_a_carried_counter_is_weak(compute_tier):
    @td.program
    def total(x: Array[i32]):
        s = 0
        for _ in td.loop(max_iterations=4):
            s += first(x)
        return td.i64(s), s / 4

    for run in (total, total.py_func):
        assert run(np.array([2**30], i32)) == (2**32, 2**30)


def test_a_carried_name_that_turns_out_typed_is_never_widened(compute_tier):
    @td.program
    def mixed(x: f32, out: Array[f64]):
        s = 0.0
        for _ in td.loop(max_iterations=3):
            put(s * 0.1, out)
            s += x

    for run in (mixed, mixed.py_func):
        run(0.7, out := np.zeros(1))
        assert out[0] == (f32(0.7) + f32(0.7)) * f32(0.1)


def test_a_program_that_stays_in_32_bits_needs_no_64_bit_device(compute_gpu):
    @td.program
    def ramp(dt: float, n: int, out: Array[f32]):
        steps = 0
        for _ in td.loop(max_iterations=5):
            steps += n
        put32(steps * dt, out)

    with td.using(limits={"f64": False, "i64": False}):
        ramp(0.1, 2**30, out := np.zeros(1, f32))
    assert out[0] == f32(5 * 2**30) * f32(0.1)


def test_a_large_int_argument_reaches_i64(compute_tier):
    @td.kernel
    def store(value: int, out: Array[i64]) -> None:
        out[0] = value

    @td.program
    def large(n: int, out: Array[i64]):
        store(n * 1000 + 1, out)

    for n in (2**30, 2**40):
        large(n, out := np.zeros(1, i64))
        assert out[0] == n * 1000 + 1
