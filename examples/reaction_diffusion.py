"""Gray-Scott reaction and diffusion. Kernels step two Residents, and a draw shades them where they are.

python examples/reaction_diffusion.py [-o OUT.png] [--size N] [--steps N]
python examples/reaction_diffusion.py --window      # drag to add the second chemical; Escape ends it
"""

import math

from labelling import Axis, Panel, save_picture
from running import ExampleParser, at_least, phase
from showing import open_window

import treadle as td
from treadle import Array2D, i32, vec2, vec3, vec4

KILL = 0.061
FEED = (0.028, 0.062)
"""At the left and the right edge. Spots grow where it is low, and corals where it is high."""
STEPS_PER_FRAME = 24
ZOOM = 2
NONE, SOME, MUCH = vec3(0.02, 0.09, 0.18), vec3(0.05, 0.55, 0.62), vec3(1.0, 0.85, 0.55)
"""The colours for the amount of the second chemical."""


@td.kernel
def seed(cells: Array2D[vec2], key: i32) -> None:
    """The first chemical everywhere, and the second in scattered squares."""
    h, w = cells.shape
    for i, j in td.grid(h, w):
        is_seeded = td.random(key, i // 6 * w + j // 6) < 0.03 or abs(i - h // 2) + abs(j - w // 2) < 5
        cells[i, j] = vec2(0.0, 1.0) if is_seeded else vec2(1.0, 0.0)


@td.kernel
def pour(cells: Array2D[vec2], place: vec2) -> None:
    for i, j in td.grid(*cells.shape):
        if td.length(vec2(j, i) - place) < 6.0:
            cells[i, j] = vec2(0.0, 1.0)


def cell(cells, i, j):
    """Past an edge, the edge's own."""
    h, w = cells.shape
    return cells[td.clamp(i, 0, h - 1), td.clamp(j, 0, w - 1)]


@td.kernel
def react(old: Array2D[vec2], new: Array2D[vec2]) -> None:
    h, w = old.shape
    for i, j in td.grid(h, w):
        here = old[i, j]
        sides = cell(old, i - 1, j) + cell(old, i + 1, j) + cell(old, i, j - 1) + cell(old, i, j + 1)
        spread = (sides - 4.0 * here) * vec2(0.2, 0.1)
        feed, reaction = td.mix(FEED[0], FEED[1], j / w), here.x * here.y * here.y
        change = vec2(feed * (1.0 - here.x) - reaction, reaction - (feed + KILL) * here.y)
        # Amounts that dwindle would become subnormal, which is slow on a CPU and zero on a GPU.
        new[i, j] = max(here + spread + change, vec2(1e-12))


def amount(cells, place):
    """Of the second chemical, between the cells."""
    j, i = td.ivec2(place + 0.5) - 1
    share = td.fract(place + 0.5)
    upper = td.mix(cell(cells, i, j).y, cell(cells, i, j + 1).y, share.x)
    return td.mix(upper, td.mix(cell(cells, i + 1, j).y, cell(cells, i + 1, j + 1).y, share.x), share.y)


@td.fragment
def shade(pos: vec2, cells: Array2D[vec2]) -> vec4:
    """The amount as a relief, lit from the top left."""
    place = pos / ZOOM
    height = amount(cells, place)
    slope = amount(cells, place + 0.5) - height
    body = td.mix(NONE, SOME, td.smoothstep(0.02, 0.18, height))
    colour = td.mix(body, MUCH, td.smoothstep(0.18, 0.36, height)) * (1.0 + 6.0 * slope)
    return vec4(colour.x, colour.y, colour.z, 1.0)


def advance(cells, spare, steps):
    for _ in steps:
        react(cells, spare)
        cells, spare = spare, cells
    return cells, spare


def watch(canvas, cells, spare, steps):
    while steps > 0 and not canvas.closed and "Escape" not in canvas.keys:
        if "Mouse1" in canvas.keys:
            pour(cells, vec2(*canvas.mouse) / ZOOM)
        cells, spare = advance(cells, spare, range(STEPS_PER_FRAME))
        steps -= STEPS_PER_FRAME
        shade.draw(canvas, cells)
        canvas.present()


def main():
    parser = ExampleParser(__doc__)
    parser.add_picture("reaction-diffusion.png")
    parser.add_argument("--size", type=at_least(1), default=256, help="the number of rows of cells")
    parser.add_argument("--steps", type=at_least(0), help="6,000 for a picture; in a window, until it closes")
    parser.add_argument("--window", action="store_true", help="watch it grow, in place of a picture")
    options = parser.options()
    if options.size > 10_000:
        parser.error("--size must be at most 10,000, for the picture to fit on a canvas")

    rows, columns = options.size, options.size * 3 // 2
    size = ZOOM * columns, ZOOM * rows
    canvas = open_window("Reaction and diffusion", size) if options.window else td.Canvas(*size)
    cells, spare = td.zeros((rows, columns), vec2), td.zeros((rows, columns), vec2)
    with phase("Compiling"):
        seed(cells, 7)
        react(cells, spare)
        shade.draw(canvas, cells)
        td.wait()
    if options.explain:
        print(react.explain(cells, spare))
    if options.window:
        return watch(canvas, cells, spare, math.inf if options.steps is None else options.steps)

    total = 6000 if options.steps is None else options.steps
    with phase("Simulating", total, explain=options.explain) as steps:
        cells, _ = advance(cells, spare, steps)
        shade.draw(canvas, cells)
        td.wait()
    print(f"{total:,} steps on {columns} x {rows} cells in {steps.seconds:.2f} s")
    axes = Axis("feed rate of the first chemical", *FEED), Axis("row", rows, 0)
    panel = Panel(canvas, f"The amount of the second chemical after {total:,} steps, lit as a relief", axes)
    key = {"none": NONE, "0.18": SOME, "0.36 or more": MUCH}
    save_picture(options.output, "Gray-Scott reaction and diffusion", panel, key=key)


if __name__ == "__main__":
    main()
