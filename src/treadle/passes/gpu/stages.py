"""Cuts a function at its parallel loops, and routes the numbers that cross a cut through device memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from treadle import ir
from treadle.analysis.effects import Effects, holds
from treadle.errors import Declined
from treadle.passes.gpu import memory
from treadle.passes.gpu.failures import flatten_checks
from treadle.passes.gpu.words import word_count
from treadle.passes.simplify import simplify


@dataclass
class Stage:
    """Code for one invocation, then perhaps a parallel loop."""

    runs: list[tuple[ir.Value, ir.Block]] = field(default_factory=list)
    """Blocks, each with the condition under which it runs."""
    loop: ir.Parallel | None = None
    condition: ir.Value = ir.TRUE
    """Under which the loop runs."""


class Stages:
    """`on_device` are the parameters whose values are in `SCALARS`. The host passes their addresses."""

    def __init__(self, function: ir.Function, on_device: Collection[ir.Param] = ()) -> None:
        self._homes: dict[ir.Value | ir.Var, ir.Value] = {
            param: ir.Param(param.name, ir.I32) for param in on_device
        }
        addresses = tuple(ir.Param("result", ir.I32) for _ in function.results)
        passed = [self._homes.get(param, param) for param in function.params]
        self.params = (*(param for param in passed if isinstance(param, ir.Param)), *addresses)
        """What the host passes: the function's parameters, then where to leave each result."""
        body = list(function.body)
        for address, result in zip(addresses, function.results, strict=True):
            body += memory.store_scalar(address, result)
        body = simplify(replace(function, body=flatten_checks(body, memory.report_fault), results=())).body

        self.stages = [Stage()]
        self._constant = set(function.buffers) - Effects(body).written
        self._repeated: set[ir.Load] = set()
        """Loads that each dispatch makes for itself, which saves one to make them first."""
        self._cut(body, ir.TRUE)
        self._assign_homes()

    def _cut(self, block: ir.Block, condition: ir.Value) -> None:
        for statement in block:
            stage = self.stages[-1]
            if isinstance(statement, ir.Parallel):
                stage.loop, stage.condition = statement, condition
                self.stages.append(Stage())
            elif isinstance(statement, ir.If) and holds(statement, ir.Parallel):
                self._cut(statement.then, condition & statement.condition)
                self._cut(statement.otherwise, condition & ~statement.condition)
            elif isinstance(statement, ir.Load) and condition is ir.TRUE and self._is_repeatable(statement):
                self._repeated.add(statement)
            elif stage.runs and stage.runs[-1][0] is condition:
                stage.runs[-1][1].append(statement)
            else:
                stage.runs.append((condition, [statement]))

    def _is_repeatable(self, load: ir.Load) -> bool:
        needs = ir.leaves(ir.inputs(load))
        return load.buffer in self._constant and all(
            leaf.static and leaf not in self._homes for leaf in needs
        )

    def _assign_homes(self) -> None:
        runs: list[ir.Block] = [
            [ir.If(condition, block)] for stage in self.stages for condition, block in stage.runs
        ]
        loops: list[ir.Block] = [
            [ir.If(stage.condition, [stage.loop])] for stage in self.stages if stage.loop
        ]
        crossing: list[ir.Value | ir.Var] = [leaf for block in runs + loops for leaf in ir.free_values(block)]
        effects = list(map(Effects, runs))
        users = Counter(var for each in effects for var in {**each.read, **each.assigned})
        crossing += (var for var, count in users.items() if count > 1)
        local_users = Counter(
            buffer for each in effects for buffer in each.accesses if buffer.space == "local"
        )
        for buffer, count in local_users.items():
            if count > 1:
                raise Declined(f"the local array `{buffer.name}` is used on both sides of a parallel loop")
        used = 0
        for thing in crossing:
            if (
                thing not in self._homes
                and thing not in self._repeated
                and not getattr(thing, "static", False)
            ):
                self._homes[thing] = ir.const(ir.I32, used)
                used += word_count(thing.type)
        if used > memory.TEMPORARY_WORDS:
            raise Declined(f"more than {memory.TEMPORARY_WORDS} numbers pass between its loops")

    def is_on_host(self, value: ir.Value) -> bool:
        return value.static and self._homes.keys().isdisjoint(ir.leaves([value]))

    def spill(self, value: ir.Value, computed: ir.Value) -> ir.Block:
        """Leaves a value where other dispatches look for it, if any does."""
        return memory.store_scalar(self._homes[value], computed) if value in self._homes else []

    def fetch(self, block: ir.Block) -> ir.Block:
        """The block, after loads of whatever it uses from other dispatches."""
        rewriter = _Router(self._homes)
        for leaf in ir.free_values(block):
            if leaf in self._homes:
                rewriter.mapping[leaf] = memory.load_scalar(rewriter.out, self._homes[leaf], leaf.type)
            elif isinstance(leaf, ir.Load):
                rewriter.emit(rewriter.copy(leaf))
        rewriter.extend(block)
        return rewriter.out

    def serial_code(self, stage: Stage) -> ir.Block:
        code: ir.Block = []
        for condition, block in stage.runs:
            spills = [
                spill for each in block if isinstance(each, ir.Value) for spill in self.spill(each, each)
            ]
            code += self.fetch([ir.If(condition, block + spills)])
        return code


class _Router(ir.Rewriter):
    def __init__(self, homes: dict[ir.Value | ir.Var, ir.Value]) -> None:
        super().__init__()
        self._homes = homes

    def statement(self, statement: ir.Statement) -> None:
        if isinstance(statement, ir.Get) and statement.var in self._homes:
            self.mapping[statement] = memory.load_scalar(self.out, self._homes[statement.var], statement.type)
        elif isinstance(statement, ir.Set) and statement.var in self._homes:
            self.out += memory.store_scalar(self._homes[statement.var], self.value(statement.value))
        else:
            super().statement(statement)
