"""The WebGL2 tier's entry in the registry."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from treadle.backends.backend import Backend

if TYPE_CHECKING:
    from treadle import ir
    from treadle.backends.base import Driver, Known
    from treadle.backends.painting import Painter
    from treadle.target import Limits


class WebGl2Backend(Backend):
    name = "webgl2"
    library = "moderngl"

    def open(self) -> Driver:
        from treadle.backends.webgl2.driver import WebGl2Driver

        return WebGl2Driver()

    def source(self, function: ir.Function, known: Known, driver: Any, limits: Limits) -> str:
        from treadle.backends.webgl2.source import webgl2_source

        return webgl2_source(function, known, driver, limits)

    def painter(self, driver: Any) -> Painter:
        from treadle.backends.webgl2.painter import WebGl2Painter

        return WebGl2Painter(driver)


WEBGL2 = WebGl2Backend()
