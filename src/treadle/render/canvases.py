"""`td.Canvas`: pixels that draws write, on the tier that first drew there."""

from __future__ import annotations

import io
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from treadle.errors import TierError
from treadle.frontend import Parameter
from treadle.render.drawings import Clearing, operands_for, submit
from treadle.render.pixels import Pixels, levels_of
from treadle.render.recipes import VEC4
from treadle.runtime import deferral, host_arrays, queue
from treadle.runtime.arguments import Binding
from treadle.runtime.host_arrays import HostArray
from treadle.runtime.settings import TIERS, current
from treadle.runtime.tiers import driver_for

if TYPE_CHECKING:
    from treadle.render.windows import Window

LONGEST_SIDE = 32768
_BLACK = (0.0, 0.0, 0.0, 1.0)
_COLOR = (Parameter("color", VEC4),)


class Canvas:
    """RGBA pixels of eight bits, opaque black at first. `tier` chooses where it is drawn on."""

    def __init__(self, width: int, height: int, tier: str | None = None) -> None:
        for name, side in (("width", width), ("height", height)):
            if isinstance(side, bool) or not isinstance(side, (int, np.integer)):
                raise TypeError(f"a canvas's {name} must be an integer, not {side!r}")
            if not 0 < side <= LONGEST_SIDE:
                raise ValueError(f"a canvas's {name} must be from 1 to {LONGEST_SIDE:,}, not {side}")
        if tier is not None:
            if not isinstance(tier, str) or tier not in TIERS:
                raise ValueError(f"there is no tier called {tier!r}; the tiers are {', '.join(TIERS)}")
            if isinstance(reason := driver_for(tier, current()), str):
                raise TierError(
                    "draws on this canvas", {tier: reason}, "Choose another tier, or leave it out."
                )
        self._pixels = Pixels(int(width), int(height), tier)
        self._pixels.pattern = levels_of(_BLACK)

    @staticmethod
    def window(width: int, height: int, tier: str | None = None, *, title: str = "Treadle") -> Window:
        """A canvas that `present()` shows in a window. It needs the `window` extra."""
        from treadle.render.windows import Window

        return Window(width, height, tier, title)

    @property
    def width(self) -> int:
        return self._pixels.width

    @property
    def height(self) -> int:
        return self._pixels.height

    @property
    def tier(self) -> str | None:
        """None until the first draw, unless one was chosen."""
        return self._pixels.tier

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.width}, {self.height}, tier={self.tier!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _holding, (self.read(), self.tier)

    def clear(self, color: Any = _BLACK) -> None:
        """Sets every pixel, and removes the mark of a failed draw. Three components give an opaque colour."""
        if isinstance(color, (Sequence, np.ndarray)) and np.shape(color) == (3,):
            color = (*color, 1.0)
        with queue.LOCK:
            submit(Clearing(), operands_for(self._pixels, Binding("clear()", _COLOR, [color])))

    def _blank(self) -> HostArray:
        deferral.refuse("reading a canvas")
        return np.empty((self.height, self.width, 4), np.uint8)

    def read(self) -> HostArray:
        """Waits, and gives a fresh `(height, width, 4)` array of uint8. Raises the error of a failed draw."""
        with queue.LOCK:
            self._pixels.read_into(host_arrays.bytes_of(out := self._blank()))
            queue.raise_marked(self._pixels.mark)
        return out

    def read_async(self) -> Any:
        """As `read`, to be awaited. It takes its turn in the queue now, however late it is awaited."""
        with queue.LOCK:
            pixels, out = self._pixels, self._blank()
            return queue.awaited(pixels.begin_read(), pixels.home, pixels.mark, out)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        if copy is False:
            raise ValueError("a Canvas cannot be seen from NumPy without a copy; leave `copy=False` out")
        return np.asarray(self.read(), dtype)

    def save(self, path: str | os.PathLike[str] | BinaryIO) -> None:
        """In the format that the name's ending gives. An open file gets a PNG."""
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


def _holding(picture: HostArray, tier: str | None) -> Canvas:
    made = Canvas(picture.shape[1], picture.shape[0], tier)
    with queue.LOCK:
        made._pixels.write(host_arrays.bytes_of(picture))
    return made
