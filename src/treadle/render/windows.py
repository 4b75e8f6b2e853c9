"""The toolkit's side of `td.Canvas.window`: a window on the screen, driven by the user's own loop."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from treadle.backends.shaders.mesa import loading_drivers_locally
from treadle.render.pixels import Pixels
from treadle.runtime import queue
from treadle.runtime.tiers import first_driver

_EVENTS = ("pointer_move", "pointer_down", "pointer_up", "key_down", "key_up")


def open_window(width: int, height: int, title: str) -> Any:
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


class InputState:
    """What the user holds and points at. It is no part of the canvas, which the toolkit would keep alive."""

    def __init__(self, surface: Any) -> None:
        self.pointer = (0.0, 0.0)
        self.held: set[str] = set()
        surface.add_event_handler(self._note, *_EVENTS)

    def _note(self, event: dict[str, Any]) -> None:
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


def presenter(surface: Any, pixels: Pixels) -> Callable[[Any], None]:
    """Returns a function that shows a canvas, straight from its device if it can, or else through the host.

    A surface cannot change its way later, so a canvas with no tier yet goes by the one that it will get.
    """
    driver = first_driver(pixels.settings())
    if driver and (painter := driver.painter) and (show := painter.presenter(surface)):
        return lambda canvas: show(pixels.handle_on(painter))
    # rendercanvas shows a bitmap through a wgpu device of its own, and wgpu then tries OpenGL too.
    with loading_drivers_locally():
        bitmaps = surface.get_context("bitmap")
    return lambda canvas: bitmaps.set_bitmap(canvas.read())


def draw_frame(surface: Any, show: Callable[[], None]) -> None:
    """Has the toolkit call `show` now, and raises what that raises, where rendercanvas would only log it."""
    failures: list[BaseException] = []

    def frame() -> None:
        try:
            with queue.LOCK:
                show()
        except Exception as error:
            # rendercanvas raises this one itself, and it only means that the frame is skipped.
            failures.extend([] if type(error).__name__ == "DrawCancelled" else [error])
            raise

    surface.request_draw(frame)
    surface.force_draw()
    surface.request_draw(lambda: None)
    if failures:
        raise failures[0]
