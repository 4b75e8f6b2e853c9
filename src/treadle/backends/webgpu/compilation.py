"""Compiles a function to `WebGpuCode`. It needs no device."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from treadle import ir
from treadle.backends.base import Compilation
from treadle.backends.gpu import memory, words
from treadle.backends.gpu.fingerprints import fingerprint
from treadle.backends.gpu.geometry import Geometry
from treadle.backends.gpu.invocations import invocation_code
from treadle.backends.gpu.workgroups import EntryGeometry, entry_code
from treadle.backends.shaders.addressing import ARGUMENTS, own_views
from treadle.backends.shaders.cutoffs import is_report
from treadle.backends.shaders.harden import OPAQUE_ZERO
from treadle.backends.shaders.interface import uniform_layout
from treadle.backends.webgpu.code import (
    Dispatch,
    DispatchLoop,
    WebGpuCode,
    WgslModule,
    capacity_for,
    dispatches_in,
)
from treadle.backends.webgpu.emit.wgsl import emit_wgsl
from treadle.backends.webgpu.passes.dispatches import (
    DealtLoop,
    ParallelPlan,
    SerialPlan,
    StagedLowering,
    plan_dispatches,
)
from treadle.backends.webgpu.passes.folding import group_counts, group_number
from treadle.backends.webgpu.passes.shader import LoweredShader, finish_shader, require_uniforms
from treadle.compiler.analysis.known import Known
from treadle.compiler.passes.numbering import numbered
from treadle.errors import Declined
from treadle.symbolic import expr_of, positions_in
from treadle.target import Target

_WORK_PER_DISPATCH = 1 << 17
"""What a dispatch costs the device however small it is, in simple iterations."""


class _Emitted(NamedTuple):
    shader: LoweredShader
    text: str
    buffers: tuple[ir.Buffer, ...]
    """The arrays of the code that it was made from, in the order of that code's fingerprint."""
    has_loops: bool


class WgslCompilation(Compilation):
    """Keeps its shaders, since calls of other sizes and copies of one loop mostly need the same ones."""

    def __init__(
        self,
        function: ir.Function,
        on_device: Collection[ir.Param],
        target: Target,
        emit: Callable[[LoweredShader], str] = emit_wgsl,
    ) -> None:
        self._function = function
        self._emit = emit
        self._lowering = StagedLowering(function, on_device, target)
        self._stages = self._lowering.stages
        self._params = (*self._stages.params, memory.FAULT_BASE, OPAQUE_ZERO)
        self._uniforms = uniform_layout(self._params)
        require_uniforms(self._uniforms.size)
        self._positions = {buffer: position for position, buffer in enumerate(function.buffers)}
        self._emitted: dict[Hashable, _Emitted] = {}
        """By what the code is, whichever stage it stands in."""
        self._modules: dict[Hashable, tuple[_Emitted, WgslModule]] = {}
        """By the stage and how it is launched."""

    def code(self, known: Known) -> WebGpuCode:
        function = self._function
        sizes = [self._size_of(buffer, known) for buffer in function.buffers]
        planned = plan_dispatches(self._lowering, known)
        plans = [(each, self._module(each)[0]) for each in dispatches_in(planned)]
        work = [sum(_work(plan, emitted.has_loops) for plan, emitted in plans)]
        if any(isinstance(each, ir.Workgroups) for each in function.body):
            # An entry's invocation may take any number of elements, so the arrays say more than the grid.
            work += [size // 4 for size in sizes]
        partial_bytes = [plan.partial_bytes for plan, _ in plans if isinstance(plan, ParallelPlan)]
        code = WebGpuCode(
            steps=self._steps(planned),
            uniforms=self._uniforms.format,
            arrays=len(function.buffers),
            calls=function.calls,
            results=tuple(result.type for result in function.results),
            faults=next((emitted.shader.faults for _, emitted in plans if emitted.shader.faults), None),
            partial_bytes=tuple(dict.fromkeys(map(expr_of, partial_bytes))),
            work=tuple(dict.fromkeys(map(expr_of, work))),
            uses=(),
        )
        counts = [count for each in dispatches_in(code.steps) for count in each.groups or ()]
        used = {at for expr in (*counts, *code.partial_bytes, *code.work) for at in positions_in(expr)}
        return code._replace(uses=tuple(sorted(used)))

    def _size_of(self, buffer: ir.Buffer, known: Known) -> int:
        """Raises `Declined` if the device cannot bind it."""
        nbytes = buffer.itemsize * math.prod(0 if n is None else n for n in map(known.number, buffer.shape))
        limit = self._lowering.target.binding_bytes
        if nbytes > limit & ~15 or capacity_for(0) > limit:
            raise Declined(f"`{buffer.name}` takes {nbytes:,} bytes, and the device binds at most {limit:,}")
        return nbytes

    def _steps(self, planned: Sequence[Any]) -> tuple[Dispatch | DispatchLoop, ...]:
        return tuple(
            each._replace(body=self._steps(each.body))
            if isinstance(each, DispatchLoop)
            else self._dispatch(each)
            for each in planned
        )

    def _dispatch(self, plan: SerialPlan | ParallelPlan) -> Dispatch:
        emitted, module = self._module(plan)
        workgroup = math.prod(emitted.shader.workgroup)
        if isinstance(plan, SerialPlan):
            return Dispatch(module, workgroup)
        loop, groups = self._stages.stages[plan.loop.stage].loop, plan.groups
        assert loop
        return Dispatch(module, workgroup, groups and tuple(map(expr_of, groups)), plan.slot, loop.label)

    def _module(self, plan: SerialPlan | ParallelPlan) -> tuple[_Emitted, WgslModule]:
        key = (plan.stage, plan.reduced, *plan.sized) if isinstance(plan, SerialPlan) else plan.loop
        if key not in self._modules:
            emitted, buffers = (
                self._serial(plan) if isinstance(plan, SerialPlan) else self._parallel(plan.loop)
            )
            pairs = zip(emitted.buffers, buffers, strict=True)
            positions = {theirs: self._positions[ours] for theirs, ours in pairs if ours in self._positions}
            self._modules[key] = emitted, emitted.shader.module(emitted.text, positions)
        return self._modules[key]

    def _parallel(self, dealt: DealtLoop) -> tuple[_Emitted, tuple[ir.Buffer, ...]]:
        """Returns the shader, and the arrays that this loop uses in place of those that it names."""
        fingerprints = self._lowering.fingerprints
        original, geometry = key = self._lowering.originals[dealt.stage], dealt.geometry
        if key not in self._emitted:
            loop, views = numbered(self._stages.stages[original].gated_loop), own_views()
            if isinstance(geometry, EntryGeometry):
                assert isinstance(loop, ir.Workgroups)
                code = entry_code(loop, geometry, group_number(geometry), self._lowering.faults)
                shape = geometry.shape
            else:
                code = invocation_code(loop, geometry, views, group_number(geometry))
                shape = (geometry.workgroup, 1, 1)
            self._emitted[key] = self._finish(
                self._stages.fetch(code), shape, views, fingerprints[original].buffers
            )
        return self._emitted[key], fingerprints[dealt.stage].buffers

    def _serial(self, plan: SerialPlan) -> tuple[_Emitted, tuple[ir.Buffer, ...]]:
        stages, workgroup = self._stages.stages, 1
        code = self._stages.serial_code(stages[plan.stage])
        for slot, (position, geometry) in enumerate(plan.sized):
            counts = enumerate(group_counts(geometry, stages[position].gated_loop.extents), 3 * slot)
            code += self._stages.fetch(
                [words.store(ARGUMENTS, ir.const(ir.I32, at), ir.cast(n, ir.U32)) for at, n in counts]
            )
        if plan.reduced:
            position, geometry = plan.reduced
            assert isinstance(geometry, Geometry)
            code, workgroup = (
                self._stages.after_reductions(stages[position], geometry, code),
                geometry.workgroup,
            )
        found, buffers = fingerprint(code, own_views())
        key = (found, workgroup)
        if key not in self._emitted:
            self._emitted[key] = self._finish(code, (workgroup, 1, 1), own_views(), buffers)
        return self._emitted[key], buffers

    def _finish(
        self,
        body: ir.Block,
        workgroup: tuple[int, int, int],
        views: words.Views,
        buffers: tuple[ir.Buffer, ...],
    ) -> _Emitted:
        function = replace(self._function, params=self._params, body=body, results=())
        shader = finish_shader(function, workgroup, views, self._lowering.target, self._lowering.faults)
        loops = (each for each in ir.walk(shader.function.body) if isinstance(each, (ir.For, ir.Loop)))
        return _Emitted(shader, self._emit(shader), buffers, not all(map(is_report, loops)))


def _work(plan: SerialPlan | ParallelPlan, has_loops: bool) -> int:
    if isinstance(plan, SerialPlan):
        return _WORK_PER_DISPATCH
    if plan.groups is None:
        return 8 * _WORK_PER_DISPATCH
    return _WORK_PER_DISPATCH + plan.iterations * (16 if has_loops else 1)
