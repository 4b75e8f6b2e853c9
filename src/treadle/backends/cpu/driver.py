"""The CPU tier as a driver. Its memory is also where a Resident waits before its first use."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle import ir
from treadle.backends.base import Allocation, Backend, Bytes, Compilation, Driver, Launch
from treadle.backends.host import HostAllocation, copy_bytes, data_of, forget_spare_blocks, thread_count
from treadle.target import Limits, Target

if TYPE_CHECKING:
    from treadle.compiler.analysis.known import Known

_TARGET = Target(
    f64=True,
    i64=True,
    i64_atomics=True,
    ieee=True,
    fused_fma=frozenset(["f32", "f64"]),
    bit_counts=frozenset([4, 8]),
    workgroups=False,
    binding_bytes=1 << 48,
)


class HostDriver(Driver):
    """The CPU tier's driver. It runs each call at once, so it needs no queue to keep them in order."""

    name = "cpu"
    target = _TARGET
    fuses = runs_in_order = loops_natively = shares_host_memory = True

    @property
    def description(self) -> str:  # type: ignore[override]
        from treadle.backends.cpu import jit

        host, threads = jit.host(), thread_count()
        return f"{host.cpu}, {host.machine.lanes} lanes, {threads} thread{'s' * (threads != 1)}"

    @property
    def identity(self) -> str:
        from treadle.backends.cpu import jit

        return jit.identity()

    def compile(self, function: ir.Function, on_device: frozenset[ir.Param], limits: Limits) -> Compilation:
        from treadle.backends.cpu.compilation import NativeCompilation

        return NativeCompilation(function, self.target)

    def load(self, code: Any, numbers: Sequence[Any]) -> Launch:
        from treadle.backends.cpu import native

        if isinstance(code, native.NativeCode):
            loaded = native.load(code)
            return Launch(loaded.run, gate=loaded.gate)
        from treadle.backends.cpu import batches

        return batches.load(code, numbers, self.allocate)

    def compile_draw(self, draw: Any) -> list[Any]:
        from treadle.backends.cpu.drawing import compile_draw

        return compile_draw(draw, self.target)

    def entry_target(self, limits: Limits) -> Target:
        return _TARGET.lowered(limits)._replace(threads=thread_count())

    def allocate(self, nbytes: int, itemsize: int, *, for_upload: bool = False) -> Allocation:
        return HostAllocation(nbytes)

    def release(self, allocation: Allocation) -> None:
        """NumPy frees the memory with the last reference."""

    def trim(self) -> None:
        forget_spare_blocks()

    def upload(self, allocation: Allocation, data: Bytes) -> None:
        copy_bytes(data_of(allocation), data)

    def download(self, allocation: Allocation, out: Bytes) -> None:
        copy_bytes(out, data_of(allocation))

    def copy(self, source: Allocation, target: Allocation) -> None:
        copy_bytes(data_of(target), data_of(source))

    def fill(self, allocation: Allocation, pattern: bytes) -> None:
        word = np.dtype(f"u{next(size for size in (8, 4, 1) if len(pattern) % size == 0)}")
        words = np.frombuffer(pattern, word)
        data_of(allocation).view(word).reshape(-1, len(words))[:] = words


class CpuBackend(Backend):
    name = HostDriver.name
    library = "llvmlite"
    survives_fork = True

    def open(self) -> Driver:
        return HOST

    def source(self, function: ir.Function, known: Known, driver: Any, limits: Limits) -> str:
        text: str = driver.compile(function, frozenset(), limits).source(known)
        return text

    def may_have_hardware(self) -> bool:
        return True


HOST, CPU = HostDriver(), CpuBackend()
