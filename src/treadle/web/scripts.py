"""Translates a `Schedule` that was compiled for browsers into the commands that `treadle.js` encodes."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from treadle import ir
from treadle.backends.gpu.fault_words import FaultLayout
from treadle.backends.webgpu import code as webgpu
from treadle.compiler.analysis.known import Known
from treadle.compiler.pipeline import compile_graph
from treadle.compiler.programs.control_flow import PEEKS_PAST
from treadle.compiler.schedule import CallSite, CommandStep, LaunchStep, RepeatStep, Schedule
from treadle.errors import Declined, Span, describe
from treadle.graph.nodes import Input
from treadle.graph.pipelines import INSTANCES
from treadle.recording.portable import refusal
from treadle.recording.replays import Replay
from treadle.render.drawings import CLEARING, Drawing
from treadle.render.pixels import Pixels, levels_of
from treadle.runtime import queue
from treadle.runtime.operands import host_numbers
from treadle.runtime.storage import new_storage
from treadle.symbolic import evaluate
from treadle.web.memories import Memories

Json = dict[str, Any]


class _OnDevice(NamedTuple):
    """A number in the scalars' buffer. A page's other numbers are `Input`s and constants."""

    address: int


class Script:
    """Every launch reports its fault in the first words of the scalars' buffer. Raises `TierError`."""

    def __init__(self, replay: Replay, subject: str, memories: Memories) -> None:
        self._graph, self._driver, self._subject = replay.graph, replay.driver, subject
        self._options, self._memories = replay.settings.compile_options, memories
        self._next_address = webgpu.TEMPORARY_WORDS
        self._cleared: set[Pixels] = set()
        self.shaders: dict[str, int] = {}
        self.errors: list[Json] = []
        """Commands refer to both by number."""
        schedule = replay.runner.schedule
        arrays, numbers = _operands(schedule, self._graph.arrays, self._graph.inputs)
        try:
            self.commands = list(self._commands(schedule.steps, arrays, numbers))
        except Declined as reason:
            raise refusal(subject, reason) from None
        self.results = [_word(numbers[at].address) for at in schedule.results]

    def _commands(self, steps: Sequence[Any], arrays: Sequence[Any], numbers: list[Any]) -> Iterator[Json]:
        for step in steps:
            if isinstance(step, RepeatStep):
                body = list(self._commands(step.body, arrays, numbers))
                peeks = self._options.peek and step.trips > PEEKS_PAST
                yield _repeat(step.trips, numbers[step.running].address if peeks else None, body)
            elif isinstance(step, CommandStep):
                try:
                    yield from self._command(step, [arrays[at] for at in step.arrays], numbers)
                except Declined as reason:
                    name = self._graph.commands[step.command].name
                    raise refusal(f"the draw of `{name}` in {self._subject}", reason) from None
            elif isinstance(step, LaunchStep):
                buffers, passed = [arrays[at] for at in step.buffers], [numbers[at] for at in step.numbers]
                for at in step.results:
                    numbers[at] = self._new_number()
                if isinstance(step.code, webgpu.RenderCode):
                    yield from self._draw(step.code, buffers, passed, step.calls[0])
                else:
                    passed += (numbers[at] for at in step.results)
                    yield self._launch(step.code, buffers, passed, step.calls[0])

    def _new_number(self) -> _OnDevice:
        self._next_address += 2
        self._memories.reserve(webgpu.OWN_SCALARS, 4 * _word(self._next_address))
        return _OnDevice(self._next_address - 2)

    def _launch(
        self, code: webgpu.WebGpuCode, arrays: list[Any], numbers: list[Any], call: CallSite | None = None
    ) -> Json:
        """`numbers` are the function's, and then the places for its results."""
        for nbytes in code.partial_bytes:
            self._memories.reserve(webgpu.OWN_PARTIALS, evaluate(nbytes, numbers))

        code.require_bounded_loops("a web page")

        def command(step: webgpu.Dispatch | webgpu.DispatchLoop) -> Json:
            if isinstance(step, webgpu.DispatchLoop):
                return _repeat(evaluate(step.trips, numbers), step.flag, list(map(command, step.body)))
            return {
                "kind": "dispatch",
                "compute": self._stage(step.module, arrays),
                "groups": step.groups and [evaluate(each, numbers) for each in step.groups],
                "offset": webgpu.SLOT_BYTES * step.slot,
            }

        addressed = [each.address if isinstance(each, _OnDevice) else each for each in numbers]
        return {
            "kind": "launch",
            "uniforms": self._uniforms(code.uniforms, addressed),
            "body": list(map(command, code.steps)),
            "errors": self._errors_of(call, code.faults),
        }

    def _draw(
        self, code: webgpu.RenderCode, buffers: Sequence[Any], numbers: Sequence[Any], call: CallSite
    ) -> Iterator[Json]:
        (canvas, *arrays), corners = buffers, evaluate(code.corners, numbers)
        depths = arrays.pop(0) if code.depth else None
        if code.depth == "test" and canvas not in self._cleared and canvas.drawn_depths() is not None:
            raise Declined(
                "a page cannot start with the depths of earlier draws; clear the canvas before building the "
                "page, or at the start of the program"
            )
        if code.sizing:
            yield self._launch(code.sizing, [webgpu.OWN_ARGUMENTS], [corners, numbers[INSTANCES]])
        yield {
            "kind": "draw",
            "canvas": self._memories.number_of(canvas),
            "uniforms": self._uniforms(code.uniforms, numbers),
            "vertex": self._stage(code.vertex, arrays),
            "fragment": self._stage(code.fragment, arrays),
            "blend": code.blend,
            "depth": code.depth,
            "depths": depths and self._memories.number_of(depths),
            "indices": None if code.indices is None else self._memories.number_of(arrays[code.indices]),
            "counts": None if code.sizing else [corners, max(numbers[INSTANCES], 0)],
            "errors": self._errors_of(call, code.faults),
        }

    def _stage(self, module: webgpu.WgslModule, arrays: Sequence[Any]) -> Json:
        number_of = self._memories.number_of
        return {
            "shader": self.shaders.setdefault(module.text, len(self.shaders)),
            "bindings": [[number_of(at if at < 0 else arrays[at]), writes] for at, writes in module.bindings],
            "constants": memoryview(module.constants).cast("I").tolist(),
        }

    def _uniforms(self, format: str, numbers: Sequence[Any]) -> list[Any]:
        """Returns each word's bits, or where the player finds them. The compiler's own two words are 0."""
        made: list[Any] = []
        for code, number in zip(format.strip("<").replace("x", ""), (*numbers, 0, 0), strict=True):
            if struct.calcsize(f"<{code}") == 8:
                raise Declined("it takes a 64-bit number, and the device has no 64-bit numbers")
            if isinstance(number, Input):
                made.append({"input": self._graph.inputs.index(number)})
            elif isinstance(number, _OnDevice):
                made.append({"scalar": _word(number.address)})
            else:
                made.append(int.from_bytes(struct.pack(f"<{code}", number), "little"))
        return made

    def _errors_of(self, call: CallSite | None, faults: FaultLayout | None) -> int | None:
        if not (call and faults):
            return None
        described = {
            order: _error(call.name, call.sites[order]) | {"record": record._asdict()}
            for _, order, record in faults.records
        }
        self.errors.append({"words": faults.words, "sites": described})
        return len(self.errors) - 1

    def _command(self, step: CommandStep, arrays: Sequence[Any], registers: Sequence[Any]) -> Iterator[Json]:
        """A draw has a graph of its own, whose schedule's steps take the command's place."""
        node, held = self._graph.commands[step.command], {}
        drawing, numbers = node.action.run, list(node.numbers)
        assert isinstance(drawing, Drawing)
        for at, register in step.computed:
            numbers[at] = ir.Param("number", numbers[at].type)
            held[numbers[at]] = registers[register]
        if step.gate is not None:
            held[is_open := ir.Param("is_open", ir.BOOL)] = registers[step.gate]
            numbers[INSTANCES] = ir.select(is_open, numbers[INSTANCES], ir.ZERO)
        # The instances size the draw, so the device needs them even if they are an argument.
        computed = {
            at: each
            for at, each in enumerate(numbers)
            if isinstance(each, ir.Op) or (at == INSTANCES and isinstance(each, Input))
        }
        numbers = [x.value if isinstance(x, ir.Const) else held.get(x, x) for x in numbers]
        if computed:
            inputs, results = self._graph.inputs, [self._new_number() for _ in computed]
            function = ir.Function("draw_numbers", (), (*inputs, *held), [], tuple(computed.values()))
            code: Any = self._driver.compile(function, frozenset(held), ()).code(Known((), ()))
            yield self._launch(code, [], [*inputs, *held.values(), *results])
            for at, result in zip(computed, results, strict=True):
                numbers[at] = result
        known = host_numbers(numbers)
        pixels, number_of = arrays[0], self._memories.number_of
        if drawing is CLEARING and numbers[INSTANCES] == 1:
            self._cleared.add(pixels)
        if drawing is CLEARING and None not in known:
            targets = {"canvas": number_of(pixels), "depths": pixels.depths and number_of(pixels.depths)}
            if numbers[INSTANCES] > 0:
                yield {"kind": "clear", "levels": list(levels_of(*numbers[-4:])), **targets}
            return
        drawing = drawing.for_canvas(pixels)
        arrays = drawing.with_depths(arrays)
        on_device = [at for at, each in enumerate(numbers) if isinstance(each, _OnDevice)]
        _, schedule = compile_graph(drawing.graph, self._driver, self._options, known, on_device)
        if isinstance(schedule, str):
            raise Declined(schedule)
        yield from self._commands(schedule.steps, *_operands(schedule, arrays, numbers))


def _operands(schedule: Schedule, arrays: Sequence[Any], inputs: Sequence[Any]) -> tuple[Any, Any]:
    """Returns the two lists to which a schedule's steps refer."""
    numbers = [*inputs, *schedule.registers]
    own = (new_storage(evaluate(each.nbytes, numbers), each.itemsize) for each in schedule.temporaries)
    return [*arrays, *own], numbers


def _word(address: int) -> int:
    return webgpu.FAULT_WORDS + address


def _repeat(trips: int, flag: int | None, body: list[Json]) -> Json:
    return {"kind": "repeat", "trips": trips, "flag": None if flag is None else _word(flag), "body": body}


def _error(name: str, site: ir.Site) -> Json:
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
