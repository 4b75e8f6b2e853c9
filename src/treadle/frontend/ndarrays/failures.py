"""Emits checks whose messages show lengths and shapes, as NumPy's do."""

from __future__ import annotations

from collections.abc import Iterator

from treadle import ir
from treadle.frontend.builder import Builder

Shape = tuple[ir.Value, ...]
Piece = str | ir.Value | Shape


def require(b: Builder, condition: ir.Value, error: type[Exception], *message: Piece) -> None:
    """Fails unless the condition holds. What the present call's numbers decide costs nothing as it runs."""
    if b.sizes.assume(condition):
        return
    text, fields, values = "", [], []
    for piece in _flattened(message):
        if isinstance(piece, (str, ir.Const)):
            text += piece if isinstance(piece, str) else str(piece.value)
        else:
            fields.append(ir.Field(len(text), piece.type))
            values.append(piece)
    condition = ir.FALSE if b.sizes.assume(~condition) else condition
    b.emit(ir.Check(condition, b.site(error, text)._replace(fields=tuple(fields)), tuple(values)))


def refuse(b: Builder, error: type[Exception], message: str) -> Exception:
    """Fails as NumPy does whenever this line runs. Raising what it returns ends the line's translation."""
    b.check(ir.FALSE, error, message)
    return b.error(message, "NumPy refuses this too.")


def _flattened(message: tuple[Piece, ...]) -> Iterator[str | ir.Value]:
    for piece in message:
        if isinstance(piece, tuple):
            yield "("
            yield from [each for extent in piece for each in (",", extent)][1:]
            yield ",)" if len(piece) == 1 else ")"
        else:
            yield piece
