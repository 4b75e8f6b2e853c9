"""Solves a Poisson problem, or the matrix of a Matrix Market file, by conjugate gradient on the device.

python examples/poisson.py [--size 512] [-o OUT.png]
python examples/poisson.py MATRIX.mtx      # symmetric and positive definite; b is all ones
"""

import math
from pathlib import Path

import numpy as np
from labelling import Axis, Panel, save_picture
from PIL import Image, ImageDraw
from running import ExampleParser, at_least, extra, fail, phase

import treadle as td
from treadle import Array2D, f32, linalg, vec2, vec3, vec4

with extra("sparse"):
    from scipy import io, sparse

PICTURE = 640
CHARGES = [(0.3, 0.3, 1.0), (0.7, 0.35, -1.0), (0.35, 0.72, -0.7), (0.72, 0.7, 0.8)]
"""Across, down and strength, in a grounded unit square."""
CONTOURS = 12
NEGATIVE, NEUTRAL, POSITIVE = vec3(0.1, 0.3, 0.8), vec3(0.98), vec3(0.8, 0.12, 0.1)


@td.program
def solve(a, b, rtol):
    return linalg.cg(a, b, rtol=rtol, preconditioner="jacobi")


def poisson_problem(size):
    line = sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(size, size))
    y, x = (np.indices((size, size)) + 1) / (size + 1)
    density = sum(q * np.exp(-((x - across) ** 2 + (y - down) ** 2) / 0.002) for across, down, q in CHARGES)
    return sparse.kronsum(line, line), density.ravel() / (size + 1) ** 2


def potential_at(field, pos):
    """Between the grid's points, of which the outermost are the grounded edge."""
    at = td.clamp(pos / PICTURE, 0.0, 0.9999) * (len(field) - 1)
    (j, i), share = td.ivec2(at), td.fract(at)
    upper = td.mix(field[i, j], field[i, j + 1], share.x)
    return td.mix(upper, td.mix(field[i + 1, j], field[i + 1, j + 1], share.x), share.y)


@td.fragment
def shade(pos: vec2, field: Array2D[f32]) -> vec4:
    """Red where it is positive and blue where it is negative, with contour lines one pixel wide."""
    v = potential_at(field, pos)
    slope = td.length(vec2(potential_at(field, pos + vec2(1, 0)), potential_at(field, pos + vec2(0, 1))) - v)
    pixels_from_line = abs(td.fract(CONTOURS * v) - 0.5) / (CONTOURS * slope + 1e-9)
    colour = td.mix(NEUTRAL, POSITIVE if v > 0.0 else NEGATIVE, math.sqrt(abs(v)))
    colour *= td.mix(0.55, 1.0, td.smoothstep(0.0, 1.0, pixels_from_line))
    return vec4(colour.x, colour.y, colour.z, 1.0)


def save_field(path, field):
    peak = np.abs(field).max() or 1
    with phase("Drawing"):
        shade.draw(canvas := td.Canvas(PICTURE, PICTURE), np.pad(f32(field / peak), 1))
    caption = f"Contour lines are {peak / CONTOURS:.2g} apart"
    panel = Panel(canvas, caption, (Axis("x", 0, 1), Axis("y", 1, 0)))
    key = {f"potential {-peak:.2g}": NEGATIVE, "0": NEUTRAL, f"{peak:+.2g}": POSITIVE}
    save_picture(path, "The potential of four charges in a grounded square", panel, key=key)


def save_vector(path, x):
    margin = 0.05 * (np.ptp(x) or abs(x[0]) or 1)
    rows, values = Axis("i", -0.5, len(x) - 0.5), Axis("x[i]", x.min() - margin, x.max() + margin)
    across = (np.arange(len(x)) + 0.5) / len(x) * PICTURE
    down = (values.end - x) / (values.end - values.start) * (PICTURE // 2)
    image = Image.new("RGB", (PICTURE, PICTURE // 2), "white")
    ImageDraw.Draw(image).line(np.stack([across, down], axis=1).ravel().tolist(), fill="navy")
    panel = Panel(image, f"{len(x):,} unknowns, with b all ones", (rows, values))
    save_picture(path, "The solution of A x = b", panel)


def read_problem(path):
    try:
        path.open("rb").close()
        matrix = sparse.csr_array(io.mmread(path))
    except (OSError, ValueError, EOFError) as error:
        fail(f"Cannot read {path} as a Matrix Market file: {getattr(error, 'strerror', None) or error}")
    rows, columns = matrix.shape
    if not np.isfinite(matrix.data).all():
        fail(f"{path} must hold finite numbers")
    if rows != columns or not rows or abs(matrix - matrix.T).max() > 1e-10 * abs(matrix).max():
        fail(f"Conjugate gradient needs a symmetric matrix, and {path} does not hold one")
    return matrix, np.ones(rows)


def main():
    parser = ExampleParser(__doc__)
    parser.add_argument("matrix", nargs="?", type=Path, help="a Matrix Market file (default: Poisson's)")
    parser.add_argument("--size", type=at_least(1), default=512, help="the grid's points along each side")
    parser.add_argument("--rtol", type=float, default=1e-5, help="the residual to reach, as a share of b")
    parser.add_argument("--f32", action="store_true", help="faster and on any GPU, but less accurate")
    parser.add_picture("poisson.png")
    options = parser.options()
    if not options.rtol >= 0:
        parser.error("--rtol must not be negative")

    matrix, b = read_problem(options.matrix) if options.matrix else poisson_problem(options.size)
    try:
        a = linalg.csr(matrix.astype(f32) if options.f32 else matrix)
        problem = a, td.resident(b, a.dtype), options.rtol
    except (TypeError, ValueError) as error:
        fail(f"Cannot use {options.matrix}: {error}")
    with phase("Compiling and solving", explain=options.explain) as solving:
        result = solve(*problem)
        td.wait()
    if options.explain:
        print(solve.plan(*problem).explain())
    x, iterations = np.float64(result.x.read()), int(result.iterations)
    print(f"{len(b):,} unknowns, {iterations:,} iterations, {solving.seconds:.2f} s, compiling included")
    if result.breakdown:
        fail("The solver broke down: the matrix is not positive definite")
    print(f"SciPy finds a residual of {np.linalg.norm(b - matrix @ x) / np.linalg.norm(b):.1e} of b")
    if not result.converged:
        fail("The solver did not converge; try a larger --rtol")
    if options.matrix:
        save_vector(options.output, x)
    else:
        save_field(options.output, x.reshape(options.size, -1))


if __name__ == "__main__":
    main()
