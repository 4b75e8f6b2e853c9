"""An entry as the code of one invocation, and how its workgroups are launched."""

from __future__ import annotations

import math
from typing import NamedTuple

from treadle import ir
from treadle.backends.gpu.collecting import HostNumber
from treadle.backends.gpu.failures import Reporter
from treadle.backends.gpu.survival import survive_failures
from treadle.compiler.analysis.effects import Effects, holds
from treadle.compiler.passes.entries import zero_element
from treadle.errors import Declined
from treadle.ir.counting import ceil_div, product, unflatten
from treadle.target import Target

_EVERYWHERE = (256, 256, 64)
"""The extents of a workgroup that every device takes."""


class EntryGeometry(NamedTuple):
    """How an entry's workgroups are launched. It is to an entry what a `Geometry` is to a parallel loop."""

    shape: tuple[int, int, int]
    """The workgroup's shape: either the author's, or all its invocations in one row."""
    folded_axes: int
    """If not 0, the workgroups of this many axes are numbered in a row, which is folded to fit a dispatch."""

    @property
    def tile(self) -> int:
        return math.prod(self.shape)


def choose_entry_geometry(launch: ir.Workgroups, target: Target, known: HostNumber) -> EntryGeometry:
    """Raises `Declined`."""
    invocations = math.prod(launch.size)
    if invocations > (limit := target.workgroup_size):
        raise Declined(f"its workgroup has {invocations:,} invocations, and the limit is {limit:,}")
    if launch.subgroup_size not in (1, target.subgroup_size):
        raise Declined(f"it was compiled for subgroups of {launch.subgroup_size} lanes")
    # Devices agree on which invocations form a subgroup only in a workgroup of one row.
    in_a_row = holds(launch, ir.Subgroup) or any(map(int.__gt__, launch.size, _EVERYWHERE))
    counts = list(map(known, launch.counts))
    fits = all(count is not None and count <= target.groups_per_axis for count in counts)
    axes = 0 if fits else max(axis for axis, count in enumerate(counts, 1) if count != 1)
    return EntryGeometry((invocations, 1, 1) if in_a_row else launch.size, axes)


def entry_code(launch: ir.Workgroups, grid: EntryGeometry, number: ir.Value, reporter: Reporter) -> ir.Block:
    """`number` counts the workgroups of the folded axes, and may lie past the last of them."""
    group = [ir.builtin("group_id", axis) for axis in range(3)]
    local = [ir.builtin("local_id", axis) for axis in range(3)]
    mapping: dict[ir.Value, ir.Value] = {}
    exists = ir.TRUE
    if grid.shape != launch.size:
        mapping[launch.local_index] = local[0]
        local = unflatten(local[0], launch.extents[3:])[::-1]
    if grid.folded_axes:
        exists = ir.cast(number, ir.U32) < ir.cast(product(launch.counts), ir.U32)
        group = [*unflatten(number, launch.counts[: grid.folded_axes][::-1])[::-1], ir.ZERO, ir.ZERO][:3]
    mapping.update(zip(launch.counters[::-1], (*local, *group), strict=True))
    body = survive_failures(launch, reporter)
    body = ir.Cloner(mapping).block(_zeroing(launch, body) + body)
    _order_storage(body)
    return [ir.If(exists, body)]


def _zeroing(launch: ir.Workgroups, body: ir.Block) -> ir.Block:
    """Returns code that zeroes shared memory, which not every device does by itself."""
    code: ir.Block = []
    invocations = math.prod(launch.size)
    for buffer in Effects(body).accesses:
        if buffer.space != "shared" or buffer in launch.unset:
            continue
        length, trip = product(buffer.shape), ir.Slot("trip", ir.I32)
        element = trip * invocations + launch.local_index
        stores = zero_element(buffer, tuple(unflatten(element, buffer.shape)))
        if ir.number_of(ir.op("mod", length, invocations)):
            stores = [ir.If(element < length, stores)]
        code.append(ir.For(trip, ir.ZERO, ceil_div(length, invocations), ir.ONE, stores))
    return [*code, ir.Barrier()] if code else code


def _order_storage(body: ir.Block) -> None:
    """Marks the barriers that stand between a write to an array and another access to it."""
    statements = list(ir.walk(body))
    position = {statement: at for at, statement in enumerate(statements)}
    first, last = dict(position), dict(position)
    for loop in statements:
        if isinstance(loop, (ir.For, ir.Loop)):
            inside = list(ir.walk([loop]))
            for statement in inside:
                first[statement] = min(first[statement], position[loop])
                last[statement] = max(last[statement], position[inside[-1]] + 1)
    effects = Effects(body)
    spans = [
        (min(first[each] for each in accesses if each.writes), max(last[each] for each in accesses))
        for buffer, accesses in effects.accesses.items()
        if buffer.space == "storage" and buffer in effects.written
    ]
    for statement in statements:
        if isinstance(statement, ir.Barrier) and not statement.shared_only:
            statement.storage = any(start < position[statement] < end for start, end in spans)
