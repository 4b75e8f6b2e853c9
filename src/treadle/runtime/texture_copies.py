"""Copies an image to a `Texture`, by the shortest way from where the image is."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from treadle.backends.base import Driver
from treadle.lang import textures
from treadle.runtime import deferral, host_arrays, queue
from treadle.runtime.kernels import Kernel
from treadle.runtime.residents import Resident
from treadle.runtime.settings import overriding, pinned_to
from treadle.runtime.textures import Texture, blank_texture, channels_of, texels_of


@functools.singledispatch
def texture_on(image: Any, driver: Driver) -> Texture:
    """Returns a copy of an image, as it is now, on a runtime's device."""
    texels = np.ascontiguousarray(texels_of(image))
    with queue.LOCK:
        made, storage = blank_texture(texels.shape, texels.dtype)
        storage.write(host_arrays.bytes_of(texels))
        storage.handle_on(driver)
    return made


@texture_on.register
def _texture_of_resident(image: Resident, driver: Driver) -> Texture:
    deferral.refuse("rt.texture()")
    with queue.LOCK:
        if driver not in image._strided().memory.valid:
            return texture_on(image.read(), driver)
        channels = channels_of(image)
        is_bytes = image.dtype == np.uint8
        made, _ = blank_texture(
            (*image.shape[:2], *[4] * (channels > 1 and not is_bytes)),
            np.dtype(np.uint32 if is_bytes else np.float32),
        )
        with overriding({"prefer": pinned_to(driver).prefer, "device": driver}):
            _convert(image, made._texels)
    return made


_convert = Kernel(textures.convert, "exact", {})


def texture_of_image(image: Any, driver: Any, mark: queue.Mark | None = None) -> Texture:
    """Copies a `GPUTexture` or a canvas's picture, on the device that has it."""
    from treadle.backends.webgpu.texels import TexelSource

    with queue.LOCK:
        source = TexelSource(driver, image)
        made, storage = blank_texture(source.shape, source.dtype)
        source.copy_to(storage.handle_on(driver))
        storage.mark = mark
    return made
