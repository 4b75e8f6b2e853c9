"""Everything that a translation read from the host, so that a later call can tell whether it changed."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from operator import is_, itemgetter, methodcaller
from string import Formatter
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import numpy as np

from treadle.conjunctions import Test, conjunction
from treadle.frontend import signatures, source
from treadle.lang.vectors import Shaped

T = TypeVar("T")
MISSING: Any = object()
_BYTES = methodcaller("tobytes")


def _form(array: Any) -> tuple[Any, int]:
    dtype = array.dtype if isinstance(array.dtype, np.dtype) else np.asarray(array).dtype
    return dtype if dtype.isnative else dtype.newbyteorder("="), array.ndim


def same(new: Any, old: Any) -> bool:
    """Whether two values compile alike: they are one object, or equal numbers, strings or sequences."""
    if new is old:
        return True
    if type(new) is not type(old):
        return False
    if isinstance(old, (bytes, int, str, frozenset)):
        return bool(new == old)
    if isinstance(old, (float, complex, range)):
        return repr(new) == repr(old)
    if isinstance(old, (np.generic, Shaped)):
        return new.dtype == old.dtype and bool(np.asarray(new).tobytes() == np.asarray(old).tobytes())
    if isinstance(old, (tuple, list)):
        return len(new) == len(old) and all(map(same, new, old))
    return isinstance(old, (MethodType, BuiltinMethodType)) and bool(new == old)


def is_ours(thing: object) -> bool:
    """Whether a function, a class, a module or a module's globals are Treadle's own."""
    if isinstance(thing, type):
        return thing.__module__.startswith("treadle.")
    if isinstance(thing, (FunctionType, ModuleType)):
        thing = thing.__globals__ if isinstance(thing, FunctionType) else vars(thing)
    if not isinstance(thing, dict) or "__spec__" not in thing:
        return False
    return str(thing.get("__name__")).partition(".")[0] == "treadle"


def contents(cell: CellType) -> Any:
    """A closure's variable, or `MISSING`."""
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


READS: dict[str, Callable[..., Any]] = {}
"""The methods of `Captures` that read the host, by name."""


def _read(method: Callable[..., T]) -> Callable[..., T]:
    """Makes a method enter its arguments and what it found in the `log`."""
    name = method.__name__
    READS[name] = method

    def logged(self: Captures, *arguments: Any) -> T:
        found = method(self, *arguments)
        self.log.setdefault((name, id(found), *map(id, arguments)), (name, arguments, found))
        return found

    return logged


class Captures:
    """The translator reads the host only through these methods.

    What a program may change between two calls is watched by `unchanged`. Every read, watched or not, is also
    logged, since in another process anything may differ: see `traces`.
    """

    def __init__(self) -> None:
        self.log: dict[object, tuple[str, tuple[Any, ...], Any]] = {}
        """The name, arguments and result of each read, in order and without repetitions."""
        self.arrays: list[Any] = []
        self._seen: dict[tuple[int, object], Any] = {}
        self._entries: list[tuple[dict[Any, Any], Any, Any]] = []
        self._absent: list[tuple[dict[Any, Any], Any, Any]] = []
        """The entries that were `MISSING`, as builtins are from the globals. They are quicker to test."""
        self._attributes: list[tuple[Any, str, Any]] = []
        self._lists: list[tuple[list[Any], tuple[Any, ...]]] = []
        self._results: list[tuple[Any, Callable[[Any], Any], Any]] = []
        self._own: set[int] = set()
        """The addresses of Treadle's own functions, and of their closures' cells."""

    def add_to(self, together: Captures) -> None:
        """Adds what it read to the captures of a program's kernels.

        What was read from Treadle's own modules and functions, which users do not change, is left out. That
        is nearly all for the kernels behind operations and tensors, of which a program may call dozens.
        """

        def is_new(owner: object, key: object, value: object) -> bool:
            return together._is_new(owner, (key, id(value)))

        for ours, theirs in ((self._entries, together._entries), (self._absent, together._absent)):
            theirs += (each for each in ours if not is_ours(each[0]) and is_new(*each))
        together._attributes += (
            each for each in self._attributes if not self._is_own(each[0]) and is_new(*each)
        )
        together._lists += self._lists
        together._results += self._results

    def _is_own(self, owner: object) -> bool:
        return id(owner) in self._own or (isinstance(owner, ModuleType) and is_ours(owner))

    def places(self) -> set[tuple[int, Any]]:
        """What was read, by its owner's address and its key, which is None for a whole object."""
        keyed = ((id(owner), key) for owner, key, _ in (*self._entries, *self._absent, *self._attributes))
        return {*keyed, *((id(each[0]), None) for each in (*self._lists, *self._results))}

    def _is_new(self, owner: object, key: object, found: object = None) -> bool:
        before = len(self._seen)
        self._seen.setdefault((id(owner), key), found)
        return len(self._seen) > before

    @_read
    def function(self, function: FunctionType, extent: int) -> Any:
        """Notes the code, annotations and text of a function whose body is about to be translated."""
        if (id(function), ()) not in self._seen:
            text = None
            if is_ours(function):
                self._own.update(map(id, (function, *(function.__closure__ or ()))))
            else:
                text = source.excerpt(function, extent)
            self._watch(function, "__code__")
            self._is_new(function, (), (function.__code__, text, signatures.evaluated_annotations(function)))
        return self._seen[id(function), ()]

    @_read
    def entry(self, mapping: dict[Any, Any], key: object) -> Any:
        """A global or another item of a dict, or `MISSING`."""
        value = mapping.get(key, MISSING)
        if self._is_new(mapping, (key,)):
            (self._absent if value is MISSING else self._entries).append((mapping, key, value))
        return value

    def _watch(self, owner: object, name: str) -> Any:
        value = getattr(owner, name)
        if self._is_new(owner, name):
            self._attributes.append((owner, name, value))
        return value

    @_read
    def attribute(self, owner: object, name: str) -> Any:
        return self._watch(owner, name)

    @_read
    def cell(self, cell: CellType) -> Any:
        """A closure's variable, or `MISSING`."""
        return MISSING if contents(cell) is MISSING else self._watch(cell, "cell_contents")

    @_read
    def items(self, items: list[Any]) -> Any:
        """The items of a list, as a tuple."""
        if self._is_new(items, None, held := tuple(items)):
            self._lists.append((items, held))
        return self._seen[id(items), None]

    def _result(self, function: Callable[[Any], Any], value: object) -> Any:
        """Watches what a function, such as `bool`, makes of an object that may be changed in place."""
        found = function(value)
        if self._is_new(value, function, found):
            self._results.append((value, function, found))
        return self._seen[id(value), function]

    @_read
    def components(self, array: Any) -> Any:
        """The bytes of a vector, a matrix or a record."""
        return self._result(_BYTES, array)

    @_read
    def array(self, array: Any) -> Any:
        """The dtype and the rank of an array, which each call passes after its arguments."""
        if not any(array is each for each in self.arrays):
            self.arrays.append(array)
        return self._result(_form, array)

    @_read
    def truth(self, value: object) -> Any:
        return self._result(bool, value)

    @_read
    def keys(self, mapping: dict[Any, Any]) -> Any:
        return self._result(tuple, mapping)

    @_read
    def item(self, mapping: dict[Any, Any], key: object) -> Any:
        """An item of a dict that has a `__getitem__` of its own."""
        return self._result(itemgetter(key), mapping)

    # The reads below are not watched, since what they find is not expected to change while a program runs.

    @_read
    def fixed_attribute(self, owner: object, name: str) -> Any:
        return getattr(owner, name)

    @_read
    def outer_name(self, function: Any, name: str) -> Any:
        """A builtin, or a local that was kept for the function's annotations, or `MISSING`."""
        return function.__builtins__.get(name, signatures.remembered(function).get(name, MISSING))

    @_read
    def default(self, cls: Any, name: str) -> Any:
        """What a field of a dataclass is if it is left out, or `dataclasses.MISSING`."""
        field = cls.__dataclass_fields__[name]
        return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()

    @_read
    def equal(self, left: object, right: object) -> bool:
        return bool(left == right)

    @_read
    def formatted(self, value: object, conversion: str, spec: str) -> str:
        """What an f-string shows."""
        return format(Formatter().convert_field(value, conversion or None), spec)

    def unrepeatable(self) -> None:
        """The translator has run a user's code on values of its own, which no other process can repeat."""
        self.log[None] = "unrepeatable", (), None

    @functools.cached_property
    def quickly_unchanged(self) -> Callable[[], bool]:
        """As `unchanged`, for fast paths, once nothing more is read. Mostly each value is the same object."""
        if self._results or self._lists:
            return self.unchanged
        tests: list[Test] = [("{1} not in {0}", mapping, key) for mapping, key, _ in self._absent]
        tests += (
            ("(x := {0}.get({1}, {3})) is {2} or {4}(x, {2})", *each, MISSING, same) for each in self._entries
        )
        tests += (
            ("(x := getattr({0}, {1})) is {2} or {3}(x, {2})", *each, same) for each in self._attributes
        )
        return conjunction(tests, self.unchanged)

    def unchanged(self) -> bool:
        """Whether translating again would give the same function."""
        for mapping, key, _ in self._absent:
            if key in mapping:
                return False
        for mapping, key, old in self._entries:
            if mapping.get(key, MISSING) is not old and not same(mapping.get(key, MISSING), old):
                return False
        try:
            for owner, name, old in self._attributes:
                if getattr(owner, name) is not old and not same(getattr(owner, name), old):
                    return False
            for value, function, old in self._results:
                if not same(function(value), old):
                    return False
        except Exception:  # Translating again will show the error at its line.
            return False
        for items, old in self._lists:
            if len(items) != len(old) or not (all(map(is_, items, old)) or same(tuple(items), old)):
                return False
        return True
