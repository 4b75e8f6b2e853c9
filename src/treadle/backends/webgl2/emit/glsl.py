"""A fragment shader as GLSL ES 3.00. Arrays are R32UI textures, filled row by row."""

from __future__ import annotations

from treadle import ir
from treadle.backends.gpu.memory import FAULTS
from treadle.backends.shaders.clike import CLikeEmitter, varying_name
from treadle.backends.webgl2.dialect import PLACE, UNIFORM_BLOCK, preamble, sampler_name
from treadle.backends.webgl2.passes.fragments import TEXEL, LoweredFragment

_TYPES = {ir.BOOL: "bool", ir.I32: "int", ir.U32: "uint", ir.F32: "float", ir.QUAD: "uvec4"}
_OUTPUTS = {TEXEL: "texel", FAULTS: "fault"}
_BUILTINS = {
    "place": "place",
    "vertex": "gl_VertexID",
    "instance": "gl_InstanceID",
    "pixel": "int(gl_FragCoord.{})",
}
_BITCASTS = {
    (ir.F32, ir.I32): "floatBitsToInt",
    (ir.F32, ir.U32): "floatBitsToUint",
    (ir.I32, ir.F32): "intBitsToFloat",
    (ir.U32, ir.F32): "uintBitsToFloat",
}


def emit_glsl(fragment: LoweredFragment, row: int) -> str:
    """Returns a shader that covers a texture of words, whose rows have `row` texels."""
    outputs = [_OUTPUTS[output] for output in fragment.outputs]
    return GlslEmitter(fragment).module(
        row,
        [f"layout(location = {location}) out uint {output};" for location, output in enumerate(outputs)],
        [PLACE, "bool kept = false;", *(f"{output} = 0u;" for output in outputs)],
        ["if (!kept) { discard; }"],
    )


def _bisect(index: str, choices: list[str], first: int) -> str:
    """Picks by nested conditions, since Mesa takes seconds to compile a large indexed array."""
    if len(set(choices)) == 1:
        return choices[0]
    half = len(choices) // 2
    low, high = _bisect(index, choices[:half], first), _bisect(index, choices[half:], first + half)
    return f"({index} < {first + half} ? {low} : {high})"


class GlslEmitter(CLikeEmitter):
    def __init__(self, fragment: LoweredFragment, first_unit: int = 0) -> None:
        super().__init__(fragment.function)
        self._samplers = {view: sampler_name(unit) for unit, view in enumerate(fragment.textures, first_unit)}
        self._names |= {output: output.name for output in fragment.outputs}

    def module(self, row: int, declarations: list[str], start: list[str], ending: list[str]) -> str:
        """Returns the whole shader, in which `start` and `ending` surround the function's body."""
        self.line(f"layout(std140) uniform {UNIFORM_BLOCK} {{")
        for param in self.function.params:
            # A 64-bit number is never used, and only keeps its place.
            type = (
                "uvec2" if param.type.size == 8 else "uint" if param.type is ir.BOOL else _TYPES[param.type]
            )
            self.line(f"  {type} {self.name(param, 'p')};")
        self.line("};")
        for view, sampler in self._samplers.items():
            self.line(f"uniform usampler2D {sampler}; // {self.name(view, 'b')}")
        self.lines += [*declarations, "void main() {", *(f"  {line}" for line in start)]
        self.body()
        return preamble(row) + "\n".join([*self.lines, *(f"  {line}" for line in ending), "}", ""])

    def declaration(self, name: str, type: ir.ScalarType) -> str:
        return f"{_TYPES[type]} {name}"

    def define(self, value: ir.Value, expression: str) -> None:
        self.line(f"{self.declaration(self.name(value), value.type)} = {expression};")

    def local_array(self, buffer: ir.Buffer) -> str:
        assert buffer.unit
        return (
            f"{self.declaration(self.name(buffer, 'b'), buffer.unit)}[{ir.number_of(buffer.shape[0]) or 1}];"
        )

    def literal(self, constant: ir.Const) -> str:
        number, type = constant.value, constant.type
        if type.is_signed and number == type.lowest:
            return f"({number + 1} - 1)"
        text = f"{number!r}{'u' * (type is ir.U32)}"
        return f"({text})" if number < 0 else text

    def param(self, param: ir.Param) -> str:
        return f"({self.name(param)} != 0u)" if param.type is ir.BOOL else self.name(param)

    def builtin(self, builtin: ir.Builtin) -> str:
        if builtin.name not in _BUILTINS:
            return varying_name(builtin)
        return _BUILTINS[builtin.name].format("xyzw"[builtin.axis])

    def operation(self, operation: ir.Op, args: list[str]) -> str:
        name, type, source = operation.name, operation.type, operation.args[0].type
        if name == "select":
            return f"{args[0]} ? {args[1]} : {args[2]}"
        if name == "pick" and not all(isinstance(choice, ir.Const) for choice in operation.args[1:]):
            return _bisect(args[0], args[1:], 0)
        if name == "pick":
            count = len(args) - 1
            return f"{_TYPES[type]}[{count}]({', '.join(args[1:])})[min(uint({args[0]}), {count - 1}u)]"
        if name == "bitcast" and (source, type) in _BITCASTS:
            return f"{_BITCASTS[source, type]}({args[0]})"
        if name in ("bitcast", "cast", "convert", "quad"):
            return f"{_TYPES[type]}({', '.join(args)})"
        if name in ("and", "or") and type is ir.BOOL:
            return f"{args[0]} {'&&' if name == 'and' else '||'} {args[1]}"
        if name == "abs" and type is ir.U32:
            return args[0]
        if name == "fma":
            # Legalisation leaves only those that may round twice.
            return f"{args[0]} * {args[1]} + {args[2]}"
        if name == "rint":
            return f"roundEven({args[0]})"
        return super().operation(operation, args)

    def effect(self, statement: ir.Statement) -> None:
        assert isinstance(statement, ir.Access)
        buffer = statement.buffer
        if isinstance(statement, ir.Atomic):
            assert buffer is FAULTS
            self.line(f"fault = max(fault, {self.value(statement.operands[0])}); kept = true;")
            return
        index = self.value(statement.indices[0])
        if isinstance(statement, ir.Store):
            value = self.value(statement.value)
            self.line(
                f"texel = {value}; kept = true;"
                if buffer is TEXEL
                else f"{self.name(buffer)}[{index}] = {value};"
            )
        elif isinstance(statement, ir.Load) and buffer in self._samplers:
            self.define(statement, f"texelFetch({self._samplers[buffer]}, at({index}), 0).r")
        elif isinstance(statement, ir.Load):
            self.define(statement, f"{self.name(buffer)}[{index}]")
