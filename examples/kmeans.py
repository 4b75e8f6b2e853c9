"""k-means that chooses its seeds and runs to convergence on the device, as one program.

python examples/kmeans.py [POINTS.npy | POINTS.csv] [-k 12] [-o OUT.png]
"""

import math
from pathlib import Path

import numpy as np
from labelling import Axis, Panel, save_picture
from reading import read_points
from running import ExampleParser, at_least, phase

import treadle as td
from treadle import Array, Array2D, f32, i32, u32, vec2, vec3, vec4

SIZE = 640


def distance2(points, i, centres, c):
    total = 0.0
    for axis in range(points.shape[1]):
        total += (points[i, axis] - centres[c, axis]) ** 2
    return total


@td.kernel
def draw_lots(points: Array2D[f32], centres: Array2D[f32], chosen: i32, gaps: Array[f32]) -> i32:
    """k-means++: picks a point with a chance in proportion to its squared distance from the centres."""
    best, winner = -1.0, 0
    for i in range(len(points)):
        gap = 1.0
        if chosen > 0:
            gaps[i] = gap = min(gaps[i], distance2(points, i, centres, chosen - 1))
        ticket = gap / (1e-9 - math.log1p(-td.random(chosen, i)))
        if ticket > best:
            best, winner = ticket, i
    return winner


@td.kernel
def copy_row(points: Array2D[f32], i: i32, centres: Array2D[f32], c: i32) -> None:
    for axis in range(points.shape[1]):
        centres[c, axis] = points[i, axis]


@td.kernel
def assign(points: Array2D[f32], centres: Array2D[f32], labels: Array[i32]) -> tuple[i32, f32]:
    """Gives how many points changed their cluster, and the sum of the squared distances."""
    changed, inertia = 0, 0.0
    for i in range(len(points)):
        least, nearest = math.inf, 0
        for c in range(len(centres)):
            distance = distance2(points, i, centres, c)
            if distance < least:
                least, nearest = distance, c
        changed += int(labels[i] != nearest)
        inertia += least
        labels[i] = nearest
    return changed, inertia


@td.kernel
def average(sums: Array2D[f32], counts: Array[u32], centres: Array2D[f32]) -> None:
    for c, axis in td.grid(*centres.shape):
        if counts[c] > 0:
            centres[c, axis] = sums[c, axis] / f32(counts[c])


@td.program
def kmeans(points: Array2D[f32], k):
    centres, gaps = td.zeros((k, points.shape[1])), td.full(len(points), math.inf)
    for c in td.loop(max_iterations=k, name="seeds"):
        copy_row(points, draw_lots(points, centres, c, gaps), centres, c)
    labels, steps = td.full(len(points), -1), 0
    changed, inertia = assign(points, centres, labels)
    for _ in td.loop(lambda: changed > 0, max_iterations=1000, name="lloyd"):
        sums = td.zeros_like(centres)
        td.scatter_add(sums, labels, points)
        average(sums, td.histogram(labels, k), centres)
        changed, inertia = assign(points, centres, labels)
        steps += 1
    return centres, labels, inertia, steps, changed == 0


@td.vertex
def place(
    corner: vec2, instance: i32, spots: Array[vec2], labels: Array[i32], radius: f32
) -> tuple[vec4, vec3]:
    at = spots[instance] + corner * (2.0 * radius / SIZE)
    hues = math.tau * (0.618 * labels[instance] + vec3(0.0, 0.33, 0.67))
    colour = 0.6 + 0.4 * vec3(math.cos(hues.x), math.cos(hues.y), math.cos(hues.z))
    return vec4(at.x, at.y, 0.0, 1.0), colour if labels[instance] >= 0 else vec3(1.0)


@td.fragment
def paint(colour: vec3, opacity: f32) -> vec4:
    return vec4(colour.x, colour.y, colour.z, opacity)


def picture(points, centres, labels):
    """Points with more than two columns are seen along the two directions in which they spread most."""
    basis, names = np.eye(points.shape[1], 2), ("first column", "second column" * (points.shape[1] > 1))
    if points.shape[1] > 2:
        basis = np.linalg.eigh(np.cov(points.T, bias=True))[1][:, :-3:-1]
        names = "first principal component", "second principal component"
    low, high = (points @ basis).min(axis=0), (points @ basis).max(axis=0)
    middle, reach = (low + high) / 2, 0.525 * (high - low).max() or 1 + np.abs(high).max()
    canvas = td.Canvas(SIZE, SIZE)
    dot = float(np.clip(200 / math.sqrt(len(points)), 0.6, 2.5))
    for rows, kinds, radius, opacity in (points, labels, dot, 0.5), (centres, [-1] * len(centres), 4.0, 1.0):
        spots = f32((rows @ basis - middle) / reach)
        args = {"spots": spots, "labels": np.int32(kinds), "radius": radius, "opacity": opacity}
        td.draw(canvas, place, paint, instances=len(spots), blend="alpha", args=args)
    axes = tuple(Axis(name, at - reach, at + reach) for name, at in zip(names, middle, strict=True))
    return Panel(canvas, "Each point has the colour of its cluster", axes)


def blobs(count=200_000):
    rng = np.random.default_rng(1)
    return f32(rng.uniform(-10, 10, (12, 2))[rng.integers(12, size=count)] + rng.normal(size=(count, 2)))


def main():
    parser = ExampleParser(__doc__)
    parser.add_argument("points", nargs="?", type=Path, help="a row for each point (default: random ones)")
    parser.add_argument("-k", type=at_least(1), default=12, help="the number of clusters")
    parser.add_picture("kmeans.png")
    options = parser.options()
    points = read_points(options.points) if options.points else blobs()
    if options.k > len(points):
        parser.error(f"-k must be from 1 to the number of points, {len(points):,}")

    resident = td.resident(points)
    with phase("Compiling and clustering", explain=options.explain) as clustering:
        results = kmeans(resident, options.k)
        td.wait()
    centres, labels, inertia, steps, converged = (each.read() for each in results)
    if options.explain:
        print(kmeans.plan(resident, options.k).explain())
    print(f"{len(points):,} points in {points.shape[1]}-D: {clustering.seconds:.2f} s, compiling included")
    print(f"{'Converged' if converged else 'Stopped'} after {steps} steps, with an inertia of {inertia:.6g}")
    with phase("Drawing"):
        panel = picture(points, centres, labels)
    title = f"k-means: {len(points):,} points in {options.k} clusters"
    save_picture(options.output, title, panel, key={"the centre of a cluster": (1, 1, 1)})


if __name__ == "__main__":
    main()
