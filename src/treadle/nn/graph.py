"""The deferred graph: nodes that know how to compute flat arrays, and the views that tensors have of them."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

import treadle as td
from treadle.nn.layouts import MOST_ELEMENTS, Layout, Shape, dense

DType = np.dtype[Any]
F32: DType = np.dtype(np.float32)
I32: DType = np.dtype(np.int32)
BOOL: DType = np.dtype(np.bool_)

Item = TypeVar("Item")

PREFERENCES = {"webgpu": ["webgpu"], "webgl2": ["webgl2", "cpu"], "cpu": ["cpu"]}

serials = itertools.count()


class Work(NamedTuple):
    """What a node may use while it is evaluated."""

    tier: str
    scratch: Callable[[Any, Any], td.Resident]
    made: dict[Node, td.Resident]

    def storage_of(self, node: Node) -> td.Resident:
        found = self.made.get(node, node.storage)
        assert found is not None
        return found

    def copy_of(self, array: td.Resident) -> td.Resident:
        copy(array, made := self.scratch(array.size, array.dtype))
        return made


Recipe = Callable[..., None]
"""Takes the `Work`, a zeroed Resident to write, and one Resident for each input. It holds no `Value`."""


class _Making(NamedTuple):
    recipe: Recipe
    inputs: Sequence[Node]


class Node:
    """A flat array. It is pending until it has `storage`, and then forgets how it was made.

    Threads may share nodes, with no lock: one gets its storage only after the work is queued, and at worst
    two threads both compute it.
    """

    def __init__(self, size: int, dtype: DType, making: _Making | None) -> None:
        self.serial = next(serials)
        self.size = size
        self.dtype = dtype
        self.making = making
        self.storage: td.Resident | None = None
        self.readers: set[weakref.ref[Node]] = set()
        """The pending nodes that have it as an input."""
        self.version = 0
        """How often it was changed in place."""
        self.is_recorded = td.is_recording()
        """Whether it was made in a program or a fuse scope, whose arrays may be gone by now."""
        self.is_captured = False
        """Whether a program has it, whose replays may change it unseen."""
        self.savers: dict[weakref.ref[Any], bool] = {}
        """The gradient rules that may read it, each with whether it is that rule's own result."""
        self.lent_on: str | None = None
        """Once a user has its storage and may write it unseen, the tier that computes its readers at once."""
        self.windows: tuple[Any, ...] = ()
        """The `sharing.Window`s through which a user may write parts of it."""
        self.claim: Callable[[], Claim | None] = lambda: None
        for each in making.inputs if making else ():
            each.readers.add(weakref.ref(self, each.readers.discard))

    def live_readers(self) -> list[Node]:
        return [reader for each in list(self.readers) if (reader := each())]


class Claim:
    """Shared by all the views of a node, so it lives just as long as someone can still ask for the node."""

    __slots__ = ("__weakref__", "node", "predecessors", "successor")

    def __init__(self, node: Node) -> None:
        self.node = node
        self.successor: _Successor | None = None
        """Once another node has taken this one's place, what leads to the latest."""
        self.predecessors: weakref.ref[_Successor] | None = None
        """The `successor` of the claims that lead here, while any of those lives."""
        node.claim = weakref.ref(self)


class _Successor:
    """All of a tensor's earlier claims share one, so an old view does not keep those in between alive."""

    __slots__ = ("__weakref__", "claim")
    claim: Claim


class Value:
    """A view of a node."""

    __slots__ = ("__weakref__", "_is_whole", "claim", "dtype", "layout", "node", "shape")

    def __init__(self, claim: Claim, layout: Layout) -> None:
        self.claim = claim
        self.node = claim.node
        self.dtype = self.node.dtype
        self.layout = layout
        self.shape = layout.shape
        self._is_whole: bool | None = None

    def superseded(self, new: Value) -> Value:
        """Puts the node of `new`, which is as large, in the place of this one's, and gives this view of it.

        Tensors follow, by `current`. Pending nodes and gradient rules do not, and so keep the old contents.
        """
        claim = self.claim
        claim.successor = successor = (claim.predecessors and claim.predecessors()) or _Successor()
        successor.claim, new.claim.predecessors = new.claim, weakref.ref(successor)
        return self.current()

    def forked(self) -> Value:
        """Moves the storage to a node that supersedes this one, which is left with a copy."""
        old, new = self.node, Node(self.node.size, self.dtype, None)
        new.storage, old.storage = old.storage, lasting_copy(self.storage)
        new.version, new.is_captured = old.version, old.is_captured
        new.lent_on, old.lent_on = old.lent_on, None
        new.windows, old.windows = old.windows, ()
        return self.superseded(Value(Claim(new), self.layout))

    def current(self) -> Value:
        successor = self.claim.successor
        return Value(successor.claim, self.layout) if successor else self

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def is_whole(self) -> bool:
        """Whether it is all of its node, in order."""
        if self._is_whole is None:
            self._is_whole = self.size == self.node.size and not self.layout.offset and self.layout.is_dense
        return self._is_whole

    @property
    def is_settled(self) -> bool:
        """Whether it is current and computed, and nothing else depends on its storage."""
        node = self.node
        return not (self.claim.successor or node.making or node.readers or node.savers or node.windows)

    @property
    def storage(self) -> td.Resident:
        assert self.node.storage is not None
        return self.node.storage

    def seen_as(self, layout: Layout) -> Value:
        return Value(self.claim, layout)

    def expanded(self, shape: Shape) -> Value:
        return self.seen_as(self.layout.expanded(shape))

    def permuted(self, *order: int) -> Value:
        return self.seen_as(self.layout.permuted(order))

    def transposed(self) -> Value:
        """With the last two axes swapped."""
        return self.permuted(*range(len(self.shape) - 2), -1, -2)

    def sliced(self, axis: int, picks: range) -> Value:
        return self.seen_as(self.layout.sliced(axis, picks))


def deferred(shape: Shape, dtype: DType, recipe: Recipe, *inputs: Value) -> Value:
    layout = dense(shape)
    if layout.size > MOST_ELEMENTS:
        raise ValueError(f"a result of shape {shape} has over {MOST_ELEMENTS:,} elements; work in batches")
    if not layout.size:
        return zeros(shape, dtype)
    nodes = [each.node for each in inputs]
    value = Value(Claim(Node(layout.size, dtype, _Making(recipe, nodes))), layout)
    for node in nodes:
        if node.lent_on:
            evaluate(node.lent_on, [value.node])
            break
    return value


def zeros(shape: Shape, dtype: DType = F32) -> Value:
    layout = dense(shape)
    return Value(Claim(Node(layout.size, dtype, _Making(lambda work, out: None, ()))), layout)


def stored(storage: td.Resident, shape: Shape) -> Value:
    node = Node(storage.size, storage.dtype, None)
    node.storage = storage if storage.ndim == 1 else storage.ravel()
    return Value(Claim(node), dense(shape))


def in_order(ends: Iterable[Item], before: Callable[[Item], Iterable[Item]]) -> list[Item]:
    """All that leads to the ends, each after those `before` it. Graphs are too deep for recursion."""
    order: list[Item] = []
    seen: set[Item] = set()
    path: list[Item] = []
    waiting = [iter(ends)]
    while waiting:
        for item in waiting[-1]:
            if item not in seen:
                seen.add(item)
                path.append(item)
                waiting.append(iter(before(item)))
                break
        else:
            waiting.pop()
            if path:
                order.append(path.pop())
    return order


def _computable(nodes: list[Node]) -> list[Node]:
    """Without those that need an array of a recording that has ended. A traceback may hold such nodes."""
    if not any(node.is_recorded and node.making for node in nodes):
        return nodes

    def inputs(node: Node) -> Sequence[Node]:
        making = node.making
        return making.inputs if making else ()

    lost: set[Node] = set()
    for node in in_order(nodes, inputs):
        if _is_destroyed(node.storage) or not lost.isdisjoint(inputs(node)):
            lost.add(node)
    return [node for node in nodes if node not in lost]


def _is_destroyed(storage: td.Resident | None) -> bool:
    try:
        if storage is not None:
            storage.ravel()
    except TypeError:
        return True
    return False


@contextlib.contextmanager
def evaluating(tier: str, ends: Iterable[Node], changing: Sequence[Node] = ()) -> Iterator[Work]:
    """One fuse scope, which computes the ends and then holds the block's own calls.

    The block may write the `changing` nodes in place, so whatever needs their old contents is computed too.
    """
    dependants = sorted(in_order(changing, Node.live_readers), key=lambda node: node.serial)
    makings: dict[Node, _Making] = {}

    def pending_inputs(node: Node) -> Sequence[Node]:
        making = node.making
        return makings.setdefault(node, making).inputs if making else ()

    wanted = [*ends, *changing, *_computable([node for node in dependants if node.claim()])]
    plan = [node for node in in_order(wanted, pending_inputs) if node in makings]
    kept = {node for node in plan if node.claim() or any(each not in makings for each in node.live_readers())}
    is_nested = td.is_recording()
    with td.using(prefer=PREFERENCES[tier]), td.fuse() as scope:
        work = Work(tier, scope.scratch, {})
        for node in plan:
            recipe, inputs = makings[node]
            work.made[node] = out = (td.zeros if node in kept else scope.scratch)(node.size, node.dtype)
            recipe(work, out, *map(work.storage_of, inputs))
        if is_nested:
            # The nodes will count as computed, so they must be, even if the user's own scope raises later.
            scope.commit()
        yield work
    for node in plan:
        if node in kept and node.storage is None:
            node.storage, node.making = work.made[node], None
        for each in makings[node].inputs:
            each.readers.discard(weakref.ref(node))


def evaluate(tier: str, ends: Iterable[Node], changing: Sequence[Node] = ()) -> None:
    with evaluating(tier, ends, changing):
        pass


@contextlib.contextmanager
def lasting() -> Iterator[None]:
    """For calls that `nn` relies on afterwards, and that must run even if a user's fuse scope raises."""
    if not td.is_recording():
        yield
        return
    with td.fuse() as scope:
        yield
        scope.commit()


def lasting_copy(array: td.Resident) -> td.Resident:
    with lasting():
        return td.copy(array)


@td.kernel
def copy(source: td.Array[Item], out: td.Array[Item]) -> None:
    for i in range(len(out)):
        out[i] = source[i]
