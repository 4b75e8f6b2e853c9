"""Batched matrix products of views: which kernel runs, and how a long sum is cut up."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import treadle as td
from treadle.nn import matmul_kernels as kernels
from treadle.nn.elementwise import apply, reshaped
from treadle.nn.graph import F32, Evaluation, NodeView, deferred, zeros
from treadle.nn.layouts import Shape, ceil_div
from treadle.nn.matmul_kernels import Tile
from treadle.nn.reductions import plus, summed

_TILES = (Tile((16, 16), (2, 2), 16), Tile((16, 16), (1, 1), 16), Tile((8, 8), (1, 1), 16))
"""The tiles that the GPU kernel can use, the largest first."""
_ENOUGH_WORKGROUPS = 192
_SMALL_RESULT = 1 << 17
"""A result with fewer elements leaves a GPU's cores idle, unless the sum over k is split up too."""
_SHORT_SUM, _LONG_SUM = 192, 16384
_FEW_ROWS = 3
_FEW_PANELS = 2


class _Operand(NamedTuple):
    offset: int
    strides: Shape
    """Two strides for the batch, then one for its own axis, and one for k."""

    @property
    def step(self) -> Any:
        return kernels.adjacent if self.strides[2] == 1 else kernels.spaced

    @property
    def runs_along_k(self) -> bool:
        return abs(self.strides[3]) == 1


def product(a: NodeView, b: NodeView, batch: Shape) -> NodeView:
    """Multiplies matrices of one dtype, whose axes before the last two broadcast to `batch`."""
    (m, k), n = a.shape[-2:], b.shape[-1]
    shape = (*batch, m, n)
    if not k or 0 in shape:
        return zeros(shape, a.dtype)
    a, b = a.expanded((*batch, m, k)), b.transposed().expanded((*batch, n, k))
    axis, pieces = len(batch) + 1, _pieces(math.prod(shape), k)
    if pieces == 1:
        return _unsplit(a, b)
    piece = k // pieces

    def cut(value: NodeView) -> NodeView:
        head = reshaped(value.sliced(axis, range(pieces * piece)), (*value.shape[:-1], pieces, piece))
        return head.permuted(*range(len(batch)), -2, -3, -1)

    total = reshaped(summed(_unsplit(cut(a), cut(b)), len(batch)), shape)
    if rest := range(pieces * piece, k):
        return apply(plus, total, _unsplit(a.sliced(axis, rest), b.sliced(axis, rest)), dtype=a.dtype)
    return total


def _pieces(size: int, k: int) -> int:
    """Into how many pieces the sum over k is split. This decides the bits, so no tier has a say in it."""
    wanted = min(k // _SHORT_SUM, 4 * _SMALL_RESULT // size) if size < _SMALL_RESULT else 1
    most = max(wanted, 2 * (k // _LONG_SUM), 1)
    return next((count for count in range(most, most // 2, -1) if k % count == 0), most)


def _unsplit(a: NodeView, b: NodeView) -> NodeView:
    """Multiplies with one sum over k. Both operands have the whole batch, and k as their last axis."""
    batch, (m, k), n = a.shape[:-2], a.shape[-2:], b.shape[-2]
    if n < min(m, kernels.LANES // 2):
        # Lanes run along n. The bits are the same either way round.
        return _unsplit(b, a).transposed()
    outer, inner = math.prod(batch[:-1]), batch[-1] if batch else 1
    a, b = reshaped(a, (outer, inner, m, k)), reshaped(b, (outer, inner, n, k))
    left, right = (_Operand(each.layout.offset, each.layout.strides) for each in (a, b))

    def recipe(work: Evaluation, out: td.Resident, x: td.Resident, y: td.Resident) -> None:
        out, size = out.reshape(-1, m, n), (inner, m, n, k)
        operands = (x, y, out, size, (left.offset, right.offset), left.strides, right.strides)
        if out.dtype != F32:
            kernels.matmul_by_element(kernels.wrapping_fma, right.step, *operands)
        elif work.tier == "webgpu":
            tile, groups = _tiling(*out.shape)
            kernels.tiled(tile, left.runs_along_k, right.runs_along_k).dispatch(groups, *operands)
        elif work.tier == "cpu" and m >= _FEW_ROWS:
            _by_panel(work, x, y, out, size, left, right)
        else:
            kernels.matmul_by_element(td.fma, right.step, *operands)

    return deferred((*batch, m, n), a.dtype, recipe, a, b)


def _tiling(batch: int, m: int, n: int) -> tuple[Tile, Shape]:
    """Picks the largest tile that the result half fills. The first also needs enough work for a large GPU."""
    for tile in _TILES:
        groups = (ceil_div(n, tile.extent(1)), ceil_div(m, tile.extent(0)), batch)
        is_enough = tile is not _TILES[0] or math.prod(groups) >= _ENOUGH_WORKGROUPS
        if is_enough and 2 * m > tile.extent(0) and 2 * n > tile.extent(1):
            break
    return tile, groups


def _packed(
    work: Evaluation, x: td.Resident, operand: _Operand, width: int, shape: Shape, inner: int
) -> td.Resident:
    batch, extent, k = shape
    packed = work.scratch((batch, ceil_div(extent, width), k, width), F32)
    kernels.packer(width)(operand.step, x, packed, inner, extent, *operand)
    return packed


def _by_panel(
    work: Evaluation,
    a: td.Resident,
    b: td.Resident,
    out: td.Resident,
    size: Shape,
    left: _Operand,
    right: _Operand,
) -> None:
    batch, (inner, m, n, k) = len(out), size
    packed = _packed(
        work, b, right, kernels.PANEL, (1 if right.strides[:2] == (0, 0) else batch, n, k), inner
    )
    if left.runs_along_k or n <= _FEW_PANELS * kernels.PANEL:
        kernels.matmul_by_panel(kernels.row_in_place, a, packed, out, inner, *left)
        return
    # Each panel would walk down the columns of `a` again, a cache line a step.
    bands = _packed(work, a, left, kernels.BAND, (batch, m, k), inner)
    strides = (bands.size // batch, 0, k * kernels.BAND, kernels.BAND)
    kernels.matmul_by_panel(kernels.row_in_band, bands.ravel(), packed, out, 1, 0, strides)
