"""`td.stop_gradient` and `td.custom_gradient`, which change a derivative and never a value."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


class Differentiator(Protocol):
    """What says how Residents and Scalars pass their gradients, while a gradient is being recorded."""

    def stopped(self, value: Any) -> Any: ...

    def opaque(self, function: Callable[[], Any], what: str) -> Any: ...

    def custom(self, function: CustomGradient, args: tuple[Any, ...]) -> Any: ...


differentiator: ContextVar[Differentiator | None] = ContextVar("treadle_differentiator", default=None)


def stop_gradient(x: T) -> T:
    """Gives the value of `x`, but lets no gradient pass through it. An array is copied."""
    if recording := differentiator.get():
        stopped: T = recording.stopped(x)
        return stopped
    return copy.deepcopy(x)


class CustomGradient:
    """What `td.custom_gradient` gives. Call it as `forward`."""

    def __init__(self, forward: Callable[..., Any], backward: Callable[..., Any]) -> None:
        functools.update_wrapper(self, forward, ("__name__", "__qualname__", "__doc__"), ())
        self.forward, self.backward = forward, backward

    def __call__(self, *args: Any) -> Any:
        return recording.custom(self, args) if (recording := differentiator.get()) else self.forward(*args)

    def __treadle_watch__(self) -> tuple[Any, ...]:
        return self.forward, self.backward


def custom_gradient(forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a function that computes `forward(*args)`, and whose derivative you supply.

    `backward(d_result, *args)` gets the gradient of the final loss with respect to the result. It returns the
    gradient with respect to the single argument, or a tuple with one for each argument. None stands for zero.

        rounded = td.custom_gradient(lambda x: np.rint(x), lambda d, x: d)

    Kernels may call the new function on numbers, vectors, matrices and structs, and programs may call it on
    Residents and Scalars.
    """
    if not (callable(forward) and callable(backward)):
        raise TypeError(
            "td.custom_gradient takes two functions: forward(*args) and backward(d_result, *args)"
        )
    return CustomGradient(forward, backward)
