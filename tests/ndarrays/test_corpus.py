"""Each program of the corpus equals its undecorated self, and gives the same bits on every tier."""

import copy

import pytest

import treadle as td
from benchmarks.corpus import PROGRAMS
from tests.ndarrays.comparing import assert_alike, check

IN_ORDER = {"checksum", "drawdown", "edit_distance", "runge_kutta", "viterbi"}
"""These have a loop that runs in order and holds nothing parallel, which only the CPU takes."""


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_equals_itself_in_numpy(name, cpu):
    check(PROGRAMS[name].function, *PROGRAMS[name].arguments(PROGRAMS[name].small))


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_gpu_gives_the_bits_of_the_cpu(name, compute_gpu):
    compiled, arguments = td.jit(PROGRAMS[name].function), PROGRAMS[name].arguments(PROGRAMS[name].small)
    ours, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
    if name in IN_ORDER:
        with pytest.raises(td.TierError, match="must run in order"):
            compiled(*ours)
        return
    with td.using(prefer=["cpu"]):
        expected = compiled(*theirs)
    assert_alike((compiled(*ours), ours), (expected, theirs), exact=True)
