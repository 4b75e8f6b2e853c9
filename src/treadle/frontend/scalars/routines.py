"""Operations that are best written in the kernel language."""

from __future__ import annotations

from typing import Any

import numpy as np


def integer_power(base: Any, exponent: Any) -> Any:
    """Raises to a power by squaring. The exponent must not be negative."""
    result = base * 0 + 1
    while exponent != 0:
        if exponent & 1:
            result *= base
        base *= base
        exponent >>= 1
    return result


def cube_root(x: Any) -> Any:
    size = np.fabs(x)
    rough = size ** (1 / 3)
    # The exponent is rounded, and one step of Newton's method makes up for it.
    root = rough - (rough - size / (rough * rough)) / 3
    return np.copysign(np.where(np.isnan(root), size, root), x)
