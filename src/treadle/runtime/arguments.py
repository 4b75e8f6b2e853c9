"""Checks a call's arguments against a kernel's parameters, and takes them apart into operands."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from treadle import ir
from treadle.errors import TierError
from treadle.frontend import ParameterSpec
from treadle.frontend.signatures import INFERRED, BundleSpec, InferredType, field_annotations, item_type
from treadle.lang.bundles import BundleType, fields_of, is_record
from treadle.lang.callables import CallableType, Constant
from treadle.lang.types import (
    ArrayType,
    GenericFixed,
    LaidOutArray,
    ShapedType,
    ValueType,
    WeakComplex,
    WeakType,
    fixed_type,
    resolve_value,
    scalar_type,
    type_of,
)
from treadle.lang.vectors import Shaped
from treadle.runtime import host_arrays, layouts
from treadle.runtime.foreign import ForeignStorage
from treadle.runtime.operands import Operands, host_numbers
from treadle.runtime.residents import Resident, ResidentView, array_view
from treadle.runtime.scalars import Scalar, WeakScalar, as_snapshot, fitted, widening_of
from treadle.runtime.storage import Storage
from treadle.runtime.striding import Strided, slices_overlap

_MOST_ITEMS = 64
_CAPTURED = ParameterSpec("a captured array", INFERRED)


class Composite:
    """An argument that is made of Residents, and whose `_elements` pass as an array."""

    __slots__ = ("__weakref__", "_elements")
    _elements: Resident

    def _as_array(self, concrete: ArrayType, into: Binding) -> ArrayType:
        """Binds what accompanies the elements, such as a count, and returns the parameter's concrete type."""
        return concrete


class ArrayArgument(NamedTuple):
    name: str
    value: Any
    array: Resident | host_arrays.HostArray
    strided: Strided | None
    buffer: int
    """The position of the operand that it lies in."""


class Binding(Operands):
    """The operands of one call, and the concrete type of each parameter."""

    def __init__(
        self,
        subject: str,
        parameters: Sequence[ParameterSpec],
        args: Sequence[Any],
        groups: Mapping[str, Any] | None = None,
        *,
        copies_slices: bool = False,
        is_jit: bool = False,
    ) -> None:
        """With `groups`, from `layouts.groups_of`, even annotated arrays are passed where they lie."""
        super().__init__(is_queued=False)
        self._groups, self._copies_slices = groups, copies_slices
        self.given: list[ArrayArgument] = []
        """The arrays as the caller gave them."""
        self._subject = subject
        self.names: list[str] = []
        self.variables: dict[TypeVar, ValueType] = {}
        self.types: list[Any] = []
        self._headers: dict[tuple[Storage, int], str] = {}
        self._read_only: dict[str, str] = {}
        self._is_nested = False
        """Whether the next value is an item of a bundle."""
        self.is_jit = is_jit
        self.settled: dict[str, ValueType] = {}
        """By name, the type in which the function takes each `int` or `float`."""
        self._offers: list[tuple[int, int, ParameterSpec, Any]] = []
        self.pairs = pairs = list(zip(parameters, args, strict=True))
        try:
            self.bind_all(pairs, self.types)
        except TierError:
            raise
        except (TypeError, OverflowError, ValueError) as error:
            raise self._refusal(self._parameter.name, error, type(error)) from None

    def bind_all(self, pairs: Sequence[tuple[ParameterSpec, Any]], types: list[Any]) -> list[Any]:
        """Binds values that share their type variables, and appends their concrete types."""
        for self._parameter, value in sorted(filter(_is_generic, pairs), key=_precedence):
            self._infer(self._parameter.type, value)
        for self._parameter, value in pairs:
            types.append(bind(self._parameter.type, value, self))
        return types

    def offer(self, value: Any) -> None:
        """Reserves a place for an `int` or `float` argument, whose width the translation will decide."""
        self._offers.append((len(self.numbers), len(self.types), self._parameter, value))
        self.numbers.append(None)

    def settle(self, types: Sequence[ir.ScalarType]) -> None:
        """Converts the offered arguments to the types in which the translated function takes them."""
        for position, index, parameter, value in self._offers:
            self._parameter, taken = parameter, scalar_type(types[position])
            try:
                _bind_value(taken, value, self)
            except (TypeError, OverflowError) as error:
                raise self._refusal(parameter.name, error, type(error)) from None
            self.numbers[position], self.settled[parameter.name] = self.numbers.pop(), taken
            if isinstance(self.types[index], WeakType):
                self.types[index] = taken

    def _infer(self, declared: Any, value: Any) -> None:
        variable = _element(declared)
        if variable in self.variables:
            return
        if isinstance(declared, GenericFixed) and isinstance(value, (list, tuple, np.ndarray)) and len(value):
            value = value[0]
        if isinstance(declared, ArrayType):
            array = array_of(value, declared)
            found = resolve_value(np.dtype((host_arrays.native(array.dtype), array.shape[declared.ndim :])))
        elif type(value) is np.ndarray:
            found = resolve_value(np.dtype((value.dtype, value.shape)))
        else:
            value = as_snapshot(value)
            found = value._type if isinstance(value, Scalar) else type_of(value)
        allowed = [resolve_value(each) for each in variable.__constraints__]
        if allowed and found not in allowed:
            raise TypeError(f"{variable.__name__} must be one of {', '.join(map(str, allowed))}, not {found}")
        self.variables[variable] = found

    def add_array(self, array: Storage | host_arrays.HostArray, extents: Sequence[int] = ()) -> None:
        self.arrays.append(array)
        self.names.append(self._parameter.name)
        self.numbers += extents
        self.is_queued |= isinstance(array, Storage)

    def add_in_place(self, value: Any, array: Any, element: ValueType, *, may_stay: bool) -> ArrayType:
        """Adds an array of these elements. If it `may_stay`, a layout other than row-major needs no copy."""
        name, rank = self._parameter.name, array.ndim - len(element.shape)
        may_stay = may_stay or self._groups is not None or isinstance(array, ResidentView)
        may_stay &= not (self._copies_slices and isinstance(array, ResidentView))
        strided = (
            layouts.strided_of(array, element) if may_stay and self._parameter is not _CAPTURED else None
        )
        if strided:
            type, operand, numbers = layouts.passed(
                name, array, element, strided, (self._groups or {}).get(name)
            )
        else:
            operand = array._live_storage() if isinstance(array, Resident) else array
            type, numbers = ArrayType(element, rank), array.shape[:rank]
        buffer = len(self.arrays) if operand is not None else self.names.index(getattr(type, "shares", ""))
        self.given.append(ArrayArgument(name, value, array, strided, buffer))
        if operand is None:
            self.numbers += numbers
        else:
            self.add_array(operand, numbers)
        return type

    def add_captured(self, arrays: Sequence[Any]) -> None:
        """Adds the arrays that the function takes from outside, which come after its arguments."""
        self._parameter = _CAPTURED
        for value in arrays:
            array = array_of(value, INFERRED)
            array = array if array.ndim else array.reshape(1)
            self.add_in_place(value, array, resolve_value(array.dtype), may_stay=False)

    @property
    def hints(self) -> list[Any]:
        """The numbers that the host has, those that are only offered included, and None for the others."""
        numbers = list(self.numbers)
        for position, _, _, value in self._offers:
            numbers[position] = value.item() if isinstance(value, (np.generic, np.ndarray)) else value
        return host_numbers(numbers)

    def overlapping(self, writes: Sequence[bool]) -> dict[str, Any]:
        given = self.given
        if len(given) < 2 or not any(writes[: len(self.arrays)]):
            return {}
        names, _, arrays, places, buffers = zip(*given, strict=True)
        return layouts.groups_of(names, arrays, places, [writes[each] for each in buffers])

    def has_disjoint_slices(self, writes: Sequence[bool]) -> bool:
        """Whether it has several slices of one Resident, of which one is written and meets no other."""
        slices = [(x.strided, writes[x.buffer]) for x in self.given if x.strided and x.strided.memory]
        pairs = [
            (ours, theirs)
            for (ours, is_written), (theirs, is_written_too) in itertools.combinations(slices, 2)
            if ours.memory is theirs.memory and (is_written or is_written_too)
        ]
        return bool(pairs) and not any(ours.meets(theirs) for ours, theirs in pairs)

    def add_header(self, header: Resident, maximum: int) -> str | None:
        """Adds the Resident that holds a count, or else names the earlier parameter that brought it."""
        storage = header._live_storage()
        if (storage, maximum) in self._headers:
            return self._headers[storage, maximum]
        self._headers[storage, maximum] = self._parameter.name
        self.add_array(storage)
        return None

    def forbid_writing(self, problem: str) -> None:
        self._read_only[self._parameter.name] = problem

    def check_sharing(self, writes: Sequence[bool]) -> None:
        """Refuses a written array that overlaps another, since the race proof assumes that none does."""
        # The span that an array with gaps is passed as may meet another, though their elements do not.
        gapped = {x.buffer: x.array for x in self.given if x.strided and isinstance(x.array, np.ndarray)}
        seen = [gapped.get(at, array) for at, array in enumerate(self.arrays)]
        arrays = list(zip(self.names, seen, writes, strict=False))
        if slices_overlap(seen, writes):
            raise TypeError(
                f"{self._subject} writes a Resident, and is given a slice of it; pass td.copy() of one"
            )
        for name, array, is_written in arrays:
            if is_written and name in self._read_only:
                raise self._refusal(name, self._read_only[name])
            if is_written and type(array) is not Storage and (memory := _memory_of(array)) is not None:
                if not memory.flags.writeable:
                    copy = "np.array(a)" if memory is array else "td.resident(a)"
                    raise self._refusal(
                        name, f"the kernel writes it, but it is read-only; pass a copy, `{copy}`"
                    )
                if host_arrays.overlaps_itself(memory):
                    raise self._refusal(name, "the kernel writes it, but its elements overlap; pass a copy")
        for (first, a, writes_a), (second, b, writes_b) in itertools.combinations(arrays, 2):
            if not (writes_a or writes_b):
                continue
            written, other = (first, second) if writes_a else (second, first)
            if a is b and type(a) is Storage:
                raise self._refusal(
                    second,
                    f"the same Resident is passed for `{first}` too, and the kernel writes `{written}`; "
                    f"pass td.copy() of it for `{other}`, or give the kernel one parameter for both",
                )
            if (
                (x := _memory_of(a)) is not None
                and (y := _memory_of(b)) is not None
                and host_arrays.overlap(x, y)
            ):
                raise self._refusal(
                    written, f"the kernel writes it, but it overlaps `{other}`; pass a copy of one"
                )

    def _refusal(self, name: str, problem: object, error: type[Exception] = TypeError) -> Exception:
        return error(f"{self._subject}, parameter `{name}`: {problem}")


def _memory_of(array: Storage | host_arrays.HostArray) -> host_arrays.HostArray | None:
    """Returns an array with the address of this one's memory, unless only Treadle can reach that."""
    return array.exposed if isinstance(array, Storage) else array


def _element(declared: Any) -> Any:
    return declared.element if isinstance(declared, (ArrayType, GenericFixed)) else declared


def in_order(
    subject: str, signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, ...]:
    """Returns one argument for each parameter, in their order, with the defaults filled in."""
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{subject}: {error}; it takes ({', '.join(signature.parameters)})") from None
    bound.apply_defaults()
    return tuple(bound.arguments.values())


def is_repeatable(types: Sequence[Any], args: Sequence[Any]) -> bool:
    """Whether the arguments' classes, and the Residents' shapes and dtypes, decide all that binding does."""
    return all(
        type(concrete) is ArrayType
        if type(value) is Resident
        else type(value) in (int, float, bool) and isinstance(concrete, ValueType)
        for concrete, value in zip(types, args, strict=True)
    )


def bound_again(types: Sequence[Any], args: Sequence[Any]) -> Operands | None:
    """Binds arguments like those that gave `types`, quickly. Returns None if they need a full check."""
    made = Operands()
    for concrete, value in zip(types, args, strict=True):
        if type(value) is Resident:
            made.arrays.append(value._storage)
            made.numbers += value._shape[: concrete.ndim]
        else:
            try:
                made.numbers += concrete.flatten(value)
            except (TypeError, OverflowError):
                return None
    made.is_queued = bool(made.arrays)
    return made if len(set(made.arrays)) == len(made.arrays) else None


def widest_type(declared: WeakType, value: Any) -> WeakType:
    """Returns an `int` or `float` parameter's type: 64 bits, unless 32 surely hold the argument."""
    scalar = declared.scalar
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value[()]
    if widening_of(value):
        return WeakType(ir.F64 if scalar.is_float else ir.I64)
    if scalar.is_float:
        return WeakType(ir.F32 if getattr(value, "dtype", None) == np.float32 else ir.F64)
    if isinstance(value, Scalar):
        return WeakType({"i8": ir.I64, "u4": ir.I64, "u8": ir.U64}.get(value.dtype.str[1:], ir.I32))
    if not isinstance(value, (int, np.integer)) or ir.I32.lowest <= value <= ir.I32.highest:
        return declared
    return WeakType(ir.U64 if value > ir.I64.highest else ir.I64)


def _is_generic(pair: tuple[ParameterSpec, Any]) -> bool:
    return isinstance(_element(pair[0].type), TypeVar)


def _precedence(pair: tuple[ParameterSpec, Any]) -> int:
    """Arrays fix a type variable first, and Python's numbers last, as literals would."""
    return 0 if isinstance(pair[0].type, ArrayType) else {float: 2, int: 3}.get(type(pair[1]), 1)


def array_of(value: Any, declared: object) -> Resident | host_arrays.HostArray:
    value = value._elements if isinstance(value, Composite) else value
    if (array := array_view(value)) is None:
        raise TypeError(f"expected {declared}, but got {host_arrays.why_no_array(value)}")
    return array


@functools.singledispatch
def bind(declared: Any, value: Any, into: Binding) -> Any:
    """Adds one argument's operands, and gives its concrete type. Each kind of parameter registers here."""
    return bind(into.variables[declared], value, into)


@bind.register
def _bind_array(declared: ArrayType, value: Any, into: Binding) -> ArrayType:
    element = into.variables[declared.element] if isinstance(declared.element, TypeVar) else declared.element
    concrete = ArrayType(element, declared.ndim)
    array = array_of(value, concrete)
    if host_arrays.native(array.dtype) != element.dtype:
        wanted = f"{element}.dtype" if element.dtype.names else f"np.{element.dtype}"
        convert = f"`td.resident(..., {wanted})`" if isinstance(array, Resident) else f"`.astype({wanted})`"
        fix = f"convert it with {convert}"
        fix = (
            f"convert it to {element.dtype} in its own library"
            if isinstance(array, Resident) and isinstance(array._storage, ForeignStorage)
            else fix
        )
        raise TypeError(
            f"expected {concrete}, but the array holds {array.dtype}; {fix}, or change the annotation"
        )
    if array.ndim != declared.ndim + len(element.shape) or array.shape[declared.ndim :] != element.shape:
        axes = [*"ijkl"[: declared.ndim], *map(str, element.shape)]
        raise TypeError(
            f"expected {concrete}, of shape ({', '.join(axes)}{',' * (len(axes) == 1)}), but the "
            f"array has shape {array.shape}; reshape it, or change the annotation"
        )
    host_arrays.require_size(array.shape)
    if isinstance(value, Composite):
        into.add_array(value._elements._live_storage(), array.shape[: declared.ndim])
        return value._as_array(concrete, into)
    return into.add_in_place(value, array, element, may_stay=False)


def _type_of_argument(value: Any) -> ValueType:
    try:
        return type_of(value)
    except TypeError:
        is_random = "random" in type(value).__module__
        remedy = "draw the numbers first, and pass those" if is_random else "put several in a @dataclass"
        raise TypeError(
            f"a {type(value).__name__} cannot be passed to compiled code, which takes arrays, numbers, "
            f"strings, functions, tuples and dataclasses; {remedy}"
        ) from None


@bind.register
def _bind_inferred(declared: InferredType, value: Any, into: Binding) -> Any:
    """A parameter with no annotation takes its argument's type."""
    if is_record(type(value)):
        return _bind_bundle(BundleSpec(type(value)), value, into)
    if (
        value is None
        or isinstance(value, (str, type, np.dtype))
        or (callable(value) and not hasattr(value, "dtype"))
    ):
        return Constant(value)
    if isinstance(value, (tuple, list)):
        return _bind_bundle(BundleSpec(type(value)), value, into)
    if isinstance(value, Composite):
        raise TypeError(f"a {type(value).__name__} needs an annotation, such as `Array[f32]`")
    value = as_snapshot(value)
    if type(value) in (int, float) or isinstance(value, WeakScalar):
        is_float = (value.dtype.kind == "f") if isinstance(value, Scalar) else type(value) is float
        return _bind_weak(WeakType(ir.F32 if is_float else ir.I32), value, into)
    if type(value) is complex:
        return _bind_value(WeakComplex(np.dtype(complex)), value, into)
    if isinstance(value, Scalar):
        return _bind_value(value._type, value, into)
    if isinstance(value, (Shaped, bytes)) or (array := array_view(value)) is None:
        return _bind_value(_type_of_argument(value), value, into)
    element = resolve_value(host_arrays.native(array.dtype))
    if not array.ndim and isinstance(value, np.ndarray) and not into._is_nested:
        # It is passed as a number too, which is all that most functions want of it.
        into.add_in_place(value, array.reshape(1), element, may_stay=False)
        _bind_value(element, array[()], into)
        return LaidOutArray(element, 0, ())
    if not array.ndim:
        return _bind_value(element, array[()], into)
    if isinstance(value, np.matrix):
        raise TypeError("an np.matrix has operators of its own; pass `np.asarray(m)`, and use `@`")
    host_arrays.require_size(array.shape)
    return into.add_in_place(value, array, element, may_stay=True)


def items_of_bundle(value: Any) -> Sequence[Any]:
    return (
        [*value] if isinstance(value, (tuple, list)) else [getattr(value, x) for x in fields_of(type(value))]
    )


@bind.register
def _bind_bundle(declared: BundleSpec, value: Any, into: Binding) -> BundleType:
    cls: Any = type(value) if is_record(type(value)) else None
    if not isinstance(value, (tuple, list) if declared.cls is tuple else declared.cls):
        raise TypeError(f"expected a {declared.cls.__name__}, but got a value of type {type(value).__name__}")
    items = items_of_bundle(value)
    if not cls and len(items) > _MOST_ITEMS:
        raise TypeError(f"a list or a tuple may have at most {_MOST_ITEMS} items; pass `np.asarray` of it")
    for name in getattr(value, "__dict__", {}).keys() - fields_of(cls) if cls else ():
        if hasattr(cls, name):
            raise TypeError(f"`{name}` is set on the object, and is no field; declare it as one")
    annotations = declared.annotations or (field_annotations(cls) if cls else [None] * len(items))
    if len(annotations) != len(items):
        raise TypeError(f"expected a tuple of {len(annotations)}, but got one of {len(items)}")
    outer, names = (into._parameter, into._is_nested, into.variables), BundleType(tuple(items), cls).names
    declared_items = (item_type(each, into.is_jit) for each in annotations)
    pairs = list(zip(map(ParameterSpec, names(outer[0].name), declared_items), items, strict=True))
    into._is_nested, into.variables = True, {}
    types = into.bind_all(pairs, [])
    into._parameter, into._is_nested, into.variables = outer
    return BundleType(tuple(types), cls)


@bind.register
def _bind_value(declared: ValueType, value: Any, into: Binding) -> ValueType:
    if (
        isinstance(value, Resident)
        and into._is_nested
        and isinstance(declared, ShapedType)
        and value.shape == declared.shape
    ):
        # A program makes a Resident of every NumPy array in a bundle, even of one that stands for a vector.
        value = value.reshape(1, *value.shape)[0]
    if isinstance(value, Resident):
        raise TypeError(
            f"expected {declared}, which is passed by value, but got a Resident; pass one element "
            "as `r[0]`, or declare the parameter as an Array"
        )
    value = as_snapshot(value)
    if not isinstance(value, Scalar):
        into.numbers += declared.flatten(value)
        return declared
    if value._type != declared:
        value = fitted(value, declared, f"parameter `{into._parameter.name}` of {into._subject}")
    into.numbers += value._numbers
    into.marks.append(value._mark)
    into.is_queued = True
    return declared


@bind.register
def _bind_weak(declared: WeakType, value: Any, into: Binding) -> WeakType:
    into.offer(value := as_snapshot(value))
    return widest_type(declared, value)


@bind.register
def _bind_generic_fixed(declared: GenericFixed, value: Any, into: Binding) -> ValueType:
    return _bind_value(fixed_type(into.variables[declared.element], declared.length), value, into)


@bind.register
def _bind_constant(declared: Constant, value: Any, into: Binding) -> Constant:
    return declared


@bind.register
def _bind_function(declared: CallableType, value: Any, into: Binding) -> Constant:
    if not callable(value):
        raise TypeError(f"expected a function or lambda, but got a value of type {type(value).__name__}")
    return Constant(value)
