"""The WebGL2 tier's entry in the registry."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from treadle.backends.base import Backend

if TYPE_CHECKING:
    from treadle import ir
    from treadle.backends.base import Driver
    from treadle.compiler.analysis.known import Known
    from treadle.target import Limits


class WebGl2Backend(Backend):
    name = "webgl2"
    library = "moderngl"

    def open(self) -> Driver:
        from treadle.backends.webgl2.driver import WebGl2Driver

        return WebGl2Driver()

    def source(self, function: ir.Function, known: Known, driver: Any, limits: Limits) -> str:
        """Returns one fragment shader for each draw, each starting with its `#version` line."""
        from treadle.backends.webgl2.compilation import GlCompilation
        from treadle.backends.webgl2.dialect import GLSL_ES, MOST_ROW

        target, row = (driver.target, driver.textures.row) if driver else (GLSL_ES, MOST_ROW)
        code = GlCompilation(function, target.lowered(limits), row).code(known)
        return "\n".join(draw.shader.source for draw in code.draws)


WEBGL2 = WebGl2Backend()
