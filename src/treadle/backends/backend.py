"""What the runtime may know about a tier before any of its libraries is loaded."""

from __future__ import annotations

import functools
import os
import sys
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treadle import ir
    from treadle.backends.base import Driver
    from treadle.compiler.analysis.known import Known
    from treadle.target import Limits

_GPU_NODES = ("dri", "nvidia", "dxg", "mali", "kgsl")
"""How the names in /dev start through which Linux reaches a GPU. `dxg` is the one under Windows."""


class Backend(ABC):
    """One tier's entry in the registry. Its methods import the rest of the tier only when they need it."""

    name: str
    library: str
    """The package to install if opening the tier fails with an `ImportError`."""
    survives_fork = False
    """Whether a forked child can use the tier although its parent has opened a GPU."""

    @abstractmethod
    def open(self) -> Driver:
        """Loads the tier's libraries and opens its best device. Raises `Declined` if there is none."""

    @abstractmethod
    def source(self, function: ir.Function, known: Known, driver: Any, limits: Limits) -> str:
        """The text of the function's code, for people to read. Raises `Declined`.

        With None as the driver, this is the code for a device that has every feature.
        """

    def may_have_hardware(self) -> bool:
        """False if the tier can at best be imitated in software here. It loads no library to find out."""
        return _may_have_gpu()

    def is_started(self) -> bool:
        """Whether the tier's library may have started threads, perhaps for other code than Treadle."""
        return False


@functools.cache
def _may_have_gpu() -> bool:
    try:
        return sys.platform != "linux" or any(name.startswith(_GPU_NODES) for name in os.listdir("/dev"))
    except OSError:
        return True
