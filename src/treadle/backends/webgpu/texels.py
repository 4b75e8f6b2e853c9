"""Copies a `GPUTexture` to a buffer of texels, in one of the layouts of `TextureType`."""

from __future__ import annotations

import re
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np
import wgpu

from treadle.backends.webgpu.painter import GpuPicture

if TYPE_CHECKING:
    from treadle.backends.webgpu.driver import WebGpuDriver

_SIDE = 8
_SHADER = """
@group(0) @binding(0) var image: texture_2d<f32>;
@group(0) @binding(1) var<storage, read_write> texels: array<{type}>;
@compute @workgroup_size({side}, {side}) fn main(@builtin(global_invocation_id) at: vec3<u32>) {{
  let size = textureDimensions(image);
  if (all(at.xy < size)) {{
    let texel = textureLoad(image, at.xy, 0);
    texels[at.y * size.x + at.x] = {value};
  }}
}}
"""
_pipelines: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


class TexelSource:
    """A texture, or a canvas's picture, that is fit to be copied. Raises `TypeError`."""

    def __init__(self, driver: WebGpuDriver, image: Any) -> None:
        self._driver = driver
        self._texture = texture = (
            driver.painter.settled(image).texture if isinstance(image, GpuPicture) else image
        )
        if texture._device is not driver.device:
            raise TypeError("this GPUTexture belongs to another device; make the td.Runtime with that device")
        if texture.dimension != "2d" or texture.size[2] != 1 or texture.sample_count != 1:
            raise TypeError(
                "a GPUTexture must be 2-D, with one layer and one sample; copy or resolve it to one"
            )
        if texture.format.endswith("int") or "stencil" in texture.format:
            raise TypeError(f"a GPUTexture must have a unorm, snorm or float format, not {texture.format}")
        if not texture.usage & (wgpu.TextureUsage.TEXTURE_BINDING | wgpu.TextureUsage.COPY_SRC):
            raise TypeError("a GPUTexture cannot be read unless its usage has TEXTURE_BINDING or COPY_SRC")
        is_grey = bool(re.match(r"r\d|depth", texture.format))
        is_bytes = bool(re.fullmatch(r"[rgba]+8unorm", texture.format))
        self.shape: tuple[int, ...] = (texture.height, texture.width, *[4] * (not is_bytes and not is_grey))
        self.dtype = np.dtype(np.uint32 if is_bytes else np.float32)
        colour = "vec4(texel.rrr, 1.0)" if is_grey else "texel"
        floats = ("f32", "texel.r") if is_grey else ("vec4<f32>", colour)
        type, value = ("u32", f"pack4x8unorm({colour})") if is_bytes else floats
        self._shader = _SHADER.format(type=type, value=value, side=_SIDE)

    def _pipeline(self) -> Any:
        device, built = self._driver.device, _pipelines.setdefault(self._driver, {})
        if self._shader not in built:
            kinds = [{"texture": {"sample_type": "unfilterable-float"}}, {"buffer": {"type": "storage"}}]
            entries = [{"binding": at, "visibility": "COMPUTE", **kind} for at, kind in enumerate(kinds)]
            layouts = [device.create_bind_group_layout(entries=entries)]
            built[self._shader] = device.create_compute_pipeline(
                layout=device.create_pipeline_layout(bind_group_layouts=layouts),
                compute={"module": device.create_shader_module(code=self._shader), "entry_point": "main"},
            )
        return built[self._shader]

    def copy_to(self, texels: Any) -> None:
        """Submits the copy at once, so that whatever the user submits to the texture next comes after it."""
        driver, texture = self._driver, self._texture
        with driver.stream.checked():
            pipeline, encoder = self._pipeline(), driver.painter.encoder()
            if not texture.usage & wgpu.TextureUsage.TEXTURE_BINDING:
                usage = "TEXTURE_BINDING | COPY_DST"
                texture = driver.device.create_texture(size=texture.size, format=texture.format, usage=usage)
                encoder.copy_texture_to_texture(
                    {"texture": self._texture}, {"texture": texture}, texture.size
                )
            resources = texture.create_view(), {"buffer": texels.buffer}
            entries = [{"binding": at, "resource": each} for at, each in enumerate(resources)]
            group = driver.device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)
            compute = encoder.begin_compute_pass()
            compute.set_pipeline(pipeline)
            compute.set_bind_group(0, group)
            compute.dispatch_workgroups(-(-texture.width // _SIDE), -(-texture.height // _SIDE))
            compute.end()
        driver.submit()
