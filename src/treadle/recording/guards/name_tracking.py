"""Tracks the names that code mentions, and guards the attributes and items of those names on their owners.

Code that takes `options.table.shape` only *passes* `options` and `table`: each step gets a guard, and nothing
else about them does. The value at the end of such a path is *reached*, since the code may do anything with
it. `builder.py` decides which guards that takes for each kind of value.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from types import MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

from treadle.frontend.captures import MISSING
from treadle.recording.guards import inspection, libraries
from treadle.recording.guards.bytecode import WHOLE, ItemKey, Step, Steps
from treadle.recording.guards.inspection import NO_NAMESPACE, slots_among
from treadle.recording.guards.kinds import (
    AttributeGuard,
    EntryGuard,
    Guard,
    MembersGuard,
    StateGuard,
    attribute_of,
)
from treadle.recording.guards.native_state import PLAIN

_READ_BY_NATIVE_CODE = ("__array_interface__", "__match_args__", "__wrapped__", "_value_")
"""Python and its forwarding libraries read these for code that does not name them."""
_INTERNALS = frozenset(
    {"__dict__", "__weakref__", "__builtins__", "__spec__", "__loader__"}
    | {"__slotnames__", "__warningregistry__"}
)
"""Python keeps these for itself, and adds the last two when an object is first copied or code first warns."""


class Owner(NamedTuple):
    """An object, class or module, whose attributes are guarded as code that names them is met."""

    name: str
    value: Any
    namespace: Mapping[str, Any]
    classes: tuple[type, ...] = ()
    """The classes in which an attribute is looked for if the namespace lacks it."""
    is_public: bool = False
    """Whether only its public attributes count, since the others are Treadle's business."""
    computed: frozenset[str] = frozenset()
    """The attributes that are in no namespace, and are computed by code that the observer does not see."""


class Reached(NamedTuple):
    """A value that code may use in any way, which is waiting to be given its guards."""

    value: Any
    name: str
    is_exposed: bool = False
    behind: Step | None = None
    """If it was reached only as a part of another object, the attribute or item that leads to it."""


class NameTracker:
    """Collects guards. Each takes its value when it is made, so code must be announced before it runs."""

    def __init__(self) -> None:
        self.guards: list[Guard] = []
        self.names: defaultdict[str, set[Steps]] = defaultdict(set)
        """Each name that code has mentioned, with the steps that it takes from an attribute of that name."""
        self._probed: set[str] = set()
        self._guarded: set[tuple[int, Any]] = set()
        self._owners: dict[int, Owner] = {}
        self._passed: dict[int, tuple[Any, str]] = {}
        self._pending: list[Reached] = []
        self._mention(dict.fromkeys(_READ_BY_NATIVE_CODE, WHOLE))

    def places(self) -> set[tuple[int, Any]]:
        """Each entry and attribute that has a guard, by its owner's address and its key."""
        return set(self._guarded)

    def _pass(self, value: Any, name: str) -> None:
        if type(value) not in PLAIN and value is not MISSING:
            self._passed.setdefault(id(value), (value, name))

    def _follow(self, value: Any, name: str, steps: Steps) -> None:
        """Guards each step for as long as it is a plain lookup, and reaches the value where that ends."""
        for step in steps:
            self._pass(value, name)
            if read := inspection.metadata_reader(value, step):
                self.guards += [StateGuard(name, read, read())] * self._is_first(value, (step,))
                return
            further = joined(name, step)
            if isinstance(step, ItemKey):
                if type(value) is not dict:
                    break
                value = self._entry(value, step.key, further, ())
            elif type(value) is ModuleType and step in vars(value):
                value = self._entry(vars(value), step, further, ())
            elif inspection.is_plain_attribute(value, step):
                value = self._attribute(value, step, further, ())
            else:
                break
            name = further
        self._pending.append(Reached(value, name))

    def _own(self, owner: Owner, is_exposed: bool = False) -> None:
        if id(owner.value) not in self._owners:
            self._owners[id(owner.value)] = owner
            self._guard_names(owner, self.names, self._probed)
        if is_exposed:
            self._guard_all(owner)

    def _mention(self, names: Mapping[str, Collection[Steps]], probed: frozenset[str] = frozenset()) -> None:
        known = self.names
        new = {key for key, uses in names.items() if key not in known or not known[key].issuperset(uses)}
        newly_probed = probed - self._probed
        for key in new:
            self.names[key].update(names[key])
        self._probed |= newly_probed
        for owner in list(self._owners.values()) if new or newly_probed else ():
            self._guard_names(owner, new, newly_probed)

    def _guard_names(self, owner: Owner, names: Collection[str], probed: Collection[str]) -> None:
        """Guards an owner's attributes of these names, and the absence of any that would change a lookup."""
        inherited = {
            key: vars(each)[key] for each in owner.classes[::-1] for key in vars(each).keys() & names
        }
        is_open = "__getattr__" in inherited or owner.value is sys.modules
        absent = [key for key in (names if is_open else inherited) if key[:2] != "__"]
        for key in sorted({*(owner.namespace.keys() & names), *absent, *probed, *slots_among(inherited)}):
            name, uses = f"{owner.name}.{key}", self.names.get(key, WHOLE)
            if isinstance(inherited.get(key), MemberDescriptorType) and not isinstance(owner.value, type):
                self._attribute(owner.value, key, name, uses)
            elif key in owner.namespace:
                if not (key in _INTERNALS or (owner.is_public and key.startswith("_"))):
                    self._entry(owner.namespace, key, name, uses)
            elif self._guards_absence(inherited.get(key)) and owner.namespace is not NO_NAMESPACE:
                self._entry(owner.namespace, key, name)
        for key in owner.computed.intersection(names):
            self._attribute(owner.value, key, f"{owner.name}.{key}", self.names[key])
        if "__subclasses__" in names and isinstance(kind := owner.value, type):
            derived: tuple[type, ...] = tuple(type.__subclasses__(kind))
            self.guards.append(MembersGuard(owner.name, kind.__subclasses__, derived))
            self._pending += (Reached(each, each.__name__) for each in derived)

    def _guards_absence(self, inherited: Any) -> bool:
        return not isinstance(inherited, property)

    def _guard_all(self, owner: Owner) -> None:
        is_instance = not isinstance(owner.value, (type, ModuleType))
        keys = [key for key in owner.namespace if is_instance or not key.startswith("__")]
        if owner.namespace is not NO_NAMESPACE and self._is_first(owner.value, ()):
            self._guard_keys(owner)
        values = {key: self._entry(owner.namespace, key, f"{owner.name}.{key}", ()) for key in keys}
        for each in owner.classes if is_instance else ():
            for key in slots_among(vars(each)):
                values[key] = self._attribute(owner.value, key, f"{owner.name}.{key}", ())
        if libraries.is_library(type(owner.value).__module__):
            # SciPy's distributions hold NumPy's global generator. The observer notices if they draw from it.
            values = {key: each for key, each in values.items() if each is not libraries.numpy_generator()}
        # A module that another has imported is not part of its data.
        self._pending += (
            Reached(each, f"{owner.name}.{key}", not isinstance(each, ModuleType), key)
            for key, each in values.items()
        )

    def _guard_keys(self, owner: Owner) -> None:
        def read() -> list[Any]:
            return [key for key in owner.namespace if key not in _INTERNALS]

        self.guards.append(StateGuard(owner.name, read, read()))

    def _is_first(self, owner: Any, key: Any) -> bool:
        is_first = (id(owner), key) not in self._guarded
        self._guarded.add((id(owner), key))
        return is_first

    def _entry(self, namespace: Mapping[Any, Any], key: Any, name: str, uses: Iterable[Steps] = WHOLE) -> Any:
        value = namespace.get(key, MISSING)
        if self._is_first(namespace, key):
            self.guards.append(EntryGuard(name, namespace, key, value))
        for steps in uses:
            self._follow(value, name, steps)
        return value

    def _attribute(self, owner: Any, key: str, name: str, uses: Iterable[Steps] = WHOLE) -> Any:
        value = attribute_of(owner, key)
        if self._is_first(owner, key):
            self.guards.append(AttributeGuard(name, owner, key, value))
        for steps in uses:
            self._follow(value, name, steps)
        return value


def joined(name: str, step: Step | None) -> str:
    """Appends a step to a name, as the user would write it."""
    if step is None:
        return name
    return f"{name}[{step.key!r}]" if isinstance(step, ItemKey) else f"{name}.{step}"
