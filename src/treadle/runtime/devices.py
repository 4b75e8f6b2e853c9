"""`Runtime`: Treadle on a `wgpu` device that other code uses too."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

from treadle.backends.webgpu.backend import WEBGPU
from treadle.errors import Declined, TierError
from treadle.runtime import deferral, queue, tiers
from treadle.runtime.arguments import Composite
from treadle.runtime.residents import Resident, whole_storage_of
from treadle.runtime.settings import SharedDevice
from treadle.runtime.texture_copies import texture_of_image, texture_on
from treadle.runtime.textures import Texture

if TYPE_CHECKING:
    from treadle.backends.webgpu.driver import WebGpuDriver

_drivers: weakref.WeakValueDictionary[int, WebGpuDriver] = weakref.WeakValueDictionary()
"""One driver for each device, by its `id`, since two runtimes on it must keep their commands in order."""


class Runtime(SharedDevice):
    """Lets Treadle run on a `wgpu.GPUDevice` that your own code uses too.

    With no `device` it opens a new one, or raises `td.TierError` if it cannot. The device serves the WebGPU
    tier after `td.configure(runtime=rt)`, or inside `td.using(runtime=rt)`.
    """

    def __init__(self, device: Any = None) -> None:
        import wgpu

        from treadle.backends.webgpu.driver import WebGpuDriver, open_device

        if device is not None and not isinstance(device, wgpu.GPUDevice):
            raise TypeError(
                f"td.Runtime takes a wgpu.GPUDevice, not a {type(device).__name__}; get one from "
                "adapter.request_device_sync(), or pass nothing"
            )
        with queue.LOCK:
            try:
                if tiers.is_forked():
                    raise Declined(tiers.FORKED)
                device = device or open_device()
            except Declined as reason:
                raise TierError("a td.Runtime", {WEBGPU.name: str(reason)}) from None
            known = _drivers.get(id(device))
            self._driver = _drivers[id(device)] = known if known and not known.loss else WebGpuDriver(device)
            queue.enlist(self._driver)

    @property
    def device(self) -> Any:
        """The `wgpu.GPUDevice` on which the runtime's calls run."""
        return self._driver.device

    def __repr__(self) -> str:
        return f"<treadle Runtime on {self._driver.description}>"

    def buffer(self, resident: Resident) -> Any:
        """Submits the queued calls, and gives the Resident's own `wgpu.GPUBuffer`.

        The buffer stays the same until the Resident is destroyed or changes size. Later calls and reads see
        what your own submissions write to it. Call this again before each such submission, so that Treadle's
        earlier calls come first.
        """
        given = resident._elements if isinstance(resident, Composite) else resident
        if not isinstance(given, Resident):
            raise TypeError(
                f"buffer() takes a Resident, not a {type(resident).__name__}; make one with td.resident()"
            )
        deferral.refuse("rt.buffer()")
        driver = self._driver
        with queue.LOCK:
            storage = whole_storage_of(given, "`buffer()`")
            driver.stream.require_device()
            if storage.lent_on is None:
                storage.handle_on(driver)
                storage.allocations[driver] = driver.expose(storage.allocations[driver])
                storage.written_on(driver)
                storage.lent_on = driver
            elif storage.lent_on is not driver:
                lender = "another runtime" if storage.exposed is None else "td.share()"
                raise TypeError(f"{lender} has given out this Resident's memory, elsewhere; use td.copy()")
            queue.submit()
            return storage.allocations[driver].handle.buffer

    def texture(self, image: Any) -> Texture:
        """Copies an image, as it is now, into a `td.Texture` on this device.

        The image is a canvas, a `wgpu.GPUTexture` of this device, or an array or a Resident of `uint8` or
        floats with the shape `(height, width)` or `(height, width, 1 to 4)`. An image that is already on this
        device does not pass through the host.
        """
        import wgpu

        if isinstance(image, wgpu.GPUTexture):
            deferral.refuse("rt.texture()")
            return texture_of_image(image, self._driver)
        return texture_on(image, self._driver)
