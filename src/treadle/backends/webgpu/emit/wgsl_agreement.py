"""WGSL that passes the standard's uniformity analysis, which browsers apply in full.

That analysis takes whatever is loaded from writable memory to differ among invocations. The compiler has
proved that they agree wherever a barrier depends on it, so the first of them tells the others.
"""

from __future__ import annotations

from dataclasses import replace

from treadle import ir
from treadle.backends.webgpu.emit.wgsl import WgslEmitter
from treadle.backends.webgpu.emit.wgsl_limits import require_browser_sizes
from treadle.backends.webgpu.passes.shader import LoweredShader, require_shared
from treadle.compiler.analysis.effects import holds
from treadle.target import Target

_AGREE = """var<workgroup> told: u32;
fn agree(word: u32, local_id: vec3<u32>) -> u32 {
  if (all(local_id == vec3(0u))) { told = word; }
  return workgroupUniformLoad(&told);
}
"""
_TOLD = ir.Buffer("told", (ir.ONE,), 4, ir.U32, "shared")


def emit_strict_wgsl(shader: LoweredShader, target: Target) -> str:
    """Raises `Declined` if a browser would refuse it, or has no room for one more word of shared memory."""
    require_browser_sizes(shader)
    emitter = _AgreeingEmitter(shader)
    if not emitter.doubts:
        return emitter.module()
    require_shared([*emitter._shared, _TOLD], target)
    return emitter.module() + _AGREE


class _AgreeingEmitter(WgslEmitter):
    def __init__(self, shader: LoweredShader) -> None:
        super().__init__(shader)
        self._constant = {view for each in shader.bindings if not each.writable for view in each.views}
        self._in_step: set[ir.Value] = set()
        """The indices of the loops that hold a barrier."""
        self.doubts: dict[ir.Statement, list[str]] = {}
        """For a branch or loop that a barrier depends on, the fields that a browser cannot see to agree."""
        self._find_doubts(self.function.body, has_barrier=False)
        if self.doubts:
            self._leaves = [*self._leaves, ir.builtin("local_id")]

    def _find_doubts(self, block: ir.Block, *, has_barrier: bool) -> None:
        """`has_barrier` is about the loop around the block."""
        for statement in block:
            if not statement.nested or not (
                holds(statement, ir.Barrier) or (has_barrier and any(ir.jumps([statement])))
            ):
                continue
            if fields := [name for name in statement.inputs if not self._is_plain(getattr(statement, name))]:
                self.doubts[statement] = fields
            if isinstance(statement, ir.For):
                self._in_step.add(statement.index)
            for inner in ir.blocks(statement):
                self._find_doubts(inner, has_barrier=has_barrier or not isinstance(statement, ir.If))

    def _is_plain(self, value: ir.Value) -> bool:
        return all(
            isinstance(leaf, (ir.Const, ir.Param))
            or leaf in self._in_step
            or (isinstance(leaf, ir.Builtin) and leaf.name == "group_id")
            or (
                isinstance(leaf, ir.Load)
                and leaf.buffer in self._constant
                and self._is_plain(leaf.indices[0])
            )
            for leaf in ir.leaves([value])
        )

    def statement(self, statement: ir.Statement) -> None:
        agreed = {name: self._agreed(getattr(statement, name)) for name in self.doubts.get(statement, ())}
        super().statement(replace(statement, **agreed) if agreed else statement)  # type: ignore[type-var]

    def _agreed(self, value: ir.Value) -> ir.Value:
        made = ir.Slot("agreed", value.type)
        self.define(made, f"{value.type}(agree(u32({self.value(value)}), local_id))")
        return made
