"""How a fragment shader hands a failure, with the numbers of its message, to the host.

A fragment gives one word. The draws that check change no array, so after a failure the host draws again for
each word that it wants, and reads that word from the fragment which failed first.
"""

from __future__ import annotations

from treadle import ir
from treadle.backends.gpu import memory
from treadle.backends.gpu.failures import Payloads, Reporter, by_site, columns, word_at
from treadle.backends.gpu.words import word
from treadle.backends.webgl2.code import POSITION_BITS

QUERY = memory.FAULT_BASE
"""0 asks each failing fragment for the code of its line. Anything else is a rank and a word's position."""


class Answerer(Reporter):
    def report(self, attempt: ir.Attempt, code: ir.Value, payloads: Payloads) -> ir.Block:
        query = ir.cast(QUERY, ir.U32)
        rank = by_site(code, {site: word(site.rank) for site in payloads})
        answer = word_at(query & (1 << POSITION_BITS) - 1, [~rank, code, *columns(code, payloads)])
        is_asked = ir.op("eq", query, 0) | ir.op("eq", query >> POSITION_BITS, rank)
        return [ir.If(is_asked, [memory.report_code(0, answer)])]


def most_words(function: ir.Function) -> int:
    """Of the numbers of any one message."""
    checks = (each for each in ir.walk(function.body) if isinstance(each, ir.Check))
    return max((check.site.packing.size // 4 for check in checks), default=0)
