"""Pickles kernels and programs: by name where another process can import them, and else with their source."""

from __future__ import annotations

import functools
import io
import pickle
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self


class Decorated(ABC):
    """What a decorator made of a function. Like a function, it is its own copy."""

    __qualname__: str

    @abstractmethod
    def _made_from(self) -> tuple[Any, ...]:
        """The function and then the options, which `__init__` takes before the scope."""

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> str | tuple[Any, ...]:
        from treadle.runtime.parcels import is_importable

        return self.__qualname__ if is_importable(self) else packed(self)


class WithSource:
    """Holds anything, and pickles the source of the functions in it too."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        load, arguments = packed(self.value)
        return _with_source, (load, *arguments)


def _with_source(load: Callable[[bytes], Any], data: bytes) -> WithSource:
    return WithSource(load(data))


def packed(value: Any) -> tuple[Callable[[bytes], Any], tuple[bytes]]:
    from treadle.runtime.parcels import Packer

    packer = Packer(file := io.BytesIO())
    packer.pack(value)
    return (unpack if packer.holds_arrays else unpack_once), (file.getvalue(),)


def unpack(data: bytes) -> Any:
    file = io.BytesIO(data)
    if (version := tuple(file.read(2))) != sys.version_info[:2]:
        raise pickle.UnpicklingError(
            f"this kernel or program was pickled by Python {version[0]}.{version[1]}, whose bytecode no "
            "other version runs; use that version, or define it in a module that both can import"
        )
    unpickler = pickle.Unpickler(file)
    value = unpickler.load()
    steps = [step for batch in iter(unpickler.load, []) for step in batch]
    for _, finish, *arguments in sorted(steps, key=lambda step: step[0]):
        finish(*arguments)
    return value


@functools.lru_cache(maxsize=128)
def unpack_once(data: bytes) -> Any:
    """A worker receives the same kernel with each task, and should compile it once."""
    return unpack(data)
