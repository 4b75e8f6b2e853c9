"""Computes in 32 bits the 64-bit integers that are known to fit them. No result changes."""

from __future__ import annotations

from treadle import ir
from treadle.compiler.analysis.fits import Fitting

_MODULAR = ("add", "sub", "mul", "neg", "and", "or", "xor", "not", "select", "pick")
"""The low 32 bits of these operations' results follow from the low halves of their operands."""
_MONOTONIC = ("min", "max", "select")
"""Saturating their operands saturates their result."""
_OTHERS = ("shl", "shr", "min", "max", "abs")


def narrow(function: ir.Function, fitting: Fitting) -> ir.Function:
    return _Narrower(fitting).function(function)


class _Narrower(ir.Rewriter):
    """A value that fits becomes the extension of an `i32`, which its users then see through."""

    def __init__(self, fitting: Fitting) -> None:
        super().__init__()
        self._fitting = fitting
        self._variables = {var: ir.Var(var.name, ir.I32) for var in fitting if isinstance(var, ir.Var)}
        self._low: dict[ir.Value, ir.Value] = {}
        self._saturated: dict[ir.Value, ir.Value] = {}
        """For a rewritten `i64`, ways to compute its low half and the nearest `i32` with no 64-bit work."""

    def statement(self, statement: ir.Statement) -> None:
        if isinstance(statement, ir.Get) and statement.var in self._variables:
            narrowed = self.emit(ir.Get(self._variables[statement.var], statement.span))
            self.mapping[statement] = ir.cast(narrowed, ir.I64)
        elif isinstance(statement, ir.Set) and statement.var in self._variables:
            low = self._low_half(self.value(statement.value))
            self.emit(ir.Set(self._variables[statement.var], low, statement.span))
        elif isinstance(statement, ir.Bound) and statement.index.type is ir.I64:
            index = self.value(statement.index)
            self.emit(self.copy(statement, index=_exact(index) or index))
        elif isinstance(statement, ir.For) and statement.index.type is ir.I64:
            start, stop, step = (_exact(bound) for bound in self.values(ir.inputs(statement)))
            if start and stop and step:
                index = ir.Slot(statement.index.name, ir.I32)
                self.mapping[statement.index] = ir.cast(index, ir.I64)
                self.emit(self.copy(statement, index=index, start=start, stop=stop, step=step))
            else:
                super().statement(statement)
        else:
            super().statement(statement)

    def _low_half(self, value: ir.Value) -> ir.Value:
        """Terms are cut one by one, so that a sum into a narrowed variable is still seen as a reduction."""
        halves: dict[ir.Value, ir.Value] = {}
        for each in ir.postorder([value]):
            if each.type is ir.I64:
                name = each.name if isinstance(each, ir.Op) else ""
                made = _applied(name, each.args, halves) if name in _MODULAR else None
                halves[each] = self._low.get(each) or made or ir.cast(each, ir.I32)
        return halves[value]

    def operation(self, old: ir.Op, args: tuple[ir.Value, ...]) -> ir.Value:
        name, made = old.name, super().operation(old, args)
        if old.type is not ir.I64:
            if args[0].type is ir.I64 and name == "cast" and old.type in (ir.I32, ir.U32):
                return ir.cast(self._low.get(args[0], args[0]), old.type)
            is_comparison = args[0].type is ir.I64 and old.type is ir.BOOL
            return (is_comparison and _applied(name, args, {})) or made
        low = saturated = None
        if name == "cast" and args[0].type.is_float:
            saturated = ir.cast(args[0], ir.I32)
        elif name == "cast" and args[0].type.size < 8:
            low = ir.cast(args[0], ir.I32)
        if name in _MODULAR:
            wrapped = {arg: ir.cast(arg, ir.I32) for arg in args if isinstance(arg, ir.Const)}
            low = _applied(name, args, {arg: self._low[arg] for arg in args if arg in self._low} | wrapped)
        elif name in ("floordiv", "mod"):
            # Division costs so much more in 64 bits that cutting its operands pays.
            small = (arg for own, arg in zip(old.args, args, strict=True) if own in self._fitting)
            low = _applied(name, args, {arg: ir.cast(arg, ir.I32) for arg in small})
        elif name in _OTHERS:
            low = _applied(name, args, {})
        if name in _MONOTONIC:
            saturated = _applied(name, args, self._saturated)
        if old in self._fitting and (exact := low or saturated):
            return ir.cast(exact, ir.I64)
        for table, found in ((self._low, low), (self._saturated, saturated)):
            if found:
                table[made] = found
        return made


def _exact(value: ir.Value) -> ir.Value | None:
    """Returns the `i32` that equals an `i64`, if its form shows one."""
    if isinstance(value, ir.Const):
        return ir.cast(value, ir.I32) if ir.I32.lowest <= value.value <= ir.I32.highest else None
    is_extension = ir.is_op(value, "cast") and value.args[0].type in (ir.I32, ir.BOOL)
    return ir.cast(value.args[0], ir.I32) if is_extension else None


def _applied(name: str, args: tuple[ir.Value, ...], stand_ins: dict[ir.Value, ir.Value]) -> ir.Value | None:
    """Returns the operation in 32 bits, if each `i64` operand fits or has a stand-in."""
    narrowed = [(_exact(arg) or stand_ins.get(arg)) if arg.type is ir.I64 else arg for arg in args]
    return ir.op(name, *filter(None, narrowed)) if all(narrowed) else None
