"""Plain data as bytes, and back, without pickle.

Plain data is None, bools, ints, floats, strings and bytes; tuples, lists, dicts and frozensets of plain data;
Treadle's own named tuples, frozen dataclasses and named constants; and exception classes. Decoding can
build nothing else, and imports nothing from outside Treadle.

The bytes are a line of JSON followed by the contents of the `bytes` objects. The JSON is a flat table, whose
last row is the value. A row is an atom, or else a list of a tag and the numbers of earlier rows. Equal parts
share a row, so decoding costs one step for each distinct part, and never recurses.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import importlib
import json
import struct
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

_TUPLE, _LIST, _DICT, _FROZENSET, _RECORD, _NAMED, _FLOAT, _LONG, _BYTES, FIRST_FREE_TAG = range(10)
_DOUBLE = struct.Struct(">d")

_HOMES_OF_ERRORS = ("builtins", "numpy.exceptions", "numpy.linalg")
_ERROR_NAMES: WeakKeyDictionary[type, tuple[str, str]] = WeakKeyDictionary()
_ERRORS: WeakValueDictionary[tuple[str, str], type] = WeakValueDictionary()
_NAMESAKES: Counter[tuple[str, str]] = Counter()


class Encoder:
    """Encodes one value. A subclass can add kinds of objects by extending `convert`."""

    def __init__(self, shares_mutable: bool = False) -> None:
        self._shares_mutable = shares_mutable
        """Whether equal lists or dicts share a row too, which suits only what is never decoded."""
        self._rows: list[Any] = []
        self._blobs: list[bytes] = []
        self._by_content: dict[Hashable, int] = {}
        self._by_address: dict[int, int] = {}
        self._alive: list[object] = []
        """Keeps the addresses above from being reused."""

    def encode(self, value: object) -> bytes:
        self.number(value)
        text = json.dumps(self._rows, ensure_ascii=False, check_circular=False, separators=(",", ":"))
        return b"".join([text.encode(errors="surrogatepass"), b"\n", *self._blobs])

    def number(self, value: object) -> int:
        """Returns the number of the row that holds a value, which is added if the value is new."""
        found = self._by_address.get(id(value))
        if found is None:
            found = self._by_address[id(value)] = self.convert(value)
            self._alive.append(value)
        return found

    def add(self, row: object, content: Hashable = None) -> int:
        """Adds a row, unless an earlier one was given the same `content`."""
        at = len(self._rows)
        found = at if content is None else self._by_content.setdefault(content, at)
        if found == at:
            self._rows.append(row)
        return found

    def convert(self, value: Any) -> int:
        kind: Any = type(value)
        if kind is str or kind is bool or value is None or (kind is int and value.bit_length() <= 64):
            return self.add(value, (kind, value))
        row: tuple[Any, ...]
        if kind is tuple:
            row = _TUPLE, *map(self.number, value)
        elif kind is list or kind is dict:
            parts = value if kind is list else [*value, *value.values()]
            row = _LIST if kind is list else _DICT, *map(self.number, parts)
            return self.add(row, row if self._shares_mutable else None)
        elif kind is frozenset:
            row = _FROZENSET, *map(self.number, self.ordered(value))
        elif kind is float:
            row = _FLOAT, _DOUBLE.pack(value).hex()
        elif kind is int:
            row = _LONG, hex(value)
        elif kind is bytes:
            if (kind, value) not in self._by_content:
                self._blobs.append(value)
            return self.add((_BYTES, len(value)), (kind, value))
        elif (fields := _fields(kind)) is not None:
            row = _RECORD, self.number(kind), *[self.number(getattr(value, name)) for name in fields]
        else:
            row = _NAMED, *_name(value)
        return self.add(row, row)

    def ordered(self, items: frozenset[Any]) -> Iterable[Any]:
        """Returns the items of a set in an order that every process agrees on."""
        return sorted(items, key=digest)


def encode(value: object) -> bytes:
    """Returns a value's bytes. Raises `TypeError` for one that is not plain data."""
    return Encoder().encode(value)


def digest(*values: object) -> str:
    """A hash of plain data that is the same in every process. It tells 1 from 1.0 and True, and 0.0 from
    -0.0, and the order of a dict's items counts."""
    return hashlib.sha256(Encoder(shares_mutable=True).encode(values)).hexdigest()


def decode(data: bytes, makers: Sequence[Callable[..., Any]] = ()) -> Any:
    """Returns the value, or raises `ValueError`. `makers` build the rows tagged from `FIRST_FREE_TAG` on."""
    try:
        return _decode(data, makers)
    except Exception as error:
        raise ValueError(f"the data cannot be decoded: {error!r}") from error


def _decode(data: bytes, makers: Sequence[Callable[..., Any]]) -> Any:
    at = data.index(b"\n") + 1
    made: list[Any] = []
    part = made.__getitem__
    for row in json.loads(data[:at].decode(errors="surrogatepass")):
        if type(row) is not list:
            made.append(row)
            continue
        tag = row.pop(0)
        value: Any
        if tag >= FIRST_FREE_TAG:
            value = makers[tag - FIRST_FREE_TAG](*map(part, row))
        elif tag == _TUPLE:
            value = tuple(map(part, row))
        elif tag == _RECORD:
            value = _maker(part(row.pop(0)))(map(part, row))
        elif tag == _LIST:
            value = list(map(part, row))
        elif tag == _DICT:
            half = len(row) // 2
            value = dict(zip(map(part, row[:half]), map(part, row[half:]), strict=True))
        elif tag == _FROZENSET:
            value = frozenset(map(part, row))
        elif tag == _BYTES:
            value, at = data[at : at + row[0]], at + row[0]
        elif tag == _FLOAT:
            (value,) = _DOUBLE.unpack(bytes.fromhex(row[0]))
        else:
            value = int(row[0], 16) if tag == _LONG else _find(*row)
        made.append(value)
    if at != len(data):
        raise ValueError("its length is wrong")
    return made[-1]


def _is_ours(module: str) -> bool:
    return module.startswith("treadle.") and "__" not in module


@functools.lru_cache(maxsize=1024)
def _fields(kind: Any) -> tuple[str, ...] | None:
    """The fields of one of Treadle's named tuples or frozen dataclasses, and None for any other class."""
    if not isinstance(kind, type) or not _is_ours(kind.__module__):
        return None
    if issubclass(kind, tuple):
        return getattr(kind, "_fields", None)
    if dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen:  # type: ignore[attr-defined]
        return tuple(field.name for field in dataclasses.fields(kind) if field.init)
    return None


@functools.cache
def _maker(kind: Any) -> Callable[[Iterable[Any]], Any]:
    names = _fields(kind)
    if names is None:
        raise TypeError(f"{kind!r} is no plain data")
    if issubclass(kind, tuple):
        return kind._make  # type: ignore[no-any-return]
    return lambda values: kind(**dict(zip(names, values, strict=True)))


def _name(value: Any) -> tuple[str, str]:
    """The module and name of a class that plain data may hold, or of a named constant, such as `ir.F32`.

    A constant is recognised as the `copy` module does it: its `__reduce__` gives its name.
    """
    kind = type(value)
    if issubclass(kind, type):
        if issubclass(value, Exception):
            return _error_name(value)
        if _fields(value) is not None and "." not in value.__qualname__:
            return value.__module__, value.__qualname__
        raise TypeError(f"{value!r} is no plain data")
    if _is_ours(kind.__module__) and "__reduce__" in vars(kind) and type(name := value.__reduce__()) is str:
        return kind.__module__, name
    raise TypeError(f"a {kind.__module__}.{kind.__qualname__} is no plain data")


def _error_name(error: type) -> tuple[str, str]:
    """Names an exception class. A user's gets a number too, and only a process that named it decodes it."""
    module, name = error.__module__, error.__qualname__
    if (module in _HOMES_OF_ERRORS or _is_ours(module)) and getattr(
        sys.modules.get(module), name, None
    ) is error:
        return module, name
    if error not in _ERROR_NAMES:
        _NAMESAKES[module, name] += 1
        _ERROR_NAMES[error] = numbered = module, f"{name} {_NAMESAKES[module, name]}"
        _ERRORS[numbered] = error
    return _ERROR_NAMES[error]


def _find(module: str, name: str) -> Any:
    if (module, name) in _ERRORS:
        return _ERRORS[module, name]
    if module in _HOMES_OF_ERRORS or _is_ours(module):
        found = vars(importlib.import_module(module))[name]
        if _name(found) == (module, name):
            return found
    raise TypeError(f"{module}.{name} is no plain data")
