"""Estimates a call's work from its loops, as expressions over its numbers. Placement goes by the estimate.

The unit is one simple operation of one iteration. No result depends on it, so a rough count is enough.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from treadle import ir
from treadle.compiler.analysis.loops import TopLoop
from treadle.ir.primitives import MATHS
from treadle.symbolic import Expr

_WEIGHTS = {**dict.fromkeys(MATHS, 40), **dict.fromkeys(["div", "sqrt", "floordiv", "mod"], 8)}
_ACCESS = 4
_TRIPS_OF_FOR, _TRIPS_OF_WHILE = 16, 64
"""What is supposed of a loop whose trips depend on data."""
_OPERATORS = {"add": "+", "mul": "*", "floordiv": "//", "min": "min", "max": "max"}
_LAUNCH = 2000
"""What starting a parallel loop inside a time loop costs a GPU, in operations of one iteration."""
_MAX_DEPTH = 8


def estimate_work(params: Sequence[ir.Param], loops: Mapping[TopLoop, int]) -> tuple[Expr, Expr]:
    """Returns the work of all iterations, and that of one, given each loop's number of parallel axes."""
    inner = {
        axis: not at for top, axes in loops.items() if top.outer for at, axis in enumerate(top.nest[:axes])
    }
    whole, longest, totals, spans = _Estimator(params, {}), _Estimator(params, inner), [], []
    for top, axes in loops.items():
        if not top.outer:
            trips = [whole.trips(axis) for axis in top.nest[:axes]]
            body: ir.Block = top.nest[axes - 1].body if axes else [top.loop]
            totals.append(("*", each := whole.block(body), *trips))
            spans.append(each if axes else longest.block(body))
    return ("+", 0, *totals), ("+", 0, *spans)


class _Estimator:
    def __init__(self, params: Sequence[ir.Param], parallel: Mapping[ir.For, bool]) -> None:
        """The `parallel` loops count one iteration. Each says whether it is the first axis of its launch."""
        self._parallel = parallel
        self._leaves: dict[ir.Value, Expr] = {
            param: ("number", position) for position, param in enumerate(params) if param.type.is_int
        }
        self._counted: set[ir.Value] = set()

    def block(self, block: ir.Block) -> Expr:
        """Counts both arms of a branch, since a vector's lanes run both."""
        straight, loops, waiting = 1, list[Expr](), block[::-1]
        while waiting:
            statement = waiting.pop()
            self._counted.update(values := ir.postorder(ir.inputs(statement), self._counted))
            straight += sum(_WEIGHTS.get(x.name, 1) for x in values if isinstance(x, ir.Op) and not x.static)
            straight += _ACCESS * isinstance(statement, ir.Access)
            if isinstance(statement, ir.For) and statement in self._parallel:
                self.trips(statement)
                loops.append(("+", _LAUNCH * self._parallel[statement], self.block(statement.body)))
            elif isinstance(statement, (ir.For, ir.Loop)):
                loops.append(("*", self.trips(statement), self.block(statement.body)))
            else:
                waiting += (inner for arm in ir.blocks(statement) for inner in reversed(arm))
        return ("+", straight, *loops) if loops else straight

    def trips(self, loop: ir.For | ir.Loop) -> Expr:
        if isinstance(loop, ir.Loop):
            return _TRIPS_OF_WHILE
        start, stop, step = map(self._expr, ir.inputs(loop))
        if start is None or stop is None or step is None:
            return _TRIPS_OF_FOR
        # An inner loop's bounds see this index at its middle, which is exact for a triangle.
        self._leaves[loop.index] = ("//", ("+", start, stop), 2)
        distance = ("+", stop, ("*", -1, start)) if start else stop
        return "max", 0, (distance if step == 1 else ("//", distance, step))

    def _expr(self, value: ir.Value, depth: int = 0) -> Expr | None:
        if not isinstance(value, ir.Op) or depth > _MAX_DEPTH or not value.type.is_int:
            return (
                int(value.value)
                if isinstance(value, ir.Const) and value.type.is_int
                else self._leaves.get(value)
            )
        args = [self._expr(arg, depth + 1) for arg in value.args]
        if None in args or value.name == "cast":
            return args[0] if value.name == "cast" else None
        if value.name == "sub":
            return "+", args[0], ("*", -1, args[1])
        return (_OPERATORS[value.name], *args) if value.name in _OPERATORS else None
