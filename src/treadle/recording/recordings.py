"""One recording of a program: its graph, and what that depends on."""

from __future__ import annotations

import collections
import dataclasses
import functools
import gc
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from treadle import ir
from treadle.errors import CompileError, Span
from treadle.graph.graphs import Graph
from treadle.graph.nodes import Call, Input, Operation, as_value, substitute, walk
from treadle.lang.callables import Constant
from treadle.lang.types import scalar_type
from treadle.recording import arenas
from treadle.recording.control import carried_types
from treadle.recording.guards.inspection import members_at_any_depth, only_steps
from treadle.recording.guards.kinds import HostGuards, Incomparable
from treadle.recording.invocations import Invocation, PlainFloat, is_host_array, is_plain
from treadle.recording.recorders import ProgramRecorder
from treadle.recording.replays import Replayable, WriteHook
from treadle.recording.results import ArrayHole, ScalarHole, detached
from treadle.recording.structures import flatten, leaves_of, mapped, taken_apart
from treadle.runtime import deferral
from treadle.runtime.residents import LAYOUT, Resident, raw_storage
from treadle.runtime.scalars import Scalar, WeakScalar, Widening, raw_numbers, value_type
from treadle.runtime.settings import current
from treadle.runtime.storage import Storage


class Recording(Replayable):
    def __init__(
        self, program: Any, invocation: Invocation, span: Span, run: Callable[[tuple[Any, ...]], Any]
    ) -> None:
        """Records the program by calling `run`, which is its rewritten function, on stand-ins."""
        self._span = span
        self.program = program
        self.array_names = list(invocation.names)
        """For each array among the arguments, the name of its parameter."""
        self.constants = invocation.constants
        """The other objects among the arguments, each with the name of its parameter."""
        self.widened_scalars: list[int] = []
        """The positions, among a call's Scalars, of the `float` arguments that reach a 64-bit type."""
        self._wide_inputs: dict[Input, Input] = {}
        self.carried_types: carried_types.RecordedTypes = {}
        self.arena = arenas.Arena()
        super().__init__(graph := Graph(program.__name__, [], [], [], [], is_program=True))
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
            self.pattern = self._record(recorder, invocation, run)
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
            recorder.allocated.clear()
            raise
        finally:
            recorder.is_open = False
            graph.slots = {storage: slot.offset for storage, slot in arenas.slots_of(self.arena).items()}
            self._release(recorder)
        steps = [node for node in walk(recorder.nodes) if isinstance(node, (Call, Operation))]
        made_under = (step.settings.prefer for step in steps if step.settings)
        self.demands = [each for each in dict.fromkeys(made_under) if each and each != current().prefer]
        self.has_entries = any(isinstance(step, Call) and step.routine.kind == "entry" for step in steps)
        """Whether it calls an entry, which is translated again for each device with its captures then."""
        graph.nodes, graph.arena_bytes = recorder.nodes, self.arena._end
        graph.inputs += recorder.inputs.values()
        self.marks = list(recorder.marks)
        self._may_have_read = observer.captured.attribute_test()
        self._has_dataclasses = any(map(dataclasses.is_dataclass, invocation.records))
        self._extras = self._read_among(extras)
        self.guards = HostGuards(observer.guards())
        self.watched = observer.captured.deferring
        self._pass_unrounded(self._wide_inputs)
        pinned = (graph.inputs.index(self._wide_inputs.get(each, each)) for each in recorder.pinned)
        self.pinned = [(at, invocation.numbers[at]) for at in pinned]

    def _pass_unrounded(self, wide: Mapping[Input, Input]) -> None:
        """Makes the arguments that are used in both widths 64-bit inputs, which the graph rounds."""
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
                pairs = zip(value_type(given).leaves, raw_numbers(given), strict=True)
                inputs = [
                    Input("argument", kind.loaded, number, is_plain=is_plain(given))
                    for (_, kind), number in pairs
                ]
                graph.inputs += inputs
                number = recorder.scalar_of(value_type(given), inputs)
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
        result = detached(run(args), lambda storage: recorder.allocated.get(storage) == 0)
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
        self.write_hooks = list(_write_hooks(args))
        holes: dict[int, Any] = {}
        return mapped(result, lambda leaf: holes.get(id(leaf)) or self._hole(recorder, leaf, holes))

    def _hole(self, recorder: ProgramRecorder, leaf: Any, holes: dict[int, Any]) -> Any:
        graph = self.graph
        if isinstance(leaf, Scalar):
            holes[id(leaf)] = ScalarHole(value_type(leaf), len(graph.results))
            pairs = zip(recorder.numbers_of(leaf), value_type(leaf).leaves, strict=True)
            graph.results += (as_value(number, kind.loaded) for number, (_, kind) in pairs)
        elif isinstance(leaf, Resident):
            graph.outputs += [] if raw_storage(leaf) in graph.outputs else [raw_storage(leaf)]
            holes[id(leaf)] = ArrayHole(graph.outputs.index(raw_storage(leaf)), leaf.shape, leaf.dtype)
        elif recorder.observer.captured.is_new_object(leaf):
            raise CompileError(
                f"a program cannot return a {type(leaf).__name__} that it made, since a replay makes none",
                self._span,
                "Return numbers and arrays, in tuples, dicts or dataclasses.",
            )
        return holes.get(id(leaf), leaf)

    def _release(self, recorder: ProgramRecorder) -> None:
        """Keeps the arrays that the host still holds, for each replay to write, and retires all others."""

        def held() -> Iterator[Resident]:
            return (resident for each in recorder.residents if (resident := each()) is not None)

        def is_keepable(resident: Resident) -> bool:
            return (
                recorder.allocated.get(raw_storage(resident)) == 0
                and raw_storage(resident) not in self.graph.outputs
            )

        if any(map(is_keepable, held())):
            gc.collect()
        self.graph.kept = list(dict.fromkeys(raw_storage(each) for each in held() if is_keepable(each)))
        for resident in held():
            if raw_storage(resident) in recorder.own and not is_keepable(resident):
                setattr(resident, LAYOUT, None)
        # The arrays that are not kept never held anything, and `td.memory()` should not count them.
        for storage in recorder.allocated.keys() - self.graph.kept:
            storage.pattern = None
        recorder.abandon_scalars(
            "this Scalar was made while a program was being recorded; return it from there"
        )

    def is_current(self) -> bool:
        """Whether what it captured is still the same."""
        return self.guards.hold()

    def incomparable(self) -> dict[str, str]:
        """Describes, by name, whatever it read that cannot be compared, so that each call records anew."""
        return {
            each.name: each.what for each in self.guards.all if isinstance(each, Incomparable) and each.what
        }

    def _read_among(self, extras: dict[tuple[int, str], Any]) -> dict[tuple[int, str], Constant]:
        return {place: Constant(value) for place, value in extras.items() if self._may_have_read(place[1])}

    def is_valid(self, invocation: Invocation) -> bool:
        if self._has_dataclasses and self._read_among(invocation.extras()) != self._extras:
            return False
        for at, number in self.pinned:
            if invocation.numbers[at] != number:
                return False
        return self.guards.hold()


def _write_hooks(args: tuple[Any, ...]) -> Iterator[WriteHook]:
    leaves: list[Any] = []
    records: list[Any] = []
    flatten(args, leaves, records)
    places = {id(leaf): at for at, leaf in enumerate(leaves)}
    for place, record in enumerate(records):
        if hasattr(type(record), "__treadle_writing__"):
            parts = list(record.__treadle_parts__())
            arrays = {at: places[id(each)] for at, each in enumerate(parts) if isinstance(each, Resident)}
            yield WriteHook(place, [raw_storage(parts[at]) for at in arrays], parts, arrays)
