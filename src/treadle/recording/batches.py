"""Runs what a fuse scope recorded. Each fusion group is a graph, and each call's marks are its own."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, cast

from treadle import ir
from treadle.backends.registry import HOST
from treadle.bounded import keep
from treadle.compiler.schedule import GroupPlan
from treadle.errors import TierError
from treadle.graph.graphs import Graph
from treadle.graph.nodes import ArrayName, Call, Command, Fused, Held, Input, Operation, Step
from treadle.graph.routines import Routine
from treadle.graph.symbols import leaves_among, standardised
from treadle.ir.encoding import describe
from treadle.runtime import queue, reports
from treadle.runtime.compiled import cached, proofs_of
from treadle.runtime.deferral import Pending, Recorder
from treadle.runtime.executor import Executable, evaluate, executable_for, executable_of
from treadle.runtime.operands import Operands
from treadle.runtime.placement import place_residents
from treadle.runtime.queue import on_host
from treadle.runtime.scalars import Scalar, mark_of, raw_numbers, value_type
from treadle.runtime.settings import Settings
from treadle.runtime.storage import Storage
from treadle.runtime.tiers import first_driver

_NOTHING = contextlib.nullcontext()


class _Work(NamedTuple):
    steps: Sequence[Step]
    why: str | None
    """Why they did not join the steps before them."""
    fused: _FusedGroup | None = None
    settings: Any = None
    """The settings that offer the fused group to the tier for which it was formed, and to no other."""


class PlannedLaunch(NamedTuple):
    """One graph of a scope, whose inputs are the numbers of its steps."""

    executable: Executable
    settings: Settings
    steps: list[int]
    """Their positions in the scope."""
    arrays: list[Storage]
    registers: set[Storage]
    """The arrays that need no memory."""
    why: str | None


class Batch:
    """A scope's steps in groups. Making it raises `TierError` before anything runs. The lock is held."""

    def __init__(self, recorder: Recorder, scratch: Collection[Storage]) -> None:
        self._recorder = recorder
        self.steps = [node for node in recorder.block if isinstance(node, Step)]
        self._scratch = scratch
        self._numbers: dict[ir.Value, Any] = {}
        self._marks: dict[Step, queue.Mark | None] = {}
        self._work = list(self._planned())
        for work in self._work:
            if not (work.fused and work.fused.is_accepted(work)):
                for step in work.steps:
                    if not (isinstance(step, Command) or any(isinstance(x, ir.Value) for x in step.numbers)):
                        settings = place_residents(step.arrays, step.settings).settings
                        _executable(step).choose(step.numbers, settings, step.arrays)

    def _planned(self) -> Iterator[_Work]:
        runs = [
            list(run)
            for _, run in itertools.groupby(self.steps, lambda x: x.settings if isinstance(x, Call) else x)
        ]
        transient = self._scratch
        if len(runs) > 1:
            users = Counter(array for run in runs for array in {x for step in run for x in step.arrays})
            transient = {array for array in transient if users[array] == 1}
        for run in runs:
            name, is_first = run[0].name, run is runs[0]
            if not isinstance(run[0], Call):
                yield _Work(run, None if is_first else f"`{name}` is an operation, a draw or a program")
                continue
            why = (
                None
                if is_first
                else f"`{name}` follows an operation, a draw, a program or a change of settings"
            )
            for work in _grouped(cast(list[Call], run), transient):
                yield work._replace(why=work.why or why)

    def launches(self) -> list[PlannedLaunch] | None:
        """Gives what `run` is about to launch, unless that depends on Scalars or on where arrays lie."""
        for step in self.steps:
            if isinstance(step, Command) or step.results or step.sources or not step.settings.prefer:
                return None
            if any(isinstance(each, ir.Value) for each in step.numbers):
                return None
        places, made = {step: at for at, step in enumerate(self.steps)}, []
        for work in self._work:
            if (group := work.fused) and group.is_accepted(work):
                arrays, steps = group.arrays_of(work), [places[step] for step in work.steps]
                registers = {arrays[at] for at in group.registers}
                made.append(
                    PlannedLaunch(group.executable, work.settings, steps, arrays, registers, work.why)
                )
            else:
                made += (
                    PlannedLaunch(_executable(x), x.settings, [places[x]], x.arrays, set(), work.why)
                    for x in work.steps
                )
        return made

    def run(self, report: reports.Report, inner: Sequence[tuple[reports.Report, list[Any]]]) -> None:
        """Runs the groups in order. `inner` has the report of each nested scope, with that scope's nodes."""
        last_use = {
            x: work for work in self._work for s in work.steps for x in s.arrays if x in self._scratch
        }
        freed: dict[int, list[Storage]] = {}
        for storage, work in last_use.items():
            freed.setdefault(id(work), []).append(storage)
        with reports.including([report]):
            for work in self._work:
                sharing = [each for each, nodes in inner if any(step in nodes for step in work.steps)]
                with reports.including(sharing) if sharing else _NOTHING, reports.because(work.why):
                    if not (work.fused and self._run_fused(work, work.fused)):
                        for step in work.steps:
                            self._run_alone(step)
                for storage in freed.get(id(work), ()):
                    storage.free()
            self._settle_scalars()
        # Submitting here would cost a small scope more than its calls do.
        for each in (report, *(each for each, _ in inner)):
            reports.expect_submissions(each)

    def _run_fused(self, work: _Work, group: _FusedGroup) -> bool:
        """Runs a group as one launch. Returns False if the tier declines, so the calls must run singly."""
        numbers, leaves = _operands_of(work.steps)
        numbers, arrays = [*numbers, *map(self._number, leaves)], group.arrays_of(work)
        try:
            runner, given = group.executable.prepare(numbers, work.settings, arrays)
        except TierError:
            return False
        results, marks = runner.run(arrays, given, [self._marks_of(step.sources) for step in work.steps])
        self._marks.update(zip(work.steps, marks, strict=True))
        self._numbers.update(zip(work.steps[-1].results, results, strict=True))
        return True

    def _run_alone(self, step: Step) -> None:
        operands = Operands(step.arrays, evaluate(step.numbers, self._number), self._marks_of(step.sources))
        if isinstance(step, Command):
            outcome = step.action.run(operands)
        else:
            outcome = _executable(step).run(operands, step.settings)
        results, self._marks[step] = outcome or ((), None)
        self._numbers.update(zip(step.results, results, strict=True))

    def _marks_of(self, sources: Collection[Any]) -> list[queue.Mark | None]:
        return [self._marks[source] if isinstance(source, Step) else source for source in sources]

    def _number(self, leaf: ir.Value) -> Any:
        return leaf.number if isinstance(leaf, Input) else self._numbers[leaf]

    def _settle_scalars(self) -> None:
        """Gives the pending Scalars that the user still holds their real numbers and marks."""
        scalars = self._recorder.live_scalars()
        numbers = iter(evaluate([each for scalar in scalars for each in raw_numbers(scalar)], self._number))
        for scalar in scalars:
            mark = queue.mark_for("arithmetic", (), 0, self._marks_of(cast(Pending, mark_of(scalar)).sources))
            own = [next(numbers) for _ in raw_numbers(scalar)]
            is_mixed = len({getattr(each, "driver", HOST) for each in own}) > 1
            Scalar.__init__(scalar, value_type(scalar), tuple(on_host(own) if is_mixed else own), mark)
        self._recorder.scalars.clear()


def _executable(step: Step) -> Executable:
    if isinstance(step, Call):
        return executable_of(step.routine, step.clears)
    return executable_for(cast(Operation, step), [each.type for each in step.results])


def _operands_of(steps: Sequence[Step]) -> tuple[list[Any], list[ir.Value]]:
    """Returns a fused group's inputs: its calls' Python numbers, and the leaves of their IR values."""
    numbers = [each for step in steps for each in step.numbers]
    plain = [each for each in numbers if not isinstance(each, ir.Value)]
    if len(plain) == len(numbers):
        return plain, []
    leaves = leaves_among(numbers)
    return plain, [leaf for leaf in leaves if not isinstance(leaf, ir.Const)]


def _wiring(calls: Sequence[Call]) -> tuple[tuple[int, ...], tuple[ir.Value, ...], tuple[ir.Param, ...]]:
    """Returns where the calls' numbers are IR values, those values in standard form, and its parameters."""
    numbers = [each for call in calls for each in call.numbers]
    places = tuple([at for at, each in enumerate(numbers) if isinstance(each, ir.Value)])
    return (places, *standardised([numbers[at] for at in places])[:2]) if places else ((), (), ())


_decided: dict[Hashable, list[tuple[GroupPlan, _FusedGroup | None]]] = {}


def _grouped(calls: Sequence[Call], transient: Collection[Storage]) -> Iterator[_Work]:
    """Divides calls with equal settings into groups. The answer is kept for scopes of the same form."""
    settings = place_residents((array for call in calls for array in call.arrays), calls[0].settings).take()
    driver = first_driver(settings)
    if not (driver and driver.fuses):
        yield from (_Work([x], "this tier takes calls singly" if at else None) for at, x in enumerate(calls))
        return
    slots: dict[Storage, int] = {}
    shapes = [
        (
            call.clears,
            proofs_of(call.routine).key(call.numbers),
            *[slots.setdefault(x, len(slots)) for x in call.arrays],
        )
        for call in calls
    ]
    exposed = [array for array in slots if array.exposed is not None]
    if len(exposed) > 1 and any(itertools.starmap(Storage.overlaps, itertools.combinations(exposed, 2))):
        why = "some arrays in the scope are different views of the same memory"
        yield from (_Work([call], why if at else None) for at, call in enumerate(calls))
        return
    places, values, params = _wiring(calls)
    options = driver.storage_bindings(settings.limits), settings.fusion
    form = (tuple(shapes), tuple([array in transient for array in slots]), places, options)
    key = (form, values, *[call.routine for call in calls])
    if key not in _decided:

        def partition() -> tuple[GroupPlan, ...]:
            from treadle.compiler.fusion.scopes import partition

            return partition(calls, transient, *options)

        names = [call.routine.digest for call in calls], describe(values, params.index)
        plans = cached(calls[0].name, ("partition", form, names), partition)
        keep(_decided, key, [(plan, _fused_group(plan, calls)) for plan in plans], 256)
    alone = settings.only(driver)
    for plan, group in _decided[key]:
        yield _Work([calls[at] for at in plan.calls], plan.why, group, alone)


def _fused_group(plan: GroupPlan, scope: Sequence[Call]) -> _FusedGroup | None:
    calls = [scope[at] for at in plan.calls]
    members = tuple([(call.routine, call.clears) for call in calls])
    return (
        _shared_group(members, plan._replace(calls=(), why=None), *_wiring(calls)) if plan.buffers else None
    )


class _FusedGroup:
    """The graph of a group. Its sizes are inputs, so that all scopes with such a group share it."""

    def __init__(
        self,
        members: Sequence[tuple[Routine, bool]],
        plan: GroupPlan,
        places: Sequence[int],
        values: Sequence[ir.Value],
        params: Sequence[ir.Param],
    ) -> None:
        uses = {x: (call, at) for call, buffers in enumerate(plan.buffers) for at, x in enumerate(buffers)}
        self.arguments = list(uses.values())
        """For each array of the graph, a call that takes it and its position there."""
        self.registers = plan.registers
        arrays = [ArrayName() for _ in uses]
        leaves = [Input("scalar", param.type) for param in params]
        computed = dict(
            zip(places, ir.substitute(values, dict(zip(params, leaves, strict=True))), strict=True)
        )
        types = enumerate(type for routine, _ in members for type in routine.param_types)
        numbers = [computed[at] if at in computed else Input("number", x, is_plain=True) for at, x in types]
        remaining, calls = iter(numbers), []
        for (routine, clears), buffers in zip(members, plan.buffers, strict=True):
            own = [next(remaining) for _ in routine.param_types]
            results = tuple(Held("result", type) for type in routine.result_types)
            calls.append(
                Call.of(routine, [arrays[at] for at in buffers], own, results=results, clears=clears)
            )
        registers, overwritten = (
            frozenset(arrays[at] for at in x) for x in (plan.registers, plan.overwritten)
        )
        inputs = [each for each in numbers if isinstance(each, Input) and each.is_plain] + leaves
        name = " + ".join(dict.fromkeys(call.name for call in calls))
        graph = Graph(name, [Fused([*calls], registers, overwritten)], inputs, [*results], arrays)
        self.executable = Executable(graph, "a fused group")

    def arrays_of(self, work: _Work) -> list[Storage]:
        return [work.steps[call].arrays[at] for call, at in self.arguments]

    def is_accepted(self, work: _Work) -> bool:
        """Whether the tier takes the group. One that needs an earlier group's results is assumed to pass."""
        numbers, leaves = _operands_of(work.steps)
        try:
            return bool(leaves or self.executable.choose(numbers, work.settings, self.arrays_of(work)))
        except TierError:
            return False


_shared_group = functools.lru_cache(maxsize=1024)(_FusedGroup)
