"""A parallel loop as the code of one invocation."""

from __future__ import annotations

from treadle import ir
from treadle.backends.gpu.blocks import block_code
from treadle.backends.gpu.collecting import collect
from treadle.backends.gpu.geometry import Geometry
from treadle.backends.gpu.registers import HeldElements, IterationCopier
from treadle.backends.gpu.teams import team_code
from treadle.backends.gpu.trees import Tree
from treadle.backends.gpu.words import Views
from treadle.compiler.analysis.effects import Effects
from treadle.ir.counting import product, unflatten

_LOCAL_ID = ir.cast(ir.builtin("local_id"), ir.U32)


def invocation_code(loop: ir.Parallel, geometry: Geometry, views: Views, number: ir.Value) -> ir.Block:
    """`number` says which tile (or band of rows) the workgroup takes, and may lie past the last one."""
    if geometry.layout == "team":
        return team_code(loop, geometry.workgroup, geometry.lanes, number)
    if geometry.blocking:
        return block_code(loop, geometry.blocking, number)
    rounds, group = geometry.rounds, ir.cast(number, ir.U32)
    if rounds == 1:
        code = _one_round(loop, geometry, views, group)
    else:
        turn = ir.Slot("round", ir.I32)
        part = geometry._replace(items=geometry.items // rounds)
        body = _one_round(loop, part, views, group * rounds + ir.cast(turn, ir.U32))
        code = [ir.For(turn, ir.ZERO, ir.const(ir.I32, rounds), ir.ONE, body)]
    return collect(code, geometry.collected, geometry.workgroup) if geometry.collected else code


def _one_round(loop: ir.Parallel, geometry: Geometry, views: Views, group: ir.Value) -> ir.Block:
    extents, size, items = loop.extents, geometry.workgroup, geometry.items
    if geometry.layout == "neighbours":
        return _neighbours(loop, geometry, views, group)
    if geometry.layout == "strided":
        return _spaced(loop, group * (size * items) + _LOCAL_ID, size, items, [])
    column = ir.builtin("global_id")
    return [ir.If(column < extents[-1], _spaced(loop, group * items, 1, items, [column]))]


def _spaced(loop: ir.Parallel, first: ir.Value, spacing: int, items: int, fixed: list[ir.Value]) -> ir.Block:
    """Runs `items` iterations that lie `spacing` apart along all axes but the last few, which are `fixed`.

    Away from the end they stand in a row with no branch between, so that their loads overlap.
    """
    extents = loop.extents[: len(loop.extents) - len(fixed)]

    def iteration(item: ir.Value | int) -> ir.Block:
        counters = unflatten(ir.cast(first, ir.I32) + item * spacing, extents) + fixed
        return IterationCopier(dict(zip(loop.counters, counters, strict=True)), {}, 0).block(loop.body)

    limit = ir.cast(product(extents), ir.U32)
    whole = [statement for item in range(items) for statement in iteration(item)]
    rest: ir.Block = []
    if items > 1:
        item = ir.Slot("item", ir.I32)
        guarded = ir.If(first + ir.cast(item, ir.U32) * spacing < limit, iteration(item))
        rest.append(ir.For(item, ir.ZERO, ir.const(ir.I32, items - 1), ir.ONE, [guarded]))
    return [ir.If(first + (items - 1) * spacing < limit, whole, rest)]


def _neighbours(loop: ir.Parallel, geometry: Geometry, views: Views, group: ir.Value) -> ir.Block:
    count = ir.cast(product(loop.extents), ir.U32)
    first = (group * geometry.workgroup + _LOCAL_ID) * geometry.items
    used = Effects(loop.body).accesses
    held = {x: HeldElements(x, loop, geometry.items, first, count) for x in used if x in geometry.held}
    views.update({each.view: buffer for buffer, each in held.items()})
    tree = Tree(loop.reductions, geometry.lanes)

    code = [statement for each in held.values() for statement in each.fill()]
    kept = [[ir.Var("leaf", var.type) for var in tree.partials] for _ in range(geometry.items)]
    code += (ir.Set(var, x) for leaf in kept for var, x in zip(leaf, tree.identity, strict=True))
    bodies = []
    for item, leaf in enumerate(kept):
        counters = unflatten(ir.cast(first, ir.I32) + item, loop.extents)
        body = IterationCopier(dict(zip(loop.counters, counters, strict=True)), held, item).block(loop.body)
        gets = list(map(ir.Get, tree.partials))
        bodies.append([*map(ir.Set, tree.partials, tree.identity), *body, *gets, *map(ir.Set, leaf, gets)])
    if _is_multiple(count, geometry.items):
        # With no branch between the iterations, their loads overlap.
        code.append(ir.If(first < count, [statement for body in bodies for statement in body]))
    else:
        code += (ir.If(first + item < count, body) for item, body in enumerate(bodies))
    leaves = [tuple(map(ir.Get, leaf)) for leaf in kept]
    code += (get for leaf in leaves for get in leaf)
    code += (statement for each in held.values() for statement in each.write_back())
    if loop.reductions:
        tile = ir.cast(group, ir.I32)
        exists = tile < geometry.tiles(loop.extents)
        code += tree.across_workgroup(
            tree.fold(leaves),
            geometry.workgroup,
            lambda root: [ir.If(exists, tree.leave_partial(tile, root))],
        )
    return code


def _is_multiple(count: ir.Value, items: int) -> bool:
    """Whether a loop's size shows it. That of a loop under a condition is a choice between it and 0."""
    if ir.is_op(count, "select"):
        return all(_is_multiple(each, items) for each in count.args[1:])
    if ir.is_op(count, "mul") or ir.is_op(count, "cast"):
        return any(_is_multiple(each, items) for each in count.args)
    return (number := ir.number_of(count)) is not None and number % items == 0
