"""The address of a NumPy array, many times faster than `array.ctypes.data` gives it."""

from __future__ import annotations

import ctypes
import sys
from typing import Any

import numpy as np

# NumPy's C interface fixes the data pointer as the first field after an array's object header. Reading it
# through one view of the address space, as words, makes no object on the way.
WORD = ctypes.sizeof(ctypes.c_size_t)
_DATA_FIELD = object.__basicsize__
WORDS = (ctypes.c_size_t * (sys.maxsize // WORD)).from_address(_DATA_FIELD)


def address_of(array: np.ndarray[Any, Any]) -> int:
    """Where the first element is. The array may be read-only."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"only a NumPy array has an address, not a {type(array).__name__}")
    address: int = WORDS[id(array) // WORD]
    return address
