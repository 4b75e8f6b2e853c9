"""The writer of a function for the CPU, whose arguments and results lie in a frame."""

from __future__ import annotations

from treadle.backends.cpu.emit.module import LlvmModule
from treadle.backends.cpu.layouts import CACHE_LINE
from treadle.backends.llvm.instructions import Term
from treadle.backends.llvm.operations import OperationWriter
from treadle.ir import ScalarType


class FrameWriter(OperationWriter):
    """Builds the text of one of a module's functions, which has the argument `%frame`."""

    def __init__(self, module: LlvmModule) -> None:
        super().__init__(module.declarations)
        self.module = module
        self._in_frame: dict[int, str] = {}

    def stack(self, size: int) -> str:
        return self.array(size, CACHE_LINE)

    def in_frame(self, offset: int) -> str:
        if offset not in self._in_frame:
            with self.prologue():
                self._in_frame[offset] = self.advance("%frame", offset)
        return self._in_frame[offset]

    def frame_number(self, offset: int, type: ScalarType) -> Term:
        """Loads a number in the frame that does not change while this function runs."""
        with self.prologue():
            return self.load(self.in_frame(offset), type)

    def frame_pointer(self, offset: int) -> str:
        with self.prologue():
            return self.name(f"load ptr, ptr {self.in_frame(offset)}")
