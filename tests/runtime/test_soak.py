"""Many mixed calls leave memory and live objects flat. TREADLE_SOAK_CALLS=1000000 runs it in full."""

import contextlib
import gc
import itertools
import os
import sys

import numpy as np
import pytest

import treadle as td
from benchmarks.memory import resident_bytes
from tests.conftest import TIERS, missing_tiers
from tests.processes import run_with_samples
from tests.samples import add, failed, ramp, saxpy, shift, total
from treadle import Array, f32

CALLS_PER_ROUND = 20
SIZES = (17, 64, 300)


@td.program
def halve_until_small(x: Array[f32]):
    for _ in td.loop(lambda: total(x) > 1.0, max_iterations=3):
        saxpy(-0.5, td.copy(x), x)


def one_round(number, tally):
    size = SIZES[number % len(SIZES)]
    x, y, host = td.resident(ramp(size)), td.full(size, float(number % 1000)), ramp(size)
    for _ in range(4):
        saxpy(0.5, x, y)
        shift(tally, 1.0)
    shift(y, total(x) * 0.5)
    shift(host, 1.0)
    with td.fuse() as scope:
        add(x, y, scratch := scope.scratch(size))
        saxpy(1.0, scratch, y)
    halve_until_small(x)
    td.inclusive_scan(x)
    y.write(host)
    assert float(y[1]) == 2
    with contextlib.suppress(IndexError):
        failed(size).read()
    x.destroy()


def levels():
    td.wait()
    gc.collect()
    held = sys.modules["wgpu"].diagnostics.object_counts.get_dict()["total"]["count"]
    return np.array([*td.memory(), len(gc.get_objects()), held, resident_bytes()])


def soak(calls):
    tiers = [name for name in TIERS if name not in missing_tiers()]
    tally, numbers = td.zeros(1), itertools.count()

    def run(rounds):
        for number in itertools.islice(numbers, rounds):
            with td.using(prefer=[tiers[number // 5 % len(tiers)], "cpu"]):
                one_round(number, tally)
        return levels()

    rounds = calls // CALLS_PER_ROUND
    before = run(max(rounds // 10, 150))
    buffers, nbytes, objects, device_objects, grown = run(rounds) - before
    print(f"{calls:,} calls: {objects:+} objects, {device_objects:+} on the device, {grown:+,} bytes")
    assert tally.read()[0] == 4 * next(numbers)
    assert (buffers, nbytes) == (0, 0)
    # One object for each round would show, and so would 16 bytes for each of a million calls.
    assert objects < 400 and device_objects < 100 and grown < 16 << 20


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the process's size from /proc")
@pytest.mark.timeout(3600)
def test_memory_stays_flat(tmp_path):
    calls = int(os.environ.get("TREADLE_SOAK_CALLS", 10_000))
    print(
        run_with_samples(
            tmp_path, f"from tests.runtime.test_soak import soak\nsoak({calls})", timeout=3500
        ).stdout
    )
