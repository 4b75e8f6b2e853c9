"""A cache that cannot grow without end."""

from __future__ import annotations

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


def keep(cache: dict[K, V], key: K, value: V, capacity: int = 1024) -> V:
    """Drops the oldest entry of a full cache. Lookups stay those of a plain dict, which a hot path needs."""
    if len(cache) >= capacity:
        del cache[next(iter(cache))]
    cache[key] = value
    return value
