"""`td.arena()`: the memory that holds a program's scalars, in which the user can allocate named slots."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from treadle.errors import CompileError
from treadle.lang.types import NumberType, resolve_value
from treadle.recording.recorders import author_span, recorder_now
from treadle.runtime.creation import zeros
from treadle.runtime.residents import Resident, layout_of, raw_storage
from treadle.runtime.scalars import Scalar, as_snapshot, retyped
from treadle.runtime.storage import Storage

CAPACITY = 16384


class ArenaSlot(Scalar):
    """A Scalar that can be changed with `assign`, as `arena.allocate` returns it.

    Each use takes the value that the slot has at that point of the program. It exists only while its program
    runs.
    """

    __slots__ = ("_array", "name", "offset")

    def __init__(self, name: str, type: NumberType, offset: int, array: Resident) -> None:
        self._type = type
        self.name = name
        """The name that `allocate` was given."""
        self.offset = offset
        """Its distance in bytes from the start of the arena."""
        self._array = array

    def __treadle_scalar__(self) -> Scalar:
        if layout_of(self._array) is None:
            raise TypeError(
                f"the slot {self.name!r} exists only while its program runs; return it from there"
            )
        first: Scalar = self._array[0]
        return first

    def __getattr__(self, name: str) -> Any:
        """Takes a snapshot for code that reads a Scalar's private fields without having taken one."""
        if name not in ("_numbers", "_mark", "_driver"):
            raise AttributeError(name)
        return getattr(self.__treadle_scalar__(), name)

    def read(self) -> Any:
        """Waits for the slot's value and returns it. That works under `py_func`, but cannot be recorded."""
        return self.__treadle_scalar__().read()

    def assign(self, value: Any) -> None:
        """Sets the slot to a number or a Scalar. Raises `TypeError` for a float Scalar in an integer slot."""
        value = as_snapshot(value)
        if isinstance(value, Scalar) and value.dtype.kind == "f" and self.dtype.kind != "f":
            raise TypeError(f"the slot {self.name!r} holds {self._type}; convert the value with astype()")
        self._array.fill(retyped(value, self._type))

    def __repr__(self) -> str:
        return f"Slot({self.name!r}, {self._type}, offset={self.offset})"


class ArenaBuffer:
    """Names an arena's memory. The storage itself is made, and owned, by the compiled program."""

    def __repr__(self) -> str:
        return f"ArenaBuffer({CAPACITY} bytes)"


class Arena:
    """The memory in which a program keeps all its Scalars, as `td.arena()` and `plan.arena` give it.

    The slots that the program allocates come first, and the Scalars that the compiler needs follow them.
    """

    capacity_byte_length = CAPACITY
    """How many bytes it can hold, which is 16,384."""

    def __init__(self) -> None:
        self.buffer = ArenaBuffer()
        """A handle that stands for the arena's memory. The compiled program owns the memory itself."""
        self._slots: list[ArenaSlot] = []
        self._end = 0
        self._names: list[set[str]] = []
        """For each program that is running, the names of the slots that it has allocated."""
        self._reserved = 0
        """The bytes that the compiled program's own scalars take."""

    @property
    def byte_length(self) -> int:
        """How many bytes are in use."""
        return max(self._end, self._reserved)

    @property
    def available_byte_length(self) -> int:
        """How many bytes are still free."""
        return CAPACITY - self.byte_length

    def allocate(self, name: str, dtype: Any) -> ArenaSlot:
        """Returns a new slot called `name`, which is zero at the start of each call of the program.

        `dtype` is `f32`, `i32`, `u32`, `f64`, `i64` or `u64`, and any other raises `TypeError`. Raises
        `ValueError` if the program has used the name already or the arena is full, and `td.CompileError`
        inside a loop or branch that the device decides.
        """
        if not self._names:
            raise TypeError("this arena's program has ended; allocate slots inside it, from td.arena()")
        if not isinstance(name, str):
            raise TypeError(f"the name of a slot must be a string, not {name!r}")
        type = resolve_value(dtype)
        if type.__class__ is not NumberType or type.itemsize < 4:
            raise TypeError(f"a slot holds f32, i32, u32, f64, i64 or u64, not {type}")
        recorder = recorder_now()
        if recorder and recorder.depth > recorder.entry_depth:
            raise CompileError(
                "a slot cannot be allocated in a device loop or branch", author_span(), "Allocate it before."
            )
        if name in self._names[-1]:
            raise ValueError(f"this program already has a slot called {name!r}; choose another name")
        offset = self._end + -self._end % type.itemsize
        if offset + type.itemsize > CAPACITY:
            raise ValueError(
                f"the arena is full, so {name!r} has no room: it holds {CAPACITY:,} bytes. Use an array"
            )
        assert isinstance(type, NumberType)
        array = recorder.stand_in(np.empty(1, type.dtype)) if recorder else zeros(1, type)
        if recorder and recorder.depth:
            # Its program is called in another's loop, and each call finds it zero.
            array.fill(0)
        self._names[-1].add(name)
        self._end = offset + type.itemsize
        self._slots.append(ArenaSlot(name, type, offset, array))
        return self._slots[-1]

    def view(self, slot: ArenaSlot) -> Resident:
        """Returns a slot as a Resident of one element, which a kernel may write.

        Raises `TypeError` for anything but a slot of this arena.
        """
        if not any(slot is each for each in self._slots):
            raise TypeError("view() takes a slot that this arena's allocate() gave")
        return slot._array

    def __repr__(self) -> str:
        return f"Arena({self.byte_length} of {CAPACITY} bytes)"


def slots_of(arena: Arena) -> dict[Storage, ArenaSlot]:
    """Returns the allocated slots, by the storage that holds each."""
    return {raw_storage(slot._array): slot for slot in arena._slots}


def reserve(arena: Arena, nbytes: int) -> None:
    """Notes how much of the arena the compiled program uses for its own scalars."""
    arena._reserved = min(nbytes, CAPACITY)


_current: ContextVar[Arena | None] = ContextVar("treadle_arena", default=None)


def arena() -> Arena:
    """Returns the `Arena` of the program that is running, which the programs that it calls share.

    Raises `TypeError` outside a program.
    """
    found = _current.get()
    if found is None:
        raise TypeError("td.arena() exists only inside a @td.program; afterwards it is `plan.arena`")
    return found


def current_arena() -> Arena | None:
    return _current.get()


@contextlib.contextmanager
def within(chosen: Arena) -> Iterator[Arena]:
    """Makes an arena the current one for one call of a program."""
    token = _current.set(chosen)
    chosen._names.append(set())
    try:
        yield chosen
    finally:
        chosen._names.pop()
        _current.reset(token)
