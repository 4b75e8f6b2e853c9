"""Translates a `Texture` parameter and its methods, in a kernel, an entry or a shader."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from treadle.frontend import calls
from treadle.frontend.arrays.access import attribute
from treadle.frontend.builder import Builder
from treadle.frontend.conversions import scalar_of
from treadle.frontend.parameters import Declared, declare
from treadle.frontend.registry import intrinsic
from treadle.frontend.values import ArrayView, Data, Partial, is_number, shown
from treadle.lang import textures
from treadle.lang.types import VectorType


@dataclass(frozen=True)
class TextureValue:
    texels: ArrayView


@declare.register
def _declare(type: textures.TextureType, name: str) -> Declared:
    declared = declare(type.texels, name)
    return declared._replace(value=TextureValue(declared.value))


@attribute.register(TextureValue)
def _attribute(owner: TextureValue, b: Builder, name: str) -> Any:
    if name == "size":
        return calls.call(b, textures.size, [owner.texels], {})
    if name not in ("load", "sample"):
        raise b.error(f"a texture has no `{name}`", "It has `load(x, y)`, `sample(uv)` and `size`.")
    return Partial(load if name == "load" else sample, (owner.texels,))


def _is_pair(value: Any) -> bool:
    if isinstance(value, Data):
        return isinstance(value.type, VectorType) and value.type.length == 2
    return isinstance(value, tuple) and len(value) == 2 and all(map(is_number, value))


@intrinsic()
def load(b: Builder, texels: ArrayView, x: Any, y: Any = None) -> Any:
    if not _is_pair(x if y is None else (x, y)):
        raise b.error("`load` takes a column and a row, or an ivec2", "Write `tex.load(x, y)`.")
    return calls.call(b, textures.load, [texels, x, y], {})


@intrinsic()
def sample(b: Builder, texels: ArrayView, uv: Any) -> Any:
    scalar = scalar_of(uv.type) if isinstance(uv, Data) else None
    if not _is_pair(uv) or (scalar and not scalar.is_float):
        remedy = "Give coordinates from 0 to 1, or use `load(x, y)` for a texel."
        raise b.error(f"`sample` takes a vec2, not {shown(uv)}", remedy)
    return calls.call(b, textures.sample, [texels, uv], {})
