"""`td.Canvas.window`: a canvas on the screen, driven by the user's own loop."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable
from typing import Any

from treadle.backends.shaders.mesa import loading_drivers_locally
from treadle.render.canvases import Canvas
from treadle.render.pixels import Pixels, painter_for
from treadle.runtime import deferral, queue
from treadle.runtime.settings import current, settings_of
from treadle.runtime.tiers import first_driver

_EVENTS = ("pointer_move", "pointer_down", "pointer_up", "key_down", "key_up")


def _open(width: int, height: int, title: str) -> Any:
    try:
        from rendercanvas.auto import RenderCanvas
    except ImportError as error:
        raise ImportError(f'windows need pip install "treadle[window]" ({error})') from None
    try:
        with warnings.catch_warnings():
            # GLFW only warns of a missing display, and then crashes on the window that it did not make.
            warnings.filterwarnings("error", module="glfw")
            return RenderCanvas(size=(width, height), title=title, update_mode="manual")
    except Exception as error:
        raise RuntimeError(
            f"no window can be opened ({error}); run it on a display, or draw on a td.Canvas and save() that"
        ) from None


class _Input:
    """Apart from the window's canvas, so that the toolkit's hold on the handler does not keep that alive."""

    def __init__(self) -> None:
        self.pointer = (0.0, 0.0)
        self.held: set[str] = set()

    def note(self, event: dict[str, Any]) -> None:
        device, _, action = event["event_type"].partition("_")
        if device == "pointer":
            self.pointer = (event["x"], event["y"])
        name = f"Mouse{event['button']}" if device == "pointer" else event["key"]
        # Shift may change between a letter's press and its release.
        name = name.lower() if len(name) == 1 else name
        if action == "down":
            self.held.add(name)
        elif action == "up":
            self.held.discard(name)


class Window(Canvas):
    """The picture is stretched over the window, whatever size the user gives that."""

    _host_state = frozenset(["closed", "keys", "mouse"])
    """A program that reads one of these is recorded anew when it changes."""

    def __init__(self, width: int, height: int, tier: str | None, title: str) -> None:
        super().__init__(width, height, tier)
        self._surface = _open(self.width, self.height, title)
        self._input = _Input()
        self._surface.add_event_handler(self._input.note, *_EVENTS)
        self._show: Callable[[Canvas], None] | None = None
        self._close = weakref.finalize(self, self._surface.close)

    @property
    def closed(self) -> bool:
        return bool(self._surface.get_closed())

    @property
    def mouse(self) -> tuple[float, float]:
        """Where the pointer was at the last `present()`, in the canvas's pixels, with row 0 on top."""
        (x, y), (across, down) = self._input.pointer, self._surface.get_logical_size()
        return x * self.width / max(across, 1), y * self.height / max(down, 1)

    @property
    def keys(self) -> frozenset[str]:
        """Those held at the last `present()`, such as "a", "Escape", "ArrowUp" and the button "Mouse1"."""
        return frozenset(self._input.held)

    def close(self) -> None:
        """The canvas can still be drawn on and read."""
        self._close()

    def present(self) -> None:
        """Shows what has been drawn, and takes in the window's events. Raises the error of a failed draw."""
        deferral.refuse("present()")
        if self.closed:
            return
        # rendercanvas offers this step only to its own event loops, and here the loop is the user's.
        self._surface._process_events()
        if self.closed:
            return
        with queue.LOCK:
            queue.raise_marked(self._pixels.mark)
            show = self._show = self._show or _presenter(self._surface, self._pixels)
        failures: list[BaseException] = []

        def frame() -> None:
            try:
                with queue.LOCK:
                    show(self)
            except Exception as error:
                # rendercanvas would only log it, and has one of its own that means to skip the frame.
                failures.extend([] if type(error).__name__ == "DrawCancelled" else [error])
                raise

        self._surface.request_draw(frame)
        self._surface.force_draw()
        self._surface.request_draw(lambda: None)
        if failures:
            raise failures[0]


def _presenter(surface: Any, pixels: Pixels) -> Callable[[Canvas], None]:
    """From the device itself, if the canvas is or will be WebGPU's. A surface cannot change its way later."""
    settings = current()
    order = settings_of((pixels.tier,) if pixels.tier else None, settings.limits, settings.device)
    driver = first_driver(order)
    if driver is None or driver.name != "webgpu":
        # rendercanvas shows a bitmap through a wgpu device of its own, and wgpu then tries OpenGL too.
        with loading_drivers_locally():
            bitmaps = surface.get_context("bitmap")
        return lambda canvas: bitmaps.set_bitmap(canvas.read())
    from treadle.backends.webgpu.painter import WebGpuPainter
    from treadle.backends.webgpu.screens import Screen

    painter = painter_for(driver)
    assert isinstance(painter, WebGpuPainter)
    screen = Screen(painter, surface.get_context("wgpu"))
    return lambda canvas: screen.show(canvas._pixels.handle_on(screen.painter))
