"""Kernels copy where Python shares. Either the two agree, or the kernel is refused."""

import copy
from typing import TypeVar

import numpy as np
import pytest

import treadle as td
from treadle import Array, Fixed, f32, u8, vec2

T = TypeVar("T")


@td.struct
class Body:
    pos: vec2
    mass: f32
    history: Fixed[f32, 2]


def bodies():
    """A record array, whose elements have attributes and are views, so that the plain function runs."""
    numbers = np.random.default_rng(0).uniform(-1, 1, 25).astype(f32)
    return numbers.view(Body.dtype).view(np.recarray)


def bump(items):
    items[0] += 1
    return items[0]


def heavier(body):
    body.mass += 1
    return body


def pull(a, b):
    return (b.pos[0] - a.pos[0]) * b.mass


def helper_changes_a_list(a, i):
    items = [a[i].mass, 2.0]
    return bump(items) + items[0]


def second_name_changes(a, i):
    first = [a[i].mass, 2.0]
    second = first
    second[0] = 5.0
    return first[0] + second[0]


def first_name_changes(a, i):
    first = vec2(1, 2)
    second = first
    first.x = a[i].mass
    return first.x + second.x


def changes_for_the_next_trip(a, i):
    start, total = vec2(0), 0.0
    for _ in range(3):
        step = start
        step.x += 1
        total += step.x
    return total


def rows_become_one(a, i):
    old, new = [0.0, 0.0], [0.0, 0.0]
    for _ in range(3):
        for k in range(2):
            new[k] = old[k - 1] + a[i].mass
        old = new
    return old[1]


def either_may_change(a, i):
    u, v = vec2(1), vec2(2)
    w = u if a[i].mass > 0 else v
    w.y = 0
    return w.y + v.y


def element_is_not_stored_back(a, i):
    p = a[i]
    p.mass = 1
    return p.mass


def element_is_sometimes_stored_back(a, i):
    p = a[i]
    p.mass += 1
    if p.mass > 1:
        a[i] = p
    return 0.0


def element_is_read_before_it_is_stored_back(a, i):
    p = a[i]
    p.mass += 1
    seen = a[i].mass
    a[i] = p
    return seen


def element_changes_under_its_name(a, i):
    p = a[i]
    a[i].pos[0] = 1
    return pull(p, p)


def field_is_not_stored_back(a, i):
    pos = a[i].pos
    pos[0] = 1
    return pos[0]


def helper_changes_an_element(a, i):
    return heavier(a[i]).mass


def stored_back(a, i):
    p = a[i]
    for _ in range(2):
        p = heavier(p)
    if p.pos[0] > 0:
        p.history[i % 2] = 1
        a[i] = p
    else:
        a[i] = p
    a[i] = heavier(a[i])
    return a[i].mass


def fields_stored_back(a, i):
    p = a[i]
    p.mass = 3
    a[i].mass = p.mass
    pos = a[i].pos
    pos[1] = 0
    a[i].pos = pos
    return pos[0]


def other_fields_are_read(a, i):
    me = a[i]
    for j in range(len(a)):
        a[i].history[0] += pull(me, a[j])
    return me.mass


def rows_are_swapped(a, i):
    old, new = [0.0, 0.0], [0.0, 0.0]
    for _ in range(3):
        for k in range(2):
            new[k] = old[k - 1] + a[i].mass
        old, new = new, old
    return old[1]


def rows_are_made_afresh(a, i):
    old = [0.0, 0.0]
    for _ in range(3):
        new = [0.0, 0.0]
        for k in range(2):
            new[k] = old[k - 1] + a[i].mass
        old = new
    return old[1]


def copies_are_asked_for(a, i):
    p, items = a[i].copy(), [1.0, 2.0]
    p.mass = 7
    return bump(copy.copy(items)) + items[0] + p.mass + a[i].mass


def paths_do_not_meet(a, i):
    u = vec2(1, 2)
    w = u
    if a[i].mass > 0:
        w.x = 5
        return w.x
    return u.x


def for_each(step):
    @td.kernel
    def kernel(a: Array[Body], out: Array[f32]) -> None:
        for i in range(len(a)):
            out[i] = step(a, i)

    return kernel


@pytest.mark.parametrize(
    "step",
    [
        helper_changes_a_list,
        second_name_changes,
        first_name_changes,
        changes_for_the_next_trip,
        rows_become_one,
        either_may_change,
        element_is_not_stored_back,
        element_is_sometimes_stored_back,
        element_is_read_before_it_is_stored_back,
        element_changes_under_its_name,
        field_is_not_stored_back,
        helper_changes_an_element,
    ],
)
def test_a_change_that_python_would_share_is_refused(step):
    with pytest.raises(td.CompileError, match=r"(?s)in Python this would also change.*\.copy\(\)"):
        for_each(step)(bodies(), np.zeros(5, f32))


@pytest.mark.parametrize(
    "step",
    [
        stored_back,
        fields_stored_back,
        other_fields_are_read,
        rows_are_swapped,
        rows_are_made_afresh,
        copies_are_asked_for,
        paths_do_not_meet,
    ],
)
def test_what_cannot_tell_a_copy_agrees_with_python(compute_tier, step):
    kernel = for_each(step)
    actual, expected = ((bodies(), np.zeros(5, f32)) for _ in range(2))
    kernel(*actual)
    kernel.py_func(*expected)
    for ours, pythons in zip(actual, expected, strict=True):
        np.testing.assert_allclose(np.asarray(ours).view(f32), np.asarray(pythons).view(f32), atol=1e-6)


def test_a_byte_that_is_only_copied_needs_no_cast(compute_tier):
    @td.kernel
    def shift(x: Array[T], edge: T, out: Array[T]) -> T:
        for i in range(len(x)):
            held = 0
            if i > 1:
                held = x[i - 1]
            out[i] = held if i else edge
        return x[0]

    out = np.ones(4, np.uint8)
    assert shift(np.uint8([9, 200, 255, 1]), np.uint8(7), out) == 9
    assert out.tolist() == [7, 0, 200, 255]


def test_a_byte_that_may_have_changed_needs_a_cast():
    @td.kernel
    def grow(x: Array[u8]) -> None:
        for i in range(len(x)):
            held = x[i]
            for _ in range(i):
                held += 1
            x[i] = held

    with pytest.raises(td.CompileError, match="needs a cast"):
        grow(np.zeros(3, np.uint8))
