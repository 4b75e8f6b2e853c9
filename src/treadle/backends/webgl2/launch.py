"""Runs the draws of one call."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle import ir
from treadle.backends.base import Counters, Launch
from treadle.backends.webgl2.code import (
    COUNT_TEXTURE,
    SCALARS_TEXTURE,
    ArrayDraw,
    CheckDraw,
    FragmentCode,
    GlCode,
    SerialDraw,
    whole_fault,
)
from treadle.backends.webgl2.context import Context, GlProgram
from treadle.backends.webgl2.textures import NO_FAULTS, GlAllocation, Surface, Textures, Words
from treadle.symbolic import evaluate

_CHECKS_AT_ONCE = 1 << 22


def launch_of(context: Context, textures: Textures, code: GlCode) -> Launch:
    """Builds the code's programs, unless the context has them already. Raises `Declined`."""
    programs = context.call(lambda: [context.program(draw.shader.source) for draw in code.draws])
    addresses = range(code.first_result, code.first_result + len(code.results))
    pack = struct.Struct(code.uniforms).pack

    def run(*passed: Any) -> tuple[Any, ...]:
        uniforms = pack(0, 0, 0, *passed[code.arrays :], *addresses)
        call = _RunningCall(context, textures, code, passed)
        Counters.submissions += bool(programs)
        if not addresses:
            return (context.queue(lambda: call.run(programs, uniforms)[0]),)
        fault, found = context.call(lambda: call.run(programs, uniforms))
        Counters.readbacks += 1
        pairs = zip(found, code.results, strict=True)
        return fault, *(
            bool(word) if type is ir.BOOL else word.view(type.dtype).item() for word, type in pairs
        )

    return Launch(run, len(programs))


class _RunningCall:
    """One call on the context's thread. Each draw gives its fault or 0, and the first fault ends it."""

    def __init__(self, context: Context, textures: Textures, code: GlCode, passed: Sequence[Any]) -> None:
        self._context = context
        self._textures = textures
        self._code = code
        self._arrays: dict[int, GlAllocation] = dict(enumerate(passed[: code.arrays]))
        self._numbers = passed[code.arrays :]
        self._scalar_words = code.first_result + len(code.results)
        self._borrowed: list[Surface] = []

    def run(self, programs: list[GlProgram], uniforms: bytes) -> tuple[int, Any]:
        """Gives the fault, and a word for each result."""
        self._context.uniforms.write(uniforms)
        code, fault = self._code, 0
        for draw, program in zip(code.draws, programs, strict=True):
            if isinstance(draw, SerialDraw):
                fault = self._serial(draw, program)
            elif isinstance(draw, CheckDraw):
                fault = self._checks(draw, program)
            else:
                fault = self._array(draw, program)
            if fault:
                break
        found = np.zeros(len(code.results), np.uint32)
        if code.results and not fault:
            words = self._textures.read_words(self._surface(SCALARS_TEXTURE), self._scalar_words)
            found = words[code.first_result :]
        for surface in self._borrowed:
            self._textures.give(surface)
        return fault, found

    def _borrow(self, words: int) -> Surface:
        self._borrowed.append(self._textures.take(words))
        return self._borrowed[-1]

    def _surface(self, texture: int) -> Surface:
        if texture not in self._arrays:
            words = max(self._scalar_words, 1) if texture == SCALARS_TEXTURE else 1
            self._arrays[texture] = GlAllocation(self._borrow(words), 4 * words)
        return self._arrays[texture].surface

    def _shade(self, shader: FragmentCode, program: GlProgram, target: Surface) -> Words:
        """Covers the target with the shader's first output. Gives what each fragment reported."""
        textures = [self._surface(each).texture for each in shader.textures]
        if not shader.gives_fault:
            program.draw(target.framebuffer, textures)
            self._context.settle()
            return NO_FAULTS
        faults = self._borrow(target.words) if shader.gives_texel else target
        framebuffer = self._context.gl.framebuffer([each.texture for each in dict.fromkeys([target, faults])])
        return self._textures.reported(faults, lambda: program.draw(framebuffer, textures))

    def _fault(
        self, shader: FragmentCode, program: GlProgram, target: Surface, codes: Words, first: int = 0
    ) -> int:
        """Returns the fault of the first fragment with the greatest code, by repeating the draw."""
        place = int(codes.argmax())

        def ask(query: int) -> int:
            self._context.uniforms.write(struct.pack("<ii", first, query))
            return int(self._shade(shader, program, target)[place])

        return whole_fault(int(codes[place]), self._code.fault_words, ask)

    def _serial(self, draw: SerialDraw, program: GlProgram) -> int:
        journal = self._borrow(2 * sum(stop - start for _, start, stop in draw.sections))
        fault = self._fault(draw.shader, program, journal, self._shade(draw.shader, program, journal))
        for texture, start, stop in () if fault else draw.sections:
            self._textures.apply(journal, range(start, stop), self._surface(texture))
        return fault

    def _checks(self, draw: CheckDraw, program: GlProgram) -> int:
        if draw.iterations is None:
            iterations = int(self._textures.read_words(self._surface(COUNT_TEXTURE), 1)[0])
        else:
            iterations = evaluate(draw.iterations, self._numbers)
        faults, earliest = self._borrow(min(iterations, _CHECKS_AT_ONCE)), (NO_FAULTS, 0)
        for first in range(0, iterations, _CHECKS_AT_ONCE):
            self._context.uniforms.write(struct.pack("<i", first))
            codes = self._shade(draw.shader, program, faults)
            if codes is not NO_FAULTS and codes.max() > earliest[0].max():
                earliest = codes, first
        return self._fault(draw.shader, program, faults, *earliest)

    def _array(self, draw: ArrayDraw, program: GlProgram) -> int:
        """Draws an array's elements. That has no checks, so it can only report a loop that was cut short."""
        allocation = self._arrays[draw.texture]
        if draw.texture not in draw.shader.textures:
            return int(self._shade(draw.shader, program, allocation.surface).max())
        target = self._textures.take(allocation.surface.words)
        self._textures.copy(allocation.surface, target)
        fault = int(self._shade(draw.shader, program, target).max())
        self._textures.give(allocation.surface)
        allocation.surface = target
        return fault
