"""A fuse scope's group as one function. Sizes stay parameters, so that scopes of any size share it."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from treadle import ir
from treadle.backends.base import DeviceNumber, Driver, Launch
from treadle.bounded import keep
from treadle.compiler.fusion.groups import Group
from treadle.compiler.fusion.splicing import Piece, splice
from treadle.compiler.passes.simplify import simplify
from treadle.compiler.passes.specialise import Specialised
from treadle.graph.symbols import standardised
from treadle.runtime.routines import Variant
from treadle.target import Limits


class _Part(NamedTuple):
    variant: Variant
    buffers: tuple[int, ...]
    numbers: tuple[ir.Value | None, ...]
    """None for one that the host passes as it is."""


class _Signature(NamedTuple):
    parts: tuple[_Part, ...]
    registers: frozenset[int]
    scalars: tuple[ir.Param, ...]


class Composite:
    """What to run for a group, and with what."""

    def __init__(self, group: Group) -> None:
        calls = [member.call for member in group.members]
        values = [number for call in calls for number in call.numbers if isinstance(number, ir.Value)]
        standard, scalars, self.leaves = standardised(values) if values else ((), (), [])
        remaining = iter(standard)
        places: dict[tuple[Any, Hashable], int] = {}
        parts = tuple(
            _Part(
                member.call.variant,
                tuple(
                    [
                        places.setdefault((memory, reach.view), len(places))
                        for memory, reach in zip(member.memories, member.outline.reaches, strict=True)
                    ]
                ),
                tuple(
                    [next(remaining) if isinstance(each, ir.Value) else None for each in member.call.numbers]
                ),
            )
            for member in group.members
        )
        registers = frozenset(place for (memory, _), place in places.items() if memory in group.registers)
        self._function = _function_for(_Signature(parts, registers, scalars))
        self._known = tuple(tuple(call.known.values()) for call in calls)
        self._calls = calls
        self.storages = [memory for (memory, _), place in places.items() if place not in registers]
        self.numbers = [each for call in calls for each in call.numbers if not isinstance(each, ir.Value)]
        """The launch takes these, and then the numbers of `leaves`."""

    def launch(self, driver: Driver, leaves: Sequence[Any], limits: Limits) -> Launch:
        """Raises `Declined`."""
        made = self._function
        on_device = frozenset(
            param for param, each in zip(made.scalars, leaves, strict=True) if type(each) is DeviceNumber
        )
        key = (driver, on_device, limits, self._known)
        if key not in made.launches:
            known = {
                values[param]: constant
                for values, call in zip(made.values, self._calls, strict=True)
                for param, constant in call.known.items()
            }
            keep(made.launches, key, made.variant.prepare(driver, on_device, limits, known))
        return made.launches[key]


class _Function:
    def __init__(self, signature: _Signature) -> None:
        self.scalars = signature.scalars
        self.values: list[dict[ir.Value, ir.Value]] = []
        """For each call, what its parameters have become."""
        self.launches: dict[Hashable, Launch] = {}
        params: list[ir.Param] = []
        buffers: dict[int, ir.Buffer] = {}
        pieces = []
        for position, part in enumerate(signature.parts):
            function = part.variant.function
            values: dict[ir.Value, ir.Value] = {}
            for param, given in zip(function.params, part.numbers, strict=True):
                if given is None:
                    params.append(given := ir.Param(param.name, param.type))
                values[param] = given
            for place, own in zip(part.buffers, function.buffers, strict=True):
                shape = ir.substitute(own.shape, values)
                buffers.setdefault(place, ir.Buffer(own.name, shape, own.itemsize, own.unit))
            results = [ir.Var("result", result.type) for result in function.results]
            pieces.append(
                Piece(
                    function,
                    [buffers[place] for place in part.buffers],
                    list(values.values()),
                    results,
                    position,
                )
            )
            self.values.append(values)
        gets = tuple(map(ir.Get, results))
        registers = {buffers[place] for place in signature.registers}
        body = [*splice(pieces, registers, fails_alone=True), *gets]
        stored = tuple(buffer for buffer in buffers.values() if buffer not in registers)
        made = ir.Function("fused", stored, (*params, *self.scalars), body, gets, len(pieces))
        self.variant = Variant(Specialised(simplify(made), (), ()))


_function_for = functools.lru_cache(maxsize=1024)(_Function)
