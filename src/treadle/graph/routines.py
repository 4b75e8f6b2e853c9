"""`Routine`: a translated function, which is what a graph's calls call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

from treadle import cache, ir
from treadle.errors import Span
from treadle.ir.encoding import decode, encode
from treadle.target import Target

T = TypeVar("T")


class Routine:
    """A function's IR, and what a caller must know of it.

    One that comes from the disk cache decodes its IR only if the compiler asks for `function`.
    """

    kind = "kernel"
    """What messages call it."""
    is_scalar = False
    """Whether it is the runtime's own work on single numbers, which a plan does not show."""

    def __init__(
        self,
        name: str,
        writes: Sequence[bool],
        param_types: Sequence[ir.ScalarType],
        result_types: Sequence[ir.ScalarType],
    ) -> None:
        self.name = name
        self.writes = tuple(writes)
        """For each of the function's buffers, whether a call may write it."""
        self.param_types = tuple(param_types)
        self.result_types = tuple(result_types)
        self.warned: set[Span | None] = set()
        """The loops for which a `SequentialWarning` has been given. A kernel's routines share one set."""
        self._derived: dict[Callable[[Routine], Any], Any] = {}

    @classmethod
    def of(cls, function: ir.Function, *, is_scalar: bool = False) -> Self:
        accesses = (each for each in ir.walk(function.body) if isinstance(each, ir.Access))
        written = {each.buffer for each in accesses if each.writes}
        writes = [buffer in written for buffer in function.buffers]
        made = cls(
            function.name, writes, [x.type for x in function.params], [x.type for x in function.results]
        )
        made.function, made.is_scalar = function, is_scalar
        return made

    # Whoever makes a routine sets either `function` or `encoded`, and the other follows on demand.
    @functools.cached_property
    def function(self) -> ir.Function:
        return decode(self.encoded)

    @functools.cached_property
    def encoded(self) -> bytes:
        return encode(self.function)

    @functools.cached_property
    def digest(self) -> str:
        """Names the routine in the disk cache. It is the same in every process that makes the same IR."""
        return cache.digest(self.encoded, self.writes, self.kind, self.is_scalar)

    def for_target(self, target: Target | None) -> Routine:
        """Returns the routine that a device runs in its place, on the same operands. Raises `Declined`.

        Only an entry has another, since it may ask what the device can do.
        """
        return self

    def derived(self, make: Callable[[Routine], T]) -> T:
        """Returns `make(self)`, which is computed once and lives as long as the routine does."""
        if make not in self._derived:
            self._derived[make] = make(self)
        found: T = self._derived[make]
        return found
