"""The fast path of a repeated call: Python that is generated from its schedule and its arguments' classes.

It launches only where an earlier call has shown the same schedule to be right, and gives `MISS` for anything
else. The general path then does the work, or raises the error. Once a call on NumPy arrays is frequent, a
tier that has gates checks its arguments in native code.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from treadle.backends.base import Driver, GatedArgument
from treadle.backends.host import WORD, WORDS
from treadle.bounded import keep
from treadle.frontend import ParameterSpec
from treadle.frontend.interface import Interface
from treadle.frontend.signatures import INFERRED
from treadle.graph.routines import Routine
from treadle.lang.bundles import BundleType, fields_of
from treadle.lang.callables import Constant
from treadle.lang.types import F32_OVERFLOW, ArrayType, LaidOutArray, NumberType, ValueType
from treadle.runtime import queue, reports, settings
from treadle.runtime.arguments import Binding, Composite, items_of_bundle
from treadle.runtime.array_calls import ArrayCall
from treadle.runtime.executor import executable_of, inputs_used
from treadle.runtime.foreign import DEFAULT_STREAM, QUAD, ForeignStorage
from treadle.runtime.host_arrays import native
from treadle.runtime.launches import LoadedLaunch
from treadle.runtime.libraries import library_of
from treadle.runtime.residents import Resident
from treadle.runtime.scalars import Scalar, scalars_of
from treadle.runtime.settings import Settings
from treadle.runtime.textures import Texture
from treadle.runtime.translations import Instance
from treadle.symbolic import Guards

MISS: Any = object()

_ROW_MAJOR, _ALIGNED, _WRITEABLE = 0x1, 0x100, 0x400
"""NumPy's flags of an array."""
_MOST_GUARDED = 8
_FREQUENT = 32
"""After this many calls in a row with one key, a gate repays its making."""
_NUMBERS = (int, float, np.number)
_PLAIN = (bool, complex, np.bool_, np.number)
"""The class of such an argument decides its type."""


class _Hit(NamedTuple):
    """What a shortcut finds for its key. The generated code unpacks the fields in this order."""

    unchanged: Callable[[], bool]
    run: Callable[..., tuple[Any, ...]]
    driver: Driver
    launch: LoadedLaunch
    result: ValueType | None
    plan: ArrayCall | None


_Hits = tuple[dict[Hashable, _Hit], list[tuple[Callable[..., bool], _Hit]]]
"""Those for one set of shapes: by the other numbers, and with the tests of their guards."""
_NO_HITS: _Hits = {}, []


class Shortcut:
    """A call is looked up by its settings and shapes, and by the other numbers that its schedule depends on.

    If those numbers are new, the guards of the schedules for the same shapes are tried.
    """

    def __init__(self, source: _ShortcutSource) -> None:
        self.text, self.kinds = source.text(), source.kinds
        self._by_shapes: dict[Hashable, _Hits] = {}
        self._gated, self._streak, self._last = source.gated or [], 0, None
        scope: dict[str, Any] = {
            "armed": (None,) * 4,
            "note": self._note,
            **source.constants,
            "by_shapes": self._by_shapes,
            "NO_HITS": _NO_HITS,
            "current": settings.current,
            "MISS": MISS,
            "WORD": WORD,
            "WORDS": WORDS,
            "LOCK": queue.LOCK,
            "OPEN": reports.OPEN,
            "attended": queue.attended,
            "attend": queue.attend,
            "watch": queue.watch,
            "watched": queue.watched,
            "lent": queue.lent,
            "Unmarked": _Unmarked,
            "raise_marked": queue.raise_marked,
            "scalars_of": scalars_of,
            "UNFIT": (struct.error, OverflowError, TypeError),
        }
        self._scope = scope
        exec(compile(self.text, "<treadle shortcut>", "exec"), scope)
        self.call: Callable[..., Any] = scope["call"]
        self._keys: Callable[..., tuple[tuple[Any, ...], tuple[Any, ...]]] = scope["keys"]

    def _note(self, hit: Any, args: Sequence[Any], passed: Sequence[Any]) -> None:
        """Makes the gate for a hit that has become frequent, in place of any other."""
        self._streak, self._last = self._streak + 1 if hit is self._last else 0, hit
        if self._streak == _FREQUENT and (make := hit.launch.launch.gate):
            given = [each._replace(value=value) for each, value in zip(self._gated, args, strict=True)]
            self._scope["armed"] = settings.current(), hit, *make(given, passed)
        elif (armed := self._scope["armed"])[1] is hit:
            # Another `td.using` may make equal settings, and the gate knows them by their identity.
            self._scope["armed"] = settings.current(), *armed[1:]

    def has(self, args: Sequence[Any], hit: _Hit) -> bool:
        try:
            shapes, others = self._keys(*args)
        except TypeError:
            return False
        known = self._by_shapes.get(shapes, _NO_HITS)[0].get(others)
        return known is not None and known[:-1] == hit[:-1]

    def add(self, args: Sequence[Any], hit: _Hit, holds: Callable[..., bool] | None) -> None:
        shapes, others = self._keys(*args)
        exact, guarded = self._by_shapes.get(shapes) or keep(self._by_shapes, shapes, ({}, []))
        keep(exact, others, hit)
        if holds:
            earlier = [each for each in guarded if each[0] is not holds]
            guarded[:] = [(holds, hit), *earlier[: _MOST_GUARDED - 1]]


class Shortcuts(dict[tuple[type, ...], Shortcut]):
    """A function's shortcuts, by the classes of their arguments."""

    def __init__(self) -> None:
        self.latest: Callable[..., Any] = lambda *args: MISS
        """The call of the last one that was looked up. It misses if its arguments are of other classes."""

    def other(self, args: Sequence[Any]) -> Any:
        """Tries the one for these arguments, after `latest` has missed."""
        shortcut = self.get(tuple(map(type, args)))
        if shortcut is None or shortcut.call is self.latest:
            return MISS
        self.latest = shortcut.call
        return shortcut.call(*args)


class _Unmarked:
    """Takes the place of a host array's storage, which the fast path does without."""

    mark = None


@functools.lru_cache(maxsize=1024)
def _test_of(guards: Guards, count: int) -> Callable[..., bool]:
    names = [f"n{at}" for at in range(count)]
    test: Callable[..., bool] = eval(f"lambda {', '.join(names)}: {guards.python(names)}", {})
    return test


def add_shortcut(
    shortcuts: Shortcuts,
    binding: Binding,
    instance: Instance,
    settings: Settings,
    plan: ArrayCall | None = None,
) -> None:
    """Lets calls like one that has just run take the fast path, if they need nothing moved."""
    routine, operands = instance.routine, plan.operands(binding) if plan else binding
    operands.arrays += plan.new_arrays() if plan else ()
    borrowed = [each for each in binding.arrays if isinstance(each, ForeignStorage)]
    if not all(x.nbytes and x.exposed.flags.c_contiguous and None not in x.libraries for x in borrowed):
        return
    executable, args = executable_of(routine), [value for _, value in binding.pairs]
    placement = executable.placer.place(operands, settings)
    choice = executable.choose(operands.numbers, placement.settings, operands.arrays)
    if not choice or choice.runner.schedule.temporaries:
        return
    runner, on_host = choice.runner, [each for each in binding.arrays if isinstance(each, np.ndarray)]
    if (on_host or not binding.is_queued) and not runner.driver.shares_host_memory:
        return
    if not all(each.flags.c_contiguous and native(each.dtype) == each.dtype for each in on_host):
        return
    (launch,) = runner.launches.values()
    hit = _Hit(
        instance.captures.quickly_unchanged, launch.launch.run, runner.driver, launch, instance.result, plan
    )
    classes, count = tuple(map(type, args)), len(operands.numbers)
    # A call also misses if an array has no memory on the tier yet, and then there is nothing new to learn.
    if classes in shortcuts and shortcuts[classes].has(args, hit):
        return
    parameters = [each.name for each, _ in binding.pairs]
    source = _ShortcutSource(
        routine, executable.relevant, parameters, binding.arrays, plan.interface if plan else None
    )
    for (parameter, value), concrete in zip(binding.pairs, binding.types, strict=True):
        if not source.take(parameter, concrete, value, binding.settled):
            return
    if classes not in shortcuts or (shortcuts[classes].text, shortcuts[classes].kinds) != (
        source.text(),
        source.kinds,
    ):
        shortcuts[classes] = Shortcut(source)
    is_guarded = source.loose and set(source.loose).isdisjoint(inputs_used(runner.schedule, count))
    # The key holds the shapes, so guards on those alone need no test.
    guards = (choice.guards & placement.guards).about(source.loose)
    shortcuts[classes].add(args, hit, _test_of(guards, count) if is_guarded else None)


def _flags_for(writes: bool, order: Sequence[int] = ()) -> int:
    return _ALIGNED | _ROW_MAJOR * (not order) | _WRITEABLE * writes


def _overlaps(name: str, writes: bool, others: Sequence[tuple[str, bool]]) -> list[str]:
    """Returns tests of whether a dense array overlaps one of the others, where either is written."""
    return [
        f"(p{name} < p{other} + {other}.nbytes and p{other} < p{name} + {name}.nbytes)"
        for other, is_written in others
        if writes or is_written
    ]


def _unpacker(cls: Any, classes: tuple[type, ...], attributes: Set[str]) -> Callable[[Any], Sequence[Any]]:
    """Returns a function that gives a bundle's items, or raises `TypeError` if it is of another kind."""
    fields = fields_of(cls) if cls and not issubclass(cls, tuple) else ()

    def items_of(value: Any) -> Sequence[Any]:
        items = [getattr(value, field) for field in fields] if fields else value
        if tuple(map(type, items)) != classes or getattr(value, "__dict__", {}).keys() != attributes:
            raise TypeError
        return items

    return items_of


class _ShortcutSource:
    """Writes a shortcut's Python. Arguments are numbered, so that none of the author's text gets in."""

    def __init__(
        self,
        routine: Routine,
        relevant: Collection[int],
        parameters: Sequence[str],
        arrays: Sequence[Any],
        interface: Interface | None,
    ) -> None:
        self._interface = interface
        self._places = {at: place for place, at in enumerate(interface.passed)} if interface else None
        """Where each of the arguments' numbers stands among the routine's, if that is somewhere else."""
        self._given: list[str] = []
        self._plain: list[GatedArgument] = []
        self._bound = arrays
        self._kinds: set[type] = set()
        self._routine = routine
        self._relevant = relevant
        self._parameters = parameters
        self._names: list[str] = []
        self._before: list[str] = []
        self._key = ["current()"]
        self._loose_keys: list[str] = []
        self.loose: list[int] = []
        """The positions of the numbers that the schedule depends on, and that are no extents."""
        self._arrays: list[str] = []
        self._guards: list[str] = []
        self._handles: list[str] = []
        self._numbers: list[str] = []
        self._marks: list[str] = []
        self._storages: list[tuple[str, bool]] = []
        self.host_arrays: list[tuple[str, bool]] = []
        self._borrowed: list[tuple[str, bool]] = []
        self.constants: dict[str, Any] = {}
        self.kinds: list[object] = []
        """The classes and types of the bundles' items, which the text does not show."""

    @property
    def is_queued(self) -> bool:
        return bool(self._marks or self._storages or self._borrowed)

    def take(self, parameter: ParameterSpec, concrete: Any, value: Any, settled: Mapping[str, Any]) -> bool:
        """Adds the lines for the next argument. Returns False if no fast path can take such a value."""
        self._names.append(name := f"a{len(self._names)}")
        self.constants[f"class_{name}"] = type(value)
        array, number = len(self._handles), len(self._numbers)
        if not self._take(name, parameter, concrete, value, settled):
            return False
        if type(value) is np.ndarray and self._handles[array:] and not getattr(concrete, "order", ()):
            writes = self._routine.writes[array]
            self._plain.append(GatedArgument(None, array, None, _flags_for(writes), writes))
        elif self._numbers[number:] == [name] and (place := self._free_place(number)) is not None:
            scalar = self._routine.param_types[place]
            if isinstance(value, (float, np.float32) if scalar.is_float else (int, np.integer)):
                self._plain.append(GatedArgument(None, len(self._routine.writes) + place, scalar))
        return True

    def _free_place(self, number: int) -> int | None:
        """Where an argument's number stands among the routine's, if nothing else is computed from it."""
        if self._interface is None or self._places is None:
            return number
        return None if number in self._interface.inputs else self._places.get(number)

    @property
    def gated(self) -> list[GatedArgument] | None:
        """The arguments, if they are only dense NumPy arrays and numbers on which no schedule depends."""
        is_plain = len(self._plain) == len(self._names) and not self._loose_keys
        if self._interface and (self._interface.arrays or self._interface.result):
            return None
        return self._plain if is_plain else None

    def _bundle(
        self, name: str, label: str, concrete: BundleType, value: Any, settled: Mapping[str, Any]
    ) -> bool:
        items = items_of_bundle(value)
        names = [f"{name}_{at}" for at in range(len(items))]
        self.constants[f"items_{name}"] = _unpacker(
            concrete.cls, tuple(map(type, items)), set(getattr(value, "__dict__", ()))
        )
        self.kinds += (concrete, *map(type, items))
        self._before.append(f"[{', '.join(names)}] = items_{name}({name})")
        for own, label_of_item, kind, item in zip(
            names, concrete.names(label), concrete.items, items, strict=True
        ):
            kind = settled.get(label_of_item, kind)
            if hasattr(kind, "shares") and not isinstance(kind, LaidOutArray):
                return False
            if not self._take(own, ParameterSpec(label_of_item, kind), kind, item, settled):
                return False
        return True

    def _take(
        self, name: str, parameter: ParameterSpec, concrete: Any, value: Any, settled: Mapping[str, Any]
    ) -> bool:
        if type(concrete) is BundleType:
            return self._bundle(name, parameter.name, concrete, value, settled)
        if isinstance(concrete, LaidOutArray) and (
            concrete.is_strided or concrete.shares or not concrete.ndim
        ):
            return False
        if isinstance(concrete, LaidOutArray):
            self._given.append(name)
            return type(value) is np.ndarray and self._array(name, concrete.ndim, np.ndarray, concrete.order)
        if isinstance(value, Composite) or hasattr(concrete, "shares"):
            return self._structured(name, concrete)
        if hasattr(value, "__treadle_scalar__"):
            return False
        if value is None or type(value) is str:
            self._key.append(name)
            return isinstance(concrete, Constant)
        if type(concrete) is ArrayType:
            self._given.append(name)
            return self._array(name, concrete.ndim, type(value))
        if type(value) is Texture:
            self._before.append(f"{name} = {name}._texels")
            return self._array(name, 2, Resident)
        if not isinstance(concrete, ValueType) or (isinstance(value, Scalar) and type(value) is not Scalar):
            return False
        positions = range(len(self._numbers), len(self._numbers) + concrete.count)
        places = positions if self._places is None else map(self._places.get, positions)
        relevant = [place for place in places if place is not None and place in self._relevant]
        is_input = bool(self._interface and not set(positions).isdisjoint(self._interface.inputs))
        if is_input and not isinstance(value, (int, float, np.integer, np.floating)):
            return False
        # The two zeros are equal, but are not the same number.
        self._key += [f"{name} or str({name})"] * is_input
        self.loose += [] if is_input else relevant
        if type(value) is Scalar:
            self._key += [f"{name}._type", f"{name}._driver"]
            self._loose_keys += [f"{name}._driver or {name}._numbers"] if relevant else []
            self._numbers.append(f"({name}._numbers[0].address if {name}._driver else {name}._numbers[0])")
            self._marks.append(f"{name}._mark")
            return concrete.count == 1 and value._type == concrete
        if type(concrete) is NumberType and concrete.itemsize > 1 and isinstance(value, _NUMBERS):
            self._numbers.append(name)
            # A driver's packing refuses an integer that does not fit, but may round a float to infinity.
            if concrete.dtype == np.float32 and isinstance(value, (int, float, np.longdouble)):
                self._guards.append(f"{F32_OVERFLOW!r} <= abs({name}) < 1e999")
        elif parameter.type is concrete or (parameter.type is INFERRED and isinstance(value, _PLAIN)):
            self.constants[f"flatten_{name}"] = concrete.flatten
            self._before.append(f"{name} = tuple(flatten_{name}({name}))")
            self._numbers += (f"{name}[{leaf}]" for leaf in range(concrete.count))
        else:
            return False
        if relevant and isinstance(value, np.number) and self._numbers[-1] == name:
            # NumPy's arithmetic would wrap in a guard.
            self._before.append(f"{name} = {name}.item()")
        self._loose_keys += [name] if relevant else []
        return True

    def _structured(self, name: str, concrete: Any) -> bool:
        """Takes a resource, counted array or count, which is elements or a maximum and perhaps a header."""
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

    def _array(self, name: str, ndim: int, kind: type, order: Sequence[int] = ()) -> bool:
        """`order` has the axes of a dense host array as they lie in memory, unless that is row-major."""
        writes = self._routine.writes[len(self._handles)]
        if kind is Resident:
            self._before += [f"c{name} = {name}._storage", f"s{name} = {name}._shape"]
            self._key += [f"{name}._key", f"c{name}.drawn_on"]
            self._guards += [
                f"driver not in c{name}.valid" + f" or len(c{name}.valid) > 1" * writes,
                *(f"c{name} is {storage}" for storage, is_written in self._storages if writes or is_written),
            ]
            self._handles.append(f"c{name}.valid[driver]")
            self._arrays.append(f"c{name}")
            self._storages.append((f"c{name}", writes))
        elif kind is np.ndarray:
            flags = _flags_for(writes, order)
            # This is `address_of`, inlined, which is safe since the class is known.
            self._before += [f"p{name} = WORDS[id({name}) // WORD]", f"s{name} = {name}.shape"]
            self._key += [f"{name}.dtype", f"s{name}", *[f"{name}.strides"] * bool(order)]
            self._guards.append(f"{name}.flags.num & {flags} != {flags}")
            self._guards += _overlaps(name, writes, self.host_arrays)
            self._handles.append(f"p{name}")
            self._arrays.append("Unmarked()")
            self.host_arrays.append((name, writes))
        elif isinstance(self._bound[len(self._handles)], ForeignStorage) and library_of(kind):
            self._other_librarys(name, kind, writes)
        else:
            return False
        self._numbers += (f"s{name}[{axis}]" for axis in order or range(ndim))
        return True

    def _other_librarys(self, name: str, kind: type, writes: bool) -> None:
        """Takes a dense array on the device, while its library works in the stream that the driver does."""
        library = library_of(kind)
        assert library
        self.constants |= {f"describe_{name}": library.describe, f"stream_{name}": library.stream}
        self._before.append(f"p{name}, s{name}, f{name} = describe_{name}({name})")
        self._key += [f"f{name}", f"s{name}", f"p{name} % {QUAD}"]
        if kind not in self._kinds:
            self._guards.append(f"stream_{name}(driver.dlpack_device[1]) > {DEFAULT_STREAM}")
        self._guards += _overlaps(name, writes, self._borrowed)
        size = f"{name}.itemsize"
        layout = f"(p{name}, {name}.nbytes // {size}, {size})"
        self._handles.append(f"(p{name} if not (p{name} | {name}.nbytes) % {QUAD} else {layout})")
        self._arrays.append("Unmarked()")
        self._borrowed.append((name, writes))
        self._kinds.add(kind)

    def text(self) -> str:
        def listed(items: Any) -> str:
            return "".join(f"{item}, " for item in items)

        waits = not self.is_queued or any(writes for _, writes in self.host_arrays)
        news = ["outcome[0]", "OPEN", *self._marks, *(f"{storage}.mark" for storage, _ in self._storages)]
        value = "scalars_of(result, outcome[1:], mark)" if self.is_queued else "result.build(outcome[1:])"
        # Any array but a Resident may be the memory that `td.share` has given out.
        exposed = [
            f"{storage}.exposed is not None"
            for storage, _ in self._storages
            if self.host_arrays or self._borrowed
        ]
        new = " or ".join(f"id({name}) not in lent" for name, _ in self._borrowed)
        lend = "; ".join(
            [*(f"lent[id({name})] = {name}" for name, _ in self._borrowed), "attended.add(driver)"]
            * bool(new)
        )
        before = "; ".join([*self._before, "pass"])
        handles, numbers, arrays, result = self._handles, self._numbers, self._arrays, f"result and {value}"
        own = ""
        if self._interface:
            numbers = [*(numbers[at] for at in self._interface.passed), "*hit.plan.derived"]
            own, handles, arrays = (
                "own, handles = plan.arrays_on(driver)",
                [*handles, "*handles"],
                [*arrays, "*own"],
            )
            operands = listed(["None"] * len(self._arrays))
            result = f"plan.results(outcome[1:], mark, ({listed(self._given)}), ({operands} *own,))"
        gate = note = ""
        if self.gated:
            note = f"note(hit, ({listed(self._names)}), ({listed(handles + numbers)}))"
            gate = f"""
        settings, hit, enter, last_outcome = armed
        if settings is current() and not (attended or OPEN) and hit[0]():
            if (is_sound := enter({listed(self._names)})) is not None:
                if not is_sound:
                    raise_marked(*hit.launch.account(last_outcome(), ({listed(self._arrays)}), [()]))
                return hit[4] and hit[4].build(last_outcome()[1:])"""
        return f"""
def keys({listed(self._names)}):
    {before}
    return ({listed(self._key)}), ({listed(self._loose_keys)})

def call({listed(self._names)}):
    if {" or ".join(f"type({name}) is not class_{name}" for name in self._names) or "False"}:
        return MISS
    with LOCK:{gate}
        if attended{f" and (watched or {new})" if new else ""}:
            attend()
        try:
            {before}
            exact, guarded = by_shapes.get(({listed(self._key)}), NO_HITS)
            hit = exact.get(({listed(self._loose_keys)}))
            if hit is None:
                for holds, hit in guarded:
                    if holds({listed(numbers)}):
                        break
                else:
                    return MISS
            unchanged, run, driver, launch, result, plan = hit
            if {" or ".join([*self._guards, *exposed, "not unchanged()"])}:
                return MISS
            {lend}
            {own}
            outcome = run({listed(handles + numbers)})
        except UNFIT:
            return MISS
        {note}
        mark = None
        if {" or ".join(news)}:
            mark, = launch.account(outcome, ({listed(arrays)}), [({listed(self._marks)})])
            {"raise_marked(mark)" if waits else "pass"}
            {"mark and watch(mark, driver)" if any(writes for _, writes in self._borrowed) else "pass"}
        return {result}
"""
