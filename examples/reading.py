"""Reads the examples' photographs and tables of points, in the forms in which people save them."""

import csv
import math
import re

import numpy as np
from PIL import Image, ImageOps, ImageStat
from running import fail

FILLED = 1 / 16
"""A picture that spans less than this share of a range of tones is as good as invisible in it."""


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


def read_photo(path):
    """Returns bytes with the shape (height, width, 3), the right way up."""
    try:
        # Given a path, Pillow maps the file, and then scrambles a TIFF that is marked as rotated.
        with open(path, "rb") as file, Image.open(file) as image:
            upright = ImageOps.exif_transpose(image)
            return np.asarray(on_paper(in_eight_bits(upright) if upright.mode[0] in "IF" else upright))
    except Image.UnidentifiedImageError:
        fail(f"Cannot read {path} as a picture: Pillow does not know its format; save it as JPEG or PNG")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        fail(f"Cannot read {path} as a picture: {getattr(error, 'strerror', None) or error}")


def number_in(cell):
    try:
        return float(cell)
    except ValueError:
        return None


def table_in(text):
    """Returns the rows of numbers. Lines of words before the first row are a title or a header."""
    # A comment starts with "# ", unlike a spreadsheet's "#N/A".
    lines = [re.sub(r"#( .*)?$", "", line) for line in text.splitlines()]
    last = next((line.strip() for line in reversed(lines) if line.strip()), "")
    delimiter = next((each for each in "\t;|," if each in last), " ")
    rows, first_column = [], 0
    for number, cells in enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1):
        while cells and not cells[-1].strip():
            cells.pop()
        values = [number_in(cell) for cell in cells[first_column:]]
        if not cells:
            continue
        is_words = not any(cell.strip(" +-.")[:1].isdigit() for cell in cells)
        if not rows and (is_words or cells == ["", *map(str, range(len(cells) - 1))]):
            # pandas and R number their rows in a first column that has no name.
            first_column = int(not cells[0])
            continue
        for cell, value in zip(cells[first_column:], values, strict=True):
            if value is None or not math.isfinite(value):
                raise ValueError(f"line {number} has {cell!r} where a number such as -1234.5 must be")
        if rows and len(values) != len(rows[0]):
            raise ValueError(f"line {number} has {len(values)} numbers, and those above have {len(rows[0])}")
        rows.append(values)
    return np.array(rows)


def read_points(path):
    """Returns float32 numbers, with a row for each point, from a .npy file or a text file."""
    try:
        if path.suffix.lower() == ".npy":
            with open(path, "rb") as file:
                points = np.lib.format.read_array(file)
        else:
            points = table_in(path.read_text(encoding="utf-8-sig"))
    except UnicodeError:
        fail(f"Cannot read {path}: it is not UTF-8 text; save it as CSV UTF-8, or with numpy.save")
    except (OSError, ValueError, EOFError, csv.Error) as error:
        fail(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}")
    if points.dtype.kind not in "biuf" or points.ndim != 2 or not points.size:
        fail(f"{path} must hold real numbers, with one row for each point")
    if not (np.abs(points, dtype=float) < 1e15).all():
        fail(f"{path} must hold finite numbers below 1e15, so that float32 can hold their squares")
    return np.ascontiguousarray(points, np.float32)
