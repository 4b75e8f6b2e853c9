"""Runs a function one scalar at a time, exactly as the IR defines it. It is slow, and is meant for tests.

It shares nothing with the back ends. What the IR leaves unspecified, such as a variable that was never set,
is tracked as None, and it is an error for that to decide a branch or an address.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle import ir
from treadle.ir.primitives import MATHS, apply, is_specified
from treadle.ir.verify import MalformedError

Library = Callable[[str, ir.ScalarType, int], tuple[Sequence[ir.Param], ir.Value]]
"""Gives a maths function's definition, by its name, type and arity: its parameters and its result."""

_Steps = Generator[ir.Barrier | ir.Subgroup, Any, ir.Statement | None]
"""Code under way. It pauses where it must wait for other invocations, and gives the jump that ended it."""

_JUNK = 0xCD
"""Fills the bytes of an unspecified number, so that they match no expected result."""


class FailedCheck(NamedTuple):
    site: ir.Site
    numbers: tuple[Any, ...]
    """One for each of the site's fields."""
    position: tuple[int, ...]
    """Of the iteration that failed."""

    def error(self) -> Exception:
        return self.site.error(self.site.text([number.item() for number in self.numbers]))


class Outcome(NamedTuple):
    results: tuple[Any, ...]
    """NumPy scalars, or None for what is unspecified."""
    failures: tuple[FailedCheck | None, ...]
    """For each of the function's calls, the one failure that is to be raised."""


def interpret(
    function: ir.Function, arrays: Sequence[np.ndarray[Any, Any]], numbers: Sequence[Any], library: Library
) -> Outcome:
    """Takes a contiguous array for each buffer, which it changes in place, and a number for each parameter.

    Only a `Parallel` folds in tree order. A loop that has not been specialised runs in order, as in Python.
    """
    with np.errstate(all="ignore"):
        given = zip(function.params, numbers, strict=True)
        values = _Values({param: param.type.dtype.type(number) for param, number in given}, library)
        memories = {
            buffer: _BufferContents(array.reshape(-1).view(np.uint8), is_set=True)
            for buffer, array in zip(function.buffers, arrays, strict=True)
        }
        failures: list[tuple[int, FailedCheck]] = []
        top = _Activation(values, memories, failures)
        _run_alone(top.whole(function.body))
        earliest = tuple(
            min(
                (failure for at, failure in failures if at == call),
                key=lambda failure: (failure.site.rank, failure.position),
                default=None,
            )
            for call in range(function.calls)
        )
        return Outcome(
            (None,) * len(function.results) if top.has_stopped else values.of(function.results), earliest
        )


class _UnspecifiedError(MalformedError):
    """After a failure it is no bug, since what the failed iteration would have stored is unspecified."""


class _Values:
    """The values that are in scope. An operation is computed when it is first needed."""

    def __init__(self, known: dict[ir.Value, Any], library: Library) -> None:
        self.known = known
        self._library = library

    def extended(self, more: Iterable[tuple[ir.Value, Any]]) -> _Values:
        return _Values(self.known | dict(more), self._library)

    def of(self, values: Sequence[ir.Value]) -> tuple[Any, ...]:
        known = self.known
        for value in ir.postorder(values, known):
            if isinstance(value, ir.Const):
                known[value] = value.type.dtype.type(value.value)
            elif isinstance(value, ir.Op):
                known[value] = self._operation(value, [known[arg] for arg in value.args])
            else:
                raise MalformedError(f"{value!r} is out of scope")
        return tuple([known[value] for value in values])

    def integers(self, values: Sequence[ir.Value], role: str) -> list[int]:
        found = self.of(values)
        if any(number is None for number in found):
            raise _UnspecifiedError(f"{role} depends on an unspecified value")
        return list(map(int, found))

    def _operation(self, operation: ir.Op, operands: list[Any]) -> Any:
        name, type = operation.name, operation.type
        if any(operand is None for operand in operands):
            if type is ir.BOOL and name in ("and", "or"):
                # These stand for a `select`, which does not depend on the side that it passes over.
                return next((each for each in operands if each is not None and each == (name == "or")), None)
            if name not in ("select", "pick") or operands[0] is None:
                return None
        if name in MATHS:
            params, result = self._library(name, type, len(operands))
            return _Values(dict(zip(params, operands, strict=True)), self._library).of([result])[0]
        return apply(name, type, operands) if is_specified(name, type, operands) else None


class _BufferContents:
    def __init__(self, data: np.ndarray[Any, Any], *, is_set: bool) -> None:
        self._data = data
        self._is_set = np.full(len(data), is_set)

    @staticmethod
    def of(buffer: ir.Buffer, *, is_zeroed: bool = False) -> _BufferContents:
        """For a local or shared buffer."""
        count = math.prod(int(ir.number_of(extent) or 0) for extent in buffer.shape)
        return _BufferContents(np.zeros(count * buffer.itemsize, np.uint8), is_set=is_zeroed)

    def _span(self, address: int, storage: ir.ScalarType) -> slice:
        if address + storage.size > len(self._data):
            raise MalformedError("an access is past the memory that was passed")
        return slice(address, address + storage.size)

    def load(self, address: int, storage: ir.ScalarType) -> Any:
        span = self._span(address, storage)
        if not self._is_set[span].all():
            return None
        return self._data[span].view(storage.dtype).astype(storage.loaded.dtype)[0]

    def store(self, address: int, storage: ir.ScalarType, number: Any) -> None:
        span = self._span(address, storage)
        self._is_set[span] = number is not None
        self._data[span] = (
            _JUNK if number is None else np.array([number]).astype(storage.dtype).view(np.uint8)
        )


class _Failed(Exception):
    """Leaves the innermost `Attempt`."""


class _Activation:
    """The function's own code, one iteration of a parallel loop, or one invocation of an entry."""

    def __init__(
        self,
        values: _Values,
        memories: dict[ir.Buffer, _BufferContents],
        failures: list[tuple[int, FailedCheck]],
        position: tuple[int, ...] = (),
        call: int = 0,
    ) -> None:
        self._values = values
        self._memories = dict(memories)
        self._failures = failures
        """Of every invocation, each with the call that it belongs to."""
        self._position = position
        self._call = call
        self.variables: dict[ir.Var, Any] = {}
        self.has_stopped = False
        """Whether a failure has ended it, and not just one of its `Attempt`s."""

    def whole(self, body: ir.Block) -> _Steps:
        try:
            for statement in body:
                yield from self._statement(statement)
        except _Failed:
            self.has_stopped = True
        except _UnspecifiedError:
            if not self._failures:
                raise
            self.has_stopped = True
        return None

    def _block(self, block: ir.Block, defined: Iterable[tuple[ir.Value, Any]] = ()) -> _Steps:
        known = self._values.known
        count = len(known)
        known.update(defined)
        try:
            for statement in block:
                if jump := (yield from self._statement(statement)):
                    return jump
            return None
        finally:
            while len(known) > count:
                known.popitem()

    def _statement(self, s: ir.Statement) -> _Steps:
        values = self._values
        match s:
            case ir.Get():
                values.known[s] = self.variables.get(s.var)
            case ir.Set():
                (self.variables[s.var],) = values.of([s.value])
            case ir.Access():
                self._access(s)
            case ir.Fresh():
                self._memories.pop(s.buffer, None)
            case ir.Bound():
                index, extent = values.integers([s.index, s.extent], "an index")
                if not -extent <= index < extent:
                    self._fail(s.site.with_index(s.index.type, ir.I32), [s.index, s.extent])
                values.known[s] = np.int32(index % extent)
            case ir.Check():
                if not values.integers([s.condition], "a check")[0]:
                    self._fail(s.site, s.values)
            case ir.Attempt():
                yield from self._attempt(s)
            case ir.If():
                holds = values.integers([s.condition], "a branch")[0]
                return (yield from self._block(s.then if holds else s.otherwise))
            case ir.For() | ir.Loop():
                yield from self._loop(s)
            case ir.Break() | ir.Continue():
                return s
            case ir.Barrier():
                yield s
            case ir.Subgroup():
                values.known[s] = yield s
            case ir.SubroutineCall():
                self._subroutine_call(s)
            case ir.Workgroups():
                self._workgroups(s)
            case ir.Parallel():
                self._parallel(s)
            case _:
                raise NotImplementedError(f"the interpreter has no meaning for a {type(s).__name__}")
        return None

    def _subroutine_call(self, call: ir.SubroutineCall) -> None:
        callee, failures = call.function, list[tuple[int, FailedCheck]]()
        values = self._values.extended(zip(callee.params, self._values.of(call.arguments), strict=True))
        memories = {
            own: self._memories[given] for own, given in zip(callee.buffers, call.buffers, strict=True)
        }
        _run_alone(_Activation(values, memories, failures).whole(callee.body))
        for _, failure in failures:
            site = failure.site._replace(order=failure.site.order + call.site_offset)
            self._failures.append((self._call, failure._replace(site=site)))
        if failures:
            raise _Failed
        self._values.known.update(zip(call.results, values.of(callee.results), strict=True))

    def _fail(self, site: ir.Site, reported: Sequence[ir.Value]) -> None:
        self._failures.append((self._call, FailedCheck(site, self._values.of(reported), self._position)))
        raise _Failed

    def _attempt(self, attempt: ir.Attempt) -> _Steps:
        outer = self._call, self._position
        self._call = attempt.call
        self._position = tuple(self._values.integers(attempt.position, "a position")) or self._position
        with contextlib.suppress(_Failed):
            yield from self._block(attempt.body)
        self._call, self._position = outer
        return None

    def _loop(self, loop: ir.For | ir.Loop) -> _Steps:
        trips: Iterable[list[tuple[ir.Value, Any]]] = itertools.repeat([])
        if isinstance(loop, ir.For):
            indices = range(*self._values.integers(ir.inputs(loop), "a range"))
            trips = ([(loop.index, loop.index.type.dtype.type(index))] for index in indices)
        for defined in trips:
            if isinstance(loop, ir.DeviceLoop) and self._failures:
                break
            if isinstance((yield from self._block(loop.body, defined)), ir.Break):
                break
        return None

    def _access(self, access: ir.Access) -> None:
        values, buffer, storage = self._values, access.buffer, access.storage
        *indices, offset = values.integers([*access.indices, access.offset], "an address")
        element = 0
        for index, extent in zip(indices, values.integers(buffer.shape, "an extent"), strict=True):
            # The code does not know the length of a scatter's own memory.
            if not 0 <= index < (math.inf if buffer.shape == (ir.ZERO,) else extent):
                raise MalformedError(f"the unchecked index {index} is out of range for `{buffer.name}`")
            element = element * extent + index
        if not 0 <= offset <= buffer.itemsize - storage.size:
            raise MalformedError(f"an offset is past its element of `{buffer.name}`")
        if buffer.space == "local" and buffer not in self._memories:
            self._memories[buffer] = _BufferContents.of(buffer)
        memory, address = self._memories[buffer], element * buffer.itemsize + offset
        if isinstance(access, ir.Store):
            memory.store(address, storage, *values.of([access.value]))
            return
        assert isinstance(access, ir.Value)
        values.known[access] = old = memory.load(address, storage)
        if isinstance(access, ir.Atomic):
            memory.store(address, storage, _updated(access, old, values.of(access.operands)))

    def _child(
        self,
        loop: ir.Parallel,
        counters: Sequence[int],
        position: Sequence[int],
        shared: dict[ir.Buffer, _BufferContents],
    ) -> _Activation:
        values = self._values.extended(zip(loop.counters, map(np.int32, counters), strict=True))
        return _Activation(values, self._memories | shared, self._failures, tuple(position), self._call)

    def _extents(self, loop: ir.Parallel) -> list[int]:
        extents = self._values.integers(loop.extents, "an extent")
        if min(extents) < 0 or math.prod(extents) > ir.I32.highest:
            raise MalformedError(f"a parallel loop has the extents {extents}")
        return extents

    def _parallel(self, loop: ir.Parallel) -> None:
        ends = []
        for counters in np.ndindex(*self._extents(loop)):
            _run_alone((iteration := self._child(loop, counters, counters, {})).whole(loop.body))
            ends.append(iteration.variables)
        for reduction in loop.reductions:
            level = [tuple(map(variables.get, reduction.partials)) for variables in ends]
            while len(level) > 1:
                pairs = zip(level[::2], level[1::2], strict=False)
                level = [self._merged(reduction, *pair) for pair in pairs] + level[len(level) & ~1 :]
            initial = self._values.of(reduction.initial)
            results = self._merged(reduction, initial, level[0]) if level else initial
            self._values.known.update(zip(reduction.results, results, strict=True))

    def _merged(self, reduction: ir.Reduction, left: Sequence[Any], right: Sequence[Any]) -> tuple[Any, ...]:
        operands = zip((*reduction.left, *reduction.right), (*left, *right), strict=True)
        return self._values.extended(operands).of(reduction.merged)

    def _workgroups(self, launch: ir.Workgroups) -> None:
        extents, width = self._extents(launch), launch.subgroup_size
        counts, size = extents[:3], extents[3:]
        accessed = {each.buffer for each in ir.walk(launch.body) if isinstance(each, ir.Access)}
        for group in np.ndindex(*counts):
            shared = {
                buffer: _BufferContents.of(buffer, is_zeroed=buffer not in launch.unset)
                for buffer in accessed
                if buffer.space == "shared"
            }
            lanes = []
            for local in np.ndindex(*size):
                position = [g * extent + at for g, extent, at in zip(group, size, local, strict=True)]
                lanes.append(_Lane(self._child(launch, (*group, *local), position, shared), launch.body))
            subgroups = [lanes[start : start + width] for start in range(0, len(lanes), width)]
            while lanes:
                for subgroup in subgroups:
                    self._run_to_barrier(subgroup)
                self._meeting_place(lanes)
                lanes = [lane for lane in lanes if lane.waits_at]

    def _run_to_barrier(self, lanes: list[_Lane]) -> None:
        given: Sequence[Any] = [None] * len(lanes)
        while True:
            for lane, value in zip(lanes, given, strict=True):
                lane.resume(value)
            if not isinstance(place := self._meeting_place(lanes), ir.Subgroup):
                return
            absent = (None,) * len(place.operands)
            given = _across_lanes(
                place, [lane.operands(place) if lane.waits_at else absent for lane in lanes]
            )

    def _meeting_place(self, lanes: list[_Lane]) -> ir.Statement | None:
        """Where all these invocations wait. Only a failure excuses one that has ended."""
        places = {lane.waits_at for lane in lanes if lane.waits_at or not self._failures}
        if len(places) > 1:
            raise MalformedError("only some invocations reach a barrier or a subgroup operation")
        return next(iter(places), None)

    def operands(self, operation: ir.Subgroup) -> tuple[Any, ...]:
        return self._values.of(operation.operands)


class _Lane:
    def __init__(self, invocation: _Activation, body: ir.Block) -> None:
        self._steps = invocation.whole(body)
        self.operands = invocation.operands
        self.waits_at: ir.Statement | None = None

    def resume(self, value: Any) -> None:
        try:
            self.waits_at = self._steps.send(value)
        except StopIteration:
            self.waits_at = None


def _run_alone(steps: _Steps) -> None:
    for statement in steps:
        raise MalformedError(f"a {type(statement).__name__} stands outside an entry")


def _updated(atomic: ir.Atomic, old: Any, operands: Sequence[Any]) -> Any:
    if atomic.operation in ("load", "exchange"):
        return operands[0] if operands else old
    if old is None or operands[0] is None:
        return None
    if atomic.operation == "compare_exchange":
        return operands[1] if old == operands[0] else old
    return apply(atomic.operation, atomic.type, [old, *operands])


def _across_lanes(operation: ir.Subgroup, operands: list[tuple[Any, ...]]) -> list[Any]:
    """Each lane's result. The order of a float sum is a device's own choice, and here it is left to right."""
    name, type, values = operation.operation, operation.type, [each[0] for each in operands]
    if name in ("broadcast", "shuffle"):
        return [None if lane is None or lane >= len(values) else values[lane] for _, lane in operands]
    if name == "ballot":
        values = [value if value is None else np.uint32(int(value) << at) for at, value in enumerate(values)]
    primitive = {"any": "or", "all": "and", "ballot": "or"}.get(name, name.rpartition("_")[2])

    def combined(left: Any, right: Any) -> Any:
        return None if left is None or right is None else apply(primitive, type, [left, right])

    if name == "inclusive_add":
        return list(itertools.accumulate(values, combined))
    if name == "exclusive_add":
        return list(itertools.accumulate([type.dtype.type(0), *values[:-1]], combined))
    return [functools.reduce(combined, values)] * len(values)
