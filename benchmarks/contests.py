"""What a row is made of: the machine that it runs on, its sides, and the contest between them."""

import functools
import importlib
import pkgutil
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import treadle as td


@dataclass(frozen=True)
class Machine:
    tier: str
    is_small: bool
    """Whether sizes are cut down, as on a software adapter. Targets do not apply then."""

    @property
    def is_gpu(self) -> bool:
        return self.tier != "cpu"

    def pick(self, *, gpu, cpu, small=None, cuda=None):
        """A size, a target or a set of peers. CUDA takes `gpu` unless it has its own."""
        if self.is_small and small is not None:
            return small
        if self.tier == "cuda" and cuda is not None:
            return cuda
        return gpu if self.is_gpu else cpu

    def array(self, values):
        """A private copy for Treadle's side: resident on a GPU, and on the CPU what the peers get."""
        return td.resident(values) if self.is_gpu else np.array(values)

    def arrays(self, *values) -> Callable[[], list]:
        """Gives each side that calls it a start from these values. On the CPU all get the same memory.

        Where an array's pages lie moves the time of a memory-bound loop by up to a fifth.
        """
        if self.is_gpu:
            return lambda: list(map(td.resident, values))
        copies = list(map(np.empty_like, values))

        def refilled():
            for copy, each in zip(copies, values, strict=True):
                np.copyto(copy, each)
            return copies

        return refilled


@dataclass
class Side:
    step: Callable[[], Any]
    """One repetition. It need not wait."""
    wait: Callable[[Any], Any] = lambda last: None
    """Given what the last step returned, waits for every step."""
    result: Callable[[Any], Any] = np.asarray
    """Given what the first step returned, gives the result on the host."""
    is_process: bool = False
    """Whether each step is a new process, which is neither warmed up nor repeated within a turn."""

    def seconds(self, repetitions: int) -> float:
        """For each repetition."""
        step = self.step
        start = time.perf_counter()
        for _ in range(repetitions):
            last = step()
        self.wait(last)
        return (time.perf_counter() - start) / repetitions


Sides = Mapping[str, Callable[[], Side]]
"""By name, a function that sets each side up."""


@dataclass(kw_only=True)
class Contest:
    """One line of the table."""

    work: str
    ours: Callable[[], Side]
    peers: Sides = field(default_factory=dict)
    """The ratio is the best of these over ours."""
    also: Sides = field(default_factory=dict)
    """Shown, but left out of the ratio."""

    expected: Any
    """The result of each side's first step."""
    sample: Callable[[np.ndarray], np.ndarray] = lambda result: result
    """The part of a result that `expected` covers."""
    tolerance: float = 1e-5
    """The largest error, as a share of the largest expected value. Integers must be equal."""
    peer_tolerance: float | None = None
    """That of the other sides, if their method is less accurate than ours."""
    is_exact: bool = False
    """Whether our result must equal `expected` whatever the tolerance."""

    units: int = 1
    """Times are divided by this, for a step that makes several iterations."""
    bytes: float | None = None
    flops: float | None = None
    """Those of one unit."""

    min_ratio: float | None = None
    max_seconds: float | None = None
    min_bandwidth: float | None = None
    """The target is the first of these three that is given, if any is."""
    min_mean_ratio: float | None = None
    """The target for the geometric mean of a row whose lines are a corpus."""


Row = Callable[[Machine], Iterator[Contest]]
_rows: dict[str, tuple[Row, tuple[str, ...]]] = {}


def row(name: str, *, tiers: tuple[str, ...] = ("cuda", "webgpu", "webgl2", "cpu")) -> Callable[[Row], Row]:
    def register(function: Row) -> Row:
        _rows[name] = function, tiers
        return function

    return register


def rows_for(tier: str) -> dict[str, Row]:
    package = importlib.import_module("benchmarks.rows")
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
    return {name: function for name, (function, tiers) in _rows.items() if tier in tiers}


@functools.lru_cache(maxsize=2)
def _uniform(size: int, seed: int) -> np.ndarray:
    values = np.random.default_rng(seed).random(size, np.float32)
    values.flags.writeable = False
    return values


def uniform(*shape: int, seed: int = 0) -> np.ndarray:
    """Read-only `f32` values in [0, 1). Rows share them, since making them takes longer than timing them."""
    return _uniform(int(np.prod(shape)), seed).reshape(shape)
