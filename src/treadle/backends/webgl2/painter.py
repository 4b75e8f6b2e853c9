"""Canvases on WebGL2: RGBA8 textures, and the programs that draw on them."""

from __future__ import annotations

import functools
from typing import Any

import moderngl
import numpy as np

from treadle import ir
from treadle.backends.base import Allocation, Bytes, Counters, Launch
from treadle.backends.painting import Linked, Painter, Stages
from treadle.backends.shaders.interface import uniform_layout
from treadle.backends.webgl2.code import whole_fault
from treadle.backends.webgl2.context import Context, Program
from treadle.backends.webgl2.driver import WebGl2Driver
from treadle.backends.webgl2.emit.glsl_stages import LEAST, emit_checks, emit_fragment, emit_vertex
from treadle.backends.webgl2.passes.fragments import Fragment
from treadle.backends.webgl2.passes.queries import most_words
from treadle.backends.webgl2.textures import GlAllocation, Surface
from treadle.compiler.passes.drawing import gl_checks, gl_stage, uniforms_of
from treadle.errors import Declined
from treadle.target import Limits

_BLENDS = {"alpha": (moderngl.ONE, moderngl.ONE_MINUS_SRC_ALPHA), "add": (moderngl.ONE, moderngl.ONE)}
"""The fragment stage has multiplied its colour by its alpha."""


class Picture(Allocation):
    """It belongs on the context's thread."""

    def __init__(self, context: Context, width: int, height: int) -> None:
        self._context = context
        self.nbytes = 4 * width * height
        self.texture: Any = context.gl.texture((width, height), 4)
        context.check()
        self.framebuffer: Any = context.gl.framebuffer([self.texture])

    @property
    def handle(self) -> Picture:
        return self

    @functools.cached_property
    def faults(self) -> Surface:
        """The target of a draw's checks."""
        return Surface(self._context, self.texture.size)


def _picture(allocation: Allocation) -> Picture:
    assert isinstance(allocation, Picture)
    return allocation


class WebGl2Painter(Painter):
    takes_indices = False

    def __init__(self, driver: WebGl2Driver) -> None:
        super().__init__(driver)
        self.driver = driver
        self.target = driver.target
        self._context = driver.context
        info = driver.context.info
        self.longest_side = min(info["GL_MAX_TEXTURE_SIZE"], *info["GL_MAX_VIEWPORT_DIMS"])

    def link(self, stages: Stages, on_device: frozenset[int], limits: Limits) -> Linked:
        self.driver.require_context()
        return _Programs(self.driver, stages, limits)

    def allocate(self, nbytes: int, itemsize: int, *, for_upload: bool = False) -> Allocation:
        return self._context.call(lambda: Picture(self._context, itemsize // 4, nbytes // itemsize))

    def upload(self, allocation: Allocation, data: Bytes) -> None:
        self._context.call(lambda: _picture(allocation).texture.write(data))

    def download(self, allocation: Allocation, out: Bytes) -> None:
        self.driver.wait()
        self._context.call(lambda: _picture(allocation).framebuffer.read_into(out, components=4))

    def fill(self, allocation: Allocation, pattern: bytes) -> None:
        self._context.call(
            lambda: _picture(allocation).framebuffer.clear(*(level / 255 for level in pattern))
        )


class _Programs(Linked):
    """A fragment stage that can fail is drawn a second time, for its checks alone."""

    def __init__(self, driver: WebGl2Driver, stages: Stages, limits: Limits) -> None:
        self._driver = driver
        self._blend = stages.blend
        self._arrays = len(stages.vertex.buffers)
        self._uniforms = uniform_layout(uniforms_of(stages.vertex))
        if self._uniforms.size > (limit := driver.context.uniforms.size):
            raise Declined(f"its by-value arguments take over {limit:,} bytes; pass an Array instead")
        target, row = driver.target.lowered(limits), driver.textures.row
        vertex, fragment = gl_stage(stages.vertex, target), gl_stage(stages.fragment, target)
        checks = gl_checks(stages.fragment, target)
        first, vertex_source = len(vertex.textures), emit_vertex(vertex, row)

        def build(stage: Fragment, source: str) -> tuple[Program, list[int]]:
            """With the position of each texture unit's array."""
            units = [
                each.function.buffers.index(buffer)
                for each in (vertex, stage)
                for buffer in each.textures.values()
            ]
            if len(units) > target.storage_buffers:
                raise Declined(f"it reads {len(units)} arrays, and the limit is {target.storage_buffers}")
            return driver.context.call(lambda: driver.context.program(source, vertex_source)), units

        self._fault_words = most_words(stages.fragment)
        self._colours = build(fragment, emit_fragment(fragment, row, first))
        self._checks = build(checks, emit_checks(checks, row, first)) if checks else None

    def prepare(self, corners: int) -> Launch:
        def run(picture: Picture, *passed: Any) -> tuple[int]:
            Counters.submissions += 1
            storages, numbers = passed[: self._arrays], passed[self._arrays :]
            if not corners or numbers[0] <= 0:
                return (0,)
            return (self._driver.context.call(lambda: self._draw(corners, picture, storages, numbers)),)

        return Launch(run, 1 + bool(self._checks))

    def _draw(
        self, corners: int, picture: Picture, storages: tuple[GlAllocation, ...], numbers: tuple[Any, ...]
    ) -> int:
        driver, gl = self._driver, self._driver.context.gl
        driver.context.uniforms.write(self._uniforms.pack(*numbers, 0, 0))

        def render(program: Program, units: list[int], framebuffer: Any) -> None:
            for unit, position in enumerate(units):
                storages[position].surface.texture.use(unit)
            framebuffer.use()
            program.triangles(corners, numbers[0])
            if driver.is_software:
                # Otherwise the next command may wait for this one while it holds the GIL.
                driver.context.finish()

        if self._blend:
            gl.enable(moderngl.BLEND)
            gl.blend_func = _BLENDS[self._blend]
        try:
            render(*self._colours, picture.framebuffer)
        finally:
            gl.disable(moderngl.BLEND)
        if not (checks := self._checks):
            return 0

        def reported(least: int, query: int = 0) -> np.ndarray[Any, Any] | None:
            """For each pixel, what its last fragment that reported anything did. None if none did."""
            if query:
                driver.context.uniforms.write(self._uniforms.pack(*numbers, query, 0))
            checks[0].uniforms[LEAST].value = least
            driver.textures.fill(picture.faults, bytes(4))
            with driver.context.survivors:
                render(*checks, picture.faults.framebuffer)
            driver.context.finish()
            return (
                np.frombuffer(picture.faults.texture.read(), np.uint32)
                if driver.context.survivors.samples
                else None
            )

        code = place = 0
        # A later triangle may hide the greatest code, so the checks run until they find none greater.
        while code < ir.U32.highest and (codes := reported(code + 1)) is not None:
            place = int(codes.argmax())
            code = int(codes[place])

        def ask(query: int) -> int:
            words = reported(0, query)
            assert words is not None
            return int(words[place])

        return whole_fault(code, self._fault_words, ask)
