"""The writer of a kernel's LLVM IR: PTX's own instructions, and the pure operations that differ on a GPU."""

from __future__ import annotations

import math
from collections.abc import Sequence

from treadle import ir
from treadle.backends.llvm.instructions import Term, spell
from treadle.backends.llvm.operations import OperationWriter

_REGISTER_CLASSES = {"float": "f", "i32": "r", "i64": "l"}


class PtxWriter(OperationWriter):
    """Special instructions are inline PTX, since LLVM renames its intrinsics from release to release."""

    def pure(self, text: str, type: ir.ScalarType, *operands: Term) -> Term:
        """Emits PTX that only computes its first operand, `$0`, from the others."""
        return self.term(f"{self._assembly('', text, type, operands, '')} nounwind readnone", type)

    def collective(self, text: str, type: ir.ScalarType, *operands: Term) -> Term:
        """Emits PTX that the lanes of a warp run together."""
        return self.term(f"{self._assembly('sideeffect ', text, type, operands, '')} #0", type)

    def ordered(self, text: str, type: ir.ScalarType, *operands: Term) -> Term:
        """Emits PTX past which no access to memory may be moved."""
        return self.term(f"{self._assembly('sideeffect ', text, type, operands, ',~{memory}')} #0", type)

    def barrier(self) -> None:
        self.do('call void asm sideeffect "bar.sync 0;", "~{memory}"() #0')

    def _assembly(
        self, kind: str, text: str, type: ir.ScalarType, operands: Sequence[Term], more: str
    ) -> str:
        classes = ",".join(_REGISTER_CLASSES[each] for each in (spell(type), *(x.spelled for x in operands)))
        return f'call {spell(type)} asm {kind}"{text}", "={classes}{more}"({", ".join(map(str, operands))})'

    def register(self, name: str) -> Term:
        """Reads one of PTX's special registers, such as `tid.x`."""
        with self.prologue():
            return self.term(self.intrinsic(f"nvvm.read.ptx.sreg.{name}", "i32"), ir.I32)

    def operation(self, operation: ir.Op, args: Sequence[Term]) -> Term:
        name, source, fast = operation.name, operation.args[0].type, operation.fast
        if name == "quad":
            made = Term("poison", ir.U32, 4)
            for at, word in enumerate(args):
                made = self.term(f"insertelement {made}, {word}, i32 {at}", ir.U32, 4)
            return made
        if name == "lane":
            return self.lane(*args)
        if name == "cast" and source is ir.F32 and operation.type in (ir.I32, ir.U32):
            # The instruction saturates, and gives 0 for a NaN.
            kind = "s32" if operation.type.is_signed else "u32"
            return self.pure(f"cvt.rzi.{kind}.f32 $0, $1;", operation.type, *args)
        if fast and source is ir.F32 and (approximate := self._approximate(name, args)):
            return approximate
        # LLVM's approximations of these keep only a few digits of an f64.
        fast &= name not in ("div", "sqrt") or args[-1].number is not None
        return self.op(name, *args, type=ir.U32 if operation.type is ir.QUAD else operation.type, fast=fast)

    def estimate(self, name: str, x: Term) -> Term:
        return self.pure(f"{name}.approx.ftz.f32 $0, $1;", ir.F32, x)

    def _approximate(self, name: str, args: Sequence[Term]) -> Term | None:
        x = args[0]
        match name:
            case "div" if args[1].number is None:
                return self.op("mul", x, self.estimate("rcp", args[1]), fast=True)
            case "sqrt" | "sin" | "cos":
                return self.estimate(name, x)
            case "tan":
                return self._approximate("div", [self.estimate("sin", x), self.estimate("cos", x)])
            case "exp":
                return self.estimate("ex2", self.op("mul", x, _single(math.log2(math.e)), fast=True))
            case "log2":
                return self.estimate("lg2", x)
            case "log":
                return self.op("mul", self.estimate("lg2", x), _single(math.log(2)), fast=True)
        return None


def _single(number: float) -> ir.Number:
    return ir.const(ir.F32, number).value
