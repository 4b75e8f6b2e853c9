"""The WebGPU driver: one device, its limits, and the transfers to and from it."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import wgpu

from treadle import ir
from treadle.backends.base import (
    Allocation,
    Bytes,
    Code,
    Compilation,
    Counters,
    DeviceNumber,
    Download,
    Driver,
    Finished,
    Launch,
    quiet_probing,
)
from treadle.backends.shaders.interface import HARDWARE_MATHS
from treadle.backends.webgpu.buffers import BufferPool, GpuAllocation
from treadle.backends.webgpu.code import (
    ARGUMENT_SLOTS,
    FAULT_WORDS,
    SLOT_BYTES,
    TEMPORARY_WORDS,
    RenderCode,
    WebGpuCode,
    capacity_for,
)
from treadle.backends.webgpu.launch import LoadedCode
from treadle.backends.webgpu.painter import WebGpuPainter
from treadle.backends.webgpu.pipelines import Pipelines
from treadle.backends.webgpu.routes import Route
from treadle.backends.webgpu.self_tests import fma_is_fused, subgroup_size
from treadle.backends.webgpu.stream import STAGING_BYTES, Stream
from treadle.errors import Declined, DeviceError
from treadle.locks import uninterrupted
from treadle.target import Limits, Target

_FEATURES = ("shader-f64", "shader-int64", "shader-int64-atomic-all-ops", "subgroup", "timestamp-query")
_MAX_UNSENT_BYTES = 64 << 20
"""wgpu keeps a copy of each upload until it has run."""
_WORTH_STAGING = 2 << 20
"""Below this, wgpu's own write is quicker, since it needs no submission."""


def open_device() -> Any:
    """The fastest adapter's device, with all its limits. Raises `Declined`."""
    try:
        with quiet_probing():
            try:
                from treadle.backends.webgpu.native import tune_instance

                tune_instance()
            except ImportError:
                pass  # `_route_for` says so.
            adapter = wgpu.gpu.request_adapter_sync(power_preference="high-performance")
            return adapter.request_device_sync(
                required_features=[f for f in _FEATURES if f in adapter.features]
            )
    except (RuntimeError, OSError, wgpu.GPUError) as error:
        raise Declined(
            f"no adapter was found; install a Vulkan, Metal or Direct3D 12 driver ({str(error).strip()})"
        ) from None


def _route_for(device: Any) -> Route:
    try:
        from treadle.backends.webgpu.native import NativeRoute

        if Counters.is_timing and "timestamp-query" in device.features:
            from treadle.backends.webgpu.timestamps import TimedRoute

            return TimedRoute(device)
        return NativeRoute(device)
    except (ImportError, AttributeError) as error:
        message = (
            f"wgpu {wgpu.__version__} is not the release that Treadle was tuned for, so calls cost "
            f"more: {error}"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return Route(device)


def _gpu(allocation: Allocation) -> GpuAllocation:
    assert isinstance(allocation, GpuAllocation)
    return allocation


def _words(nbytes: int) -> int:
    return nbytes + 3 & ~3


class WebGpuDriver(Driver):
    name = "webgpu"
    fuses = keeps_numbers = True

    def __init__(self, device: Any, route: Route | None = None) -> None:
        info, limits, features = device.adapter.info, device.limits, device.features
        self.device = device
        self.description = f"{info['device']} ({info['backend_type']}, {info['description']})"
        self.is_software = info["adapter_type"] == "CPU"
        self.has_timestamps = "timestamp-query" in features
        try:
            self.route = route or _route_for(device)
        except wgpu.GPUError as error:
            raise DeviceError(f"the WebGPU device is lost or full; request another ({error})") from None
        self.laps = getattr(self.route, "laps", None)
        self.stream = Stream(self, self.route)
        self.pool = BufferPool(self.stream, (128 if self.is_software else 1024) << 20)
        self.pipelines = Pipelines(self.route)
        self._loaded: WeakValueDictionary[WebGpuCode, LoadedCode] = WeakValueDictionary()
        self.partials = self.stream.create(1 << 16)
        self.arguments = self.stream.create(
            SLOT_BYTES * ARGUMENT_SLOTS, wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.INDIRECT
        )
        self.target = Target(
            f64="shader-f64" in features,
            i64="shader-int64" in features,
            i64_atomics="shader-int64-atomic-all-ops" in features,
            fast_maths=HARDWARE_MATHS,
            cuts_loops="llvmpipe" in info["device"],
            storage_buffers=limits["max-storage-buffers-per-shader-stage"],
            binding_bytes=min(
                limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], ir.I32.highest
            ),
            workgroup_size=min(
                limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"]
            ),
            texture_side=limits["max-texture-dimension-2d"],
            shared_bytes=limits["max-compute-workgroup-storage-size"],
        )
        self._identity = repr(
            (self.name, wgpu.__version__, dict(info), sorted(features), sorted(limits.items()))
        )
        self._fma_tested = self._lanes_counted = False
        self._free_numbers: list[int] = []
        self._next_number = TEMPORARY_WORDS
        self._unsent_bytes = 0

    @property
    def identity(self) -> str:
        """It leaves out the self-tests, whose results follow from the adapter and its driver."""
        return self._identity

    def target_for(self, function: ir.Function, limits: Limits) -> Target:
        if not self._fma_tested and any(
            ir.is_op(value, "fma") for value in ir.postorder([*ir.roots(function.body), *function.results])
        ):
            self._fma_tested = True
            wide = [ir.F64] if self.target.f64 and self.target.i64 else []
            with self.stream.checked():
                fused = frozenset(type.name for type in (ir.F32, *wide) if fma_is_fused(self.device, type))
            self.target = self.target._replace(fused_fma=fused)
        if any(isinstance(statement, ir.Workgroups) for statement in ir.walk(function.body)):
            self.entry_target(limits)
        return self.target.lowered(limits)

    def entry_target(self, limits: Limits) -> Target:
        if not self._lanes_counted:
            self._lanes_counted = True
            self.target = self.target._replace(subgroup_size=subgroup_size(self.device))
        # The fma test changes nothing that an entry can ask, so it must not call for another translation.
        return self.target.lowered(limits)._replace(fused_fma=frozenset())

    @property
    def is_gathering(self) -> bool:
        return self.stream.is_gathering

    def storage_bindings(self, limits: Limits) -> int:
        return (self.target.lowered(limits) if limits else self.target).storage_buffers

    def compile(self, function: ir.Function, on_device: frozenset[ir.Param], limits: Limits) -> Compilation:
        # A process that finds all its code in the cache never imports the compiler.
        from treadle.backends.webgpu.compilation import WgslCompilation

        self.stream.require_device()
        return WgslCompilation(function, on_device, self.target_for(function, limits))

    def load(self, code: Code, numbers: Sequence[Any]) -> Launch:
        if isinstance(code, RenderCode):
            return self.painter.load(code, numbers)
        assert isinstance(code, WebGpuCode)
        loaded = self._loaded.get(code) or self._loaded.setdefault(code, LoadedCode(self, code))
        return loaded.launch(numbers)

    def compile_draw(self, draw: Any) -> list[Any]:
        from treadle.backends.webgpu.drawing import compile_draw

        self.stream.require_device()
        # Either shader may call for a self-test, whose result is in every later target.
        *_, target = (self.target_for(stage.routine.function, draw.limits) for stage in draw.pipeline.stages)
        return compile_draw(draw, target)

    @functools.cached_property
    def painter(self) -> WebGpuPainter:
        return WebGpuPainter(self)

    @uninterrupted
    def reserve_partials(self, nbytes: int) -> None:
        if nbytes > self.partials.size:
            if nbytes > self.target.binding_bytes:
                raise Declined("its reductions need a larger buffer than the device binds")
            self.partials = self.stream.create(
                min(1 << (nbytes - 1).bit_length(), self.target.binding_bytes & ~15)
            )
            self.pool.forget_bindings()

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
        self.stream.read(
            [(self.stream.state, 4 * (FAULT_WORDS + number.address), 8) for number in numbers]
        ).finish(data)
        return [
            np.frombuffer(data, each.type.dtype, 1, 8 * position).item()
            for position, each in enumerate(numbers)
        ]

    def allocate(self, nbytes: int, itemsize: int, *, for_upload: bool = False) -> Allocation:
        allocation = self.pool.take(capacity_for(nbytes, itemsize), for_upload=for_upload)
        allocation.nbytes = nbytes
        return allocation

    def expose(self, allocation: Allocation) -> Allocation:
        """Moves the contents to a buffer that the user may put to any use, and releases the old one."""
        usage = wgpu.BufferUsage
        drawing = usage.VERTEX | usage.INDEX | usage.INDIRECT | usage.UNIFORM
        old = _gpu(allocation).buffer
        exposed = GpuAllocation(self.stream.create(old.size, old.usage | drawing))
        exposed.nbytes, exposed.is_idle, exposed.is_exposed = allocation.nbytes, False, True
        self.stream.copy(old, 0, exposed.buffer, 0, old.size)
        self.release(allocation)
        return exposed

    def release(self, allocation: Allocation) -> None:
        self.pool.give(_gpu(allocation))

    def upload(self, allocation: Allocation, data: Bytes) -> None:
        target = _gpu(allocation)
        if not target.is_idle:
            self.stream.submit()
        target.is_idle = False
        for start in range(0, len(data), STAGING_BYTES):
            piece = data[start : start + STAGING_BYTES]
            if len(piece) % 4:
                piece = np.concatenate([piece, np.zeros(-len(piece) % 4, np.uint8)])
            if len(data) >= _WORTH_STAGING:
                self.stream.send(target.buffer, start, piece)
                continue
            self.stream.write(target.buffer, start, piece)
            self._unsent_bytes += max(len(piece), 1 << 16)
            if self._unsent_bytes > _MAX_UNSENT_BYTES:
                self._unsent_bytes = 0
                self.stream.submit(writes_only=True)
                self.stream.wait()

    def download(self, allocation: Allocation, out: Bytes) -> None:
        buffer = _gpu(allocation).buffer
        previous: tuple[Download, Bytes] | None = None
        for start in range(0, len(out), STAGING_BYTES):
            piece = out[start : start + STAGING_BYTES]
            reading = self.stream.read([(buffer, start, _words(len(piece)))])
            if previous:
                previous[0].finish(previous[1])
            previous = reading, piece
        if previous:
            previous[0].finish(previous[1])

    def begin_download(self, allocation: Allocation) -> Download:
        if not allocation.nbytes:
            return Finished(np.empty(0, np.uint8))
        return self.stream.read([(_gpu(allocation).buffer, 0, _words(allocation.nbytes))])

    def copy(self, source: Allocation, target: Allocation) -> None:
        self.stream.copy(_gpu(source).buffer, 0, _gpu(target).buffer, 0, _words(source.nbytes))
        self.stream.spend(source.nbytes // 4)

    def fill(self, allocation: Allocation, pattern: bytes) -> None:
        buffer, nbytes = _gpu(allocation).buffer, _words(allocation.nbytes)
        if nbytes and not any(pattern):
            self.route.clear(self.stream.encoder(), buffer, 0, nbytes)
        elif nbytes:
            # About the square root of the size is uploaded, so that neither it nor the copies cost much.
            block = math.lcm(len(pattern), 4)
            block *= min(-(-nbytes // block), max(math.isqrt(nbytes) * 512 // block, 1))
            seed = self.allocate(block, 4, for_upload=True)
            self.upload(seed, np.frombuffer(pattern * (block // len(pattern)), np.uint8))
            for start in range(0, nbytes, block):
                self.stream.copy(_gpu(seed).buffer, 0, buffer, start, min(block, nbytes - start))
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
