"""Flat arrays of words in R32UI textures. All of this belongs on the context's thread."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Literal

import moderngl
import numpy as np

from treadle.backends.base import Allocation, Bytes
from treadle.backends.webgl2.context import Context
from treadle.backends.webgl2.dialect import MOST_ROW, PLACE, preamble, sampler_name

Words = np.ndarray[Any, np.dtype[np.uint32]]
Texel = Literal["word", "colour", "depth"]
NO_FAULTS: Words = np.zeros(1, np.uint32)
_MOST_SPARES = 64
_MOST_SPARE_WORDS = 64 << 20

_REPEAT = f"""
uniform usampler2D {sampler_name(0)};
uniform int period;
layout(location = 0) out uint texel;
void main() {{
  {PLACE}
  texel = texelFetch({sampler_name(0)}, at(place < period ? place : place % period), 0).r;
}}
"""
_ENTRY_AS_POINT = f"""
uniform usampler2D {sampler_name(0)};
uniform vec2 size;
flat out uint word;
void main() {{
  int index = int(texelFetch({sampler_name(0)}, at(2 * gl_VertexID), 0).r);
  word = texelFetch({sampler_name(0)}, at(2 * gl_VertexID + 1), 0).r;
  vec2 position = (vec2(at(index)) + 0.5) / size * 2.0 - 1.0;
  gl_Position = index < 0 ? vec4(4.0, 4.0, 4.0, 1.0) : vec4(position, 0.0, 1.0);
  gl_PointSize = 1.0;
}}
"""
_POINT = """
flat in uint word;
layout(location = 0) out uint texel;
void main() { texel = word; }
"""


class Surface:
    """A texture, and the framebuffer that draws on it. Both are freed with the last reference."""

    def __init__(self, context: Context, size: tuple[int, int], holds: Texel = "word") -> None:
        gl, is_depth = context.gl, holds == "depth"
        self.size = size
        self.words = size[0] * size[1]
        components, dtype = (4, "f1") if holds == "colour" else (1, "u4")
        self.texture: Any = gl.depth_texture(size) if is_depth else gl.texture(size, components, dtype=dtype)
        context.check()
        self.framebuffer: Any = (
            gl.framebuffer([], self.texture) if is_depth else gl.framebuffer([self.texture])
        )


class GlAllocation(Allocation):
    """An array's texture. A draw cannot read its own target, so one that must swaps it for a copy."""

    def __init__(self, surface: Surface, nbytes: int) -> None:
        self.surface = surface
        self.nbytes = nbytes

    @property
    def handle(self) -> GlAllocation:
        return self


class Textures:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._rows: int = min(context.info["GL_MAX_TEXTURE_SIZE"], *context.info["GL_MAX_VIEWPORT_DIMS"])
        self.row = min(1 << self._rows.bit_length() - 1, MOST_ROW)
        """The number of texels in a row. Only a texture of one row is narrower."""
        self.most_words = self.row * self._rows
        self._spares: deque[Surface] = deque()
        start = preamble(self.row)
        self._repeat = context.program(start + _REPEAT)
        self._points = context.program(start + _POINT, start + _ENTRY_AS_POINT)

    def take(self, words: int) -> Surface:
        """Gives a surface with unspecified contents. Raises `MemoryError`."""
        if words > self.most_words:
            raise MemoryError(
                f"{4 * words:,} bytes do not fit in a texture of the GL device; use another tier"
            )
        size = (min(max(words, 1), self.row), max(-(-words // self.row), 1))
        spare = next((each for each in reversed(self._spares) if each.size == size), None)
        if spare:
            self._spares.remove(spare)
            return spare
        try:
            return Surface(self._context, size)
        except MemoryError:
            self.trim()
            return Surface(self._context, size)

    def trim(self) -> None:
        self._spares.clear()
        self._context.collect()
        self._context.finish()

    def give(self, surface: Surface) -> None:
        """Keeps a surface for reuse."""
        spares = self._spares
        spares.append(surface)
        while len(spares) > _MOST_SPARES or sum(each.words for each in spares) > _MOST_SPARE_WORDS:
            spares.popleft()
        self._context.collect()

    def _pieces(self, data: Bytes) -> Iterator[tuple[tuple[int, int, int, int], Bytes]]:
        """Yields the whole rows and then the rest, each with its rectangle."""
        rows, rest = divmod(len(data), 4 * self.row)
        if rows:
            yield (0, 0, self.row, rows), data[: len(data) - rest]
        if rest:
            yield (0, rows, -(-rest // 4), 1), data[-rest:]

    def write(self, surface: Surface, data: Bytes) -> None:
        for rectangle, piece in self._pieces(data):
            surface.texture.write(np.pad(piece, (0, -len(piece) % 4)) if len(piece) % 4 else piece, rectangle)

    def read(self, surface: Surface, out: Bytes) -> None:
        self._context.finish()
        for rectangle, piece in self._pieces(out):
            whole = np.empty(4 * rectangle[2], np.uint8) if len(piece) % 4 else piece
            surface.framebuffer.read_into(whole, rectangle, components=1, dtype="u4")
            if whole is not piece:
                piece[:] = whole[: len(piece)]

    def read_words(self, surface: Surface, count: int) -> Words:
        found = np.empty(count, np.uint32)
        self.read(surface, found.view(np.uint8))
        return found

    def copy(self, source: Surface, target: Surface, period: int | None = None) -> None:
        """Copies one surface to another. With a `period`, the source's first words are repeated."""
        self._repeat.draw(target.framebuffer, [source.texture], period=period or source.words)

    def fill(self, surface: Surface, pattern: bytes) -> None:
        data = np.frombuffer(pattern * (4 if len(pattern) % 4 else 1), np.uint8)
        seed = self.take(len(data) // 4)
        self.write(seed, data)
        self.copy(seed, surface, len(data) // 4)
        self.give(seed)

    def apply(self, journal: Surface, entries: range, target: Surface) -> None:
        """Makes the stores that a journal records."""
        self._points.draw(target.framebuffer, [journal.texture], moderngl.POINTS, entries, size=target.size)

    def reported(self, faults: Surface, draw: Callable[[], None]) -> Words:
        """Draws, and returns each fragment's word in `faults`, or `NO_FAULTS` if all were discarded."""
        self.fill(faults, bytes(4))
        with (survivors := self._context.survivors):
            draw()
        self._context.finish()
        return np.frombuffer(faults.texture.read(), np.uint32) if survivors.samples else NO_FAULTS
