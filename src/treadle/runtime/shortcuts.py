"""The short path of a repeated call: Python that is generated for one pattern of argument classes.

It does only what an earlier call with the same shapes, dtypes and settings has shown to be right, and gives
`MISS` for anything else. The general path then does the work, or raises the error.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.backends.cpu.driver import HOST
from treadle.bounded import keep
from treadle.frontend import Parameter
from treadle.lang.resources import CounterType, CountType
from treadle.lang.types import F32_OVERFLOW, ArrayType, NumberType, ValueType
from treadle.runtime import calls, queue, reports, settings
from treadle.runtime.arguments import Composite
from treadle.runtime.residents import Resident
from treadle.runtime.routines import Plan, Routine
from treadle.runtime.scalars import Scalar
from treadle.runtime.textures import Texture

MISS: Any = object()

_DENSE = 0x101
"""NumPy's flags for a contiguous, aligned array."""
_WRITEABLE = 0x400
_NUMBERS = (int, float, np.number)


class Entry(NamedTuple):
    """What a shortcut finds for its key. It unpacks the fields in this order."""

    unchanged: Callable[[], bool]
    run: Callable[..., tuple[Any, ...]]
    driver: Any
    plan: Plan
    result: ValueType | None


class Shortcut:
    def __init__(self, source: _Source, routine: Routine) -> None:
        self.text = source.text()
        self._entries: dict[Hashable, Entry] = {}
        scope: dict[str, Any] = {
            **source.constants,
            "name": routine.name,
            "entries": self._entries,
            "current": settings.current,
            "MISS": MISS,
            "LOCK": queue.LOCK,
            "OPEN": reports.OPEN,
            "account": calls.account,
            "raise_marked": queue.raise_marked,
            "scalars_of": calls.scalars_of,
            "UNFIT": (struct.error, OverflowError, TypeError),
        }
        if source.host_arrays:
            from treadle.backends.cpu.native import WORD, WORDS

            scope |= {"WORD": WORD, "WORDS": WORDS}
        exec(compile(self.text, "<treadle shortcut>", "exec"), scope)
        self.call: Callable[..., Any] = scope["call"]
        self._key: Callable[..., Hashable] = scope["key"]

    def add(self, args: Sequence[Any], entry: Entry) -> None:
        keep(self._entries, self._key(*args), entry)


def shortcut_for(
    existing: Shortcut | None,
    parameters: Sequence[Parameter],
    types: Sequence[Any],
    args: Sequence[Any],
    routine: Routine,
    plan: Plan,
) -> Shortcut | None:
    """One that could have made this call: the existing one if it fits. None if only the general path can."""
    source = _Source(routine, [parameter.name for parameter in parameters])
    for parameter, concrete, value in zip(parameters, types, args, strict=True):
        if not source.take(parameter, concrete, value):
            return None
    if plan.variant.scratch or (plan.driver is not HOST and (source.host_arrays or not source.is_queued)):
        return None
    return existing if existing and existing.text == source.text() else Shortcut(source, routine)


class _Source:
    """No text of the author's gets in here: arguments are numbered."""

    def __init__(self, routine: Routine, parameters: Sequence[str]) -> None:
        self._routine = routine
        self._parameters = parameters
        self._names: list[str] = []
        self._before: list[str] = []
        self._key = ["current()"]
        self._guards: list[str] = []
        self._handles: list[str] = []
        self._numbers: list[str] = []
        self._marks: list[str] = []
        self._storages: list[tuple[str, bool]] = []
        self.host_arrays: list[tuple[str, bool]] = []
        self.constants: dict[str, Any] = {}

    @property
    def is_queued(self) -> bool:
        return bool(self._marks)

    def take(self, parameter: Parameter, concrete: Any, value: Any) -> bool:
        self._names.append(name := f"a{len(self._names)}")
        if isinstance(value, Composite) or isinstance(concrete, (CountType, CounterType)):
            return self._structured(name, concrete)
        if hasattr(value, "__treadle_scalar__"):
            return False
        if type(concrete) is ArrayType:
            return self._array(name, concrete.ndim, type(value))
        if type(value) is Texture:
            self._before.append(f"{name} = {name}._texels")
            return self._array(name, 2, Resident)
        if not isinstance(concrete, ValueType) or (isinstance(value, Scalar) and type(value) is not Scalar):
            return False
        positions = range(len(self._numbers), len(self._numbers) + concrete.count)
        is_relevant = any(position in self._routine.relevant for position in positions)
        if type(value) is Scalar:
            self._key += [f"{name}._type", f"{name}._driver"]
            self._key += [f"{name}._driver or {name}._numbers"] if is_relevant else []
            self._numbers.append(f"({name}._numbers[0].address if {name}._driver else {name}._numbers[0])")
            self._marks.append(f"{name}._mark")
            return concrete.count == 1 and value._type == concrete
        if type(concrete) is NumberType and concrete.itemsize > 1 and isinstance(value, _NUMBERS):
            self._numbers.append(name)
            # A driver's packing refuses an integer that does not fit, but may round a float to infinity.
            if concrete.dtype == np.float32 and isinstance(value, (int, float, np.longdouble)):
                self._guards.append(f"{F32_OVERFLOW!r} <= abs({name}) < 1e999")
        elif parameter.type is concrete:
            self.constants[f"flatten_{name}"] = concrete.flatten
            self._before.append(f"{name} = tuple(flatten_{name}({name}))")
            self._numbers += (f"{name}[{leaf}]" for leaf in range(concrete.count))
        else:
            return False
        self._key += [name] if is_relevant else []
        return True

    def _structured(self, name: str, concrete: Any) -> bool:
        """A resource, a counted array or a count: elements or a maximum, then perhaps a header."""
        if isinstance(concrete, ArrayType):
            self._before.append(f"{name}e = {name}._elements")
            self._array(f"{name}e", concrete.ndim, Resident)
        else:
            self._key.append(f"{name}._maximum")
            self._numbers.append(f"{name}._maximum")
        if getattr(concrete, "target", None):
            self._guards.append(f"{name}._target is not a{self._parameters.index(concrete.target)}")
        if getattr(concrete, "shares", None):
            self._guards.append(f"{name}._header is not a{self._parameters.index(concrete.shares)}h")
        elif hasattr(concrete, "shares"):
            self._before.append(f"{name}h = {name}._header")
            self._array(f"{name}h", 0, Resident)
        return True

    def _array(self, name: str, ndim: int, kind: type) -> bool:
        writes = self._routine.writes[len(self._handles)]
        if kind is Resident:
            self._before += [f"c{name} = {name}._storage", f"s{name} = {name}._shape"]
            self._key.append(f"{name}._key")
            self._guards += [
                f"driver not in c{name}.valid" + f" or len(c{name}.valid) > 1" * writes,
                *(f"c{name} is {storage}" for storage, is_written in self._storages if writes or is_written),
            ]
            self._handles.append(f"c{name}.valid[driver]")
            self._marks.append(f"c{name}.mark")
            self._storages.append((f"c{name}", writes))
        elif kind is np.ndarray:
            flags = _DENSE | _WRITEABLE * writes
            # What `address_of` does, without the call: the class is known.
            self._before += [f"p{name} = WORDS[id({name}) // WORD]", f"s{name} = {name}.shape"]
            self._key += [f"{name}.dtype", f"s{name}"]
            self._guards.append(f"{name}.flags.num & {flags} != {flags}")
            self._guards += (
                f"(p{name} < p{other} + {other}.nbytes and p{other} < p{name} + {name}.nbytes)"
                for other, is_written in self.host_arrays
                if writes or is_written
            )
            self._handles.append(f"p{name}")
            self.host_arrays.append((name, writes))
        self._numbers += (f"s{name}[{axis}]" for axis in range(ndim))
        return kind in (Resident, np.ndarray)

    def text(self) -> str:
        def listed(items: Any) -> str:
            return "".join(f"{item}, " for item in items)

        written = [storage for storage, writes in self._storages if writes]
        waits = not self.is_queued or any(writes for _, writes in self.host_arrays)
        news = ["outcome[0]", "OPEN", *self._marks]
        value = "scalars_of(result, outcome[1:], mark)" if self.is_queued else "result.build(outcome[1:])"
        before = "; ".join([*self._before, "pass"])
        return f"""
def key({listed(self._names)}):
    {before}
    return ({listed(self._key)})

def call({listed(self._names)}):
    with LOCK:
        try:
            {before}
            entry = entries.get(({listed(self._key)}))
            if entry is None:
                return MISS
            unchanged, run, driver, plan, result = entry
            if {" or ".join([*self._guards, "not unchanged()"])}:
                return MISS
            outcome = run({listed(self._handles + self._numbers)})
        except UNFIT:
            return MISS
        mark = None
        if {" or ".join(news)}:
            mark = account(name, plan, outcome[0], ({listed(written)}), ({listed(self._marks)}))
            {"raise_marked(mark)" if waits else "pass"}
        return result and {value}
"""
