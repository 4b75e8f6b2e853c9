"""What WGSL and GLSL have in common: one named value for each operation, and C's control flow.

Every name in the output is made up here, so no name of the author's can clash with a keyword.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import replace

from treadle import ir
from treadle.backends.gpu.interface import HARDWARE_MATHS
from treadle.backends.shaders.nesting import limit_nesting
from treadle.ir.schedule import schedule

INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "quot": "/",
    "rem": "%",
    "and": "&",
    "or": "|",
    "xor": "^",
    "lsh": "<<",
    "rsh": ">>",
    "eq": "==",
    "ne": "!=",
    "lt": "<",
    "le": "<=",
}
CALLS = frozenset(["abs", "min", "max", "sqrt", "floor", "ceil", "trunc"])
_MOST_LEVELS = 60
"""How deep branches and loops may nest. Chromium refuses more than 62, and an atomic may add two. Mesa's
software drivers silently ignore the conditions that are nested over 80 deep."""


def varying_name(builtin: ir.Builtin) -> str:
    """Spells one number of a varying, as a component of the vector in which it is passed."""
    return f"{builtin.name}{builtin.axis // 4}.{'xyzw'[builtin.axis % 4]}"


class CLikeEmitter(ABC):
    """Prints a legalised and hardened function that has no `Check`, `Attempt` or `Parallel`."""

    def __init__(self, function: ir.Function) -> None:
        self.function = function = replace(function, body=limit_nesting(function.body, _MOST_LEVELS))
        self.lines: list[str] = []
        self._names: dict[object, str] = {}
        self._placed = schedule(function.body, function.results)
        self._depth = 0

    def name(self, thing: object, prefix: str = "v") -> str:
        """A hint from the author's name helps a reader. Only its ASCII letters and digits are used."""
        if thing not in self._names:
            hint = thing.name if isinstance(thing, (ir.Var, ir.Buffer, ir.Param, ir.Slot)) else ""
            hint = "".join(letter for letter in hint if letter.isascii() and letter.isalnum())[:24]
            self._names[thing] = f"{prefix}{len(self._names)}{'_' if hint else ''}{hint}"
        return self._names[thing]

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def value(self, value: ir.Value) -> str:
        if isinstance(value, ir.Const):
            return str(value.value).lower() if value.type is ir.BOOL else self.literal(value)
        if isinstance(value, ir.Param):
            return self.param(value)
        return self.builtin(value) if isinstance(value, ir.Builtin) else self.name(value)

    def body(self) -> None:
        """Prints the inside of the entry point."""
        self._depth += 1
        statements = list(ir.walk(self.function.body))
        for var in dict.fromkeys(each.var for each in statements if isinstance(each, (ir.Get, ir.Set))):
            self.line(f"{self.declaration(self.name(var), var.type)} = {self.zero(var.type)};")
        for buffer in dict.fromkeys(each.buffer for each in statements if isinstance(each, ir.Access)):
            if buffer.space == "local":
                self.line(self.local_array(buffer))
        self._statements(self.function.body)
        self._operations(None)
        self._depth -= 1

    def zero(self, type: ir.ScalarType) -> str:
        if type is ir.QUAD:
            # The IR has no constant of four words.
            quad = ir.op("quad", *[ir.Slot("word", ir.U32)] * 4)
            assert isinstance(quad, ir.Op)
            return self.operation(quad, [self.zero(ir.U32)] * 4)
        return self.value(ir.const(type, 0))

    def _operations(self, before: ir.Statement | None) -> None:
        for operation in self._placed.get(before, ()):
            self.define(operation, self.operation(operation, [self.value(arg) for arg in operation.args]))

    def _statements(self, block: ir.Block) -> None:
        for statement in block:
            self._operations(statement)
            self.statement(statement)

    def nested(self, opening: str, block: ir.Block) -> None:
        self.line(f"{opening} {{")
        self._depth += 1
        self._statements(block)
        self._depth -= 1
        self.line("}")

    def statement(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Get():
                self.define(statement, self.name(statement.var))
            case ir.Set():
                self.line(f"{self.name(statement.var)} = {self.value(statement.value)};")
            case ir.If():
                self.nested(f"if ({self.value(statement.condition)})", statement.then)
                if statement.otherwise:
                    self.nested("else", statement.otherwise)
            case ir.For():
                index = self.name(statement.index)
                start = f"{self.declaration(index, statement.index.type)} = {self.value(statement.start)}"
                step = f"{index} += {self.value(statement.step)}"
                self.nested(f"for ({start}; {index} < {self.value(statement.stop)}; {step})", statement.body)
            case ir.Loop():
                self.nested("for (;;)", statement.body)
            case ir.Break():
                self.line("break;")
            case ir.Continue():
                self.line("continue;")
            case _:
                self.effect(statement)

    def operation(self, operation: ir.Op, args: list[str]) -> str:
        """Spells the operations that the languages share. A subclass tries its own spellings first."""
        name = operation.name
        if name == "not":
            return f"{'!' if operation.type is ir.BOOL else '~'}{args[0]}"
        if name == "neg":
            return f"-{args[0]}" if operation.type.is_float else f"{self.zero(operation.type)} - {args[0]}"
        if name == "xor" and operation.type is ir.BOOL:
            return f"{args[0]} != {args[1]}"
        if name == "lane":
            return f"{args[0]}.{'xyzw'[int(ir.number_of(operation.args[1]) or 0)]}"
        if name in INFIX:
            return f"{args[0]} {INFIX[name]} {args[1]}"
        if name in CALLS or name in HARDWARE_MATHS:
            return f"{name}({', '.join(args)})"
        raise ValueError(f"`{name}` has no spelling in this language, so legalisation must replace it")

    @abstractmethod
    def declaration(self, name: str, type: ir.ScalarType) -> str:
        """Returns a variable's declaration, up to its initialiser."""

    @abstractmethod
    def define(self, value: ir.Value, expression: str) -> None:
        """Prints the line that names a value."""

    @abstractmethod
    def local_array(self, buffer: ir.Buffer) -> str: ...

    @abstractmethod
    def literal(self, constant: ir.Const) -> str:
        """Spells a finite number, in brackets if it is negative."""

    @abstractmethod
    def param(self, param: ir.Param) -> str: ...

    @abstractmethod
    def builtin(self, builtin: ir.Builtin) -> str: ...

    @abstractmethod
    def effect(self, statement: ir.Statement) -> None:
        """Prints an access to memory, or another statement that is the language's own."""
