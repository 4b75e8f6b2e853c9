"""Finds which of a graph's kernels must wait for which, so that the others can run side by side."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from treadle import ir
from treadle.backends.cuda.passes.primitives import memory_of
from treadle.backends.gpu import memory
from treadle.backends.gpu.fingerprints import ConstantFolder
from treadle.backends.gpu.words import Views
from treadle.compiler.analysis.effects import Effects

_EVERYTHING = "everything"


class ReadsAndWrites(NamedTuple):
    """The device memory that some code reads and writes: buffers, and the addresses of scalars."""

    read: frozenset[Hashable] = frozenset()
    written: frozenset[Hashable] = frozenset()

    def joined(self, other: ReadsAndWrites) -> ReadsAndWrites:
        return ReadsAndWrites(self.read | other.read, self.written | other.written)

    def conflicts_with(self, later: ReadsAndWrites) -> bool:
        return bool(self.written & (later.read | later.written) or self.read & later.written)


FENCE = ReadsAndWrites(written=frozenset([_EVERYTHING]))
"""That of a step which nothing may pass."""


def reads_and_writes_of(code: ir.Block, views: Views) -> ReadsAndWrites:
    """A scalar whose address the host passes is left out: it is an argument or a result, and never both."""
    effects, folder = Effects(code), ConstantFolder()
    read: set[Hashable] = set()
    written: set[Hashable] = {memory.FAULTS} if effects.can_fail else set()
    if any(isinstance(each, ir.Parallel) and each.reductions for each in ir.walk(code)):
        written.add(memory.PARTIALS)
    for buffer, accesses in effects.accesses.items():
        if buffer is memory.SCALARS:
            for access in accesses:
                if (address := ir.number_of(folder.value(access.indices[0]))) is not None:
                    (written if access.writes else read).add(address)
        elif buffer.space == "storage":
            (written if buffer in effects.written else read).add(memory_of(buffer, views))
    return ReadsAndWrites(frozenset(read), frozenset(written))


def predecessors(uses: Iterable[ReadsAndWrites]) -> list[tuple[int, ...]]:
    """Returns, for each step, the earlier ones that it must follow, but for those that it follows anyway."""
    writer: dict[Hashable, int] = {}
    readers: dict[Hashable, list[int]] = {}
    ancestors: list[int] = []
    """For each step, a bit for itself and for each that it follows."""
    found = []
    for step, (read, written) in enumerate(uses):
        read |= {_EVERYTHING}
        needed = {writer[each] for each in read | written if each in writer}
        needed.update(reader for each in written for reader in readers.pop(each, ()))
        direct, reached = [], 0
        for earlier in sorted(needed, reverse=True):
            if not reached >> earlier & 1:
                direct.append(earlier)
                reached |= ancestors[earlier]
        found.append(tuple(direct))
        ancestors.append(reached | 1 << step)
        writer.update(dict.fromkeys(written, step))
        for each in read - written:
            readers.setdefault(each, []).append(step)
    return found
