"""Joins many small tests into one function, for the checks that run before every call."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

Test = tuple[Any, ...]
"""A Python expression with fields such as `{0}`, and then the objects for which those stand."""


def conjunction(tests: Iterable[Test], otherwise: Callable[[], bool]) -> Callable[[], bool]:
    """Returns a function that says whether all the tests hold. If one raises, `otherwise` decides.

    The objects are passed by name, so that no text of a user's gets into the code.
    """
    scope: dict[str, Any] = {"otherwise": otherwise}

    def name(thing: Any) -> str:
        scope[made := f"v{len(scope)}"] = thing
        return made

    terms = " and ".join(f"({text.format(*map(name, things))})" for text, *things in tests) or "True"
    source = f"def hold():\n try: return {terms}\n except Exception: return otherwise()"
    exec(compile(source, "<treadle guards>", "exec"), scope)
    made: Callable[[], bool] = scope.pop("hold")
    return made
