"""Small steps in writing a backward routine."""

from __future__ import annotations

from treadle import ir


def accumulate(out: ir.Block, var: ir.Var, value: ir.Value) -> None:
    out += [held := ir.Get(var), ir.Set(var, held + value)]


def read(out: ir.Block, var: ir.Var) -> ir.Value:
    out.append(made := ir.Get(var))
    return made


def counting(stop: ir.Value, start: ir.Value = ir.ZERO) -> ir.For:
    return ir.For(ir.Slot("step", ir.I32), start, stop, ir.ONE, [])
