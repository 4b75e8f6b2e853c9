"""WGSL for browsers, which limit a shader's sizes and apply the standard's uniformity analysis in full.

That analysis takes whatever is loaded from writable memory to differ among invocations. The compiler has
proved that they agree wherever a barrier depends on it, so the first of them tells the others.
"""

from __future__ import annotations

from dataclasses import replace

from treadle import ir
from treadle.backends.gpu.words import shared_array
from treadle.backends.shaders.addressing import VERDICT
from treadle.backends.webgpu.emit.wgsl import WgslEmitter
from treadle.backends.webgpu.passes.shader import LoweredShader, require_shared
from treadle.compiler.analysis.effects import holds
from treadle.errors import Declined
from treadle.target import Target

_MOST_PRIVATE_BYTES = 1 << 16
"""Chromium's limit for one array that belongs to an invocation. WGSL itself guarantees only 8,192."""
_MOST_MEMBERS = 16383
"""The limit for a struct, such as the block of uniforms."""
_AGREE = """var<workgroup> told: u32;
fn agree(word: u32, local_id: vec3<u32>) -> u32 {
  if (all(local_id == vec3(0u))) { told = word; }
  return workgroupUniformLoad(&told);
}"""


def require_browser_sizes(shader: LoweredShader) -> None:
    """Raises `Declined`, so that the build fails and not the page."""
    function = shader.function
    for access in ir.walk(function.body):
        if isinstance(access, ir.Access) and access.buffer.space == "local":
            nbytes = int(ir.number_of(access.buffer.shape[0]) or 0) * access.buffer.itemsize
            line = f" at line {access.span.line}" if access.span else ""
            _require_private(f"the local array `{access.buffer.name}`{line}", nbytes)
    for value in ir.postorder(ir.roots(function.body)):
        if ir.is_op(value, "pick"):
            length = len(value.args) - 1
            _require_private(f"a table of {length:,} numbers", length * max(value.type.size, 4))
    if len(function.params) > _MOST_MEMBERS:
        raise Declined(
            f"it takes {len(function.params):,} numbers by value, and a browser allows {_MOST_MEMBERS:,}; "
            "pass an Array instead"
        )


def _require_private(subject: str, nbytes: int) -> None:
    if nbytes > _MOST_PRIVATE_BYTES:
        raise Declined(
            f"{subject} takes {nbytes:,} bytes, and a browser allows {_MOST_PRIVATE_BYTES:,}; "
            "make it smaller, or pass an Array in its place"
        )


class BrowserEmitter(WgslEmitter):
    def __init__(self, shader: LoweredShader, target: Target) -> None:
        """Raises `Declined` if a browser would refuse the shader."""
        require_browser_sizes(shader)
        super().__init__(shader)
        self._constant = {each.view for each in shader.bindings if not each.writable}
        self._in_step: set[ir.Value] = set()
        """The indices of the loops that hold a barrier."""
        self._doubts: dict[ir.Statement, list[str]] = {}
        """For a branch or loop that a barrier depends on, the fields that a browser cannot see to agree."""
        self._find_doubts(self.function.body, has_barrier=False)
        if self._doubts:
            require_shared([*self._shared, shared_array("told", 1)], target)
            self._leaves[ir.builtin("local_id")] = None
            self.line(_AGREE)

    def _find_doubts(self, block: ir.Block, *, has_barrier: bool) -> None:
        """`has_barrier` says whether the loop around the block holds a barrier."""
        for statement in block:
            leaves_loop = has_barrier and any(ir.jumps([statement]))
            if not (statement.nested and (leaves_loop or holds(statement, ir.Barrier))):
                continue
            if fields := [name for name in statement.inputs if not self._is_plain(getattr(statement, name))]:
                self._doubts[statement] = fields
            if isinstance(statement, ir.For):
                self._in_step.add(statement.index)
            for inner in ir.blocks(statement):
                self._find_doubts(inner, has_barrier=has_barrier or not isinstance(statement, ir.If))

    def _is_plain(self, value: ir.Value) -> bool:
        return all(
            isinstance(leaf, (ir.Const, ir.Param))
            or leaf in self._in_step
            or (isinstance(leaf, ir.Load) and leaf.buffer is VERDICT)
            or (isinstance(leaf, ir.Builtin) and leaf.name == "group_id")
            or (isinstance(leaf, ir.Load) and leaf.buffer in self._constant and self._is_plain(*leaf.indices))
            for leaf in ir.leaves([value])
        )

    def statement(self, statement: ir.Statement) -> None:
        agreed = {name: self._agreed(getattr(statement, name)) for name in self._doubts.get(statement, ())}
        super().statement(replace(statement, **agreed) if agreed else statement)  # type: ignore[type-var]

    def _agreed(self, value: ir.Value) -> ir.Value:
        made = ir.Slot("agreed", value.type)
        self.define(made, f"{value.type}(agree(u32({self.value(value)}), local_id))")
        return made
