"""Operators that need a loop, written in the kernel language."""

from __future__ import annotations

from typing import Any


def integer_power(base: Any, exponent: Any) -> Any:
    """By squaring, for an exponent that is not negative."""
    result = base * 0 + 1
    while exponent != 0:
        if exponent & 1:
            result *= base
        base *= base
        exponent >>= 1
    return result
