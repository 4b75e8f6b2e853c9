"""Decides which dispatches run a function's stages, and how large they are. It makes no shader."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple

from treadle import ir
from treadle.backends.gpu.fingerprints import ConstantFolder, DispatchConstant, Inliner, fingerprint
from treadle.backends.gpu.geometry import Geometry, choose_geometry
from treadle.backends.gpu.sequence import Enter
from treadle.backends.gpu.stages import StagedFunction
from treadle.backends.gpu.trees import Tree
from treadle.backends.gpu.workgroups import EntryGeometry, choose_entry_geometry
from treadle.backends.shaders.addressing import arena_in_scalars, own_views
from treadle.backends.webgpu.code import ARGUMENT_SLOTS, TEMPORARY_WORDS, DispatchLoop
from treadle.backends.webgpu.passes.faults import FaultReporter
from treadle.backends.webgpu.passes.folding import group_counts
from treadle.compiler.analysis.known import Known
from treadle.compiler.analysis.ranges import Facts
from treadle.errors import Declined
from treadle.target import Target


class DealtLoop(NamedTuple):
    """A stage's loop, and how its iterations are dealt out."""

    stage: int
    geometry: Geometry | EntryGeometry
    """It names the arrays of the loop's original: see `StagedLowering.originals`."""


class SerialPlan(NamedTuple):
    """One workgroup, which ends a loop's reductions, runs a stage's serial code, and sizes later loops."""

    stage: int
    reduced: DealtLoop | None
    sized: list[DealtLoop]
    only_sizes: bool

    @property
    def key(self) -> Hashable:
        """What its shader depends on."""
        return self.stage, self.reduced, *self.sized


class ParallelPlan(NamedTuple):
    """The dispatch of a parallel loop. Its numbers may be `SymInt`s."""

    loop: DealtLoop
    groups: tuple[int, ...] | None
    """None if a `SerialPlan` before it leaves them in its `slot` of the arguments' buffer."""
    iterations: int
    partial_bytes: int
    label: int = 0
    slot: int = 0

    @property
    def key(self) -> Hashable:
        return self.loop


class StagedLowering:
    """What is known of a function before a call's sizes are. Raises `Declined`."""

    def __init__(self, function: ir.Function, on_device: Collection[ir.Param], target: Target) -> None:
        self.target = target
        self.function = function = Inliner().function(function)
        self.faults = FaultReporter(function)
        self.stages = StagedFunction(
            function, self.faults, on_device, target.storage_buffers, arena_in_scalars, DispatchConstant
        )
        if self.stages.words > TEMPORARY_WORDS:
            raise Declined(f"more than {TEMPORARY_WORDS:,} numbers and slots pass between its loops")
        self.originals: dict[int, int] = {}
        """For each stage with a loop, the first stage that has the same loop but for arrays and constants."""
        self.fingerprints: dict[int, Any] = {}
        first: dict[Hashable, int] = {}
        for position, stage in enumerate(self.stages.stages):
            if stage.loop:
                found = fingerprint(self.stages.fetch([stage.gated_loop]), own_views())
                self.fingerprints[position] = found
                self.originals[position] = first.setdefault(found.key, position)

    def plan(self, known: Known) -> list[Any]:
        """Returns `SerialPlan`s, `ParallelPlan`s, and `DispatchLoop`s of them. Raises `Declined`."""
        sizer, stages = _Sizer(self, known), self.stages
        number = sizer.number
        nest: list[tuple[Enter | None, list[Any]]] = [(None, [])]
        reduced: DealtLoop | None = None
        serial: SerialPlan | None = None
        for position, stage in enumerate(stages.stages):
            around, made = nest[-1]
            parallel = None
            if stage.loop and number(stage.condition) != 0:
                # A loop whose condition only the device knows mostly runs, and lets each invocation test it.
                is_gated = isinstance(stage.loop, ir.Workgroups) or bool(around and around.indirect)
                parallel = sizer.plan(position, indirect=is_gated and number(stage.condition) is None)
            is_indirect = bool(parallel and parallel.groups is None)
            # Until other code runs, nothing that sizes a loop changes, so one dispatch sizes several.
            needs_sizing = is_indirect and (not serial or len(serial.sized) == ARGUMENT_SLOTS)
            has_work = bool(reduced) or any(number(condition) != 0 for condition, _ in stage.runs)
            if has_work or needs_sizing:
                made.append(serial := SerialPlan(position, reduced, [], only_sizes=not has_work))
            reduced = parallel.loop if parallel and stage.loop and stage.loop.reductions else None
            if parallel and serial and is_indirect:
                parallel = parallel._replace(slot=len(serial.sized))
                serial.sized.append(parallel.loop)
            if parallel and (parallel.groups is None or all(parallel.groups)):
                made.append(parallel)
            elif isinstance(stage.bracket, Enter):
                nest.append((stage.bracket, []))
            elif stage.bracket and around:
                flag = stages.address_of(around.running) if around.running and around.may_peek else None
                before, body = _rotated(nest.pop()[1])
                nest[-1][1].extend([*before, DispatchLoop(around.count, flag, body)])
            serial = None if stage.bracket else serial
        return nest[0][1]


def _rotated(body: list[Any]) -> tuple[list[Any], list[Any]]:
    """Returns what goes before a loop, and its body, which is one shorter if its first step only sizes loops.

    Nothing that sizes a loop changes after a round's last serial code, so that can size the next round's too.
    """
    at = max((at for at, each in enumerate(body) if not isinstance(each, ParallelPlan)), default=0)
    if not (at and isinstance(first := body[0], SerialPlan) and isinstance(last := body[at], SerialPlan)):
        return [], body
    if not first.only_sizes or len(sized := first.sized + last.sized) > ARGUMENT_SLOTS:
        return [], body
    rest = [each._replace(slot=each.slot + len(first.sized)) for each in body[at + 1 :]]
    return [first], [*body[1:at], last._replace(sized=sized), *rest]


class _Sizer:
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

    def _plan(self, loop: ir.Parallel, extents: tuple[ir.Value, ...], indirect: bool) -> ParallelPlan:
        numbers, target = list(map(self.number, extents)), self._lowering.target
        limits = (self._facts.span(x)[1] if n is None else n for x, n in zip(extents, numbers, strict=True))
        most = min(math.prod(max(limit, 0) for limit in limits), ir.I32.highest)
        geometry = (
            choose_entry_geometry(loop, target, self._shared_number)
            if isinstance(loop, ir.Workgroups)
            else choose_geometry(loop, target, self._shared_number, most)
        )
        groups = None
        if not indirect and None not in numbers:
            groups = tuple(self.number(count) or 0 for count in group_counts(geometry, extents))
        tiles = -(-most // geometry.tile) if groups is None else math.prod(groups)
        partial_bytes = Tree(loop.reductions).partial_bytes(tiles)
        return ParallelPlan(DealtLoop(0, geometry), groups, tiles * geometry.tile, partial_bytes)
