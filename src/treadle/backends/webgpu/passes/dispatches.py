"""A function as a sequence of dispatches, for one call's sizes."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from treadle import ir
from treadle.backends.gpu import memory, words
from treadle.backends.gpu.geometry import Geometry, choose_geometry
from treadle.backends.gpu.invocations import invocation_code
from treadle.backends.gpu.sequence import Enter
from treadle.backends.gpu.stages import StagedFunction
from treadle.backends.gpu.trees import Node, Tree
from treadle.backends.gpu.workgroups import EntryGeometry, choose_entry_geometry, entry_code
from treadle.backends.shaders.addressing import ARGUMENTS, arena_in_scalars, own_views
from treadle.backends.shaders.harden import OPAQUE_ZERO
from treadle.backends.webgpu.code import ARGUMENT_SLOTS, TEMPORARY_WORDS
from treadle.backends.webgpu.passes.faults import FaultLayout
from treadle.backends.webgpu.passes.folding import group_counts, group_number
from treadle.backends.webgpu.passes.shader import Shader, finish_shader
from treadle.compiler.analysis.ranges import Facts
from treadle.compiler.passes.numbering import numbered
from treadle.errors import Declined
from treadle.target import Target

_MOST_ITEMS = 64


class Dispatch(NamedTuple):
    shader: Shader
    groups: tuple[int, ...] | None
    """None if a dispatch before it leaves them in `ARGUMENTS`."""
    iterations: int = 0
    """As far as the host knows."""
    partial_bytes: int = 0
    label: int | None = None
    """Of its parallel loop, if it has one."""
    slot: int = 0
    """Where in `ARGUMENTS` its groups are."""


class Repeated(NamedTuple):
    trips: int
    flag: int | None
    """The address of the number that says whether it is still running, if the host may look."""
    body: list[Any]


def count_dispatches(dispatches: list[Any]) -> int:
    return sum(
        each.trips * count_dispatches(each.body) if isinstance(each, Repeated) else 1 for each in dispatches
    )


def distinct(dispatches: list[Dispatch | Repeated]) -> Iterator[Dispatch]:
    for each in dispatches:
        yield from distinct(each.body) if isinstance(each, Repeated) else [each]


def faults_of(dispatches: list[Dispatch | Repeated]) -> FaultLayout | None:
    """Where a launch reports, or None if it cannot fail."""
    return next((each.shader.faults for each in distinct(dispatches) if each.shader.faults), None)


class _Sized(NamedTuple):
    """A stage's loop, and how it is launched."""

    stage: int
    geometry: Geometry | EntryGeometry
    indirect: bool


class _Serial(NamedTuple):
    stage: int
    unfinished: _Sized | None
    launched: list[_Sized]
    only_sizes: bool


class _Spread(NamedTuple):
    """A `Dispatch` before it has a shader."""

    sized: _Sized
    groups: tuple[int, ...] | None
    iterations: int
    partial_bytes: int
    label: int
    slot: int = 0


def _rotated(body: list[Any]) -> tuple[list[Any], list[Any]]:
    """What goes before a round's dispatches, and those, with one fewer if the first only sizes loops.

    Nothing that sizes a loop changes after the round's last code, so that can size the next round's too.
    """
    at = max((at for at, each in enumerate(body) if not isinstance(each, _Spread)), default=0)
    if not (at and isinstance(body[0], _Serial) and body[0].only_sizes and isinstance(body[at], _Serial)):
        return [], body
    first, last = body[0], body[at]
    if len(launched := first.launched + last.launched) > ARGUMENT_SLOTS:
        return [], body
    rest = [each._replace(slot=each.slot + len(first.launched)) for each in body[at + 1 :]]
    return [first], [*body[1:at], last._replace(launched=launched), *rest]


class Lowering:
    """Keeps the shaders that it has made, since calls of other sizes mostly need the same ones."""

    def __init__(self, function: ir.Function, on_device: Collection[ir.Param], target: Target) -> None:
        self._function = function
        self._target = target
        self._faults = FaultLayout(function)
        self.stages = StagedFunction(
            function, self._faults, on_device, target.storage_buffers, arena_in_scalars
        )
        if self.stages.words > TEMPORARY_WORDS:
            raise Declined(f"more than {TEMPORARY_WORDS:,} numbers and slots pass between its loops")
        self.params = (*self.stages.params, memory.FAULT_BASE, OPAQUE_ZERO)
        """The uniforms of every shader."""
        self._shaders: dict[Hashable, Shader] = {}

    def dispatches(self, known: Mapping[ir.Value, ir.Value]) -> list[Dispatch | Repeated]:
        def realised(planned: _Serial | _Spread | Repeated) -> Dispatch | Repeated:
            if isinstance(planned, Repeated):
                return planned._replace(body=list(map(realised, planned.body)))
            if isinstance(planned, _Serial):
                return Dispatch(self._serial(*planned[:2], tuple(planned.launched)), (1, 1, 1))
            return Dispatch(self._spread(planned.sized), *planned[1:])

        return list(map(realised, self._planned(known)))

    def most_dispatches(self) -> int:
        """Of a function whose sizes are constants. It makes no shader."""
        return count_dispatches(self._planned({}))

    def _planned(self, known: Mapping[ir.Value, ir.Value]) -> list[Any]:
        constants, facts = ir.Rewriter(known), Facts(known)

        def number(value: ir.Value) -> int | None:
            found = ir.number_of(constants.value(value)) if self.stages.is_on_host(value) else None
            return None if found is None else int(found)

        nest: list[tuple[Enter | None, list[Any]]] = [(None, [])]
        unfinished: _Sized | None = None
        sizer: _Serial | None = None
        for position, stage in enumerate(self.stages.stages):
            around, made = nest[-1]
            spread = None
            if stage.loop and number(stage.condition) != 0:
                is_gated = number(stage.condition) is None
                by_gate = is_gated and (
                    isinstance(stage.loop, ir.Workgroups) or bool(around and around.indirect)
                )
                spread = self._sized(position, stage.loop, number, facts, by_gate)
            is_indirect = bool(spread and spread.sized.indirect)
            # Until other code runs, nothing that sizes a loop changes, so one dispatch sizes several.
            needs_sizer = is_indirect and (not sizer or len(sizer.launched) == ARGUMENT_SLOTS)
            has_work = bool(unfinished) or any(number(condition) != 0 for condition, _ in stage.runs)
            if has_work or needs_sizer:
                made.append(sizer := _Serial(position, unfinished, [], only_sizes=not has_work))
            unfinished = spread.sized if spread and stage.loop and stage.loop.reductions else None
            if spread and sizer and is_indirect:
                spread = spread._replace(slot=len(sizer.launched))
                sizer.launched.append(spread.sized)
            if spread and (spread.groups is None or all(spread.groups)):
                made.append(spread)
            elif isinstance(stage.bracket, Enter):
                nest.append((stage.bracket, []))
            elif stage.bracket and around:
                flag = self.stages.address_of(around.running) if around.running and around.may_peek else None
                before, body = _rotated(nest.pop()[1])
                nest[-1][1].extend([*before, Repeated(around.count, flag, body)])
            sizer = None if stage.bracket else sizer
        return nest[0][1]

    def _sized(
        self,
        position: int,
        loop: ir.Parallel,
        number: Callable[[ir.Value], int | None],
        facts: Facts,
        indirect: bool,
    ) -> _Spread:
        limits = [facts.span(extent)[1] for extent in loop.extents]
        most = min(math.prod(max(limit, 0) for limit in limits), ir.I32.highest)
        geometry = (
            choose_entry_geometry(loop, self._target, number)
            if isinstance(loop, ir.Workgroups)
            else self._with_room(choose_geometry(loop, self._target, number, most), loop, most)
        )
        indirect |= None in map(number, loop.extents)
        groups = tuple(number(count) or 0 for count in group_counts(geometry, loop.extents))
        tile = geometry.tile
        tiles = -(-most // tile) if indirect else math.prod(groups)
        space = Tree(loop.reductions).partial_bytes(tiles)
        return _Spread(
            _Sized(position, geometry, indirect),
            None if indirect else groups,
            tiles * tile,
            space,
            loop.label,
        )

    def _with_room(self, geometry: Geometry, loop: ir.Parallel, iterations: int) -> Geometry:
        """Larger tiles, where what the reductions leave for each would not fit in one binding."""
        tree = Tree(loop.reductions)
        while geometry.items < _MOST_ITEMS and (
            tree.partial_bytes(iterations // (geometry.workgroup * geometry.items) + 1)
            > self._target.binding_bytes
        ):
            geometry = geometry._replace(items=2 * geometry.items)
        return geometry

    def _finish(self, body: ir.Block, workgroup: int | tuple[int, int, int], views: words.Views) -> Shader:
        function = replace(self._function, params=self.params, body=body, results=())
        shape = (workgroup, 1, 1) if isinstance(workgroup, int) else workgroup
        return finish_shader(function, shape, views, self._target, self._faults)

    def _spread(self, sized: _Sized) -> Shader:
        key = (sized.stage, sized.geometry)
        if key not in self._shaders:
            views = own_views()
            loop, geometry = numbered(self.stages.stages[sized.stage].gated_loop), sized.geometry
            if isinstance(geometry, EntryGeometry):
                assert isinstance(loop, ir.Workgroups)
                code, shape = entry_code(loop, geometry, group_number(geometry), self._faults), geometry.shape
            else:
                code, shape = (
                    invocation_code(loop, geometry, views, group_number(geometry)),
                    (geometry.workgroup, 1, 1),
                )
            self._shaders[key] = self._finish(self.stages.fetch(code), shape, views)
        return self._shaders[key]

    def _serial(self, position: int, unfinished: _Sized | None, launched: tuple[_Sized, ...]) -> Shader:
        """One dispatch ends the reductions of the loop before, runs the stage's code, and sizes its loop."""
        key = (position, unfinished, launched)
        if key not in self._shaders:
            stage = self.stages.stages[position]
            code = self.stages.serial_code(stage)
            for slot, (loop, geometry, _) in enumerate(launched):
                counts = enumerate(
                    group_counts(geometry, self.stages.stages[loop].gated_loop.extents), 3 * slot
                )
                stores = [
                    words.store(ARGUMENTS, ir.const(ir.I32, at), ir.cast(n, ir.U32)) for at, n in counts
                ]
                code += self.stages.fetch([*stores])
            if unfinished:
                code = self._after_reductions(unfinished, code)
            self._shaders[key] = self._finish(
                code, unfinished.geometry.workgroup if unfinished else 1, own_views()
            )
        return self._shaders[key]

    def _after_reductions(self, sized: _Sized, then: ir.Block) -> ir.Block:
        loop = self.stages.stages[sized.stage].gated_loop
        assert isinstance(sized.geometry, Geometry)
        tree = Tree(loop.reductions)
        code: ir.Block = []

        def deliver(root: Node) -> ir.Block:
            initial = tuple(value for reduction in loop.reductions for value in reduction.initial)
            results = [slot for reduction in loop.reductions for slot in reduction.results]
            merged = tree.merge(initial, root)
            return [
                each for pair in zip(results, merged, strict=True) for each in self.stages.spill(*pair)
            ] + then

        node = tree.gather_partials(code, sized.geometry.tiles(loop.extents), sized.geometry.workgroup)
        return self.stages.fetch(code + tree.across_workgroup(node, sized.geometry.workgroup, deliver))
