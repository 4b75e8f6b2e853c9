"""Subgroup operations. Where a subgroup has one lane they fold away, so every tier can run them."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any

from treadle import ir
from treadle.frontend.builder import Builder
from treadle.frontend.conversions import materialise, unpacked
from treadle.frontend.registry import intrinsic
from treadle.frontend.resources.workgroups import entry_context
from treadle.frontend.scalars import arithmetic
from treadle.frontend.values import Data, is_number, number, shown, zero
from treadle.lang import workgroups


def _launch(b: Builder, name: str) -> ir.Workgroups:
    """Gives the entry's launch, and notes in it that the result now depends on the size of a subgroup."""
    context = entry_context(b, f"subgroup_{name}")
    context.launch.subgroup_size = context.target.subgroup_size
    return context.launch


def _lane(launch: ir.Workgroups) -> ir.Value:
    return launch.local_index & (launch.subgroup_size - 1)


intrinsic(workgroups.subgroup_size)(lambda b: _launch(b, "size").subgroup_size)
intrinsic(workgroups.subgroup_lane)(lambda b: number(_lane(_launch(b, "lane"))))


@intrinsic(workgroups.subgroup_id)
def _id(b: Builder) -> Data:
    launch = _launch(b, "id")
    return number(launch.local_index >> (launch.subgroup_size.bit_length() - 1))


def _fold(name: str, b: Builder, value: Any) -> Data:
    lanes = _launch(b, name).subgroup_size
    data = materialise(b, arithmetic.operand(b, value), "the argument")
    if name in ("and", "or", "xor"):
        arithmetic.require_integers(b, f"`td.subgroup_{name}`", data)
    if data.leaf.type.size != 4:
        raise b.error(
            f"`td.subgroup_{name}` takes 32-bit numbers or vectors of them, not {shown(data)}",
            "Cast the value, or fold it yourself with `td.subgroup_shuffle_xor`.",
        )
    if lanes > 1:
        return Data(data.type, tuple(b.emit(ir.Subgroup(name, (x,), b.span())) for x in data.leaves))
    return zero(data.type) if name == "exclusive_add" else data


def _vote(name: str, b: Builder, condition: Any) -> Data:
    lanes, holds = _launch(b, name).subgroup_size, arithmetic.truth(b, condition)
    if lanes > 1:
        return number(b.emit(ir.Subgroup(name, (holds,), b.span())))
    return number(ir.cast(holds, ir.U32) if name == "ballot" else holds)


for _name in ("add", "min", "max", "and", "or", "xor", "inclusive_add", "exclusive_add"):
    intrinsic(getattr(workgroups, f"subgroup_{_name}"))(partial(_fold, _name))
for _name in ("ballot", "any", "all"):
    intrinsic(getattr(workgroups, f"subgroup_{_name}"))(partial(_vote, _name))

_RELATIVE = {"shuffle_xor": operator.xor, "shuffle_up": operator.sub, "shuffle_down": operator.add}
"""For the shuffles whose argument is relative: how it combines with the invocation's own lane."""


def _exchange(b: Builder, name: str, value: Any, amount: Any) -> Any:
    """Fetches a value of any type from another lane, one 32-bit word at a time."""
    launch = _launch(b, name)
    if not is_number(amount):
        raise b.error(f"`td.subgroup_{name}` picks a lane by an integer, not {shown(amount)}", "Pass one.")
    arithmetic.require_integers(b, f"the lane of `td.subgroup_{name}`", amount)
    data = materialise(b, value, "the argument")
    if launch.subgroup_size == 1:
        return unpacked(data)
    own = _lane(launch)
    lane = ir.cast(materialise(b, amount, "the lane").leaf, ir.I32)
    lane = _RELATIVE[name](own, lane) if name in _RELATIVE else lane
    if name in ("shuffle_up", "shuffle_down"):
        lane = ir.select(ir.cast(lane, ir.U32) < launch.subgroup_size, lane, own)
    else:
        lane &= launch.subgroup_size - 1
    operation = "broadcast" if name == "broadcast" else "shuffle"

    def moved(leaf: ir.Value) -> ir.Value:
        if leaf.type is ir.BOOL:
            return ir.cast(moved(ir.cast(leaf, ir.U32)), ir.BOOL)
        if leaf.type.size == 4:
            return b.emit(ir.Subgroup(operation, (leaf, ir.cast(lane, ir.U32)), b.span()))
        bits = ir.bitcast(leaf, ir.U64)
        low, high = (ir.cast(moved(ir.cast(half, ir.U32)), ir.U64) for half in (bits, bits >> 32))
        return ir.bitcast(low | high << 32, leaf.type)

    return unpacked(Data(data.type, tuple(map(moved, data.leaves))))


intrinsic(workgroups.subgroup_broadcast)(lambda b, value, lane: _exchange(b, "broadcast", value, lane))
intrinsic(workgroups.subgroup_shuffle)(lambda b, value, lane: _exchange(b, "shuffle", value, lane))
intrinsic(workgroups.subgroup_shuffle_xor)(lambda b, value, mask: _exchange(b, "shuffle_xor", value, mask))
intrinsic(workgroups.subgroup_shuffle_up)(lambda b, value, delta: _exchange(b, "shuffle_up", value, delta))
intrinsic(workgroups.subgroup_shuffle_down)(
    lambda b, value, delta: _exchange(b, "shuffle_down", value, delta)
)
