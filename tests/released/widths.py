"""Numbers that were given no width, where they meet typed ones.

The released Treadle computed some 64-bit results in 32 bits. That was wrong, so those are not here.
"""

import math

import numpy as np

import treadle as td
from tests.released.making import Cases, N, floats, integers, tabulated, words
from treadle import Array, Array2D, f32, f64, i32, i64, u8, u32, u64

cases = Cases()
STEP, PRIME = 0.1, 1_103_515_245


@cases
def weak_meets_f32(tier):
    def expressions(x, k, i, n):
        return (
            x * 0.1 + 1 / 3,
            x * STEP * STEP,
            x * (STEP * STEP),
            x + i,
            x * (i + 0.1),
            x * (i / n),
            x / math.sqrt(n),
            (i * 0.1 + 0.7) / 3,
            math.sin(0.37 * i) * x,
            math.exp(-i / n),
            1.0 / (i * i + 1),
            float(i * i - 7 * n) * 0.3,
            float(k) / 7,
            k / 3,
            k / (i + 1),
            math.sqrt(abs(k)),
            k * 0.1,
            (i * 0.3) ** 2,
            1.01**i,
            (i * 0.7) % 1.3 + (i * 0.7) // 1.3,
            int(x * 100) * 0.1,
            round(x * 10) / 10,
            0.1 if x > 0.3 else i / 7,
            min(i * 0.1, x) + max(0.2, i / n),
            1.0 if x == 0.1 else 2.0,
            1.0 if i * 0.1 > 0.3 else 2.0,
            f32(i + 16_777_216),
            (i + 16_777_217) * 1.0,
            td.mix(0.1, 0.7, i / n),
            td.length(td.vec2(i, n) / 3),
        )

    x = floats(1)
    x[5] = 0.1
    return tabulated(expressions, 30, f32, x, integers(2, low=-(2**31), high=2**31))


@cases
def weak_meets_i32(tier):
    def expressions(k, x, i, n):
        return (
            k + 2_000_000_000,
            k * i,
            i * PRIME + 12345,
            (i * PRIME) >> 16,
            (i * PRIME) % 1000,
            (i * PRIME) // n,
            (i * PRIME + k) // 7,
            1 if i * PRIME < 0 else 2,
            1 if i * PRIME < k else 2,
            min(i * PRIME, k),
            abs(i * PRIME),
            i << 28,
            1 << (i % 40),
            1 << (k & 31),
            -(n << 23) >> (k & 31),
            3 ** (k & 31),
            i**5,
            td.popcount(-i),
            ~i ^ n,
            int(x * 1e9),
            int(x * 1e9) // 3,
            int(x * 1e9) + i,
            round(x * 1e9),
            math.floor(x * 1e9),
            int(i * 0.1),
            int(i / 7 * 7),
            int(i * 1e8),
            round(i * 0.5),
            math.ceil(n / (i + 1)),
            i32(i * PRIME) // 3,
            td.bitcast(i * 0.1, i32),
        )

    return tabulated(expressions, 31, i32, words(1).astype(i32), floats(2))


@cases
def weak_meets_u32(tier):
    def expressions(h, x, i, n):
        return (
            h * 2_654_435_761 + 1,
            (h ^ (h >> 16)) * 0x85EBCA6B,
            u32(i) * 0x9E3779B9 >> 8,
            u32(i - n) // 3,
            u32(i * PRIME) % 1000,
            h - 1 & 0xFFFF_FFFF,
            1 << (h & 31),
            0xFFFF_FFFF >> (h & 31),
            h % u32(n),
            1 if h > 3_000_000_000 else 2,
            u32(x * 2e9),
            td.bitcast(h / 4_294_967_296, u32),
            td.bitcast(h * 0.5 + i, u32),
        )

    return tabulated(expressions, 13, u32, words(1).astype(u32), floats(2))


@cases
def weak_meets_f64(tier):
    def expressions(d, x, i, n):
        return (
            d * 0.1 + math.pi,
            d * (i + 0.5),
            d * i / n,
            d + x * 0.1,
            d + x * i,
            d * f32(i / 3),
            d * f32(0.1),
            d + i32(i) * PRIME,
            d + i32(x * 1e9),
            f64(x) / 3,
            f64(i) / n,
            f32(d) * 0.1,
            math.sqrt(f64(n)),
            math.sqrt(abs(x)),
        )

    return tabulated(expressions, 14, f64, floats(1, dtype=f64), floats(2))


@cases
def weak_meets_i64(tier):
    def expressions(w, k, i, n):
        return (
            w + 5_000_000_000,
            w * i - n,
            i64(i) * PRIME,
            w + k * k,
            w + k * i,
            i32(i) * PRIME,
            i64(k) << 20,
            w >> i % 70,
            i64(u32(k) * 3),
            i64(u64(w) // 10),
            i32(w),
        )

    return tabulated(expressions, 11, i64, words(1).astype(i64), words(2).astype(i32))


@td.kernel
def weak_parameters(x: Array[f32], k: Array[i32], dt: float, seed: int) -> tuple[float, int]:
    for i in range(len(x)):
        x[i] = x[i] * dt + dt * dt * i + seed
    for i in range(len(k)):
        k[i] = (seed * PRIME + i) % 1009 + k[i] * seed
    return dt * 3 + dt / 7, seed * PRIME


@cases
def parameters_without_widths(tier):
    x, k = floats(1), integers(2)
    return weak_parameters(x, k, 0.1, 123_457), x, k


@td.kernel
def weak_locals(x: Array2D[f32], out: Array[f32]) -> None:
    for i in range(len(out)):
        t, weight, total, hits = 0.0, 1.0, 0, 0
        for j in range(x.shape[1]):
            t += 0.1
            weight *= 0.9
            total += x[i, j] * weight
            hits += x[i, j] > t
        out[i] = total / (hits + 1) + t * i


@cases
def locals_that_start_from_literals(tier):
    weak_locals(floats(1, N, 23), out := np.zeros(N, f32))
    return out


@td.kernel
def weak_sums(k: Array[i32], pixels: Array[u8]) -> tuple[i32, i32, i32, f32, f32, f32, u32]:
    wrapped, squares, positive, brightness, basel, wave, mixed = 0, 0, 0, 0, 0.0, 0.0, 0
    for i in range(len(k)):
        wrapped += k[i]
        squares += i * i * i
        positive += k[i] > 0
        brightness += pixels[i]
        basel += 1.0 / ((i + 1) * (i + 1))
        wave += math.sin(i * 0.01)
        mixed += u32(k[i]) * 3
    return wrapped // 3, squares, positive, brightness / len(k), basel, wave, mixed


@cases
def counters_and_sums(tier):
    return weak_sums(words(1, 5000).astype(i32), words(2, 5000).astype(u8))


@td.kernel
def typed_sums(x: Array[f32], h: Array[u32]) -> tuple[f64, u64, f64]:
    narrow, hashed, wide = 0.0, 0, f64(0)
    for i in range(len(x)):
        narrow += x[i]
        hashed += h[i]
        wide += x[i]
    return narrow, hashed, wide


@cases
def typed_sums_keep_their_width(tier):
    return typed_sums(floats(1, 5000), words(2, 5000).astype(u32))


@td.kernel
def narrowed(d: Array[f64], k: Array[i32], x: Array[f32]) -> None:
    for i in range(len(d)):
        k[i] = int(d[i] * 1e9)
        x[i] = x[i] * f32(d[i])


@cases
def wide_numbers_used_as_narrow_ones(tier):
    narrowed(floats(1, dtype=f64), k := np.zeros(N, i32), x := floats(2))
    return k, x
