"""Makes a piece's backward routine, from the cotangents of what it wrote to those of what it read."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from treadle import ir
from treadle.compiler.analysis.effects import Effects
from treadle.compiler.analysis.folds import Fold, identity
from treadle.compiler.analysis.known import Known
from treadle.compiler.gradients.activity import Bits, between, flows_in, memory_of
from treadle.compiler.gradients.dead_code import order_in, tidied, without_dead_code
from treadle.compiler.gradients.emitting import accumulate, read
from treadle.compiler.gradients.folds import FoldReversal, fold_reversal
from treadle.compiler.gradients.logs import CAPACITY_SITE, UndoLog, log_size, most_stores
from treadle.compiler.gradients.pieces import Piece
from treadle.compiler.gradients.preparation import Preparer
from treadle.compiler.gradients.replays import Replayer, Replaying
from treadle.compiler.gradients.shadows import Claimer, Gathering, Shadows, add_at, is_owned, zeroed
from treadle.compiler.gradients.stencils import Stencil, stencil_of
from treadle.compiler.gradients.sweeps import Cotangents, ShadowMemory, Sweeper, pull_back, refusal
from treadle.compiler.gradients.tapes import nest
from treadle.graph.routines import Routine
from treadle.ir.continues import without_continue
from treadle.ir.counting import flat_index, trip_count
from treadle.ir.derivatives import nothing
from treadle.symbolic import hint


class Adjoint(NamedTuple):
    """Its routine takes the piece's buffers as they were before it, and then those below, in this order."""

    routine: Routine
    """After the piece's parameters it takes each result's cotangent, and it gives each parameter's."""
    shadows: tuple[int, ...]
    """The positions of the buffers whose cotangents it takes and changes."""
    increments: tuple[int, ...]
    """For these it takes zeros too, and leaves there what is still to be added to their cotangents."""
    scratch: tuple[ir.Buffer, ...]
    is_guessed: bool
    """Whether it fails with a `CapacityError` if a loop runs for long."""


@functools.lru_cache(maxsize=1024)
def adjoint_of(piece: Piece, active: tuple[bool, ...], capacity: int) -> Adjoint:
    """`active` has an entry for each of a call's operands, in the order of `activity.operands_of`."""
    if piece.top and (made := _AdjointBuilder(piece, active, capacity, is_parallel=True).adjoint()):
        return made
    made = _AdjointBuilder(piece, active, capacity, is_parallel=False).adjoint()
    assert made
    return made


class _AdjointBuilder:
    def __init__(self, piece: Piece, flags: tuple[bool, ...], capacity: int, *, is_parallel: bool) -> None:
        self._piece, self._capacity = piece, capacity
        preparer = Preparer(piece, is_parallel=is_parallel)
        self._signature, self._whole, self._results = preparer.prepared()
        self._trips = preparer.trips
        buffers, params = self._signature.buffers, self._signature.params
        operands = [*buffers, *map(Bits, buffers), *params, *self._results]
        chosen = [(at, each) for at, each in enumerate(operands) if flags[at]]
        first_param, first_result = 2 * len(buffers), 2 * len(buffers) + len(params)
        self._active = between(
            flows_in(self._whole, self._results),
            [each for at, each in chosen if at < first_result],
            [each for at, each in chosen if not first_param <= at < first_result],
        )
        self._seeds = [ir.Param("cotangent", each.type) for each in self._results]
        self._known = Known(params, [piece.whole.numbers.get(each) for each in params])
        loops = {each.index: each for each in ir.walk(self._whole) if isinstance(each, ir.For)}
        self._axes = [loops[index] for index in preparer.axes]
        self._body = self._axes[-1].body if self._axes else self._whole
        self._effects, self._may_precede = Effects(self._body), order_in(self._body)
        self._shadows = {
            x: replace(x, name=f"d {x.name}") for x in self._effects.accesses if x in self._active
        }
        self._is_guessed = False
        self._refuse_bits()

    def _refuse_bits(self) -> None:
        for each in ir.walk(self._body):
            values = (x for x in (*ir.postorder(ir.inputs(each)), *ir.outputs(each)) if x in self._active)
            is_raw = (
                isinstance(each, ir.Access)
                and each.writes
                and each.buffer in self._active
                and not (each.buffer.unit or ir.F32).is_float
            )
            if is_raw or any(not value.type.is_float for value in values):
                raise refusal(
                    "a number that passes through its bits, or a float16,",
                    getattr(each, "span", None) or self._piece.span,
                )

    def _number(self, value: ir.Value) -> int | None:
        found: int | None = hint(self._known.number(value))
        return found

    def adjoint(self) -> Adjoint | None:
        """Returns None if the piece is a parallel loop whose backward run must be in order."""
        memory = Shadows(self._shadows)
        stencils = self._share(memory) if self._axes else {}
        if stencils is None:
            return None
        repeated: set[ir.Buffer] = set()
        while True:
            self._replaying = Replaying(set(repeated))
            self._column = ir.Slot("iteration", ir.I32)
            self._replaying.logs = {(log.buffer, log.storage): log for log in self._logs(repeated)}
            out: ir.Block = []
            totals = self._parallel(out, memory, stencils) if self._axes else self._serial(out, memory)
            pull_back(ir.postorder(totals), totals, self._active)
            results = tuple(totals.get(each) or ir.const(each.type, 0) for each in self._signature.params)
            out = without_dead_code(out, results)
            if not (more := set(self._overwritten(out)) - repeated):
                break
            repeated |= more
        buffers = self._signature.buffers
        shadows = {at: self._shadows[x] for at, x in enumerate(buffers) if x in self._shadows}
        increments = {
            at: memory.scattered[buffers[at]]
            for at, x in shadows.items()
            if memory.scattered.get(buffers[at], x) is not x
        }
        scratch = tuple(
            x for log in self._replaying.logs.values() for x in log.tables if x.space == "storage"
        )
        scratch += (*memory.claims.values(),)
        function = ir.Function(
            self._signature.name,
            (*buffers, *shadows.values(), *increments.values(), *scratch),
            (*self._signature.params, *self._seeds),
            out,
            results,
        )
        return Adjoint(Routine.of(tidied(function)), (*shadows,), (*increments,), scratch, self._is_guessed)

    def _overwritten(self, out: ir.Block) -> Iterator[ir.Buffer]:
        """Yields the buffers of which a load that is needed may see one of the piece's own stores."""
        for origin in filter(None, map(self._replaying.origins.get, ir.walk(out))):
            writes = [
                x
                for x in self._effects.accesses.get(origin.buffer, ())
                if x.writes and self._may_precede(x, origin)
            ]
            if isinstance(origin, ir.Atomic) or any(isinstance(each, ir.Atomic) for each in writes):
                raise refusal("what depends on an atomic operation, an append or a claim", origin.span)
            yield from [origin.buffer] * bool(writes)

    def _elements(self, buffer: ir.Buffer) -> int:
        return math.prod(self._number(extent) or 1 for extent in buffer.shape)

    def _logs(self, repeated: set[ir.Buffer]) -> Iterator[UndoLog]:
        iterations = max(math.prod(self._trips[axis.index] for axis in self._axes), 1)
        for buffer, accesses in self._effects.accesses.items():
            is_table = not any(
                self._may_precede(x, y) for x in accesses for y in accesses if y.writes and not x.writes
            )
            if buffer not in repeated or (buffer.space == "local" and is_table):
                continue
            elements = self._elements(buffer)
            size = log_size(
                most_stores(self._body, buffer, self._trips, elements), iterations, elements, self._capacity
            )
            self._is_guessed |= size.may_overflow or (size.columns < iterations and not size.is_local)
            for storage in dict.fromkeys(each.storage for each in accesses if each.writes):
                yield size.log(buffer, storage, self._column if self._axes else ir.ZERO)

    def _share(self, memory: Shadows) -> dict[ir.Buffer, Stencil] | None:
        """Decides how the iterations add to each buffer's cotangents."""
        writes = [
            x
            for x in ir.walk(self._body)
            if isinstance(x, ir.Access) and x.writes and memory_of(x) in self._active
        ]
        is_extreme = any(
            isinstance(each, ir.Atomic) and each.operation not in ("sum", "add") for each in writes
        )
        if is_extreme:
            return None
        if self._piece.axes[0].mode == "ordered":
            for buffer in {each.buffer for each in writes if each.buffer.space == "storage"}:
                if not all(isinstance(each, ir.Store) for each in self._effects.accesses[buffer]):
                    return None
                shape = (ir.const(ir.I32, self._elements(buffer)),)
                memory.claims[buffer] = ir.Buffer("claims", shape, 4, ir.I32)
        stores = [x for x in ir.walk(self._body) if isinstance(x, ir.Store)]
        is_direct = not (self._effects.loops or memory.claims) and not any(
            x.buffer.space == "local"
            or any(self._may_precede(x, y) for y in self._effects.accesses[x.buffer] if y is not x)
            for x in stores
        )
        stencils = {}
        for buffer, shadow in self._shadows.items():
            accesses = self._effects.accesses[buffer]
            loads = [each for each in accesses if isinstance(each, ir.Load) and each in self._active]
            if not loads or buffer.space == "local" or is_owned(self._piece, buffer, self._known):
                continue
            if buffer in self._effects.written:
                if any(self._may_precede(x, y) for x in accesses if isinstance(x, ir.Store) for y in loads):
                    return None
                memory.scattered[buffer] = replace(shadow)
            elif is_direct and (
                found := stencil_of(loads, self._axes, lambda x: self._trips[x.index], self._number)
            ):
                stencils[buffer] = found
                memory.gathered.add(buffer)
            else:
                memory.scattered[buffer] = shadow
        return stencils

    def _iteration(
        self, out: ir.Block, fill: Callable[[ir.Block], object], shared: Mapping[ir.Var, object] = {}
    ) -> None:
        """Emits code between a fresh start for all that is private to it, and the undoing of its stores."""
        fill(code := ir.Block())
        for log in self._replaying.logs.values():
            if log.buffer.space == "storage":
                log.roll_back(code, ir.ZERO)
        effects = Effects(code)
        for var in {**effects.assigned, **effects.read}:
            if var not in shared:
                out.append(ir.Set(var, nothing(var) if var.type.is_float else ir.const(var.type, 0)))
        out += (ir.Fresh(each) for each in effects.accesses if each.space == "local")
        for buffer, shadow in self._shadows.items():
            if buffer.space == "local":
                out += zeroed(
                    shadow, next(x.storage for x in self._effects.accesses[buffer] if x.storage.is_float)
                )
        out += code

    def _serial(self, out: ir.Block, memory: Shadows) -> Cotangents:
        totals: Cotangents = {}

        def seed() -> Cotangents:
            made: Cotangents = {}
            for result, cotangent in zip(self._results, self._seeds, strict=True):
                if result in self._active:
                    made[result] = made[result] + cotangent if result in made else cotangent
            return made

        sweeper = Sweeper(self._active, memory, self._replaying, self._trips)
        self._iteration(
            out, lambda code: totals.update(sweeper.sweep(code, self._body, {}, seed, self._results))
        )
        return totals

    def _position(self, mapping: Mapping[ir.Value, ir.Value]) -> ir.Value:
        """An iteration's number."""
        counts = [ir.cast(trip_count(*ir.inputs(axis)), ir.I32) for axis in self._axes]
        trips = [ir.cast(ir.op("floordiv", mapping[x.index] - x.start, x.step), ir.I32) for x in self._axes]
        return flat_index(trips, counts)

    def _everywhere(
        self,
        out: ir.Block,
        fill: Callable[[ir.Block, dict[ir.Value, ir.Value], ir.Value], object],
        shared: Mapping[ir.Var, object],
    ) -> None:
        """Emits a parallel loop over the piece's iterations."""
        mapping: dict[ir.Value, ir.Value] = {x.index: ir.Slot(x.index.name, x.index.type) for x in self._axes}
        position, body = self._position(mapping), ir.Block()
        self._iteration(body, lambda code: fill(code, mapping, position), shared)
        if self._replaying.logs:
            columns = [x.tables[0].shape[1] for x in self._replaying.logs.values() if x.column]
            body = [
                *(ir.Check(position < each, CAPACITY_SITE) for each in columns),
                *_ColumnSetter(self._replaying, {self._column: position}).block(body),
            ]
        for axis in reversed(self._axes):
            body = [
                ir.changed(
                    axis,
                    index=mapping[axis.index],
                    body=body,
                    mode="array",
                    nest="none" if axis is self._axes[-1] else "axis",
                )
            ]
        out += body

    def _folds(self, out: ir.Block) -> list[tuple[Fold, FoldReversal]]:
        assert self._piece.top
        inputs, seeds = self._piece.inputs, dict(zip(self._piece.outputs, self._seeds, strict=True))
        made = []
        for fold in self._piece.top.folds:

            def each_partial(
                use: Callable[[ir.Block, ir.Value, ir.Value], None], shared: list[ir.Var]
            ) -> None:
                def fill(code: ir.Block, mapping: dict[ir.Value, ir.Value], position: ir.Value) -> None:
                    code.append(ir.Set(fold.vars[0], identity(fold.operator, fold.vars[0].type)))
                    Replayer(self._replaying, mapping, code).extend(without_continue(self._body))
                    use(code, read(code, fold.vars[0]), position)

                self._everywhere(out, fill, dict.fromkeys(shared))

            initial = [inputs.get(var) or ir.const(var.type, 0) for var in fold.vars]
            cotangents = [seeds.get(var) if var in self._active else None for var in fold.vars]
            made.append((fold, fold_reversal(out, fold, initial, cotangents, each_partial)))
        return made

    def _parallel(self, out: ir.Block, memory: Shadows, stencils: Mapping[ir.Buffer, Stencil]) -> Cotangents:
        folds, body = self._folds(out), without_continue(self._body)

        def sweep(
            code: ir.Block, mapping: Mapping[ir.Value, ir.Value], position: ir.Value, shadows: ShadowMemory
        ) -> Cotangents:
            sweeper = Sweeper(self._active, shadows, self._replaying, self._trips)

            def seed() -> Cotangents:
                for fold, reversal in folds:
                    shares = reversal.shares(position, read(code, fold.vars[0]))
                    code.extend(
                        ir.Set(sweeper.shadow(x), y) for x, y in zip(fold.vars, shares, strict=True) if y
                    )
                return {}

            code += (ir.Set(fold.vars[0], reversal.start(position)) for fold, reversal in folds)
            return sweeper.sweep(code, body, mapping, seed, indices=mapping)

        for clears in (True, False) if memory.claims else ():

            def claim(code: ir.Block, mapping: dict[ir.Value, ir.Value], position: ir.Value) -> None:
                Claimer(memory.claims, None if clears else position, self._replaying, mapping, code).extend(
                    body
                )

            self._everywhere(out, claim, {})
        for buffer, stencil in stencils.items():
            self._gather(out, buffer, stencil, sweep)
        sums = {x: ir.Var(f"d {x.name}", x.type) for x in self._signature.params if x in self._active}

        def fill(code: ir.Block, mapping: dict[ir.Value, ir.Value], position: ir.Value) -> None:
            shares = sweep(code, mapping, position, replace(memory, iteration=position))
            pull_back(ir.postorder(shares), shares, self._active)
            for param, var in sums.items():
                if param in shares:
                    accumulate(code, var, shares[param])

        out += (ir.Set(var, nothing(var)) for var in sums.values())
        self._everywhere(out, fill, dict.fromkeys(sums.values()))
        totals: Cotangents = {param: read(out, var) for param, var in sums.items()}
        for fold, reversal in folds:
            for var, share in zip(fold.vars, reversal.of_initial, strict=True):
                if share and (param := self._piece.inputs.get(var)) in totals:
                    totals[param] += share
        return totals

    def _gather(
        self, out: ir.Block, buffer: ir.Buffer, stencil: Stencil, sweep: Callable[..., object]
    ) -> None:
        """Each element repeats the iterations that loaded it, for their terms alone."""
        for family, groups in stencil.items():
            indices = [ir.Slot("element", ir.I32) if isinstance(each, ir.For) else each for each in family]
            moving = [
                (x, y)
                for x, y, z in zip(indices, buffer.shape, family, strict=True)
                if isinstance(z, ir.For) and isinstance(x, ir.Slot)
            ]
            loads = {load.offset: load for group in groups.values() for load in group}
            totals = {offset: ir.Var("total", load.type) for offset, load in loads.items()}
            body: ir.Block = [ir.Set(var, nothing(var)) for var in totals.values()]
            for shifts, group in groups.items():
                mapping, exists = dict[ir.Value, ir.Value](), ir.TRUE
                for shift, (index, extent) in zip(shifts, moving, strict=True):
                    mapping[shift.axis.index], is_within = shift.iteration(index, extent, self._number)
                    exists &= is_within
                body.append(branch := ir.If(exists, []))
                memory = Gathering(self._shadows, group, totals)
                self._iteration(
                    branch.then,
                    lambda code: sweep(code, mapping, self._position(mapping), memory),
                    dict.fromkeys(totals.values()),
                )
            for offset, load in loads.items():
                add_at(
                    body,
                    self._shadows[buffer],
                    ir.changed(load, indices=(*indices,)),
                    read(body, totals[offset]),
                )
            # A fixed index was checked only if the loop had an iteration.
            is_valid = ir.TRUE
            for at, extent in zip(indices, buffer.shape, strict=True):
                is_valid &= (at >= 0) & (at < extent) if at.static else ir.TRUE
            out.append(ir.If(is_valid, nest([x for _, x in moving], [x for x, _ in moving], body)))


class _ColumnSetter(ir.Rewriter):
    """Puts an iteration's number in the place of the logs' column, and notes the loads that it copies."""

    def __init__(self, replaying: Replaying, mapping: Mapping[ir.Value, ir.Value]) -> None:
        super().__init__(mapping)
        self._origins = replaying.origins

    def statement(self, statement: ir.Statement) -> None:
        super().statement(statement)
        if statement in self._origins:
            self._origins[self.out[-1]] = self._origins[statement]
