"""Translates attributes and subscripts. A new kind of value registers with `attribute` and `subscript`."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce, singledispatch
from operator import mul
from types import FunctionType
from typing import Any

from treadle import ir
from treadle.frontend import calls, host
from treadle.frontend.arrays import aliasing, memory
from treadle.frontend.builder import Builder
from treadle.frontend.captures import MISSING, is_ours
from treadle.frontend.conversions import convert, items_of, materialise, scalar_of, unpacked
from treadle.frontend.originals import copy, np
from treadle.frontend.scalars import promotion, weak
from treadle.frontend.values import (
    AXES,
    I32,
    ArrayView,
    Data,
    Keywords,
    Leaves,
    ListItems,
    NamedItems,
    Partial,
    Place,
    Selection,
    constant,
    is_encoded,
    is_number,
    is_of,
    is_scalar,
    shown,
)
from treadle.lang.bundles import fields_of
from treadle.lang.types import (
    EnumType,
    MatrixType,
    SequenceType,
    ShapedType,
    StructType,
    ValueType,
    VectorType,
    resolve_value,
    scalar_type,
)
from treadle.lang.vectors import swizzle

_METHODS: dict[str, Any] = {
    name: getattr(np, name) for name in ("dot", "sum", "min", "max", "any", "all", "trace", "transpose")
} | {"clip": np.ndarray.clip}
"""The methods that vectors and matrices share with NumPy's arrays."""
_SPELLINGS = {
    "norm": "td.length(v)",
    "norm_sqr": "td.dot(v, v)",
    "normalized": "td.normalize(v)",
    "cross": "td.cross(a, b)",
    "outer_product": "td.outer(a, b)",
    "determinant": "td.det(m)",
    "inverse": "td.inverse(m)",
    "cast": "td.ivec3(v)",
    "astype": "td.ivec3(v)",
}
"""For the methods that other libraries' vectors have, what an error tells the user to write instead."""


@dataclass(frozen=True)
class Projection:
    """Selects a field, component or element, as the positions of its leaves in the whole value."""

    type: ValueType
    positions: Sequence[int]
    index: ir.Value = ir.ZERO
    """A run-time index, which moves all the positions by that many elements."""
    is_column: bool = False
    """Whether it is a matrix's column, which an index moves by single leaves."""

    def choices(self, position: int, count: int) -> range:
        """The leaves, of so many, that the index may put in the place of this one."""
        return (
            range(position, position + self.type.count)
            if self.is_column
            else range(position, count, self.type.count)
        )


def extract(whole: Data | Place, part: Projection) -> Any:
    step = frozenset(part.positions) if part.index is ir.ZERO else None
    return aliasing.narrowed(whole, _extracted(whole, part), step)


def _picked(leaves: Leaves, part: Projection, position: int) -> ir.Value:
    return ir.op("pick", part.index, *(leaves[at] for at in part.choices(position, len(leaves))))


def _extracted(whole: Data | Place, part: Projection) -> Any:
    if isinstance(whole, Place):
        return _narrow(whole, part)

    def select(leaves: Leaves) -> Leaves:
        if part.index is ir.ZERO:
            return tuple(leaves[position] for position in part.positions)
        return tuple(_picked(leaves, part, at) for at in part.positions)

    return unpacked(whole.part(part.type, select))


def insert(b: Builder, whole: Data, part: Projection, value: Any) -> Data:
    """Gives a copy of an aggregate with one part replaced."""
    new = convert(b, value, part.type, f"this part of a {whole.type}").leaves
    leaves = list(whole.leaves)
    for position, leaf in zip(part.positions, new, strict=True):
        if part.index is ir.ZERO:
            leaves[position] = leaf
        else:
            old = _picked(whole.leaves, part, position)
            for element, at in enumerate(part.choices(position, len(leaves))):
                own = _updated(leaf, old, leaves[at]) if isinstance(whole.type, VectorType) else leaf
                leaves[at] = ir.select(ir.op("eq", part.index, element), own, leaves[at])
    return Data(whole.type, tuple(leaves))


def _updated(new: ir.Value, picked: ir.Value, component: ir.Value) -> ir.Value:
    """Rewrites `v[k] += e` so that each component depends on itself alone, as a reduction must."""
    if not (isinstance(new, ir.Op) and new.name in ("add", "sub", "mul", "and", "or", "xor")):
        return new
    return ir.op(new.name, *(component if arg is picked else arg for arg in new.args), fast=new.fast)


def _narrow(place: Place, part: Projection) -> Place:
    if not place.indices:
        index = part.index + part.positions[0] // part.type.count
        return Place(place.buffer, (index,), part.type)
    offsets = [place.scattered[at] if place.scattered else place.type.leaves[at][0] for at in part.positions]
    if offsets != [offsets[0] + offset for offset, _ in part.type.leaves]:
        shift = part.index * (part.type.itemsize // part.type.count)
        return Place(place.buffer, place.indices, part.type, place.offset + shift, tuple(offsets))
    if place.scattered and part.index is not ir.ZERO:
        shift = ir.op("pick", part.index, *(ir.const(ir.I32, offset) for offset in place.scattered))
        return Place(place.buffer, place.indices, part.type, place.offset + shift)
    offset = place.offset + part.index * part.type.itemsize + offsets[0]
    return Place(place.buffer, place.indices, part.type, offset)


def named_part(type: ValueType, name: str) -> Projection | None:
    """Selects a struct's field or a vector's swizzle by name, or gives None."""
    if isinstance(type, StructType) and name in type.names:
        position = type.names.index(name)
        start = sum(item.count for item in type.items[:position])
        return Projection(type.items[position], range(start, start + type.items[position].count))
    if isinstance(type, VectorType) and (chosen := swizzle(name, type.length)):
        return Projection(VectorType(type.scalar, len(chosen)) if len(chosen) > 1 else type.element, chosen)
    return None


def indexed_part(b: Builder, type: ValueType, index: Any) -> Projection:
    if isinstance(type, StructType):
        # As on the host, where an array of structs is a structured array.
        field = named_part(type, index) if isinstance(index, str) else None
        if field is None:
            raise b.error(f"{type} has no such field", f"Name one of {', '.join(type.names)}.")
        return field
    if not isinstance(type, SequenceType):
        raise b.error(f"{type} cannot be indexed", "Index an array, a vector, a matrix or a Fixed.")
    size = type.element.count
    known = constant(index)
    leaf = index_of(b, index)
    if known is None:
        owner = b.node.value if isinstance(b.node, ast.Subscript) and not b.frame.is_library else None
        subject = f"{type} in `{ast.unparse(owner)}`" if owner else type
        site = b.site(IndexError, f"index out of range for {subject}")
        return Projection(
            type.element, range(size), b.emit(ir.Bound(leaf, ir.const(ir.I32, type.length), site))
        )
    if not -type.length <= known < type.length:
        raise b.error(
            f"index {known} is out of range for {type}", f"Use an index from 0 to {type.length - 1}."
        )
    start = int(known) % type.length * size
    return Projection(type.element, range(start, start + size))


def indexed_parts(b: Builder, type: ValueType, index: Any) -> Iterator[Projection]:
    """Yields the steps by which a subscript narrows a value. A matrix takes `[:, c]` and `[r, :]` too."""
    given = list(indices_of(b, index))
    while given:
        is_whole = [isinstance(each, slice) and each == slice(None) for each in given]
        if isinstance(type, MatrixType) and is_whole == [True, False]:
            size, single = type.length, indexed_part(b, type.element, given[1])
            yield Projection(type.element, range(single.positions[0], size * size, size), single.index, True)
            return
        if isinstance(type, VectorType) and is_whole == [True]:
            return
        yield (part := indexed_part(b, type, given.pop(0)))
        type = part.type


def index_of(b: Builder, index: Any, *, is_array: bool = False) -> ir.Value:
    if is_encoded(index) and index.type.dtype.kind in "iu":
        index = convert(b, index, I32, "an index")
    leaf = materialise(b, index, "an index").leaf if is_number(index) else None
    if isinstance(index, str):
        raise b.error("only a struct has fields", f"Choose the element first, as in `a[i].{index}`.")
    if leaf is None or leaf.type.is_float:
        raise b.error(f"an index must be an integer, not {shown(index)}", "Use `int(x)`, or `//` to divide.")
    if leaf.type is ir.BOOL and b.numpy_rules and isinstance(b.node, ast.Subscript) and is_array:
        raise b.error("to NumPy a bool is a mask, not an index", "Write `int(...)` around it.")
    if leaf.type is ir.BOOL:
        return ir.cast(leaf, ir.I32)
    return b.sizes.narrowed(leaf) if b.numpy_rules else leaf


def bounded(b: Builder, view: ArrayView, axis: int, index: Any, *, is_trusted: bool = False) -> ir.Value:
    """Gives an index along an axis as an `i32` that is in range."""
    leaf = index_of(b, index, is_array=True)
    if is_trusted:
        return ir.cast(leaf, ir.I32)
    which = f"axis {len(view.fixed) + axis} of " if len(view.fixed) + len(view.shape) > 1 else ""
    name = view.buffer.name
    subject = f"array `{name}`" if name[:1].isidentifier() else "an array"
    return b.emit(
        ir.Bound(leaf, view.shape[axis], b.site(IndexError, f"index out of range for {which}{subject}"))
    )


def indices_of(b: Builder, index: Any) -> Sequence[Any]:
    """Takes the subscript of `a[i, j]` or of `a[ivec]` apart into single indices."""
    items = index if isinstance(index, tuple) and not isinstance(index, ListItems) else (index,)
    return [single for x in items for single in (items_of(b, x) if is_of(x, VectorType) else (x,))]


def row(b: Builder, view: ArrayView, length: int) -> tuple[Any, ...]:
    """Takes an array apart as in `x, y, z = points[i]`, with a run-time check that it has this length."""
    message = f"axis {len(view.fixed)} of array `{view.buffer.name}` must have {length} elements here"
    b.check(ir.op("eq", view.shape[0], length), ValueError, message)
    return tuple(subscript(view, b, position) for position in range(length))


@singledispatch
def subscript(owner: Any, b: Builder, index: Any) -> Any:
    key = host.plain(index)
    if isinstance(owner, dict) and not isinstance(key, Data):
        found = owner.get(key, MISSING) if isinstance(owner, Keywords) else b.captures.entry(owner, key)
        if found is not MISSING and type(owner).__getitem__ is not dict.__getitem__:
            found = b.captures.item(owner, key)
        if found is MISSING:
            raise b.error(f"the dict has no key {key!r}", "Check the key.")
        return found if isinstance(owner, Keywords) else host.capture(b, found, str(key))
    if owner is np.mgrid or owner is np.ogrid:
        from treadle.frontend.ndarrays import table

        return table.grid(b, owner, index)
    if isinstance(owner, type) and hasattr(owner, "__class_getitem__"):
        if not (is_ours(owner) or owner is tuple):
            b.captures.unrepeatable()
        with contextlib.suppress(TypeError):
            return owner.__class_getitem__(key)
    if owner is np.r_ or owner is np.c_:
        raise b.error("`np.r_` and `np.c_` are not available", "Use `np.hstack` or `np.column_stack`.")
    raise b.error(f"{shown(owner)} cannot be indexed here", "Index an array, a vector, a Fixed or a tuple.")


@subscript.register(tuple)
def _(owner: tuple[Any, ...], b: Builder, index: Any) -> Any:
    if isinstance(owner, NamedItems) and calls.defines(owner.cls, "__getitem__"):
        return calls.call(b, b.captures.attribute(owner.cls, "__getitem__"), [owner, index], {})
    if isinstance(index, slice):
        from treadle.frontend.ndarrays import views

        start, stop, step = views.constant_of(b, (index.start, index.stop, index.step), "a slice of a tuple")
        if step == 0:
            raise b.error("the step of a slice must not be 0", "Use a positive or a negative step.")
        return owner[start:stop:step]
    known = constant(index)
    if not isinstance(known, int):
        return subscript(weak.make_fixed(b, owner), b, index)
    if not -len(owner) <= known < len(owner):
        raise b.error(f"index {known} is out of range for {shown(owner)}", "Use a smaller index.")
    return owner[known]


@subscript.register(Data)
@subscript.register(Place)
def _(owner: Any, b: Builder, index: Any) -> Any:
    if b.numpy_rules and is_scalar(owner) and any(x is None or x is ... for x in indices_of(b, index)):
        from treadle.frontend.ndarrays import elementwise

        return subscript(elementwise.as_array(b, owner), b, index)
    return reduce(extract, indexed_parts(b, owner.type, index), owner)


@subscript.register(ArrayView)
def _(owner: ArrayView, b: Builder, index: Any) -> Any:
    given, rank = indices_of(b, index), len(owner.shape)
    if not all(is_scalar(each) or isinstance(each, str) for each in given):
        from treadle.frontend.ndarrays import selection, views

        is_basic = all(map(views.is_basic, given))
        return views.subscript(b, owner, given) if is_basic else selection.select(b, owner, given)
    if len(given) > rank + len(owner.element.shape):
        message = f"{len(given)} indices are too many for {shown(owner)}"
        if b.numpy_rules:
            b.check(ir.FALSE, IndexError, message)
        raise b.error(message, f"Give it {rank}, or change its type.")
    is_trusted = b.frame.is_array_library
    position = [bounded(b, owner, axis, x, is_trusted=is_trusted) for axis, x in enumerate(given[:rank])]
    if len(position) < rank:
        indices = owner.at([*position, *AXES[: rank - len(position)]])
        is_dense = owner.is_dense and max(owner.order[: len(position)], default=-1) < len(position)
        return replace(owner, shape=owner.shape[len(position) :], indices=indices, is_dense=is_dense)
    element = owner.place(position)
    if isinstance(owner.buffer, ir.Buffer):
        element = aliasing.mentioned(b, element, owner.buffer, element.indices)
    return subscript(element, b, tuple(given[rank:]))


@subscript.register(Selection)
def _(owner: Selection, b: Builder, index: Any) -> Any:
    return subscript(owner.load(b), b, index)


@singledispatch
def attribute(owner: Any, b: Builder, name: str) -> Any:
    member = _in_class(type(owner), name) if b.frame.has_wide_defaults else MISSING
    if isinstance(member, property) and calls.is_the_users(member.fget):
        # It may read captured arrays, which this function may change, so it cannot be read beforehand.
        return _member(b, owner, type(owner), name, ())
    return host.attribute(b, owner, name)


@attribute.register(NamedItems)
def _(owner: NamedItems, b: Builder, name: str) -> Any:
    fields = fields_of(owner.cls)
    if name == "_replace" and issubclass(owner.cls, tuple):
        return Partial(owner.cls, (), dict(zip(fields, owner, strict=True)))
    return owner[fields.index(name)] if name in fields else _member(b, owner, owner.cls, name, fields)


def _in_class(cls: type, name: str) -> Any:
    """Finds a member as the class holds it, without running a property, or gives `MISSING`."""
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), MISSING)


def _member(b: Builder, value: Any, cls: type, name: str, fields: Sequence[str]) -> Any:
    """Looks up a property, method or constant in a value's class."""
    member = _in_class(cls, name)
    if member is MISSING:
        remedy = f"Its fields are {', '.join(fields)}." if fields else "Check the name."
        raise b.error(f"{cls.__name__} has no attribute `{name}`", remedy)
    if isinstance(member, property):
        return calls.call(b, b.captures.attribute(cls, name).fget, [value], {})
    found = host.attribute(b, cls, name)
    return Partial(found, (value,)) if isinstance(member, FunctionType) else found


@attribute.register(ArrayView)
def _(owner: ArrayView, b: Builder, name: str) -> Any:
    if name == "shape":
        return tuple(map(weak.weak_number, owner.shape))
    if name == "size":
        return weak.weak_number(reduce(mul, owner.shape, ir.ONE))
    if name in ("ndim", "dtype"):
        return len(owner.shape) if name == "ndim" else owner.element
    return _numpy_attribute(b, owner, name)


def _numpy_attribute(b: Builder, owner: Any, name: str) -> Any:
    from treadle.frontend.ndarrays import table

    return table.attribute(b, owner, name)


@attribute.register(Selection)
def _(owner: Selection, b: Builder, name: str) -> Any:
    return attribute(owner.load(b), b, name)


@attribute.register(slice)
def _(owner: slice, b: Builder, name: str) -> Any:
    return getattr(owner, name) if name in ("start", "stop", "step") else host.attribute(b, owner, name)


@attribute.register(ValueType)
def _(owner: ValueType, b: Builder, name: str) -> Any:
    return owner if name == "type" else host.attribute(b, owner.dtype, name)


@attribute.register(Data)
@attribute.register(Place)
def _(owner: Any, b: Builder, name: str) -> Any:
    type = owner.type
    part = named_part(type, name)
    if part is not None:
        return extract(owner, part)
    if isinstance(type, SequenceType) and name == "shape":
        return type.shape
    value = memory.load(b, owner)
    is_plain_struct = isinstance(type, StructType) and not hasattr(type.cls, name)
    if name == "copy" and (isinstance(type, SequenceType) or is_plain_struct):
        return Partial(copy.copy, (value,))
    if isinstance(type, MatrixType) and name == "T":
        return calls.call(b, np.transpose, [value], {})
    if isinstance(type, EnumType) and name == "value":
        return Data(I32, value.leaves)
    if isinstance(type, ShapedType) and name in _METHODS:
        return Partial(_METHODS[name], (value,))
    if isinstance(type, ShapedType) and name in _SPELLINGS:
        raise b.error(f"{type} has no method `{name}`", f"Write it as in `{_SPELLINGS[name]}`.")
    if isinstance(type, VectorType):
        remedy = f"Use one to four of the letters `{'xyzw'[: type.length]}`."
        raise b.error(f"{type} has no component `{name}`", remedy)
    if isinstance(type, (StructType, EnumType)):
        return _member(b, value, type.cls, name, getattr(type, "names", ()))
    if isinstance(type, SequenceType) and hasattr(list, name):
        remedy = "Its size is fixed. Make room with `td.local(T, n)`, and keep a count of the items."
        raise b.error(f"{type} has no method `{name}`", remedy)
    if is_encoded(value) or (is_number(value) and (b.numpy_rules or name in ("real", "imag", "astype"))):
        dtype = promotion.result_type(promotion.type_of(value))
        return resolve_value(dtype) if name == "dtype" else _numpy_attribute(b, value, name)
    if name == "dtype":
        return scalar_type(scalar) if (scalar := scalar_of(type)) else type
    raise b.error(f"{type} has no attribute `{name}`", "Check the name.")
