"""`configure` and `using`: which tiers to try, and within which limits."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from treadle.backends.base import Driver
from treadle.backends.registry import HOST, TIERS
from treadle.compiler.schedule import CompileOptions
from treadle.target import LOWERABLE, Limits

if TYPE_CHECKING:
    from treadle.runtime.devices import Runtime

_UNCHANGED: Any = object()


@dataclass(frozen=True, eq=False)
class Settings:
    """Equal settings are one object, made by `settings_of`, so that a fast path can compare by identity."""

    prefer: tuple[str, ...] | None
    """The tiers to try, or None for the default order, in which software adapters come last."""
    limits: Limits
    device: Driver | None
    """The driver that serves its tier, in place of the one that the process opens."""
    fusion: bool = True
    peek: bool = True
    is_recording: bool = False
    """Whether calls are being recorded. No fast path is registered under such settings."""
    is_on_host: bool = False
    """Whether Residents only stand for host arrays, as in an operation that was given NumPy's."""
    first: str | None = None
    """The tier that placement has put ahead of the default order."""
    ordinal: int = 0
    """The number of the device, on a tier that numbers its devices."""
    is_drawing: bool = False
    """Whether the call draws, so that a tier which cannot is not even opened."""
    is_confined: bool = False
    """Whether the call has another library's GPU array, which keeps it to the one tier in `prefer`."""

    @functools.cached_property
    def compile_options(self) -> CompileOptions:
        return CompileOptions(self.limits, self.fusion, self.peek)

    def on_host(self) -> Settings:
        """The settings for a call on host arrays, whose temporaries must not count as Residents."""
        return _on_host(self)

    def led_by(self, tier: str, device: Driver | None = None) -> Settings:
        """Returns the same settings, with this tier ahead of the default order."""
        return _changed(self, prefer=None, device=device or self.device, first=tier)

    def drawing(self) -> Settings:
        return _changed(self, is_drawing=True)

    def only(self, driver: Driver, *, is_confined: bool = False) -> Settings:
        """Returns the same settings, with no tier but this driver's."""
        is_confined |= self.is_confined
        return settings_of(
            (driver.name,), self.limits, driver, self.fusion, self.peek, is_confined=is_confined
        )


settings_of = functools.lru_cache(maxsize=256)(Settings)


@functools.lru_cache(maxsize=256)
def _changed(settings: Settings, **changes: Any) -> Settings:
    return replace(settings, is_recording=False, is_on_host=False, **changes)


def pinned_to(driver: Driver) -> Settings:
    """Returns settings for the runtime's own small kernels, which run where their data lies if they can."""
    return settings_of(tuple(dict.fromkeys([driver.name, HOST.name])), (), driver)


class _Overrides:
    """A thread's or task's overrides, with the settings that result while the process's own are `base`."""

    def __init__(self, changes: dict[str, Any]) -> None:
        self.changes = changes
        self.base: dict[str, Any] | None = None
        self.settings: Settings


_process: dict[str, Any] = {"prefer": None, "limits": (), "device": None, "fusion": True, "peek": True}
_scope = ContextVar("treadle_scope", default=_Overrides({}))  # noqa: B039 - shared on purpose


def current() -> Settings:
    scope = _scope.get()
    if scope.base is not _process:
        # Read once, since another thread may configure meanwhile.
        base = _process
        merged = base | scope.changes
        scope.settings = settings_of(**merged | {"prefer": merged["prefer"] or _from_environment()})
        scope.base = base
    return scope.settings


def _from_environment() -> tuple[str, ...] | None:
    names = [name.strip().lower() for name in os.environ.get("TREADLE_PREFER", "").split(",") if name.strip()]
    return _tier_list(names, "TREADLE_PREFER") if names else None


def _tier_list(names: Sequence[str] | str, origin: str) -> tuple[str, ...]:
    if not isinstance(names, Sequence):
        raise TypeError(f'{origin} must be a list of tiers, such as ["webgpu", "cpu"], not {names!r}')
    listed = (names,) if isinstance(names, str) else tuple(names)
    if not listed:
        raise ValueError(
            f"{origin} is empty; name at least one of {', '.join(TIERS)}, or pass None for the default"
        )
    for name in listed:
        if name not in TIERS:
            raise ValueError(f"{origin} names the unknown tier {name!r}; the tiers are {', '.join(TIERS)}")
    return tuple(dict.fromkeys(listed))


def _ceilings(limits: Mapping[str, int]) -> Limits:
    if not isinstance(limits, Mapping):
        raise TypeError(f'limits must be a dict, such as {{"storage_buffers": 8}}, not {limits!r}')
    for name, ceiling in limits.items():
        if name not in LOWERABLE:
            raise ValueError(f"there is no limit called {name!r}; the limits are {', '.join(LOWERABLE)}")
        is_feature = name in ("f64", "i64")
        if not isinstance(ceiling, int) or ceiling < (0 if is_feature else 1):
            raise ValueError(
                f"the limit {name!r} must be "
                f"{'True or False' if is_feature else 'a positive integer'}, not {ceiling!r}"
            )
    return tuple(sorted(limits.items()))


def _ordinal(given: Any) -> int:
    if isinstance(given, bool) or not hasattr(given, "__index__"):
        raise TypeError(f"cuda_device must be the number of a visible GPU, such as 0, not {given!r}")
    if (number := operator.index(given)) < 0:
        raise ValueError(f"cuda_device must be the number of a visible GPU, counted from 0, not {number}")
    return number


class SharedDevice:
    """What `configure(runtime=...)` takes: something that brings a driver of its own."""

    _driver: Any


def _driver_of(runtime: SharedDevice) -> Any:
    if not isinstance(runtime, SharedDevice):
        raise TypeError(f"runtime must be a td.Runtime, such as td.Runtime(device), not {runtime!r}")
    return runtime._driver


def _changes(
    prefer: Sequence[str] | None,
    limits: Mapping[str, int] | None,
    runtime: Runtime | None,
    ordinal: int | None,
    **switches: bool | None,
) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for name, is_on in switches.items():
        if is_on is not _UNCHANGED:
            if not isinstance(is_on, bool | None):
                raise TypeError(f"{name} must be True or False, not {is_on!r}")
            changes[name] = is_on is not False
    if ordinal is not _UNCHANGED:
        changes["ordinal"] = 0 if ordinal is None else _ordinal(ordinal)
    if prefer is not _UNCHANGED:
        changes["prefer"] = None if prefer is None else _tier_list(prefer, "prefer")
    if limits is not _UNCHANGED:
        changes["limits"] = () if limits is None else _ceilings(limits)
    if runtime is not _UNCHANGED:
        changes["device"] = None if runtime is None else _driver_of(runtime)
    return changes


def configure(
    prefer: Sequence[str] | None = _UNCHANGED,
    *,
    limits: Mapping[str, int] | None = _UNCHANGED,
    runtime: Runtime | None = _UNCHANGED,
    fusion: bool | None = _UNCHANGED,
    peek: bool | None = _UNCHANGED,
    cuda_device: int | None = _UNCHANGED,
) -> None:
    """Changes settings for the whole process.

    A setting that is left out stays as it is, and None restores its default.

    - `prefer` lists the tiers to try, in order, from "cuda", "webgpu", "webgl2" and "cpu". The default is the
      environment variable `TREADLE_PREFER`, and without that Treadle chooses for each call.
    - `limits` is a dict that lowers a GPU's limits, to see what a smaller GPU would do. The keys
      `storage_buffers`, `binding_bytes`, `workgroup_size`, `shared_bytes` and `subgroup_size` take numbers,
      and `f64` and `i64` take False.
    - `runtime` is a `td.Runtime`, whose device then serves the WebGPU tier.
    - `fusion=False` runs each call by itself, even in a fuse scope or a program.
    - `peek=False` forbids the host to look whether a program's loop has ended on the device.
    - `cuda_device` is the number of the CUDA tier's GPU among the visible ones. The default is 0.

    An unknown tier or limit is a `ValueError`.
    """
    global _process
    _process = _process | _changes(prefer, limits, runtime, cuda_device, fusion=fusion, peek=peek)


def using(
    prefer: Sequence[str] | None = _UNCHANGED,
    *,
    limits: Mapping[str, int] | None = _UNCHANGED,
    runtime: Runtime | None = _UNCHANGED,
    fusion: bool | None = _UNCHANGED,
    peek: bool | None = _UNCHANGED,
    cuda_device: int | None = _UNCHANGED,
) -> contextlib.AbstractContextManager[None]:
    """Changes settings for a `with` block, in this thread or asyncio task only.

        with td.using(prefer=["cpu"]):
            saxpy(2.0, x, y)

    The arguments are those of `td.configure`. Blocks may nest.
    """
    return overriding(_changes(prefer, limits, runtime, cuda_device, fusion=fusion, peek=peek))


@contextlib.contextmanager
def overriding(changes: dict[str, Any]) -> Iterator[None]:
    # The token is taken before anything changes, so that Ctrl-C cannot leave the block's settings in force.
    token = _scope.set(outer := _scope.get())
    try:
        _scope.set(_Overrides(outer.changes | changes))
        yield
    finally:
        _scope.reset(token)


def invalidate() -> None:
    """Makes every call choose its tier again."""
    global _process
    settings_of.cache_clear()
    _changed.cache_clear()
    _process = dict(_process)


@functools.lru_cache(maxsize=64)
def _on_host(settings: Settings) -> Settings:
    return replace(settings, is_on_host=True)
