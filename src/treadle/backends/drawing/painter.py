"""`Painter`: what holds a canvas's pixels on a tier that draws with a GPU's own rasteriser."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from treadle.backends.base import Allocation, Driver


class Painter(Driver):
    """A driver whose allocations are RGBA textures, top row first. Their `itemsize` is that of a row.

    It is a driver of its own so that a canvas's storage is moved, filled and read as any other is.
    """

    def __init__(self, driver: Driver) -> None:
        self.name, self.description, self.is_software = driver.name, driver.description, driver.is_software
        self._owner = driver

    @property
    def loss(self) -> str | None:
        return self._owner.loss

    @property
    def for_depths(self) -> Painter:
        """The painter whose allocations are depth textures, which it reads and writes as f32."""
        raise NotImplementedError

    def presenter(self, window: Any) -> Callable[[Any], None] | None:
        """Returns a function that shows a picture in a rendercanvas window with no readback, or None."""
        return None

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError("a canvas's pixels can only be drawn on")

    compile = copy = _refuse
    load: Callable[..., Any] = _refuse

    def release(self, allocation: Allocation) -> None:
        """A picture is freed with its last reference, after the commands that use it."""
