"""Names the role that each array has in the parallel loops of a proved function."""

from __future__ import annotations

from collections.abc import Sequence

from treadle import ir
from treadle.compiler.analysis.effects import Effects
from treadle.lang.resources import header_buffer


def roles_of(function: ir.Function) -> dict[ir.Buffer, list[str]]:
    """Returns each used buffer's distinct roles. One that only serial code uses is "read" or "written"."""
    names = {buffer.name for buffer in function.buffers}
    found: dict[ir.Buffer, list[str]] = {}
    for loop in ir.walk(function.body):
        if isinstance(loop, ir.Parallel):
            for buffer, accesses in Effects(loop.body).accesses.items():
                role = _role(loop, accesses, has_count=header_buffer(buffer.name).name in names)
                found[buffer] = list(dict.fromkeys([*found.get(buffer, ()), role]))
    effects = Effects(function.body)
    for buffer in effects.accesses:
        found.setdefault(buffer, ["written" if buffer in effects.written else "read"])
    return found


def _role(loop: ir.Parallel, accesses: Sequence[ir.Access], *, has_count: bool) -> str:
    if any(isinstance(each, ir.Store) and each.reserved for each in accesses):
        # An append list counts its own elements, and a workspace leaves that to a counter.
        return "appended" if has_count else "slots"
    if atomics := [each for each in accesses if isinstance(each, ir.Atomic)]:
        return "scattered" if any(each.operation == "sum" for each in atomics) else "atomic"
    if not any(each.writes for each in accesses):
        return "gathered"
    # An entry has no race proof, so nothing is known of who writes which element.
    return "written" if isinstance(loop, ir.Workgroups) else "scattered" if loop.is_ordered else "owned"
