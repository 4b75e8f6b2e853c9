"""Factorisations of small matrices, in the kernel language. A matrix is a tuple of rows.

They are made of plane rotations, which stay rotations whatever the rank. Each first divides the matrix by a
power of two, so that no square overflows and one threshold serves every scale.
"""

from typing import Any

import numpy as np

from treadle.lang.intrinsics import bitcast

_AXES = (0, 1, 2, 3)
_PAIRS = ((0, 1), (0, 2), (1, 2))
_MOST_SWEEPS = 16
"""Each sweep squares what is left off the diagonal, so about four are needed."""


def _is_single(x: Any) -> Any:
    return x.dtype == np.float32


def _negligible(x: Any) -> Any:
    """Beside 1 it is far below a rounding error, and yet its square is a normal number."""
    return 2.0**-30 if _is_single(x) else 2.0**-60


def _scaled(m: Any) -> Any:
    """Gives the matrix with its largest element near 1, and the factor that undoes that."""
    largest = abs(m[0][0])
    for row in m:
        for x in row:
            largest = max(largest, abs(x))
    if _is_single(largest):
        exponent = min(max(bitcast(largest, np.int32) >> 23, 1), 253)
        factor, inverse = bitcast(exponent << 23, np.float32), bitcast(254 - exponent << 23, np.float32)
    else:
        exponent = min(max(bitcast(largest, np.int64) >> 52, np.int64(1)), np.int64(2045))
        factor, inverse = bitcast(exponent << 52, np.float64), bitcast(2046 - exponent << 52, np.float64)
    return _each(m, lambda row: _each(row, lambda x: x * inverse)), factor


def _each(items: Any, function: Any) -> Any:
    made: Any = ()
    for item in items:
        made += (function(item),)
    return made


def _table(size: int, function: Any) -> Any:
    return _each(_AXES[:size], lambda r: _each(_AXES[:size], lambda c: function(r, c)))


def _identity(m: Any) -> Any:
    return _table(len(m), lambda r, c: m[0][0].dtype.type(r == c))


def _transposed(m: Any) -> Any:
    return _table(len(m), lambda r, c: m[c][r])


def _with_pair(items: Any, p: int, q: int, first: Any, second: Any) -> Any:
    return _each(_AXES[: len(items)], lambda k: first if k == p else second if k == q else items[k])


def _turned(m: Any, p: int, q: int, c: Any, s: Any) -> Any:
    """Multiplies from the right by the rotation with this cosine and sine, in the plane of two axes."""
    return _each(m, lambda row: _with_pair(row, p, q, c * row[p] + s * row[q], c * row[q] - s * row[p]))


def _jacobi(a: Any, b: Any, d: Any) -> Any:
    """The cosine and sine of the least rotation that makes `[[a, b], [b, d]]` diagonal, and that diagonal."""
    gap, twice = a - d, b + b
    size = abs(gap) + np.sqrt(gap * gap + twice * twice)
    t = (-twice if gap < 0 else twice) / size if abs(b) > _negligible(b) else b * 0
    c = 1 / np.sqrt(1 + t * t)
    return c, c * t, a + t * b, d - t * b


def _symmetrising(a: Any, b: Any, c: Any, d: Any) -> Any:
    """The cosine and sine of the rotation that is nearest to `[[a, b], [c, d]]`."""
    x, y = a + d, c - b
    is_any = max(abs(x), abs(y)) <= _negligible(x)
    x, y = (x * 0 + 1, y * 0) if is_any else (x, y)
    inverse = 1 / np.sqrt(x * x + y * y)
    return x * inverse, y * inverse


def _is_diagonal(m: Any) -> Any:
    largest = m[0][0] * 0
    for p, q in _PAIRS:
        largest = max(largest, abs(m[p][q]), abs(m[q][p]))
    return largest <= _negligible(largest)


def _with_block(m: Any, p: int, q: int, first: Any, second: Any) -> Any:
    """Puts a diagonal block in the rows and columns `p` and `q`."""
    zero = first * 0
    return _with_pair(m, p, q, _with_pair(m[p], p, q, first, zero), _with_pair(m[q], p, q, zero, second))


def _eigen_step(m: Any, v: Any, p: int, q: int) -> Any:
    c, s, first, second = _jacobi(m[p][p], m[q][p], m[q][q])
    turned = _turned(_transposed(_turned(m, p, q, c, s)), p, q, c, s)
    return _with_block(turned, p, q, first, second), _turned(v, p, q, c, s)


def _singular_step(m: Any, u: Any, v: Any, p: int, q: int) -> Any:
    """One rotation from the left makes a block symmetric, and one from both sides then makes it diagonal."""
    a, b, c, d = m[p][p], m[p][q], m[q][p], m[q][q]
    x, y = _symmetrising(a, b, c, d)
    cosine, sine, first, second = _jacobi(x * a + y * c, x * b + y * d, x * d - y * b)
    left = x * cosine - y * sine, y * cosine + x * sine
    turned = _transposed(_turned(_transposed(_turned(m, p, q, cosine, sine)), p, q, *left))
    return _with_block(turned, p, q, first, second), _turned(u, p, q, *left), _turned(v, p, q, cosine, sine)


def _exchanged(m: Any, p: int, q: int, swaps: Any) -> Any:
    """Swaps two columns. One changes its sign, so that a rotation stays one."""
    return _each(m, lambda row: _with_pair(row, p, q, row[q], -row[p]) if swaps else row)


def _pairs(size: int) -> Any:
    return _PAIRS if size == 3 else _PAIRS[:1]


def eigh(given: Any) -> Any:
    m, factor = _scaled(_table(len(given), lambda r, c: given[max(r, c)][min(r, c)]))
    v = _identity(m)
    if len(given) == 2:
        m, v = _eigen_step(m, v, 0, 1)
    else:
        for _ in range(_MOST_SWEEPS):
            for p, q in _PAIRS:
                m, v = _eigen_step(m, v, p, q)
            if _is_diagonal(m):
                break
    w = _each(_AXES[: len(given)], lambda k: m[k][k] * factor)
    for p, q in _pairs(len(given)):
        swaps = w[q] < w[p]
        w, v = _with_pair(w, p, q, w[q], w[p]) if swaps else w, _exchanged(v, p, q, swaps)
    return w, v


def _negated(items: Any, p: int, q: int, flips: Any) -> Any:
    return _with_pair(items, p, q, -items[p], -items[q]) if flips else items


def _columns_negated(m: Any, p: int, q: int, flips: Any) -> Any:
    return _each(m, lambda row: _negated(row, p, q, flips))


def svd(given: Any) -> Any:
    m, factor = _scaled(given)
    u, v, size = _identity(m), _identity(m), len(given)
    if size == 2:
        m, u, v = _singular_step(m, u, v, 0, 1)
    else:
        for _ in range(_MOST_SWEEPS):
            for p, q in _PAIRS:
                m, u, v = _singular_step(m, u, v, p, q)
            if _is_diagonal(m):
                break
    s = _each(_AXES[:size], lambda k: m[k][k] * factor)
    for p, q in _pairs(size):
        swaps = abs(s[p]) < abs(s[q])
        s = _with_pair(s, p, q, s[q], s[p]) if swaps else s
        u, v = _exchanged(u, p, q, swaps), _exchanged(v, p, q, swaps)
    for k in _AXES[: size - 1]:
        flips = s[k] < 0
        s, u = _negated(s, k, size - 1, flips), _columns_negated(u, k, size - 1, flips)
    return u, s, v


def _inner(left: Any, right: Any) -> Any:
    total = left[0] * right[0]
    for k in _AXES[1 : len(left)]:
        total = total + left[k] * right[k]
    return total


def polar(m: Any) -> Any:
    if len(m) == 2:
        (a, b), (c, d) = _scaled(m)[0]
        x, y = _symmetrising(a, b, c, d)
        r: Any = (x, -y), (y, x)
    else:
        u, _, v = svd(m)
        r = _table(3, lambda i, j: _inner(u[i], v[j]))
    left, right = _transposed(r), _transposed(m)
    return r, _table(len(m), lambda i, j: _inner(left[min(i, j)], right[max(i, j)]))


def _swapped(items: Any, k: int, other: Any) -> Any:
    """Swaps item `k` with a later one, whose position is known only at run time."""
    for at in _AXES[k + 1 : len(items)]:
        items = _with_pair(items, k, at, items[at], items[k]) if other == at else items
    return items


def _eliminated(m: Any, v: Any, k: int) -> Any:
    """Moves the largest element that is left to `[k, k]`, and clears the column below it."""
    size, largest, row, column = len(m), abs(m[k][k]), k, k
    for r in _AXES[k:size]:
        for c in _AXES[k:size]:
            largest, row, column = (abs(m[r][c]), r, c) if abs(m[r][c]) > largest else (largest, row, column)
    a, b = _each(_swapped(m, k, row), lambda each: _swapped(each, k, column)), _swapped(v, k, row)
    shares = _each(_AXES[:size], lambda r: a[r][k] / a[k][k] if r > k and largest != 0 else largest * 0)
    rows = _table(size, lambda r, c: a[r][c] - shares[r] * a[k][c] if r > k and c > k else a[r][c])
    return rows, _each(_AXES[:size], lambda r: b[r] - shares[r] * b[k] if r > k else b[r]), column


def solve(m: Any, v: Any) -> Any:
    size = len(m)
    columns: Any = ()
    for k in _AXES[: size - 1]:
        m, v, column = _eliminated(m, v, k)
        columns += (column,)
    x: Any = ()
    for k in _AXES[:size][::-1]:
        rest = v[k] - _inner(m[k][k + 1 :], x) if k < size - 1 else v[k]
        x = (rest / m[k][k] if m[k][k] != 0 else rest * 0, *x)
    for k in _AXES[: size - 1][::-1]:
        x = _swapped(x, k, columns[k])
    return (x,)
