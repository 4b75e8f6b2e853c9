"""A fused group as one function. Sizes stay parameters, so that groups of any size share it."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any

from treadle import ir
from treadle.compiler.analysis.known import Known
from treadle.compiler.fusion.splicing import SplicedCall, splice
from treadle.compiler.passes.simplify import simplify
from treadle.compiler.passes.specialise import Specialised
from treadle.compiler.proofs import ProvedCall, Variant
from treadle.graph.nodes import ArrayName
from treadle.graph.symbols import standardised


class FusedFunction:
    """The function for some calls, and the arrays and numbers to give it."""

    def __init__(self, calls: Sequence[ProvedCall], registers: Collection[ArrayName]) -> None:
        pairs = [pair for call in calls for pair in zip(call.numbers, call.relevant_numbers, strict=True)]
        standard, params, leaves = standardised([number for number, _ in pairs if _is_computed(number)])
        remaining = iter(standard)
        places: dict[ArrayName, int] = {}
        members = tuple(
            SplicedCall(
                call.variant.function,
                tuple([places.setdefault(array, len(places)) for array in call.arrays]),
                tuple([next(remaining) if _is_computed(number) else None for number in call.numbers]),
            )
            for call in calls
        )
        self.variant = _variant(
            splice(members, frozenset(places[array] for array in registers), params, True)
        )
        self.arrays = [array for array in places if array not in registers]
        given = [pair for pair in pairs if not _is_computed(pair[0])] + [(leaf, None) for leaf in leaves]
        self.numbers = [number for number, _ in given]
        self.known = Known(self.variant.function.params, [value for _, value in given])


def _is_computed(number: Any) -> bool:
    return isinstance(number, ir.Value) and not getattr(number, "is_plain", False)


@functools.lru_cache(maxsize=1024)
def _variant(function: ir.Function) -> Variant:
    return Variant(Specialised(simplify(function), (), ()))
