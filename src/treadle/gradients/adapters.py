"""Any function as one from arrays to arrays that writes none of them, as a tensor library needs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.compiler.gradients.uses import written_by
from treadle.gradients.functions import Gradient
from treadle.lang.types import ArrayType
from treadle.programs.decorator import Program
from treadle.programs.wrappers import Wrapper
from treadle.recording.recorders import recorder_now
from treadle.recording.structures import leaves_of, mapped, parts_of, rebuilt, with_leaves
from treadle.runtime import creation
from treadle.runtime.kernels import Kernel
from treadle.runtime.residents import Resident, raw_storage
from treadle.runtime.scalars import Scalar


class TensorArgument:
    """Stands for a tensor among the arguments. The array of one with no axes has one element."""

    def __init__(self, array: Any, *, is_number: bool, needs_gradient: bool) -> None:
        self.array, self.is_number, self.needs_gradient = array, is_number, needs_gradient


@dataclasses.dataclass(frozen=True)
class _NumberAsArray:
    array: Any


class AdaptedCall(NamedTuple):
    arrays: list[Any]
    """One for each of the result's arrays and numbers."""
    shapes: list[tuple[int, ...]]
    """Those of the tensors to make of them."""
    result: Callable[[Sequence[Any]], Any]
    """Gives the function's result, with other things in their places."""
    pullback: Callable[[Sequence[Any]], Sequence[Any]]
    """From an array or None for each of them, to the gradient of each argument that needs one."""


def _on_arrays(variables: Any, others: Any, places: Any, function: Any, args: Any, kwargs: Any) -> Any:
    """`places` has the position among the leaves of each array, and whether it stands for a number."""
    recorder, leaves = recorder_now(), leaves_of((args, kwargs))
    assert recorder
    for (at, is_number), array in zip(places, (*variables, *others), strict=True):
        leaves[at] = array[0] if is_number else array

    def call() -> Any:
        given, named = with_leaves((args, kwargs), iter(leaves))
        return function(*given, **named)

    with recorder.into(rehearsal := list[Any]()):
        call()
    written = written_by(rehearsal)
    for at, _ in places:
        if isinstance(leaves[at], Resident) and raw_storage(leaves[at]) in written:
            leaves[at] = creation.copy(leaves[at])
    return mapped(
        call(), lambda leaf: _NumberAsArray(creation.resident(leaf)) if isinstance(leaf, Scalar) else leaf
    )


class TensorAdapter:
    def __init__(self, function: Any, name: str) -> None:
        """`name` is that of the public function that was given it."""
        if not callable(function):
            raise TypeError(f"{name} takes a kernel, a td.jit function or a program, not {function!r}")
        self.function = function
        self._wrapper = Wrapper(function) if isinstance(function, (Kernel, Program)) else None

        def adapted(variables: Any, others: Any, places: Any, function: Any, args: Any, kwargs: Any) -> Any:
            return _on_arrays(variables, others, places, function, args, kwargs)

        adapted.__name__ = getattr(function, "__name__", name)
        self._plain = Program(adapted, {})
        self._differentiated = Gradient(self._plain, 0, "pullback")

    def _converted(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """Makes Scalars of the numbers that it takes at run time, so that others need no new recording."""
        if not (wrapper := self._wrapper):
            return args, kwargs
        given = list(wrapper.ordered(args, kwargs))
        for at, value in enumerate(given):
            if not any(isinstance(leaf, TensorArgument) for leaf in leaves_of(value)):
                given[at] = wrapper.converted(at, value)
            elif isinstance(value, TensorArgument) and isinstance(wrapper.type_of(at), ArrayType):
                value.is_number = False
        bound = wrapper.bound(given)
        return bound.args, bound.kwargs

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> AdaptedCall:
        """The gradients come in the order in which the tensors were given."""
        tensors = [leaf for leaf in leaves_of((args, kwargs)) if isinstance(leaf, TensorArgument)]
        leaves = leaves_of(given := self._converted(args, kwargs))
        positions = {id(leaf): at for at, leaf in enumerate(leaves)}
        groups = [[each for each in tensors if each.needs_gradient is wanted] for wanted in (True, False)]
        places = tuple((positions[id(each)], each.is_number) for group in groups for each in group)
        given = mapped(given, lambda leaf: None if isinstance(leaf, TensorArgument) else leaf)
        operands = *([each.array for each in group] for group in groups), places, self.function, *given
        made: Any
        pullback: Any
        made, pullback = self._differentiated(*operands) if groups[0] else (self._plain(*operands), None)
        shapes: list[tuple[int, ...]] = []
        pattern = _unwrapped(made, shapes)

        def filled(model: Any, things: Sequence[Any]) -> Any:
            waiting = iter(things)
            return mapped(model, lambda leaf: next(waiting) if _is_array(leaf) else leaf)

        # A pattern must not keep the result's memory alive.
        arrays = [leaf for leaf in leaves_of(made) if _is_array(leaf)]
        made, pattern = (filled(each, [_HOLE] * len(arrays)) for each in (made, pattern))
        return AdaptedCall(arrays, shapes, lambda x: filled(pattern, x), lambda x: pullback(filled(made, x)))


_HOLE = object()


def _is_array(leaf: Any) -> bool:
    return leaf is _HOLE or isinstance(leaf, (Resident, np.ndarray))


def _unwrapped(result: Any, shapes: list[tuple[int, ...]]) -> Any:
    if isinstance(result, _NumberAsArray):
        shapes.append(result.array.shape[1:])
        return result.array
    if (parts := parts_of(result)) is None:
        shapes += [result.shape] if _is_array(result) else []
        return result
    return rebuilt(result, [_unwrapped(each, shapes) for each in parts])
