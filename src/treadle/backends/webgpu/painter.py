"""Canvases on WebGPU: textures, and the render pipelines that draw on them."""

from __future__ import annotations

import contextlib
import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import wgpu

from treadle.backends.base import Allocation, Bytes, Download, Launch, PendingFault
from treadle.backends.drawing.painter import Painter
from treadle.backends.webgpu.buffers import GpuAllocation
from treadle.backends.webgpu.code import FAULT_WORDS, RenderCode
from treadle.backends.webgpu.pipelines import GpuPipeline
from treadle.backends.webgpu.stream import UNIFORM_SLOT
from treadle.graph.pipelines import Depth
from treadle.locks import uninterrupted
from treadle.symbolic import evaluate

if TYPE_CHECKING:
    from treadle.backends.webgpu.driver import WebGpuDriver

_FORMAT, _DEPTH_FORMAT = "rgba8unorm", "depth32float"
_ROW_ALIGNMENT = 256
"""When a texture is copied to a buffer, each row takes a multiple of this many bytes."""
_USAGE = "RENDER_ATTACHMENT | TEXTURE_BINDING | COPY_SRC | COPY_DST"
_OVER = {"src_factor": "one", "dst_factor": "one-minus-src-alpha", "operation": "add"}
_SUM = {"src_factor": "one", "dst_factor": "one", "operation": "add"}
_BLENDS = {None: None, "alpha": {"color": _OVER, "alpha": _OVER}, "add": {"color": _SUM, "alpha": _SUM}}
"""The fragment stage has multiplied its colour by its alpha."""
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
_SET_DEPTHS = """
@group(0) @binding(0) var depths: texture_2d<u32>;
@vertex fn cover(@builtin(vertex_index) corner: u32) -> @builtin(position) vec4<f32> {
  return vec4(4.0 * f32(corner & 1u) - 1.0, 4.0 * f32(corner >> 1u) - 1.0, 0.0, 1.0);
}
@fragment fn pick(@builtin(position) place: vec4<f32>) -> @builtin(frag_depth) f32 {
  return bitcast<f32>(textureLoad(depths, vec2<u32>(place.xy), 0).r);
}
"""


def _depth_state(depth: Depth) -> dict[str, Any] | None:
    compare = "less-equal" if depth == "test" else "always"
    return {"format": _DEPTH_FORMAT, "depth_write_enabled": True, "depth_compare": compare} if depth else None


class GpuPicture(Allocation):
    def __init__(self, device: Any, width: int, height: int, format: str) -> None:
        self.size = (width, height, 1)
        self.nbytes = 4 * width * height
        try:
            self.texture = device.create_texture(size=self.size, format=format, usage=_USAGE)
        except wgpu.GPUError as error:
            raise MemoryError(
                f"the WebGPU device has no room for a canvas of {width} x {height}; make it smaller ({error})"
            ) from None
        self.view = self.texture.create_view()
        self.background: Any = None
        """A colour or a depth that it is still to be cleared to, which the next pass does at no cost."""

    def attachment(self, prefix: str = "") -> dict[str, Any]:
        """Describes it to a render pass, which must follow. The keys of a depth attachment have a prefix."""
        background, self.background = self.background, None
        load = {"load_op": "load"} if background is None else {"load_op": "clear", "clear_value": background}
        return {"view": self.view} | {prefix + key: x for key, x in (load | {"store_op": "store"}).items()}

    @property
    def handle(self) -> GpuPicture:
        return self


def _unpad(fetch: Callable[[Bytes], None], nbytes: int, height: int, out: Bytes) -> None:
    fetch(padded := out if nbytes == len(out) else np.empty(nbytes, np.uint8))
    if padded is not out:
        out.reshape(height, -1)[:] = padded.reshape(height, -1)[:, : len(out) // height]


class _PaddedRows(Download):
    def __init__(self, rows: Download, nbytes: int, height: int) -> None:
        self._rows = rows
        self._layout = nbytes, height

    def ready(self) -> bool:
        return self._rows.ready()

    def finish(self, out: Bytes) -> None:
        _unpad(self._rows.finish, *self._layout, out)


class WebGpuPainter(Painter):
    _format = _FORMAT

    def __init__(self, driver: WebGpuDriver) -> None:
        super().__init__(driver)
        self.driver = driver

    @functools.cached_property
    def for_depths(self) -> Painter:
        return _DepthPainter(self.driver)

    def _covering(self, code: str, targets: list[Any], **state: Any) -> Any:
        """Returns the pipeline of a shader whose stages are named `cover` and `pick`."""
        module = self.driver.device.create_shader_module(code=code)
        return self.driver.device.create_render_pipeline(
            layout="auto",
            vertex={"module": module, "entry_point": "cover"},
            fragment={"module": module, "entry_point": "pick", "targets": targets},
            **state,
        )

    def _reading(self, pipeline: Any, view: Any) -> Any:
        entries = [{"binding": 0, "resource": view}]
        return self.driver.device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)

    def _cover(self, render: Any, pipeline: Any, group: Any) -> None:
        render.set_pipeline(pipeline)
        render.set_bind_group(0, group)
        render.draw(3)
        render.end()
        self.driver.submit()

    def presenter(self, window: Any) -> Callable[[GpuPicture], None]:
        """Its function stretches a picture over the window, without leaving the device."""
        device, context = self.driver.device, window.get_context("wgpu")
        # A picture's bytes are shown as they are, as they would be from a PNG.
        format = context.get_preferred_format(device.adapter).removesuffix("-srgb")
        context.configure(device=device, format=format)
        pipeline = self._covering(_STRETCH, [{"format": format}])
        bound = functools.lru_cache(maxsize=1)(functools.partial(self._reading, pipeline))

        def show(picture: GpuPicture) -> None:
            group, view = bound(self.settled(picture).view), context.get_current_texture().create_view()
            screen = {"view": view, "load_op": "clear", "store_op": "store"}
            self._cover(self._begin_pass([screen]), pipeline, group)

        return show

    def encoder(self) -> Any:
        """Returns the stream's command encoder as one of wgpu's own objects, which must not be kept."""
        return self.driver.route.public_encoder(self.driver.stream.encoder())

    def _begin_pass(self, colours: list[Any], depths: GpuPicture | None = None) -> Any:
        return self.encoder().begin_render_pass(
            color_attachments=colours,
            depth_stencil_attachment=depths.attachment("depth_") if depths else None,
            timestamp_writes=self.driver.route.timestamp_writes(),
        )

    def begin_drawing(self, picture: GpuPicture, depths: GpuPicture | None = None) -> Any:
        """Begins a render pass on the picture, which also clears it if that is still to be done."""
        return self._begin_pass([picture.attachment()], depths)

    def allocate(self, nbytes: int, itemsize: int, *, for_upload: bool = False) -> Allocation:
        self.driver.stream.require_device()
        return GpuPicture(self.driver.device, itemsize // 4, nbytes // itemsize, self._format)

    def upload(self, picture: Any, data: Bytes) -> None:
        self.driver.submit()
        picture.background = None
        layout = {"bytes_per_row": 4 * picture.size[0]}
        with self.driver.stream.checked():
            self.driver.device.queue.write_texture({"texture": picture.texture}, data, layout, picture.size)

    @uninterrupted
    def settled(self, picture: GpuPicture) -> GpuPicture:
        """Returns the picture, once every command for it is encoded."""
        if picture.background is not None:
            self.begin_drawing(picture).end()
        return picture

    @contextlib.contextmanager
    def _rows_of(self, picture: GpuPicture) -> Iterator[GpuAllocation]:
        """Gives a copy of the picture in a buffer, with each row padded."""
        width, height, _ = self.settled(picture).size
        row = 4 * width + -4 * width % _ROW_ALIGNMENT
        rows = self.driver.allocate(row * height, 4)
        try:
            place = {"buffer": rows.buffer, "bytes_per_row": row}
            self.encoder().copy_texture_to_buffer({"texture": picture.texture}, place, picture.size)
            yield rows
        finally:
            self.driver.release(rows)

    def download(self, picture: Any, out: Bytes) -> None:
        with self._rows_of(picture) as rows:
            _unpad(functools.partial(self.driver.download, rows), rows.nbytes, picture.size[1], out)

    def begin_download(self, picture: Any) -> Download:
        with self._rows_of(picture) as rows:
            return _PaddedRows(self.driver.begin_download(rows), rows.nbytes, picture.size[1])

    def poll(self) -> None:
        self.driver.poll()

    def fill(self, picture: Any, pattern: bytes) -> None:
        picture.background = tuple(level / 255 for level in pattern)


class _DepthPainter(WebGpuPainter):
    _format = _DEPTH_FORMAT

    def begin_drawing(self, picture: GpuPicture, depths: GpuPicture | None = None) -> Any:
        return self._begin_pass([], picture)

    def upload(self, picture: Any, data: Bytes) -> None:
        """Nothing can be copied to a depth texture, so a shader writes it."""
        words = GpuPicture(self.driver.device, picture.size[0], picture.size[1], "r32uint")
        super().upload(words, data)
        with self.driver.stream.checked():
            pipeline = self._covering(_SET_DEPTHS, [], depth_stencil=_depth_state("reset"))
            self._cover(self.begin_drawing(picture), pipeline, self._reading(pipeline, words.view))

    def fill(self, picture: Any, pattern: bytes) -> None:
        (picture.background,) = struct.unpack("<f", pattern)


class LoadedDraw:
    """The render pipeline of one `RenderCode`, which draws of all sizes share. Raises `Declined`."""

    def __init__(self, driver: WebGpuDriver, code: RenderCode) -> None:
        self._driver, self._code = driver, code
        self._uniforms = struct.Struct(code.uniforms)
        self._size_draw = code.sizing and driver.load(code.sizing, (None, None)).run
        self._arguments = GpuAllocation(driver.arguments)
        stages = {"vertex": code.vertex, "fragment": code.fragment}
        targets = [{"format": _FORMAT, "blend": _BLENDS[code.blend]}]
        self._built = GpuPipeline(
            driver.route, stages, fragment={"targets": targets}, depth_stencil=_depth_state(code.depth)
        )
        self._key = object()

    def launch(self, numbers: Sequence[Any]) -> Launch:
        corners, is_indirect = evaluate(self._code.corners, numbers), bool(self._code.sizing)
        return Launch(functools.partial(self._draw, corners), 1 + is_indirect, None, is_indirect)

    def _bind(self, handles: tuple[GpuAllocation, ...]) -> Any:
        modules = self._code.vertex, self._code.fragment
        group = self._driver.bind(self._built.layout, self._uniforms.size, modules, handles)
        self._driver.pool.remember((self._key, handles), group)
        return group

    def _draw(self, corners: int, *passed: Any) -> tuple[int | PendingFault]:
        driver, stream, code = self._driver, self._driver.stream, self._code
        first = 1 + bool(code.depth)
        targets, handles, numbers = (
            passed[:first],
            passed[first:][: code.arrays],
            passed[first + code.arrays :],
        )
        if self._size_draw:
            self._size_draw(self._arguments, corners, numbers[0])
        start = UNIFORM_SLOT * stream.take_slots(self._uniforms.size, code.faults.words if code.faults else 0)
        self._uniforms.pack_into(stream.uniforms, start, *numbers, stream.fault_words, 0)
        for position, offset, nbytes in code.fetched:
            address = 4 * (FAULT_WORDS + numbers[position])
            stream.copy(stream.state, address, stream.uniform_buffer, start + offset, nbytes)
        group = driver.pool.bindings.get((self._key, handles)) or self._bind(handles)

        fault: int | PendingFault = 0
        if code.faults:
            stream.expect([fault := PendingFault(driver)], code.faults)
        indices = None if code.indices is None else handles[code.indices].buffer
        counts = None if code.sizing else (corners, max(numbers[0], 0))
        with stream.checked():
            self._encode(targets, group, start, indices, counts)
        stream.spend(targets[0].nbytes // 4 + corners * (counts[1] if counts else 1 << 16))
        return (fault,)

    @uninterrupted
    def _encode(self, targets: Any, group: Any, start: int, indices: Any, counts: Any) -> None:
        """`counts` are the corners and the instances, or None if the draw is indirect."""
        render = self._driver.painter.begin_drawing(*targets)
        try:
            render.set_pipeline(self._built.pipeline)
            render.set_bind_group(0, group, [start])
            if indices is not None:
                render.set_index_buffer(indices, "uint32")
            if counts:
                (render.draw if indices is None else render.draw_indexed)(*counts)
            else:
                draw = render.draw_indirect if indices is None else render.draw_indexed_indirect
                draw(self._driver.arguments, 0)
        finally:
            render.end()
