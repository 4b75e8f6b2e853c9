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
    i32, u32, i64, u64, u8 = np.int32, np.uint32, np.int64, np.uint64, np.uint8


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
    """`Array[T]`: a one-dimensional array of any length, passed by reference."""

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
    """`Array2D[T]`: an array of two axes, passed by reference."""

    ndim = 2


class Array3D(ArrayND[T]):
    """`Array3D[T]`: an array of three axes, passed by reference."""

    ndim = 3


class Array4D(ArrayND[T]):
    """`Array4D[T]`: an array of four axes, passed by reference."""

    ndim = 4


class Fixed(Marker, Generic[T, N]):
    """`Fixed[T, n]`: `n` elements, passed by value. For a type checker, write `n` as `Literal[n]`."""

    if TYPE_CHECKING:

        def __getitem__(self, index: int) -> T: ...
        def __setitem__(self, index: int, value: T) -> None: ...
        def __iter__(self) -> Iterator[T]: ...
