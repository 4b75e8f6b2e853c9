"""Treadle's own maths, written once in the kernel language for `f32` and `f64`.

Every function is a branch-free expression over operations that round alike on all tiers, which is why it
gives the same bits on all of them. While arguments and result are normal, no subnormal affects the result.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

_MODULES = {
    **dict.fromkeys(["exp", "expm1", "sinh", "cosh", "tanh", "erf"], "exponential"),
    **dict.fromkeys(["log", "log1p", "log2", "log10"], "logarithm"),
    **dict.fromkeys(["sin", "cos", "tan", "asin", "acos", "atan", "atan2"], "trigonometry"),
    **dict.fromkeys(["erfc", "gamma", "lgamma"], "special"),
    **dict.fromkeys(["pow", "hypot"], "power"),
    **dict.fromkeys(["div", "sqrt", "fma", "rint"], "soft"),
    **dict.fromkeys(["corrected_div", "corrected_sqrt"], "corrected"),
    **dict.fromkeys(["mod", "floordiv", "fmod"], "remainder"),
}


def function(name: str, dtype: Any) -> Callable[..., Any]:
    """Gives the kernel-language definition of a maths function or float operator, for `f32` or `f64`."""
    if name not in _MODULES:
        raise ValueError(f"there is no maths function {name!r}; choose from {', '.join(_MODULES)}")
    return _specialised(name, np.dtype(dtype))


@functools.cache
def _specialised(name: str, dtype: np.dtype[Any]) -> Callable[..., Any]:
    from treadle.lang.maths.formats import format_of

    fmt = format_of(dtype)
    generic = getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

    by_parameter_count: dict[int, Callable[..., Any]] = {
        2: lambda x: generic(fmt, x),
        3: lambda x, y: generic(fmt, x, y),
        4: lambda x, y, z: generic(fmt, x, y, z),
    }
    return by_parameter_count[generic.__code__.co_argcount]
