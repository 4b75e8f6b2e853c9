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
    """In an entry, gives this invocation's position in the whole dispatch, as an `ivec3`.

    It equals `group_id() * workgroup_size + local_id()`.
    """
    _outside("global_id")


def local_id() -> ivec3:
    """In an entry, gives this invocation's position in its workgroup, as an `ivec3`."""
    _outside("local_id")


def group_id() -> ivec3:
    """In an entry, gives this workgroup's position in the dispatch, as an `ivec3`."""
    _outside("group_id")


def num_groups() -> ivec3:
    """In an entry, gives the numbers of workgroups that were passed to `dispatch`, as an `ivec3`."""
    _outside("num_groups")


def shared(type: Any, n: int | tuple[int, ...], *, zeroed: bool = True) -> Any:
    """In an entry, makes an array that the invocations of one workgroup share.

    `type` is the type of an element, and `n` is a constant size or shape. The array starts as zeros. With
    `zeroed=False` its contents are unspecified, which saves a pass over it and a barrier.
    """
    _outside("shared")


def shared_bytes() -> int:
    """In an entry, gives the most bytes of shared memory that a workgroup may have on the device.

    It is a compile-time constant, so it may size a `td.shared` array.
    """
    _outside("shared_bytes")


def barrier() -> None:
    """In an entry, waits until every invocation of the workgroup has arrived here.

    What they wrote before the barrier is visible to all of them after it. A barrier that only some
    invocations might reach is a `td.CompileError`.
    """
    _outside("barrier")


def shared_barrier() -> None:
    """As `barrier`, for shared memory alone. It does not wait for stores to arrays to land."""
    _outside("barrier")


def subgroup_size() -> int:
    """In an entry, gives the number of lanes in a subgroup: a power of two from 1 to 32.

    A subgroup is a part of a workgroup whose invocations, called lanes, exchange values directly, as a warp
    does in CUDA. The size is a compile-time constant. It is 32 on CUDA, and 1 on the CPU tier.
    """
    _outside("subgroup_size")


def subgroup_id() -> int:
    """In an entry, gives the number of this invocation's subgroup within its workgroup.

    With the workgroup's invocations counted x first, it is this one's number `// subgroup_size()`.
    """
    _outside("subgroup_id")


def subgroup_lane() -> int:
    """In an entry, gives this invocation's lane: its position in its subgroup.

    With the workgroup's invocations counted x first, it is this one's number `% subgroup_size()`.
    """
    _outside("subgroup_lane")


def subgroup_add(value: V) -> V:
    """Gives the sum of `value` over all lanes of the subgroup, in an order that the device chooses."""
    _outside("subgroup_add")


def subgroup_min(value: V) -> V:
    """Gives the least `value` in any lane of the subgroup."""
    _outside("subgroup_min")


def subgroup_max(value: V) -> V:
    """Gives the greatest `value` in any lane of the subgroup."""
    _outside("subgroup_max")


def subgroup_and(value: V) -> V:
    """Gives the bits that are set in `value` in every lane of the subgroup."""
    _outside("subgroup_and")


def subgroup_or(value: V) -> V:
    """Gives the bits that are set in `value` in any lane of the subgroup."""
    _outside("subgroup_or")


def subgroup_xor(value: V) -> V:
    """Gives the bits that are set in `value` in an odd number of the subgroup's lanes."""
    _outside("subgroup_xor")


def subgroup_inclusive_add(value: V) -> V:
    """Gives the sum of `value` over this lane and the lower lanes of the subgroup."""
    _outside("subgroup_inclusive_add")


def subgroup_exclusive_add(value: V) -> V:
    """Gives the sum of `value` over the lower lanes of the subgroup, without this one."""
    _outside("subgroup_exclusive_add")


def subgroup_ballot(condition: bool) -> int:
    """Gives a `u32` whose bit k tells whether the condition holds in lane k of the subgroup."""
    _outside("subgroup_ballot")


def subgroup_any(condition: bool) -> bool:
    """Tells whether the condition holds in any lane of the subgroup."""
    _outside("subgroup_any")


def subgroup_all(condition: bool) -> bool:
    """Tells whether the condition holds in every lane of the subgroup."""
    _outside("subgroup_all")


def subgroup_broadcast(value: V, lane: int) -> V:
    """Gives the `value` of one lane. Every lane of the subgroup must pass the same `lane`."""
    _outside("subgroup_broadcast")


def subgroup_shuffle(value: V, lane: int) -> V:
    """Gives the `value` of lane `lane % subgroup_size()`. Each lane may ask for a different one."""
    _outside("subgroup_shuffle")


def subgroup_shuffle_xor(value: V, mask: int) -> V:
    """Gives the `value` of lane `(subgroup_lane() ^ mask) % subgroup_size()`."""
    _outside("subgroup_shuffle_xor")


def subgroup_shuffle_up(value: V, delta: int) -> V:
    """Gives the `value` of lane `subgroup_lane() - delta`, or this lane's own if there is no such lane."""
    _outside("subgroup_shuffle_up")


def subgroup_shuffle_down(value: V, delta: int) -> V:
    """Gives the `value` of lane `subgroup_lane() + delta`, or this lane's own if there is no such lane."""
    _outside("subgroup_shuffle_down")


def atomic_add(array: Any, index: Any, value: V) -> V:
    """Adds `value` to `array[index]` in one indivisible step, and gives what the element held before.

    Like the other atomic functions, it works only in an entry, on an array parameter or a `td.shared` array.
    An index of several axes is a tuple. This one takes floats or integers, and the others take only integers.
    """
    _outside("atomic_add")


def atomic_sub(array: Any, index: Any, value: int) -> int:
    """Subtracts `value` from `array[index]` in one indivisible step, and gives the old element."""
    _outside("atomic_sub")


def atomic_min(array: Any, index: Any, value: int) -> int:
    """Stores `min(array[index], value)` in one indivisible step, and gives the old element."""
    _outside("atomic_min")


def atomic_max(array: Any, index: Any, value: int) -> int:
    """Stores `max(array[index], value)` in one indivisible step, and gives the old element."""
    _outside("atomic_max")


def atomic_and(array: Any, index: Any, value: int) -> int:
    """Does `array[index] &= value` in one indivisible step, and gives the old element."""
    _outside("atomic_and")


def atomic_or(array: Any, index: Any, value: int) -> int:
    """Does `array[index] |= value` in one indivisible step, and gives the old element."""
    _outside("atomic_or")


def atomic_xor(array: Any, index: Any, value: int) -> int:
    """Does `array[index] ^= value` in one indivisible step, and gives the old element."""
    _outside("atomic_xor")


def atomic_exchange(array: Any, index: Any, value: int) -> int:
    """Stores `value` in `array[index]` in one indivisible step, and gives the old element."""
    _outside("atomic_exchange")


def atomic_compare_exchange(array: Any, index: Any, expected: int, value: int) -> int:
    """Stores `value` in `array[index]` if that holds `expected`, and gives the old element in any case.

    The test and the store are one indivisible step, which never fails spuriously.
    """
    _outside("atomic_compare_exchange")


def atomic_load(array: Any, index: Any) -> int:
    """Reads `array[index]` while other invocations may be updating it. An earlier read is never reused."""
    _outside("atomic_load")


def atomic_store(array: Any, index: Any, value: int) -> None:
    """Stores `value` in `array[index]` while other invocations may be reading or updating it."""
    _outside("atomic_store")
