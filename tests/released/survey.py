"""Lists what a `.trdl` file of revision 1 uses. It follows docs/format.md, and not the reader.

A feature is a pair: a table with one of its tags, or a field with one of the two states that it can have.
"""

import json
import struct

TAGS = {
    "scalar": "bool i32 u32 i64 u64 f32 f64 u8",
    "type": "number vector matrix fixed tuple struct",
    "space": "storage shared local",
    "error": "IndexError AssertionError ValueError OverflowError UnboundLocalError TypeError",
    "operation": "add sub mul div floordiv mod neg abs min max and or xor not shl shr popcount clz eq ne "
    "lt le sqrt fma floor ceil trunc rint select pick cast bitcast exp expm1 log log1p log2 log10 erf sin "
    "cos tan asin acos atan sinh cosh tanh atan2 hypot pow",
    "atomic": "add sub min max and or xor exchange load compare_exchange",
    "mode": "range parallel unordered assumed plain",
    "nest": "none syntax axis",
    "statement": "constant operation get set load store atomic fresh bound check if for loop break continue "
    "barrier workgroups",
    "value": "constant operation captured held",
    "capture": "array canvas",
    "memory": "argument captured temporary slot",
    "node": "call draw clear birth carry break continue branch loop program operation",
    "lowering": "auto unroll dynamic",
    "blend": "none alpha add",
    "tier": "any cpu webgpu",
    "parameter kind": "positional_only positional_or_keyword var_positional keyword_only var_keyword",
    "part": "none bool int float str value named array scalar tuple list dict namedtuple dataclass object "
    "workspace atomics append_list counted count counter canvas texture mesh",
}
"""Released, so no line here may ever change."""


class Survey:
    def __init__(self, data):
        self.features = set()
        (length,) = struct.unpack_from("<Q", data, 8)
        _, spans, parameters, captures, routines, drawings, forms = json.loads(data[56 : 56 + length])
        for span in spans:
            self._states(span_has_caller=span[5] is not None)
        for _, kind, part, default in parameters:
            self._tag("parameter kind", kind)
            self._states(parameter_has_default=default)
            self._parts([part, default] if default else [part])
        for kind, nbytes, _, stored in captures:
            if self._tag("capture", kind) == "array":
                self._states(capture_repeats=stored < nbytes)
        for function, is_scalar, _ in routines:
            self._function(function)
            self._states(routine_is_scalar=is_scalar)
        for drawing in drawings:
            self._drawing(*drawing)
        self.features.add(("forms", " ".join(self._form(*form) for form in forms)))

    def _tag(self, table, number):
        self.features.add((table, name := TAGS[table].split()[number]))
        return name

    def _states(self, **fields):
        self.features.update((field, bool(state)) for field, state in fields.items())

    def _type(self, tag, first, *_):
        kind = self._tag("type", tag)
        if kind in ("number", "vector", "matrix"):
            self._tag("scalar", first)
        else:
            for inner in [first] if kind == "fixed" else first:
                self._type(*inner)

    def _parts(self, parts):
        for tag, *fields in parts:
            kind = self._tag("part", tag)
            if kind in ("value", "array", "scalar"):
                self._type(*fields[0])
            elif fields and isinstance(fields[0], list):
                self._parts(fields[0] + (fields[1] if kind == "dict" else []))

    def _drawing(self, name, fragment, vertex, components, is_indexed, blend):
        self._tag("blend", blend)
        self._states(draw_has_vertex_stage=vertex, draw_has_positions=components, draw_has_indices=is_indexed)
        for function, inputs, result in filter(None, (fragment, vertex)):
            self._function(function)
            for each in (*inputs, result):
                self._type(*each)

    def _function(self, function):
        _, _, buffers, _, body, results, aggregates = function
        self._states(function_has_results=results, function_has_aggregates=aggregates)
        for _, space, extents, _, unit in buffers:
            self._tag("space", space)
            self._states(buffer_has_one_type=unit is not None, extent_is_param=extents[0] < 0)
        self._statements(body)

    def _statements(self, block):
        for tag, *fields in block:
            match self._tag("statement", tag), *fields:
                case "constant", scalar, _:
                    self._tag("scalar", scalar)
                case "operation", name, _, _, is_fast:
                    self._tag("operation", name)
                    self._states(operation_is_fast=is_fast)
                case "store", *_, is_reserved:
                    self._states(store_is_reserved=is_reserved)
                case "atomic", *_, name, _:
                    self._tag("atomic", name)
                case "bound" | "check", *_, [error, _, _]:
                    self._tag("error", error)
                case "if", _, then, otherwise:
                    self._statements(then + otherwise)
                case "for", *_, body, mode, _, nest:
                    self._tag("mode", mode)
                    self._tag("nest", nest)
                    self._statements(body)
                case "loop", body, _, _:
                    self._statements(body)
                case "barrier", _, is_shared_only:
                    self._states(barrier_is_shared_only=is_shared_only)
                case "workgroups", _, body, _, unset, textures:
                    self._states(entry_has_unset_buffers=unset, entry_has_textures=textures)
                    self._statements(body)

    def _form(self, tier, arena, memories, values, pins, nodes, results, outputs, result):
        self._states(form_has_pins=pins, form_returns_numbers=results, form_returns_arrays=outputs)
        for tag, *fields in memories:
            if self._tag("memory", tag) == "temporary":
                self._states(temporary_is_blank=fields[2])
        for tag, *_ in values:
            self._tag("value", tag)
        self._nodes(nodes)
        self._parts([result])
        return self._tag("tier", tier)

    def _nodes(self, block):
        for tag, *fields in block:
            match self._tag("node", tag), *fields:
                case "call", *_, replaces:
                    self._states(call_replaces_contents=replaces)
                case "carry", numbers, arrays:
                    self._states(carry_has_numbers=numbers, carry_has_arrays=arrays)
                case "branch", _, _, then, otherwise:
                    self._nodes(then + otherwise)
                case "loop", _, _, _, fewest, lowering, _, _, predicate, body:
                    self._tag("lowering", lowering)
                    self._states(loop_has_minimum=fewest, predicate_has_nodes=predicate)
                    self._nodes(predicate + body)
                case "program" | "operation", _, body:
                    self._nodes(body)
