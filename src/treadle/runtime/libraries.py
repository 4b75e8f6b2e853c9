"""What Treadle can ask PyTorch and CuPy beyond DLPack. It never imports either."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple


class ArrayLibrary(NamedTuple):
    stream: Callable[[int], int | None]
    """Gives the current stream on the device of this number, or None if the library is not in use."""
    describe: Callable[[Any], tuple[int, Any, Hashable]]
    """Gives an array's address, its shape, and all else that decides how a call takes it.

    That is far quicker than DLPack, and tells whether a dense array is like one that a call took before.
    """


def _torch_stream(ordinal: int) -> int | None:
    torch = sys.modules.get("torch")
    if not (torch and torch.cuda.is_initialized()):
        return None
    # PyTorch's own compiler and Triton ask in this way, which makes no `Stream` object.
    stream: int = torch._C._cuda_getCurrentRawStream(ordinal)
    return stream


def _describe_tensor(tensor: Any) -> tuple[int, Any, Hashable]:
    try:
        form = (
            tensor.dtype,
            tensor.get_device(),
            tensor.is_contiguous(),
            tensor.requires_grad,
            tensor.is_neg(),
        )
        return tensor.data_ptr(), tensor.shape, form
    except RuntimeError:  # A sparse or nested tensor has no address.
        return 0, (), None


def _cupy_stream(ordinal: int) -> int | None:
    cupy = sys.modules.get("cupy")
    return int(cupy.cuda.get_current_stream(ordinal).ptr) if cupy else None


def _describe_cupy_array(array: Any) -> tuple[int, Any, Hashable]:
    return array.data.ptr, array.shape, (array.dtype, array.data.device_id, array.flags.c_contiguous)


LIBRARIES = {
    "torch": ArrayLibrary(_torch_stream, _describe_tensor),
    "cupy": ArrayLibrary(_cupy_stream, _describe_cupy_array),
}
_IMMUTABLE = ("jax", "jaxlib")


def _packages(kind: type) -> list[str]:
    return [each.__module__.partition(".")[0] for each in kind.__mro__]


def library_of(kind: type) -> ArrayLibrary | None:
    return next((LIBRARIES[package] for package in _packages(kind) if package in LIBRARIES), None)


def is_immutable(kind: type) -> bool:
    return any(package in _IMMUTABLE for package in _packages(kind))


def current_streams(ordinal: int) -> Iterator[int]:
    """Yields the current stream of each library that is in use."""
    return (stream for each in LIBRARIES.values() if (stream := each.stream(ordinal)) is not None)
