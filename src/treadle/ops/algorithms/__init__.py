"""How each operation is carried out on a device. Only the compiler needs this, so a cached call skips it.

Each algorithm takes a `Passes`, to which it adds kernel calls and temporaries, then the operation's input,
and then the arrays that are to hold its results.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.errors import Declined
from treadle.graph.nodes import Call, Node, Operation
from treadle.graph.own_routines import copier
from treadle.lang.bundles import InlinedType
from treadle.ops.algorithms.compaction import compact
from treadle.ops.algorithms.folds import reduce
from treadle.ops.algorithms.histograms import histogram
from treadle.ops.algorithms.passes import THREADS, Argument, Dense, Passes
from treadle.ops.algorithms.scans import scan
from treadle.ops.algorithms.scatters import scatter_add
from treadle.ops.algorithms.sorting import argsort, group_by, sort_by
from treadle.ops.algorithms.sources import Items
from treadle.ops.elements import element_of, folded_type
from treadle.ops.signatures import KEEP_COUNT, dtype_from, results_of
from treadle.target import Target

_ALGORITHMS: dict[str, Callable[..., None]] = {
    "argsort": argsort,
    "compact": compact,
    "exclusive_scan": scan,
    "group_by": group_by,
    "histogram": histogram,
    "inclusive_scan": functools.partial(scan, is_inclusive=True),
    "reduce": reduce,
    "scatter_add": scatter_add,
    "sort_by": sort_by,
}


def expand(node: Operation, lengths: Sequence[int], target: Target | None) -> list[Node]:
    """The calls and allocations that carry an operation out. Raises `Declined`."""
    if target is None:
        raise Declined("it runs no compute shaders; add webgpu or cpu to `prefer`")
    types, (capacity, size) = node.parameters, lengths
    arrays, numbers = iter(node.arrays), node.numbers[len(lengths) :]
    values = Dense(next(arrays), (capacity, *types.row), dtype_from(types.dtype))
    keys = Dense(next(arrays), (capacity,), dtype_from(types.keys)) if types.keys else None
    header = Dense(next(arrays), (1,), np.dtype(np.int32)) if types.is_counted else None
    items = Items(values, keys, header, key=dtype_from(types.key))
    if target.workgroups:
        _require_fit(items, target)
    wanted = results_of(node.name, values.shape, values.dtype, size, types.is_counted)
    results: list[Any] = [Dense(next(arrays), each.shape, each.dtype) for each in wanted]
    result = folded_type(values.dtype, types.row) if node.results else types.key and element_of(items.key)
    if types.has_initial:
        numbers, initial = numbers[: -result.count], numbers[-result.count :]
        results.append(Argument(result, (), initial))
    for function in node.functions:
        given = list(arrays)
        inlined = InlinedType(function, len(given), len(numbers), result)
        items = items._replace(function=Argument(inlined, given, numbers))
    passes = Passes(target, node.results)
    if header and node.name in KEEP_COUNT:
        headers = [header.name, results.pop().name]
        passes.nodes.append(Call.of(copier(element_of(header.dtype)), headers, [1, 1]))
    _ALGORITHMS[node.name](passes, items, *results)
    return passes.nodes


def _require_fit(items: Items, target: Target) -> None:
    """Declines what is sure to be declined, before seconds are spent on translating a GPU's passes."""
    for array in filter(None, (items.values, items.keys)):
        if (nbytes := array.size * array.dtype.itemsize) > target.binding_bytes:
            raise Declined(f"an array has {nbytes:,} bytes, and a binding at most {target.binding_bytes:,}")
        if {"f8": not target.f64, "i8": not target.i64, "u8": not target.i64}.get(array.dtype.str[1:]):
            raise Declined(f"the device has no {array.dtype}")
    if target.workgroup_size < THREADS:
        raise Declined(
            f"it needs workgroups of {THREADS} invocations, and the limit is {target.workgroup_size}"
        )
