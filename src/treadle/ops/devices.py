"""Chooses the tier, and with it the algorithm, for all the passes of one operation."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from treadle.backends.base import Driver
from treadle.backends.cpu.driver import HOST, data_of
from treadle.bounded import keep
from treadle.errors import TierError
from treadle.ops.inputs import Items
from treadle.ops.recipes import Recipe
from treadle.runtime import deferral, queue
from treadle.runtime.residents import Resident
from treadle.runtime.scalars import Scalar
from treadle.runtime.settings import current, overriding
from treadle.runtime.tiers import candidates
from treadle.structured.counts import Counted
from treadle.target import Target

THREADS = 256
"""Of a workgroup: the most that every GPU takes."""
_SHORTEST_SPAN = 1 << 14
_MOST_SPANS = 256


class Device(NamedTuple):
    driver: Driver
    target: Target

    @property
    def has_workgroups(self) -> bool:
        """If not, it has a few threads, each of which is best given a long span of the input."""
        return self.driver is not HOST

    def width_for(self, items: Items) -> int:
        return items.widest if self.has_workgroups else 1


def ceil_div(length: int, size: int) -> int:
    return -(-length // size)


def spans_for(length: int) -> tuple[int, int]:
    """How many spans the CPU tier cuts an array into, and their length."""
    span = max(_SHORTEST_SPAN, ceil_div(length, _MOST_SPANS))
    return ceil_div(length, span), span


def _obstacle(target: Target, items: Items) -> str | None:
    """What is known before any pass is tried, which matters where passes are only recorded."""
    for array in (items.values, items.keys):
        if array is None:
            continue
        if array.nbytes > target.binding_bytes:
            return f"an array has {array.nbytes:,} bytes, and a binding at most {target.binding_bytes:,}"
        if {"f8": not target.f64, "i8": not target.i64, "u8": not target.i64}.get(array.dtype.str[1:]):
            return f"the device has no {array.dtype}"
    if target.workgroup_size < THREADS:
        return f"it needs workgroups of {THREADS} invocations, and the limit is {target.workgroup_size}"
    return None


def _on_first_tier(name: str, items: Items, attempt: Callable[[Device], Any]) -> Any:
    settings = current()
    reasons: dict[str, str] = {}
    for tier, driver in candidates(settings):
        if isinstance(driver, str):
            reasons[tier] = driver
        elif (target := driver.entry_target(settings.limits)) is None:
            reasons[tier] = "it runs no compute shaders; add webgpu or cpu to `prefer`"
        elif driver is not HOST and (obstacle := _obstacle(target, items)):
            reasons[tier] = obstacle
        else:
            try:
                with overriding({"prefer": (tier,)}):
                    return attempt(Device(driver, target))
            except TierError as error:
                reasons.update(error.reasons)
    raise TierError(f"`td.{name}`", reasons)


_recipes: dict[Hashable, Recipe] = {}


def run_passes(name: str, algorithm: Callable[..., Any], items: Items, *rest: int | Resident) -> Any:
    """`algorithm(device, items, *rest)`, on the first tier that accepts all its passes."""
    with queue.LOCK:
        storages = [each._live_storage() for each in rest if isinstance(each, Resident)]
        described = items.describe(storages)
        if described is None or deferral.active():
            with deferral.operation(name):
                return _on_first_tier(name, items, lambda device: algorithm(device, items, *rest))
        key = (
            name,
            current(),
            described,
            *[each._key if isinstance(each, Resident) else each for each in rest],
        )
        recipe = _recipes.get(key)
        if recipe is None or not recipe.is_current():
            made = _on_first_tier(
                name, items, lambda device: Recipe(name, storages, lambda: algorithm(device, items, *rest))
            )
            recipe = keep(_recipes, key, made, 256)
        return recipe.replay(storages)


def operate(name: str, algorithm: Callable[..., Any], items: Items, *rest: int | Resident) -> Any:
    """As `run_passes`, with the results brought to where the input is."""
    made = run_passes(name, algorithm, items, *rest)
    return made if items.is_resident else on_host(made)


def on_host(made: Any) -> Any:
    """Results that nobody else holds, so the CPU tier's memory is handed over as it is."""
    if isinstance(made, tuple):
        return tuple(map(on_host, made))
    if isinstance(made, Counted):
        count, elements = len(made), on_host(made._elements)
        return elements[:count] if 4 * count > len(elements) else elements[:count].copy()
    if isinstance(made, Resident) and HOST in made._storage.valid and not deferral.active():
        queue.raise_marked(made._storage.mark)
        return data_of(made._storage.allocations[HOST]).view(made.dtype).reshape(made.shape)
    return made.read() if isinstance(made, (Resident, Scalar)) else made
