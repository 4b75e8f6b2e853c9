"""How a GPU hands a failure, with the numbers of its message, to the host.

Many invocations may fail at once, and the host wants all the numbers of one of them: the earliest. Core
WebGPU has only 32-bit atomics, and a lock could hang it. So each bit of the numbers gets a word of its own,
under 31 bits that are greatest for the earliest iteration, and `atomicMax` leaves that iteration's bit in
every word. Each line has such a record, and one more word takes the code of the earliest line's site.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterable, Sequence

from treadle import ir
from treadle.backends.gpu import memory, words
from treadle.backends.gpu.failures import NO_WORD, Payloads, Reporter, by_site, columns, word_at
from treadle.backends.gpu.fault_words import LAUNCH_FAULT_WORDS, FaultLayout, FaultRecord
from treadle.backends.gpu.words import word
from treadle.compiler.passes.numbering import iteration_of
from treadle.errors import Declined

_MIXER = 0x9E3779B1
_Sites = dict[int, dict[ir.Parallel | None, list[ir.Site]]]
"""By call, and by the parallel loop that they stand in."""


class FaultReporter(Reporter):
    """Lays out a function's fault words, and writes the code that fills them. Raises `Declined`."""

    _site_offset = NO_WORD

    def __init__(self, function: ir.Function, zero: ir.Value, *, runs_once: bool = True) -> None:
        """`zero` is a u32 zero whose value the tier's compiler cannot see.

        Code that runs once can fail only once, so its lines share a record. A draw's stage does not.
        """
        self._zero = zero
        self._records: dict[tuple[int, int], FaultRecord] = {}
        """By call, and by the order of a site."""
        end = function.calls
        found: _Sites = defaultdict(dict)
        _find_sites(function.body, 0, None, found)
        for call in range(function.calls):
            start = end = self._place(call, found[call].pop(None, ()), end, share=runs_once)
            for sites in found[call].values():
                end = max(end, self._place(call, sites, start, share=False))
        if end > LAUNCH_FAULT_WORDS:
            raise Declined("one loop has too many lines that can fail; split it into several")
        self.layout = FaultLayout(end, tuple((*key, record) for key, record in self._records.items()))

    def shifted(self, site_offset: ir.Value) -> FaultReporter:
        """Returns a reporter for a copy of a loop whose sites come so much later than the loop's own."""
        made = copy.copy(self)
        made._site_offset = site_offset
        return made

    def _place(self, call: int, sites: Iterable[ir.Site], start: int, *, share: bool) -> int:
        """Places the records of these sites' lines from `start` on, and returns where they end."""
        lines: dict[int, list[ir.Site]] = defaultdict(list)
        for site in sites:
            lines[site.rank].append(site)
        end, first_code = start, ir.U32.highest - min(lines, default=0)
        for rank, tied in lines.items():
            value_bits = 8 * max(site.packing.size for site in tied)
            tie_bits = max(site.tied for site in tied).bit_length()
            record = FaultRecord(start if share else end, rank, value_bits, tie_bits, first_code)
            self._records.update({(call, site.order): record for site in tied})
            end = max(end, record.start + 1 + record.bits)
        return end

    def report(self, attempt: ir.Attempt, code: ir.Value, payloads: Payloads) -> ir.Block:
        earlier = memory.report_code(attempt.call, code - self._site_offset)
        records = {site: self._records[attempt.call, site.order] for site in payloads}
        if not any(record.bits for record in records.values()):
            return [earlier]
        filled = {
            site: [*held, *[NO_WORD] * (records[site].value_bits // 32 - len(held))]
            + [word(site.tied)] * bool(records[site].tie_bits)
            for site, held in payloads.items()
        }
        payload = columns(code, filled)
        key = _key(attempt, payload)
        start = memory.FAULT_BASE + by_site(
            code, {site: ir.const(ir.I32, record.start) for site, record in records.items()}
        )
        # A compiler would unroll a loop whose length it can see, at a cost to every first call.
        count = by_site(code, {site: word(record.bits) for site, record in records.items()}) + self._zero
        bit = ir.Slot("bit", ir.U32)
        marked = key << 1 | ir.op("rsh", word_at(bit >> 5, payload), bit & 31) & 1
        spread = words.atomic(memory.FAULTS, start + 1 + ir.cast(bit, ir.I32), "max", marked)
        best = words.atomic(memory.FAULTS, start, "max", key)
        recording: ir.Block = [best, ir.If(best <= key, [ir.For(bit, NO_WORD, count, word(1), [spread])])]
        first_code = word(max(each.first_code for each in records.values())) - self._site_offset
        return [earlier, ir.If(earlier <= first_code, recording)]


def _find_sites(block: ir.Block, call: int, loop: ir.Parallel | None, found: _Sites) -> None:
    for statement in block:
        if isinstance(statement, ir.Check):
            found[call].setdefault(loop, []).append(statement.site)
        inner_call = statement.call if isinstance(statement, ir.Attempt) else call
        for inner in ir.blocks(statement):
            _find_sites(inner, inner_call, statement if isinstance(statement, ir.Parallel) else loop, found)


def _key(attempt: ir.Attempt, payload: Sequence[ir.Value]) -> ir.Value:
    """Returns 31 bits that are greatest for the failure that the host wants.

    A mesh's fragments have no order, and several may share a pixel, so a hash of the numbers stands in.
    """
    if attempt.position:
        return word(ir.I32.highest) - ir.cast(iteration_of(attempt), ir.U32)
    mixed = NO_WORD
    for each in reversed(payload):
        mixed = mixed * _MIXER + each
    return mixed & ir.I32.highest
