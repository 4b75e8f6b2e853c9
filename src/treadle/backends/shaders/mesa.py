"""Keeps Mesa's copy of LLVM out of the process's global symbols.

Older releases of Mesa load their drivers with `RTLD_GLOBAL`, and those drivers link LLVM. A library that is
loaded later with an LLVM of its own, such as Triton or llvmlite 0.44, then calls into Mesa's and crashes.
Mesa has no setting for this, and a library cannot be made local again, so the flag is taken off the call.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_LOADER = "libEGL_mesa.so"
"""The library of Mesa's that loads its drivers."""
_Dlopen = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int)


class _TableEntry(NamedTuple):
    """An entry in a library's global offset table, through which it calls a function of another."""

    address: int
    protection: int

    def point_at(self, function: Any) -> None:
        """The dynamic linker may have made the table read-only. If it must stay so, nothing changes."""
        mprotect, page = ctypes.CDLL(None).mprotect, self.address & -mmap.PAGESIZE
        region = ctypes.c_void_p(page), ctypes.c_size_t(mmap.PAGESIZE)
        if mprotect(*region, self.protection | mmap.PROT_WRITE) == 0:
            ctypes.c_void_p.from_address(self.address).value = _address_of(function)
            mprotect(*region, self.protection)


def _address_of(function: Any) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value


@functools.cache
def _dlopens() -> tuple[Any, Any]:
    """The C library's `dlopen`, and a stand-in that loads locally. Cached, so that it is never freed."""
    real = ctypes.cast(ctypes.CDLL(None).dlopen, _Dlopen)
    return real, _Dlopen(lambda path, flags: real(path, flags & ~os.RTLD_GLOBAL))


def _slots_of(function: Any) -> list[_TableEntry]:
    """The words in the data of Mesa's loader that point at the function. There are none without Mesa."""
    try:
        # ctypes has the dynamic linker fill the whole table at once.
        ctypes.CDLL(f"{_LOADER}.0")
        mappings = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    except OSError:
        return []
    slots = []
    for span, permissions, *_ in (line.split() for line in mappings if f"/{_LOADER}" in line):
        if permissions.startswith(("r--", "rw-")):
            start, end = (int(address, 16) for address in span.split("-"))
            words = np.frombuffer(ctypes.string_at(start, end - start), np.uintp)
            protection = mmap.PROT_READ | (mmap.PROT_WRITE if "w" in permissions else 0)
            found = np.flatnonzero(words == _address_of(function)).tolist()
            slots += [_TableEntry(start + index * words.itemsize, protection) for index in found]
    return slots


@contextlib.contextmanager
def loading_drivers_locally() -> Iterator[None]:
    """Within it, Mesa loads its drivers with `RTLD_LOCAL`. No other library's calls are affected."""
    if sys.platform != "linux":
        yield
        return
    real, local = _dlopens()
    slots = _slots_of(real)
    try:
        for slot in slots:
            slot.point_at(local)
        yield
    finally:
        for slot in slots:
            slot.point_at(real)
