"""The kernel language's types: their layout in memory, and their values on the host."""

from __future__ import annotations

import math
import operator
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, make_dataclass
from enum import IntEnum
from functools import cached_property
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin
from weakref import WeakValueDictionary

import numpy as np

from treadle import ir
from treadle.lang.markers import Array, ArrayND, Fixed
from treadle.lang.vectors import CLASSES, Shaped, as_shaped

F32_OVERFLOW = 2.0**128 - 2.0**103
"""The least magnitude that rounds to infinity."""


class ValueType:
    """A type that is passed by value. Two are equal if they are built from the same parts."""

    dtype: np.dtype[Any]
    """On the host, the dtype of an array of these."""
    shape: tuple[int, ...] = ()
    """On the host, the trailing axes of an array of these."""
    itemsize: int
    alignment: int
    count: int = 1
    """The number of leaves, which are the scalars that a value consists of."""
    _key: tuple[object, ...]

    def __eq__(self, other: object) -> bool:
        return self is other or (type(other) is type(self) and self._key == other._key)

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return str(self)

    def parts(self) -> Sequence[tuple[int, ValueType]]:
        """The byte offset and type of each component, row, element or field."""
        return ()

    @cached_property
    def leaves(self) -> tuple[tuple[int, ir.ScalarType], ...]:
        """The byte offset and storage type of every scalar."""
        return tuple((base + at, leaf) for base, part in self.parts() for at, leaf in part.leaves)

    @cached_property
    def unit(self) -> ir.ScalarType | None:
        """The type that all its leaves have, or None if they differ."""
        kinds = {leaf for _, leaf in self.leaves}
        return kinds.pop() if len(kinds) == 1 else None

    def flatten(self, value: Any) -> list[ir.Number]:
        """Takes a host value apart into leaves. Raises `TypeError` or `OverflowError` if it does not fit."""
        parts = self.parts()
        is_array = isinstance(value, np.ndarray) and value.ndim > 0
        if not (is_array or isinstance(value, Sequence)) or len(value) != len(parts):
            raise TypeError(f"expected {self}, which has {len(parts)} items, but got {_shown(value)}")
        return [number for (_, part), item in zip(parts, value, strict=True) for number in part.flatten(item)]

    @abstractmethod
    def build(self, numbers: Sequence[ir.Number]) -> Any:
        """Makes the host value that has these leaves."""

    def _build_parts(self, numbers: Sequence[ir.Number]) -> Iterator[Any]:
        start = 0
        for _, part in self.parts():
            yield part.build(numbers[start : start + part.count])
            start += part.count

    def pack(self, numbers: Sequence[ir.Number]) -> np.ndarray[Any, Any]:
        """A NumPy array of `dtype` and `shape` with these leaves."""
        memory = np.zeros(self.itemsize, np.uint8)
        for (offset, leaf), number in zip(self.leaves, numbers, strict=True):
            memory[offset : offset + leaf.size].view(leaf.dtype)[0] = number
        return memory.view(self.dtype).reshape(self.shape)


def _shown(value: object) -> str:
    if isinstance(value, np.ndarray):
        return f"an array of {value.dtype} with shape {value.shape}"
    if isinstance(value, (list, tuple)):
        return f"a {type(value).__name__} of {len(value)}"
    if isinstance(value, (float, np.number)):
        return f"the {type(value).__name__} {value}"
    if hasattr(type(value), "__dlpack__") and getattr(value, "ndim", None) == 0:
        return f"a {type(value).__name__} with no axes (pass its item(), or td.resident(value)[0])"
    return f"a value of type {type(value).__name__}"


class NumberType(ValueType):
    """A scalar type. Get one from `scalar_type`, which keeps one object for each."""

    def __init__(self, scalar: ir.ScalarType) -> None:
        self.scalar = scalar
        self.dtype = scalar.dtype
        self.itemsize = self.alignment = scalar.size
        self.leaves = ((0, scalar),)
        self._key = (scalar,)

    def __str__(self) -> str:
        return self.scalar.name

    def flatten(self, value: Any) -> list[ir.Number]:
        scalar = self.scalar
        if isinstance(value, np.ndarray) and not value.ndim:
            value = value[()]
        if scalar.is_float:
            if not isinstance(value, (float, int, np.floating, np.integer, np.bool_)):
                raise TypeError(f"expected {self}, but got {_shown(value)}")
            number = float(value)
            if scalar is ir.F32 and F32_OVERFLOW <= abs(number) < math.inf:
                raise OverflowError(f"{value} does not fit f32; declare it as f64")
            return [number]
        if scalar is ir.BOOL:
            if not isinstance(value, (bool, np.bool_)):
                raise TypeError(f"expected bool, but got {_shown(value)}; convert it with bool()")
            return [bool(value)]
        if not isinstance(value, (int, np.integer, np.bool_)):
            remedy = "; convert it with int()" if isinstance(value, (float, np.floating)) else ""
            raise TypeError(f"expected {self}, but got {_shown(value)}{remedy}")
        whole = int(value)
        if not scalar.lowest <= whole <= scalar.highest:
            raise OverflowError(
                f"{whole} does not fit {self}, which holds {scalar.lowest} to {scalar.highest}"
            )
        return [whole]

    def build(self, numbers: Sequence[ir.Number]) -> Any:
        return self.dtype.type(numbers[0])


_SCALARS = {scalar: NumberType(scalar) for scalar in ir.BY_DTYPE.values()}


def scalar_type(scalar: ir.ScalarType) -> NumberType:
    return _SCALARS[scalar]


class WeakType(NumberType):
    """A parameter that is annotated `int` or `float`, and so has no width of its own.

    As declared its scalar has 32 bits. For one call, it is the widest in which the argument can be passed.
    """


class EnumType(NumberType):
    """An `IntEnum`, stored as i32."""

    def __init__(self, cls: type[IntEnum]) -> None:
        super().__init__(ir.I32)
        if not all(ir.I32.lowest <= member <= ir.I32.highest for member in cls):
            raise TypeError(f"the members of {cls.__name__} must fit i32")
        self.cls = cls
        self._key = (cls,)

    def __str__(self) -> str:
        return self.cls.__name__

    def flatten(self, value: Any) -> list[ir.Number]:
        numbers = super().flatten(value)
        foreign = isinstance(value, IntEnum) and not isinstance(value, self.cls)
        if foreign or not isinstance(self.build(numbers), self.cls):
            raise TypeError(f"expected a member of {self}, but got {value!r}")
        return numbers

    def build(self, numbers: Sequence[ir.Number]) -> Any:
        """Gives the member, or a plain number if memory holds one that the class does not name."""
        try:
            return self.cls(int(numbers[0]))
        except ValueError:
            return np.int32(numbers[0])


class EncodedType(ValueType):
    """One of NumPy's numbers that the IR has no scalar for. Its leaves are the pieces that memory holds.

    Those are the two parts of a complex number, or the bytes of an `int8`, `int16`, `uint16` or `float16`.
    """

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.is_complex = dtype.kind == "c"
        self.piece = ir.BY_DTYPE[np.finfo(dtype).dtype] if self.is_complex else ir.U8
        self.dtype, self.itemsize, self.alignment = dtype, dtype.itemsize, dtype.alignment
        self.count = dtype.itemsize // self.piece.size
        self.leaves = tuple((at * self.piece.size, self.piece) for at in range(self.count))
        self._key = (dtype,)

    def __str__(self) -> str:
        return self.dtype.name

    def flatten(self, value: Any) -> list[ir.Number]:
        if isinstance(value, np.ndarray) and not value.ndim:
            value = value[()]
        is_number = isinstance(value, (int, float, complex, np.number, np.bool_))
        if not (is_number and _KINDS.index(np.result_type(value).kind) <= _KINDS.rindex(self.dtype.kind)):
            raise TypeError(f"expected {self}, but got {_shown(value)}")
        with np.errstate(over="ignore"):
            held = np.array([value.item() if isinstance(value, np.generic) else value], self.dtype)
        numbers: list[ir.Number] = held.view(self.piece.dtype).tolist()
        return numbers

    def build(self, numbers: Sequence[ir.Number]) -> Any:
        return np.array(numbers, self.piece.dtype).view(self.dtype)[0]


class WeakComplex(EncodedType):
    """The type of an argument that is one of Python's own complex numbers."""


_KINDS = "buiufc"
"""NumPy's kinds of number. Each converts to those after it, and the two kinds of integer to each other."""
_ENCODED = {dtype: EncodedType(dtype) for dtype in map(np.dtype, ["i1", "i2", "u2", "f2", "c8", "c16"])}


class SequenceType(ValueType):
    """`length` elements of one type, with no gaps."""

    def __init__(self, element: ValueType, length: int) -> None:
        self.element = element
        self.length = length
        self.dtype = element.dtype
        self.shape = (length, *element.shape)
        self.itemsize = length * element.itemsize
        self.alignment = element.alignment
        self.count = length * element.count
        self.unit = element.unit
        self._key = (element, length)

    def parts(self) -> Sequence[tuple[int, ValueType]]:
        return [(position * self.element.itemsize, self.element) for position in range(self.length)]

    def build(self, numbers: Sequence[ir.Number]) -> Any:
        return self.pack(numbers) if self.dtype.names else np.array(numbers, self.dtype).reshape(self.shape)


class FixedType(SequenceType):
    def __str__(self) -> str:
        return f"Fixed[{self.element}, {self.length}]"


class ShapedType(SequenceType):
    """A vector or a matrix. Those of other scalars than f32, f64, i32 and u32 arise only inside kernels."""

    scalar: ir.ScalarType

    def __str__(self) -> str:
        if cls := CLASSES.get((self.dtype, self.shape)):
            return cls.__name__
        return f"{'vec' if len(self.shape) == 1 else 'mat'}{self.length} of {self.scalar}"

    def build(self, numbers: Sequence[ir.Number]) -> Any:
        return as_shaped(super().build(numbers), CLASSES.get((self.dtype, self.shape)))


class VectorType(ShapedType):
    def __init__(self, scalar: ir.ScalarType, length: int) -> None:
        super().__init__(scalar_type(scalar), length)
        self.scalar = scalar


class MatrixType(ShapedType):
    """A square matrix, as a sequence of its rows."""

    def __init__(self, scalar: ir.ScalarType, length: int) -> None:
        super().__init__(VectorType(scalar, length), length)
        self.scalar = scalar


class RecordType(ValueType):
    """Items of any types, each laid out at a multiple of its alignment."""

    def __init__(self, names: Sequence[str], items: Sequence[ValueType]) -> None:
        self.names = tuple(names)
        self.items = tuple(items)
        self.offsets: list[int] = []
        end = 0
        for item in items:
            self.offsets.append(end + -end % item.alignment)
            end = self.offsets[-1] + item.itemsize
        self.alignment = max([4, *(item.alignment for item in items)])
        self.itemsize = end + -end % self.alignment
        self.count = sum(item.count for item in items)
        formats = [(item.dtype, item.shape) if item.shape else item.dtype for item in items]
        layout: Any = {"names": names, "formats": formats, "offsets": self.offsets, "itemsize": self.itemsize}
        self.dtype = np.dtype(layout)

    def parts(self) -> Sequence[tuple[int, ValueType]]:
        return list(zip(self.offsets, self.items, strict=True))


class TupleType(RecordType):
    def __init__(self, items: Sequence[ValueType]) -> None:
        super().__init__([f"f{position}" for position in range(len(items))], items)
        self._key = self.items

    def __str__(self) -> str:
        return f"tuple[{', '.join(map(str, self.items))}]"

    def build(self, numbers: Sequence[ir.Number]) -> Any:
        return tuple(self._build_parts(numbers))


_STRUCTS: WeakValueDictionary[np.dtype[Any], StructType] = WeakValueDictionary()
"""For each layout, the struct that was declared with it last, so that a dtype can name a struct."""


class StructType(RecordType):
    """The type of a `@td.struct` class, which keeps it as `__treadle_type__`."""

    def __init__(self, cls: type, fields: Mapping[str, ValueType]) -> None:
        super().__init__(list(fields), list(fields.values()))
        # Equal to the plain dtype, but its elements have attributes, so `py_func` can run `a[i].field`.
        self.dtype = np.dtype((np.record, self.dtype))
        self.cls = cls
        self._key = (cls,)
        _STRUCTS[self.dtype] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return StructType, (self.cls, dict(zip(self.names, self.items, strict=True)))

    def __str__(self) -> str:
        return self.cls.__name__

    def flatten(self, value: Any) -> list[ir.Number]:
        if isinstance(value, self.cls):
            held = [getattr(value, name) for name in self.names]
        elif isinstance(value, (np.void, np.ndarray)) and not value.ndim and value.dtype.names == self.names:
            held = [value[name] for name in self.names]
        else:
            raise TypeError(f"expected {self}, but got {_shown(value)}")
        numbers: list[ir.Number] = []
        for name, item, field in zip(self.names, self.items, held, strict=True):
            try:
                numbers += item.flatten(field)
            except (TypeError, OverflowError) as error:
                raise type(error)(f"field `{name}`: {error}") from None
        return numbers

    def build(self, numbers: Sequence[ir.Number]) -> Any:
        made: object = object.__new__(self.cls)
        vars(made).update(zip(self.names, self._build_parts(numbers), strict=True))
        return made


@dataclass(frozen=True)
class ArrayType:
    element: ValueType | TypeVar
    ndim: int

    def __str__(self) -> str:
        element = self.element.__name__ if isinstance(self.element, TypeVar) else self.element
        return f"Array{f'{self.ndim}D' if self.ndim > 1 else ''}[{element}]"


@dataclass(frozen=True)
class LaidOutArray(ArrayType):
    """An array argument that is used where it lies, although it is not in row-major order or not alone."""

    order: tuple[int, ...]
    """Its axes, from the one with the longest stride to the one with the shortest."""
    is_strided: bool = False
    """Whether it has gaps. It is then passed as a flat array, with an offset and strides."""
    has_unit_stride: bool = False
    """If it is strided, whether neighbours along its last axis in `order` are neighbours in memory."""
    shares: str | None = None
    """The earlier parameter whose memory it is a view of."""


@dataclass(frozen=True)
class GenericFixed:
    """A parameter of type `Fixed[T, n]`, where `T` is a type variable."""

    element: TypeVar
    length: int


_BUILTINS = {float: ir.F32, int: ir.I32, bool: ir.BOOL}
_ARRAYS = "Array[T], Array2D[T], Array3D[T], ArrayND[T] or Fixed[T, n]"
_CHOICES = "use a number type such as f32 or np.int16, a vector, a matrix, an IntEnum or a @td.struct class"


def resolve(annotation: Any, bindings: Mapping[TypeVar, ValueType] | None = None) -> ValueType | ArrayType:
    """Gives the type that an annotation or a dtype names. A `TypeVar` must be bound, or be an element."""
    if isinstance(annotation, (ValueType, ArrayType)):
        return annotation
    if isinstance(annotation, TypeVar) and bindings and annotation in bindings:
        return bindings[annotation]
    if isinstance(annotation, np.dtype):
        return _from_dtype(annotation)
    if type(annotation).__name__ == "TypeAliasType":
        return resolve(annotation.__value__, bindings)
    origin = get_origin(annotation)
    if origin is not None:
        return _from_generic(annotation, origin, get_args(annotation), bindings or {})
    if isinstance(annotation, str):
        return _from_dtype(np.dtype(annotation))
    if isinstance(annotation, type):
        if annotation in _BUILTINS:
            return scalar_type(_BUILTINS[annotation])
        if issubclass(annotation, np.generic):
            return _from_dtype(np.dtype(annotation))
        if issubclass(annotation, Shaped):
            return _repeated(resolve_value(annotation.component), annotation.extents)
        if issubclass(annotation, IntEnum):
            return EnumType(annotation)
        if isinstance(declared := vars(annotation).get("__treadle_type__"), ValueType):
            return declared
        if issubclass(annotation, (Array, ArrayND)):
            raise TypeError(f"{annotation.__name__} needs an element type, as in {annotation.__name__}[f32]")
        if annotation is np.ndarray:
            raise TypeError(
                "np.ndarray gives no element type or rank; use Array[f32], Array2D[f32] and so on"
            )
    raise TypeError(
        f"{getattr(annotation, '__name__', None) or repr(annotation)} is not a kernel type; {_CHOICES}"
    )


def resolve_value(annotation: Any, bindings: Mapping[TypeVar, ValueType] | None = None) -> ValueType:
    """As `resolve`, but refuses an array, which has no fixed size."""
    found = resolve(annotation, bindings)
    if isinstance(found, ArrayType):
        raise TypeError(f"{found} has no size, so it cannot be part of another type; use Fixed[T, n]")
    return found


def _from_generic(
    annotation: Any, origin: Any, arguments: tuple[Any, ...], bindings: Mapping[TypeVar, ValueType]
) -> ValueType | ArrayType:
    if origin is Annotated:
        return resolve(arguments[0], bindings)
    if origin is tuple and arguments:
        return TupleType([resolve_value(item, bindings) for item in arguments])
    if origin is Fixed and len(arguments) == 2:
        element, length = arguments
        return fixed_type(resolve_value(element, bindings), length)
    if isinstance(origin, type) and issubclass(origin, (Array, ArrayND)) and len(arguments) == 1:
        element = arguments[0]
        is_open = isinstance(element, TypeVar) and element not in bindings
        return ArrayType(element if is_open else resolve_value(element, bindings), origin.ndim)
    raise TypeError(f"{annotation} is not a kernel type; write {_ARRAYS}, or {_CHOICES}")


def fixed_type(element: ValueType, length: Any) -> FixedType:
    length = get_args(length)[0] if get_origin(length) is Literal else length
    if not isinstance(length, (int, np.integer)) or not 0 < int(length) * element.itemsize < 1 << 31:
        raise TypeError(f"the size of a Fixed must be a positive integer, for under 2 GiB, not {length!r}")
    return FixedType(element, operator.index(length))


def _repeated(element: ValueType, shape: tuple[int, ...]) -> ValueType:
    """The type of a NumPy subarray: a vector or matrix where one has that shape, else a `Fixed`."""
    if not shape:
        return element
    if isinstance(element, NumberType) and (element.dtype, shape) in CLASSES:
        return (VectorType if len(shape) == 1 else MatrixType)(element.scalar, shape[0])
    return fixed_type(_repeated(element, shape[1:]), shape[0])


def _from_dtype(dtype: np.dtype[Any]) -> ValueType:
    if not dtype.isnative:
        dtype = dtype.newbyteorder("=")
    if dtype in ir.BY_DTYPE:
        return scalar_type(ir.BY_DTYPE[dtype])
    if dtype in _ENCODED:
        return _ENCODED[dtype]
    if dtype.subdtype:
        return _repeated(_from_dtype(dtype.base), dtype.shape)
    if not dtype.names:
        raise TypeError(f"{dtype} is not a kernel type; {_CHOICES}")
    known = _STRUCTS.get(dtype)
    if known is not None:
        return known
    made = StructType(make_dataclass("record", dtype.names), {n: _from_dtype(dtype[n]) for n in dtype.names})
    if made.dtype != dtype:
        raise TypeError(f"the fields of {dtype} are not aligned; declare a @td.struct and use its `dtype`")
    return made


def type_of(value: object) -> ValueType:
    """The type that a host value has when nothing else says."""
    if isinstance(value, Shaped):
        return _repeated(resolve_value(value.component), value.shape)
    if isinstance(value, np.generic):
        return _from_dtype(value.dtype)
    if isinstance(value, tuple) and value:
        return TupleType([type_of(item) for item in value])
    try:
        return resolve_value(type(value))
    except TypeError:
        raise TypeError(
            f"expected a number, vector, matrix, enum or struct, but got {_shown(value)}"
        ) from None
