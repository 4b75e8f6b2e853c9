"""The WebGPU driver: one device, its limits, and the transfers to and from it."""

from __future__ import annotations

import contextlib
import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import wgpu

from treadle import cache, ir
from treadle.backends.base import (
    Bytes,
    Code,
    Counters,
    DeviceNumber,
    Download,
    Launch,
    quiet_probing,
)
from treadle.backends.gpu.interface import HARDWARE_MATHS, capacity_for
from treadle.backends.webgpu.buffers import BufferPool, GpuAllocation
from treadle.backends.webgpu.code import (
    ARGUMENT_BYTES,
    FAULT_WORDS,
    TEMPORARY_WORDS,
    WebGpuCode,
)
from treadle.backends.webgpu.launch import LoadedCode
from treadle.backends.webgpu.painter import LoadedDraw, WebGpuPainter
from treadle.backends.webgpu.pipelines import Pipelines
from treadle.backends.webgpu.portable import WgslDriver
from treadle.backends.webgpu.routes import Route
from treadle.backends.webgpu.self_tests import run_self_tests
from treadle.backends.webgpu.stream import STAGING_BYTES, Stream
from treadle.errors import Declined, DeviceError
from treadle.locks import uninterrupted
from treadle.target import Target

_FEATURES = {
    "shader-f64",
    "shader-int64",
    "shader-int64-atomic-all-ops",
    "shader-float32-atomic",
    "subgroup",
    "timestamp-query",
}
_MAX_UNSENT_BYTES = 64 << 20
"""wgpu keeps a copy of each upload until it has run."""
_WORTH_STAGING = 2 << 20
"""Below this, wgpu's own write is quicker, since it needs no submission."""


def open_device() -> Any:
    """Returns the fastest adapter's device, with all its limits. Raises `Declined`."""
    try:
        with quiet_probing():
            with contextlib.suppress(ImportError):  # `_route_for` warns of it.
                from treadle.backends.webgpu.native import tune_instance

                tune_instance()
            adapter = wgpu.gpu.request_adapter_sync(power_preference="high-performance")
            return adapter.request_device_sync(required_features=[*_FEATURES & adapter.features])
    except (RuntimeError, OSError, wgpu.GPUError) as error:
        remedy = "install a Vulkan, Metal or Direct3D 12 driver"
        cause = str(error).strip().rpartition("\n")[2].strip()
        raise Declined(f"no adapter was found; {remedy} ({cause})") from None


def _route_for(device: Any) -> Route:
    try:
        from treadle.backends.webgpu.native import NativeRoute

        if Counters.is_timing and "timestamp-query" in device.features:
            from treadle.backends.webgpu.timestamps import TimedRoute

            return TimedRoute(device)
        return NativeRoute(device)
    except (ImportError, AttributeError) as error:
        message = f"wgpu {wgpu.__version__} is not the release that Treadle was tuned for, so calls cost more"
        warnings.warn(f"{message}: {error}", RuntimeWarning, stacklevel=2)
        return Route(device)


def _padded(nbytes: int) -> int:
    """Copies move whole words."""
    return nbytes + 3 & ~3


def _target_of(device: Any) -> Target:
    """The self-tests run only the first time that this machine's cache meets the device and its driver."""
    info, limits, features = device.adapter.info, device.limits, device.features
    largest = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], ir.I32.highest)
    widest = min(limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"])
    target = Target(
        f64="shader-f64" in features,
        i64="shader-int64" in features,
        i64_atomics="shader-int64-atomic-all-ops" in features,
        f32_atomics="shader-float32-atomic" in features,
        fast_maths=HARDWARE_MATHS,
        cuts_loops="llvmpipe" in info["device"],
        storage_buffers=limits["max-storage-buffers-per-shader-stage"],
        binding_bytes=largest,
        workgroup_size=widest,
        texture_side=limits["max-texture-dimension-2d"],
        shared_bytes=limits["max-compute-workgroup-storage-size"],
    )
    key = ("self-tests", wgpu.__version__, str(dict(info)), sorted(features))
    if not (found := cache.fetch(key)):
        cache.put(key, found := run_self_tests(device, target))
    return target._replace(subgroup_size=found[0], fused_fma=found[1], keeps_fma=found[2])


class WebGpuDriver(WgslDriver):
    def __init__(self, device: Any) -> None:
        info = device.adapter.info
        self.device = device
        self.description = f"{info['device']} ({info['backend_type']}, {info['description']})"
        self.is_software = info["adapter_type"] == "CPU"
        self.has_timestamps = "timestamp-query" in device.features
        try:
            self.route, self.target = _route_for(device), _target_of(device)
        except wgpu.GPUError as error:
            raise DeviceError(f"the WebGPU device is lost or full; request another ({error})") from None
        self.laps = getattr(self.route, "laps", None)
        self.stream = Stream(self, self.route)
        self.pool = BufferPool(self.stream, (128 if self.is_software else 1024) << 20)
        self.pipelines = Pipelines(self.route)
        self.partials = self.stream.create(1 << 16)
        self.arguments = self.stream.create(ARGUMENT_BYTES, "STORAGE | INDIRECT")
        self._loaded: WeakValueDictionary[Code, LoadedCode | LoadedDraw] = WeakValueDictionary()
        self._free_numbers: list[int] = []
        self._next_number = TEMPORARY_WORDS
        self._unsent_bytes = 0

    @property
    def is_gathering(self) -> bool:
        return self.stream.is_gathering

    def load(self, code: Code, numbers: Sequence[Any]) -> Launch:
        if (loaded := self._loaded.get(code)) is None:
            self.stream.require_device()
            kind: Any = LoadedCode if isinstance(code, WebGpuCode) else LoadedDraw
            loaded = self._loaded[code] = kind(self, code)
        return loaded.launch(numbers)

    @functools.cached_property
    def painter(self) -> WebGpuPainter:
        return WebGpuPainter(self)

    @uninterrupted
    def reserve_partials(self, nbytes: int) -> None:
        if nbytes > self.partials.size:
            if nbytes > self.target.binding_bytes:
                raise Declined("its reductions need a larger buffer than the device binds")
            capacity = min(1 << (nbytes - 1).bit_length(), self.target.binding_bytes & ~15)
            self.partials = self.stream.create(capacity)
            self.pool.forget_bindings()

    def bind(self, layout: Any, uniform_bytes: int, modules: Sequence[Any], arrays: Sequence[Any]) -> Any:
        """Returns the bind group of a pipeline whose stages are these `WgslModule`s."""
        own = (self.stream.state, self.partials, self.arguments)
        buffers = [own[at] if at < 0 else arrays[at].buffer for each in modules for at, _ in each.bindings]
        with self.stream.checked():
            if constants := modules[0].constants:
                buffers.append(self.device.create_buffer_with_data(data=constants, usage="UNIFORM"))
            entries = [
                {"binding": 0, "resource": {"buffer": self.stream.uniform_buffer, "size": uniform_bytes}}
            ]
            entries += ({"binding": at, "resource": {"buffer": each}} for at, each in enumerate(buffers, 1))
            return self.device.create_bind_group(layout=layout, entries=entries)

    def new_number(self, type: ir.ScalarType) -> DeviceNumber:
        if self._free_numbers:
            return DeviceNumber(self, self._free_numbers.pop(), type, self._free_numbers)
        address = self._next_number
        if 4 * (FAULT_WORDS + address + 2) > self.stream.state.size:
            self._grow_state()
        self._next_number += 2
        return DeviceNumber(self, address, type, self._free_numbers)

    @uninterrupted
    def _grow_state(self) -> None:
        stream = self.stream
        grown = stream.create(2 * stream.state.size)
        stream.copy(stream.state, 0, grown, 0, stream.state.size)
        stream.state = grown
        self.pool.forget_bindings()

    def read_numbers(self, numbers: Sequence[DeviceNumber]) -> list[ir.Number]:
        data = np.empty(8 * len(numbers), np.uint8)
        regions = [(self.stream.state, 4 * (FAULT_WORDS + each.address), 8) for each in numbers]
        self.stream.read(regions).finish(data)
        return [np.frombuffer(data, each.type.dtype, 1, 8 * at).item() for at, each in enumerate(numbers)]

    def allocate(self, nbytes: int, itemsize: int, *, for_upload: bool = False) -> GpuAllocation:
        allocation = self.pool.take(capacity_for(nbytes, itemsize), for_upload=for_upload)
        allocation.nbytes, allocation.is_idle = nbytes, for_upload
        return allocation

    def expose(self, allocation: Any) -> GpuAllocation:
        """Moves the contents to a buffer that the user may put to any use, and releases the old one."""
        usage, old = wgpu.BufferUsage, allocation.buffer
        drawing = usage.VERTEX | usage.INDEX | usage.INDIRECT | usage.UNIFORM
        exposed = GpuAllocation(self.stream.create(old.size, old.usage | drawing))
        exposed.nbytes, exposed.is_exposed = allocation.nbytes, True
        self.stream.copy(old, 0, exposed.buffer, 0, old.size)
        self.release(allocation)
        return exposed

    def release(self, allocation: Any) -> None:
        self.pool.give(allocation)

    def upload(self, allocation: Any, data: Bytes) -> None:
        if not allocation.is_idle:
            self.stream.submit()
        allocation.is_idle = False
        for start in range(0, len(data), STAGING_BYTES):
            piece = data[start : start + STAGING_BYTES]
            if len(piece) % 4:
                piece = np.concatenate([piece, np.zeros(-len(piece) % 4, np.uint8)])
            if len(data) >= _WORTH_STAGING:
                self.stream.send(allocation.buffer, start, piece)
                continue
            self.stream.write(allocation.buffer, start, piece)
            self._unsent_bytes += max(len(piece), 1 << 16)
            if self._unsent_bytes > _MAX_UNSENT_BYTES:
                self._unsent_bytes = 0
                self.stream.submit(writes_only=True)
                self.stream.wait()

    def download(self, allocation: Any, out: Bytes) -> None:
        """The device copies each piece to a staging buffer while the host empties the one before."""
        previous: tuple[Download, Bytes] | None = None
        for start in range(0, len(out), STAGING_BYTES):
            piece = out[start : start + STAGING_BYTES]
            reading = self.stream.read([(allocation.buffer, start, _padded(len(piece)))])
            if previous:
                previous[0].finish(previous[1])
            previous = reading, piece
        if previous:
            previous[0].finish(previous[1])

    def begin_download(self, allocation: Any) -> Download:
        if not allocation.nbytes:
            return Download(np.empty(0, np.uint8))
        return self.stream.read([(allocation.buffer, 0, _padded(allocation.nbytes))])

    def copy(self, source: Any, target: Any) -> None:
        self.stream.copy(source.buffer, 0, target.buffer, 0, _padded(source.nbytes))
        self.stream.spend(source.nbytes // 4)

    def fill(self, allocation: Any, pattern: bytes) -> None:
        buffer, nbytes = allocation.buffer, _padded(allocation.nbytes)
        if nbytes and not any(pattern):
            self.route.clear(self.stream.encoder(), buffer, 0, nbytes)
        elif nbytes:
            # About the square root of the size is uploaded, so that neither it nor the copies cost much.
            block = math.lcm(len(pattern), 4)
            block *= min(-(-nbytes // block), max(math.isqrt(nbytes) * 512 // block, 1))
            seed = self.allocate(block, 4, for_upload=True)
            self.upload(seed, np.frombuffer(pattern * (block // len(pattern)), np.uint8))
            for start in range(0, nbytes, block):
                self.stream.copy(seed.buffer, 0, buffer, start, min(block, nbytes - start))
            self.release(seed)
        self.stream.spend(nbytes // 4)

    def trim(self) -> None:
        self.pool.trim(0)
        # wgpu frees a buffer only when some later submission ends.
        self.stream.submit(writes_only=True)
        self.stream.wait()

    def abandon(self, reason: str) -> None:
        self.route.abandon()
        self.lose(reason)

    def submit(self) -> None:
        self.stream.submit()

    def poll(self) -> None:
        self.stream.poll()

    def wait(self) -> None:
        self.stream.wait()
