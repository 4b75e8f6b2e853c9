"""The executor: chooses a graph's tier, gets its schedule, and runs that. Callers hold the queue's lock."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import repeat
from typing import Any, NamedTuple, TypeVar

from treadle import ir, symbolic
from treadle.backends.base import DeviceNumber, Driver
from treadle.backends.registry import HOST
from treadle.bounded import keep
from treadle.compiler.schedule import CommandStep, FreeStep, LaunchStep, RepeatStep, Schedule, all_steps
from treadle.errors import Declined, TierError
from treadle.graph.graphs import Graph, graph_of, numbers_of
from treadle.graph.nodes import Allocate, Call, Draw, Operation, walk
from treadle.graph.routines import Routine
from treadle.graph.symbols import evaluator, folded, leaves_among, standardised
from treadle.runtime import foreign, queue, zeroed
from treadle.runtime.compiled import compiling, proofs_of, schedules_for
from treadle.runtime.launches import LoadedLaunch
from treadle.runtime.notices import preparing
from treadle.runtime.operands import Operands, Staging
from treadle.runtime.placement import Placer
from treadle.runtime.queue import Mark, on_host
from treadle.runtime.settings import Settings, pinned_to
from treadle.runtime.storage import Storage, new_storage
from treadle.runtime.tiers import candidates
from treadle.symbolic import Guards

T = TypeVar("T")


def on_first_tier(
    subject: str, settings: Settings, attempt: Callable[[Driver], T], remedy: str | None = None
) -> T:
    """Returns what `attempt` gives for the first tier that does not decline. Raises `TierError`."""
    reasons: dict[str, str] = {}
    for tier, driver in candidates(settings):
        try:
            if isinstance(driver, str):
                raise Declined(driver)
            return attempt(driver)
        except Declined as reason:
            reasons[tier] = str(reason)
    raise TierError(subject, reasons, foreign.REMEDY if settings.is_confined else remedy)


class Choice(NamedTuple):
    runner: Runner
    guards: Guards
    """Any numbers that satisfy these guards lead to the same tier and schedule."""


class Executable:
    """A graph, with the schedules that have been loaded for it."""

    def __init__(self, graph: Graph, subject: str, remedy: str | None = None) -> None:
        self.graph, self._subject, self._remedy = graph, subject, remedy
        # A program's calls were proved as it was recorded, and rely on none of its inputs.
        self._calls = [] if graph.is_program else [x for x in walk(graph.nodes) if isinstance(x, Call)]
        self._choices: dict[Hashable, Choice | None] = {}
        self._schedules: dict[Hashable, Callable[[Sequence[Any]], tuple[Guards, Schedule | str]]] = {}
        self._runners: dict[Hashable, Runner] = {}

    @functools.cached_property
    def relevant(self) -> tuple[int, ...]:
        """The positions of the inputs whose values the choice of a tier and schedule may depend on."""
        values = [call.numbers[at] for call in self._calls for at in proofs_of(call.routine).relevant]
        for node in () if self.graph.is_program else walk(self.graph.nodes):
            if isinstance(node, Operation):
                # Its passes are not known yet, and any integer may matter to them.
                values += (x for x, type in zip(node.numbers, node.number_types, strict=True) if type.is_int)
            elif isinstance(node, Allocate):
                values.append(node.nbytes)
            elif isinstance(node, Draw):
                values += (node.numbers[at] for at in node.pipeline.relevant(lambda x: proofs_of(x).relevant))
        leaves = set(leaves_among(values))
        return tuple(at for at, each in enumerate(self.graph.inputs) if each in leaves and each.is_plain)

    @functools.cached_property
    def placer(self) -> Placer:
        return Placer(self.graph)

    def run(self, operands: Operands, settings: Settings) -> tuple[list[Any], Mark | None]:
        """Returns the results and their mark. It waits if it writes a host array or nothing is resident."""
        if not settings.prefer or foreign.LIVE:
            settings = self.placer.place(operands, settings).take()
        runner, numbers = self.prepare(operands.numbers, settings, operands.arrays)
        if all(map(isinstance, operands.arrays, repeat(Storage))):
            results, marks = runner.run(operands.arrays, numbers, [operands.marks])
            if not operands.is_queued:
                runner.driver.submit()
                queue.raise_marked(marks[-1])
        else:
            results, marks = _run_staged(runner, operands, numbers)
        return (results, marks[-1]) if operands.is_queued else (on_host(results), None)

    def prepare(
        self, numbers: Sequence[Any], settings: Settings, arrays: Sequence[Any] = ()
    ) -> tuple[Runner, Sequence[Any]]:
        """Returns the runner and its numbers, which are read from their device if the choice needs them."""
        choice = self.choose(numbers, settings, arrays)
        if choice is None:
            choice = self.choose(numbers := on_host(numbers), settings, arrays)
            assert choice
        return choice.runner, numbers

    def choose(self, numbers: Sequence[Any], settings: Settings, arrays: Sequence[Any] = ()) -> Choice | None:
        """Picks a tier and a schedule, or returns None if numbers must first be read from their device."""
        places: tuple[tuple[int, Driver], ...] = ()
        if DeviceNumber in map(type, numbers):
            places = tuple([(at, x.driver) for at, x in enumerate(numbers) if type(x) is DeviceNumber])
            numbers = [None if type(each) is DeviceNumber else each for each in numbers]
        sizes = tuple(map(numbers.__getitem__, self.relevant))
        strides = self._strides(arrays) if foreign.LIVE else ()
        key = (settings, sizes, places, strides)
        if (choice := self._choices.get(key)) is None and key not in self._choices:
            known = dict(zip(self.relevant, sizes, strict=True))
            given = list(map(known.get, range(len(numbers))))
            with compiling():
                choice = keep(self._choices, key, self._choose(given, places, settings, strides))
        return choice

    def _strides(self, given: Sequence[Any]) -> tuple[tuple[int, ir.Strides], ...]:
        arrays = enumerate([*given, *self.graph.arrays[len(given) :]])
        return tuple([(at, x.strides) for at, x in arrays if isinstance(x, Storage) and x.strides])

    def _choose(
        self,
        numbers: list[Any],
        places: Sequence[tuple[int, Driver]],
        settings: Settings,
        strides: tuple[Any, ...],
    ) -> Choice | None:
        plain = self.graph.plain_numbers(numbers)
        for call in self._calls:
            proofs, given = proofs_of(call.routine), numbers_of(call, plain)
            summary = proofs.find(given)[1]
            if places and (summary.conflicts or (summary.order_may_change and None in proofs.key(given))):
                return None
            proofs.report_conflicts(summary)
        assumed, on_device = Guards(), tuple([at for at, _ in places])

        def attempt(driver: Driver) -> Choice | None:
            nonlocal assumed
            if any(home is not driver for _, home in places):
                return None
            key = (driver, settings.compile_options, on_device, strides)
            if key not in self._schedules:
                self._schedules[key] = schedules_for(self.graph, *key)
            guards, schedule = self._schedules[key](numbers)
            assumed &= guards
            if isinstance(schedule, str):
                raise Declined(schedule)
            return Choice(self._runner(schedule, driver, numbers), assumed)

        try:
            return on_first_tier(self._subject, settings, attempt, self._remedy)
        except TierError as error:
            # The CPU tier declines only an entry's barrier or texture, which is documented as a TypeError.
            if HOST.name in error.reasons and any(call.routine.kind == "entry" for call in self._calls):
                raise TypeError(str(error)) from None
            raise

    def _runner(self, schedule: Schedule, driver: Driver, numbers: Sequence[Any]) -> Runner:
        key = (id(schedule), driver, *[numbers[at] for at in inputs_used(schedule, len(numbers))])
        if found := self._runners.get(key):
            return found
        # A GPU's driver compiles the code that it is given. The CPU's code is finished.
        with preparing(f"`{self.graph.name}`", "other" if driver is HOST else "driver"):
            return keep(self._runners, key, Runner(self.graph, schedule, driver, numbers))


def _run_staged(runner: Runner, operands: Operands, numbers: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    staging = Staging(operands.arrays)
    try:
        results, marks = runner.run(staging.arrays, numbers, [operands.marks])
        if staging.is_written(runner.written) or not operands.is_queued:
            runner.driver.submit()
            queue.raise_marked(marks[-1])
            staging.copy_back(runner.written)
    finally:
        staging.release()
    return results, marks


def inputs_used(schedule: Schedule, count: int) -> list[int]:
    """Returns the positions, among `count` inputs, of those that loading a schedule reads."""
    launches = (step for step in all_steps(schedule.steps) if isinstance(step, LaunchStep))
    used = [at for step in launches for use in step.code.uses if (at := step.numbers[use]) < count]
    computed = [*(slot.nbytes for slot in schedule.temporaries), *schedule.registers]
    expressions = [each for each in computed if type(each) is tuple]
    return used + sorted({at for each in expressions for at in symbolic.positions_in(each)})


class Runner:
    """A schedule that is loaded on a driver, with the temporaries that it retains. Raises `Declined`."""

    def __init__(self, graph: Graph, schedule: Schedule, driver: Driver, numbers: Sequence[Any]) -> None:
        self.graph, self.schedule, self.driver = graph, schedule, driver
        slots: list[tuple[int, Any]] = [
            (at, slot._replace(nbytes=symbolic.evaluate(slot.nbytes, numbers)))
            for at, slot in enumerate(schedule.temporaries, len(graph.arrays))
        ]
        retained = {at: new_storage(x.nbytes, x.itemsize) for at, x in slots if x.is_retained}
        self._registers = [
            symbolic.evaluate(x, numbers) if type(x) is tuple else x for x in schedule.registers
        ]
        self._retained = [retained.get(at) for at, _ in slots]
        self._transient = [(at, slot) for at, slot in slots if not (slot.is_retained or slot.is_zeroed)]
        self._zeroed = {at: slot.nbytes for at, slot in slots if slot.is_zeroed}
        steps, given = list(all_steps(schedule.steps)), [*numbers, *self._registers]
        self.launches = {
            id(step): LoadedLaunch(step, driver, given, retained)
            for step in steps
            if type(step) is LaunchStep
        }
        calls = [call for launch in self.launches.values() for call in launch.step.calls]
        self.written = frozenset(slot for call in calls for slot in call.writes)
        """The places of the arrays that its launches write."""
        self.used = self.written.union(
            *(call.takes for call in calls), *(step.arrays for step in steps if type(step) is CommandStep)
        )

    def only_launch(self, inputs: Sequence[Any]) -> tuple[LoadedLaunch, list[Any]] | None:
        """If a run is nothing but one launch, gives that and the numbers that it takes."""
        steps, numbers = self.schedule.steps, [*inputs, *self._registers]
        if (
            len(steps) != 1
            or type(steps[0]) is not LaunchStep
            or self.schedule.temporaries
            or self.schedule.cleared
        ):
            return None
        return self.launches[id(steps[0])], [numbers[at] for at in steps[0].numbers]

    def run(
        self, given: Sequence[Any], inputs: Sequence[Any], taken: Sequence[Iterable[Mark | None]]
    ) -> tuple[list[Any], list[Mark | None]]:
        """Gives the results, and the marks of the last launch's calls.

        `given` has storage for the first of the graph's arrays, and the rest stand for themselves. `taken`
        has the marks of the Scalars that the graph is given: one list, or one for each call of a fused group.
        """
        schedule = self.schedule
        arrays: list[Any] = [*given, *self.graph.arrays[len(given) :], *self._retained]
        numbers = [*inputs, *self._registers]
        for at, (nbytes, itemsize, is_blank, *_) in self._transient:
            arrays[at] = new_storage(nbytes, itemsize, is_blank=is_blank, is_transient=True)
        for at in schedule.cleared:
            arrays[at].mark = None
        zeros = zeroed.take(self.driver, max(self._zeroed.values())) if self._zeroed else None
        for at in self._zeroed:
            arrays[at] = zeros
        marks = self._run(schedule.steps, arrays, numbers, taken)
        # A tier that runs a call at once stops at a failure, before the loop that would clear the memory.
        if zeros and not (self.driver.runs_in_order and any(marks)):
            zeroed.give_back(self.driver, zeros)
        return [*map(numbers.__getitem__, schedule.results)], marks

    def _run(
        self, steps: Sequence[Any], arrays: list[Any], numbers: list[Any], taken: Sequence[Iterable[Any]]
    ) -> list[Mark | None]:
        marks: list[Mark | None] = [None]
        for step in steps:
            if type(step) is LaunchStep:
                marks = self.launches[id(step)].run(arrays, numbers, taken)
                if step.results:
                    taken = [marks]
            elif type(step) is FreeStep:
                for at in step.arrays:
                    arrays[at].free()
            elif type(step) is RepeatStep:
                for _ in range(step.trips):
                    (mark,) = self._run(step.body, arrays, numbers, taken)
                    # A `DeviceNumber` is truthy, so on a GPU the loop goes on, with its commands gated off.
                    if (mark and mark.failure) or not numbers[step.running]:
                        break
            else:
                self._command(step, arrays, numbers)
        return marks

    def _command(self, step: CommandStep, arrays: Sequence[Any], numbers: Sequence[Any]) -> None:
        node = self.graph.commands[step.command]
        inputs = dict(zip(self.graph.inputs, numbers, strict=False))
        given = list(node.numbers)
        for at, register in step.computed:
            given[at] = numbers[register]
        # Each is computed by itself, so that one which the host can compute stays on the host.
        given = [evaluate([x], inputs.__getitem__)[0] if isinstance(x, ir.Value) else x for x in given]
        if step.gate is not None:
            given[node.action.gate] = compute(_GATE, [numbers[step.gate], given[node.action.gate]])[0]
        node.action.run(Operands([arrays[at] for at in step.arrays], given, [arrays[step.state].mark]))


_IS_OPEN, _COUNT = ir.Param("is_open", ir.BOOL), ir.Param("count", ir.I32)
_GATE = evaluator((ir.select(_IS_OPEN, _COUNT, 0),), (_IS_OPEN, _COUNT))


def _call(routine: Routine, clears: bool = False) -> Executable:
    graph = graph_of(Call.of(routine, [], [], clears=clears), routine.param_types, routine.result_types)
    return Executable(graph, f"{routine.kind} `{routine.name}`")


_clearing_call = functools.partial(_call, clears=True)


def executable_of(routine: Routine, clears: bool = False) -> Executable:
    """Returns the executable of one call. With `clears`, the call removes the marks of what it writes."""
    return routine.derived(_clearing_call if clears else _call)


_operations: dict[Hashable, Executable] = {}


def executable_for(node: Operation, result_types: Sequence[ir.ScalarType]) -> Executable:
    """Returns the executable that runs operations like this one, on arrays of any length."""
    key = (node.name, node.parameters, node.functions, len(node.numbers))
    if found := _operations.get(key):
        return found
    graph = graph_of(node, node.number_types, result_types)
    return keep(_operations, key, Executable(graph, f"`td.{node.name}`"), 256)


def home_of(numbers: Iterable[Any]) -> Driver:
    """Returns the driver that holds some numbers. Computing with them elsewhere would mean waiting."""
    return next((each.driver for each in numbers if type(each) is DeviceNumber), HOST)


def compute(routine: Routine, numbers: list[Any]) -> Sequence[Any]:
    home = home_of(numbers)
    results = folded(routine.function, numbers) if home is HOST else None
    return results or executable_of(routine).run(Operands([], numbers), pinned_to(home))[0]


def evaluate(numbers: Sequence[Any], number_of: Callable[[Any], Any]) -> list[Any]:
    """Computes the IR values among a recorded step's numbers, given a function that looks their leaves up."""
    operations = list(dict.fromkeys(each for each in numbers if isinstance(each, ir.Op)))
    computed: dict[ir.Value, Any] = {}
    if operations:
        standard, params, leaves = standardised(operations)
        results = compute(evaluator(standard, params), list(map(number_of, leaves)))
        computed = dict(zip(operations, results, strict=True))

    def number(given: Any) -> Any:
        if isinstance(given, ir.Const):
            return given.value
        return (computed[given] if given.args else number_of(given)) if isinstance(given, ir.Value) else given

    return list(map(number, numbers))
