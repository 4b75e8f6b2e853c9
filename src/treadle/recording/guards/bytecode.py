"""Analyses a function's bytecode, to find what it may read and change outside itself."""

from __future__ import annotations

import dis
import weakref
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from types import CodeType
from typing import NamedTuple

_REFLECTIVE = frozenset(
    {"getattr", "hasattr", "vars", "dir", "locals", "eval", "exec", "format", "format_map", "AttributeError"}
    | {"__dict__", "__getattribute__", "__getstate__", "__reduce__", "__reduce_ex__"}
)
"""With these, code can read an attribute that it does not name, or find out that one is absent."""
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL", "IMPORT_NAME")
_PICKING = frozenset(["values", "items", "get", "pop", "popitem", "setdefault", "itemgetter", "__getitem__"])
"""With these, code can take a value from a dict without writing its key."""
_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL")


@dataclass(frozen=True, slots=True)
class ItemKey:
    """A subscript with a constant key."""

    key: object


Step = str | ItemKey
"""One step of a path: an attribute, given by its name, or a subscript."""
Steps = tuple[Step, ...]
LENGTH = "__len__"
"""The last step of a path that is given to `len`."""
WHOLE: frozenset[Steps] = frozenset([()])
"""The one path that has no steps. It says that code may do anything with a value."""


class AccessPath(NamedTuple):
    """A variable and the steps that are taken from it in turn, as in `self.options["scale"]`."""

    variable: str
    is_global: bool
    steps: Steps


class Reads(NamedTuple):
    """What one code object may read."""

    paths: tuple[AccessPath, ...]
    """The paths that it follows. It may do anything with the value at the end of each."""
    names: Mapping[str, Collection[Steps]]
    """The attributes and globals that it names, each with the steps that it takes from such an attribute.

    String constants count too, since they may be used as names.
    """
    probed: frozenset[str]
    """The attributes that it asks for with a literal, as in `hasattr(x, "name")`, which may be absent."""
    imports: tuple[tuple[str, int], ...]
    """Each module that it imports, with the number of dots before its name."""
    is_reflective: bool
    """Whether it may read attributes that are not among `names`."""
    computes_keys: bool
    """Whether it may take items of a dict whose keys are not among `names`."""
    compares_identity: bool
    """Whether it may tell two equal lists apart."""


_known: weakref.WeakKeyDictionary[CodeType, Reads] = weakref.WeakKeyDictionary()


def reads_of(code: CodeType) -> Reads:
    """Analyses some code, but not the functions that are defined inside it."""
    if code not in _known:
        _known[code] = _scan(code)
    return _known[code]


def _scan(code: CodeType) -> Reads:
    listing = _listing(code)
    paths: list[AccessPath] = []
    probed: set[str] = set()
    probes: set[int] = set()
    for at, end, path in _paths_in(listing, code):
        if at and listing[at - 1].argval in ("getattr", "hasattr") and _is_literal_name(listing, end):
            probes.add(at - 1)
            probed.add(listing[end].argval)
            path = path._replace(steps=(*path.steps, listing[end].argval))
        paths.append(path)
    is_reflective = any(
        each.opname == "MATCH_CLASS"
        or (each.opcode in dis.hasname and each.argval in _REFLECTIVE and at not in probes)
        for at, each in enumerate(listing)
    )
    imports = (
        (each.argval, listing[at - 2].argval)
        for at, each in enumerate(listing)
        if each.opname == "IMPORT_NAME"
    )
    compares_identity = "id" in code.co_names or any(
        each.opname == "IS_OP" and listing[at - 1].opname != "LOAD_CONST" for at, each in enumerate(listing)
    )
    return Reads(
        tuple(dict.fromkeys(paths)),
        _names_in(listing, code),
        frozenset(probed),
        tuple(imports),
        is_reflective,
        any(_computes_key(listing, at) for at in range(len(listing))),
        compares_identity,
    )


def _listing(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname not in ("EXTENDED_ARG", "PUSH_NULL")]


def _paths_in(listing: list[dis.Instruction], code: CodeType) -> Iterator[tuple[int, int, AccessPath]]:
    """Yields each path, with the positions of its first instruction and of the one after its last."""
    for at, each in enumerate(listing):
        is_global = each.opname in _GLOBALS
        if not (is_global or "LOAD_FAST" in each.opname or each.opname.endswith("DEREF")):
            continue
        # From Python 3.13, one instruction may use two variables, and this one also builds closures.
        *others, variable = each.argval if isinstance(each.argval, tuple) else (each.argval,)
        yield from ((at, at, AccessPath(other, False, ())) for other in others)
        if "LOAD_FAST" in each.opname and variable in code.co_freevars:
            continue
        steps, end = _steps_from(listing, at + 1)
        yield at, end, AccessPath(variable, is_global, steps)


def _steps_from(listing: list[dis.Instruction], start: int) -> tuple[Steps, int]:
    """The steps that are taken from the value of the instruction before `start`, and where they end."""
    steps: list[Step] = []
    end = start
    while listing[end].opname in _LOADS or (
        listing[end].opname in _CONSTANTS and _is_subscript(listing[end + 1])
    ):
        is_attribute = listing[end].opname in _LOADS
        steps.append(listing[end].argval if is_attribute else ItemKey(listing[end].argval))
        end += 1 if is_attribute else 2
    is_only_argument = listing[end].opname in ("PRECALL", "CALL") and listing[end].arg == 1
    return (*steps, *[LENGTH] * (is_only_argument and _follows_len(listing, start - 1))), end


def _follows_len(listing: list[dis.Instruction], at: int) -> bool:
    """Whether `len` is loaded just before the path that the instruction here is part of."""
    while listing[at].opname in (*_LOADS, *_CONSTANTS) or _is_subscript(listing[at]):
        at -= 1
    is_variable = listing[at].opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST", "LOAD_FAST_BORROW")
    before = listing[at - 1]
    return (
        is_variable
        and not listing[at].is_jump_target
        and (before.opname, before.argval) == ("LOAD_GLOBAL", "len")
    )


def _is_subscript(each: dis.Instruction) -> bool:
    return each.opname == "BINARY_SUBSCR" or (each.opname == "BINARY_OP" and each.argrepr == "[]")


def _names_in(listing: list[dis.Instruction], code: CodeType) -> dict[str, set[Steps]]:
    names: dict[str, set[Steps]] = {name: set() for name in code.co_names}
    names |= {each: {()} for each in code.co_consts if isinstance(each, str)}
    for at, each in enumerate(listing):
        if each.opcode in dis.hasname and each.opname not in _GLOBALS:
            names[each.argval].add(_steps_from(listing, at + 1)[0] if each.opname in _LOADS else ())
    return names


def _computes_key(listing: list[dis.Instruction], at: int) -> bool:
    each = listing[at]
    if _is_subscript(each):
        plain_keys = (*_CONSTANTS, "BUILD_SLICE", "BUILD_TUPLE")
        return each.is_jump_target or listing[at - 1].opname not in plain_keys
    if each.opcode in dis.hasname and each.argval in _PICKING:
        return not _is_literal_name(listing, at + 1)
    return each.opname in ("DICT_MERGE", "MATCH_KEYS")


def last_argument(code: CodeType, offset: int) -> AccessPath | bool:
    """Gives the path of the last argument of the call at an offset, or whether it is plainly a number."""
    listing = _listing(code)
    end = sum(each.offset <= offset for each in listing) - 1
    if listing[end].opname not in ("PRECALL", "CALL", "CALL_KW") or not listing[end].arg:
        return False
    end -= listing[end].opname == "CALL_KW"
    while listing[end - 1].opname in ("PRECALL", "KW_NAMES"):
        end -= 1
    last = listing[end - 1]
    if listing[end].is_jump_target:
        return False
    is_arithmetic = last.opname == "BINARY_OP" and not _is_subscript(last)
    is_number = is_arithmetic or (last.opname in _CONSTANTS and isinstance(last.argval, int))
    return next((path for at, stop, path in _paths_in(listing, code) if at < stop == end), is_number)


def _is_literal_name(listing: list[dis.Instruction], at: int) -> bool:
    """Whether a whole argument is the string here: a call follows it, or a constant default and a call."""
    if listing[at].opname != "LOAD_CONST" or not isinstance(listing[at].argval, str):
        return False
    following = listing[at + 1 + (listing[at + 1].opname in _CONSTANTS)]
    return following.opname in ("PRECALL", "CALL")


def stores_outside(code: CodeType, outside: Collection[str]) -> bool:
    """Whether it imports, or assigns to an attribute, a global or one of the variables `outside`."""
    return any(
        each.opname in _STORES or (each.opname == "STORE_DEREF" and each.argval in outside)
        for each in dis.get_instructions(code)
    )


def is_storing(code: CodeType, offset: int) -> bool:
    """Whether the instruction there assigns to an attribute or an item."""
    return dis.opname[code.co_code[offset]] in ("STORE_ATTR", "STORE_SUBSCR")
