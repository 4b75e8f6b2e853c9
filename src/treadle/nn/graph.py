"""The lazy graph: nodes that know how to compute flat arrays, and the views that tensors have of them.

Nothing runs until a result is needed. `evaluate` then computes all that is pending for it in one fuse
scope, where only the nodes that someone can still ask for get lasting memory. A scope with the structure of
an earlier one makes that one's launches again, and is not recorded.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

import treadle as td
from treadle.backends.registry import BACKENDS, HOST
from treadle.nn.layouts import MOST_ELEMENTS, Layout, Shape, dense, permuted
from treadle.recording.repeats import run_scope, unset

DType = np.dtype[Any]
F32: DType = np.dtype(np.float32)
I32: DType = np.dtype(np.int32)
BOOL: DType = np.dtype(np.bool_)
T = TypeVar("T")

PREFERENCES = {x: [x] if BACKENDS[x].has_workgroups else [x, HOST.name] for x in BACKENDS}
"""For each tier of a device, the tiers that its calls go to. A limited one hands the rest to the host."""

serials = itertools.count()
_SERIAL = operator.attrgetter("serial")


class Evaluation(NamedTuple):
    """The context of one evaluation."""

    tier: str
    scope: Any

    def blank(self, shape: Any, dtype: DType) -> td.Resident:
        """Makes a scratch array that the caller overwrites."""
        return unset(self.scope.scratch(shape, dtype))

    def copy_of(self, array: td.Resident) -> td.Resident:
        copy(array, made := self.blank(array.size, array.dtype))
        return made


class Recipe(NamedTuple):
    """Makes some calls, as `function(work, *constants, *numbers, *arrays)`, where `work` is an `Evaluation`.

    For a node, the arrays are the one to write and one for each input. Equal recipes must make the same
    calls, so the function takes all that it needs as arguments. It must not be given a `NodeView`, which
    would keep that node's memory alive.
    """

    function: Callable[..., None]
    constants: tuple[Hashable, ...] = ()
    numbers: tuple[Any, ...] = ()
    """They are only passed on to kernels, and may differ from step to step, as a slice's offset does."""
    needs_zeros: bool = False
    """Whether it does not overwrite all of the node."""
    is_opaque: bool = False
    """Whether it runs a user's Python, which may make other calls each time."""


class Sequel(NamedTuple):
    """Calls that join an evaluation's scope. Their arrays are those of `nodes`, and then `others`."""

    recipe: Recipe
    nodes: Sequence[LazyNode]
    others: Sequence[td.Resident] = ()


_Thunk = tuple[Recipe, Sequence["LazyNode"]]
"""What computes a pending node: its recipe and its inputs."""


class LazyNode:
    """A flat array. It is pending until it has `storage`, and then drops the `thunk` that computes it.

    Threads may share nodes, with no lock: one gets its storage only after the work is queued, and at worst
    two threads both compute it.
    """

    storage: td.Resident | None = None
    version = 0
    """How often it was changed in place."""
    is_captured = False
    """Whether a program has captured it, so that replays may change it without `nn` seeing."""
    lent_on: str | None = None
    """Once a user may write its storage unseen, the tier that computes its readers at once."""
    mirrors: tuple[Any, ...] = ()
    """The `hazards.DenseMirror`s through which a user may write parts of it."""
    handle: weakref.ref[NodeHandle]

    def __init__(self, size: int, dtype: DType, thunk: _Thunk | None) -> None:
        self.serial, self.size, self.dtype, self.thunk = next(serials), size, dtype, thunk
        self.is_recorded = td.is_recording()
        """Whether it was made in a program or a fuse scope, whose arrays may be gone by now."""
        self.readers: set[weakref.ref[LazyNode]] = set()
        """The pending nodes that have it as an input."""
        self.savers: dict[weakref.ref[Any], bool] = {}
        """The `GradFn`s that may read it in a backward pass, each with whether it is their own result."""
        for each in thunk[1] if thunk else ():
            each.readers.add(weakref.ref(self, each.readers.discard))

    def inputs(self) -> Sequence[LazyNode]:
        return thunk[1] if (thunk := self.thunk) else ()

    def live_readers(self) -> list[LazyNode]:
        return [reader for each in list(self.readers) if (reader := each())]


class NodeHandle:
    """All the views of a node share one handle, which lives just as long as the node can be asked for."""

    __slots__ = ("__weakref__", "node")

    def __init__(self, node: LazyNode) -> None:
        self.node, node.handle = node, weakref.ref(self)


class NodeView:
    """The value of a tensor: the elements of a node, seen through a shape, strides and an offset."""

    __slots__ = ("__weakref__", "_is_whole", "dtype", "handle", "layout", "newest", "node", "shape", "size")

    def __init__(self, handle: NodeHandle, layout: Layout, newest: list[NodeHandle]) -> None:
        self.handle, self.node, self.dtype = handle, handle.node, handle.node.dtype
        self.layout, self.shape, self.size = layout, layout.shape, math.prod(layout.shape)
        self.newest = newest
        """All the views of one tensor share this list, which holds the handle of its present contents."""
        self._is_whole: bool | None = None

    def superseded(self, new: NodeView) -> NodeView:
        """Replaces this view's node by that of `new`, which is as large, and gives the same view of it.

        Tensors follow, by `current`. Pending nodes and gradient rules do not, and so keep the old contents.
        """
        self.newest[0] = new.handle
        return self.current()

    def current(self) -> NodeView:
        return self if self.newest[0] is self.handle else NodeView(self.newest[0], self.layout, self.newest)

    @property
    def is_whole(self) -> bool:
        """Whether it is all of its node, in order."""
        if self._is_whole is None:
            self._is_whole = self.size == self.node.size and not self.layout.offset and self.layout.is_dense
        return self._is_whole

    @property
    def is_settled(self) -> bool:
        """Whether it is current and computed, and nothing else depends on its storage."""
        node, is_current = self.node, self.newest[0] is self.handle
        return is_current and not (node.thunk or node.readers or node.savers or node.mirrors)

    @property
    def storage(self) -> td.Resident:
        assert self.node.storage is not None
        return self.node.storage

    def seen_as(self, layout: Layout) -> NodeView:
        return NodeView(self.handle, layout, self.newest)

    def expanded(self, shape: Shape) -> NodeView:
        return self.seen_as(self.layout.expanded(shape))

    def permuted(self, *order: int) -> NodeView:
        shape, strides, offset = self.layout
        return self.seen_as(Layout(*permuted(shape, strides, order), offset))

    def transposed(self) -> NodeView:
        """Swaps the last two axes."""
        return self.permuted(*range(len(self.shape) - 2), -1, -2)

    def sliced(self, axis: int, picks: range) -> NodeView:
        return self.seen_as(self.layout.sliced(axis, picks))


def _new_node(shape: Shape, dtype: DType, thunk: _Thunk | None) -> NodeView:
    handle = NodeHandle(LazyNode(math.prod(shape), dtype, thunk))
    return NodeView(handle, dense(shape), [handle])


def deferred(shape: Shape, dtype: DType, recipe: Recipe, *inputs: NodeView) -> NodeView:
    """Makes a pending node. It is computed at once if an input is lent, since that may change at any time."""
    if math.prod(shape) > MOST_ELEMENTS:
        raise ValueError(f"a result of shape {shape} has over {MOST_ELEMENTS:,} elements; work in batches")
    if 0 in shape:
        return zeros(shape, dtype)
    value = _new_node(shape, dtype, (recipe, nodes := [each.node for each in inputs]))
    for node in nodes:
        if node.lent_on:
            evaluate(node.lent_on, [value.node])
            break
    return value


_ZEROS = Recipe(lambda work, out: None, needs_zeros=True)


def zeros(shape: Shape, dtype: DType = F32) -> NodeView:
    return _new_node(shape, dtype, (_ZEROS, ()))


def stored(storage: td.Resident, shape: Shape) -> NodeView:
    value = _new_node(shape, storage.dtype, None)
    value.node.storage = storage if storage.ndim == 1 else storage.ravel()
    return value


def in_order(ends: Iterable[T], before: Callable[[T], Iterable[T]]) -> list[T]:
    """Sorts all that leads to the ends topologically. It does not recurse, since graphs are too deep."""
    order: list[T] = []
    seen: set[T] = set()
    path: list[T] = []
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
    usable: set[LazyNode] = set()
    for node in in_order(nodes, LazyNode.inputs):
        with contextlib.suppress(TypeError):
            if node.storage is not None:
                node.storage.ravel()  # This raises if the Resident was destroyed.
            if usable.issuperset(node.inputs()):
                usable.add(node)
    return [node for node in nodes if node in usable]


def evaluate(
    tier: str, ends: Iterable[LazyNode], changing: Sequence[LazyNode] = (), sequel: Sequel | None = None
) -> None:
    """Computes the ends in one fuse scope, which also holds the sequel's calls.

    Those may write the `changing` nodes in place, so whatever needs their old contents is computed too.
    """
    dependants = sorted(in_order(changing, LazyNode.live_readers), key=_SERIAL)
    thunks: dict[LazyNode, _Thunk] = {}

    def pending_inputs(node: LazyNode) -> Sequence[LazyNode]:
        return thunks.setdefault(node, thunk)[1] if (thunk := node.thunk) else ()

    wanted = [*ends, *changing, *_computable([node for node in dependants if node.handle()])]
    plan = _Evaluation(tier, in_order(wanted, pending_inputs), thunks, sequel)
    with td.using(prefer=PREFERENCES[tier]):
        run_scope(plan.form(), plan.arrays(), plan.numbers(), plan.record)
    for node, (_, inputs) in thunks.items():
        if node in plan.lasting and node.storage is None:
            node.storage, node.thunk = plan.lasting[node], None
        reference = weakref.ref(node)
        for each in inputs:
            each.readers.discard(reference)


class _Evaluation:
    """One evaluation, as a part for each pending node and a last one for the sequel."""

    def __init__(
        self, tier: str, order: list[LazyNode], thunks: dict[LazyNode, _Thunk], sequel: Sequel | None
    ) -> None:
        self._tier, self._order, self._thunks, self._sequel = tier, order, thunks, sequel
        self._pending = [node for node in order if node in thunks]
        self._is_nested = td.is_recording()
        self._scratch: dict[LazyNode, td.Resident] = {}
        self.lasting: dict[LazyNode, td.Resident] = {}
        """The arrays of the nodes that were computed before, or that someone can still ask for."""
        for node in order:
            if node not in thunks:
                assert node.storage is not None
                self.lasting[node] = node.storage
            elif node.handle() or not all(map(thunks.__contains__, node.live_readers())):
                self.lasting[node] = self._new_array(node, td.zeros)

    def _new_array(self, node: LazyNode, make: Callable[[int, DType], td.Resident]) -> td.Resident:
        made = make(node.size, node.dtype)
        return made if self._thunks[node][0].needs_zeros else unset(made)

    def form(self) -> Hashable:
        """Is equal for evaluations that make the same calls. It is None if that cannot be known."""
        place = dict(zip(self._order, itertools.count())).__getitem__
        form: list[Hashable] = []
        for node in self._order:
            form += node.size, node.dtype, node in self.lasting
            if thunk := self._thunks.get(node):
                (function, constants, _, _, is_opaque), inputs = thunk
                if is_opaque:
                    return None
                form += function, constants, *map(place, inputs)
            form.append(None)
        if sequel := self._sequel:
            if sequel.recipe.is_opaque:
                return None
            form += *sequel.recipe[:2], *map(place, sequel.nodes), None, *[x.shape for x in sequel.others]
        return tuple(form)

    def arrays(self) -> list[td.Resident]:
        return [*self.lasting.values(), *(self._sequel.others if self._sequel else ())]

    def numbers(self) -> list[Any]:
        last = self._sequel.recipe.numbers if self._sequel else ()
        return [*[self._thunks[node][0].numbers for node in self._pending], last]

    def record(self, scope: Any, at: int) -> None:
        def array_of(node: LazyNode) -> td.Resident:
            if node not in self.lasting and node not in self._scratch:
                self._scratch[node] = self._new_array(node, scope.scratch)
            return (self.lasting if node in self.lasting else self._scratch)[node]

        if at == 0:
            self._scratch = {}
        if at < len(self._pending):
            recipe, inputs = self._thunks[node := self._pending[at]]
            arrays = list(map(array_of, (node, *inputs)))
        else:
            if self._is_nested:
                # The nodes will count as computed, so they must be, even if the user's own scope raises.
                scope.commit()
            if not self._sequel:
                return
            recipe, arrays = self._sequel.recipe, [*map(array_of, self._sequel.nodes), *self._sequel.others]
        recipe.function(Evaluation(self._tier, scope), *recipe.constants, *recipe.numbers, *arrays)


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
def copy(source: td.Array[T], out: td.Array[T]) -> None:
    for i in range(len(out)):
        out[i] = source[i]
