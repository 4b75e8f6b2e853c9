"""Legalised IR as LLVM IR text, vectorised across the iterations of each parallel loop."""

from treadle.emit.llvm.function import Emitted, emit
from treadle.emit.llvm.module import Machine

__all__ = ["Emitted", "Machine", "emit"]
