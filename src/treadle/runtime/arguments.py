"""Checks a call's arguments against a kernel's parameters, and takes them apart into operands."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from treadle import ir
from treadle.errors import TierError
from treadle.frontend import ParameterSpec
from treadle.lang.callables import CallableType, Constant
from treadle.lang.types import (
    ArrayType,
    GenericFixed,
    ValueType,
    WeakType,
    fixed_type,
    resolve_value,
    scalar_type,
    type_of,
)
from treadle.runtime import host_arrays
from treadle.runtime.foreign import ForeignStorage
from treadle.runtime.operands import Operands
from treadle.runtime.residents import Resident, array_view
from treadle.runtime.scalars import Scalar, as_snapshot, fitted, widening_of
from treadle.runtime.storage import Storage


class Composite:
    """An argument that is made of Residents, and whose `_elements` pass as an array."""

    __slots__ = ("__weakref__", "_elements")
    _elements: Resident

    def _as_array(self, concrete: ArrayType, into: Binding) -> ArrayType:
        """Binds what accompanies the elements, such as a count, and returns the parameter's concrete type."""
        return concrete


class Binding(Operands):
    """The operands of one call, and the concrete type of each parameter."""

    def __init__(self, subject: str, parameters: Sequence[ParameterSpec], args: Sequence[Any]) -> None:
        super().__init__(is_queued=False)
        self._subject = subject
        self.names: list[str] = []
        self.variables: dict[TypeVar, ValueType] = {}
        self.types: list[Any] = []
        self._headers: dict[tuple[Storage, int], str] = {}
        self._read_only: dict[str, str] = {}
        self._offers: list[tuple[int, int, ParameterSpec, Any]] = []
        self.pairs = pairs = list(zip(parameters, args, strict=True))
        try:
            for self._parameter, value in sorted(filter(_is_generic, pairs), key=_precedence):
                self._infer(self._parameter.type, value)
            for self._parameter, value in pairs:
                self.types.append(bind(self._parameter.type, value, self))
        except TierError:
            raise
        except (TypeError, OverflowError, ValueError) as error:
            raise self._refusal(self._parameter.name, error, type(error)) from None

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
            self.numbers[position] = self.numbers.pop()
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
        arrays = list(zip(self.names, self.arrays, writes, strict=True))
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


def array_of(value: Any, declared: ArrayType) -> Resident | host_arrays.HostArray:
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
    operand = array._live_storage() if isinstance(array, Resident) else array
    if host_arrays.native(array.dtype) != element.dtype:
        wanted = f"{element}.dtype" if element.dtype.names else f"np.{element.dtype}"
        fix = (
            f"pass `td.resident(a, {wanted})`"
            if isinstance(array, Resident)
            else f"pass `a.astype({wanted})`"
        )
        fix = (
            f"convert it to {element.dtype} in its own library"
            if isinstance(operand, ForeignStorage)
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
    into.add_array(operand, array.shape[: declared.ndim])
    return value._as_array(concrete, into) if isinstance(value, Composite) else concrete


@bind.register
def _bind_value(declared: ValueType, value: Any, into: Binding) -> ValueType:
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
