"""A program's numbers that have no width: Python's own, `int` and `float` arguments, and what they compute.

Such a number is a 32-bit Scalar. Where it reaches a 64-bit type it is computed again in 64 bits, from its
sources on, as in a kernel. That happens only on demand, so other programs need no 64-bit device.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from treadle import ir
from treadle.lang.types import NumberType, scalar_type
from treadle.runtime.scalars import Scalar, scalar

_in_program: ContextVar[bool] = ContextVar("treadle_weak_scalars", default=False)


@contextlib.contextmanager
def in_program() -> Iterator[None]:
    """Only here does arithmetic give weak Scalars. Each holds its operands, so a long run would leak."""
    token = _in_program.set(True)
    try:
        yield
    finally:
        _in_program.reset(token)


def are_made() -> bool:
    return _in_program.get()


class Widening:
    """How to compute a weak Scalar in 64 bits, given its sources in 64 bits."""

    def __init__(self, make: Callable[..., Scalar], sources: Sequence[Any] = ()) -> None:
        self._make, self._sources = make, sources
        self._made: Scalar | None = None

    @property
    def is_done(self) -> bool:
        return self._made is not None

    def result(self) -> Scalar:
        # A loop that ran eagerly leaves a chain as long as itself, which recursion could not follow.
        stack = [self]
        while stack:
            top = stack[-1]
            waiting = [found for each in top._sources if (found := widening_of(each)) and not found.is_done]
            stack += waiting
            if not waiting and not stack.pop().is_done:
                top._made, top._sources = top._make(*map(widened, top._sources)), ()
        assert self._made is not None
        return self._made


class WeakScalar(Scalar):
    __slots__ = ("counts", "is_literal", "literal", "widening")

    def __init__(
        self,
        made: Scalar,
        widening: Widening | None = None,
        *,
        is_literal: bool = False,
        counts: bool = False,
    ) -> None:
        super().__init__(made._type, made._numbers, made._mark)
        self.widening = widening
        """None if the 32-bit number is exact."""
        self.is_literal = is_literal
        """Whether it is made only of literals, so that it takes any type that it meets, `u32` for one."""
        self.counts = counts
        """Whether it is a carried integer or a sum of one, which stays weak when an `i32` is added."""
        self.literal: ir.Number | None = None
        """The Python number that it still is, if it is one."""


def widening_of(value: Any) -> Widening | None:
    return value.widening if isinstance(value, WeakScalar) else None


def is_weak(value: Any) -> bool:
    return type(value) in (int, float) or isinstance(value, WeakScalar)


def is_literal(value: Any) -> bool:
    return type(value) in (int, float) or (isinstance(value, WeakScalar) and value.is_literal)


def wide_type(is_float: bool) -> NumberType:
    return scalar_type(ir.F64 if is_float else ir.I64)


def widened(value: Any) -> Scalar:
    """A number or a Scalar in 64 bits. A bool stays as it is."""
    if widening := widening_of(value):
        return widening.result()
    if type(value) in (int, float):
        return scalar(value, wide_type(type(value) is float))
    made = scalar(value)
    return made if made.dtype.kind == "b" else made.astype(wide_type(made.dtype.kind == "f"))
