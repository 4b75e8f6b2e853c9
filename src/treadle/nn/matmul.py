"""Batched matrix products of views, with the order of sums and the CPU's loops of `lang.arrays.products`.

In each kernel, an element is a chain of `td.fma` from zero, with k ascending. An operand is a flat array with
an offset and four strides: two for the batch, then its own axis, then k. `size` is the inner extent of the
batch, then m, n and k.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import treadle as td
from treadle import Array, Array3D, Array4D, f32, i32, ivec2, ivec4, vec4
from treadle.backends.registry import BACKENDS, HOST
from treadle.lang.arrays import products
from treadle.nn.elementwise import Function, apply, reshaped
from treadle.nn.graph import F32, Evaluation, NodeView, Recipe, T, deferred, zeros
from treadle.nn.layouts import Shape, ceil_div
from treadle.nn.reductions import plus, summed

_ENOUGH_WORKGROUPS = 192
_FEW_ROWS, _FEW_COLUMNS = 3, 8


class Tile(NamedTuple):
    """The part of the result that one workgroup computes."""

    threads: tuple[int, int]
    quads: tuple[int, int]
    """Each thread computes four times this many rows and columns."""
    depth: int
    """How much of k is in shared memory at once."""
    stages: int = 1
    """With room for two slices, the next is shared while the present one is read, which saves a barrier."""

    def extent(self, side: int) -> int:
        return 4 * self.threads[side] * self.quads[side]

    @property
    def totals(self) -> int:
        """How many elements each thread computes."""
        return 16 * self.quads[0] * self.quads[1]


_TILES = (
    Tile((8, 16), (4, 2), 8, 2),
    Tile((16, 16), (2, 2), 16),
    Tile((16, 16), (1, 1), 16),
    Tile((8, 8), (1, 1), 16),
)
"""The tiles that the GPU kernel can use, the largest first."""


def product(a: NodeView, b: NodeView, batch: Shape) -> NodeView:
    """Multiplies matrices of one dtype, whose axes before the last two broadcast to `batch`."""
    (m, k), n = a.shape[-2:], b.shape[-1]
    shape = (*batch, m, n)
    if not k or 0 in shape:
        return zeros(shape, a.dtype)
    a, b = a.expanded((*batch, m, k)), b.transposed().expanded((*batch, n, k))
    axis, pieces = len(batch) + 1, products.count_pieces(math.prod(shape), k)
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


def _unsplit(a: NodeView, b: NodeView) -> NodeView:
    """Multiplies with one sum over k. Both operands have the whole batch, and k as their last axis."""
    batch, (m, k), n = a.shape[:-2], a.shape[-2:], b.shape[-2]
    if n < min(m, _FEW_COLUMNS):
        # Lanes run along n. The bits are the same either way round.
        return _unsplit(b, a).transposed()
    outer, inner = math.prod(batch[:-1]), batch[-1] if batch else 1
    a, b = reshaped(a, (outer, inner, m, k)), reshaped(b, (outer, inner, n, k))
    constants, offsets = (
        ((inner, m, n, k), a.layout.strides, b.layout.strides),
        (a.layout.offset, b.layout.offset),
    )
    return deferred((*batch, m, n), a.dtype, Recipe(_multiply, constants, (offsets,)), a, b)


def _multiply(
    work: Evaluation, size: Shape, left: Shape, right: Shape, offsets: Shape, out: td.Resident, *arrays: Any
) -> None:
    """`left` and `right` are the operands' strides."""
    _, m, n, k = size
    out, step = out.reshape(-1, m, n), adjacent if right[2] == 1 else spaced
    operands = (*arrays, out, size, offsets, left, right)
    if out.dtype != F32:
        matmul_by_element(wrapping_fma, step, *operands)
    elif BACKENDS[work.tier].has_workgroups:
        tile, groups = _tiling(BACKENDS[work.tier].registers, *out.shape)
        tiled(tile, abs(left[3]) == 1, abs(right[3]) == 1).dispatch(groups, *operands)
    elif work.tier == HOST.name and m >= _FEW_ROWS:
        matrices = 1 if right[:2] == (0, 0) else len(out)
        packed = work.blank((matrices, ceil_div(n, products.PANEL), k, products.PANEL), F32)
        matmul_by_panel(step, packed, *operands)
    else:
        matmul_by_element(td.fma, step, *operands)


def _tiling(registers: int, batch: int, m: int, n: int) -> tuple[Tile, Shape]:
    """Picks the largest tile that the result half fills. A large one also needs enough work for a GPU."""
    for tile in _TILES:
        groups = (ceil_div(n, tile.extent(1)), ceil_div(m, tile.extent(0)), batch)
        is_enough = tile.quads == (1, 1) or math.prod(groups) >= _ENOUGH_WORKGROUPS
        if is_enough and tile.totals < registers and 2 * m > tile.extent(0) and 2 * n > tile.extent(1):
            break
    return tile, groups


def adjacent(index: int, stride: int) -> int:
    """Stands for `spaced` where the stride is 1, so that the CPU tier loads whole vectors."""
    return index


def spaced(index: int, stride: int) -> int:
    return index * stride


def wrapping_fma(a: int, b: int, c: int) -> int:
    return a * b + c


def _start(matrix: int, inner: int, offset: int, strides: Any) -> Any:
    return offset + matrix // inner * strides.x + matrix % inner * strides.y


@td.kernel
def matmul_by_element(
    fma: Function,
    step: Function,
    a: Array[T],
    b: Array[T],
    out: Array3D[T],
    size: ivec4,
    offsets: ivec2,
    a_strides: ivec4,
    b_strides: ivec4,
) -> None:
    batch, m, n = out.shape
    for z, i, j in td.grid(batch, m, n):
        row = _start(z, size.x, offsets.x, a_strides) + i * a_strides.z
        column = _start(z, size.x, offsets.y, b_strides) + step(j, b_strides.z)
        total: Any = 0
        for k in range(size.w):
            total = fma(a[row + k * a_strides.w], b[column + k * b_strides.w], total)
        out[z, i, j] = total


@td.kernel
def matmul_by_panel(
    step: Function,
    packed: Array4D[f32],
    a: Array[f32],
    b: Array[f32],
    out: Array3D[f32],
    size: ivec4,
    offsets: ivec2,
    a_strides: ivec4,
    b_strides: ivec4,
) -> None:
    """The kernel for the CPU tier."""

    def left(z: int, i: int, k: int) -> Any:
        return a[_start(i32(z), size.x, offsets.x, a_strides) + i32(i) * a_strides.z + i32(k) * a_strides.w]

    def right(z: int, k: int, j: int) -> Any:
        return b[
            _start(i32(z), size.x, offsets.y, b_strides) + i32(k) * b_strides.w + step(i32(j), b_strides.z)
        ]

    products.pack(right, packed, size.z, step is spaced)
    products.by_panel(left, products.from_panels(packed), 1, size.w, out[None])


def _staging(tile: Tile, side: int, runs_along_k: bool) -> tuple[Function, Function, int]:
    """How an operand gets from memory to registers, and from there to shared memory.

    A `vec4` holds rows that are a quarter of the tile apart. Neighbouring threads then touch neighbouring
    numbers, whichever way the operand is laid out and however it is aligned.
    """
    width, depth, threads = tile.extent(side) // 4, tile.depth, tile.threads[0] * tile.threads[1]
    count = width * depth // threads
    # One more than the width, so that a column of it lies in all the banks.
    pitch = width + 1

    def spot(turn: int) -> tuple[int, int]:
        number = turn * threads + td.local_id().x
        return (number % depth, number // depth) if runs_along_k else (number // width, number % width)

    def fetch(x: Any, start: int, strides: Any, first: int, extent: int, done: int, length: int) -> Any:
        held = td.local(vec4, count)
        for turn in range(count):
            k, quad = spot(turn)
            for c in range(4):
                row = min(first + quad + c * width, extent - 1)
                held[turn][c] = x[start + row * strides.z + min(done + k, length - 1) * strides.w]
        return held

    def share(held: Any, shared: Any, stage: int, left: int) -> None:
        """What lies past the end of k is zeroed only now, so that nothing waits for a fetch."""
        for turn in range(count):
            k, quad = spot(turn)
            shared[(stage * depth + k) * pitch + quad] = held[turn] if k < left else vec4(0.0)

    return fetch, share, pitch


@functools.cache
def tiled(tile: Tile, a_runs_along_k: bool, b_runs_along_k: bool) -> Any:
    """Makes the entry for a GPU, which fetches the next slices while it multiplies the present ones."""
    (down, across), (row_quads, column_quads), depth, stages = tile
    height, width, count = tile.extent(0), tile.extent(1), tile.totals
    fetch_a, share_a, a_pitch = _staging(tile, 0, a_runs_along_k)
    fetch_b, share_b, b_pitch = _staging(tile, 1, b_runs_along_k)

    @td.compute(workgroup_size=down * across)
    def matmul_by_tile(
        a: Array[f32],
        b: Array[f32],
        out: Array3D[f32],
        size: ivec4,
        offsets: ivec2,
        a_strides: ivec4,
        b_strides: ivec4,
    ) -> None:
        a_tile = td.shared(vec4, stages * depth * a_pitch, zeroed=False)
        b_tile = td.shared(vec4, stages * depth * b_pitch, zeroed=False)
        y, x = td.local_id().x // across, td.local_id().x % across
        left, top, z = td.group_id().x * width, td.group_id().y * height, td.group_id().z
        (_, m, n), length = out.shape, size.w
        a_start, b_start = _start(z, size.x, offsets.x, a_strides), _start(z, size.x, offsets.y, b_strides)
        totals = td.local(f32, count)
        share_a(fetch_a(a, a_start, a_strides, top, m, 0, length), a_tile, 0, length)
        share_b(fetch_b(b, b_start, b_strides, left, n, 0, length), b_tile, 0, length)
        for step in range((length + depth - 1) // depth):
            stage = step & stages - 1
            a_next = fetch_a(a, a_start, a_strides, top, m, (step + 1) * depth, length)
            b_next = fetch_b(b, b_start, b_strides, left, n, (step + 1) * depth, length)
            # A compiler would put the fetches off to save registers, but cannot move them past this.
            td.barrier()
            for k in range(depth):
                for p in range(row_quads):
                    rows = a_tile[(stage * depth + k) * a_pitch + p * down + y]
                    for q in range(column_quads):
                        columns = b_tile[(stage * depth + k) * b_pitch + q * across + x]
                        for r in range(4):
                            for c in range(4):
                                at = ((p * column_quads + q) * 4 + r) * 4 + c
                                totals[at] = td.fma(rows[r], columns[c], totals[at])
            if stages == 1:
                td.barrier()
            share_a(a_next, a_tile, stages - 1 - stage, length - (step + 1) * depth)
            share_b(b_next, b_tile, stages - 1 - stage, length - (step + 1) * depth)
        for at in range(len(totals)):
            i = top + at // 4 % 4 * (height // 4) + at // 16 // column_quads * down + y
            j = left + at % 4 * (width // 4) + at // 16 % column_quads * across + x
            if i < m and j < n:
                out[z, i, j] = totals[at]

    return matmul_by_tile
