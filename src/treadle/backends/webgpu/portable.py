"""The WebGPU device that every conforming one can stand in for. It makes shaders, and runs none."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from treadle import ir
from treadle.backends.base import Driver, Executable, Known, Launch
from treadle.backends.shaders.interface import HARDWARE_MATHS, uniform_layout
from treadle.backends.webgpu.launch import require_room, require_uniforms
from treadle.backends.webgpu.passes.dispatches import Dispatch, Lowering, Repeated, count_dispatches, distinct
from treadle.errors import Declined
from treadle.target import Limits, Target


class Described(NamedTuple):
    """What a launch of a `PortableDriver` gives, in place of its fault."""

    function: ir.Function
    uniforms: tuple[ir.Param, ...]
    dispatches: list[Dispatch | Repeated]
    passed: tuple[Any, ...]


class _Lowered(Executable):
    def __init__(self, function: ir.Function, on_device: frozenset[ir.Param], target: Target) -> None:
        self._function = function
        self._target = target
        self._lowering = Lowering(function, on_device, target)
        require_uniforms(uniform_layout(self._lowering.params).size)

    def prepare(self, known: Known, sizes: Sequence[int]) -> Launch:
        require_room(self._function, sizes, self._target)
        planned = self._lowering.dispatches(known)
        if any(each.partial_bytes > self._target.binding_bytes for each in distinct(planned)):
            raise Declined("its reductions need a larger buffer than the device binds")
        return Launch(
            lambda *passed: (Described(self._function, self._lowering.params, planned, passed),),
            count_dispatches(planned),
        )


class Memoryless(Driver):
    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError("a plan that was recorded for any WebGPU device has none to run on; call its program")

    allocate = release = upload = download = copy = fill = _refuse


class PortableDriver(Memoryless):
    """Default limits, no subgroups, no fused `fma`, and 64-bit numbers only if it `is_wide`."""

    name = "webgpu"
    description = "any WebGPU device"
    fuses = keeps_numbers = True

    def __init__(self, *, is_wide: bool = False) -> None:
        self.target = Target(f64=is_wide, i64=is_wide, i64_atomics=is_wide, fast_maths=HARDWARE_MATHS)

    def compile(self, function: ir.Function, on_device: frozenset[ir.Param], limits: Limits) -> Executable:
        return _Lowered(function, on_device, self.entry_target(limits))

    def entry_target(self, limits: Limits) -> Target:
        return self.target.lowered(limits)

    def storage_bindings(self, limits: Limits) -> int:
        return self.entry_target(limits).storage_buffers
