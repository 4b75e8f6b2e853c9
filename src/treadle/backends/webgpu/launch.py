"""Turns `WebGpuCode` into a function that encodes its dispatches. It uses no part of the compiler."""

from __future__ import annotations

import functools
import struct
from collections import deque
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.backends.base import Counters, Launch, PendingFault
from treadle.backends.gpu.fault_words import LAUNCH_FAULT_WORDS
from treadle.backends.webgpu.buffers import GpuAllocation
from treadle.backends.webgpu.code import (
    FAULT_WORDS,
    LASTING_FAULT,
    SLOT_BYTES,
    Dispatch,
    DispatchLoop,
    WebGpuCode,
)
from treadle.backends.webgpu.stream import (
    FIRST_BUDGET,
    UNIFORM_SLOT,
    UNIFORM_SLOTS,
    Encodable,
    Reading,
    Stream,
)
from treadle.symbolic import evaluate

if TYPE_CHECKING:
    from treadle.backends.webgpu.driver import WebGpuDriver

_FIRST_RUN = 2
_FIRST_CHUNK, _LAST_CHUNK = 32, 128
"""The trips between two looks. Each look costs a submission, and the trips past the end are wasted."""
_MOST_LOOKS = 4
"""With this many looks unanswered, the host lets the device catch up."""
_DISPATCHES_PER_SUBMISSION = 160
_Parts = Sequence[Any]
"""Lists of `Encodable`s, and `DispatchLoop`s whose bodies are such parts too."""


class LoadedCode:
    """The pipelines of one `WebGpuCode`. Its launches for all sizes share them, and their bind groups."""

    def __init__(self, driver: WebGpuDriver, code: WebGpuCode) -> None:
        self._driver = driver
        self._code = code
        self._uniforms = struct.Struct(code.uniforms)
        modules = dict.fromkeys(each.module for each in code.dispatches())
        self._modules = {module: number for number, module in enumerate(modules)}
        """Each has one bind group, and this is its number."""
        self._pipelines = driver.pipelines.get(list(modules))
        self._key = object()
        """Stands for it among the pool's bind groups, which must not keep its pipelines alive."""

    def launch(self, numbers: Sequence[Any]) -> Launch:
        """Raises `Declined`."""
        code, parts = self._code, self._parts(self._code.steps, numbers)
        for nbytes in code.partial_bytes:
            self._driver.reserve_partials(evaluate(nbytes, numbers))
        if any(isinstance(each, DispatchLoop) for each in parts):
            self._driver.reserve_partials(4 * code.faults.words if code.faults else 0)
            return code.launch(functools.partial(self._run_loops, parts), numbers)
        work = max(evaluate(each, numbers) for each in code.work)
        return code.launch(self._runner([step for part in parts for step in part], work))

    def _parts(self, steps: Sequence[Any], numbers: Sequence[Any]) -> _Parts:
        parts: list[Any] = []
        for kind, run in groupby(steps, type):
            if kind is DispatchLoop:
                parts += (
                    each._replace(
                        trips=each.trips and evaluate(each.trips, numbers),
                        body=self._parts(each.body, numbers),
                    )
                    for each in run
                )
            else:
                parts.append([self._encodable(each, numbers) for each in run])
        return parts

    def _encodable(self, dispatch: Dispatch, numbers: Sequence[Any]) -> Encodable:
        route, number = self._driver.route, self._modules[dispatch.module]
        pipeline = route.labelled(self._pipelines[number].pipeline, dispatch.label)
        if dispatch.groups:
            return number, pipeline, route.dispatch, tuple([evaluate(x, numbers) for x in dispatch.groups])
        place = route.handle(self._driver.arguments), SLOT_BYTES * dispatch.slot
        return number, pipeline, route.dispatch_indirect, place

    def _bind(self, handles: tuple[GpuAllocation, ...]) -> list[Any]:
        """Returns the handle of each module's bind group."""
        driver, size = self._driver, self._uniforms.size
        pairs = zip(self._modules, self._pipelines, strict=True)
        groups = [driver.bind(each.layout, size, [module], handles) for module, each in pairs]
        # The groups themselves come last, since their handles live only as long as they do.
        driver.pool.remember((self._key, handles), bound := [*map(driver.route.handle, groups), groups])
        return bound

    def _run_loops(self, parts: _Parts, *passed: Any) -> tuple[Any, ...]:
        """The faults gather in words of their own, since each submission clears the ordinary ones."""
        driver, stream, code, faults = self._driver, self._driver.stream, self._code, self._code.faults
        results = [driver.new_number(type) for type in code.results]
        handles, numbers = passed[: code.arrays], [*passed[code.arrays :], *(x.address for x in results)]
        groups = driver.pool.bindings.get((self._key, handles)) or self._bind(handles)
        fault: int | PendingFault = 0
        if faults:
            stream.route.clear(stream.encoder(), stream.state, 4 * LASTING_FAULT, 4 * faults.words)
        _LoopEncoder(stream, self._uniforms.pack(*numbers, LASTING_FAULT, 0), groups).encode(parts)
        if faults:
            stream.take_slots(0, faults.words)
            nbytes, start = 4 * faults.words, 4 * stream.fault_words
            stream.expect([fault := PendingFault(driver)], faults)
            # A buffer cannot be copied onto itself, so the words go through another.
            stream.copy(stream.state, 4 * LASTING_FAULT, driver.partials, 0, nbytes)
            stream.copy(driver.partials, 0, stream.state, start, nbytes)
        stream.submit()
        return fault, *results

    def _runner(self, steps: list[Encodable], work: int) -> Callable[..., tuple[Any, ...]]:
        """This is the hottest path there is, so whatever can be is looked up beforehand."""
        driver, code = self._driver, self._code
        stream, bindings, pack = driver.stream, driver.pool.bindings, self._uniforms.pack_into
        uniforms, offsets, encode = stream.uniforms, stream.offsets, stream.encode
        arrays, faults, result_types = code.arrays, code.faults, code.results
        slots = -(-self._uniforms.size // UNIFORM_SLOT)
        last_slot, last_start = UNIFORM_SLOTS - slots, LAUNCH_FAULT_WORDS - (faults.words if faults else 0)
        sound, is_heavy = (0,) * code.calls, work >= FIRST_BUDGET

        def run(*passed: Any) -> tuple[Any, ...]:
            if stream.slot > last_slot or (faults and stream.fault_words > last_start):
                stream.submit()
            outcome: tuple[Any, ...] = sound
            if result_types:
                results = [driver.new_number(type) for type in result_types]
                passed += tuple([result.address for result in results])
                outcome += tuple(results)
            slot = stream.slot
            pack(uniforms, slot * UNIFORM_SLOT, *passed[arrays:], stream.fault_words, 0)
            groups = bindings.get((self._key, passed[:arrays])) or self._bind(passed[:arrays])
            compute = stream.compute or stream.open_compute()
            # Each note comes before its command, so that no later call is misled if Ctrl-C falls between.
            stream.slot = slot + slots
            if faults:
                stream.expect(pending := tuple([PendingFault(driver) for _ in sound]), faults)
                outcome = pending + outcome[len(sound) :]
            encode(compute, steps, groups, offsets[slot])
            stream.budget -= work
            if stream.budget <= 0 or (is_heavy and stream.is_overdue):
                stream.submit()
            return outcome

        return run


class _LoopEncoder:
    """Encodes one call that has loops. It may take many submissions, and look whether a loop has ended."""

    def __init__(self, stream: Stream, uniforms: bytes, groups: Sequence[Any]) -> None:
        self._stream, self._packed, self._groups = stream, uniforms, groups
        self._submission, self._encoded = -1, 0

    def _send_uniforms(self) -> None:
        """Each submission needs its own copy of them."""
        stream, slot = self._stream, self._stream.take_slots(len(self._packed))
        stream.uniforms[slot * UNIFORM_SLOT : slot * UNIFORM_SLOT + len(self._packed)] = self._packed
        self._offsets, self._submission, self._encoded = stream.offsets[slot], stream.number, 0

    def encode(self, parts: _Parts) -> None:
        stream = self._stream
        for part in parts:
            if isinstance(part, DispatchLoop):
                self._repeat(part)
                continue
            if self._submission != stream.number:
                self._send_uniforms()
            stream.encode(stream.compute or stream.open_compute(), part, self._groups, self._offsets)
            self._encoded += len(part)

    def _repeat_until_ended(self, loop: DispatchLoop) -> None:
        """Waits for the device after each run of steps. The runs grow, so a long loop seldom waits."""
        assert loop.flag is not None
        stream, running, run = self._stream, np.ones(4, np.uint8), _FIRST_RUN
        while running.any():
            for _ in range(run):
                self.encode(loop.body)
            stream.read([(stream.state, 4 * (FAULT_WORDS + loop.flag), 4)]).finish(running)
            Counters.peeks += 1
            run = min(2 * run, _FIRST_CHUNK)

    def _repeat(self, loop: DispatchLoop) -> None:
        if loop.trips is None:
            self._repeat_until_ended(loop)
            return
        stream = self._stream
        looks: deque[Reading] = deque()
        chunk = next_look = _FIRST_CHUNK
        for done in range(1, loop.trips + 1):
            self.encode(loop.body)
            if loop.flag is not None and done == next_look < loop.trips:
                looks.append(stream.read([(stream.state, 4 * (FAULT_WORDS + loop.flag), 4)]))
                Counters.peeks += 1
                chunk = min(2 * chunk, _LAST_CHUNK)
                next_look += chunk
            elif self._encoded >= _DISPATCHES_PER_SUBMISSION:
                # The device starts on these while the host encodes the rest.
                stream.submit()
            if looks and done % 8 == 0 and self._has_ended(looks):
                Counters.skipped += (loop.trips - done) * _count(loop.body)
                break
        stream.abandon(looks)

    def _has_ended(self, looks: deque[Reading]) -> bool:
        self._stream.poll()
        running = np.ones(4, np.uint8)
        while looks and running.any() and (looks[0].ready() or len(looks) > _MOST_LOOKS):
            looks.popleft().finish(running)
        return not running.any()


def _count(parts: _Parts) -> int:
    return sum((x.trips or 0) * _count(x.body) if isinstance(x, DispatchLoop) else len(x) for x in parts)
