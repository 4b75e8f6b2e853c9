"""Opens each tier's driver when it is first wanted, and lists them in the order of the settings."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import NamedTuple

from treadle.backends.base import ON_LOSS, Backend, Driver
from treadle.backends.registry import BACKENDS, HOST, TIERS
from treadle.errors import Declined, DeviceError
from treadle.runtime import queue
from treadle.runtime.settings import Settings, current, invalidate

_opened: dict[str, Driver | str] = {HOST.name: HOST}
"""Each tier's driver, or the reason why there is none. A device other than the first adds its number."""
_may_draw = False
"""Whether the process has defined a shader."""

FORKED = (
    "a GPU that was opened before a fork cannot be used in the child; use the CPU tier and NumPy arrays "
    'there, or start processes with multiprocessing\'s "spawn" method'
)


@ON_LOSS.append
def _close_lost() -> None:
    """Forgets the drivers that are lost, so that the next call opens their tiers anew."""
    for tier in [tier for tier, found in _opened.items() if isinstance(found, Driver) and found.loss]:
        del _opened[tier]
    invalidate()


def _leave_devices_to_parent() -> None:
    """The GPU tiers share a vendor's libraries, whose threads the child lacks, so all of them are closed."""
    if queue.abandon_devices(FORKED) or any(backend.is_started() for backend in BACKENDS.values()):
        _opened.update({tier: FORKED for tier, backend in BACKENDS.items() if not backend.survives_fork})
        _exit_before_libraries_do()


def _exit_before_libraries_do() -> None:
    """NVIDIA's own exit handlers would close the devices that the child shares with its parent.

    The C library runs the latest handler first, after Python has finished, and this one ends the process.
    """
    import ctypes

    library = ctypes.CDLL(None)
    if hasattr(library, "on_exit"):
        library.on_exit(library._exit, None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_devices_to_parent)


def is_forked() -> bool:
    return FORKED in _opened.values()


def driver_for(tier: str, settings: Settings, *, opens: bool = True) -> Driver | str:
    """Unless it `opens`, the driver may be one that only describes the device and compiles for it."""
    if settings.device and settings.device.name == tier:
        return settings.device.loss or settings.device
    backend = BACKENDS[tier]
    if settings.is_drawing and not backend.draws:
        return "it cannot draw"
    ordinal = settings.ordinal if backend.has_ordinals and _opened.get(tier) is not FORKED else 0
    key = f"{tier} {ordinal}" if ordinal else tier
    with queue.LOCK:
        if key not in _opened:
            try:
                if not opens and (described := backend.look(ordinal)):
                    return described
                _opened[key] = queue.enlist(_open(backend, ordinal, settings))
            except (Declined, DeviceError) as reason:
                _opened[key] = str(reason)
            except (ImportError, OSError) as error:
                _opened[key] = (
                    f"its library cannot be loaded ({error}); install `{backend.library}`, which "
                    "Treadle leaves out on platforms where it has no wheel and must be compiled"
                )
        return _opened[key]


def expect_draws() -> None:
    global _may_draw
    _may_draw = True


def _open(backend: Backend, ordinal: int, settings: Settings) -> Driver:
    """A process that draws needs a second device beside one that cannot. Opening both at once saves time."""
    if backend.draws or settings.prefer or not (_may_draw and backend.may_have_hardware()):
        return backend.open_at(ordinal)
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1, "treadle-open") as pool:
        opening = pool.submit(backend.open_at, ordinal)
        first_driver(settings.drawing())
    return opening.result()


def candidates(settings: Settings, *, opens: bool = True) -> Iterator[tuple[str, Driver | str]]:
    """Yields each tier with its driver or why it has none. A tier is opened only when it is reached."""
    chosen = [settings.first, settings.device.name if settings.device else None]
    postponed = []
    for tier in settings.prefer or dict.fromkeys(filter(None, [*chosen, *TIERS])):
        # A software adapter comes last, unless the user or placement has chosen it.
        if settings.prefer or tier in chosen or _may_be_hardware(tier, settings, opens):
            yield tier, driver_for(tier, settings, opens=opens)
        else:
            postponed.append(tier)
    yield from ((tier, driver_for(tier, settings, opens=opens)) for tier in postponed)


def _may_be_hardware(tier: str, settings: Settings, opens: bool) -> bool:
    if not BACKENDS[tier].may_have_hardware():
        return False
    found = driver_for(tier, settings, opens=opens)
    return isinstance(found, str) or not found.is_software


def first_driver(settings: Settings, *, entries: bool = False) -> Driver | None:
    """Returns the driver that a call is offered to first, or with `entries` the first that runs entries."""
    drivers = (driver for _, driver in candidates(settings) if isinstance(driver, Driver))
    return next((driver for driver in drivers if not entries or driver.entry_target(settings.limits)), None)


class Adapter(NamedTuple):
    """The device that one tier has found on this machine, or the reason why it has none.

    `td.adapters()` gives one for each tier. Printing it gives a line for people to read.
    """

    tier: str
    """The tier's name: "cuda", "webgpu", "webgl2" or "cpu"."""
    available: bool
    """Whether the tier has a device."""
    name: str | None
    """A description of the device, or None if there is none."""
    software: bool
    """Whether the device imitates a GPU on the CPU. By default such a device comes after the CPU tier."""
    reason: str | None
    """Why the tier has no device, or None if it has one."""

    def __str__(self) -> str:
        return f"{self.tier}: {self.name if self.available else self.reason}{' [software]' * self.software}"


def adapters() -> list[Adapter]:
    """Gives a list with a `td.Adapter` for each tier: the device that it found, or why it found none."""
    found = ((tier, driver_for(tier, current(), opens=False)) for tier in TIERS)
    return [
        Adapter(tier, False, None, False, driver)
        if isinstance(driver, str)
        else Adapter(tier, True, driver.description, driver.is_software, None)
        for tier, driver in found
    ]
