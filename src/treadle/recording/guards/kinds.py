"""Guards: the assumptions about the host that a recording makes, each of which can be tested again.

A recording is replayed only while all its guards hold. `builder.py` makes them. Each has a `name` for
warnings, which says how the program came to the value, as `options.scale` does.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import is_
from typing import Any

from treadle.conjunctions import Test, conjunction
from treadle.frontend.captures import MISSING, same

_WORTH_COMPILING, _MOST_SPELLED_OUT = 3, 32


@dataclass(frozen=True, eq=False, slots=True)
class EntryGuard:
    """A global, or an attribute in the `__dict__` of an object or class, has this value or is `MISSING`."""

    name: str
    namespace: Mapping[Any, Any]
    key: Any
    value: Any

    def holds(self) -> bool:
        return same(self.namespace.get(self.key, MISSING), self.value)


@dataclass(frozen=True, eq=False, slots=True)
class AttributeGuard:
    """An attribute that is in no `__dict__`, such as a slot or a closure cell's contents, has this value."""

    name: str
    owner: Any
    key: str
    value: Any

    def holds(self) -> bool:
        return same(attribute_of(self.owner, self.key), self.value)


@dataclass(frozen=True, eq=False, slots=True)
class MembersGuard:
    """A container holds these objects, in this order. What is inside them has guards of its own."""

    name: str
    read: Callable[[], Iterable[Any]]
    members: tuple[Any, ...]

    def holds(self) -> bool:
        now = tuple(self.read())
        return len(now) == len(self.members) and (all(map(is_, now, self.members)) or same(now, self.members))


@dataclass(frozen=True, eq=False, slots=True)
class StateGuard:
    """An object's state, such as an array's bytes or a random generator's position, equals this copy."""

    name: str
    read: Callable[[], Any]
    copy: Any

    def holds(self) -> bool:
        return bool(self.read() == self.copy)


@dataclass(frozen=True, eq=False, slots=True)
class Incomparable:
    """The recording read something of which nobody can tell whether it has changed, so this never holds."""

    name: str
    what: str | None
    """What was read, in words for a warning, such as "a clock". None if the next recording will guard it."""

    def holds(self) -> bool:
        return False


Guard = EntryGuard | AttributeGuard | MembersGuard | StateGuard | Incomparable


def attribute_of(owner: Any, key: str) -> Any:
    try:
        return getattr(owner, key, MISSING)
    except ValueError:  # An empty closure cell raises this.
        return MISSING


def identities(guards: Iterable[Guard]) -> Iterator[Guard]:
    """Yields guards that ask for the very same lists, for code that can tell equal lists apart with `is`."""
    for each in guards:
        if isinstance(each, (EntryGuard, AttributeGuard)) and isinstance(each.value, list):
            find = each.namespace.get if isinstance(each, EntryGuard) else partial(attribute_of, each.owner)
            yield StateGuard(
                each.name, partial(lambda find, key: id(find(key)), find, each.key), id(each.value)
            )


def first_broken(guards: Iterable[Guard]) -> Guard | None:
    """Finds the first guard that fails. One that cannot be read, as a closed memory map's, fails too."""
    for guard in guards:
        try:
            if not guard.holds():
                return guard
        except Exception:
            return guard
    return None


def _test_of(guard: Guard) -> Test:
    """Nearly every value is still the very same object, which takes no call to see."""
    match guard:
        case EntryGuard(_, namespace, key, value):
            return "{0}.get({1}, {2}) is {3} or {4}()", namespace, key, MISSING, value, guard.holds
        case AttributeGuard(_, owner, key, value):
            return "getattr({0}, {1}, {2}) is {3} or {4}()", owner, key, MISSING, value, guard.holds
        case MembersGuard(_, read, members) if len(members) <= _MOST_SPELLED_OUT:
            each = "".join(f" and x[{at}] is {{{at + 2}}}" for at in range(len(members)))
            return f"len(x := tuple({{0}}())) == {len(members)}{each} or {{1}}()", read, guard.holds, *members
    return "{0}()", guard.holds


class HostGuards:
    """A list of guards, which is tested before every replay."""

    def __init__(self, guards: Sequence[Guard]) -> None:
        self.all = tuple(guards)
        self._tests = 0
        self._hold: Callable[[], bool] | None = None

    def changed(self) -> Guard | None:
        """Finds the first broken guard among those that can hold at all."""
        return first_broken(each for each in self.all if not isinstance(each, Incomparable))

    def hold(self) -> bool:
        if self._hold:
            return self._hold()
        self._tests += 1
        if self._tests == _WORTH_COMPILING:
            self._hold = conjunction(map(_test_of, self.all), partial(_all_hold, self.all))
        return _all_hold(self.all)


def _all_hold(guards: Iterable[Guard]) -> bool:
    return first_broken(guards) is None
