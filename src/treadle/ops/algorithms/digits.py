"""What the CPU's and the GPU's kernels for one pass of the radix sort have in common."""

from __future__ import annotations

from typing import Any, NamedTuple

from treadle.lang import i32
from treadle.lang.bundles import bundle
from treadle.ops.algorithms.sources import Source, clamped, key_at

BITS = 8
RADIX = 1 << BITS


@bundle
class RadixPass(NamedTuple):
    """A pass moves either the values or their indices. For indices, counting saves the digits for moving."""

    ordered: Any
    """The function that turns a key into an unsigned integer."""
    shift: Any
    span: Any
    offsets: Any = None
    """The groups' offsets, if the keys name groups. Through it, a key out of range marks the result."""
    order: Any = None
    """The indices so far. None before the first pass."""
    digits: Any = None
    """None if the values move."""
    out: Any = None
    stored: Any = None
    word: Any = None
    """The values' type, if they are their own keys and have 32 bits."""
    has_ties: bool = False
    """Whether values with different bits may have equal keys, as zeros and NaNs do."""
    rows: int = 1


def digit_of(step: RadixPass, key: Any) -> Any:
    return i32(step.ordered(key) >> step.shift) & (RADIX - 1)


def index_at(step: RadixPass, position: Any) -> Any:
    if step.order is None:
        return position
    return step.order[clamped(position, step.order)]


def fresh_digit_at(source: Source, step: RadixPass, position: Any) -> Any:
    return digit_of(step, key_at(source, clamped(index_at(step, position), source.values)))


def move(source: Source, step: RadixPass, position: Any, to: Any) -> None:
    if step.digits is None:
        step.out[clamped(to, step.out)] = step.stored(source.values[clamped(position, source.values)])
    else:
        step.out[clamped(to, step.out)] = index_at(step, position)
