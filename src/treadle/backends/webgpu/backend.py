"""The WebGPU tier's entry in the registry."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from treadle.backends.backend import Backend

if TYPE_CHECKING:
    from treadle import ir
    from treadle.backends.base import Driver
    from treadle.compiler.analysis.known import Known
    from treadle.target import Limits


class WebGpuBackend(Backend):
    name = "webgpu"
    library = "wgpu"

    def open(self) -> Driver:
        from treadle.backends.webgpu.driver import WebGpuDriver, open_device

        return WebGpuDriver(open_device())

    def source(self, function: ir.Function, known: Known, driver: Any, limits: Limits) -> str:
        from treadle.backends.webgpu.source import webgpu_source

        return webgpu_source(function, known, driver, limits)

    def is_started(self) -> bool:
        return "wgpu.backends.wgpu_native" in sys.modules


WEBGPU = WebGpuBackend()
