"""Tells a back end which of a function's buffers are strided. No proof depends on that, so it comes last."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from treadle import ir


def with_strides(function: ir.Function, strides: Sequence[ir.Strides | None]) -> ir.Function:
    """`strides` has an entry for each buffer. Subroutines see them only once they are inlined."""
    made: dict[ir.Buffer, ir.Buffer] = {}
    changed = [(buffer, each) for buffer, each in zip(function.buffers, strides, strict=True) if each]
    for buffer, each in sorted(changed, key=lambda pair: pair[0].alias_of is not None):
        made[buffer] = replace(buffer, strides=each, alias_of=made.get(buffer.memory, buffer.alias_of))
    buffers = tuple(made.get(buffer, buffer) for buffer in function.buffers)
    return replace(function, buffers=buffers, body=ir.BufferRenamer(made).block(function.body))
