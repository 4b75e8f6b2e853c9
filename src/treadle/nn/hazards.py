"""Keeps deferred work in order with changes in place, whether those are made by `nn` or by a user's kernels.

Pending nodes and gradient rules read their inputs late, so they must be served before an input changes.
`nn` cannot see when a kernel writes a Resident that it has lent. So it serves them when it lends one, and
from then on reads that array at once.

In a recording, a program's arguments and carried names are stand-ins. At a replay each may be the same array
as another stand-in, or as a captured tensor, although the graph has a separate node for each.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import treadle as td
from treadle.nn import graph
from treadle.nn.elementwise import apply, copied, place, placing
from treadle.nn.graph import F32, Evaluation, LazyNode, NodeView, Recipe, Sequel, copy, evaluate
from treadle.nn.layouts import Layout

BROADCAST = (
    "it holds a broadcast tensor, whose repeated elements are one and the same. Change the tensor that was "
    "expanded, or a clone()"
)
_OUTSIDE = (
    "it is a copy of a slice or transpose of a tensor that a program has captured, and nothing would bring a "
    "write back. Pass the slice to the program as an argument, write the resident() of the whole tensor, or "
    "write a new array and give that to the slice's copy_()"
)

captured: weakref.WeakSet[LazyNode] = weakref.WeakSet()
stand_ins: weakref.WeakSet[LazyNode] = weakref.WeakSet()
block_start = 0
"""The serial number at which a program, or one of its device loops or branches, last began or ended.

An earlier node must not be computed after that, since the device may skip or repeat what follows.
"""


class DenseMirror(NamedTuple):
    """A dense copy of a slice or transpose, lent in its place because a Resident has no strides."""

    tier: str
    layout: Layout
    array: NodeView
    baseline: NodeView
    """What `array` held when it last agreed with the tensor. A difference is a write by the user."""
    lent: weakref.ref[td.Resident]


def latest(value: NodeView) -> NodeView:
    """Gives a tensor's present value, which includes all that was written to its node's mirrors."""
    value = value.current()
    if not (mirrors := value.node.mirrors):
        return value
    value.node.mirrors = ()
    value = protected(tier := mirrors[0].tier, value)
    kept = tuple(mirror for mirror in mirrors if mirror.lent() is not None)
    merge = _merged_floats if value.dtype == F32 else lambda new, old, own: own if new == old else new
    with td.using(prefer=graph.PREFERENCES[tier]), graph.lasting():
        for _, layout, array, baseline, _ in mirrors:
            merged = apply(merge, array, baseline, value.seen_as(layout), dtype=value.dtype, name="merge")
            evaluate(tier, [merged.node])
            place(merged.storage, merged.layout, value.storage, layout)
        for _, layout, array, baseline, _ in kept:
            place(value.storage, layout, array.storage, array.layout)
            copy(array.storage, baseline.storage)
    value.node.version += 1
    value.node.mirrors = kept
    return value


def _merged_floats(new: float, old: float, own: float) -> float:
    return own if td.bitcast(new, td.u32) == td.bitcast(old, td.u32) else new


def protected(tier: str, value: NodeView) -> NodeView:
    """Computes the value, and makes all that was recorded from it independent of its storage.

    If gradient rules have saved its node, they keep that one with a copy, and the storage gets a new node.
    """
    old = value.node
    if old.storage is None or old.readers:
        evaluate(tier, (), [old])
    if not old.savers:
        return value
    moved = graph.stored(value.storage, (old.size,))
    new, old.storage = moved.node, graph.lasting_copy(value.storage)
    new.version, new.is_captured = old.version, old.is_captured
    new.lent_on, new.mirrors, old.lent_on, old.mirrors = old.lent_on, old.mirrors, None, ()
    for group in (captured, stand_ins):
        if old in group:
            group.remove(old)
            group.add(new)
    return value.superseded(moved)


def lend(tier: str, value: NodeView) -> td.Resident:
    """Gives the value as a Resident that the user may write at any time."""
    if value.is_whole:
        value = protected(tier, value)
        value.node.lent_on = tier
        return value.storage.reshape(value.shape)
    evaluate(tier, [(dense := copied(value)).node])
    lent = dense.storage.reshape(value.shape)
    if value.layout.repeats:
        lent.make_read_only(BROADCAST)
    elif value.node.is_captured and td.is_recording():
        lent.make_read_only(_OUTSIDE)
    elif value.size:
        baseline = graph.stored(graph.lasting_copy(dense.storage), value.shape)
        value.node.mirrors += (DenseMirror(tier, value.layout, dense, baseline, weakref.ref(lent)),)
    return lent


def change(
    tier: str,
    recipe: Recipe,
    targets: Sequence[NodeView],
    sources: Sequence[NodeView],
    others: Sequence[td.Resident] = (),
) -> None:
    """Computes the sources and writes the targets in place, in one fuse scope, by the recipe.

    As in PyTorch, a graph that took a target as an operand can no longer be differentiated.
    """
    outdated, needed = _outdated(tier, targets), [each.node for each in sources]
    evaluate(tier, needed, outdated, Sequel(recipe, [*outdated[: len(targets)], *needed], others))
    for target in targets:
        latest(target)


def _copy_whole(work: Evaluation, out: td.Resident, part: td.Resident) -> None:
    copy(part, out)


def overwrite(tier: str, target: NodeView, source: NodeView) -> None:
    """Copies a source of the same shape and dtype into the target, which may be any view but a broadcast."""
    if not target.size or (target.node is source.node and target.layout == source.layout):
        return
    if target.node is source.node or not source.is_whole:
        source = copied(source)
    recipe = Recipe(_copy_whole) if target.is_whole else placing([(source.layout, target.layout)])
    change(tier, recipe, [target], [source])


def replace(tier: str, target: NodeView, result: NodeView) -> None:
    """Gives the target and its views the contents of a new result. Gradient rules keep the old ones.

    Nothing runs unless someone else may use the target's storage, which must then be written.
    """
    node = target.node
    is_private = not (node.lent_on or node.mirrors or node.is_captured)
    if is_private and target.is_whole and (not td.is_recording() or (node.is_recorded and node.thunk)):
        target.superseded(result)
    else:
        overwrite(tier, protected(tier, target) if node.savers else target, result)


def upload(tier: str, target: NodeView, contents: object) -> None:
    """Gives a whole value new contents from the host, which also removes the mark of a failed call."""
    evaluate(tier, (), _outdated(tier, [target]))
    target.current().storage.write(contents)
    latest(target)


def _outdated(tier: str, targets: Sequence[NodeView]) -> list[LazyNode]:
    """The nodes to write, and those that may read them under another name, which must be computed first.

    A gradient rule that uses its own result keeps the old contents.
    """
    for target in targets:
        target.node.version += 1
        if True in list(target.node.savers.values()):
            protected(tier, target)
    nodes = [target.current().node for target in targets]
    return [*nodes, *_exposed_by(nodes)] if td.is_recording() else nodes


def _exposed_by(written: Sequence[LazyNode]) -> Iterator[LazyNode]:
    """Yields the pending nodes of a recording that may read one of the written nodes through a stand-in."""
    for node in written:
        others = [*stand_ins, *captured] if node in stand_ins else [*stand_ins] if node.is_captured else []
        for other in others:
            if other is not node and (other.size, other.dtype) == (node.size, node.dtype):
                yield from (x for x in other.live_readers() if x.is_recorded and x.serial > block_start)
