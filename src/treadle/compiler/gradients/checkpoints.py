"""Cuts a long loop into segments. Only the state at the start of each is saved, and it is then run again."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

from treadle import ir
from treadle.compiler.gradients.logs import CAPACITY_SITE
from treadle.compiler.gradients.pieces import UNBOUNDED
from treadle.compiler.gradients.rebinding import mapped
from treadle.graph.nodes import Call, Held, LoopNode, Node
from treadle.graph.routines import Routine

_SHORT = 16
"""A loop with no more iterations than this saves what it needs of all of them."""


def is_unbounded(loop: LoopNode) -> bool:
    return loop.most > UNBOUNDED and loop.condition is not ir.TRUE


@functools.cache
def _has_ended() -> Routine:
    goes_on = ir.Param("goes on", ir.BOOL)
    return Routine.of(
        ir.Function("gradient", (), (goes_on,), [ir.Check(~goes_on, CAPACITY_SITE)]), is_scalar=True
    )


def _interval(most: int) -> int:
    """About the root, and if it can be a divisor, so that no segment needs a test."""
    root = math.isqrt(most - 1) + 1
    divisors = [each for each in range(-(-2 * root // 3), 3 * root // 2 + 1) if most % each == 0]
    return min(divisors, key=lambda each: each + most // each, default=root)


def in_segments(loop: LoopNode, capacity: int) -> list[Node]:
    """A loop with no useful bound gets `capacity` iterations, and fails if it wants more."""
    most, after = loop.most, list[Node]()
    if is_unbounded(loop):
        most = capacity
        after.append(
            Call.of(
                _has_ended(), [], [*ir.substitute([loop.condition], {loop.counter: ir.const(ir.I32, most)})]
            )
        )
    length = loop.checkpoint or (_interval(most) if most > _SHORT else most)
    if length >= most:
        return [replace(loop, most=most), *after]
    segment, step = Held("segment", ir.I32), Held("step", ir.I32)
    iteration, first = segment * length + step, segment * length
    rewriter = ir.Rewriter({loop.counter: iteration})
    goes_on = rewriter.value(loop.condition) & (iteration < most if most % length else ir.TRUE)
    inner = replace(
        loop, most=length, counter=step, condition=goes_on, body=mapped(loop.body, {}, rewriter.value)
    )
    (starts,) = ir.substitute([loop.condition], {loop.counter: first})
    return [replace(loop, most=-(-most // length), counter=segment, condition=starts, body=[inner]), *after]
