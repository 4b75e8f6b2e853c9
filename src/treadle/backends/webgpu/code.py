"""What the WebGPU tier runs, as plain data, and the layout of the device's own buffers.

The compiler writes it, and the driver, the disk cache and web pages read it. It imports no pass.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from treadle import ir
from treadle.backends.base import Launch
from treadle.backends.gpu.fault_words import LAUNCH_FAULT_WORDS, FaultLayout
from treadle.errors import Declined
from treadle.graph.pipelines import Blend, Depth
from treadle.symbolic import Expr, evaluate

LASTING_FAULT = LAUNCH_FAULT_WORDS
"""Where a program with loops reports. The words before it serve all of a submission's launches."""
MAILBOX_WORDS = 8192 + 64
FAULT_WORDS = 2 * LAUNCH_FAULT_WORDS + MAILBOX_WORDS
"""The faults and then the mailbox share a buffer with the scalars, which start after this many words."""
TEMPORARY_WORDS = 2 * 4096
"""Room for the slots of a full arena, and for as many numbers that pass between dispatches."""
ARGUMENT_SLOTS = 64
"""How many indirect dispatches one earlier dispatch may size."""
SLOT_BYTES = 12
"""The size of one indirect dispatch's arguments."""
ARGUMENT_BYTES = SLOT_BYTES * ARGUMENT_SLOTS
DRAW_WORDS = 5
"""The size of an indirect draw's arguments."""

OWN_SCALARS, OWN_PARTIALS, OWN_ARGUMENTS = -3, -2, -1
"""As the source of a binding, the device's own buffers. They index a list that ends with those three."""


class StorageBinding(NamedTuple):
    source: int
    """The position of one of the function's buffers, or one of the `OWN_` constants."""
    writable: bool


class WgslModule(NamedTuple):
    """A shader whose entry point is `main`. Binding 0 is the block of uniforms, and `bindings` follow."""

    text: str
    bindings: tuple[StorageBinding, ...]
    constants: bytes = b""
    """If there are any, a last binding is a block of uniforms that always holds these bytes."""


class Dispatch(NamedTuple):
    module: WgslModule
    workgroup: int
    """The number of invocations in each workgroup."""
    groups: tuple[Expr, ...] | None = (1, 1, 1)
    """The workgroups along each axis, or None if an earlier dispatch leaves them in the arguments' buffer."""
    slot: int = 0
    """Which slot of that buffer holds them."""
    label: int | None = None
    """The label of the parallel loop that it runs, if it runs one."""


class DispatchLoop(NamedTuple):
    """Steps that the host encodes `trips` times. After the loop has ended on the device, they do nothing."""

    trips: Any
    """An `Expr`, or None if the host must wait for the device to say that the loop has ended."""
    flag: int | None
    """The address of the scalar that says whether it is still running, if the host may look."""
    body: Sequence[Any]


class WebGpuCode(NamedTuple):
    """One function, for all the numbers that satisfy the guards under which it was made."""

    steps: tuple[Dispatch | DispatchLoop, ...]
    uniforms: str
    """The `struct` format of the uniforms: the parameters (addresses, for those on the device), an address
    for each result, the first of the launch's fault words, and a zero."""
    arrays: int
    calls: int
    results: tuple[ir.ScalarType, ...]
    faults: FaultLayout | None
    """None if it cannot fail."""
    partial_bytes: tuple[Expr, ...]
    """The room that each of its reductions needs in the partials' buffer."""
    work: tuple[Expr, ...]
    """Estimates of its cost in simple iterations, of which the greatest counts."""
    uses: tuple[int, ...]

    def dispatches(self) -> list[Dispatch]:
        return list(dispatches_in(self.steps))

    def require_bounded_loops(self, place: str) -> None:
        if any(loop.trips is None for loop in loops_in(self.steps)):
            raise Declined(f"only the device knows when one of its time loops ends, and {place} cannot ask")

    def without_peeks(self) -> WebGpuCode:
        self.require_bounded_loops("with `peek=False` the host")
        return self._replace(steps=_without_flags(self.steps))

    def launch(self, run: Callable[..., tuple[Any, ...]], numbers: Sequence[Any] = ()) -> Launch:
        """Returns a launch with what reports say about this code."""
        loops: dict[int, tuple[int, bool]] = {}
        for each in (dispatches := self.dispatches()):
            if each.label is not None:
                size, indirect = loops.get(each.label, (0, False))
                loops[each.label] = max(size, each.workgroup), indirect or not each.groups
        workgroup = max((each.workgroup for each in dispatches), default=None)
        is_indirect = not all(each.groups for each in dispatches)
        return Launch(run, count_dispatches(self.steps, numbers), workgroup, is_indirect, loops)


class RenderCode(NamedTuple):
    """A draw. Its launch takes the picture, the depths if it uses them, and the arrays of its bindings."""

    vertex: WgslModule
    fragment: WgslModule
    """Its bindings are numbered on from the vertex stage's."""
    uniforms: str
    """The `struct` format of the draw's numbers, the first of its fault words, and a zero."""
    arrays: int
    faults: FaultLayout | None
    blend: Blend
    depth: Depth
    indices: int | None
    """The array from which the device takes each vertex's number, if there is one."""
    corners: Expr
    fetched: tuple[tuple[int, int, int], ...]
    """The position, offset and size of each uniform that is copied from a number on the device, since a
    vertex stage cannot bind those numbers' buffer."""
    sizing: WebGpuCode | None
    """If the number of instances is on the device, this writes the arguments of an indirect draw."""
    uses: tuple[int, ...]


def count_dispatches(steps: Sequence[Any], numbers: Sequence[Any] = ()) -> int:
    """Counts one trip of a loop whose trips the host does not know."""

    def trips(loop: DispatchLoop) -> int:
        is_known = isinstance(loop.trips, int) or (loop.trips is not None and numbers)
        return int(evaluate(loop.trips, numbers)) if is_known else 1

    return sum(
        trips(x) * count_dispatches(x.body, numbers) if isinstance(x, DispatchLoop) else 1 for x in steps
    )


def loops_in(steps: Sequence[Any]) -> Iterator[DispatchLoop]:
    for each in steps:
        if isinstance(each, DispatchLoop):
            yield from [each, *loops_in(each.body)]


def _without_flags(steps: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(
        x._replace(flag=None, body=_without_flags(x.body)) if isinstance(x, DispatchLoop) else x
        for x in steps
    )


def dispatches_in(steps: Sequence[Any]) -> Iterator[Any]:
    """Yields the dispatches in order, those in a loop only once."""
    for each in steps:
        yield from dispatches_in(each.body) if isinstance(each, DispatchLoop) else [each]
