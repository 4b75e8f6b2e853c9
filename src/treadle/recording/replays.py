"""Runs a program's graph again for each call, whether it was recorded here or loaded from a file."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from treadle.backends.base import DeviceNumber, Driver
from treadle.errors import Declined, TierError
from treadle.graph.graphs import Graph
from treadle.graph.nodes import Action, Allocate, Node, walk
from treadle.recording.invocations import Invocation
from treadle.recording.results import ResultMaker, on_the_host
from treadle.runtime import deferral, queue
from treadle.runtime.executor import Executable
from treadle.runtime.operands import Operands
from treadle.runtime.placement import Placer
from treadle.runtime.settings import Settings
from treadle.runtime.storage import Storage, new_storage
from treadle.runtime.striding import slices_overlap

if TYPE_CHECKING:
    from treadle.compiler.programs.functions import LoweredProgram

_NUMBER, _NBYTES = attrgetter("number"), attrgetter("nbytes")


class WriteHook(NamedTuple):
    """An argument that wants to know when a replay writes it."""

    place: int
    """The argument's position in `Invocation.records`."""
    storages: list[Storage]
    parts: list[Any]
    """The parts that its stand-in had when the recording ended."""
    arrays: dict[int, int]
    """For each part that is an array, the position of the caller's own in `Invocation.leaves`."""


class Replayable:
    """A program's graph, with what a call needs beside it. Callers hold the queue's lock."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.pattern: Any = None
        """What the program returned, with a hole for each Scalar and array."""
        self.pinned: list[tuple[int, Any]] = []
        """The inputs whose values the graph relies on, by position."""
        self.marks: list[Any] = []
        """The marks of the Scalars that the program captured, whose numbers are the graph's last inputs."""
        self.demands: list[tuple[str, ...]] = []
        """The `prefer` lists that the program itself set for some of its calls, as with `td.using`."""
        self.write_hooks: list[WriteHook] = []
        self.watched: Sequence[Any] = ()
        """The captured objects that are passed to each write hook, beside the arguments."""
        self.drivers: dict[Settings, Driver] = {}
        """The tier that accepted it, for each order in which tiers were tried."""
        self._replays: dict[Hashable, Replay] = {}

    @property
    def replays(self) -> list[Replay]:
        return list(self._replays.values())

    @functools.cached_property
    def placer(self) -> Placer:
        return Placer(self.graph)

    @functools.cached_property
    def _results(self) -> ResultMaker:
        return ResultMaker(self.pattern)

    def place(self, operands: Operands, settings: Settings) -> Settings:
        """Chooses the first tier to try. If its own text insists on one, as tensors do, it is that one."""
        for tiers in () if settings.prefer else self.demands:
            if len(tiers) == 1:
                return settings.led_by(tiers[0])
        return self.placer.place(operands, settings).take()

    def numbers_for(self, given: Sequence[Any]) -> list[Any]:
        """Returns the graph's inputs: a call's numbers, and then those of the captured Scalars."""
        return [*given, *map(_NUMBER, self.graph.inputs[len(given) :])]

    def replay_for(self, operands: Operands, driver: Driver, settings: Settings) -> Replay:
        """Returns the replay on one driver, given which arguments are also captured. Raises `Declined`."""
        for tiers in self.demands:
            if driver.name not in tiers:
                raise Declined(f"a td.using block or an nn.Device in it asks for {' or '.join(tiers)}")
        plain = self._replay((), operands, driver, settings)
        if plain.captured_ids.isdisjoint(map(id, operands.arrays)):
            return plain
        pairs = zip(self.graph.arguments, operands.arrays, strict=False)
        aliases = tuple([pair for pair in pairs if id(pair[1]) in plain.captured_ids])
        return self._replay(aliases, operands, driver, settings)

    def _replay(
        self, aliases: tuple[Any, ...], operands: Operands, driver: Driver, settings: Settings
    ) -> Replay:
        key = (aliases, driver, settings.compile_options)
        if found := self._replays.get(key):
            return found
        graph = replace(self.graph, aliases=dict(aliases))
        self._replays[key] = Replay(graph, driver, settings, self.numbers_for(operands.numbers))
        return self._replays[key]

    def call(self, replay: Replay, invocation: Invocation) -> Any:
        """Runs a replay, or gives it its turn in the fuse scope that is open."""
        graph, recorder = replay.graph, deferral.active()
        if recorder and not invocation.is_queued and (graph.results or graph.outputs):
            recorder.refuse(
                f"waiting for {invocation.subject}, which has nothing resident among its arguments,"
            )
        slices = replay.check(invocation)
        if queue.attended and not recorder:
            queue.attend()
        afterwards = []
        for place, storages, parts, arrays in self.write_hooks:
            if not replay.written.isdisjoint(storages):
                own = (invocation.leaves[arrays[at]] if at in arrays else x for at, x in enumerate(parts))
                others = [*invocation.records, *self.watched]
                afterwards.append(invocation.records[place].__treadle_writing__(tuple(own), others))
        outputs = [new_storage(storage.nbytes, storage.itemsize) for storage in graph.outputs]
        invocation.arrays += outputs
        invocation.numbers = self.numbers_for(invocation.numbers)
        invocation.marks += self.marks
        numbers, mark = replay.defer(recorder, invocation) if recorder else replay.run(invocation)
        for dense in slices:
            assert dense.write_back
            dense.write_back(dense)
        for finish in afterwards:
            finish()
        result = self._results.filled(numbers, mark, outputs)
        return result if invocation.is_queued or recorder else on_the_host(result)


class Replay:
    """A program's graph on the tier that accepted it. `numbers` are a first call's. Raises `Declined`."""

    def __init__(self, graph: Graph, driver: Driver, settings: Settings, numbers: Sequence[Any]) -> None:
        self.graph, self.driver, self.settings = graph, driver, settings.only(driver)
        self.executable = Executable(graph, f"program `{graph.name}`")
        # A number on another tier's device will be read before each run, so only its place matters here.
        here = [0 if type(each) is DeviceNumber and each.driver is not driver else each for each in numbers]
        try:
            self.runner = self.executable.prepare(here, self.settings)[0]
        except TierError as error:
            raise Declined(error.reasons[driver.name]) from None
        arrays, first = graph.arrays, len(graph.arguments) + len(graph.outputs)
        self.written = {array for at, array in enumerate(arrays) if at in self.runner.written}
        self.captured = {x: x.nbytes for at, x in enumerate(arrays) if at >= first and at in self.runner.used}
        """The storages that it uses without being given them, each with the size that it relies on."""
        self.captured_ids, self._sizes = frozenset(map(id, self.captured)), [*self.captured.values()]
        self._frees_seen: list[int] = []
        self._writes = [name in self.written for name in graph.arguments]
        self._exposed = any(storage.exposed is not None for storage in self.captured)
        # A carried name hides from the recorder which array a call writes, so it could not check this.
        allocated = {node.array for node in walk(graph.nodes) if isinstance(node, Allocate)}
        for storage in self.written.intersection(self.captured) - allocated:
            storage.require_writable()

    def require_captured(self, subject: str) -> None:
        if [*map(_NBYTES, self.captured)] != self._sizes:
            raise TypeError(f"{subject} uses a Resident that has since been destroyed or resized")

    def check(self, invocation: Invocation) -> list[Storage]:
        """Refuses arguments that it cannot take. Returns the copies of slices that it writes."""
        if self._frees_seen != Storage.frees:
            self.require_captured(invocation.subject)
            self._frees_seen = Storage.frees.copy()
        may_overlap, slices = self._exposed, []
        for array, is_written in zip(invocation.arrays, self._writes, strict=True):
            if type(array) is not Storage or array.exposed is not None:
                may_overlap = True
            elif array.write_back:
                slices += [array] * is_written
                self._require_apart(invocation)
            elif is_written and array.read_only_because is not None:
                array.require_writable()
        if may_overlap:
            captured = {x: x in self.written for x in self.captured if x.exposed is not None}
            invocation.check_sharing(self._writes, captured)
        return slices

    def _require_apart(self, invocation: Invocation) -> None:
        writes = [*self._writes, *(each in self.written for each in self.captured)]
        if slices_overlap([*invocation.arrays, *self.captured], writes):
            raise TypeError(
                f"{invocation.subject} is given a slice that overlaps another of its arrays, and writes "
                "one of them; pass td.copy() of one, or pass the whole array and slice it inside"
            )

    def run(self, operands: Operands) -> deferral.Outcome:
        deferral.require_settled(operands.marks)
        return self.executable.run(operands, self.settings)

    def defer(self, recorder: deferral.Recorder, operands: Operands) -> deferral.Outcome:
        """Records the replay in a fuse scope. Captured arrays become operands, so the scope can swap them."""
        graph = self.graph
        names = [*graph.arguments, *graph.outputs, *self.captured]

        def run(later: Operands) -> deferral.Outcome:
            given = dict(zip(names, later.arrays, strict=True))
            later.arrays = [given.get(array, array) for array in graph.arrays]
            return self.run(later)

        operands.arrays += self.captured
        writes, types = [name in self.written for name in names], [value.type for value in graph.results]
        return recorder.command(graph.name, Action(run), operands, writes, types)

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """The graph's nodes as this tier runs them, with each operation as a section of its passes."""
        from treadle.compiler.pipeline import expand

        return expand(self.graph.nodes, self.driver.entry_target(self.settings.limits))

    @functools.cached_property
    def lowered(self) -> LoweredProgram:
        """What the compiler makes of the graph on the way to a schedule, for `plan.explain()`."""
        from treadle.compiler.builder import ScheduleBuilder
        from treadle.compiler.pipeline import run_passes

        builder = ScheduleBuilder(self.graph, self.driver, self.settings.compile_options, (), ())
        return cast("LoweredProgram", run_passes(builder, emits=False))
