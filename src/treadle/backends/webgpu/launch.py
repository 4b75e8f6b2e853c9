"""Pipelines, and the encoding of one call's dispatches."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import wgpu

from treadle import ir
from treadle.backends.base import Executable, Known, Launch, PendingFault
from treadle.backends.gpu import memory
from treadle.backends.shaders.addressing import ARGUMENTS
from treadle.backends.shaders.cutoffs import is_report
from treadle.backends.shaders.interface import uniform_layout
from treadle.backends.webgpu.buffers import Handle, capacity_for
from treadle.backends.webgpu.code import LAUNCH_FAULT_WORDS
from treadle.backends.webgpu.emit.wgsl import emit_wgsl
from treadle.backends.webgpu.passes.dispatches import (
    Dispatch,
    Lowering,
    Repeated,
    count_dispatches,
    distinct,
    faults_of,
)
from treadle.backends.webgpu.passes.shader import Shader
from treadle.backends.webgpu.rounds import Replay, Round, Step
from treadle.backends.webgpu.stream import FIRST_BUDGET, UNIFORM_SLOT, UNIFORM_SLOTS
from treadle.errors import Declined
from treadle.target import Target

if TYPE_CHECKING:
    from treadle.backends.webgpu.driver import WebGpuDriver

_MAX_UNIFORM_BYTES = 65536
_WORK_PER_DISPATCH = 1 << 17
"""In iterations: what a dispatch costs the device however small it is."""


def require_uniforms(nbytes: int) -> None:
    if nbytes > _MAX_UNIFORM_BYTES:
        raise Declined(
            f"its by-value arguments take over {_MAX_UNIFORM_BYTES:,} bytes; pass an Array instead"
        )


def require_room(function: ir.Function, sizes: Sequence[int], target: Target) -> None:
    for buffer, nbytes in zip(function.buffers, sizes, strict=True):
        if capacity_for(nbytes) > target.binding_bytes:
            raise Declined(
                f"`{buffer.name}` takes {nbytes:,} bytes, and the device binds at most "
                f"{target.binding_bytes:,}"
            )


class Pipeline:
    def __init__(self, driver: WebGpuDriver, shader: Shader) -> None:
        driver.stream.require_device()
        device = driver.device
        kinds = [{"type": "uniform", "has_dynamic_offset": True}]
        kinds += (
            {"type": "storage" if binding.writable else "read-only-storage"} for binding in shader.bindings
        )
        self.sources = [binding.source for binding in shader.bindings]
        self.layout = device.create_bind_group_layout(
            entries=[
                {"binding": number, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": kind}
                for number, kind in enumerate(kinds)
            ]
        )
        try:
            self.pipeline = device.create_compute_pipeline(
                layout=device.create_pipeline_layout(bind_group_layouts=[self.layout]),
                compute={"module": driver.route.shader_module(emit_wgsl(shader)), "entry_point": "main"},
            )
        except wgpu.GPUError as error:
            raise Declined(f"the device's shader compiler could not build it: {error}") from None


class ShaderExecutable(Executable):
    def __init__(
        self, driver: WebGpuDriver, function: ir.Function, on_device: frozenset[ir.Param], target: Target
    ) -> None:
        self._driver = driver
        self._function = function
        self._target = target
        self._lowering = Lowering(function, on_device, target)
        self._uniforms = uniform_layout(self._lowering.params)
        require_uniforms(self._uniforms.size)
        self._pipelines: dict[ir.Function, Pipeline] = {}

    def prepare(self, known: Known, sizes: Sequence[int]) -> Launch:
        require_room(self._function, sizes, self._target)
        planned = self._lowering.dispatches(known)
        dispatches = list(distinct(planned))
        loops: dict[int, tuple[int, bool]] = {}
        for dispatch in dispatches:
            if dispatch.shader.function not in self._pipelines:
                self._pipelines[dispatch.shader.function] = Pipeline(self._driver, dispatch.shader)
            self._driver.route.label(self._pipelines[dispatch.shader.function].pipeline, dispatch.label)
            self._driver.reserve_partials(dispatch.partial_bytes)
            if dispatch.label is not None:
                size, indirect = loops.get(dispatch.label, (0, False))
                loops[dispatch.label] = (
                    max(size, math.prod(dispatch.shader.workgroup)),
                    indirect or dispatch.groups is None,
                )
        # An entry's invocation may take any number of elements, so the arrays say more than the grid.
        is_entry = any(isinstance(each, ir.Workgroups) for each in self._function.body)
        work = max(sum(map(_work, dispatches)), sum(sizes) // 4 if is_entry else 0)
        repeats = any(isinstance(each, Repeated) for each in planned)
        return Launch(
            self._replayer(planned) if repeats else self._encoder(dispatches, work),
            count_dispatches(planned),
            max((math.prod(each.shader.workgroup) for each in dispatches), default=None),
            any(each.groups is None for each in dispatches),
            loops,
        )

    def _steps(self, planned: Sequence[Dispatch | Repeated], numbers: Iterator[int]) -> list[Any]:
        handle = self._driver.route.handle
        return [
            Round(each.trips, each.flag, self._steps(each.body, numbers), count_dispatches(each.body))
            if isinstance(each, Repeated)
            else Step(
                next(numbers),
                handle(self._pipelines[each.shader.function].pipeline),
                each.groups,
                12 * each.slot,
            )
            for each in planned
        ]

    def _replayer(self, planned: list[Dispatch | Repeated]) -> Any:
        driver, function = self._driver, self._function
        pipelines = tuple(self._pipelines[each.shader.function] for each in distinct(planned))
        if faults := faults_of(planned):
            driver.reserve_partials(4 * faults.words)
        steps, arrays = self._steps(planned, itertools.count()), len(function.buffers)

        def run(*passed: Any) -> tuple[Any, ...]:
            results = [driver.new_number(result.type) for result in function.results]
            handles, numbers = passed[:arrays], [*passed[arrays:], *(result.address for result in results)]
            bound = driver.pool.bindings.get((pipelines, handles)) or self._bind(pipelines, handles)
            return Replay(driver, self._uniforms, numbers, bound[0]).run(steps, faults), *results

        return run

    def _bind(
        self, pipelines: tuple[Pipeline, ...], handles: tuple[Handle, ...]
    ) -> tuple[list[Any], list[Any]]:
        driver = self._driver
        buffers = {
            buffer: handle.buffer for buffer, handle in zip(self._function.buffers, handles, strict=True)
        }
        buffers |= {
            memory.SCALARS: driver.stream.state,
            memory.PARTIALS: driver.partials,
            ARGUMENTS: driver.arguments,
        }
        groups = []
        for pipeline in pipelines:
            resources = [{"buffer": driver.stream.uniform_buffer, "offset": 0, "size": self._uniforms.size}]
            resources += (
                {"buffer": buffers[source], "offset": 0, "size": buffers[source].size}
                for source in pipeline.sources
            )
            entries = [{"binding": number, "resource": resource} for number, resource in enumerate(resources)]
            with driver.stream.checked():
                groups.append(driver.device.create_bind_group(layout=pipeline.layout, entries=entries))
        # The objects are kept beside their handles, which live only as long as they do.
        bound = ([driver.route.handle(group) for group in groups], groups)
        driver.pool.remember((pipelines, handles), bound)
        return bound

    def _encoder(self, dispatches: list[Dispatch], work: int) -> Any:
        driver, function = self._driver, self._function
        stream, route, bindings = driver.stream, driver.route, driver.pool.bindings
        pipelines = tuple(self._pipelines[each.shader.function] for each in dispatches)
        steps = [tuple(step) for step in self._steps(dispatches, itertools.count())]
        pack, uniforms, offsets = self._uniforms.pack_into, stream.uniforms, stream.offsets
        slots = -(-self._uniforms.size // UNIFORM_SLOT)
        set_pipeline, set_bind_group, dispatch = route.set_pipeline, route.set_bind_group, route.dispatch
        arguments = route.handle(driver.arguments)
        arrays, calls = len(function.buffers), function.calls
        faults = faults_of([*dispatches])
        last_start = LAUNCH_FAULT_WORDS - (faults.words if faults else 0)
        result_types = [result.type for result in function.results]
        sound, is_heavy = (0,) * calls, work >= FIRST_BUDGET

        def run(*passed: Any) -> tuple[Any, ...]:
            outcome: tuple[Any, ...] = sound
            if stream.slot + slots > UNIFORM_SLOTS or stream.fault_words > last_start:
                stream.submit()
            if result_types:
                results = [driver.new_number(type) for type in result_types]
                passed += tuple([result.address for result in results])
            slot = stream.slot
            pack(uniforms, slot * UNIFORM_SLOT, *passed[arrays:], stream.fault_words, 0)
            handles = passed[:arrays]
            groups = (bindings.get((pipelines, handles)) or self._bind(pipelines, handles))[0]
            compute = stream.compute or stream.open_compute()
            # Each note comes before its command, so that no later call is misled if Ctrl-C falls between.
            stream.slot = slot + slots
            if faults:
                outcome = tuple([PendingFault(driver) for _ in sound])
                stream.expect(outcome, faults)
            for number, pipeline, counts, offset in steps:
                if pipeline is not stream.pipeline:
                    stream.pipeline = pipeline
                    set_pipeline(compute, pipeline)
                set_bind_group(compute, 0, groups[number], 1, offsets[slot])
                if counts:
                    dispatch(compute, *counts)
                else:
                    route.dispatch_indirect(compute, arguments, offset)
            stream.budget -= work
            if stream.budget <= 0 or (is_heavy and stream.is_overdue):
                stream.submit()
            return (*outcome, *results) if result_types else outcome

        return run


def _work(dispatch: Dispatch) -> int:
    if dispatch.groups is None:
        return 8 * _WORK_PER_DISPATCH
    statements = ir.walk(dispatch.shader.function.body)
    loops = any(isinstance(each, (ir.For, ir.Loop)) and not is_report(each) for each in statements)
    return _WORK_PER_DISPATCH + dispatch.iterations * (16 if loops else 1)
