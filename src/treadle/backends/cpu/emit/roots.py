"""Under `math="fast"`, the inverse of a square root from the processor's estimate."""

from __future__ import annotations

from treadle import ir
from treadle.backends.cpu.emit.frames import FrameWriter
from treadle.backends.llvm.instructions import Term, spell, zeros


def inverse_root(code: FrameWriter, x: Term) -> Term | None:
    """Refines the estimate by one step of Newton's method. Returns None unless `x` fills whole vectors."""
    machine = code.module.machine
    width = 16 if machine.avx512 else 8
    if not machine.avx2 or x.lanes < width:
        return None
    parts = []
    for start in range(0, x.lanes, width):
        part = code.shuffle(x, x, range(start, start + width))
        if width == 16:
            call = code.intrinsic(
                "x86.avx512.rsqrt14.ps.512", spell(ir.F32, width), part, zeros(ir.F32, width), "i16 -1"
            )
        else:
            call = code.intrinsic("x86.avx.rsqrt.ps.256", spell(ir.F32, width), part)
        parts.append(code.term(call, ir.F32, width))
    estimate = code.join(parts)
    excess = code.op("fma", code.op("mul", x, estimate), estimate, -1.0)
    refined = code.op("fma", code.op("mul", estimate, -0.5), excess, estimate)
    # At 0 and at infinity the estimate is exact, and the step would spoil it.
    return code.op("select", code.op("lt", excess, 1.0), refined, estimate)
