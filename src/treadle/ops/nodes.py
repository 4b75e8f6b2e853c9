"""Makes the `Operation` node of a call, allocates its results, and runs or records it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle import ir
from treadle.frontend import ParameterSpec
from treadle.graph.nodes import Node, Operation
from treadle.ops.elements import folded_type
from treadle.ops.inputs import OperationInput
from treadle.ops.signatures import KEEP_COUNT, OperandTypes, dtype_text, results_of
from treadle.runtime import calls
from treadle.runtime.arguments import Binding
from treadle.runtime.creation import allocated
from treadle.runtime.operands import Operands
from treadle.runtime.residents import Resident, storage_of
from treadle.runtime.scalars import scalars_of
from treadle.structured.counts import Counted, header_of
from treadle.target import Target

_STREAMING = 50
_WORK = {"compact": 90, "group_by": 400, "sort_by": 650, "scatter_add": 1000, "argsort": 1750}
"""What an element costs a core, in simple operations, going by the CPU's rows in docs/performance.md."""


def _expand(node: Operation, lengths: Sequence[int], target: Target | None) -> list[Node]:
    from treadle.ops.algorithms import expand

    return expand(node, lengths, target)


def perform(
    name: str,
    given: OperationInput,
    key: np.dtype[Any] | None = None,
    size: int = 0,
    *,
    out: Resident | None = None,
    initial: Any = None,
) -> Any:
    """Runs or records an operation, and returns its results. The caller holds the queue's lock."""
    values, keys, count, function = given.values, given.keys, given.count, given.function
    dtype, row, is_counted = values.dtype, values.shape[1:], count is not None
    arrays = [values] if keys is None else [values, keys]
    arrays += [] if count is None else [header_of(count)]
    wanted = results_of(name, (given.capacity, *row), dtype, size, is_counted)
    results = [allocated(*each) for each in wanted] if out is None else [out]
    operands = Operands(map(storage_of, arrays + results), (given.capacity, size))
    writes, types = [False] * len(arrays) + [True] * len(results), [ir.I32, ir.I32]
    if function and function.operands:
        operands.extend(function.operands)
        writes += function.routine.writes[: len(function.operands.arrays)]
        types += function.routine.param_types[: len(function.operands.numbers)]
    result = folded_type(dtype, row) if name == "reduce" else None
    if result and initial is not None:
        operands.extend(Binding("`td.reduce`", [ParameterSpec("initial", result)], [initial]))
        types += (leaf.loaded for _, leaf in result.leaves)
    of_keys = None if keys is None else dtype_text(keys.dtype)
    node = Operation(
        name,
        operands.arrays,
        writes,
        operands.numbers,
        OperandTypes(dtype_text(dtype), row, of_keys, is_counted, dtype_text(key), initial is not None),
        (function.routine,) if function else (),
        types,
        lengths=2,
        expand=_expand,
        clears=out is None,
        work=_WORK.get(name, _STREAMING),
    )
    outcome = calls.submit_operation(node, operands, [x.loaded for _, x in result.leaves] if result else ())
    scalar = result and scalars_of(result, *outcome)
    made: list[Any] = results
    if name == "compact" or (is_counted and name in KEEP_COUNT):
        made = [Counted(results[0], results[-1]), *results[1:-1]]
    return scalar if result else made[0] if len(made) == 1 else tuple(made)
