"""`plan.save`: writes a plan's graph and routines as the records of a `.trdl` file."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from treadle import ir
from treadle.artifact import container, tags
from treadle.artifact.code import SpanTable, Table, function_record, pure_record
from treadle.artifact.fields import Damage, Record, number_field, require, scalar_tag, type_record
from treadle.artifact.parts import Part, array_part, constant_part, part_of, part_record
from treadle.artifact.reading import Document
from treadle.backends.registry import HOST
from treadle.backends.webgpu.portable import PortableDriver
from treadle.compiler.proofs import prover_of
from treadle.errors import ArtifactError, TierError
from treadle.graph import nodes
from treadle.graph.nodes import as_value
from treadle.graph.pipelines import ShaderStage
from treadle.lang.types import VectorType, resolve_value
from treadle.recording.invocations import is_host_array
from treadle.recording.portable import PlannedCall, large_webgpu
from treadle.recording.replays import Replayable
from treadle.recording.results import ArrayHole, ScalarHole
from treadle.render.canvases import Canvas
from treadle.render.drawings import CLEARING, Drawing
from treadle.render.pixels import Pixels, pixels_of
from treadle.runtime import deferral, queue
from treadle.runtime.compiled import proofs_of
from treadle.runtime.queue import on_host
from treadle.runtime.residents import Resident, raw_storage
from treadle.runtime.scalars import Scalar, as_snapshot, value_type
from treadle.runtime.storage import Storage


def save(plan: PlannedCall, path: str) -> None:
    deferral.refuse("saving a plan")
    with queue.LOCK:
        writer = _Writer(plan)
        try:
            text = container.encoded(writer.document())
            # What would not load is better refused now.
            for tier, form in Document(text, b"".join(writer.contents)).forms.items():
                _require_same_loops(writer.bodies.get(tier) or writer.bodies[HOST.name], form)
        except Damage as problem:
            raise ArtifactError(f"{plan.invocation.subject} cannot be saved: {problem}") from None
    container.write(path, text, writer.contents)


def _require_same_loops(body: list[nodes.Node], loaded: Replayable) -> None:
    """Checks that the loaded plan's loops are as parallel as ours, since another order could change bits."""

    def axes(call: nodes.Call) -> tuple[int, ...]:
        return proofs_of(call.routine).find(call.numbers)[1].axes

    for ours, theirs in zip(nodes.walk(body), nodes.walk(loaded.graph.nodes), strict=True):
        if isinstance(ours, nodes.Call) and isinstance(theirs, nodes.Call):
            require(axes(ours) == axes(theirs), f"the proof of `{ours.name}` would not hold after loading")


def _bodies(plan: PlannedCall) -> dict[str, list[nodes.Node]]:
    """Returns the nodes to save for each tier. Operations and entries are saved as one device runs them."""
    recorded = plan.recording.graph.nodes
    if not (plan.recording.has_entries or any(isinstance(x, nodes.Operation) for x in nodes.walk(recorded))):
        return {tags.ANY: recorded}
    found: dict[str, list[nodes.Node]] = {}
    reason = None
    for driver in (HOST, PortableDriver(), large_webgpu()):
        try:
            found[driver.name] = found.get(driver.name) or plan.on(driver).replay.nodes
        except TierError as error:
            reason = error
    # A loaded plan declines a tier that has none, as its program does.
    require(found, f"it runs only on the device that it was planned for, and {reason}")
    return found


class _Writer:
    """Writes a whole file, and numbers the routines, draws and captured arrays that its forms share."""

    def __init__(self, plan: PlannedCall) -> None:
        self._plan = plan
        self._spans = SpanTable()
        self.routines, self.drawings, self.captured = Table(), Table(), Table()
        self.places = Table()
        """Numbers the arguments' storages and host arrays by their `id`."""
        self._numbers = 0
        self.contents: list[Any] = []

    def document(self) -> Record:
        plan = self._plan
        plan.replay.require_captured(plan.invocation.subject)
        parameters = self._parameters()
        self.bodies = _bodies(plan)
        forms = {tier: _Form(self, plan, body).record() for tier, body in self.bodies.items()}
        if forms.get(PortableDriver.name) == forms.get(HOST.name, ()):
            forms = {tags.ANY: forms[HOST.name]}
        routines = [
            [function_record(prover_of(each).function, self._spans), each.is_scalar, list(each.writes)]
            for each in self.routines
        ]
        drawings = list(map(self._drawing, self.drawings))
        captured = [capture_record(storage, self.contents) for storage in self.captured]
        tiers = [[tags.TIERS.index(tier), *form] for tier, form in forms.items()]
        name, spans = plan.replay.graph.name, self._spans.records()
        return [name, spans, parameters, captured, routines, drawings, tiers]

    def _parameters(self) -> list[Record]:
        program = self._plan.recording.program
        # An object may have other parts by now, as a view of a tensor does.
        args = self._plan.invocation.with_leaves(self._plan.invocation.leaves)
        pairs = list(zip(self._plan.signature.parameters.values(), args, strict=True))
        is_method = (
            bool(pairs) and inspect.getattr_static(type(pairs[0][1]), program.__name__, None) is program
        )
        if is_method and part_of(pairs[0][1], lambda leaf: Part("none")) == Part("none"):
            # The program has captured all that it uses of such an object.
            del pairs[0]
        records: list[Record] = []
        for parameter, value in pairs:
            part = part_of(value, lambda leaf: self._argument(parameter.name, leaf))
            kind = tags.PARAMETERS.index(parameter.kind.name.lower())
            records.append([parameter.name, kind, part_record(part), _default(parameter)])
        # A parameter whose default cannot be saved is required, and so then are those before it.
        for before, after in zip(records[-2::-1], records[::-1], strict=False):
            if after[3] is None and after[1] < tags.PARAMETERS.index("var_positional"):
                before[3] = None
        return records

    def _argument(self, name: str, leaf: Any) -> Part:
        if isinstance(leaf, Resident) or is_host_array(leaf):
            memory = raw_storage(leaf) if isinstance(leaf, Resident) else leaf
            return array_part(self.places.number(id(memory)), leaf)
        if isinstance(leaf, Canvas):
            return Part("canvas", self.places.number(id(pixels_of(leaf))), shape=(leaf.height, leaf.width))
        if isinstance(leaf, Scalar):
            held = value_type(as_snapshot(leaf))
            self._numbers += held.count
            return Part("scalar", self._numbers - held.count, type=held)
        if part := constant_part(leaf):
            return part
        raise Damage(
            f"its parameter `{name}` takes a {type(leaf).__name__}, which a loaded plan could not tell from "
            "another. Let the program capture it, or pass its arrays and numbers in a tuple or a dataclass"
        )

    def _stage(self, stage: ShaderStage) -> Record:
        function = function_record(prover_of(stage.routine).function, self._spans)
        return [function, list(map(type_record, stage.inputs)), type_record(stage.result)]

    def _drawing(self, drawing: Drawing) -> Record:
        pipeline = drawing.pipeline
        position = pipeline.positions and pipeline.positions.element
        record: Record = [
            pipeline.name,
            self._stage(pipeline.fragment),
            pipeline.vertex and self._stage(pipeline.vertex),
            position.length if isinstance(position, VectorType) else None,
            bool(pipeline.indices),
            tags.BLENDS.index(pipeline.blend or "none"),
        ]
        if pipeline.depth or pipeline.attributes or pipeline.checks_indices:
            mesh: list[Any] = pipeline.mesh_arrays
            unchecked = type_record(mesh[1].element) if pipeline.checks_indices else None
            attributes = [type_record(each.element) for each in mesh[len(mesh) - len(pipeline.attributes) :]]
            record.append([bool(pipeline.depth), unchecked, attributes])
        return record


def capture_record(storage: Storage, contents: list[Any]) -> Record:
    """Adds the storage's present bytes to `contents`."""
    queue.raise_marked(storage.mark)
    if storage.pattern is None:
        storage.read_into(data := np.empty(storage.nbytes, np.uint8))
    contents.append(data.data if storage.pattern is None else storage.pattern if storage.nbytes else b"")
    if isinstance(storage, Pixels):
        record = [tags.CAPTURES.index("canvas"), storage.height, storage.width, len(contents[-1])]
        if (depths := storage.drawn_depths()) is not None:
            contents.append(depths.data)
            record.append(True)
        return record
    return [tags.CAPTURES.index("array"), storage.nbytes, storage.itemsize, len(contents[-1])]


def _default(parameter: inspect.Parameter) -> Record | None:
    if parameter.default is parameter.empty:
        return None
    part = part_of(
        parameter.default, lambda leaf: (not is_host_array(leaf) and constant_part(leaf)) or Part("object")
    )
    is_constant = all(each.kind not in ("object", "array", "mesh", "texture") for each in part.walk())
    return part_record(part) if is_constant else None


class _Form:
    """Writes one form of a plan: its graph as one tier runs it, or as all do."""

    def __init__(self, writer: _Writer, plan: PlannedCall, body: list[nodes.Node]) -> None:
        self._writer = writer
        self._recording, self._body = plan.recording, body
        graph, invocation = self._recording.graph, plan.invocation
        self._stand_ins = {
            storage: writer.places[id(array)]
            for storage, array in zip(graph.arguments, invocation.arrays, strict=True)
        }
        self._allocated = {node.array for node in nodes.walk(body) if isinstance(node, nodes.Allocate)}
        self._memories = Table()
        self._values: dict[ir.Value, int] = {
            each: at for at, each in enumerate(graph.inputs[: len(invocation.numbers)])
        }
        self._definitions: list[Record] = []

    def record(self) -> Record:
        recording, graph = self._recording, self._recording.graph
        for mark in recording.marks:
            queue.raise_marked(mark)
        body, results = self._block(self._body), self._numbers(graph.results)
        outputs, result = self._storages(graph.outputs), part_record(part_of(recording.pattern, _result))
        pinned = [[at, number_field(graph.inputs[at].type, number)] for at, number in recording.pinned]
        memories = list(map(self._memory, self._memories))
        return [graph.arena_bytes, memories, self._definitions, pinned, body, results, outputs, result]

    def _memory(self, storage: Storage) -> Record:
        tag, writer = tags.MEMORIES.index, self._writer
        if storage in self._stand_ins:
            return [tag("argument"), self._stand_ins[storage]]
        if id(storage) in writer.places:
            # A canvas, a mesh or a texture, or an argument that the program captured too.
            return [tag("argument"), writer.places[id(storage)]]
        if storage in self._recording.graph.slots:
            return [tag("slot"), storage.nbytes, self._recording.graph.slots[storage]]
        if storage in self._allocated or (storage.pattern is None and not storage.valid):
            return [tag("temporary"), storage.nbytes, storage.itemsize, storage.is_blank]
        return [tag("captured"), writer.captured.number(storage)]

    def _storages(self, storages: Iterable[Storage]) -> list[int]:
        return list(map(self._memories.number, storages))

    def _numbers(self, values: Iterable[ir.Value]) -> list[int]:
        wanted = list(values)
        for value in ir.postorder(wanted, self._values):
            if isinstance(value, nodes.Held):
                record = [tags.VALUES.index("held"), scalar_tag(value.type), value.name]
            elif isinstance(value, nodes.Input):
                number = number_field(value.type, on_host([value.number])[0])
                record = [tags.VALUES.index("captured"), scalar_tag(value.type), number]
            else:
                record = pure_record(value, self._values)
            self._definitions.append(record)
            self._values[value] = len(self._values)
        return [self._values[value] for value in wanted]

    def _operands(self, step: nodes.Step, types: Sequence[ir.ScalarType]) -> Record:
        values = (as_value(number, type) for number, type in zip(step.numbers, types, strict=True))
        return [self._storages(step.arrays), self._numbers(values)]

    def _block(self, block: list[nodes.Node]) -> list[Record]:
        return [[tags.NODES.index(kind), *fields] for kind, *fields in map(self._node, block)]

    def _node(self, node: nodes.Node) -> Record:
        blocks = map(self._block, node.blocks())
        match node:
            case nodes.Call():
                operands = self._operands(node, node.routine.param_types)
                routine = self._writer.routines.number(node.routine)
                return ["call", routine, *operands, self._numbers(node.results), node.clears]
            case nodes.Command():
                drawing = node.action.run
                assert isinstance(drawing, Drawing), node.name
                kind = ["clear"] if drawing is CLEARING else ["draw", self._writer.drawings.number(drawing)]
                return [*kind, *self._operands(node, drawing.pipeline.number_types)]
            case nodes.Allocate():
                return ["birth", *self._storages([node.array])]
            case nodes.Carry():
                return ["carry", [*map(self._numbers, node.numbers)], [*map(self._storages, node.arrays)]]
            case nodes.Jump():
                return [node.kind]
            case nodes.Branch():
                return ["branch", node.expression, *self._numbers([node.condition]), *blocks]
            case nodes.LoopNode():
                bounds = int(node.most), int(node.fewest), tags.LOWERINGS.index(node.lowering)
                values = self._numbers([node.counter, node.condition])
                return ["loop", node.name, node.expression, *bounds, *values, *blocks]
        assert isinstance(node, nodes.Section), node
        return ["operation" if node.kind == "call" else "program", node.name, *blocks]


def _result(leaf: Any) -> Part:
    if isinstance(leaf, ScalarHole):
        return Part("scalar", leaf.start, type=leaf.type)
    if isinstance(leaf, ArrayHole):
        return Part("array", leaf.output, type=resolve_value(leaf.dtype), shape=leaf.shape)
    part = constant_part(leaf)
    if part is None or part.kind == "named":
        raise Damage(
            f"it returns a {type(leaf).__name__}, which a loaded plan could not make. Return numbers and "
            "arrays, in tuples, dicts or dataclasses"
        )
    return part
