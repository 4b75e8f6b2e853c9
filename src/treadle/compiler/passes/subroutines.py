"""Decides which of a program's subroutines are inlined, and for which constants the others are specialised.

A program's lowering makes a `SubroutineCall` of every group of calls. One that stands in a single place is
inlined, so that it is compiled for its constants. The others are compiled once for all their places.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from treadle import ir
from treadle.compiler.analysis.effects import Effects, holds, sources
from treadle.compiler.passes.simplify import simplify

_MOST_VERSIONS = 3
"""How many versions of a subroutine are compiled for different constants, before those become arguments."""
_MOST_FOR_SPEED = 32
"""The same for constants that make code much faster: divisors, exponents and the lengths of inner loops."""


class _CalleeCloner(ir.Cloner):
    """Copies a callee's code for one call, with variables and local arrays of its own."""

    def __init__(self, call: ir.SubroutineCall, number: int) -> None:
        super().__init__(dict(zip(call.function.params, call.arguments, strict=True)))
        self._call = call
        self._number = number
        self._renamed: dict[Any, Any] = dict(zip(call.function.buffers, call.buffers, strict=True))

    def _rename(self, old: Any) -> Any:
        if old not in self._renamed:
            self._renamed[old] = ir.Var(old.name, old.type) if isinstance(old, ir.Var) else replace(old)
        return self._renamed[old]

    def statement(self, statement: ir.Statement) -> None:
        changes: dict[str, Any] = {}
        if isinstance(statement, (ir.Get, ir.Set)):
            changes["var"] = self._rename(statement.var)
        elif isinstance(statement, (ir.Access, ir.Fresh)):
            changes["buffer"] = self._rename(statement.buffer)
        elif isinstance(statement, ir.Parallel):
            changes["label"] = self._call.label
        elif isinstance(statement, ir.Attempt):
            changes["call"] = self._number
        elif isinstance(statement, ir.Check):
            changes["site"] = statement.site._replace(order=statement.site.order + self._call.site_offset)
        self.emit(self.clone(statement, **changes))

    def reduction(self, reduction: ir.Reduction) -> ir.Reduction:
        return replace(super().reduction(reduction), partials=tuple(map(self._rename, reduction.partials)))


def inlined(call: ir.SubroutineCall, number: int = 0) -> tuple[ir.Block, tuple[ir.Value, ...]]:
    """Returns the callee's code for this call, and its results. `number` is the `call` of its attempts."""
    cloner = _CalleeCloner(call, number)
    return cloner.block(ir.without_attempts(call.function.body)), cloner.values(call.function.results)


class CallRewriter(ir.Rewriter):
    """Replaces each call by what `change` makes of it, or by the callee's code where that is None."""

    def __init__(
        self, change: Callable[[ir.SubroutineCall], ir.SubroutineCall | None] = lambda call: None
    ) -> None:
        super().__init__()
        self._change = change

    def statement(self, statement: ir.Statement) -> None:
        if not isinstance(statement, ir.SubroutineCall):
            super().statement(statement)
        elif changed := self._change(statement):
            super().statement(changed)
        else:
            self.inline(self.rewritten(statement))

    def inline(self, call: ir.SubroutineCall) -> None:
        block, results = inlined(call)
        self.out += block
        self.mapping.update(zip(call.results, results, strict=True))


def with_subroutines(function: ir.Function, run_pass: Callable[[ir.Function], ir.Function]) -> ir.Function:
    """Runs a pass on a function, and once on each of its subroutines."""
    made = {callee: run_pass(callee) for callee in ir.subroutines(function)}
    rewriter = CallRewriter(lambda call: ir.changed(call, function=made[call.function]))
    return run_pass(rewriter.function(function) if made else function)


def specialise_subroutines(function: ir.Function) -> ir.Function:
    """Leaves only subroutines that are called from several places, and that have their callers' shapes."""
    alike: dict[Hashable, list[ir.SubroutineCall]] = defaultdict(list)
    for call in ir.walk(function.body):
        if isinstance(call, ir.SubroutineCall):
            memories = [buffer.memory for buffer in call.buffers]
            layout = [(each.shape, memories.index(each.memory)) for each in call.buffers]
            alike[call.function, *layout].append(call)
    changed: dict[ir.SubroutineCall, ir.SubroutineCall] = {}
    for calls in alike.values():
        # Code without loops is short, and a GPU can join it with its neighbours only if it is inlined.
        if len(calls) > 1 and any(holds(x, (ir.Parallel, ir.For, ir.Loop)) for x in calls[0].function.body):
            for version in _versions(calls):
                changed.update(zip(version, _specialised(version), strict=True) if len(version) > 1 else ())
    return CallRewriter(changed.get).function(function)


def _versions(calls: list[ir.SubroutineCall]) -> list[list[ir.SubroutineCall]]:
    """Divides the calls by as many of their constant arguments as the limits on versions allow."""
    callee = calls[0].function
    columns = {
        param: [value if isinstance(value, ir.Const) else None for value in given]
        for param, *given in zip(callee.params, *(call.arguments for call in calls), strict=True)
    }
    valuable = _valuable_constants(callee)
    keys: Sequence[Hashable] = [None] * len(calls)
    for param in sorted(columns, key=lambda param: (param not in valuable, len(set(columns[param])))):
        finer = list(zip(keys, columns[param], strict=True))
        if len(set(finer)) <= (_MOST_FOR_SPEED if param in valuable else _MOST_VERSIONS):
            numbers = {key: number for number, key in enumerate(finer)}
            keys = [numbers[key] for key in finer]
    versions: dict[Hashable, list[ir.SubroutineCall]] = defaultdict(list)
    for key, call in zip(keys, calls, strict=True):
        versions[key].append(call)
    return list(versions.values())


def _valuable_constants(function: ir.Function) -> set[ir.Value | ir.Var]:
    """Returns what the function's integer divisors, exponents and inner loops' bounds are computed from."""
    loops = [each for each in ir.walk(function.body) if isinstance(each, ir.Parallel)]
    inside = [each for loop in loops for each in loop.body]
    operations = (each for each in ir.postorder(ir.roots(inside)) if isinstance(each, ir.Op))
    used = [each.args[1] for each in operations if each.name in ("floordiv", "mod", "pow")]
    used += (bound for each in ir.walk(inside) if isinstance(each, ir.For) for bound in ir.inputs(each))
    return sources(used, function.body)


def _specialised(calls: list[ir.SubroutineCall]) -> Iterator[ir.SubroutineCall]:
    """Yields the calls with a new callee, which has in it the constants and shapes that they share."""
    first = calls[0]
    callee = first.function
    values = [
        given[0]
        if isinstance(given[0], ir.Const) and len(set(given)) == 1
        else ir.Param(param.name, param.type)
        for param, *given in zip(callee.params, *(call.arguments for call in calls), strict=True)
    ]
    own: list[ir.Buffer] = []
    by_memory: dict[ir.Buffer, ir.Buffer] = {}
    for buffer in first.buffers:
        own.append(replace(buffer, alias_of=by_memory.get(buffer.memory)))
        by_memory.setdefault(buffer.memory, own[-1])
    body, results = ir.attempted(*inlined(ir.SubroutineCall(callee, tuple(own), tuple(values))))
    passed = {at: value for at, value in enumerate(values) if isinstance(value, ir.Param)}
    made = simplify(ir.Function(callee.name, tuple(own), tuple(passed.values()), body, results))
    # An array that nothing touches may have no memory at all.
    used = Effects(made.body).accesses
    positions = [at for at, buffer in enumerate(own) if buffer in used]
    made = replace(made, buffers=tuple(own[at] for at in positions))
    for call in calls:
        buffers, arguments = [call.buffers[at] for at in positions], [call.arguments[at] for at in passed]
        yield ir.changed(call, function=made, buffers=tuple(buffers), arguments=tuple(arguments))
