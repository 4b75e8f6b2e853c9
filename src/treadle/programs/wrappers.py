"""The base of the programs that Treadle makes of other functions, such as their gradients."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.frontend import ParameterSpec
from treadle.frontend.signatures import remembered
from treadle.lang.types import WeakType, type_of
from treadle.lang.vectors import Shaped
from treadle.programs.decorator import Program
from treadle.recording.invocations import Invocation, PlainFloat, annotated
from treadle.recording.recordings import Recording
from treadle.recording.replays import Replay
from treadle.runtime.kernels import Kernel


class Wrapper(Program):
    """A program with the parameters of a kernel, a `td.jit` function or another program."""

    def __init__(self, function: Kernel | Program) -> None:
        plain = function.py_func if isinstance(function, Kernel) else function.__wrapped__
        super().__init__(plain, remembered(plain))
        self.function, self.names = function, list(self._signature.parameters)
        self._first_floats: dict[int, float | None] = {}
        """For each parameter that has been given a float, that one, or None once there has been another."""

    @functools.cached_property
    def _parameters(self) -> list[ParameterSpec]:
        declared = [ParameterSpec(name, self._declared(x)) for name, x in self._signature.parameters.items()]
        is_jit = getattr(self.function, "has_numpy_rules", False)
        return [x._replace(type=None) if is_jit and isinstance(x.type, WeakType) else x for x in declared]

    def ordered(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        return super()._in_order(args, kwargs)

    def type_of(self, at: int) -> Any:
        return self._parameters[at].type

    def converted(self, at: int, value: Any) -> Any:
        """A kernel's float is a constant until it changes, so that the host does its 64-bit arithmetic."""
        value = annotated(self._subject, self._parameters[at], value)
        is_float = isinstance(self.function, Kernel) and isinstance(value, (float, np.float32))
        if is_float and self._first_floats.setdefault(at, float(value)) != value:
            self._first_floats[at] = None
            return self.variable(self._parameters[at].name, value)
        return value

    def variable(self, name: str, leaf: Any) -> Any:
        """Makes a float a Scalar, since a program would take it for a constant."""
        if type(leaf) is float:
            return PlainFloat(leaf)
        leaf = leaf[()] if isinstance(leaf, np.ndarray) and not leaf.ndim else leaf
        if isinstance(leaf, (np.float32, np.float64, Shaped)) or hasattr(type(leaf), "__treadle_type__"):
            return annotated(self._subject, ParameterSpec(name, type_of(leaf)), leaf)
        return leaf

    def bound(self, args: Sequence[Any]) -> inspect.BoundArguments:
        made = self._signature.bind_partial()
        made.arguments.update(zip(self._signature.parameters, args, strict=True))
        return made

    def chosen(self, args: tuple[Any, ...]) -> tuple[Invocation, Recording, Replay]:
        invocation = Invocation(self._subject, self._parameters, args)
        return invocation, *self._choose(invocation)

    def forget_recordings(self) -> None:
        self._recordings.clear()
