"""The last passes, which turn an invocation's code into something that an emitter can print."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from treadle import ir
from treadle.backends.gpu import memory
from treadle.backends.gpu.failures import flatten_checks
from treadle.backends.gpu.fault_words import FaultLayout
from treadle.backends.gpu.faults import FaultReporter
from treadle.backends.gpu.words import Views
from treadle.backends.shaders.addressing import ARGUMENTS, lower_to_words
from treadle.backends.shaders.finishing import finish_function
from treadle.backends.shaders.pairs import takes_wide_data
from treadle.backends.webgpu import code
from treadle.compiler.analysis.effects import Effects, types_used
from treadle.compiler.passes.simplify import simplify
from treadle.compiler.passes.trees import spell_trees
from treadle.errors import Declined
from treadle.target import Target

_OWN = {memory.SCALARS: code.OWN_SCALARS, memory.PARTIALS: code.OWN_PARTIALS, ARGUMENTS: code.OWN_ARGUMENTS}


class BoundView(NamedTuple):
    source: ir.Buffer
    """One of the call's buffers, or of the device's own."""
    view: ir.Buffer
    """The flat array through which the shader reaches it. The buffer of `SCALARS` starts with `FAULTS`."""
    writable: bool


class LoweredShader(NamedTuple):
    function: ir.Function
    """Its parameters are the block of uniforms, in order."""
    workgroup: tuple[int, int, int]
    bindings: tuple[BoundView, ...]
    faults: FaultLayout | None
    """Where its launch reports, if the shader can fail."""
    has_loops: bool
    """Whether it has any loop but those that report a failure."""

    def module(self, text: str, positions: Mapping[ir.Buffer, int]) -> code.WgslModule:
        """Returns the shader as plain data, given its WGSL and the position of each array that it binds."""
        sources = {**positions, **_OWN}
        bindings = (code.StorageBinding(sources[each.source], each.writable) for each in self.bindings)
        return code.WgslModule(text, tuple(bindings))


def finish_shader(
    function: ir.Function,
    workgroup: tuple[int, int, int],
    views: Views,
    target: Target,
    faults: FaultReporter,
    output: ir.Buffer | None = None,
) -> LoweredShader:
    """Raises `Declined` if the device lacks something that the shader needs. `output` takes no binding."""
    function = simplify(spell_trees(function))
    if any(isinstance(each, (ir.Check, ir.Attempt)) for each in ir.walk(function.body)):
        function = simplify(replace(function, body=flatten_checks(function.body, faults)))
    function = simplify(replace(function, body=lower_to_words(function.body, views, target.f32_atomics)))
    if takes_wide_data(function) or ir.F64 in types_used(function):
        _require_types(function, target)
    function = finish_function(function, target)
    _require_types(function, target)

    effects = Effects(function.body)
    used = {views[view]: view for view in effects.accesses if view.space == "storage" and view is not output}
    atomic = {x.buffer for each in effects.accesses.values() for x in each if isinstance(x, ir.Atomic)}
    writable = {*effects.written, *atomic, memory.SCALARS, memory.FAULTS}
    bindings = tuple(BoundView(source, view, view in writable) for source, view in used.items())
    if len(bindings) > (limit := target.storage_buffers):
        raise Declined(f"it needs {len(bindings)} storage buffers in one shader, and the limit is {limit}")
    require_shared([view for view in effects.accesses if view.space == "shared"], target)
    if not target.i64_atomics and any(view.itemsize == 8 for view in atomic):
        raise Declined("it scatters 64-bit numbers, and the device has no 64-bit atomics")
    loops = (each for each in ir.walk(function.body) if isinstance(each, (ir.For, ir.Loop)))
    layout = faults.layout if memory.FAULTS in effects.accesses else None
    return LoweredShader(function, workgroup, bindings, layout, not all(map(memory.is_report, loops)))


def require_uniforms(nbytes: int) -> None:
    if nbytes > (limit := 1 << 16):
        raise Declined(f"its by-value arguments take over {limit:,} bytes; pass an Array instead")


def require_shared(shared: list[ir.Buffer], target: Target) -> None:
    nbytes = sum(int(ir.number_of(view.shape[0]) or 0) * view.itemsize + 15 & ~15 for view in shared)
    if nbytes > (limit := target.shared_bytes):
        raise Declined(f"it needs {nbytes:,} bytes of shared memory, and the limit is {limit:,}")


def _require_types(function: ir.Function, target: Target) -> None:
    used = types_used(function)
    if ir.F64 in used and not target.f64:
        raise Declined("it uses f64, and the device has no 64-bit floats (shader-f64)")
    if (ir.I64 in used or ir.U64 in used) and not target.i64:
        raise Declined("it uses 64-bit numbers, and the device has no 64-bit integers (shader-int64)")
