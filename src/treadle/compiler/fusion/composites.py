"""A fused group as one function. Sizes stay parameters, so that groups of any size share it."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from treadle import ir
from treadle.compiler.analysis.known import Known
from treadle.compiler.fusion.splicing import Piece, splice
from treadle.compiler.passes.simplify import simplify
from treadle.compiler.passes.specialise import Specialised
from treadle.compiler.proofs import ProvedCall, Variant
from treadle.graph.nodes import ArrayName
from treadle.graph.symbols import standardised


class _Member(NamedTuple):
    variant: Variant
    buffers: tuple[int, ...]
    numbers: tuple[ir.Value | None, ...]
    """Arithmetic that the function does itself, or None for a number that it is given as it is."""


class Composite:
    """The function for some calls, and the arrays and numbers to give it."""

    def __init__(self, calls: Sequence[ProvedCall], registers: Collection[ArrayName]) -> None:
        pairs = [pair for call in calls for pair in zip(call.numbers, call.relevant_numbers, strict=True)]
        standard, params, leaves = standardised([number for number, _ in pairs if _is_computed(number)])
        remaining = iter(standard)
        places: dict[ArrayName, int] = {}
        members = tuple(
            _Member(
                call.variant,
                tuple([places.setdefault(array, len(places)) for array in call.arrays]),
                tuple([next(remaining) if _is_computed(number) else None for number in call.numbers]),
            )
            for call in calls
        )
        self.variant = _fused(members, frozenset(places[array] for array in registers), params)
        self.arrays = [array for array in places if array not in registers]
        given = [pair for pair in pairs if not _is_computed(pair[0])] + [(leaf, None) for leaf in leaves]
        self.numbers = [number for number, _ in given]
        self.known = Known(self.variant.function.params, [value for _, value in given])


def _is_computed(number: Any) -> bool:
    return isinstance(number, ir.Value) and not getattr(number, "is_plain", False)


@functools.lru_cache(maxsize=1024)
def _fused(members: tuple[_Member, ...], registers: frozenset[int], leaves: tuple[ir.Param, ...]) -> Variant:
    params: list[ir.Param] = []
    buffers: dict[int, ir.Buffer] = {}
    pieces = []
    for position, member in enumerate(members):
        function = member.variant.function
        values: dict[ir.Value, ir.Value] = {}
        for param, given in zip(function.params, member.numbers, strict=True):
            if given is None:
                params.append(given := ir.Param(param.name, param.type))
            values[param] = given
        for place, own in zip(member.buffers, function.buffers, strict=True):
            shape = ir.substitute(own.shape, values)
            buffers.setdefault(place, ir.Buffer(own.name, shape, own.itemsize, own.unit))
        results = [ir.Var("result", result.type) for result in function.results]
        used = [buffers[place] for place in member.buffers]
        pieces.append(Piece(function, used, list(values.values()), results, position))
    gets, in_registers = tuple(map(ir.Get, results)), {buffers[place] for place in registers}
    body = [*splice(pieces, in_registers, fails_alone=True), *gets]
    stored = tuple(buffer for buffer in buffers.values() if buffer not in in_registers)
    made = ir.Function("fused", stored, (*params, *leaves), body, gets, len(pieces))
    return Variant(Specialised(simplify(made), (), ()))
