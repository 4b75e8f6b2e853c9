"""Rough costs of a parallel loop's body, in units of one simple scalar instruction."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping

from treadle import ir
from treadle.backends.cpu.emit.module import LlvmModule
from treadle.backends.cpu.passes.extents import has_few_trips
from treadle.backends.cpu.passes.interiors import counted_blocks
from treadle.compiler.passes.hoisting import Progress

_SLOW_OPERATIONS = {"div": 8, "sqrt": 8, "quot": 8, "rem": 8}
_VECTOR_OPERATION, _VECTOR_ACCESS = 1.5, 6.0
_GATHERED_LANE, _SCATTERED_LANE, _ATOMIC_LANE, _ATOMIC = 2.5, 4.0, 16.0, 4.0
_APART_IN_LOOP = 2.0
"""In an inner loop, lanes that walk through memory apart also compete for the cache."""
_EVENLY_APART = 2.5
"""Scalar code waits for no such access, so a gather has no latency to hide."""
_MASKED_APART = 3.0
"""Without AVX-512, LLVM may turn a gather or scatter under a mask into a branch for each lane."""
_SLOW_GATHER = 2.5
"""What a slow gather loses where scalar code would read straight through memory, as along a sparse row."""
_ALONG_THE_LOOP = 4.0
"""What the scalar form gains where LLVM can vectorise its inner loop instead."""
_TYPICAL_TRIPS = 16
_UNKNOWN_TRIPS = 4096
"""High, since sharing out a short loop wastes microseconds and keeping a long one wastes cores."""

_Nest = tuple[ir.For | ir.Loop, ...]


class Cost:
    """The cost of one iteration, for each nest of inner loops."""

    def __init__(
        self,
        module: LlvmModule,
        body: ir.Block,
        lanes: int = 1,
        scattered: Mapping[ir.Statement, bool] | None = None,
        divergent: Container[ir.Statement] = (),
    ) -> None:
        self._module = module
        self._lanes = lanes
        self._operation = 1.0 if lanes == 1 else _VECTOR_OPERATION / min(lanes, module.machine.lanes)
        self._scattered = scattered or {}
        self._divergent = divergent
        self._by_nest: dict[_Nest, float] = defaultdict(float)
        self._inside = {value for each in ir.walk(body) for value in ir.outputs(each)}
        self._add(body, ())

    def _add(self, block: ir.Block, nest: _Nest) -> None:
        for statement in block:
            operations = sum(
                _SLOW_OPERATIONS.get(op.name, 1) for op in self._module.placed.get(statement, ())
            )
            self._by_nest[nest] += operations * self._operation + self._statement(statement, nest)
            for inner in counted_blocks(statement):
                self._add(inner, (*nest, statement) if isinstance(statement, (ir.For, ir.Loop)) else nest)

    def _statement(self, statement: ir.Statement, nest: _Nest) -> float:
        if isinstance(statement, ir.Atomic):
            return _ATOMIC_LANE if statement in self._scattered else _ATOMIC / math.sqrt(self._lanes)
        if statement in self._scattered:
            each = _GATHERED_LANE if isinstance(statement, ir.Load) else _SCATTERED_LANE
            if not self._module.machine.avx512 and any(loop in self._divergent for loop in nest):
                each *= _MASKED_APART
            if self._module.machine.has_slow_gathers and nest and self._streams(nest[-1], statement):
                each *= _SLOW_GATHER
            if nest and vectorises_along(nest[-1], statement):
                each *= _ALONG_THE_LOOP
            return each * (_APART_IN_LOOP if nest else _EVENLY_APART if self._scattered[statement] else 1)
        if isinstance(statement, ir.Access):
            return 2.0 if self._lanes == 1 else _VECTOR_ACCESS / self._module.machine.lanes
        return 0.0 if isinstance(statement, (ir.Get, ir.Set, ir.Attempt)) else self._operation

    def _streams(self, loop: ir.For | ir.Loop, access: ir.Statement) -> bool:
        """Whether each lane loads neighbours in turn, in a loop that the lanes leave at different times."""
        if not (isinstance(loop, ir.For) and isinstance(access, ir.Load) and loop in self._divergent):
            return False
        return any(map(Progress(loop).follows, access.indices[-1:]))

    def typical(self) -> float:
        """Gives the cost with typical trip counts, by which the vector and the scalar form are compared."""
        return sum(cost * math.prod(map(_typical_trips, nest)) for nest, cost in self._by_nest.items())

    def expected(self, counters: Iterable[ir.Value]) -> ir.Value:
        """Gives the cost as an f32, from what is known before the loop. It decides if threads share that."""
        unknown = self._inside.union(counters)
        total: ir.Value = ir.const(ir.F32, self._operation)
        for nest, cost in self._by_nest.items():
            product: ir.Value = ir.const(ir.F32, cost)
            for loop in nest:
                trips = _trips(loop)
                product *= trips if trips and unknown.isdisjoint(ir.leaves([trips])) else _UNKNOWN_TRIPS
            total += product
        return total


def vectorises_along(loop: ir.For | ir.Loop, access: ir.Statement) -> bool:
    """Whether a load walks through memory with a loop that has no branch and no ordered float sum."""
    if not (isinstance(loop, ir.For) and isinstance(access, ir.Load) and access.indices):
        return False
    if has_few_trips(loop):
        return False
    last = access.indices[-1]
    sets = [each for each in loop.body if isinstance(each, ir.Set) and each.var.type.is_float]
    return (
        (last is loop.index or (ir.is_op(last, "add") and loop.index in last.args))
        and access.buffer.itemsize == access.storage.size
        and all(isinstance(each, (ir.Get, ir.Set, ir.Load)) for each in loop.body)
        and all(getattr(each.value, "fast", False) for each in sets)
    )


def _trips(loop: ir.For | ir.Loop) -> ir.Value | None:
    if not isinstance(loop, ir.For):
        return None
    if ir.is_op(loop.stop, "add") and loop.stop.args[0] is loop.start:
        return ir.cast(ir.op("max", loop.stop.args[1], 0), ir.F32)
    return ir.cast(ir.op("max", loop.start, loop.stop) - loop.start, ir.F32)


def _typical_trips(loop: ir.For | ir.Loop) -> float:
    trips = _trips(loop)
    return trips.value if isinstance(trips, ir.Const) else _TYPICAL_TRIPS
