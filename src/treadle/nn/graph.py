"""The lazy graph: nodes that know how to compute flat arrays, and the views that tensors have of them.

Nothing runs until a result is needed. `evaluating` then computes all that is pending for it in one fuse
scope, where only the nodes that someone can still ask for get lasting memory.
"""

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


class Evaluation(NamedTuple):
    """The context of one evaluation: its tier, a source of scratch arrays, and the arrays computed so far."""

    tier: str
    scratch: Callable[[Any, Any], td.Resident]
    made: dict[LazyNode, td.Resident]

    def storage_of(self, node: LazyNode) -> td.Resident:
        found = self.made.get(node, node.storage)
        assert found is not None
        return found

    def copy_of(self, array: td.Resident) -> td.Resident:
        copy(array, made := self.scratch(array.size, array.dtype))
        return made


Recipe = Callable[..., None]
"""Computes a node, given the `Evaluation`, a zeroed Resident to write, and a Resident for each input.

It must not capture a `NodeView`, which would keep that node's memory alive.
"""


class _Thunk(NamedTuple):
    recipe: Recipe
    inputs: Sequence[LazyNode]


class LazyNode:
    """A flat array. It is pending until it has `storage`, and then drops the `thunk` that computes it.

    Threads may share nodes, with no lock: one gets its storage only after the work is queued, and at worst
    two threads both compute it.
    """

    def __init__(self, size: int, dtype: DType, thunk: _Thunk | None) -> None:
        self.serial = next(serials)
        self.size = size
        self.dtype = dtype
        self.thunk = thunk
        self.storage: td.Resident | None = None
        self.readers: set[weakref.ref[LazyNode]] = set()
        """The pending nodes that have it as an input."""
        self.version = 0
        """How often it was changed in place."""
        self.is_recorded = td.is_recording()
        """Whether it was made in a program or a fuse scope, whose arrays may be gone by now."""
        self.is_captured = False
        """Whether a program has captured it, so that replays may change it without `nn` seeing."""
        self.savers: dict[weakref.ref[Any], bool] = {}
        """The `GradFn`s that may read it in a backward pass, each with whether it is their own result."""
        self.lent_on: str | None = None
        """Once a user may write its storage unseen, the tier that computes its readers at once."""
        self.mirrors: tuple[Any, ...] = ()
        """The `hazards.DenseMirror`s through which a user may write parts of it."""
        self.handle: Callable[[], NodeHandle | None] = lambda: None
        for each in thunk.inputs if thunk else ():
            each.readers.add(weakref.ref(self, each.readers.discard))

    def live_readers(self) -> list[LazyNode]:
        return [reader for each in list(self.readers) if (reader := each())]


class NodeHandle:
    """All the views of a node share one handle, which lives just as long as the node can be asked for."""

    __slots__ = ("__weakref__", "node", "predecessors", "successor")

    def __init__(self, node: LazyNode) -> None:
        self.node = node
        self.successor: _Successor | None = None
        """Once another node has replaced this one, the link to the latest replacement."""
        self.predecessors: weakref.ref[_Successor] | None = None
        """The link through which earlier handles lead to this one, while any of them lives."""
        node.handle = weakref.ref(self)


class _Successor:
    """The link that all of a tensor's earlier handles share, so that none keeps those in between alive."""

    __slots__ = ("__weakref__", "handle")
    handle: NodeHandle


class NodeView:
    """The value of a tensor: the elements of a node, seen through a shape, strides and an offset."""

    __slots__ = ("__weakref__", "_is_whole", "dtype", "handle", "layout", "node", "shape")

    def __init__(self, handle: NodeHandle, layout: Layout) -> None:
        self.handle = handle
        self.node = handle.node
        self.dtype = self.node.dtype
        self.layout = layout
        self.shape = layout.shape
        self._is_whole: bool | None = None

    def superseded(self, new: NodeView) -> NodeView:
        """Replaces this view's node by that of `new`, which is as large, and gives the same view of it.

        Tensors follow, by `current`. Pending nodes and gradient rules do not, and so keep the old contents.
        """
        handle = self.handle
        handle.successor = successor = (handle.predecessors and handle.predecessors()) or _Successor()
        successor.handle, new.handle.predecessors = new.handle, weakref.ref(successor)
        return self.current()

    def forked(self) -> NodeView:
        """Moves the storage to a node that supersedes this one, which is left with a copy."""
        old, new = self.node, LazyNode(self.node.size, self.dtype, None)
        new.storage, old.storage = old.storage, lasting_copy(self.storage)
        new.version, new.is_captured = old.version, old.is_captured
        new.lent_on, old.lent_on = old.lent_on, None
        new.mirrors, old.mirrors = old.mirrors, ()
        return self.superseded(NodeView(NodeHandle(new), self.layout))

    def current(self) -> NodeView:
        successor = self.handle.successor
        return NodeView(successor.handle, self.layout) if successor else self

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
        return not (self.handle.successor or node.thunk or node.readers or node.savers or node.mirrors)

    @property
    def storage(self) -> td.Resident:
        assert self.node.storage is not None
        return self.node.storage

    def seen_as(self, layout: Layout) -> NodeView:
        return NodeView(self.handle, layout)

    def expanded(self, shape: Shape) -> NodeView:
        return self.seen_as(self.layout.expanded(shape))

    def permuted(self, *order: int) -> NodeView:
        return self.seen_as(self.layout.permuted(order))

    def transposed(self) -> NodeView:
        """Swaps the last two axes."""
        return self.permuted(*range(len(self.shape) - 2), -1, -2)

    def sliced(self, axis: int, picks: range) -> NodeView:
        return self.seen_as(self.layout.sliced(axis, picks))


def deferred(shape: Shape, dtype: DType, recipe: Recipe, *inputs: NodeView) -> NodeView:
    """Makes a pending node. It is computed at once if an input is lent, since that may change at any time."""
    layout = dense(shape)
    if layout.size > MOST_ELEMENTS:
        raise ValueError(f"a result of shape {shape} has over {MOST_ELEMENTS:,} elements; work in batches")
    if not layout.size:
        return zeros(shape, dtype)
    nodes = [each.node for each in inputs]
    value = NodeView(NodeHandle(LazyNode(layout.size, dtype, _Thunk(recipe, nodes))), layout)
    for node in nodes:
        if node.lent_on:
            evaluate(node.lent_on, [value.node])
            break
    return value


def zeros(shape: Shape, dtype: DType = F32) -> NodeView:
    layout = dense(shape)
    return NodeView(NodeHandle(LazyNode(layout.size, dtype, _Thunk(lambda work, out: None, ()))), layout)


def stored(storage: td.Resident, shape: Shape) -> NodeView:
    node = LazyNode(storage.size, storage.dtype, None)
    node.storage = storage if storage.ndim == 1 else storage.ravel()
    return NodeView(NodeHandle(node), dense(shape))


def in_order(ends: Iterable[Item], before: Callable[[Item], Iterable[Item]]) -> list[Item]:
    """Sorts all that leads to the ends topologically. It does not recurse, since graphs are too deep."""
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


def _computable(nodes: list[LazyNode]) -> list[LazyNode]:
    """Drops the nodes that need an array of a recording that has ended, which a traceback may still hold."""
    if not any(node.is_recorded and node.thunk for node in nodes):
        return nodes

    def inputs(node: LazyNode) -> Sequence[LazyNode]:
        thunk = node.thunk
        return thunk.inputs if thunk else ()

    lost: set[LazyNode] = set()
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
def evaluating(
    tier: str, ends: Iterable[LazyNode], changing: Sequence[LazyNode] = ()
) -> Iterator[Evaluation]:
    """Opens one fuse scope, which computes the ends and then holds the calls of the `with` block.

    The block may write the `changing` nodes in place, so whatever needs their old contents is computed too.
    """
    dependants = sorted(in_order(changing, LazyNode.live_readers), key=lambda node: node.serial)
    thunks: dict[LazyNode, _Thunk] = {}

    def pending_inputs(node: LazyNode) -> Sequence[LazyNode]:
        thunk = node.thunk
        return thunks.setdefault(node, thunk).inputs if thunk else ()

    wanted = [*ends, *changing, *_computable([node for node in dependants if node.handle()])]
    plan = [node for node in in_order(wanted, pending_inputs) if node in thunks]
    kept = {node for node in plan if node.handle() or any(each not in thunks for each in node.live_readers())}
    is_nested = td.is_recording()
    with td.using(prefer=PREFERENCES[tier]), td.fuse() as scope:
        work = Evaluation(tier, scope.scratch, {})
        for node in plan:
            recipe, inputs = thunks[node]
            work.made[node] = out = (td.zeros if node in kept else scope.scratch)(node.size, node.dtype)
            recipe(work, out, *map(work.storage_of, inputs))
        if is_nested:
            # The nodes will count as computed, so they must be, even if the user's own scope raises later.
            scope.commit()
        yield work
    for node in plan:
        if node in kept and node.storage is None:
            node.storage, node.thunk = work.made[node], None
        for each in thunks[node].inputs:
            each.readers.discard(weakref.ref(node))


def evaluate(tier: str, ends: Iterable[LazyNode], changing: Sequence[LazyNode] = ()) -> None:
    with evaluating(tier, ends, changing):
        pass


@contextlib.contextmanager
def lasting() -> Iterator[None]:
    """Makes the block's calls run even if an enclosing fuse scope raises, since `nn` relies on them."""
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
