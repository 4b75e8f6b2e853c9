"""The registry of intrinsics: the functions that the compiler translates itself, and does not inline."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

H = TypeVar("H", bound=Callable[..., Any])


class Intrinsic(NamedTuple):
    function: object
    handler: Callable[..., Any]
    """Takes the `Builder`, then the call's own arguments."""
    places: bool
    """Whether positional arguments that lie in memory arrive as `Place`s, not yet loaded."""


INTRINSICS: dict[int, Intrinsic] = {}
"""Keyed by the `id` of the host function, since what a kernel calls need not be hashable."""


def intrinsic(*functions: object, places: bool = False) -> Callable[[H], H]:
    """Makes the decorated handler translate calls of the functions. With none, it stands for itself."""

    def register(handler: H) -> H:
        for function in functions or (handler,):
            INTRINSICS[id(function)] = Intrinsic(function, handler, places)
        return handler

    return register
