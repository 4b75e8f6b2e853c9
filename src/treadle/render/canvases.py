"""`td.Canvas`: pixels that draws write, on the tier that first drew there."""

from __future__ import annotations

import io
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO

import numpy as np

from treadle.backends.base import Driver
from treadle.backends.registry import require_tier
from treadle.errors import TierError
from treadle.frontend import ParameterSpec
from treadle.graph.pipelines import VEC4
from treadle.render import windows
from treadle.render.drawings import CLEARING, operands_for, submit
from treadle.render.pixels import Pixels, levels_of
from treadle.runtime import deferral, host_arrays, queue
from treadle.runtime.arguments import Binding
from treadle.runtime.host_arrays import HostArray
from treadle.runtime.texture_copies import texture_of_image, texture_on
from treadle.runtime.textures import Texture
from treadle.runtime.tiers import driver_for

LONGEST_SIDE = 32768
_BLACK = (0.0, 0.0, 0.0, 1.0)
_COLOR = (ParameterSpec("color", VEC4),)


class Canvas:
    """A picture to draw on, with eight bits each of red, green, blue and alpha. It starts opaque black.

    `tier` chooses the tier that draws on it: "webgpu", "webgl2" or "cpu". By default the first draw chooses.
    A notebook shows a canvas as a picture, and `np.asarray(canvas)` reads it.
    """

    def __init__(self, width: int, height: int, tier: str | None = None) -> None:
        for name, side in (("width", width), ("height", height)):
            if isinstance(side, bool) or not isinstance(side, (int, np.integer)):
                raise TypeError(f"a canvas's {name} must be an integer, not {side!r}")
            if not 0 < side <= LONGEST_SIDE:
                raise ValueError(f"a canvas's {name} must be from 1 to {LONGEST_SIDE:,}, not {side}")
        self._pixels = Pixels(int(width), int(height), tier)
        if tier is not None:
            require_tier(tier)
            if isinstance(reason := driver_for(tier, self._pixels.settings()), str):
                raise TierError(
                    "draws on this canvas", {tier: reason}, "Choose another tier, or leave it out."
                )
        self._pixels.pattern = levels_of(*_BLACK)

    @staticmethod
    def window(width: int, height: int, tier: str | None = None, *, title: str = "Treadle") -> Window:
        """Opens a window, and gives a `Window`: a canvas that its `present()` shows on the screen.

        It needs the `window` extra. With no display it raises `RuntimeError`.
        """
        return Window(width, height, tier, title)

    @property
    def width(self) -> int:
        """The width in pixels."""
        return self._pixels.width

    @property
    def height(self) -> int:
        """The height in pixels."""
        return self._pixels.height

    @property
    def tier(self) -> str | None:
        """The name of the tier that draws on the canvas, or None if none was chosen and none has drawn."""
        return self._pixels.tier

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.width}, {self.height}, tier={self.tier!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        with queue.LOCK:
            return _holding, (self.read(), self.tier, self._pixels.drawn_depths())

    def clear(self, color: Any = _BLACK) -> None:
        """Sets every pixel to one colour, resets the depths, and removes the mark of a failed draw.

        `color` has red, green, blue and alpha, each from 0 to 1. Without the alpha it is opaque.
        """
        if isinstance(color, (Sequence, np.ndarray)) and np.shape(color) == (3,):
            color = (*color, 1.0)
        with queue.LOCK:
            submit(CLEARING, operands_for(self._pixels, Binding("clear()", _COLOR, [color])))

    def _blank(self) -> HostArray:
        deferral.refuse("reading a canvas")
        return np.empty((self.height, self.width, 4), np.uint8)

    def read(self) -> HostArray:
        """Waits, and gives the pixels as a new `uint8` array of the shape `(height, width, 4)`.

        Row 0 is the top row. If a draw has failed since the last `clear()`, this raises its error.
        """
        with queue.LOCK:
            self._pixels.read_into(host_arrays.bytes_of(out := self._blank()))
            queue.raise_marked(self._pixels.mark)
        return out

    def read_async(self) -> Any:
        """Starts a `read()` and gives an awaitable. The result has the pixels as of this call."""
        with queue.LOCK:
            pixels, out = self._pixels, self._blank()
            return queue.awaited(pixels.begin_read(), pixels.home, pixels.mark, out)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        if copy is False:
            raise ValueError("a Canvas cannot be seen from NumPy without a copy; leave `copy=False` out")
        return np.asarray(self.read(), dtype)

    def save(self, path: str | os.PathLike[str] | BinaryIO) -> None:
        """Waits, and writes the picture in the format of the path's ending. An open file gets a PNG."""
        from PIL import Image

        image = Image.fromarray(self.read())
        if not isinstance(path, (str, os.PathLike)):
            image.save(path, "PNG")
        elif Image.registered_extensions().get(os.path.splitext(path)[1].lower()) == "JPEG":
            image.convert("RGB").save(path)
        else:
            image.save(path)

    def _repr_png_(self) -> bytes:
        self.save(file := io.BytesIO())
        return file.getvalue()


class Window(Canvas):
    """A canvas on the screen, as `Canvas.window` opens it. The picture is stretched to fill the window."""

    __treadle_host_state__ = frozenset(["closed", "keys", "mouse"])
    """A program that reads one of these is recorded anew when it changes."""

    def __init__(self, width: int, height: int, tier: str | None, title: str) -> None:
        super().__init__(width, height, tier)
        self._surface = windows.open_window(self.width, self.height, title)
        self._input = windows.InputState(self._surface)
        self._show: Callable[[Canvas], None] | None = None
        self._close = weakref.finalize(self, self._surface.close)

    @property
    def closed(self) -> bool:
        """Whether the window has been closed, by its user or by `close()`."""
        return bool(self._surface.get_closed())

    @property
    def mouse(self) -> tuple[float, float]:
        """The pointer's `(x, y)` at the last `present()`, in the canvas's pixels, with row 0 on top."""
        (x, y), (across, down) = self._input.pointer, self._surface.get_logical_size()
        return x * self.width / max(across, 1), y * self.height / max(down, 1)

    @property
    def keys(self) -> frozenset[str]:
        """The set of keys and buttons held at the last `present()`, such as "a", "ArrowUp" and "Mouse1"."""
        return frozenset(self._input.held)

    def close(self) -> None:
        """Closes the window. Its canvas can still be drawn on and read."""
        self._close()

    def present(self) -> None:
        """Shows what has been drawn, and takes in the window's events. Call it once for each frame.

        It raises the error of a failed draw, and does nothing once the window is closed.
        """
        deferral.refuse("present()")
        if self.closed:
            return
        # rendercanvas offers this step only to its own event loops, and here the loop is the user's.
        self._surface._process_events()
        if self.closed:
            return
        with queue.LOCK:
            queue.raise_marked(self._pixels.mark)
            show = self._show = self._show or windows.presenter(self._surface, self._pixels)
        windows.draw_frame(self._surface, lambda: show(self))


def canvas_of(pixels: Pixels) -> Canvas:
    made = Canvas(pixels.width, pixels.height)
    made._pixels = pixels
    return made


def _holding(picture: HostArray, tier: str | None, depths: HostArray | None = None) -> Canvas:
    """Returns a canvas with this picture. Pickles name this function, so it cannot be renamed."""
    made = Canvas(picture.shape[1], picture.shape[0], tier)
    with queue.LOCK:
        made._pixels.write(host_arrays.bytes_of(picture))
        if depths is not None:
            made._pixels.require_depths().write(depths)
    return made


@texture_on.register
def _texture_of_canvas(canvas: Canvas, driver: Driver) -> Texture:
    deferral.refuse("rt.texture()")
    pixels = canvas._pixels
    with queue.LOCK:
        if driver.painter not in pixels.valid:
            return texture_on(canvas.read(), driver)
        return texture_of_image(pixels.valid[driver.painter], driver, pixels.mark)
