"""Translates the left side of an assignment."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

from treadle.frontend import calls, expressions, frames
from treadle.frontend.arrays import access, aliasing, memory
from treadle.frontend.builder import Builder
from treadle.frontend.conversions import items_of
from treadle.frontend.values import (
    ArrayView,
    Data,
    Place,
    Selection,
    class_of,
    is_of,
    is_scalar,
    is_sequence,
    shown,
)
from treadle.lang.types import VectorType


@dataclass
class _ItemSetter(Selection):
    """An item of a bundle that has its own `__getitem__` and `__setitem__`."""

    owner: Any
    index: Any

    def load(self, b: Builder) -> Any:
        return access.subscript(self.owner, b, self.index)

    def store(self, b: Builder, value: Any) -> None:
        calls.call(
            b, b.captures.attribute(self.owner.cls, "__setitem__"), [self.owner, self.index, value], {}
        )


class LValue(NamedTuple):
    """Something to store to, with its indices already evaluated: memory, or a part of a local."""

    root: Any
    name: str | None = None
    path: tuple[access.Projection, ...] = ()

    def reference(self) -> Any:
        return reduce(access.extract, self.path, self.root)

    def narrowed(self, part: access.Projection) -> LValue:
        return LValue(self.root, self.name, (*self.path, part))

    def store(self, b: Builder, value: Any) -> None:
        # A row of a NumPy array has no `.x`, so in Python this change could not have reached the array.
        is_swizzle = isinstance(b.node, ast.Attribute) and is_of(self.root, VectorType)
        aliasing.note_store(b, self.reference(), value, self.name, is_swizzle)
        if isinstance(self.root, Place):
            if isinstance(value, ArrayView) and not self.root.type.shape:
                from treadle.frontend.ndarrays import views

                value = views.only_element(b, value, ValueError, "setting an array element with a sequence.")
            if not self.root.indices and self.name in b.frame.definition.only_stored:
                raise frames.lost_change(b, str(self.name))
            memory.store(b, self.reference(), value)
        elif isinstance(self.root, Selection):
            self.root.store(b, value)
        elif isinstance(self.root, ArrayView):
            _store_in_view(b, self.root, value)
        elif self.name is None or not self.path:
            raise b.error(
                "this cannot be changed: it is not part of an array or of one of this function's locals",
                "Keep a number that changes in an array of one element, or in a local that you return.",
            )
        elif self.name == b.frame.receiver:
            raise b.error(
                f"a struct is passed by value, so the caller would not see a change to `{self.name}`",
                "Return the changed copy, and assign it.",
            )
        else:
            frames.assign(b, self.name, _replaced(b, self.root, self.path, value), self.root)


def _store_in_view(b: Builder, view: ArrayView, value: Any) -> None:
    """A row that is given its items one by one, as in `points[i] = x, y, z`, needs no loop."""
    items = items_of(b, value) if is_sequence(value) and not view.is_read_only else ()
    is_spelled_out = len(view.shape) == 1 or (view.fixed and not any(map(is_scalar, items)))
    is_element = isinstance(value, Data) and value.type.shape == view.element.shape
    has_arrays = any(isinstance(item, ArrayView) for item in items)
    if len(items) > 1 and is_spelled_out and not (is_element or has_arrays):
        for place, item in zip(access.row(b, view, len(items)), items, strict=True):
            LValue(place).store(b, item)
        return
    from treadle.frontend.ndarrays import stores

    stores.store(b, view, value)


def _replaced(b: Builder, whole: Data, path: tuple[access.Projection, ...], value: Any) -> Data:
    if len(path) > 1:
        value = _replaced(b, access.extract(aliasing.copied(whole), path[0]), path[1:], value)
    return access.insert(b, whole, path[0], value)


def locate(b: Builder, node: ast.expr, *, rebinds: bool = False) -> LValue:
    """Evaluates the indices in the target of an assignment, and neither loads nor stores it."""
    if not isinstance(node, (ast.Attribute, ast.Subscript)):
        name = node.id if isinstance(node, ast.Name) and b.frame.has_local(node.id) else None
        return LValue(expressions.reference(b, node), name)
    target = locate(b, node.value)
    b.node, owner = node, target.reference()
    is_aggregate = isinstance(owner, (Data, Place))
    if isinstance(node, ast.Subscript) and calls.defines(class_of(owner), "__setitem__"):
        return LValue(_ItemSetter(owner, expressions.evaluate(b, node.slice)))
    if rebinds and isinstance(owner, tuple):
        raise b.error(
            f"an item of {shown(owner)} cannot be replaced in a kernel",
            f"If it is an array, store in it, as in `{ast.unparse(node)}[...] = `. Otherwise return it.",
        )
    if isinstance(node, ast.Subscript):
        index = expressions.evaluate(b, node.slice)
        if isinstance(owner, ArrayView) and owner.is_read_only:
            from treadle.frontend.ndarrays import stores

            stores.require_writable(b, owner)
        if not is_aggregate:
            found = access.subscript(owner, b, index)
            return _unless_rebound(b, node, found) if rebinds and isinstance(owner, dict) else LValue(found)
        return reduce(LValue.narrowed, access.indexed_parts(b, owner.type, index), target)
    part = access.named_part(owner.type, node.attr) if is_aggregate else None
    if part is None:
        found = access.attribute(owner, b, node.attr)
        is_view = is_aggregate or isinstance(owner, (ArrayView, Selection))
        return _unless_rebound(b, node, found) if rebinds and not is_view else LValue(found)
    if len(set(part.positions)) < len(part.positions):
        raise b.error(
            f"`{node.attr}` names a component twice, so it cannot be assigned", "Name each one once."
        )
    return target.narrowed(part)


def _unless_rebound(b: Builder, node: ast.expr, found: Any) -> LValue:
    """Python would make the host's object refer to a new array, whereas a store would change the old one."""
    if isinstance(found, ArrayView):
        raise b.error(
            f"`{ast.unparse(node)}` belongs to an object on the host, and cannot be given another array",
            "Pass the array in, and return the new one. Or overwrite its elements, as in "
            f"`{ast.unparse(node)}[...] = `, after copying whatever still needs the old ones.",
        )
    return LValue(found)


def assign(b: Builder, node: ast.expr, value: Any) -> None:
    outer, b.node = b.node, node
    if isinstance(node, ast.Name):
        frames.assign(b, node.id, value)
    elif isinstance(node, (ast.Tuple, ast.List)):
        _unpack(b, node.elts, value)
    elif isinstance(node, ast.Attribute) and node.attr == "shape" and (name := _array_name(b, node.value)):
        _set_shape(b, name, value)
    else:
        locate(b, node, rebinds=True).store(b, value)
    b.node = outer


def _array_name(b: Builder, node: ast.expr) -> ast.Name | None:
    return (
        node if isinstance(node, ast.Name) and isinstance(expressions.reference(b, node), ArrayView) else None
    )


def _set_shape(b: Builder, name: ast.Name, shape: Any) -> None:
    """Gives the name a view, which is right only if nothing else refers to the same Python object."""
    from treadle.frontend.ndarrays import functions

    view = expressions.reference(b, name)
    holders = [x for frame in b.frame.callers() for x in frame.scope.values() if x.value is view]
    if len(holders) > 1 or view in b.arrays.arguments.get(view.buffer, ()):
        raise b.error(
            f"`{name.id}` is an argument or has a second name, which would not get the new shape",
            f"Write `{name.id} = {name.id}.reshape(...)`.",
        )
    frames.assign(b, name.id, functions.with_shape(b, view, shape))


def _unpack(b: Builder, nodes: list[ast.expr], value: Any) -> None:
    if isinstance(value, ArrayView) and not any(isinstance(node, ast.Starred) for node in nodes):
        value = tuple(memory.load(b, item) for item in access.row(b, value, len(nodes)))
    items = list(items_of(b, value))
    for position, node in enumerate(nodes):
        if isinstance(node, ast.Starred) and len(items) >= len(nodes) - 1:
            rest = slice(position, position + len(items) - len(nodes) + 1)
            items[rest] = [tuple(items[rest])]
    if len(items) != len(nodes):
        raise b.error(f"{shown(value)} cannot be unpacked into {len(nodes)} names", f"Give it {len(items)}.")
    for node, item in zip(nodes, items, strict=True):
        assign(b, node.value if isinstance(node, ast.Starred) else node, item)
