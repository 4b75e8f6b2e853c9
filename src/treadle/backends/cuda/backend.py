"""The CUDA tier's entry in the registry."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from treadle.backends.base import Backend, TransferCosts
from treadle.backends.cuda import discovery
from treadle.errors import Declined

if TYPE_CHECKING:
    from treadle import ir
    from treadle.backends.base import Driver
    from treadle.compiler.analysis.known import Known
    from treadle.target import Limits


class CudaBackend(Backend):
    name = "cuda"
    library = "cffi"
    has_workgroups = has_ordinals = True
    draws = False
    dlpack_types = (2, 13)
    costs = TransferCosts(upload_rate=14e9, download_rate=12e9, launch_seconds=5e-6, read_seconds=17e-6)

    def open(self) -> Driver:
        return self.open_at(0)

    def open_at(self, ordinal: int) -> Driver:
        if not self.may_have_hardware():
            raise Declined(discovery.ABSENT)
        from treadle.backends.cuda.driver import CudaDriver

        return CudaDriver(ordinal)

    def look(self, ordinal: int) -> Driver | None:
        from treadle.backends.cuda.portable import UnopenedDriver

        model = discovery.look_at(ordinal) if self.may_have_hardware() else None
        return model and UnopenedDriver(str(model), model.capability)

    def source(self, function: ir.Function, known: Known, driver: Any, limits: Limits) -> str:
        """Each kernel's module follows a comment that starts with `// kernel`."""
        from treadle.backends.cuda.portable import UnopenedDriver

        texts = (driver or UnopenedDriver()).compile(function, frozenset(), limits).code(known).modules
        return "\n".join(f"// kernel {at} of {len(texts)}\n{text}" for at, text in enumerate(texts, 1))

    def may_have_hardware(self) -> bool:
        return discovery.may_have_device()


CUDA = CudaBackend()
