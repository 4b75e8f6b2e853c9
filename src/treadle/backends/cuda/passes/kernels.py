"""The code of one invocation of a kernel that runs one stage."""

from __future__ import annotations

from collections.abc import Callable

from treadle import ir
from treadle.backends.cuda.code import FIRST_TRIPS, TICKETS
from treadle.backends.cuda.passes.planning import LoopTest
from treadle.backends.cuda.passes.primitives import (
    COUNTERS,
    GROUP_COUNT,
    GROUP_ID,
    IS_FIRST_INVOCATION,
    Acquiring,
    Releasing,
    SetCondition,
    counter,
)
from treadle.backends.gpu import memory, words
from treadle.backends.gpu.failures import Reporter
from treadle.backends.gpu.folding import group_number
from treadle.backends.gpu.geometry import Geometry
from treadle.backends.gpu.invocations import invocation_code
from treadle.backends.gpu.stages import Stage, StagedFunction
from treadle.backends.gpu.workgroups import EntryGeometry, entry_code
from treadle.compiler.analysis.effects import Effects
from treadle.compiler.passes.numbering import numbered
from treadle.ir.counting import product


def loop_code(
    stages: StagedFunction,
    stage: Stage,
    geometry: Geometry | EntryGeometry,
    faults: Reporter,
    views: words.Views,
    *,
    strides: bool,
) -> ir.Block:
    """If it `strides`, the kernel may be launched with any number of workgroups in one row."""
    assert stage.loop
    loop = numbered(stage.gated_loop if isinstance(geometry, Geometry) else stage.loop)

    def one_tile(number: ir.Value) -> ir.Block:
        if isinstance(geometry, Geometry):
            return invocation_code(loop, geometry, views, number)
        assert isinstance(loop, ir.Workgroups)
        return entry_code(loop, geometry, number, faults)

    if isinstance(geometry, Geometry):
        tiles, condition = geometry.tiles(loop.extents), ir.TRUE
    else:
        tiles, condition = product(loop.extents[:3]), stage.condition
    code = _tile_after_tile(tiles, one_tile) if strides else one_tile(group_number(geometry))
    return stages.fetch([ir.If(condition, code)])


def _tile_after_tile(tiles: ir.Value, one_tile: Callable[[ir.Value], ir.Block]) -> ir.Block:
    current = ir.Var("tile", ir.I32)
    tile = ir.Get(current)
    body = one_tile(tile)
    following = tile + GROUP_COUNT
    body += [ir.Set(current, following), ir.If(_is_past(following, tiles), [ir.Break()])]
    if any(buffer.space == "shared" for buffer in Effects(body).accesses):
        body.append(ir.Barrier())
    return [ir.If(~_is_past(GROUP_ID, tiles), [ir.Set(current, GROUP_ID), ir.Loop([tile, *body])])]


def _is_past(tile: ir.Value, tiles: ir.Value) -> ir.Value:
    return ir.cast(tile, ir.U32) >= ir.cast(tiles, ir.U32)


def in_last_workgroup(code: ir.Block) -> ir.Block:
    """Returns code that runs `code` in the workgroup that gets there last, and so sees what all have done."""
    groups = ir.cast(product(ir.builtin("group_count", axis) for axis in range(2)), ir.U32)
    shared, is_last = words.shared_array("is_last", 1), ir.Var("is_last", ir.BOOL)
    ticket = counter(Releasing, TICKETS, words.word(1))
    ends = ir.op("eq", ticket, groups - 1)
    reset: ir.Block = [counter(Acquiring, TICKETS, words.word(0))]
    draw = [ticket, ir.If(ends, reset), words.store(shared, ir.ZERO, ir.cast(ends, ir.U32))]
    told, read = words.load(shared, ir.ZERO), ir.Get(is_last)
    several = [ir.If(IS_FIRST_INVOCATION, draw), ir.Barrier(), told, ir.Set(is_last, ir.op("ne", told, 0))]
    return [ir.Barrier(), ir.If(groups > 1, several, [ir.Set(is_last, ir.TRUE)]), read, ir.If(read, code)]


def test_code(test: LoopTest, handle: ir.Value) -> ir.Block:
    """Counts a graph's loop's trips, and says whether it makes another."""
    code: ir.Block = []
    place, trips = ir.const(ir.I32, FIRST_TRIPS + test.depth), words.word(0)
    if not test.is_first:
        code.append(before := words.load(COUNTERS, place))
        trips = before + 1
    goes_on = trips < test.trips
    if test.running is not None:
        goes_on &= memory.load_scalar(code, ir.const(ir.I32, test.running), ir.BOOL)
    return [*code, words.store(COUNTERS, place, trips), SetCondition(handle, goes_on)]
