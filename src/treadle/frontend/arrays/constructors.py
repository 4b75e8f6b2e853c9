"""Translates calls of types: casts, and new vectors, matrices, enums, structs and `Fixed` arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import or_
from typing import Any

import numpy as np

from treadle import ir
from treadle.frontend import calls, host
from treadle.frontend.arrays import access, memory
from treadle.frontend.builder import Builder
from treadle.frontend.conversions import cast_leaves, convert, items_of, scalar_of
from treadle.frontend.originals import dataclasses
from treadle.frontend.registry import intrinsic
from treadle.frontend.scalars import arithmetic, casts
from treadle.frontend.scalars.weak import make_fixed
from treadle.frontend.values import (
    ArrayView,
    Data,
    NamedItems,
    constant,
    elements,
    is_encoded,
    is_literal,
    is_number,
    shown,
    zero,
)
from treadle.lang import intrinsics
from treadle.lang.bundles import fields_of, is_handwritten, is_record
from treadle.lang.types import EncodedType, EnumType, NumberType, ShapedType, StructType, fixed_type

_LONGEST_LOCAL = 1 << 16


def construct(b: Builder, callee: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    if callee is slice and 1 <= len(arguments) <= 3:
        return slice(*arguments)
    if isinstance(callee, type) and callee in (int, float, bool) and len(arguments) == 1 and not keywords:
        folded = _fold(callee, arguments[0])
        if folded is not None:
            return folded
        if is_number(arguments[0]) and not b.numpy_rules:
            return casts.BUILTINS[callee](b, arguments[0])
    if (
        b.numpy_rules
        or callee is complex
        or any(is_encoded(x) or isinstance(x, ArrayView) for x in arguments)
        or _is_encoded_type(callee)
    ):
        from treadle.frontend.scalars import python_calls

        if not keywords and (made := python_calls.construct(b, callee, arguments)) is not NotImplemented:
            return made
    if isinstance(callee, type) and issubclass(callee, tuple) and hasattr(callee, "_fields"):
        return _named_tuple(b, callee, arguments, keywords)
    if is_record(callee):
        return _dataclass(b, callee, arguments, keywords)
    if (
        isinstance(callee, type)
        and callee.__module__ in ("builtins", "itertools")
        and callee not in (int, float, bool)
    ):
        raise b.error(
            f"`{callee.__name__}` is not available in a kernel",
            "Write it with loops and the functions of the kernel language.",
        )
    made = host.as_type(b, callee)
    if isinstance(made, StructType):
        return _struct(b, made, arguments, keywords)
    if keywords:
        raise b.error(f"{made} takes no keywords", "Pass its arguments by position.")
    if not arguments:
        return zero(made)
    if isinstance(made, ShapedType):
        return _shaped(b, made, arguments)
    if not isinstance(made, NumberType):
        return convert(b, arguments[0] if len(arguments) == 1 else tuple(arguments), made, "the new value")
    if len(arguments) > 1 or not is_number(arguments[0]):
        raise b.error(
            f"{made} converts one number, not {' and '.join(map(shown, arguments))}",
            "To convert a vector, call a vector type, as in `ivec2(v)`.",
        )
    value = Data(made, cast_leaves(b, arguments[0], made.scalar))
    if isinstance(made, EnumType):
        is_member = reduce(or_, (ir.op("eq", value.leaf, int(member)) for member in made.cls), ir.FALSE)
        b.check(is_member, ValueError, f"the value is not a member of {made}")
    return value


def _is_encoded_type(callee: Any) -> bool:
    is_numpys = isinstance(callee, type) and issubclass(callee, np.number)
    return isinstance(callee, EncodedType) or (is_numpys and np.dtype(callee) not in ir.BY_DTYPE)


def _fold(callee: type, value: Any) -> Any:
    """Converts a literal at compile time, so that `float("inf")` and `int(2.5)` are still literals."""
    try:
        return callee(value) if is_literal(value) or isinstance(value, str) else None
    except (ValueError, OverflowError):
        return None


def _named_tuple(b: Builder, cls: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> NamedItems:
    given = {*cls._fields[: len(arguments)], *keywords}
    defaults = {
        name: host.capture(b, x, name) for name, x in cls._field_defaults.items() if name not in given
    }
    try:
        return NamedItems.of(cls, cls(*arguments, **keywords, **defaults))
    except TypeError as error:
        raise b.error(str(error), f"Its fields are {', '.join(cls._fields)}.") from None


def _dataclass(b: Builder, cls: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> NamedItems:
    fields = fields_of(cls)
    if (
        hasattr(cls, "__post_init__")
        or not cls.__dataclass_params__.init
        or any(is_handwritten(cls, name) for name in ("__new__", "__init__", "__setattr__"))
        or set(calls.signature_of(cls).parameters) != set(fields)
    ):
        raise b.error(f"a kernel cannot run the code that makes a {cls.__name__}", "Make it on the host.")
    try:
        given = calls.signature_of(cls).bind(*arguments, **keywords).arguments
    except TypeError as error:
        raise b.error(f"{cls.__name__}: {error}", f"Its fields are {', '.join(fields)}.") from None
    items = (given[x] if x in given else host.capture(b, b.captures.default(cls, x), x) for x in fields)
    return NamedItems.of(cls, items)


def _components(b: Builder, value: Any, scalar: ir.ScalarType) -> list[ir.Value]:
    if isinstance(value, tuple):
        return [leaf for item in value for leaf in _components(b, item, scalar)]
    if not (isinstance(value, Data) and scalar_of(value.type)):
        value = arithmetic.operand(b, value)
    return list(cast_leaves(b, value, scalar))


def _loaded(b: Builder, value: Any, shape: tuple[int, ...]) -> Any:
    """Loads part of an array as nested tuples, as `vec3(points[i])` needs."""
    if isinstance(value, ArrayView) and shape:
        return tuple(_loaded(b, item, shape[1:]) for item in access.row(b, value, shape[0]))
    return memory.load(b, value)


def _shaped(b: Builder, made: ShapedType, arguments: Sequence[Any]) -> Data:
    if len(arguments) == 1 and isinstance(arguments[0], ArrayView):
        arguments = _loaded(b, arguments[0], made.shape)
    leaves = _components(b, tuple(arguments), made.scalar)
    if len(leaves) not in (1, made.count):
        raise b.error(
            f"{made} takes 1 or {made.count} components, not {len(leaves)}",
            "Add some, or drop some with a swizzle.",
        )
    return Data(made, tuple(leaves * (made.count // len(leaves))))


def _struct(b: Builder, made: StructType, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Data:
    remedy = f"Its fields are {', '.join(made.names)}."
    if hasattr(made.cls, "__post_init__"):
        raise b.error(
            f"{made} has a `__post_init__`, which a kernel cannot run", "Build it in a helper instead."
        )
    if len(arguments) > len(made.names):
        raise b.error(f"{made} has {len(made.names)} fields, but is given {len(arguments)}", remedy)
    given = dict(zip(made.names, arguments, strict=False))
    for name in keywords:
        if name in given or name not in made.names:
            problem = f"is given `{name}` twice" if name in given else f"has no field `{name}`"
            raise b.error(f"{made} {problem}", remedy)
    given.update(keywords)
    leaves: list[ir.Value] = []
    for name, item in zip(made.names, made.items, strict=True):
        if name not in given:
            default = b.captures.default(made.cls, name)
            if default is dataclasses.MISSING:
                raise b.error(f"{made} is missing the field `{name}`", remedy)
            given[name] = host.field_value(b, default, item, name)
        leaves += convert(b, given[name], item, f"field `{name}` of {made}").leaves
    return Data(made, tuple(leaves))


@intrinsic(dataclasses.replace)
def _replace(b: Builder, value: Any, /, **changes: Any) -> Any:
    if isinstance(value, NamedItems) and dataclasses.is_dataclass(value.cls):
        return _dataclass(b, value.cls, (), dict(zip(fields_of(value.cls), value, strict=True)) | changes)
    if not (isinstance(value, Data) and isinstance(value.type, StructType)):
        raise b.error(f"`replace` needs a struct, not {shown(value)}", "Pass a @td.struct value.")
    fields = dict(zip(value.type.names, elements(value), strict=True))
    return _struct(b, value.type, (), fields | changes)


@intrinsic(intrinsics.local)
def _local(b: Builder, type: Any, n: Any) -> Data:
    length = constant(n)
    if not isinstance(length, int) or not 0 < length <= _LONGEST_LOCAL:
        raise b.error(
            f"the size of a local array must be a constant from 1 to {_LONGEST_LOCAL}, not {shown(n)}",
            "Use a literal or a captured number, or pass an array to work in.",
        )
    return zero(fixed_type(host.as_type(b, type), length))


intrinsic(tuple)(lambda b, items, /: tuple(items_of(b, items)))
intrinsic(list)(lambda b, items, /: make_fixed(b, items_of(b, items)))
