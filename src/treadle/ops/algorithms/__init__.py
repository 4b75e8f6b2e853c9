"""How each operation is carried out on a device. Only the compiler needs this, so a cached call skips it.

Each algorithm takes a `Passes`, to which it adds kernel calls and temporaries, then the operation's input,
and then the arrays that are to hold its results.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from treadle.errors import Declined
from treadle.graph.nodes import Call, Node, Operation
from treadle.graph.own_routines import copier
from treadle.lang.bundles import InlinedType
from treadle.ops.algorithms.compaction import compact
from treadle.ops.algorithms.folds import reduce
from treadle.ops.algorithms.histograms import histogram
from treadle.ops.algorithms.passes import Argument, Dense, Passes
from treadle.ops.algorithms.scans import scan
from treadle.ops.algorithms.scatters import scatter_add
from treadle.ops.algorithms.sorting import argsort, group_by, sort_by
from treadle.ops.algorithms.sources import Items
from treadle.ops.elements import element_of, folded_type
from treadle.ops.signatures import KEEP_COUNT, OperandTypes, results_of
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
    """Returns the calls and allocations that carry an operation out. Raises `Declined`."""
    if target is None:
        raise Declined("it runs no compute shaders; add cuda, webgpu or cpu to `prefer`")
    (dtype, row, of_keys, is_counted, key), (capacity, size) = cast(OperandTypes, node.parameters), lengths
    arrays, numbers, passes = iter(node.arrays), node.numbers[len(lengths) :], Passes(target, node.results)
    values = Dense(next(arrays), (capacity, *row), dtype)
    keys = None if of_keys is None else Dense(next(arrays), (capacity,), of_keys)
    header = Dense(next(arrays), (1,), np.dtype(np.int32)) if is_counted else None
    wanted = results_of(node.name, values.shape, dtype, size, is_counted)
    rest: list[Any] = [Dense(next(arrays), each.shape, each.dtype) for each in wanted]
    if header and node.name in KEEP_COUNT:
        passes.nodes.append(Call.of(copier(element_of(header.dtype)), [header.name, rest.pop().name], [1, 1]))
    function = None
    for routine in node.functions:
        result = folded_type(dtype, row) if key is None else element_of(key)
        # `combine` takes two values after its `args`. Any further numbers are the initial value.
        if key is None and len(numbers) > (count := len(routine.param_types) - 2 * result.count):
            numbers, rest = numbers[:count], [Argument(result, (), numbers[count:])]
        given = list(arrays)
        function = Argument(InlinedType(routine, len(given), len(numbers), result), given, numbers)
    _ALGORITHMS[node.name](passes, Items(values, keys, header, function, key), *rest)
    return passes.nodes
