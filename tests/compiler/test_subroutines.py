"""A kernel that a program calls many times is compiled once. Each call keeps its own numbers and errors."""

import math
import re

import numpy as np
import pytest

import treadle as td
from tests.oracle import floats
from treadle import Array, f32, i32, ir
from treadle.backends.webgpu.code import dispatches_in
from treadle.backends.webgpu.portable import PortableDriver
from treadle.compiler.analysis.known import Known

STEPS = 12


@td.kernel
def diffuse(x: Array[f32], time: f32, out: Array[f32]) -> None:
    for i in range(len(out)):
        out[i] = 0.5 * (x[i] + x[len(x) - 1 - i]) + math.sin(time)


@td.kernel
def total_from(x: Array[f32], first: i32) -> f32:
    total = 0.0
    for i in range(first, len(x)):
        total += x[i]
    return total


@td.kernel
def add_reversed(x: Array[f32], scale: f32, out: Array[f32]) -> None:
    for i in range(len(out)):
        out[i] += scale * x[len(x) - 1 - i]


@td.kernel
def gather(x: Array[f32], indices: Array[i32], shift: i32, out: Array[f32]) -> None:
    for i in range(len(out)):
        out[i] = x[indices[i] + shift]


@td.kernel
def gather_again(x: Array[f32], indices: Array[i32], shift: i32, out: Array[f32]) -> None:
    for i in range(len(out)):
        out[i] = x[indices[i] + shift]


@td.kernel
def wrap(x: Array[f32], period: i32, out: Array[f32]) -> None:
    for i in range(len(out)):
        out[i] = x[i % period]


@td.program
def swapping(a: Array[f32], b: Array[f32]):
    for step in range(STEPS):
        diffuse(a, step * 0.1, b)
        a, b = b, a


@td.program
def unordered(a: Array[f32], b: Array[f32]):
    totals = 0.0
    for step, choice in enumerate([0, 1, 1, 0, 0, 0, 1, 0, 1, 1, 1, 0, 1, 0]):
        if choice:
            diffuse(a, 0.3 + step, b)
            a, b = b, a
        else:
            totals += (total := total_from(b, step + 1))
            add_reversed(b, total * 1e-3, a)
    return totals


def function_of(program, *arguments):
    [function] = program.plan(*map(td.resident, arguments))._call.replay.lowered.functions.values()
    return function


def shaders_of(function):
    code = PortableDriver().compile(function, frozenset(), ()).code(Known((), ()))
    return {each.module.text for each in dispatches_in(code.steps)}


@pytest.mark.parametrize("program", [swapping, unordered])
def test_each_call_has_its_own_arrays_and_numbers(tier, program):
    recorded, eager = ([td.resident(floats(300)), td.zeros(300)] for _ in range(2))
    for _ in range(2):
        got, expected = program(*recorded), program.py_func(*eager)
        assert got is expected or float(got) == float(expected)
        for ours, theirs in zip(recorded, eager, strict=True):
            np.testing.assert_array_equal(ours.read(), theirs.read())


def test_calls_with_other_arrays_and_constants_share_their_code(cpu):
    function = function_of(swapping, floats(300), floats(300))
    assert len(ir.subroutines(function)) == len(shaders_of(function)) == 1


def test_calls_in_no_order_share_their_code(cpu):
    function = function_of(unordered, floats(300), floats(300))
    assert len(ir.subroutines(function)) == 3
    # The others finish the sum: one the first, one the last, and one all those between.
    assert len(shaders_of(function)) <= 3 + 3


def test_a_divisor_stays_a_constant(cpu):
    @td.program
    def wrapping(a: Array[f32], b: Array[f32]):
        for period in [2, 4, 8, 16, 32] * 2:
            wrap(a, period, b)
            a, b = b, a

    callees = ir.subroutines(function_of(wrapping, floats(64), floats(64)))
    assert len(callees) == 5 and not any(each.params for each in callees)


@pytest.mark.parametrize("first_bad", [0, 5, 6, STEPS - 1])
def test_the_earliest_failing_call_is_the_one_reported(tier, first_bad):
    @td.program
    def gathering(a: Array[f32], indices: Array[i32], b: Array[f32]):
        for step in range(STEPS):
            kernel = gather_again if step % 2 else gather
            kernel(a, indices, 100 + step if step >= first_bad else step, b)
            a, b = b, a

    with pytest.raises(IndexError) as caught:
        gathering(floats(40), np.arange(40, dtype=np.int32) % 7 + 3, floats(40))
    assert f"index {103 + first_bad}, length 40" in str(caught.value)
    assert re.search("`(gather.*?)`", str(caught.value))[1] == ("gather_again" if first_bad % 2 else "gather")
