"""Decides which dispatches run a function's stages, and how large they are. It makes no shader."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple

from treadle import ir
from treadle.backends.gpu.faults import FaultReporter
from treadle.backends.gpu.fingerprints import Inliner
from treadle.backends.gpu.geometry import Geometry
from treadle.backends.gpu.lowering import DealtLoop, LoopSizer, ParallelPlan, StagedLowering
from treadle.backends.gpu.sequence import Enter
from treadle.backends.gpu.timeloops import UNBOUNDED
from treadle.backends.shaders.addressing import arena_in_scalars
from treadle.backends.shaders.harden import OPAQUE_ZERO
from treadle.backends.webgpu.code import ARGUMENT_SLOTS, TEMPORARY_WORDS, DispatchLoop
from treadle.backends.webgpu.passes.mailbox import can_mail
from treadle.compiler.analysis.known import Known
from treadle.target import Target


class SerialPlan(NamedTuple):
    """One workgroup, which ends a loop's reductions, runs a stage's serial code, and sizes later loops."""

    stage: int
    reduced: DealtLoop | None
    sized: list[DealtLoop]
    only_sizes: bool

    @property
    def key(self) -> Hashable:
        """What its shader depends on."""
        return self.stage, self.reduced, *self.sized


class FinishingPlan(NamedTuple):
    """A loop whose last workgroup ends its reductions, and runs the next stage's serial code."""

    parallel: ParallelPlan

    @property
    def key(self) -> Hashable:
        return (self.parallel.key,)


class DispatchLowering(StagedLowering):
    def __init__(self, function: ir.Function, on_device: Collection[ir.Param], target: Target) -> None:
        function = Inliner().function(function)
        faults = FaultReporter(function, OPAQUE_ZERO)
        super().__init__(function, on_device, target, faults, TEMPORARY_WORDS, arena_in_scalars)

    def plan(self, known: Known) -> list[Any]:
        """Returns the plans of dispatches, and `DispatchLoop`s of them. Raises `Declined`."""
        sizer, stages = LoopSizer(self, known), self.stages
        number = sizer.number
        nest: list[tuple[Enter | None, list[Any]]] = [(None, [])]
        reduced: DealtLoop | None = None
        serial: SerialPlan | None = None
        for position, stage in enumerate(stages.stages):
            around, made = nest[-1]
            parallel = None
            if stage.loop and number(stage.condition) != 0:
                # A loop whose condition only the device knows mostly runs, and lets each invocation test it.
                is_gated = isinstance(stage.loop, ir.Workgroups) or bool(around and around.indirect)
                parallel = sizer.plan(position, indirect=is_gated and number(stage.condition) is None)
            is_indirect = bool(parallel and parallel.groups is None)
            # Until other code runs, nothing that sizes a loop changes, so one dispatch sizes several.
            needs_sizing = is_indirect and (not serial or len(serial.sized) == ARGUMENT_SLOTS)
            has_work = bool(reduced) or any(number(condition) != 0 for condition, _ in stage.runs)
            if has_work or needs_sizing:
                made.append(serial := SerialPlan(position, reduced, [], only_sizes=not has_work))
            reduced = parallel.loop if parallel and stage.loop and stage.loop.reductions else None
            if parallel and serial and is_indirect:
                parallel = parallel._replace(slot=len(serial.sized))
                serial.sized.append(parallel.loop)
            if parallel and (parallel.groups is None or all(parallel.groups)):
                made.append(parallel)
            elif isinstance(stage.bracket, Enter):
                nest.append((stage.bracket, []))
            elif stage.bracket and around:
                flag = stages.address_of(around.running) if around.running and around.may_peek else None
                before, body = _rotated(nest.pop()[1])
                trips = None if around.most is UNBOUNDED else number(around.most)
                nest[-1][1].extend([*before, DispatchLoop(trips, flag, body)])
            serial = None if stage.bracket else serial
        return self._joined(nest[0][1])

    def _joined(self, plans: list[Any]) -> list[Any]:
        made: list[Any] = []
        for plan in plans:
            if isinstance(plan, DispatchLoop):
                plan = plan._replace(body=self._joined(list(plan.body)))
            elif (
                isinstance(plan, SerialPlan) and not plan.sized and made and self._can_finish(made[-1], plan)
            ):
                plan = FinishingPlan(made.pop())
            made.append(plan)
        return made

    def _can_finish(self, loop: Any, serial: SerialPlan) -> bool:
        if not (isinstance(loop, ParallelPlan) and loop.groups and serial.reduced):
            return False
        (position, geometry), stages = loop.loop, self.stages.stages
        if position != serial.reduced.stage or not isinstance(geometry, Geometry):
            return False
        then = self.stages.serial_code(stages[serial.stage])
        return can_mail(stages[position], geometry, math.prod(loop.groups), then, self.target)


def _rotated(body: list[Any]) -> tuple[list[Any], list[Any]]:
    """Returns what goes before a loop, and its body, which is one shorter if its first step only sizes loops.

    Nothing that sizes a loop changes after a round's last serial code, so that can size the next round's too.
    """
    at = max((at for at, each in enumerate(body) if not isinstance(each, ParallelPlan)), default=0)
    if not (at and isinstance(first := body[0], SerialPlan) and isinstance(last := body[at], SerialPlan)):
        return [], body
    if not first.only_sizes or len(sized := first.sized + last.sized) > ARGUMENT_SLOTS:
        return [], body
    rest = [each._replace(slot=each.slot + len(first.sized)) for each in body[at + 1 :]]
    return [first], [*body[1:at], last._replace(sized=sized), *rest]
