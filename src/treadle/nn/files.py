"""Safetensors files: the length of a JSON header, the header, and the arrays' bytes."""

from __future__ import annotations

import json
import math
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from treadle.nn.conversion import refuse_masks, value_of
from treadle.nn.optimiser_states import OptimiserState
from treadle.nn.tensors import Tensor

_DTYPES = {
    "BOOL": np.dtype("?"),
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_READABLE = _DTYPES | {"BF16": _DTYPES["U16"]}
_UNSUPPORTED = ("C64", "F4", "F6_", "F8_")
"""How the names of the format's other types begin."""
_OTHER_KINDS = {
    b"PK\3\4": "it is a zip archive, as torch.save and np.savez write; convert it to safetensors",
    b"version https://git-lfs": "it is a Git LFS pointer; fetch the file with `git lfs pull`",
}
_METADATA = "__metadata__"
_LONGEST_HEADER = 100_000_000


class _Unsupported(ValueError):
    """Nothing is wrong with the file, but a tensor cannot hold one of its arrays."""


def save(state: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Writes a dict of tensors or arrays, such as a `state_dict()`, to a safetensors file.

    An older file at the path is replaced only once the new one is complete.
    """
    if not isinstance(state, Mapping):
        raise TypeError(f"save() takes a dict, such as model.state_dict(), not a {type(state).__name__}")
    state = state.flattened() if isinstance(state, OptimiserState) else state
    arrays = {key: _storable(key, value) for key, value in state.items()}
    # The widest first, so that each array is aligned.
    order = sorted(arrays, key=lambda key: -arrays[key].itemsize)
    header: dict[str, Any] = dict.fromkeys(arrays)
    end = 0
    for key in order:
        array, start = arrays[key], end
        end += array.nbytes
        header[key] = {"dtype": _NAMES[array.dtype], "shape": array.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    target = Path(path).resolve()
    partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}")
    try:
        with partial.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.writelines(arrays[key].tobytes() for key in order)
        partial.replace(target)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def _storable(key: Any, value: Any) -> Any:
    if not isinstance(key, str) or key == _METADATA:
        raise TypeError(f"a key must be a string other than {_METADATA!r}, not {key!r}")
    refuse_masks(value)
    array = np.asarray(value)
    if (dtype := array.dtype.newbyteorder("<")) not in _NAMES:
        raise TypeError(f"`{key}` is a {type(value).__name__} of {array.dtype}; only numbers can be saved")
    return array.astype(dtype, copy=False)


def load(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    """Reads a safetensors file, and gives a dict of its tensors, which go with any device.

    Floats become `f32`, and integers `i32`. A damaged file, or a number that does not fit, is a `ValueError`.
    """
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        try:
            header = _header(file, size)
            start = file.tell()
            _require_tiling({key: _span(key, entry) for key, entry in header.items()}, size - start)
            return {key: _tensor(key, entry, file, start) for key, entry in header.items()}
        except _Unsupported as error:
            raise ValueError(f"{os.fspath(path)} holds an array that tensors cannot: {error}") from None
        except ValueError as error:
            raise ValueError(f"{os.fspath(path)} is not a sound safetensors file: {error}") from None


def _header(file: BinaryIO, size: int) -> dict[str, Any]:
    length = int.from_bytes(file.read(8), "little")
    if length > min(size - 8, _LONGEST_HEADER):
        file.seek(0)
        start = file.read(max(map(len, _OTHER_KINDS)))
        known = (kind for magic, kind in _OTHER_KINDS.items() if start.startswith(magic))
        raise ValueError(next(known, "its header is cut short, or it is another kind of file"))
    try:
        header = json.loads(file.read(length))
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise ValueError("its header is not a JSON object")
    return {key: entry for key, entry in header.items() if key != _METADATA}


def _span(key: str, entry: Any) -> tuple[int, int]:
    match entry:
        case {"dtype": name, "shape": [*shape], "data_offsets": [int(start), int(stop)]}:
            if str(name).startswith(_UNSUPPORTED) and start <= stop:
                return start, stop
            if (dtype := _READABLE.get(str(name))) is None:
                raise ValueError(f"`{key}` has the type {name}, which is none of the format's")
            is_shape = all(type(extent) is int and extent >= 0 for extent in shape)
            if not is_shape or math.prod(shape) * dtype.itemsize != stop - start:
                raise ValueError(
                    f"`{key}` has {stop - start} bytes, which are no {name} array of shape {shape}"
                )
            return start, stop
    raise ValueError(f"`{key}` lacks a dtype, a shape or its two offsets")


def _require_tiling(spans: dict[str, tuple[int, int]], size: int) -> None:
    end = 0
    for key, (start, stop) in sorted(spans.items(), key=lambda pair: pair[1]):
        if start != end:
            raise ValueError(f"`{key}` starts at byte {start}, but what comes before it ends at {end}")
        if stop > size:
            raise ValueError(f"`{key}` is cut short; copy or download the file again")
        end = stop
    if end != size:
        raise ValueError(f"{size - end} bytes follow its last array")


def _tensor(key: str, entry: dict[str, Any], file: BinaryIO, base: int) -> Tensor:
    if (dtype := _READABLE.get(name := entry["dtype"])) is None:
        raise _Unsupported(f"`{key}` has the type {name}; convert it to one of {', '.join(_DTYPES)} and BF16")
    start, stop = entry["data_offsets"]
    file.seek(base + start)
    array = np.frombuffer(file.read(stop - start), dtype)
    if name == "BF16":
        array = (array.astype(np.uint32) << 16).view(np.float32)
    elif name == "BOOL":
        array = array.view(np.uint8) != 0
    try:
        with np.errstate(over="raise"):
            return Tensor(value_of(array.reshape(entry["shape"])), None)
    except (OverflowError, FloatingPointError):
        numbers = array[np.isfinite(array)]
        extreme = max(numbers.min().item(), numbers.max().item(), key=abs)
        raise _Unsupported(
            f"`{key}` cannot become a tensor, since its {array.dtype} {extreme} does not fit "
            f"{'f32' if array.dtype.kind == 'f' else 'i32'}; convert that array, or save the file without it"
        ) from None
    except ValueError as error:
        raise _Unsupported(f"`{key}` cannot become a tensor: {error}") from None
