"""An operation's passes, recorded once and replayed. Working them out costs more than most take to run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from treadle.frontend import Captures
from treadle.lang.types import ValueType
from treadle.runtime import calls, deferral
from treadle.runtime.residents import Resident
from treadle.runtime.routines import Plan, Routine
from treadle.runtime.scalars import Scalar
from treadle.runtime.settings import Settings
from treadle.runtime.storage import Storage
from treadle.structured.counts import Counted


class _Step(NamedTuple):
    plan: Plan
    slots: list[int]
    written: list[int]
    numbers: list[Any]


class _Temporary(NamedTuple):
    nbytes: int
    itemsize: int
    pattern: bytes | None
    is_blank: bool

    def storage(self) -> Storage:
        made = Storage(self.nbytes, self.itemsize)
        made.pattern, made.is_blank = self.pattern, self.is_blank
        return made


class Recipe(deferral.Recorder):
    """Arrays are numbered: first the inputs, then the others as the passes first use them."""

    def __init__(self, name: str, inputs: Sequence[Storage], work: Callable[[], Any]) -> None:
        """Raises `TierError` if a pass is declined, before any has run."""
        self._name = name
        self._slots = {storage: slot for slot, storage in enumerate(inputs)}
        self._steps: list[_Step] = []
        self._captures: list[Captures] = []
        self._returned: set[int] = set()
        with deferral.recording(self):
            self._build = self._builder(work())
        self._temporaries = {
            slot: _Temporary(storage.nbytes, storage.itemsize, storage.pattern, storage.is_blank)
            for storage, slot in self._slots.items()
            if slot >= len(inputs)
        }
        self._slots = {}
        self._written_inputs = {slot for step in self._steps for slot in step.written if slot < len(inputs)}
        last_use = {slot: step for step in self._steps for slot in step.slots if slot not in self._returned}
        self._freed = [[slot for slot, last in last_use.items() if last is step] for step in self._steps]

    def _slot(self, storage: Any) -> int:
        return self._slots.setdefault(storage, len(self._slots))

    def _builder(self, made: Any) -> Callable[[dict[int, Storage]], Any]:
        if isinstance(made, tuple):
            parts = [self._builder(part) for part in made]
            return lambda storages: tuple([part(storages) for part in parts])
        if isinstance(made, Counted):
            both = self._builder((made._elements, made._header))
            return lambda storages: Counted(*both(storages))
        if made is None:
            return lambda storages: None
        slot, shape, dtype = self._slot(made._storage), made.shape, made.dtype
        self._returned.add(slot)
        return lambda storages: Resident(
            shape, dtype, storages.get(slot) or self._temporaries[slot].storage()
        )

    def call(
        self, routine: Routine, operands: calls.Operands, result: ValueType | None, settings: Settings
    ) -> None:
        plan = routine.plan(operands.numbers, settings)
        assert plan and result is None and not plan.variant.scratch
        slots = [self._slot(storage) for storage in operands.arrays]
        written = [slot for slot, writes in zip(slots, routine.writes, strict=True) if writes]
        self._steps.append(_Step(plan, slots, written, operands.numbers))

    def depends_on(self, captures: Captures) -> None:
        if not any(captures is each for each in self._captures):
            self._captures.append(captures)

    def command(self, command: deferral.Command, operands: calls.Operands, result: Any = None) -> NoReturn:
        self.refuse(command.name)

    def track(self, scalar: Scalar) -> NoReturn:
        self.refuse("a Scalar")

    def refuse(self, action: str) -> NoReturn:
        raise TypeError(f"{action} cannot be part of `td.{self._name}`")

    def is_current(self) -> bool:
        """Whether what its functions capture is as it was."""
        return all([captures.unchanged() for captures in self._captures])  # noqa: C419 - quicker

    def replay(self, inputs: Sequence[Storage]) -> Any:
        """The caller holds the queue's lock."""
        for slot in self._written_inputs:
            if inputs[slot].read_only_because is not None:
                inputs[slot].require_writable()
        storages = dict(enumerate(inputs))
        for (plan, slots, written, numbers), freed in zip(self._steps, self._freed, strict=True):
            for slot in slots:
                if slot not in storages:
                    storages[slot] = self._temporaries[slot].storage()
            handles = [storages[slot].handle_for(plan.driver, slot in written) for slot in slots]
            fault = plan.launch.run(*handles, *numbers)[0]
            marks = [storages[slot].mark for slot in slots]
            calls.account(self._name, plan, fault, [storages[slot] for slot in written], marks)
            for slot in freed:
                del storages[slot]
        return self._build(storages)
