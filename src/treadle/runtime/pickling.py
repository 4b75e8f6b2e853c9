"""Pickles kernels and programs: by name where another process can import them, and else with their source.

Functions go by value, as cloudpickle sends them, with what the compiler needs beside their bytecode.
"""

from __future__ import annotations

import ast
import functools
import io
import marshal
import pickle
import re
import sys
from collections.abc import Callable, Mapping
from types import CodeType, FunctionType
from typing import IO, Any

import cloudpickle
import numpy as np

from treadle.errors import CompileError
from treadle.frontend import signatures, source
from treadle.runtime.residents import Resident

_FUNCTIONS_FIRST, _DECORATED_LAST = range(2)
_MOVED = {
    "treadle.runtime.parcels._restore": __name__,
    "treadle.runtime.parcels._type_of_script": __name__,
    "treadle.recording.programs.Program": "treadle.programs.decorator",
    "treadle.recording.programs.Program.__init__": "treadle.programs.decorator",
    "treadle.recording.programs.program": "treadle",
    "treadle.recording.loops.loop": "treadle",
    "treadle.graph.scopes.fuse": "treadle",
    "treadle.artifact.load": "treadle",
    "treadle.runtime.cells.memory": "treadle",
    "treadle.runtime.queue.wait": "treadle",
    "treadle.nn.gradients.no_grad": "treadle.nn",
    "treadle.nn.places.manual_seed": "treadle.nn",
}
"""The names in pickles of version 0.1 that other modules hold now."""


def _lookup(module: str, name: str) -> Any:
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found


def is_importable(value: Any) -> bool:
    module = value.__module__ or "__main__"
    by_value = cloudpickle.list_registry_pickle_by_value()
    if module in ("__main__", "__mp_main__") or any(f"{module}.".startswith(f"{each}.") for each in by_value):
        return False
    has_origin = getattr(sys.modules.get(module), "__spec__", None) is not None
    return has_origin and _lookup(module, value.__qualname__) is value


def _script() -> str | None:
    return getattr(sys.modules.get("__main__"), "__file__", None)


class Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles functions in two rounds, made and then finished, since they may refer to each other."""

    def __init__(self, file: IO[bytes], *, is_inner: bool = False) -> None:
        file.write(bytes(sys.version_info[:2]))
        super().__init__(file)
        self._is_inner = is_inner
        self._steps: list[tuple[Any, ...]] = []
        self.holds_arrays = False
        """Whether the pickle holds arrays. Calls may change those, so its copies cannot be shared."""

    def pack(self, value: Any) -> None:
        self.dump(value)
        while self._steps:
            steps, self._steps = self._steps, []
            self.dump(steps)
        self.dump([])

    def reducer_override(self, value: Any) -> Any:
        self.holds_arrays |= type(value) is np.ndarray or isinstance(value, Resident)
        if isinstance(value, CodeType):
            # cloudpickle would give every notebook cell one file name. Version 2 always gives equal bytes.
            return marshal.loads, (marshal.dumps(value, 2),)
        if hasattr(type(value), "_made_from") and not is_importable(value):
            function, *options = value._made_from()
            scope = dict(signatures.remembered(function))
            self._steps.append((_DECORATED_LAST, type(value).__init__, value, function, *options, scope))
            return object.__new__, (type(value),)
        if self._is_type_of_script(value):
            Packer(file := io.BytesIO(), is_inner=True).pack(value)
            return _type_of_script, (_script(), value.__qualname__, file.getvalue())
        reduced = super().reducer_override(value)
        if isinstance(value, FunctionType) and reduced is not NotImplemented:
            self._add_source(value)
        return reduced

    def _is_type_of_script(self, value: Any) -> bool:
        return (
            isinstance(value, type)
            and not self._is_inner
            and _script() is not None
            and _lookup("__main__", value.__qualname__) is value
            and not is_importable(value)
        )

    def _add_source(self, function: FunctionType) -> None:
        try:
            written = source.definition(function)
        except CompileError:
            return  # If it is ever compiled, it gives the same error there as here.
        scope = function.__globals__
        named = {name: scope[name] for name in _annotated_with(written.node) if name in scope}
        self._steps.append((_FUNCTIONS_FIRST, _restore, function, written.lines, named))


def _annotated_with(node: ast.AST) -> list[str]:
    """Returns the names that annotations use, which the function's bytecode need not mention."""
    places = (getattr(each, field, None) for each in ast.walk(node) for field in ("annotation", "returns"))
    return re.findall(r"(?<![.\w])\w+", " ".join(ast.unparse(place) for place in places if place))


def _restore(function: FunctionType, lines: list[str], named: Mapping[str, Any]) -> None:
    function.__globals__.update(named)
    source.adopt_text(function, lines)


def _type_of_script(script: str, name: str, data: bytes) -> Any:
    """Returns this process's own class if it runs the same script, so that its arguments match."""
    own = _lookup("__main__", name) if script == _script() else None
    return own if isinstance(own, type) else unpack(data)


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
    packer = Packer(file := io.BytesIO())
    packer.pack(value)
    return (unpack if packer.holds_arrays else unpack_once), (file.getvalue(),)


class _Unpacker(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(_MOVED.get(f"{module}.{name}", module), name)


def unpack(data: bytes) -> Any:
    file = io.BytesIO(data)
    if (version := tuple(file.read(2))) != sys.version_info[:2]:
        raise pickle.UnpicklingError(
            f"this kernel or program was pickled by Python {version[0]}.{version[1]}, whose bytecode no "
            "other version runs; use that version, or define it in a module that both can import"
        )
    unpickler = _Unpacker(file)
    value = unpickler.load()
    steps = [step for batch in iter(unpickler.load, []) for step in batch]
    for _, finish, *arguments in sorted(steps, key=lambda step: step[0]):
        finish(*arguments)
    return value


@functools.lru_cache(maxsize=128)
def unpack_once(data: bytes) -> Any:
    """Unpacks equal bytes once, so that a worker compiles a kernel once for all its tasks."""
    return unpack(data)
