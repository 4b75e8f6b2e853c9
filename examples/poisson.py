"""Solves a Poisson problem, or the matrix of a Matrix Market file, by conjugate gradient on the device.

python examples/poisson.py [--size 512] [-o OUT.png]
python examples/poisson.py MATRIX.mtx      # symmetric and positive definite; b is all ones
"""

import argparse
import math
import sys
import time

import numpy as np
from PIL import Image, ImageDraw
from scipy import io, sparse

import treadle as td
from treadle import Array2D, f32, linalg, vec2, vec3, vec4

PICTURE = 640
CHARGES = [(0.3, 0.3, 1.0), (0.7, 0.35, -1.0), (0.35, 0.72, -0.7), (0.72, 0.7, 0.8)]
"""Across, down and strength, in a grounded unit square."""
CONTOURS = 12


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
    colour = td.mix(vec3(0.98), vec3(0.8, 0.12, 0.1) if v > 0.0 else vec3(0.1, 0.3, 0.8), math.sqrt(abs(v)))
    colour *= td.mix(0.55, 1.0, td.smoothstep(0.0, 1.0, pixels_from_line))
    return vec4(colour.x, colour.y, colour.z, 1.0)


def plot_field(field):
    shade.draw(canvas := td.Canvas(PICTURE, PICTURE), np.pad(f32(field / (np.abs(field).max() or 1)), 1))
    return canvas


def plot_vector(x):
    image = Image.new("RGB", (PICTURE, PICTURE // 2), "white")
    across = np.linspace(20, PICTURE - 20, len(x))
    down = PICTURE // 2 - 20 - (x - x.min()) / (np.ptp(x) or 1) * (PICTURE // 2 - 60)
    pen = ImageDraw.Draw(image)
    pen.line(np.stack([across, down], axis=1).ravel().tolist(), fill="navy")
    pen.text((20, 12), f"x[0] to x[{len(x) - 1}], from {x.min():.4g} to {x.max():.4g}", fill="black")
    return image


def read_problem(path):
    try:
        matrix = sparse.csr_array(io.mmread(path))
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot read {path}: {error}")
    rows, columns = matrix.shape
    if rows != columns or not rows or abs(matrix - matrix.T).max() > 1e-10 * abs(matrix).max():
        sys.exit(f"Conjugate gradient needs a symmetric matrix, and {path} does not hold one")
    return matrix, np.ones(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("matrix", nargs="?", help="a Matrix Market file, in place of the Poisson problem")
    parser.add_argument("--size", type=int, default=512, help="the grid's points along each side")
    parser.add_argument("--rtol", type=float, default=1e-5, help="the residual to reach, as a share of b")
    parser.add_argument("--f32", action="store_true", help="faster and on any GPU, but less accurate")
    parser.add_argument("-o", "--output", default="poisson.png", help="the picture to write")
    options = parser.parse_args()
    if options.size < 1 or not options.rtol >= 0:
        parser.error("--size must be positive, and --rtol not negative")

    matrix, b = read_problem(options.matrix) if options.matrix else poisson_problem(options.size)
    try:
        a = linalg.csr(matrix.astype(f32) if options.f32 else matrix)
        problem = a, td.resident(b, a.dtype), options.rtol
    except (TypeError, ValueError) as error:
        sys.exit(f"Cannot use {options.matrix}: {error}")
    print(solve.plan(*problem).tree())
    start = time.perf_counter()
    with td.trace() as report:
        result = solve(*problem)
    x, seconds = result.x.read(), time.perf_counter() - start
    print(f"{len(b):,} unknowns, {int(result.iterations):,} iterations, {seconds:.2f} s on {report.tier}")
    print(f"{report.readbacks} readbacks before the result")
    if result.breakdown:
        sys.exit("The solver broke down: the matrix is not positive definite")
    residual = np.linalg.norm(b - matrix @ np.float64(x)) / np.linalg.norm(b)
    (plot_vector(x) if options.matrix else plot_field(x.reshape(options.size, -1))).save(options.output)
    print(f"{options.output}: SciPy finds a residual of {residual:.1e} of b")
    if not result.converged:
        sys.exit("The solver did not converge")


if __name__ == "__main__":
    main()
