"""The IR's pure operations as LLVM instructions, on scalars and vectors alike."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from treadle import ir
from treadle.backends.llvm.instructions import (
    InstructionWriter,
    Term,
    constant,
    mangle,
    spell,
    vector,
)
from treadle.ir import BOOL, F64, I32, Number, ScalarType
from treadle.ir.verify import MalformedError

# Never `nnan` or `ninf`, under which a NaN or an infinity would be undefined behaviour.
_FAST = "reassoc contract arcp afn nsz "
_FLOAT_INSTRUCTIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_FLOAT_COMPARISONS = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole"}
_FLOAT_INTRINSICS = {"abs": "fabs", **{n: n for n in ("sqrt", "fma", "floor", "ceil", "trunc", "rint")}}
_FALSE = constant(BOOL, False)


class OperationWriter(InstructionWriter):
    """Emits pure operations. None traps or gives poison, since lanes that are off compute on anything."""

    def op(
        self, name: str, *operands: Term | Number, type: ScalarType | None = None, fast: bool = False
    ) -> Term:
        """Like `ir.op`. The result has lanes if any operand has."""
        skipped = 1 if name in ("select", "pick") else 0
        source = next(operand.type for operand in operands[skipped:] if isinstance(operand, Term))
        args = [operand if isinstance(operand, Term) else constant(source, operand) for operand in operands]
        result = self._apply(name, args, type or source, fast)
        if result.lanes == 1 or not (source.is_int and result.type.is_int):
            return result
        stride = _stride(name, args)
        first = None
        linear = name not in ("select", "min", "max") and source.size == result.type.size == 4
        if stride is not None and linear and all(arg.lanes == 1 or arg.first for arg in args):
            first = self._apply(name, [arg.first or arg for arg in args], result.type, fast)
        return result._replace(stride=stride, first=first)

    def literal(self, value: ir.Const) -> Term:
        number = constant(value.type, value.value)
        if value.type.is_float and value is ir.const(value.type, -0.0):
            # LLVM 15 makes `-0.0 if x < 0.0 else x` a maximum, as if the zeros were one.
            with self.prologue():
                return self._call("arithmetic.fence", number)
        return number

    def consecutive(self, first: Term, lanes: int, stride: int = 1) -> Term:
        """`first`, `first + stride` and so on, across the lanes."""
        if lanes == 1:
            return first
        steps = vector(first.type, (lane * stride for lane in range(lanes)))
        return self.op("add", first, steps)._replace(stride=stride, first=first)

    def both(self, mask: Term | None, condition: Term) -> Term:
        return condition if mask is None else self.op("and", mask, condition)

    @contextmanager
    def count(self, start: Term | int, stop: Term | int, step: Term | int = 1) -> Iterator[Term]:
        """Emits a loop over i32 numbers that are not negative, and gives its index."""
        counter = self.cell_of(constant(I32, start) if isinstance(start, int) else start)
        with self.repeat() as end:
            index = self.get(counter)
            self.jump_unless(self.op("lt", index, stop), end)
            yield index
            self.set(counter, self.op("add", index, step))

    def _apply(self, name: str, args: list[Term], type: ScalarType, fast: bool) -> Term:
        lanes = max(arg.lanes for arg in args)
        if name == "select":
            chosen, other = (self.spread(arg, lanes) for arg in args[1:])
            return self.term(f"select {args[0]}, {chosen}, {other}", type, lanes)
        if name == "pick":
            picked = args[1]
            for position, choice in enumerate(args[2:], 1):
                picked = self.op("select", self.op("eq", args[0], position), choice, picked)
            return picked
        if name in ("cast", "convert"):
            return self._cast(args[0], type, saturate=name == "cast")
        if name == "bitcast":
            return self.convert("bitcast", args[0], type)
        if name in ("quot", "rem"):
            return self._divide(name, *args)
        if name in ("lsh", "rsh"):
            args = [args[0], self.op("and", args[1], type.bits - 1)]
        args = [self.spread(arg, lanes) for arg in args]
        return self._float(name, args, _FAST * fast) if args[0].type.is_float else self._integer(name, args)

    def _instruction(self, instruction: str, args: Sequence[Term], type: ScalarType | None = None) -> Term:
        left, right = args
        return self.term(f"{instruction} {left}, {right.text}", type or left.type, left.lanes)

    def _call(self, name: str, *args: Term, flags: str = "") -> Term:
        type, lanes = args[0].type, args[0].lanes
        call = self.intrinsic(f"{name}.{mangle(type, lanes)}", spell(type, lanes), *args, flags=flags)
        return self.term(call, type, lanes)

    def _float(self, name: str, args: list[Term], flags: str) -> Term:
        if name in _FLOAT_INSTRUCTIONS:
            return self._instruction(f"{_FLOAT_INSTRUCTIONS[name]} {flags}".rstrip(), args)
        if name in _FLOAT_COMPARISONS:
            return self._instruction(f"fcmp {_FLOAT_COMPARISONS[name]}", args, BOOL)
        if name == "neg":
            return self.term(f"fneg {flags}{args[0]}", args[0].type, args[0].lanes)
        if name in ("min", "max"):
            left, right = args
            better = self.op("lt", right, left) if name == "min" else self.op("lt", left, right)
            return self.op(
                "select", self.op("ne", right, right), right, self.op("select", better, right, left)
            )
        return self._call(_FLOAT_INTRINSICS[name], *args, flags=flags)

    def _integer(self, name: str, args: list[Term]) -> Term:
        value = args[0]
        sign = "s" if value.type.is_signed else "u"
        match name:
            case "add" | "sub" | "mul" | "and" | "or" | "xor":
                return self._instruction(name, args)
            case "eq" | "ne":
                return self._instruction(f"icmp {name}", args, BOOL)
            case "lt" | "le":
                return self._instruction(f"icmp {sign}{name}", args, BOOL)
            case "lsh":
                return self._instruction("shl", args)
            case "rsh":
                return self._instruction("ashr" if value.type.is_signed else "lshr", args)
            case "min" | "max":
                return self._call(sign + name, *args)
            case "neg":
                return self.op("sub", 0, value)
            case "not":
                return self.op("xor", value, True if value.type is BOOL else -1)
            case "abs":
                return self._call("abs", value, _FALSE) if value.type.is_signed else value
            case "popcount":
                return self._call("ctpop", value)
            case "clz":
                return self._call("ctlz", value, _FALSE)
        raise MalformedError(f"`{name}` must be legalised before LLVM IR is emitted")

    def _divide(self, name: str, left: Term, right: Term) -> Term:
        type, lanes = left.type, max(left.lanes, right.lanes)
        if right.number is None and lanes > 1 and type.size == 4:
            # Vector units divide only floats, and f64 is exact enough for the quotient of 32-bit integers.
            ratio = self.op("div", self.op("cast", left, type=F64), self.op("cast", right, type=F64))
            quotient = self.op("convert", ratio, type=type)
            return quotient if name == "quot" else self.op("sub", left, self.op("mul", quotient, right))
        if right.number in (None, 0, -1):
            traps = self.op("eq", right, 0)
            if type.is_signed:
                traps = self.op("or", traps, self.op("eq", right, -1))
            right = self.op("select", traps, 1, right)
        instruction = "urem" if name == "rem" else "sdiv" if type.is_signed else "udiv"
        return self._instruction(instruction, [self.spread(left, lanes), self.spread(right, lanes)])

    def _cast(self, value: Term, type: ScalarType, saturate: bool) -> Term:
        source = value.type
        if type is BOOL:
            return self.op("ne", value, 0)
        if spell(source) == spell(type):
            return Term(value.text, type, value.lanes)
        if source.is_float and type.is_float:
            return self.convert("fpext" if type is F64 else "fptrunc", value, type)
        if type.is_float:
            return self.convert("sitofp" if source.is_signed else "uitofp", value, type)
        if not source.is_float:
            widen = "sext" if source.is_signed else "zext"
            return self.convert(widen if type.size > source.size else "trunc", value, type)
        raw = self.convert("fptosi" if type.is_signed else "fptoui", value, type)
        result = self.term(f"freeze {raw}", type, value.lanes)
        if saturate:
            # LLVM's own saturating conversion takes vectors apart on x86.
            result = self.op("select", self.op("le", float(type.highest + 1), value), type.highest, result)
            result = self.op("select", self.op("le", value, float(type.lowest)), type.lowest, result)
            result = self.op("select", self.op("ne", value, value), 0, result)
        return result


def _stride(name: str, args: list[Term]) -> int | None:
    """Returns the likely stride of an integer operation's result."""
    if name in ("select", "min", "max"):
        # Wrapping or clamping an index leaves most runs of lanes as they were.
        is_choice = name == "select" and all(arg.lanes == 1 for arg in args[1:])
        return 0 if is_choice else next((arg.stride for arg in args[-2:] if arg.stride), None)
    strides = [0 if arg.lanes == 1 else arg.stride for arg in args]
    left, right = strides[0], strides[-1]
    if left is None or right is None:
        return None
    factor = args[-1].number
    match name:
        case "cast" | "bitcast":
            return left
        case "add":
            return left + right
        case "sub":
            return left - right
        case "neg":
            return -left
        case "mul" if factor is not None:
            return left * int(factor)
        case "lsh" if factor is not None:
            return left << (int(factor) & 31)
    return None


def divide_by_root(
    code: OperationWriter,
    operation: ir.Op,
    term_of: Callable[[ir.Value], Term],
    inverse_root: Callable[[Term], Term | None],
) -> Term | None:
    """Emits a fast `a / sqrt(x)` or `a / (b * sqrt(x))` of f32 by `inverse_root`, or else returns None."""
    if not (_is_fast(operation, "div") and operation.type is ir.F32):
        return None
    dividend, divisor = operation.args
    factors = list(divisor.args) if _is_fast(divisor, "mul") else [divisor]
    root = next((factor for factor in factors if _is_fast(factor, "sqrt")), None)
    if root is None or (inverse := inverse_root(term_of(root.args[0]))) is None:
        return None
    factors.remove(root)
    result = code.op("mul", term_of(dividend), inverse, fast=True)
    for factor in factors:
        if factor is root.args[0]:
            result = code.op("mul", result, code.op("mul", inverse, inverse, fast=True), fast=True)
        else:
            result = code.op("div", result, term_of(factor), fast=True)
    return result


def _is_fast(value: ir.Value, name: str) -> bool:
    return isinstance(value, ir.Op) and value.name == name and value.fast
