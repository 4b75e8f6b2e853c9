"""Pictures as the graphics standards define them, in NumPy."""

import numpy as np


def levels(colours):
    return np.rint(np.clip(np.nan_to_num(colours), 0, 1) * 255).astype(int)


def distance(picture, expected):
    return np.abs(picture.astype(int) - expected).max(axis=-1)


def centres(width, height):
    return np.meshgrid(np.arange(width) + 0.5, np.arange(height) + 0.5)


def clip_of(points, width, height):
    """From pixels, with y down."""
    return (np.asarray(points, float) / [width, height] * [2, -2] + [-1, 1]).astype(np.float32)


def covered(corners, width, height):
    """By the top-left rule, for corners in pixels that lie on sixteenths, so that all of it is exact."""
    x, y = centres(width, height)
    a, b, c = np.asarray(corners, float)
    area = (b[0] - a[0]) * (c[1] - a[1]) - (b[1] - a[1]) * (c[0] - a[0])
    inside = np.full((height, width), area != 0)
    clockwise = (a, b, c) if area > 0 else (a, c, b)
    for p, q in zip(clockwise, clockwise[1:] + clockwise[:1], strict=True):
        side = (q[0] - p[0]) * (y - p[1]) - (q[1] - p[1]) * (x - p[0])
        is_top, is_left = q[1] == p[1] and q[0] > p[0], q[1] < p[1]
        inside &= (side > 0) | ((side == 0) & (is_top or is_left))
    return inside


def weights(clip, width, height):
    """Where each pixel's ray meets a triangle in clip space, and whether that point is in view."""
    clip = np.asarray(clip, float)
    x, y = centres(width, height)
    rays = np.stack([2 * x / width - 1, 1 - 2 * y / height, np.ones_like(x)], axis=-1)
    scaled = rays @ np.linalg.inv(clip[:, [0, 1, 3]])
    depth = scaled @ clip[:, 2]
    return scaled / scaled.sum(axis=-1, keepdims=True), (scaled > 0).all(axis=-1) & (depth >= 0) & (
        depth <= 1
    )


def near_edges(mask):
    padded = np.pad(mask, 1, mode="edge")
    around = np.lib.stride_tricks.sliding_window_view(padded, (3, 3))
    return around.any(axis=(2, 3)) != around.all(axis=(2, 3))
