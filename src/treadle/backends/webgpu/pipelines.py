"""Builds pipelines. All the functions on a device that have the same compute shader share one."""

from __future__ import annotations

import contextlib
import os
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

import wgpu

from treadle.backends.webgpu.code import WgslModule
from treadle.backends.webgpu.routes import Route
from treadle.errors import Declined

_MOST_THREADS = 8


class GpuPipeline:
    """`modules` are by stage: compute, or else vertex and fragment. Raises `Declined`.

    `options` are further parts of the pipeline's descriptor, or of a stage's.
    """

    def __init__(self, route: Route, modules: Mapping[str, WgslModule], **options: Any) -> None:
        device = route.device
        kinds = [(" | ".join(modules), {"type": "uniform", "has_dynamic_offset": True})]
        for stage, module in modules.items():
            types = ["storage" if each.writable else "read-only-storage" for each in module.bindings]
            kinds += ((stage, {"type": type}) for type in types + ["uniform"] * bool(module.constants))
        entries = [
            {"binding": at, "visibility": x.upper(), "buffer": kind} for at, (x, kind) in enumerate(kinds)
        ]
        create = device.create_compute_pipeline if "compute" in modules else device.create_render_pipeline
        try:
            self.layout = device.create_bind_group_layout(entries=entries)
            stages = {
                stage: {
                    "module": route.shader_module(x.text),
                    "entry_point": "main",
                    **options.get(stage, {}),
                }
                for stage, x in modules.items()
            }
            self.pipeline = create(
                layout=device.create_pipeline_layout(bind_group_layouts=[self.layout]), **options | stages
            )
        except wgpu.GPUError as error:
            raise Declined(f"the device's shader compiler could not build it: {error}") from None


class Pipelines:
    """A pipeline is kept for as long as some loaded code uses it."""

    def __init__(self, route: Route) -> None:
        self._route = route
        self._by_text: WeakValueDictionary[str, GpuPipeline] = WeakValueDictionary()

    def get(self, modules: Sequence[WgslModule]) -> list[GpuPipeline]:
        """Returns a pipeline for each module. Raises `Declined`."""
        found = {module.text: kept for module in modules if (kept := self._by_text.get(module.text))}
        missing = {module.text: module for module in modules if module.text not in found}
        self._build_side_by_side(deque(missing.values()), found)
        for text, module in missing.items():
            self._by_text[text] = found[text] = found.get(text) or self._build(module)
        return [found[module.text] for module in modules]

    def _build_side_by_side(self, waiting: deque[WgslModule], built: dict[str, GpuPipeline]) -> None:
        """The device's compiler does not hold the GIL. What fails here is built again, to raise its error."""

        def work() -> None:
            with contextlib.suppress(IndexError, Declined):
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

    def _build(self, module: WgslModule) -> GpuPipeline:
        return GpuPipeline(self._route, {"compute": module})
