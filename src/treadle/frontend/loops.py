"""Translates `for`, `while`, `break` and `continue`."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from typing import Any

from treadle import ir
from treadle.errors import Span
from treadle.frontend import assignments, calls, expressions, frames, source, statements
from treadle.frontend.arrays import aliasing, iterables
from treadle.frontend.builder import Builder
from treadle.frontend.frames import OpenLoop, Scope
from treadle.frontend.values import ArrayView, Generator, Selection, ViewLayout, class_of, is_number
from treadle.frontend.variables import UNKNOWN, LocalBinding
from treadle.ir.continues import without_continue

LoopNode = ast.For | ast.While
_LONGEST_UNROLLED = 32


def leave(loop: OpenLoop, span: Span) -> ir.Block:
    """Gives the statements that break out of a loop, and out of all its axes."""
    return [ir.Set(loop.stopped, ir.TRUE, span), ir.Break(span)] if loop.stopped else [ir.Break(span)]


def jump(b: Builder, node: ast.Break | ast.Continue) -> None:
    loop, is_break = b.frame.loops[-1], isinstance(node, ast.Break)
    b.out += leave(loop, b.span()) if is_break else [ir.Continue()]
    (loop.breaks if is_break else loop.continues).append(dict(b.frame.scope))
    b.frame.is_live = False


def _has_jump(body: Sequence[ast.stmt], kinds: tuple[type, ...]) -> bool:
    """Whether a loop's body has a jump of these kinds that belongs to it, and not to an inner loop."""
    return any(
        isinstance(node, kinds)
        or (isinstance(node, ast.If) and _has_jump(node.body, kinds))
        or (isinstance(node, (ast.If, ast.For, ast.While)) and _has_jump(node.orelse, kinds))
        for node in body
    )


def _holds_array(binding: LocalBinding) -> bool:
    is_known = binding.value is not UNKNOWN
    return isinstance(
        binding.value if is_known else binding.guess and binding.guess[1], (ArrayView, ViewLayout)
    )


def _repeat(b: Builder, node: LoopNode, axes: int, emit: Callable[[OpenLoop], list[Scope]]) -> None:
    """Handles the locals, jumps and `else` of any loop. `emit` makes the loop, and gives its final scopes."""
    frame, outer, out, returns = b.frame, b.frame.scope, b.out, len(b.frame.returns)
    written = source.writes([node.target if isinstance(node, ast.For) else node.test, *node.body])
    changed = [name for name in written.mutated if frames.changes_in_place(outer.get(name))]
    region = aliasing.ControlRegion(b.clock)
    first_binding = len(b.bindings)
    heads = {
        name: LocalBinding(b, name, UNKNOWN, [outer.get(name)], region)
        for name in (*written.assigned, *changed)
        if not (
            name in outer and _holds_array(outer[name]) and written.assigned[name] == written.augmented[name]
        )
    }
    breaks = _has_jump(node.body, (ast.Break,))
    # A generator returns at a `yield` if the loop that takes its items ends.
    exits = (x for x in source.own_nodes(node.body) if isinstance(x, (ast.Return, ast.Yield, ast.YieldFrom)))
    leaves_axes = axes > 1 and (breaks or any(exits))
    own = {name: times for name, times in written.assigned.items() if name not in outer}
    loop = OpenLoop(heads, own, ir.Var("break", ir.BOOL) if leaves_axes or (breaks and node.orelse) else None)
    start = len(out)
    if loop.stopped:
        b.emit(ir.Set(loop.stopped, ir.FALSE))
    frame.scope = outer | heads
    frame.loops.append(loop)
    with aliasing.inside(b, region):
        ends = emit(loop)
    frame.loops.pop()
    b.out, b.node = out, node
    for name, head in heads.items():
        head.sources += [scope.get(name) for scope in loop.continues]
    for binding in b.bindings[first_binding:]:
        binding.update_guess()
    if len(frame.returns) > returns and (ends or loop.breaks):
        statements.skip_if_returned(b)
    elif len(frame.returns) > returns and frame.loops:
        b.out += leave(frame.loops[-1], frame.returns[-1][1])

    def resume(scopes: list[Scope], rest: Sequence[ast.stmt] = ()) -> None:
        b.node = node
        frame.scope, frame.is_live = frames.merge(b, scopes, outer), bool(scopes)
        statements.block(b, rest)

    if node.orelse and loop.stopped and loop.breaks and ends:
        stopped = b.emit(ir.Get(loop.stopped, b.span()))
        frame.scope = outer
        statements.branch(b, ~stopped, lambda: resume(ends, node.orelse), lambda: resume(loop.breaks))
    else:
        resume(ends + loop.breaks, node.orelse if ends else ())
    if frame.loops or frame.caller:
        out[start:start] = frames.cleared(b, outer, {*written.assigned, frames.RESULT})


def _body(b: Builder, loop: OpenLoop, body: Sequence[ast.stmt]) -> None:
    statements.block(b, body)
    if b.frame.is_live:
        loop.continues.append(b.frame.scope)


def while_loop(b: Builder, node: ast.While) -> None:
    def emit(loop: OpenLoop) -> list[Scope]:
        counter = ir.Var("trips", ir.U32) if b.inferred.prints else None
        b.out += [ir.Set(counter, ir.const(ir.U32, 0))] if counter else []
        b.out = b.emit(ir.Loop([], b.frame.loop_mode("range"), b.span())).body
        if counter:
            b.aliasing.regions[-1].trips = (b.emit(ir.Get(counter)),)
            b.emit(ir.Set(counter, b.aliasing.regions[-1].trips[0] + 1))
        holds = expressions.condition(b, node.test)
        ends = [] if holds is ir.TRUE else [dict(b.frame.scope)]
        if ends:
            b.emit(ir.If(~holds, [ir.Break(b.span())]))
        if holds is not ir.FALSE:
            _body(b, loop, node.body)
        return ends

    _repeat(b, node, 1, emit)


def _unrolls(b: Builder, node: ast.For, items: tuple[object, ...]) -> bool:
    """Whether to repeat the body for each item, which lets the items be functions or differ in type."""
    is_table = len(items) > _LONGEST_UNROLLED and all(map(is_number, items))
    if is_table and not b.frame.is_library and any(frame.loops for frame in b.frame.callers()):
        return False
    return not (items and _has_jump(node.body, (ast.Break, ast.Continue)))


def _over_generator(b: Builder, node: ast.For, generator: Generator) -> None:
    """The generator's code is inlined, with a copy of the loop's body at each `yield`."""
    frame, outer = b.frame, b.frame.scope
    loops = (each for each in b.aliasing.regions if each.branch is None)
    if generator.is_used or not all(each in generator.regions for each in loops):
        raise b.error(
            "this generator may have been used already, and would then give nothing",
            "Call its function, or write its expression, at each place that takes its items.",
            node.iter,
        )
    generator.is_used = True

    def emit(loop: OpenLoop) -> list[Scope]:
        # Only the copies of the body are inside this loop, and not the generator's own code.
        at_head, (*around, region) = frame.scope, b.aliasing.regions
        b.aliasing.regions = tuple(around)

        def consume(item: Any) -> None:
            producer, out, body = b.frame, b.out, ir.Block()
            yielding, b.frame, b.out, b.node = b.node, frame, body, node
            frame.scope, frame.is_live = dict(at_head), True
            try:
                with aliasing.inside(b, region):
                    assignments.assign(b, node.target, item)
                    _body(b, loop, node.body)
            finally:
                frame.scope, b.frame, b.out, b.node = at_head, producer, out, yielding
            # No IR loop belongs to this `for`, so its jumps only skip the rest of this copy.
            stops = any(ir.jumps(body, ir.Break))
            out += without_continue(_breaks_as_continues(body))
            if stops:
                assert loop.stopped
                stopped = b.emit(ir.Get(loop.stopped, b.span()))
                statements.branch(b, stopped, lambda: statements.finish(b, None), lambda: None)

        generator.frame.consumer = consume
        calls.run(b, generator.frame, generator.arguments)
        frame.is_live = True
        return [*loop.continues, outer]

    _repeat(b, node, 2, emit)


def _breaks_as_continues(block: ir.Block) -> ir.Block:
    for at, statement in enumerate(block):
        if isinstance(statement, ir.Break):
            block[at] = ir.Continue()
        elif isinstance(statement, ir.If):
            for arm in ir.blocks(statement):
                _breaks_as_continues(arm)
    return block


def for_loop(b: Builder, node: ast.For) -> None:
    items = iterables.members(b, expressions.reference(b, node.iter))
    if (cls := class_of(items)) and calls.defines(cls, "__iter__"):
        items = calls.call(b, iter, [items], {})
    if isinstance(items, Generator):
        _over_generator(b, node, items)
        return
    items = items.load(b) if isinstance(items, Selection) else items
    if isinstance(items, tuple) and _unrolls(b, node, items):
        for item in items:
            if b.frame.is_live:
                assignments.assign(b, node.target, item)
                statements.block(b, node.body)
        statements.block(b, node.orelse)
        return
    b.node = node.iter
    over = iterables.iteration(b, items)
    b.node, outer = node, b.frame.scope

    def emit(loop: OpenLoop) -> list[Scope]:
        span, made = b.span(), list[ir.For]()
        names = node.target.elts if isinstance(node.target, ast.Tuple) else [node.target]
        mode = b.frame.loop_mode(over.mode)
        for position, axis in enumerate(over.axes):
            if made and loop.stopped:
                b.emit(ir.If(b.emit(ir.Get(loop.stopped, span)), [ir.Break(span)]))
            name = getattr(names[position], "id", "index") if position < len(names) else "index"
            made.append(b.emit(ir.For(ir.Slot(name, axis.start.type), *axis.bounds, [], mode, span, "axis")))
            b.sizes.confine(made[-1].index, *axis.bounds)
            b.out = made[-1].body
        if b.inferred.prints:
            b.aliasing.regions[-1].trips = tuple(ir.op("abs", each.index - each.start) for each in made)
        assignments.assign(b, node.target, over.item_at([each.index for each in made]))
        _body(b, loop, node.body)
        last = made[-1].body[-1] if made[-1].body else None
        only = node.body[0] if len(node.body) == 1 else None
        is_nest = isinstance(only, ast.For) and isinstance(last, ir.For) and last.span == b.span(only)
        made[-1].nest = "syntax" if is_nest and not b.frame.is_array_library else "none"
        if all(axis.never_empty for axis in over.axes):
            return list(loop.continues)
        is_fixed = all(bound.static for axis in over.axes for bound in axis.bounds) and len(b.frame.loops) > 1
        skipped = frames.without(b.frame, outer, [node.target, *node.body]) if is_fixed else outer
        return [*loop.continues, skipped]

    _repeat(b, node, len(over.axes), emit)
