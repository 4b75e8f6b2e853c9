"""Eight threads at once."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import treadle as td
from tests.conftest import TIERS, missing_tiers
from tests.samples import add, failed, ramp, same, saxpy, shift, total
from treadle import Array, f32

THREADS = 8


def together(work):
    barrier, interval = threading.Barrier(THREADS), sys.getswitchinterval()

    def start(number):
        barrier.wait()
        return work(number)

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(start, range(THREADS)))
    finally:
        sys.setswitchinterval(interval)


def test_calls_scopes_and_failures_stay_with_their_threads(tier):
    shared = td.zeros(64)

    def work(number):
        with td.using(prefer=[tier]):
            own, host, ones = td.zeros(64), ramp(64), td.full(64, 1.0)
            for step in range(20):
                shift(shared, 1.0)
                shift(host, float(number))
                with td.fuse() as scope:
                    add(ones, td.full(64, float(number)), scratch := scope.scratch(64))
                    saxpy(1.0, scratch, own)
                    shift(shared, 1.0)
                assert td.memory().buffers
                if step % 7 == number:
                    with pytest.raises(IndexError):
                        failed().read()
            same(own, np.full(64, 20 * (number + 1), np.float32))
            same(host, ramp(64) + 20 * number)

    together(work)
    same(shared, np.full(64, 40 * THREADS, np.float32))


def test_all_make_the_first_call_of_a_kernel_and_a_program_on_different_tiers():
    tiers = [name for name in TIERS if name not in missing_tiers()]

    @td.kernel
    def halve(x: Array[f32]) -> None:
        for i in range(len(x)):
            x[i] *= 0.5

    @td.program
    def settle(x: Array[f32]):
        steps = 0
        for _ in td.loop(lambda: total(x) > 16.0, max_iterations=20):
            halve(x)
            steps += 1
        return steps

    def work(number):
        with td.using(prefer=[tiers[number % len(tiers)], "cpu"]):
            halve(x := td.full(16, 2.0 ** (number + 1)))
            steps, ordered = settle(x), td.sort_by(ramp(50)[::-1] + number)
            same(ordered, ramp(50) + number)
            return int(steps), float(total(x))

    assert together(work) == [(number, 16) for number in range(THREADS)]
