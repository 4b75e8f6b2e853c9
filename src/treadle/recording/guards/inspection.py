"""Looks into the host's objects without running any of the user's code."""

from __future__ import annotations

import functools
import operator
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

from treadle.frontend.captures import MISSING
from treadle.recording.guards import libraries, native_state
from treadle.recording.guards.bytecode import LENGTH, ItemKey, Step
from treadle.recording.guards.kinds import attribute_of
from treadle.recording.guards.libraries import is_library, is_treadle
from treadle.recording.guards.native_state import native_base
from treadle.recording.structures import parts_of

NO_NAMESPACE: Mapping[str, Any] = {}
_PLAIN_BASES = frozenset(["builtins", "abc", "typing", "types", "argparse", "enum"])
"""The libraries whose base classes, such as `Namespace` and `ABC`, read no attributes of their own."""
_METADATA = frozenset(
    [LENGTH, "shape", "ndim", "dim", "size", "numel", "nnz", "dtype", "itemsize", "nbytes", "device"]
)
"""The attributes and methods of arrays that do not depend on their contents."""


def namespace_of(value: Any) -> Mapping[str, Any]:
    """Gives an object's `__dict__`, or `NO_NAMESPACE`."""
    try:
        found: Mapping[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return NO_NAMESPACE
    return found


def class_attribute(kind: type, key: str) -> Any:
    return next((vars(each)[key] for each in kind.__mro__ if key in vars(each)), MISSING)


def slots_among(members: Mapping[str, Any]) -> list[str]:
    return [key for key, each in members.items() if isinstance(each, MemberDescriptorType)]


def is_authors_function(value: Any) -> bool:
    module = value.__globals__.get("__name__") if isinstance(value, FunctionType) else "builtins"
    return not (is_library(module) or is_treadle(module))


def has_library_methods(kind: type) -> bool:
    modules = (each.__module__ for each in kind.__mro__ if each not in (OrderedDict, defaultdict, deque))
    return any(libraries.package_of(each) not in _PLAIN_BASES and is_library(each) for each in modules)


def is_resource(value: Any) -> bool:
    """Whether it is a file, a connection, a thread pool, a random generator or such, or a list of them."""
    members = value if type(value) in (list, tuple) and value else [value]
    return all(map(_is_one_resource, members))


def _is_one_resource(value: Any) -> bool:
    kind = type(value)
    if callable(value) or is_treadle(kind.__module__) or native_state.is_immutable(kind):
        return False
    if has_library_methods(kind) and not (hasattr(kind, LENGTH) or libraries.is_numerical(kind.__module__)):
        return True
    state = native_state.state_of(value)
    return isinstance(state, native_state.OpaqueState) or (
        isinstance(state, native_state.CopiedState) and bool(state.stream)
    )


def metadata_reader(value: Any, step: Step) -> Callable[[], Any] | None:
    """If a step reads only the size or type of an array or container, gives a function that reads that."""
    kind = type(value)
    if step == LENGTH and kind in (list, dict, set):
        return functools.partial(len, value)
    if isinstance(step, ItemKey) or step not in _METADATA or not libraries.is_library_class(kind):
        return None
    if not (libraries.is_numerical(kind.__module__) and hasattr(kind, "shape") and hasattr(kind, step)):
        return None
    return functools.partial(operator.attrgetter("shape" if callable(getattr(kind, step)) else step), value)


def is_plain_attribute(value: Any, key: str) -> bool:
    """Whether an ordinary object holds the attribute itself, so that to get it reads nothing else."""
    kind = type(value)
    if native_base(kind) not in (object, SimpleNamespace) or has_library_methods(kind):
        return False
    if any(is_treadle(each.__module__) for each in kind.__mro__):
        return False
    if any(hasattr(kind, hook) for hook in ("__treadle_watch__", "__get__")):
        return False
    if isinstance(class_attribute(kind, "__getattribute__"), FunctionType):
        return False
    defined = class_attribute(kind, key)
    if isinstance(defined, MemberDescriptorType):
        return not hasattr(kind, "__getattr__")
    return key in namespace_of(value) and not hasattr(type(defined), "__set__")


def end_of(value: Any, steps: Iterable[Step]) -> Any:
    """The value at the end of a path, or the last on it that can be found without running code."""
    for step in steps:
        if isinstance(step, ItemKey):
            if type(value) is not dict:
                break
            value = value.get(step.key)
            continue
        defined = class_attribute(type(value), step)
        if isinstance(defined, (FunctionType, property)) or metadata_reader(value, step):
            return None  # The author's code is announced when it runs, and metadata holds no objects.
        if isinstance(defined, MemberDescriptorType) and not is_treadle(type(value).__module__):
            value = attribute_of(value, step)
        elif step in (namespace := namespace_of(value)):
            value = namespace[step]
        else:
            break
    return value


def holds_only_data(value: Any) -> bool:
    """Whether it is safe to follow its referents. Code, frames and cells would lead to all that exists."""
    kind = type(value)
    if issubclass(kind, (type, ModuleType, FunctionType)) or is_treadle(kind.__module__):
        return False
    return native_base(kind).__name__ not in ("frame", "traceback", "cell")


def steps_into(container: Any) -> dict[int, Step | None]:
    """The key or index of each member that has exactly one, by the member's address."""
    if isinstance(container, dict):
        return only_steps(
            (ItemKey(key) if type(key) in native_state.PLAIN else None, each)
            for key, each in dict.items(container)
        )
    if type(container) in (list, tuple):
        return only_steps((ItemKey(at), each) for at, each in enumerate(container))
    return {}


def only_steps(members: Iterable[tuple[Step | None, Any]]) -> dict[int, Step | None]:
    """Maps each member's address to its step. One that comes twice has None, since either may be taken."""
    found: dict[int, Step | None] = {}
    for step, each in members:
        found[id(each)] = None if id(each) in found else step
    return found


def members_at_any_depth(value: Any) -> Iterator[tuple[Step | None, Any]]:
    """The parts of a program's arguments, each with the key or the field that holds it, if one does.

    An object that takes itself apart is not asked to again, since that may make it compute.
    """
    parts = () if hasattr(type(value), "__treadle_parts__") else parts_of(value) or ()
    steps = steps_into(value)
    if hasattr(type(value), "__dataclass_fields__"):
        steps = only_steps(namespace_of(value).items())
    for part in parts:
        yield steps.get(id(part)), part
        yield from members_at_any_depth(part)
