"""What a rewritten program calls in place of its control flow. On host values all is as in Python."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Literal

from treadle.errors import CompileError
from treadle.graph.nodes import Branch, Carry, Node
from treadle.recording import constructs
from treadle.recording.carrying import UNBOUND, Carrier, converted, is_number, settled, typing_of
from treadle.recording.constructs import Locals, truth
from treadle.recording.loops import BoundedLoop
from treadle.recording.recorders import recorder_now
from treadle.recording.rewriting import Site
from treadle.runtime.scalars import Loose, Scalar, as_snapshot, maximum, minimum, where


class Frame(Locals):
    """One call of a rewritten function."""

    def branch(self, condition: Any, site: Site) -> Any:
        condition = as_snapshot(condition)
        if not isinstance(condition, Scalar):
            return constructs.HostBranch(bool(condition))
        if recorder := recorder_now():
            return constructs.RecordedBranch(self, site, recorder, condition)
        return constructs.EagerBranch(self, site, bool(condition))

    def iterate(self, iterable: Any, site: Site) -> Any:
        if not isinstance(iterable, BoundedLoop):
            return contextlib.nullcontext(iterable)
        if site.has_else:
            raise CompileError(
                "a loop over td.loop cannot have an `else`", site.span, "Carry a flag instead."
            )
        if recorder := recorder_now():
            return constructs.RecordedLoop(self, site, recorder, iterable)
        return constructs.eager_loop(self, site, iterable)

    def jump(self, kind: Literal["break", "continue"], site: Site, loop: Site) -> bool:
        """Whether Python should really jump. If not, it goes on to the end of the iteration."""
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

    def leave(self, kind: str, site: Site) -> None:
        if self.open:
            raise CompileError(
                f"`{kind}` cannot be recorded inside a device loop or branch",
                site.span,
                "Assign the outcome to a name, use `break` to leave a loop, and return after it.",
            )


def repeats(condition: Any, site: Site) -> bool:
    condition, recorder = as_snapshot(condition), recorder_now()
    if recorder and isinstance(condition, Scalar) and recorder.pin(recorder.numbers_of(condition)) is None:
        raise CompileError(
            "a `while` on a device value has no bound, so it cannot be recorded",
            site.span,
            "Write `for _ in td.loop(lambda: condition, max_iterations=n)`.",
        )
    return bool(truth(condition))


def negate(value: Any) -> Any:
    value = as_snapshot(value)
    return ~truth(value) if isinstance(value, Scalar) else not value


def short_circuit(is_or: bool, left: Any, right: Callable[[], Any], site: Site) -> Any:
    left = as_snapshot(left)
    if not isinstance(left, Scalar):
        return left if bool(left) is is_or else right()
    other = (lambda: truth(right())) if left.dtype.kind == "b" else right
    return choose(left, lambda: left, other, site) if is_or else choose(left, other, lambda: left, site)


def choose(condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any], site: Site) -> Any:
    condition, recorder = as_snapshot(condition), recorder_now()
    if not isinstance(condition, Scalar):
        return then() if condition else otherwise()
    if not recorder:
        return settled(UNBOUND, then() if condition else otherwise(), constructs.hint_for(site, ""))
    blocks: tuple[list[Node], list[Node]] = ([], [])
    values = []
    for block, arm in zip(blocks, (then, otherwise), strict=True):
        with recorder.into(block, 1):
            values.append(arm())
    if not any(blocks) and all(map(is_number, values)):
        typing = typing_of(UNBOUND, values)
        first, second = (converted(value, typing) for value in values)
        if first is not None and second is not None:
            constructs.note_hint(site, "", [typing])
            chosen = where(condition, first, second)
            return Loose(chosen) if typing.is_loose else chosen
    carrier = Carrier(recorder, "this expression", site, [UNBOUND, *values], all_known=True)
    constructs.note_hint(site, "", carrier.typings)
    for block, value in zip(blocks, values, strict=True):
        with recorder.into(block):
            carrier.take(value, carry := Carry())
        block.append(carry)
    recorder.block.append(Branch(site.text, constructs.condition_of(recorder, condition), *blocks))
    return carrier.value


def extreme(function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """Python's `min` and `max` would wait to compare Scalars."""
    if function in (min, max) and len(args) > 1 and not options:
        args = tuple(map(as_snapshot, args))
        if any(isinstance(each, Scalar) for each in args):
            return functools.reduce(minimum if function is min else maximum, args)
    return function(*args, **options)
