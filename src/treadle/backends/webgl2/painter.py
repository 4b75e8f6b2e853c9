"""Canvases on WebGL2: RGBA8 textures, and the programs that draw on them."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import moderngl

from treadle import ir
from treadle.backends.base import Allocation, Bytes, Counters, Driver, Launch
from treadle.backends.drawing.painter import Painter
from treadle.backends.webgl2.code import FragmentCode, GlRenderCode, whole_fault
from treadle.backends.webgl2.context import Context
from treadle.backends.webgl2.textures import NO_FAULTS, GlAllocation, Surface, Texel, Textures, Words
from treadle.symbolic import evaluate

_BLENDS = {"alpha": (moderngl.ONE, moderngl.ONE_MINUS_SRC_ALPHA), "add": (moderngl.ONE, moderngl.ONE)}
"""The blend factors, for a fragment stage that has already multiplied its colour by its alpha."""


class WebGl2Painter(Painter):
    _holds: Texel = "colour"

    def __init__(self, driver: Driver, context: Context, textures: Textures) -> None:
        super().__init__(driver)
        self._context, self._textures = context, textures
        self._faults: WeakKeyDictionary[Surface, Surface] = WeakKeyDictionary()
        """For each picture, what the checks of its draws are drawn on."""
        self._with_depths: WeakKeyDictionary[Surface, Any] = WeakKeyDictionary()
        """For each depth texture, the framebuffer that has it beside its canvas's picture."""

    @functools.cached_property
    def for_depths(self) -> Painter:
        return _GlDepthPainter(self._owner, self._context, self._textures)

    def allocate(self, nbytes: int, itemsize: int, *, for_upload: bool = False) -> Allocation:
        size = itemsize // 4, nbytes // itemsize
        return GlAllocation(self._context.call(lambda: Surface(self._context, size, self._holds)), nbytes)

    def upload(self, picture: Any, data: Bytes) -> None:
        self._context.call(lambda: picture.surface.texture.write(data))

    def download(self, picture: Any, out: Bytes) -> None:
        self._owner.wait()
        self._context.call(lambda: picture.surface.framebuffer.read_into(out, components=4))

    def fill(self, picture: Any, pattern: bytes) -> None:
        self._context.call(lambda: picture.surface.framebuffer.clear(*(level / 255 for level in pattern)))

    def load(self, code: Any, numbers: Sequence[Any]) -> Launch:
        context, corners = self._context, evaluate(code.corners, numbers)
        pack = struct.Struct(code.uniforms).pack
        stages = filter(None, (code.colours, code.checks))
        programs = context.call(lambda: {each: context.program(each.source, code.vertex) for each in stages})

        def run(*passed: Any) -> tuple[int]:
            first = 1 + bool(code.depth)
            targets, arrays, numbers = passed[:first], passed[first:], passed[first + code.arrays :]

            def render(stage: FragmentCode, framebuffer: Any, query: int = 0, **uniforms: int) -> None:
                context.uniforms.write(pack(*numbers, query, 0))
                textures = [arrays[position].surface.texture for position in stage.textures]
                programs[stage].draw(
                    framebuffer, textures, moderngl.TRIANGLES, range(corners), numbers[0], **uniforms
                )
                context.settle()

            Counters.submissions += 1
            if not corners or numbers[0] <= 0:
                return (0,)
            return (context.call(lambda: self._draw(code, render, *(each.surface for each in targets))),)

        return Launch(run, len(programs))

    def _draw(
        self, code: GlRenderCode, render: Callable[..., None], picture: Surface, depths: Surface | None = None
    ) -> int:
        """Runs on the context's thread, and gives the fault."""
        gl, framebuffer = self._context.gl, picture.framebuffer
        gl.provoking_vertex = gl.FIRST_VERTEX_CONVENTION
        if depths:
            if depths not in self._with_depths:
                self._with_depths[depths] = gl.framebuffer([picture.texture], depths.texture)
            framebuffer, gl.depth_func = self._with_depths[depths], "<=" if code.depth == "test" else "1"
            gl.enable(moderngl.DEPTH_TEST)
        if code.blend:
            gl.enable(moderngl.BLEND)
            gl.blend_func = _BLENDS[code.blend]
        try:
            render(code.colours, framebuffer)
        finally:
            gl.disable(moderngl.BLEND | moderngl.DEPTH_TEST)
        if not code.checks:
            return 0
        faults = self._faults[picture] = self._faults.get(picture) or Surface(self._context, picture.size)

        def reported(least: int, query: int = 0) -> Words:
            """For each pixel, the word of its last fragment that reported `least` or more."""
            return self._textures.reported(
                faults, lambda: render(code.checks, faults.framebuffer, query, least=least)
            )

        fault = place = 0
        # A later triangle may hide the greatest code, so the checks run until they find none greater.
        while fault < ir.U32.highest and (codes := reported(fault + 1)) is not NO_FAULTS:
            place = int(codes.argmax())
            fault = int(codes[place])
        return whole_fault(fault, code.fault_words, lambda query: int(reported(0, query)[place]))


class _GlDepthPainter(WebGl2Painter):
    _holds = "depth"

    def download(self, picture: Any, out: Bytes) -> None:
        self._owner.wait()
        self._context.call(lambda: picture.surface.texture.read_into(out))

    def fill(self, picture: Any, pattern: bytes) -> None:
        self._context.call(lambda: picture.surface.framebuffer.clear(depth=struct.unpack("<f", pattern)[0]))
