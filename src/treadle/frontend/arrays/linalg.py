"""Products and inverses of vectors and matrices. Every sum runs from left to right."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from treadle import ir
from treadle.frontend import calls, gradients, host
from treadle.frontend.builder import Builder
from treadle.frontend.conversions import Kind, cast_leaves, common, scalar_of
from treadle.frontend.originals import np
from treadle.frontend.registry import intrinsic
from treadle.frontend.scalars import arithmetic
from treadle.frontend.values import Data, constant, is_of, number, shown
from treadle.lang import factorisations, intrinsics, small_matrices
from treadle.lang.types import MatrixType, ShapedType, VectorType, scalar_type

Row = Sequence[ir.Value]


def _operands(b: Builder, name: str, cls: type[ShapedType], *values: Any, floats: bool = False) -> list[Row]:
    """Gives the leaves of some vectors or matrices of one size, cast to their common scalar type."""
    types = [value.type for value in values if isinstance(value, Data) and isinstance(value.type, cls)]
    if len(types) < len(values) or len({type.length for type in types}) > 1:
        wanted = {VectorType: "vectors", MatrixType: "a matrix"}.get(cls, "vectors or matrices")
        raise b.error(
            f"`{name}` cannot take {' and '.join(map(shown, values))}",
            f"Give it {wanted}{' of one size' if len(values) > 1 else ''}. Part of an array becomes one "
            "as in `td.vec3(a[i])` or `td.dmat3(a[i])`.",
        )
    values = tuple(arithmetic.operand(b, value) for value in values)
    scalar = scalar_of(common(b, [Kind(scalar_type(value.leaf.type)) for value in values]).type)
    assert scalar is not None
    scalar = ir.F32 if floats and not scalar.is_float else scalar
    return [cast_leaves(b, value, scalar) for value in values]


def _inner(b: Builder, left: Row, right: Row) -> ir.Value:
    return reduce(partial(b.op, "add"), [b.op("mul", *pair) for pair in zip(left, right, strict=True)])


def _rows(leaves: Row, size: int) -> list[Row]:
    return [leaves[start : start + size] for start in range(0, len(leaves), size)]


def _made(cls: type[VectorType] | type[MatrixType], size: int, leaves: Row) -> Data:
    return Data(cls(leaves[0].type, size), tuple(leaves))


@intrinsic(np.matmul, np.dot)
def matmul(b: Builder, left: Any, right: Any, /) -> Any:
    result = arithmetic.overload(b, "matmul", left, right)
    if result is not NotImplemented:
        return result
    first, second = _operands(b, "@", ShapedType, left, right)
    size = left.type.length
    columns = [second[column::size] for column in range(size)] if len(second) > size else [second]
    leaves = [_inner(b, row, column) for row in _rows(first, size) for column in columns]
    if len(leaves) == 1:
        return number(leaves[0])
    return _made(VectorType if len(leaves) == size else MatrixType, size, leaves)


@intrinsic(intrinsics.dot)
def _dot(builder: Builder, a: Any, b: Any) -> Data:
    return number(_inner(builder, *_operands(builder, "dot", VectorType, a, b)))


@intrinsic(intrinsics.cross, np.cross)
def _cross(builder: Builder, a: Any, b: Any) -> Data:
    left, right = _operands(builder, "cross", VectorType, a, b)
    if len(left) == 4:
        raise builder.error(
            f"`cross` cannot take {a.type}", "Give it vectors of three components, as in `v.xyz`."
        )
    pairs = [(0, 1)] if len(left) == 2 else [(1, 2), (2, 0), (0, 1)]
    leaves = [_determinant(builder, [[left[p], left[q]], [right[p], right[q]]]) for p, q in pairs]
    return number(leaves[0]) if len(left) == 2 else _made(VectorType, 3, leaves)


@intrinsic(intrinsics.length, np.linalg.norm)
def _length(b: Builder, v: Any) -> Data:
    (leaves,) = _operands(b, "length", VectorType, v, floats=True)
    root = b.op("sqrt", squares := _inner(b, leaves, leaves))
    return number(ir.select(ir.op("eq", squares, 0), 0.0, root) if b.is_differentiated else root)


@intrinsic(intrinsics.normalize)
def _normalize(b: Builder, v: Any) -> Any:
    _operands(b, "normalize", VectorType, v)
    return arithmetic.binary(b, "div", v, _length(b, v))


@intrinsic(np.transpose)
def _transpose(b: Builder, m: Any, /) -> Data:
    (leaves,) = _operands(b, "transpose", MatrixType, m)
    size = m.type.length
    return _made(MatrixType, size, [leaf for column in range(size) for leaf in leaves[column::size]])


@intrinsic(np.trace)
def _trace(b: Builder, m: Any, /) -> Data:
    (leaves,) = _operands(b, "trace", MatrixType, m)
    return number(reduce(partial(b.op, "add"), leaves[:: m.type.length + 1]))


@intrinsic(intrinsics.eye)
def _eye(b: Builder, n: Any, dtype: Any = np.float32) -> Data:
    size, scalar = constant(n), scalar_of(host.as_type(b, dtype))
    if scalar not in (ir.F32, ir.F64):
        raise b.error(f"a matrix cannot hold {shown(dtype)}", "Give `eye` f32 or f64.")
    if not isinstance(size, int) or not 2 <= size <= 4:
        raise b.error(f"`eye` needs a constant size, not {shown(n)}", "Give it 2, 3 or 4.")
    return _made(MatrixType, size, [ir.const(scalar, r == c) for r in range(size) for c in range(size)])


def _outer(floats: bool, builder: Builder, a: Any, b: Any) -> Data:
    left, right = _operands(builder, "outer", VectorType, a, b, floats=floats)
    return _made(MatrixType, len(left), [builder.op("mul", p, q) for p in left for q in right])


intrinsic(intrinsics.outer)(partial(_outer, True))
intrinsic(np.outer)(partial(_outer, False))


def _minor(rows: Sequence[Row], row: int, column: int) -> list[Row]:
    return [[*kept[:column], *kept[column + 1 :]] for position, kept in enumerate(rows) if position != row]


def _determinant(b: Builder, rows: Sequence[Row]) -> ir.Value:
    """Expands by cofactors along the first row."""
    if len(rows) == 1:
        return rows[0][0]
    total, *terms = (b.op("mul", x, _determinant(b, _minor(rows, 0, at))) for at, x in enumerate(rows[0]))
    for column, term in enumerate(terms, 1):
        total = b.op("sub" if column % 2 else "add", total, term)
    return total


@intrinsic(intrinsics.det, np.linalg.det)
def _det(b: Builder, m: Any) -> Data:
    (leaves,) = _operands(b, "det", MatrixType, m)
    return number(_determinant(b, _rows(leaves, m.type.length)))


@intrinsic(intrinsics.inverse, np.linalg.inv)
def _inverse(b: Builder, m: Any) -> Data:
    (leaves,) = _operands(b, "inverse", MatrixType, m, floats=True)
    size = m.type.length
    rows = _rows(leaves, size)
    determinant = _determinant(b, rows)

    def element(row: int, column: int) -> ir.Value:
        minor = _determinant(b, _minor(rows, column, row))
        return b.op("div", b.op("neg", minor) if (row + column) % 2 else minor, determinant)

    return _made(MatrixType, size, [element(row, column) for row in range(size) for column in range(size)])


@intrinsic(intrinsics.diag)
def _diag(b: Builder, v: Any) -> Data:
    (leaves,) = _operands(b, "diag", ShapedType, v, floats=is_of(v, VectorType))
    size, zero = v.type.length, ir.const(leaves[0].type, 0)
    if len(leaves) > size:
        return _made(VectorType, size, leaves[:: size + 1])
    return _made(MatrixType, size, [leaves[r] if r == c else zero for r in range(size) for c in range(size)])


def _factorised(b: Builder, name: str, size: int, matrix: Row, *vectors: Row) -> Any:
    def forward() -> Any:
        rows = tuple(tuple(map(number, row)) for row in _rows(matrix, size))
        made = calls.call(
            b, getattr(factorisations, name), [rows, *(tuple(map(number, x)) for x in vectors)], {}
        )
        parts = tuple(
            _made(MatrixType, size, [x.leaf for row in part for x in row])
            if isinstance(part[0], tuple)
            else _made(VectorType, size, [x.leaf for x in part])
            for part in made
        )
        return parts if len(parts) > 1 else parts[0]

    operands = [_made(MatrixType, size, matrix), *(_made(VectorType, size, each) for each in vectors)]
    return gradients.by_library(b, name, operands, forward)


@intrinsic(small_matrices.solve)
def _solve(b: Builder, m: Any, v: Any) -> Any:
    if not (is_of(m, MatrixType) and is_of(v, VectorType)):
        raise b.error(f"`solve` cannot take {shown(m)} and {shown(v)}", "Give it a matrix and a vector.")
    return _factorised(b, "solve", m.type.shape[0], *_operands(b, "solve", ShapedType, m, v, floats=True))


def _factorisation(name: str, b: Builder, m: Any) -> Any:
    (leaves,) = _operands(b, name, MatrixType, m, floats=True)
    if m.type.length == 4:
        raise b.error(f"`{name}` cannot take {m.type}", "Give it a matrix of size 2 or 3.")
    return _factorised(b, name, m.type.length, leaves)


for _function in (small_matrices.eigh, small_matrices.svd, small_matrices.polar):
    intrinsic(_function)(partial(_factorisation, _function.__name__))
