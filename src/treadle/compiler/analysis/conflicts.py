"""Says why a loop cannot run in parallel, and what its author can do about it.

A remedy is offered only where following it keeps the loop's meaning. Where that rests on something that only
the author knows, or a result is rounded differently, the remedy says so.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Container, Iterable, Sequence
from typing import NamedTuple

from treadle import ir
from treadle.compiler.analysis.dependences import Dependences
from treadle.compiler.analysis.effects import Effects
from treadle.compiler.analysis.folds import FoldFinder, dependents, is_chain
from treadle.compiler.analysis.overlap import Footprint, Iterations
from treadle.errors import Span

_IN_ORDER = (
    "Treadle knows no parallel form with the same result. Only a `while` or a loop over `range` may run in "
    "order, and only if it uses no structured resource."
)
_ROUNDING = " A float total is then rounded in another order."


class Conflict(NamedTuple):
    """Why a loop cannot run in parallel."""

    cause: str
    span: Span | None
    remedy: str
    is_race: bool = True
    """Whether iterations depend on each other. If not, even a loop declared parallel runs in order."""


class Diagnosis:
    """Explains one loop's conflicts. `carried` are the locals that it sets and that outlive an iteration."""

    def __init__(
        self, loop: ir.For | ir.Loop, effects: Effects, carried: Collection[ir.Var], finder: FoldFinder
    ) -> None:
        self._loop = loop
        self._effects = effects
        self._carried = carried
        self._finder = finder

    @property
    def _dependences(self) -> Dependences:
        return self._finder.dependences

    def _is_self_contained(self, statements: Iterable[ir.Statement], but: Container[object] = ()) -> bool:
        """Returns whether the statements read nothing that the loop changes, so they could be split off."""
        return not any(
            read.var in self._carried if isinstance(read, ir.Get) else read.buffer in self._effects.written
            for read in self._dependences.reads(statements)
            if read not in but
        )

    def _extreme(self, which: str) -> str:
        """Returns the reduction that finds the index of the "first" or the "last" of some iterations."""
        assert isinstance(self._loop, ir.For)
        falls = (ir.number_of(self._loop.step) or 0) < 0
        return "min" if falls == (which == "last") else "max"

    def _finding(self, which: str, place: str = "") -> str:
        assert isinstance(self._loop, ir.For)
        return f"`{which}{place} = {self._extreme(which)}({which}{place}, {self._loop.index.name})`"

    def _in_order(self, unless: str = "") -> str:
        """Returns the remedy for iterations that need each other, unless the given condition holds."""
        text = f"{unless} Otherwise {_IN_ORDER}" if unless else _IN_ORDER
        is_grid = isinstance(self._loop, ir.For) and self._loop.nest == "axis"
        if not is_grid and any(isinstance(each, ir.For) and each.mode != "plain" for each in self._loop.body):
            text += (
                " For the loops inside it to be parallel, where they can be, make its body a kernel, and "
                "call that from a Python loop or a td.loop. Their float sums are then in tree order."
            )
        return text

    def while_loop(self) -> Conflict:
        return Conflict(
            "each iteration of a `while` decides whether there is another",
            None,
            self._in_order(
                "If the number of iterations is known before it starts, write a `for` over a range."
            ),
        )

    def early_exit(self, breaks: Sequence[ir.Break]) -> Conflict:
        remedy = self._in_order()
        if self._is_self_contained(breaks):
            remedy = self._in_order(
                "If the test that ends it is safe to make for every iteration, find where it ends with "
                f"{self._finding('first')} under that test, and do the rest in a second loop that "
                "stops there."
            )
        return Conflict(
            "it can end early, so an iteration runs only if no earlier one ended it", breaks[0].span, remedy
        )

    def last_value(self, var: ir.Var) -> Conflict:
        return Conflict(
            f"`{var.name}` is assigned in it and read after it, so the last iteration would decide",
            self._effects.assigned[var][0].span,
            f"Store each iteration's `{var.name}` in an array, and after the loop read the last one stored. "
            f"If only some iterations assign it, {self._finding('last')} finds which that is.",
        )

    def carried_local(self, var: ir.Var) -> Conflict:
        return Conflict(
            f"`{var.name}` carries a value out of an iteration, and is not a reduction with one operator",
            self._effects.assigned[var][0].span,
            self._local_remedy(var),
        )

    def _local_remedy(self, var: ir.Var) -> str:
        updates, gets = self._effects.assigned[var], self._effects.read.get(var, [])
        running = dependents(ir.postorder(update.value for update in updates), gets)
        if self._is_self_contained(updates):
            if any(map(self._dependences.always_runs_once, updates)):
                return (
                    f"Store each iteration's `{var.name}` in an array in one loop, and let a second loop "
                    "read the previous iteration's from there."
                )
            return self._in_order(
                f"If no iteration is meant to see an earlier one's `{var.name}`, give it a value at the "
                "start of each."
            )
        if not self._is_self_contained(updates, but=gets):
            return self._in_order()
        deciding = [each for update in updates for each in self._dependences.around(update)]
        is_total = is_chain(running, "add") and all(update.value in running for update in updates)
        addends = [arg for value in running for arg in value.args if arg not in running]
        deciding += (leaf for leaf in ir.leaves(addends) if isinstance(leaf, ir.Statement))
        if is_total and self._is_self_contained(deciding):
            is_cursor = set(addends) == {ir.const(var.type, 1)} and var.type.is_int
            return (
                f"`{var.name}` is a running total. Store what each iteration adds in an array, take "
                "td.inclusive_scan or td.exclusive_scan of that, and add its element to the starting value."
                + _ROUNDING * var.type.is_float
                + " To keep some elements in their order, td.compact does all of that." * is_cursor
            )
        if len(updates) == 1 and self._keeps_last_best(updates[0], gets):
            return (
                "With `<=` or `>=` the last of equals wins. Find the best value with `<` or `>` in one loop. "
                f"In a second, find the last iteration that has it with {self._finding('last')}."
            )
        return self._in_order()

    def _keeps_last_best(self, update: ir.Set, gets: Sequence[ir.Get]) -> bool:
        """Recognises `if e <= best: best = e`, or the same with `>=`, where nothing else reads `best`."""
        around = self._dependences.around(update)
        if len(around) != 1 or not isinstance(branch := around[0], ir.If) or branch.otherwise:
            return False
        arm = Effects(branch.then)
        return (
            self._dependences.users(self._dependences.dependents(gets)) == [branch]
            and ir.is_op(branch.condition, "le")
            and set(branch.condition.args) == {update.value, *gets}
            and not (arm.written or arm.assigned.keys() & self._effects.read.keys() - {update.var})
        )

    def shared_memory(
        self, region: list[Footprint], iterations: Iterations, mixed_signs: Container[ir.Value]
    ) -> Conflict:
        """Explains a race in `region`. `mixed_signs` are the indices that are only sometimes negative."""
        stores = [each for each in region if each.access.writes]
        write, other = (each.access for each in next(iterations.collisions(stores, region)))
        name = write.buffer.name
        is_elsewhere = other.span and write.span and other.span.line != write.span.line
        line = f" (line {other.span.line})" if other.span and is_elsewhere else ""
        if any(index in mixed_signs and _is_regular(index) for index in write.indices):
            return Conflict(
                f"the index in {quoted(write)} may be negative in some iterations and not in others, "
                f"so two of them may write the same element of `{name}`",
                write.span,
                "Split the loop in two, at the iteration where the index changes its sign. A negative index "
                "counts from the end; if that is not meant, leave those iterations out.",
            )
        if self._finder.scatters([each.access for each in region], "sum"):
            return Conflict(
                f"several iterations may update the same element of `{name}` through {quoted(write)}, and "
                "the result for floats depends on their order",
                write.span,
                "In an outermost `for i in td.parallel(n)`, each number gets the exact result, rounded once. "
                "If the last bits of a sum may vary from run to run, td.unordered is a little faster.",
            )
        if quoted(write) == quoted(other) and not line:
            cause = f"several iterations may write the same element of `{name}` through {quoted(write)}"
        else:
            verb = "write" if other.writes else "read"
            cause = f"one iteration writes {quoted(write)}, which another may {verb} as {quoted(other)}{line}"
        return Conflict(cause, write.span, self._memory_remedy(region, stores, iterations))

    def _memory_remedy(self, region: list[Footprint], stores: list[Footprint], iterations: Iterations) -> str:
        loads = [each for each in region if not each.access.writes]
        racing = [each for each, _ in iterations.collisions(region, stores)]
        first = stores[0].access
        name = first.buffer.name

        precedes = functools.partial(iterations.may_precede, runs_before=self._dependences.may_run_before)
        if self._is_running_sum(iterations, region, stores, racing):
            return (
                "This is a running sum. Use td.inclusive_scan, over the value that it starts from and then "
                "what each iteration adds." + _ROUNDING * first.storage.is_float
            )
        is_self_contained = self._is_self_contained(each.access for each in stores)
        if not any(each.access.writes for each in racing):
            if not precedes(stores, racing):
                reads = " and ".join(dict.fromkeys(quoted(each.access) for each in racing))
                return (
                    f"No iteration needs what an earlier one wrote. Copy `{name}` to a second array before "
                    f"the loop, and read {reads} from the copy."
                )
            if is_self_contained and not precedes(loads, stores):
                return (
                    f"Split the loop in two: one that only writes `{name}`, and then one that does the rest."
                )
        promise = ""
        involved = [*racing, *(each for each, _ in iterations.collisions(stores, racing))]
        if not (iterations.counters_rise and all(map(self._is_certain, involved))):
            promise = (
                "If you know that no iteration uses an element that another writes, say so with "
                "`td.parallel(n, assume_independent=True)`; where that is untrue, the result is unspecified."
            )
        if loads or not is_self_contained or len(iterations.counters) > 1:
            return self._in_order(promise)
        return (
            "The last iteration to write an element decides it. Find that one with a reduction in a loop of "
            f"its own, {self._finding('last', '[k]')} for element `k`. Then store only in that iteration, "
            "which makes `td.parallel(n, assume_independent=True)` true."
            + " If no two iterations ever pick the same element, that alone is enough."
            * bool(promise)
        )

    def _is_certain(self, footprint: Footprint) -> bool:
        """Returns whether the proof saw all that decides where an access goes, so its collision is real."""
        unknowns = ir.leaves(unknown for form in footprint.forms for unknown in form.terms)
        is_guarded = any(isinstance(each, ir.If) for each in self._dependences.around(footprint.access))
        is_known = all(each.static or isinstance(each, ir.Slot) for each in unknowns)
        return is_known and not is_guarded and not self._dependences.jumps

    def _is_running_sum(
        self,
        iterations: Iterations,
        region: list[Footprint],
        stores: list[Footprint],
        racing: list[Footprint],
    ) -> bool:
        """Recognises a loop that adds to what the previous iteration stored, as in `x[i] += x[i - 1]`."""
        if not (len(stores) == len(racing) == len(iterations.counters) == 1 and iterations.counters_rise):
            return False
        store, previous = stores[0].access, racing[0].access
        if not (isinstance(store, ir.Store) and isinstance(previous, ir.Load)):
            return False
        places = zip((*store.indices, store.offset), (*previous.indices, previous.offset), strict=True)
        for ours, theirs, place in zip(stores[0].forms, racing[0].forms, places, strict=True):
            step, gap = ours.terms.get(iterations.counters[0], 0), ours.minus(theirs)
            is_steady = all(each in iterations.uniform or each in iterations.counters for each in ours.terms)
            # Where the first iteration reads `x[-1]`, the index has no linear form.
            written, read = (each.index if isinstance(each, ir.Bound) else None for each in place)
            is_one_back = written is not None and read is written - step
            if not (is_steady and (is_one_back or (not gap.terms and gap.constant == step))):
                return False
        own = [each.access for each in region if each.access is not store]
        running = dependents(ir.postorder([store.value]), [previous])
        addends = [arg for value in running for arg in value.args if arg not in running]
        needed = self._dependences.reads(
            leaf for leaf in ir.leaves(addends) if isinstance(leaf, ir.Statement)
        )
        return (
            self._runs_over_a_range(store)
            and store.value in running
            and store.value is not previous
            and is_chain(running, "add")
            and not any(ir.is_op(value, "select") for value in running)
            and previous not in needed
            and self._is_self_contained([store], but=own)
        )

    def _runs_over_a_range(self, store: ir.Store) -> bool:
        """Returns whether a run of consecutive iterations, as `if i > 0` picks, stores once in each."""
        around, index = self._dependences.around(store), getattr(self._loop, "index", None)
        if len(around) != 1 or not isinstance(branch := around[0], ir.If):
            return self._dependences.always_runs_once(store)
        is_bound = ir.is_op(branch.condition, "lt") or ir.is_op(branch.condition, "le")
        is_plain = all(arg.static or arg is index for arg in branch.condition.args)
        return is_bound and is_plain and self._dependences.always_runs_once(branch)


def quoted(access: ir.Access) -> str:
    return f"`{access.span.text if access.span else access.buffer.name}`"


def _is_regular(bound: ir.Value) -> bool:
    """Returns whether an index follows from loop indices and arguments, rather than from data."""
    assert isinstance(bound, ir.Bound)
    return all(leaf.static or isinstance(leaf, ir.Slot) for leaf in ir.leaves([bound.index]))
