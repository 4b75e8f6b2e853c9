"""Shows a picture on a window's surface, without leaving the device."""

from __future__ import annotations

from typing import Any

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
    """`context` is a window's WebGPU context, as rendercanvas gives it."""

    def __init__(self, device: Any, context: Any) -> None:
        self._device, self._context = device, context
        # A picture's bytes are shown as they are, as they would be from a PNG.
        format = context.get_preferred_format(device.adapter).removesuffix("-srgb")
        context.configure(device=device, format=format)
        module = device.create_shader_module(code=_STRETCH)
        self._pipeline = device.create_render_pipeline(
            layout="auto",
            vertex={"module": module, "entry_point": "cover"},
            fragment={"module": module, "entry_point": "pick", "targets": [{"format": format}]},
        )
        self._bound: tuple[Any, Any] | None = None
        """The texture view that was last shown, and its bind group."""

    def encode(self, view: Any, encoder: Any) -> None:
        """Encodes a pass that stretches a texture over the window."""
        if not self._bound or self._bound[0] is not view:
            layout, entry = self._pipeline.get_bind_group_layout(0), {"binding": 0, "resource": view}
            self._bound = view, self._device.create_bind_group(layout=layout, entries=[entry])
        surface = self._context.get_current_texture().create_view()
        render = encoder.begin_render_pass(
            color_attachments=[{"view": surface, "load_op": "clear", "store_op": "store"}]
        )
        render.set_pipeline(self._pipeline)
        render.set_bind_group(0, self._bound[1])
        render.draw(3)
        render.end()
