"""Sorts, searches and interpolation."""

import math
from typing import Any

import numpy as np

from treadle.lang.arrays.support import blank, inexact, is_differentiated, product, regrouped, tabulate
from treadle.lang.intrinsics import parallel

_RUN = 256
"""How many elements of a mask one iteration takes."""
_PART = 64
"""The same for a merge. With longer parts, a vector's lanes lie so far apart that they share cache sets."""
_SHORT_LEVELS = 5
_SHORT = 1 << _SHORT_LEVELS


def positions_of(mask: Any, count: Any) -> Any:
    """The positions of a flat mask's true elements, of which there are `count`."""
    runs = (len(mask) + _RUN - 1) // _RUN
    ends, positions = blank(runs, np.int32), blank(count, np.int32)
    for run in parallel(runs):
        found = np.int32(0)
        for at in range(run * _RUN, min(run * _RUN + _RUN, len(mask))):
            found += np.int32(mask[at])
        ends[run] = found
    bands = (runs + _RUN - 1) // _RUN
    before = blank(bands + 1, np.int32)
    for band in parallel(bands):
        found = np.int32(0)
        for run in range(band * _RUN, min(band * _RUN + _RUN, runs)):
            found += ends[run]
            ends[run] = found
        before[band + 1] = found
    before[0] = 0
    for band in range(bands):
        before[band + 1] += before[band]
    for run in parallel(runs):
        at, base = run * _RUN, before[run // _RUN]
        place, end = base + (ends[run - 1] if run % _RUN else 0), base + ends[run]
        # Storing each position, and keeping it only if its element is true, needs no branch.
        while place < end:
            positions[place] = at
            at, place = at + 1, place + np.int32(mask[at])
    return positions


def flatnonzero(a: Any) -> Any:
    return np.nonzero(np.ravel(a))[0]


def argwhere(a: Any) -> Any:
    return np.stack(np.nonzero(a), 1)


def _precedes(x: Any, y: Any) -> Any:
    """NumPy's order, in which NaN comes last."""
    return (x < y) | ((y != y) & (x == x))


def _merged(keys: Any, order: Any, width: Any, into_keys: Any, into_order: Any) -> None:
    """Merges neighbouring runs of each row. An iteration first finds where its part starts in both."""
    length: Any = np.int32(keys.shape[1])
    parts = (length + _PART - 1) // _PART
    for task in parallel(len(keys) * parts):
        row = np.int32(task) // parts
        at: Any = (np.int32(task) - row * parts) * _PART
        last = at + min(length - at, _PART)
        while at < last:
            first = at - at % (2 * width)
            middle = first + min(length - first, width)
            end = middle + min(length - middle, width)
            i, high = max(first, at - (end - middle)), min(at, middle)
            while i < high:
                guess = i + (high - i) // 2
                is_enough = _precedes(keys[row, middle + (at - guess) - 1], keys[row, guess])
                i, high = (i, guess) if is_enough else (guess + 1, high)
            j = middle + (at - i)
            left, right = keys[row, min(i, middle - 1)], keys[row, min(j, end - 1)]
            for place in range(at, min(last, end)):
                takes_right = (i >= middle) | ((j < end) & _precedes(right, left))
                taken = j if takes_right else i
                into_keys[row, place] = right if takes_right else left
                if order is not None:
                    into_order[row, place] = order[row, taken]
                following = keys[row, min(taken + 1, end - 1)]
                left, right = left if takes_right else following, following if takes_right else right
                i, j = i + np.int32(~takes_right), j + np.int32(takes_right)
            at = min(last, end)


def _ranked(lines: Any, keys: Any, order: Any) -> None:
    """Sorts each short block of a row, by counting for each element how many others go before it."""
    length = lines.shape[1]
    for row, block, lane in parallel(len(lines), (length + _SHORT - 1) // _SHORT, _SHORT):
        first, rank = block * _SHORT, np.int32(0)
        if first + lane < length:
            own = lines[row, first + lane]
            for at in range(min(length - first, _SHORT)):
                other = lines[row, first + at]
                rank += np.int32(~_precedes(own, other) if at < lane else _precedes(other, own))
            keys[row, first + rank] = own
            if order is not None:
                order[row, first + rank] = first + lane


def _sorted(a: Any, axis: Any, gives_order: bool) -> Any:
    """A stable merge sort of each line along an axis."""
    lines = np.ravel(a) if axis is None else np.moveaxis(a, axis, -1)
    shape = product(lines.shape[:-1]), lines.shape[-1]
    keys, other_keys = blank(shape, lines.dtype), blank(shape, lines.dtype)
    order, other_order = (blank(shape, np.int32), blank(shape, np.int32)) if gives_order else (None, None)
    other_keys[...] = regrouped(lines, shape)
    _ranked(other_keys, keys, order)
    for level in range(_SHORT_LEVELS, 31, 2):
        if 1 << level >= keys.shape[1]:
            break
        _merged(keys, order, np.int32(1 << level), other_keys, other_order)
        _merged(other_keys, other_order, np.int32(min(2 << level, 1 << 30)), keys, order)
    made = (order.astype(int) if gives_order else keys).reshape(lines.shape)  # type: ignore[union-attr]
    return made if axis is None else np.moveaxis(made, -1, axis)


def sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    return _sorted(a, axis, False)


def argsort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    return _sorted(a, axis, True)


def sort_in_place(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> None:
    a[...] = np.sort(a, axis)


def unique(ar: Any) -> Any:
    ordered = np.sort(ar, None)
    is_new = np.ones(len(ordered), bool)
    is_new[1:] = (ordered[1:] != ordered[:-1]) & (ordered[:-1] == ordered[:-1])
    return ordered[is_new]


def _rank(a: Any, x: Any, is_right: bool) -> Any:
    low, high = np.int32(0), np.int32(len(a))
    while low < high:
        middle = low + (high - low) // 2
        is_before = ~_precedes(x, a[middle]) if is_right else _precedes(a[middle], x)
        low, high = (middle + 1, high) if is_before else (low, middle)
    return low


def _rank_at(at: Any, a: Any, v: Any, is_right: bool) -> Any:
    return np.dtype(int).type(_rank(a, v[at], is_right))


def searchsorted(a: Any, v: Any, side: str = "left") -> Any:
    if side not in ("left", "right"):
        raise ValueError("search side must be 'left' or 'right'")
    if np.ndim(a) != 1:
        raise ValueError("`searchsorted` looks in an array of one axis")
    return tabulate(np.shape(v), _rank_at, np.asarray(a), np.asarray(v), side == "right")


def digitize(x: Any, bins: Any, right: Any = False) -> Any:
    if np.any(np.diff(bins) < 0):
        raise ValueError("compiled code takes only `bins` that increase")
    return np.where(right, np.searchsorted(bins, x, "left"), np.searchsorted(bins, x, "right"))


def _interpolated(at: Any, x: Any, xp: Any, fp: Any, left: Any, right: Any) -> Any:
    point, last = x[at], len(xp) - 1
    k = min(max(_rank(xp, point, True) - 1, 0), last)
    following = min(k + 1, last)
    first = max(following - 1, 0) if is_differentiated() else k
    slope = (fp[following] - fp[first]) / (xp[following] - xp[first])
    # A gradient needs the slope at a knot too.
    is_knot = point == xp[k] and not (is_differentiated() and np.isfinite(slope))
    inside = fp[k] if is_knot else slope * (point - xp[k]) + fp[k]
    inside = fp[k] if inside != inside and fp[k] == fp[following] else inside
    outside = left if point < xp[0] else right
    return fp.dtype.type(point if math.isnan(point) else inside if xp[0] <= point <= xp[last] else outside)


def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    x, xp, fp = np.asarray(x).astype(float), np.asarray(xp).astype(float), inexact(fp)
    fp = fp.astype(np.result_type(fp, float))
    if len(xp) != len(fp):
        raise ValueError("fp and xp are not of the same length.")
    if len(xp) == 0:
        raise ValueError("array of sample points is empty")
    ends = fp[0] if left is None else left, fp[len(fp) - 1] if right is None else right
    return tabulate(x.shape, _interpolated, x, xp, fp, *ends)
