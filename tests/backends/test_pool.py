"""How the CPU tier's threads sleep and wake one another."""

import pytest

from tests.processes import run_script

SCRIPT = """
import os

from treadle.backends.cpu.emit import pool

pool._SPINS, pool._NAP_MICROSECONDS = 1, int(os.environ["NAP"])

@td.kernel
def uneven(x: Array[i32], trips: Array[i32]):
    for i in range(len(x)):
        for _ in range(trips[i]):
            x[i] = (x[i] + 1) % 1000003

for slow in range(0, 4096, 16):
    x, trips = np.zeros(4096, i32), np.full(4096, 100, i32)
    trips[slow] = 50 * (slow % 999)
    uneven(x, trips)
    assert (x == trips).all()
"""


@pytest.mark.parametrize("nap", [1, 10**9], ids=["always timing out", "never timing out"])
def test_a_caller_that_sleeps_while_others_finish_its_loop_is_woken(tmp_path, nap):
    """Threads sleep as soon as they are idle. With the long nap, one lost wake-up exceeds the timeout."""
    settings = {"TREADLE_PREFER": "cpu", "TREADLE_NUM_THREADS": 3, "TREADLE_CACHE_DIR": tmp_path / "cache"}
    run_script(tmp_path, SCRIPT, NAP=nap, timeout=200, **settings)
