"""The WebGPU tier's entry in the registry."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from treadle.backends.base import Backend

if TYPE_CHECKING:
    from treadle import ir
    from treadle.backends.base import Driver
    from treadle.compiler.analysis.known import Known
    from treadle.target import Limits


class WebGpuBackend(Backend):
    name = "webgpu"
    library = "wgpu"
    has_workgroups = True

    def open(self) -> Driver:
        from treadle.backends.webgpu.driver import WebGpuDriver, open_device

        return WebGpuDriver(open_device())

    def source(self, function: ir.Function, known: Known, driver: Any, limits: Limits) -> str:
        """Each dispatch's module follows a comment that starts with `// dispatch`."""
        from treadle.backends.webgpu.portable import PortableDriver

        driver = driver or PortableDriver(is_wide=True, storage_buffers=32)
        code = driver.compile(function, frozenset(), limits).code(known)
        texts = [each.module.text for each in code.dispatches()]
        return "\n".join(f"// dispatch {at} of {len(texts)}\n{text}" for at, text in enumerate(texts, 1))

    def is_started(self) -> bool:
        return "wgpu.backends.wgpu_native" in sys.modules


WEBGPU = WebGpuBackend()
