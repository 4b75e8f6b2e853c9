"""What only an entry may call. These have no meaning in plain Python, where no workgroup is running."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn, TypeVar

from treadle import ir
from treadle.lang.vectors import ivec3

V = TypeVar("V")
LARGEST_SHARED = 1 << 24
"""The most bytes in a shared array. No device has as many, and it keeps the CPU tier's copies small."""


def counts_fit(counts: Sequence[ir.Value], size: int) -> ir.Value:
    """Whether no count of workgroups is negative, and the invocations that they make fit an `i32`."""
    room: ir.Value = ir.const(ir.I32, ir.I32.highest // size)
    fits = ir.TRUE
    for count in reversed(counts):
        fits &= (count >= 0) & (count <= room)
        room = ir.op("floordiv", room, ir.op("max", count, 1))
    return fits


def _outside(name: str) -> NoReturn:
    raise RuntimeError(f"td.{name}() works only inside a @td.compute entry that is run with dispatch()")


def global_id() -> ivec3:
    """`group_id() * workgroup_size + local_id()`."""
    _outside("global_id")


def local_id() -> ivec3:
    """Where this invocation is in its workgroup."""
    _outside("local_id")


def group_id() -> ivec3:
    """Where this workgroup is in the dispatch."""
    _outside("group_id")


def num_groups() -> ivec3:
    """The workgroup counts that were given to `dispatch`."""
    _outside("num_groups")


def shared(type: Any, n: int | tuple[int, ...], *, zeroed: bool = True) -> Any:
    """An array that one workgroup shares. `n` is a constant size or shape.

    Without `zeroed` it starts with unspecified contents, which saves a pass over it and a barrier.
    """
    _outside("shared")


def shared_bytes() -> int:
    """How much shared memory a workgroup may have on the device, as a compile-time constant."""
    _outside("shared_bytes")


def barrier() -> None:
    """Waits for the whole workgroup. What its invocations wrote before is visible to all of them after."""
    _outside("barrier")


def shared_barrier() -> None:
    """As `barrier`, for shared memory alone. It does not wait for stores to arrays to land."""
    _outside("barrier")


def subgroup_size() -> int:
    """The lanes of a subgroup, as a compile-time constant: a power of two from 1 to 32."""
    _outside("subgroup_size")


def subgroup_id() -> int:
    """The invocation's number in its workgroup, counted with x fastest, `// subgroup_size()`."""
    _outside("subgroup_id")


def subgroup_lane() -> int:
    """The invocation's number in its workgroup, counted with x fastest, `% subgroup_size()`."""
    _outside("subgroup_lane")


def subgroup_add(value: V) -> V:
    """The sum over all lanes."""
    _outside("subgroup_add")


def subgroup_min(value: V) -> V:
    """The least over all lanes."""
    _outside("subgroup_min")


def subgroup_max(value: V) -> V:
    """The greatest over all lanes."""
    _outside("subgroup_max")


def subgroup_and(value: V) -> V:
    """The bits that every lane has."""
    _outside("subgroup_and")


def subgroup_or(value: V) -> V:
    """The bits that some lane has."""
    _outside("subgroup_or")


def subgroup_xor(value: V) -> V:
    """The bits that an odd number of lanes have."""
    _outside("subgroup_xor")


def subgroup_inclusive_add(value: V) -> V:
    """The sum over this lane and those below it."""
    _outside("subgroup_inclusive_add")


def subgroup_exclusive_add(value: V) -> V:
    """The sum over the lanes below this one."""
    _outside("subgroup_exclusive_add")


def subgroup_ballot(condition: bool) -> int:
    """A `u32` whose bit k tells whether the condition holds in lane k."""
    _outside("subgroup_ballot")


def subgroup_any(condition: bool) -> bool:
    """Whether the condition holds in some lane."""
    _outside("subgroup_any")


def subgroup_all(condition: bool) -> bool:
    """Whether the condition holds in every lane."""
    _outside("subgroup_all")


def subgroup_broadcast(value: V, lane: int) -> V:
    """The value in a lane that the whole subgroup agrees on."""
    _outside("subgroup_broadcast")


def subgroup_shuffle(value: V, lane: int) -> V:
    """The value in lane `lane % subgroup_size()`."""
    _outside("subgroup_shuffle")


def subgroup_shuffle_xor(value: V, mask: int) -> V:
    """The value in lane `(subgroup_lane() ^ mask) % subgroup_size()`."""
    _outside("subgroup_shuffle_xor")


def subgroup_shuffle_up(value: V, delta: int) -> V:
    """The value in lane `subgroup_lane() - delta`, or this lane's own if there is no such lane."""
    _outside("subgroup_shuffle_up")


def subgroup_shuffle_down(value: V, delta: int) -> V:
    """The value in lane `subgroup_lane() + delta`, or this lane's own if there is no such lane."""
    _outside("subgroup_shuffle_down")


def atomic_add(array: Any, index: Any, value: V) -> V:
    """Adds to an element in one indivisible step, and gives what it held before."""
    _outside("atomic_add")


def atomic_sub(array: Any, index: Any, value: int) -> int:
    """As `atomic_add`, for `-`."""
    _outside("atomic_sub")


def atomic_min(array: Any, index: Any, value: int) -> int:
    """As `atomic_add`, for `min`."""
    _outside("atomic_min")


def atomic_max(array: Any, index: Any, value: int) -> int:
    """As `atomic_add`, for `max`."""
    _outside("atomic_max")


def atomic_and(array: Any, index: Any, value: int) -> int:
    """As `atomic_add`, for `&`."""
    _outside("atomic_and")


def atomic_or(array: Any, index: Any, value: int) -> int:
    """As `atomic_add`, for `|`."""
    _outside("atomic_or")


def atomic_xor(array: Any, index: Any, value: int) -> int:
    """As `atomic_add`, for `^`."""
    _outside("atomic_xor")


def atomic_exchange(array: Any, index: Any, value: int) -> int:
    """Stores to an element, and gives what it held before."""
    _outside("atomic_exchange")


def atomic_compare_exchange(array: Any, index: Any, expected: int, value: int) -> int:
    """Stores to an element just if it holds `expected`, and gives what it held before."""
    _outside("atomic_compare_exchange")


def atomic_load(array: Any, index: Any) -> int:
    """Reads an element that others may be updating. It is never reused from an earlier read."""
    _outside("atomic_load")


def atomic_store(array: Any, index: Any, value: int) -> None:
    """Stores to an element that others may be reading or updating."""
    _outside("atomic_store")
