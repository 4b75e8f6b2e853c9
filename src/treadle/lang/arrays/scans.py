"""Running sums and products.

A prefix of length m is split by m's binary digits into blocks, the largest first. Each block is folded in
tree order, and those are combined from left to right, as `td.inclusive_scan` does it.
"""

from typing import Any

import numpy as np

from treadle.lang.arrays.support import axis_index, blank, product, regrouped, with_gradient
from treadle.lang.intrinsics import parallel

_EIGHT = tuple(range(8))


def _eight(x: Any, line: Any, block: Any, identity: Any) -> Any:
    items: Any = ()
    for k in _EIGHT:
        at = 8 * block + k
        items += (x[line[0], at, line[1]] if at < x.shape[1] else identity,)
    return items


def _in_order(x: Any, combine: Any, identity: Any) -> Any:
    """Scans the middle axis, one line at a time. A block is made of those before it that are half as long."""
    blocks, made = x.copy(), blank(x.shape, x.dtype)
    for i, j in parallel(x.shape[0], x.shape[2]):
        for at in range(x.shape[1]):
            block, length = blocks[i, at, j], 1
            while at & length:
                block = combine(blocks[i, at - length, j], block)
                length *= 2
            blocks[i, at, j] = block
            made[i, at, j] = combine(made[i, at - length, j] if at >= length else identity, block)
    return made


def _in_eights(x: Any, combine: Any, identity: Any, scan: Any) -> Any:
    """Scans the totals of blocks of eight with `scan`, and then goes on from those within each block."""
    outer, count, inner = x.shape[0], (x.shape[1] + 7) // 8, x.shape[2]
    totals, made = blank((outer, count, inner), x.dtype), blank(x.shape, x.dtype)
    for i, block, j in parallel(outer, count, inner):
        a, b, c, d, e, f, g, h = _eight(x, (i, j), block, identity)
        left, right = combine(combine(a, b), combine(c, d)), combine(combine(e, f), combine(g, h))
        totals[i, block, j] = combine(left, right)
    ends = scan(totals, combine, identity)
    for i, block, j in parallel(outer, count, inner):
        a, b, c, d, e, f, g, h = _eight(x, (i, j), block, identity)
        start = ends[i, block - 1, j] if block > 0 else identity
        two, four = combine(start, combine(a, b)), combine(start, combine(combine(a, b), combine(c, d)))
        six = combine(four, combine(e, f))
        prefixes = combine(start, a), two, combine(two, c), four, combine(four, e), six, combine(six, g)
        for k, prefix in enumerate((*prefixes, ends[i, block, j])):
            if 8 * block + k < x.shape[1]:
                made[i, 8 * block + k, j] = prefix
    return made


def _in_two_levels(x: Any, combine: Any, identity: Any) -> Any:
    return _in_eights(x, combine, identity, _in_order)


def accumulated(a: Any, axis: Any, combine: Any, identity: Any) -> Any:
    a = np.ravel(a) if axis is None else a
    axis = axis_index(0 if axis is None else axis, a.ndim)
    lines = regrouped(a, (product(a.shape[:axis]), a.shape[axis], product(a.shape[axis + 1 :])))
    return _in_eights(lines, combine, identity, _in_two_levels).reshape(a.shape)


def _widened(a: Any, dtype: Any) -> Any:
    a = np.asarray(a)
    return a.astype(np.sum(a.reshape(-1)[:0], dtype=dtype).dtype)


def cumsum(a: Any, axis: Any = None, dtype: Any = None) -> Any:
    a = _widened(a, dtype)
    zero = a.dtype.type(0)
    a, along = (np.ravel(a), 0) if axis is None else (a, axis)

    def forward(a: Any) -> Any:
        return accumulated(a, along, np.add, zero if a.dtype.kind == "b" else -zero)

    return with_gradient(forward, lambda d, *_: (np.flip(forward(np.flip(d, along)), along),), a.shape, a)


def cumprod(a: Any, axis: Any = None, dtype: Any = None) -> Any:
    a = _widened(a, dtype)
    return accumulated(a, axis, np.multiply, a.dtype.type(1))
