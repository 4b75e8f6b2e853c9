"""The operations as users call them.

Each takes NumPy arrays and gives NumPy values, or takes anything resident and gives resident results with no
readback. `key`, `keep` and `combine` are plain functions, which receive `args` after the values.
"""

from __future__ import annotations

from typing import Any

from treadle.ops.compaction import compacted
from treadle.ops.devices import Device, operate
from treadle.ops.histograms import counted_keys
from treadle.ops.inputs import Items, items_of, size_from
from treadle.ops.scans import offsets_from, scanned
from treadle.ops.sorting import sorted_order, sorted_values


def histogram(values: Any, bins: int, key: Any = None, *, args: Any = ()) -> Any:
    """How many elements have each key, as `u32`. A key outside `range(bins)` is an `IndexError`."""
    items, size = items_of(values, key, args), size_from(bins, "bins")
    dtype = items.key_dtype("key", "iub")
    return operate("histogram", items, lambda device, items: counted_keys(device, items, dtype, size))


def _scan(name: str, values: Any, is_inclusive: bool) -> Any:
    items = items_of(values)
    if items.values.dtype.names:
        raise TypeError(f"td.{name} adds numbers, vectors or rows, not structs; pass one field")
    return operate(name, items, lambda device, items: items.result(scanned(device, items, is_inclusive)))


def exclusive_scan(values: Any) -> Any:
    """For each element, the sum of those before it. Floats give the same bits on every tier."""
    return _scan("exclusive_scan", values, is_inclusive=False)


def inclusive_scan(values: Any) -> Any:
    """For each element, the sum of it and those before it. Floats give the same bits on every tier."""
    return _scan("inclusive_scan", values, is_inclusive=True)


def compact(values: Any, keep: Any, *, args: Any = ()) -> Any:
    """The elements for which `keep` holds, in their order. A resident result has a `.count`."""
    if keep is None:
        raise TypeError("`keep` must be a function or an array of the same length, not None")
    items = items_of(values, keep, args, "keep")
    items.key_dtype("keep", "iubf")
    return operate("compact", items, compacted)


def group_by(values: Any, groups: int, key: Any = None, *, args: Any = ()) -> Any:
    """`(values, offsets)`, stably sorted by key: group g is `values[offsets[g]:offsets[g + 1]]`."""
    items, size = items_of(values, key, args), size_from(groups, "groups")
    dtype = items.key_dtype("key", "iub")

    def group(device: Device, items: Items) -> Any:
        grouped = items.result(sorted_values(device, items, dtype, size))
        return grouped, offsets_from(device, counted_keys(device, items, dtype, size, spare=1))

    return operate("group_by", items, group)


def sort_by(values: Any, key: Any = None, *, args: Any = ()) -> Any:
    """The elements, stably sorted by key in NumPy's order: NaN last, and -0.0 equal to 0.0."""
    items = items_of(values, key, args)
    dtype = items.key_dtype("key", "iubf")
    return operate("sort_by", items, lambda device, items: items.result(sorted_values(device, items, dtype)))


def argsort(values: Any, key: Any = None, *, args: Any = ()) -> Any:
    """The `i32` indices of the elements, in the order that `td.sort_by` gives them."""
    items = items_of(values, key, args)
    dtype = items.key_dtype("key", "iubf")
    return operate("argsort", items, lambda device, items: items.result(sorted_order(device, items, dtype)))
