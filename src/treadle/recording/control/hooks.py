"""What a rewritten program calls in place of control flow. On host values it all acts as in Python."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable
from types import GeneratorType
from typing import Any, Literal

import numpy as np

from treadle.errors import CompileError
from treadle.graph.nodes import Branch, Carry, Node
from treadle.lang.types import resolve_value
from treadle.recording.control import constructs
from treadle.recording.control.carried_types import note_types, recorded_types
from treadle.recording.control.carrying import UNBOUND, Carrier, converted, is_number, settled, typing_of
from treadle.recording.control.constructs import Locals, Piece, record_assertion, truth
from treadle.recording.control.loops import BoundedLoop
from treadle.recording.control.rewriting import ControlSite
from treadle.recording.recorders import recorder_now
from treadle.recording.structures import leaves_of
from treadle.runtime.residents import Resident, raw_storage
from treadle.runtime.scalars import Scalar, as_snapshot, maximum, minimum, retyped, seen_as, where


class ProgramFrame(Locals):
    """One call of a rewritten function."""

    def branch(self, condition: Any, site: ControlSite) -> Any:
        condition = as_snapshot(condition)
        if not isinstance(condition, Scalar):
            return constructs.HostBranch(bool(condition))
        recorder, settle = recorder_now(), functools.partial(self.settle, site, self.values(site))
        if not recorder:
            return constructs.HostBranch(bool(condition), settle)
        # The device cannot leave a program early, but the host can decide what follows from the arguments.
        if site.leaves and not self.open and (known := recorder.pin(recorder.numbers_of(truth(condition)))):
            return constructs.HostBranch(bool(known[0]), settle)
        return constructs.RecordedBranch(self, site, recorder, condition)

    def iterate(self, iterable: Any, site: ControlSite) -> Any:
        if not isinstance(iterable, BoundedLoop):
            return contextlib.nullcontext(iterable)
        if site.has_else:
            raise CompileError(
                "a loop over td.loop cannot have an `else`", site.span, "Carry a flag instead."
            )
        if recorder := recorder_now():
            return constructs.RecordedLoop(self, site, recorder, iterable)
        return constructs.eager_loop(self, site, iterable)

    def jump(self, kind: Literal["break", "continue"], site: ControlSite, loop: ControlSite) -> bool:
        """Records a `break` or `continue`. Gives True if the loop is the host's, so that Python must jump."""
        inside = [each for each in self.open if each.site.number >= loop.number]
        if not inside:
            return True
        if not (inside[0].site is loop and isinstance(inside[0], constructs.RecordedLoop)):
            raise CompileError(
                f"this `{kind}` depends on a device value, but its loop runs on the host while recording",
                site.span,
                "Write the loop as `for i in td.loop(max_iterations=n)`.",
            )
        inside[0].jump(kind, is_direct=len(inside) == 1)
        return False

    def leave(self, kind: str, site: ControlSite) -> None:
        """Is called before a `return` or `raise`, which a device loop or branch cannot hold."""
        if self.open:
            raise CompileError(
                f"`{kind}` cannot be recorded inside a device loop or branch",
                site.span,
                "Assign the outcome to a name, use `break` to leave a loop, and return after it.",
            )


def repeats(condition: Any, site: ControlSite) -> bool:
    """Evaluates the condition of a `while`, which the host must be able to decide."""
    condition, recorder = as_snapshot(condition), recorder_now()
    if recorder and isinstance(condition, Scalar) and recorder.pin(recorder.numbers_of(condition)) is None:
        recorder.fail(
            CompileError(
                "a `while` on a device value has no bound, so it cannot be recorded",
                site.span,
                "Write `for _ in td.loop(lambda: condition, max_iterations=n)`.",
            )
        )
    return bool(truth(condition))


def asserted(condition: Any, site: ControlSite, message: Callable[[], Iterable[Piece]]) -> Any:
    """Gives what Python's `assert` must still test. A Scalar is tested on the device, at each replay."""
    condition, recorder = as_snapshot(condition), recorder_now()
    if not (recorder and isinstance(condition, Scalar)):
        return condition
    record_assertion(recorder.functions[-1].__name__, truth(condition), message(), site.span)
    return True


def contains(item: Any, container: Any) -> Any:
    """Evaluates `item in container` on the device, where Python's would wait for each comparison."""
    if type(container) in (tuple, list, set, frozenset) and container:
        item = as_snapshot(item)
        if isinstance(item, Scalar) and all(map(is_number, container)):
            return functools.reduce(operator.or_, (item == each for each in container))
    return item in container


def identical(first: Any, second: Any, site: ControlSite) -> bool:
    recorder = recorder_now()
    if recorder and first is not second and type(first) is type(second):
        arrays = (leaf for leaf in leaves_of((first, second)) if isinstance(leaf, Resident))
        if any(raw_storage(array) in recorder.carried for array in arrays):
            recorder.fail(
                CompileError(
                    "which array a carried name holds is decided on the device, so `is` cannot tell",
                    site.span,
                    "Leave the test out: `x.write(u)` does nothing where `u` is `x`. Or carry a flag.",
                )
            )
    return first is second


def negate(value: Any) -> Any:
    value = as_snapshot(value)
    return ~truth(value) if isinstance(value, Scalar) else not value


def short_circuit(is_or: bool, left: Any, right: Callable[[], Any], site: ControlSite) -> Any:
    left = as_snapshot(left)
    if not isinstance(left, Scalar):
        return left if bool(left) is is_or else right()
    other = (lambda: truth(right())) if left.dtype.kind == "b" else right
    return choose(left, lambda: left, other, site) if is_or else choose(left, other, lambda: left, site)


def choose(condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any], site: ControlSite) -> Any:
    """Evaluates `a if condition else b`. A condition on the device is recorded as a `where` or a branch."""
    condition, recorder = as_snapshot(condition), recorder_now()
    if not isinstance(condition, Scalar):
        return then() if condition else otherwise()
    if not recorder:
        return settled(UNBOUND, then() if condition else otherwise(), recorded_types(site, ""))
    blocks: tuple[list[Node], list[Node]] = ([], [])
    values = []
    region = recorder.observer.region({"this expression": (then, otherwise)}, {})
    recorder.observer.builders.append(region)
    try:
        for block, arm in zip(blocks, (then, otherwise), strict=True):
            with recorder.into(block, 1):
                values.append(as_snapshot(value) if is_number(value := arm()) else value)
    finally:
        recorder.observer.builders.remove(region)
    constructs.require_unchanged(recorder, region, site)
    if not any(blocks) and all(map(is_number, values)):
        typing = typing_of(UNBOUND, values)
        first, second = (converted(value, typing) for value in values)
        if first is not None and second is not None:
            note_types(site, "", [typing])
            return where(condition, first, second)
    carrier = Carrier(recorder, "this expression", site, [UNBOUND, *values], all_known=True)
    note_types(site, "", carrier.typings)
    for block, value in zip(blocks, values, strict=True):
        with recorder.into(block):
            carrier.take(value, carry := Carry())
        block.append(carry)
    recorder.block.append(Branch(site.text, constructs.condition_of(recorder, condition), *blocks))
    return carrier.value


def extreme(function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """Calls `min` or `max`, on the device if there are Scalars, which Python's would wait to compare."""
    if function in (min, max) and args and not options:
        if len(args) == 1 and not isinstance(args[0], (list, tuple, GeneratorType)):
            return function(*args)
        values = [as_snapshot(each) for each in (args if len(args) > 1 else args[0])]
        if any(isinstance(each, Scalar) for each in values):
            return functools.reduce(minimum if function is min else maximum, values)
        return function(values)
    return function(*args, **options)


def cast(function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """Calls a NumPy type such as `td.f32`, on the device for a Scalar, which NumPy would wait to read."""
    if isinstance(function, type) and issubclass(function, np.number) and len(args) == 1 and not options:
        value = as_snapshot(args[0])
        if isinstance(value, Scalar):
            made = retyped(value, resolve_value(function))
            return seen_as(made)
    return function(*args, **options)
