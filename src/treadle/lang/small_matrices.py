"""`td.solve`, `td.eigh`, `td.svd` and `td.polar` on the host, where they run a kernel's own code."""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle.lang import factorisations
from treadle.lang.intrinsics import shaped
from treadle.lang.vectors import dvec2


def _factorised(name: str, sizes: tuple[int, ...], m: Any, *vectors: Any) -> Any:
    size = np.shape(m)[:1]
    if np.shape(m) not in [(n, n) for n in sizes] or any(np.shape(each) != size for each in vectors):
        given = " and ".join(str(np.shape(each)) for each in (m, *vectors))
        raise ValueError(
            f"`{name}` takes a matrix of size {sizes[0]} to {sizes[-1]}, but got the shape {given}"
        )
    dtype = np.result_type(m, *vectors)
    rows, *others = (np.asarray(each, dtype if dtype == np.float64 else np.float32) for each in (m, *vectors))
    with np.errstate(all="ignore"):
        made = getattr(factorisations, name)(tuple(map(tuple, rows)), *map(tuple, others))
    like = dvec2 if rows.dtype == np.float64 else None
    return tuple(shaped(np.array(part, rows.dtype), like) for part in made)


def solve(m: Any, v: Any) -> Any:
    """Gives the vector `x` with `m @ x == v`, for a matrix of size 2, 3 or 4.

    It uses elimination with pivoting. A component that a singular matrix leaves undetermined is 0.
    """
    return _factorised("solve", (2, 3, 4), m, v)[0]


def eigh(m: Any) -> Any:
    """Gives `w, v`: the eigenvalues and eigenvectors of a symmetric matrix of size 2 or 3.

    The eigenvalues `w` ascend. The eigenvectors are the columns of `v`, which is a rotation. Only the lower
    triangle of `m` is read.
    """
    return _factorised("eigh", (2, 3), m)


def svd(m: Any) -> Any:
    """Gives the singular value decomposition `u, s, v` of a matrix of size 2 or 3.

    Then `m == u @ td.diag(s) @ v.T`. Unlike in NumPy, `u` and `v` are rotations, so the last component of `s`
    may be negative. The components of `s` descend in magnitude.
    """
    return _factorised("svd", (2, 3), m)


def polar(m: Any) -> Any:
    """Gives the polar decomposition `r, s` of a matrix of size 2 or 3.

    Then `m == r @ s`, where `r` is the nearest rotation and `s` is symmetric.
    """
    return _factorised("polar", (2, 3), m)
