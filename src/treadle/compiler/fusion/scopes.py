"""Divides a fuse scope's calls into groups, each of which then runs as a graph of its own."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from treadle import ir
from treadle.compiler.fusion.groups import FusionGroup, Grouping, Member
from treadle.compiler.proofs import proved
from treadle.compiler.schedule import GroupPlan
from treadle.graph.nodes import ArrayName, Call


def partition(
    calls: Sequence[Call], transient: Collection[ArrayName], bindings: int | None, fusion: bool
) -> tuple[GroupPlan, ...]:
    """`transient` are the arrays that start as zeros, and that nothing outside these calls uses."""
    positions = {Member(proved(call), call.arrays): at for at, call in enumerate(calls)}
    plans = []
    for group in Grouping(list(positions), transient, bindings, fusion=fusion).groups:
        plan = GroupPlan(tuple([positions[member] for member in group.members]), group.why)
        plans.append(_with_buffers(plan, group) if _gains(group) else plan)
    return tuple(plans)


def _gains(group: FusionGroup) -> bool:
    """Whether running it as a function of its own saves a dispatch or memory."""
    first, *others = group.members
    if first.call.variant.conflicts or first.call.variant.scratch or first.call.needs_numbers:
        return False
    has_arithmetic = any(isinstance(number, ir.Op) for number in first.call.numbers)
    return bool(others or group.registers or (has_arithmetic and not first.outline.obstacle))


def _with_buffers(plan: GroupPlan, group: FusionGroup) -> GroupPlan:
    """An array has one buffer for each shape and element type with which the calls see it."""
    places: dict[tuple[Any, Any], int] = {}
    buffers = tuple(
        tuple(
            places.setdefault((array, reach.view), len(places))
            for array, reach in zip(member.memories, member.outline.reaches, strict=True)
        )
        for member in group.members
    )
    first_uses = dict(reversed([use for member in group.members for use in member.uses()]))
    overwritten = {array for array, reach in first_uses.items() if reach.overwrites}
    return plan._replace(
        buffers=buffers,
        registers=frozenset(place for (array, _), place in places.items() if array in group.registers),
        overwritten=frozenset(place for (array, _), place in places.items() if array in overwritten),
    )
