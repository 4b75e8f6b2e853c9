"""A cache that cannot grow without end."""

from __future__ import annotations

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


def keep(cache: dict[K, V], key: K, value: V, capacity: int = 1024) -> V:
    """Stores and returns a value, first dropping the oldest if full. Lookups stay those of a plain dict."""
    if len(cache) >= capacity:
        del cache[next(iter(cache))]
    cache[key] = value
    return value
