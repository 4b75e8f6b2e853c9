"""Decides which consecutive calls share a dispatch, and says why the next one does not."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from treadle import ir
from treadle.compiler.fusion.outlines import Reach, outline_of
from treadle.compiler.proofs import ProvedCall

_MOST_CALLS = 256
"""Each has a fault code of its own, and compilers slow down on longer shaders."""


class Member:
    """A call, with the memory that each of its arrays is."""

    def __init__(self, call: ProvedCall, memories: Sequence[Hashable]) -> None:
        self.call = call
        self.memories = memories
        self.outline = outline_of(call.variant, call.relevant_numbers)
        if call.needs_numbers:
            self.outline = self.outline._replace(obstacle="has a proof that depends on a Scalar")

    @property
    def obstacle(self) -> str | None:
        """Why it fuses with nothing, if that is so."""
        return self.outline.obstacle and f"`{self.call.name}` {self.outline.obstacle}"

    def uses(self) -> Iterator[tuple[Hashable, Reach]]:
        return (pair for pair in zip(self.memories, self.outline.reaches, strict=False) if pair[1].is_used)

    def name_of(self, memory: Hashable) -> str:
        return f"`{self.call.variant.function.buffers[self.memories.index(memory)].name}`"


_Seen = dict[Hashable, list[tuple[Member, Reach]]]


@dataclass
class FusionGroup:
    members: list[Member]
    why: str | None = None
    """Why it did not join the group before it."""
    registers: set[Hashable] = field(default_factory=set)
    """The memories that need not exist, because each iteration keeps its own element."""


class Grouping:
    """`transient` are the memories that nothing outside these calls uses, and that start as zeros.

    If `is_gated`, whether a group runs may be decided on the device, among the scalars.
    """

    def __init__(
        self,
        members: Sequence[Member],
        transient: Collection[Hashable],
        bindings: int | None,
        *,
        fusion: bool,
        is_gated: bool = False,
    ) -> None:
        self._fusion = fusion
        self._is_gated = is_gated
        self._transient = transient
        self._bindings = bindings
        self._users = Counter(
            memory for member in members for memory in {memory for memory, _ in member.uses()}
        )
        self._stand_ins: dict[Hashable, ir.Slot] = {}
        self.groups: list[FusionGroup] = []
        pending, why = deque(members), None
        while pending:
            why = self._take_group(pending, why)

    def _take_group(self, pending: deque[Member], why: str | None) -> str | None:
        """Takes a group, and the calls that overtake it, off the front. Returns why the next is left."""
        taken: list[Member] = []
        seen: _Seen = {}
        following = None
        for member in pending:
            if taken and self._may_overtake(member, taken[-1], seen):
                continue
            if taken and (following := self._obstacle(taken, member, seen)):
                break
            taken.append(member)
            for memory, reach in member.uses():
                seen.setdefault(memory, []).append((member, reach))
        while len(taken) > 1 and self._bindings and self._bindings_needed(taken) > self._bindings:
            following = f"with `{taken.pop().call.name}` it would need over {self._bindings} storage bindings"
        for member in taken:
            while (overtaking := pending.popleft()) is not member:
                self.groups.append(FusionGroup([overtaking], overtaking.obstacle))
        self.groups.append(FusionGroup(taken, why, self._registers(taken)))
        return following or (pending[0].obstacle if pending else None)

    def _may_overtake(self, member: Member, last: Member, seen: _Seen) -> bool:
        """Fetching a number from an array that the group leaves alone is no reason to end the group."""
        if (
            not member.call.routine.is_scalar
            or member.outline.can_fail
            or last.outline.obstacle
            or last.call.results
        ):
            return False
        return not any(
            reach.writes or any(other.writes for _, other in seen.get(memory, ()))
            for memory, reach in member.uses()
        )

    def _obstacle(self, taken: list[Member], member: Member, seen: _Seen) -> str | None:
        last, name = taken[-1], f"`{member.call.name}`"
        if not self._fusion:
            return "fusion is switched off"
        if obstacle := last.obstacle or member.obstacle:
            return obstacle
        if last.outline.reduces:
            return f"the reduction in `{last.call.name}` closed the group before"
        if last.outline.has_epilogue:
            return f"`{last.call.name}` has work to do after its loop"
        for memory, reach in member.uses():
            for earlier, other in seen.get(memory, ()):
                if hazard := _hazard(member, reach, earlier, other, memory):
                    return hazard
        if self._space(member) != self._space(last):
            return f"{name} runs over another index space than `{last.call.name}`"
        return f"a group holds at most {_MOST_CALLS} calls" if len(taken) == _MOST_CALLS else None

    def _space(self, member: Member) -> tuple[ir.Value, ...]:
        """The extents, in terms that are the same for all calls."""
        extents, function = member.outline.extents, member.call.variant.function
        if all(isinstance(extent, ir.Const) for extent in extents):
            return extents
        common: dict[ir.Value, ir.Value] = {}
        for leaf in ir.leaves(extents):
            if isinstance(leaf, ir.Param):
                number = member.call.numbers[function.params.index(leaf)]
                common[leaf] = number if isinstance(number, ir.Value) else ir.const(leaf.type, number)
            elif isinstance(leaf, ir.Load) and all(isinstance(each, ir.Const) for each in ir.inputs(leaf)):
                place = function.buffers.index(leaf.buffer)
                key = (member.memories[place], member.outline.reaches[place].view, *ir.inputs(leaf))
                common[leaf] = self._stand_ins.setdefault(key, ir.Slot("count", leaf.type))
            elif not isinstance(leaf, ir.Const):
                common[leaf] = ir.Slot("unknown", leaf.type)
        return ir.substitute(extents, common)

    def _registers(self, members: list[Member]) -> set[Hashable]:
        reaches: dict[Hashable, list[Reach]] = {}
        for member in members:
            for memory, reach in member.uses():
                if memory in self._transient:
                    reaches.setdefault(memory, []).append(reach)
        return {
            memory
            for memory, found in reaches.items()
            if len(found) == self._users[memory]
            and len({(reach.view, reach.element) for reach in found}) == 1
            and all(reach.element and not reach.is_read_first and not reach.is_used_last for reach in found)
        }

    def _bindings_needed(self, members: list[Member]) -> int:
        registers = self._registers(members)
        views = {
            (memory, reach.view)
            for member in members
            for memory, reach in member.uses()
            if memory not in registers
        }
        uses_scalars = self._is_gated or any(
            member.outline.can_fail or any(isinstance(number, ir.Value) for number in member.call.numbers)
            for member in members
        )
        return len(views) + uses_scalars + members[-1].outline.reduces


def _hazard(member: Member, reach: Reach, earlier: Member, other: Reach, memory: Hashable) -> str | None:
    if not (reach.writes or other.writes):
        return None
    name, array, before = f"`{member.call.name}`", member.name_of(memory), f"`{earlier.call.name}`"
    if reach.view != other.view:
        return f"{name} sees {array} with another shape or element type than {before} does"
    if reach.owner and reach.owner == other.owner and not (reach.is_read_first and other.writes):
        return None
    if other.writes:
        verb = "writes other elements of" if reach.writes else "gathers from"
        return f"{name} {verb} {array}, which {before} wrote"
    return f"{name} writes {array}, which {before} gathers from"
