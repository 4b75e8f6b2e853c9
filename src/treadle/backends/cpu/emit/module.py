"""What the functions of one LLVM module share: the machine, the frame and the declarations."""

from __future__ import annotations

from treadle import ir
from treadle.backends.cpu.layouts import ARGUMENTS, CACHE_LINE, FAULT_DATA, SLOT, Machine
from treadle.backends.cpu.passes.interiors import counted_blocks

TOUCHES_NO_BUFFER = ", !noalias !1"
"""The suffix of a call, which lets LLVM move accesses to the buffers past it."""
STARTS_A_LINE = ", !llvm.loop !2"
"""The suffix of a loop's back edge that aligns the loop, since a short one is slower across more lines."""
IN_FOURS = ", !llvm.loop !3"
"""The same, but it also unrolls the loop four times."""
_FIRST_SCOPE = 4
"""From here on, each buffer has three items of metadata: its scope, and lists of it and of the others."""
_LONGEST_OPTIMISED = 400_000
"""LLVM's loop passes take quadratic time, so a function with more text than this goes without them."""


class LlvmModule:
    """One module. Its frame has fixed slots, then addresses, parameters, faults, results and large locals."""

    def __init__(self, function: ir.Function, machine: Machine, unpolled: frozenset[ir.Statement]) -> None:
        self.unpolled = unpolled
        self.machine = machine
        self.placed: dict[ir.Statement | None, list[ir.Op]] = {}
        """The schedule of the IR function that is being emitted."""
        self.frame_bytes = ARGUMENTS
        self.arguments = {each: self.reserve(SLOT) for each in (*function.buffers, *function.params)}
        checks = (each for each in ir.walk_all(function) if isinstance(each, ir.Check))
        data_bytes = max((check.site.packing.size for check in checks), default=0)
        self.fault_bytes = FAULT_DATA + data_bytes + -data_bytes % SLOT
        self.faults = [self.reserve(self.fault_bytes) for _ in range(function.calls)]
        self.results = [self.reserve(SLOT) for _ in function.results]
        self.loop_bytes = self.scratch_bytes = 0
        """The most that any task needs below the frame, and for each thread beside its stack."""
        self.alias_scopes = 0
        """The most buffers that any one function uses."""
        self.declarations: dict[str, str] = {}
        self._functions: dict[str, tuple[str, bool]] = {}
        """Each function's name and whether it has loops of the user's, by the text that follows the name."""
        self.subroutines: dict[ir.Function, tuple[str, list[int]]] = {}
        """Each subroutine's name, and where in the frame it leaves its results."""
        self.launcher = ""
        """The name of the function that starts a parallel loop, once there is one."""
        self.polls = False
        """Whether any of its code looks for Ctrl-C."""

    def size_of(self, body: ir.Block) -> int:
        """Counts its statements and their operations."""
        inner = sum(self.size_of(block) for statement in body for block in counted_blocks(statement))
        return inner + sum(1 + len(self.placed.get(statement, ())) for statement in body)

    def reserve(self, size: int, alignment: int = SLOT) -> int:
        """Reserves space in the frame, and returns its offset."""
        offset = self.frame_bytes + -self.frame_bytes % alignment
        self.frame_bytes = offset + size
        return offset

    def add_function(self, text: str, *, has_loops: bool = False, name: str = "") -> str:
        """Gives the function's name. Equal functions are compiled once, which spares a program much time."""
        has_loops = has_loops and len(text) <= _LONGEST_OPTIMISED
        name, _ = self._functions.setdefault(text, (name or f"function{len(self._functions)}", has_loops))
        return f"@{name}"

    def parts(self) -> dict[bool, str]:
        """Returns a module for the functions with loops and one for the rest, which need less optimising."""
        kinds = dict.fromkeys(has_loops for _, has_loops in self._functions.values())
        return {has_loops: self.text(leave_out=not has_loops) for has_loops in kinds}

    def text(self, leave_out: bool | None = None) -> str:
        """Returns the module's text. The functions whose `has_loops` equals `leave_out` are only declared."""
        functions = [
            f"declare void @{name}{text[: text.index(')') + 1]}"
            if has_loops is leave_out
            else f"define void @{name}{text}"
            for text, (name, has_loops) in reversed(self._functions.items())
        ]
        scopes = range(_FIRST_SCOPE, _FIRST_SCOPE + 3 * self.alias_scopes, 3)
        metadata = ["!0 = distinct !{!0}", f"!1 = !{{{', '.join(f'!{scope}' for scope in scopes)}}}"]
        aligned = f'!{{!"llvm.loop.align", i32 {CACHE_LINE}}}'
        metadata.append(f"!2 = distinct !{{!2, {aligned}}}")
        metadata.append(f'!3 = distinct !{{!3, {aligned}, !{{!"llvm.loop.unroll.count", i32 4}}}}')
        for scope in scopes:
            others = ", ".join(f"!{other}" for other in scopes if other != scope)
            metadata += [
                f"!{scope} = distinct !{{!{scope}, !0}}",
                f"!{scope + 1} = !{{!{scope}}}",
                f"!{scope + 2} = !{{{others}}}",
            ]
        # Without these, LLVM splits 512-bit vectors in two on most processors that have them.
        bits = 32 * self.machine.lanes
        widths = f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
        # LLVM's own estimates turn 0 and infinity into NaN.
        attributes = f'attributes #0 = {{ noinline nounwind {widths} "reciprocal-estimates"="none" }}'
        return "\n".join([*functions, *self.declarations.values(), attributes, *metadata, ""])


def alias_scope(number: int) -> str:
    """Returns the metadata which says that an access touches only this one of its function's buffers."""
    scope = _FIRST_SCOPE + 3 * number
    return f", !alias.scope !{scope + 1}, !noalias !{scope + 2}"
