"""Puts a title, captions, axes and a key to the colours around an example's pictures."""

import math
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from running import writing

INK = "#222222"


class Axis(NamedTuple):
    """What an edge of a picture measures, with the values at its left and right, or its bottom and top."""

    name: str
    start: float
    end: float

    def ticks(self, most=6):
        """Yields about `most` round values or fewer, each as its share of the edge's length and as text."""
        low, high = sorted((self.start, self.end))
        power = 10.0 ** math.floor(math.log10((high - low) / most))
        step = next(power * each for each in (1, 2, 5, 10) if (high - low) / (power * each) <= most + 1)
        digits = max(6, math.ceil(math.log10(max(abs(low), abs(high)) / power)) + 1)
        for count in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1):
            yield (count * step - self.start) / (self.end - self.start), f"{count * step:.{digits}g}"


class Panel(NamedTuple):
    """A canvas, a Pillow image or an array of bytes, with its caption and its two axes if it has any."""

    picture: Any
    caption: str
    axes: tuple[Axis, Axis] | None = None


def _draw_axes(sheet, box, axes, font):
    (left, top, right, bottom), (across, up), pen, em = box, axes, ImageDraw.Draw(sheet), font.size
    pen.rectangle((left - 1, top - 1, right, bottom), outline=INK)
    for share, text in across.ticks(min(6, 1 + (right - left) // (6 * em))):
        x = left + share * (right - 1 - left)
        pen.line((x, bottom, x, bottom + em / 3), INK)
        pen.text((x, bottom + em / 2), text, INK, font, "ma")
    for share, text in up.ticks(min(6, 1 + (bottom - top) // (3 * em))):
        y = bottom - 1 - share * (bottom - 1 - top)
        pen.line((left - em / 3, y, left - 1, y), INK)
        pen.text((left - em / 2, y), text, INK, font, "rm")
    middle = left + max(right - left, font.getlength(across.name)) / 2
    pen.text((middle, bottom + 2 * em), across.name, INK, font, "ma")
    name = Image.new("L", (math.ceil(font.getlength(up.name)), 2 * em))
    ImageDraw.Draw(name).text((0, 0), up.name, 255, font)
    sheet.paste(INK, (em, max((top + bottom - name.width) // 2, top)), name.rotate(90, expand=True))


def save_picture(path, title, *panels, key=None):
    """Writes the panels, two to a row and at their own size. `key` maps a meaning to its RGB, from 0 to 1."""
    images = [Image.fromarray(np.asarray(panel.picture)).convert("RGB") for panel in panels]
    em = max(16, images[0].width // 64, images[0].height // 64)
    font, title_font = ImageFont.load_default(em), ImageFont.load_default(1.4 * em)
    key, columns, axes = key or {}, min(len(panels), 2), panels[0].axes
    indent = 3 * em + math.ceil(max(font.getlength(text) for _, text in axes[1].ticks())) if axes else 0
    widest = max(images[0].width + 2 * em * bool(axes), *(font.getlength(each.caption) for each in panels))
    width, height = indent + math.ceil(widest) + em, images[0].height + (6 if axes else 3) * em
    key_width = sum(font.getlength(meaning) + 3 * em for meaning in key)
    sheet_width = em + math.ceil(max(columns * width, title_font.getlength(title) + em, key_width))
    key_top = 3 * em + math.ceil(len(panels) / columns) * height
    sheet = Image.new("RGB", (sheet_width, key_top + 2 * em * bool(key)), "white")

    pen = ImageDraw.Draw(sheet)
    pen.text((em, 0.7 * em), title, INK, title_font)
    for number, (panel, image) in enumerate(zip(panels, images, strict=True)):
        left, top = em + indent + number % columns * width, 5 * em + number // columns * height
        pen.text((left, top - 1.7 * em), panel.caption, INK, font)
        sheet.paste(image, (left, top))
        if panel.axes:
            _draw_axes(sheet, (left, top, left + image.width, top + image.height), panel.axes, font)
    left = em
    for meaning, colour in key.items():
        rgb = tuple(round(255 * float(each)) for each in tuple(colour)[:3])
        pen.rectangle((left, key_top, left + em, key_top + em), rgb, INK)
        pen.text((left + 1.5 * em, key_top + em / 2), meaning, INK, font, "lm")
        left += font.getlength(meaning) + 3 * em
    with writing(path) as draft:
        sheet.save(draft, compress_level=1)
