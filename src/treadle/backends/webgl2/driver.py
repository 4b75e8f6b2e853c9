"""The WebGL2 driver: one context, its limits, and the transfers to and from it.

A call is queued for the context's thread. It waits only for a result, or to move an array.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from treadle import ir
from treadle.backends.base import Allocation, Bytes, Compilation, Driver, Launch
from treadle.backends.webgl2.code import GlRenderCode
from treadle.backends.webgl2.context import Context
from treadle.backends.webgl2.dialect import GLSL_ES
from treadle.backends.webgl2.launch import launch_of
from treadle.backends.webgl2.painter import WebGl2Painter
from treadle.backends.webgl2.textures import GlAllocation, Textures
from treadle.errors import Declined
from treadle.target import Limits


class WebGl2Driver(Driver):
    """The WebGL2 tier's driver. Making one raises `Declined` if the machine has no GL."""

    name = "webgl2"

    def __init__(self) -> None:
        self.context = Context(self)
        info = self.context.info
        self.description = f"{info['GL_RENDERER']} (OpenGL {info['GL_VERSION']})"
        self.is_software = self.context.is_software
        self.textures = self.context.call(lambda: Textures(self.context))
        self.target = GLSL_ES._replace(
            cuts_loops="llvmpipe" in info["GL_RENDERER"],
            storage_buffers=info["GL_MAX_TEXTURE_IMAGE_UNITS"],
            texture_side=min(info["GL_MAX_TEXTURE_SIZE"], *info["GL_MAX_VIEWPORT_DIMS"]),
            binding_bytes=min(4 * self.textures.most_words, ir.I32.highest),
        )

    def require_context(self) -> None:
        if self.loss:
            raise Declined(self.loss)

    def compile(self, function: ir.Function, on_device: frozenset[ir.Param], limits: Limits) -> Compilation:
        from treadle.backends.webgl2.compilation import GlCompilation

        return GlCompilation(function, self.target.lowered(limits), self.textures.row)

    def load(self, code: Any, numbers: Sequence[Any]) -> Launch:
        self.require_context()
        if isinstance(code, GlRenderCode):
            return self.painter.load(code, numbers)
        return launch_of(self.context, self.textures, code)

    def compile_draw(self, draw: Any) -> list[Any]:
        from treadle.backends.webgl2.drawing import compile_draw

        return compile_draw(draw, self.target.lowered(draw.limits), self.textures.row)

    @functools.cached_property
    def painter(self) -> WebGl2Painter:
        return WebGl2Painter(self, self.context, self.textures)

    def allocate(self, nbytes: int, itemsize: int, *, for_upload: bool = False) -> Allocation:
        return GlAllocation(self.context.call(lambda: self.textures.take(-(-nbytes // 4))), nbytes)

    def release(self, allocation: Allocation) -> None:
        # Waiting here would hold up a call that Ctrl-C has ended until its draws have.
        if not self.loss:
            self.context.thread.post(lambda: self.textures.give(allocation.handle.surface))

    def upload(self, allocation: Allocation, data: Bytes) -> None:
        self.context.call(lambda: self.textures.write(allocation.handle.surface, data))

    def download(self, allocation: Allocation, out: Bytes) -> None:
        self.context.call(lambda: self.textures.read(allocation.handle.surface, out))

    def copy(self, source: Allocation, target: Allocation) -> None:
        if source is not target:
            self.context.call(lambda: self.textures.copy(source.handle.surface, target.handle.surface))

    def fill(self, allocation: Allocation, pattern: bytes) -> None:
        self.context.call(lambda: self.textures.fill(allocation.handle.surface, pattern))

    def trim(self) -> None:
        self.context.call(self.textures.trim)

    def wait(self) -> None:
        self.context.call(self.context.finish)
