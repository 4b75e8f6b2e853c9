"""What the compiler knows of one call's numbers, and what it has assumed about them so far."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from treadle import ir
from treadle.ir.primitives import fold
from treadle.symbolic import Assumptions, Guards, SymInt

_SYMBOLIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "eq", "ne")},
    "min": min,
    "max": max,
    "abs": abs,
    "cast": lambda number: number,
    "bitcast": lambda number: number,
}
"""The integer primitives that mean what Python's do, until the result wraps."""


class Known:
    """The numbers of a call, one for each parameter, with None for any that the compiler may not use.

    `number` gives integers as `SymInt`s, so whatever is decided from them is recorded, and holds for every
    call that satisfies `guards()` and lacks the same numbers.
    """

    def __init__(self, params: Sequence[ir.Param] = (), numbers: Sequence[Any] = ()) -> None:
        self._given: dict[ir.Value, tuple[int, ir.Number]] = {
            param: (position, number)
            for position, (param, number) in enumerate(zip(params, numbers, strict=True))
            if isinstance(number, (int, float))
        }
        self._assumptions = Assumptions()
        self._numbers: dict[ir.Value, Any] = {}

    def guards(self) -> Guards:
        return self._assumptions.guards()

    def number(self, value: ir.Value) -> int | None:
        """Returns an integer or a truth value as an `int` or a `SymInt`, or None if it is not known."""
        if not value.static:
            return None
        if value not in self._numbers:
            for each in ir.postorder([value], self._numbers):
                self._numbers[each] = self._operation(each) if isinstance(each, ir.Op) else self._leaf(each)
        found: int | None = self._numbers[value]
        return found

    def _leaf(self, leaf: ir.Value) -> Any:
        if leaf not in self._given:
            return ir.number_of(leaf)
        position, number = self._given[leaf]
        if leaf.type.is_float or isinstance(number, float):
            self._assumptions.pin_float(position, number)
            return ir.const(leaf.type, number).value
        integer = self._assumptions.integer(position, int(number))
        return _wrapped(integer, leaf.type)

    def _operation(self, value: ir.Op) -> Any:
        name, type, source = value.name, value.type, value.args[0].type
        args = [self._numbers[arg] for arg in value.args]
        if name == "select" and args[0] is not None:
            return args[1] if args[0] else args[2]
        if name == "pick" and args[0] is not None:
            return args[1 + min(max(args[0], 0), len(args) - 2)]
        if any(arg is None for arg in args):
            return _decided_by_one(value, args)
        if source.is_int and not type.is_float and any(isinstance(arg, SymInt) for arg in args):
            left, right = args[0], args[-1]
            if name in _SYMBOLIC:
                return _wrapped(_SYMBOLIC[name](*args), type)
            if (name in ("floordiv", "mod") or (name in ("quot", "rem") and left >= 0)) and right > 0:
                return left // right if name in ("floordiv", "quot") else left % right
            if name in ("shl", "shr", "lsh", "rsh") and 0 <= right < type.bits:
                return _wrapped(left << right, type) if name in ("shl", "lsh") else left >> right
            if name == "and":
                return left & right
        return fold(name, type, source, [int(arg) if isinstance(arg, SymInt) else arg for arg in args])


def _wrapped(number: int, type: ir.ScalarType) -> int:
    if type is ir.BOOL:
        return bool(number)
    return number if type.lowest <= number <= type.highest else type.wrap(number)


def _decided_by_one(value: ir.Op, args: list[Any]) -> Any:
    """Returns the result of an operation of which some operand is not known, if the others decide it."""
    if value.type.is_float:
        return None
    if value.name in ("select", "pick"):
        return args[1] if all(arg is not None and arg == args[1] for arg in args[1:]) else None
    if value.name not in ("mul", "and", "or"):
        return None
    absorbing = ir.const(value.type, -1 if value.name == "or" else 0).value
    return absorbing if any(arg is not None and arg == absorbing for arg in args) else None
