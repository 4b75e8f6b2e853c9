"""`td.loop`: a bounded loop whose end the device decides."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any, Literal

from treadle import ir
from treadle.errors import CompileError
from treadle.recording.recorders import author_span, recorder_now
from treadle.runtime.scalars import Scalar, scalar

Lowering = Literal["auto", "unroll", "dynamic"]


class BoundedLoop:
    """Outside a program, and under `py_func`, iterating over it waits for the predicate each time."""

    def __init__(
        self,
        predicate: Callable[[], Any] | None,
        most: int,
        fewest: int,
        lowering: str,
        name: str,
        checkpoint: int | None,
    ) -> None:
        self.predicate = predicate
        self.most = most
        self.fewest = fewest
        self.lowering = lowering
        self.name = name
        self.checkpoint = checkpoint

    def __iter__(self) -> Iterator[Scalar]:
        if recorder := recorder_now():
            recorder.fail(
                CompileError(
                    "td.loop must be what a program's own `for` iterates over",
                    author_span(),
                    "Write `for i in td.loop(...)`, in a function that has @td.program.",
                )
            )
        for iteration in range(self.most):
            if self.predicate and iteration >= self.fewest and not self.predicate():
                return
            yield scalar(iteration)


def _bound(name: str, given: Any) -> int:
    try:
        count = operator.index(given)
    except TypeError:
        raise TypeError(f"{name} of td.loop must be an integer, not {given!r}") from None
    if not 0 <= count <= ir.I32.highest:
        raise ValueError(f"{name} of td.loop must be from 0 to {ir.I32.highest:,}, not {count}")
    return count


def loop(
    predicate: Callable[[], Any] | None = None,
    *,
    max_iterations: int,
    min_iterations: int = 0,
    lowering: Lowering = "auto",
    name: str | None = None,
    checkpoint: int | None = None,
) -> BoundedLoop:
    """Returns a bounded loop for a program's `for`, which yields each iteration's number as an `i32` Scalar.

    The loop runs at most `max_iterations` times. `predicate` is a function with no parameters, such as
    `lambda: error > tolerance`. Once `min_iterations` have run, the device tests it before each iteration,
    and ends the loop if it is false. `break` and `continue` work too.

    `lowering` says how WebGPU runs the loop, and changes no result. `"unroll"` encodes direct dispatches that
    test the predicate, `"dynamic"` encodes indirect dispatches that the predicate sizes, and `"auto"`
    chooses. `name` names the loop and its predicate in a plan. A gradient saves the loop's state after every
    `checkpoint` iterations, which by default is about the square root of `max_iterations`.

    Raises `TypeError` or `ValueError` for a bad argument, and `td.CompileError` if a program uses the result
    anywhere but in its own `for`.
    """
    if predicate is not None and not callable(predicate):
        raise TypeError("the predicate of td.loop must be a function, such as `lambda: error > tolerance`")
    most, fewest = _bound("max_iterations", max_iterations), _bound("min_iterations", min_iterations)
    if fewest > most:
        raise ValueError(f"min_iterations ({fewest}) of td.loop exceeds max_iterations ({most})")
    if lowering not in ("auto", "unroll", "dynamic"):
        raise ValueError(f'lowering must be "auto", "unroll" or "dynamic", not {lowering!r}')
    if not isinstance(name, str | None):
        raise TypeError(f"the name of a loop must be a string, not {name!r}")
    if checkpoint is not None and not (checkpoint := _bound("checkpoint", checkpoint)):
        raise ValueError("checkpoint of td.loop must be at least 1, not 0")
    return BoundedLoop(predicate, most, fewest, lowering, "loop" if name is None else name, checkpoint)
