"""Decides which assignments of a local must share IR variables, and what type those have.

A local whose value is known where it is read needs no variable. Otherwise the assignments that reach the
read, with those that reach any read that they share, form a *web*, as in register allocation. A web gets one
`ir.Var` for each leaf. A name may have several webs, and so may be reused with another type.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from treadle import ir
from treadle.frontend.builder import Builder
from treadle.frontend.conversions import Kind, join, kind_of, scalar_of
from treadle.frontend.scalars import weak
from treadle.frontend.values import ArrayView, Data, NamedItems, identical, outlives_block, shown
from treadle.lang.types import ValueType

UNKNOWN: Any = object()
"""The value of a binding that depends on the path taken, and so must be read from its variables."""


class RowLayout(NamedTuple):
    """How a row of an array, such as `a[i]`, is stored: the array is fixed, and the indices are variables."""

    buffer: ir.Buffer
    element: ValueType
    depth: int


Layout = Kind | RowLayout | list["Layout"] | None
"""How a value is stored. A list is for a tuple, and None for what exists only at compile time."""


class Web(NamedTuple):
    key: int
    layout: Layout
    flagged: bool
    """Whether it has a flag that says if it was assigned, because some read may come before that."""


class LocalBinding:
    """What a name holds at some point: one assignment, or a merge of `sources`, where None means unbound."""

    def __init__(
        self,
        b: Builder,
        name: str,
        value: Any,
        sources: Sequence[LocalBinding | None] = (),
        junction: object = None,
    ) -> None:
        self.key = b.fresh_key(name)
        self.time = b.clock = b.clock + 1
        self.value = value
        self.assigned = UNKNOWN
        """The value of an assignment, before it is converted to the web's type."""
        self.sources = list(sources)
        self.junction = junction
        """Identifies the point where paths meet. All merges there list their sources in the same order."""
        self.is_copy = False
        """Whether it holds a copy of an argument or of an element, which plain Python would have shared."""

    def reaching(self) -> tuple[list[LocalBinding], bool]:
        """Gives this binding and all that it merges, in program order, and whether it may be unbound."""
        found, unbound = sources_of([self])
        return sorted(found, key=lambda binding: binding.time), unbound


def sources_of(bindings: Sequence[LocalBinding]) -> tuple[set[LocalBinding], bool]:
    """Gives the bindings with all that they merge, and whether any may be unbound."""
    found, stack, unbound = set(bindings), list(bindings), False
    while stack:
        for source in stack.pop().sources:
            if source is None:
                unbound = True
            elif source not in found:
                found.add(source)
                stack.append(source)
    return found, unbound


def assignments(bindings: Sequence[LocalBinding]) -> list[Any]:
    return [binding.assigned for binding in bindings if binding.assigned is not UNKNOWN]


def layout_of(value: Any) -> Layout:
    if isinstance(value, tuple):
        return [layout_of(item) for item in value]
    if isinstance(value, ArrayView) and value.indices:
        return RowLayout(value.buffer, value.element, len(value.indices))
    return kind_of(value)


def join_layouts(a: Layout, b: Layout, promote: bool) -> Layout:
    """Gives the layout that holds both. If none does it gives `a`, and storing `b` there reports the error.

    Unless `promote` is set, a local that holds a typed integer does not become a float.
    """
    if isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
        return [join_layouts(left, right, promote) for left, right in zip(a, b, strict=True)]
    if not (isinstance(a, Kind) and isinstance(b, Kind)):
        return a
    joined = join(a, b)
    if joined is None or (not promote and is_float_into_integer(a, joined)):
        return a
    return joined


def is_float_into_integer(held: Kind, stored: Kind) -> bool:
    before, after = scalar_of(held.type), scalar_of(stored.type)
    return not (held.weak and held.weak.is_literal) and bool(
        before and after and before.is_int and after.is_float
    )


def shared_layout(values: Sequence[Any], promote: bool) -> Layout:
    layout = layout_of(values[0])
    for value in values[1:]:
        layout = join_layouts(layout, layout_of(value), promote)
    return layout


def _keyed(b: Builder, layout: list[Layout], key: int) -> list[tuple[Layout, int]]:
    """Gives each item of a tuple its own key, so that its width is inferred apart from the others'."""
    return [(item, b.inferred.key(key, position)) for position, item in enumerate(layout)]


def leaf_types(b: Builder, layout: Layout, key: int) -> list[ir.ScalarType]:
    """The types of a layout's variables, the wide ones last. `key` names them in the width inference."""
    if isinstance(layout, list):
        return [scalar for pair in _keyed(b, layout, key) for scalar in leaf_types(b, *pair)]
    if isinstance(layout, RowLayout):
        return [ir.I32] * layout.depth
    if layout is None:
        return []
    types = [layout.type, weak.wide_type(layout)] if weak.is_widened(b, layout, key) else [layout.type]
    return [storage.loaded for type in types for _, storage in type.leaves]


def flatten(b: Builder, value: Any, layout: Layout, key: int, subject: str) -> list[ir.Value]:
    """Converts a value to a layout, and gives the leaves to store in its variables."""
    if isinstance(layout, Kind):
        versions = (False, True) if weak.is_widened(b, layout, key) else (False,)
        leaves = [leaf for wide in versions for leaf in weak.leaves_of(b, value, layout, wide, subject)]
        weak.note_sources(b, key, layout, [value], "choice")
        return leaves
    if isinstance(layout, list) and isinstance(value, tuple) and len(value) == len(layout):
        pairs = zip(value, _keyed(b, layout, key), strict=True)
        return [leaf for item, place in pairs for leaf in flatten(b, item, *place, subject)]
    if layout_of(value) == layout:
        return list(value.indices) if isinstance(layout, RowLayout) else []
    raise b.error(
        f"{subject} is {shown(value)} here, but something else on another path",
        "Give it one type on every path.",
    )


def rebuild(
    b: Builder, layout: Layout, leaves: Iterator[ir.Value], key: int, values: Sequence[Any], subject: str
) -> Any:
    """The inverse of `flatten`. A part that has no leaves must be the same in all the assigned `values`."""
    if isinstance(layout, Kind):
        count = layout.type.count
        return weak.assembled(b, layout, key, lambda wide: tuple(islice(leaves, count)))
    if isinstance(layout, RowLayout):
        return ArrayView(layout.buffer, layout.element, tuple(next(leaves) for _ in range(layout.depth)))
    if isinstance(layout, list):
        tuples = [value for value in values if isinstance(value, tuple) and len(value) == len(layout)]
        items = tuple(
            rebuild(b, item, leaves, own, [value[position] for value in tuples], subject)
            for position, (item, own) in enumerate(_keyed(b, layout, key))
        )
        classes = {getattr(value, "cls", None) for value in tuples}
        return NamedItems.of(cls, items) if len(classes) == 1 and (cls := classes.pop()) else items
    if not values or not all(identical(value, values[0]) and outlives_block(value) for value in values):
        raise choice_error(b, subject, values[0] if values else None)
    return values[0]


def shared_value(b: Builder, values: Sequence[Any]) -> Any:
    """Gives the first of some identical values, and notes that a width asked of it is asked of them all."""
    first = values[0]
    if isinstance(first, tuple):
        for items in zip(*values, strict=True):
            shared_value(b, items)
    elif isinstance(first, Data) and first.origin is not None:
        b.widths.define(first.origin, "choice", [value.origin for value in values])
    return first


def choice_error(b: Builder, subject: str, value: Any) -> Exception:
    return b.error(
        f"{subject} is {shown(value)} on one path and something else on another",
        "Only numbers, vectors, matrices and structs can be chosen at run time. "
        "Use each array or function in a branch of its own, or swap them between calls.",
    )


def solve(b: Builder) -> None:
    """Groups this pass's bindings into webs, and updates the `Inference` for the next pass."""
    groups: dict[LocalBinding, list[LocalBinding]] = {}
    unbound: set[int] = set()
    for read in b.reads:
        members, may_be_unbound = read.reaching()
        if may_be_unbound:
            unbound.add(read.key)
        group = groups.setdefault(read, [read])
        for member in members:
            other = groups.setdefault(member, [member])
            if other is not group:
                group += other
                groups.update(dict.fromkeys(other, group))
    webs: dict[int, Web] = {}
    for group in {id(group): group for group in groups.values()}.values():
        group.sort(key=lambda binding: binding.time)
        keys = [binding.key for binding in group]
        values = assignments(group)
        if values:
            layout = shared_layout(values, promote=not b.results.isdisjoint(keys))
            webs.update(dict.fromkeys(keys, Web(keys[0], layout, not unbound.isdisjoint(keys))))
    b.inferred.webs, b.inferred.unbound, b.inferred.widened = webs, unbound, b.widths.solve()
    b.inferred.not_counters |= b.counted & b.reassigned
    if b.inferred.stored is not None:
        b.inferred.stored.update(read.key for read in b.reads)
