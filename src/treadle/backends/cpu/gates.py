"""A gate checks a repeated call's arguments in native code, and runs the function if they are as before."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.backends.base import GatedArgument
from treadle.backends.cpu import jit
from treadle.backends.cpu.layouts import SLOT, GateHead, GateRow

_FAST_CALL = 0x80
"""CPython's flag for a built-in that takes an array of arguments."""
_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.py_object)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


def _source() -> tuple[str, list[str]]:
    from treadle.backends.cpu.emit import gate

    return gate.source(jit.host().machine)


@functools.cache
def _definition() -> Any:
    """Returns CPython's description of the built-in, which is never freed."""
    (address,), name = jit.resident_code(_source, "treadle_gate"), ctypes.create_string_buffer(b"gate")
    made = ctypes.create_string_buffer(struct.pack("PPiP", ctypes.addressof(name), address, _FAST_CALL, 0))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((name, made)))
    return made


def new_gate(
    head: dict[GateHead, int], first_slot: int, arguments: Sequence[GatedArgument], kept: object
) -> Callable[..., bool | None]:
    """`first_slot` is the address of the frame's first input. The gate keeps `kept` alive."""
    head |= {GateHead.ARGUMENTS: len(arguments), GateHead.NONE: id(None)}
    words, alive = [head[field] for field in GateHead], [kept]
    for value, position, type, flags, writes in arguments:
        row = {GateRow.CLASS: id(value.__class__), GateRow.PLACE: first_slot + SLOT * position}
        if type is None:
            alive += [value.dtype, shape := np.array(value.shape, np.int64)]
            row |= {GateRow.KIND: ord("a"), GateRow.DTYPE: id(value.dtype), GateRow.FLAGS: flags}
            row |= {GateRow.RANK: value.ndim, GateRow.SHAPE: shape.ctypes.data}
            row |= {GateRow.BYTES: value.nbytes, GateRow.WRITES: writes}
        elif type.is_float:
            row[GateRow.KIND] = ord("f")
        else:
            highest = min(type.highest, np.iinfo(np.int64).max)
            row |= {GateRow.KIND: ord("i"), GateRow.LOWEST: type.lowest, GateRow.HIGHEST: highest}
        words += (row.get(field, 0) for field in GateRow)
    # A built-in holds whatever it is given as its module.
    gate: Callable[..., Any] = _new_builtin(_definition(), struct.pack(f"={len(words)}q", *words), alive)
    return gate
