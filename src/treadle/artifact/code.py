"""Writes functions of the IR as a saved plan's records, and reads them back.

Values are numbered as they are defined, and a block's numbers are free again when it ends. So a file has no
way to name a value outside its block.
"""

from __future__ import annotations

import builtins
import ntpath
from collections.abc import Iterable, Sequence
from typing import Any, cast

from treadle import ir
from treadle.artifact import tags
from treadle.artifact.fields import Damage, Fields, Record, number_field, require, scalar_tag
from treadle.errors import Span
from treadle.ir.primitives import is_well_typed

MOST_CALLERS = 128


class Table(dict[Any, int]):
    """Numbers things in the order in which they are first met."""

    def number(self, thing: Any) -> int:
        return self.setdefault(thing, len(self))


class SpanTable(Table):
    def number(self, span: Span | None) -> Any:
        """Numbers a span. Its file's folder is dropped, since that means nothing on another machine."""
        return span and super().number((ntpath.basename(span.file), *span[1:5], self.number(span.caller)))

    def records(self) -> list[Record]:
        return list(map(list, self))


def read_spans(fields: Fields) -> list[Span]:
    spans: list[Span] = []
    depths: list[int] = []

    def read(record: Fields) -> None:
        place = record.text(), record.integer(), record.integer(), record.integer(), record.text()
        caller = record.optional(lambda field: field.choice(range(len(spans))))
        spans.append(Span(*place, None if caller is None else spans[caller]))
        depths.append(0 if caller is None else depths[caller] + 1)
        require(depths[-1] <= MOST_CALLERS, f"a line is reached through more than {MOST_CALLERS} calls")

    fields.records(read)
    return spans


def pure_record(value: ir.Value, numbers: dict[ir.Value, int]) -> Record:
    """Returns the record of a constant or an operation, which is the same in a function and in a graph."""
    if isinstance(value, ir.Const):
        return [tags.VALUES.index("constant"), scalar_tag(value.type), number_field(value.type, value.value)]
    assert isinstance(value, ir.Op), value
    name, args = tags.OPERATIONS.index(value.name), [numbers[arg] for arg in value.args]
    return [tags.VALUES.index("operation"), name, scalar_tag(value.type), args, value.fast]


def read_pure(kind: str, fields: Fields, values: Sequence[ir.Value]) -> ir.Value:
    if kind == "constant":
        return ir.const(type := fields.scalar(), fields.number(type))
    name, type, args = fields.choice(tags.OPERATIONS), fields.scalar(), fields.choices(values)
    require(is_well_typed(name, type, [arg.type for arg in args]), f"`{name}` has operands of the wrong type")
    made = ir.op(name, *args, type=type, fast=fields.flag())
    return ir.cast(args[0], type) if name == "cast" and type is ir.BOOL else made


class _FunctionWriter:
    def __init__(self, function: ir.Function, spans: SpanTable) -> None:
        self._span = spans.number
        self._values: dict[ir.Value, int] = {param: at for at, param in enumerate(function.params)}
        self._out: list[Record] = []
        self.vars = Table()
        self.buffers = Table({buffer: at for at, buffer in enumerate(function.buffers)})

    def values(self, values: Iterable[ir.Value]) -> list[int]:
        wanted = list(values)
        for value in ir.postorder(wanted, self._values):
            self._out.append(pure_record(value, self._values))
            self._values[value] = len(self._values)
        return [self._values[value] for value in wanted]

    def body(self, function: ir.Function) -> tuple[list[Record], list[int]]:
        self._extend(function.body)
        return self._out, self.values(function.results)

    def _block(self, block: ir.Block, defined: Sequence[ir.Value] = ()) -> list[Record]:
        outer, self._out, count = self._out, [], len(self._values)
        for slot in defined:
            self._values[slot] = len(self._values)
        self._extend(block)
        while len(self._values) > count:
            self._values.popitem()
        made, self._out = self._out, outer
        return made

    def _extend(self, block: ir.Block) -> None:
        for statement in block:
            kind, *fields = self._fields(statement)
            self._out.append([tags.STATEMENTS.index(kind), *fields])
            if isinstance(statement, ir.Value):
                self._values[statement] = len(self._values)

    def _site(self, site: ir.Site) -> Record:
        return [tags.ERRORS.index(site.error.__name__), site.message, self._span(site.span)]

    def _place(self, access: ir.Access) -> Record:
        *indices, offset = self.values([*access.indices, access.offset])
        buffer = self.buffers.number(access.buffer)
        return [buffer, indices, offset, scalar_tag(access.storage), self._span(access.span)]

    def _fields(self, statement: ir.Statement) -> Record:
        s, given = statement, self.values(ir.inputs(statement))
        match s:
            case ir.Get():
                return ["get", self.vars.number(s.var), self._span(s.span)]
            case ir.Set():
                return ["set", self.vars.number(s.var), *given, self._span(s.span)]
            case ir.Load():
                return ["load", *self._place(s)]
            case ir.Store():
                return ["store", *self._place(s), given[-1], s.reserved]
            case ir.Atomic():
                return ["atomic", *self._place(s), tags.ATOMICS.index(s.operation), self.values(s.operands)]
            case ir.Fresh():
                return ["fresh", self.buffers.number(s.buffer)]
            case ir.Check() if s.values:
                pairs = zip(s.site.fields, given[1:], strict=True)
                shown = [[value, field.at, field.spec, field.as_text] for field, value in pairs]
                return ["check_showing", given[0], self._site(s.site), shown]
            case ir.Bound() | ir.Check():
                return ["bound" if isinstance(s, ir.Bound) else "check", *given, self._site(s.site)]
            case ir.If():
                return ["if", *given, self._block(s.then), self._block(s.otherwise)]
            case ir.For():
                how = tags.MODES.index(s.mode), self._span(s.span), tags.NESTS.index(s.nest)
                return ["for", s.index.name, *given, self._block(s.body, [s.index]), *how]
            case ir.Loop():
                return ["loop", self._block(s.body), tags.MODES.index(s.mode), self._span(s.span)]
            case ir.Break():
                return ["break", self._span(s.span)]
            case ir.Continue():
                return ["continue"]
            case ir.Barrier():
                return ["barrier", self._span(s.span), s.shared_only]
        assert isinstance(s, ir.Workgroups) and s.subgroup_size == 1, s
        only = s.body[0] if len(s.body) == 1 else None
        body = self._block(only.body if isinstance(only, ir.Attempt) else s.body, s.counters)
        unset = [at for buffer, at in self.buffers.items() if buffer in s.unset]
        return ["workgroups", given, body, self._span(s.span), unset, list(s.textures)]


def function_record(function: ir.Function, spans: SpanTable) -> Record:
    writer = _FunctionWriter(function, spans)
    body, results = writer.body(function)
    params: dict[ir.Value, int] = {param: at for at, param in enumerate(function.params)}

    def buffer_record(buffer: ir.Buffer) -> Record:
        # A parameter is told from a constant by its sign.
        shape = [each.value if isinstance(each, ir.Const) else -1 - params[each] for each in buffer.shape]
        unit = buffer.unit and scalar_tag(buffer.unit)
        return [buffer.name, tags.SPACES.index(buffer.space), shape, buffer.itemsize, unit]

    return [
        function.name,
        [[param.name, scalar_tag(param.type)] for param in function.params],
        list(map(buffer_record, writer.buffers)),
        [[var.name, scalar_tag(var.type)] for var in writer.vars],
        body,
        results,
        list(function.aggregates),
    ]


class _FunctionReader:
    """Checks the shape of each record and the types of operations as it reads. `safety` checks the rest."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self._spans = spans
        self._values: list[ir.Value] = []
        self._buffers: list[ir.Buffer] = []
        self._vars: list[ir.Var] = []
        self._sites = 0

    def function(self, fields: Fields) -> ir.Function:
        name = fields.text()
        params = fields.records(lambda record: ir.Param(record.text(), record.scalar()))
        self._values += params
        self._buffers = fields.records(self._buffer)
        self._vars = fields.records(lambda record: ir.Var(record.text(), record.scalar()))
        passed = tuple(buffer for buffer in self._buffers if buffer.space == "storage")
        body, results = self._statements(fields), tuple(fields.choices(self._values))
        aggregates = tuple(fields.each(Fields.text))
        return ir.Function(name, passed, tuple(params), body, results, aggregates=aggregates)

    def _buffer(self, fields: Fields) -> ir.Buffer:
        name, space = fields.text(), cast(Any, fields.choice(tags.SPACES))
        extents = fields.each(lambda field: field.integer(-len(self._values)))
        shape = tuple(self._values[-1 - each] if each < 0 else ir.const(ir.I32, each) for each in extents)
        return ir.Buffer(name, shape, fields.integer(1), fields.optional(Fields.storage), space)

    def _statements(self, fields: Fields) -> ir.Block:
        return [each for each in fields.records(self._define) if each]

    def _block(self, fields: Fields, defined: Sequence[ir.Value] = ()) -> ir.Block:
        count = len(self._values)
        self._values += defined
        made = self._statements(fields)
        del self._values[count:]
        return made

    def _define(self, fields: Fields) -> ir.Statement | None:
        kind = fields.choice(tags.STATEMENTS)
        if kind in ("constant", "operation"):
            self._values.append(read_pure(kind, fields, self._values))
            return None
        made = self._statement(kind, fields)
        if isinstance(made, ir.Value):
            self._values.append(made)
        return made

    def _span(self, fields: Fields) -> Span | None:
        return fields.optional(lambda field: field.choice(self._spans))

    def _site(self, fields: Fields) -> ir.Site:
        self._sites += 1
        error = getattr(builtins, fields.choice(tags.ERRORS))
        return ir.Site(self._sites, error, fields.text(), self._span(fields))

    def _check_showing(self, f: Fields) -> ir.Check:
        condition, site = f.choice(self._values), f.record(self._site)
        values: list[ir.Value] = []
        fields: list[ir.Field] = []

        def read(record: Fields) -> None:
            values.append(record.choice(self._values))
            at = record.integer(fields[-1].at if fields else 0, len(site.message))
            fields.append(ir.Field(at, values[-1].type, record.text(), record.flag()))
            try:
                fields[-1].validate()
            except ValueError as error:
                raise Damage(f"a message has a wrong format ({error})") from None

        f.records(read)
        require(len(fields) <= ir.MOST_FIELDS, f"a message shows more than {ir.MOST_FIELDS} numbers")
        return ir.Check(condition, site._replace(fields=tuple(fields)), tuple(values))

    def _access(self, kind: str, f: Fields) -> ir.Access:
        values = self._values
        place = f.choice(self._buffers), tuple(f.choices(values)), f.choice(values), f.storage()
        span = self._span(f)
        if kind == "load":
            return ir.Load(*place, span=span)
        if kind == "store":
            return ir.Store(*place, f.choice(values), reserved=f.flag(), span=span)
        return ir.Atomic(*place, f.choice(tags.ATOMICS), tuple(f.choices(values)), span=span)

    def _statement(self, kind: str, f: Fields) -> ir.Statement:
        values = self._values
        match kind:
            case "get":
                return ir.Get(f.choice(self._vars), self._span(f))
            case "set":
                return ir.Set(f.choice(self._vars), f.choice(values), self._span(f))
            case "load" | "store" | "atomic":
                return self._access(kind, f)
            case "fresh":
                return ir.Fresh(f.choice(self._buffers))
            case "bound":
                return ir.Bound(f.choice(values), f.choice(values), f.record(self._site))
            case "check":
                return ir.Check(f.choice(values), f.record(self._site))
            case "check_showing":
                return self._check_showing(f)
            case "if":
                return ir.If(f.choice(values), self._block(f), self._block(f))
            case "for":
                name, start, stop, step = f.text(), f.choice(values), f.choice(values), f.choice(values)
                body = self._block(f, [index := ir.Slot(name, start.type)])
                how: Any = f.choice(tags.MODES), self._span(f), f.choice(tags.NESTS)
                return ir.For(index, start, stop, step, body, *how)
            case "loop":
                return ir.Loop(self._block(f), cast(Any, f.choice(tags.MODES)), self._span(f))
            case "break":
                return ir.Break(self._span(f))
            case "continue":
                return ir.Continue()
            case "barrier":
                return ir.Barrier(self._span(f), shared_only=f.flag())
        counters = tuple(ir.Slot(f"{level}_{axis}", ir.I32) for level in ("group", "local") for axis in "zyx")
        return ir.Workgroups(
            counters,
            tuple(f.choices(values)),
            [ir.Attempt(self._block(f, counters))],
            span=self._span(f),
            unset=frozenset(f.choices(self._buffers)),
            textures=tuple(f.each(Fields.text)),
        )


def read_function(fields: Fields, spans: Sequence[Span]) -> ir.Function:
    return fields.record(_FunctionReader(spans).function)
