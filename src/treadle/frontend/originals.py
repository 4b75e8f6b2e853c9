"""Copies of the modules whose functions the compiler translates itself, as they were at `import treadle`.

The translator is loaded later, if at all. A function that someone has put in the place of `math.sin` by then
must be compiled from its source, and not be taken for the sine.
"""

from __future__ import annotations

import builtins
import copy
import dataclasses
import math
import operator
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

__all__ = ["NAMES", "copy", "dataclasses", "math", "np", "operator"]

NAMES: dict[int, str] = {}
"""All the names that each of their objects had, by its address. This is how another process recognises it."""


def _copied(module: ModuleType) -> ModuleType:
    made = ModuleType(module.__name__)
    vars(made).update(vars(module))
    for name, value in vars(made).items():
        if callable(value):
            NAMES[id(value)] = f"{NAMES.get(id(value), '')} {module.__name__}.{name}"
    return made


if not TYPE_CHECKING:
    builtins, copy, dataclasses, math, operator, np = map(
        _copied, (builtins, copy, dataclasses, math, operator, np)
    )
    np.linalg = _copied(np.linalg)
