"""Reads a file's structure as graphs. Every call is verified, and goes through the proof again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from treadle import ir
from treadle.artifact import container, draws, tags
from treadle.artifact.code import read_function, read_pure, read_spans
from treadle.artifact.fields import MOST_BYTES, Damage, Fields, require
from treadle.artifact.parts import Part, read_part, read_side, value_of
from treadle.artifact.safety import check_views, made_safe, padded
from treadle.artifact.signatures import SavedSignature
from treadle.errors import RaceError
from treadle.graph import nodes
from treadle.graph.graphs import Graph
from treadle.graph.routines import Routine
from treadle.recording.arenas import CAPACITY
from treadle.recording.replays import Replayable
from treadle.recording.results import ArrayHole, ScalarHole
from treadle.render.drawings import CLEARING, Drawing
from treadle.render.pixels import Pixels
from treadle.runtime.compiled import proofs_of
from treadle.runtime.storage import Storage

MOST_REBINDING_LOOPS = 4
"""The limit on nested loops that rebind arrays, as each multiplies the work of compiling those inside."""


class Document:
    """All that a file holds, read and checked. Raises `Damage`. The caller holds the queue's lock."""

    def __init__(self, text: bytes, contents: bytes) -> None:
        self._contents = memoryview(contents)
        Fields([container.decoded(text)]).record(self._read)
        require(not self._contents, "it has contents that belong to no array")

    def _read(self, fields: Fields) -> None:
        self.name = fields.text()
        self._spans = read_spans(fields)
        self.signature = SavedSignature(fields, f"program `{self.name}`")
        self.captured = fields.records(self._capture)
        self.routines = fields.records(self._routine)
        self.drawings = fields.records(lambda record: draws.read_drawing(record, self._spans))
        forms = fields.records(self._form)
        self.forms = dict(forms)
        require(
            [tier for tier, _ in forms] in ([tags.ANY], [tags.CPU], [tags.WEBGPU], [tags.CPU, tags.WEBGPU]),
            "it does not have one recording for each tier",
        )

    def _form(self, fields: Fields) -> tuple[str, Replayable]:
        tier = fields.choice(tags.TIERS)
        return tier, _FormReader(self, is_padded=tier == tags.WEBGPU).form(fields)

    def _capture(self, fields: Fields) -> Storage:
        storage: Storage
        if is_canvas := fields.choice(tags.CAPTURES) == "canvas":
            height = read_side(fields)
            storage = Pixels(read_side(fields), height, None)
        else:
            storage = Storage(fields.integer(0, MOST_BYTES), fields.integer(0, MOST_BYTES))
        length = fields.integer(min(storage.nbytes, 1), min(storage.nbytes, len(self._contents)))
        data, self._contents = self._contents[:length], self._contents[length:]
        if length == storage.nbytes:
            storage.write(np.frombuffer(data, np.uint8))
        else:
            require(
                storage.nbytes % length == 0 and (length == 4 or not is_canvas),
                "a pattern does not fit its array",
            )
            storage.pattern = bytes(data)
        if isinstance(storage, Pixels) and fields.trailing(Fields.flag):
            data, self._contents = self._contents[: storage.nbytes], self._contents[storage.nbytes :]
            require(len(data) == storage.nbytes, "a canvas's depths are cut short")
            storage.require_depths().write(np.frombuffer(data, np.uint8))
        return storage

    def _routine(self, fields: Fields) -> Routine:
        routine = Routine.of(made_safe(read_function(fields, self._spans)), is_scalar=fields.flag())
        claimed = fields.each(Fields.flag)
        require(
            len(claimed) == len(routine.writes)
            and all(a >= b for a, b in zip(claimed, routine.writes, strict=True)),
            f"`{routine.name}` writes an array that it says it does not",
        )
        routine.writes = tuple(claimed)
        return routine


class _FormReader:
    def __init__(self, document: Document, *, is_padded: bool) -> None:
        self._is_padded = is_padded
        self._document = document
        signature = document.signature
        inputs = [nodes.Input("argument", type, ir.const(type, 0).value) for _, type in signature.numbers]
        self._graph = Graph(document.name, [], inputs, [], signature.stand_ins(), is_program=True)
        self._values: list[ir.Value] = list(inputs)
        self._storages: list[Storage] = []
        self._temporaries: set[Storage] = set()

    def form(self, fields: Fields) -> Replayable:
        graph = self._graph
        arguments = list(graph.inputs)
        graph.arena_bytes = fields.integer(0, CAPACITY)
        self._storages = fields.records(self._memory)
        fields.records(lambda record: self._values.append(self._value(record)))

        def pin(record: Fields) -> tuple[int, Any]:
            at = record.choice(range(len(arguments)))
            return at, record.number(arguments[at].type)

        pinned = fields.records(pin)
        graph.nodes = self._block(fields, may_jump=False)
        require(
            _rebinding_depth(graph.nodes) <= MOST_REBINDING_LOOPS,
            f"more than {MOST_REBINDING_LOOPS} nested loops rebind arrays",
        )
        graph.results, graph.outputs = fields.choices(self._values), fields.choices(self._storages)
        require(
            len(self._temporaries.intersection(graph.outputs)) == len(graph.outputs),
            "a result is not an array of the program's own",
        )
        holes: dict[Part, ScalarHole | ArrayHole] = {}
        pattern = value_of(fields.record(read_part), lambda part: holes.setdefault(part, self._hole(part)))
        form = Replayable(graph)
        form.pattern, form.pinned = pattern, pinned
        return form

    def _hole(self, part: Part) -> ScalarHole | ArrayHole:
        graph, held, at = self._graph, part.type, part.detail
        if part.kind == "array" and held:
            require(
                at < len(graph.outputs) and graph.outputs[at].nbytes == part.nbytes,
                "a result has the wrong size",
            )
            return ArrayHole(at, part.shape, held.dtype)
        if part.kind == "scalar" and held:
            given = [value.type for value in graph.results[at : at + held.count]]
            is_typed = len(given) == held.count and given == [leaf.loaded for _, leaf in held.leaves]
            require(is_typed, "a result has the wrong type")
            return ScalarHole(held, at)
        name = part.detail if part.kind == "object" else part.kind
        raise Damage(f"it returns a {name}, which a loaded plan cannot make. Return its arrays and numbers")

    def _memory(self, fields: Fields) -> Storage:
        kind = fields.choice(tags.MEMORIES)
        if kind in ("argument", "captured"):
            return fields.choice(self._graph.arguments if kind == "argument" else self._document.captured)
        if kind == "slot":
            size = fields.integer(4, 8)
            offset = fields.integer(0, self._graph.arena_bytes - size)
            require(size in (4, 8) and offset % size == 0, "a slot of the arena is not aligned")
            self._graph.slots[storage := Storage(size, size)] = offset
            return storage
        self._temporaries.add(
            storage := Storage(fields.integer(0, MOST_BYTES), fields.integer(0, MOST_BYTES))
        )
        storage.is_blank = fields.flag()
        return storage

    def _value(self, fields: Fields) -> ir.Value:
        kind = fields.choice(tags.VALUES)
        if kind in ("constant", "operation"):
            return read_pure(kind, fields, self._values)
        type = fields.scalar()
        if kind == "held":
            return nodes.Held(fields.text(), type)
        self._graph.inputs.append(made := nodes.Input("scalar", type, fields.number(type)))
        return made

    def _typed(self, fields: Fields, type: ir.ScalarType) -> ir.Value:
        value = fields.choice(self._values)
        require(value.type is type, f"a value of {value.type} stands where one of {type} belongs")
        return value

    def _held(self, fields: Fields) -> nodes.Held:
        value = fields.choice(self._values)
        require(isinstance(value, nodes.Held), "a number is assigned to something that cannot hold one")
        return cast(nodes.Held, value)

    def _operands(
        self, fields: Fields, types: Sequence[ir.ScalarType]
    ) -> tuple[list[Storage], list[ir.Value]]:
        storages, values = fields.choices(self._storages), fields.choices(self._values)
        require([value.type for value in values] == list(types), "a call's numbers have the wrong types")
        return storages, values

    def _block(self, fields: Fields, *, may_jump: bool) -> list[nodes.Node]:
        return fields.records(lambda record: self._node(record, may_jump))

    def _node(self, f: Fields, may_jump: bool) -> nodes.Node:
        match kind := f.choice(tags.NODES):
            case "call":
                return self._call(f)
            case "draw" | "clear":
                return self._draw(f, f.choice(self._document.drawings) if kind == "draw" else CLEARING)
            case "birth":
                storage = f.choice(self._storages)
                require(storage in self._temporaries, "an array from outside is born in the program")
                return nodes.Allocate(storage)
            case "carry":
                numbers = f.records(lambda pair: (held := self._held(pair), self._typed(pair, held.type)))
                return nodes.Carry(numbers, f.records(self._rebinding))
            case "break" | "continue":
                require(may_jump, "a jump has no loop")
                return nodes.Jump(cast(Any, kind))
            case "branch":
                test = f.text(), self._typed(f, ir.BOOL)
                return nodes.Branch(
                    *test, self._block(f, may_jump=may_jump), self._block(f, may_jump=may_jump)
                )
            case "loop":
                head = f.text(), f.text(), f.integer(), f.integer(), f.choice(tags.LOWERINGS)
                counter, condition = self._held(f), self._typed(f, ir.BOOL)
                require(counter.type is ir.I32, "a loop's counter is no i32")
                before = self._block(f, may_jump=False)
                return nodes.LoopNode(*head, counter, before, condition, self._block(f, may_jump=True))
        return nodes.Section(
            "program" if kind == "program" else "call", f.text(), self._block(f, may_jump=False)
        )

    def _rebinding(self, fields: Fields) -> tuple[Storage, Storage]:
        name, storage = fields.choice(self._storages), fields.choice(self._storages)
        require(
            name in self._temporaries and name.nbytes == storage.nbytes and not isinstance(storage, Pixels),
            "a name is rebound to an array of another size",
        )
        require(
            storage.nbytes or name.itemsize <= padded(storage.itemsize), "a name is rebound to smaller rows"
        )
        require(storage not in self._graph.slots or not self._is_padded, "a name is rebound to a slot's view")
        return name, storage

    def _call(self, fields: Fields) -> nodes.Call:
        routine = fields.choice(self._document.routines)
        function = routine.function
        storages, values = self._operands(fields, [param.type for param in function.params])
        given: dict[ir.Value, ir.Value] = dict(zip(function.params, values, strict=True))
        views = [(each, [given.get(x, x) for x in each.shape]) for each in function.buffers]
        check_views(views, storages, is_padded=self._is_padded)
        for view, storage in zip(views, storages, strict=True):
            if storage in self._graph.slots:
                check_views([view], [storage])
        results, clears = tuple(fields.each(self._held)), fields.flag()
        types = [held.type for held in results]
        require(types == [value.type for value in function.results], "a call's results have the wrong types")
        numbers = _numbers(values)
        proofs = proofs_of(routine)
        try:
            proofs.refuse_races(proofs.find(numbers)[1])
        except RaceError as error:
            raise Damage(error.message) from None
        return nodes.Call.of(routine, storages, numbers, results=results, clears=clears)

    def _draw(self, fields: Fields, drawing: Drawing) -> nodes.Command:
        storages, values = self._operands(fields, drawing.pipeline.number_types)
        draws.check_operands(drawing.pipeline, storages, values)
        return nodes.Command(drawing.name, storages, drawing.writes, _numbers(values), nodes.Action(drawing))


def _numbers(values: Sequence[ir.Value]) -> list[Any]:
    return [value.value if isinstance(value, ir.Const) else value for value in values]


def _rebinding_depth(block: list[nodes.Node]) -> int:
    """Returns the most loops that stand around one rebinding of an array, or -1 if there is none."""
    deepest = -1
    for node in block:
        inner = max(map(_rebinding_depth, node.blocks()), default=-1)
        is_rebinding = isinstance(node, nodes.Carry) and node.arrays
        deepest = max(
            deepest, 0 if is_rebinding else inner + (isinstance(node, nodes.LoopNode) and inner >= 0)
        )
    return deepest
