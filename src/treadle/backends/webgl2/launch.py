"""The programs of one function, and the draws of one call."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle import ir
from treadle.backends.base import Counters, Executable, Known, Launch
from treadle.backends.gpu import memory
from treadle.backends.shaders.addressing import ARGUMENTS
from treadle.backends.shaders.interface import uniform_layout
from treadle.backends.webgl2.context import Program
from treadle.backends.webgl2.emit.glsl import emit_glsl
from treadle.backends.webgl2.passes.draws import ArrayDraw, CheckDraw, Draw, Lowering, SerialDraw
from treadle.backends.webgl2.passes.fragments import TEXEL, Fragment
from treadle.backends.webgl2.passes.queries import most_words, whole_fault
from treadle.backends.webgl2.textures import GlAllocation, Surface
from treadle.errors import Declined
from treadle.target import Target

if TYPE_CHECKING:
    from treadle.backends.webgl2.driver import WebGl2Driver

_CHECKS_AT_ONCE = 1 << 22
_Words = np.ndarray[Any, np.dtype[np.uint32]]
_NO_WORDS: _Words = np.zeros(1, np.uint32)


class GlExecutable(Executable):
    def __init__(self, driver: WebGl2Driver, function: ir.Function, target: Target) -> None:
        self._driver = driver
        self._function = function
        self._target = target
        self._lowering = Lowering(function, target)
        self._uniforms = uniform_layout(self._lowering.params)
        if self._uniforms.size > driver.uniforms.size:
            limit = driver.uniforms.size
            raise Declined(f"its by-value arguments take over {limit:,} bytes; pass an Array instead")
        self._fault_words = most_words(function)
        self._programs: dict[ir.Function, Program] = {}

    def prepare(self, known: Known, sizes: Sequence[int]) -> Launch:
        self._driver.require_context()
        for buffer, nbytes in zip(self._function.buffers, sizes, strict=True):
            if nbytes > (limit := self._target.binding_bytes):
                raise Declined(
                    f"`{buffer.name}` takes {nbytes:,} bytes, and a texture holds at most {limit:,}"
                )
        steps = [(draw, self._program(draw.fragment)) for draw in self._lowering.draws(known)]
        return Launch(lambda *passed: self._run(steps, passed), len(steps))

    def _program(self, fragment: Fragment) -> Program:
        if fragment.function not in self._programs:
            context, source = self._driver.context, emit_glsl(fragment, self._driver.textures.row)
            self._programs[fragment.function] = context.call(lambda: context.program(source))
        return self._programs[fragment.function]

    def _run(self, steps: list[tuple[Draw, Program]], passed: tuple[Any, ...]) -> tuple[Any, ...]:
        buffers, results = self._function.buffers, self._function.results
        addresses = range(self._lowering.first_result, self._lowering.first_result + len(results))
        uniforms = self._uniforms.pack(0, 0, 0, *passed[len(buffers) :], *addresses)
        call = _Call(self._driver, dict(zip(buffers, passed, strict=False)), addresses, self._fault_words)
        Counters.submissions += bool(steps)
        if not results:
            return (self._driver.context.queue(lambda: call.run(steps, uniforms)[0]),)
        fault, found = self._driver.context.call(lambda: call.run(steps, uniforms))
        Counters.readbacks += 1
        numbers = (
            bool(word) if result.type is ir.BOOL else word.view(result.type.dtype).item()
            for word, result in zip(found, results, strict=True)
        )
        return fault, *numbers


class _Call:
    """Each draw gives its fault, or 0. The first that fails ends the call."""

    def __init__(
        self, driver: WebGl2Driver, storages: dict[ir.Buffer, GlAllocation], results: range, fault_words: int
    ) -> None:
        self._fault_words = fault_words
        self._driver = driver
        self._textures = driver.textures
        self._storages = storages
        self._results = results
        self._borrowed: list[Surface] = []

    def run(self, steps: list[tuple[Draw, Program]], uniforms: bytes) -> tuple[int, Any]:
        """The fault, and a word for each result."""
        self._driver.uniforms.write(uniforms)
        fault = 0
        for draw, program in steps:
            if isinstance(draw, SerialDraw):
                fault = self._serial(draw, program)
            elif isinstance(draw, CheckDraw):
                fault = self._checks(draw, program)
            else:
                fault = self._array(draw, program)
            if fault:
                break
        found = np.zeros(len(self._results), np.uint32)
        if self._results and not fault:
            words = self._textures.read_words(self._surface(memory.SCALARS), self._results.stop)
            found = words[self._results.start :]
        for surface in self._borrowed:
            self._textures.give(surface)
        return fault, found

    def _borrow(self, words: int) -> Surface:
        self._borrowed.append(self._textures.take(words))
        return self._borrowed[-1]

    def _surface(self, buffer: ir.Buffer) -> Surface:
        if buffer not in self._storages:
            words = max(self._results.stop, 1) if buffer is memory.SCALARS else 1
            self._storages[buffer] = GlAllocation(self._borrow(words), 4 * words)
        return self._storages[buffer].surface

    def _cover(self, fragment: Fragment, program: Program, framebuffer: Any) -> None:
        # Making a texture binds it, so all are made before any is bound.
        for unit, surface in enumerate(list(map(self._surface, fragment.textures.values()))):
            surface.texture.use(unit)
        framebuffer.use()
        program.cover()
        if self._driver.is_software:
            # Otherwise the next command may wait for this one while it holds the GIL.
            self._driver.context.finish()

    def _shade(self, fragment: Fragment, program: Program, target: Surface) -> _Words:
        """Covers the target with the fragment's first output. Gives what each fragment reported."""
        if memory.FAULTS not in fragment.outputs:
            self._cover(fragment, program, target.framebuffer)
            return _NO_WORDS
        faults = self._borrow(target.words) if TEXEL in fragment.outputs else target
        self._textures.fill(faults, bytes(4))
        framebuffer = self._driver.context.gl.framebuffer(
            [each.texture for each in dict.fromkeys([target, faults])]
        )
        with (survivors := self._driver.survivors):
            self._cover(fragment, program, framebuffer)
        self._driver.context.finish()
        # Where every fragment was discarded none has a fault, so a sound check reads no texture.
        return self._textures.read_words(faults, faults.words) if survivors.samples else _NO_WORDS

    def _fault(
        self, fragment: Fragment, program: Program, target: Surface, codes: _Words, first: int = 0
    ) -> int:
        """That of the first fragment with the greatest of the codes, for which the draw is repeated."""
        place = int(codes.argmax())

        def ask(query: int) -> int:
            self._driver.uniforms.write(struct.pack("<ii", first, query))
            return int(self._shade(fragment, program, target)[place])

        return whole_fault(int(codes[place]), self._fault_words, ask)

    def _serial(self, draw: SerialDraw, program: Program) -> int:
        journal = self._borrow(2 * sum(len(section.entries) for section in draw.sections))
        fault = self._fault(draw.fragment, program, journal, self._shade(draw.fragment, program, journal))
        for buffer, entries in () if fault else draw.sections:
            self._textures.apply(journal, entries, self._surface(buffer))
        return fault

    def _checks(self, draw: CheckDraw, program: Program) -> int:
        iterations = draw.iterations
        if iterations is None:
            iterations = int(self._textures.read_words(self._surface(ARGUMENTS), 1)[0])
        faults, earliest = self._borrow(min(iterations, _CHECKS_AT_ONCE)), (_NO_WORDS, 0)
        for first in range(0, iterations, _CHECKS_AT_ONCE):
            self._driver.uniforms.write(struct.pack("<i", first))
            codes = self._shade(draw.fragment, program, faults)
            if codes is not _NO_WORDS and codes.max() > earliest[0].max():
                earliest = codes, first
        return self._fault(draw.fragment, program, faults, *earliest)

    def _array(self, draw: ArrayDraw, program: Program) -> int:
        """It has no checks, so it can only report a loop that was cut short."""
        allocation = self._storages[draw.array]
        if draw.array not in draw.fragment.textures.values():
            return int(self._shade(draw.fragment, program, allocation.surface).max())
        target = self._textures.take(allocation.surface.words)
        self._textures.copy(allocation.surface, target)
        fault = int(self._shade(draw.fragment, program, target).max())
        self._textures.give(allocation.surface)
        allocation.surface = target
        return fault
