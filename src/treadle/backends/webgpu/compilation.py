"""Compiles a function to `WebGpuCode`. It needs no device."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from treadle import ir
from treadle.backends.base import Compilation
from treadle.backends.gpu import memory, words
from treadle.backends.gpu.fingerprints import DispatchConstant, Fingerprint, fingerprint
from treadle.backends.gpu.geometry import Geometry
from treadle.backends.gpu.invocations import invocation_code
from treadle.backends.gpu.workgroups import entry_code
from treadle.backends.shaders.addressing import ARGUMENTS, bound_bytes, own_views
from treadle.backends.shaders.harden import OPAQUE_ZERO
from treadle.backends.shaders.interface import uniform_layout
from treadle.backends.webgpu.code import Dispatch, DispatchLoop, WebGpuCode, WgslModule, dispatches_in
from treadle.backends.webgpu.emit.browsers import BrowserEmitter
from treadle.backends.webgpu.emit.wgsl import WgslEmitter
from treadle.backends.webgpu.passes.dispatches import DealtLoop, ParallelPlan, SerialPlan, StagedLowering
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


class _DispatchSource(NamedTuple):
    """The code of one dispatch, as a copy of a model whose shader it may share."""

    key: Hashable
    """It is equal for the dispatches that one shader can serve."""
    own: Fingerprint
    model: Fingerprint
    workgroup: tuple[int, int, int]
    build: Callable[[FaultReporter, words.Views], ir.Block]
    """Returns the model's code for one invocation."""

    @property
    def constants(self) -> tuple[ir.Const, ...]:
        """What it has in place of the model's constants, and then in place of `_SITE_OFFSET`."""
        offset = ir.const(ir.U32, self.own.first_site - self.model.first_site)
        return *(each.constant for each in self.own.constants), offset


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
        self._lowering = lowering = StagedLowering(function, on_device, target)
        self._function, self._stages = lowering.function, lowering.stages
        self._params = (*self._stages.params, memory.FAULT_BASE, OPAQUE_ZERO)
        self._uniforms = uniform_layout(self._params)
        require_uniforms(self._uniforms.size)
        self._positions = {buffer: position for position, buffer in enumerate(function.buffers)}
        self._emitted: dict[Hashable, tuple[LoweredShader, str, Fingerprint]] = {}
        """The shaders and their models, by what the code is, whichever stage it stands in."""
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
            return plan._replace(body=tuple(map(self._step, plan.body)))
        shader, module = self._modules[plan.key]
        if isinstance(plan, SerialPlan):
            return Dispatch(module, math.prod(shader.workgroup))
        groups = plan.groups and tuple(map(expr_of, plan.groups))
        return Dispatch(module, math.prod(shader.workgroup), groups, plan.slot, plan.label)

    def _make_modules(self, plans: Iterable[SerialPlan | ParallelPlan]) -> None:
        """Copies of the same code share a shader, which reads the constants in which they differ."""
        alike: dict[Hashable, dict[Hashable, _DispatchSource]] = {}
        for plan in plans:
            copy = self._serial(plan) if isinstance(plan, SerialPlan) else self._parallel(plan.loop)
            alike.setdefault(copy.key, {})[plan.key] = copy
        # A wide constant may fold away, whereas a wide uniform needs a device with 64-bit numbers.
        widest = 8 if self._lowering.target.f64 and self._lowering.target.i64 else 4
        for copies in alike.values():
            versions = {copy.constants for copy in copies.values()}
            columns = zip(*versions, strict=True) if len(versions) > _MOST_VERSIONS else ()
            varying = [
                at for at, each in enumerate(columns) if len(set(each)) > 1 and each[0].type.size <= widest
            ]
            self._modules.update({key: self._module(copy, varying) for key, copy in copies.items()})

    def _module(self, copy: _DispatchSource, varying: list[int]) -> tuple[LoweredShader, WgslModule]:
        names, values = [*copy.model.constants, _SITE_OFFSET], copy.constants
        fixed = {at: constant for at, constant in enumerate(values) if at not in varying}
        key, params = (copy.key, *fixed.items()), [names[at] for at in varying]
        if key not in self._emitted:
            folder, views = ir.Rewriter({names[at]: each for at, each in fixed.items()}), own_views()
            faults = self._lowering.faults.shifted(folder.value(_SITE_OFFSET))
            body = folder.block(copy.build(faults, views))
            function = replace(self._function, params=(*self._params, *params), body=body, results=())
            shader = finish_shader(function, copy.workgroup, views, target := self._lowering.target, faults)
            emitter = BrowserEmitter(shader, target) if self._for_browsers else WgslEmitter(shader)
            self._emitted[key] = shader, emitter.module(), copy.model
        shader, text, model = self._emitted[key]
        pairs = zip(model.buffers, copy.own.buffers, strict=True)
        positions = {theirs: self._positions[ours] for theirs, ours in pairs if ours in self._positions}
        constants = uniform_layout(params).pack(*(values[at].value for at in varying))
        return shader, shader.module(text, positions)._replace(constants=constants)

    def _parallel(self, dealt: DealtLoop) -> _DispatchSource:
        original, geometry = key = self._lowering.originals[dealt.stage], dealt.geometry

        def build(faults: FaultReporter, views: words.Views) -> ir.Block:
            loop, number = numbered(self._stages.stages[original].gated_loop), group_number(geometry)
            if isinstance(geometry, Geometry):
                return self._stages.fetch(invocation_code(loop, geometry, views, number))
            assert isinstance(loop, ir.Workgroups)
            return self._stages.fetch(entry_code(loop, geometry, number, faults))

        found = self._lowering.fingerprints
        return _DispatchSource(key, found[dealt.stage], found[original], geometry.shape, build)

    def _serial(self, plan: SerialPlan) -> _DispatchSource:
        stages = self._stages.stages
        code = self._stages.serial_code(stages[plan.stage])
        for slot, (position, geometry) in enumerate(plan.sized):
            counts = enumerate(group_counts(geometry, stages[position].gated_loop.extents), 3 * slot)
            stores = (words.store(ARGUMENTS, ir.const(ir.I32, at), ir.cast(n, ir.U32)) for at, n in counts)
            code += self._stages.fetch([*stores])
        if not plan.reduced:
            own = fingerprint(code, own_views())
            return _DispatchSource(own.key, own, own, (1, 1, 1), lambda *_: code)
        stage, geometry = stages[plan.reduced.stage], plan.reduced.geometry
        assert isinstance(geometry, Geometry)
        own = fingerprint(self._stages.outline_of_reductions(stage) + code, own_views())
        build = functools.partial(self._stages.after_reductions, stage, geometry, code)
        key = (own.key, geometry.workgroup, geometry.items)
        return _DispatchSource(key, own, own, geometry.shape, lambda *_: build())


def _work(plan: SerialPlan | ParallelPlan, shader: LoweredShader) -> int:
    if isinstance(plan, SerialPlan):
        return _WORK_PER_DISPATCH
    if plan.groups is None:
        return 8 * _WORK_PER_DISPATCH
    return _WORK_PER_DISPATCH + plan.iterations * (16 if shader.has_loops else 1)
