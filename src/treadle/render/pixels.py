"""`Pixels` and `Depths`: the storage of a canvas."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from treadle.backends.base import Bytes, Driver
from treadle.runtime.settings import Settings, current, settings_of
from treadle.runtime.storage import Storage

FARTHEST = np.float32(1).tobytes()


class _Image(Storage):
    """Four bytes a pixel, top row first. A tier that has a painter keeps them there, not among its arrays."""

    def __init__(self, width: int, height: int) -> None:
        super().__init__(4 * width * height, 4 * width)
        self.width, self.height = width, height

    def _keeper(self, driver: Driver) -> Driver:
        return driver.painter or driver

    def handle_for(self, driver: Driver, writes: bool, *, overwrites: bool = False) -> Any:
        return super().handle_for(self._keeper(driver), writes, overwrites=overwrites)

    def written_on(self, driver: Driver) -> None:
        super().written_on(self._keeper(driver))


class Depths(_Image):
    """For each pixel, the depth of the nearest fragment so far, as an f32."""

    def _keeper(self, driver: Driver) -> Driver:
        return driver.painter.for_depths if driver.painter else driver


class Pixels(_Image):
    """RGBA bytes."""

    def __init__(self, width: int, height: int, tier: str | None) -> None:
        super().__init__(width, height)
        self.tier = tier
        """The tier that draws on it. The first draw sets this, unless the user has chosen one."""
        self.depths: Depths | None = None
        """None until a draw tests them."""

    def require_depths(self) -> Depths:
        if self.depths is None:
            depths = Depths(self.width, self.height)
            depths.pattern = FARTHEST
            self.depths = depths
        return self.depths

    def drawn_depths(self) -> Bytes | None:
        """Reads the depths back. Returns None if all are the farthest."""
        if self.depths is None or self.depths.pattern == FARTHEST:
            return None
        self.depths.read_into(data := np.empty(self.nbytes, np.uint8))
        return None if (data.view(np.float32) == 1).all() else data

    def settings(self) -> Settings:
        """Draws ignore `prefer`. They go to the canvas's tier, or else down the default order."""
        settings = current()
        return settings_of(
            (self.tier,) if self.tier else None, settings.limits, settings.device, is_drawing=True
        )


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
