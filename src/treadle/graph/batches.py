"""Runs what a fuse scope recorded: group by group, with each call's marks as if it had run alone."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from treadle import ir
from treadle.backends.base import DeviceNumber, Launch
from treadle.backends.cpu.driver import HOST
from treadle.compiler.fusion.groups import Group, Member, grouped
from treadle.errors import Declined
from treadle.graph.composites import Composite
from treadle.graph.nodes import Call, Input, Opaque, Step
from treadle.graph.recorder import NodeRecorder
from treadle.graph.symbols import evaluator, standardised
from treadle.lang.types import TupleType, scalar_type
from treadle.runtime import calls, queue, reports
from treadle.runtime.deferral import Pending
from treadle.runtime.scalar_maths import apply
from treadle.runtime.scalars import Scalar, on_host
from treadle.runtime.settings import Settings
from treadle.runtime.storage import Storage
from treadle.runtime.tiers import first_driver

_NOTHING = contextlib.nullcontext()


class Batch:
    """The caller holds the queue's lock."""

    def __init__(self, recorder: NodeRecorder, scratch: Collection[Storage]) -> None:
        self._recorder = recorder
        self._steps = [node for node in recorder.block if isinstance(node, Step)]
        self._scratch = scratch
        self._numbers: dict[ir.Value, Any] = {}
        self._composites: dict[int, Composite] = {}
        self._marks: dict[Step, queue.Mark | None] = {}
        self._work = list(self._planned())

    def run(self, report: reports.Report, inner: Sequence[tuple[reports.Report, list[Any]]]) -> None:
        """`inner` has the reports of nested scopes, each with its nodes."""
        last_use = {
            storage: step for step in self._steps for storage in step.storages if storage in self._scratch
        }
        with reports.including([report]):
            for steps, group, why in self._work:
                sharing = [each for each, nodes in inner if any(step in nodes for step in steps)]
                with reports.including(sharing) if sharing else _NOTHING, reports.because(why):
                    if not (group and self._run_fused(group)):
                        for step in steps:
                            self._run_alone(step)
                for storage in {
                    storage for step in steps for storage in step.storages if last_use.get(storage) in steps
                }:
                    storage.free()
            self._settle_scalars()
        # Submitting here would cost a small scope more than its calls do.
        for each in (report, *(each for each, _ in inner)):
            each._counts["submissions"] += queue.unsubmitted() if each.dispatches else 0

    def _planned(self) -> Iterator[tuple[Sequence[Step], Group | None, str | None]]:
        """Whatever no tier can run is found here, before anything has run."""
        runs = [
            list(run)
            for _, run in itertools.groupby(self._steps, lambda step: getattr(step, "settings", step))
        ]
        users = (
            {
                storage: len({id(run) for run in runs for step in run if storage in step.storages})
                for storage in self._scratch
            }
            if len(runs) > 1
            else {}
        )
        transient = {storage for storage in self._scratch if users.get(storage, 1) == 1}
        for run in runs:
            why = (
                None
                if run is runs[0]
                else f"`{run[0].name}` follows a draw, a program or a change of settings"
            )
            if not isinstance(run[0], Call):
                yield run, None, why and f"`{run[0].name}` is a draw or a program"
                continue
            settings, driver = run[0].settings, first_driver(run[0].settings)
            recorded = [step for step in run if isinstance(step, Call)]
            if not driver or not driver.fuses:
                groups = [
                    Group([Member(each, each.storages)], "this tier takes calls singly" if at else None)
                    for at, each in enumerate(recorded)
                ]
            else:
                groups = grouped(recorded, transient, driver.storage_bindings(settings.limits))
            for group in groups:
                steps = [member.call for member in group.members]
                is_composite = bool(driver and driver.fuses) and _gains(group) and self._is_accepted(group)
                for step in steps:
                    if not is_composite and not any(isinstance(each, ir.Value) for each in step.numbers):
                        step.routine.plan(step.numbers, settings)
                yield steps, group if is_composite else None, group.why or why

    def _is_accepted(self, group: Group) -> bool:
        """As far as can be told before the numbers that earlier groups compute have a place."""
        composite = self._composites[id(group)] = Composite(group)
        if composite.leaves:
            return True
        return _launch(composite, [], group.members[0].call.settings) is not None

    def _run_fused(self, group: Group) -> bool:
        composite, settings = self._composites[id(group)], group.members[0].call.settings
        leaves = [self._number(leaf) for leaf in composite.leaves]
        driver = first_driver(settings)
        assert driver
        if any(type(each) is DeviceNumber and each.driver is not driver for each in leaves):
            leaves = on_host(leaves)
        launch = _launch(composite, leaves, settings)
        if launch is None:
            return False
        queue.collect()
        written = {
            storage
            for member in group.members
            for storage, writes in zip(member.call.storages, member.call.routine.writes, strict=True)
            if writes
        }
        handles = [
            storage.handle_for(driver, storage in written, overwrites=_is_overwritten(group, storage))
            for storage in composite.storages
        ]
        passed = [each.address if type(each) is DeviceNumber else each for each in leaves]
        outcome = launch.run(*handles, *composite.numbers, *passed)
        for member, fault in zip(group.members, outcome, strict=False):
            call, pairs = (
                member.call,
                list(zip(member.call.storages, member.call.routine.writes, strict=True)),
            )
            taken = [storage.mark for storage, writes in pairs if not (writes and call.clears)]
            mark = self._marks[call] = queue.mark_for(
                call.name, call.variant.sites, fault, taken + self._marks_of(call.sources)
            )
            for storage, writes in pairs:
                if writes:
                    storage.mark = mark
                    if storage not in group.registers:
                        storage.written_on(driver)
        self._numbers.update(zip(call.results, outcome[len(group.members) :], strict=True))
        reports.record([member.call.name for member in group.members], driver.name, launch)
        return True

    def _run_alone(self, step: Step) -> None:
        operands = calls.Operands()
        operands.arrays, operands.is_queued = list(step.storages), True
        values = iter(self._evaluate([each for each in step.numbers if isinstance(each, ir.Value)]))
        operands.numbers = [next(values) if isinstance(each, ir.Value) else each for each in step.numbers]
        operands.scalars = [Scalar(scalar_type(ir.I32), (0,), mark) for mark in self._marks_of(step.sources)]
        if isinstance(step, Call):
            operands.clears = step.clears
            returned = calls.execute(step.routine, operands, step.result, step.settings)
        else:
            assert isinstance(step, Opaque)
            returned = step.command.run(operands)
        scalars = list(_flattened(returned)) if step.result else []
        self._marks[step] = scalars[0]._mark if scalars else None
        self._numbers.update(
            zip(step.results, (each for scalar in scalars for each in scalar._numbers), strict=True)
        )

    def _marks_of(self, sources: Collection[Any]) -> list[queue.Mark | None]:
        return [self._marks[source] if isinstance(source, Step) else source for source in sources]

    def _number(self, leaf: ir.Value) -> Any:
        if isinstance(leaf, ir.Const):
            return leaf.value
        return leaf.number if isinstance(leaf, Input) else self._numbers[leaf]

    def _evaluate(self, values: Sequence[ir.Value]) -> list[Any]:
        unknown = [value for value in dict.fromkeys(values) if value.args and value not in self._numbers]
        if unknown:
            standard, params, leaves = standardised(unknown)
            operands = [Scalar(scalar_type(leaf.type), (self._number(leaf),)) for leaf in leaves]
            result = TupleType([scalar_type(value.type) for value in unknown])
            computed = _flattened(apply(evaluator(standard, params), result, operands))
            self._numbers.update(zip(unknown, (each._numbers[0] for each in computed), strict=True))
        return [self._number(value) for value in values]

    def _settle_scalars(self) -> None:
        """Those that are still held become ordinary ones."""
        scalars = self._recorder.live_scalars()
        if not scalars:
            return
        numbers = iter(self._evaluate([each for scalar in scalars for each in scalar._numbers]))
        for scalar in scalars:
            assert isinstance(scalar._mark, Pending)
            mark = queue.mark_for("arithmetic", (), 0, self._marks_of(scalar._mark.sources))
            own = [next(numbers) for _ in scalar._numbers]
            is_mixed = len({getattr(each, "driver", HOST) for each in own}) > 1
            Scalar.__init__(scalar, scalar._type, tuple(on_host(own) if is_mixed else own), mark)
        self._recorder.scalars.clear()


def _gains(group: Group) -> bool:
    """Whether running it as a function of its own saves a dispatch or memory."""
    (first, *others) = group.members
    if first.call.variant.conflicts or first.call.variant.scratch or first.needs_numbers:
        return False
    has_arithmetic = any(isinstance(number, ir.Op) for number in first.call.numbers)
    return bool(others or group.registers or (has_arithmetic and not first.outline.obstacle))


def _launch(composite: Composite, leaves: Sequence[Any], settings: Settings) -> Launch | None:
    """None if the tier declines, in which case each call goes down the list by itself."""
    driver = first_driver(settings)
    try:
        return composite.launch(driver, leaves, settings.limits) if driver else None
    except Declined:
        return None


def _is_overwritten(group: Group, storage: Storage) -> bool:
    uses = (reach for member in group.members for memory, reach in member.uses() if memory is storage)
    return storage.pattern is not None and next((reach.overwrites for reach in uses), False)


def _flattened(returned: Any) -> Iterator[Scalar]:
    for each in returned if isinstance(returned, tuple) else [returned]:
        yield from _flattened(each) if isinstance(each, tuple) else [each]
