"""Unfolds images' sliding windows into columns (im2col), for a convolution to multiply or a pool to fold."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import treadle as td
from treadle import Array4D, f32
from treadle.nn.autograd import Outcome
from treadle.nn.elementwise import converted, whole
from treadle.nn.graph import F32, Evaluation, NodeView, Recipe, deferred
from treadle.nn.layouts import Shape, integers


class Sweep(NamedTuple):
    """How a window moves along one axis."""

    size: int
    stride: int
    before: int
    after: int
    """`before` and `after` are the padding at the two ends."""
    dilation: int

    def count(self, extent: int) -> int:
        return (self.before + extent + self.after - self.dilation * (self.size - 1) - 1) // self.stride + 1

    def rounded_up(self, extent: int) -> Sweep:
        """Adds a last window that hangs over the end, as `ceil_mode` asks, if that window starts inside."""
        wider = self._replace(after=self.after + self.stride - 1)
        count = wider.count(extent)
        return (
            wider if self.count(extent) < count and (count - 1) * self.stride < self.before + extent else self
        )


def pair(given: Any, name: str, least: int = 1) -> Shape:
    found = integers(given, f"`{name}`")
    if len(found) not in (1, 2) or min(found) < least:
        raise ValueError(f"`{name}` must be one or two integers of at least {least}, not {given!r}")
    return found[0], found[-1]


def sweeps_of(size: Any, stride: Any, padding: Any, dilation: Any) -> tuple[Sweep, ...]:
    sizes, strides, dilations = pair(size, "kernel_size"), pair(stride, "stride"), pair(dilation, "dilation")
    if padding == "same":
        if strides != (1, 1):
            raise ValueError(f'padding="same" needs a stride of 1, not {stride}; give the padding in numbers')
        totals = [gap * (extent - 1) for extent, gap in zip(sizes, dilations, strict=True)]
    else:
        totals = [2 * each for each in pair(0 if padding == "valid" else padding, "padding", 0)]
    befores, afters = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return tuple(map(Sweep, sizes, strides, befores, afters, dilations))


@functools.lru_cache(maxsize=256)
def _kernels(down: Sweep, across: Sweep) -> tuple[td.Kernel, td.Kernel]:
    taps = down.size * across.size

    @td.kernel
    def unfold(images: Array4D[f32], columns: Array4D[f32], outside: f32) -> None:
        _, _, height, width = images.shape
        for row, n, i, j in td.grid(*columns.shape):
            y = i * down.stride + row % taps // across.size * down.dilation - down.before
            x = j * across.stride + row % across.size * across.dilation - across.before
            is_inside = 0 <= y < height and 0 <= x < width
            columns[row, n, i, j] = images[n, row // taps, y, x] if is_inside else outside

    @td.kernel
    def unfold_backward(columns: Array4D[f32], images: Array4D[f32]) -> None:
        _, _, rows, steps = columns.shape
        for n, channel, y, x in td.grid(*images.shape):
            total = 0.0
            for tap in range(taps):
                top = y + down.before - tap // across.size * down.dilation
                left = x + across.before - tap % across.size * across.dilation
                i, j = top // down.stride, left // across.stride
                if top % down.stride == 0 and left % across.stride == 0 and 0 <= i < rows and 0 <= j < steps:
                    total += columns[channel * taps + tap, n, i, j]
            images[n, channel, y, x] = total

    return unfold, unfold_backward


def _gather(
    work: Evaluation, sweeps: Any, shape: Shape, places: Shape, outside: float, out: Any, images: Any
) -> None:
    _kernels(*sweeps)[0](images.reshape(shape), out.reshape(-1, *places), outside)


def _add_up(work: Evaluation, sweeps: Any, shape: Shape, places: Shape, out: Any, columns: Any) -> None:
    _kernels(*sweeps)[1](columns.reshape(-1, *places), out.reshape(shape))


def unfold(x: NodeView, sweeps: tuple[Sweep, ...], outside: float) -> Outcome:
    """From (batch, channels, height, width) to (channels, taps, batch, windows down, windows across)."""
    shape, (down, across) = x.shape, sweeps
    places = (shape[0], down.count(shape[2]), across.count(shape[3]))
    if min(*places[1:], *shape[2:]) < 1:
        raise ValueError(
            f"a window of shape {(down.size, across.size)} does not fit into images of shape {shape}; "
            "pad them, or use a smaller window or dilation"
        )
    sizes = (down, across), shape, places
    gather, add_up = Recipe(_gather, (*sizes, outside)), Recipe(_add_up, sizes)
    result = deferred((shape[1], down.size * across.size, *places), F32, gather, whole(converted(x, F32)))
    return result, [lambda g: deferred(shape, F32, add_up, whole(g))]
