"""Reads and writes DLPack's description of an array that lies in a device's memory.

Such an array is described by a *ghost*: a NumPy array with its address, shape, strides and dtype. NumPy can
tell whether two ghosts overlap, but nothing may read a ghost's elements.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.runtime.host_arrays import HostArray

BYTE = np.dtype(np.uint8)
_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
_BFLOAT = 4
_READ_ONLY = 1
_VERSIONED, _LEGACY = b"dltensor_versioned", b"dltensor"


class _DlTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _DlTensor),
    )


# These have prototypes of their own, since those of `ctypes.pythonapi` belong to the whole process.
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _opened(capsule: object) -> tuple[_DlTensor, int]:
    """Returns what a capsule describes, and its flags."""
    if (name := _name_of(capsule)) == _LEGACY:
        return _DlTensor.from_address(_pointer_of(capsule, name)), 0
    versioned = _VersionedTensor.from_address(_pointer_of(capsule, _VERSIONED))
    if versioned.version[0] != 1:
        raise BufferError(f"it is in version {versioned.version[0]} of DLPack, and Treadle reads version 1")
    return versioned.tensor, versioned.flags


class _Described:
    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__, self.owner = interface, owner


def ghost(
    address: int,
    shape: Sequence[int],
    strides: Sequence[int] | None,
    dtype: np.dtype[Any],
    owner: object,
    *,
    is_read_only: bool,
) -> HostArray:
    """Returns a ghost that keeps `owner` alive. `strides` are in bytes."""
    interface = {
        # An empty array may have no address, for which NumPy would allocate.
        "data": (address or 16, is_read_only),
        "shape": tuple(shape),
        "strides": None if strides is None else tuple(strides),
        "typestr": dtype.str,
        "version": 3,
    }
    return np.asarray(_Described(interface, owner))


def ghost_of(capsule: object, *, is_read_only: bool) -> HostArray:
    """The capsule is left unconsumed, so that it frees the array when its last ghost is gone."""
    tensor, flags = _opened(capsule)
    if tensor.code not in _KINDS or tensor.lanes != 1 or tensor.bits % 8:
        kind = "bfloat16" if tensor.code == _BFLOAT else f"numbers of {tensor.bits} bits"
        raise TypeError(f"the array holds {kind}, which Treadle lacks; convert it to float32 first")
    dtype, rank = np.dtype(f"{_KINDS[tensor.code]}{tensor.bits // 8}"), tensor.ndim
    strides = [each * dtype.itemsize for each in tensor.strides[:rank]] if tensor.strides else None
    address, is_read_only = tensor.data + tensor.byte_offset, is_read_only or bool(flags & _READ_ONLY)
    return ghost(address, tensor.shape[:rank], strides, dtype, capsule, is_read_only=is_read_only)


def capsule_of(array: HostArray, device: tuple[int, int], max_version: tuple[int, int] | None) -> Any:
    """NumPy writes the description, and frees it from any thread. Only the device is ours to fill in."""
    capsule = array.__dlpack__(max_version=max_version)
    _opened(capsule)[0].device[:] = device
    return capsule
