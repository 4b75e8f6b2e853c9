"""`Texture`: an image on a runtime's device, and NumPy images in its place."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.backends.base import Driver
from treadle.lang.textures import TextureType
from treadle.lang.types import resolve_value
from treadle.runtime import host_arrays
from treadle.runtime.arguments import Binding, bind
from treadle.runtime.host_arrays import HostArray
from treadle.runtime.residents import Resident
from treadle.runtime.storage import Storage

if TYPE_CHECKING:
    from treadle.lang.vectors import ivec2, vec2, vec4


class _TextureStorage(Storage):
    def handle_on(self, driver: Driver, *, overwrites: bool = False) -> Any:
        if driver not in self.valid and not driver.entry_target(()):
            raise TypeError(
                "a runtime's Texture lives on its WebGPU device, where WebGL2 cannot reach it; pass the "
                'NumPy image instead, or use a canvas with tier="webgpu"'
            )
        return super().handle_on(driver, overwrites=overwrites)


class Texture:
    """An image that `Runtime.texture` has put on its device, and the annotation of a parameter for one.

    Such a parameter also takes a NumPy image, which is uploaded at each call. Compiled code reads a texture
    in two ways, and each gives red, green, blue and alpha as a `vec4`:

    - `tex.load(x, y)` gives one texel, with row 0 on top.
    - `tex.sample(uv)` blends the nearest texels, from (0, 0) at the top left corner to (1, 1) at the bottom
      right. Beyond those the edge repeats.
    """

    __slots__ = ("__weakref__", "_texels")
    _texels: Resident

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("a Texture is made by td.Runtime().texture(image); or pass the NumPy image itself")

    @staticmethod
    def __treadle_parameter__() -> TextureType:
        return TextureType()

    @property
    def size(self) -> Any:
        """The width and the height in texels. In compiled code they are an `ivec2`."""
        return self._texels.shape[1::-1]

    def __treadle_parts__(self) -> tuple[Any, ...]:
        return (self._texels,)

    def __treadle_rebuild__(self, parts: tuple[Any, ...]) -> Texture:
        return texture_of(*parts)

    def __repr__(self) -> str:
        return f"Texture({self.size[0]} x {self.size[1]})"

    if TYPE_CHECKING:

        def load(self, x: int | ivec2, y: int | None = None) -> vec4: ...
        def sample(self, uv: vec2) -> vec4: ...


def texture_of(texels: Any) -> Texture:
    """Wraps texels, which are a Resident, or a host array in a program's argument."""
    made = object.__new__(Texture)
    made._texels = texels
    return made


def blank_texture(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Texture, Storage]:
    """Returns a texture of unspecified texels, and its storage."""
    storage = _TextureStorage(math.prod(shape) * dtype.itemsize, math.prod(shape[1:]) * dtype.itemsize)
    storage.pattern, storage.is_blank = bytes(4), True
    return texture_of(Resident(shape, dtype, storage)), storage


def channels_of(image: Resident | HostArray) -> int:
    """Checks an image's shape and dtype."""
    channels: int = image.shape[2] if image.ndim == 3 else 1
    if image.ndim not in (2, 3) or not 1 <= channels <= 4:
        raise TypeError(
            f"an image has the shape (height, width) or (height, width, 1 to 4), not {image.shape}"
        )
    if image.dtype != np.uint8 and image.dtype.kind != "f":
        raise TypeError(f"an image holds uint8 or floats, not {image.dtype}; convert it with astype()")
    if not image.size:
        raise ValueError(f"an image needs at least one texel, and this one has the shape {image.shape}")
    return channels


def texels_of(value: Any) -> HostArray:
    """Returns an image in one of the layouts of `TextureType`, with no copy if it has one already."""
    image = host_arrays.view_of(np.asanyarray(value) if hasattr(value, "__array_interface__") else value)
    if image is None:
        raise TypeError(f"expected a td.Texture or a NumPy image, but got a {type(value).__name__}")
    channels = channels_of(image)
    host_arrays.require_size(image.shape)
    is_bytes = image.dtype == np.uint8
    image = image.reshape(*image.shape[:2], channels).astype(np.uint8 if is_bytes else np.float32, copy=False)
    if channels == 1 and not is_bytes:
        return image[..., 0]
    if channels < 4:
        full = np.zeros((*image.shape[:2], 4), image.dtype)
        full[..., : 3 if channels == 1 else channels], full[..., 3] = image, 255 if is_bytes else 1
        image = full
    return np.ascontiguousarray(image).view(np.uint32)[..., 0] if is_bytes else image


@bind.register
def _bind_texture(declared: TextureType, value: Any, into: Binding) -> TextureType:
    if isinstance(value, Resident):
        raise TypeError(
            "expected a td.Texture or a NumPy image, but got a Resident; declare the parameter as an "
            "Array2D, or copy it with rt.texture(). If it is an image that a program was given, annotate the "
            "program's parameter as td.Texture"
        )
    texels = value._texels if isinstance(value, Texture) else texels_of(value)
    concrete = TextureType(resolve_value(np.dtype((texels.dtype, texels.shape[2:]))))
    bind(concrete.texels, texels, into)
    return concrete
