"""Random call sequences and programs give NumPy's bits: fused or not, under both lowerings, and eagerly."""

import os
import random
import runpy

import numpy as np
import pytest

import treadle as td
from tests.fuzzing.programs import KERNELS, ORACLE, Writer

FIRST = int(os.environ.get("TREADLE_FUZZ_SEED", "0"))
SEEDS = range(FIRST, FIRST + int(os.environ.get("TREADLE_FUZZ_PROGRAMS", "8")))


def case(seed, folder, **options):
    """The function, a maker of its arguments, and what it must give."""
    text = Writer(random.Random(seed), **options).text()
    (path := folder / "case.py").write_text(text)
    print(text)
    data = np.random.default_rng(seed).standard_normal((4, 5 + seed * 97 % 1100)).astype(np.float32)
    numbers = np.float32(0.4), np.float32(-0.2)
    expected = runpy.run_path(str(path), ORACLE)["text"](*data.copy(), *numbers, None)
    scope = dict(KERNELS)
    exec(compile(text, str(path), "exec"), scope)
    return scope["text"], lambda: (*map(td.resident, data), *map(td.scalar, numbers)), expected


def assert_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(np.asarray(result), wanted)


@pytest.mark.parametrize("seed", SEEDS)
def test_call_sequences(compute_tier, seed, tmp_path):
    function, arguments, expected = case(seed, tmp_path, has_control=False)
    assert_same(function(*arguments(), None), expected)
    for fusion in (True, False):
        with td.using(fusion=fusion), td.fuse():
            results = function(*arguments(), None)
        assert_same(results, expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_programs(compute_tier, seed, tmp_path):
    function, arguments, expected = case(seed, tmp_path, has_control=True)
    program = td.program(function)
    assert_same(program.py_func(*arguments(), "auto"), expected)
    for fusion, lowering in [(True, "unroll"), (seed % 2 == 0, "dynamic")]:
        with td.using(fusion=fusion):
            for _ in range(2):
                assert_same(program(*arguments(), lowering), expected)
