"""Compiles a function to `CudaCode`. It needs no device."""

from __future__ import annotations

import functools
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from treadle import ir
from treadle.backends.base import Compilation
from treadle.backends.cuda.code import LARGEST_ARGUMENTS, CudaCode, KernelLaunch, WhileNode, kernels_in
from treadle.backends.cuda.emit.frames import KernelInterface, handle_length
from treadle.backends.cuda.emit.kernel import KernelEmitter
from treadle.backends.cuda.emit.ptx import ptx_of
from treadle.backends.cuda.passes import primitives
from treadle.backends.cuda.passes.cooperative import CooperativeKernel
from treadle.backends.cuda.passes.dependences import FENCE, ReadsAndWrites, predecessors, reads_and_writes_of
from treadle.backends.cuda.passes.kernels import in_last_workgroup, loop_code, test_code
from treadle.backends.cuda.passes.planning import CooperativePlan, KernelLowering, KernelPlan, KernelPlanner
from treadle.backends.cuda.passes.quads import store_quads
from treadle.backends.gpu import memory, words
from treadle.backends.gpu.failures import flatten_checks
from treadle.backends.gpu.faults import FaultReporter
from treadle.backends.gpu.fingerprints import Fingerprint, fingerprint
from treadle.backends.gpu.interface import fields_of, uniform_layout
from treadle.backends.gpu.lowering import ParallelPlan
from treadle.backends.gpu.sequence import Enter
from treadle.backends.gpu.sharing import CodeCopy, CodeUse, ModelCode, SharedCode
from treadle.compiler.analysis.effects import Effects
from treadle.compiler.analysis.known import Known
from treadle.compiler.passes.legalise import legalise
from treadle.compiler.passes.simplify import simplify
from treadle.compiler.passes.trees import spell_trees
from treadle.errors import Declined
from treadle.symbolic import expr_of, positions_in
from treadle.target import Target

_MOST_LAUNCHES = 3
"""Up to this many kernels cost the host less if each takes the frame by value."""
_LOCAL_BYTES = 256 << 10
_FRAME = ir.Param("frame", ir.U64)


class _CompiledKernel(NamedTuple):
    ptx: str
    arrays: tuple[ir.Buffer, ...]
    """Those of the model's arrays that it uses."""
    can_fail: bool


class PtxCompilation(Compilation):
    """Keeps its kernels, since calls of other sizes and copies of one loop mostly need the same ones."""

    def __init__(
        self, function: ir.Function, on_device: Collection[ir.Param], target: Target, architecture: int
    ) -> None:
        self._architecture = architecture
        self._lowering = lowering = KernelLowering(function, on_device, target)
        self._function, self._stages = lowering.function, lowering.stages
        self._regions = dict(primitives.REGIONS)
        brackets = (stage.bracket for stage in self._stages.stages)
        self._conditions = [ir.Param("condition", ir.U64) for each in brackets if isinstance(each, Enter)]
        own = (memory.FAULT_BASE, primitives.TAG, primitives.STATE, primitives.PARTIALS, primitives.PINNED)
        self._params = (*self._stages.params, *own, *self._conditions)
        handles = [x for buffer in self._function.buffers for x in [buffer] * handle_length(buffer)]
        self._frame = uniform_layout([*[ir.Param("handle", ir.I64)] * len(handles), *self._params])
        pairs = zip((*handles, *self._params), fields_of(self._frame.format), strict=True)
        self._offsets: dict[Any, int] = {thing: offset for thing, (offset, _) in reversed(list(pairs))}
        self._shared = {x: SharedCode(lowering, functools.partial(self._finish, x)) for x in (False, True)}
        self._uses: dict[Hashable, CodeUse[_CompiledKernel]] = {}
        """What each kernel runs, by whether it is in a graph and by the key of its plan."""

    def code(self, known: Known) -> CudaCode:
        planner = KernelPlanner(self._lowering, known)
        plans: list[KernelPlan | CooperativePlan] = list(kernels_in(planned := planner.steps()))
        room = tuple(dict.fromkeys(expr_of(sum(x.partial_bytes for x in _loops(each))) for each in plans))
        counts = [expr_of(count) for each in plans for count in _groups(each)]
        uses = tuple(sorted({at for expr in (*counts, *room) for at in positions_in(expr)}))
        # A graph is made for one set of sizes, so it pays only where those are fixed.
        is_graph = bool(planner.conditions) or (len(plans) > _MOST_LAUNCHES and not uses)
        is_graph |= self._frame.size > LARGEST_ARGUMENTS
        missing = {(is_graph, each.key): each for each in plans if (is_graph, each.key) not in self._uses}
        copies = {key: self._copy(each, is_graph) for key, each in missing.items()}
        self._uses |= self._shared[is_graph].compile(copies)  # type: ignore[arg-type]
        kernels = [self._uses[is_graph, each.key].compiled for each in plans]
        modules = {ptx: at for at, ptx in enumerate(dict.fromkeys(each.ptx for each in kernels))}
        function = self._function
        return CudaCode(
            modules=tuple(modules),
            steps=self._steps(planned, is_graph, modules),
            frame=self._frame.format,
            is_graph=is_graph,
            strided=tuple(at for at, buffer in enumerate(function.buffers) if buffer.strides),
            conditions=len(self._conditions),
            calls=function.calls,
            results=tuple(result.type for result in function.results),
            faults=self._lowering.faults.layout if any(each.can_fail for each in kernels) else None,
            partial_bytes=room,
            uses=uses,
        )

    def _steps(self, plans: Sequence[Any], is_graph: bool, modules: dict[str, int]) -> tuple[Any, ...]:
        def step(plan: Any) -> KernelLaunch | WhileNode:
            if isinstance(plan, WhileNode):
                return plan._replace(body=self._steps(plan.body, is_graph, modules))
            kernel, positions, constants = self._uses[is_graph, plan.key]
            places = [self._offsets[self._function.buffers[positions[each]]] for each in kernel.arrays]
            table = uniform_layout(_table(len(places), constants)).pack(0, *places, *constants.values())
            is_cooperative, loops = isinstance(plan, CooperativePlan), _loops(plan)
            return KernelLaunch(
                modules[kernel.ptx],
                _workgroup(plan),
                tuple(map(expr_of, _groups(plan))),
                strides=any(each.groups is None for each in loops),
                is_cooperative=is_cooperative,
                table=table[_FRAME.type.size :] if is_graph else None,
                labels=tuple((each.label, self._is_sized_on_device(each)) for each in loops),
            )

        orders = predecessors(map(self._reads_and_writes, plans))
        return tuple(step(plan)._replace(after=after) for plan, after in zip(plans, orders, strict=True))

    def _reads_and_writes(self, plan: Any) -> ReadsAndWrites:
        if not isinstance(plan, KernelPlan):
            return FENCE
        code = [x for test in plan.tests for x in test_code(test, self._conditions[test.condition])]
        if plan.parallel:
            code += self._lowering.outline(plan.parallel.loop.stage)
        elif plan.serial is not None:
            code += self._stages.serial_code(self._stages.stages[plan.serial])
        return reads_and_writes_of(code, {})

    def _is_sized_on_device(self, plan: ParallelPlan) -> bool:
        loop = self._stages.stages[plan.loop.stage].loop
        return bool(loop) and not all(map(self._stages.is_on_host, loop.extents if loop else ()))

    def _copy(self, plan: KernelPlan | CooperativePlan, is_graph: bool) -> CodeCopy:
        """Only in a graph can copies share a kernel, since elsewhere its arrays' places are compiled in."""
        if isinstance(plan, CooperativePlan):
            whole = Fingerprint(plan.key, self._function.buffers, (), 0)
            build = functools.partial(self._cooperative, plan)
            return CodeCopy(plan.key, whole, whole, _workgroup(plan), build)
        tests = [x for test in plan.tests for x in test_code(test, self._conditions[test.condition])]
        if not plan.parallel:
            code = [] if plan.serial is None else self._stages.serial_code(self._stages.stages[plan.serial])
            own = fingerprint(code := code + tests, self._lowering.own)
            return CodeCopy(own.key if is_graph else plan.key, own, own, (1, 1, 1), lambda *_: code)
        position, found = plan.parallel.loop.stage, self._lowering.fingerprints
        model = self._lowering.originals[position] if is_graph else position
        geometry, strides = self._lowering.geometry_at(model, plan.parallel), plan.parallel.groups is None

        def build_loop(faults: FaultReporter, views: words.Views) -> ir.Block:
            stages, stage = self._stages, self._stages.stages[model]
            code = loop_code(stages, stage, geometry, faults, views, strides=strides)
            if plan.serial is not None:
                then = stages.serial_code(stages.stages[model + 1]) + tests
                code += in_last_workgroup(stages.after_reductions(stage, geometry, then))
            return code

        key = (model, geometry, strides, plan.tests)
        return CodeCopy(key, found[position], found[model], geometry.shape, build_loop)

    def _cooperative(self, plan: CooperativePlan, faults: FaultReporter, views: words.Views) -> ir.Block:
        loops = [
            each._replace(loop=each.loop._replace(geometry=self._lowering.geometry_at(each.loop.stage, each)))
            for each in plan.loops
        ]
        kernel = CooperativeKernel(self._stages, loops, faults, views)
        code = kernel.code(plan.first)
        self._regions |= kernel.regions
        return code

    def _finish(self, is_graph: bool, model: ModelCode) -> _CompiledKernel:
        target, params = self._lowering.target, (*self._params, *model.constants)
        function = simplify(spell_trees(replace(self._function, params=params, body=model.body, results=())))
        if any(isinstance(each, (ir.Check, ir.Attempt)) for each in ir.walk(function.body)):
            function = simplify(replace(function, body=flatten_checks(function.body, model.faults)))
        function = legalise(replace(function, body=store_quads(function.body, model.views)), target)
        used = Effects(function.body).accesses
        sources = (model.views.get(x, x) for x in used if x.space == "storage" and x not in self._regions)
        arrays = tuple(dict.fromkeys(sources))
        interface = KernelInterface(self._frame.size, self._offsets, None)
        if is_graph:
            layout = uniform_layout(_table(len(arrays), model.constants))
            if layout.size > LARGEST_ARGUMENTS:
                raise Declined(
                    f"one of its loops has {len(arrays) + len(model.constants):,} arrays and constants"
                )
            fields: Any = zip((*arrays, *model.constants), fields_of(layout.format)[1:], strict=True)
            interface = KernelInterface(layout.size, self._offsets, {x: at for x, (at, _) in fields})
        emitter = KernelEmitter(
            function, model.workgroup, interface, model.views, self._regions, self._architecture
        )
        text, shared_bytes, local_bytes = emitter.module()
        if shared_bytes > (limit := target.shared_bytes):
            raise Declined(f"it needs {shared_bytes:,} bytes of shared memory, and the limit is {limit:,}")
        if local_bytes > _LOCAL_BYTES:
            raise Declined(f"its local arrays take {local_bytes:,} bytes, and the limit is {_LOCAL_BYTES:,}")
        return _CompiledKernel(ptx_of(text, self._architecture), arrays, memory.FAULTS in used)


def _table(arrays: int, constants: Collection[ir.Param]) -> list[ir.Param]:
    """Returns the arguments of a graph's kernel."""
    return [_FRAME, *[ir.Param("place", ir.I32)] * arrays, *constants]


def _loops(plan: KernelPlan | CooperativePlan) -> Sequence[ParallelPlan]:
    return plan.loops if isinstance(plan, CooperativePlan) else [plan.parallel] if plan.parallel else []


def _workgroup(plan: KernelPlan | CooperativePlan) -> tuple[int, int, int]:
    return next((each.loop.geometry.shape for each in _loops(plan)), (1, 1, 1))


def _groups(plan: KernelPlan | CooperativePlan) -> Sequence[int]:
    if isinstance(plan, CooperativePlan):
        return plan.groups, 1, 1
    if not plan.parallel:
        return 1, 1, 1
    return plan.parallel.groups or (plan.parallel.iterations // plan.parallel.loop.geometry.tile, 1, 1)
