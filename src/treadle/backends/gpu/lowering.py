"""A function as stages whose copies are recognised, and the size of each stage's loop. It makes no code."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Container, Hashable
from typing import Any, NamedTuple

from treadle import ir
from treadle.backends.gpu import memory
from treadle.backends.gpu.faults import FaultReporter
from treadle.backends.gpu.fingerprints import ConstantFolder, DispatchConstant, Fingerprint, fingerprint
from treadle.backends.gpu.folding import group_counts
from treadle.backends.gpu.geometry import Geometry, block_geometry, choose_geometry, team_geometry
from treadle.backends.gpu.stages import StagedFunction
from treadle.backends.gpu.trees import Tree
from treadle.backends.gpu.workgroups import EntryGeometry, choose_entry_geometry
from treadle.compiler.analysis.known import Known
from treadle.compiler.analysis.ranges import Facts
from treadle.errors import Declined
from treadle.target import Target


class DealtLoop(NamedTuple):
    """A stage's loop, and how its iterations are dealt out."""

    stage: int
    geometry: Geometry | EntryGeometry
    """It names the arrays of the loop's original: see `StagedLowering.originals`."""


class ParallelPlan(NamedTuple):
    """The launch of a parallel loop. Its numbers may be `SymInt`s."""

    loop: DealtLoop
    groups: tuple[int, ...] | None
    """The workgroups along each axis, or None if only the device knows them."""
    iterations: int
    """An upper bound, in whole tiles."""
    partial_bytes: int
    label: int = 0
    slot: int = 0
    """On a tier with indirect launches, which of its arguments' slots holds the workgroups."""

    @property
    def key(self) -> Hashable:
        return self.loop


class StagedLowering:
    """What is known of a function, which calls no subroutine, before a call's sizes are. Raises `Declined`.

    Its stages may pass `most_words` between them. `move_arena` and `deliver` are `StagedFunction`'s.
    """

    own: Container[ir.Buffer] = memory.OWN_VIEWS
    """The device's own buffers."""

    def __init__(
        self,
        function: ir.Function,
        on_device: Collection[ir.Param],
        target: Target,
        faults: FaultReporter,
        most_words: int,
        move_arena: Callable[[ir.Block, ir.Buffer], ir.Block] | None = None,
        deliver: Callable[[ir.Value, ir.Value], ir.Block] = memory.store_scalar,
    ) -> None:
        self.function, self.target, self.faults = function, target, faults
        self.stages = StagedFunction(
            function, faults, on_device, target.storage_buffers, move_arena, DispatchConstant, deliver
        )
        if self.stages.words > most_words:
            raise Declined(f"more than {most_words:,} numbers and slots pass between its loops")
        self.originals: dict[int, int] = {}
        """For each stage with a loop, the first stage that has the same loop but for arrays and constants."""
        self.fingerprints: dict[int, Fingerprint] = {}
        first: dict[Hashable, int] = {}
        for position, stage in enumerate(self.stages.stages):
            if stage.loop:
                self.fingerprints[position] = found = fingerprint(self.outline(position), self.own)
                self.originals[position] = first.setdefault(found.key, position)

    def outline(self, position: int) -> ir.Block:
        """Returns all that goes into the launch of a stage's loop."""
        return self.stages.fetch([self.stages.stages[position].gated_loop])

    def geometry_at(self, position: int, plan: ParallelPlan) -> Any:
        """Returns the plan's geometry, with the arrays of the copy of its loop that is at this position."""
        geometry, found = plan.loop.geometry, self.fingerprints
        if not isinstance(geometry, Geometry):
            return geometry
        ours = dict(zip(found[self.originals[position]].buffers, found[position].buffers, strict=True))
        collected = tuple(each._replace(buffer=ours[each.buffer]) for each in geometry.collected)
        return geometry._replace(held=frozenset(ours[each] for each in geometry.held), collected=collected)


class LoopSizer:
    """Sizes the loops for one call. Each comparison of its numbers leaves a guard in `known`."""

    def __init__(self, lowering: StagedLowering, known: Known) -> None:
        self._lowering = lowering
        self._known = known
        self._folder = ConstantFolder()
        self._plans: dict[Hashable, ParallelPlan] = {}

    @functools.cached_property
    def _facts(self) -> Facts:
        return Facts(self._known)

    def number(self, value: ir.Value) -> int | None:
        return self._shared_number(self._folder.value(value))

    def _shared_number(self, value: ir.Value) -> int | None:
        """Returns a number only if it is the same for all the copies of a loop."""
        return self._known.number(value) if self._lowering.stages.is_on_host(value) else None

    def plan(self, position: int, *, indirect: bool) -> ParallelPlan:
        original = self._lowering.originals[position]
        loop, model = (self._lowering.stages.stages[at].loop for at in (position, original))
        assert loop and model
        key = (original, extents := self._folder.values(loop.extents), indirect)
        if key not in self._plans:
            self._plans[key] = self._plan(model, extents, indirect)
        found = self._plans[key]
        return found._replace(loop=found.loop._replace(stage=position), label=loop.label)

    def most_iterations(self, extents: tuple[ir.Value, ...]) -> int:
        pairs = ((each, self.number(each)) for each in self._folder.values(extents))
        limits = (self._facts.span(value)[1] if number is None else number for value, number in pairs)
        return min(math.prod(max(limit, 0) for limit in limits), ir.I32.highest)

    def geometry(self, loop: ir.Parallel, most: int, *, is_direct: bool) -> Geometry | EntryGeometry:
        """`is_direct` says whether the host knows how many workgroups to launch."""
        if isinstance(loop, ir.Workgroups):
            return choose_entry_geometry(loop, self._lowering.target, self._shared_number)
        target, bound = self._lowering.target, functools.partial(self._most_terms, loop)
        return (
            team_geometry(loop, target, most, bound)
            or block_geometry(loop, target, self._shared_number, bound)
            or choose_geometry(loop, target, self._shared_number, most)
        )

    def _most_terms(self, loop: ir.Parallel, size: ir.Value) -> int:
        facts = self._facts.fork()
        for counter, extent in zip(loop.counters, loop.extents, strict=True):
            facts.confine(counter, 0, facts.span(extent)[1])
        return facts.span(size)[1]

    def _plan(self, loop: ir.Parallel, extents: tuple[ir.Value, ...], indirect: bool) -> ParallelPlan:
        is_direct = not indirect and all(self.number(each) is not None for each in extents)
        geometry = self.geometry(loop, most := self.most_iterations(extents), is_direct=is_direct)
        groups = None
        if is_direct:
            groups = tuple(self.number(count) or 0 for count in group_counts(geometry, extents))
        return self.planned(loop, geometry, most, groups)

    @staticmethod
    def planned(
        loop: ir.Parallel, geometry: Geometry | EntryGeometry, most: int, groups: tuple[int, ...] | None
    ) -> ParallelPlan:
        tiles = -(-most // geometry.tile) if groups is None else math.prod(groups)
        partial_bytes = Tree(loop.reductions).partial_bytes(tiles)
        return ParallelPlan(DealtLoop(0, geometry), groups, tiles * geometry.tile, partial_bytes)
