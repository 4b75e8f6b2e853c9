"""Textures in the kernel language. Texels are an array of rows, so every tier filters to the same bits."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle import ir
from treadle.lang.intrinsics import parallel
from treadle.lang.markers import f32, u32
from treadle.lang.types import ArrayType, ValueType, scalar_type
from treadle.lang.vectors import ivec2, uvec4, vec2, vec4


@dataclass(frozen=True)
class TextureType:
    """A texel is a `u32` of four bytes with red lowest, an `f32` of grey, or a `vec4`."""

    texel: ValueType = scalar_type(ir.U32)  # noqa: RUF009 - types are immutable

    @property
    def texels(self) -> ArrayType:
        return ArrayType(self.texel, 2)

    def __str__(self) -> str:
        return "Texture"


def size(texels: Any) -> Any:
    return ivec2(texels.shape[1], texels.shape[0])


def load(texels: Any, x: Any, y: Any = None) -> Any:
    column, row = x if y is None else (x, y)
    texel = texels[row, column]
    if texels.dtype == np.uint32:
        levels = vec4(uvec4(texel) >> uvec4(0, 8, 16, 24) & 255)
        # The first product is exact, so this rounds as `levels / 255` does, at less cost.
        return levels * (257 / 65536) + levels * (1 / (255 * 65536))
    if texels.dtype == np.float32:
        return vec4(texel, texel, texel, 1.0)
    return texel


def sample(texels: Any, uv: Any) -> Any:
    height, width = texels.shape
    place = vec2(uv) * vec2(width, height) - 0.5
    left, right, across = _neighbours(place.x, width)
    top, bottom, down = _neighbours(place.y, height)
    upper = _blend(load(texels, left, top), load(texels, right, top), across)
    return _blend(upper, _blend(load(texels, left, bottom), load(texels, right, bottom), across), down)


def _neighbours(place: Any, extent: Any) -> Any:
    """The texels on both sides of a place, and how far it is towards the second. NaN counts as 0."""
    inside = min(place if place > 0.0 else 0.0, float(extent - 1))
    first = max(min(int(inside), extent - 1), 0)
    return first, min(first + 1, extent - 1), inside - float(first)


def _blend(first: Any, second: Any, weight: Any) -> Any:
    """A texel with no weight has no effect, even if it is infinite."""
    return first + (second - first) * weight if weight > 0.0 else first


def convert(image: Any, texels: Any) -> None:
    """A kernel that copies an image of bytes or floats, with one to four channels, to texels."""
    for row, column in parallel(texels.shape[0], texels.shape[1]):
        if image.dtype == np.uint8:
            levels = _channels(image, row, column, uvec4(0, 0, 0, 255), u32) << uvec4(0, 8, 16, 24)
            texels[row, column] = levels.x | levels.y | levels.z | levels.w
        elif texels.ndim == 2:
            texels[row, column] = _channels(image, row, column, vec4(0.0), f32).x
        else:
            colour = _channels(image, row, column, vec4(0.0, 0.0, 0.0, 1.0), f32)
            for channel in range(4):
                texels[row, column, channel] = colour[channel]


def _channels(image: Any, row: Any, column: Any, missing: Any, number: Any) -> Any:
    """A single channel is grey."""
    colour, count = missing, 1 if image.ndim == 2 else image.shape[2]
    for channel in range(4):
        if channel < count or (count == 1 and channel < 3):
            at = min(channel, count - 1)
            colour[channel] = number(image[row, column] if image.ndim == 2 else image[row, column, at])
    return colour
