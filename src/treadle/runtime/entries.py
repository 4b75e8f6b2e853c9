"""`@td.compute`: a function that every invocation of a dispatch runs, with no race proof."""

from __future__ import annotations

import functools
import math
import operator
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

from treadle import frontend, ir
from treadle.bounded import keep
from treadle.errors import Declined
from treadle.graph.routines import Routine
from treadle.lang.types import scalar_type
from treadle.runtime.kernels import Kernel, Maths
from treadle.runtime.scalars import Scalar, as_snapshot, maximum, minimum
from treadle.runtime.settings import Settings, current
from treadle.runtime.shortcuts import MISS
from treadle.runtime.tiers import first_driver
from treadle.runtime.translations import Instance, translated
from treadle.target import Target

Size = tuple[int, int, int]

_GROUPS = (frontend.ParameterSpec("groups", scalar_type(ir.I32)),) * 3


class _Retargeting(frontend.Captures):
    """The captures of all of an entry's translations, of which there is one for each kind of device."""

    def __init__(self) -> None:
        self.arrays = []
        self._parts: list[frontend.Captures] = []
        self._programs: weakref.WeakSet[frontend.Captures] = weakref.WeakSet()

    def add(self, part: frontend.Captures) -> None:
        """Adds a translation's captures, also to the programs that were recorded before it was made."""
        self._parts.append(part)
        for together in self._programs:
            part.add_to(together)

    def add_to(self, together: frontend.Captures) -> None:
        self._programs.add(together)
        for part in self._parts:
            part.add_to(together)

    @functools.cached_property
    def quickly_unchanged(self) -> Callable[[], bool]:
        """More translations may come, so no test can be compiled for good."""
        return self.unchanged

    def unchanged(self) -> bool:
        return all(map(frontend.Captures.unchanged, self._parts))


class EntryRoutine(Routine):
    """An entry as it is translated for one target. Its last three parameters are the workgroup counts."""

    kind = "entry"
    retarget: Callable[[Target], Routine] | None = None
    """Translates it for another target. An operation's passes need none, being made for their device."""

    def for_target(self, target: Target | None) -> Routine:
        other = self.retarget(target) if target and self.retarget else self
        if any(map(operator.gt, other.writes, self.writes)):
            raise Declined("which arrays it writes depends on the device; write the same ones on every path")
        return other


def entry_for(
    target: Target, function: Callable[..., Any], types: tuple[Any, ...], size: Size, fast: bool = False
) -> Instance:
    """Translates a function as an entry for one device. The workgroup counts are not among the `types`."""

    def translate() -> frontend.Translation:
        from treadle.compiler.analysis.uniformity import require_uniform
        from treadle.compiler.passes.unroll import unroll

        made = frontend.translate_entry(function, types, size, target, fast)
        unrolled = unroll(made.function)
        for statement in unrolled.body:
            if isinstance(statement, ir.Workgroups):
                require_uniform(statement)
        return made._replace(function=unrolled)

    return translated(function, types, ("entry", fast, size, target), translate, EntryRoutine)


def _first_target(settings: Settings) -> Target:
    driver = first_driver(settings, entries=True)
    return (driver and driver.entry_target(settings.limits)) or Target()


class Entry(Kernel):
    """A function that runs in explicit workgroups, as `@td.compute` makes it.

    Run it with `dispatch`, since calling it is a `TypeError`. Its `explain` and `source` may be given the
    arguments of `dispatch`.
    """

    _kind = "entry"

    def __init__(
        self, function: Callable[..., Any], size: Size, math: Maths, scope: Mapping[str, Any]
    ) -> None:
        super().__init__(function, math, scope)
        self.workgroup_size = size
        """The size of a workgroup along x, y and z, as a tuple of three integers."""
        self._most_groups = ir.I32.highest // (size[0] * size[1] * size[2])

    def _made_from(self) -> tuple[Any, ...]:
        function, math = super()._made_from()
        return function, self.workgroup_size, math

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(
            f"{self._subject} needs workgroups; run it as `{self.py_func.__name__}.dispatch(groups, ...)`"
        )

    def dispatch(self, groups: Any, /, *args: Any, **kwargs: Any) -> None:
        """Runs the entry in `groups` workgroups. The other arguments go to the function.

        `groups` is an integer, an integer Scalar, a `td.Count`, or a tuple of up to three of those. If every
        array that the entry writes is resident, the call only queues the work.
        """
        if kwargs or len(args) != self._arity:
            args = self._in_order(args, kwargs)
        if type(groups) is int and 0 <= groups <= self._most_groups:
            args += (groups, 1, 1)
        else:
            args += self._counts(groups)
        if self._shortcuts.latest(*args) is MISS and self._shortcuts.other(args) is MISS:
            self._call_generally(args)

    def _counts(self, groups: Any) -> tuple[Any, ...]:
        given = tuple(groups) if isinstance(groups, (tuple, list)) else (groups,)
        if not 1 <= len(given) <= 3:
            raise ValueError(f"{self._subject}: `groups` takes one to three counts, not {len(given)}")
        counts = (*[each if type(each) is int else self._count(each) for each in given], 1, 1)[:3]
        self._require_fit(counts)
        return counts

    def _count(self, given: Any) -> Any:
        count = as_snapshot(given)
        if isinstance(count, Scalar) and count.dtype.kind in "iu" and not count.shape:
            if count.dtype.itemsize == 8:
                # Wrapping could bring a count that is out of range back into it.
                count = minimum(maximum(count, -(count.dtype.kind == "i")), 1 << 31)
            return count.astype(int)
        try:
            return operator.index(count)
        except TypeError:
            raise TypeError(
                f"{self._subject}: the first argument of dispatch() is the number of workgroups, an integer "
                f"or a tuple of up to three, not a {type(given).__name__}"
            ) from None

    def _require_fit(self, counts: Sequence[Any]) -> None:
        known = [count for count in counts if isinstance(count, int)]
        if min(known, default=0) < 0:
            raise ValueError(f"{self._subject}: a count of workgroups cannot be negative, as {min(known)} is")
        invocations = math.prod(max(count, 1) for count in (*known, *self.workgroup_size))
        if invocations > ir.I32.highest:
            raise ValueError(
                f"{self._subject}: this dispatch has {invocations:,} invocations, and the most is "
                f"{ir.I32.highest:,}; give each invocation more of the work"
            )

    @functools.cached_property
    def _parameters(self) -> tuple[frontend.ParameterSpec, ...]:
        return frontend.signature(self.py_func).parameters + _GROUPS

    def _instance(self, types: tuple[Any, ...]) -> Instance:
        key = (types, _first_target(current()))
        found = self._instances.get(key)
        if found is None or not found.captures.unchanged():
            found = keep(self._instances, key, self._new_instance(*key), 256)
        return found

    def _translation(self, types: tuple[Any, ...], numbers: Sequence[Any] | None) -> Instance:
        """An entry has no arrays of its own, so it relies on none of the numbers."""
        return self._instance(types)

    def _new_instance(self, types: tuple[Any, ...], first: Target) -> Instance:
        captures = _Retargeting()

        @functools.cache
        def retarget(target: Target) -> Routine:
            routine, _, read, _ = entry_for(target, self.py_func, types[:-3], self.workgroup_size, self._fast)
            assert isinstance(routine, EntryRoutine)
            routine.retarget = retarget
            captures.add(read)
            return routine

        return Instance(retarget(first), None, captures)

    def _example(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Routine, list[Any] | None, Any]:
        if args:
            instance, binding = self._bind(self._in_order(args[1:], kwargs) + self._counts(args[0]))
            return instance.routine, binding.numbers, binding
        return super()._example(args, kwargs)


def _size_of(given: int | Sequence[int]) -> Size:
    extents = tuple(given) if isinstance(given, (tuple, list)) else (given,)
    try:
        x, y, z, *_ = (*map(operator.index, extents), 1, 1, 1)
    except TypeError:
        raise TypeError(f"workgroup_size must be an integer or a tuple of integers, not {given!r}") from None
    if not 1 <= len(extents) <= 3 or min(x, y, z) < 1 or x * y * z > ir.I32.highest:
        raise ValueError(f"workgroup_size must be one to three positive integers, such as 64, not {given!r}")
    return x, y, z


@overload
def compute(
    function: Callable[..., Any], /, *, workgroup_size: int | Sequence[int] = 64, math: Maths = "exact"
) -> Entry: ...
@overload
def compute(
    *, workgroup_size: int | Sequence[int] = 64, math: Maths = "exact"
) -> Callable[[Callable[..., Any]], Entry]: ...
def compute(
    function: Callable[..., Any] | None = None,
    /,
    *,
    workgroup_size: int | Sequence[int] = 64,
    math: Maths = "exact",
) -> Any:
    """Makes a `td.Entry`: a function that every invocation of a dispatch runs, as in CUDA or WGSL.

        @td.compute(workgroup_size=64)
        def double(x: td.Array[td.f32]) -> None:
            i = td.global_id().x
            if i < len(x):
                x[i] *= 2.0

    `double.dispatch(16, x)` then runs 16 workgroups. `workgroup_size` is an integer or a tuple of up to
    three, and `math` is as for `td.kernel`.

    An entry may use shared memory, barriers, subgroup operations, atomics and textures. Its indices are
    checked, but Treadle does not look for races in it.
    """
    size = _size_of(workgroup_size)
    if function is None:
        return lambda function: Entry(function, size, math, sys._getframe(1).f_locals)
    return Entry(function, size, math, sys._getframe(1).f_locals)
