"""Records a program's `assert` on a device value, with the Scalars that its message shows."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from treadle import ir
from treadle.errors import CompileError, Span
from treadle.graph.routines import Routine
from treadle.lang.types import scalar_type
from treadle.runtime.scalars import Scalar, apply, as_snapshot, value_type

Piece = tuple[Any, int, str]
"""A part of an f-string: its value, its conversion as `ast` numbers them, and its format."""
_CONVERSIONS = {ord("s"): str, ord("r"): repr, ord("a"): ascii}


def record_assertion(program: str, holds: Scalar, pieces: Iterable[Piece], span: Span) -> None:
    text, fields, shown = "", [], []
    for given, conversion, spec in pieces:
        value, convert = as_snapshot(given), _CONVERSIONS.get(conversion)
        if not isinstance(value, Scalar):
            text += format(convert(value) if convert else value, spec)
            continue
        fields.append(ir.Field(len(text), value_type(value).leaves[0][1].loaded, spec, bool(convert)))
        shown.append(value)
        if value.shape or len(fields) > ir.MOST_FIELDS:
            problem = f"a program's message can show only single numbers, and {ir.MOST_FIELDS} at most"
            raise CompileError(problem, span, "Show the components that matter, as in `{v[0]}`.")
        try:
            fields[-1].validate()
        except ValueError as error:
            raise CompileError(
                f"this value cannot be formatted: {error}", span, "Correct its format."
            ) from None
    condition, values = ir.Param("holds", ir.BOOL), tuple(ir.Param("shown", field.type) for field in fields)
    check = ir.Check(condition, ir.Site(0, AssertionError, text, span, fields=tuple(fields)), values)
    function = ir.Function(program, (), (condition, *values), [check], (condition,))
    apply(Routine.of(function, is_scalar=True), scalar_type(ir.BOOL), [holds, *shown])
