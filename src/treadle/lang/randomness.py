"""Counter-based random numbers: each is a pure function of a seed, an index and a stream.

The generator is Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as
easy as 1, 2, 3", 2011). The key is (seed, stream) and the counter starts with the index. These functions run
both in kernels and on the host.
"""

from __future__ import annotations

from typing import Any

import numpy as np

_KEY_PARITY = 0x1BD11BDA
_EARLY, _LATE = (13, 15, 26, 6), (17, 29, 16, 24)
_SCHEDULE = ((1, _EARLY), (2, _LATE), (3, _EARLY), (4, _LATE), (5, _EARLY))
"""The number of each key injection, and the rotations of the four rounds before it."""

# The counter's second word keeps normal numbers independent of uniform ones with the same arguments.
_UNIFORM, _NORMAL, _FINER = np.uint32(0), np.uint32(1), np.uint32(2)


def _word(number: Any) -> Any:
    # A plain cast would refuse a Python integer that is negative or too large.
    return np.uint32(number & 0xFFFF) | (np.uint32((number >> 16) & 0xFFFF) << 16)


def _threefry(seed: Any, stream: Any, index: Any, kind: Any) -> tuple[Any, Any]:
    # On the host, np.add wraps quietly where + would warn.
    key, next_key = _word(seed), _word(stream)
    spare_key = key ^ next_key ^ _KEY_PARITY
    left, right = np.add(_word(index), key), np.add(kind, next_key)
    for injection, rotations in _SCHEDULE:
        for rotation in rotations:
            left = np.add(left, right)
            right = ((right << rotation) | (right >> (32 - rotation))) ^ left
        key, next_key, spare_key = next_key, spare_key, key
        left, right = np.add(left, key), np.add(right, np.add(next_key, injection))
    return left, right


def _unit(word: Any) -> Any:
    """The top 24 bits as a fraction, which `f32` holds exactly."""
    return np.float32(word >> 8) * 2.0**-24


def random_u32(seed: Any, index: Any, stream: Any = 0) -> Any:
    """Gives a uniform random `u32`, which depends only on the arguments. They are those of `td.random`."""
    word, _ = _threefry(seed, stream, index, _UNIFORM)
    return word


def _is_double(dtype: Any) -> bool:
    if dtype != np.float64 and dtype != np.float32:
        raise TypeError("the dtype of a random number is f32 or f64")
    return bool(dtype == np.float64)


def _wide_unit(high: Any, low: Any) -> Any:
    """The top 53 bits of two words as a fraction, which `f64` holds exactly."""
    return (np.float64(high) * 2.0**21 + np.float64(low >> 11)) * 2.0**-53


def random(seed: Any, index: Any, stream: Any = 0, dtype: Any = np.float32) -> Any:
    """Gives a uniform random number in [0, 1), which depends only on the arguments.

    There is no hidden state, so give each draw its own `index` or `stream`. `seed`, `index` and `stream` are
    integers of any type, of which the low 32 bits count. `dtype` is `f32` or `f64`. An `f32` is the top 24
    bits of `td.random_u32` over `2**24`, and an `f64` has 29 bits more.
    """
    high, low = _threefry(seed, stream, index, _UNIFORM)
    return _wide_unit(high, low) if _is_double(dtype) else _unit(high)


def random_normal(seed: Any, index: Any, stream: Any = 0, dtype: Any = np.float32) -> Any:
    """Gives a standard normal random number, which depends only on the arguments.

    The arguments are those of `td.random`. Outside compiled code it uses NumPy's `log` and `cos`, which can
    change the last bits.
    """
    radial, angular = _threefry(seed, stream, index, _NORMAL)
    if _is_double(dtype):
        finer, finer_angle = _threefry(seed, stream, index, _FINER)
        survival, turn = _wide_unit(radial, finer) + 2.0**-54, _wide_unit(angular, finer_angle)
        return np.sqrt(-2.0 * np.log(survival)) * np.cos(2.0 * np.pi * turn)
    # The Box-Muller transform. All 32 bits and a half go under the logarithm, so tails reach 6.7 sigma.
    survival = _unit(radial) + (np.float32(radial & 0xFF) + 0.5) * 2.0**-32
    return np.sqrt(-2.0 * np.log(survival)) * np.cos(2.0 * np.pi * _unit(angular))
