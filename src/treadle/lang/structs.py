"""`@td.struct`: a dataclass with a layout in memory."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import sys
from functools import partial
from typing import Any, ClassVar, TypeVar, dataclass_transform, get_origin

import numpy as np

from treadle.lang.types import StructType, ValueType, resolve_value

C = TypeVar("C", bound=type)


@dataclass_transform(field_specifiers=(dataclasses.field,))
def struct(cls: C) -> C:
    """Makes a class with annotated fields a type that kernels can use, and that is built as a dataclass is.

        @td.struct
        class Particle:
            position: td.vec2
            mass: td.f32 = 1.0

    A struct is a value, so `p = particles[i]` copies the element. On the host, an array of structs is a NumPy
    structured array with the dtype `Particle.dtype`. A field whose type kernels lack is a `TypeError`.
    """
    if not isinstance(cls, type):
        raise TypeError(f"@td.struct goes on a class with annotated fields, not on {cls!r}")
    caller = sys._getframe(1)
    fields: dict[str, ValueType] = {}
    for base in reversed(cls.__mro__[1:]):
        if isinstance(inherited := vars(base).get("__treadle_type__"), StructType):
            fields.update(zip(inherited.names, inherited.items, strict=True))
    annotations = inspect.get_annotations(cls)
    for name, annotation in annotations.items():
        try:
            while isinstance(annotation, str):
                annotation = eval(annotation, caller.f_globals, caller.f_locals)
            annotations[name] = annotation
            origin: object = get_origin(annotation)
            if origin is not ClassVar:
                fields[name] = resolve_value(annotation)
        except (TypeError, NameError) as error:
            raise TypeError(f"field `{name}` of struct {cls.__name__}: {error}") from None
        default = vars(cls).get(name)
        if name in fields and type(default).__hash__ is None:
            setattr(cls, name, dataclasses.field(default_factory=partial(copy.deepcopy, default)))
    if not fields:
        raise TypeError(f"struct {cls.__name__} has no fields; annotate at least one, as in `mass: f32`")
    if "dtype" in fields:
        raise TypeError(f"struct {cls.__name__} cannot have a field called `dtype`; rename it")
    layout = StructType(cls, fields)
    added = {"__treadle_type__": layout, "dtype": layout.dtype, "__array__": _as_array}
    if "__eq__" not in vars(cls):
        added |= {"__eq__": _equal, "__hash__": None}
    if "__dataclass_fields__" not in vars(cls):
        cls.__annotations__ = annotations
        dataclasses.dataclass(cls, eq=False)
    for name, member in added.items():
        setattr(cls, name, member)
    return cls


def _equal(self: Any, other: object) -> bool:
    layout: StructType = self.__treadle_type__
    return type(other) is type(self) and bool(_as_array(self) == layout.pack(layout.flatten(other)))


def _as_array(self: Any, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
    layout: StructType = self.__treadle_type__
    return layout.pack(layout.flatten(self))
