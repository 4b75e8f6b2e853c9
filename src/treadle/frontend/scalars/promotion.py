"""NumPy 2's rules for the type of a result. Python's own numbers are weak: they give way to any dtype."""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle.frontend.values import I32, PYTHON, Data, Weak, is_literal
from treadle.lang.types import EncodedType, EnumType, NumberType, ValueType, resolve_value

Dtype = np.dtype[Any]
Promotable = Dtype | type
"""A dtype, or `int`, `float` or `complex` for one of Python's numbers."""

_PYTHON_TYPES: dict[str, type] = {"i": int, "u": int, "f": float, "c": complex}
UINT8, BOOL = np.dtype(np.uint8), np.dtype(bool)


def promotable(type: ValueType, weak: Weak | None = None, is_byte: bool = False) -> Promotable | None:
    """Gives what a `Kind` is to NumPy, or None if it is no single number."""
    if not isinstance(type, (NumberType, EncodedType)):
        return None
    if type.dtype != BOOL and (weak or isinstance(type, EnumType)):
        return _PYTHON_TYPES[type.dtype.kind]
    return UINT8 if is_byte and type == I32 else type.dtype


def type_of(value: Any) -> Promotable:
    if is_literal(value):
        return BOOL if type(value) is bool else type(value)
    assert isinstance(value, Data), value
    found = promotable(value.type, value.weak, value.is_byte)
    assert found is not None, value
    return found


def is_python(value: Any) -> bool:
    """Whether a number would be one of Python's own. A bool is NumPy's if it comes from an array."""
    return (
        is_literal(value)
        or isinstance(type_of(value), type)
        or (type_of(value) == BOOL and not value.is_byte)
    )


def result_type(*types: Promotable) -> Dtype:
    return np.result_type(*(each() if isinstance(each, type) else each for each in types))


def kind_for(dtype: Dtype, is_weak: bool = False) -> tuple[ValueType, Weak | None, bool]:
    """Gives the fields of the `Kind` in which a kernel holds a number of this dtype."""
    if dtype == UINT8:
        return I32, None, True
    is_bool = dtype == BOOL
    return resolve_value(dtype), PYTHON if is_weak and not is_bool else None, is_bool and not is_weak
