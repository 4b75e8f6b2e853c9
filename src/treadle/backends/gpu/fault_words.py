"""The words in which a launch reports its failures, as plain data. `faults` says how they are filled."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from treadle import ir

LAUNCH_FAULT_WORDS = 1 << 18
"""The most words in which one launch may report."""


class FaultRecord(NamedTuple):
    """The words of one line that can fail: one for its earliest iteration, then one for each bit that it
    reports. Those are the bits of the message's numbers, and then those of `Site.tied`."""

    start: int
    rank: int
    value_bits: int
    tie_bits: int
    first_code: int
    """The code of the loop's first site. Loops reuse the same words, which the first to fail takes."""

    @property
    def bits(self) -> int:
        return self.value_bits + self.tie_bits


class FaultLayout(NamedTuple):
    """The words in which a launch reports: a code for each call, and then their records."""

    words: int
    records: tuple[tuple[int, int, FaultRecord], ...]
    """A call, the order of one of its sites, and that site's record."""

    def read(self, found: np.ndarray[Any, Any], call: int) -> int:
        """Returns a call's fault, given the launch's words."""
        if not (code := int(found[call])):
            return 0
        record = next((each[2] for each in self.records if each[:2] == (call, ir.U32.highest - code)), None)
        if not record or not record.bits:
            return code
        data = np.packbits(found[record.start + 1 :][: record.bits] & 1, bitorder="little").tobytes()
        tied = int.from_bytes(data[record.value_bits // 8 :], "little")
        return ir.Fault(ir.U32.highest - record.rank - tied, data)
