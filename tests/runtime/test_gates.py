"""A frequent call is checked in native code, which must let through only what Python's checks would."""

import numpy as np
import pytest

import treadle as td
from treadle import Array, Array2D, f32, i32
from treadle.backends.cpu.native import NativeFunction
from treadle.runtime.shortcuts import _FREQUENT

SHIFT = 1.0


@pytest.fixture
def warm(cpu, monkeypatch):
    """A kernel whose gate is open, and a list that grows with each run that did not come through it."""

    @td.kernel
    def scale(a: f32, n: i32, x: Array2D[f32], rows: Array[i32], y: Array[f32]) -> i32:
        for i in range(len(y)):
            y[i] = a * x[rows[i], 1] + SHIFT
        return n

    others, run = [], NativeFunction.run
    monkeypatch.setattr(NativeFunction, "run", lambda *args: others.append(1) or run(*args))
    for _ in range(_FREQUENT + 3):
        scale(*arguments())
    others.clear()
    return scale, others


def arguments(**changes):
    arrays = {
        "x": np.arange(8, dtype=f32).reshape(4, 2),
        "rows": np.array([3, 0, -2], i32),
        "y": np.zeros(3, f32),
    }
    return list(({"a": 2.0, "n": 5} | arrays | changes).values())


def test_new_arrays_and_numbers_pass(warm):
    scale, others = warm
    assert scale(*(args := arguments(a=-1.0, n=-(2**31)))) == -(2**31)
    assert args[-1].tolist() == [-6, 0, -4] and not others


def test_a_failure_is_raised_with_its_numbers(warm):
    scale, others = warm
    with pytest.raises(IndexError, match="77"):
        scale(*arguments(rows=np.array([0, 77, 0], i32)))
    assert scale(*arguments()) == 5 and not others


@pytest.mark.parametrize(
    "x",
    [
        np.arange(12, dtype=f32).reshape(4, 3),
        np.asfortranarray(np.arange(8, dtype=f32).reshape(4, 2)),
        np.arange(16, dtype=f32).reshape(4, 4)[:, ::2],
        np.arange(8, dtype=">f4").reshape(4, 2),
    ],
)
def test_another_shape_or_layout_goes_the_general_way(warm, x):
    warm[0](*(args := arguments(x=x)))
    assert args[-1].tolist() == (2 * x[args[3], 1] + 1).tolist()


def test_what_python_refuses_is_refused(warm):
    x, frozen = arguments()[2], np.zeros(3, f32)
    frozen.flags.writeable = False
    mistakes = [{"n": 2**31}, {"n": 2**70}, {"a": 1e39}, {"y": frozen}, {"x": x, "y": x.ravel()[5:]}]
    for changes in [*mistakes, {"x": x.view(i32)}, {"y": np.zeros((3, 1), f32)}]:
        with pytest.raises((TypeError, ValueError, OverflowError)):
            warm[0](*arguments(**changes))


def test_a_changed_capture_and_a_trace_are_noticed(warm, monkeypatch):
    with td.trace() as report:
        warm[0](*arguments())
    monkeypatch.setitem(globals(), "SHIFT", 9.0)
    warm[0](*(args := arguments()))
    assert len(report.groups) == 1 and args[-1].tolist() == [23, 11, 19]


def test_the_gate_stays_open_under_equal_settings(warm):
    scale, others = warm
    for _ in range(2):
        with td.using(prefer=None):
            for _ in range(_FREQUENT + 3):
                scale(*arguments())
            others.clear()
            scale(*arguments())
            assert not others


def test_numpy_code_that_makes_no_array_has_a_gate(warm):
    @td.jit
    def shift(x, a, n):
        for i in range(1, len(x)):
            x[i] += a
        return x[0] + n

    _, others = warm
    x = np.zeros(4)
    for n in range(_FREQUENT + 3):
        others.clear()
        assert shift(x, float(n), 1.5) == 1.5
    assert not others and x[1] == sum(range(_FREQUENT + 3))
    assert shift(x[:2], 1.0, 2.5) == 2.5 and x[1] == x[2] + 1
