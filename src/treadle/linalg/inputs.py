"""Checks of the vectors and types that callers give."""

from __future__ import annotations

from typing import Any

import numpy as np

import treadle as td


def real_type(subject: str, dtype: Any) -> np.dtype[Any]:
    """The type to compute in. As in SciPy, integers count as `f64`."""
    given = np.dtype(dtype)
    if given.kind not in "biuf" or given.itemsize > 8:
        raise TypeError(f"{subject} must hold real numbers of at most 64 bits, not {given}")
    return np.dtype(np.float32 if given.kind == "f" and given.itemsize <= 4 else np.float64)


def as_array(subject: str, value: Any) -> Any:
    require_unmasked(subject, value)
    return value if isinstance(value, td.Resident) else np.asarray(value)


def require_unmasked(subject: str, value: Any) -> None:
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(
            f"{subject}: a masked array's mask would be ignored; pass `a.filled(value)` or `a.data`"
        )


def require_shape(subject: str, vector: Any, length: int, reason: str) -> None:
    if vector.shape != (length,):
        raise ValueError(f"{subject} has the shape {vector.shape}, but must have {(length,)}, since {reason}")


def require_finite(subject: str, vector: Any) -> None:
    if not (is_finite := np.isfinite(vector)).all():
        at = int(np.argmin(is_finite))
        raise ValueError(f"{subject} must be finite, but its element {at} is {vector[at]}")
