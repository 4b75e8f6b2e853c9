"""Gives `test_web.py` its generated programs."""

import random

from tests.fuzzing import load, oracle
from tests.fuzzing.programs import Program


def case(seed, folder, has_control):
    source = Program(random.Random(seed), may_fail=False).case().source
    module = load(source, {})
    program = module["program"]

    def function(a, b, c, d, s, t, lowering):
        return program(a, b, c, d, s, t, 0.5)

    return (
        function,
        lambda: module["arguments0"]()[:-1],
        oracle.outcomes(source)["trial0"].values(),
    )
