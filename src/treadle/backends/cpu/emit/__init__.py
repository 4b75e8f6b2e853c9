"""Legalised IR as LLVM IR text, vectorised across the iterations of each parallel loop."""

from treadle.backends.cpu.emit.function import Emitted, emit
from treadle.backends.cpu.emit.module import Machine

__all__ = ["Emitted", "Machine", "emit"]
