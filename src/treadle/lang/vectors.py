"""Vectors and matrices on the host: small NumPy arrays with swizzles and constructors."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

import numpy as np

CLASSES: dict[tuple[np.dtype[Any], tuple[int, ...]], type[Shaped]] = {}
"""The vector and matrix classes, by the dtype of their components and their shape."""


def as_shaped(array: np.ndarray[Any, Any], *sources: Any) -> Any:
    """Views a result as a vector or a matrix, if it has such a shape. It is of `f64` only if a source is."""
    kind = array.dtype.kind
    is_double = kind == "f" and any(getattr(each, "component", None) is np.float64 for each in sources)
    dtype = np.dtype(f"{kind}{8 if is_double else 4}") if kind in "iuf" else array.dtype
    return array.view(CLASSES.get((dtype, array.shape), np.ndarray)) if array.ndim else array[()]


if TYPE_CHECKING:

    class _Components:
        """What a type checker sees: NumPy's own stubs would forget the class after each operator."""

        shape: tuple[int, ...]

        def __array__(self) -> np.ndarray[Any, Any]: ...
        def __len__(self) -> int: ...
        def __iter__(self) -> Any: ...
        def __getitem__(self, index: Any) -> Any: ...
        def __setitem__(self, index: Any, value: Any) -> None: ...
        def __getattr__(self, name: str) -> Any: ...
        def __neg__(self) -> Self: ...
        def __abs__(self) -> Self: ...
        def __add__(self, other: Any) -> Self: ...
        def __matmul__(self, other: Any) -> Any: ...
        def __lt__(self, other: Any) -> Any: ...

        __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __add__
        __floordiv__ = __mod__ = __pow__ = __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = __add__

else:

    class _Components(np.ndarray):
        def __array_wrap__(self, array, context=None, return_scalar=False):
            return as_shaped(array.view(np.ndarray), self, *(context[1] if context else ()))

        def __getitem__(self, index):
            found = self.view(np.ndarray)[index]
            return self.__array_wrap__(found) if isinstance(found, np.ndarray) else found

        def __matmul__(self, other):
            return as_shaped(np.asarray(self.view(np.ndarray) @ np.asarray(other)), self, other)

        def _rebind(self, other):
            """These are values, so `v += w` makes a new one and leaves other names alone."""
            return NotImplemented

        __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = __ipow__ = _rebind
        __iand__ = __ior__ = __ixor__ = __ilshift__ = __irshift__ = __imatmul__ = _rebind


def swizzle(name: str, size: int) -> list[int] | None:
    """The components that an attribute such as `zyx` names in a vector of this size."""
    for letters in ("xyzw"[:size], "rgba"[:size]):
        if 1 <= len(name) <= 4 and all(letter in letters for letter in name):
            return [letters.index(letter) for letter in name]
    return None


class Shaped(_Components):
    """A vector or matrix. It is built from nothing (zeros), one number (repeated), or all its components."""

    component: ClassVar[type[np.generic]] = np.float32
    extents: ClassVar[tuple[int, ...]]

    def __init_subclass__(
        cls, extents: tuple[int, ...] = (), component: type[np.generic] = np.float32
    ) -> None:
        if extents:
            cls.extents, cls.component = extents, component
            CLASSES[np.dtype(component), extents] = cls

    def __new__(cls, *parts: Any) -> Self:
        made = np.zeros(cls.extents, cls.component)
        if parts:
            numbers = np.concatenate([np.asarray(part).astype(cls.component).ravel() for part in parts])
            if numbers.size not in (1, made.size):
                raise TypeError(f"{cls.__name__} takes 1 or {made.size} components, not {numbers.size}")
            made.ravel()[:] = numbers
        return cast(Self, made.view(cls))


class Vector(Shaped):
    def __getattr__(self, name: str) -> Any:
        chosen = swizzle(name, len(self))
        if chosen is None:
            raise AttributeError(f"{type(self).__name__} has no component `{name}`")
        return self[chosen if len(chosen) > 1 else chosen[0]]

    def __setattr__(self, name: str, value: Any) -> None:
        chosen = swizzle(name, len(self))
        if chosen is None:
            super().__setattr__(name, value)
        else:
            self[chosen] = value


class vec2(Vector, extents=(2,)):
    """A vector of two `f32` components.

    Build it from all its components, from shorter vectors and numbers, from one number that is repeated, or
    from nothing for zeros. Arithmetic goes component by component. `v[0]` and `v.x` give a component, and a
    swizzle such as `v.yx` gives several. On the host it is a small NumPy array, and an array of vectors has
    one more axis.
    """


class vec3(Vector, extents=(3,)):
    """A vector of three `f32` components.

    Build it from all its components, from shorter vectors and numbers, from one number that is repeated, or
    from nothing for zeros. Arithmetic goes component by component. `v[0]` and `v.x` give a component, and a
    swizzle such as `v.yx` gives several. On the host it is a small NumPy array, and an array of vectors has
    one more axis.
    """


class vec4(Vector, extents=(4,)):
    """A vector of four `f32` components.

    Build it from all its components, from shorter vectors and numbers, from one number that is repeated, or
    from nothing for zeros. Arithmetic goes component by component. `v[0]` and `v.x` give a component, and a
    swizzle such as `v.yx` gives several. On the host it is a small NumPy array, and an array of vectors has
    one more axis.
    """


class ivec2(Vector, extents=(2,), component=np.int32):
    """A vector of two `i32` components.

    Build it from all its components, from shorter vectors and numbers, from one number that is repeated, or
    from nothing for zeros. Arithmetic goes component by component. `v[0]` and `v.x` give a component, and a
    swizzle such as `v.yx` gives several. On the host it is a small NumPy array, and an array of vectors has
    one more axis.
    """


class ivec3(Vector, extents=(3,), component=np.int32):
    """A vector of three `i32` components.

    Build it from all its components, from shorter vectors and numbers, from one number that is repeated, or
    from nothing for zeros. Arithmetic goes component by component. `v[0]` and `v.x` give a component, and a
    swizzle such as `v.yx` gives several. On the host it is a small NumPy array, and an array of vectors has
    one more axis.
    """


class ivec4(Vector, extents=(4,), component=np.int32):
    """A vector of four `i32` components.

    Build it from all its components, from shorter vectors and numbers, from one number that is repeated, or
    from nothing for zeros. Arithmetic goes component by component. `v[0]` and `v.x` give a component, and a
    swizzle such as `v.yx` gives several. On the host it is a small NumPy array, and an array of vectors has
    one more axis.
    """


class uvec2(Vector, extents=(2,), component=np.uint32):
    """A vector of two `u32` components.

    Build it from all its components, from shorter vectors and numbers, from one number that is repeated, or
    from nothing for zeros. Arithmetic goes component by component. `v[0]` and `v.x` give a component, and a
    swizzle such as `v.yx` gives several. On the host it is a small NumPy array, and an array of vectors has
    one more axis.
    """


class uvec3(Vector, extents=(3,), component=np.uint32):
    """A vector of three `u32` components.

    Build it from all its components, from shorter vectors and numbers, from one number that is repeated, or
    from nothing for zeros. Arithmetic goes component by component. `v[0]` and `v.x` give a component, and a
    swizzle such as `v.yx` gives several. On the host it is a small NumPy array, and an array of vectors has
    one more axis.
    """


class uvec4(Vector, extents=(4,), component=np.uint32):
    """A vector of four `u32` components.

    Build it from all its components, from shorter vectors and numbers, from one number that is repeated, or
    from nothing for zeros. Arithmetic goes component by component. `v[0]` and `v.x` give a component, and a
    swizzle such as `v.yx` gives several. On the host it is a small NumPy array, and an array of vectors has
    one more axis.
    """


class mat2(Shaped, extents=(2, 2)):
    """A row-major 2 by 2 matrix of `f32`.

    Build it from its elements row by row, from its rows, from one number that is repeated, or from nothing
    for zeros. `m[r, c]` is an element, `m[r]` a row and `m.T` the transpose. `@` is the matrix product, while
    `*` goes element by element. On the host it is a small NumPy array, and an array of matrices has two more
    axes.
    """


class mat3(Shaped, extents=(3, 3)):
    """A row-major 3 by 3 matrix of `f32`.

    Build it from its elements row by row, from its rows, from one number that is repeated, or from nothing
    for zeros. `m[r, c]` is an element, `m[r]` a row and `m.T` the transpose. `@` is the matrix product, while
    `*` goes element by element. On the host it is a small NumPy array, and an array of matrices has two more
    axes.
    """


class mat4(Shaped, extents=(4, 4)):
    """A row-major 4 by 4 matrix of `f32`.

    Build it from its elements row by row, from its rows, from one number that is repeated, or from nothing
    for zeros. `m[r, c]` is an element, `m[r]` a row and `m.T` the transpose. `@` is the matrix product, while
    `*` goes element by element. On the host it is a small NumPy array, and an array of matrices has two more
    axes.
    """


class dvec2(Vector, extents=(2,), component=np.float64):
    """A vector of two `f64` components.

    Build it from all its components, from shorter vectors and numbers, from one number that is repeated, or
    from nothing for zeros. Arithmetic goes component by component. `v[0]` and `v.x` give a component, and a
    swizzle such as `v.yx` gives several. On the host it is a small NumPy array, and an array of vectors has
    one more axis.
    """


class dvec3(Vector, extents=(3,), component=np.float64):
    """A vector of three `f64` components.

    Build it from all its components, from shorter vectors and numbers, from one number that is repeated, or
    from nothing for zeros. Arithmetic goes component by component. `v[0]` and `v.x` give a component, and a
    swizzle such as `v.yx` gives several. On the host it is a small NumPy array, and an array of vectors has
    one more axis.
    """


class dvec4(Vector, extents=(4,), component=np.float64):
    """A vector of four `f64` components.

    Build it from all its components, from shorter vectors and numbers, from one number that is repeated, or
    from nothing for zeros. Arithmetic goes component by component. `v[0]` and `v.x` give a component, and a
    swizzle such as `v.yx` gives several. On the host it is a small NumPy array, and an array of vectors has
    one more axis.
    """


class dmat2(Shaped, extents=(2, 2), component=np.float64):
    """A row-major 2 by 2 matrix of `f64`.

    Build it from its elements row by row, from its rows, from one number that is repeated, or from nothing
    for zeros. `m[r, c]` is an element, `m[r]` a row and `m.T` the transpose. `@` is the matrix product, while
    `*` goes element by element. On the host it is a small NumPy array, and an array of matrices has two more
    axes.
    """


class dmat3(Shaped, extents=(3, 3), component=np.float64):
    """A row-major 3 by 3 matrix of `f64`.

    Build it from its elements row by row, from its rows, from one number that is repeated, or from nothing
    for zeros. `m[r, c]` is an element, `m[r]` a row and `m.T` the transpose. `@` is the matrix product, while
    `*` goes element by element. On the host it is a small NumPy array, and an array of matrices has two more
    axes.
    """


class dmat4(Shaped, extents=(4, 4), component=np.float64):
    """A row-major 4 by 4 matrix of `f64`.

    Build it from its elements row by row, from its rows, from one number that is repeated, or from nothing
    for zeros. `m[r, c]` is an element, `m[r]` a row and `m.T` the transpose. `@` is the matrix product, while
    `*` goes element by element. On the host it is a small NumPy array, and an array of matrices has two more
    axes.
    """
