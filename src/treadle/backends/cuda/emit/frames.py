"""Where a kernel finds its arguments."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from treadle import ir
from treadle.backends.cuda.emit.writer import PtxWriter
from treadle.backends.llvm.instructions import Term


class KernelInterface(NamedTuple):
    """A kernel either takes the frame by value, or takes a table that starts with the frame's address."""

    nbytes: int
    """The size of what it takes."""
    in_frame: Mapping[ir.Param | ir.Buffer, int]
    """The offset of each parameter, and of each array's handle."""
    in_table: Mapping[ir.Param | ir.Buffer, int] | None
    """The offset of each constant that varies, and of the word that says where an array's handle is."""


class ArgumentReader:
    """Loads each argument once, at the kernel's start."""

    def __init__(self, code: PtxWriter, interface: KernelInterface) -> None:
        self._code, self._interface = code, interface
        self._frame, self._suffix = "%arguments", ""
        if interface.in_table is not None:
            with code.prologue():
                self._frame = global_pointer(code, code.load("%arguments", ir.U64))
            self._suffix = ", !invariant.load !{}"

    def number(self, param: ir.Param) -> Term:
        code, table = self._code, self._interface.in_table or {}
        type = ir.U32 if param.type is ir.BOOL else param.type
        with code.prologue():
            if param in table:
                loaded = code.load(code.advance("%arguments", table[param]), type)
            else:
                pointer = code.advance(self._frame, self._interface.in_frame[param])
                loaded = code.load(pointer, type, suffix=self._suffix)
            return code.truth(loaded) if param.type is ir.BOOL else loaded

    def handle(self, buffer: ir.Buffer) -> list[Term]:
        """Returns an array's address, and then its extents and strides if it has those."""
        code, table = self._code, self._interface.in_table
        with code.prologue():
            if table is None:
                start = code.advance(self._frame, self._interface.in_frame[buffer])
            else:
                start = code.advance(
                    self._frame, code.load(code.advance("%arguments", table[buffer]), ir.I32)
                )
            places = (code.advance(start, 8 * at) for at in range(handle_length(buffer)))
            return [code.load(each, ir.I64, suffix=self._suffix) for each in places]


def handle_length(buffer: ir.Buffer) -> int:
    """Returns how many 64-bit numbers the host passes for an array."""
    return 1 + 2 * buffer.strides.rank if buffer.strides else 1


def global_pointer(code: PtxWriter, address: Term) -> str:
    """Returns a generic pointer, from whose origin LLVM infers that it points into device memory."""
    pointer = code.name(f"inttoptr {address} to ptr addrspace(1)")
    return code.name(f"addrspacecast ptr addrspace(1) {pointer} to ptr")
