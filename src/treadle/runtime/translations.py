"""Translations on disk, so that a function which an earlier process has called is not translated again.

An entry is found by the function's code and its parameters' types. It holds a few alternatives, each with the
trace of all that one translation read from the host, and the first whose trace can be replayed is used.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from treadle import cache, frontend
from treadle.frontend.interface import Interface
from treadle.frontend.traces import Tracer
from treadle.graph.routines import Routine
from treadle.lang.types import ValueType
from treadle.runtime.compiled import compiling
from treadle.runtime.notices import preparing
from treadle.runtime.prologues import Prologue

_MOST_ALTERNATIVES = 16
_MOST_OLDER_BYTES = 1 << 20
"""How much IR an entry keeps beside its latest, since all of it is written again with each new one."""


class Instance(NamedTuple):
    """A function as it is translated for one type of each parameter."""

    routine: Routine
    result: ValueType | None
    captures: frontend.Captures
    prologue: Prologue | None = None
    """What the host does for each call, if the function has arrays of its own or relies on its numbers."""


class _Alternative(NamedTuple):
    trace: object
    interface: tuple[Any, ...]
    """The arguments of `Routine`."""
    encoded: bytes
    """The IR is kept too: a capture may have changed by the time that the compiler wants it."""
    host_part: Interface | None


def translated(
    function: Callable[..., Any],
    types: Sequence[Any],
    options: object,
    translate: Callable[[], frontend.Translation],
    routine_class: type[Routine] = Routine,
    suits: Callable[[Instance], bool] = lambda instance: True,
) -> Instance:
    """Returns what `translate` makes of a function, from the disk if nothing that it read has changed.

    `options` is plain data that names all else that `translate` depends on, and tells it from other callers'.
    `suits` says whether a stored translation holds for the present call's numbers.
    """
    with compiling():
        tracer = Tracer(function, types)
        key = "translation", tracer.key, options
        stored: list[_Alternative] = (tracer.key and cache.fetch(key)) or []
        for trace, interface, encoded, host_part in stored:
            if replayed := tracer.replay(trace):
                routine = routine_class(*interface)
                routine.encoded = encoded
                if suits(found := Instance(routine, *replayed, host_part and Prologue(host_part))):
                    return found
        with preparing(f"`{function.__name__}`"):
            made = translate()
        routine = routine_class.of(made.function)
        if tracer.key and (trace := tracer.record(made.captures, made.result)):
            interface = routine.name, routine.writes, routine.param_types, routine.result_types
            sizes = itertools.accumulate(len(each.encoded) for each in stored)
            older = [each for each, size in zip(stored, sizes, strict=True) if size <= _MOST_OLDER_BYTES]
            cache.put(
                key,
                [_Alternative(trace, interface, routine.encoded, made.interface), *older][
                    :_MOST_ALTERNATIVES
                ],
            )
        return Instance(routine, made.result, made.captures, made.interface and Prologue(made.interface))
