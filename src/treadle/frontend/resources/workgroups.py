"""Translates the intrinsics that only an entry has: its indices, shared memory, barriers and atomics."""

from __future__ import annotations

import ast
import math
from functools import partial
from typing import Any

from treadle import ir
from treadle.frontend import host
from treadle.frontend.arrays import access
from treadle.frontend.builder import Builder
from treadle.frontend.conversions import convert
from treadle.frontend.registry import intrinsic
from treadle.frontend.values import ArrayView, Data, Place, Restricted, constant, number, shown
from treadle.lang import workgroups
from treadle.lang.types import NumberType, VectorType
from treadle.target import Target

_IVEC3 = VectorType(ir.I32, 3)


class EntryContext:
    """What tells the code of an entry where it runs: its launch, and the target that it is compiled for."""

    def __init__(self, size: tuple[int, int, int], target: Target) -> None:
        self.target = target
        self.counts = tuple(ir.Param(f"groups_{axis}", ir.I32) for axis in "xyz")
        counters = tuple(ir.Slot(f"{kind}_{axis}", ir.I32) for kind in ("group", "local") for axis in "zyx")
        extents = (*self.counts[::-1], *(ir.const(ir.I32, extent) for extent in size[::-1]))
        self.launch = ir.Workgroups(counters, extents, [])


def entry_context(b: Builder, name: str) -> EntryContext:
    """Gives the context of the entry that is being translated, or refuses `td.<name>` outside one."""
    *_, frame = b.frame.callers()
    if not isinstance(frame.stage, EntryContext):
        remedy = (
            "Write `a[k] += e`, which a kernel makes atomic where it must, or use @td.compute."
            if name.startswith("atomic")
            else "Declare the function with @td.compute, and run it with `dispatch`."
        )
        raise b.error(f"`td.{name}` belongs to entries, and `{frame.definition.name}` is not one", remedy)
    return frame.stage


intrinsic(workgroups.global_id)(lambda b: Data(_IVEC3, entry_context(b, "global_id").launch.global_id))
intrinsic(workgroups.local_id)(lambda b: Data(_IVEC3, entry_context(b, "local_id").launch.local_id))
intrinsic(workgroups.group_id)(lambda b: Data(_IVEC3, entry_context(b, "group_id").launch.group_id))
intrinsic(workgroups.num_groups)(lambda b: Data(_IVEC3, entry_context(b, "num_groups").counts))
intrinsic(workgroups.shared_bytes)(lambda b: entry_context(b, "shared_bytes").target.shared_bytes)


def _barrier(shared_only: bool, b: Builder) -> None:
    entry_context(b, "barrier")
    b.emit(ir.Barrier(b.span(), shared_only=shared_only))


intrinsic(workgroups.barrier)(partial(_barrier, False))
intrinsic(workgroups.shared_barrier)(partial(_barrier, True))


@intrinsic(workgroups.shared)
def _shared(b: Builder, type: Any, n: Any, *, zeroed: Any = True) -> ArrayView:
    launch = entry_context(b, "shared").launch
    if constant(zeroed) is None:
        raise b.error("`zeroed` must be known at compile time", "Write True or False.")
    element, given = host.as_type(b, type), host.plain(n)
    shape = given if isinstance(given, tuple) else (given,)
    if not (1 <= len(shape) <= 4 and all(isinstance(extent, int) and extent > 0 for extent in shape)):
        raise b.error(
            f"the size of a shared array must be a positive constant, or a tuple of them, not {shown(n)}",
            "Use literals, captured numbers, `td.subgroup_size()` or `td.shared_bytes()`.",
        )
    if (nbytes := math.prod(shape) * element.itemsize) > workgroups.LARGEST_SHARED:
        raise b.error(f"no device has {nbytes:,} bytes of shared memory", "Size it by `td.shared_bytes()`.")
    extents = tuple(ir.const(ir.I32, extent) for extent in shape)
    buffer = ir.Buffer(_assigned_name(b), extents, element.itemsize, element.unit, "shared")
    if not constant(zeroed):
        launch.unset |= {buffer}
    return ArrayView.whole(buffer, element)


def _assigned_name(b: Builder) -> str:
    """Finds the local that the current call is assigned to, as a name for messages."""
    for node in ast.walk(b.frame.definition.node):
        if isinstance(node, ast.Assign):
            sides = (getattr(side, "elts", [side]) for side in (node.targets[0], node.value))
            for target, value in zip(*sides, strict=False):
                if value is b.node and isinstance(target, ast.Name):
                    return target.id
    return "shared"


def _atomic(b: Builder, name: str, array: Any, index: Any, *values: Any) -> Data:
    entry_context(b, f"atomic_{name}")
    if isinstance(array, Restricted):
        from treadle.frontend.resources.containers import atomic_view

        array = atomic_view(array)
    if not isinstance(array, ArrayView) or getattr(array.buffer, "space", "local") == "local":
        raise b.error(
            f"`td.atomic_{name}` takes an array parameter or a shared array, not {shown(array)}",
            f"Give the array and the index apart, as in `td.atomic_{name}(a, i{', v' * len(values)})`.",
        )
    place = access.subscript(array, b, index)
    type = place.type if isinstance(place, Place) else None
    if not isinstance(type, NumberType) or type.itemsize < 4 or (type.scalar.is_float and name != "add"):
        raise b.error(
            f"`td.atomic_{name}` updates one integer of 32 or 64 bits, not {shown(place)}",
            "Use an array of i32 or u32, and give every index. Only `td.atomic_add` takes floats too.",
        )
    subject = f"an element of `{place.buffer.name}`"
    operands = tuple(convert(b, value, type, subject).leaf for value in values)
    operation = "exchange" if name == "store" else name
    address = (place.buffer, place.indices, place.offset, type.scalar)
    return number(b.emit(ir.Atomic(*address, operation, operands, span=b.span())))


def _update(name: str, b: Builder, array: Any, index: Any, value: Any) -> Data | None:
    old = _atomic(b, name, array, index, value)
    return None if name == "store" else old


for _name in ("add", "sub", "min", "max", "and", "or", "xor", "exchange", "store"):
    intrinsic(getattr(workgroups, f"atomic_{_name}"))(partial(_update, _name))
intrinsic(workgroups.atomic_load)(lambda b, array, index: _atomic(b, "load", array, index))
intrinsic(workgroups.atomic_compare_exchange)(
    lambda b, array, index, expected, value: _atomic(b, "compare_exchange", array, index, expected, value)
)
