"""Finds NVIDIA's GPUs without starting CUDA, which a forked child could not undo."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from itertools import takewhile
from typing import NamedTuple

from treadle.errors import Declined

_IS_WINDOWS = sys.platform == "win32"
DRIVER_LIBRARY = "nvcuda.dll" if _IS_WINDOWS else "libcuda.so.1"
_MANAGEMENT_LIBRARY = "nvml.dll" if _IS_WINDOWS else "libnvidia-ml.so.1"
_DEVICE_FILES = ("/dev/nvidiactl", "/dev/nvgpu", "/usr/lib/wsl/lib/libcuda.so.1")
"""One of these exists where Linux can reach such a GPU: on a PC, on a Jetson, and under Windows."""
_OLDEST_VERSION = 12040
"""The version of CUDA in driver 550, the first whose graphs have loops."""
REGISTERS = 255
"""How many an invocation may have, on every GPU that is new enough."""

ABSENT = "no NVIDIA GPU was found; it needs one with NVIDIA's driver, version 550 or later"
HIDDEN = "NVIDIA's driver shows no GPU to this process; check CUDA_VISIBLE_DEVICES and `nvidia-smi`"


class DeviceModel(NamedTuple):
    name: str
    capability: int
    version: int
    """The driver's version of CUDA, such as 12040 for 12.4."""

    def __str__(self) -> str:
        major, minor = divmod(self.version // 10, 100)
        return f"{self.name} (compute capability {self.capability / 10}, CUDA {major}.{minor})"


@functools.cache
def may_have_device() -> bool:
    """It loads no library to find out."""
    if _IS_WINDOWS:
        return os.path.exists(os.path.join(os.environ.get("SYSTEMROOT", ""), "System32", DRIVER_LIBRARY))
    return sys.platform == "linux" and any(map(os.path.exists, _DEVICE_FILES))


def require_version(version: int) -> None:
    if version < _OLDEST_VERSION:
        major, minor = divmod(version // 10, 100)
        raise Declined(
            f"NVIDIA's driver is too old: it has CUDA {major}.{minor}; install version 550 or later"
        )


def require_capability(name: str, major: int, minor: int) -> int:
    if major < 7:
        raise Declined(f"{name} has compute capability {major}.{minor}, and 7.0 or later is needed")
    return 10 * major + minor


def look_at(ordinal: int) -> DeviceModel | None:
    """Asks NVIDIA's management library. Returns None if only CUDA itself can say. Raises `Declined`."""
    models = _installed_models()
    # CUDA numbers different models in an order of its own.
    if len(set(models)) != 1:
        return None
    count = len(models)
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = [name.strip() for name in listed.split(",")]
        count = len(
            list(takewhile(lambda x: int(x) < count if x.isdecimal() else x[:4] in ("GPU-", "MIG-"), names))
        )
    name, major, minor, version = models[0]
    require_version(version)
    if not count:
        raise Declined(HIDDEN)
    return DeviceModel(name, require_capability(name, major, minor), version) if ordinal < count else None


@functools.cache
def _installed_models() -> list[tuple[str, int, int, int]]:
    """Returns each GPU's name, compute capability and version of CUDA, or nothing if the library fails."""
    try:
        library = ctypes.CDLL(_MANAGEMENT_LIBRARY)
    except OSError:
        return []
    if library.nvmlInit_v2():
        return []
    count, version, major, minor = (ctypes.c_int() for _ in range(4))
    device, name, models = ctypes.c_void_p(), ctypes.create_string_buffer(96), []
    failed = library.nvmlDeviceGetCount_v2(ctypes.byref(count))
    failed |= library.nvmlSystemGetCudaDriverVersion_v2(ctypes.byref(version))
    for index in range(count.value):
        failed |= (
            library.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(device))
            or library.nvmlDeviceGetName(device, name, len(name))
            or library.nvmlDeviceGetCudaComputeCapability(device, ctypes.byref(major), ctypes.byref(minor))
        )
        models.append((name.value.decode(errors="replace"), major.value, minor.value, version.value))
    library.nvmlShutdown()
    return [] if failed else models
