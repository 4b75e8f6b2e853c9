"""`Count`, which is a length that only the device knows, and `Counted`, an array that has such a length.

A count lives in a *header*: a Resident of one `i32`, which the producer's kernel stores or adds to. A header
may exceed the capacity, when appends were dropped, so whatever reads it takes the smaller of the two.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle import ir
from treadle.graph.routines import Routine
from treadle.lang.resources import CountedType, CountType, header_buffer, header_load, saturated
from treadle.lang.types import ArrayType, scalar_type
from treadle.runtime import calls, deferral, queue
from treadle.runtime.arguments import Binding, Composite, bind
from treadle.runtime.creation import copy
from treadle.runtime.host_arrays import HostArray
from treadle.runtime.operands import Operands
from treadle.runtime.residents import Resident, storage_of
from treadle.runtime.scalars import Arithmetic, Scalar
from treadle.runtime.settings import pinned_to

_Question = Callable[[ir.Value, ir.Value], ir.Value]


@functools.cache
def _asking(question: _Question) -> Routine:
    header, maximum = header_buffer("list"), ir.Param("maximum", ir.I32)
    word = header_load(header)
    return Routine.of(
        ir.Function("count", (header,), (maximum,), [word], (question(word, maximum),)), is_scalar=True
    )


def snapshot(header: Resident, maximum: int, question: _Question = saturated) -> Scalar:
    """Answers a question about a header at this point in the queue, on the header's tier, without waiting."""
    with queue.LOCK:
        storage, routine = storage_of(header), _asking(question)
        operands = Operands([storage], [maximum])
        numbers, mark = calls.submit(routine, operands, pinned_to(storage.home))
        return Scalar(scalar_type(*routine.result_types), tuple(numbers), mark)


def asked_for(word: HostArray) -> int:
    """Returns how many elements a header's producer was asked to hold, those that it dropped included."""
    return int(word.view(np.uint32)[0])


class Count(Arithmetic):
    """The number of elements in an append list, a counter or an operation's result, kept on the device.

    It is a live view of its producer's `count`, and never exceeds `maximum`. It serves as a loop's bound, as
    the argument for a parameter of type `td.Count`, and as `instances=` of a draw. Comparing it or computing
    with it gives a Scalar without waiting, while `read()` and `int()` wait.
    """

    __slots__ = ("_header", "_maximum")

    _header: Resident
    _maximum: int

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        raise TypeError(
            "a td.Count cannot be made from a number or an atomic; take the `.count` of an append list, a "
            "counter or an operation's result"
        )

    @classmethod
    def __treadle_parameter__(cls) -> CountType:
        return CountType()

    @property
    def maximum(self) -> int:
        """The most that the count can be, which is its producer's capacity."""
        return self._maximum

    def read(self) -> int:
        """Waits, and gives the count as an integer. If a call that may change it failed, raises its error."""
        deferral.refuse("reading a count")
        return min(asked_for(self._header.read()), self._maximum)

    def read_async(self) -> Any:
        """Starts a `read()` and gives an awaitable. The result is the count as of this call."""
        return self._when_read(self._header.read_async())

    async def _when_read(self, word: Any) -> int:
        return min(asked_for(await word), self._maximum)

    def __treadle_scalar__(self) -> Scalar:
        return snapshot(self._header, self._maximum)

    def __index__(self) -> int:
        return self.read()

    def __bool__(self) -> bool:
        return bool(self.read())

    def __repr__(self) -> str:
        return f"Count(maximum={self._maximum})"


def header_of(count: Count | Counted) -> Resident:
    return count._header


def count_of(header: Resident, maximum: int) -> Count:
    made = object.__new__(Count)
    made._header, made._maximum = header, maximum
    return made


@bind.register
def _bind_count(declared: CountType, value: Any, into: Binding) -> CountType:
    if not isinstance(value, Count):
        raise TypeError(
            f"expected td.Count, but got a value of type {type(value).__name__}; pass the `.count` of an "
            "append list, a counter or an operation's result, or declare the parameter as i32"
        )
    into.numbers.append(value._maximum)
    return CountType(into.add_header(value._header, value._maximum))


class Stored(Composite):
    """The base of counted arrays and of resources, which keep their elements in a Resident."""

    __slots__ = ()

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy dtype of the elements, or of their components if they are vectors or matrices."""
        return self._elements.dtype

    @property
    def ndim(self) -> int:
        """The number of axes, including those of an element that is a vector or a matrix."""
        return self._elements.ndim

    @property
    def capacity(self) -> int:
        """The number of elements for which there is room."""
        return len(self._elements)

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis. If there is a count, it is the first length, and this waits for it."""
        return len(self), *self._elements.shape[1:]

    def __len__(self) -> int:
        return self.capacity

    def read(self) -> HostArray:
        """Waits, and gives the elements as a new NumPy array, or raises the error of a failed call."""
        return self._elements.read()

    def read_async(self) -> Any:
        """Starts a `read()` and gives an awaitable. The result has the contents as of this call."""
        return self._elements.read_async()

    def destroy(self) -> None:
        """Frees the memory, after the calls that are already queued."""
        self._elements.destroy()

    __array__ = Resident.__array__
    __array_ufunc__ = Resident.__array_ufunc__
    __dlpack__ = Resident.__dlpack__
    __dlpack_device__ = Resident.__dlpack_device__
    __iter__ = Resident.__iter__

    def __repr__(self) -> str:
        return f"{type(self).__name__}(capacity={self.capacity}, dtype={self.dtype})"


class Counted(Stored):
    """A resident array whose length only the device knows, such as the result of `td.compact`.

    Only its first `count` elements exist. Operations take it, and so does a parameter of type `Array[T]`,
    whose `len` is then the count. On the host, `len()` and `shape` wait for the count.
    """

    __slots__ = ("_header",)

    def __init__(self, elements: Resident, header: Resident) -> None:
        self._elements = elements
        self._header = header

    @property
    def count(self) -> Count:
        """The number of elements, as a `td.Count`. Getting it does not wait."""
        return count_of(self._header, self.capacity)

    def __len__(self) -> int:
        return self.count.read()

    def read(self) -> HostArray:
        """Waits, and gives the first `count` elements as a new NumPy array."""
        with queue.LOCK:
            word, elements = self._header.read(), self._elements.read()
        return self._first(asked_for(word), elements)

    def read_async(self) -> Any:
        """Starts a `read()` and gives an awaitable. The result has the contents as of this call."""
        with queue.LOCK:
            return self._when_read(self._header.read_async(), self._elements.read_async())

    async def _when_read(self, word: Any, elements: Any) -> HostArray:
        try:
            return self._first(asked_for(await word), await elements)
        finally:
            elements.close()

    def _first(self, asked: int, elements: HostArray) -> HostArray:
        return elements if asked >= len(elements) else elements[:asked].copy()

    def destroy(self) -> None:
        """Frees the memory, after the calls that are already queued."""
        with queue.LOCK:
            self._elements.destroy()
            self._header.destroy()

    def _as_array(self, concrete: ArrayType, into: Binding) -> ArrayType:
        return CountedType(concrete.element, concrete.ndim, into.add_header(self._header, self.capacity))


def elements_of(stored: Stored) -> Resident:
    return stored._elements


def counted_like(elements: Resident, count: Count | None) -> Resident | Counted:
    """Returns the elements with a copy of a count, which later changes of its producer leave alone.

    There must be `count.maximum` of them. With no count, they are given back as they are.
    """
    return elements if count is None else Counted(elements, copy(count._header))


def parts(thing: Resident | Stored) -> tuple[Resident, Count | None]:
    """Splits any resident array into a plain Resident of its full capacity, and its count if it has one."""
    if isinstance(thing, Resident):
        return thing, None
    return thing._elements, thing.count if isinstance(thing, Counted) else None


def is_resident(thing: object) -> bool:
    """Whether it is a Resident, a counted array or a resource with elements."""
    return isinstance(thing, (Resident, Stored))
