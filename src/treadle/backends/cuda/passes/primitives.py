"""What CUDA's kernels use beyond the shared IR: a few statements, and the device's own memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from treadle import ir
from treadle.backends.cuda import code
from treadle.backends.gpu import memory, words
from treadle.backends.gpu.failures import Payloads
from treadle.backends.gpu.faults import FaultReporter

LOCAL_ID, GROUP_ID, GROUP_COUNT = (ir.builtin(name) for name in ("local_id", "group_id", "group_count"))
IS_FIRST_INVOCATION = ir.op("eq", LOCAL_ID, 0)

TAG = ir.Param("tag", ir.U32)
"""Tells a launch's results from what an earlier one left in their place."""
STATE, PARTIALS, PINNED = (ir.Param(name, ir.U64) for name in ("state", "partials", "pinned"))

COUNTERS = memory.word_array("counters")
ALARM = memory.word_array("alarm")
MIRROR = memory.word_array("mirror", ir.U64)


class Region(NamedTuple):
    """Where one of the device's own buffers lies."""

    base: ir.Param
    offset: int = 0


REGIONS = {
    COUNTERS: Region(STATE),
    memory.FAULTS: Region(STATE, 4 * code.COUNTER_WORDS),
    memory.SCALARS: Region(STATE, 4 * code.SCALARS_START),
    memory.PARTIALS: Region(PARTIALS),
    memory.PARTIAL_QUADS: Region(PARTIALS),
    ALARM: Region(PINNED),
    MIRROR: Region(PINNED, code.MIRROR_START - 8 * code.TEMPORARY_WORDS),
}


class Releasing(ir.Atomic):
    """An addition that the device sees only after all that this workgroup wrote before its last barrier."""


class Acquiring(ir.Atomic):
    """A load or an exchange. After the next barrier, the workgroup sees all that was released with what it
    has read. A load's result must be used, or NVIDIA's assembler loses the condition under which it runs."""


@dataclass(eq=False, repr=False)
class SetCondition(ir.Statement):
    """Says whether a graph's loop runs its body again."""

    inputs = ("handle", "value")
    handle: ir.Value
    value: ir.Value


class AlarmingReporter(FaultReporter):
    """Also tells the host that something has failed, so that it need not fetch the fault words otherwise."""

    def report(self, attempt: ir.Attempt, code: ir.Value, payloads: Payloads) -> ir.Block:
        return [*super().report(attempt, code, payloads), words.store(ALARM, ir.ZERO, words.word(1))]


def deliver(address: ir.Value, value: ir.Value) -> ir.Block:
    """Leaves a result for later launches, and a tagged copy that the host can read with no transfer."""
    tag = ir.cast(TAG, ir.U64) << 32
    copies = (tag | ir.cast(word, ir.U64) for word in words.to_words(value))
    mirrored = (words.store(MIRROR, address + at, each) for at, each in enumerate(copies))
    return [*memory.store_scalar(address, value), *mirrored]


def counter(kind: type[ir.Atomic], word: int, *given: ir.Value) -> ir.Atomic:
    """Returns an access to one of the counters, which is a load if it is given nothing."""
    operation = "add" if kind is Releasing else "exchange" if given else "load"
    return kind(COUNTERS, (ir.const(ir.I32, word),), ir.ZERO, ir.U32, operation, given)


def memory_of(buffer: ir.Buffer, views: words.Views) -> ir.Buffer:
    """Returns what stands for all the buffers whose memory this one may use."""
    return buffer if buffer is memory.FAULTS else views.get(buffer, buffer).memory
