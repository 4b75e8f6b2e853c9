"""Canvases on WebGPU: textures, and the render pipelines that draw on them."""

from __future__ import annotations

import contextlib
import functools
import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import wgpu

from treadle import ir
from treadle.backends.base import Allocation, Bytes, Download, Launch, PendingFault
from treadle.backends.gpu import words
from treadle.backends.painting import Linked, Painter, Stages
from treadle.backends.shaders.interface import uniform_layout
from treadle.backends.webgpu.buffers import Handle
from treadle.backends.webgpu.code import FAULT_WORDS, LAUNCH_FAULT_WORDS
from treadle.backends.webgpu.driver import WebGpuDriver
from treadle.backends.webgpu.emit.wgsl_stages import emit_fragment, emit_vertex
from treadle.backends.webgpu.passes.shader import require_uniforms
from treadle.backends.webgpu.stream import UNIFORM_SLOT, UNIFORM_SLOTS
from treadle.compiler.analysis.known import Known
from treadle.compiler.passes.drawing import stage_shader, uniforms_of
from treadle.errors import Declined
from treadle.locks import uninterrupted
from treadle.target import Limits

_FORMAT = "rgba8unorm"
_ROW_ALIGNMENT = 256
"""Of the rows that a texture is copied to."""
_USAGE = (
    wgpu.TextureUsage.RENDER_ATTACHMENT
    | wgpu.TextureUsage.TEXTURE_BINDING
    | wgpu.TextureUsage.COPY_SRC
    | wgpu.TextureUsage.COPY_DST
)
_OVER = {"src_factor": "one", "dst_factor": "one-minus-src-alpha", "operation": "add"}
_SUM = {"src_factor": "one", "dst_factor": "one", "operation": "add"}
_BLENDS = {None: None, "alpha": {"color": _OVER, "alpha": _OVER}, "add": {"color": _SUM, "alpha": _SUM}}
"""The fragment stage has multiplied its colour by its alpha."""


class Picture(Allocation):
    def __init__(self, device: Any, width: int, height: int) -> None:
        self.size = (width, height, 1)
        self.nbytes = 4 * width * height
        try:
            self.texture = device.create_texture(size=self.size, format=_FORMAT, usage=_USAGE)
        except wgpu.GPUError as error:
            raise MemoryError(
                f"the WebGPU device has no room for a canvas of {width} x {height}; make it smaller ({error})"
            ) from None
        self.view = self.texture.create_view()
        self.background: tuple[float, ...] | None = None
        """A colour that it is still to be cleared to, which the next pass does at no cost."""

    @property
    def handle(self) -> Picture:
        return self

    def begin_pass(self, encoder: Any) -> Any:
        background, self.background = self.background, None
        load = {"load_op": "clear", "clear_value": background} if background else {"load_op": "load"}
        return encoder.begin_render_pass(color_attachments=[{"view": self.view, "store_op": "store", **load}])


def _picture(allocation: Allocation) -> Picture:
    assert isinstance(allocation, Picture)
    return allocation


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
    takes_indices = True

    def __init__(self, driver: WebGpuDriver) -> None:
        super().__init__(driver)
        self.driver = driver
        self.target = driver.target
        self.longest_side = driver.device.limits["max-texture-dimension-2d"]

    def link(self, stages: Stages, on_device: frozenset[int], limits: Limits) -> Linked:
        self.driver.stream.require_device()
        return _Pipeline(self, stages, on_device, limits)

    def encoder(self) -> Any:
        """The stream's, as one of wgpu's own objects. It must not be kept."""
        return self.driver.route.public_encoder(self.driver.stream.encoder())

    def allocate(self, nbytes: int, itemsize: int, *, for_upload: bool = False) -> Allocation:
        self.driver.stream.require_device()
        return Picture(self.driver.device, itemsize // 4, nbytes // itemsize)

    def upload(self, allocation: Allocation, data: Bytes) -> None:
        picture = _picture(allocation)
        self.driver.submit()
        picture.background = None
        layout = {"bytes_per_row": 4 * picture.size[0]}
        with self.driver.stream.checked():
            self.driver.device.queue.write_texture({"texture": picture.texture}, data, layout, picture.size)

    @uninterrupted
    def settled(self, allocation: Allocation) -> Picture:
        """The picture, with every command for it encoded."""
        picture = _picture(allocation)
        if picture.background:
            picture.begin_pass(self.encoder()).end()
        return picture

    @contextlib.contextmanager
    def _rows_of(self, allocation: Allocation) -> Iterator[Allocation]:
        """A copy of the picture in a buffer, with each row padded."""
        picture = self.settled(allocation)
        width, height, _ = picture.size
        row = 4 * width + -4 * width % _ROW_ALIGNMENT
        rows = self.driver.allocate(row * height, 4)
        try:
            place = {"buffer": rows.handle.buffer, "bytes_per_row": row}
            self.encoder().copy_texture_to_buffer({"texture": picture.texture}, place, picture.size)
            yield rows
        finally:
            self.driver.release(rows)

    def download(self, allocation: Allocation, out: Bytes) -> None:
        with self._rows_of(allocation) as rows:
            _unpad(
                functools.partial(self.driver.download, rows), rows.nbytes, _picture(allocation).size[1], out
            )

    def begin_download(self, allocation: Allocation) -> Download:
        with self._rows_of(allocation) as rows:
            return _PaddedRows(self.driver.begin_download(rows), rows.nbytes, _picture(allocation).size[1])

    def poll(self) -> None:
        self.driver.poll()

    def fill(self, allocation: Allocation, pattern: bytes) -> None:
        _picture(allocation).background = tuple(level / 255 for level in pattern)

    @functools.cached_property
    def _sizing(self) -> Launch:
        """Both kinds of draw start their arguments with the corners and the instances, and the rest are 0."""
        arguments = ir.Buffer("arguments", (ir.const(ir.I32, 5),), 4, ir.I32)
        corners, instances = ir.Param("corners", ir.I32), ir.Param("instances", ir.I32)
        values = (corners, ir.op("max", instances, 0), ir.ZERO, ir.ZERO, ir.ZERO)
        stores: ir.Block = [
            words.store(arguments, ir.const(ir.I32, at), each) for at, each in enumerate(values)
        ]
        function = ir.Function("size_draw", (arguments,), (corners, instances), stores)
        code = self.driver.compile(function, frozenset([instances]), ()).code(Known((), ()))
        return self.driver.load(code, (None, None))

    @functools.cached_property
    def _arguments(self) -> Handle:
        return Handle(self.driver.arguments)

    def size_draw(self, corners: int, address: int) -> None:
        """Leaves an indirect draw's arguments in the driver's buffer for those."""
        self._sizing.run(self._arguments, corners, address)


class _Pipeline(Linked):
    def __init__(
        self, painter: WebGpuPainter, stages: Stages, on_device: frozenset[int], limits: Limits
    ) -> None:
        self._painter = painter
        self._driver = driver = painter.driver
        self._indices = stages.indices
        self._arrays = len(stages.vertex.buffers)
        self._indirect = 0 in on_device
        self._uniforms = uniform_layout(uniforms_of(stages.vertex))
        require_uniforms(self._uniforms.size)
        fields = _fields(self._uniforms)
        self._fetched = [(position, *fields[position]) for position in sorted(on_device)]
        """Numbers on the device are copied over their uniforms: a vertex stage cannot bind their buffer."""

        vertex = stage_shader(stages.vertex, driver.target_for(stages.vertex, limits), reports=False)
        fragment = stage_shader(stages.fragment, driver.target_for(stages.fragment, limits), reports=True)
        self._faults = fragment.faults
        self._sources: list[int | None] = []
        """For each storage binding, the position of its buffer, or None for the faults."""
        kinds = [
            (
                wgpu.ShaderStage.VERTEX | wgpu.ShaderStage.FRAGMENT,
                {"type": "uniform", "has_dynamic_offset": True},
            )
        ]
        for shader, stage in ((vertex, wgpu.ShaderStage.VERTEX), (fragment, wgpu.ShaderStage.FRAGMENT)):
            for source, _, writable in shader.bindings:
                self._sources.append(None if writable else shader.function.buffers.index(source))
                kinds.append((stage, {"type": "storage" if writable else "read-only-storage"}))
        device, module = driver.device, driver.route.shader_module
        try:
            self._layout = device.create_bind_group_layout(
                entries=[
                    {"binding": number, "visibility": stage, "buffer": kind}
                    for number, (stage, kind) in enumerate(kinds)
                ]
            )
            self._pipeline = device.create_render_pipeline(
                layout=device.create_pipeline_layout(bind_group_layouts=[self._layout]),
                vertex={"module": module(emit_vertex(vertex)), "entry_point": "main"},
                primitive={"topology": "triangle-list"},
                fragment={
                    "module": module(emit_fragment(fragment, 1 + len(vertex.bindings))),
                    "entry_point": "main",
                    "targets": [{"format": _FORMAT, "blend": _BLENDS[stages.blend]}],
                },
            )
        except wgpu.GPUError as error:
            raise Declined(f"the device's shader compiler could not build it: {error}") from None

    def prepare(self, corners: int) -> Launch:
        return Launch(functools.partial(self._draw, corners), 1 + self._indirect, None, self._indirect)

    def _bind(self, handles: tuple[Handle, ...]) -> Any:
        driver = self._driver
        buffers = [driver.stream.state if at is None else handles[at].buffer for at in self._sources]
        resources = [{"buffer": driver.stream.uniform_buffer, "offset": 0, "size": self._uniforms.size}]
        resources += ({"buffer": buffer, "offset": 0, "size": buffer.size} for buffer in buffers)
        entries = [{"binding": number, "resource": resource} for number, resource in enumerate(resources)]
        with driver.stream.checked():
            group = driver.device.create_bind_group(layout=self._layout, entries=entries)
        driver.pool.remember((self, handles), group)
        return group

    def _draw(self, corners: int, picture: Picture, *passed: Any) -> tuple[int | PendingFault]:
        driver, stream = self._driver, self._driver.stream
        handles, numbers = passed[: self._arrays], passed[self._arrays :]
        if self._indirect:
            self._painter.size_draw(corners, numbers[0])
        slots = -(-self._uniforms.size // UNIFORM_SLOT)
        fault_end = stream.fault_words + (self._faults.words if self._faults else 0)
        if stream.slot + slots > UNIFORM_SLOTS or fault_end > LAUNCH_FAULT_WORDS:
            stream.submit()
        start = stream.slot * UNIFORM_SLOT
        self._uniforms.pack_into(stream.uniforms, start, *numbers, stream.fault_words, 0)
        stream.slot += slots
        for position, offset, nbytes in self._fetched:
            address = 4 * (FAULT_WORDS + numbers[position])
            stream.copy(stream.state, address, stream.uniform_buffer, start + offset, nbytes)
        group = driver.pool.bindings.get((self, handles)) or self._bind(handles)

        fault: int | PendingFault = 0
        if self._faults:
            stream.expect([fault := PendingFault(driver)], self._faults)
        with stream.checked():
            self._encode(picture, group, start, handles, corners, max(numbers[0], 0))
        stream.spend(picture.nbytes // 4 + corners * (1 << 16 if self._indirect else max(numbers[0], 0)))
        return (fault,)

    @uninterrupted
    def _encode(
        self,
        picture: Picture,
        group: Any,
        start: int,
        handles: tuple[Handle, ...],
        corners: int,
        instances: int,
    ) -> None:
        render = picture.begin_pass(self._painter.encoder())
        try:
            render.set_pipeline(self._pipeline)
            render.set_bind_group(0, group, [start])
            if self._indices is not None:
                render.set_index_buffer(handles[self._indices].buffer, "uint32")
            if self._indirect:
                draw = render.draw_indirect if self._indices is None else render.draw_indexed_indirect
                draw(self._driver.arguments, 0)
            else:
                (render.draw if self._indices is None else render.draw_indexed)(corners, instances)
        finally:
            render.end()


def _fields(layout: struct.Struct) -> list[tuple[int, int]]:
    """The offset and size of each number."""
    codes = layout.format
    return [
        (struct.calcsize(codes[:at]), struct.calcsize(f"<{code}"))
        for at, code in enumerate(codes)
        if code not in "<x"
    ]
