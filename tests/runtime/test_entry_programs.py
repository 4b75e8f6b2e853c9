"""Random entries against their own Python: unrolling, registers, the ranges of locals, and failures."""

import random
import runpy

import numpy as np
import pytest

import treadle as td
from tests.conftest import COMPUTE_GPUS

INVOCATIONS, ROW = 24, 6


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.loops = 0

    def term(self, names):
        return self.random.choice([*names, str(self.random.randrange(6))])

    def index(self, names):
        a, b = self.term(names), self.term(names)
        forms = [a, names[-1], f"{a} - {b}", *[f"{a} % 6", f"({a} ^ {b}) & 3", f"min({a} & 7, 5)"] * 4]
        return self.random.choice([form for form in forms if not form[0].isdigit()] or ["0"])

    def value(self, names):
        a, b, at = self.term(names), self.term(names), self.index(names)
        forms = [f"({a} + {b}) % 7", f"{a} | {b} & 4", f"held[{at}]", f"x[i, {at}]", f"(1 << ({a} & 3)) - 2"]
        return self.random.choice([*forms, a, f"{a} if {b} > 2 else x[i, {at}] & 3"])

    def block(self, names, depth, in_loop):
        lines = []
        for _ in range(self.random.randint(1, 3)):
            lines += self.statement(names, depth, in_loop)
        return [f"    {line}" for line in lines]

    def statement(self, names, depth, in_loop):
        kind = self.random.choice(["set", "set", "hold", "jump", *["if", "for", "while"] * (depth < 3)])
        test = f"{self.random.choice(names)} < {self.term(names)}"
        self.loops += 1
        name = f"k{self.loops}"
        if kind == "if":
            arms = [self.block(names, depth + 1, in_loop) for _ in range(2)]
            return [f"if {test}:", *arms[0], *(["else:", *arms[1]] if self.random.random() < 0.5 else [])]
        if kind == "for":
            bounds = self.random.choice(["3", "5, 0, -2", "0", "a & 3", "1, 6, 2"])
            return [f"for {name} in range({bounds}):", *self.block([*names, name], depth + 1, True)]
        if kind == "while":
            head = [f"{name} = {self.random.choice(['5', '4', 'b & 7'])}", f"while {name} > 0:"]
            return [*head, f"    {name} //= 2", *self.block([*names, name], depth + 1, True)]
        if kind == "jump" and in_loop:
            return [f"if {test}:", f"    {self.random.choice(['break', 'continue'])}"]
        target = f"held[{self.index(names)}]" if kind == "hold" else self.random.choice("abc")
        return [f"{target} = {self.value(names)}"]

    def text(self, pause):
        names = ["a", "b", "c"]
        return "\n".join(
            [
                "def entry(x: td.Array2D[td.i32], out: td.Array2D[td.i32]):",
                "    i = global_id()[0]",
                f"    a, b, c, held = x[i, 0], 2, x[i, 1] & 3, td.local(td.i32, {ROW})",
                *self.block(names, 0, False),
                f"    {pause}",
                *self.block(names, 0, False),
                f"    for k in range({ROW}):",
                "        out[i, k] = held[k] + a * 7 + b * 49 + c * 343",
            ]
        )


@pytest.mark.parametrize("seed", range(24))
def test_an_entry_means_what_its_python_means(compute_tier, seed, tmp_path):
    path = tmp_path / "entry.py"
    path.write_text(Writer(seed).text("barrier()" if compute_tier in COMPUTE_GPUS else "pass"))
    x = np.random.default_rng(seed).integers(-2, 7, (INVOCATIONS, ROW), np.int32)
    expected, out = np.zeros((2, INVOCATIONS, ROW), np.int32)
    ids = iter(np.ndindex(INVOCATIONS))
    plain = runpy.run_path(str(path), {"td": td, "global_id": ids.__next__, "barrier": int})["entry"]
    function = runpy.run_path(str(path), {"td": td, "global_id": td.global_id, "barrier": td.barrier})
    entry = td.compute(function["entry"], workgroup_size=INVOCATIONS // 2)
    try:
        for _ in range(INVOCATIONS):
            plain(x, expected)
    except IndexError:
        with pytest.raises(IndexError):
            entry.dispatch(2, x, out)
    else:
        entry.dispatch(2, x, out)
        assert np.array_equal(out, expected)
