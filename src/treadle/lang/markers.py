"""The names that annotate a kernel's parameters."""

from __future__ import annotations

from types import GenericAlias
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import numpy as np

T = TypeVar("T")
N = TypeVar("N")

if TYPE_CHECKING:
    from collections.abc import Iterator

    # A literal mixes freely with these in a kernel, which NumPy's stubs would not allow.
    f32 = float
    f64 = float
    i32 = int
    u32 = int
    i64 = int
    u64 = int
    u8 = int
else:
    f32, f64 = np.float32, np.float64
    """The float types of 32 and 64 bits, which are `np.float32` and `np.float64`. Calling one casts."""
    i32, u32, i64, u64, u8 = np.int32, np.uint32, np.int64, np.uint64, np.uint8
    """The signed (`i`) and unsigned (`u`) integer types, which are NumPy's own. Calling one casts.

    `u8` is only for storage: a kernel loads it as an `i32`, and stores a computed value with `td.u8(x)`.
    """


class Marker:
    """A generic annotation whose arguments may be dtypes and numbers as well as classes."""

    def __class_getitem__(cls, arguments: Any) -> GenericAlias:
        return GenericAlias(cls, arguments)

    if TYPE_CHECKING:
        shape: tuple[int, ...]
        size: int

        def __len__(self) -> int: ...

        # In a program, such a parameter is a Resident.
        @property
        def dtype(self) -> np.dtype[Any]: ...
        def fill(self, value: Any) -> None: ...
        def write(self, value: Any) -> None: ...
        def reshape(self, *shape: Any) -> Any: ...
        def ravel(self) -> Any: ...


class Array(Marker, Generic[T]):
    """Annotates a parameter that is an array of one axis and any length, as in `x: Array[f32]`.

    The element may be a number, a vector, a matrix, an `IntEnum` or a struct. The argument is a NumPy array
    or a `td.Resident` of exactly that type. It is passed by reference, so the caller sees what the kernel
    writes.
    """

    ndim: ClassVar[int] = 1

    if TYPE_CHECKING:

        def __getitem__(self, index: Any) -> T: ...
        def __setitem__(self, index: Any, value: T) -> None: ...
        def __iter__(self) -> Iterator[T]: ...


class ArrayND(Marker, Generic[T]):
    """An array of several axes. Fewer indices than axes give a view of the rest."""

    ndim: ClassVar[int]

    if TYPE_CHECKING:

        def __getitem__(self, index: Any) -> Any: ...
        def __setitem__(self, index: Any, value: T) -> None: ...


class Array2D(ArrayND[T]):
    """Annotates a parameter that is an array of two axes, passed by reference, as in `Array2D[f32]`."""

    ndim = 2


class Array3D(ArrayND[T]):
    """Annotates a parameter that is an array of three axes, passed by reference, as in `Array3D[f32]`."""

    ndim = 3


class Array4D(ArrayND[T]):
    """Annotates a parameter that is an array of four axes, passed by reference, as in `Array4D[f32]`."""

    ndim = 4


class Fixed(Marker, Generic[T, N]):
    """`Fixed[T, n]` is the type of exactly `n` elements of type `T`, which are passed by value.

    In a kernel, a list such as `[0.0] * 8` makes one, and so does `td.local`. On the host it is any sequence
    of that length. For a type checker, write `n` as `Literal[n]`.
    """

    if TYPE_CHECKING:

        def __getitem__(self, index: int) -> T: ...
        def __setitem__(self, index: int, value: T) -> None: ...
        def __iter__(self) -> Iterator[T]: ...
