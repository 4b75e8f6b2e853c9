"""Keeps deferred work in order with changes in place, whether those are made by `nn` or by a user's kernels.

Pending nodes and gradient rules read their inputs late, so they must be served before an input changes.
`nn` cannot see when a kernel writes a Resident that it has lent. So it serves them when it lends one, and
from then on reads that array at once.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence

import treadle as td
from treadle.nn import aliasing
from treadle.nn.elementwise import copied, place, write_changes
from treadle.nn.graph import Evaluation, LazyNode, NodeView, copy, evaluate, evaluating, lasting, lasting_copy

BROADCAST = (
    "it holds a broadcast tensor, whose repeated elements are one and the same. Change the tensor that was "
    "expanded, or a clone()"
)
_OUTSIDE = (
    "it is a copy of a slice or transpose of a tensor that a program has captured, and nothing would bring a "
    "write back. Pass the slice to the program as an argument, write the resident() of the whole tensor, or "
    "write a new array and give that to the slice's copy_()"
)


class DenseMirror:
    """A dense copy of a slice or transpose, lent in its place because a Resident has no strides."""

    def __init__(self, tier: str, view: NodeView, array: td.Resident, lent: td.Resident) -> None:
        self.tier = tier
        self.layout = view.layout
        self.array = array
        self.baseline = lasting_copy(array)
        """What `array` held when it last agreed with the tensor. A difference is a write by the user."""
        self.lent = weakref.ref(lent)


def latest(value: NodeView) -> NodeView:
    """Gives a tensor's present value, which includes all that was written to its node's mirrors."""
    value = value.current()
    return _reconciled(value) if value.node.mirrors else value


def protected(tier: str, value: NodeView) -> NodeView:
    """Computes the value, and makes all that was recorded from it independent of its storage."""
    node = value.node
    if node.storage is None or node.readers:
        evaluate(tier, (), [node])
    if not node.savers:
        return value
    value = value.forked()
    aliasing.move(node, value.node)
    return value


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
        value.node.mirrors += (DenseMirror(tier, value, dense.storage, lent),)
    return lent


def _reconciled(value: NodeView) -> NodeView:
    """Copies what was written to each mirror into the node, and then the node into each mirror."""
    mirrors, value.node.mirrors = value.node.mirrors, ()
    tier = mirrors[0].tier
    value = protected(tier, value)
    kept = tuple(mirror for mirror in mirrors if mirror.lent() is not None)
    with lasting(), evaluating(tier, ()):
        for mirror in mirrors:
            write_changes(mirror.array, mirror.baseline, value.storage, mirror.layout)
    views = [copied(value.seen_as(mirror.layout)) for mirror in kept]
    with lasting(), evaluating(tier, [view.node for view in views]) as work:
        for mirror, view in zip(kept, views, strict=True):
            copy(work.storage_of(view.node), mirror.array)
            copy(work.storage_of(view.node), mirror.baseline)
    value.node.version += 1
    value.node.mirrors = kept
    return value


@contextlib.contextmanager
def changing(
    tier: str, targets: Sequence[NodeView], sources: Sequence[NodeView] = ()
) -> Iterator[Evaluation]:
    """One fuse scope, which computes the sources and in which the block writes the targets in place.

    As in PyTorch, a graph that took a target as an operand can no longer be differentiated.
    """
    with evaluating(tier, [each.node for each in sources], _outdated(tier, targets)) as work:
        yield work
    for target in targets:
        latest(target)


def overwrite(tier: str, target: NodeView, source: NodeView) -> None:
    """Copies a source of the same shape and dtype into the target, which may be any view but a broadcast."""
    if not target.size or (target.node is source.node and target.layout == source.layout):
        return
    if target.node is source.node or not source.is_whole:
        source = copied(source)
    with changing(tier, [target], [source]) as work:
        part, out = work.storage_of(source.node), work.storage_of(target.current().node)
        if target.is_whole:
            copy(part, out)
        else:
            place(part, source.layout, out, target.layout)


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
    return [*nodes, *aliasing.exposed_by(nodes)] if td.is_recording() else nodes
