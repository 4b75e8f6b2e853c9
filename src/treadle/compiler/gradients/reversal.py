"""Differentiates a graph: makes of its nodes a forward run that saves what is needed, and a backward run.

Each call is followed backwards by its adjoint. That reads the call's arrays as they were before it, from a
copy if they have been overwritten since. In a loop such copies are the rows of a tape. A loop inside another
saves only the state in which it starts, and is run again, with a tape of its own, when its turn comes.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from treadle import ir
from treadle.compiler.fusion.outlines import View
from treadle.compiler.gradients import activity, tapes
from treadle.compiler.gradients.adjoints import adjoint_of
from treadle.compiler.gradients.checkpoints import in_segments, is_unbounded
from treadle.compiler.gradients.cycles import without_cycles
from treadle.compiler.gradients.dead_code import trimmed
from treadle.compiler.gradients.outlining import PieceCall, Pin, outlined
from treadle.compiler.gradients.pieces import without_rules
from treadle.compiler.gradients.plain import plain
from treadle.compiler.gradients.pruning import NumberStep, SavedNumbers, SavingStep
from treadle.compiler.gradients.rebinding import mapped
from treadle.compiler.gradients.sweeps import Cotangents, add_to, pull_back, refusal
from treadle.compiler.gradients.uses import assigned_by, numbers_used, written_by
from treadle.graph.nodes import (
    Allocate,
    ArrayName,
    Branch,
    Call,
    Carry,
    CustomNode,
    Held,
    LoopNode,
    Node,
    Operation,
    Step,
    walk,
    with_blocks,
)
from treadle.graph.symbols import leaves_among
from treadle.ir.derivatives import nothing


class Runs(NamedTuple):
    forward: list[Node]
    backward: list[Node]


@dataclass
class _Tape:
    """Where the nodes of one loop's body, or those outside all loops, save things."""

    allocations: list[Node]
    rows: int = 1
    row: ir.Value = ir.ZERO
    changing: Collection[ir.Value] = ()
    """The numbers that another iteration gives other values."""
    copies: dict[tuple[Any, int], ArrayName] = field(default_factory=dict)
    """The saved copies that still equal their arrays, by array and size."""
    spare: list[ArrayName] = field(default_factory=list)
    """The copies that only the other arm of a branch uses."""
    used: list[ArrayName] = field(default_factory=list)

    def room_for(self, nbytes: int, itemsize: int) -> ArrayName:
        if found := next(
            (x for x in self.spare if (x.nbytes, x.itemsize) == (self.rows * nbytes, itemsize)), None
        ):
            self.spare.remove(found)
        else:
            self.allocations.append(Allocate(found := ArrayName.blank(self.rows * nbytes, itemsize)))
        self.used.append(found)
        return found


def undifferentiated(nodes: list[Node]) -> list[Node]:
    """The nodes as they run with no gradient."""
    made: list[Node] = []
    for node in nodes:
        if isinstance(node, CustomNode):
            made += undifferentiated(node.forward)
        elif isinstance(node, Call):
            routine = node.routine if node.routine.kind == "entry" else node.routine.derived(without_rules)
            options: Any = {"results": node.results, "settings": node.settings}
            made.append(
                Call(node.name, node.arrays, routine.writes, node.numbers, routine, node.clears, **options)
            )
        else:
            made.append(with_blocks(node, undifferentiated))
    return made


class Reversal:
    """`sources` are the arrays and numbers to differentiate in, and `sinks` those that get cotangents."""

    def __init__(
        self, nodes: list[Node], sources: Sequence[Any], sinks: Sequence[Any], pin: Pin, capacity: int
    ) -> None:
        self._capacity, self._pin = capacity, pin
        self.is_guessed = False
        """Whether a loop has no known bound, so that a run may fail with a `CapacityError`."""
        self._shadows: dict[Any, Any] = {}
        self._originals: dict[ArrayName, Any] = {}
        """For each array that a repeated run uses in place of another, the forward run's."""
        self._active: set[Hashable] = set()
        # Each step makes new values, so what is active is found again after it.
        for step in (plain, self._outlined, without_cycles, self._segmented):
            nodes = step(nodes)
            self._active = activity.between([*activity.flows_among(nodes)], sources, sinks)
        self._nodes = nodes

    def _outlined(self, nodes: list[Node]) -> list[Node]:
        made: list[Node] = []
        for node in nodes:
            if not activity.is_active(node, self._active) or isinstance(
                node, (CustomNode, Operation, tapes.ZeroingCall)
            ):
                made.append(node)
            elif isinstance(node, Call):
                if node.routine.kind == "entry":
                    span = next(
                        (x.span for x in node.routine.function.body if isinstance(x, ir.Workgroups)), None
                    )
                    raise refusal(f"the entry `{node.name}`", span)
                made += outlined(node, self._pin)
            else:
                made.append(with_blocks(node, self._outlined))
        return made

    def _segmented(self, nodes: list[Node]) -> list[Node]:
        made: list[Node] = []
        for node in nodes:
            if isinstance(node, (Branch, LoopNode)) and activity.is_active(node, self._active):
                node = with_blocks(node, self._segmented)
                if isinstance(node, LoopNode):
                    self.is_guessed |= is_unbounded(node)
                    made += in_segments(node, self._capacity)
                    continue
            made.append(node)
        return made

    def shadow(self, primal: Any) -> Any:
        """The array or the number that holds a cotangent."""
        if (primal := self._originals.get(primal, primal)) not in self._shadows:
            is_number = isinstance(primal, ir.Value)
            self._shadows[primal] = (
                Held("cotangent", primal.type) if is_number else ArrayName(primal.nbytes, primal.itemsize)
            )
        return self._shadows[primal]

    def runs(self, seeds: Mapping[ir.Value, ir.Value]) -> tuple[list[Node], list[Node], list[Node]]:
        """Gives the forward run, the start of the backward one, and its rest, before which arrays are seeded.

        `seeds` has the cotangent of each number among the results.
        """
        tape = _Tape([])
        forward, backward = self._block(self._nodes, tape, set(), is_outermost=True)
        backward.insert(0, self._passed_on(dict(seeds)))
        arrays = [each for each in self._shadows.values() if isinstance(each, ArrayName)]
        zeros = Carry([(each, nothing(each)) for each in self._shadows.values() if isinstance(each, Held)])
        return tape.allocations + forward, [*map(Allocate, arrays), zeros], backward

    def _passed_on(self, shares: Cotangents, cleared: Iterable[Held] = ()) -> Carry:
        """Adds the cotangents of some values to those of the numbers that they are computed from."""
        shares = {value: share for value, share in shares.items() if value in self._active}
        pull_back(ir.postorder(shares), shares, self._active)
        now = {self.shadow(each): nothing(each) for each in cleared if each in self._active}
        for number, share in shares.items():
            if not number.type.is_float:
                raise refusal("a number that passes through its bits", None)
            shadow = self.shadow(number)
            now[shadow] = now.get(shadow, shadow) + share
        return Carry([*now.items()])

    def _is_active(self, node: Node) -> bool:
        return activity.is_active(node, self._active)

    def _block(self, nodes: list[Node], tape: _Tape, later: set[Any], *, is_outermost: bool = False) -> Runs:
        """`later` has the arrays that are overwritten after these nodes, and before their backward run."""
        writes = [
            set() if is_outermost and isinstance(node, Allocate) else written_by([node]) for node in nodes
        ]
        last = {array: at for at, arrays in enumerate(writes) for array in arrays}
        if not is_outermost:
            later = later.union(node.array for node in nodes if isinstance(node, Allocate))
        forward, parts = list[Node](), []
        for at, node in enumerate(nodes):
            if self._is_active(node):
                mentioned = {array for each in walk([node]) for array in each.mentions()}
                overwritten = {x for x in mentioned if x in later or last.get(x, -1) >= at}
                runs = self._node(
                    node, tape, overwritten, {x for x in mentioned if x in later or last.get(x, -1) > at}
                )
                forward += runs.forward
                parts.append(runs.backward if not (is_outermost and isinstance(node, Allocate)) else [])
            else:
                forward += undifferentiated([node])
            tape.copies = {key: copy for key, copy in tape.copies.items() if key[0] not in writes[at]}
        return Runs(forward, [each for part in reversed(parts) for each in part])

    def _node(self, node: Node, tape: _Tape, overwritten: set[Any], later: set[Any]) -> Runs:
        if isinstance(node, Allocate):
            return Runs([node], [] if node.array.is_blank else [tapes.clearing(self.shadow(node.array))])
        if isinstance(node, tapes.ZeroingCall):
            return Runs(undifferentiated([node]), [tapes.clearing(self.shadow(*node.arrays))])
        if isinstance(node, Carry):
            shares: Cotangents = {}
            for held, value in node.numbers:
                if held in self._active:
                    add_to(shares, value, self.shadow(held))
            return self._with_numbers(tape, [node], [self._passed_on(shares, dict(node.numbers))])
        if isinstance(node, PieceCall):
            return self._call(node, tape, overwritten)
        if isinstance(node, Branch):
            taken = Held("taken", ir.BOOL)
            first = replace(tape, copies=dict(tape.copies), used=[])
            then = self._block(node.then, first, later)
            second = replace(tape, copies=dict(tape.copies), spare=[*first.used], used=[])
            otherwise = self._block(node.otherwise, second, later)
            tape.used += dict.fromkeys(first.used + second.used)
            forward, backward = (
                Branch(node.expression, taken, *arms) for arms in zip(then, otherwise, strict=True)
            )
            saving, fetching = self._saved_numbers(tape, [taken] * bool(tape.changing))
            return Runs([Carry([(taken, node.condition)]), *saving, forward], [*fetching, backward])
        if isinstance(node, LoopNode):
            return (
                self._repeated(node, tape, overwritten)
                if tape.changing
                else self._loop(node, tape.allocations, overwritten)
            )
        if isinstance(node, CustomNode):
            return self._custom(node, tape, overwritten)
        assert isinstance(node, Step), node
        raise refusal(f"`td.{node.name}`", None)

    def _saved_numbers(self, tape: _Tape, numbers: Sequence[Any]) -> Runs:
        if not numbers:
            return Runs([], [])
        saved = SavedNumbers([*numbers], tape.rows, tape.row)
        tape.allocations.append(NumberStep("allocate", saved))
        return Runs([NumberStep("save", saved)], [NumberStep("fetch", saved)])

    def _with_numbers(self, tape: _Tape, forward: list[Node], backward: list[Node]) -> Runs:
        """Saves, before the one, the numbers that the other needs."""
        saving, fetching = self._saved_numbers(
            tape, [x for x in numbers_used(backward) if x in tape.changing and x is not tape.row]
        )
        return Runs(saving + forward, fetching + backward)

    def _saved_array(self, tape: _Tape, array: Any, view: View, saving: list[Node]) -> ArrayName:
        if (key := (array, tapes.size_of(view))) not in tape.copies:
            if tape.rows * key[1] // (view.unit or ir.U32).size > ir.MAX_ELEMENTS:
                raise MemoryError(
                    f"a gradient would save {tape.rows:,} copies of {key[1]:,} bytes in one array, which is "
                    "too many; differentiate fewer steps at a time"
                )
            tape.copies[key] = copy = tape.room_for(key[1], array.itemsize)
            saving.append(
                SavingStep(tapes.in_row(tapes.copying(array, copy, view), [1], tape.rows, tape.row))
            )
        return tape.copies[key]

    def _call(self, call: PieceCall, tape: _Tape, overwritten: set[Any]) -> Runs:
        flags = tuple(not self._active.isdisjoint(each) for each in activity.operands_of(call))
        adjoint, buffers = adjoint_of(call.piece, flags, self._capacity), call.routine.function.buffers
        self.is_guessed |= adjoint.is_guessed
        shadows, increments = [self.shadow(call.arrays[at]) for at in adjoint.shadows], []

        def increment(at: int) -> ArrayName:
            increments.append((at, made := ArrayName(call.arrays[at].nbytes, call.arrays[at].itemsize)))
            return made

        # An array that is only read may be passed twice, but its cotangents are written.
        shadows = [
            increment(at) if shadows[k] in shadows[:k] else shadows[k] for k, at in enumerate(adjoint.shadows)
        ]
        scratch = [ArrayName.blank(each.nbytes, each.itemsize) for each in adjoint.scratch]
        arrays = [*call.arrays, *shadows, *map(increment, adjoint.increments), *scratch]
        seeds = [
            self.shadow(each) if each in self._active else ir.const(each.type, 0) for each in call.results
        ]
        given = tuple(Held("cotangent", type) for type in call.routine.param_types)
        shares: Cotangents = {}
        for number, share in zip(call.numbers, given, strict=True):
            if isinstance(number, ir.Value) and number in self._active:
                add_to(shares, number, share)
        wanted, passing = set(leaves_among(shares.values())), self._passed_on(shares, call.results)
        back = Call(
            f"gradient of {call.name}",
            arrays,
            adjoint.routine.writes,
            [*call.numbers, *seeds],
            adjoint.routine,
            results=given,
        )
        back = trimmed(back, lambda each: each in wanted or isinstance(each, ArrayName))
        saving, places = list[Node](), [at for at, each in enumerate(back.arrays) if each in overwritten]
        for at, view in enumerate(tapes.views_of(back)):
            if at in places:
                back.arrays[at] = self._saved_array(tape, back.arrays[at], view, saving)
        backward = [
            *map(Allocate, [*(each for _, each in increments), *scratch]),
            tapes.in_row(back, places, tape.rows, tape.row),
        ]
        for at, each in increments:
            leaves = _floats_in(call.routine.function, buffers[at])
            backward.append(tapes.adding(each, self.shadow(call.arrays[at]), buffers[at].itemsize, leaves))
        return self._with_numbers(tape, saving + undifferentiated([call]), [*backward, passing])

    def _loop(self, loop: LoopNode, allocations: list[Node], overwritten: set[Any]) -> Runs:
        tape = _Tape(allocations, loop.most, loop.counter, assigned_by([loop]))
        body = self._block(loop.body, tape, overwritten)
        count: ir.Value = ir.const(ir.I32, loop.most)
        forward: list[Node] = [replace(loop, body=body.forward)]
        counter, goes_on = Held("step", ir.I32), ir.TRUE
        if loop.condition is not ir.TRUE:
            forward.append(Carry([(count := Held("count", ir.I32), loop.counter)]))
            goes_on = counter < count
        backward = [Carry([(loop.counter, count - 1 - counter)]), *body.backward]
        name = f"gradient of {loop.name}"
        return Runs(
            forward,
            [replace(loop, name=name, expression="", counter=counter, condition=goes_on, body=backward)],
        )

    def _on_copies(
        self, nodes: list[Node], tape: _Tape, overwritten: set[Any]
    ) -> tuple[list[Node], list[Node], list[Node]]:
        """Lets nodes run in the backward run. Gives what saves their state, what restores it, and them."""
        allocated, changed = {x.array for x in walk(nodes) if isinstance(x, Allocate)}, written_by(nodes)
        saving, restoring, names = list[Node](), list[Node](), {}
        for array in dict.fromkeys(x for node in walk(nodes) for x in node.mentions()):
            if array in self._shadows.values() or not (array in changed or array in overwritten):
                continue
            names[array] = copy = ArrayName(array.nbytes, array.itemsize)
            copy.is_blank, self._originals[copy] = (
                array.is_blank or array not in allocated,
                self._originals.get(array, array),
            )
            self._active.update(
                new
                for old, new in zip(activity.whole([array]), activity.whole([copy]), strict=True)
                if old in self._active
            )
            if array not in allocated:
                saved = self._saved_array(tape, array, view := tapes.in_words(array), saving)
                restoring += [
                    Allocate(copy),
                    tapes.in_row(tapes.copying(saved, copy, view), [0], tape.rows, tape.row),
                ]
        return saving, restoring, mapped(nodes, names)

    def _repeated(self, loop: LoopNode, tape: _Tape, overwritten: set[Any]) -> Runs:
        saving, restoring, (copy,) = self._on_copies([loop], tape, overwritten)
        assert isinstance(copy, LoopNode)
        again, backward = self._loop(copy, allocations := list[Node](), written_by([copy]))
        # Even one that no iteration changes may be changed after them, as the alias state is.
        inputs = [
            x for x in numbers_used([loop]) if isinstance(x, Held) and x not in (tape.row, loop.counter)
        ]
        numbers = self._saved_numbers(tape, inputs)
        return Runs(
            [*saving, *numbers.forward, *undifferentiated([loop])],
            [*numbers.backward, *restoring, *allocations, *again, *backward],
        )

    def _custom(self, node: CustomNode, tape: _Tape, overwritten: set[Any]) -> Runs:
        is_opaque = any(cotangent is None for _, cotangent in node.outputs)
        if node.refusal and (is_opaque or not self._active.isdisjoint(node.strays)):
            raise node.refusal
        backward, shares = list[Node](), Cotangents()
        for primal, cotangent in node.outputs:
            if isinstance(primal, ir.Value):
                backward.append(
                    Carry([(cotangent, self.shadow(primal)), (self.shadow(primal), nothing(primal))])
                )
            else:
                backward += [
                    Allocate(cotangent),
                    tapes.copying(self.shadow(primal), cotangent, tapes.in_words(primal)),
                    tapes.clearing(self.shadow(primal)),
                ]
        backward += undifferentiated(node.backward)
        for (primal, gradient), element in zip(node.inputs, node.elements, strict=True):
            if primal in self._active and isinstance(primal, ir.Value):
                add_to(shares, primal, gradient)
            elif primal in self._active:
                backward.append(tapes.adding(gradient, self.shadow(primal), *element))
        # The forward nodes leave their operands alone, so the state after them has those and the results.
        tape.copies = {
            key: copy for key, copy in tape.copies.items() if key[0] not in written_by(node.forward)
        }
        saving, restoring, backward = self._on_copies([*backward, self._passed_on(shares)], tape, overwritten)
        own = assigned_by(backward)
        numbers = self._saved_numbers(
            tape,
            [x for x in numbers_used(backward) if x in tape.changing and x not in own and x is not tape.row],
        )
        return Runs(
            [*undifferentiated(node.forward), *saving, *numbers.forward],
            [*numbers.backward, *restoring, *backward],
        )


def _floats_in(function: ir.Function, buffer: ir.Buffer) -> tapes.Leaves:
    """The floats of an element that the function may use."""
    found: set[tuple[int, ir.ScalarType]] = set()
    for each in ir.walk(function.body):
        if isinstance(each, ir.Access) and each.buffer is buffer and each.storage.is_float:
            offset = ir.number_of(each.offset)
            every = (
                range(0, buffer.itemsize, each.storage.size)
                if buffer.unit or offset is None
                else [int(offset)]
            )
            found.update((at, each.storage) for at in every)
    return tuple(sorted(found, key=lambda leaf: (leaf[0], leaf[1].size)))
