"""One call's arguments: which may change from call to call, and what a recording of it depends on."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from treadle.frontend import ParameterSpec
from treadle.lang.callables import Constant
from treadle.lang.textures import TextureType
from treadle.lang.types import ArrayType, ValueType, WeakType, resolve_value, scalar_type
from treadle.lang.vectors import Shaped
from treadle.recording.structures import flatten, per_class, with_leaves
from treadle.runtime import host_arrays
from treadle.runtime.arguments import Binding, Composite, widest_type
from treadle.runtime.operands import Operands
from treadle.runtime.residents import (
    Resident,
    ResidentView,
    array_view,
    as_whole,
    layout_of,
    raw_storage,
    storage_of,
)
from treadle.runtime.scalars import (
    Scalar,
    WeakScalar,
    Widening,
    as_snapshot,
    mark_of,
    raw_numbers,
    retyped,
    scalar,
    value_type,
    wide_type,
    widened,
)
from treadle.runtime.storage import Storage
from treadle.runtime.textures import Texture, texels_of, texture_of


class Plain(Scalar):
    """A Scalar made of a plain number that the host passed for an annotated parameter."""

    __slots__ = ()


class PlainFloat(WeakScalar):
    """A number that the host gave for a `float` parameter. A replay is passed its `literal`, unrounded."""

    __slots__ = ()

    def __init__(self, number: float) -> None:
        super().__init__(scalar(number), Widening(functools.partial(widened, number)))
        self.literal = number


def is_plain(leaf: Scalar) -> bool:
    return type(leaf) in (Plain, PlainFloat)


def weakened(value: Scalar, declared: WeakType) -> Scalar:
    """Returns the argument of an `int` or `float` parameter as the weak Scalar that the program sees."""
    narrow = scalar_type(declared.scalar)
    is_too_large = value.dtype.kind != "f" and value_type(value) != narrow
    if isinstance(value, WeakScalar) or is_too_large:
        return value
    return WeakScalar(value.astype(narrow), None if value_type(value) == narrow else Widening(lambda: value))


def _weak_argument(subject: str, parameter: ParameterSpec, value: Any) -> Any:
    """A host integer that 32 bits cannot hold is an `i64`, which fails where a kernel asks for an `i32`."""
    widest, narrow = widest_type(parameter.type, value), scalar_type(parameter.type.scalar)
    if isinstance(value, Scalar):
        wide = wide_type(True) if narrow.scalar.is_float else None
        is_ready = is_plain(value) or value_type(value) in (narrow, wide)
        return value if is_ready else annotated(subject, parameter._replace(type=narrow), value)
    try:
        (number,) = narrow.flatten(value)
    except (TypeError, OverflowError) as error:
        taken = scalar_type(widest.scalar) if isinstance(error, OverflowError) else narrow
        return annotated(subject, parameter._replace(type=taken), value)
    return PlainFloat(number) if narrow.scalar.is_float else Plain(narrow, (number,))


def annotated(subject: str, parameter: ParameterSpec, value: Any) -> Any:
    """Converts an annotated argument: a number to a Scalar, an array to NumPy's, an image to a Texture."""
    if (declared := parameter.type) is None:
        return value
    if isinstance(declared, WeakType):
        return _weak_argument(subject, parameter, as_snapshot(value))
    if isinstance(declared, ValueType):
        value = as_snapshot(value)
        binding = Binding(subject, [parameter], [value])
        if isinstance(value, Scalar):
            is_ready = value_type(value) == declared and not isinstance(value, WeakScalar)
            return value if is_ready else Scalar(declared, tuple(binding.numbers), *binding.marks)
        return Plain(declared, raw_numbers(retyped(value, declared)))
    if isinstance(declared, TextureType) and not isinstance(value, Texture):
        Binding(subject, [parameter], [value])
        return texture_of(texels_of(value))
    if isinstance(declared, ArrayType) and not isinstance(value, (Resident, Composite)):
        view = array_view(value)
        return value if view is None else view
    return value


def is_host_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim > 0 and not isinstance(value, Shaped)


@per_class
def _is_its_own_key(kind: Any) -> bool:
    """Whether it is one of Treadle's classes whose objects are no arrays, and are compared by identity."""
    is_by_identity = kind.__eq__ is object.__eq__ and kind.__hash__ is object.__hash__
    return is_by_identity and kind.__module__.startswith("treadle.") and not hasattr(kind, "__dlpack__")


def _foreign_arrays(constants: Sequence[tuple[str, Any]]) -> dict[int, Resident | host_arrays.HostArray]:
    """Returns views of other libraries' arrays, by `id`. As constants, those would go stale."""
    views = {}
    for _, value in constants:
        if (
            _is_its_own_key(type(value))
            or isinstance(value, (int, float, str, bytes, dict))
            or callable(value)
        ):
            continue
        is_ours = type(value).__module__.startswith("treadle.") and not hasattr(value, "__dlpack__")
        if not is_ours and (view := array_view(value)) is not None and view.ndim:
            views[id(value)] = view
    return views


class Invocation(Operands):
    """A program's arguments as operands, with each distinct array once, and the key of their recording."""

    needs_graph = False
    """Whether a tensor among them requires a gradient."""

    def __init__(self, subject: str, parameters: Sequence[ParameterSpec], args: Sequence[Any]) -> None:
        super().__init__(is_queued=False)
        self.scalars: list[Scalar] = []
        self.subject = subject
        self.args = tuple(map(annotated, repeat(subject), parameters, args))
        self.leaves: list[Any] = []
        self.places: dict[int, int] = {}
        """The position in `arrays` of each storage or host array, by its `id`."""
        self.names: list[str] = []
        self.constants: list[tuple[str, Any]] = []
        """The leaves that are neither arrays nor Scalars, each with the name of its parameter."""
        self._may_have_arrays = False
        """Whether some of those may be other libraries' arrays."""
        self._copies: dict[int, Any] = {}
        """For each slice of a Resident, by its `id`."""
        self.records: list[Any] = []
        """The dataclasses and other objects that were taken apart."""
        key: list[object] = []
        leaves = self.leaves
        for parameter, value in zip(parameters, self.args, strict=True):
            start = len(leaves)
            key.append(flatten(value, leaves, self.records))
            for leaf in leaves[start:]:
                # An integer is the commonest leaf, as each extent of a tensor is one.
                key.append(leaf if type(leaf) is int else self._take(parameter.name, leaf))
        self.key = tuple(key)
        if views := (self._may_have_arrays and _foreign_arrays(self.constants)) or self._copies:
            args = self.with_leaves([views.get(id(leaf), leaf) for leaf in self.leaves])
            Invocation.__init__(self, subject, parameters, args)

    def extras(self) -> dict[tuple[int, str], Any]:
        """Returns the dataclasses' attributes that are not fields, by position in `records` and name."""
        return {
            (at, key): vars(record)[key]
            for at, record in enumerate(self.records)
            if hasattr(record, "__dataclass_fields__") and hasattr(record, "__dict__")
            for key in vars(record).keys() - record.__dataclass_fields__.keys()
        }

    def _take(self, name: str, leaf: Any) -> object:
        if isinstance(leaf, ResidentView):
            self._copies[id(leaf)] = as_whole(leaf)
            return None
        if isinstance(leaf, Resident):
            self.is_queued = True
            return self._place(name, storage_of(leaf)), layout_of(leaf)
        if leaf is None or type(leaf) in (bool, str):
            return type(leaf), leaf
        if isinstance(leaf, Scalar):
            leaf = as_snapshot(leaf)
            self.is_queued |= not is_plain(leaf)
            self.numbers += (leaf.literal,) if isinstance(leaf, PlainFloat) else raw_numbers(leaf)
            self.scalars.append(leaf)
            self.marks.append(mark_of(leaf))
            return value_type(leaf), is_plain(leaf)
        if isinstance(leaf, np.ndarray):
            try:
                host_arrays.view_of(leaf)
                if not is_host_array(leaf):
                    return type(leaf), leaf.dtype, leaf.tobytes()
                resolve_value(leaf.dtype)
                host_arrays.require_size(leaf.shape)
            except (TypeError, ValueError) as error:
                raise type(error)(f"{self.subject}, parameter `{name}`: {error}") from None
            return self._place(name, leaf), leaf.shape, host_arrays.native(leaf.dtype)
        self.constants.append((name, leaf))
        if _is_its_own_key(type(leaf)):
            self.needs_graph |= getattr(leaf, "needs_graph", False) is True
            return leaf
        self._may_have_arrays = True
        return Constant(leaf)

    def _place(self, name: str, array: Storage | host_arrays.HostArray) -> int:
        if id(array) not in self.places:
            self.places[id(array)] = len(self.arrays)
            self.arrays.append(array)
            self.names.append(name)
        return self.places[id(array)]

    @property
    def types(self) -> tuple[object, ...]:
        """The part of `key` that decides which types the program's numbers have."""
        return tuple(
            type(leaf) if isinstance(leaf, dict) else getattr(leaf, "dtype", type(leaf))
            for leaf in self.leaves
        )

    def place_of(self, leaf: Any) -> int:
        return self.places[id(raw_storage(leaf) if isinstance(leaf, Resident) else leaf)]

    def with_leaves(self, leaves: Sequence[Any]) -> tuple[Any, ...]:
        args: tuple[Any, ...] = with_leaves(self.args, iter(leaves))
        return args

    def check_sharing(self, writes: Sequence[bool], captured: Mapping[Storage, bool]) -> None:
        """`captured` says, for some other arrays of the program, whether it writes them."""
        binding, others = Binding(self.subject, (), ()), [x for x in captured if id(x) not in self.places]
        binding.arrays, binding.names = self.arrays + others, self.names + ["a captured array"] * len(others)
        binding.check_sharing([*writes, *map(captured.__getitem__, others)])
