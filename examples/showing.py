"""The command line that the simulations share. It shows them in a window, or saves a picture."""

import argparse
import sys
import time
from pathlib import Path

from rich.progress import track

import treadle as td


def watch(title, frame, state, size):
    """Calls `frame(canvas, *state)` until the window is closed."""
    try:
        canvas = td.Canvas.window(*size, title=title)
    except (ImportError, RuntimeError) as error:
        sys.exit(str(error))
    while not canvas.closed and "Escape" not in canvas.keys:
        frame(canvas, *state)
        canvas.present()


def _picture(text):
    if not (path := Path(text)).parent.is_dir() or path.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise argparse.ArgumentTypeError(
            f"cannot write {path}; name a .png or .jpg file in a folder that exists"
        )
    return path


def parser_for(name, about):
    parser = argparse.ArgumentParser(description=about.splitlines()[0])
    parser.add_argument("-o", "--output", type=_picture, default=f"{name}.png", help="the picture to write")
    return parser


def main(name, about, frame, start, size, *, points, frames):
    """`start(points)` gives the state, which `frame` advances and draws."""
    parser = parser_for(name, about)
    parser.add_argument("--points", type=int, default=points, help="how many to simulate")
    parser.add_argument("--frames", type=int, default=frames, help="how many come before the picture")
    parser.add_argument("--window", action="store_true", help="watch them, in place of a picture")
    options = parser.parse_args()
    if options.points < 1 or options.frames < 1:
        parser.error("--points and --frames must be at least 1")

    state = start(options.points)
    if options.window:
        return watch(name, frame, state, size)
    canvas, seconds = td.Canvas(*size), []
    for _ in track(range(options.frames), "Simulating", transient=True):
        before = time.perf_counter()
        frame(canvas, *state)
        td.wait()
        seconds.append(time.perf_counter() - before)
    canvas.save(options.output)
    print(f"{options.output}: {options.points:,} points after {options.frames} frames")
    print(f"The first frame, which compiles, took {seconds[0]:.1f} s and the last {1e3 * seconds[-1]:.0f} ms")
