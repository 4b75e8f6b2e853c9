"""Makes up arguments for a program from its annotations, so that it can be explained without a call."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.frontend.signatures import annotation_of
from treadle.lang.types import ArrayType, NumberType, ValueType, WeakType
from treadle.programs.decorator import Program, parameters_of
from treadle.render.canvases import Canvas
from treadle.runtime.creation import zeros
from treadle.runtime.explanations import TYPICAL_INTEGER, NeedsArguments, typical_extent
from treadle.runtime.kernels import subject_of


def typical_arguments(program: Program, bound: Sequence[Any] = ()) -> dict[str, tuple[Any, str]]:
    """Returns a value and its description for each parameter that has no default and is not `bound`."""
    made: dict[str, tuple[Any, str]] = {}
    missing = []
    pairs = zip(inspect.signature(program).parameters.values(), parameters_of(program), strict=True)
    for parameter, (name, declared, *_) in list(pairs)[len(bound) :]:
        if parameter.default is not parameter.empty:
            continue
        if type(declared) is ArrayType and isinstance(declared.element, ValueType):
            shape = (typical_extent(declared.ndim),) * declared.ndim
            made[name] = zeros(shape, declared.element), f"{declared.element}{list(shape)}"
        elif isinstance(declared, WeakType) or type(declared) is NumberType:
            scalar = declared.scalar
            number = 1.0 if scalar.is_float else TYPICAL_INTEGER if scalar.is_int else True
            made[name] = number, str(number)
        elif isinstance(declared, ValueType) and declared.shape:
            made[name] = np.zeros(declared.shape, declared.dtype), f"{declared}(0)"
        elif _is_canvas(program, name):
            made[name] = (canvas := Canvas(256, 256)), f"Canvas({canvas.width}, {canvas.height})"
        else:
            missing.append(f"`{name}`")
    if missing:
        raise NeedsArguments(subject_of(program), f"does not say what to pass for {', '.join(missing)}")
    return made


def _is_canvas(program: Program, name: str) -> bool:
    try:
        return annotation_of(program.__wrapped__, name) is Canvas
    except (TypeError, NameError, AttributeError):
        return False
