"""Checks every side of a contest, then times the sides in turn."""

import gc
import math
import statistics
import time
from dataclasses import dataclass, field

import numpy as np

import treadle as td
from benchmarks.contests import Contest, Machine, Side

OURS = "Treadle"

MIN_REPETITIONS = 50
SLOW_STEP = 4e-3
"""A step that takes longer hides the cost of one wait with fewer repetitions."""
SHORTEST_TURN = 0.04
CONTEST_SECONDS = 2.0
MIN_TURNS, MAX_TURNS = 3, 9
SPIN_SECONDS = 0.06
"""Thread pools spin for a while after their last loop, and would take cores from the next side."""
_CHUNK = 1 << 16


class WrongResult(Exception):
    pass


@dataclass
class Timing:
    name: str
    counts: bool
    """Whether it is a peer that the ratio considers."""
    repetitions: int = 0
    samples: list[float] = field(default_factory=list)
    first: float | None = None
    """The seconds of the first step, in which a side compiles."""
    problem: str | None = None
    is_broken: bool = False
    """A side that is only absent, or that a tier declines, is not."""

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """Half the range between the quartiles, as a share of the median."""
        low, _, high = statistics.quantiles(self.samples, method="inclusive")
        return (high - low) / 2 / self.median

    def fail(self, error: Exception) -> None:
        self.samples = []
        self.is_broken = not isinstance(error, (ModuleNotFoundError, td.TierError))
        is_absent = isinstance(error, ModuleNotFoundError)
        self.problem = f"{error.name} is not installed" if is_absent else f"{type(error).__name__}: {error}"


def check(result, expected, tolerance: float) -> None:
    result, expected = np.asarray(result), np.asarray(expected)
    if result.shape != expected.shape:
        raise WrongResult(f"the shape is {result.shape}, not {expected.shape}")
    if np.array_equal(result, expected):
        return
    if expected.dtype.kind not in "fc" or not tolerance:
        raise WrongResult(f"{np.count_nonzero(result != expected):,} of {expected.size:,} values differ")
    result, expected = result.reshape(-1), expected.reshape(-1)
    parts = [slice(start, start + _CHUNK) for start in range(0, expected.size, _CHUNK)]
    error = np.max([np.abs(result[part] - expected[part]).max() for part in parts])
    allowed = tolerance * max(np.abs(expected[part]).max() for part in parts)
    if not error <= allowed:
        raise WrongResult(f"a value is off by {error:.3g}, where {allowed:.3g} is allowed")


def _repetitions(seconds: float, shortest_turn: float) -> int:
    if seconds > SLOW_STEP:
        return math.ceil(MIN_REPETITIONS * SLOW_STEP / seconds)
    return max(MIN_REPETITIONS, math.ceil(shortest_turn / seconds))


def _check(side: Side, timing: Timing, contest: Contest) -> None:
    start = time.perf_counter()
    side.wait(first := side.step())
    timing.first = time.perf_counter() - start
    if timing.name == OURS:
        tolerance = 0 if contest.is_exact else contest.tolerance
    else:
        tolerance = contest.peer_tolerance or contest.tolerance
    check(contest.sample(side.result(first)), contest.expected, tolerance)


def _warm_up(side: Side, timing: Timing, shortest_turn: float) -> float:
    """Also chooses the side's repetitions. Gives the seconds of one turn."""
    if side.is_process:
        timing.repetitions = 1
        return timing.first
    seconds = side.seconds(1)
    if seconds < 25 * SLOW_STEP:
        seconds = min(seconds, side.seconds(1))
    if seconds < shortest_turn / MIN_REPETITIONS:
        # A side may compile more once its call has become frequent.
        seconds = min(side.seconds(MIN_REPETITIONS) for _ in range(2))
    timing.repetitions = _repetitions(seconds, shortest_turn)
    return seconds * timing.repetitions


def _take_turn(side: Side, timing: Timing, contest: Contest, machine: Machine) -> None:
    if not (machine.is_gpu or machine.is_small):
        time.sleep(SPIN_SECONDS)
    if timing.repetitions > 5:
        # Wakes its threads, or switches the GPU to its context.
        side.seconds(1)
    seconds = side.seconds(timing.repetitions)
    timing.samples.append(seconds / contest.units)
    if seconds * timing.repetitions > CONTEST_SECONDS / 2 and not side.is_process:
        # On a busy machine a thread pool can become a thousand times slower than it was while warming up.
        timing.repetitions = _repetitions(seconds, SHORTEST_TURN)


class Trial:
    """A contest whose sides are set up and checked. A side that fails says so, and the others go on."""

    def __init__(self, contest: Contest, machine: Machine) -> None:
        self._contest, self._machine = contest, machine
        makers = {OURS: contest.ours, **contest.peers, **contest.also}
        self._timings = [Timing(name, name in contest.peers) for name in makers]
        self._ready = []
        for timing in self._timings:
            try:
                _check(side := makers[timing.name](), timing, contest)
                self._ready.append((side, timing))
            except Exception as error:
                timing.fail(error)

    def timings(self) -> list[Timing]:
        """Times the sides in turn. Ours comes first in the result."""
        contest, machine, ready = self._contest, self._machine, self._ready
        shortest_turn = SHORTEST_TURN / (10 if machine.is_small else 1)
        round_seconds = sum(_warm_up(side, timing, shortest_turn) for side, timing in ready) + 1e-9
        turns = MIN_TURNS if machine.is_small else int(CONTEST_SECONDS / round_seconds)
        gc.collect()
        for _ in range(min(max(turns, MIN_TURNS), MAX_TURNS)):
            for side, timing in ready:
                try:
                    if not timing.problem:
                        _take_turn(side, timing, contest, machine)
                except Exception as error:
                    timing.fail(error)
            ready.reverse()
        return self._timings


def measure(contest: Contest, machine: Machine) -> list[Timing]:
    return Trial(contest, machine).timings()
