"""A compiled draw, which is queued with operands alone, and so can be replayed with others.

The operands' arrays are the canvas's `Pixels`, a mesh's positions and indices where it has them, and then
those of the vertex and the fragment function. Their numbers are the instances (1 for a full-canvas draw), the
height, the width, the lengths of the mesh's arrays, and then those of the two functions.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from treadle import frontend, ir
from treadle.backends.base import DeviceNumber, Driver
from treadle.bounded import keep
from treadle.errors import Declined, TierError
from treadle.render.pixels import Pixels, levels_of
from treadle.render.recipes import VEC2, VEC4, Recipe, Stage
from treadle.runtime import calls, deferral, queue
from treadle.runtime.queue import on_host
from treadle.runtime.settings import Settings, current, settings_of
from treadle.runtime.storage import Storage
from treadle.runtime.tiers import candidates

if TYPE_CHECKING:
    from treadle.render.plans import DrawPlan, Planner


def operands_for(
    pixels: Pixels, *parts: calls.Operands, instances: calls.Operands | None = None
) -> calls.Operands:
    made = calls.Operands()
    made.arrays, made.is_queued = [pixels], True
    made.numbers = [*(instances.numbers if instances else [1]), pixels.height, pixels.width]
    made.scalars = list(instances.scalars) if instances else []
    for part in parts:
        made.arrays += part.arrays
        made.numbers += part.numbers
        made.scalars += part.scalars
    return made


def pixels_of(operands: calls.Operands) -> Pixels:
    pixels = operands.arrays[0]
    assert isinstance(pixels, Pixels)
    return pixels


class Drawing:
    """It writes its first array and reads the others. Callers hold the queue's lock."""

    def __init__(self, recipe: Recipe) -> None:
        self.name = recipe.name
        self._recipe = recipe
        self._planners: dict[Driver, Planner] = {}
        self._plans: dict[tuple[Any, ...], DrawPlan] = {}

    def plan(self, operands: calls.Operands, settings: Settings) -> DrawPlan:
        """On the canvas's tier, or else the first in the default order that accepts. Raises `TierError`."""
        return self._choose(pixels_of(operands).tier, operands.numbers, settings)[0]

    def _choose(
        self, kept: str | None, numbers: Sequence[Any], settings: Settings
    ) -> tuple[DrawPlan, Sequence[Any]]:
        """Also gives the numbers, with those read that are on another tier's device."""
        reasons: dict[str, str] = {}
        order = settings_of((kept,) if kept else None, settings.limits, settings.device)
        for tier, driver in candidates(order):
            if isinstance(driver, str):
                reasons[tier] = driver
                continue
            if any(type(each) is DeviceNumber and each.driver is not driver for each in numbers):
                numbers = on_host(numbers)
            try:
                return self._plan_on(driver, numbers, settings), numbers
            except Declined as reason:
                reasons[tier] = str(reason)
        remedy = "Remove the cause, or draw on a canvas of another tier: td.Canvas(width, height, tier=...)."
        raise TierError(f"the draw of `{self.name}`", reasons, remedy)

    def _plan_on(self, driver: Driver, numbers: Sequence[Any], settings: Settings) -> DrawPlan:
        planner = self._planners.get(driver)
        if planner is None:
            from treadle.render.plans import planner_for

            planner = keep(self._planners, driver, planner_for(self._recipe, driver), 8)
        on_device = tuple([at for at, each in enumerate(numbers) if type(each) is DeviceNumber])
        sizes = tuple([numbers[at] for at in (1, 2, *planner.relevant) if at not in on_device])
        key = (planner, settings.limits, sizes, on_device)
        return self._plans.get(key) or keep(self._plans, key, planner.plan(numbers, settings.limits))

    def run(self, operands: calls.Operands, settings: Settings | None = None) -> None:
        pixels, arrays = pixels_of(operands), operands.arrays[1:]
        (driver, draw, checks), numbers = self._choose(pixels.tier, operands.numbers, settings or current())
        queue.collect()
        staging = calls.Staging(driver)
        try:
            # Both stages may take the same array, which is uploaded once.
            distinct = {id(each): each for each in arrays}
            for each in distinct.values():
                # Draws ignore `prefer`, so the calls that write it may well go on running on the CPU tier.
                if isinstance(each, Storage):
                    each._has_returned = True
            handles = {key: staging.handle(each, False) for key, each in distinct.items()}
            passed = [handles[id(each)] for each in arrays]
            passed += (each.address if type(each) is DeviceNumber else each for each in numbers)
            target = pixels.handle_for(draw.driver, True)
            taken = [each.mark for each in operands.arrays if isinstance(each, Storage)]
            taken += (each._mark for each in operands.scalars)
            if checks:
                fault = checks.launch.run(*passed)[0]
                taken = [queue.mark_for(self.name, checks.variant.sites, fault, taken)]
            calls.account(self.name, draw, draw.launch.run(target, *passed)[0], [pixels], taken)
            pixels.tier = driver.name
        finally:
            staging.release()


@functools.lru_cache(maxsize=512)
def drawing_for(recipe: Recipe) -> Drawing:
    return Drawing(recipe)


class Clearing:
    """Its operands are those of a full-canvas draw, with the colour's four numbers at the end."""

    name = "clear"
    number_types = (ir.I32,) * 3 + (ir.F32,) * 4

    def run(self, operands: calls.Operands, settings: Settings | None = None) -> None:
        pixels, numbers = pixels_of(operands), operands.numbers
        is_on_device = any(type(each) is DeviceNumber for each in numbers)
        if is_on_device or any(each._mark for each in operands.scalars):
            before, pixels.mark = pixels.mark, None
            try:
                solid_drawing().run(operands, settings)
            except BaseException:
                pixels.mark = before
                raise
        elif numbers[0] > 0:
            pixels.fill(levels_of(numbers[3:]))


@functools.cache
def solid_drawing() -> Drawing:
    made = frontend.translate_helper(lambda centre, colour: colour, [VEC2, VEC4])
    return Drawing(Recipe("clear", Stage(made.function, (VEC2,), VEC4)))


def submit(command: Drawing | Clearing, operands: calls.Operands) -> None:
    """Queues a draw or a clear, or records it. With no instances, either does nothing."""
    if recorder := deferral.active():
        writes = [each is operands.arrays[0] for each in operands.arrays]
        recorder.command(deferral.Command(command.name, writes, command.run, gate=0), operands)
        return
    for scalar in operands.scalars:
        scalar._require_settled()
    command.run(operands)
