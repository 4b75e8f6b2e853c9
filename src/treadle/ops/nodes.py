"""Makes the `Operation` node of a call, allocates its results, and runs or records it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle import ir
from treadle.graph.nodes import Node, Operation
from treadle.ops.elements import folded_type
from treadle.ops.inputs import OperationInput
from treadle.ops.signatures import KEEP_COUNT, OperandTypes, results_of
from treadle.runtime import calls
from treadle.runtime.creation import allocated
from treadle.runtime.operands import Operands
from treadle.runtime.residents import storage_of
from treadle.runtime.scalars import scalars_of
from treadle.structured.counts import Counted, header_of
from treadle.target import Target

_STREAMING = 50
_WORK = {"compact": 90, "group_by": 400, "sort_by": 650, "scatter_add": 1000, "argsort": 1750}
"""What an element costs a core, in simple operations, going by the CPU's rows in docs/performance.md."""
_results_of = functools.lru_cache(maxsize=1024)(results_of)
"""Only a call may use this. The compiler's lengths are symbolic, and hashing one pins it to its value."""


def _expand(node: Operation, lengths: Sequence[int], target: Target | None) -> list[Node]:
    from treadle.ops.algorithms import expand

    return expand(node, lengths, target)


def perform(
    name: str, given: OperationInput, key: np.dtype[Any] | None = None, size: int = 0, out: Any = None
) -> Any:
    """Runs or records an operation, and returns its results. The caller holds the queue's lock."""
    values, keys, count, function = given.values, given.keys, given.count, given.function
    dtype, row, is_counted = values.dtype, values.shape[1:], count is not None
    arrays = [values] if keys is None else [values, keys]
    arrays += [] if count is None else [header_of(count)]
    wanted = _results_of(name, (given.capacity, *row), dtype, size, is_counted)
    results = [allocated(*each) for each in wanted] if out is None else [out]
    operands = Operands(map(storage_of, arrays + results), (given.capacity, size))
    writes, types = [False] * len(arrays) + [True] * len(results), [ir.I32, ir.I32]
    if function:
        operands.extend(function.operands)
        writes += function.routine.writes[: len(function.operands.arrays)]
        types += function.routine.param_types[: len(function.operands.numbers)]
    parameters = OperandTypes(dtype, row, None if keys is None else keys.dtype, is_counted, key)
    functions = (function.routine,) if function else ()
    storages, numbers = operands.arrays, operands.numbers
    node = Operation(name, storages, writes, numbers, parameters, functions, types, 2, _expand)
    node.clears, node.work = out is None, _WORK.get(name, _STREAMING)
    if function and name == "reduce":
        outcome = calls.submit_operation(node, operands, function.routine.result_types)
        return scalars_of(folded_type(dtype, row), *outcome)
    calls.submit_operation(node, operands, ())
    if name == "compact" or (is_counted and name in KEEP_COUNT):
        results = [Counted(results[0], results[-1]), *results[1:-1]]
    return results[0] if len(results) == 1 else tuple(results)
