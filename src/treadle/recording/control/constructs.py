"""A program's loops and branches on device values, as they are recorded and as they run eagerly."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, Literal

from treadle import ir
from treadle.errors import CompileError, Span
from treadle.frontend.source import cells_of
from treadle.graph.nodes import Branch, Carry, Held, Jump, LoopNode, Node, as_value
from treadle.graph.routines import Routine
from treadle.lang.types import scalar_type
from treadle.recording.control.carried_types import note_types, recorded_types
from treadle.recording.control.carrying import UNBOUND, Carrier, as_it_is_now, settled
from treadle.recording.control.loops import BoundedLoop
from treadle.recording.control.rewriting import ControlSite
from treadle.recording.guards.observer import RegionGuards
from treadle.recording.recorders import ProgramRecorder
from treadle.recording.structures import leaves_of
from treadle.runtime.residents import Resident, raw_storage
from treadle.runtime.scalars import Scalar, WeakScalar, apply, as_snapshot, value_type
from treadle.runtime.storage import Storage


def truth(value: Any) -> Any:
    value = as_snapshot(value)
    if isinstance(value, Scalar) and value.shape:
        raise TypeError(f"a Scalar of {value_type(value)} is neither true nor false; test one component")
    return value.astype(bool) if isinstance(value, Scalar) else bool(value)


def condition_of(recorder: ProgramRecorder, value: Any) -> ir.Value:
    value = truth(value)
    return as_value(recorder.numbers_of(value)[0] if isinstance(value, Scalar) else value, ir.BOOL)


def require_unchanged(recorder: ProgramRecorder, region: RegionGuards, site: ControlSite) -> None:
    """Fails the recording if the Python of a device loop or branch has changed a host object."""
    if changed := recorder.observer.change_in(region):
        recorder.fail(
            CompileError(
                f"a host object, `{changed.name}`, is changed inside this device loop or branch, whose "
                "Python runs only once",
                site.span,
                "Change it outside, or keep the value in a local number or in a Resident.",
            )
        )


Piece = tuple[Any, int, str]
"""A part of an f-string: its value, its conversion as `ast` numbers them, and its format."""
_CONVERSIONS = {ord("s"): str, ord("r"): repr, ord("a"): ascii}


def record_assertion(program: str, holds: Scalar, pieces: Iterable[Piece], span: Span) -> None:
    """Records an `assert` on a device value, with the Scalars that its message shows."""
    text, fields, shown = "", [], []
    for given, conversion, spec in pieces:
        value, convert = as_snapshot(given), _CONVERSIONS.get(conversion)
        if not isinstance(value, Scalar):
            text += format(convert(value) if convert else value, spec)
            continue
        fields.append(ir.Field(len(text), value_type(value).leaves[0][1].loaded, spec, bool(convert)))
        shown.append(value)
        if value.shape or len(fields) > ir.MOST_FIELDS:
            problem = f"a program's message can show only single numbers, and {ir.MOST_FIELDS} at most"
            raise CompileError(problem, span, "Show the components that matter, as in `{v[0]}`.")
        try:
            fields[-1].validate()
        except ValueError as error:
            raise CompileError(
                f"this value cannot be formatted: {error}", span, "Correct its format."
            ) from None
    condition, values = ir.Param("holds", ir.BOOL), tuple(ir.Param("shown", field.type) for field in fields)
    check = ir.Check(condition, ir.Site(0, AssertionError, text, span, fields=tuple(fields)), values)
    function = ir.Function(program, (), (condition, *values), [check], (condition,))
    apply(Routine.of(function, is_scalar=True), scalar_type(ir.BOOL), [holds, *shown])


class Locals:
    """Reads and rebinds a running function's locals, through the cells of a lambda that names them all."""

    def __init__(self, naming: Callable[[], Any]) -> None:
        self.cells = cells_of(naming)
        self.open: list[_Recorded] = []
        """The device loops and branches that are being recorded."""

    def get(self, name: str) -> Any:
        try:
            return self.cells[name].cell_contents
        except ValueError:
            return UNBOUND

    def values(self, site: ControlSite) -> dict[str, Any]:
        return {name: self.get(name) for name in site.assigned}

    def update(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            self.cells[name].cell_contents = value
            if value is UNBOUND:
                del self.cells[name].cell_contents

    def settle(self, site: ControlSite, first: dict[str, Any]) -> None:
        """Converts the names that a construct assigns to the types that a recording would give them."""
        for name, value in self.values(site).items():
            if value is not UNBOUND:
                self.update(
                    {name: settled(first[name], as_it_is_now(first[name], value), recorded_types(site, name))}
                )


class HostBranch(contextlib.nullcontext[None]):
    """An `if` whose condition the host knows, so that only one arm runs. `then` is called after it."""

    def __init__(self, holds: bool, then: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self._holds, self._then, self._is_last = holds, then, False

    def takes(self, arm: bool) -> bool:
        self._is_last = not arm
        return arm is self._holds

    def __exit__(self, *error: Any) -> None:
        if self._is_last:
            self._then()


@contextlib.contextmanager
def eager_loop(frame: Locals, site: ControlSite, loop: BoundedLoop) -> Iterator[Iterator[Scalar]]:
    first = frame.values(site) | dict.fromkeys(site.targets.intersection(site.assigned), UNBOUND)

    def iterations() -> Iterator[Scalar]:
        frame.settle(site, first)
        for iteration in loop:
            yield WeakScalar(iteration)
            frame.settle(site, first)

    yield iterations()
    frame.settle(site, first)


class _Jumped(BaseException):
    """Ends the recording of a branch's arm."""


_Exit = tuple[list[Node], Carry, dict[str, Any]]
"""A path out of a loop or branch: its block, the node that carries the names out, and their values."""


class _Recorded:
    def __init__(self, frame: Locals, site: ControlSite, recorder: ProgramRecorder) -> None:
        self.site = site
        self._frame = frame
        self._recorder = recorder
        self._before = frame.values(site)
        self._outer = recorder.block
        self._exits: list[_Exit] = []
        carried = map(frame.cells.__getitem__, site.assigned)
        self._region = recorder.observer.region(self._before, frame.cells, carried)

    def _open(self, block: list[Node]) -> None:
        self._frame.open.append(self)
        self._recorder.observer.builders.append(self._region)
        self._recorder.block = block
        self._recorder.depth += 1

    def _close(self, error: BaseException | None) -> None:
        self._frame.open.pop()
        self._recorder.observer.builders.remove(self._region)
        self._recorder.block = self._outer
        self._recorder.depth -= 1
        if error and not isinstance(error, _Jumped):
            self._recorder.failure = self._recorder.failure or error
        else:
            require_unchanged(self._recorder, self._region, self.site)

    def _note_exit(self) -> None:
        now = self._frame.values(self.site).items()
        values = {name: as_it_is_now(self._before[name], value) for name, value in now}
        self._recorder.block.append(carry := Carry())
        self._exits.append((self._recorder.block, carry, values))

    def _merged(self, name: str, first: Any, moving: Collection[Storage] = ()) -> Any:
        """Gives a name's value after the construct. A new name stays unbound unless all paths agree on it.

        The `moving` storages stand for other arrays once the paths have left.
        """
        values = [first, *(values[name] for _, _, values in self._exits)]
        if any(value is UNBOUND for value in values[1:]):
            return UNBOUND
        sizes = [(len(carry.numbers), len(carry.arrays)) for _, carry, _ in self._exits]
        try:
            carrier = Carrier(self._recorder, f"`{name}`", self.site, values, all_known=True, moving=moving)
            for block, carry, at_exit in self._exits:
                with self._recorder.into(block):
                    carrier.take(at_exit[name], carry)
        except CompileError:
            if first is not UNBOUND:
                raise
            for (_, carry, _), (numbers, arrays) in zip(self._exits, sizes, strict=True):
                del carry.numbers[numbers:], carry.arrays[arrays:]
            return UNBOUND
        note_types(self.site, name, carrier.typings)
        return carrier.value


class RecordedBranch(_Recorded):
    """An `if` on a device value. The rewritten code enters it once for each arm, and both are recorded."""

    def __init__(
        self, frame: Locals, site: ControlSite, recorder: ProgramRecorder, condition: Scalar
    ) -> None:
        self._node = Branch(site.text, condition_of(recorder, condition), [], [])
        super().__init__(frame, site, recorder)
        self._arms = list(self._node.blocks())
        recorder.block.append(self._node)

    def takes(self, arm: bool) -> bool:
        return True

    def __enter__(self) -> None:
        self._frame.update(self._before)
        self._open(self._arms.pop(0))

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        if not error:
            self._note_exit()
        self._close(error)
        if error and not isinstance(error, _Jumped):
            return False
        if not self._arms:
            if not self._exits:
                raise _Jumped
            firsts = self._before | dict.fromkeys(self.site.targets.intersection(self._before), UNBOUND)
            self._frame.update({name: self._merged(name, first) for name, first in firsts.items()})
        return True


def _keeps_index(site: ControlSite, name: str, before: Any) -> bool:
    """Whether the name is the loop's index, and must keep its earlier value if no iteration runs."""
    return name == site.index and (
        type(before) is int or (isinstance(before, Scalar) and value_type(before) == scalar_type(ir.I32))
    )


class RecordedLoop(_Recorded):
    """A `td.loop`. Its body is recorded once, or again if a carried name turns out to have another type."""

    def __init__(
        self, frame: Locals, site: ControlSite, recorder: ProgramRecorder, loop: BoundedLoop
    ) -> None:
        super().__init__(frame, site, recorder)
        self._loop = loop
        self._carried = {
            name: as_it_is_now(value, value)
            for name, value in self._before.items()
            if value is not UNBOUND and (name not in site.targets or _keeps_index(site, name, value))
        }
        self._stored: dict[str, list[Any]] = {name: [] for name in self._carried}
        self._has_jumped = False

    def __enter__(self) -> Iterator[Scalar]:
        self._open([])
        return self._passes()

    def _carriers(self) -> dict[str, Carrier]:
        return {
            name: Carrier(
                self._recorder, f"`{name}`", self.site, [value, *self._stored[name]], all_known=False
            )
            for name, value in self._carried.items()
        }

    def _passes(self) -> Iterator[Scalar]:
        while True:
            self._begin()
            yield WeakScalar(self._recorder.scalar_of(scalar_type(ir.I32), [self._node.counter]))
            if not self._has_jumped:
                self._note_exit()
            if not self._retype():
                return
            require_unchanged(self._recorder, self._region, self.site)

    def _begin(self) -> None:
        loop, recorder = self._loop, self._recorder
        test, counter = self.site.text if loop.predicate else "True", Held("iteration", ir.I32)
        self._node = node = LoopNode(
            loop.name, test, loop.most, loop.fewest, loop.lowering, counter, checkpoint=loop.checkpoint
        )
        self._heads, self._exits, self._has_jumped = self._carriers(), [], False
        self._frame.update(
            dict.fromkeys(self._before, UNBOUND) | {name: each.value for name, each in self._heads.items()}
        )
        if loop.predicate:
            with recorder.into(node.test):
                node.condition = condition_of(recorder, loop.predicate())
        recorder.block = node.body

    def _retype(self) -> bool:
        for name, stored in self._stored.items():
            stored += (values[name] for _, _, values in self._exits)
        self._final = self._carriers()
        types = (
            [([typing and typing.type for typing in each.typings], each.joined) for each in carriers.values()]
            for carriers in (self._heads, self._final)
        )
        is_misled = any(head.is_misled(self._final[name].typings) for name, head in self._heads.items())
        return is_misled or next(types) != next(types)

    def jump(self, kind: Literal["break", "continue"], *, is_direct: bool) -> None:
        self._note_exit()
        self._recorder.block.append(Jump(kind))
        self._has_jumped = is_direct
        if not is_direct:
            raise _Jumped

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        if isinstance(error, _Jumped) and self._retype():
            error = CompileError(
                "every path through this loop jumps, so the types of the names that it carries "
                "cannot be found",
                self.site.span,
                "Give each its type before the loop, as in `total = td.scalar(0, f32)`.",
            )
            self._close(error)
            raise error
        self._close(error)
        if error and not isinstance(error, _Jumped):
            return False
        self._finish()
        return True

    def _finish(self) -> None:
        loop, entry, after = self._loop, Carry(), {}
        for name, head in self._heads.items():
            head.take(self._carried[name], entry)
            for _, carry, values in self._exits:
                head.take(values[name], carry)
            head.firm_up(self._final[name].typings)
            note_types(self.site, name, self._final[name].typings)
            after[name] = head.value
        always_runs = loop.most and (loop.fewest or self._node.condition is ir.TRUE)
        for name in self._before.keys() - after.keys():
            after[name] = UNBOUND
        heads = leaves_of([head.value for head in self._heads.values()])
        moving = {raw_storage(leaf) for leaf in heads if isinstance(leaf, Resident)}
        for name in (name for name in self._before if name not in self._heads and always_runs):
            value = self._merged(name, UNBOUND, moving)
            # What another object holds is not carried, so it would see the names as the loop left them.
            after[name] = UNBOUND if any(map(self._region.is_new_object, leaves_of(value))) else value
        self._outer += [entry, self._node]
        self._frame.update(after)
