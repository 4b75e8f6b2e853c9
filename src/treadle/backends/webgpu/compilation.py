"""Compiles a function to `WebGpuCode`. It needs no device."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from treadle import ir
from treadle.backends.base import Compilation
from treadle.backends.gpu import memory, words
from treadle.backends.gpu.fingerprints import DispatchConstant, Fingerprint, fingerprint
from treadle.backends.gpu.geometry import Geometry
from treadle.backends.gpu.invocations import invocation_code
from treadle.backends.gpu.workgroups import EntryGeometry, entry_code
from treadle.backends.shaders.addressing import ARGUMENTS, bound_bytes, own_views
from treadle.backends.shaders.cutoffs import is_report
from treadle.backends.shaders.harden import OPAQUE_ZERO
from treadle.backends.shaders.interface import uniform_layout
from treadle.backends.webgpu.code import (
    Dispatch,
    DispatchLoop,
    WebGpuCode,
    WgslModule,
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
from treadle.backends.webgpu.passes.faults import FaultReporter
from treadle.backends.webgpu.passes.folding import group_counts, group_number
from treadle.backends.webgpu.passes.shader import LoweredShader, finish_shader, require_uniforms
from treadle.compiler.analysis.known import Known
from treadle.compiler.passes.numbering import numbered
from treadle.symbolic import expr_of, positions_in
from treadle.target import Target

_WORK_PER_DISPATCH = 1 << 17
"""What a dispatch costs the device however small it is, in simple iterations."""


_MOST_VERSIONS = 3
"""Up to this many copies of some code that differ in their constants, each has a shader of its own."""
_SITE_OFFSET = DispatchConstant(ir.const(ir.U32, 0))
"""How far a loop's sites follow those of the model from which its shader was made."""
_Built = tuple[ir.Block, tuple[int, int, int], words.Views]


class _Source(NamedTuple):
    """The code of one dispatch."""

    key: Hashable
    """It is equal for the dispatches that one shader can serve."""
    buffers: tuple[ir.Buffer, ...]
    constants: tuple[ir.Const, ...]
    """What this dispatch has in place of the model's arrays and constants, and then `_SITE_OFFSET`."""
    model: Fingerprint
    build: Callable[[FaultReporter], _Built]
    """Returns the model's code for one invocation, its workgroup's shape and its views."""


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
        self._emit = emit
        self._lowering = StagedLowering(function, on_device, target)
        self._function = self._lowering.function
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
        sizes = [bound_bytes(buffer, known, self._lowering.target) for buffer in function.buffers]
        planned = plan_dispatches(self._lowering, known)
        self._make_modules({_key(x): x for x in dispatches_in(planned) if _key(x) not in self._modules})
        plans = [(each, self._modules[_key(each)][0]) for each in dispatches_in(planned)]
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

    def _steps(self, planned: Sequence[Any]) -> tuple[Dispatch | DispatchLoop, ...]:
        return tuple(
            each._replace(body=self._steps(each.body))
            if isinstance(each, DispatchLoop)
            else self._dispatch(each)
            for each in planned
        )

    def _dispatch(self, plan: SerialPlan | ParallelPlan) -> Dispatch:
        emitted, module = self._modules[_key(plan)]
        workgroup = math.prod(emitted.shader.workgroup)
        if isinstance(plan, SerialPlan):
            return Dispatch(module, workgroup)
        loop, groups = self._stages.stages[plan.loop.stage].loop, plan.groups
        assert loop
        return Dispatch(module, workgroup, groups and tuple(map(expr_of, groups)), plan.slot, loop.label)

    def _make_modules(self, plans: Mapping[Hashable, SerialPlan | ParallelPlan]) -> None:
        """Copies of the same code share a shader, which reads the constants in which they differ."""
        copies: dict[Hashable, dict[Hashable, _Source]] = {}
        for key, plan in plans.items():
            source = self._serial(plan) if isinstance(plan, SerialPlan) else self._parallel(plan.loop)
            copies.setdefault(source.key, {})[key] = source
        for sources in copies.values():
            versions = {source.constants for source in sources.values()}
            columns = zip(*versions, strict=True) if len(versions) > _MOST_VERSIONS else ()
            varying = [at for at, column in enumerate(columns) if len(set(column)) > 1]
            self._modules.update({key: self._module(source, varying) for key, source in sources.items()})

    def _module(self, source: _Source, varying: list[int]) -> tuple[_Emitted, WgslModule]:
        names = [*source.model.constants, _SITE_OFFSET]
        fixed = {at: constant for at, constant in enumerate(source.constants) if at not in varying}
        key, params = (source.key, *fixed.items()), [names[at] for at in varying]
        if key not in self._emitted:
            folder = ir.Rewriter({names[at]: constant for at, constant in fixed.items()})
            faults = self._lowering.faults.shifted(folder.value(_SITE_OFFSET))
            body, workgroup, views = source.build(faults)
            function = replace(
                self._function, params=(*self._params, *params), body=folder.block(body), results=()
            )
            shader = finish_shader(function, workgroup, views, self._lowering.target, faults)
            loops = (each for each in ir.walk(shader.function.body) if isinstance(each, (ir.For, ir.Loop)))
            has_loops = not all(map(is_report, loops))
            self._emitted[key] = _Emitted(shader, self._emit(shader), source.model.buffers, has_loops)
        emitted = self._emitted[key]
        pairs = zip(emitted.buffers, source.buffers, strict=True)
        positions = {theirs: self._positions[ours] for theirs, ours in pairs if ours in self._positions}
        constants = uniform_layout(params).pack(*(source.constants[at].value for at in varying))
        return emitted, emitted.shader.module(emitted.text, positions)._replace(constants=constants)

    def _parallel(self, dealt: DealtLoop) -> _Source:
        original, geometry = key = self._lowering.originals[dealt.stage], dealt.geometry

        def build(faults: FaultReporter) -> _Built:
            loop, views = numbered(self._stages.stages[original].gated_loop), own_views()
            if isinstance(geometry, EntryGeometry):
                assert isinstance(loop, ir.Workgroups)
                code = entry_code(loop, geometry, group_number(geometry), faults)
                return self._stages.fetch(code), geometry.shape, views
            code = invocation_code(loop, geometry, views, group_number(geometry))
            return self._stages.fetch(code), (geometry.workgroup, 1, 1), views

        own, model = (self._lowering.fingerprints[stage] for stage in (dealt.stage, original))
        return _Source(key, own.buffers, _constants(own, model), model, build)

    def _serial(self, plan: SerialPlan) -> _Source:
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
        own, shape = fingerprint(code, own_views()), (workgroup, 1, 1)
        return _Source(
            (own.key, shape), own.buffers, _constants(own, own), own, lambda _: (code, shape, own_views())
        )


def _key(plan: SerialPlan | ParallelPlan) -> Hashable:
    return (plan.stage, plan.reduced, *plan.sized) if isinstance(plan, SerialPlan) else plan.loop


def _constants(own: Fingerprint, model: Fingerprint) -> tuple[ir.Const, ...]:
    return *(each.constant for each in own.constants), ir.const(ir.U32, own.first_site - model.first_site)


def _work(plan: SerialPlan | ParallelPlan, has_loops: bool) -> int:
    if isinstance(plan, SerialPlan):
        return _WORK_PER_DISPATCH
    if plan.groups is None:
        return 8 * _WORK_PER_DISPATCH
    return _WORK_PER_DISPATCH + plan.iterations * (16 if has_loops else 1)
