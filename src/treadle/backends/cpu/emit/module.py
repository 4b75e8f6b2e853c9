"""What the functions of one LLVM module share: the machine, the frame and the declarations."""

from __future__ import annotations

from treadle import ir
from treadle.backends.cpu.layouts import ARGUMENTS, CACHE_LINE, FAULT_DATA, SLOT
from treadle.backends.cpu.machine import Machine
from treadle.ir.schedule import schedule


class Module:
    """After the fixed slots, the frame holds addresses, parameters, faults, results and working space."""

    def __init__(self, function: ir.Function, machine: Machine, unpolled: frozenset[ir.Statement]) -> None:
        self.unpolled = unpolled
        self.machine = machine
        self.placed = schedule(function.body, function.results)
        self.frame_bytes = ARGUMENTS
        self.arguments: dict[ir.Buffer | ir.Value, int] = {}
        for buffer in function.buffers:
            self.arguments[buffer] = self.reserve(SLOT)
        for param in function.params:
            self.arguments[param] = self.reserve(SLOT)
        checks = (each for each in ir.walk(function.body) if isinstance(each, ir.Check))
        data_bytes = max((check.site.packing.size for check in checks), default=0)
        self.fault_bytes = FAULT_DATA + data_bytes + -data_bytes % SLOT
        self.faults = [self.reserve(self.fault_bytes) for _ in range(function.calls)]
        self.results = [self.reserve(SLOT) for _ in function.results]
        self.scratch_bytes = 0
        """How much memory each thread needs beside its stack."""
        self.declarations: dict[str, str] = {}
        self.tasks: list[str] = []
        self.polls = False
        """Whether any of its code looks for Ctrl-C."""
        self._buffers = [buffer for buffer in function.buffers if not buffer.alias_of]

    def reserve(self, size: int) -> int:
        """The offset of new space in the frame."""
        self.frame_bytes += size
        return self.frame_bytes - size

    def reserve_scratch(self, size: int) -> int:
        """The offset of new space in every thread's scratch memory."""
        offset = self.scratch_bytes
        self.scratch_bytes += size + -size % CACHE_LINE
        return offset

    def aliasing(self, buffer: ir.Buffer) -> str:
        """The suffix of an access which says that it touches no other buffer."""
        if buffer.space != "storage":
            return ""
        scope = 1 + 3 * self._buffers.index(buffer.memory)
        return f", !alias.scope !{scope + 1}, !noalias !{scope + 2}"

    def touching_no_buffer(self) -> str:
        """The suffix of a call, which lets LLVM move accesses to the buffers past it."""
        return f", !noalias !{1 + 3 * len(self._buffers)}"

    def text(self, main: str) -> str:
        scopes = range(1, 1 + 3 * len(self._buffers), 3)
        metadata = ["!0 = distinct !{!0}"]
        for scope in scopes:
            others = ", ".join(f"!{other}" for other in scopes if other != scope)
            metadata += [
                f"!{scope} = distinct !{{!{scope}, !0}}",
                f"!{scope + 1} = !{{!{scope}}}",
                f"!{scope + 2} = !{{{others}}}",
            ]
        metadata.append(f"!{scopes.stop} = !{{{', '.join(f'!{scope}' for scope in scopes)}}}")
        # Without these, LLVM splits 512-bit vectors in two on most processors that have them.
        bits = 32 * self.machine.lanes
        widths = f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
        # LLVM's own estimates turn 0 and infinity into NaN.
        attributes = f'attributes #0 = {{ nounwind {widths} "reciprocal-estimates"="none" }}'
        return "\n".join([main, *self.tasks, *self.declarations.values(), attributes, *metadata, ""])
