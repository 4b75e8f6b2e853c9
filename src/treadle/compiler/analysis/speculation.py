"""Decides whether a parallel `and` or `or` may run what Python would skip once its result is decided.

Such code writes no memory, and `passes/speculation.py` holds its failures back. What remains to be shown is
that it ends: an inner loop that Python never reaches may be endless, or take billions of trips.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile

from treadle import ir
from treadle.compiler.analysis.conflicts import Conflict
from treadle.compiler.analysis.effects import Effects
from treadle.compiler.analysis.loops import TopLoop
from treadle.compiler.analysis.ranges import Interval

_FEW_TRIPS = 1 << 16
"""An inner loop is short if it takes no more trips than this, or than the call's longest array has rows."""


def speculation_conflict(
    top: TopLoop, trips: Mapping[ir.Statement, Interval], extents: Sequence[int]
) -> Conflict | None:
    folds = [fold for fold in top.folds if fold.guarded]
    for statement in ir.walk(top.loop.body) if folds and top.loop.mode != "assumed" else ():
        flags = [f"`{fold.vars[0].name}`" for fold in folds if statement in fold.guarded]
        if len(flags) > 1 and isinstance(statement, (ir.Bound, ir.Check)):
            return Conflict(
                f"something that can fail runs only while {' and '.join(flags)} are both undecided",
                statement.site.span,
                "Keep one flag for that purpose, which is decided as soon as either of them is.",
                is_race=False,
            )
        if not flags or not isinstance(statement, (ir.For, ir.Loop)):
            continue
        most = trips.get(statement, (0, 0))[1]
        if isinstance(statement, ir.For) and any(most <= short for short in (_FEW_TRIPS, *extents)):
            continue
        if statement.mode != "plain" and not _Termination(top, statement).is_bounded():
            line = f" at line {statement.span.line}" if statement.span else ""
            return Conflict(
                f"Python skips the inner loop{line} once {flags[0]} is decided, and for the data of later "
                "iterations that loop might not end, or only after billions of trips",
                statement.span,
                f"If it ends for every iteration and cannot fail, run it before {flags[0]} is tested, as in "
                "`ok = test(i) and ok`. Or make it a `for` over a range that follows from the arguments "
                "and is long enough, and leave that with `break`.",
                is_race=False,
            )
    return None


class _Termination:
    """Looks for a limit on an inner loop's trips that the data of one iteration cannot raise."""

    def __init__(self, top: TopLoop, loop: ir.For | ir.Loop) -> None:
        self._top = top
        self._loop = loop
        self._effects = Effects(loop.body)
        self._every_trip = list(takewhile(lambda each: not any(ir.jumps([each], ir.Continue)), loop.body))
        """The statements that no `continue` can skip."""
        self._changing = {value for each in ir.walk([loop]) for value in ir.outputs(each)}

    def is_bounded(self) -> bool:
        loop = self._loop
        if isinstance(loop, ir.For) and (
            (self._is_regular(loop.start) and self._is_regular(loop.stop)) or self._indexes({loop.index})
        ):
            return True
        return any(self._counts(var) for var in self._effects.assigned if var.type.is_int)

    def _is_regular(self, value: ir.Value) -> bool:
        """Returns whether a value follows from indices and from what all parallel iterations share."""
        return all(isinstance(leaf, ir.Slot) or leaf not in self._top.varying for leaf in ir.leaves([value]))

    def _is_steady(self, value: ir.Value) -> bool:
        """Returns whether a value is the same on all the inner loop's trips."""
        return all(
            leaf not in self._changing
            or (isinstance(leaf, ir.Get) and leaf.var not in self._effects.assigned)
            for leaf in ir.leaves([value])
        )

    def _follows(self, value: ir.Value, counter: set[ir.Value]) -> bool:
        """Returns whether a value is the counter, plus something that stays the same."""
        while value not in counter:
            changing = [arg for arg in value.args if not self._is_steady(arg)]
            is_shift = ir.is_op(value, "add") or (ir.is_op(value, "sub") and changing == [value.args[0]])
            is_widened = ir.is_op(value, "cast") and value.type.is_int and value.type.size == 8
            if len(changing) != 1 or not (is_shift or is_widened):
                return False
            value = changing[0]
        return True

    def _indexes(self, counter: set[ir.Value]) -> bool:
        """Returns whether every trip indexes an array by the counter, which must fail at the array's end."""
        bounds = (each for each in self._every_trip if isinstance(each, ir.Bound))
        return any(self._follows(bound.index, counter) for bound in bounds)

    def _counts(self, var: ir.Var) -> bool:
        """Returns whether every trip moves a local towards a limit: by a constant, or by dividing it."""
        updates = self._effects.assigned[var]
        gets: set[ir.Value] = set(self._effects.read.get(var, ()))
        moves = {_move(update.value, gets) for update in updates}
        if len(moves) != 1 or None in moves or not any(update in self._every_trip for update in updates):
            return False
        (move,) = moves
        if move == "divides":
            return any(
                high in gets and (limit := ir.number_of(low)) is not None and limit + is_strict > 0
                for low, high, is_strict in self._comparisons()
            )
        starts = (each.value for each in self._top.effects.assigned[var] if each not in updates)
        sides = [(low, high) if move == "rises" else (high, low) for low, high, _ in self._comparisons()]
        return self._indexes(gets) or (
            all(map(self._is_regular, starts))
            and any(
                self._follows(ours, gets) and self._is_steady(limit) and self._is_regular(limit)
                for ours, limit in sides
            )
        )

    def _comparisons(self) -> Iterator[tuple[ir.Value, ir.Value, bool]]:
        """Yields each `low <= high`, or strict `low < high`, that must hold for the loop to go on."""
        waiting = [
            (each.condition, False)
            for each in self._every_trip
            if isinstance(each, ir.If) and each.then and isinstance(each.then[-1], ir.Break)
        ]
        while waiting:
            condition, holds = waiting.pop()
            if ir.is_op(condition, "not"):
                waiting.append((condition.args[0], not holds))
            elif ir.is_op(condition, "and" if holds else "or"):
                waiting += ((arg, holds) for arg in condition.args)
            elif ir.is_op(condition, "lt") or ir.is_op(condition, "le"):
                low, high = condition.args if holds else condition.args[::-1]
                yield low, high, ir.is_op(condition, "lt") == holds


def _move(value: ir.Value, gets: set[ir.Value]) -> str | None:
    """Returns how a new value of a local differs from its old one, which `gets` read."""
    if not isinstance(value, ir.Op) or len(value.args) != 2 or value.args[0] not in gets:
        return None
    number = ir.number_of(value.args[1]) or 0
    if value.name == "add" and number:
        return "rises" if number > 0 else "falls"
    return "divides" if number >= {"floordiv": 2, "shr": 1}.get(value.name, float("inf")) else None
