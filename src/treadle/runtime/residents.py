"""`Resident`: an array that stays on whichever tier last used it."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle import ir
from treadle.backends.host import data_of
from treadle.backends.registry import HOST
from treadle.frontend.values import is_cut
from treadle.graph import own_routines
from treadle.lang.types import ValueType, resolve_value, scalar_type
from treadle.runtime import calls, deferral, foreign, host_arrays, queue, striding
from treadle.runtime.contents import as_contents, is_single, pattern_of
from treadle.runtime.host_arrays import HostArray
from treadle.runtime.operands import Operands
from treadle.runtime.scalars import Scalar, apply, as_snapshot, fitted
from treadle.runtime.settings import current, pinned_to
from treadle.runtime.storage import Storage
from treadle.runtime.striding import Strided

_I32 = scalar_type(ir.I32)
_LARGEST_ROW = 16
"""The most numbers that an index may pick as one Scalar: those of a `mat4`."""


class _ArrayFormat:
    """What follows from a shape and a dtype. There is one for each, which fast paths hash in their place.

    Read-only arrays have their own, so that the fast path of a call that writes misses them.
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], is_read_only: bool = False) -> None:
        host_arrays.require_size(shape)
        self.shape, self.dtype = shape, dtype
        self.nbytes, self.row_bytes = math.prod(shape) * dtype.itemsize, host_arrays.row_bytes(self)


_format_of = functools.lru_cache(maxsize=4096)(_ArrayFormat)


def _refuse_arithmetic(resident: Resident, other: Any) -> Any:
    """Names the remedy, which Python's own error would not. Other classes may still define the operator."""
    if isinstance(other, (int, float, complex, Resident)):
        raise TypeError(
            "a Resident has no arithmetic of its own; write the expression in a function under @td.jit, and "
            "pass the Resident to that"
        )
    return NotImplemented


class Resident:
    """An array that stays on the device between calls. `td.resident`, `td.zeros` and their like make one.

    Pass it wherever a kernel takes an array. The call is then queued, and usually returns without waiting.
    The contents move only when a call on another tier needs them, or when you read them with `read()` or
    `np.asarray(r)`.

    `r[i]` gives an element as a `td.Scalar`, slices such as `r[a:b]` give views, and `r[a:b] = value` stores,
    all without waiting. A Resident has no arithmetic of its own: compute with it in a kernel or in a `td.jit`
    function.

    If a queued call fails, each Resident that it may write is marked with the error. Later calls pass the
    mark on, and reading a marked Resident raises the error. `write()` and `fill()` remove the mark.
    """

    __slots__ = ("__weakref__", "_dtype", "_first_view", "_is_view", "_key", "_shape", "_storage", "_views")

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], storage: Storage | None = None) -> None:
        if not isinstance(dtype, np.dtype):
            raise TypeError("a Resident is made by td.resident(value), td.zeros(shape) and their like")
        known = _format_of(shape, dtype)
        self._shape = shape
        self._dtype = dtype
        self._key: object = known
        """Stands for its shape and dtype in fast paths' keys. It is None once the Resident is destroyed."""
        if storage and storage.read_only_because is not None:
            self._key = _format_of(shape, dtype, True)
        self._storage = storage or Storage(known.nbytes, known.row_bytes)
        self._views: weakref.WeakSet[Resident] | None = None
        """The Residents that share the storage, this one included, or None while it has no view."""
        self._is_view = False
        self._first_view: Resident | None = None
        """A view of a view keeps the first view alive, so that whoever made that one sees it is in use."""
        if recorder := deferral.active():
            recorder.made(self, is_view=storage is not None)

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis, as in NumPy."""
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy dtype of the elements."""
        return self._dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._shape)

    @property
    def nbytes(self) -> int:
        """The number of bytes that the elements take."""
        return self.size * self._dtype.itemsize

    def __len__(self) -> int:
        return self._shape[0]

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError(f"a Resident of {self.size} elements has no truth value; use len() or read()")
        return bool(self.read())

    def __eq__(self, other: object) -> bool:
        """Refuses to compare with numbers, where Python's own False would say nothing of the elements."""
        if isinstance(other, (int, float, np.generic, np.ndarray)):
            raise TypeError("a Resident's elements are compared in a kernel, or after read()")
        return self is other

    __hash__ = object.__hash__

    if not TYPE_CHECKING:
        __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = __matmul__ = _refuse_arithmetic
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rpow__ = _refuse_arithmetic

    def __repr__(self) -> str:
        return f"Resident(shape={self._shape}, dtype={self._dtype}{', destroyed' * (self._key is None)})"

    def _strided(self) -> Strided:
        return striding.row_major(self._live_storage(), self._shape)

    def _live_storage(self) -> Storage:
        if self._key is None:
            raise TypeError(
                "this Resident was destroyed, or is scratch of a fuse scope that has ended, or a view of one "
                "whose size changed; make a new one with td.resident(). If a program made it, keep what the "
                "program returns instead, or have it write into an array or tensor from outside"
            )
        return self._storage

    def read(self) -> HostArray:
        """Waits for earlier calls, and gives the contents as a new NumPy array.

        If a call that may have written the Resident has failed, this raises that call's error.
        """
        deferral.refuse("reading a Resident")
        with queue.LOCK:
            storage = self._live_storage()
            out = queue.with_room(lambda: np.empty(self._shape, self._dtype))
            storage.read_into(host_arrays.bytes_of(out))
            queue.raise_marked(storage.mark)
        return out

    def read_async(self) -> Any:
        """Starts a `read()` and gives an awaitable, so that other asyncio tasks can run meanwhile.

        The result has the contents as of this call, however late it is awaited.
        """
        deferral.refuse("reading a Resident")
        with queue.LOCK:
            storage = self._live_storage()
            return queue.awaited(
                storage.begin_read(), storage.home, storage.mark, np.empty(self._shape, self._dtype)
            )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        if copy is False:
            raise ValueError("a Resident cannot be seen from NumPy without a copy; leave `copy=False` out")
        return np.asarray(self.read(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """Lets `np.sum(r)` read it, but refuses `array * r`, which looks like work on the device."""
        if len(inputs) > 1 or any(value is self for value in (*options.get("out", ()), options.get("where"))):
            raise TypeError(
                f"NumPy's `{ufunc.__name__}` works on the host, so it takes no Resident here; call read() "
                "first, or do this in a kernel"
            )
        return getattr(ufunc, method)(self.read(), **options)

    def __dlpack__(self, **options: Any) -> Any:
        if options.pop("copy", None) is False:
            raise BufferError("a Resident cannot be exported without a copy; leave `copy=False` out")
        return self.read().__dlpack__(**{name: value for name, value in options.items() if value is not None})

    def __dlpack_device__(self) -> tuple[int, int]:
        return np.empty(0).__dlpack_device__()

    def __iter__(self) -> Any:
        """Reads the array once, where Python's fallback to indexing would wait for each element."""
        return iter(self.read())

    def __reduce__(self) -> tuple[Any, ...]:
        return holding, (self.read(),)

    def __deepcopy__(self, memo: Any) -> Resident:
        """Copies on the device, in its turn in the queue, without waiting."""
        with queue.LOCK:
            self._live_storage()
            made = _blank(self._shape, self._dtype)
            made._copy_from(self)
        return made

    def write(self, value: Any) -> None:
        """Replaces the contents with those of a host array or another Resident, without waiting.

        The Resident keeps its dtype, and takes the shape of `value`. If its size changes, its other views are
        destroyed.
        """
        value = as_resident(value)
        with queue.LOCK:
            storage = self._live_storage()
            storage.require_writable()
            if recorder := deferral.active():
                recorder.allow_write()
            if isinstance(value, Resident):
                value._live_storage()
                if value._dtype != self._dtype:
                    raise TypeError(
                        f"cannot write a Resident of {value._dtype} into one of {self._dtype}; "
                        "convert it in a kernel, or with td.resident(value, dtype)"
                    )
                self._take_shape(value._shape)
                self._copy_from(value)
                return
            data = as_contents(value, self._dtype)
            if is_single(value) and self.size > data.size:
                raise ValueError("write() takes a whole array; to set every element to one value, use fill()")
            self._take_shape(self._shape if is_single(value) and self.size == data.size else data.shape)
            if recorder:
                self._copy_from(holding(data))
            else:
                storage.write(host_arrays.bytes_of(data))

    def make_read_only(self, reason: str) -> None:
        """Makes each later call that would write this Resident, or a view of it, raise `ValueError`.

        The error's message includes `reason`.
        """
        with queue.LOCK:
            self._live_storage().read_only_because = reason
            for view in self._views or (self,):
                view._key = _format_of(view._shape, view._dtype, True)

    def _take_shape(self, shape: tuple[int, ...]) -> None:
        host_arrays.require_size(shape)
        if shape != self._shape:
            deferral.refuse("changing a Resident's shape with write()")
        if math.prod(shape) != self.size:
            if self._storage.exposed is not None:
                raise ValueError(
                    f"td.share() has given out this Resident's memory, so it must keep {self.size} elements; "
                    "make a new one with td.resident()"
                )
            self._discard()
        self._shape, self._key = shape, _format_of(shape, self._dtype)
        self._storage.nbytes, self._storage.itemsize = self.nbytes, host_arrays.row_bytes(self)

    def _disown(self) -> None:
        """Makes it and its views count as destroyed, though recorded calls may still use the storage."""
        for view in self._views or (self,):
            view._key = None
        self._views = None

    def _discard(self) -> None:
        self._disown()
        self._storage.free()

    def destroy(self) -> None:
        """Frees the memory of this Resident and its views, after the calls that are already queued.

        Garbage collection does the same. Using a destroyed Resident is a `TypeError`, and destroying it again
        does nothing.
        """
        deferral.refuse("destroy()")
        with queue.LOCK:
            if self._key is not None:
                self._discard()

    def fill(self, value: Any) -> None:
        """Sets every element to one number, vector or struct, which may be a Scalar."""
        with queue.LOCK:
            storage, value = self._live_storage(), as_snapshot(value)
            storage.require_writable()
            if not isinstance(value, Scalar):
                pattern = pattern_of(value, self._dtype, self._shape)
                if not deferral.active():
                    storage.fill(pattern)
                    return
                element = resolve_value(np.dtype((self._dtype, _row_of(pattern, self))))
                value = Scalar(element, _numbers_in(pattern, element))

            if self._shape[len(self._shape) - len(value.shape) :] != value.shape:
                raise ValueError(f"a Scalar of {value._type} cannot fill a Resident of shape {self._shape}")
            element = resolve_value(np.dtype((self._dtype, value.shape)))
            value = fitted(value, element, "fill()")
            numbers = [self.nbytes // element.itemsize, *value._numbers]
            operands = Operands([storage], numbers, [value._mark], clears=True)
            routine = own_routines.filler(element, self.nbytes == element.itemsize)
            calls.submit(routine, operands, pinned_to(value._driver or storage.home))

    def _copy_from(self, source: Resident) -> None:
        """Copies the contents of a Resident that has the same dtype and size."""
        storage, theirs = self._storage, source._live_storage()
        if theirs is storage:
            return
        if theirs.overlaps(storage):
            theirs = source.__deepcopy__(None)._storage
        if not (deferral.active() or theirs.strides):
            storage.copy_from(theirs)
            return
        operands = Operands([theirs, storage], [self.size, self.size], clears=True)
        settings = pinned_to(theirs.home) if theirs.strides else current()
        calls.submit(own_routines.copier(resolve_value(self._dtype)), operands, settings)

    def reshape(self, *shape: Any) -> Resident:
        """Gives a view with another shape, in which one length may be -1.

        The view shares the memory, and a call counts it as the same Resident. As in NumPy, a slice whose
        strides allow no such view is copied.
        """
        with queue.LOCK:
            storage = self._live_storage()
            view = Resident(
                np.broadcast_to(False, self._shape).reshape(*shape).shape or (1,), self._dtype, storage
            )
            self._adopt(view)
            return view

    def _adopt(self, view: Resident) -> None:
        """Makes a Resident with the same storage one of its views, which end when it is destroyed."""
        if self._is_view:
            view._first_view = self if self._first_view is None else self._first_view
        if self._views is None:
            self._views = weakref.WeakSet([self])
        self._views.add(view)
        view._views, view._is_view = self._views, True

    @property
    def T(self) -> Resident:
        """A view with the axes reversed."""
        memory, start, shape, strides = self._strided()
        return resident_at(Strided(memory, start, shape[::-1], strides[::-1]), self._dtype, self)

    def __setitem__(self, index: Any, value: Any) -> None:
        """Stores an array or a number in some of the elements, when its turn in the queue comes.

        The indices of a single element may be Scalars, such as the counter of a `td.loop`.
        """
        value = as_snapshot(as_resident(value))
        indices = tuple(map(as_snapshot, index if isinstance(index, tuple) else (index,)))
        is_one = len(indices) == self.ndim and not any(map(is_cut, indices))
        if is_one and type(self) is Resident and any(isinstance(each, Scalar) for each in indices):
            self._set_element(_flat_index(indices, self._shape), value)
            return
        with queue.LOCK:
            target = self._strided().cut(index)
            if isinstance(value, Scalar):
                value, scalar = _blank(value.shape or (1,), self._dtype), value
                value.fill(scalar)
            elif not isinstance(value, Resident):
                value = holding(as_contents(value, self._dtype))
            elif value._dtype != self._dtype:
                raise TypeError(
                    f"cannot store a Resident of {value._dtype} in one of {self._dtype}; "
                    "convert it in a kernel, or with td.resident(value, dtype)"
                )
            elif value._storage.overlaps(target.memory):
                value = value.__deepcopy__(None)
            striding.copy(target, value._strided().stretched(target.shape), self._dtype)

    def _set_element(self, position: Scalar, value: Any) -> None:
        element = resolve_value(self._dtype)
        if not isinstance(value, Scalar):
            value = Scalar(element, _numbers_in(pattern_of(value, self._dtype, (1,)), element))
        with queue.LOCK:
            storage, value = self._live_storage(), fitted(value, element, "the Resident")
            storage.require_writable()
            numbers, marks = [self.size, *position._numbers, *value._numbers], [position._mark, value._mark]
            home = position._driver or value._driver or storage.home
            calls.submit(own_routines.setter(element), Operands([storage], numbers, marks), pinned_to(home))

    def ravel(self) -> Resident:
        """Gives the elements along one axis, as `reshape(-1)` does."""
        return self.reshape(-1)

    def __getitem__(self, index: Any) -> Any:
        """Gives an element as a Scalar, or for slices a view, without waiting.

        A short last axis may be left out of the index, which gives a vector.
        """
        indices = tuple(map(as_snapshot, index if isinstance(index, tuple) else (index,)))
        if any(map(is_cut, indices)):
            return resident_at(self._strided().cut(indices), self._dtype, self)
        rest = self._shape[len(indices) :]
        if len(indices) > self.ndim:
            raise IndexError(f"{len(indices)} indices are too many for a Resident of shape {self._shape}")
        is_number = [
            isinstance(each, (int, np.integer, Scalar)) and type(each) is not bool for each in indices
        ]
        if not (indices and all(is_number) and 0 < math.prod(rest) <= _LARGEST_ROW):
            raise TypeError(
                f"a Resident of shape {self._shape} takes one integer for each axis, or slices; "
                "write a row as `r[i, :]`, and select with arrays in a function that has @td.jit"
            )
        element = resolve_value(np.dtype((self._dtype, rest)))
        flat = _flat_index(indices, self._shape)
        with queue.LOCK:
            storage = self._live_storage()
            is_here = (storage.pattern is not None or HOST in storage.valid) and not deferral.active()
            if isinstance(flat, int) and is_here:
                return Scalar(element, _peek(storage, flat, element), storage.mark)
            flat = flat if isinstance(flat, Scalar) else Scalar(_I32, (flat,))
            operands = Operands([storage], [self.nbytes // element.itemsize, *flat._numbers], [flat._mark])
            home = flat._driver or storage.home
            numbers, mark = calls.submit(own_routines.picker(element), operands, pinned_to(home))
            return Scalar(element, tuple(numbers), mark)


class ResidentView(Resident):
    """Some of a Resident's elements. A kernel uses them in place, and any other call works on a copy."""

    __slots__ = ("_start", "_strides")

    def __init__(self, strided: Strided, dtype: np.dtype[Any]) -> None:
        super().__init__(strided.shape, dtype, strided.memory)
        self._start, self._strides = strided.start, strided.strides
        # It equals no other, so nothing that was learned about a whole array is taken to hold for this.
        self._key = object()

    def _strided(self) -> Strided:
        return Strided(super()._live_storage(), self._start, self._shape, self._strides)

    def __deepcopy__(self, memo: Any) -> Resident:
        with queue.LOCK:
            made = _blank(self._shape, self._dtype)
            striding.copy(made._strided(), self._strided(), self._dtype)
        return made

    def _live_storage(self) -> Storage:
        storage = self.__deepcopy__(None)._storage
        storage.read_only_because = "it is a slice, which this cannot write in place; pass td.copy() of it"
        storage.write_back = striding.WriteBack(self._strided(), self._dtype)
        return storage

    def write(self, value: Any) -> None:
        if np.shape(value) != self._shape:
            raise ValueError(f"a slice keeps its shape {self._shape}, so it cannot take {np.shape(value)}")
        self[...] = value

    def fill(self, value: Any) -> None:
        self[...] = value

    def reshape(self, *shape: Any) -> Resident:
        """As in NumPy, it is a view where the strides allow one, and otherwise a copy."""
        if cut := self._strided().reshaped(np.broadcast_to(False, self._shape).reshape(*shape).shape):
            return resident_at(cut, self._dtype, self)
        return self.__deepcopy__(None).reshape(*shape)

    def __getitem__(self, index: Any) -> Any:
        items = index if isinstance(index, tuple) else (index,)
        if any(map(is_cut, items)):
            return super().__getitem__(items)
        if len(items) < self.ndim or not all(isinstance(each, (int, np.integer)) for each in items):
            return self.__deepcopy__(None)[index]
        storage, start, *_ = self._strided().cut(items)
        return Resident((storage.nbytes // self._dtype.itemsize,), self._dtype, storage)[start]


def as_whole(view: ResidentView) -> Resident:
    """Returns a copy that a call may write, and then stores back."""
    return Resident(view.shape, view.dtype, view._live_storage())


def whole_storage_of(resident: Resident, user: str) -> Storage:
    """Returns the storage itself, for a use that a copy would not serve."""
    if isinstance(resident, ResidentView):
        raise TypeError(
            f"{user} takes a whole Resident, not a slice or a transpose; give it td.copy() of that"
        )
    return resident._live_storage()


def resident_at(strided: Strided, dtype: np.dtype[Any], owner: Resident | None = None) -> Resident:
    """Returns a Resident for some of a storage's elements. `owner` is an earlier one that has the storage."""
    storage, _, shape, _ = strided
    if strided.is_row_major and math.prod(shape) * dtype.itemsize == storage.nbytes:
        made = Resident(shape, dtype, storage)
        storage.itemsize = max(storage.itemsize, host_arrays.row_bytes(made))
    else:
        made = ResidentView(strided, dtype)
    if owner is not None:
        owner._adopt(made)
    return made


def _blank(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Resident:
    made = Resident(shape, dtype)
    made._storage.pattern, made._storage.is_blank = bytes(dtype.itemsize), True
    return made


def holding(data: HostArray) -> Resident:
    """Returns a new Resident with a copy of a dense array. Pickles name this function."""
    recorder = deferral.active()
    with queue.LOCK, deferral.recording(None) if recorder else contextlib.nullcontext():
        made = Resident(data.shape, data.dtype)
        made._storage.write(host_arrays.bytes_of(data))
    return recorder.constant(made) if recorder else made


# Other packages use these, since a public class must not gain public attributes.
raw_storage: Callable[[Resident], Storage] = operator.attrgetter("_storage")
storage_of: Callable[[Resident], Storage] = operator.methodcaller("_live_storage")
"""As `raw_storage`, but raises `TypeError` if the Resident was destroyed."""
disown = Resident._disown
LAYOUT = "_key"
"""The attribute that holds one object for each shape and dtype, or None once the Resident is destroyed."""
layout_of: Callable[[Resident], object] = operator.attrgetter(LAYOUT)


def _flat_index(indices: tuple[Any, ...], shape: tuple[int, ...]) -> Any:
    """Returns the position of an element in row-major order. A Scalar out of range marks the result."""
    flat: Any = 0
    for axis, (index, extent) in enumerate(zip(indices, shape, strict=False)):
        if isinstance(index, Scalar):
            if index.dtype.kind not in "iu" or index.shape:
                raise TypeError(f"an index must be an integer, not a Scalar of {index._type}")
            checker = own_routines.index_checker(index._type.leaves[0][1].loaded, axis)
            position: Any = apply(checker, _I32, [index, Scalar(_I32, (extent,))])
        elif -extent <= operator.index(index) < extent:
            position = operator.index(index) % extent
        else:
            raise IndexError(
                f"index {index} is out of range for axis {axis} of a Resident, which has {extent}"
            )
        flat = flat * extent + position if axis else position
    return flat


def as_resident(value: Any) -> Any:
    """Returns the Resident that holds a workspace or atomics, or else what `adopted` does."""
    return value.__treadle_resident__() if hasattr(type(value), "__treadle_resident__") else adopted(value)


def adopted(value: Any) -> Any:
    """Returns another library's GPU array as a Resident in its memory, and any other value unchanged."""
    if isinstance(value, Resident) or not (storage := foreign.storage_for(value)):
        return value
    with deferral.recording(None):
        return Resident(storage.exposed.shape or (1,), storage.exposed.dtype, storage)


def array_view(value: Any) -> Resident | HostArray | None:
    """Returns any array as a Resident or a NumPy array, with no copy, or None if the value is no array."""
    value = adopted(value)
    return value if isinstance(value, Resident) else host_arrays.view_of(value)


def _peek(storage: Storage, index: int, element: ValueType) -> tuple[ir.Number, ...]:
    start = index * element.itemsize
    if storage.pattern is None:
        data = data_of(storage.allocations[HOST])[start : start + element.itemsize].tobytes()
    else:
        data = (storage.pattern * (element.itemsize + 1))[start % len(storage.pattern) :]
    return _numbers_in(data, element)


def _row_of(pattern: bytes, resident: Resident) -> tuple[int, ...]:
    """Returns the extents of the last axes that one repetition of the pattern covers."""
    rows = (resident.shape[axis:] for axis in range(resident.ndim, -1, -1))
    return next(row for row in rows if math.prod(row) * resident.dtype.itemsize == len(pattern))


def _numbers_in(data: bytes, element: ValueType) -> tuple[ir.Number, ...]:
    return tuple(np.frombuffer(data, leaf.dtype, 1, offset).item() for offset, leaf in element.leaves)
