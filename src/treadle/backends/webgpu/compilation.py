"""Compiles a function to `WebGpuCode`. It needs no device."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Hashable, Iterable
from dataclasses import replace
from typing import Any

from treadle import ir
from treadle.backends.base import Compilation
from treadle.backends.gpu import memory, words
from treadle.backends.gpu.faults import FaultReporter
from treadle.backends.gpu.fingerprints import fingerprint
from treadle.backends.gpu.folding import group_counts, group_number
from treadle.backends.gpu.geometry import Geometry
from treadle.backends.gpu.interface import uniform_layout
from treadle.backends.gpu.invocations import invocation_code
from treadle.backends.gpu.lowering import ParallelPlan
from treadle.backends.gpu.sharing import CodeCopy, ModelCode, SharedCode
from treadle.backends.gpu.workgroups import entry_code
from treadle.backends.shaders.addressing import ARGUMENTS, bound_bytes, own_views
from treadle.backends.shaders.harden import OPAQUE_ZERO
from treadle.backends.webgpu.code import (
    Dispatch,
    DispatchLoop,
    WebGpuCode,
    WgslModule,
    dispatches_in,
    loops_in,
)
from treadle.backends.webgpu.emit.browsers import BrowserEmitter
from treadle.backends.webgpu.emit.wgsl import WgslEmitter
from treadle.backends.webgpu.passes.dispatches import DispatchLowering, FinishingPlan, SerialPlan
from treadle.backends.webgpu.passes.mailbox import with_finish
from treadle.backends.webgpu.passes.shader import LoweredShader, finish_shader, require_uniforms
from treadle.compiler.analysis.known import Known
from treadle.compiler.passes.numbering import numbered
from treadle.symbolic import expr_of, positions_in
from treadle.target import Target

_WORK_PER_DISPATCH = 1 << 17
"""What a dispatch costs the device however small it is, in simple iterations."""


class WgslCompilation(Compilation):
    """Keeps its shaders, since calls of other sizes and copies of one loop mostly need the same ones."""

    def __init__(
        self,
        function: ir.Function,
        on_device: Collection[ir.Param],
        target: Target,
        *,
        for_browsers: bool = False,
    ) -> None:
        self._for_browsers = for_browsers
        self._lowering = lowering = DispatchLowering(function, on_device, target)
        self._function, self._stages = lowering.function, lowering.stages
        self._params = (*self._stages.params, memory.FAULT_BASE, OPAQUE_ZERO)
        self._uniforms = uniform_layout(self._params)
        require_uniforms(self._uniforms.size)
        self._shared = SharedCode(lowering, self._finish)
        self._modules: dict[Hashable, tuple[LoweredShader, WgslModule]] = {}
        """What each dispatch runs, by the key of its plan."""

    def code(self, known: Known) -> WebGpuCode:
        function = self._function
        sizes = [bound_bytes(buffer, known, self._lowering.target) for buffer in function.buffers]
        plans = list(dispatches_in(planned := self._lowering.plan(known)))
        self._make_modules(plan for plan in plans if plan.key not in self._modules)
        shaders = [self._modules[plan.key][0] for plan in plans]
        # An entry's invocation may take any number of elements, so the arrays say more than the grid.
        is_entry = any(isinstance(each, ir.Workgroups) for each in function.body)
        estimates = [sum(map(_work, plans, shaders)), *(size // 4 for size in sizes if is_entry)]
        steps, work = tuple(map(self._step, planned)), tuple(map(expr_of, estimates))
        room = tuple(dict.fromkeys(expr_of(x.partial_bytes) for x in plans if isinstance(x, ParallelPlan)))
        counts = [count for each in dispatches_in(steps) for count in each.groups or ()]
        counts += (loop.trips for loop in loops_in(steps) if loop.trips is not None)
        return WebGpuCode(
            steps=steps,
            uniforms=self._uniforms.format,
            arrays=len(function.buffers),
            calls=function.calls,
            results=tuple(result.type for result in function.results),
            faults=next((shader.faults for shader in shaders if shader.faults), None),
            partial_bytes=room,
            work=work,
            uses=tuple(sorted({at for expr in (*counts, *room, *work) for at in positions_in(expr)})),
        )

    def _step(self, plan: Any) -> Dispatch | DispatchLoop:
        if isinstance(plan, DispatchLoop):
            trips = None if plan.trips is None else expr_of(plan.trips)
            return plan._replace(trips=trips, body=tuple(map(self._step, plan.body)))
        shader, module = self._modules[plan.key]
        if isinstance(plan, SerialPlan):
            return Dispatch(module, math.prod(shader.workgroup))
        plan = plan.parallel if isinstance(plan, FinishingPlan) else plan
        groups = plan.groups and tuple(map(expr_of, plan.groups))
        return Dispatch(module, math.prod(shader.workgroup), groups, plan.slot, plan.label)

    def _make_modules(self, plans: Iterable[Any]) -> None:
        makers: dict[type, Any] = {
            SerialPlan: self._serial,
            ParallelPlan: self._parallel,
            FinishingPlan: self._finishing,
        }
        copies = {plan.key: makers[type(plan)](plan) for plan in plans}
        for key, ((shader, text), positions, constants) in self._shared.compile(copies).items():
            packed = uniform_layout(list(constants)).pack(*constants.values())
            self._modules[key] = shader, shader.module(text, positions)._replace(constants=packed)

    def _finish(self, model: ModelCode) -> tuple[LoweredShader, str]:
        params, target = (*self._params, *model.constants), self._lowering.target
        function = replace(self._function, params=params, body=model.body, results=())
        shader = finish_shader(function, model.workgroup, own_views() | model.views, target, model.faults)
        return shader, (
            BrowserEmitter(shader, target) if self._for_browsers else WgslEmitter(shader)
        ).module()

    def _finishing(self, plan: FinishingPlan) -> CodeCopy:
        position, stages = plan.parallel.loop.stage, self._stages
        stage, then = stages.stages[position], stages.serial_code(stages.stages[position + 1])
        geometry = self._lowering.geometry_at(position, plan.parallel)

        def build(faults: FaultReporter, views: words.Views) -> ir.Block:
            loop = invocation_code(stage.gated_loop, geometry, views, group_number(geometry))
            return with_finish(stages, stage, geometry, stages.fetch(loop), then)

        outline = self._lowering.outline(position) + stages.outline_of_reductions(stage) + then
        own = fingerprint(outline, own_views())
        key = own.key, self._lowering.originals[position], plan.parallel.loop.geometry
        return CodeCopy(key, own, own, geometry.shape, build)

    def _parallel(self, plan: ParallelPlan) -> CodeCopy:
        dealt = plan.loop
        original, geometry = key = self._lowering.originals[dealt.stage], dealt.geometry

        def build(faults: FaultReporter, views: words.Views) -> ir.Block:
            loop, number = numbered(self._stages.stages[original].gated_loop), group_number(geometry)
            if isinstance(geometry, Geometry):
                return self._stages.fetch(invocation_code(loop, geometry, views, number))
            assert isinstance(loop, ir.Workgroups)
            return self._stages.fetch(entry_code(loop, geometry, number, faults))

        found = self._lowering.fingerprints
        return CodeCopy(key, found[dealt.stage], found[original], geometry.shape, build)

    def _serial(self, plan: SerialPlan) -> CodeCopy:
        stages = self._stages.stages
        code = self._stages.serial_code(stages[plan.stage])
        for slot, (position, geometry) in enumerate(plan.sized):
            counts = enumerate(group_counts(geometry, stages[position].gated_loop.extents), 3 * slot)
            stores = (words.store(ARGUMENTS, ir.const(ir.I32, at), ir.cast(n, ir.U32)) for at, n in counts)
            code += self._stages.fetch([*stores])
        if not plan.reduced:
            own = fingerprint(code, own_views())
            return CodeCopy(own.key, own, own, (1, 1, 1), lambda *_: code)
        stage, geometry = stages[plan.reduced.stage], plan.reduced.geometry
        assert isinstance(geometry, Geometry)
        own = fingerprint(self._stages.outline_of_reductions(stage) + code, own_views())
        build = functools.partial(self._stages.after_reductions, stage, geometry, code)
        key = (own.key, geometry.workgroup, geometry.items)
        return CodeCopy(key, own, own, geometry.shape, lambda *_: build())


def _work(plan: SerialPlan | ParallelPlan | FinishingPlan, shader: LoweredShader) -> int:
    if isinstance(plan, FinishingPlan):
        return _WORK_PER_DISPATCH + _work(plan.parallel, shader)
    if isinstance(plan, SerialPlan):
        return _WORK_PER_DISPATCH
    if plan.groups is None:
        return 8 * _WORK_PER_DISPATCH
    return _WORK_PER_DISPATCH + plan.iterations * (16 if shader.has_loops else 1)
