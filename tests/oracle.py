"""Compares a kernel with its own Python."""

import copy

import numpy as np


def assert_same(actual, expected):
    """Equal types and equal bits, except that all NaNs are alike."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    for name in actual.dtype.names or ():
        assert_same(actual[name], expected[name])
    if not actual.dtype.names:
        np.testing.assert_array_equal(actual, expected)
    if actual.dtype.kind == "f":
        numbers = ~np.isnan(expected)
        np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


def agrees(kernel, *arguments):
    """Runs both on copies of the arguments, and requires the same arrays and the same result."""
    compiled, plain = copy.deepcopy(arguments), copy.deepcopy(arguments)
    result = kernel(*compiled)
    with np.errstate(all="ignore"):
        np.testing.assert_equal(result, kernel.py_func(*plain))
    for actual, expected in zip(compiled, plain, strict=True):
        if isinstance(actual, np.ndarray):
            assert_same(actual, expected)


def floats(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).uniform(-4, 4, shape).astype(dtype)


def integers(*shape, seed=0, low=-20, high=20, dtype=np.int32):
    return np.random.default_rng(seed).integers(low, high, shape).astype(dtype)
