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
    """The `x` with `m @ x == v`, by elimination with pivoting. What a singular matrix leaves open is 0."""
    return _factorised("solve", (2, 3, 4), m, v)[0]


def eigh(m: Any) -> Any:
    """`w, v`: the eigenvalues of a symmetric matrix, ascending, and its eigenvectors as a rotation's columns.

    The size is 2 or 3, and only the lower triangle is read.
    """
    return _factorised("eigh", (2, 3), m)


def svd(m: Any) -> Any:
    """`u, s, v` with `m == u @ diag(s) @ v.T`, for size 2 or 3.

    `u` and `v` are rotations. `s` descends in size, and only its last component may be negative.
    """
    return _factorised("svd", (2, 3), m)


def polar(m: Any) -> Any:
    """`r, s` with `m == r @ s`, where `r` is the nearest rotation and `s` is symmetric, for size 2 or 3."""
    return _factorised("polar", (2, 3), m)
