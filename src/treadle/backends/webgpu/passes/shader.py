"""The last passes, which turn an invocation's code into something that an emitter can print."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from treadle import ir
from treadle.backends.gpu import memory
from treadle.backends.gpu.failures import flatten_checks
from treadle.backends.gpu.words import Views
from treadle.backends.shaders.addressing import ARGUMENTS, lower_to_words
from treadle.backends.shaders.cutoffs import canary, may_run_long
from treadle.backends.shaders.harden import harden
from treadle.backends.webgpu.code import (
    OWN_ARGUMENTS,
    OWN_PARTIALS,
    OWN_SCALARS,
    FaultLayout,
    StorageBinding,
    WgslModule,
)
from treadle.backends.webgpu.passes.faults import FaultReporter
from treadle.compiler.analysis.effects import Effects, types_used
from treadle.compiler.passes.legalise import legalise
from treadle.compiler.passes.pairs import split_integers, takes_wide_data
from treadle.compiler.passes.simplify import simplify
from treadle.errors import Declined
from treadle.target import Target

_MAX_UNIFORM_BYTES = 65536
_OWN = {memory.SCALARS: OWN_SCALARS, memory.PARTIALS: OWN_PARTIALS, ARGUMENTS: OWN_ARGUMENTS}


class BoundViews(NamedTuple):
    source: ir.Buffer
    """One of the call's buffers, or of the device's own."""
    views: tuple[ir.Buffer, ...]
    """The flat arrays that lie in it, one after another. All but the last have a size."""
    writable: bool


class LoweredShader(NamedTuple):
    function: ir.Function
    """Its parameters are the block of uniforms, in order."""
    workgroup: tuple[int, int, int]
    bindings: tuple[BoundViews, ...]
    faults: FaultLayout | None
    """Where its launch reports, if the shader can fail."""

    def module(self, text: str, positions: Mapping[ir.Buffer, int]) -> WgslModule:
        """Returns the shader as plain data, given its WGSL and the position of each array that it binds."""
        sources = {**positions, **_OWN}
        bindings = (StorageBinding(sources[each.source], each.writable) for each in self.bindings)
        return WgslModule(text, tuple(bindings))


def finish_shader(
    function: ir.Function,
    workgroup: tuple[int, int, int],
    views: Views,
    target: Target,
    faults: FaultReporter,
    output: ir.Buffer | None = None,
) -> LoweredShader:
    """Raises `Declined` if the device lacks something that the shader needs. `output` takes no binding."""
    function = simplify(function)
    if any(isinstance(each, (ir.Check, ir.Attempt)) for each in ir.walk(function.body)):
        function = replace(function, body=flatten_checks(function.body, faults))
        function = simplify(function)
    function = replace(function, body=lower_to_words(function.body, views))
    if target.cuts_loops and may_run_long(function.body):
        function = replace(function, body=function.body + canary(function.calls))
    function = simplify(function)
    if takes_wide_data(function) or ir.F64 in types_used(function):
        _require_types(function, target)
    function = harden(split_integers(legalise(function, target), target))
    _require_types(function, target)

    effects = Effects(function.body)
    used = {views[view]: view for view in effects.accesses if view.space == "storage" and view is not output}
    bindings = tuple(
        BoundViews(source, (memory.FAULTS, source), True)
        if source is memory.SCALARS
        else BoundViews(source, (view,), view in effects.written or _is_atomic(view, effects))
        for source, view in used.items()
    )
    if len(bindings) > target.storage_buffers:
        raise Declined(
            f"it needs {len(bindings)} storage buffers in one shader, and the limit is "
            f"{target.storage_buffers}"
        )
    require_shared([view for view in effects.accesses if view.space == "shared"], target)
    if not target.i64_atomics and any(
        view.itemsize == 8 and _is_atomic(view, effects) for view in effects.accesses
    ):
        raise Declined("it scatters 64-bit numbers, and the device has no 64-bit atomics")
    return LoweredShader(
        function, workgroup, bindings, faults.layout if memory.FAULTS in effects.accesses else None
    )


def require_uniforms(nbytes: int) -> None:
    if nbytes > _MAX_UNIFORM_BYTES:
        raise Declined(
            f"its by-value arguments take over {_MAX_UNIFORM_BYTES:,} bytes; pass an Array instead"
        )


def require_shared(shared: list[ir.Buffer], target: Target) -> None:
    nbytes = sum(int(ir.number_of(view.shape[0]) or 0) * view.itemsize + 15 & ~15 for view in shared)
    if nbytes > target.shared_bytes:
        raise Declined(
            f"it needs {nbytes:,} bytes of shared memory, and the limit is {target.shared_bytes:,}"
        )


def _is_atomic(view: ir.Buffer, effects: Effects) -> bool:
    return any(isinstance(access, ir.Atomic) for access in effects.accesses[view])


def _require_types(function: ir.Function, target: Target) -> None:
    used = types_used(function)
    if ir.F64 in used and not target.f64:
        raise Declined("it uses f64, and the device has no 64-bit floats (shader-f64)")
    if (ir.I64 in used or ir.U64 in used) and not target.i64:
        raise Declined("it uses 64-bit numbers, and the device has no 64-bit integers (shader-int64)")
