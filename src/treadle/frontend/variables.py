"""Decides which assignments of a local must share IR variables, and what type those have.

A local whose value is known where it is read needs no variable. Otherwise the assignments that reach the
read, with those that reach any read that they share, form a *web*, as in register allocation. A web gets one
`ir.Var` for each leaf. A name may have several webs, and so may be reused with another type.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from itertools import filterfalse, islice
from types import ModuleType
from typing import Any, NamedTuple, cast

from treadle import ir
from treadle.frontend.builder import Builder
from treadle.frontend.conversions import Kind, holding_literal, join, kind_of, scalar_of
from treadle.frontend.scalars import weak
from treadle.frontend.values import ArrayView, Data, NamedItems, ViewLayout, identical, outlives_block, shown

UNKNOWN: Any = object()
"""The value of a binding that depends on the path taken, and so must be read from its variables."""


Layout = Kind | ViewLayout | list["Layout"] | None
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
        assigned: Any = UNKNOWN,
    ) -> None:
        self.key = b.fresh_key(name)
        self.time = b.clock = b.clock + 1
        self.value = value
        self.assigned = assigned
        """The value of an assignment, before it is converted to the web's type."""
        self.sources = list(sources)
        self.junction = junction
        """Identifies the point where paths meet. All merges there list their sources in the same order."""
        self.promotes = b.numpy_rules
        """Whether its local may hold an integer and later a float."""
        self.is_copy = False
        """Whether it holds a copy of an argument or of an element, which plain Python would have shared."""
        self.guess: tuple[int, Layout] | None = None
        """The time of the first assignment that reaches it, and a layout that holds all of them."""
        self.update_guess()
        b.bindings.append(self)

    def update_guess(self) -> None:
        guesses = [source.guess for source in self.sources if source and source.guess]
        guesses += [] if self.assigned is UNKNOWN else [(self.time, layout_of(self.assigned))]
        if guesses:
            (time, layout), *later = sorted(guesses, key=lambda guess: guess[0])
            for _, other in later:
                layout = join_layouts(layout, other, promote=True, widen=self.promotes)
            self.guess = time, layout

    def reaching(self) -> list[LocalBinding]:
        """Gives this binding and all that it merges, in program order."""
        return sorted(sources_of([self]), key=lambda binding: binding.time)


def sources_of(bindings: Iterable[LocalBinding]) -> set[LocalBinding]:
    """Gives the bindings with all that they merge."""
    return _closure(bindings, lambda binding: binding.sources)


def _closure(
    bindings: Iterable[LocalBinding], neighbours: Callable[[LocalBinding], Iterable[LocalBinding | None]]
) -> set[LocalBinding]:
    stack = list(found := set(bindings))
    while stack:
        for other in neighbours(stack.pop()):
            if other and other not in found:
                found.add(other)
                stack.append(other)
    return found


def assignments(bindings: Sequence[LocalBinding]) -> list[Any]:
    return [binding.assigned for binding in bindings if binding.assigned is not UNKNOWN]


def values_for(binding: LocalBinding, layout: Layout) -> list[Any]:
    """Gives the assigned values that `rebuild` needs for a read. A number or an array needs none."""
    return [] if isinstance(layout, (Kind, ViewLayout)) else assignments(binding.reaching())


def layout_of(value: Any) -> Layout:
    if isinstance(value, tuple):
        return [layout_of(item) for item in value]
    return _carried().layout_of(value) if isinstance(value, ArrayView) else kind_of(value)


def _carried() -> ModuleType:
    """Most kernels keep no array in a variable, and start sooner without the code for that."""
    from treadle.frontend.ndarrays import carried

    return carried


def join_layouts(a: Layout, b: Layout, promote: bool, widen: bool = False) -> Layout:
    """Gives the layout that holds both. If none does it gives `a`, and storing `b` there reports the error.

    Unless `promote` is set, a local that holds a typed integer does not become a float. With `widen`,
    one that also holds a literal outside its type's range gets 64 bits, as `best = -1` beside a `u32` needs.
    """
    if isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
        return [join_layouts(left, right, promote, widen) for left, right in zip(a, b, strict=True)]
    if isinstance(a, ViewLayout) and isinstance(b, ViewLayout):
        return cast(ViewLayout, _carried().joined(a, b))
    if not (isinstance(a, Kind) and isinstance(b, Kind)):
        return a
    joined = (widen and holding_literal(a, b)) or join(a, b)
    return joined if joined and (promote or not is_float_into_integer(a, joined)) else a


def is_float_into_integer(held: Kind, stored: Kind) -> bool:
    before, after = scalar_of(held.type), scalar_of(stored.type)
    is_typed = not (held.weak and held.weak.is_literal)
    return is_typed and bool(before and after and before.is_int and after.is_float)


def shared_layout(values: Sequence[Any], promote: bool, widen: bool) -> Layout:
    return reduce(lambda a, b: join_layouts(a, b, promote, widen), map(layout_of, values))


def _keyed(b: Builder, layout: list[Layout], key: int) -> list[tuple[Layout, int]]:
    """Gives each item of a tuple its own key, so that its width is inferred apart from the others'."""
    return [(item, b.inferred.key(key, position)) for position, item in enumerate(layout)]


def leaf_types(b: Builder, layout: Layout, key: int) -> list[ir.ScalarType]:
    """The types of a layout's variables, the wide ones last. `key` names them in the width inference."""
    if isinstance(layout, list):
        return [scalar for pair in _keyed(b, layout, key) for scalar in leaf_types(b, *pair)]
    if isinstance(layout, ViewLayout):
        return [ir.I32 for _ in range(_carried().leaf_count(b, layout, key))]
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
    if isinstance(layout, ViewLayout) and isinstance(value, ArrayView):
        return list(_carried().flatten(b, value, layout, key, subject))
    if layout is None and layout_of(value) is None:
        return []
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
    if isinstance(layout, ViewLayout):
        return _carried().rebuild(b, layout, leaves, key, subject)
    if isinstance(layout, list):
        tuples = [value for value in values if isinstance(value, tuple) and len(value) == len(layout)]
        items = tuple(
            rebuild(b, item, leaves, own, [value[position] for value in tuples], subject)
            for position, (item, own) in enumerate(_keyed(b, layout, key))
        )
        classes = {getattr(value, "cls", None) for value in tuples}
        return NamedItems.of(cls, items) if len(classes) == 1 and (cls := classes.pop()) else items
    if not values or not all(identical(value, values[0]) and outlives_block(value) for value in values):
        raise b.error(
            f"{subject} is {shown(values[0] if values else None)} on one path and something else on another",
            "Only numbers, vectors, matrices, structs and arrays can be chosen at run time. "
            "Use each in a branch of its own.",
        )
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


def solve(b: Builder) -> None:
    """Groups this pass's bindings into webs, and updates the `Inference` for the next pass."""
    users: dict[LocalBinding, list[LocalBinding]] = {binding: [] for binding in sources_of(b.reads)}
    for binding in users:
        for source in filter(None, binding.sources):
            users[source].append(binding)
    doubtful = _closure((binding for binding in users if None in binding.sources), users.__getitem__)
    unbound = {read.key for read in b.reads if read in doubtful}
    webs: dict[int, Web] = {}
    grouped: set[LocalBinding] = set()
    for read in filterfalse(grouped.__contains__, b.reads):
        group = sorted(_closure([read], lambda each: each.sources + users[each]), key=lambda each: each.time)
        grouped.update(group)
        keys = [binding.key for binding in group]
        values = assignments(group)
        if values:
            layout = shared_layout(
                values, group[0].promotes or not b.results.isdisjoint(keys), group[0].promotes
            )
            webs.update(dict.fromkeys(keys, Web(keys[0], layout, not unbound.isdisjoint(keys))))
    b.inferred.webs, b.inferred.unbound, b.inferred.widened = webs, unbound, b.widths.solve()
    b.inferred.not_counters |= b.counted & b.reassigned
    if b.inferred.stored is not None:
        b.inferred.stored.update(read.key for read in b.reads)
