"""Translates the message of a `raise` or an `assert`, which may show numbers known only at run time.

Text is put together at compile time. Each run-time number leaves a field in it, which the host fills in if
the check fails.
"""

from __future__ import annotations

import ast
import builtins
import re
import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from treadle import ir
from treadle.frontend import expressions
from treadle.frontend.arrays import access
from treadle.frontend.builder import Builder
from treadle.frontend.conversions import items_of
from treadle.frontend.scalars import weak
from treadle.frontend.values import (
    ArrayView,
    Closure,
    Data,
    NamedItems,
    Partial,
    Restricted,
    is_encoded,
    number,
    shown,
)
from treadle.lang.bundles import fields_of
from treadle.lang.types import NumberType, StructType, ValueType

_USE_F_STRING = 'Write an f-string, as in `f"bad value at {i}"`.'
_PERCENT = re.compile(r"%(?P<flags>[-+ #0]*)(?P<width>\d*)(?P<precision>\.\d+)?[hlL]?(?P<kind>.?)", re.DOTALL)


class _ShownNumber(NamedTuple):
    value: ir.Value
    spec: str = ""
    as_text: bool = False


_Pieces = list[str | _ShownNumber]


def check(b: Builder, condition: ir.Value, error: type[Exception], message: ast.expr) -> None:
    """Fails unless the condition holds. As in Python, the message is evaluated only if it fails."""
    if condition is ir.TRUE:
        return
    evaluation: ir.Block = []
    scope = dict(b.frame.scope)
    pieces = b.within(evaluation, lambda: _text(b, message))
    if scope != b.frame.scope:
        raise b.error("`:=` cannot stand in a message", "Assign the name before this line.", message)
    text, fields, values = _template(b, pieces, message)
    if condition is ir.FALSE or all(isinstance(each, ir.Get) for each in evaluation):
        b.out += evaluation
    else:
        holders = [ir.Var("shown", value.type) for value in values]
        b.out += (ir.Set(holder, ir.const(holder.type, 0)) for holder in holders)
        b.emit(ir.If(~condition, [*evaluation, *map(ir.Set, holders, values)]))
        values = [b.emit(ir.Get(holder)) for holder in holders]
    b.emit(ir.Check(condition, b.site(error, text)._replace(fields=tuple(fields)), tuple(values)))


def _template(b: Builder, pieces: _Pieces, node: ast.expr) -> tuple[str, list[ir.Field], list[ir.Value]]:
    text, fields, values = "", [], []
    for piece in pieces:
        if isinstance(piece, str):
            text += piece
        else:
            fields.append(ir.Field(len(text), piece.value.type, piece.spec, piece.as_text))
            values.append(piece.value)
    if len(fields) > ir.MOST_FIELDS:
        problem = f"a message can show {ir.MOST_FIELDS} run-time numbers, and this one has {len(fields)}"
        raise b.error(problem, "Show fewer of them.", node)
    return text, fields, values


def printed(b: Builder, call: ast.Call) -> tuple[ir.Site, list[ir.Value]]:
    """Gives the text of a call of `print`, and the run-time numbers that go in its fields."""
    options: dict[str | None, Any] = {"sep": " ", "end": "\n"}
    for keyword in call.keywords:
        value = expressions.evaluate(b, keyword.value)
        if keyword.arg != "flush" and not (keyword.arg in options and isinstance(value, str)):
            raise b.error(
                "`print` in a kernel takes only `sep` and `end`, as strings", "Leave it out.", keyword
            )
        options[keyword.arg] = value
    pieces: _Pieces = []
    for at, item in enumerate(expressions.spread(b, call.args, _value)):
        pieces += [options["sep"] * bool(at), *_formatted(b, item, "s", "", call)]
    text, fields, values = _template(b, [*pieces, options["end"]], call)
    return ir.Site(0, Exception, text, None, fields=tuple(fields)), values


@dataclass
class _Text:
    """A string that has run-time numbers in it."""

    pieces: _Pieces


def _text(b: Builder, node: ast.expr) -> _Pieces:
    return _formatted(b, _value(b, node), "", "", node)


def _joined(pieces: _Pieces) -> str | _Text:
    texts = [piece for piece in pieces if isinstance(piece, str)]
    return "".join(texts) if len(texts) == len(pieces) else _Text(pieces)


def _value(b: Builder, node: ast.expr) -> Any:
    """Evaluates as `expressions.evaluate` does, but also knows the ways of building a string."""
    match node:
        case ast.JoinedStr():
            return _joined([piece for part in node.values for piece in _text(b, part)])
        case ast.FormattedValue():
            value, conversion = _value(b, node.value), chr(node.conversion) if node.conversion > 0 else ""
            spec = _value(b, node.format_spec) if node.format_spec else ""
            return _joined(_formatted(b, value, conversion, spec, node.value))
        case ast.Tuple() if not any(isinstance(item, ast.Starred) for item in node.elts):
            return tuple(_value(b, item) for item in node.elts)
        case ast.BinOp(op=ast.Add() | ast.Mod()):
            return _binary(b, node)
        case ast.Call(func=ast.Attribute(attr="format") as method):
            if isinstance(template := _value(b, method.value), str):
                return _joined(_with_braces(b, template, node))
        case ast.Call(func=ast.Name(id="str" | "repr" | "ascii" | "format" as name), keywords=[]):
            is_builtin = expressions.evaluate(b, node.func) is getattr(builtins, name)
            if is_builtin and 1 <= len(node.args) <= 1 + (name == "format"):
                value, spec = (*(_value(b, each) for each in node.args), "")[:2]
                return _joined(_formatted(b, value, "" if name == "format" else name[0], spec, node))
    return expressions.evaluate(b, node)


def _binary(b: Builder, node: ast.BinOp) -> Any:
    left, right = _value(b, node.left), _value(b, node.right)
    texts = [isinstance(side, (str, _Text)) for side in (left, right)]
    if isinstance(node.op, ast.Mod) and isinstance(left, str):
        return _joined(_with_percents(b, left, right, node))
    if isinstance(node.op, ast.Add) and all(texts):
        return _joined([piece for side in (left, right) for piece in _formatted(b, side, "", "", node)])
    if any(texts):
        raise b.error("a message cannot be put together in this way", _USE_F_STRING, node)
    outer, b.node = b.node, node
    value = expressions.apply(b, node.op, left, right)
    b.node = outer
    return value


def _with_braces(b: Builder, template: str, call: ast.Call) -> _Pieces:
    """Translates `template.format(...)`."""
    positional = expressions.spread(b, call.args, _value)
    named = {keyword.arg: _value(b, keyword.value) for keyword in call.keywords}
    following = iter(positional)

    def expanded(text: str) -> _Pieces:
        pieces: _Pieces = []
        for literal, name, spec, conversion in string.Formatter().parse(text):
            pieces.append(literal)
            if name is not None:
                first, *attributes = name.split(".")
                if first.isdecimal():
                    value = positional[int(first)]
                else:
                    value = named[first] if first else next(following)
                for attribute in attributes:
                    value = access.attribute(value, b, attribute)
                pieces += _formatted(b, value, conversion or "", _joined(expanded(spec or "")), call)
        return pieces

    try:
        return expanded(template)
    except (ValueError, LookupError, StopIteration):
        raise b.error("the fields of this string do not match its arguments", _USE_F_STRING, call) from None


def _with_percents(b: Builder, template: str, given: Any, node: ast.expr) -> _Pieces:
    """Translates `template % given`."""
    values = list(given) if isinstance(given, tuple) else [given]
    fields = [field for field in _PERCENT.finditer(template) if field[0] != "%%"]
    if len(fields) != len(values):
        raise b.error(
            f"this string takes {len(fields)} values, but is given {len(values)}", _USE_F_STRING, node
        )
    pieces: _Pieces = []
    start = 0
    for field, value in zip(fields, values, strict=True):
        pieces += [template[start : field.start()] % (), *_percent_field(b, field, value, node)]
        start = field.end()
    return [*pieces, template[start:] % ()]


def _percent_field(b: Builder, field: re.Match[str], value: Any, node: ast.expr) -> _Pieces:
    """Formats one `%` field, by spelling it in the mini-language of `format`."""
    flags, width, precision, kind = field["flags"], field["width"], field["precision"] or "", field["kind"]
    align = "<" if "-" in flags else ">" * bool(width)
    if kind in ("s", "r", "a"):
        return _formatted(b, value, kind, align + width + precision, node)
    is_whole = kind in tuple("diuoxX") and not precision
    if not (is_whole or kind in tuple("eEfFgG")):
        raise b.error(f"a message cannot have the field `{field[0]}`", _USE_F_STRING, node)
    sign = "+" if "+" in flags else " " * (" " in flags)
    padding = "0" * ("0" in flags and "-" not in flags)
    kind = "d" if kind in "iu" else kind
    spec = f"{'' if padding else align}{sign}{'#' * ('#' in flags)}{padding}{width}{precision}{kind}"
    return _formatted(b, value, "", spec, node)


def _formatted(b: Builder, value: Any, conversion: str, spec: str | _Text, node: ast.expr) -> _Pieces:
    """Translates `format(value, spec)`, after an f-string's conversion such as `!r`."""
    if not isinstance(spec, str):
        raise b.error("a format must be known at compile time", "Write its width and precision out.", node)
    try:
        if isinstance(value, Data) and isinstance(value.type, NumberType):
            # Showing a weak number gives it no width, so it appears as wide as it is computed anyway.
            leaf = weak.tested_leaves(b, value)[0]
            field = ir.Field(0, leaf.type, spec, bool(conversion))
            field.validate()
            known = ir.number_of(leaf)
            return [_ShownNumber(leaf, spec, field.as_text) if known is None else field.text(known)]
        if is_encoded(value):
            return _encoded(b, value, conversion, spec, node)
        if isinstance(value, ValueType) and b.numpy_rules:
            return [format(str(value.dtype), spec)]
        if isinstance(value, _Text):
            pieces = value.pieces
        elif isinstance(value, (Data, tuple)):
            pieces = list(_composite(b, value, node))
        elif isinstance(value, (ArrayView, Restricted, Closure, Partial)):
            raise b.error(f"a message cannot show {shown(value)}", "Show numbers, such as one element.", node)
        else:
            return [b.captures.formatted(value, conversion, spec)]
    except (ValueError, TypeError, KeyError) as error:
        raise b.error(f"this value cannot be formatted: {error}", "Correct its format.", node) from None
    if spec or (isinstance(value, _Text) and conversion not in ("", "s")):
        raise b.error("only single numbers can be formatted at run time", "Give each its own field.", node)
    return pieces


def _encoded(b: Builder, value: Data, conversion: str, spec: str, node: ast.expr) -> _Pieces:
    from treadle.frontend.scalars import dtypes

    real, *rest = dtypes.decoded(b, value)
    if not rest:
        is_half = value.type.dtype.kind == "f" and conversion and not spec
        return (
            [_ShownNumber(real, "half")] if is_half else _formatted(b, number(real), conversion, spec, node)
        )
    if spec:
        if conversion or not re.fullmatch(r"\.\d+[eEfFgG]", spec):
            raise b.error("a complex number takes only a format such as `.3f`", "Show its parts.", node)
        return [_ShownNumber(real, spec), _ShownNumber(rest[0], "+" + spec), "j"]
    has_real = ir.op("ne", ir.bitcast(real, real.type.unsigned), 0)
    needs_sign = has_real & ((ir.bitcast(rest[0], real.type.signed) >= 0) | ir.op("ne", *rest, *rest))
    parts = {"real": real, "plus": needs_sign, "imaginary": rest[0], "end": has_real}
    return [_ShownNumber(leaf, part) for part, leaf in parts.items()]


def _composite(b: Builder, value: Data | tuple[Any, ...], node: ast.expr) -> Iterator[str | _ShownNumber]:
    """Shows a tuple as Python does, a struct as a dataclass, and a vector, matrix or `Fixed` as a list."""
    names: Sequence[str] = ()
    if isinstance(value, NamedItems):
        items, names, ends = list(value), fields_of(value.cls), (f"{value.cls.__name__}(", ")")
    elif isinstance(value, tuple):
        items, ends = list(value), ("(", ",)" if len(value) == 1 else ")")
    elif isinstance(value.type, StructType):
        names, ends = value.type.names, (f"{value.type}(", ")")
        items = [access.attribute(value, b, name) for name in names]
    else:
        items, ends = list(items_of(b, value)), ("[", "]")
    yield ends[0]
    for at, item in enumerate(items):
        yield ", " * bool(at) + (f"{names[at]}=" if names else "")
        yield from _formatted(b, item, "r", "", node)
    yield ends[1]
