"""Compute pipelines. Every function on a device that has the same shader text shares one."""

from __future__ import annotations

import contextlib
import os
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import wgpu

from treadle.backends.webgpu.code import WgslModule
from treadle.backends.webgpu.routes import Route
from treadle.errors import Declined

_MOST_THREADS = 8


class ComputePipeline:
    def __init__(self, pipeline: Any, layout: Any) -> None:
        self.pipeline = pipeline
        self.layout = layout
        """The layout of its one bind group."""


class Pipelines:
    """A pipeline is kept for as long as some loaded code uses it."""

    def __init__(self, route: Route) -> None:
        self._route = route
        self._by_text: WeakValueDictionary[str, ComputePipeline] = WeakValueDictionary()

    def get(self, modules: Sequence[WgslModule]) -> list[ComputePipeline]:
        """Returns a pipeline for each module. Raises `Declined`."""
        found = {module.text: kept for module in modules if (kept := self._by_text.get(module.text))}
        missing = {module.text: module for module in modules if module.text not in found}
        self._build_side_by_side(deque(missing.values()), found)
        for text, module in missing.items():
            self._by_text[text] = found[text] = found.get(text) or self._build(module)
        return [found[module.text] for module in modules]

    def _build_side_by_side(self, waiting: deque[WgslModule], built: dict[str, ComputePipeline]) -> None:
        """The device's compiler does not hold the GIL. What fails here is built again, to raise its error."""

        def work() -> None:
            with contextlib.suppress(IndexError, Declined, wgpu.GPUError):
                while module := waiting.popleft():
                    built[module.text] = self._build(module)

        threads = []
        try:
            # Python starts no thread while it shuts down.
            with contextlib.suppress(RuntimeError):
                for _ in range(min(len(waiting) // 2, os.cpu_count() or 1, _MOST_THREADS) - 1):
                    (thread := threading.Thread(target=work)).start()
                    threads.append(thread)
            work()
        finally:
            waiting.clear()
            for thread in threads:
                thread.join()

    def _build(self, module: WgslModule) -> ComputePipeline:
        device = self._route.device
        kinds = [{"type": "uniform", "has_dynamic_offset": True}]
        kinds += ({"type": "storage" if each.writable else "read-only-storage"} for each in module.bindings)
        kinds += [{"type": "uniform"}] * bool(module.constants)
        entries = [
            {"binding": number, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": kind}
            for number, kind in enumerate(kinds)
        ]
        layout = device.create_bind_group_layout(entries=entries)
        try:
            pipeline = device.create_compute_pipeline(
                layout=device.create_pipeline_layout(bind_group_layouts=[layout]),
                compute={"module": self._route.shader_module(module.text), "entry_point": "main"},
            )
        except wgpu.GPUError as error:
            raise Declined(f"the device's shader compiler could not build it: {error}") from None
        return ComputePipeline(pipeline, layout)
