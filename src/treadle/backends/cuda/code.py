"""What the CUDA tier runs, as plain data, and the layout of the memory that its kernels share.

The compiler writes it, and the driver and the disk cache read it. It imports no pass.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from treadle import ir
from treadle.backends.base import Launch
from treadle.backends.gpu.fault_words import FaultLayout
from treadle.symbolic import Expr

# All launches run in one stream, so they can share one block of device memory, the *state*. In words, it
# holds some counters, the ring in which launches report failures, a launch's own numbers, and the Scalars.
TICKETS, ARRIVALS, FIRST_TRIPS = 0, 32, 64
"""The counters: of a reduction's finished workgroups, of a grid barrier, and of each level of loops."""
COUNTER_WORDS = 1024
FAULT_WORDS = 1 << 20
SCALARS_START = COUNTER_WORDS + FAULT_WORDS
TEMPORARY_WORDS = 1 << 16
"""Room for the numbers that pass between one launch's kernels. The addresses of Scalars start here."""

MIRROR_START = 64
"""Pinned host memory holds an alarm, which every failure sets, and from this byte on a copy of each word of
the Scalars. That takes 8 bytes: the word below the tag of the launch that wrote it."""

LARGEST_ARGUMENTS = 4096
"""How many bytes a kernel can take by value."""


class KernelLaunch(NamedTuple):
    module: int
    """The position of its PTX, which has one entry."""
    workgroup: tuple[int, int, int]
    groups: tuple[Expr, ...]
    strides: bool = False
    """Whether each workgroup takes tile after tile, so that `groups` is only the most that are of use."""
    is_cooperative: bool = False
    """Whether its workgroups wait for one another, and so must all fit on the device at once."""
    table: bytes | None = None
    """In a graph, its arguments after the frame's address: where its arrays are, and some constants."""
    labels: tuple[tuple[int, bool], ...] = ()
    """The label of each parallel loop that it runs, and whether the device decides that loop's size."""
    after: tuple[int, ...] = ()
    """The positions of the steps beside it for which it must wait."""


class WhileNode(NamedTuple):
    """Steps that the device repeats for as long as kernels keep the condition of this number set."""

    condition: int
    body: Sequence[Any]
    after: tuple[int, ...] = ()


class CudaCode(NamedTuple):
    """One function, for all the numbers that satisfy the guards under which it was made."""

    modules: tuple[str, ...]
    steps: tuple[KernelLaunch | WhileNode, ...]
    frame: str
    """The `struct` format of the frame: the arrays' addresses (with extents and strides, where they have
    those), the parameters, an address for each result, the first fault word, the launch's tag, the addresses
    of the state, the partials and the pinned memory, and a handle for each `WhileNode`."""
    is_graph: bool
    """Whether it runs as a CUDA graph, whose kernels find the frame in memory, and do not take a copy."""
    strided: tuple[int, ...]
    """The positions of the arrays whose handles are an address, extents and strides."""
    conditions: int
    calls: int
    results: tuple[ir.ScalarType, ...]
    faults: FaultLayout | None
    """None if it cannot fail."""
    partial_bytes: tuple[Expr, ...]
    uses: tuple[int, ...]

    def launch(self, run: Callable[..., tuple[Any, ...]]) -> Launch:
        """Returns a launch with what reports say about this code. A loop's kernels count once."""
        kernels = list(kernels_in(self.steps))
        sizes = [x * y * z for x, y, z in (each.workgroup for each in kernels)]
        loops: dict[int, tuple[int, bool]] = {}
        for kernel, size in zip(kernels, sizes, strict=True):
            for label, is_indirect in kernel.labels:
                largest, was_indirect = loops.get(label, (0, False))
                loops[label] = max(largest, size), was_indirect or is_indirect
        is_indirect = any(indirect for _, indirect in loops.values())
        return Launch(
            run, len(kernels), max(sizes, default=None), is_indirect, loops, submissions=min(len(kernels), 1)
        )


def kernels_in(steps: Sequence[Any]) -> Iterator[Any]:
    """Yields the steps that are no loops, in order."""
    for each in steps:
        yield from kernels_in(each.body) if isinstance(each, WhileNode) else [each]
