"""A shader as WGSL. Binding 0 is the block of uniforms, and the storage bindings follow in order."""

from __future__ import annotations

from collections.abc import Sequence

from treadle import ir
from treadle.backends.gpu.fingerprints import DispatchConstant
from treadle.backends.gpu.memory import FAULTS, SCALARS
from treadle.backends.shaders.addressing import MAILBOX, VERDICT
from treadle.backends.shaders.clike import CLikeEmitter
from treadle.backends.webgpu.code import FAULT_WORDS, MAILBOX_WORDS
from treadle.backends.webgpu.passes.shader import BoundView, LoweredShader

_SUFFIXES = {ir.I32: "i", ir.U32: "u", ir.I64: "li", ir.U64: "lu", ir.F32: "f", ir.F64: "lf"}
_CALLS = {"rint": "round", "fma": "fma", "popcount": "countOneBits", "clz": "countLeadingZeros"}
_BUILTINS = {
    "global_id": "global_invocation_id",
    "local_id": "local_invocation_id",
    "group_id": "workgroup_id",
}
_LENGTHS = {FAULTS: FAULT_WORDS - MAILBOX_WORDS, MAILBOX: MAILBOX_WORDS}


def _type(type: ir.ScalarType | None) -> str:
    assert type
    return "vec4<u32>" if type is ir.QUAD else type.name


class WgslEmitter(CLikeEmitter):
    def __init__(self, shader: LoweredShader) -> None:
        super().__init__(shader.function)
        self._shader = shader
        accesses = [each for each in ir.walk(self.function.body) if isinstance(each, ir.Access)]
        self._atomic = {each.buffer for each in accesses if isinstance(each, ir.Atomic)}
        self._shared = dict.fromkeys(each.buffer for each in accesses if each.buffer.space == "shared")
        self._leaves = dict.fromkeys(ir.leaves(ir.roots(self.function.body)))
        self._paths = {FAULTS: "state.faults", MAILBOX: "state.mailbox", SCALARS: "state.scalars"}

    def module(self) -> str:
        self._resources(1)
        if constants := [each for each in self.function.params if isinstance(each, DispatchConstant)]:
            self._block_of(constants, "constants", 1 + len(self._shader.bindings))
        for buffer in self._shared:
            self.line(f"var<workgroup> {self.name(buffer, 'b')}: {self._array(buffer)};")
        used = dict.fromkeys(leaf.name for leaf in self._leaves if isinstance(leaf, ir.Builtin))
        inputs = ", ".join(f"@builtin({_BUILTINS[name]}) {name}: vec3<u32>" for name in used)
        self.line(f"@compute @workgroup_size{self._shader.workgroup}")
        self.line(f"fn main({inputs}) {{")
        self.body()
        return "\n".join([*self.lines, "}\n"])

    def _resources(self, first_binding: int) -> None:
        self._block_of([x for x in self.function.params if not isinstance(x, DispatchConstant)], "params", 0)
        for number, binding in enumerate(self._shader.bindings, first_binding):
            self._binding(number, binding)

    def _block_of(self, params: Sequence[ir.Param], name: str, binding: int) -> None:
        self.line(f"struct {name.title()} {{")
        for param in params:
            # An unused 64-bit number keeps its place without asking the device for the type.
            unused = "vec2<u32>" if param.type.size == 8 else "u32"
            is_typed = param in self._leaves and param.type is not ir.BOOL
            self.line(f"  {self.name(param, 'p')}: {param.type if is_typed else unused},")
        self.line("}")
        self.line(f"@group(0) @binding({binding}) var<uniform> {name}: {name.title()};")

    def _binding(self, number: int, binding: BoundView) -> None:
        opening = f"@group(0) @binding({number}) var<storage, {'read_write' if binding.writable else 'read'}>"
        if binding.source is not SCALARS:
            self.line(f"{opening} {self.name(binding.view, 'b')}: {self._array(binding.view)};")
            return
        fields = ", ".join(f"{each.name}: {self._array(each)}" for each in (FAULTS, MAILBOX, SCALARS))
        self.line(f"struct State {{ {fields} }}")
        self.line(f"{opening} state: State;")

    def _array(self, buffer: ir.Buffer) -> str:
        element = f"atomic<{_type(buffer.unit)}>" if buffer in self._atomic else _type(buffer.unit)
        length = _LENGTHS.get(buffer) or ir.number_of(buffer.shape[0])
        return f"array<{element}, {length}>" if length else f"array<{element}>"

    def declaration(self, name: str, type: ir.ScalarType) -> str:
        return f"var {name}: {_type(type)}"

    def define(self, value: ir.Value, expression: str) -> None:
        self.line(f"let {self.name(value)} = {expression};")

    def local_array(self, buffer: ir.Buffer) -> str:
        return f"var {self.name(buffer, 'b')}: {self._array(buffer)};"

    def literal(self, constant: ir.Const) -> str:
        number, type = constant.value, constant.type
        if type.is_signed and number == type.lowest:
            return f"{type}({number + 1} - 1)"
        text = f"{number!r}{_SUFFIXES[type]}"
        return f"({text})" if number < 0 else text

    def param(self, param: ir.Param) -> str:
        field = f"{'constants' if isinstance(param, DispatchConstant) else 'params'}.{self.name(param)}"
        return f"({field} != 0u)" if param.type is ir.BOOL else field

    def builtin(self, builtin: ir.Builtin) -> str:
        return f"i32({builtin.name}.{'xyz'[builtin.axis]})"

    def operation(self, operation: ir.Op, args: list[str]) -> str:
        name, type, source = operation.name, operation.type, operation.args[0].type
        if name == "select":
            return f"select({args[2]}, {args[1]}, {args[0]})"
        if name == "pick":
            last = len(args) - 2
            return f"array<{type}, {last + 1}>({', '.join(args[1:])})[min(u32({args[0]}), {last}u)]"
        if name == "bitcast":
            return f"bitcast<{type}>({args[0]})"
        if name == "cast" and source.is_int and type.is_int:
            resized = type.signed if source.is_signed else type.unsigned
            text = args[0] if resized is source else f"{resized}({args[0]})"
            return text if resized is type else f"bitcast<{type}>({text})"
        if name in ("cast", "convert", "quad"):
            return f"{_type(type)}({', '.join(args)})"
        if name in ("lsh", "rsh"):
            # naga cannot convert a 64-bit literal.
            count = ir.number_of(operation.args[1])
            args = [args[0], f"u32({args[1]})" if count is None else f"{count}u"]
        if name == "div" and ir.is_op(root := operation.args[1], "sqrt") and type is ir.F32:
            return f"{args[0]} * inverseSqrt({self.value(root.args[0])})"
        if name in _CALLS:
            return f"{_CALLS[name]}({', '.join(args)})"
        return super().operation(operation, args)

    def effect(self, statement: ir.Statement) -> None:
        if isinstance(statement, ir.Barrier):
            if statement.storage:
                self.line("storageBarrier();")
            self.line("workgroupBarrier();")
            return
        if isinstance(statement, ir.Subgroup):
            self.define(statement, self._subgroup(statement))
            return
        assert isinstance(statement, ir.Access)
        buffer = statement.buffer
        place = f"{self._paths.get(buffer) or self.name(buffer)}[{self.value(statement.indices[0])}]"
        is_atomic = buffer in self._atomic
        if isinstance(statement, ir.Load) and buffer is VERDICT:
            self.define(statement, f"workgroupUniformLoad(&{place})")
        elif isinstance(statement, ir.Load):
            self.define(statement, f"atomicLoad(&{place})" if is_atomic else place)
        elif isinstance(statement, ir.Store):
            value = self.value(statement.value)
            self.line(f"atomicStore(&{place}, {value});" if is_atomic else f"{place} = {value};")
        else:
            assert isinstance(statement, ir.Atomic)
            self._atomic_update(statement, f"&{place}")

    def _subgroup(self, statement: ir.Subgroup) -> str:
        name = statement.operation
        if name == "broadcast" and not isinstance(statement.operands[1], ir.Const):
            name = "shuffle"
        call = f"subgroup{name.title().replace('_', '')}({', '.join(map(self.value, statement.operands))})"
        return f"{call}.x" if name == "ballot" else call

    def _atomic_update(self, update: ir.Atomic, pointer: str) -> None:
        operands = [self.value(operand) for operand in update.operands]
        arguments = ", ".join([pointer, *operands])
        if update.operation == "exchange" and update not in self._leaves:
            self.line(f"atomicStore({arguments});")
            return
        if update.operation != "compare_exchange":
            self.define(update, f"atomic{update.operation.title()}({arguments})")
            return
        # WGSL's form may fail although the values are equal.
        old = self.name(update)
        self.line(f"var {old}: {update.type};")
        self.line("loop {")
        self.line(f"  let tried = atomicCompareExchangeWeak({arguments});")
        self.line(f"  {old} = tried.old_value;")
        self.line(f"  if (tried.exchanged || {old} != {operands[0]}) {{ break; }}")
        self.line("}")
