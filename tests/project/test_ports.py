"""Whole programs, written as users of other kernel compilers write them."""

import math
import zlib
from typing import NamedTuple

import numpy as np

import treadle as td
from tests.oracle import agrees, assert_same, floats, integers
from treadle import Array, Array2D, Array3D, f32, f64, i32, mat2, u8, u32, vec2, vec3


def test_mandelbrot(tier):
    def escape(x, y, limit):
        re = im = 0.0
        for step in range(limit):
            re, im = re * re - im * im + x, 2 * re * im + y
            if re * re + im * im >= 4:
                return step
        return 255

    @td.kernel
    def draw(xs: Array[f32], ys: Array[f32], image: Array2D[u8]):
        for column in range(image.shape[1]):
            real = xs[column]
            for row in range(image.shape[0]):
                image[row, column] = u8(escape(real, ys[row], 30))

    agrees(draw, np.linspace(-2, 1, 31, dtype=f32), np.linspace(-1, 1, 19, dtype=f32), np.zeros((19, 31), u8))


def test_game_of_life(tier):
    @td.kernel
    def step(old: Array2D[i32], new: Array2D[i32]):
        h, w = old.shape
        for y in range(h):
            for x in range(w):
                near = 0
                for dy in range(-1, 2):
                    for dx in (-1, 0, 1):
                        if dx != 0 or dy != 0:
                            near += old[(y + dy) % h, (x + dx) % w]
                new[y, x] = 1 if near == 3 or (near == 2 and old[y, x]) else 0

    agrees(step, integers(13, 17, low=0, high=2), np.zeros((13, 17), i32))


def test_black_scholes(tier):
    def normal(d: float) -> float:
        return 0.5 * (1.0 + math.erf(d / math.sqrt(2.0)))

    @td.kernel
    def price(spot: Array[f64], years: Array[f64], rate: f64, sigma: f64, call: Array[f64]):
        for i in range(spot.shape[0]):
            s, t = spot[i], years[i]
            d1 = (np.log(s / 100) + (rate + sigma**2 / 2) * t) / (sigma * t**0.5)
            d2 = d1 - sigma * np.sqrt(t)
            call[i] = s * normal(d1) - 100 * math.exp(-rate * t) * normal(d2)

    arguments = np.linspace(80, 130, 40), np.linspace(0.1, 3, 40), 0.03, 0.25
    actual, expected = np.zeros(40), np.zeros(40)
    price(*arguments, actual)
    price.py_func(*arguments, expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-12)


class Hit(NamedTuple):
    distance: float
    shade: float = 1.0


def scene(p):
    q = abs(p - vec3(1.5, 0, 4)) - 0.5
    box = td.length(np.maximum(q, 0.0)) + min(max(q.x, q.y, q.z), 0)
    nearest = Hit(td.length(p - vec3(0, 0, 4)) - 1)
    if box < nearest.distance:
        nearest = Hit(box, 0.5)
    return nearest


def surface_normal(field, p, h=1e-2):
    gradient = vec3(0)
    for axis in range(3):
        step = vec3(0)
        step[axis] = h
        gradient[axis] = field(p + step).distance - field(p - step).distance
    return td.normalize(gradient)


def test_ray_marching(tier):
    @td.kernel
    def render(image: Array2D[vec3]):
        h, w = image.shape[:2]
        for y, x in td.grid(h, w):
            ray = td.normalize(vec3((vec2(x, y) + 0.5) / vec2(w, h) - 0.5, 1))
            colour, t, steps = vec3(0.1, 0.2, 0.3), 0, 0
            while steps < 40 and t < 9:
                hit = scene(t * ray)
                if hit.distance < 1e-3:
                    colour = hit.shade * vec3(max(0, -td.dot(surface_normal(scene, t * ray), ray)))
                    break
                t += hit.distance
                steps += 1
            image[y, x] = colour ** (1 / 2.2)

    actual, expected = np.zeros((2, 8, 12, 3), f32)
    render(actual)
    render.py_func(expected)
    assert len(np.unique(expected)) > 10
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@td.struct
class Drop:
    pos: vec2
    force: vec2
    density: f32


def test_smoothed_particles(tier):
    radius = 1.5

    @td.kernel
    def forces(drops: Array[Drop]):
        for i in range(len(drops)):
            drops[i].density = 0
            for other in drops:
                drops[i].density += max(
                    0, radius**2 - (other.pos - drops[i].pos).dot(other.pos - drops[i].pos)
                )
        for i in range(len(drops)):
            me, push = drops[i], vec2(0)
            for j in range(len(drops)):
                r = me.pos - drops[j].pos
                if j == i or td.length(r) >= radius:
                    continue
                push += r * (me.density + drops[j].density)
            drops[i].force = push

    drops = np.zeros(50, Drop.dtype)
    drops["pos"] = floats(50, 2)
    forces(drops)
    r = drops["pos"][:, None] - drops["pos"]
    density = np.maximum(0, radius**2 - (r * r).sum(2)).sum(1)
    weight = (density[:, None] + density) * ((r * r).sum(2) < radius**2)
    np.testing.assert_allclose(drops["force"], (r * weight[..., None]).sum(1), atol=1e-4)


def spline(position):
    base = td.ivec2(position - 0.5)
    fx = position - vec2(base)
    return base, fx, [0.5 * (1.5 - fx) ** 2, 0.75 - (fx - 1) ** 2, 0.5 * (fx - 0.5) ** 2]


def test_material_points(tier):
    @td.kernel
    def transfer(x: Array[vec2], v: Array[vec2], c: Array[mat2], momentum: Array2D[vec2], mass: Array2D[f32]):
        for p in td.unordered(len(x)):
            base, fx, w = spline(x[p])
            for i, j in td.grid(3, 3):
                offset = td.ivec2(i, j)
                weight = w[i].x * w[j].y
                momentum[base + offset] += weight * (v[p] + c[p] @ (offset - fx))
                mass[base + offset] += weight
        for i, j in td.grid(*mass.shape):
            if mass[i, j] > 0:
                momentum[i, j] /= mass[i, j]
        for p in range(len(x)):
            base, fx, w = spline(x[p])
            new_v, new_c = vec2(0), mat2(0)
            for i in range(3):
                for j in range(3):
                    node = w[i].x * w[j].y * momentum[base.x + i, base.y + j]
                    new_v += node
                    new_c += 4 * td.outer(node, vec2(i, j) - fx)
            v[p], c[p] = new_v, new_c

    # The transfer to the grid and back leaves an affine field of velocities as it was.
    gradient, x = f32([[0.1, -0.3], [0.2, 0.4]]), floats(300, 2) + 6
    v, c, mass = x @ gradient.T, np.tile(gradient, (300, 1, 1)), np.zeros((13, 13), f32)
    transfer(x, v, c, np.zeros((13, 13, 2), f32), mass)
    np.testing.assert_allclose(v, x @ gradient.T, atol=1e-4)
    np.testing.assert_allclose(c, np.tile(gradient, (300, 1, 1)), atol=1e-4)
    np.testing.assert_allclose(mass.sum(), 300, rtol=1e-5)


def test_lattice_boltzmann(tier):
    directions = [(0, 0), (1, 0), (0, 1), (-1, 0), (0, -1), (1, 1), (-1, 1), (-1, -1), (1, -1)]
    weights = [4 / 9] + [1 / 9] * 4 + [1 / 36] * 4

    @td.kernel
    def step(old: Array3D[f32], new: Array3D[f32], omega: f32):
        nx, ny, _ = old.shape
        for i, j in td.grid(nx, ny):
            f = td.local(f32, 9)
            rho = ux = uy = 0.0
            for k, (ex, ey) in enumerate(directions):
                f[k] = old[(i - ex) % nx, (j - ey) % ny, k]
                rho += f[k]
                ux += ex * f[k]
                uy += ey * f[k]
            for k in range(9):
                along = (directions[k][0] * ux + directions[k][1] * uy) / rho
                new[i, j, k] = f[k] + omega * (weights[k] * rho * (1 + 3 * along) - f[k])

    agrees(step, floats(5, 6, 9) + 5, np.zeros((5, 6, 9), f32), f32(1.2))


def test_k_means_and_a_histogram(tier):
    @td.kernel
    def assign(points: Array2D[f32], centres: Array2D[f32], labels: Array[i32], sizes: Array[i32]) -> i32:
        moved = 0
        for i, point in enumerate(points):
            best, label = float("inf"), -1
            for k, centre in enumerate(centres):
                distance = 0
                for a, b in zip(point, centre, strict=True):
                    distance += (a - b) * (a - b)
                if distance < best:
                    best, label = distance, k
            moved += label != labels[i]
            labels[i] = label
            sizes[label] += 1
        return moved

    agrees(assign, floats(90, 3), floats(4, 3, seed=1), np.zeros(90, i32), np.zeros(4, i32))


def test_hashing_and_monte_carlo(tier):
    @td.kernel
    def inside(n: i32, seed: u32) -> i32:
        hits = 0
        for i in range(n):
            state = u32(i) * 747796405 + seed
            state = ((state >> ((state >> 28) + 4)) ^ state) * 277803737
            x, y = f32(state >> 8) / 2**24, td.random(seed, i)
            if x * x + y * y < 1:
                hits += 1
        return hits

    agrees(inside, 300, u32(2891336453))


def test_a_checksum_needs_no_64_bit_integers(tier):
    def feed(crc: u32, byte: u8) -> u32:
        crc ^= u32(byte)
        for _ in range(8):
            crc = (crc >> 1) ^ (0xEDB88320 if crc & 1 else 0)
        return crc

    @td.kernel
    def checksums(rows: Array2D[u8], out: Array[u32]):
        for i in range(len(rows)):
            crc = 0xFFFFFFFF
            for byte in rows[i]:
                crc = feed(crc, byte)
            out[i] = ~crc

    rows, out = integers(9, 21, low=0, high=256, dtype=u8), np.zeros(9, u32)
    with td.using(limits={"i64": False}):
        checksums(rows, out)
    assert out.tolist() == [zlib.crc32(row) for row in rows]


def test_sparse_rows_and_a_tree_walk(tier):
    @td.kernel
    def multiply(starts: Array[i32], columns: Array[i32], data: Array[f32], x: Array[f32], y: Array[f32]):
        for row in range(y.size):
            y[row] = 0
            for k in range(starts[row], starts[row + 1]):
                y[row] += data[k] * x[columns[k]]

    @td.kernel
    def subtree_sums(heap: Array[i32], out: Array[i32]):
        for root in range(len(heap)):
            stack, top, total = td.local(i32, 16), 1, 0
            stack[0] = root
            while top:
                top -= 1
                node = stack[top]
                total += heap[node]
                for child in (2 * node + 1, 2 * node + 2):
                    if child < len(heap):
                        stack[top] = child
                        top += 1
            out[root] = total

    agrees(multiply, i32([0, 2, 2, 7]), integers(7, low=0, high=4), floats(7), floats(4), floats(3))
    agrees(subtree_sums, integers(41), np.zeros(41, i32))


def test_red_black_relaxation(tier):
    @td.kernel
    def sweep(u: Array2D[f32]):
        h, w = u.shape
        for colour in (0, 1):
            for i, j in td.grid(range(1, h - 1), range(1, w - 1), assume_independent=True):
                if (i + j) % 2 == colour:
                    u[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])

    agrees(sweep, floats(9, 14))


def test_bounds_and_centre_of_a_cloud(tier):
    @td.kernel
    def survey(points: Array[vec3]) -> tuple[vec3, vec3, vec3]:
        low, high, total = vec3(math.inf), vec3(-math.inf), vec3(0)
        for point in points:
            low, high = min(low, point), max(high, point)
            total += point
        return low, high, total / len(points)

    points = integers(512, 3).astype(f32)
    assert_same(survey(points), [points.min(0), points.max(0), points.mean(0)])
