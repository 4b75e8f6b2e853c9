"""Emits the launches of a draw. Each back end decides which functions to build around the user's shaders."""

from __future__ import annotations

from typing import Any, NamedTuple

from treadle import ir
from treadle.compiler.builder import ScheduleBuilder
from treadle.compiler.proofs import ProvedCall, proved
from treadle.compiler.schedule import CallSite, LaunchStep
from treadle.graph.graphs import numbers_of
from treadle.graph.nodes import Call, Draw
from treadle.graph.routines import Routine
from treadle.symbolic import Guards


class DrawLaunch(NamedTuple):
    code: Any
    sites: tuple[ir.Site, ...]


class DrawCompiler:
    """What a driver's `compile_draw` works with. Every routine that it is given takes the draw's numbers."""

    def __init__(self, node: Draw, builder: ScheduleBuilder) -> None:
        self.pipeline, self.limits = node.pipeline, builder.options.limits
        self._node, self._builder = node, builder
        self.numbers = numbers_of(node, builder.plain)
        """The draw's numbers that compiling may rely on, with None for the others."""
        self._places = builder.numbers(node.numbers)
        self.on_device = frozenset(at for at, place in enumerate(self._places) if place in builder.on_device)
        """The positions of the numbers that are passed by their addresses on the device."""

    def prove(self, routine: Routine, *, for_any_numbers: bool = False) -> ProvedCall:
        plain = {} if for_any_numbers else self._builder.plain
        call = proved(Call.of(routine, [], self._node.numbers), plain)
        self.assume(call.guards)
        return call

    def assume(self, guards: Guards) -> None:
        self._builder.assume(guards, self._node.numbers)

    def kernel(self, call: ProvedCall) -> DrawLaunch:
        """Compiles a call as any kernel's. Raises `Declined`."""
        return DrawLaunch(self._builder.emit(call.variant, call.numbers, call.known())[0], call.variant.sites)

    def steps(self) -> list[LaunchStep]:
        """Returns the launches. The last draws; one before it only checks, but may mark the canvas."""
        *checks, draw = self._builder.tier.compile_draw(self)
        slots = tuple([self._builder.slots[array] for array in self._node.arrays])

        targets = self.pipeline.targets

        def step(launch: DrawLaunch, buffers: tuple[int, ...]) -> LaunchStep:
            site = CallSite(self._node.name, tuple(launch.sites), slots, slots[:targets])
            return LaunchStep(
                launch.code, buffers, self._places, (), (site,), is_auxiliary=launch is not draw
            )

        return [*(step(each, slots[targets:]) for each in checks), step(draw, slots)]
