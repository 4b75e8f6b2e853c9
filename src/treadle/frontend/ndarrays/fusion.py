"""Array expressions as recipes for their elements, and the choice of those that need memory.

An expression emits nothing where it is written. Each loop that reads it computes the elements that it needs,
which is how a chain of operations becomes one loop. A pass notes where each expression is read, and `plan`
then picks those that the next pass must store where they are written: one whose operands change before it
is read, one that is itself changed, and one that is too dear to compute as often as it is read.
"""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from treadle import ir
from treadle.frontend.arrays import memory
from treadle.frontend.arrays.aliasing import ControlRegion
from treadle.frontend.builder import Builder
from treadle.frontend.conversions import convert, materialise, unpacked
from treadle.frontend.frames import Frame
from treadle.frontend.ndarrays import nests, storage
from treadle.frontend.ndarrays.failures import Shape
from treadle.frontend.ndarrays.nests import Position
from treadle.frontend.scalars import promotion
from treadle.frontend.values import AXES, BOOL, UNNAMED, ArrayView, Data, Place, is_scalar
from treadle.ir.primitives import MATHS
from treadle.lang.types import ValueType, resolve_value

_WEIGHTS = {**dict.fromkeys(MATHS, 30), "div": 4, "sqrt": 6, "cast": 0, "bitcast": 0}
_LOAD, _LOOP = 3, 400
_CHEAP, _CHEAP_IN_A_LOOP = 4, 40
"""Up to these costs, an element is computed at each use. Storing one in a loop makes that run in order."""


class _Read(NamedTuple):
    """One reading of an expression's elements."""

    indices: Position
    repeats: bool
    """Whether the loops of an array statement come to the same element many times."""
    time: int = 0
    regions: tuple[ControlRegion, ...] = ()


@dataclass(eq=False)
class Computed:
    """An array whose elements are computed where they are read. A view treats it as a buffer."""

    key: int
    shape: Shape
    evaluate: Callable[[Position], Any]
    frame: Frame
    node: ast.AST
    created: int
    regions: tuple[ControlRegion, ...]
    position: Position
    """Stands for any position in it, in the reads of its `operands`."""
    name: str = UNNAMED
    element: ValueType = BOOL
    cost: int = 0
    evaluations: int = 0
    buffers: set[Any] = field(default_factory=set)
    """The memory that it reads, through other expressions too."""
    operands: list[tuple[Computed, _Read]] = field(default_factory=list)
    reads: set[_Read] = field(default_factory=set)
    needs: int | None = None
    """The key of something that must be stored if this is ever computed."""
    masked: Any = None
    """If it is the elements that a mask selects, that mask and the whole array."""


def computed(
    b: Builder,
    shape: Shape,
    evaluate: Callable[[Position], Any],
    order: Sequence[int] | None = None,
    element: ValueType | None = None,
) -> ArrayView:
    """Gives the array whose element at each position is what `evaluate` gives there."""
    key = b.fresh_key("array")
    extents, indices = storage.laid_out(b, key, shape, order)

    def in_memory_order(position: Position) -> Any:
        made.evaluations += 1
        outer, b.namespace = b.namespace, (key, made.evaluations)
        try:
            return evaluate(tuple(position[indices.index(axis)] for axis in AXES[: len(shape)]))
        finally:
            b.namespace = outer

    b.clock += 1
    anywhere = tuple(ir.Slot("position", ir.I32) for _ in shape)
    made = Computed(key, extents, in_memory_order, b.frame, b.node, b.clock, b.aliasing.regions, anywhere)
    _probe(b, made, element)
    if key not in b.inferred.materialised:
        b.arrays.expressions.append(made)
        return ArrayView(made, made.element, shape, indices)
    target = storage.allocate(b, shape, made.element, order, key)

    def fill(at: Position) -> None:
        memory.initialise(
            b, target.place(at), in_memory_order(tuple(at[AXES.index(axis)] for axis in indices))
        )

    nests.for_each(b, shape, fill, target.order)
    return target


def _probe(b: Builder, node: Computed, element: ValueType | None) -> None:
    """Computes an element and throws the code away, to learn its type, its cost and what it reads."""
    block: ir.Block = []
    position, arrays = node.position, b.arrays
    outer = arrays.probed, arrays.open_indices
    arrays.probed = node
    arrays.open_indices = tuple(x for x, size in zip(position, node.shape, strict=True) if size is not ir.ONE)
    try:
        value = b.within(block, lambda: node.evaluate(position))
        value = b.within(block, lambda: _as_element(b, value, element))
    except Exception:
        b.out += (each for each in block if isinstance(each, ir.Check) and each.condition is ir.FALSE)
        raise
    finally:
        arrays.probed, arrays.open_indices = outer
    statements = list(ir.walk(block))
    values = ir.postorder([*ir.roots(block), *value.leaves])
    loads = [each for each in statements if isinstance(each, ir.Load)]
    node.element = value.type
    node.buffers.update((load.buffer for load in loads), *(each.buffers for each, _ in node.operands))
    node.cost = (
        sum(_WEIGHTS.get(x.name, 1) for x in values if isinstance(x, ir.Op) and not x.static)
        + _LOAD * len(loads)
        + _LOOP * any(isinstance(each, (ir.For, ir.Loop)) for each in statements)
        + sum(_LOAD if read.repeats else each.cost for each, read in set(node.operands))
    )


def _as_element(b: Builder, value: Any, element: ValueType | None) -> Data:
    if element is None and b.numpy_rules and is_scalar(value):
        element = resolve_value(promotion.result_type(promotion.type_of(value)))
    return convert(b, value, element, "an element") if element else materialise(b, value, "an element")


@contextlib.contextmanager
def unlogged(b: Builder) -> Iterator[None]:
    """Marks code whose reads of expressions the plan already knows of."""
    outer, b.arrays.is_logging = b.arrays.is_logging, False
    try:
        yield
    finally:
        b.arrays.is_logging = outer


def load(b: Builder, place: Place) -> Any:
    node, arrays = place.buffer, b.arrays
    used = set(ir.leaves(place.indices))
    read = _Read(place.indices, not used.issuperset(arrays.open_indices))
    if arrays.probed:
        arrays.probed.operands.append((node, read))
    elif arrays.is_logging:
        node.reads.add(read._replace(time=b.clock, regions=b.aliasing.regions))
    if arrays.probed or node.key not in b.inferred.planned:
        # Until the plan says what is stored, computing a chain of stencils could take exponential time.
        leaves: tuple[ir.Value, ...] = tuple(
            ir.Slot("element", leaf.loaded) for _, leaf in node.element.leaves
        )
    else:
        leaves = _evaluated(b, node, place.indices)
    if place.type != node.element:
        offsets = [offset for offset, _ in node.element.leaves]
        starts = place.scattered or [offset for offset, _ in place.type.leaves]
        if not isinstance(place.offset, ir.Const):
            require_stored(b, node)
        leaves = tuple(leaves[offsets.index(at + int(ir.number_of(place.offset) or 0))] for at in starts)
    return unpacked(Data(place.type, leaves, is_byte=place.type == BOOL))


def _evaluated(b: Builder, node: Computed, indices: Position) -> tuple[ir.Value, ...]:
    key = id(b.out), node, indices
    if key not in b.arrays.evaluated:
        outer, (b.frame, b.node) = (b.frame, b.node), (node.frame, node.node)
        try:
            with unlogged(b):
                # The block is kept too, so that no other gets its address.
                b.arrays.evaluated[key] = _as_element(b, node.evaluate(indices), node.element).leaves, b.out
        finally:
            b.frame, b.node = outer
    leaves: tuple[ir.Value, ...] = b.arrays.evaluated[key][0]
    return leaves


def require_stored(b: Builder, node: Computed) -> None:
    b.inferred.materialised.add(node.key)


def stored(b: Builder, view: ArrayView) -> ArrayView:
    """Gives the view as it lies in memory. If it does not yet, the next pass stores it."""
    node = view.buffer
    if not isinstance(node, Computed):
        return view
    require_stored(b, node)
    stand_in = storage.allocate(b, node.shape, node.element, None, node.key)
    return replace(view, buffer=stand_in.buffer, indices=stand_in.at(view.indices))


def copied(b: Builder, view: ArrayView, order: Sequence[int] | None = None) -> ArrayView:
    return computed(b, view.shape, lambda at: nests.element(b, view, at), order, view.element)


def memories(b: Builder, buffer: Any) -> set[Any]:
    """The arguments and the keys of the allocations that a buffer may be."""
    found = {buffer.key if isinstance(buffer, (storage.Reference, Computed)) else buffer}
    pending = list(found)
    while pending:
        pending += (more := b.arrays.sources.get(pending.pop(), set()) - found)
        found |= more
    return found


def is_written(b: Builder, buffers: Sequence[Any], after: int, until: float) -> bool:
    """Whether a store between two times may change one of the buffers."""
    written = {buffer for time, buffer in b.arrays.stores if after < time <= until}
    read = set().union(*(memories(b, each) for each in buffers)) if written else set()
    return any(not read.isdisjoint(memories(b, each)) for each in written)


def plan(b: Builder) -> None:
    """Decides which expressions the next pass stores. Each is visited after all that read it."""
    materialised = b.inferred.materialised
    for node in reversed(b.arrays.expressions):
        b.inferred.planned.add(node.key)
        if node.reads and _is_worth_storing(b, node):
            materialised.add(node.key)
        reads = node.reads
        if node.key in materialised:
            own = tuple(ir.Slot("index", ir.I32) for _ in node.shape)
            reads = {_Read(own, False, node.created, node.regions)}
        if reads and node.needs is not None:
            materialised.add(node.needs)
        for operand, inner in node.operands:
            for read in reads:
                indices = ir.substitute(inner.indices, dict(zip(node.position, read.indices, strict=True)))
                operand.reads.add(read._replace(indices=indices, repeats=read.repeats or inner.repeats))


def _is_worth_storing(b: Builder, node: Computed) -> bool:
    regions = {each for read in node.reads for each in read.regions}
    later_loops = [each for each in regions if each.branch is None and each.start >= node.created]
    last = max([*(read.time for read in node.reads), *(each.end for each in later_loops)])
    if is_written(b, list(node.buffers), node.created, last):
        return True
    is_small = nests.constant_size(node.shape) <= nests.FEW
    is_in_loop = any(each.branch is None for each in node.regions) and not is_small
    cheap = _CHEAP_IN_A_LOOP if is_in_loop or not b.arrays.can_allocate else _CHEAP
    if later_loops or any(read.repeats for read in node.reads):
        return node.cost > cheap
    times = len({read.indices for read in node.reads})
    return (times - 1) * node.cost > _LOAD * (times + 1) + 2 * cheap
