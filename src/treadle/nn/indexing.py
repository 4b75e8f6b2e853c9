"""Subscripts, and rows that are looked up by tensors of indices."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import treadle as td
from treadle.nn import rules
from treadle.nn.autograd import Outcome
from treadle.nn.elementwise import apply, reshaped, whole
from treadle.nn.graph import I32, Evaluation, NodeView, Recipe, T, deferred, zeros
from treadle.nn.layouts import Layout, Shape, broadcast, dense, replaced


@td.kernel
def take_rows(table: td.Array[T], index: td.Array[td.i32], out: td.Array[T], width: td.i32) -> None:
    for i, j in td.grid(len(index), width):
        out[i * width + j] = table[index[i] * width + j]


def _take(work: Evaluation, width: int, out: td.Resident, rows: td.Resident, index: td.Resident) -> None:
    take_rows(rows, index, out, width)


def _in_range(index: int, extent: int) -> int:
    if index < 0 or index >= extent:
        raise IndexError(f"a tensor of indices has one that is out of range (index {index}, length {extent})")
    return index


def checked(index: NodeView, extent: int) -> NodeView:
    require_integers(index, "indices")
    return apply(_in_range, index, extent, dtype=I32)


def require_integers(index: NodeView, what: str) -> None:
    if index.dtype != I32:
        raise TypeError(f"{what} must be integers, not {index.dtype}; convert them with .int()")


def take(table: NodeView, index: NodeView, frozen: int | None = None) -> Outcome:
    """Looks up rows at indices that have been `checked`. The row `frozen` gets no gradient."""
    shape, count, width = table.shape, index.size, math.prod(table.shape[1:])
    if count and not shape[0]:
        raise IndexError(f"a tensor of shape {shape} has no rows to index")
    index = whole(reshaped(index, (count,)))

    def pullback(g: NodeView) -> NodeView:
        g = reshaped(g, (count, width))
        if frozen is not None:
            rows = reshaped(index, (count, 1))
            g = apply(lambda g, row, frozen: 0.0 if row == frozen else g, g, rows, frozen)
        return reshaped(put(g, index, shape[0])[0], shape)

    return deferred((count, *shape[1:]), table.dtype, Recipe(_take, (width,)), whole(table), index), [
        pullback
    ]


def _chained(x: NodeView, steps: Sequence[tuple[Any, Any]]) -> Outcome:
    """Applies rules one after another, each with its argument, and composes their pullbacks."""
    pullbacks = []
    for rule, argument in steps:
        x, (pullback,) = rule(x, argument)
        pullbacks.append(pullback)
    return x, [lambda g: functools.reduce(lambda g, pullback: pullback(g), reversed(pullbacks), g)]


def _spelled_out(items: Sequence[Any], shape: Shape) -> list[Any]:
    """Replaces `...`, or the axes that a subscript leaves out, by full slices."""
    used = sum(item is not None and item is not ... for item in items)
    gaps = [at for at, item in enumerate(items) if item is ...]
    if used > len(shape) or len(gaps) > 1:
        raise IndexError(f"{used + len(gaps)} indices are too many for a tensor of shape {shape}")
    at = gaps[0] if gaps else len(items)
    return [*items[:at], *[slice(None)] * (len(shape) - used), *items[at + 1 :]]


def _position(item: Any, extent: int, shape: Shape) -> range:
    if isinstance(item, bool) or not hasattr(item, "__index__"):
        raise TypeError(f"a tensor is indexed by integers, slices, None, ... or integer arrays, not {item!r}")
    if not -extent <= operator.index(item) < extent:
        raise IndexError(f"index {item} is out of range for an axis of {extent}, in the shape {shape}")
    return range(extent)[item:][:1]


def subscript(x: NodeView, *items: Any) -> Outcome:
    picks: list[range] = []
    shape: list[int] = []
    lookups: dict[int, NodeView] = {}
    for item in _spelled_out(items, x.shape):
        if item is None:
            shape.append(1)
            continue
        extent = x.shape[len(picks)]
        if isinstance(item, NodeView):
            if item.dtype.kind == "b":
                raise TypeError(
                    "a mask would make the shape depend on the data; use where() or masked_fill()"
                )
            require_integers(item, "indices")
            lookups[len(shape)], item = item, slice(None)
        picks.append(range(extent)[item] if isinstance(item, slice) else _position(item, extent, x.shape))
        shape += [len(picks[-1])] if isinstance(item, slice) else []
    steps: list[tuple[Any, Any]] = [] if picks == list(map(range, x.shape)) else [(rules.narrow, picks)]
    steps.append((rules.reshape, tuple(shape)))
    return _chained(x, steps + _look_up(shape, lookups) if lookups else steps)


def _look_up(shape: Sequence[int], lookups: dict[int, NodeView]) -> list[tuple[Any, Any]]:
    """The steps that index some axes by tensors: those axes become one, whose rows are taken."""
    axes = list(lookups)
    found = broadcast([index.shape for index in lookups.values()], "indexing")
    others = [axis for axis in range(len(shape)) if axis not in lookups]
    rest = tuple(shape[axis] for axis in others)
    row: Any = 0
    for axis, index in lookups.items():
        row = apply(
            lambda row, index, n: row * n + _in_range(index + n if index < 0 else index, n),
            *(row, index, shape[axis]),
            dtype=I32,
            name="in_range",
        )
    # The new axes stand where the indexed ones did, if those were neighbours, and otherwise in front.
    # As in PyTorch, an index with no axes counts as an integer, whose axis is gone by then.
    single = [axis for axis, index in lookups.items() if not index.shape]
    wide = [axis - sum(each < axis for each in single) for axis in axes if axis not in single] or [0]
    before = wide[0] if wide[-1] - wide[0] == len(wide) - 1 else 0
    return [
        (rules.permute, (*axes, *others)),
        (rules.reshape, (math.prod(shape[axis] for axis in axes), *rest)),
        (take, row),
        (rules.permute, (*range(1, before + 1), 0, *range(before + 1, len(rest) + 1))),
        (rules.reshape, (*rest[:before], *found, *rest[before:])),
    ]


def gather(x: NodeView, index: NodeView, axis: int) -> Outcome:
    require_integers(index, "indices")
    shape = x.shape or (1,)
    sizes = zip(replaced(index.shape, axis), replaced(shape, axis), strict=False)
    if len(index.shape) != len(x.shape) or any(ours > theirs for ours, theirs in sizes):
        raise ValueError(
            f"gather: indices of shape {index.shape} must have as many axes as the shape {x.shape}, and be "
            f"no longer on any but axis {axis}"
        )
    strides = dense(shape).strides
    rest = Layout(index.shape, replaced(strides, axis, 0)[: len(index.shape)])
    flat = apply(
        lambda rest, at, n, step: rest + _in_range(at, n) * step,
        rest,
        index,
        shape[axis],
        strides[axis],
        dtype=I32,
        name="in_range",
    )
    return _chained(x, [(rules.reshape, (x.size,)), (take, flat), (rules.reshape, index.shape)])


def _scatter(work: Evaluation, width: int, out: td.Resident, terms: td.Resident, index: td.Resident) -> None:
    td.scatter_add(out.reshape(-1, width), index, terms.reshape(-1, width))


def put(rows: NodeView, index: NodeView, extent: int) -> Outcome:
    """Adds up rows at indices that have been `checked`. It is the gradient of `take`."""
    shape, width, index = (extent, *rows.shape[1:]), math.prod(rows.shape[1:]), whole(index)
    scatter = Recipe(_scatter, (width,), needs_zeros=True)
    made = deferred(shape, rows.dtype, scatter, whole(rows), index) if rows.size else zeros(shape, rows.dtype)
    return made, [lambda g: take(g, index)[0]]
