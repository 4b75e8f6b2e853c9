"""Decides which tier a call tries first when the user gives no `prefer` list. It opens no device.

The choice follows from the code, the arguments, where they lie and the number of cores. It depends on no
timing and not on whether a GPU is already open, so the same call goes the same way every time.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

from treadle import ir
from treadle.backends.base import Backend, DeviceNumber, Driver
from treadle.backends.host import thread_count
from treadle.backends.registry import BACKENDS, HOST
from treadle.bounded import keep
from treadle.errors import TierError
from treadle.graph.graphs import Graph, numbers_of
from treadle.graph.nodes import Allocate, Call, Carry, Command, Draw, LoopNode, Node, Operation, Step, walk
from treadle.graph.symbols import evaluator, folded, leaves_among, standardised
from treadle.runtime import foreign
from treadle.runtime.compiled import proofs_of
from treadle.runtime.operands import Operands
from treadle.runtime.settings import Settings
from treadle.runtime.storage import Storage
from treadle.symbolic import Expr, Guards, evaluate, positions_in

# The figures were measured on an H100 and on server cores; docs/runtime.md lists them.
_CORE_RATE = 25e9
_GPU_RATE = 6e12
"""Operations a second, as `compiler/analysis/work.py` counts them."""
_GPU_LATENCY = 3e-9
"""Seconds for each operation of one iteration, which no number of lanes can shorten."""
_OPENING_SECONDS = 0.4 / 400
"""Each call bears a share of opening the device, as if there were 400 such calls."""
_PASSES = 8
"""The guess for how many launches an operation such as a sort takes."""
_UNKNOWN = 64
"""The guess for a number that the host lacks, and for the trips of a loop that may end early."""
_GPUS = [backend for tier, backend in BACKENDS.items() if tier != HOST.name]


class Placement(NamedTuple):
    settings: Settings
    reason: str
    followers: Sequence[Storage] = ()
    """The call's other arrays, if one of them is drawn. They follow it to that tier, and stay there."""
    guards: Guards = Guards()
    """The placement of a kernel call holds for the same arrays and any numbers that satisfy these."""

    def take(self) -> Settings:
        """Returns the settings for a call that is about to run."""
        # Neither the CPU nor a software adapter keeps an array that lies there, so these would not settle.
        for storage in self.followers:
            storage.drawn_on = self.settings.first
        return self.settings


def may_have_gpu(settings: Settings) -> bool:
    return bool(settings.device) or any(each.may_have_hardware() for each in _GPUS)


def _first_gpu(settings: Settings) -> Backend:
    return (
        BACKENDS[settings.device.name] if settings.device else next(x for x in _GPUS if x.may_have_hardware())
    )


def place_residents(arrays: Iterable[Any], settings: Settings) -> Placement:
    """Keeps a call where its Residents are in use or lie, and otherwise leaves it to the default order."""
    storages = [each for each in arrays if isinstance(each, Storage)]
    if foreign.LIVE and (
        homes := {each.driver for each in storages if isinstance(each, foreign.ForeignStorage)}
    ):
        return _confined(homes, settings)
    if settings.prefer:
        return Placement(settings, "it is the first in `prefer` that accepts the call")
    drawn_on, held = None, dict[str, int]()
    for storage in storages:
        if lender := storage.lent_on:
            user = "`rt.buffer`" if storage.exposed is None else "`td.share`"
            return Placement(settings.led_by(lender.name, lender), f"{user} has used one of its arrays")
        drawn_on = drawn_on or storage.drawn_on
        for driver in storage.valid:
            if not (driver.shares_host_memory or driver.is_software):
                held[driver.name] = held.get(driver.name, 0) + storage.nbytes
    if drawn_on:
        followers = [each for each in storages if not each.drawn_on]
        return Placement(settings.led_by(drawn_on), "a draw has used one of its arrays", followers)
    if held:
        home = max(filter(held.__contains__, BACKENDS), key=held.__getitem__)
        return Placement(settings.led_by(home), f"its Residents lie on {home}")
    return Placement(settings, "its Residents lie on no GPU, so the default order decides")


def _confined(homes: set[Driver], settings: Settings) -> Placement:
    """Keeps a call to the device on which other libraries' arrays lie. Raises `TierError`."""
    home, *others = homes
    if others:
        raise TypeError("the arrays are on different GPUs; move them to one")
    if home.name not in (settings.prefer or [home.name]):
        reason = f"an array lies in another library's {home.name} memory, and `prefer` leaves that tier out"
        raise TierError("this call", dict.fromkeys(settings.prefer or (), reason), foreign.REMEDY)
    return Placement(settings.only(home, is_confined=True), "another library's array lies there")


@dataclass
class _WorkEstimate:
    """The sum of the estimates for some nodes."""

    sizes: Mapping[ir.Value, Any]
    """A program's inputs that bound its loops. Its proofs may not rely on them, but an estimate may."""
    total: int = 0
    span: int = 0
    """The operations that must run one after another."""
    launches: int = 0
    runs_in_order: bool = False
    may_differ: bool = False
    """Whether its results may tell the tiers apart, as those of entries and `math="fast"` do."""
    expr: Expr = 0
    """The last call's work as an expression over its numbers, from which a guard is made."""

    def add(self, nodes: Iterable[Node], plain: Mapping[Any, Any], times: int = 1) -> _WorkEstimate:
        for node in nodes:
            if isinstance(node, Call) and node.routine.kind != "entry":
                summary = proofs_of(node.routine).find(numbers := numbers_of(node, plain))[1]
                pairs = zip(node.numbers, numbers, strict=True)
                numbers = [self._guess(value) if number is None else number for value, number in pairs]
                self.expr = summary.work
                self.total += times * evaluate(summary.work, numbers)
                self.span += times * evaluate(summary.span, numbers)
                self.launches += times * len(summary.axes)
                self.runs_in_order |= any(conflict.is_alone for conflict in summary.conflicts)
                self.may_differ |= summary.is_fast
            elif isinstance(node, Operation):
                self.total += times * node.work * plain.get(node.numbers[0], node.numbers[0])
                self.launches += times * _PASSES
            else:
                self.may_differ |= isinstance(node, Step)
            trips = max(node.fewest, min(node.most, _UNKNOWN)) if isinstance(node, LoopNode) else 1
            for block in node.blocks():
                self.add(block, plain, times * trips)
        return self

    def _guess(self, value: Any) -> Any:
        if not (self.sizes and isinstance(value, ir.Value)):
            return _UNKNOWN
        values, params, leaves = standardised([value])
        given: list[Any] = [self.sizes.get(each) for each in leaves]
        computed = None not in given and folded(evaluator(values, params).function, given)
        return computed[0] if computed else _UNKNOWN


class Placer:
    """Places the runs of one graph."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        nodes = list(walk(graph.nodes))
        allocated = [node.array for node in nodes if isinstance(node, Allocate)]
        carried = [name for node in nodes if isinstance(node, Carry) for name, _ in node.arrays]
        own = {*graph.arguments, *graph.outputs, *graph.slots, *allocated, *carried}
        self._captured = [x for x in graph.arrays if x not in own and not x.is_snapshot]
        written = {array for node in nodes if isinstance(node, Step) for array in node.written()}
        self._writes = [array in written for array in graph.arguments]
        self._is_draw = any(isinstance(node, Draw) for node in nodes)
        self._has_draws = any(isinstance(node, Command) for node in nodes)
        self._by_work: dict[Hashable, Placement] = {}

    @functools.cached_property
    def _sizes(self) -> list[int]:
        """The positions of the inputs that a program's work depends on."""
        values: list[Any] = []
        for node in walk(self._graph.nodes):
            if isinstance(node, Call) and node.routine.kind != "entry":
                summary = proofs_of(node.routine).find(numbers_of(node, {}))[1]
                values += (node.numbers[at] for at in positions_in(summary.work))
        leaves = set(leaves_among(values))
        return [at for at, each in enumerate(self._graph.inputs) if each in leaves]

    def place(self, operands: Operands, settings: Settings) -> Placement:
        arrays = operands.arrays
        if self._is_draw:
            return Placement(settings, "a draw goes to its canvas's tier")
        if self._has_draws and not settings.prefer:
            # On a tier that cannot draw, what it draws would pass through the host.
            settings = settings.drawing()
        has_residents = self._captured or any(isinstance(each, Storage) for each in arrays)
        if settings.prefer or (has_residents and not settings.is_on_host):
            return place_residents([*arrays, *self._captured], settings)
        if not may_have_gpu(settings):
            return Placement(settings, "this machine has no GPU")
        numbers = tuple([None if type(each) is DeviceNumber else each for each in operands.numbers])
        if not arrays and None in numbers:
            return Placement(settings, "its Scalars lie on a device")
        up = sum([each.nbytes for each in arrays if not isinstance(each, Storage) or HOST in each.valid])
        down = sum([each.nbytes for each in (*compress(arrays, self._writes), *self._graph.outputs)])
        if self._graph.is_program:
            # Its captured Scalars come after the call's own numbers.
            numbers = tuple([numbers[at] for at in self._sizes if at < len(numbers)])
        key = (settings, numbers, up, down)
        return self._by_work.get(key) or keep(self._by_work, key, self._weigh(*key))

    def _weigh(self, settings: Settings, numbers: Sequence[Any], up: int, down: int) -> Placement:
        """Compares the estimated times on the CPU and on a GPU, which must copy `up` and `down` bytes."""
        graph = self._graph
        inputs = [graph.inputs[at] for at in self._sizes] if graph.is_program else []
        work = _WorkEstimate(dict(zip(inputs, numbers, strict=False)))
        work.add(graph.nodes, graph.plain_numbers(numbers))
        if work.may_differ:
            return Placement(settings, "its bits may depend on the tier, so the default order decides")
        if work.runs_in_order:
            return Placement(settings.led_by(HOST.name), "a loop of it must run in order")
        costs = _first_gpu(settings).costs
        overhead = _OPENING_SECONDS + costs.read_seconds + up / costs.upload_rate + down / costs.download_rate
        on_device = max(work.total / _GPU_RATE, work.span * _GPU_LATENCY)
        gpu = overhead + work.launches * costs.launch_seconds + on_device
        cpu = work.total / (rate := _CORE_RATE * thread_count())
        reason = f"it should take {cpu * 1e3:.3g} ms on the CPU, and {gpu * 1e3:.3g} ms on a GPU with copies"
        if gpu < cpu:
            return Placement(settings, reason)
        cheap = Guards(((work.expr, None, int(overhead * rate)),))
        return Placement(settings.led_by(HOST.name), reason, guards=cheap)
