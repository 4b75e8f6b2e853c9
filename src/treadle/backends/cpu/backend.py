"""The CPU tier's entry in the registry."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from treadle.backends.backend import Backend
from treadle.backends.cpu.driver import HOST

if TYPE_CHECKING:
    from treadle import ir
    from treadle.backends.base import Driver
    from treadle.compiler.analysis.known import Known
    from treadle.target import Limits


class CpuBackend(Backend):
    name = "cpu"
    library = "llvmlite"
    survives_fork = True

    def open(self) -> Driver:
        return HOST

    def source(self, function: ir.Function, known: Known, driver: Any, limits: Limits) -> str:
        from treadle.backends.cpu.compilation import NativeCompilation

        return NativeCompilation(function, HOST.target).source(known)

    def may_have_hardware(self) -> bool:
        return True


CPU = CpuBackend()
