"""The text of one LLVM function: typed operands, instructions, blocks and variables on the stack."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from treadle.ir import BOOL, F32, F64, I32, U8, Number, ScalarType


def spell(type: ScalarType, lanes: int = 1) -> str:
    name = "i1" if type is BOOL else "float" if type is F32 else "double" if type is F64 else f"i{type.bits}"
    return name if lanes == 1 else f"<{lanes} x {name}>"


def mangle(type: ScalarType, lanes: int) -> str:
    """Spells a type as part of an intrinsic's name."""
    name = f"{'f' if type.is_float else 'i'}{type.bits}"
    return name if lanes == 1 else f"v{lanes}{name}"


def stored(type: ScalarType) -> ScalarType:
    """Returns the type that stands for this one in memory."""
    return U8 if type is BOOL else type


class Term(NamedTuple):
    """An LLVM operand. With one lane, it is the same for all the iterations that run together."""

    text: str
    type: ScalarType
    lanes: int = 1
    number: Number | None = None
    """The value of a constant."""
    stride: int | None = None
    """The likely difference between neighbouring lanes."""
    first: Term | None = None
    """Lane 0 as a scalar, where the stride is certain."""

    @property
    def spelled(self) -> str:
        return spell(self.type, self.lanes)

    def __str__(self) -> str:
        return f"{self.spelled} {self.text}"


def constant(type: ScalarType, number: Number) -> Term:
    if type.is_float:
        text = "0x" + struct.pack(">d", number).hex()
    else:
        text = str(int(number) if type is BOOL else type.signed.wrap(int(number)))
    return Term(text, type, number=number)


def vector(type: ScalarType, numbers: Iterable[Number]) -> Term:
    items = [str(constant(type, number)) for number in numbers]
    return Term(f"<{', '.join(items)}>", type, len(items))


def zeros(type: ScalarType, lanes: int) -> Term:
    return Term("zeroinitializer", type, lanes)


class StackSlot(NamedTuple):
    """A variable on the stack, which LLVM turns into registers."""

    pointer: str
    type: ScalarType
    lanes: int


class InstructionWriter:
    """Builds the text of one function. It adds what that calls to its module's `declarations`."""

    def __init__(self, declarations: dict[str, str]) -> None:
        self._declarations = declarations
        self._prologue: list[str] = []
        self._lines: list[str] = []
        self._names = 0

    def define(self, parameters: str) -> str:
        """Returns the function's text from its parameters on."""
        lines = "\n".join([*self._prologue, *self._lines])
        return f"({parameters}) #0 {{\n{lines}\n  ret void\n}}"

    @contextmanager
    def prologue(self) -> Iterator[None]:
        """Emits straight-line code at the function's start, whose values are available everywhere."""
        lines, self._lines = self._lines, self._prologue
        yield
        self._lines = lines

    def do(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def name(self, instruction: str) -> str:
        self._names += 1
        self._lines.append(f"  %v{self._names} = {instruction}")
        return f"%v{self._names}"

    def term(self, instruction: str, type: ScalarType, lanes: int = 1) -> Term:
        return Term(self.name(instruction), type, lanes)

    def call(self, name: str, result: str, *arguments: Term | str, flags: str = "") -> str:
        """Declares a function, and returns a call's text. An argument that is text is a type and a name."""
        if name not in self._declarations:
            types = (a.spelled if isinstance(a, Term) else a.rpartition(" ")[0] for a in arguments)
            self._declarations[name] = f"declare {result} @{name}({', '.join(types)})"
        return f"call {flags}{result} @{name}({', '.join(map(str, arguments))})"

    def intrinsic(self, name: str, result: str, *arguments: Term | str, flags: str = "") -> str:
        return self.call(f"llvm.{name}", result, *arguments, flags=flags)

    def label(self) -> str:
        self._names += 1
        return f"b{self._names}"

    def start(self, label: str) -> None:
        """Ends the present block by falling into a new one."""
        self.do(f"br label %{label}")
        self._lines.append(f"{label}:")

    def jump(self, label: str) -> None:
        self.do(f"br label %{label}")
        self._lines.append(f"{self.label()}:")

    def jump_unless(self, condition: Term, label: str) -> None:
        onward = self.label()
        self.do(f"br {condition}, label %{onward}, label %{label}")
        self._lines.append(f"{onward}:")

    @contextmanager
    def when(self, condition: Term, *, rarely: bool = False) -> Iterator[None]:
        if rarely:
            expected = self.intrinsic("expect.i1", "i1", condition, constant(BOOL, False))
            condition = self.term(expected, BOOL)
        end = self.label()
        self.jump_unless(condition, end)
        yield
        self.start(end)

    @contextmanager
    def repeat(self, metadata: str = "") -> Iterator[str]:
        """Emits an endless loop around the block, and gives the label that leaves it."""
        head, end = self.label(), self.label()
        self.start(head)
        yield end
        self.do(f"br label %{head}{metadata}")
        self._lines.append(f"{end}:")

    def array(self, size: int, alignment: int) -> str:
        with self.prologue():
            return self.name(f"alloca [{size} x i8], align {alignment}")

    def cell(self, type: ScalarType, lanes: int = 1) -> StackSlot:
        # Starting from zero keeps a read of an unset variable from being undefined behaviour.
        with self.prologue():
            made = StackSlot(self.name(f"alloca {spell(type, lanes)}"), type, lanes)
            self.set(made, zeros(type, lanes))
        return made

    def cell_of(self, initial: Term) -> StackSlot:
        made = self.cell(initial.type, initial.lanes)
        self.set(made, initial)
        return made

    def get(self, cell: StackSlot) -> Term:
        return self.term(f"load {spell(cell.type, cell.lanes)}, ptr {cell.pointer}", cell.type, cell.lanes)

    def set(self, cell: StackSlot, value: Term) -> None:
        self.do(f"store {self.spread(value, cell.lanes)}, ptr {cell.pointer}")

    def advance(self, pointer: str, count: Term | int, size: int = 1) -> str:
        """Returns the address `count` items of `size` bytes further on. An i32 count is signed."""
        if (count if isinstance(count, int) else count.number) == 0:
            return pointer
        steps = f"i64 {count}" if isinstance(count, int) else count
        return self.name(f"getelementptr [{size} x i8], ptr {pointer}, {steps}")

    def load(self, pointer: str, type: ScalarType, lanes: int = 1, suffix: str = "") -> Term:
        raw = stored(type)
        instruction = f"load {spell(raw, lanes)}, ptr {pointer}, align {type.size}{suffix}"
        loaded = self.term(instruction, raw, lanes)
        return self.truth(loaded) if type is BOOL else loaded

    def store(self, pointer: str, value: Term, suffix: str = "") -> None:
        self.do(f"store {self.storable(value)}, ptr {pointer}, align {value.type.size}{suffix}")

    def load_atomic(self, pointer: str, type: ScalarType, order: str = "monotonic") -> Term:
        return self.term(f"load atomic {spell(type)}, ptr {pointer} {order}, align {type.size}", type)

    def store_atomic(self, pointer: str, value: Term, order: str = "monotonic") -> None:
        self.do(f"store atomic {value}, ptr {pointer} {order}, align {value.type.size}")

    def update(self, operation: str, pointer: str, value: Term, order: str = "monotonic") -> Term:
        """An atomic read-modify-write. Gives the old value."""
        return self.term(f"atomicrmw {operation} ptr {pointer}, {value} {order}", value.type)

    def truth(self, byte: Term) -> Term:
        return self.term(f"icmp ne {byte}, zeroinitializer", BOOL, byte.lanes)

    def storable(self, value: Term) -> Term:
        return self.convert("zext", value, U8) if value.type is BOOL else value

    def convert(self, instruction: str, value: Term, type: ScalarType) -> Term:
        return self.term(f"{instruction} {value} to {spell(type, value.lanes)}", type, value.lanes)

    def spread(self, value: Term, lanes: int) -> Term:
        if value.lanes == lanes:
            return value
        inserted = f"insertelement {spell(value.type, lanes)} poison, {value}, i32 0"
        single = self.term(inserted, value.type, lanes)
        return self.term(f"shufflevector {single}, {single}, {zeros(I32, lanes)}", value.type, lanes)

    def shuffle(self, left: Term, right: Term, picks: Iterable[int]) -> Term:
        order = vector(I32, picks)
        return self.term(f"shufflevector {left}, {right}, {order}", left.type, order.lanes)

    def join(self, parts: list[Term]) -> Term:
        """Concatenates equally long vectors, whose number is a power of two."""
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [self.shuffle(low, high, range(2 * low.lanes)) for low, high in pairs]
        return parts[0]

    def lane(self, value: Term, index: Term | int) -> Term:
        if value.lanes == 1:
            return value
        position = constant(I32, index) if isinstance(index, int) else index
        return self.term(f"extractelement {value}, {position}", value.type)

    def opaque(self, mask: Term) -> Term:
        """Returns the same mask in a form about which LLVM knows nothing."""
        bits = self.name(f"zext i{mask.lanes} {self.name(f'bitcast {mask} to i{mask.lanes}')} to i64")
        hidden = self.name(f'call i64 asm "", "=r,0"(i64 {bits}) readnone')
        narrow = self.name(f"trunc i64 {hidden} to i{mask.lanes}")
        return self.term(f"bitcast i{mask.lanes} {narrow} to {mask.spelled}", BOOL, mask.lanes)

    def any(self, mask: Term) -> Term:
        if mask.lanes == 1:
            return mask
        bits = self.name(f"bitcast {mask} to i{mask.lanes}")
        return self.term(f"icmp ne i{mask.lanes} {bits}, 0", BOOL)
