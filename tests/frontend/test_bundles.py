"""A parameter may be a dataclass, a named tuple or a tuple that holds arrays and numbers."""

import dataclasses
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import treadle as td
from treadle import Array, f32, i32, vec2


class Rows(NamedTuple):
    starts: Array[i32]
    values: np.ndarray

    def row(self, i):
        for k in range(self.starts[i], self.starts[i + 1]):
            yield self.values[k]

    def __len__(self):
        return len(self.starts) - 1


@dataclasses.dataclass
class Bodies:
    position: "Array[vec2]"
    rows: Rows
    pull: vec2
    dt: float = 0.5

    @property
    def count(self):
        return len(self.position)

    def __getitem__(self, i):
        return self.position[i]

    def __setitem__(self, i, value):
        self.position[i] = value

    def __call__(self, i):
        return sum(self.rows.row(i)) * self.dt


@td.kernel
def move(bodies: Bodies, extra: tuple[Array[f32], f32]):
    slower = dataclasses.replace(bodies, dt=bodies.dt / 2)
    for i in td.parallel(min(bodies.count, len(bodies.rows))):
        bodies[i] += slower.pull * slower(i)
        extra[0][i] = bodies.position[i].x * extra[1]


def made(place=np.array, dtype=np.float32, dt=1.0):
    rows = Rows(place(np.int32([0, 2, 2, 5])), place(np.arange(5, dtype=dtype)))
    return Bodies(place(np.zeros((3, 2), np.float32)), rows, vec2(1, 2), dt), place(np.zeros(3, np.float32))


@pytest.mark.parametrize("place", [np.array, td.resident])
def test_fields_methods_and_nested_bundles(place, compute_tier):
    for dtype, dt in [(np.float32, 1.0), (np.float32, 2.0), (np.int32, 4.0), (np.float32, 8.0)]:
        bodies, out = made(place, dtype, dt)
        move(bodies, (out, 2.0))
        assert_array_equal(np.asarray(bodies.position), np.outer([1, 0, 9], [1, 2]) * dt / 2)
        assert_array_equal(np.asarray(out), np.array([1, 0, 9]) * dt)


def test_a_repeated_call_takes_the_fast_path_and_sees_changed_fields(cpu):
    bodies, out = made()
    for _ in range(2):
        move(bodies, (out, 2.0))
    bodies.position, bodies.dt = np.zeros((3, 2), np.float32), 6.0
    with mock.patch.object(td.Kernel, "_call_generally", side_effect=AssertionError):
        move(bodies, (out, 1.0))
    assert_array_equal(out, [3, 0, 27])


def test_a_program_passes_a_bundle_on(compute_tier):
    @td.program
    def steps(bodies, out):
        for _ in td.loop(max_iterations=4):
            move(bodies, (out, 1.0))

    bodies, out = made(td.resident)
    steps(bodies, out)
    assert_array_equal(out.read(), [2, 0, 18])


@dataclasses.dataclass
class Pair:
    source: np.ndarray
    target: np.ndarray


def test_numpy_code_takes_fields_that_overlap(cpu):
    @td.jit
    def shift(pair):
        pair.target[:] = pair.source * 2
        pair.target += 1
        return pair.source

    ours, theirs = np.arange(9.0), np.arange(9.0)
    for function, a in ((shift, ours), (shift.py_func, theirs)):
        assert function(pair := Pair(a[:-1], a[1:])) is pair.source
    assert_array_equal(ours, theirs)


def test_fields_may_share_a_count(compute_tier):
    @td.kernel
    def add(both: tuple[Array[f32], Array[f32]]) -> f32:
        return sum(both[0][i] + both[1][i] for i in range(len(both[0])))

    kept = td.compact(td.resident(np.float32([1, -2, 3])), lambda x: x > 0)
    assert float(add((kept, kept))) == 8


def test_bad_fields_are_named(cpu):
    bodies, out = made()
    with pytest.raises(TypeError, match=r"`bodies\.rows\.starts`.*holds int64"):
        move(dataclasses.replace(bodies, rows=Rows(np.arange(4), out)), (out, 1.0))
    with pytest.raises(TypeError, match="expected a Bodies"):
        move(bodies.rows, (out, 1.0))
    with pytest.raises(TypeError, match="tuple of 2"):
        move(bodies, (out,))
    with pytest.raises(TypeError, match=r"overlaps `bodies\.rows\.values`"):
        move(dataclasses.replace(bodies, rows=Rows(bodies.rows.starts, out)), (out, 1.0))
    with pytest.raises(IndexError, match=r"`bodies\.rows\.values`"):
        move(dataclasses.replace(bodies, rows=Rows(bodies.rows.starts, out.copy())), (out, 1.0))


def test_a_field_cannot_be_replaced(cpu):
    @td.kernel
    def swap(pair: Pair):
        pair.target = pair.source

    with pytest.raises(td.CompileError, match="cannot be replaced"):
        swap(Pair(np.ones(2), np.zeros(2)))


def test_a_vector_given_as_an_array_and_an_attribute_that_is_no_field(compute_tier):
    @dataclasses.dataclass
    class Falling:
        speeds: Array[f32]
        gravity: td.vec3

        def __post_init__(self):
            self.count = len(self.speeds)

    @td.kernel
    def fall(state: Falling):
        for i in range(len(state.speeds)):
            state.speeds[i] += state.gravity.y

    @td.program
    def recorded(state):
        fall(state)

    state = Falling(np.zeros(2, np.float32), np.float32([0, -2, 0]))
    for call in (fall, fall, recorded):
        call(state)
    assert state.speeds.tolist() == [-6, -6]
