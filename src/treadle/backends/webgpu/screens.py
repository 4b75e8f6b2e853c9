"""Shows a picture on a window's surface, without leaving the device."""

from __future__ import annotations

from typing import Any

from treadle.backends.base import Allocation
from treadle.backends.webgpu.painter import WebGpuPainter

_STRETCH = """
@group(0) @binding(0) var picture: texture_2d<f32>;
struct Passed { @builtin(position) place: vec4<f32>, @location(0) share: vec2<f32> }
@vertex fn cover(@builtin(vertex_index) corner: u32) -> Passed {
  let share = 2.0 * vec2(f32(corner & 1u), f32(corner >> 1u));
  return Passed(vec4(2.0 * share.x - 1.0, 1.0 - 2.0 * share.y, 0.0, 1.0), share);
}
@fragment fn pick(passed: Passed) -> @location(0) vec4<f32> {
  let size = textureDimensions(picture);
  return vec4(textureLoad(picture, min(vec2<u32>(passed.share * vec2<f32>(size)), size - 1u), 0).rgb, 1.0);
}
"""


class Screen:
    """`context` is a window's, as rendercanvas gives it."""

    def __init__(self, painter: WebGpuPainter, context: Any) -> None:
        self.painter = painter
        self._context = context
        device = painter.driver.device
        # A picture's bytes are shown as they are, as they would be from a PNG.
        format = context.get_preferred_format(device.adapter).removesuffix("-srgb")
        context.configure(device=device, format=format)
        module = device.create_shader_module(code=_STRETCH)
        self._pipeline = device.create_render_pipeline(
            layout="auto",
            vertex={"module": module, "entry_point": "cover"},
            fragment={"module": module, "entry_point": "pick", "targets": [{"format": format}]},
        )
        self._bound: tuple[Allocation, Any] | None = None

    def show(self, allocation: Allocation) -> None:
        painter, picture = self.painter, self.painter.settled(allocation)
        if not self._bound or self._bound[0] is not picture:
            layout, entry = self._pipeline.get_bind_group_layout(0), {"binding": 0, "resource": picture.view}
            self._bound = picture, painter.driver.device.create_bind_group(layout=layout, entries=[entry])
        surface = {
            "view": self._context.get_current_texture().create_view(),
            "load_op": "clear",
            "store_op": "store",
        }
        render = painter.encoder().begin_render_pass(color_attachments=[surface])
        render.set_pipeline(self._pipeline)
        render.set_bind_group(0, self._bound[1])
        render.draw(3)
        render.end()
        painter.driver.submit()
