"""The command line that the simulations share. It shows them in a window, or saves a picture."""

from running import ExampleParser, at_least, extra, fail, phase

import treadle as td


def open_window(title, size):
    try:
        with extra("window", "A window needs GLFW"):
            return td.Canvas.window(*size, title=title)
    except RuntimeError as error:
        fail(str(error))


def main(name, about, frame, start, size, save, *, points, frames, noun="points"):
    """`start(points)` gives the state, which `frame(canvas, *state)` advances and draws.

    `save(path, canvas, frames, *state)` labels the last frame and writes it.
    """
    parser = ExampleParser(about)
    parser.add_picture(f"{name}.png")
    parser.add_argument(f"--{noun}", type=at_least(1), default=points, help="how many to simulate")
    parser.add_argument("--frames", type=at_least(1), default=frames, help="how many to run for the picture")
    parser.add_argument("--window", action="store_true", help="watch them, in place of a picture")
    options = parser.options()

    canvas = open_window(name, size) if options.window else td.Canvas(*size)
    with phase("Setting up"):
        state = start(count := getattr(options, noun))
    with phase("Compiling") as first:
        frame(canvas, *state)
        td.wait()
    if options.explain:
        print(frame.plan(canvas, *state).explain())
    if options.window:
        while not canvas.closed and "Escape" not in canvas.keys:
            frame(canvas, *state)
            canvas.present()
        return

    print(f"The first frame, which compiles, took {first.seconds:.1f} s")
    if options.frames > 1:
        with phase("Simulating", options.frames - 1, explain=options.explain) as later:
            for _ in later:
                frame(canvas, *state)
            td.wait()
        each = 1e3 * later.seconds / later.total
        print(f"{count:,} {noun} after {options.frames} frames, at {each:.1f} ms for each later frame")
    save(options.output, canvas, options.frames, *state)
