"""`@td.program`: finds or makes the recording for a call's arguments, and replays it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any

from treadle import ir
from treadle.backends.base import Driver
from treadle.backends.registry import HOST
from treadle.backends.webgpu.backend import WEBGPU
from treadle.bounded import keep
from treadle.errors import CompileError, CutGraph, RecordingWarning, TierError
from treadle.frontend import ParameterSpec, source
from treadle.frontend.signatures import annotation_of, declared_type
from treadle.graph.nodes import Section, next_serial
from treadle.lang.resources import CounterType, CountType
from treadle.lang.types import WeakType, scalar_type
from treadle.recording import arenas
from treadle.recording.control import carried_types, hooks, rewriting
from treadle.recording.guards.logs import Logs
from treadle.recording.guards.side_effects import is_quiet
from treadle.recording.invocations import Invocation, annotated, is_host_array, weakened
from treadle.recording.recorders import ProgramRecorder, author_span, recorder_now
from treadle.recording.recordings import Recording
from treadle.recording.replays import Replay
from treadle.recording.results import detached, on_the_host
from treadle.recording.structures import leaves_of
from treadle.runtime import calls, deferral, foreign, queue
from treadle.runtime.arguments import Binding, in_order
from treadle.runtime.creation import resident
from treadle.runtime.executor import on_first_tier
from treadle.runtime.kernels import Decorated
from treadle.runtime.notices import preparing
from treadle.runtime.scalars import weak_arithmetic
from treadle.runtime.settings import Settings, current, overriding
from treadle.runtime.tiers import driver_for, first_driver

if TYPE_CHECKING:
    from treadle.programs.plans import Plan

_MOST_RECORDINGS = 32
"""Each recording owns memory for its temporaries, so the oldest are dropped beyond this many."""
_MOST_ALTERNATIVES = 8
_MOST_NAMED = 4


class Program(Decorated):
    """A function that `@td.program` records once and then replays. Call it as you would the plain function.

    It can be pickled, and it can be a method.
    """

    _kind = "program"
    __treadle_program__ = True
    """Tells the guards of a calling program that this function's Python runs as part of its own."""

    def __init__(self, function: Callable[..., Any], scope: Mapping[str, Any]) -> None:
        if not inspect.isfunction(function):
            raise TypeError(f"@td.program goes on a function written with `def`, not on {function!r}")
        super().__init__(function, scope)
        self._subject = f"program `{function.__name__}`"
        self._signature = inspect.signature(function, follow_wrapped=False)
        kinds = {each.kind for each in self._signature.parameters.values()}
        is_simple = kinds <= {inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD}
        self._arity = len(self._signature.parameters) if is_simple else -1
        self._recorded_types: dict[Hashable, carried_types.RecordedTypes] = {}
        self._recordings: dict[Hashable, list[Recording]] = {}
        self._cuts_graph: dict[Hashable, bool] = {}
        self._warned: set[str] = set()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    @functools.cached_property
    def _parameters(self) -> list[ParameterSpec]:
        return [
            ParameterSpec(name, self._declared(each)) for name, each in self._signature.parameters.items()
        ]

    def _declared(self, parameter: inspect.Parameter) -> Any:
        """Returns a parameter's type, or None if its annotation is no type of Treadle's."""
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            return None
        try:
            return declared_type(annotation_of(self.__wrapped__, parameter.name))
        except (TypeError, NameError, AttributeError):
            return None

    @functools.cached_property
    def _rewritten(self) -> Callable[..., Any]:
        return rewriting.rewritten(self.__wrapped__, hooks)

    @functools.cached_property
    def _logs(self) -> Logs:
        return Logs(self.__wrapped__)

    def _in_order(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        if not kwargs and len(args) == self._arity:
            return args
        return in_order(self._subject, self._signature, args, kwargs)

    def _run_function(self, args: tuple[Any, ...]) -> Any:
        for parameter, value in zip(self._parameters, args, strict=True):
            if hasattr(parameter.type, "element") or isinstance(parameter.type, (CountType, CounterType)):
                Binding(self._subject, [parameter], [value])
        pairs = zip(self._parameters, args, strict=True)
        args = tuple(weakened(x, each.type) if isinstance(each.type, WeakType) else x for each, x in pairs)
        bound = inspect.BoundArguments(
            self._signature, dict(zip(self._signature.parameters, args, strict=True))
        )  # type: ignore[arg-type, unused-ignore]
        if recorder := recorder_now():
            with recorder.unobserved():
                recorder.observer.expect(self.__wrapped__, self._rewritten.__code__, self._logs)
        try:
            with weak_arithmetic():
                return self._rewritten(*bound.args, **bound.kwargs)
        except NameError as error:
            if not recorder or "not associated with a value" not in str(error):
                raise
            raise _unbound(error) from None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the whole program on the first tier that accepts all of it, and returns its result.

        Arguments and results behave as a kernel's do. The function's Python runs only while it is recorded:
        at the first call, and again for new shapes or types, another value of an unannotated argument, or a
        change in what it captures.

        Raises `td.CompileError` for code that cannot be recorded, such as reading a Resident, and otherwise
        what a kernel's call raises.
        """
        args, recorder = self._in_order(args, kwargs), deferral.active()
        if recorder and isinstance(recorder, ProgramRecorder):
            return self._inline(recorder, args)
        if arenas.current_arena():
            return self._eagerly(args)
        return self._replayed(args)

    def _replayed(self, args: tuple[Any, ...]) -> Any:
        with queue.LOCK:
            invocation = Invocation(self._subject, self._parameters, args)
            if invocation.needs_graph and self._would_cut_graph(invocation):
                return self._call_by_call(invocation, self._recorded_types.get(invocation.types, {}))
            recording, replay = self._choose(invocation)
            return recording.call(replay, invocation)

    def _would_cut_graph(self, invocation: Invocation) -> bool:
        """Whether a replay would lose a backward graph that leads to the tensors among the arguments."""
        if invocation.key not in self._cuts_graph:
            try:
                cuts = any(
                    getattr(x, "needs_graph", False) is True
                    for x in leaves_of(self._choose(invocation)[0].pattern)
                )
            except (CutGraph, CompileError) as error:
                if not (cuts := isinstance(error, CutGraph) or isinstance(error.__context__, CutGraph)):
                    raise
            keep(self._cuts_graph, invocation.key, cuts, _MOST_RECORDINGS)
        return self._cuts_graph[invocation.key]

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """Records and compiles the program for these arguments without running it, and returns a `Plan`.

        A program that needs WebGPU can be planned on a machine that has no such device, since the plan can
        still be saved or built into a page. Raises what the program's first call would raise before running.
        """
        from treadle.programs.plans import Plan
        from treadle.recording.portable import PlannedCall, large_webgpu

        with queue.LOCK:
            invocation = Invocation(self._subject, self._parameters, self._in_order(args, kwargs))
            try:
                chosen = self._choose(invocation)
            except _NeedsWebGPU as error:
                if WEBGPU.name not in error.reasons or isinstance(driver_for(WEBGPU.name, current()), Driver):
                    raise
                with overriding({"prefer": (WEBGPU.name,), "device": large_webgpu()}):
                    chosen = self._compiled(self._recording(invocation), invocation, current())
            # A saved plan takes a `float` argument in the width in which the recording uses it.
            wide = {id(invocation.scalars[at]) for at in chosen[0].widened_scalars}
            pairs = zip(self._parameters, invocation.args, strict=True)
            parameters = [
                each._replace(type=scalar_type(ir.F64)) if id(x) in wide else each for each, x in pairs
            ]
            if wide:
                invocation = Invocation(self._subject, parameters, self._in_order(args, kwargs))
            return Plan(PlannedCall(*chosen, invocation, parameters, self._signature))

    def py_func(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the function's Python call by call, with no replay, and returns its result.

        The types and the bits are those of the program, so this is the way to use a debugger or `print`.
        """
        args, recorder = self._in_order(args, kwargs), recorder_now()
        return self._inline(recorder, args) if recorder else self._eagerly(args)

    def _eagerly(self, args: tuple[Any, ...]) -> Any:
        invocation = Invocation(self._subject, self._parameters, args)
        return self._call_by_call(invocation, {} if arenas.current_arena() else self._types_for(invocation))

    def _call_by_call(self, invocation: Invocation, types: carried_types.RecordedTypes) -> Any:
        copies = {id(leaf): (leaf, resident(leaf)) for leaf in invocation.leaves if is_host_array(leaf)}
        args = invocation.with_leaves(
            [copies[id(leaf)][1] if id(leaf) in copies else leaf for leaf in invocation.leaves]
        )
        is_inner, first = bool(arenas.current_arena()), next_serial()
        typed = contextlib.nullcontext() if is_inner else carried_types.using(types)
        with typed, arenas.within(arenas.current_arena() or arenas.Arena()) as arena:
            returned = self._run_function(args)
            slots = set(arenas.slots_of(arena))
            result = detached(returned, lambda storage: storage.serial > first and storage not in slots)
        for host, stand_in in copies.values():
            if (now := stand_in.read()).tobytes() != host.astype(now.dtype).tobytes():
                host[...] = now
        if invocation.is_queued or is_inner:
            return result
        calls.wait()
        return on_the_host(result)

    def _types_for(self, invocation: Invocation) -> carried_types.RecordedTypes:
        """Finds loop-carried names' types by recording, or by the last recording if that has side effects."""
        constants = [None if is_host_array(leaf) else leaf for leaf in invocation.leaves]
        if is_quiet(self, invocation.with_leaves(constants)):
            # What cannot be recorded may still run eagerly, or raises its error there.
            with contextlib.suppress(Exception), queue.LOCK:
                return self._recording(invocation).carried_types
        return self._recorded_types.get(invocation.types, {})

    def _preparing(self) -> contextlib.AbstractContextManager[None]:
        return preparing(self._subject.removeprefix("program "), "other")

    def _recording(self, invocation: Invocation) -> Recording:
        definition = source.definition(self.__wrapped__)
        with self._preparing():
            made = Recording(self, invocation, definition.span(definition.node), self._run_function)
        keep(self._recorded_types, invocation.types, made.carried_types, _MOST_RECORDINGS)
        return made

    def _inline(self, recorder: ProgramRecorder, args: tuple[Any, ...]) -> Any:
        if recorder.functions.count(self) > 64:
            raise CompileError(
                f"{self._subject} calls itself without end", author_span(), "Use td.loop instead."
            )
        args = tuple(annotated(self._subject, *pair) for pair in zip(self._parameters, args, strict=True))
        recorder.block.append(section := Section("program", self.__wrapped__.__name__))
        recorder.functions.append(self)
        first, depth = next_serial(), recorder.depth
        outer_depth, recorder.entry_depth = recorder.entry_depth, depth
        try:
            with recorder.into(section.body), arenas.within(arenas.arena()):
                return detached(
                    self._run_function(args),
                    lambda storage: storage.serial > first and recorder.allocated.get(storage) == depth,
                )
        finally:
            recorder.functions.pop()
            recorder.entry_depth = outer_depth

    def _choose(self, invocation: Invocation) -> tuple[Recording, Replay]:
        settings = current()
        key = (settings, invocation.key)
        known = self._recordings.get(key) or keep(self._recordings, key, [], _MOST_RECORDINGS)
        for recording in reversed(known):
            if recording.is_valid(invocation):
                return self._compiled(recording, invocation, settings)
        # The latest outdated recording stays, for a program that alternates, as in training and testing.
        outdated = [each for each in known if not each.is_current()]
        known[:] = [each for each in known if each not in outdated[:-1]][1 - _MOST_ALTERNATIVES :]
        with self._preparing():
            recording, replay = self._compiled(self._recording(invocation), invocation, settings)
        # A program that changes what it reads is not kept, since a replay would leave the change out.
        if recording.is_current():
            known.append(recording)
        self._warn_of(recording.incomparable())
        return recording, replay

    def _warn_of(self, incomparable: dict[str, str]) -> None:
        """Warns that each call records anew, once for each cause however many recordings have it."""
        if incomparable and self._warned.isdisjoint(incomparable):
            new = [f"`{name}` ({what})" for name, what in incomparable.items()]
            more = f" and {len(new) - _MOST_NAMED} more" if len(new) > _MOST_NAMED else ""
            code = self.__wrapped__.__code__
            warnings.warn_explicit(
                f"{self._subject} uses {', '.join(new[:_MOST_NAMED])}{more}, which cannot be "
                "compared or replayed, so every call records it anew, and that is slow. Get the value "
                "outside the program, and pass it as an array or an annotated number.",
                RecordingWarning,
                code.co_filename,
                code.co_firstlineno,
                self.__module__,
            )
            self._warned.update(incomparable)

    def _compiled(
        self, recording: Recording, invocation: Invocation, settings: Settings
    ) -> tuple[Recording, Replay]:
        """Finds the replay on the first tier that accepts all of the program."""
        placed = settings if settings.prefer and not foreign.LIVE else recording.place(invocation, settings)
        if placed in recording.drivers:
            return recording, recording.replay_for(invocation, recording.drivers[placed], placed)

        def attempt(driver: Driver) -> tuple[Recording, Replay]:
            own = recording
            # If the program has changed what an entry captures, only a new recording can retarget that entry.
            if (
                own.has_entries
                and driver is not first_driver(settings, entries=True)
                and not own.is_current()
            ):
                with overriding({"prefer": (driver.name,)}):
                    own = self._recording(invocation)
            replay = own.replay_for(invocation, driver, placed)
            own.drivers[placed] = driver
            return own, replay

        try:
            return on_first_tier(self._subject, placed, attempt)
        except TierError as error:
            raise (
                _NeedsWebGPU(self._subject, error.reasons) if HOST.name in error.reasons else error
            ) from None


def parameters_of(program: Program) -> list[ParameterSpec]:
    return program._parameters


def latest_replay(program: Program) -> tuple[Recording, Replay] | None:
    """Returns the newest of the recordings that a program has kept, as a tier accepted it."""
    kept = (recording for known in reversed(program._recordings.values()) for recording in reversed(known))
    return next(((each, each.replays[-1]) for each in kept if each.replays), None)


class _NeedsWebGPU(TierError, TypeError):
    """The CPU tier declines only an entry's barrier or texture, which outside a program is a `TypeError`."""


class _Method(functools.partial[Any]):
    """A program that was looked up on an object."""

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.func, name)
        return functools.partial(found, *self.args) if name in ("plan", "py_func") else found


def _unbound(error: NameError) -> CompileError:
    traceback = error.__traceback__
    while traceback and traceback.tb_next:
        traceback = traceback.tb_next
    assert traceback
    name = str(error).split("'")[1]
    return CompileError(
        f"`{name}` may have no value here, or values of different types, depending on what the "
        "device decides",
        author_span(traceback.tb_frame, traceback.tb_lasti),
        f"Give `{name}` a value before the loop or branch that assigns it.",
    )


def program(function: Callable[..., Any], /) -> Program:
    """Marks a function of kernel calls, operations, draws and Scalar arithmetic, and returns a `Program`.

    The function is recorded at its first call, and later calls replay the recording with its kernels fused.
    Its loops over `td.loop`, and its branches on Scalars, are decided on the device. Raises `TypeError` for
    anything but a function.
    """
    return Program(function, sys._getframe(1).f_locals)
