"""The one module that uses wgpu's private parts. Importing it fails on a release that has moved them."""

from __future__ import annotations

import contextlib
import itertools
from typing import Any

import numpy as np
from wgpu.backends.wgpu_native._api import GPUCommandEncoder, GPUShaderModule, libf
from wgpu.backends.wgpu_native._ffi import ffi, lib
from wgpu.backends.wgpu_native.extras import set_instance_extras

from treadle.drivers.base import Bytes
from treadle.drivers.webgpu.routes import Mapping, Route
from treadle.errors import DeviceError

_tickets = itertools.count(1)
_statuses: dict[int, int] = {}


def _note_mapped(status: int, message: Any, ticket: Any, unused: Any) -> None:
    _statuses[int(ffi.cast("uintptr_t", ticket))] = status


_on_mapped = ffi.callback("void(WGPUMapAsyncStatus, WGPUStringView, void *, void *)", _note_mapped)


def tune_instance() -> None:
    """Leaves out the pass that validates each indirect dispatch, which triples its cost, and OpenGL."""
    # If the user's own code has made the instance already, it stays as it is.
    with contextlib.suppress(RuntimeError):
        set_instance_extras(backends=["Primary"], flags=["DiscardHalLabels"])


class _NativeMapping(Mapping):
    def __init__(self, route: NativeRoute, buffer: Any, nbytes: int) -> None:
        super().__init__(buffer, nbytes)
        self._ticket = next(_tickets)
        request = route.map_request
        request.userdata1 = ffi.cast("void *", self._ticket)
        lib.wgpuBufferMapAsync(buffer._internal, lib.WGPUMapMode_Read, 0, nbytes, request[0])

    def ready(self) -> bool:
        return self._ticket in _statuses

    def bytes(self) -> Bytes:
        if _statuses.pop(self._ticket) != lib.WGPUMapAsyncStatus_Success:
            raise DeviceError(
                "the WebGPU device was lost while results were being read; its contents are gone"
            )
        start = lib.wgpuBufferGetConstMappedRange(self.buffer._internal, 0, self.nbytes)
        return np.frombuffer(ffi.buffer(start, self.nbytes), np.uint8)

    def close(self) -> None:
        lib.wgpuBufferUnmap(self.buffer._internal)


class NativeRoute(Route):
    def __init__(self, device: Any) -> None:
        super().__init__(device)
        self._device = device._internal
        self._queue = device.queue._internal
        self._commands = ffi.new("WGPUCommandBuffer[1]")
        self.map_request = ffi.new("WGPUBufferMapCallbackInfo *")
        self.map_request.mode = lib.WGPUCallbackMode_AllowProcessEvents
        self.map_request.callback = _on_mapped
        self.set_pipeline = lib.wgpuComputePassEncoderSetPipeline
        self.set_bind_group = lib.wgpuComputePassEncoderSetBindGroup
        self.dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups
        self.dispatch_indirect = lib.wgpuComputePassEncoderDispatchWorkgroupsIndirect

    def handle(self, wgpu_object: Any) -> Any:
        return wgpu_object._internal

    def offsets(self, offset: int) -> Any:
        return ffi.new("uint32_t[1]", [offset])

    def shader_module(self, code: str) -> Any:
        """Without wgpu's own bounds checks and loop counters: every access is proved or checked already."""
        encoded = code.encode()
        text = ffi.new("char[]", encoded)
        source = ffi.new("WGPUShaderSourceWGSL *")
        source.chain.sType = lib.WGPUSType_ShaderSourceWGSL
        source.code.data, source.code.length = text, len(encoded)
        descriptor = ffi.new("WGPUShaderModuleDescriptor *")
        descriptor.nextInChain = ffi.cast("WGPUChainedStruct *", source)
        return GPUShaderModule(
            "", libf.wgpuDeviceCreateShaderModuleTrusted(self._device, descriptor, 0), self.device
        )

    def begin(self) -> Any:
        return lib.wgpuDeviceCreateCommandEncoder(self._device, ffi.NULL)

    def public_encoder(self, encoder: Any) -> Any:
        lib.wgpuCommandEncoderAddRef(encoder)
        return GPUCommandEncoder("", encoder, self.device)

    def begin_compute(self, encoder: Any) -> Any:
        return lib.wgpuCommandEncoderBeginComputePass(encoder, ffi.NULL)

    def end_compute(self, compute: Any) -> None:
        lib.wgpuComputePassEncoderEnd(compute)
        lib.wgpuComputePassEncoderRelease(compute)

    def copy(self, encoder: Any, source: Any, start: int, target: Any, offset: int, nbytes: int) -> None:
        lib.wgpuCommandEncoderCopyBufferToBuffer(
            encoder, source._internal, start, target._internal, offset, nbytes
        )

    def clear(self, encoder: Any, buffer: Any, offset: int, nbytes: int) -> None:
        lib.wgpuCommandEncoderClearBuffer(encoder, buffer._internal, offset, nbytes)

    def write(self, buffer: Any, offset: int, data: Bytes | memoryview) -> None:
        libf.wgpuQueueWriteBuffer(self._queue, buffer._internal, offset, ffi.from_buffer(data), data.nbytes)

    def submit(self, encoder: Any) -> None:
        try:
            # The checked call raises for invalid commands, whereas submitting them would abort the process.
            self._commands[0] = libf.wgpuCommandEncoderFinish(encoder, ffi.NULL)
        finally:
            lib.wgpuCommandEncoderRelease(encoder)
        lib.wgpuQueueSubmit(self._queue, 1, self._commands)
        lib.wgpuCommandBufferRelease(self._commands[0])

    def poll(self) -> bool:
        return bool(lib.wgpuDevicePoll(self._device, False, ffi.NULL))

    def map(self, buffer: Any, nbytes: int) -> Mapping:
        return _NativeMapping(self, buffer, nbytes)
