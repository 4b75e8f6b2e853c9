"""The host's own arrays: anything with the buffer protocol or CPU DLPack, in any layout."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.lib.stride_tricks import as_strided

from treadle.backends.base import Bytes
from treadle.ir.types import MAX_ELEMENTS

HostArray = np.ndarray[Any, Any]

_DLPACK_HOST = (1, 3, 11)
"""`kDLCPU`, and the host memory that is pinned for a GPU: `kDLCUDAHost` and `kDLROCMHost`."""
_LARGEST_ELEMENT = 1 << 16


class ArrayLike(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...


def view_of(value: Any) -> HostArray | None:
    """Returns a NumPy view of the value's memory, or None if it is no array. Raises `TypeError`."""
    if isinstance(value, np.ndarray):
        if type(value) is not np.ndarray and hasattr(value, "mask"):
            raise TypeError("a masked array's mask would be ignored; pass `a.filled(value)` or `a.data`")
        return np.asarray(value)
    if isinstance(value, np.generic):
        return None
    if type(value).__module__.partition(".")[0] == "pandas" and type(value).__name__ == "Series":
        return np.asarray(value)
    if callable(getattr(value, "__dlpack_device__", None)):
        try:
            if int(value.__dlpack_device__()[0]) not in _DLPACK_HOST:
                raise TypeError("the array is on another library's device; copy it to the CPU first")
            return _from_dlpack(value)
        except (BufferError, RuntimeError, ValueError) as error:
            raise TypeError(f"the array cannot be shared: {error}") from None
    try:
        return np.asarray(memoryview(value))
    except (TypeError, ValueError):
        return np.asarray(value) if getattr(value, "__array_interface__", None) else None


def _from_dlpack(value: Any) -> HostArray:
    """PyTorch negates and conjugates lazily, with flags on the tensor that DLPack does not carry.

    The memory of such a view does not hold its values. It gives a copy, which is read-only so that no write
    is lost.
    """
    if not (hasattr(value, "resolve_neg") and (value.is_neg() or value.is_conj())):
        return np.from_dlpack(value)
    resolved = np.from_dlpack(value.resolve_conj().resolve_neg())
    resolved.flags.writeable = False
    return resolved


def why_no_array(value: Any) -> str:
    """Describes a value that is no array, with a remedy, to complete the words "but got"."""
    kind = type(value)
    if kind.__module__.startswith("dask."):
        return "a Dask collection; compute() it, call this in map_blocks, or use treadle.dask"
    if hasattr(kind, "resident"):
        return f"a {kind.__name__}; pass its resident()"
    if hasattr(kind, "__cuda_array_interface__") and not hasattr(kind, "__dlpack__"):
        return f"a {kind.__name__}, which has no DLPack; pass cupy.asarray() or torch.as_tensor() of it"
    if getattr(value, "ndim", None) == 0 and not isinstance(value, np.generic):
        return "a single value with no axes; give it one, as np.reshape(value, 1) does"
    return f"a value of type {kind.__name__}; make it an array with np.asarray() or td.resident()"


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative and not dtype.names else dtype.newbyteorder("=")


def dense(array: HostArray) -> HostArray:
    """Returns the array if it is contiguous, aligned and in native byte order, and otherwise such a copy."""
    flags, dtype = array.flags, native(array.dtype)
    if flags.c_contiguous and flags.aligned and dtype == array.dtype:
        return array
    return np.array(array, dtype, order="C")


def bytes_of(contiguous: HostArray) -> Bytes:
    return contiguous.reshape(-1).view(np.uint8)


def row_bytes(array: ArrayLike) -> int:
    """Returns an upper bound on an element's size, whichever trailing axes a kernel counts in it."""
    return min(
        array.dtype.itemsize * math.prod(max(extent, 1) for extent in array.shape[1:]), _LARGEST_ELEMENT
    )


def require_size(shape: tuple[int, ...]) -> None:
    if max((math.prod(shape), *shape)) > MAX_ELEMENTS:
        raise ValueError(
            f"an array of shape {shape} is too large: it may have at most {MAX_ELEMENTS:,} elements. "
            "Split it, and call the kernel on each part"
        )


def overlap(first: HostArray, second: HostArray) -> bool:
    try:
        return bool(np.shares_memory(first, second, max_work=1 << 16))  # type: ignore[arg-type, unused-ignore]
    except np.exceptions.TooHardError:
        return True


def overlaps_itself(array: HostArray) -> bool:
    """Whether two elements may share bytes, as in a broadcast or a sliding window."""
    if array.flags.c_contiguous:
        return False
    axes = sorted((abs(stride), extent) for stride, extent in zip(array.strides, array.shape, strict=True))
    reach = array.itemsize
    for stride, extent in axes:
        if extent > 1 and stride < reach:
            return True
        reach += stride * (extent - 1)
    return False


def view_at(
    array: HostArray, offset: int, shape: Sequence[int], strides: Sequence[int], *, writeable: bool = True
) -> HostArray:
    """Returns a view that starts `offset` bytes after an array's first element, which may be outside it."""
    first = as_strided(array, (2,), (offset,))[1:]
    return np.asarray(as_strided(first, shape, strides, writeable=writeable))
