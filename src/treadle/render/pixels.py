"""`Pixels`: the storage of a canvas."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from treadle.backends.base import Driver
from treadle.runtime.settings import Settings, current, settings_of
from treadle.runtime.storage import Storage


class Pixels(Storage):
    """RGBA bytes, top row first. A tier that has a painter keeps them there, and not among its arrays."""

    def __init__(self, width: int, height: int, tier: str | None) -> None:
        super().__init__(4 * width * height, 4 * width)
        self.width, self.height = width, height
        self.tier = tier
        """The tier that draws on it. The first draw sets this, unless the user has chosen one."""

    def settings(self) -> Settings:
        """Draws ignore `prefer`. They go to the canvas's tier, or else down the default order."""
        settings = current()
        return settings_of(
            (self.tier,) if self.tier else None, settings.limits, settings.device, is_drawing=True
        )

    def handle_for(self, driver: Driver, writes: bool, *, overwrites: bool = False) -> Any:
        return super().handle_for(driver.painter or driver, writes, overwrites=overwrites)

    def written_on(self, driver: Driver) -> None:
        super().written_on(driver.painter or driver)


def pixels_of(canvas: object, subject: str = "a canvas") -> Pixels:
    pixels = getattr(canvas, "_pixels", None)
    if not isinstance(pixels, Pixels):
        raise TypeError(
            f"{subject} must be a td.Canvas, not a value of type {type(canvas).__name__}; make one with "
            "td.Canvas(width, height)"
        )
    return pixels


@functools.lru_cache(maxsize=64)
def levels_of(*colour: float) -> bytes:
    """Returns the bytes that a draw would store for a colour."""
    within = np.fmin(np.fmax(np.array(colour, np.float32), 0), 1)
    return np.rint(within * np.float32(255)).astype(np.uint8).tobytes()
