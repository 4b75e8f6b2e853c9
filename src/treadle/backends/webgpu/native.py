"""The one module that uses wgpu's private parts. Importing it fails on a release that has moved them."""

from __future__ import annotations

import contextlib
import copy
import itertools
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from wgpu import GPUError
from wgpu.backends.wgpu_native._api import GPUAdapter, GPUCommandEncoder, GPUObjectBase, GPUShaderModule, libf
from wgpu.backends.wgpu_native._ffi import ffi, lib
from wgpu.backends.wgpu_native.extras import set_instance_extras

from treadle.backends.base import Bytes
from treadle.backends.host import copy_bytes
from treadle.backends.webgpu.routes import Mapping, Route

_tickets = itertools.count(1)
_statuses: dict[int, int] = {}
_interruptions: list[BaseException] = []
_counters: list[Any] = []
"""They are never freed, since a callback may write to one after its route is gone."""


def _note_mapped(status: int, message: Any, ticket: Any, unused: Any) -> None:
    _statuses[int(ffi.cast("uintptr_t", ticket))] = status


def _note_finished(status: int, message: Any, counter: Any, number: Any) -> None:
    ffi.cast("uint64_t *", counter)[0] = int(ffi.cast("uintptr_t", number))


def _callback(status: str, note: Callable[..., None]) -> Any:
    """Ctrl-C may strike inside a callback, where cffi would swallow it and the news would be lost."""

    def try_again(kind: Any, error: BaseException, traceback: Any) -> None:
        _interruptions.append(error)
        note(*list(traceback.tb_frame.f_locals.values())[:4])

    return ffi.callback(f"void({status}, WGPUStringView, void *, void *)", note, onerror=try_again)


def _parse_types_quickly() -> None:
    """For each new type string cffi parses all wgpu's typedefs again, in 30 ms. Those it names will do."""
    parser = ffi._parser
    parse = type(parser)._parse

    def parse_briefly(text: str) -> Any:
        brief = copy.copy(parser)
        named = {f"typedef {word}" for word in re.findall(r"\w+", text)}
        brief._declarations = dict.fromkeys(named & parser._declarations.keys())
        return parse(brief, text)

    parser._parse = parse_briefly


# With a cffi that is built otherwise the first call is slower, and nothing else changes.
with contextlib.suppress(AttributeError):
    _parse_types_quickly()

_on_mapped = _callback("WGPUMapAsyncStatus", _note_mapped)
_on_finished = _callback("WGPUQueueWorkDoneStatus", _note_finished)


def tune_instance() -> None:
    """Leaves out the pass that validates each indirect dispatch, which triples its cost, and OpenGL."""
    # If the user's own code has made the instance already, it stays as it is.
    with contextlib.suppress(RuntimeError):
        set_instance_extras(backends=["Primary"], flags=["DiscardHalLabels"])


class _NativeMapping(Mapping):
    def __init__(self, route: NativeRoute, buffer: Any, nbytes: int, mode: int) -> None:
        super().__init__(buffer, nbytes)
        self._route, self._after = route, route.submitted
        self._ticket = next(_tickets)
        request = route.map_request
        request.userdata1 = ffi.cast("void *", self._ticket)
        lib.wgpuBufferMapAsync(buffer._internal, mode, 0, nbytes, request[0])

    def ready(self) -> bool:
        return self._ticket in _statuses

    def _range(self, find: Callable[..., Any]) -> Bytes:
        if _statuses.pop(self._ticket) != lib.WGPUMapAsyncStatus_Success:
            raise GPUError("its memory could not be mapped")
        # A lost device frees even its mapped buffers, and asking for their bytes would abort the process.
        # Only a loss since the last poll can do that, so a waiting read does not ask.
        if self.is_stale:
            self._route.require_device()
        return np.frombuffer(ffi.buffer(find(self.buffer._internal, 0, self.nbytes), self.nbytes), np.uint8)

    def bytes(self) -> Bytes:
        # What is read was copied by the submission just before the mapping began, which saves a fence.
        self._route.known_finished = max(self._route.known_finished, self._after)
        return self._range(lib.wgpuBufferGetConstMappedRange)

    def put(self, data: Bytes) -> None:
        copy_bytes(self._range(lib.wgpuBufferGetMappedRange)[: len(data)], data)

    def close(self) -> None:
        lib.wgpuBufferUnmap(self.buffer._internal)


class NativeRoute(Route):
    def __init__(self, device: Any) -> None:
        super().__init__(device)
        self._device = device._internal
        self._queue = device.queue._internal
        self._commands = ffi.new("WGPUCommandBuffer[1]")
        on_poll = {"mode": lib.WGPUCallbackMode_AllowProcessEvents}
        self.map_request = ffi.new("WGPUBufferMapCallbackInfo *", on_poll | {"callback": _on_mapped})
        _counters.append(ffi.new("uint64_t *"))
        self._finished = _counters[-1]
        self.submitted = self.known_finished = 0
        self._probe = device.create_buffer(size=4, usage="COPY_DST")
        self._fence = ffi.new("WGPUQueueWorkDoneCallbackInfo *", on_poll | {"callback": _on_finished})
        self._fence.userdata1 = self._finished
        self.set_pipeline = lib.wgpuComputePassEncoderSetPipeline
        self.set_bind_group = lib.wgpuComputePassEncoderSetBindGroup
        self.dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups
        self.dispatch_indirect = lib.wgpuComputePassEncoderDispatchWorkgroupsIndirect

    @property
    def seconds_per_tick(self) -> float:
        return 1e-9 * float(lib.wgpuQueueGetTimestampPeriod(self._queue))

    def handle(self, wgpu_object: Any) -> Any:
        return wgpu_object._internal

    def offsets(self, offset: int) -> Any:
        return ffi.new("uint32_t[1]", [offset])

    def shader_module(self, code: str) -> Any:
        """Leaves out wgpu's own bounds checks and loop counters, since every access is proved or checked."""
        encoded = code.encode()
        text = ffi.new("char[]", encoded)
        source = ffi.new("WGPUShaderSourceWGSL *")
        source.chain.sType = lib.WGPUSType_ShaderSourceWGSL
        source.code.data, source.code.length = text, len(encoded)
        descriptor = ffi.new("WGPUShaderModuleDescriptor *")
        descriptor.nextInChain = ffi.cast("WGPUChainedStruct *", source)
        module = libf.wgpuDeviceCreateShaderModuleTrusted(self._device, descriptor, 0)
        return GPUShaderModule("", module, self.device)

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

    def write(self, buffer: Any, offset: int, data: Bytes) -> None:
        libf.wgpuQueueWriteBuffer(self._queue, buffer._internal, offset, ffi.from_buffer(data), data.nbytes)

    def submit(self, encoder: Any) -> None:
        try:
            # The checked call raises for invalid commands, whereas submitting them would abort the process.
            self._commands[0] = libf.wgpuCommandEncoderFinish(encoder, ffi.NULL)
        finally:
            lib.wgpuCommandEncoderRelease(encoder)
        lib.wgpuQueueSubmit(self._queue, 1, self._commands)
        lib.wgpuCommandBufferRelease(self._commands[0])
        self.submitted += 1

    def require_device(self) -> None:
        """Asks by an empty write, since wgpu never frees a command buffer that was not submitted."""
        libf.wgpuQueueWriteBuffer(self._queue, self._probe._internal, 0, self._finished, 0)

    def fence(self) -> None:
        if self.known_finished < self.submitted:
            self._fence.userdata2 = ffi.cast("void *", self.submitted)
            lib.wgpuQueueOnSubmittedWorkDone(self._queue, self._fence[0])

    def poll(self) -> int:
        # Its own result is no use: it says that the queue is empty while work is still running.
        lib.wgpuDevicePoll(self._device, False, ffi.NULL)
        if _interruptions:
            raise _interruptions.pop()
        self.known_finished = max(self.known_finished, self._finished[0])
        return self.submitted - self.known_finished

    def abandon(self) -> None:
        GPUObjectBase._release = GPUAdapter._release = lambda self: None

    def map(self, buffer: Any, nbytes: int, *, writes: bool = False) -> Mapping:
        return _NativeMapping(self, buffer, nbytes, lib.WGPUMapMode_Write if writes else lib.WGPUMapMode_Read)
