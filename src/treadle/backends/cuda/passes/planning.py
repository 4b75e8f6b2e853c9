"""Decides which kernels run a function's stages, and how the device repeats its loops. It makes no code.

A reduction ends in the kernel that makes it, whose last workgroup also runs the serial code that follows. A
loop of small steps becomes one cooperative kernel, and any other a node of a CUDA graph.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator
from typing import Any, NamedTuple

from treadle import ir
from treadle.backends.cuda.code import COUNTER_WORDS, FIRST_TRIPS, TEMPORARY_WORDS, WhileNode
from treadle.backends.cuda.passes.primitives import REGIONS, AlarmingReporter, deliver
from treadle.backends.gpu.fingerprints import Inliner
from treadle.backends.gpu.geometry import Geometry
from treadle.backends.gpu.lowering import LoopSizer, ParallelPlan, StagedLowering
from treadle.backends.gpu.sequence import Enter, Leave
from treadle.backends.gpu.words import word
from treadle.backends.gpu.workgroups import EntryGeometry
from treadle.compiler.analysis.effects import Effects
from treadle.compiler.analysis.known import Known
from treadle.errors import Declined
from treadle.target import Target

WARP = 32
_MOST_UNROLLED = 256
"""Up to this many kernels, a loop that always runs to its end is written out, with no tests."""
_LARGEST_COOPERATIVE = 1 << 19
"""Past this many iterations a step gains more from a kernel of its own than it loses by being launched."""
_MOST_COOPERATING_LOOPS = 24
_COOPERATING_GROUPS = 128
"""About one workgroup for each multiprocessor of a large GPU, since each adds to the time of a barrier."""
_NARROWEST, _WIDEST = 64, 512
_MANY_UPDATES = 8
_ALONE = 2048
"""One workgroup does this many simple iterations sooner than several could meet at a barrier."""


class LoopTest(NamedTuple):
    """Decides whether a `WhileNode` makes a first or another trip."""

    condition: int
    depth: int
    trips: int
    running: int | None
    """The address of the scalar that says whether it goes on, if it may end early."""
    is_first: bool


class KernelPlan(NamedTuple):
    """A stage's loop, or serial code, or a loop with reductions and then the next stage's serial code."""

    parallel: ParallelPlan | None
    serial: int | None
    tests: tuple[LoopTest, ...] = ()
    """What it does after its serial code."""

    @property
    def key(self) -> Hashable:
        """What its code depends on."""
        return self.parallel and (self.parallel.loop, self.parallel.groups is None), self.serial, self.tests


class CooperativePlan(NamedTuple):
    """The loop that starts at the end of stage `first`, as one kernel."""

    first: int
    loops: tuple[ParallelPlan, ...]
    workgroup: int
    groups: int

    @property
    def key(self) -> Hashable:
        return self.first, *[(each.loop, each.partial_bytes) for each in self.loops]


class KernelLowering(StagedLowering):
    own = REGIONS

    def __init__(self, function: ir.Function, on_device: Collection[ir.Param], target: Target) -> None:
        function = Inliner().function(function)
        faults = AlarmingReporter(function, word(0))
        super().__init__(function, on_device, target, faults, TEMPORARY_WORDS, deliver=deliver)

    def outline(self, position: int) -> ir.Block:
        stages, code = self.stages, super().outline(position)
        stage = stages.stages[position]
        if stage.loop and stage.loop.reductions:
            code += stages.outline_of_reductions(stage) + stages.serial_code(stages.stages[position + 1])
        return code

    def end_of(self, first: int) -> int:
        """Returns the stage that ends the loop which this one starts."""
        depth = 0
        for position in range(first, len(self.stages.stages)):
            bracket = self.stages.stages[position].bracket
            depth += isinstance(bracket, Enter) - isinstance(bracket, Leave)
            if not depth:
                break
        return position


class KernelPlanner(LoopSizer):
    """Plans one call."""

    def __init__(self, lowering: KernelLowering, known: Known) -> None:
        super().__init__(lowering, known)
        self._stages, self._end_of = lowering.stages, lowering.end_of
        self._has_warps = lowering.target.subgroup_size == WARP and lowering.target.workgroup_size >= WARP
        self._widest = min(_WIDEST, 1 << lowering.target.workgroup_size.bit_length() - 1)
        self.conditions = 0
        """How many `WhileNode`s it has planned."""

    def geometry(self, loop: ir.Parallel, most: int, *, is_direct: bool) -> Geometry | EntryGeometry:
        geometry = super().geometry(loop, most, is_direct=is_direct)
        if isinstance(geometry, EntryGeometry):
            return geometry
        if geometry.layout == "rows" and not is_direct:
            geometry = geometry._replace(layout="strided")
        if geometry.items > 4 and loop.reductions and not geometry.collected and geometry.workgroup == 256:
            # Each workgroup ends with a fence and a ticket, which a loop that only streams would notice.
            geometry = geometry._replace(workgroup=self._widest)
        elif geometry.layout == "strided" and not geometry.collected and Effects(loop.body).loops:
            # A workgroup keeps its place until its longest iteration ends.
            geometry = geometry._replace(workgroup=min(128, geometry.workgroup))
        if self._has_warps and (loop.reductions or geometry.layout == "team"):
            geometry = geometry._replace(workgroup=max(geometry.workgroup, WARP), lanes=WARP)
        return geometry

    def steps(self) -> list[Any]:
        """Returns `KernelPlan`s, `CooperativePlan`s, and `WhileNode`s of them. Raises `Declined`."""
        return self._between(0, len(self._stages.stages) - 1, 0)

    def _between(self, position: int, last: int, depth: int) -> list[Any]:
        made: list[Any] = []
        while position <= last:
            stage = self._stages.stages[position]
            is_done = made and isinstance(made[-1], KernelPlan) and made[-1].serial == position
            if not is_done and any(self.number(condition) != 0 for condition, _ in stage.runs):
                made.append(KernelPlan(None, position))
            if stage.loop and self.number(stage.condition) != 0:
                parallel = self.plan(position, indirect=False)
                if stage.loop.reductions:
                    made.append(KernelPlan(parallel, position + 1))
                elif parallel.groups is None or all(parallel.groups):
                    made.append(KernelPlan(parallel, None))
            elif isinstance(stage.bracket, Enter):
                self._repeat(made, position, stage.bracket, depth)
                position = self._end_of(position)
            position += 1
        return made

    def _repeat(self, made: list[Any], first: int, loop: Enter, depth: int) -> None:
        # Not every way of sharing a GPU allows a cooperative kernel inside a graph's loop.
        if not depth and (cooperative := self._cooperative(first)):
            made.append(cooperative)
            return
        body = self._between(first + 1, self._end_of(first), depth + 1)
        is_flat = WhileNode not in map(type, body)
        if not loop.running and is_flat and loop.count * len(body) <= _MOST_UNROLLED:
            made += body * loop.count
            return
        if FIRST_TRIPS + depth >= COUNTER_WORDS:
            raise Declined(f"its loops nest more than {depth} deep")
        running = self._stages.address_of(loop.running) if loop.running else None
        test = LoopTest(self.conditions, depth, loop.count, running, is_first=True)
        self.conditions += 1
        _add_test(made, test)
        _add_test(body, test._replace(is_first=False))
        made.append(WhileNode(test.condition, body))

    def _loops_in(self, first: int) -> Iterator[tuple[int, ir.Parallel]]:
        for position in range(first + 1, self._end_of(first)):
            stage = self._stages.stages[position]
            if stage.loop and self.number(stage.condition) != 0:
                yield position, stage.loop

    def _likely_size(self, loop: ir.Parallel) -> int:
        """A loop seldom has more iterations than its arrays have elements. Partials need a sure bound."""
        most = self.most_iterations(loop.extents)
        if most < ir.I32.highest or loop.reductions:
            return most
        arrays = Effects(loop.body).accesses.keys() - REGIONS.keys()
        return max((self.most_iterations(each.shape) for each in arrays), default=most)

    def _cooperative(self, first: int) -> CooperativePlan | None:
        loops = dict(self._loops_in(first))
        is_plain = all(type(loop) is ir.Parallel for loop in loops.values())
        if not (self._has_warps and is_plain and 0 < len(loops) <= _MOST_COOPERATING_LOOPS):
            return None
        if any(self._likely_size(loop) > _LARGEST_COOPERATIVE for loop in loops.values()):
            return None
        sizes = {position: int(self._likely_size(loop)) for position, loop in loops.items()}
        planned = {position: self.plan(position, indirect=True) for position in loops}
        if any(getattr(plan.loop.geometry, "blocking", None) for plan in planned.values()):
            return None
        # A loop of long iterations must spread over the device, however few they are.
        long = [sizes[position] for position, loop in loops.items() if _is_long(loop)]
        is_alone = not long and max(sizes.values()) <= _ALONE
        share = (min(long) if long else max(sizes.values())) // (1 if is_alone else _COOPERATING_GROUPS)
        workgroup = min(max(1 << max(share - 1, 0).bit_length(), _NARROWEST), self._widest)
        workgroup = max(
            [workgroup, *(x.loop.geometry.shape[0] for x in planned.values() if x.loop.geometry.tile == 1)]
        )
        plans = []
        for position, size in sizes.items():
            geometry = planned[position].loop.geometry
            assert isinstance(geometry, Geometry)
            if geometry.collected:
                return None
            geometry = geometry._replace(workgroup=workgroup)
            plan = self.planned(loops[position], geometry, size, None)
            plans.append(plan._replace(loop=plan.loop._replace(stage=position), label=loops[position].label))
        tiles = max(plan.iterations // plan.loop.geometry.tile for plan in plans)
        return CooperativePlan(first, tuple(plans), workgroup, 1 if is_alone else tiles)


def _is_long(loop: ir.Parallel) -> bool:
    updates = (x for x in ir.walk(loop.body) if isinstance(x, ir.Atomic) and x.buffer not in REGIONS)
    return Effects(loop.body).loops or len(list(updates)) >= _MANY_UPDATES


def _add_test(steps: list[Any], test: LoopTest) -> None:
    """Only serial code changes what a test reads, so the last kernel that has any can make it."""
    for at in reversed(range(len(steps))):
        if not isinstance(steps[at], KernelPlan):
            break
        if steps[at].serial is not None:
            steps[at] = steps[at]._replace(tests=(*steps[at].tests, test))
            return
    steps.append(KernelPlan(None, None, (test,)))
