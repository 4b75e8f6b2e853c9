"""A function's draws as plain data, and how the host learns from them why a call failed.

A texture is named by its array's position among the function's buffers, or is one of the driver's own.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from treadle import ir
from treadle.graph.pipelines import Blend, Depth
from treadle.symbolic import Expr

SCALARS_TEXTURE, COUNT_TEXTURE = -1, -2
"""The driver's textures for the numbers that pass between draws, and for a loop's uncounted size."""
POSITION_BITS = 8
"""A query has the position of the word that it asks for in these low bits, and a site's rank above them."""


class FragmentCode(NamedTuple):
    source: str
    textures: tuple[int, ...]
    """The texture that each unit reads. In a draw on a canvas, the vertex stage's come first."""
    gives_texel: bool = False
    gives_fault: bool = False


class SerialDraw(NamedTuple):
    """Runs top-level statements. Its fragments give a journal of their stores."""

    shader: FragmentCode
    sections: tuple[tuple[int, int, int], ...]
    """Each texture that is stored to, with the start and the end of its entries in the journal."""


class CheckDraw(NamedTuple):
    """Has a fragment for each iteration of a loop, which gives only its fault."""

    shader: FragmentCode
    iterations: Expr | None
    """The number of iterations, or None if the draw before it leaves that in `COUNT_TEXTURE`."""


class ArrayDraw(NamedTuple):
    """Has a fragment for each element of an array. It runs only if no check has failed."""

    shader: FragmentCode
    texture: int


GlDraw = SerialDraw | CheckDraw | ArrayDraw


class GlCode(NamedTuple):
    draws: tuple[GlDraw, ...]
    arrays: int
    uniforms: str
    """The `struct` format of three words of the driver's, the parameters, and the results' addresses."""
    results: tuple[ir.ScalarType, ...]
    first_result: int
    """The address of the first result in `SCALARS_TEXTURE`."""
    fault_words: int
    """The most words that the numbers of any one message take."""
    uses: tuple[int, ...] = ()


class GlRenderCode(NamedTuple):
    """A draw on a canvas. Its launch takes the picture, any depths, and its stages' arrays."""

    vertex: str
    colours: FragmentCode
    checks: FragmentCode | None
    """The shader that draws a fragment function a second time, for its fault alone, if it can fail."""
    uniforms: str
    """The `struct` format of the draw's numbers, a query, and a zero."""
    arrays: int
    fault_words: int
    blend: Blend
    depth: Depth
    corners: Expr
    uses: tuple[int, ...]


def whole_fault(line_code: int, words: int, ask: Callable[[int], int]) -> int:
    """Finds a fault's site and numbers, given the code of its line.

    `ask` draws again with a query, and gives the word of the first fragment that failed on that line.
    """
    if line_code in (0, ir.CUT_SHORT.code):
        return line_code
    rank = ir.U32.highest - line_code
    code, *found = (ask(rank << POSITION_BITS | position) for position in range(1, words + 2))
    return ir.Fault(code, b"".join(each.to_bytes(4, "little") for each in found))
