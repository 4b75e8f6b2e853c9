"""One recording of a program: its graph, what that depends on, and how results come out of a replay."""

from __future__ import annotations

import collections
import dataclasses
import functools
import gc
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from treadle import ir
from treadle.backends.base import Driver
from treadle.errors import CompileError, Declined, Span
from treadle.graph.graphs import Graph
from treadle.graph.nodes import Allocate, Call, Input, Operation, as_value, substitute, walk
from treadle.lang.callables import Constant
from treadle.lang.types import ValueType, scalar_type
from treadle.recording import arenas
from treadle.recording.control import carried_types
from treadle.recording.control.carrying import is_number
from treadle.recording.guards.inspection import members_at_any_depth, only_steps
from treadle.recording.guards.kinds import HostGuards, Incomparable
from treadle.recording.invocations import Invocation, PlainFloat, is_host_array, is_plain
from treadle.recording.recorders import ProgramRecorder
from treadle.recording.replays import Replay
from treadle.recording.structures import flatten, leaves_of, mapped, parts_of, rebuilt, taken_apart
from treadle.runtime import deferral
from treadle.runtime.creation import copy
from treadle.runtime.residents import Resident
from treadle.runtime.scalars import Scalar, WeakScalar, Widening, is_weak, makes_weak_scalars, scalar
from treadle.runtime.settings import Settings, current
from treadle.runtime.storage import Storage, new_storage
from treadle.structured.counts import Count, Stored
from treadle.structured.resources import Counter


class _Number(NamedTuple):
    type: ValueType
    start: int


class _Array(NamedTuple):
    output: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class _Update(NamedTuple):
    """An argument that wants to know when a replay writes it."""

    place: int
    """Among the records of an invocation."""
    storages: list[Storage]
    parts: list[Any]
    """Those that its stand-in ended with."""
    arrays: dict[int, int]
    """For each of those that is an array, where the caller's own is among the leaves of an invocation."""


class _Hole:
    """In the pattern of a result, a leaf that each replay fills."""

    def __init__(self, filling: _Number | _Array) -> None:
        self.filling = filling


def detached(result: Any, is_own: Callable[[Storage], bool]) -> Any:
    """With Scalars for numbers, and copies of the arrays that a later call could change."""
    copies: dict[int, Resident] = {}

    def detach(leaf: Any) -> Any:
        if is_number(leaf) and not isinstance(leaf, Enum):
            made = scalar(leaf)
            if is_weak(leaf) and makes_weak_scalars():
                # Another program called this one, and may yet take the number in 64 bits.
                return WeakScalar(made, Widening(lambda wide: wide, [leaf]))
            return Scalar(made._type, made._numbers, made._mark)
        if is_host_array(leaf) or (isinstance(leaf, Resident) and not is_own(leaf._live_storage())):
            if id(leaf) not in copies:
                copies[id(leaf)] = copy(leaf)
            return copies[id(leaf)]
        return leaf

    return _outside_resources(
        result,
        detach,
        lambda resource: mapped(resource, lambda leaf: leaf if is_number(leaf) else detach(leaf)),
    )


def on_the_host(result: Any) -> Any:
    def read(leaf: Any) -> Any:
        return leaf.read() if isinstance(leaf, (Scalar, Resident)) else leaf

    return _outside_resources(
        result, read, lambda resource: resource.read() if isinstance(resource, (Stored, Count)) else resource
    )


def _outside_resources(value: Any, leaf: Callable[[Any], Any], resource: Callable[[Any], Any]) -> Any:
    """The numbers inside a resource, or an object with parts of its own, are no results."""
    if isinstance(value, (Stored, Count, Counter)) or hasattr(type(value), "__treadle_parts__"):
        return resource(value)
    parts = parts_of(value)
    return (
        leaf(value)
        if parts is None
        else rebuilt(value, [_outside_resources(part, leaf, resource) for part in parts])
    )


class Recording:
    _updates: Sequence[_Update] = ()

    def __init__(
        self, program: Any, invocation: Invocation, span: Span, run: Callable[[tuple[Any, ...]], Any]
    ) -> None:
        """`run` calls the program's rewritten function."""
        self._span = span
        self._program = program
        self._replays: dict[Hashable, Replay] = {}
        self.widened_scalars: list[int] = []
        """The positions, among a call's Scalars, of the `float` arguments that reach a 64-bit type."""
        self._wide_inputs: dict[Input, Input] = {}
        self.carried_types: carried_types.RecordedTypes = {}
        self.arena = arenas.Arena()
        self.graph = graph = Graph(program.__name__, [], [], [], [], is_program=True)
        recorder = ProgramRecorder(program)
        observer, keys = recorder.observer, only_steps(members_at_any_depth(invocation.args))
        times_given = collections.Counter(id(value) for _, value in invocation.constants)
        for name, value in [(program.__name__, program), *invocation.constants]:
            observer.captured.add(value, name, keys.get(id(value)) if times_given[id(value)] == 1 else None)
        for record in invocation.records:
            observer.captured.add(type(record), type(record).__name__)
        extras = invocation.extras()
        for (at, key), value in extras.items():
            observer.captured.add_attribute(type(invocation.records[at]).__name__, key, value)

        def follow() -> None:
            self._pattern = self._record(recorder, invocation, run)
            observer.captured.flush()

        try:
            with (
                deferral.recording(recorder),
                arenas.within(self.arena),
                carried_types.using(self.carried_types),
            ):
                observer.observe(follow)
            if recorder.failure:
                raise recorder.failure
        except BaseException:
            recorder.births.clear()
            raise
        finally:
            recorder.is_open = False
            graph.slots = {slot._array._storage: slot.offset for slot in self.arena._slots}
            self._release(recorder)
        steps = [node for node in walk(recorder.nodes) if isinstance(node, (Call, Operation))]
        made_under = (step.settings.prefer for step in steps)
        self._demands = [each for each in dict.fromkeys(made_under) if each and each != current().prefer]
        """The lists of tiers that the program's own text set for some of its calls."""
        self.has_entries = any(isinstance(step, Call) and step.routine.kind == "entry" for step in steps)
        """An entry is translated again for each device, with what it captures at that time."""
        graph.nodes, graph.arena_bytes = recorder.nodes, self.arena._end
        graph.inputs += recorder.inputs.values()
        self._captured = [Scalar(scalar_type(each.type), (each.number,)) for each in recorder.inputs.values()]
        self._marks = list(recorder.marks)
        self._may_have_read = observer.captured.attribute_test()
        self._extras = self._read_among(extras)
        self.guards = HostGuards(observer.guards())
        self._watched = observer.captured.deferring
        self._pass_unrounded(self._wide_inputs)
        pinned = (graph.inputs.index(self._wide_inputs.get(each, each)) for each in recorder.pinned)
        self._pinned = [(at, invocation.numbers[at]) for at in pinned]

    def _pass_unrounded(self, wide: Mapping[Input, Input]) -> None:
        """Each argument is passed once, so the graph rounds those that it uses in both widths."""
        if wide:
            graph = self.graph
            rewriter = ir.Rewriter({narrow: ir.cast(each, narrow.type) for narrow, each in wide.items()})
            substitute(graph.nodes, rewriter)
            graph.results = list(rewriter.values(graph.results))
            graph.inputs = [wide.get(each, each) for each in graph.inputs]

    def _record(
        self, recorder: ProgramRecorder, invocation: Invocation, run: Callable[[tuple[Any, ...]], Any]
    ) -> Any:
        graph = self.graph
        graph.arguments = [
            Storage(array.nbytes, getattr(array, "itemsize", 0)) for array in invocation.arrays
        ]
        scalars = enumerate(invocation.scalars)
        made: dict[int, Any] = {}

        def widen(position: int, narrow: Input, number: ir.Number | None) -> Scalar:
            self.widened_scalars.append(position)
            self._wide_inputs[narrow] = wide = Input(narrow.name, ir.F64, number, is_plain=True)
            return recorder.scalar_of(scalar_type(ir.F64), [wide])

        def stand_in(leaf: Any) -> Any:
            if isinstance(leaf, Scalar):
                position, given = next(scalars)
                pairs = zip(given._type.leaves, given._numbers, strict=True)
                inputs = [
                    Input("argument", kind.loaded, number, is_plain=is_plain(given))
                    for (_, kind), number in pairs
                ]
                graph.inputs += inputs
                number = recorder.scalar_of(given._type, inputs)
                if not isinstance(given, PlainFloat):
                    return number
                return WeakScalar(
                    number, Widening(functools.partial(widen, position, inputs[0], given.literal))
                )
            if (isinstance(leaf, Resident) or is_host_array(leaf)) and id(leaf) not in made:
                made[id(leaf)] = recorder.stand_in(leaf, graph.arguments[invocation.place_of(leaf)])
            return made.get(id(leaf), leaf)

        args = invocation.with_leaves([stand_in(leaf) for leaf in invocation.leaves])
        holders = [
            each for each in args if any(isinstance(leaf, (Resident, Scalar)) for leaf in leaves_of(each))
        ]
        shape, before = taken_apart(holders)
        result = detached(run(args), lambda storage: recorder.births.get(storage) == 0)
        shape_after, after = taken_apart(holders)
        if shape_after != shape or any(
            a is not b and not hasattr(type(a), "__treadle_join__")
            for a, b in zip(before, after, strict=True)
        ):
            raise CompileError(
                "the program changes one of its arguments as a Python object, which a replay "
                "would not repeat",
                self._span,
                "Return the new value, or write into its arrays.",
            )
        self._updates = list(_updates_of(args))
        holes: dict[int, _Hole] = {}
        return mapped(result, lambda leaf: holes.get(id(leaf)) or self._hole(recorder, leaf, holes))

    def _hole(self, recorder: ProgramRecorder, leaf: Any, holes: dict[int, _Hole]) -> Any:
        graph = self.graph
        if isinstance(leaf, Scalar):
            holes[id(leaf)] = _Hole(_Number(leaf._type, len(graph.results)))
            pairs = zip(recorder.numbers_of(leaf), leaf._type.leaves, strict=True)
            graph.results += (as_value(number, kind.loaded) for number, (_, kind) in pairs)
        elif isinstance(leaf, Resident):
            graph.outputs += [] if leaf._storage in graph.outputs else [leaf._storage]
            holes[id(leaf)] = _Hole(_Array(graph.outputs.index(leaf._storage), leaf.shape, leaf.dtype))
        elif recorder.observer.captured.is_new_object(leaf):
            raise CompileError(
                f"a program cannot return a {type(leaf).__name__} that it made, since a replay makes none",
                self._span,
                "Return numbers and arrays, in tuples, dicts or dataclasses.",
            )
        return holes.get(id(leaf), leaf)

    def _release(self, recorder: ProgramRecorder) -> None:
        """An array that the host still holds stays, and each replay writes it. Stand-ins mean nothing now."""

        def held() -> Iterator[Resident]:
            return (resident for each in recorder.residents if (resident := each()) is not None)

        def is_keepable(resident: Resident) -> bool:
            return recorder.births.get(resident._storage) == 0 and resident._storage not in self.graph.outputs

        if any(map(is_keepable, held())):
            gc.collect()
        self.graph.kept = list(dict.fromkeys(each._storage for each in held() if is_keepable(each)))
        for resident in held():
            if resident._storage in recorder.own and not is_keepable(resident):
                resident._key = None
        # Nothing was ever stored in the others, and `td.memory()` should not count them.
        for storage in recorder.births.keys() - self.graph.kept:
            storage.pattern = None
        recorder.abandon_scalars(
            "this Scalar was made while a program was being recorded; return it from there"
        )

    def is_current(self) -> bool:
        """Whether what it captured is still the same."""
        return self.guards.hold()

    def incomparable(self) -> dict[str, str]:
        """What it read that makes every call record anew, by name."""
        return {each.name: each.what for each in self.guards.all if isinstance(each, Incomparable)}

    def _read_among(self, extras: dict[tuple[int, str], Any]) -> dict[tuple[int, str], Constant]:
        return {place: Constant(value) for place, value in extras.items() if self._may_have_read(place[1])}

    def is_valid(self, invocation: Invocation) -> bool:
        if invocation.records and self._read_among(invocation.extras()) != self._extras:
            return False
        return all(invocation.numbers[at] == number for at, number in self._pinned) and self.is_current()

    def replay_for(self, invocation: Invocation, driver: Driver, settings: Settings) -> Replay:
        """Raises `Declined`."""
        for tiers in self._demands:
            if driver.name not in tiers:
                raise Declined(f"a td.using block or an nn.Device in it asks for {' or '.join(tiers)}")
        plain = self._replay((), invocation, driver, settings)
        same = tuple(
            (at, each)
            for at, each in enumerate(invocation.arrays)
            if isinstance(each, Storage) and each in plain.captured
        )
        return self._replay(same, invocation, driver, settings) if same else plain

    def _replay(
        self,
        same: tuple[tuple[int, Storage], ...],
        invocation: Invocation,
        driver: Driver,
        settings: Settings,
    ) -> Replay:
        if (same, driver) not in self._replays:
            graph = dataclasses.replace(self.graph, aliases={self.graph.arguments[at]: x for at, x in same})
            numbers = [*invocation.numbers, *(each._numbers[0] for each in self._captured)]
            replay = Replay(graph, driver, settings, numbers)
            # A carried name hides from the recorder which array a call writes.
            born = {node.array for node in walk(graph.nodes) if isinstance(node, Allocate)}
            for storage in replay.written.intersection(replay.captured) - born:
                storage.require_writable()
            self._replays[same, driver] = replay
        return self._replays[same, driver]

    def prepare(self, replay: Replay, invocation: Invocation) -> list[Storage]:
        """Checks a call, adds the Scalars that were captured, and gives the storages of its results."""
        graph = self.graph
        replay.require_captured(invocation.subject)
        if not all(type(array) is Storage for array in invocation.arrays):
            invocation.check_host_arrays([storage in replay.written for storage in graph.arguments])
        for storage, array in zip(graph.arguments, invocation.arrays, strict=True):
            if type(array) is Storage and array.read_only_because is not None and storage in replay.written:
                array.require_writable()
        for place, storages, parts, arrays in self._updates:
            if not replay.written.isdisjoint(storages):
                own = (invocation.leaves[arrays[at]] if at in arrays else x for at, x in enumerate(parts))
                record, others = invocation.records[place], [*invocation.records, *self._watched]
                invocation.afterwards.append(record.__treadle_writing__(tuple(own), others))
        invocation.numbers += (each._numbers[0] for each in self._captured)
        invocation.marks += self._marks
        return [new_storage(storage.nbytes, storage.itemsize) for storage in graph.outputs]

    def run(self, replay: Replay, invocation: Invocation) -> Any:
        outputs = self.prepare(replay, invocation)
        invocation.arrays += outputs
        deferral.require_settled(invocation.marks)
        result = self.result(*replay.executable.run(invocation, replay.settings), outputs, invocation)
        return result if invocation.is_queued else on_the_host(result)

    def result(
        self, numbers: Sequence[Any], mark: Any, outputs: list[Storage], invocation: Invocation
    ) -> Any:
        """What the program returns, once the replay is queued."""
        for finish in invocation.afterwards:
            finish()
        made: dict[int, Any] = {}
        owners: dict[int, Resident] = {}

        def fill(leaf: Any) -> Any:
            if type(leaf) is not _Hole:
                return leaf
            if id(leaf) not in made:
                made[id(leaf)] = _filled(leaf.filling, numbers, mark, outputs, owners)
            return made[id(leaf)]

        return mapped(self._pattern, fill)


def _updates_of(args: tuple[Any, ...]) -> Iterator[_Update]:
    leaves: list[Any] = []
    records: list[Any] = []
    flatten(args, leaves, records)
    places = {id(leaf): at for at, leaf in enumerate(leaves)}
    for place, record in enumerate(records):
        if hasattr(type(record), "__treadle_writing__"):
            parts = list(record.__treadle_parts__())
            arrays = {at: places[id(each)] for at, each in enumerate(parts) if isinstance(each, Resident)}
            yield _Update(place, [parts[at]._storage for at in arrays], parts, arrays)


def _filled(
    filling: _Number | _Array,
    numbers: Sequence[Any],
    mark: Any,
    outputs: list[Storage],
    owners: dict[int, Resident],
) -> Any:
    if isinstance(filling, _Array):
        if filling.output in owners:
            return owners[filling.output].reshape(filling.shape)
        return owners.setdefault(
            filling.output, Resident(filling.shape, filling.dtype, outputs[filling.output])
        )
    return Scalar(filling.type, tuple(numbers[filling.start : filling.start + filling.type.count]), mark)
