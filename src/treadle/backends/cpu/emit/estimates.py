"""Fast division by a square root, through the processor's estimate and one step of Newton's method."""

from __future__ import annotations

from collections.abc import Callable

from treadle import ir
from treadle.backends.cpu.emit.instructions import Term, spell, zeros
from treadle.backends.cpu.emit.operations import OperationWriter


def divide_by_root(
    code: OperationWriter, operation: ir.Op, term_of: Callable[[ir.Value], Term]
) -> Term | None:
    """A fast `a / sqrt(x)` or `a / (b * sqrt(x))` on vectors of f32. None for anything else."""
    machine = code.module.machine
    if not (operation.name == "div" and operation.fast and operation.type is ir.F32 and machine.avx2):
        return None
    dividend, divisor = operation.args
    factors = list(divisor.args) if _is_fast(divisor, "mul") else [divisor]
    root = next((factor for factor in factors if _is_fast(factor, "sqrt")), None)
    width = 16 if machine.avx512 else 8
    if root is None or term_of(root.args[0]).lanes < width:
        return None
    factors.remove(root)
    inverse = _inverse_root(code, term_of(root.args[0]), width)
    result = code.op("mul", term_of(dividend), inverse, fast=True)
    for factor in factors:
        if factor is root.args[0]:
            result = code.op("mul", result, code.op("mul", inverse, inverse, fast=True), fast=True)
        else:
            result = code.op("div", result, term_of(factor), fast=True)
    return result


def _is_fast(value: ir.Value, name: str) -> bool:
    return isinstance(value, ir.Op) and value.name == name and value.fast


def _inverse_root(code: OperationWriter, x: Term, width: int) -> Term:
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
