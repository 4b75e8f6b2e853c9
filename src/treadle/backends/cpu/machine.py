"""The processor as the emitter sees it."""

from __future__ import annotations

from typing import NamedTuple


class Machine(NamedTuple):
    """What the emitter needs to know about a processor."""

    lanes: int
    """How many 32-bit numbers a vector register holds: a power of two."""
    avx512: bool = False
    """Whether a masked access costs no more than a plain one."""
    avx2: bool = False

    @property
    def poll_convention(self) -> str:
        """x86 has few registers, so a poll for Ctrl-C keeps them all, and a loop spills none for it."""
        return "preserve_mostcc" if self.avx2 else "ccc"
