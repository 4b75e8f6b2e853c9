"""Batched matrix products of views, with the order of sums and the CPU's loops of `lang.arrays.products`.

In each kernel, an element is a chain of `td.fma` from zero, with k ascending. An operand is a flat array with
an offset and four strides: two for the batch, then its own axis, then k. `size` is the inner extent of the
batch, then m, n and k.
"""

from __future__ import annotations

import math
from typing import Any

import treadle as td
from treadle import Array, Array3D, Array4D, f32, i32, ivec2, ivec4
from treadle.backends.registry import HOST
from treadle.lang.arrays import products
from treadle.nn.elementwise import Function, apply, reshaped
from treadle.nn.graph import F32, Evaluation, NodeView, Recipe, T, deferred, zeros
from treadle.nn.layouts import Shape, ceil_div
from treadle.nn.reductions import plus, summed

_FEW_ROWS, _FEW_COLUMNS = 3, 8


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
    steps = tuple(adjacent if stride == 1 else spaced for stride in (left[3], right[3], right[2]))
    operands, stack = (*arrays, size, offsets, left, right), out.reshape(-1, m, n)
    fma = td.fma if out.dtype == F32 else wrapping_fma
    if out.dtype == F32 and work.tier == HOST.name and m >= _FEW_ROWS:
        if steps[2] is adjacent and products.reads_well_in_place(k, n):
            matmul_in_place(stack, *operands)
            return
        matrices = 1 if right[:2] == (0, 0) else len(stack)
        packed = work.blank((matrices, ceil_div(n, products.PANEL), k, products.PANEL), F32)
        matmul_by_panel(steps[2], packed, stack, *operands)
    elif len(stack) == 1:
        matmul(fma, *steps, out, *operands)
    else:
        batched_matmul(fma, *steps, stack, *operands)


def adjacent(index: int, stride: int) -> int:
    """Stands for `spaced` where the stride is 1, so that the compiler sees which way memory runs."""
    return index


def spaced(index: int, stride: int) -> int:
    return index * stride


def wrapping_fma(a: int, b: int, c: int) -> int:
    return a * b + c


def _start(matrix: int, inner: int, offset: int, strides: Any) -> Any:
    return offset + matrix // inner * strides.x + matrix % inner * strides.y


def _element(fma: Function, steps: Any, z: int, i: int, j: int, operands: Any) -> Any:
    a, b, size, offsets, a_strides, b_strides = operands
    row = _start(z, size.x, offsets.x, a_strides) + i * a_strides.z
    column = _start(z, size.x, offsets.y, b_strides) + steps[2](j, b_strides.z)
    total: Any = 0
    for k in range(size.w):
        total = fma(a[row + steps[0](k, a_strides.w)], b[column + steps[1](k, b_strides.w)], total)
    return total


@td.kernel
def matmul(
    fma: Function,
    a_along: Function,
    b_along: Function,
    b_across: Function,
    out: Array[T],
    a: Array[T],
    b: Array[T],
    size: ivec4,
    offsets: ivec2,
    a_strides: ivec4,
    b_strides: ivec4,
) -> None:
    """It runs over rows and columns as elementwise kernels do, so that those which follow fuse with it."""
    operands = a, b, size, offsets, a_strides, b_strides
    for i, j in td.grid(size.y, size.z):
        out[i * size.z + j] = _element(fma, (a_along, b_along, b_across), 0, i, j, operands)


@td.kernel
def batched_matmul(
    fma: Function,
    a_along: Function,
    b_along: Function,
    b_across: Function,
    out: Array3D[T],
    a: Array[T],
    b: Array[T],
    size: ivec4,
    offsets: ivec2,
    a_strides: ivec4,
    b_strides: ivec4,
) -> None:
    operands = a, b, size, offsets, a_strides, b_strides
    for z, i, j in td.grid(*out.shape):
        out[z, i, j] = _element(fma, (a_along, b_along, b_across), z, i, j, operands)


@td.kernel
def matmul_by_panel(
    step: Function,
    packed: Array4D[f32],
    out: Array3D[f32],
    a: Array[f32],
    b: Array[f32],
    size: ivec4,
    offsets: ivec2,
    a_strides: ivec4,
    b_strides: ivec4,
) -> None:
    """The kernel for the CPU tier."""
    left, right = _readers(step, (a, b, size, offsets, a_strides, b_strides))
    products.pack(right, packed, size.z, step is spaced)
    products.by_panel(left, products.from_panels(packed), 1, size.w, out[None])


@td.kernel
def matmul_in_place(
    out: Array3D[f32], a: Array[f32], b: Array[f32], size: ivec4, offsets: ivec2, left: ivec4, right: ivec4
) -> None:
    """The kernel for the CPU tier, where packing would gain nothing."""
    read_a, read_b = _readers(adjacent, (a, b, size, offsets, left, right))
    products.by_panel(
        read_a, lambda z, k, panel, lane: read_b(z, k, panel * products.PANEL + lane), 1, size.w, out[None]
    )


def _readers(step: Function, operands: Any) -> Any:
    """Gives a function for each operand, which takes a matrix, a row and a column."""
    a, b, size, offsets, a_strides, b_strides = operands

    def left(z: int, i: int, k: int) -> Any:
        return a[_start(i32(z), size.x, offsets.x, a_strides) + i32(i) * a_strides.z + i32(k) * a_strides.w]

    def right(z: int, k: int, j: int) -> Any:
        return b[
            _start(i32(z), size.x, offsets.y, b_strides) + i32(k) * b_strides.w + step(i32(j), b_strides.z)
        ]

    return left, right
