"""Refuses code that would behave differently in Python because a kernel copies what Python shares.

A kernel copies a vector, matrix, struct or list where Python would give the same object a second name. The
two agree until a part changes under one name and is then read under another. A pass logs the reads and
changes of such values here, and `check` looks for that pattern once all loops are closed.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle import ir
from treadle.errors import CompileError
from treadle.frontend.values import Data, Place
from treadle.lang.types import EncodedType, NumberType, VectorType

if TYPE_CHECKING:
    from treadle.frontend.builder import Builder
    from treadle.frontend.frames import Frame
    from treadle.frontend.variables import LocalBinding

Step = frozenset[int] | ir.Value | None
"""One step from a whole to a part: the positions of its leaves, None if they vary, or an array index."""
Path = tuple[Step, ...]
Address = tuple["LocalBinding | ir.Buffer", Path]
_DEEPEST_PATH = 16


@dataclass(eq=False)
class ControlRegion:
    """An arm of a branch, or the body of a loop."""

    start: int
    branch: object = None
    returns_from: Frame | None = None
    end: int = 0
    trips: tuple[ir.Value, ...] = ()
    """In a function that prints, how far a loop has come along each of its axes."""


class Moment(NamedTuple):
    """A point in the source: a time that grows as the pass goes on, and the branches and loops around it."""

    time: int
    regions: tuple[ControlRegion, ...]
    frame: Frame
    node: ast.AST


@dataclass(eq=False)
class Mention:
    """One evaluation of a local or of an array's element, or of a part of either."""

    root: LocalBinding | ir.Buffer
    path: Path
    at: Moment
    is_object: bool = True
    """Whether Python would share it. It does not share a number or a swizzle."""
    parts: dict[Step, Mention] = field(default_factory=dict)
    names: list[LocalBinding] = field(default_factory=list)
    """The locals that it is assigned to."""
    is_target: bool = False

    def part(self, step: Step, is_object: bool) -> Mention:
        return self.parts.setdefault(step, Mention(self.root, (*self.path, step), self.at, is_object))


class Change(NamedTuple):
    target: Mention
    at: Moment
    others: list[tuple[Frame, str, LocalBinding]]
    """The other locals that exist at that moment."""
    name: str
    reaches_arrays: bool


class AliasLog:
    def __init__(self) -> None:
        self.regions: tuple[ControlRegion, ...] = ()
        self.mentions: list[Mention] = []
        self.changes: list[Change] = []
        self.sources: dict[LocalBinding, tuple[Mention, ...]] = {}
        """For each assignment of a whole value, the objects that it gives another name to."""
        self.assignments: dict[tuple[Frame, str], list[Moment]] = defaultdict(list)
        self.stores: list[tuple[Mention, tuple[Mention, ...], Moment]] = []
        """For each store to an array: the element, the stored objects, and the moment."""


def _now(b: Builder) -> Moment:
    b.clock += 1
    return Moment(b.clock, b.aliasing.regions, b.frame, b.node)


@contextmanager
def inside(b: Builder, made: ControlRegion) -> Iterator[ControlRegion]:
    outer = b.aliasing.regions
    b.aliasing.regions = (*outer, made)
    try:
        yield made
    finally:
        b.aliasing.regions, made.end = outer, b.clock


def _has_parts(value: Any) -> bool:
    return isinstance(value, (Data, Place)) and not isinstance(value.type, (NumberType, EncodedType))


def mentioned(b: Builder, value: Any, root: LocalBinding | ir.Buffer, indices: Path = ()) -> Any:
    """Logs a read of a local or of an element, and marks the value with where it came from."""
    if not _has_parts(value):
        return value
    path = tuple(index.index if isinstance(index, ir.Bound) else index for index in indices)
    b.aliasing.mentions.append(Mention(root, path, _now(b)))
    return replace(value, shared=(b.aliasing.mentions[-1],))


def narrowed(whole: Data | Place, part: Any, step: Step) -> Any:
    if not whole.shared or not isinstance(part, (Data, Place)):
        return part
    is_object = _has_parts(part) and not isinstance(whole.type, VectorType)
    return replace(part, shared=tuple(each.part(step, is_object) for each in whole.shared))


def objects(value: Any) -> tuple[Mention, ...]:
    return tuple(each for each in value.shared if each.is_object) if _has_parts(value) else ()


def copied(value: Any) -> Any:
    return replace(value, shared=()) if isinstance(value, Data) else value


def note_assignment(b: Builder, name: str, binding: LocalBinding, value: Any) -> None:
    if _has_parts(value):
        b.aliasing.sources[binding] = objects(value)
        b.aliasing.assignments[b.frame, name].append(_now(b))
        for each in objects(value):
            each.names.append(binding)


def note_store(b: Builder, target: Any, value: Any, name: str | None, is_swizzle: bool) -> None:
    """Logs a store to `target`, which is in an array or in the local `name`."""
    for mention in getattr(target, "shared", ()):
        mention.is_target = True
        if isinstance(mention.root, ir.Buffer):
            b.aliasing.stores.append((mention, getattr(value, "shared", ()), _now(b)))
        others = [
            (frame, other, binding)
            for frame in b.frame.callers()
            for other, binding in frame.scope.items()
            if (frame, other) in b.aliasing.assignments and (frame, other) != (b.frame, name)
        ]
        label = mention.root.name if isinstance(mention.root, ir.Buffer) else str(name)
        b.aliasing.changes.append(Change(mention, _now(b), others, label, not is_swizzle))


def _may_meet(a: Path, b: Path) -> bool:
    """Whether two paths may lead to the same part, or one to a part of the other's."""
    return not any(
        x.isdisjoint(y)
        if isinstance(x, frozenset) and isinstance(y, frozenset)
        else isinstance(x, ir.Const) and isinstance(y, ir.Const) and x is not y
        for x, y in zip(a, b, strict=False)
    )


def _same_element(array: ir.Buffer, a: Path, b: Path) -> bool:
    return all(x is y for x, y in zip(a[: len(array.shape)], b, strict=False))


def _on_every_path(moments: list[Moment], within: tuple[ControlRegion, ...]) -> bool:
    """Whether one of the moments comes on each path through the innermost of these regions."""
    inside = [each.regions[len(within) :] for each in moments if each.regions[: len(within)] == within]
    arms = {regions[0] for regions in inside if regions and regions[0].branch}
    covered = [arm.branch for arm in arms if _on_every_path(moments, (*within, arm))]
    return () in inside or len(set(covered)) < len(covered)


class _Checker:
    def __init__(self, aliasing: AliasLog) -> None:
        self.aliasing = aliasing
        self.readers: dict[LocalBinding, list[Mention]] = defaultdict(list)
        for mention in aliasing.mentions:
            if not isinstance(mention.root, ir.Buffer):
                for binding in mention.root.reaching():
                    self.readers[binding].append(mention)

    def elements(self, mention: Mention) -> Iterator[tuple[ir.Buffer, Path]]:
        """Yields the parts of arrays that the mentioned object may be in Python."""
        pending: list[Address] = [(mention.root, mention.path)]
        seen = set()
        while pending:
            root, path = pending.pop()
            if isinstance(root, ir.Buffer):
                yield root, path
            elif root not in seen:
                seen.add(root)
                pending += self.earlier(root, path)

    def looks_at(self, mention: Mention, part: Path, seen: set[tuple[Mention, Path]]) -> bool:
        """Whether this part of the mention's root is used, here or under the names that it is given."""
        if mention.is_target or not _may_meet(mention.path, part) or (mention, part) in seen:
            return False
        seen.add((mention, part))
        rest = part[len(mention.path) :]
        return (
            not (mention.parts or mention.names)
            or any(self.looks_at(each, part, seen) for each in mention.parts.values())
            or any(self.looks_at(each, rest, seen) for name in mention.names for each in self.readers[name])
        )

    def may_follow(self, read: Moment, change: Moment, frame: Frame, name: str, held: LocalBinding) -> bool:
        """Whether `name` may be read after the change, while it still holds what it held then."""
        common = set(read.regions) & set(change.regions)
        if any(each.branch is None and held.time <= each.start for each in common):
            return True
        left = [each for each in change.regions if each not in common]
        branches = {each.branch for each in read.regions if each not in common} - {None}
        return (
            read.time > change.time
            and not any(each.branch in branches or each.returns_from is frame for each in left)
            and not any(
                change.time < again.time < read.time and set(again.regions) <= set(change.regions)
                for again in self.aliasing.assignments[frame, name]
            )
        )

    def earlier(self, binding: LocalBinding, path: Path) -> list[Address]:
        """Gives the places that a binding's object came from: none, if the assignment made a new one."""
        if binding in self.aliasing.sources:
            return [(each.root, each.path + path) for each in self.aliasing.sources[binding]]
        return [(source, path) for source in binding.sources if source]

    def shared_parts(self, target: Mention, held: LocalBinding) -> Iterator[Path]:
        """The paths from `held` by which Python would reach the target.

        The two are followed back together, the later first. That tells apart the objects of different
        iterations, and two that a loop swaps.
        """
        pending: list[tuple[Address, Address]] = [((target.root, target.path), (held, ()))]
        seen = set()
        while pending:
            (a, path), (c, start) = pair = pending.pop()
            if pair in seen or max(len(path), len(start)) > _DEEPEST_PATH:
                continue
            seen.add(pair)
            if a is c:
                if len(start) < len(path) and _may_meet(start, path):
                    yield path[len(start) :]
            elif (
                not isinstance(a, ir.Buffer)
                and not isinstance(c, ir.Buffer)
                and a.junction
                and a.junction is c.junction
            ):
                pending += [
                    ((x, path), (y, start)) for x, y in zip(a.sources, c.sources, strict=True) if x and y
                ]
            elif not isinstance(a, ir.Buffer) and (isinstance(c, ir.Buffer) or c.time < a.time):
                pending += [(each, pair[1]) for each in self.earlier(a, path)]
            elif not isinstance(c, ir.Buffer):
                pending += [(pair[0], each) for each in self.earlier(c, start)]

    def check_locals(self, change: Change) -> None:
        for frame, name, held in change.others:
            for part, read in product(self.shared_parts(change.target, held), self.readers[held]):
                if self.may_follow(read.at, change.at, frame, name, held) and self.looks_at(
                    read, part, set()
                ):
                    line = read.at.frame.span(read.at.node).line
                    raise _error(
                        change,
                        f"in Python this would also change `{name}`, which line {line} reads, "
                        "but a kernel keeps a copy",
                        "Keep to one name: a helper can return what it changed, for its caller to assign.",
                    )

    def check_stored_back(self, change: Change, array: ir.Buffer, path: Path) -> None:
        """Refuses a change to a copy of an element, unless the copy is stored back before anyone looks."""
        stores = [
            at
            for place, values, at in self.aliasing.stores
            if place.root is array
            and at.time > change.at.time
            and _same_element(array, place.path, path)
            and any(
                home is array and _may_meet(start, path)
                for value in values
                for home, start in self.elements(value)
            )
        ]
        regions = change.at.regions
        if not any(_on_every_path(stores, regions[:depth]) for depth in range(len(regions) + 1)) or any(
            read.root is array
            and change.at.time < read.at.time < stores[0].time
            and _same_element(array, read.path, path)
            and self.looks_at(read, path, set())
            for read in self.aliasing.mentions
        ):
            raise _error(
                change,
                f"in Python this would also change the element of `{array.name}` that `{change.name}` "
                "came from, but a kernel keeps a copy",
                f"Change the element itself, as in `{array.name}[i].x = ...`, or store `{change.name}` back.",
            )


def _error(change: Change, message: str, remedy: str) -> CompileError:
    remedy += " If a copy is meant, make it with `.copy()` or `copy.copy`."
    return CompileError(message, change.at.frame.span(change.at.node), remedy)


def check(b: Builder) -> None:
    if not b.aliasing.changes:
        return
    checker = _Checker(b.aliasing)
    for change in b.aliasing.changes:
        checker.check_locals(change)
        if change.reaches_arrays and not isinstance(change.target.root, ir.Buffer):
            for array, path in checker.elements(change.target):
                checker.check_stored_back(change, array, path)
