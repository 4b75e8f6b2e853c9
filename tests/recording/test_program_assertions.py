"""The message of a program's `assert` on a device value."""

import numpy as np
import pytest

import treadle as td
from treadle import Array, f32

NAME = "{total}"


def test_a_message_shows_scalars_and_host_values(compute_tier):
    @td.program
    def grow(x: Array[f32], limit: f32):
        total = td.sum(x)
        for step in td.loop(max_iterations=50):
            total = total * 2
            assert total < limit, f"{NAME!r} is {total:.1f} in step {step + 1}, past {limit}: {total > 0}"
        return total

    for limit, text in [(20.0, "24.0 in step 3, past 20.0"), (100.0, "192.0 in step 6, past 100.0")]:
        with pytest.raises(AssertionError) as raised:
            grow(np.ones(3, np.float32), limit)
        assert f"'{{total}}' is {text}: True\n" in str(raised.value)


def test_a_message_that_would_read_a_scalar_is_refused(cpu):
    @td.program
    def check(x: Array[f32]):
        total = td.sum(x)
        assert total < 0, "it is " + str(total)

    with pytest.raises(td.CompileError):
        check(np.ones(3, np.float32))
