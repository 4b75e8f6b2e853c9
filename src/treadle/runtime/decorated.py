"""`Decorated`: the base of kernels, entries, shaders and programs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Self


class Decorated(ABC):
    """What a decorator made of a function. Like a function, it is its own copy."""

    __qualname__: str

    @abstractmethod
    def _made_from(self) -> tuple[Any, ...]:
        """Returns the function and the options with which a pickled copy calls `__init__`."""

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> str | tuple[Any, ...]:
        from treadle.runtime.pickling import is_importable, packed

        return self.__qualname__ if is_importable(self) else packed(self)
