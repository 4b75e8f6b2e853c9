"""A plan as the commands that `treadle.js` encodes, and the shaders and errors that they refer to."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from treadle import ir
from treadle.backends.base import DeviceNumber
from treadle.backends.gpu import words
from treadle.backends.webgpu.code import (
    ARGUMENT_SLOTS,
    FAULT_WORDS,
    OWN_ARGUMENTS,
    OWN_PARTIALS,
    OWN_SCALARS,
    SLOT_BYTES,
    TEMPORARY_WORDS,
    Dispatch,
    DispatchLoop,
    FaultLayout,
    WgslModule,
)
from treadle.backends.webgpu.emit.wgsl_stages import emit_fragment, emit_vertex
from treadle.backends.webgpu.portable import BrowserDriver, PortableDriver
from treadle.compiler.analysis.known import Known
from treadle.compiler.programs.bodies import HostCommand
from treadle.compiler.programs.lowering import PEEKS_PAST
from treadle.compiler.programs.segments import Code, Repeat
from treadle.errors import Declined, Span, describe
from treadle.graph.nodes import Input
from treadle.recording.plans import Plan
from treadle.recording.portable import refusal
from treadle.render.drawings import Clearing, solid_drawing
from treadle.render.pixels import levels_of
from treadle.render.plans import GpuPlanner
from treadle.runtime import queue
from treadle.runtime.storage import Storage, blank_storage
from treadle.symbolic import evaluate
from treadle.web.forms import word_of
from treadle.web.memories import Memories
from treadle.web.painters import Drawn, PortablePainter

Command = dict[str, Any]
_DRAW_WORDS = 5
"""Of an indirect draw's arguments: the corners, the instances, and zeros."""


class Script:
    """Every launch reports its fault in the first words of the scalars' buffer."""

    def __init__(self, plan: Plan, memories: Memories) -> None:
        self._replay = replay = plan._replay
        assert isinstance(replay.driver, PortableDriver)
        self._driver, self._painter = BrowserDriver(), PortablePainter(replay.driver)
        self._subject = plan._invocation.subject
        self._memories = memories
        self._own = {
            OWN_SCALARS: memories.private(4 * (FAULT_WORDS + TEMPORARY_WORDS)),
            OWN_PARTIALS: memories.private(0),
            OWN_ARGUMENTS: memories.private(SLOT_BYTES * ARGUMENT_SLOTS),
        }
        self._draw_arguments = blank_storage(4 * _DRAW_WORDS)
        self._next_address = TEMPORARY_WORDS
        self._shaders: dict[str, int] = {}
        self._errors: list[dict[str, Any]] = []
        self._latest: list[DeviceNumber] = []
        """The results of the last segment."""
        try:
            self.commands = list(self._commands(replay.parts))
        except Declined as reason:
            raise refusal(self._subject, reason) from None
        self.results = [_word(each.address) for each in self._latest]

    def tables(self) -> dict[str, Any]:
        return {
            "scalars": self._own[OWN_SCALARS],
            "arguments": self._own[OWN_ARGUMENTS],
            "shaders": list(self._shaders),
            "errors": self._errors,
        }

    def _commands(self, parts: Sequence[Code | Repeat]) -> Iterator[Command]:
        replay = self._replay
        for part in parts:
            if isinstance(part, Repeat):
                body = list(self._commands(part.body))
                peeks = replay._settings.peek and part.trips > PEEKS_PAST
                yield _repeat(part.trips, self._latest[0].address if peeks else None, body)
                continue
            variant = replay.segments[id(part)].variant
            storages = [replay.storage_of[buffer] for buffer in variant.function.buffers]
            self._latest = self._places(variant.function.results)
            passed = (*storages, *replay.graph.inputs, *self._latest)
            yield self._launch(variant.function, passed, replay.graph.name, variant.sites)
            if part.halt:
                try:
                    yield from self._draw(part, part.halt)
                except Declined as reason:
                    raise refusal(f"the draw of `{part.halt.node.name}` in {self._subject}", reason) from None

    def _places(self, values: Sequence[ir.Value]) -> list[DeviceNumber]:
        first, self._next_address = self._next_address, self._next_address + 2 * len(values)
        self._memories.reserve(self._own[OWN_SCALARS], 4 * _word(self._next_address))
        return [DeviceNumber(self._driver, first + 2 * at, each.type, []) for at, each in enumerate(values)]

    def _launch(
        self, function: ir.Function, passed: Sequence[Any], name: str, sites: Sequence[ir.Site]
    ) -> Command:
        count = len(function.buffers)
        storages, numbers = passed[:count], passed[count : count + len(function.params)]
        on_device = {
            x for x, each in zip(function.params, numbers, strict=True) if type(each) is DeviceNumber
        }
        code = self._driver.compile(function, frozenset(on_device), ()).code(Known(function.params, numbers))
        for nbytes in code.partial_bytes:
            self._memories.reserve(self._own[OWN_PARTIALS], evaluate(nbytes, numbers))
        address = ir.Param("address", ir.I32)
        params = [
            *(address if x in on_device else x for x in function.params),
            *[address] * len(code.results),
        ]
        return {
            "kind": "launch",
            "uniforms": self._uniforms(
                params, [x.address if type(x) is DeviceNumber else x for x in passed[count:]]
            ),
            "body": [self._dispatch(each, storages, numbers) for each in code.steps],
            "errors": self._errors_of(name, sites, code.faults),
        }

    def _dispatch(
        self, step: Dispatch | DispatchLoop, storages: Sequence[Storage], numbers: Sequence[Any]
    ) -> Command:
        if isinstance(step, DispatchLoop):
            return _repeat(
                step.trips, step.flag, [self._dispatch(each, storages, numbers) for each in step.body]
            )
        return {
            "kind": "dispatch",
            "compute": self._stage(step.module, storages),
            "groups": step.groups and [evaluate(each, numbers) for each in step.groups],
            "offset": SLOT_BYTES * step.slot,
        }

    def _stage(self, module: WgslModule, storages: Sequence[Storage]) -> Command:
        bindings = [
            [self._own[source] if source < 0 else self._memories.number_of(storages[source]), writable]
            for source, writable in module.bindings
        ]
        return {"shader": self._shaders.setdefault(module.text, len(self._shaders)), "bindings": bindings}

    def _uniforms(self, params: Sequence[ir.Param], numbers: Sequence[Any]) -> list[Any]:
        """For each word its bits, or where they come from. The last two, which the compiler adds, are 0."""
        made: list[Any] = []
        for param, number in zip(params, numbers, strict=True):
            if param.type.size == 8:
                raise Declined(f"`{param.name}` is an {param.type}, and the device has no 64-bit numbers")
            if isinstance(number, Input):
                made.append({"input": self._replay.graph.inputs.index(number)})
            elif isinstance(number, DeviceNumber):
                made.append({"scalar": _word(number.address)})
            else:
                made.append(word_of(number, param.type))
        return [*made, 0, 0]

    def _errors_of(self, name: str, sites: Sequence[ir.Site], faults: FaultLayout | None) -> int | None:
        if not faults:
            return None
        described = {
            order: _error(name, sites[order]) | {"record": record._asdict()}
            for _, order, record in faults.records
        }
        self._errors.append({"words": faults.words, "sites": described})
        return len(self._errors) - 1

    def _draw(self, code: Code, halt: HostCommand) -> Iterator[Command]:
        node = halt.node
        pixels, *arrays = map(self._replay._home, halt.memories)
        held = {ir.Param("number", each.type): each for each in self._latest}
        results, values = iter(held), iter(halt.values)
        gate = next(results) if code.is_gated else ir.TRUE
        numbers: list[Any] = [next(values) if isinstance(each, ir.Value) else each for each in node.numbers]
        numbers = [next(results) if isinstance(n, ir.Value) and not n.static else n for n in numbers]
        numbers[node.command.gate] = ir.select(gate, _as_i32(numbers[node.command.gate]), 0)
        numbers = [each.value if isinstance(each, ir.Const) else each for each in numbers]

        drawing, canvas = node.command.run.__self__, self._memories.number_of(pixels)  # type: ignore[attr-defined]
        if isinstance(drawing, Clearing):
            if not any(isinstance(each, ir.Value) for each in numbers):
                clear = {"kind": "clear", "canvas": canvas, "levels": list(levels_of(numbers[3:]))}
                yield from [clear] if numbers[0] > 0 else []
                return
            drawing = solid_drawing()
        # The instances size a launch, so they go to the device unless they are a constant.
        computed = {
            at: each
            for at, each in enumerate(numbers)
            if isinstance(each, ir.Value) and (at == 0 or not isinstance(each, Input))
        }
        places = dict(zip(computed, self._places(list(computed.values())), strict=True))
        numbers = [places.get(at, each) for at, each in enumerate(numbers)]
        _, draw, checks = GpuPlanner(drawing._recipe, self._driver, self._painter).plan(numbers, ())
        drawn: Drawn = draw.launch.run()[0]
        if computed:
            yield self._compute(computed, places, held, drawn.corners)
        if checks:
            yield self._launch(checks.variant.function, (*arrays, *numbers), node.name, checks.variant.sites)
        stages, vertex, fragment, corners = drawn
        positions = {buffer: at for stage in stages[:2] for at, buffer in enumerate(stage.buffers)}
        yield {
            "kind": "draw",
            "canvas": canvas,
            "uniforms": self._uniforms(stages.vertex.params, numbers),
            "vertex": self._stage(vertex.module(emit_vertex(vertex), positions), arrays),
            "fragment": self._stage(
                fragment.module(emit_fragment(fragment, 1 + len(vertex.bindings)), positions), arrays
            ),
            "blend": stages.blend,
            "indices": None if stages.indices is None else self._memories.number_of(arrays[stages.indices]),
            "counts": None if 0 in computed else [corners, max(numbers[0], 0)],
            "arguments": self._memories.number_of(self._draw_arguments),
            "errors": self._errors_of(node.name, draw.variant.sites, fragment.faults),
        }

    def _compute(
        self,
        values: Mapping[int, ir.Value],
        places: Mapping[int, DeviceNumber],
        held: Mapping[ir.Param, DeviceNumber],
        corners: int,
    ) -> Command:
        """Leaves a draw's numbers in their places, and its arguments if it is indirect."""
        arguments = ir.Buffer("arguments", (ir.const(ir.I32, _DRAW_WORDS),), 4, ir.I32)
        sizes = (_as_i32(corners), ir.op("max", values[0], 0)) if 0 in values else ()
        stores: ir.Block = [words.store(arguments, _as_i32(at), each) for at, each in enumerate(sizes)]
        inputs = self._replay.graph.inputs
        function = ir.Function("size_draw", (arguments,), (*inputs, *held), stores, tuple(values.values()))
        return self._launch(
            function, (self._draw_arguments, *inputs, *held.values(), *places.values()), "", ()
        )


def _as_i32(number: Any) -> ir.Value:
    return number if isinstance(number, ir.Value) else ir.const(ir.I32, number)


def _word(address: int) -> int:
    return FAULT_WORDS + address


def _repeat(trips: int, flag: int | None, body: list[Command]) -> Command:
    return {"kind": "repeat", "trips": trips, "flag": None if flag is None else _word(flag), "body": body}


def _error(name: str, site: ir.Site) -> dict[str, Any]:
    span = _without_folders(site.span)
    heading = queue.Failure(-1, name, site).heading
    text = describe(heading + site.message, span)
    cuts = [0, *(len(heading) + field.at for field in site.fields), len(text)]
    return {
        "name": site.error.__name__,
        "texts": [text[start:end] for start, end in pairwise(cuts)],
        "fields": [{"type": field.type.dtype.name, "spec": field.spec} for field in site.fields],
        "kernel": site.kernel or name,
        "file": span and span.file,
        "line": span and span.line,
    }


def _without_folders(span: Span | None) -> Span | None:
    """A page is published, and where its author keeps files is nobody's business."""
    return span and span._replace(file=os.path.basename(span.file), caller=_without_folders(span.caller))
