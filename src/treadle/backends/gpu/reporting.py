"""What a tier's way of reporting failures must offer, and the pieces from which such ways are built."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from treadle import ir

Payloads = Mapping[ir.Site, Sequence[ir.Value]]
"""For each site of an attempt, the u32 words of its numbers, supposing that it is the one that failed."""

NO_WORD: ir.Value = ir.const(ir.U32, 0)


def by_site(code: ir.Value, choices: Mapping[ir.Site, ir.Value]) -> ir.Value:
    """The choice of the site that has this code. Neighbouring sites mostly agree, and then cost nothing."""
    (_, chosen), *later = sorted(choices.items(), key=lambda choice: choice[0].order)
    previous = chosen
    for site, value in later:
        if value is not previous:
            chosen, previous = ir.select(code <= site.code, value, chosen), value
    return chosen


def columns(code: ir.Value, payloads: Payloads) -> list[ir.Value]:
    """The words of the site that has this code, padded to the longest payload."""
    return [
        by_site(code, {site: held[at] for site, held in payloads.items() if at < len(held)})
        for at in range(max(map(len, payloads.values())))
    ]


def word_at(position: ir.Value, choices: Sequence[ir.Value]) -> ir.Value:
    """Unlike `pick`, this needs no array, which would cost the shader memory on paths that do not fail."""
    chosen = choices[0]
    for at, choice in enumerate(choices[1:], 1):
        chosen = ir.select(ir.op("eq", position, at), choice, chosen)
    return chosen


class Reporter(ABC):
    @abstractmethod
    def report(self, attempt: ir.Attempt, code: ir.Value, payloads: Payloads) -> ir.Block:
        """The statements that run once the attempt has failed at the site with this u32 code."""
