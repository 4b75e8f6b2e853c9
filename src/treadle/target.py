"""What a tier can do, as data. Shared code asks these questions and never tests a tier's name."""

from __future__ import annotations

from typing import NamedTuple


class Target(NamedTuple):
    """The defaults describe core WebGPU with no optional feature."""

    f64: bool = False
    i64: bool = False
    i64_atomics: bool = False

    ieee: bool = False
    """Float operations and comparisons are compiled as written, and `/` and `sqrt` round correctly."""
    fused_fma: frozenset[str] = frozenset()
    """Names of the float types whose `fma` is known to round once."""
    fast_maths: frozenset[str] = frozenset()
    """The maths primitives that the hardware has for f32, used under `math="fast"`."""
    bit_counts: bool = True
    """Whether `popcount` and `clz` are instructions."""
    cuts_loops: bool = False
    """The driver silently ends an invocation's loops after some number of trips."""

    storage_buffers: int = 8
    binding_bytes: int = 128 << 20
    workgroup_size: int = 256
    shared_bytes: int = 16384
    subgroup_size: int = 0
    """0 where there are no subgroup operations."""
