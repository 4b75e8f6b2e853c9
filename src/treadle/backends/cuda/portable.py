"""Compiling for CUDA, which needs no device, and the stand-in for a device that has not been opened."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn

from treadle import ir
from treadle.backends.base import Driver
from treadle.backends.cuda.discovery import REGISTERS
from treadle.backends.gpu.interface import HARDWARE_MATHS
from treadle.target import Limits, Target

if TYPE_CHECKING:
    from treadle.backends.cuda.compilation import PtxCompilation

OLDEST_ARCHITECTURE = 70
_TARGET = Target(
    f64=True,
    i64=True,
    i64_atomics=True,
    has_cheap_reductions=True,
    ieee=True,
    fused_fma=frozenset(["f32", "f64"]),
    fast_maths=HARDWARE_MATHS,
    bit_counts=frozenset([4, 8]),
    storage_buffers=1 << 16,
    binding_bytes=1 << 48,
    workgroup_size=1024,
    shared_bytes=48 << 10,
    registers=REGISTERS,
    subgroup_size=32,
)
_SHAPING = ("workgroup_size", "shared_bytes", "subgroup_size")
"""The limits that shape code. The others are about bindings and features, which CUDA never lacks."""


class PtxDriver(Driver):
    """It imports the compiler only on use, so that a process whose code is all cached never does."""

    name = "cuda"
    target = _TARGET
    fuses = keeps_numbers = loops_natively = has_timestamps = True

    def __init__(self, description: str = "any CUDA device", capability: int = OLDEST_ARCHITECTURE) -> None:
        self.description = description
        self.architecture = 80 if capability >= 80 else OLDEST_ARCHITECTURE
        """The one for which it writes PTX. Later ones have no instruction that Treadle uses."""

    @property
    def identity(self) -> str:
        import llvmlite

        return f"{self.name} sm_{self.architecture}, llvmlite {llvmlite.__version__}"

    def entry_target(self, limits: Limits) -> Target:
        return self.target.lowered(tuple([x for x in limits if x[0] in _SHAPING])) if limits else self.target

    def storage_bindings(self, limits: Limits) -> int | None:
        return dict(limits).get("storage_buffers")

    def compile(
        self, function: ir.Function, on_device: frozenset[ir.Param], limits: Limits
    ) -> PtxCompilation:
        from treadle.backends.cuda.compilation import PtxCompilation

        return PtxCompilation(function, on_device, self.entry_target(limits), self.architecture)


class UnopenedDriver(PtxDriver):
    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError("this CUDA device has only been looked at; open it to run code")

    load = allocate = release = upload = download = copy = fill = _refuse
