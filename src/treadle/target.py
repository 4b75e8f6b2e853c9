"""What a tier can do, as data. Shared code asks these questions and never tests a tier's name."""

from __future__ import annotations

from typing import Any, NamedTuple

LOWERABLE = (
    "storage_buffers",
    "binding_bytes",
    "workgroup_size",
    "shared_bytes",
    "subgroup_size",
    "f64",
    "i64",
)
Limits = tuple[tuple[str, int], ...]
"""Ceilings that the user has set, for fields in `LOWERABLE`."""


class Target(NamedTuple):
    """A device's features and limits. The defaults are the least that any tier with compute shaders has."""

    f64: bool = False
    i64: bool = False
    i64_atomics: bool = False

    f32_atomics: bool = False
    """Whether a shader can add an `f32` to an array in one step, with no loop of compare-and-swap."""
    ieee: bool = False
    """Float operations and comparisons are compiled as written, and `/` and `sqrt` round correctly."""
    fused_fma: frozenset[str] = frozenset()
    """Names of the float types whose `fma` is known to round once."""
    keeps_fma: bool = False
    """Whether its compiler leaves each such `fma` as it is, so that one can stand for a sum or a product."""
    fast_maths: frozenset[str] = frozenset()
    """The maths primitives that the hardware has for f32, used under `math="fast"`."""
    bit_counts: frozenset[int] = frozenset([4])
    """The sizes of the integers for which `popcount` and `clz` are instructions."""
    cuts_loops: bool = False
    """The driver silently ends an invocation's loops after some number of trips."""

    workgroups: bool = True
    """A workgroup's invocations run side by side. Otherwise a few threads each take whole workgroups."""
    threads: int = 1
    """How many those are, as far as is known while compiling. Only the speed may depend on it."""
    has_cheap_reductions: bool = False
    """A reduction ends in the launch that makes it."""
    storage_buffers: int = 8
    binding_bytes: int = 128 << 20
    workgroup_size: int = 256
    texture_side: int = 8192
    groups_per_axis: int = 65535
    shared_bytes: int = 16384
    registers: int = 128
    """How many 32-bit registers an invocation can count on."""
    subgroup_size: int = 1
    """1 where there are no subgroup operations, or where the size may differ between shaders."""

    def lowered(self, limits: Limits) -> Target:
        changes: dict[str, Any] = {name: min(getattr(self, name), ceiling) for name, ceiling in limits}
        if changes.get("subgroup_size", self.subgroup_size) < self.subgroup_size:
            changes["subgroup_size"] = 1
        return self._replace(**changes)
