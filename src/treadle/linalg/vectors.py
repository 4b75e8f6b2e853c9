"""The kernels on dense vectors that the solvers are made of."""

import math
from collections.abc import Callable
from typing import Any

import treadle as td
from treadle import Array, f32, f64
from treadle.linalg.products import Entry, Real


def power_of_two_f32(size: f32) -> Any:
    """The largest power of two up to `size`, within the range where it and its reciprocal are normal."""
    return td.bitcast(td.bitcast(td.clamp(size, 2.0**-126, 2.0**126), td.u32) >> 23 << 23, f32)


def power_of_two_f64(size: f64) -> Any:
    return td.bitcast(td.bitcast(td.clamp(size, 2.0**-1022, 2.0**1022), td.u64) >> 52 << 52, f64)


@td.kernel
def convert(source: Array[Entry], kind: Callable[[Any], Any], out: Array[Real]) -> None:
    for i in range(len(out)):
        out[i] = kind(source[i])


@td.kernel
def choose_scale(
    solver: Any, b: Array[Real], x0: Array[Real], r: Array[Real], power_of_two: Callable[[Any], Any]
) -> tuple[Real, bool]:
    """Turns `r` from `a @ x0` into the residual. Gives the size of the problem, and whether `b` is zero."""
    largest_b, largest_r = 0.0, 0.0
    for i in range(len(b)):
        assert math.isfinite(b[i]), f"`b` of {solver} must be finite"
        assert math.isfinite(x0[i]), f"`x0` of {solver} must be finite"
        r[i] = b[i] - r[i]
        largest_b = max(largest_b, abs(b[i]))
        largest_r = max(largest_r, abs(r[i]) if math.isfinite(r[i]) else 0.0)
    return power_of_two(max(largest_b, largest_r)), largest_b == 0.0


@td.kernel
def scale_down(factor: Real, is_zero: bool, b: Array[Real], x: Array[Real], r: Array[Real]) -> Real:
    """Scales `x` and `r`, and gives the squared norm of `b` scaled likewise."""
    total = 0.0
    for i in range(len(b)):
        x[i] = 0.0 if is_zero else factor * x[i]
        r[i] = 0.0 if is_zero else factor * r[i]
        total += (factor * b[i]) * (factor * b[i])
    return total


@td.kernel
def scale_up(factor: Real, x: Array[Real]) -> bool:
    """Scales `x` back, and gives whether the result is finite."""
    is_finite = True
    for i in range(len(x)):
        x[i] *= factor
        is_finite = is_finite and math.isfinite(x[i])
    return is_finite


@td.kernel
def inner(x: Array[Real], y: Array[Real]) -> Real:
    total = 0.0
    for i in range(len(x)):
        total += x[i] * y[i]
    return total


@td.kernel
def norm2_and_inner(x: Array[Real], y: Array[Real]) -> tuple[Real, Real]:
    squares, total = 0.0, 0.0
    for i in range(len(x)):
        squares += x[i] * x[i]
        total += x[i] * y[i]
    return squares, total


@td.kernel
def jacobi(inverse_diagonal: Array[Real], r: Array[Real], z: Array[Real]) -> None:
    for i in range(len(z)):
        z[i] = inverse_diagonal[i] * r[i]


@td.kernel
def lower_residual(alpha: Real, q: Array[Real], r: Array[Real]) -> None:
    for i in range(len(r)):
        step = alpha * q[i]
        r[i] -= step if alpha != 0.0 else 0.0


@td.kernel
def advance(alpha: Real, beta: Real, z: Array[Real], p: Array[Real], x: Array[Real]) -> None:
    """Moving `x` here, and not beside the residual, saves a pass over `p`."""
    for i in range(len(p)):
        step = alpha * p[i]
        x[i] += step if alpha != 0.0 else 0.0
        p[i] = z[i] + beta * p[i]


@td.kernel
def add_two(alpha: Real, y: Array[Real], omega: Real, z: Array[Real], x: Array[Real]) -> None:
    """A factor of zero adds nothing, not even to what has overflowed."""
    for i in range(len(x)):
        first, second = alpha * y[i], omega * z[i]
        x[i] += (first if alpha != 0.0 else 0.0) + (second if omega != 0.0 else 0.0)


@td.kernel
def redirect(beta: Real, omega: Real, r: Array[Real], v: Array[Real], p: Array[Real]) -> None:
    for i in range(len(p)):
        p[i] = r[i] + beta * (p[i] - omega * v[i])


@td.kernel
def subtract_from(b: Array[Real], x: Array[Real]) -> None:
    for i in range(len(x)):
        x[i] = b[i] - x[i]


@td.kernel
def relax_from_zero(weight: Real, inverse_diagonal: Array[Real], b: Array[Real], x: Array[Real]) -> None:
    for i in range(len(x)):
        x[i] = weight * inverse_diagonal[i] * b[i]


@td.kernel
def relax(
    weight: Real, inverse_diagonal: Array[Real], b: Array[Real], product: Array[Real], x: Array[Real]
) -> None:
    for i in range(len(x)):
        x[i] += weight * inverse_diagonal[i] * (b[i] - product[i])


@td.kernel
def residual_of(scale: Real, b: Array[Real], r: Array[Real]) -> Real:
    """Turns `r`, which holds a product, into `scale * b` less that. Gives `r @ r`."""
    squares = 0
    for i in range(len(r)):
        r[i] = scale * b[i] - r[i]
        squares += r[i] * r[i]
    return squares


@td.kernel
def copy_twice(source: Array[Real], first: Array[Real], second: Array[Real]) -> None:
    for i in range(len(source)):
        first[i] = second[i] = source[i]
