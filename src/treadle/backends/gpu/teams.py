"""Gives each iteration a whole workgroup, which shares out the long array reductions inside it.

With one invocation for each, a few sums of long rows would leave nearly all of a device idle. Here every
invocation runs the iteration, but folds only a run of the terms. The runs' length is a power of two, so the
fold is still in tree order.
"""

from __future__ import annotations

from typing import NamedTuple

from treadle import ir
from treadle.backends.gpu.trees import Tree
from treadle.compiler.analysis.effects import Effects
from treadle.compiler.analysis.folds import FoldFinder
from treadle.compiler.analysis.liveness import Liveness
from treadle.compiler.passes.reductions import reduction_of
from treadle.compiler.passes.trees import box_of, size_of
from treadle.ir.counting import ceil_div, product, unflatten

_LOCAL_ID = ir.builtin("local_id")


class SharedFold(NamedTuple):
    box: list[ir.For]
    reductions: list[ir.Reduction]

    @property
    def size(self) -> ir.Value:
        return size_of(self.box)


def shared_folds(loop: ir.Parallel) -> dict[ir.Statement, SharedFold]:
    """Returns the loops that a workgroup can share: those that come before anything is stored."""
    body = loop.body
    if loop.reductions or not any(map(_is_array_statement, body)):
        return {}
    liveness, found = Liveness(body), dict[ir.Statement, SharedFold]()
    for statement in body:
        effects = Effects([statement])
        if effects.can_fail or any(each.space != "local" for each in effects.written):
            break
        if not (
            isinstance(statement, ir.For) and _is_array_statement(statement) and (box := box_of(statement))
        ):
            continue
        live = liveness.at_head[statement]
        carried = [var for var in effects.assigned if var in live]
        folds = FoldFinder(statement.body, effects, carried).folds()
        is_plain = not any(fold.guarded or fold.keeps == "either" for fold in folds)
        if (
            folds
            and is_plain
            and {x for fold in folds for x in fold.vars} == {*carried, *effects.written & live}
        ):
            found[statement] = SharedFold(box, [reduction_of(fold, ()) for fold in folds])
    return found


def _is_array_statement(statement: ir.Statement) -> bool:
    return isinstance(statement, ir.For) and statement.mode in ("array", "tree")


def team_code(loop: ir.Parallel, size: int, lanes: int, number: ir.Value) -> ir.Block:
    """Returns the code with which a workgroup of this size runs the iteration of this number."""
    folds = shared_folds(loop)
    end = max((at + 1 for at, each in enumerate(loop.body) if each in folds), default=0)
    code: ir.Block = []
    for statement in loop.body[:end]:
        code += _together(folds[statement], size, lanes) if statement in folds else [statement]
    code.append(ir.If(ir.op("eq", _LOCAL_ID, 0), loop.body[end:]))
    counters = dict[ir.Value, ir.Value](zip(loop.counters, unflatten(number, loop.extents), strict=True))
    exists = ir.cast(number, ir.U32) < ir.cast(product(loop.extents), ir.U32)
    return [ir.If(exists, ir.Cloner(counters).block(code))]


def _together(fold: SharedFold, size: int, lanes: int) -> ir.Block:
    tree, count = Tree(fold.reductions, lanes), fold.size
    run = ir.ONE << ir.op("sub", 32, ir.op("clz", ir.op("max", ceil_div(count, size), 1) - 1))
    term, first = ir.Slot("term", ir.I32), _LOCAL_ID * run
    position = unflatten(first + term, [axis.stop for axis in fold.box])
    body = ir.Cloner({axis.index: x for axis, x in zip(fold.box, position, strict=True)}).block(
        fold.box[-1].body
    )
    own = ir.For(term, ir.ZERO, ir.op("min", count - first, run), ir.ONE, body, fold.box[0].mode)
    before, after = (tuple(map(ir.Get, tree.partials)) for _ in range(2))
    code: ir.Block = [*before, *map(ir.Set, tree.partials, tree.identity), own, *after]
    root = tree.to_whole_workgroup(code, after, size)
    return [*code, *map(ir.Set, tree.partials, tree.merge(before, root))]
