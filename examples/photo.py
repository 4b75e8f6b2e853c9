"""Levels, blur and edge detection on a photograph, as kernels, checked against NumPy bit for bit.

python examples/photo.py [PHOTO] [-o OUT.png]
"""

import argparse
import importlib.util
import math
import sys
import time
import timeit
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image, ImageOps, ImageStat

import treadle as td
from treadle import Array, Array2D, Array3D, f32, i32, u8

CLIPPED = 0.05
"""The share of values that levels turns fully black, and the share that it turns fully white."""
BELL = np.array([1, 8, 28, 56, 70, 56, 28, 8, 1], np.float32) / 256
EDGE_GAIN = 400.0
FILLED = 1 / 16
"""A picture that spans less than this share of a range of tones is as good as invisible in it."""


@td.kernel
def tonal_range(photo: Array3D[u8], counts: Array[i32], clipped: i32) -> tuple[i32, i32]:
    """The black point and the white point. The first loop is a scatter, and the second two reductions."""
    h, w, channels = photo.shape
    for i in range(h):
        for j in range(w):
            for c in range(channels):
                counts[photo[i, j, c]] += 1
    black, white = 255, 0
    for level in range(256):
        darker, lighter = 0, 0
        for other in range(256):
            darker += counts[other] if other <= level else 0
            lighter += counts[other] if other >= level else 0
        if darker > clipped:
            black = min(black, level)
        if lighter > clipped:
            white = max(white, level)
    # A line drawing is nearly all one tone, and stretching that would leave nothing of it.
    return (black, white) if black < white else (0, 255)


@td.kernel
def levels(photo: Array3D[u8], black: i32, white: i32, out: Array3D[f32]) -> None:
    """Also gives each colour its own plane, which suits vector instructions."""
    _, h, w = out.shape
    for i in range(h):
        for j in range(w):
            for c in range(3):
                out[c, i, j] = td.clamp((photo[i, j, c] - black) / (white - black), 0.0, 1.0)


def nearest(index, length):
    """A kernel may call any plain function."""
    return min(max(index, 0), length - 1)


@td.kernel
def blur(
    image: Array3D[f32], weights: td.Fixed[f32, Literal[9]], down: i32, across: i32, out: Array3D[f32]
) -> None:
    """Along one axis. `td.grid` makes it an error if the loop cannot be proved parallel."""
    planes, h, w = out.shape
    for c, i, j in td.grid(planes, h, w):
        total = 0.0
        for k in range(-4, 5):
            total += weights[k + 4] * image[c, nearest(i + k * down, h), nearest(j + k * across, w)]
        out[c, i, j] = total


@td.kernel
def brightness(image: Array3D[f32], out: Array2D[f32]) -> None:
    h, w = out.shape
    for i, j in td.grid(h, w):
        out[i, j] = 0.299 * image[0, i, j] + 0.587 * image[1, i, j] + 0.114 * image[2, i, j]


@td.kernel
def edges(grey: Array2D[f32], out: Array2D[u8]) -> None:
    """Sobel's operator, drawn dark on white."""
    h, w = out.shape
    for i, j in td.grid(h, w):
        dx, dy = 0.0, 0.0
        for k in range(-1, 2):
            row, column, weight = nearest(i + k, h), nearest(j + k, w), 2 - abs(k)
            dx += weight * (grey[row, nearest(j + 1, w)] - grey[row, nearest(j - 1, w)])
            dy += weight * (grey[nearest(i + 1, h), column] - grey[nearest(i - 1, h), column])
        out[i, j] = td.u8(255 - int(min(EDGE_GAIN * math.sqrt(dx * dx + dy * dy), 255.0)))


def with_treadle(pixels):
    """The photograph goes up once and the edges come down once. Nothing between them waits for the device."""
    size = pixels.shape[:2]
    photo = td.resident(pixels)
    levelled, halfway, blurred = (td.zeros((3, *size)) for _ in range(3))
    grey, drawn = td.zeros(size), td.zeros(size, u8)

    black, white = tonal_range(photo, td.zeros(256, i32), int(CLIPPED * pixels.size))
    levels(photo, black, white, levelled)
    blur(levelled, BELL, 0, 1, halfway)
    blur(halfway, BELL, 1, 0, blurred)
    brightness(blurred, grey)
    edges(grey, drawn)
    return levelled, blurred, drawn.read()


def with_numpy(pixels):
    h, w, _ = pixels.shape
    counts, clipped = np.bincount(pixels.ravel(), minlength=256), int(CLIPPED * pixels.size)
    black = int(np.argmax(np.cumsum(counts) > clipped))
    white = 255 - int(np.argmax(np.cumsum(counts[::-1]) > clipped))
    black, white = (black, white) if black < white else (0, 255)
    planes = pixels.transpose(2, 0, 1).astype(np.float32, order="C")
    levelled = np.clip((planes - black) / (white - black), 0, 1)

    padded = np.pad(levelled, ((0, 0), (4, 4), (4, 4)), mode="edge")
    halfway = sum(weight * padded[:, :, k : k + w] for k, weight in enumerate(BELL))
    blurred = sum(weight * halfway[:, k : k + h] for k, weight in enumerate(BELL))

    grey = np.pad(0.299 * blurred[0] + 0.587 * blurred[1] + 0.114 * blurred[2], 1, mode="edge")
    across, down = grey[:, 2:] - grey[:, :-2], grey[2:] - grey[:-2]
    dx = across[:-2] + 2 * across[1:-1] + across[2:]
    dy = down[:, :-2] + 2 * down[:, 1:-1] + down[:, 2:]
    drawn = 255 - np.minimum(EDGE_GAIN * np.sqrt(dx * dx + dy * dy), 255).astype(np.uint8)
    return levelled, blurred, drawn


def sample_photo():
    """One that scikit-learn ships, found without the second that it takes to import."""
    package = importlib.util.find_spec("sklearn")
    if package is None:
        sys.exit("Name a photograph, or install scikit-learn for its sample.")
    return Path(package.origin).parent / "datasets" / "images" / "china.jpg"


def black_and_white(tones):
    """The values that stand for black and for white, given the distinct ones in order.

    A file of floats or wide integers does not say. It gets the usual range that it fills, or else its own.
    """
    low, high = np.quantile(tones, [0.01, 0.99], method="nearest")
    # A few values far from the rest are hot pixels, or mark where there is no data.
    if high - low > FILLED * (tones[-1] - tones[0]):
        low, high = tones[0], tones[-1]
    for white in (1, 255, 65535):
        if 0 <= low <= high <= white and (high - low > FILLED * white or low == high):
            return 0, white
    return low, max(high, np.nextafter(low, np.inf))


def in_eight_bits(image):
    """Pillow's own conversion clips a grey picture of floats or wide integers, and does not scale it."""
    values = np.asarray(image, np.float64)
    is_visible = np.isfinite(values) & (values != image.info.get("transparency", np.nan))
    black, white = black_and_white(np.unique(values[is_visible])) if is_visible.any() else (0, 1)
    grey = (np.clip(np.nan_to_num(values), black, white) - black) / (white - black)
    return Image.fromarray(np.round(255 * np.dstack([grey, is_visible])).astype(np.uint8))


def on_paper(image):
    """What is transparent becomes white, unless the picture is itself too light to show on that."""
    image = image.convert("RGBA")
    drawn = ImageStat.Stat(image.convert("L"), image.getchannel("A"))
    is_light = drawn.sum[0] > 255 * (1 - FILLED) * drawn.count[0]
    paper = Image.new("RGBA", image.size, "black" if is_light else "white")
    return Image.alpha_composite(paper, image).convert("RGB")


def load(path):
    try:
        # Given a path, Pillow maps the file, and then scrambles a TIFF that is marked as rotated.
        with open(path, "rb") as file, Image.open(file) as image:
            upright = ImageOps.exif_transpose(image)
            return np.asarray(on_paper(in_eight_bits(upright) if upright.mode[0] in "IF" else upright))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        sys.exit(f"Cannot read {path} as a picture: {error}")


def save_sheet(path, pixels, levelled, blurred, drawn):
    levelled, blurred = (
        np.round(255 * image.transpose(1, 2, 0)).astype(np.uint8) for image in (levelled, blurred)
    )
    sheet = np.vstack([np.hstack([pixels, levelled]), np.hstack([blurred, np.dstack([drawn] * 3)])])
    try:
        Image.fromarray(sheet).save(path, "PNG", compress_level=1)
    except OSError as error:
        sys.exit(f"Cannot write {path}: {error}")


def best_seconds(function, pixels):
    return min(timeit.repeat(lambda: function(pixels), number=1, repeat=10 if pixels.size < 1e7 else 2))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photo", nargs="?", type=Path, help="default: a sample from scikit-learn")
    parser.add_argument("-o", "--out", type=Path, default=Path("treadle-photo.png"))
    options = parser.parse_args()
    path = options.photo or sample_photo()
    if path.resolve() == options.out.resolve():
        parser.error(f"the result would replace {path}; name another file with -o")
    pixels = load(path)

    start = time.perf_counter()
    with td.trace() as report:
        stages = [np.asarray(stage) for stage in with_treadle(pixels)]
    first = time.perf_counter() - start
    for name, ours, theirs in zip(("levels", "blur", "edges"), stages, with_numpy(pixels), strict=True):
        if not np.array_equal(ours, theirs):
            sys.exit(f"{name}: {np.count_nonzero(ours != theirs):,} values differ from NumPy's")
    save_sheet(options.out, pixels, *stages)

    ours, theirs = best_seconds(with_treadle, pixels), best_seconds(with_numpy, pixels)
    print(f"Photo    {path.name}, {pixels.shape[1]} x {pixels.shape[0]}")
    print(f"Tier     {next(each for each in td.adapters() if each.tier == report.tier)}")
    print("Check    levels, blur and edges equal NumPy's, bit for bit")
    print(f"Treadle  {1e3 * ours:.2f} ms with transfers, after {first:.2f} s for the first run")
    print(f"NumPy    {1e3 * theirs:.2f} ms, {theirs / ours:.1f} times as long")
    print(f"Wrote    {options.out}: the original, levels, blur and edges")


if __name__ == "__main__":
    main()
