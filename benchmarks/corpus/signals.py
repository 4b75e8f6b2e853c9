"""Signals and images."""

import numpy as np

from benchmarks.corpus.registry import program, singles


@program(4, 17, lambda r, n: (r.random(2**n) + 1j * r.random(2**n),))
def fft(x):
    n = len(x)
    spectrum = x.reshape(1, n)
    while len(spectrum) < n:
        half = spectrum.shape[1] // 2
        turn = np.exp(-1j * np.pi * np.arange(len(spectrum)) / len(spectrum))[:, None]
        even, odd = spectrum[:, :half], turn * spectrum[:, half:]
        spectrum = np.vstack((even + odd, even - odd))
    return spectrum.ravel()


@program(12, 500, lambda r, n: (r.random(n),))
def dft(x):
    k = np.arange(len(x))
    return np.abs(np.exp(-2j * np.pi * np.outer(k, k) / len(x)) @ x)


@program(12, 1200, lambda r, n: (r.integers(0, 256, (n, n + 5, 3), np.uint8),))
def edges(photo):
    grey = 0.299 * photo[..., 0] + 0.587 * photo[..., 1] + 0.114 * photo[..., 2]
    down, across = grey[2:] - grey[:-2], grey[:, 2:] - grey[:, :-2]
    gy, gx = down[:, :-2] + 2 * down[:, 1:-1] + down[:, 2:], across[:-2] + 2 * across[1:-1] + across[2:]
    return np.clip(np.sqrt(gx * gx + gy * gy), 0, 255).astype(np.uint8)


@program(12, 700, lambda r, n: (singles(r, n, n + 3), singles(r, 5, 5)))
def blur(image, weights):
    height, width = image.shape
    wide, out = np.pad(image, len(weights) // 2, mode="edge"), np.zeros_like(image)
    for i in range(weights.shape[0]):
        for j in range(weights.shape[1]):
            out += weights[i, j] * wide[i : i + height, j : j + width]
    return out


@program(12, 1200, lambda r, n: (r.integers(0, 200, (n, n), np.uint8),))
def equalise(image):
    levels = np.cumsum(np.bincount(image.ravel(), minlength=256))
    return (255 * levels / levels[-1]).astype(np.uint8)[image]


@program(10, 700, lambda r, n: (r.random((n, n + 2)), 0.9))
def smooth_both_ways(image, pole):
    out = np.empty_like(image)
    out[:, 0] = image[:, 0]
    for j in range(1, image.shape[1]):
        out[:, j] = pole * out[:, j - 1] + (1 - pole) * image[:, j]
    for i in range(image.shape[0] - 2, -1, -1):
        out[i] = pole * out[i + 1] + (1 - pole) * out[i]
    return out


@program(50, 100_000, lambda r, n: (r.normal(size=n), 30))
def autocorrelation(x, lags):
    x = x - x.mean()
    out = np.zeros(lags)
    for lag in range(lags):
        out[lag] = np.sum(x[lag:] * x[: len(x) - lag])
    return out / out[0]


@program(50, 300_000, lambda r, n: (r.integers(-9000, 9000, n, np.int16), 1.37))
def resample(sound, ratio):
    times = np.arange(int(len(sound) / ratio)) * ratio
    return np.interp(times, np.arange(len(sound)), sound).astype(np.int16)
