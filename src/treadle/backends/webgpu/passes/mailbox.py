"""Ends a short reduction in the dispatch that makes it, in whichever workgroup finishes last.

WGSL orders nothing between workgroups but the accesses to one atomic word. So a partial result is posted in
words that each have 16 of its bits and a flag. The last workgroup takes them, which clears them, until it has
seen every flag. It never waits for a workgroup to run, since each draws its ticket after it has posted.
"""

from __future__ import annotations

import functools

from treadle import ir
from treadle.backends.gpu import memory, words
from treadle.backends.gpu.geometry import Geometry, tree_bytes
from treadle.backends.gpu.stages import Stage, StagedFunction
from treadle.backends.gpu.trees import Node, Tree
from treadle.backends.shaders.addressing import MAILBOX, VERDICT
from treadle.backends.webgpu.code import MAILBOX_WORDS
from treadle.compiler.analysis.effects import Effects
from treadle.target import Target

_FLAG, _HALF = 0x10000, 0xFFFF
_TICKETS = ir.const(ir.I32, MAILBOX_WORDS - 1)
_LOCAL_ID = ir.builtin("local_id")


def can_mail(stage: Stage, geometry: Geometry, tiles: int, then: ir.Block, target: Target) -> bool:
    """Whether the stage's reductions fit, and `then` needs nothing else that its loop has done."""
    assert stage.loop
    inside, width = Effects(stage.loop.body), Tree(stage.loop.reductions).width
    if inside.can_fail or not inside.written.isdisjoint(memory.OWN_VIEWS):
        return False
    if any(each.space == "storage" and each not in memory.OWN_VIEWS for each in Effects(then).accesses):
        return False
    # The finish has a tree of its own in shared memory.
    if geometry.collected or 2 * tree_bytes(stage.loop, geometry.workgroup) + 128 > target.shared_bytes:
        return False
    return 8 * width * geometry.workgroup < MAILBOX_WORDS and tiles <= 4 * geometry.workgroup


def with_finish(
    stages: StagedFunction, stage: Stage, geometry: Geometry, loop: ir.Block, then: ir.Block
) -> ir.Block:
    """Adds to an invocation's `loop` the code that ends its reductions and runs `then` once."""
    assert stage.loop
    last = ir.cast(geometry.tiles(stage.loop.extents) - 1, ir.U32)
    ticket, is_last = words.atomic(MAILBOX, _TICKETS, "add", words.word(1)), words.load(VERDICT, ir.ZERO)
    draw: ir.Block = [ticket, words.store(VERDICT, ir.ZERO, ir.cast(ir.op("eq", ticket, last), ir.U32))]
    reset = words.atomic(MAILBOX, _TICKETS, "exchange", words.word(0))
    finish = stages.after_reductions(stage, geometry, [reset, *then], _taken)
    return [
        *_Poster().block(loop),
        # The loop's loads of scalars must be over before `then` may store any.
        ir.Barrier(storage=True),
        ir.If(ir.op("eq", _LOCAL_ID, 0), draw),
        ir.Barrier(),
        is_last,
        ir.If(ir.op("ne", is_last, 0), finish),
    ]


class _Poster(ir.Rewriter):
    def statement(self, statement: ir.Statement) -> None:
        if not isinstance(statement, ir.Store) or statement.buffer is not memory.PARTIALS:
            super().statement(statement)
            return
        index, word = self.values((*statement.indices, statement.value))
        for at, half in enumerate((word & _HALF, word >> 16)):
            self.emit(words.atomic(MAILBOX, index * 2 + at, "exchange", half | _FLAG))


def _taken(tree: Tree, code: ir.Block, tiles: ir.Value, size: int) -> Node:
    """Each invocation folds the partials of four tiles."""
    first, halves = _LOCAL_ID * 4, [ir.Var("half", ir.U32) for _ in range(8 * tree.width)]
    found = [
        words.atomic(MAILBOX, first * (2 * tree.width) + at, "exchange", words.word(0))
        for at in range(len(halves))
    ]
    before, after = list(map(ir.Get, halves)), list(map(ir.Get, halves))
    held = [old | new for old, new in zip(before, found, strict=True)]
    arrivals = (ir.op("ne", half, 0) | (first + at // 2 % 4 >= tiles) for at, half in enumerate(held))
    is_whole = functools.reduce(ir.Value.__and__, arrivals)
    take = [*found, *before, *map(ir.Set, halves, held), ir.If(is_whole, [ir.Break()])]
    code += [*(ir.Set(half, words.word(0)) for half in halves), ir.If(first < tiles, [ir.Loop(take)]), *after]
    joined = [low & _HALF | high << 16 for low, high in zip(after[::2], after[1::2], strict=True)]
    return tree.fold(tree.four_nodes([joined[at : at + 4] for at in range(0, len(joined), 4)], first, tiles))
