"""`treadle doctor`: what each tier has, and whether it keeps the promise of the same bits."""

import math
import platform
from collections.abc import Iterator
from typing import Any

import numpy as np

import treadle as td
from treadle import Array, cache, f32, i32
from treadle.backends.base import Driver
from treadle.backends.registry import HOST
from treadle.cli import tables
from treadle.runtime.settings import current, settings_of
from treadle.runtime.tiers import Adapter, candidates, driver_for, first_driver

_LENGTH = 4099


@td.kernel
def _arithmetic(x: Array[f32], y: Array[f32], out: Array[f32]) -> None:
    for i in range(len(out)):
        out[i] = math.sqrt(abs(x[i] * y[i] + x[i])) / y[i] - x[i]


@td.kernel
def _integers(x: Array[i32], y: Array[i32], out: Array[i32]) -> None:
    for i in range(len(out)):
        out[i] = x[i] * x[i] + x[i] // y[i] - (x[i] % y[i] ^ x[i] >> 7)


@td.kernel
def _functions(x: Array[f32], out: Array[f32]) -> None:
    for i in range(len(out)):
        out[i] = td.fma(math.sin(x[i]), math.exp(x[i]), math.log(abs(x[i])))


@td.kernel
def _total(x: Array[f32]) -> f32:
    total: Any = 0.0
    for i in range(len(x)):
        total += x[i]
    return total  # type: ignore[no-any-return]


def _filled(kernel: td.Kernel, *inputs: Any) -> Any:
    kernel(*inputs, out := np.zeros_like(inputs[0]))
    return out


def _trials(driver: Driver) -> Iterator[tuple[str, Any, Any]]:
    """Yields each trial's name, what the tier gives, and what it should give."""
    random = np.random.default_rng(0)
    x, y = random.uniform(-8, 8, (2, _LENGTH)).astype(np.float32)
    m, n = random.integers(-(1 << 31), 1 << 31, _LENGTH, np.int32), random.integers(-99, 0, _LENGTH, np.int32)
    with td.using(prefer=[HOST.name]):
        functions = _filled(_functions, x)
    with td.using(prefer=[driver.name]):
        yield "float arithmetic", _filled(_arithmetic, x, y), np.sqrt(abs(x * y + x)) / y - x
        yield "integer arithmetic", _filled(_integers, m, n), m * m + m // n - (m % n ^ m >> 7)
        if driver is not HOST:
            yield "maths functions", _filled(_functions, x), functions
        # A tier without compute shaders has no reductions.
        if driver.entry_target(()):
            yield "a reduction", _total(x), td.reference.sum(x)


def _verdict(driver: Driver) -> tuple[bool, str]:
    try:
        agreed = {name: ours.tobytes() == right.tobytes() for name, ours, right in _trials(driver)}
    except Exception as error:
        # A broken driver can raise anything, and the other tiers must still be checked.
        return False, f"FAILED to run: {error}"
    if wrong := [name for name, agrees in agreed.items() if not agrees]:
        return False, f"FAILED: {', '.join(wrong)}"
    return True, f"ok: {', '.join(agreed)}"


def _abilities(driver: Driver) -> Iterator[tuple[str, str]]:
    target = driver.entry_target(()) or driver.target
    features = {
        "f64": target.f64,
        "i64": target.i64,
        "i64 atomics": target.i64_atomics,
        f"subgroups of {target.subgroup_size}": target.subgroup_size > 1,
        "timestamps": driver.has_timestamps,
    }
    yield "features", ", ".join(name for name, has in features.items() if has) or "32-bit numbers only"
    limits = [f"{target.storage_buffers:,} arrays a pass", f"{target.binding_bytes:,} bytes an array"]
    if driver.entry_target(()):
        limits = limits if driver.storage_bindings(()) else ["the device's memory"]
        limits += [f"workgroups of {target.workgroup_size:,}", f"{target.shared_bytes:,} shared bytes"]
    yield "limits", "the machine's memory" if driver.shares_host_memory else ", ".join(limits)


def _examine_tier(adapter: Adapter) -> bool:
    driver = driver_for(adapter.tier, current())
    if isinstance(driver, str):
        is_sound, rows = True, [("absent", driver)]
    else:
        is_sound, verdict = _verdict(driver)
        note = " [software, so by default it is tried last]" * adapter.software
        rows = [("adapter", f"{adapter.name}{note}"), *_abilities(driver), ("same bits", verdict)]
    print(f"\n{adapter.tier}")
    tables.show(([f"  {label:9}", text] for label, text in rows), ["", ""])
    return is_sound


def examine() -> bool:
    """Prints what it finds, and says whether every tier that is present gave the right bits."""
    print(f"Treadle {td.__version__}, Python {platform.python_version()}, NumPy {np.__version__}")
    print(f"cache: {cache.directory()}")
    failed = [adapter.tier for adapter in td.adapters() if not _examine_tier(adapter)]
    print(f"\n{_advice(failed)}")
    return not failed and first_driver(current()) is not None


def _advice(failed: list[str]) -> str:
    settings = current()
    first, subject = first_driver(settings), "Calls" if settings.prefer else "Calls on Residents"
    lines = []
    if not first:
        lines.append("No tier in TREADLE_PREFER is present.")
    elif first.name not in failed:
        lines.append(f"{subject} go to {first.name} first.")
    if failed:
        lines.append(f"Do not rely on {' or '.join(failed)}, which failed the check.")
        lines += ["A newer driver for the GPU may mend that."] * (failed != [HOST.name])
    if not first or not set(failed).isdisjoint(settings.prefer or failed):
        present = (
            tier
            for tier, found in candidates(settings_of(None, settings.limits, None))
            if isinstance(found, Driver)
        )
        if sound := [tier for tier in present if tier not in failed]:
            lines.append(f"To use only the tiers that passed, set TREADLE_PREFER={','.join(sound)}")
    return "\n".join(lines)
