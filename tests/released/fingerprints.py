"""Short texts that stand for the exact contents of numbers and arrays."""

import dataclasses
import hashlib

import numpy as np

import treadle as td


def fingerprints(value, path=""):
    """One text for each number or array inside the value, by its path."""
    if hasattr(value, "read"):
        return fingerprints(value.read(), path)
    if hasattr(value, "requires_grad"):
        return fingerprints(value.data(), path)
    if dataclasses.is_dataclass(value) and not hasattr(value, "dtype"):
        parts = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, dict):
        parts = value
    elif isinstance(value, (tuple, list)):
        parts = dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    elif value is None or isinstance(value, (td.Mesh, td.Texture)):
        return {}
    elif isinstance(value, str):
        return {path: value}
    elif names := (array := np.asarray(value)).dtype.names:
        parts = {name: array[name] for name in names}
    else:
        return {path: _of_array(array)}
    found = {}
    for key, part in parts.items():
        found |= fingerprints(part, f"{path}.{key}" if path else str(key))
    return found


def _of_array(array):
    """A single number is spelled out, and an array is hashed. All NaNs are alike, as their bits may vary."""
    assert array.dtype.kind in "biuf", array
    if array.dtype.kind == "f":
        is_subnormal = (array != 0) & (np.abs(array) < np.finfo(array.dtype).tiny)
        assert not is_subnormal.any(), "a GPU may flush a subnormal number, so no case may give one"
        array = np.where(np.isnan(array), array.dtype.type("nan"), array)
    if not array.ndim:
        return f"{array.dtype.str[1:]} {array.item()!r}"
    digest = hashlib.sha256(array.astype(array.dtype.newbyteorder("<")).tobytes()).hexdigest()
    return f"{array.dtype.str[1:]}{list(array.shape)} {digest[:12]}"
