"""What a function may read and change outside itself, as far as its bytecode shows."""

from __future__ import annotations

import dis
import weakref
from collections.abc import Collection
from types import CodeType
from typing import NamedTuple

_REFLECTIVE = frozenset(
    {"getattr", "hasattr", "vars", "dir", "locals", "eval", "exec", "format", "format_map", "AttributeError"}
    | {"__dict__", "__getattribute__", "__getstate__", "__reduce__", "__reduce_ex__"}
)
"""With these, code can read an attribute that it does not name, or find out that one is absent."""
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL", "IMPORT_NAME")


class Path(NamedTuple):
    """A variable and the attributes that are taken of it in turn, as in `self.options.scale`."""

    variable: str
    is_global: bool
    attributes: tuple[str, ...]


class Reads(NamedTuple):
    paths: tuple[Path, ...]
    """The code may do anything with the value at the end of each."""
    names: frozenset[str]
    """Of all the attributes and globals that it mentions. Strings count, since they may be used as names."""
    probed: frozenset[str]
    """The attributes that it asks for with a literal, as in `hasattr(x, "name")`, which may be absent."""
    imports: tuple[tuple[str, int], ...]
    """Each module that it imports, with the number of dots before its name."""
    is_reflective: bool
    """Whether it may read attributes that are not among `names`."""


_known: weakref.WeakKeyDictionary[CodeType, Reads] = weakref.WeakKeyDictionary()


def reads_of(code: CodeType) -> Reads:
    """The functions that are defined inside it are not included."""
    if code not in _known:
        _known[code] = _scan(code)
    return _known[code]


def _scan(code: CodeType) -> Reads:
    listing = [
        each for each in dis.get_instructions(code) if each.opname not in ("EXTENDED_ARG", "PUSH_NULL")
    ]
    paths: list[Path] = []
    probed: set[str] = set()
    probes: set[int] = set()
    for at, each in enumerate(listing):
        is_global = each.opname in ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL")
        if not (is_global or "LOAD_FAST" in each.opname or each.opname.endswith("DEREF")):
            continue
        # From Python 3.13, one instruction may use two variables.
        *others, variable = each.argval if isinstance(each.argval, tuple) else (each.argval,)
        end = at + 1
        while listing[end].opname in ("LOAD_ATTR", "LOAD_METHOD"):
            end += 1
        attributes = tuple(load.argval for load in listing[at + 1 : end])
        if at and listing[at - 1].argval in ("getattr", "hasattr") and _is_literal_name(listing, end):
            probes.add(at - 1)
            probed.add(listing[end].argval)
            attributes += (listing[end].argval,)
        paths += [Path(variable, is_global, attributes), *(Path(other, False, ()) for other in others)]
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
    names = frozenset([*code.co_names, *(each for each in code.co_consts if isinstance(each, str))])
    return Reads(tuple(dict.fromkeys(paths)), names, frozenset(probed), tuple(imports), is_reflective)


def _is_literal_name(listing: list[dis.Instruction], at: int) -> bool:
    """Whether a whole argument is the string here: a call follows it, or a constant default and a call."""
    if listing[at].opname != "LOAD_CONST" or not isinstance(listing[at].argval, str):
        return False
    following = listing[at + 1 + (listing[at + 1].opname in ("LOAD_CONST", "LOAD_SMALL_INT"))]
    return following.opname in ("PRECALL", "CALL")


def nested_in(code: CodeType) -> list[CodeType]:
    """The functions, lambdas, comprehensions and classes inside it, at any depth."""
    inner = [each for each in code.co_consts if isinstance(each, CodeType)]
    return [*inner, *(deeper for each in inner for deeper in nested_in(each))]


def stores_outside(code: CodeType, outside: Collection[str]) -> bool:
    """Whether it imports, or assigns to an attribute, a global or one of the variables `outside`."""
    return any(
        each.opname in _STORES or (each.opname == "STORE_DEREF" and each.argval in outside)
        for each in dis.get_instructions(code)
    )


def is_storing(code: CodeType, offset: int) -> bool:
    """Whether the instruction there assigns to an attribute or an item."""
    return dis.opname[code.co_code[offset]] in ("STORE_ATTR", "STORE_SUBSCR")
