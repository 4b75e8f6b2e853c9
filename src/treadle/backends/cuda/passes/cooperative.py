"""A whole loop of stages as one kernel, whose workgroups meet at barriers.

Every invocation runs the serial code and ends the reductions for itself, with the loop's numbers in its own
registers. So a barrier is needed only where one step uses memory that an earlier one has written, or
overwrites what that has read.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from treadle import ir
from treadle.backends.cuda.code import ARRIVALS
from treadle.backends.cuda.passes.dependences import ReadsAndWrites, reads_and_writes_of
from treadle.backends.cuda.passes.kernels import loop_code
from treadle.backends.cuda.passes.planning import WARP
from treadle.backends.cuda.passes.primitives import (
    GROUP_COUNT,
    GROUP_ID,
    IS_FIRST_INVOCATION,
    PARTIALS,
    REGIONS,
    Acquiring,
    Region,
    Releasing,
    counter,
)
from treadle.backends.gpu import memory, words
from treadle.backends.gpu.failures import Reporter
from treadle.backends.gpu.fingerprints import ConstantFolder
from treadle.backends.gpu.geometry import Geometry
from treadle.backends.gpu.lowering import ParallelPlan
from treadle.backends.gpu.sequence import Enter, Leave
from treadle.backends.gpu.stages import Stage, StagedFunction
from treadle.backends.gpu.trees import Tree
from treadle.compiler.analysis.effects import Effects

_IS_LEADER = IS_FIRST_INVOCATION & ir.op("eq", GROUP_ID, 0)


class _Phase(NamedTuple):
    """Code that needs no barrier within it."""

    code: ir.Block
    uses: ReadsAndWrites


class _Repetition(NamedTuple):
    trips: int
    running: ir.Var | None
    body: Sequence[_Phase | _Repetition]


class CooperativeKernel:
    """Writes the code of one invocation. `regions` says where the buffers that it has made up lie."""

    def __init__(
        self, stages: StagedFunction, loops: Sequence[ParallelPlan], faults: Reporter, views: words.Views
    ) -> None:
        self._stages, self._faults, self._views = stages, faults, views
        self._loops = {each.loop.stage: each for each in loops}
        self._registers = _InRegisters()
        self._homes = memory.word_array("homes")
        """The loop's numbers in memory, under another name than `SCALARS` so as not to be promoted."""
        self.regions = {self._homes: REGIONS[memory.SCALARS]}
        self._partial_bytes = 0

    def code(self, first: int) -> ir.Block:
        """Returns the code for the loop that starts at the end of this stage."""
        loop = self._repetition(first, iter(range(first + 1, len(self._stages.stages))))
        variables, assigned = self._registers.variables, self._registers.assigned
        return self._with_barriers([self._fetch(variables), loop, self._publish(assigned)], ReadsAndWrites())[
            0
        ]

    def _repetition(self, first: int, following: Iterator[int]) -> _Repetition:
        body: list[_Phase | _Repetition] = []
        for position in following:
            stage = self._stages.stages[position]
            body += self._serial(self._stages.serial_code(stage))
            if position in self._loops:
                body += self._parallel(stage, self._loops[position])
            elif isinstance(stage.bracket, Enter):
                body.append(self._repetition(position, following))
            elif isinstance(stage.bracket, Leave):
                break
        enter = self._stages.stages[first].bracket
        assert isinstance(enter, Enter)
        running = enter.running and self._registers.variable(self._stages.address_of(enter.running))
        return _Repetition(enter.count, running, body)

    def _phase(self, code: ir.Block) -> _Phase:
        code = self._registers.block(code)
        return _Phase(code, reads_and_writes_of(code, self._views))

    def _serial(self, code: ir.Block) -> list[_Phase]:
        """Code that writes memory must run only once. The others then get the numbers that it has changed."""
        phase = self._phase(code)
        if not phase.uses.written:
            return [phase]
        assigned = Effects(phase.code).assigned
        changed = {address: var for address, var in self._registers.assigned.items() if var in assigned}
        alone = _Phase([ir.If(_IS_LEADER, phase.code)], phase.uses)
        return [alone, self._publish(changed), self._fetch(changed)]

    def _publish(self, variables: Mapping[int, ir.Var]) -> _Phase:
        gets = {ir.const(ir.I32, address): ir.Get(var) for address, var in variables.items()}
        stores = [words.store(self._homes, *pair) for pair in gets.items()]
        return self._phase([ir.If(_IS_LEADER, [*gets.values(), *stores])])

    def _fetch(self, variables: Mapping[int, ir.Var]) -> _Phase:
        loads = [words.load(self._homes, ir.const(ir.I32, address)) for address in variables]
        return self._phase([*loads, *map(ir.Set, variables.values(), loads)])

    def _parallel(self, stage: Stage, plan: ParallelPlan) -> list[_Phase]:
        geometry, loop = plan.loop.geometry, stage.gated_loop
        assert isinstance(geometry, Geometry)
        code = loop_code(self._stages, stage, geometry, self._faults, self._views, strides=True)
        if not loop.reductions:
            return [self._phase(code)]
        # With room of its own for its partials, one reduction can start while another is still being read.
        single, quads = replace(memory.PARTIALS), replace(memory.PARTIAL_QUADS)
        self._views[quads] = single
        self.regions |= dict.fromkeys([single, quads], Region(PARTIALS, self._partial_bytes))
        self._partial_bytes += plan.partial_bytes
        moved = ir.BufferRenamer({memory.PARTIALS: single, memory.PARTIAL_QUADS: quads})
        tree, ending = Tree(loop.reductions, WARP), ir.Block()
        node = tree.gather_partials(ending, geometry.tiles(loop.extents), WARP)
        root = tree.from_lane(ending, tree.across_lanes(ending, node, WARP), ir.ZERO)
        ending = self._stages.fetch(ending + self._stages.store_reductions(stage, root))
        return [self._phase(moved.block(code)), self._phase(moved.block(ending))]

    def _with_barriers(
        self, items: Sequence[_Phase | _Repetition], since: ReadsAndWrites
    ) -> tuple[ir.Block, ReadsAndWrites]:
        """`since` is what may have been used since the last barrier. The same is returned for the end."""
        code: ir.Block = []
        for item in items:
            if isinstance(item, _Repetition):
                body, at_end = self._with_barriers(item.body, since)
                while since != (since := since.joined(at_end)):
                    body, at_end = self._with_barriers(item.body, since)
                running = item.running and ir.Get(item.running)
                test = [running, ir.If(ir.op("eq", running, 0), [ir.Break()])] if running else []
                trips = ir.const(ir.I32, item.trips)
                code.append(ir.For(ir.Slot("trip", ir.I32), ir.ZERO, trips, ir.ONE, test + body))
                continue
            if since.conflicts_with(item.uses):
                code, since = code + _grid_barrier(), ReadsAndWrites()
            code, since = code + item.code, since.joined(item.uses)
        return code, since


def _grid_barrier() -> ir.Block:
    """The workgroups' additions come to 2**31 together, so the last to arrive flips the counter's top bit."""
    share = ir.select(ir.op("eq", GROUP_ID, 0), words.word(0x8000_0001) - ir.cast(GROUP_COUNT, ir.U32), 1)
    before, now = counter(Releasing, ARRIVALS, share), counter(Acquiring, ARRIVALS)
    meet = [before, ir.Loop([now, ir.If((before ^ now) >= 0x8000_0000, [ir.Break()])])]
    return [ir.Barrier(), ir.If(GROUP_COUNT > 1, [ir.If(IS_FIRST_INVOCATION, meet), ir.Barrier()])]


class _InRegisters(ConstantFolder):
    """Turns the words of `SCALARS` that have fixed addresses into variables."""

    def __init__(self) -> None:
        super().__init__()
        self.variables: dict[int, ir.Var] = {}
        self.assigned: dict[int, ir.Var] = {}

    def variable(self, address: int) -> ir.Var:
        return self.variables.setdefault(address, ir.Var("scalar", ir.U32))

    def statement(self, statement: ir.Statement) -> None:
        is_scalar = isinstance(statement, ir.Access) and statement.buffer is memory.SCALARS
        address = ir.number_of(self.value(ir.inputs(statement)[0])) if is_scalar else None
        if address is None:
            super().statement(statement)
        elif isinstance(statement, ir.Store):
            self.assigned[int(address)] = var = self.variable(int(address))
            self.emit(ir.Set(var, self.value(statement.value)))
        else:
            assert isinstance(statement, ir.Load)
            self.mapping[statement] = self.emit(ir.Get(self.variable(int(address))))
