"""Compiling for WebGPU, which needs no device, and the stand-ins for a device that is somewhere else."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from treadle import cache, ir
from treadle.backends.base import Code, Driver, Launch
from treadle.backends.gpu.interface import HARDWARE_MATHS
from treadle.backends.webgpu.code import WebGpuCode, count_dispatches
from treadle.errors import Declined
from treadle.symbolic import evaluate
from treadle.target import Limits, Target

if TYPE_CHECKING:
    from treadle.backends.webgpu.compilation import WgslCompilation

_LARGE = Target(f64=True, i64=True, workgroup_size=1024, shared_bytes=1 << 16, storage_buffers=1 << 10)


class WgslDriver(Driver):
    """It imports the compiler only on use, so that a process whose code is all cached never does."""

    name = "webgpu"
    fuses = keeps_numbers = True
    for_browsers = False
    """Whether its shaders must also pass the checks that browsers make and native drivers do not."""

    @property
    def identity(self) -> str:
        return cache.digest(self.name, self.description, self.target)

    def entry_target(self, limits: Limits) -> Target:
        return self.target.lowered(limits) if limits else self.target

    def storage_bindings(self, limits: Limits) -> int:
        return self.entry_target(limits).storage_buffers

    def compile(
        self, function: ir.Function, on_device: frozenset[ir.Param], limits: Limits
    ) -> WgslCompilation:
        from treadle.backends.webgpu.compilation import WgslCompilation

        return WgslCompilation(function, on_device, self.entry_target(limits), for_browsers=self.for_browsers)

    def compile_draw(self, draw: Any) -> list[Any]:
        from treadle.backends.webgpu.drawing import compile_draw

        return compile_draw(draw, self.entry_target(draw.limits), for_browsers=self.for_browsers)


def webgpu_cost(function: ir.Function, driver: Driver) -> tuple[int, int]:
    """Returns the dispatches and the words of scalars that a program's function takes, or zeros if WebGPU
    declines it. Given another tier's driver, it answers for a large WebGPU device. It makes no shader."""
    from treadle.backends.webgpu.passes.dispatches import DispatchLowering
    from treadle.compiler.analysis.known import Known

    large = _LARGE._replace(subgroup_size=driver.target.subgroup_size)
    try:
        lowering = DispatchLowering(function, (), driver.target if isinstance(driver, WgslDriver) else large)
        return count_dispatches(lowering.plan(Known((), ()))), lowering.stages.words
    except Declined:
        return 0, 0


class PortableDriver(WgslDriver):
    """The device that every conforming one can stand in for, unless `features` add to its target."""

    description = "any WebGPU device"

    def __init__(self, *, is_wide: bool = False, **features: Any) -> None:
        self.target = Target(
            f64=is_wide, i64=is_wide, i64_atomics=is_wide, fast_maths=HARDWARE_MATHS, **features
        )

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError("a plan that was recorded for any WebGPU device has none to run on; call its program")

    allocate = release = upload = download = copy = fill = _refuse

    def load(self, code: Code, numbers: Sequence[Any]) -> Launch:
        """The launch says what the code would do, but cannot run."""
        if not isinstance(code, WebGpuCode):
            return Launch(self._refuse)
        if any(evaluate(each, numbers) > self.target.binding_bytes for each in code.partial_bytes):
            raise Declined("its reductions need a larger buffer than the device binds")
        return code.launch(self._refuse)


class BrowserDriver(PortableDriver):
    description = "any browser's WebGPU device"
    for_browsers = True
