"""The `.trdl` format: `plan.save` and `td.load`. docs/format.md describes it."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from treadle.artifact.loaded import Loaded


def load(path: str | os.PathLike[str]) -> Loaded:
    """The program that `plan.save` wrote, as a callable for the same shapes and types.

    Nothing in the file is trusted: its IR is verified and proved again. Raises `ArtifactError`.
    """
    from treadle.artifact.container import read
    from treadle.artifact.loaded import Loaded

    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"td.load takes the path of a saved plan, not a value of type {type(path).__name__}")
    return Loaded(os.fspath(path), *read(os.fspath(path)))
