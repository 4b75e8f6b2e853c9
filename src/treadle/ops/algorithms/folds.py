"""`td.reduce`: the values combined in tree order, level by level."""

from __future__ import annotations

from treadle.lang import i32, local
from treadle.lang import workgroups as wg
from treadle.lang.bundles import AnyType
from treadle.ops.algorithms.passes import THREADS, Argument, Passes, ceil_div, passed, unproved
from treadle.ops.algorithms.sources import Items, Source, chunk_at, clamped, length_of, upto
from treadle.ops.elements import folded_type
from treadle.symbolic import maximum

_FAN_BITS = 5
_FAN = 1 << _FAN_BITS
"""How many elements of one level make one of the next."""


def fold_blocks(source: Source, below: AnyType, above: AnyType, element: AnyType, shift: i32) -> None:
    """Folds a level into the next. `below` is None for the values, or has one for `1 << shift` of them."""
    block, length = wg.global_id().x, length_of(source)
    if length == 0 or block > (length - 1) >> shift >> _FAN_BITS:
        return
    last = ((length - 1) >> shift) - block * _FAN
    width = source.width if below is None else 1
    held = local(element, _FAN)
    for chunk in range(_FAN // width):
        loaded = chunk_at(source.values if below is None else below, block * (_FAN // width) + chunk, width)
        for k in upto(width):
            held[chunk * width + k] = loaded[k]
    stride = 1
    while stride < _FAN:
        for left in range(0, _FAN, 2 * stride):
            if left + stride <= last:
                held[left] = source.function(held[left], held[left + stride])
        stride *= 2
    above[clamped(block, above)] = held[0]


def fold_ends(source: Source, initial: AnyType, root: AnyType):  # type: ignore[no-untyped-def]
    """Combines the initial value with `root[0]`, which is all the values combined."""
    if initial is None:
        return root[0]
    return source.function(initial, root[0]) if length_of(source) > 0 else initial


def reduce(passes: Passes, items: Items, initial: Argument | None = None) -> None:
    element, length = folded_type(items.values.dtype, items.values.shape[1:]), items.capacity
    source = items.source(items.widest if passes.target.workgroups else 1)
    source = source._replace(capacity=unproved(length))
    below, shift = None, 0
    while below is None or length > 1:
        length = maximum(ceil_div(length, _FAN), 1)
        above = passes.blank((length, *element.shape), element.dtype).rows()
        if items.capacity:
            level = below, above, element, passed(shift)
            passes.dispatch(fold_blocks, THREADS, ceil_div(length, THREADS), source, *level)
        below, shift = above, shift + _FAN_BITS
    passes.call(fold_ends, items.source(), initial, below, gives_result=True)
