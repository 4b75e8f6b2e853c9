"""Canvases on WebGL2: RGBA8 textures, and the programs that draw on them."""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import moderngl
import numpy as np

from treadle import ir
from treadle.backends.base import Allocation, Bytes, Counters, Launch
from treadle.backends.drawing.painter import Painter
from treadle.backends.webgl2.code import GlRenderCode, whole_fault
from treadle.backends.webgl2.context import Context
from treadle.backends.webgl2.dialect import LEAST
from treadle.backends.webgl2.textures import GlAllocation, Surface
from treadle.symbolic import evaluate

if TYPE_CHECKING:
    from treadle.backends.webgl2.driver import WebGl2Driver

_BLENDS = {"alpha": (moderngl.ONE, moderngl.ONE_MINUS_SRC_ALPHA), "add": (moderngl.ONE, moderngl.ONE)}
"""The fragment stage has multiplied its colour by its alpha."""


class GlPicture(Allocation):
    """It may be used only on the context's thread."""

    def __init__(self, context: Context, width: int, height: int) -> None:
        self._context = context
        self.nbytes = 4 * width * height
        self.texture: Any = context.gl.texture((width, height), 4)
        context.check()
        self.framebuffer: Any = context.gl.framebuffer([self.texture])

    @property
    def handle(self) -> GlPicture:
        return self

    @functools.cached_property
    def faults(self) -> Surface:
        """What a draw's checks are drawn on."""
        return Surface(self._context, self.texture.size)


class WebGl2Painter(Painter):
    def __init__(self, driver: WebGl2Driver) -> None:
        super().__init__(driver)
        self._driver, self._context = driver, driver.context

    def load(self, code: Any, numbers: Sequence[Any]) -> Launch:
        corners = evaluate(code.corners, numbers)
        loaded = self._context.call(lambda: _LoadedGlDraw(self._driver, code, corners))

        def run(picture: GlPicture, *passed: Any) -> tuple[int]:
            Counters.submissions += 1
            arrays, numbers = passed[: code.arrays], passed[code.arrays :]
            if not corners or numbers[0] <= 0:
                return (0,)
            return (self._context.call(lambda: loaded.draw(picture, arrays, numbers)),)

        return Launch(run, 1 + bool(code.checks))

    def allocate(self, nbytes: int, itemsize: int, *, for_upload: bool = False) -> Allocation:
        return self._context.call(lambda: GlPicture(self._context, itemsize // 4, nbytes // itemsize))

    def upload(self, picture: Any, data: Bytes) -> None:
        self._context.call(lambda: picture.texture.write(data))

    def download(self, picture: Any, out: Bytes) -> None:
        self._driver.wait()
        self._context.call(lambda: picture.framebuffer.read_into(out, components=4))

    def fill(self, picture: Any, pattern: bytes) -> None:
        self._context.call(lambda: picture.framebuffer.clear(*(level / 255 for level in pattern)))


class _LoadedGlDraw:
    """It may be used only on the context's thread. Raises `Declined`."""

    def __init__(self, driver: WebGl2Driver, code: GlRenderCode, corners: int) -> None:
        self._driver, self._code, self._corners = driver, code, corners
        self._uniforms = struct.Struct(code.uniforms)
        self._colours = driver.context.program(code.colours.source, code.vertex), code.colours.textures
        self._checks = code.checks and (
            driver.context.program(code.checks.source, code.vertex),
            code.checks.textures,
        )

    def draw(self, picture: GlPicture, arrays: Sequence[GlAllocation], numbers: Sequence[Any]) -> int:
        """Gives the fault."""
        context, code = self._driver.context, self._code

        def render(stage: Any, framebuffer: Any, query: int = 0) -> None:
            program, textures = stage
            context.uniforms.write(self._uniforms.pack(*numbers, query, 0))
            for unit, position in enumerate(textures):
                arrays[position].surface.texture.use(unit)
            framebuffer.use()
            program.triangles(self._corners, numbers[0])
            if context.is_software:
                # Otherwise the next command may wait for this one while it holds the GIL.
                context.finish()

        if code.blend:
            context.gl.enable(moderngl.BLEND)
            context.gl.blend_func = _BLENDS[code.blend]
        try:
            render(self._colours, picture.framebuffer)
        finally:
            context.gl.disable(moderngl.BLEND)
        if not (checks := self._checks):
            return 0

        def reported(least: int, query: int = 0) -> Any:
            """For each pixel, the word of its last fragment that reported anything. None if none did."""
            checks[0].uniforms[LEAST].value = least
            self._driver.textures.fill(picture.faults, bytes(4))
            with context.survivors:
                render(checks, picture.faults.framebuffer, query)
            context.finish()
            return (
                np.frombuffer(picture.faults.texture.read(), np.uint32) if context.survivors.samples else None
            )

        fault = place = 0
        # A later triangle may hide the greatest code, so the checks run until they find none greater.
        while fault < ir.U32.highest and (faults := reported(fault + 1)) is not None:
            place = int(faults.argmax())
            fault = int(faults[place])
        return whole_fault(fault, code.fault_words, lambda query: int(reported(0, query)[place]))
