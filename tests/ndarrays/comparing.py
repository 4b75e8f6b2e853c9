"""Compares a compiled function with its undecorated self."""

import copy
import warnings

import numpy as np

import treadle as td

_TOLERANCES = {2: 4e-3, 4: 2e-4, 8: 1e-9}


def assert_alike(ours, theirs, *, exact=False):
    if isinstance(theirs, (tuple, list)):
        assert len(ours) == len(theirs)
        for pair in zip(ours, theirs, strict=True):
            assert_alike(*pair, exact=exact)
    elif theirs is None or isinstance(theirs, str) or callable(theirs):
        assert ours == theirs
    else:
        ours, theirs = np.asarray(ours.read() if isinstance(ours, td.Scalar) else ours), np.asarray(theirs)
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if exact or theirs.dtype.kind not in "fc":
            np.testing.assert_array_equal(ours, theirs)
        else:
            tolerance = _TOLERANCES[np.finfo(theirs.dtype).bits // 8]
            np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance / 10)


def in_numpy(function, *arguments):
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        return function(*arguments)


def check(function, *arguments, exact=False):
    """Checks the result, and what becomes of the arguments. Gives both, as compiled code left them."""
    ours, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
    result = td.jit(function)(*ours)
    assert_alike((result, ours), (in_numpy(function, *theirs), theirs), exact=exact)
    return result, ours
