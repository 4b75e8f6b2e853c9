"""Collects a schedule's temporaries, registers and guards while its steps are emitted."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any

from treadle import ir
from treadle.compiler.analysis.known import Known
from treadle.compiler.proofs import CodeGenerator, Variant
from treadle.compiler.scatters.methods import elements_of
from treadle.compiler.schedule import CompileOptions, Schedule, TemporarySlot
from treadle.graph.graphs import Graph
from treadle.graph.nodes import Unproved
from treadle.symbolic import Guards, SymInt, expr_of, substituted


def _plain(number: Any) -> Any:
    number = number.number if type(number) is Unproved else number
    return number.expr if isinstance(number, SymInt) else number


class ScheduleBuilder:
    """A schedule under construction. The arguments are those of `compile_graph`."""

    def __init__(
        self,
        graph: Graph,
        tier: CodeGenerator,
        options: CompileOptions,
        numbers: Sequence[Any],
        on_device: Collection[int],
        strides: Iterable[tuple[int, ir.Strides]] = (),
    ) -> None:
        self._strides = dict(strides)
        self.graph, self.tier, self.options = graph, tier, options
        self.plain = graph.plain_numbers(numbers)
        """The values of the inputs that the compiler may rely on."""
        self.slots: dict[Hashable, int] = {array: at for at, array in enumerate(graph.arrays)}
        self.known = Known(graph.inputs, [self.plain.get(each) for each in graph.inputs])
        """The inputs as `SymInt`s, for passes that compute sizes from them."""
        self._assumed = Guards()
        self.on_device = set(on_device)
        """The places of the numbers that lie on the device."""
        self._places: dict[ir.Value, int] = {each: at for at, each in enumerate(graph.inputs)}
        self._temporaries: list[TemporarySlot] = []
        self._registers: list[Any] = []

    @property
    def guards(self) -> Guards:
        return self._assumed & self.known.guards()

    def temporary(self, slot: TemporarySlot, names: Iterable[Hashable] = ()) -> int:
        """Adds a temporary, for which the names stand from now on."""
        place = len(self.graph.arrays) + len(self._temporaries)
        self._temporaries.append(slot)
        self.slots.update(dict.fromkeys(names, place))
        return place

    def is_own(self, place: int) -> bool:
        """Whether an array is a temporary that no other schedule uses."""
        return (
            place >= len(self.graph.arrays)
            and not self._temporaries[place - len(self.graph.arrays)].is_zeroed
        )

    def _register(self, constant: Any = None) -> int:
        self._registers.append(constant)
        return len(self.graph.inputs) + len(self._registers) - 1

    def results(self, names: Iterable[Any]) -> tuple[int, ...]:
        """Adds a register for each of a launch's results."""
        places = tuple([self._places.setdefault(name, self._register()) for name in names])
        self.on_device.update(places if self.tier.keeps_numbers else ())
        return places

    def numbers(self, numbers: Iterable[Any]) -> tuple[int, ...]:
        """Returns each number's place. A Python number or a `SymInt` over the inputs gets a new register."""
        plain = (each.value if isinstance(each, ir.Const) else _plain(each) for each in numbers)
        return tuple([self._places[x] if isinstance(x, ir.Value) else self._register(x) for x in plain])

    def assume(self, guards: Guards, numbers: Sequence[Any]) -> None:
        """Adds guards over the parameters of a function that is given these numbers."""
        if guards.positions:
            self._assumed &= guards.substituted(self._expressions(numbers))

    def _expressions(self, numbers: Sequence[Any]) -> list[Any]:
        return [("number", self._places.get(x, 0)) if isinstance(x, ir.Value) else _plain(x) for x in numbers]

    def _workspace(self, variant: Variant, numbers: Sequence[Any], known: Known) -> list[int]:
        """Adds the temporaries that a function's scatters need."""
        (_, views, saved), nbytes = variant.lowered(self.tier.entry_target(self.options.limits), known)

        def temporary(nbytes: int, itemsize: int, is_zeroed: bool = False) -> int:
            size = substituted(expr_of(nbytes), self._expressions(numbers))
            return self.temporary(TemporarySlot(size, itemsize, is_zeroed=is_zeroed))

        zeroed = [temporary(nbytes, 8, is_zeroed=True)] * views if views else []
        return zeroed + [temporary(elements_of(x, known) * x.itemsize, x.itemsize) for x in saved]

    def emit(
        self, variant: Variant, numbers: Sequence[Any], known: Known, buffers: Sequence[int] = ()
    ) -> tuple[Any, tuple[int, ...], tuple[int, ...]]:
        """Returns a function's code, and the places of all its buffers and its numbers. Raises `Declined`."""
        strides = () if self._strides.keys().isdisjoint(buffers) else tuple(map(self._strides.get, buffers))
        places = self.numbers(numbers)
        pairs = zip(variant.function.params, places, strict=True)
        on_device = frozenset(param for param, place in pairs if place in self.on_device)
        try:
            code = variant.emit(self.tier, on_device, self.options.limits, known, strides)
            if not self.options.peek and hasattr(code, "without_peeks"):
                code = code.without_peeks()
            return code, (*buffers, *self._workspace(variant, numbers, known)), places
        finally:
            # A refusal is cached too, and holds for the sizes that led to it.
            self.assume(known.guards(), numbers)

    def finish(self, steps: Iterable[Any], results: tuple[int, ...], cleared: Iterable[int] = ()) -> Schedule:
        return Schedule(
            tuple(steps), tuple(self._temporaries), tuple(self._registers), results, tuple(cleared)
        )
