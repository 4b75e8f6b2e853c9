"""Turns `WebGpuCode` into a function that encodes its dispatches. It uses no part of the compiler."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

from treadle.backends.base import Launch, PendingFault
from treadle.backends.webgpu.buffers import GpuAllocation
from treadle.backends.webgpu.code import (
    LAUNCH_FAULT_WORDS,
    SLOT_BYTES,
    Dispatch,
    WebGpuCode,
    count_dispatches,
)
from treadle.backends.webgpu.rounds import EncodedLoop, LoopingCall
from treadle.backends.webgpu.stream import FIRST_BUDGET, UNIFORM_SLOT, UNIFORM_SLOTS, Encodable
from treadle.symbolic import evaluate

if TYPE_CHECKING:
    from treadle.backends.webgpu.driver import WebGpuDriver


class LoadedCode:
    """The pipelines of one `WebGpuCode`. Its launches for all sizes share them, and their bind groups."""

    def __init__(self, driver: WebGpuDriver, code: WebGpuCode) -> None:
        self._driver = driver
        self._code = code
        self._uniforms = struct.Struct(code.uniforms)
        modules = dict.fromkeys(each.module for each in code.dispatches())
        self._modules = {module: number for number, module in enumerate(modules)}
        """Each has one bind group, and this is its number."""
        driver.stream.require_device()
        self._pipelines = driver.pipelines.get(list(modules))
        create = functools.partial(driver.route.device.create_buffer_with_data, usage="UNIFORM")
        self._constants = {each: [create(data=each.constants)] for each in modules if each.constants}

    def launch(self, numbers: Sequence[Any]) -> Launch:
        """Raises `Declined`."""
        code = self._code
        self._driver.reserve_partials(
            max((evaluate(each, numbers) for each in code.partial_bytes), default=0)
        )
        if not all(isinstance(each, Dispatch) for each in code.steps):
            self._driver.reserve_partials(4 * code.faults.words if code.faults else 0)
            return code.launch(functools.partial(self._run_loops, self._parts(code.steps, numbers)))
        steps = [self._encodable(each, numbers) for each in code.dispatches()]
        return code.launch(self._runner(steps, max(evaluate(each, numbers) for each in code.work)))

    def _encodable(self, dispatch: Dispatch, numbers: Sequence[Any]) -> Encodable:
        route, number = self._driver.route, self._modules[dispatch.module]
        pipeline = route.labelled(self._pipelines[number].pipeline, dispatch.label)
        if dispatch.groups:
            return (
                number,
                pipeline,
                route.dispatch,
                tuple([evaluate(each, numbers) for each in dispatch.groups]),
            )
        place = route.handle(self._driver.arguments), SLOT_BYTES * dispatch.slot
        return number, pipeline, route.dispatch_indirect, place

    def _parts(self, steps: Sequence[Any], numbers: Sequence[Any]) -> list[list[Encodable] | EncodedLoop]:
        parts: list[list[Encodable] | EncodedLoop] = []
        for kind, run in groupby(steps, type):
            if kind is Dispatch:
                parts.append([self._encodable(each, numbers) for each in run])
            else:
                parts += (
                    EncodedLoop(trips, flag, self._parts(body, numbers), count_dispatches(body))
                    for trips, flag, body in run
                )
        return parts

    def _bind(self, handles: tuple[GpuAllocation, ...]) -> list[Any]:
        """Returns the handle of each module's bind group."""
        driver, stream = self._driver, self._driver.stream
        buffers = [*(each.buffer for each in handles), stream.state, driver.partials, driver.arguments]
        groups = [
            stream.bind(
                pipeline.layout,
                self._uniforms.size,
                [buffers[each.source] for each in module.bindings] + self._constants.get(module, []),
            )
            for module, pipeline in zip(self._modules, self._pipelines, strict=True)
        ]
        # The groups themselves come last, since their handles live only as long as they do.
        driver.pool.remember((self, handles), bound := [*map(driver.route.handle, groups), groups])
        return bound

    def _run_loops(self, parts: Sequence[list[Encodable] | EncodedLoop], *passed: Any) -> tuple[Any, ...]:
        driver, code = self._driver, self._code
        results = [driver.new_number(type) for type in code.results]
        handles, numbers = passed[: code.arrays], [*passed[code.arrays :], *(x.address for x in results)]
        groups = driver.pool.bindings.get((self, handles)) or self._bind(handles)
        return LoopingCall(driver, self._uniforms, numbers, groups).run(parts, code.faults), *results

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
            groups = bindings.get((self, passed[:arrays])) or self._bind(passed[:arrays])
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
