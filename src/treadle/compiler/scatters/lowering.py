"""Rewrites a function's special scatters for one device and one call's sizes, as it goes to a back end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from treadle import ir
from treadle.compiler.analysis.effects import Effects
from treadle.compiler.analysis.known import Known
from treadle.compiler.passes.simplify import simplify
from treadle.compiler.scatters.digits import FixedPoint, Parts
from treadle.compiler.scatters.methods import (
    ScatterMethod,
    choose_method,
    destinations_of,
    elements_of,
    is_sum,
)
from treadle.compiler.scatters.sums import Digits, depositing
from treadle.errors import Declined
from treadle.ir.counting import flat_index, product, unflatten
from treadle.target import Target


class Lowered(NamedTuple):
    function: ir.Function
    """After its own buffers it has the `views` of the zeroed memory, and then one for each of the `saved`."""
    views: int
    saved: tuple[ir.Buffer, ...]
    """The arrays of which it keeps a copy."""


class ScatterPlan(NamedTuple):
    methods: tuple[ScatterMethod | None, ...]
    """One for each of `special_loops`."""
    zeroed_bytes: int


def _is_extreme(statement: ir.Statement) -> bool:
    return (
        isinstance(statement, ir.Atomic) and statement.type.is_float and statement.operation in ("min", "max")
    )


def _is_ordered(loop: ir.Parallel) -> bool:
    return loop.is_ordered and bool(_stores_of(loop))


def special_loops(function: ir.Function) -> list[ir.Parallel]:
    loops = (each for each in ir.walk_all(function) if isinstance(each, ir.Parallel))
    return [x for x in loops if _is_ordered(x) or any(is_sum(y) or _is_extreme(y) for y in ir.walk(x.body))]


def plan_scatters(loops: Sequence[ir.Parallel], target: Target | None, known: Known) -> ScatterPlan:
    """Raises `Declined`."""
    if target is None:
        raise Declined("it has a scatter, which needs compute shaders")
    methods, sizes = list[ScatterMethod | None](), [0]
    for loop in loops:
        method, nbytes = choose_method(loop, target, known) if destinations_of(loop) else (None, 0)
        if _is_ordered(loop) and target.workgroups:
            nbytes = 4 * elements_of(_stores_of(loop)[-1].buffer, known)
        if nbytes > target.binding_bytes:
            raise Declined(
                f"its scatter needs {nbytes:,} bytes, and the device binds {target.binding_bytes:,}"
            )
        methods.append(method)
        sizes.append(nbytes)
    return ScatterPlan(tuple(methods), max(sizes))


def lower_scatters(function: ir.Function, methods: Sequence[ScatterMethod | None], target: Target) -> Lowered:
    lowerer = _ScatterLowerer(dict(zip(special_loops(function), methods, strict=True)), target)
    body, results = lowerer.block(function.body), lowerer.values(function.results)
    buffers = (*function.buffers, *lowerer.views.values(), *lowerer.copies.values())
    made = simplify(replace(function, buffers=buffers, body=body, results=results))
    return Lowered(made, len(lowerer.views), tuple(lowerer.copies))


def _stores_of(loop: ir.Parallel) -> list[ir.Store]:
    return [x for x in ir.walk(loop.body) if isinstance(x, ir.Store) and x.buffer.space == "storage"]


class _ScatterLowerer(ir.Rewriter):
    def __init__(self, methods: dict[ir.Parallel, ScatterMethod | None], target: Target) -> None:
        super().__init__()
        self._methods, self._target = methods, target
        self.views: dict[ir.ScalarType, ir.Buffer] = {}
        self.copies: dict[ir.Buffer, ir.Buffer] = {}
        self._callees: dict[ir.Function, tuple[ir.Function, tuple[ir.Buffer, ...]]] = {}

    def _zeroed(self, word: ir.ScalarType) -> ir.Buffer:
        if word not in self.views:
            first = next(iter(self.views.values()), None)
            self.views[word] = ir.Buffer("digits", (ir.ZERO,), word.size, word, alias_of=first)
        return self.views[word]

    def statement(self, statement: ir.Statement) -> None:
        if isinstance(statement, ir.SubroutineCall):
            callee, added = self._callee(statement.function)
            self.emit(self.copy(statement, function=callee, buffers=statement.buffers + added))
        elif isinstance(statement, ir.Atomic) and _is_extreme(statement):
            self.out += _extreme(self.rewritten(statement))
        elif isinstance(statement, ir.Parallel) and (method := self._methods.get(statement)):
            self._exact(self.rewritten(statement), method)
        elif isinstance(statement, ir.Parallel) and _is_ordered(statement) and self._target.workgroups:
            self._last_wins(replace(self.rewritten(statement), is_ordered=False))
        else:
            super().statement(statement)

    def _callee(self, function: ir.Function) -> tuple[ir.Function, tuple[ir.Buffer, ...]]:
        if function not in self._callees:
            made = self.function(function)
            used = Effects(made.body).accesses
            needed = [x for x in (*self.views.values(), *self.copies.values()) if x in used]
            added = tuple(dict.fromkeys([*(each.memory for each in needed), *needed]))
            self._callees[function] = (replace(made, buffers=made.buffers + added) if added else made), added
        return self._callees[function]

    def _exact(self, loop: ir.Parallel, method: ScatterMethod) -> None:
        turn, start, digits = ir.Slot("pass", ir.I32), ir.ZERO + method.spare_words, list[Digits]()
        for type in (ir.F32, ir.F64):
            if found := [each for each in destinations_of(loop) if each.type is type]:
                own = turn if method.passes > 1 else ir.ZERO
                digits.append(Digits(found, method, self._zeroed(method.word), start, own))
                start += digits[-1].size
        before = [statement for each in digits for statement in each.before(loop)]
        made = depositing(loop, digits, not self._target.workgroups)
        after = [statement for each in digits for statement in each.after(loop)]
        if method.passes == 1:
            self.out += [*before, made, *after]
            return
        # Every pass must see what the first one saw, so all but the last undo what the loop has changed.
        effects = Effects(made.body)
        changed = [
            buffer
            for buffer, accesses in effects.accesses.items()
            if buffer in effects.written and buffer.space == "storage" and buffer not in self.views.values()
            if not all(isinstance(each, ir.Store) for each in accesses)
        ]
        pairs = [(x, self.copies.setdefault(x, replace(x, alias_of=None, is_arena=False))) for x in changed]
        repeats = turn < method.passes - 1
        save = ir.If(repeats, [_copy(array, copy, loop) for array, copy in pairs])
        restore = ir.If(repeats, [_copy(copy, array, loop) for array, copy in pairs])
        results = {x: ir.Var(x.name, x.type) for each in loop.reductions for x in each.results}
        body = [save, *before, made, *(ir.Set(var, x) for x, var in results.items()), restore, *after]
        self.out += (ir.Set(var, ir.const(var.type, 0)) for var in results.values())
        self.emit(ir.For(turn, ir.ZERO, ir.const(ir.I32, method.passes), ir.ONE, body))
        self.mapping.update({x: self.emit(ir.Get(var)) for x, var in results.items()})

    def _last_wins(self, loop: ir.Parallel) -> None:
        """Each iteration claims its element, and then the one with the highest claim stores."""
        claims, claim = self._zeroed(ir.I32), flat_index(loop.counters, loop.extents) + 1
        *others, last = _stores_of(loop)
        place = (claims, (flat_index(last.indices, last.buffer.shape),), ir.ZERO, ir.I32)
        claiming = _Replacer({**{x: [] for x in others}, last: [ir.Atomic(*place, "max", (claim,))]})
        self.emit(ir.Cloner().clone(replace(loop, body=claiming.block(loop.body))))
        highest = ir.Load(*place)
        wins = ir.If(ir.op("eq", highest, claim), [*others, last, ir.Store(*place, ir.ZERO)])
        self.emit(
            replace(loop, body=_Replacer({**{x: [] for x in others}, last: [highest, wins]}).block(loop.body))
        )


class _Replacer(ir.Rewriter):
    def __init__(self, blocks: dict[ir.Store, ir.Block]) -> None:
        super().__init__()
        self._blocks = blocks

    def statement(self, statement: ir.Statement) -> None:
        if isinstance(statement, ir.Store) and statement in self._blocks:
            self.out += self._blocks[statement]
        else:
            super().statement(statement)


def _copy(source: ir.Buffer, target: ir.Buffer, loop: ir.Parallel) -> ir.Parallel:
    unit = source.unit or (ir.U8 if source.itemsize % 4 else ir.U32)
    element, part = ir.Slot("element", ir.I32), ir.Slot("part", ir.I32)
    place = tuple(unflatten(element, source.shape)), part * unit.size, unit
    move: ir.Block = [value := ir.Load(source, *place), ir.Store(target, *place, value)]
    body: ir.Block = [ir.For(part, ir.ZERO, ir.const(ir.I32, source.itemsize // unit.size), ir.ONE, move)]
    return ir.Parallel((element,), (product(source.shape),), body, span=loop.span, label=loop.label)


def _extreme(update: ir.Atomic) -> ir.Block:
    """A float `min` or `max` as one of integers, which order floats of one sign as they are or in reverse.

    A NaN takes the bits that no such update replaces. A NaN that was there before is never updated.
    """
    format, is_min = FixedPoint(update.type, 32), update.operation == "min"
    signed, place = (
        (ir.I32 if update.type is ir.F32 else ir.I64),
        (update.buffer, update.indices, update.offset),
    )
    load = ir.Load(*place, update.type)
    old, term = Parts(format, load), Parts(format, update.operands[0])
    bits = ir.select(term.is_nan, format.constant(-1 if is_min else format.minus_zero - 1), term.bits)

    def key(bits: ir.Value) -> ir.Value:
        return ir.select(bits >= format.minus_zero, ~bits, bits | format.minus_zero)

    wins = ~old.is_nan & (key(bits) < key(old.bits) if is_min else key(old.bits) < key(bits))
    as_negative = ir.Atomic(*place, format.word, "max" if is_min else "min", (bits,))
    as_positive = ir.Atomic(*place, signed, update.operation, (ir.bitcast(bits, signed),))
    return [load, ir.If(wins, [ir.If(bits >= format.minus_zero, [as_negative], [as_positive])])]
