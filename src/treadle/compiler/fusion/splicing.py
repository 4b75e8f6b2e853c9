"""Makes one function of a fused group, whose calls share a parallel loop. Sizes stay parameters."""

from __future__ import annotations

import functools
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from treadle import ir
from treadle.compiler.passes.subroutines import inlined


class SplicedCall(NamedTuple):
    function: ir.Function
    """A kernel's specialised function."""
    places: tuple[int, ...]
    """For each of its buffers, the number of that array among the group's, in order of first use."""
    numbers: tuple[ir.Value | None, ...]
    """For each of its parameters, arithmetic that the group does itself, or None if the group is given it."""
    site_offset: int = 0


@functools.lru_cache(maxsize=1024)
def splice(
    calls: tuple[SplicedCall, ...], registers: frozenset[int], leaves: tuple[ir.Param, ...], fail_alone: bool
) -> ir.Function:
    """The function takes the arrays that are not in `registers`, the given numbers, and then the `leaves`.

    It gives the last call's results. A failure ends the whole function, unless the calls `fail_alone`.
    """
    params: list[ir.Param] = []
    buffers: dict[int, ir.Buffer] = {}
    blocks = []
    for position, (function, places, numbers, site_offset) in enumerate(calls):
        values: dict[ir.Value, ir.Value] = {}
        for param, given in zip(function.params, numbers, strict=True):
            if given is None:
                params.append(given := ir.Param(param.name, param.type))
            values[param] = given
        for place, own in zip(places, function.buffers, strict=True):
            buffers.setdefault(place, replace(own, shape=ir.substitute(own.shape, values)))
        used = tuple(buffers[place] for place in places)
        call = ir.SubroutineCall(function, used, tuple(values.values()), site_offset=site_offset)
        block, results = inlined(call, position if fail_alone else 0)
        blocks.append(block)
    shared: ir.Block = []
    if len(blocks) > 1 or registers:
        shared, block = _merged(blocks, {buffers[place] for place in registers})
    stored = tuple(buffer for place, buffer in buffers.items() if place not in registers)
    if not fail_alone:
        return ir.Function("fused", stored, (*params, *leaves), *ir.attempted(shared + block, results))
    # The shared loop stands outside every attempt, so that the other calls finish if one of them fails.
    block, results = ir.attempted(block, results, len(calls) - 1)
    return ir.Function("fused", stored, (*params, *leaves), shared + block, results, len(calls))


def _merged(blocks: list[ir.Block], registers: Collection[ir.Buffer]) -> tuple[ir.Block, ir.Block]:
    """Returns all that comes before the blocks' loops and then those as one, and what follows the last."""
    prologue: ir.Block = []
    loops: list[ir.Parallel] = []
    for block in blocks:
        at, loop = next((at, each) for at, each in enumerate(block) if isinstance(each, ir.Parallel))
        prologue += block[:at]
        loops.append(loop)
    counters = loops[0].counters
    same: dict[ir.Value, ir.Value] = {
        own: shared for each in loops for own, shared in zip(each.counters, counters, strict=True)
    }
    merger = ir.Promoter(registers, same)
    body = merger.block([statement for each in loops for statement in each.body])
    zeros = [ir.Set(var, ir.const(var.type, 0)) for var in merger.variables.values()]
    merged = replace(loop, counters=counters, extents=loops[0].extents, body=[*zeros, *body])
    return [*prologue, merged], block[at + 1 :]
