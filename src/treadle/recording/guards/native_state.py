"""Reads the state that an object keeps outside its attributes, so that a guard can compare it later."""

from __future__ import annotations

import collections
import contextvars
import functools
import gc
import io
import itertools
import operator
import pickle
import re
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from treadle.frontend.captures import MISSING
from treadle.recording.guards import libraries

PLAIN = frozenset([int, float, bool, complex, str, bytes, range, type(None), type(...), type(NotImplemented)])
"""A value of exactly one of these types cannot change, and holds no other object."""

_IMMUTABLE_PACKAGES = frozenset(["typing", "_typing", "re", "pathlib", "fractions", "datetime", "zoneinfo"])
_IMMUTABLE = frozenset(
    {"decimal.Decimal", "uuid.UUID", "_struct.Struct", "_abc._abc_data", "_thread.lock", "_thread.RLock"}
    | {"types.GenericAlias", "types.UnionType", "builtins.code", "numpy.dtype", "numpy.number", "numpy.bool"}
    | {"numpy.bool_", "numpy.finfo", "numpy.iinfo", "torch.dtype", "torch.device", "collections._tuplegetter"}
    | {"builtins.member_descriptor", "builtins.getset_descriptor", "builtins.wrapper_descriptor"}
    | {"builtins.method_descriptor", "builtins.classmethod_descriptor", "_collections._tuplegetter"}
)
"""Classes in which nothing that a program can use changes. They are named so as not to be imported."""
_PYTHON_CLASS, _NATIVE_ONLY = 1 << 9, 1 << 7 | 1 << 8
"""CPython's type flags: allocated on the heap; immutable, or with no constructor."""
_POINTER_FORMAT = re.compile("[&PzOX]|Z(?![efdg])")
"""The codes for pointers in the format of a buffer. With a letter for a float after it, `Z` is complex."""


class ContainerState(NamedTuple):
    """The state of an object that only holds other objects, which are compared by identity."""

    read: Callable[[], Iterable[Any]]


class CopiedState(NamedTuple):
    """State that can be copied, and whose copies are compared with `==`."""

    read: Callable[[], Any]
    held: Iterable[Any] = ()
    """The objects that it refers to, which need guards of their own."""
    stream: str | None = None
    """If using the object advances it, words for what it is, such as "an iterator"."""


class OpaqueState(NamedTuple):
    """State that cannot be compared, with words for what it is."""

    what: str
    partly: CopiedState | None = None
    """A copy that shows some of its changes, but not all."""


def is_immutable(kind: type) -> bool:
    return kind in PLAIN or (
        libraries.is_library(kind.__module__)
        and (
            libraries.package_of(kind.__module__) in _IMMUTABLE_PACKAGES
            or any(f"{each.__module__}.{each.__name__}" in _IMMUTABLE for each in kind.__mro__)
        )
    )


def is_native(kind: type) -> bool:
    """Whether a class was written in C, so that its instances may keep state that is no attribute."""
    return (
        not kind.__flags__ & _PYTHON_CLASS
        or bool(kind.__flags__ & _NATIVE_ONLY)
        or isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)
    )


def native_base(kind: type) -> type:
    return next(filter(is_native, kind.__mro__))


def state_of(value: Any) -> ContainerState | CopiedState | OpaqueState | None:
    """Says how to read an object's state, or gives None if its attributes are all the state that it has."""
    kind = type(value)
    base = kind if libraries.is_table(kind) else native_base(kind)
    if base in PLAIN or base in (object, types.SimpleNamespace) or is_immutable(base):
        return None
    if read := next((_HOLDERS[each] for each in base.__mro__ if each in _HOLDERS), None):
        return ContainerState(functools.partial(read, value))
    if issubclass(base, (np.ndarray, np.generic)):
        return _array(value)
    if issubclass(base, io.IOBase):
        return OpaqueState("a file") if value.closed or value.readable() else None
    if issubclass(base, Iterator):
        return _iterator(value, base)
    if base is _CachedFunction:
        return _cache(value)
    if callable(value):
        what = libraries.hidden_state(getattr(value, "__module__", None) or base.__module__)
        return OpaqueState(what) if what else None
    for reader in (_torch_tensor, _torch_generator, _shared_array, _buffer, _pickled):
        # Each of these protocols has its own errors for an object that does not support it.
        try:
            found = reader(value)
            found.read()
        except Exception:
            continue
        return found
    return OpaqueState(f"an object of the native type {base.__module__}.{base.__qualname__}")


def _pairs(mapping: Any, kind: Any) -> tuple[Any, ...]:
    return *kind.keys(mapping), *kind.values(mapping)


_HOLDERS: dict[type, Callable[[Any], Iterable[Any]]] = {
    **{kind: kind.__iter__ for kind in (tuple, list, set, frozenset, collections.deque)},
    **dict.fromkeys([type({}.keys()), type({}.values())], iter),
    type({}.items()): itertools.chain.from_iterable,
    dict: lambda value: _pairs(value, dict),
    collections.OrderedDict: lambda value: _pairs(value, collections.OrderedDict),
    collections.defaultdict: lambda value: (*_pairs(value, dict), value.default_factory),
    types.MappingProxyType: lambda value: _pairs(value, types.MappingProxyType),
    threading.local: lambda value: _pairs(vars(value), dict),
    contextvars.ContextVar: lambda value: (value.get(MISSING),),
    weakref.ref: lambda value: (weakref.ref.__call__(value),),
    functools.partial: lambda value: (value.func, value.args, *_pairs(value.keywords, dict)),
    property: lambda value: (value.fget, value.fset, value.fdel),
    **dict.fromkeys([staticmethod, classmethod], lambda value: (value.__func__,)),
    slice: lambda value: (value.start, value.stop, value.step),
    BaseException: lambda value: (value.args,),
}
_CachedFunction = type(functools.cache(len))


def _array(array: Any) -> CopiedState:
    def read() -> tuple[Any, ...]:
        plain = np.asarray(array)
        return plain.shape, plain.dtype, plain.tobytes()

    return CopiedState(read, np.asarray(array).ravel().tolist() if array.dtype.hasobject else ())


def _torch_tensor(tensor: Any) -> CopiedState:
    def read() -> tuple[Any, ...]:
        gradient = tensor.grad if tensor.is_leaf else None
        return tensor.requires_grad, _torch_contents(tensor), gradient is None or _torch_contents(gradient)

    return CopiedState(read)


def _torch_contents(tensor: Any) -> tuple[Any, ...]:
    """Copies a tensor. Its version counter is no use, since writes through `.data` or NumPy bypass it."""
    if not tensor.is_cpu:
        raise TypeError("reading a tensor on a device would wait for that device at every call")
    parts = [plain := tensor.detach()]
    if str(plain.layout) != "torch.strided":
        plain = plain.to_sparse_coo()
        parts = [plain._indices(), plain._values()]
    # NumPy lacks most of the narrow floats, and `float32` holds each exactly.
    parts = [each.float() if each.is_floating_point() and each.itemsize < 4 else each for each in parts]
    return tensor.shape, tensor.dtype, *(each.numpy(force=True).tobytes() for each in parts)


def _torch_generator(generator: Any) -> CopiedState:
    if type(generator).__module__ != "torch._C":
        raise TypeError("another object's `get_state` may mean anything")
    return CopiedState(lambda: generator.get_state().numpy().tobytes(), (), "a random generator")


def _shared_array(array: Any) -> CopiedState:
    return CopiedState(lambda: _array(np.from_dlpack(array)).read())


def _buffer(value: Any) -> CopiedState:
    if _POINTER_FORMAT.search(re.sub(":[^:]*:", "", memoryview(value).format)):
        raise TypeError("the bytes of a pointer do not show what it points to")
    return CopiedState(lambda: memoryview(value).tobytes())


class _Pickler(pickle.Pickler):
    """Stops at Python's functions and classes, and at objects that are not a library's, and lists them."""

    def __init__(self, file: io.BytesIO, root: Any) -> None:
        super().__init__(file)
        self._root = root
        self.held: list[Any] = []

    def persistent_id(self, value: Any) -> int | None:
        is_code = isinstance(value, (type, types.FunctionType))
        if value is self._root or (libraries.is_library(type(value).__module__) and not is_code):
            return None
        if libraries.is_table(type(self._root)) and libraries.is_table_storage(value):
            return None
        self.held.append(value)
        return id(value)


def _pickled(value: Any) -> CopiedState:
    """Takes an object's pickle for its state."""
    if hasattr(type(value), "__dlpack__"):
        raise TypeError("the pickle of an array on a device would wait for that device at every call")

    def dump() -> tuple[bytes, list[Any]]:
        pickler = _Pickler(file := io.BytesIO(), value)
        pickler.dump(value)
        return file.getvalue(), pickler.held

    is_generator = any("random" in each.__module__ for each in type(value).__mro__)
    held = dump()[1]
    # With none of the author's objects to stop at, the native pickler does the same much faster.
    is_plain = all(callable(each) and libraries.is_library(each.__module__) for each in held)
    read = functools.partial(pickle.dumps, value) if is_plain else lambda: dump()[0]
    return CopiedState(read, held, "a random generator" if is_generator else None)


def _iterator(iterator: Any, base: type) -> CopiedState | OpaqueState:
    def position() -> list[Any]:
        frame = getattr(iterator, "gi_frame", None)
        count = repr(iterator) if base is itertools.count else operator.length_hint(iterator)
        return [count, frame and frame.f_lasti, *map(_Identity, _held_by(iterator))]

    seen = CopiedState(position, _held_by(iterator), "an iterator")
    return (
        seen if base.__module__ == "builtins" or base is itertools.count else OpaqueState("an iterator", seen)
    )


def _held_by(iterator: Any) -> list[Any]:
    """Gives the objects that an iterator uses, such as those inside a `zip`, or a generator's locals."""
    if not isinstance(iterator, types.GeneratorType):
        return gc.get_referents(iterator) if type(iterator).__module__ in ("builtins", "itertools") else []
    if iterator.gi_frame is None:
        return []
    inner = (each for each in gc.get_referents(iterator) if isinstance(each, Iterator))
    return [*iterator.gi_frame.f_locals.values(), *inner]


def _cache(function: Any) -> CopiedState | None:
    """A cached function does not run for what it has kept, so it must still have that at a replay.

    Numbers that it keeps later make no difference. Any other new result has to be found and guarded, by
    recording once more.
    """
    if libraries.is_library(getattr(function, "__module__", None)):
        return None

    def kept() -> list[Any]:
        own = vars(function)
        parts = [each for each in gc.get_referents(function) if each is not own]
        found = (each for part in parts for each in (_pairs(part, dict) if type(part) is dict else [part]))
        return [each for each in found if type(each).__name__ != "_lru_list_elem"]

    def read() -> tuple[bool, int]:
        now = kept()
        return addresses.issubset(map(id, now)), sum(map(_can_change, now))

    before = kept()
    addresses = set(map(id, before))
    return CopiedState(read, before)


def _can_change(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_can_change, value))
    return not (isinstance(value, type) or type(value) is object or is_immutable(type(value)))


class _Identity:
    """Wraps a value so that `==` means the same object, or an equal number or string."""

    __slots__ = ("value",)
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: Any) -> bool:
        return self.value is other.value or (
            type(self.value) in PLAIN and repr(self.value) == repr(other.value)
        )
