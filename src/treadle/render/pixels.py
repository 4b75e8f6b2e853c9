"""A canvas's storage, and the painter that holds it on each GPU tier."""

from __future__ import annotations

from collections.abc import Sequence
from weakref import WeakValueDictionary

import numpy as np

from treadle.backends.base import Driver
from treadle.backends.painting import Painter
from treadle.runtime.storage import Storage

_painters: WeakValueDictionary[Driver, Painter] = WeakValueDictionary()


class Pixels(Storage):
    """RGBA bytes, top row first. On a GPU tier they belong to its painter, and not to its driver."""

    def __init__(self, width: int, height: int, tier: str | None) -> None:
        super().__init__(4 * width * height, 4 * width)
        self.width = width
        self.height = height
        self.tier = tier
        """Set by the first draw, if not before."""


def pixels_from(canvas: object, subject: str) -> Pixels:
    pixels = getattr(canvas, "_pixels", None)
    if not isinstance(pixels, Pixels):
        raise TypeError(
            f"{subject} must be a td.Canvas, not a value of type {type(canvas).__name__}; make one with "
            "td.Canvas(width, height)"
        )
    return pixels


def levels_of(colour: Sequence[float]) -> bytes:
    """As a draw would store it."""
    within = np.fmin(np.fmax(np.array(colour, np.float32), 0), 1)
    return np.rint(within * np.float32(255)).astype(np.uint8).tobytes()


def painter_for(driver: Driver) -> Painter:
    painter = _painters.get(driver)
    if painter is None:
        painter = _painters[driver] = _new_painter(driver)
    return painter


def _new_painter(driver: Driver) -> Painter:
    if driver.name == "webgpu":
        from treadle.backends.webgpu.driver import WebGpuDriver
        from treadle.backends.webgpu.painter import WebGpuPainter

        assert isinstance(driver, WebGpuDriver)
        return WebGpuPainter(driver)
    from treadle.backends.webgl2.driver import WebGl2Driver
    from treadle.backends.webgl2.painter import WebGl2Painter

    assert isinstance(driver, WebGl2Driver)
    return WebGl2Painter(driver)
