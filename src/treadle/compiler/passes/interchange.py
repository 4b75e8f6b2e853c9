"""Orders the axes of a parallel loop so that neighbouring iterations touch neighbouring memory."""

from __future__ import annotations

from dataclasses import replace

from treadle import ir

_SHORTEST_ROW = 8


def interchanged(loop: ir.Parallel) -> ir.Parallel:
    """The caller makes sure that no reduction can tell the order. A failure or an atomic could, too."""
    statements = list(ir.walk(loop.body))
    if len(loop.counters) < 2 or any(isinstance(each, (ir.Check, ir.Atomic)) for each in statements):
        return loop
    scores = dict.fromkeys(loop.counters, 0)
    for access in statements:
        if isinstance(access, ir.Access) and access.indices and access.buffer.space == "storage":
            along = _terms(access.indices[-1])
            for counter in scores.keys() & ir.leaves(access.indices):
                scores[counter] += (1 + access.writes) * (1 if counter in along else -1)
    order = sorted(range(len(scores)), key=lambda axis: scores[loop.counters[axis]])
    best, row = loop.counters[order[-1]], ir.number_of(loop.extents[order[-1]])
    if not scores[loop.counters[-1]] < 0 < scores[best] or (row is not None and row < _SHORTEST_ROW):
        return loop
    # Among the other axes, one that stands before the last in the arrays should do so in the loop.
    first = next(x for x in statements if isinstance(x, ir.Access) and best in ir.leaves(x.indices))
    places = {leaf: at for at, leaf in enumerate(ir.leaves(first.indices))}
    order[:-1] = sorted(order[:-1], key=lambda axis: (places.get(loop.counters[axis], -1), axis))
    counters = tuple(loop.counters[axis] for axis in order)
    return replace(loop, counters=counters, extents=tuple(loop.extents[axis] for axis in order))


def _terms(index: ir.Value) -> list[ir.Value]:
    is_sum = ir.is_op(index, "add") or ir.is_op(index, "sub")
    return [term for arg in index.args for term in _terms(arg)] if is_sum else [index]
