"""Subgroup operations. Where a subgroup has one lane they fold away, so every tier can run them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle import ir
from treadle.frontend.builder import Builder
from treadle.frontend.conversions import materialise, unpacked
from treadle.frontend.registry import intrinsic
from treadle.frontend.resources.workgroups import invocation_of
from treadle.frontend.scalars import arithmetic
from treadle.frontend.values import Data, is_number, number, shown
from treadle.lang import workgroups


def _launch(b: Builder, name: str) -> ir.Workgroups:
    """From now on the entry's meaning depends on the size of a subgroup."""
    invocation = invocation_of(b, f"subgroup_{name}")
    invocation.launch.subgroup_size = invocation.target.subgroup_size
    return invocation.launch


def _lane(launch: ir.Workgroups) -> ir.Value:
    return launch.local_index & (launch.subgroup_size - 1)


intrinsic(workgroups.subgroup_size)(lambda b: _launch(b, "size").subgroup_size)
intrinsic(workgroups.subgroup_lane)(lambda b: number(_lane(_launch(b, "lane"))))


@intrinsic(workgroups.subgroup_id)
def _id(b: Builder) -> Data:
    launch = _launch(b, "id")
    return number(launch.local_index >> (launch.subgroup_size.bit_length() - 1))


def _register_fold(name: str) -> None:
    def fold(b: Builder, value: Any) -> Data:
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
        zeros = (ir.const(data.leaf.type, 0),) * len(data.leaves)
        return Data(data.type, zeros) if name == "exclusive_add" else data

    intrinsic(getattr(workgroups, f"subgroup_{name}"))(fold)


def _register_vote(name: str) -> None:
    def vote(b: Builder, condition: Any) -> Data:
        lanes, holds = _launch(b, name).subgroup_size, arithmetic.truth(b, condition)
        if lanes > 1:
            return number(b.emit(ir.Subgroup(name, (holds,), b.span())))
        return number(ir.cast(holds, ir.U32) if name == "ballot" else holds)

    intrinsic(getattr(workgroups, f"subgroup_{name}"))(vote)


for _name in ("add", "min", "max", "and", "or", "xor", "inclusive_add", "exclusive_add"):
    _register_fold(_name)
for _name in ("ballot", "any", "all"):
    _register_vote(_name)


def _exchange(
    b: Builder, name: str, value: Any, amount: Any, source: Callable[[ir.Value, ir.Value], ir.Value]
) -> Any:
    """Any value from another lane, a word at a time. `source` takes this lane and the amount."""
    launch = _launch(b, name)
    if not is_number(amount):
        raise b.error(f"`td.subgroup_{name}` picks a lane by an integer, not {shown(amount)}", "Pass one.")
    arithmetic.require_integers(b, f"the lane of `td.subgroup_{name}`", amount)
    data = materialise(b, value, "the argument")
    if launch.subgroup_size == 1:
        return unpacked(data)
    own = _lane(launch)
    lane = source(own, ir.cast(materialise(b, amount, "the lane").leaf, ir.I32))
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


intrinsic(workgroups.subgroup_broadcast)(
    lambda b, value, lane: _exchange(b, "broadcast", value, lane, lambda own, given: given)
)
intrinsic(workgroups.subgroup_shuffle)(
    lambda b, value, lane: _exchange(b, "shuffle", value, lane, lambda own, given: given)
)
intrinsic(workgroups.subgroup_shuffle_xor)(
    lambda b, value, mask: _exchange(b, "shuffle_xor", value, mask, ir.Value.__xor__)
)
intrinsic(workgroups.subgroup_shuffle_up)(
    lambda b, value, delta: _exchange(b, "shuffle_up", value, delta, ir.Value.__sub__)
)
intrinsic(workgroups.subgroup_shuffle_down)(
    lambda b, value, delta: _exchange(b, "shuffle_down", value, delta, ir.Value.__add__)
)
