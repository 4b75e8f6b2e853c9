"""Brute force against the proof: Python runs each generated loop, and notes every element that it touches."""

import contextlib
import re
import sys
import warnings
from collections import defaultdict

import numpy as np

import treadle as td
from treadle import ir
from treadle.compiler.analysis.proof import ParallelSchedule
from treadle.compiler.proofs import prover_of

from . import load
from .comparison import is_fair, on_tier

NAMES = {name: getattr(td, name) for name in ("Array", "Array2D", "i32", "u32", "i64", "ivec2")} | {
    "counted": range
}
CALLS_PER_PATTERN = 12


class TooLong(Exception):
    pass


class Traced:
    """An array, or one element of an array of vectors."""

    def __init__(self, run, name, array, at=()):
        self.run, self.name, self.array, self.at = run, name, array, at

    def __len__(self):
        return len(self.array)

    def _place(self, index):
        place = list(self.at)
        for number in map(int, index if isinstance(index, tuple) else (index,)):
            extent = self.array.shape[len(place)]
            if not self.at and self.name != "data":
                self.run.indices[self.run.line, len(place)].add((number, extent))
            if not -extent <= number < extent:
                raise IndexError
            place.append(number % extent)
        return tuple(place)

    def __getitem__(self, index):
        place = self._place(index)
        if len(place) < self.array.ndim:
            return Traced(self.run, self.name, self.array, place)
        self.run.touch(self.name, place, writes=False)
        return self.array[place]

    def __setitem__(self, index, value):
        place = self._place(index)
        self.run.touch(self.name, place, writes=True)
        self.array[place] = value


class NestFailed(Exception):
    pass


class BruteForce:
    """Runs the text once for each iteration of its first `axes` loops, so that one may fail alone.

    `inner` has the lines of each parallel nest inside a loop that runs in order. Where an iteration of one
    fails, the text is run again without it, as far as the end of that nest.
    """

    def __init__(self, source, arguments, axes, inner=()):
        self.indices = defaultdict(set)
        """By line and axis: each index, with the extent."""
        self.failures = set()
        self.line = 0
        self._users = defaultdict(set)
        self._written = set()
        self._axes = axes
        self._inner = {line: (axis, len(nest)) for nest in inner for axis, line in enumerate(nest)}
        self._failed = set()
        self._steps = 0
        self._run(source, arguments)

    def _run(self, source, arguments):
        source = re.sub(r"\(a: .*\):", f"({', '.join(arguments)}):", source)
        source = re.sub(r"(?<![\w.])(-?\d+)\b(?!\])", r"i32(\1)", source.replace("range(", "trips("))
        types = {"i32": np.int32, "u32": np.uint32, "i64": np.int64}
        names = {name: (lambda x, t=t: np.array(x).astype(t)[()]) for name, t in types.items()}
        kernel = load(
            source,
            {
                **names,
                "counted": lambda n: np.arange(n, dtype=np.int32),
                "trips": self._trips,
                "len": lambda x: np.int32(len(x)),
            },
        )["kernel"]
        passed = [Traced(self, name, x) if x.ndim else x for name, x in arguments.items()]
        self._pending, before = [()], sys.gettrace()
        while self._pending:
            self._iteration, self._entered = self._pending.pop(), 0
            self._launches, self._within = 0, ()
            sys.settrace(lambda frame, *_: self._step if frame.f_code is kernel.__code__ else None)
            try:
                with np.errstate(all="ignore"):
                    kernel(*passed)
            except (IndexError, AssertionError) as error:
                self.failures.add((self.line, type(error)))
                if self._within:
                    self._failed.add(self._within)
                    self._pending.append(())
            except NestFailed:
                pass
            finally:
                sys.settrace(before)

    def _step(self, frame, event, _):
        self.line = frame.f_lineno
        self._steps += 1
        if self._steps > 3000:
            raise TooLong
        return self._step

    def _trips(self, *bounds):
        """A loop of the index space takes one value in each run, and the first run lists the others."""
        values, level = range(*bounds), self._entered
        self._entered += 1
        if level < len(self._iteration):
            return [np.int32(self._iteration[level])]
        if self.line in self._inner:
            return self._inner_trips(values, *self._inner[self.line])
        if level >= self._axes:
            return map(np.int32, values)
        if len(values) > 500:
            raise TooLong
        self._pending += [(*self._iteration, value) for value in reversed(values)]
        return []

    def _inner_trips(self, values, axis, axes):
        """`_within` is the number of the nest's launch, and then the indices of its iteration."""
        self._launches += axis == 0
        outer = self._within
        for value in values:
            self._within = (*(outer or (self._launches,)), value)
            if axis + 1 < axes or self._within not in self._failed:
                yield np.int32(value)
        self._within = outer
        if axis == 0 and any(launch == self._launches for launch, *_ in self._failed):
            raise NestFailed

    def touch(self, name, place, *, writes):
        element = name, place, self._within[:1]
        self._users[element].add(self._within or self._iteration)
        if writes:
            self._written.add(element)

    def races(self):
        return {element: self._users[element] for element in self._written if len(self._users[element]) > 1}


def index_arguments(rng):
    h, w, c = rng.choice([1, 2, 3, 4, 5, 2, 3, 4, 0, -1], 3)
    length = max(rng.choice([h * w, h * w, h, w, 2 * w + 1, 12, 40]), 0)
    shape = (max(h, 0), max(w, 0)) if rng.random() < 0.5 else rng.integers(1, 14, 2)
    arrays = {"a": length, "b": shape, "v": (length, 2)}
    arguments = {name: np.zeros(size, np.int32) for name, size in arrays.items()}
    return arguments | {
        "data": rng.integers(-2, 7, 8, np.int32),
        "h": np.int32(h),
        "w": np.int32(w),
        "c": np.int32(c),
    }


def verdict_for(kernel, arguments):
    """The IR, its doubts, any spread of the loop under test, and the lines of parallel inner nests."""
    instance, binding = kernel._bind(tuple(arguments.values()))
    routine = prover_of(instance.routine)
    verdict = routine.prover.prove(routine.known(binding.numbers))
    outcomes = (outcome for top, outcome in verdict.loops if not top.outer and top.loop.index.name != "k")
    outcome = next(outcomes, None)
    inner = [
        [axis.span.line for axis in top.nest[: each.axes]]
        for top, each in verdict.loops
        if top.outer and isinstance(each, ParallelSchedule)
    ]
    spread = outcome if isinstance(outcome, ParallelSchedule) else None
    return routine.function, dict(verdict.checks), spread, inner


def assert_needed_checks_are_kept(function, doubts, run):
    checked = {(s.site.span.line, s.site.error) for s, doubt in doubts.items() if doubt != "from_end"}
    assert run.failures <= checked, "a check that fails was dropped"
    for bound in ir.walk(function.body):
        if isinstance(bound, ir.Bound) and re.search("`[abv]`", bound.site.message):
            doubt = doubts.get(bound)
            for index, extent in run.indices[bound.site.span.line, int("axis 1" in bound.site.message)]:
                allowed = {
                    None: 0 <= index < extent,
                    "too_high": index >= 0,
                    "from_end": -extent <= index < 0,
                }
                assert allowed.get(doubt, True), f"{bound.site.span.text}: {index} of {extent} is not {doubt}"


def outcomes(kernel, source, arguments, tiers):
    """From each tier that takes the call: the result or the error, and the arguments afterwards."""
    for tier in tiers:
        copies = {name: value.copy() for name, value in arguments.items()}
        with on_tier(tier), warnings.catch_warnings(action="ignore", category=td.SequentialWarning):
            try:
                outcome = kernel(**copies)
            except (IndexError, AssertionError) as error:
                outcome = error
            except td.TierError as error:
                if is_fair(error, source):
                    continue
                raise
        yield tier, outcome, copies


def agreeing_tiers(kernel, source, arguments, tiers, run, expected):
    for tier, error, found in outcomes(kernel, source, arguments, tiers):
        if error or run.failures:
            line = min((line for line, _ in run.failures), default=None)
            is_right = (line, type(error)) in run.failures and re.search(rf"line {line}\b", str(error))
            assert is_right, f"{tier} gives the wrong failure\n{error}, not one of {run.failures}"
        else:
            np.testing.assert_equal(found, expected, tier)
        yield tier


def loaded(source):
    module = load(source, NAMES)
    return td.kernel(module["kernel"]), np.random.default_rng(module["SEED"])


def check_indices(source, tiers):
    """A loop that the proof accepts has no race, and a check that it drops is needless."""
    kernel, rng = loaded(source)
    ran, covers = set(), set()
    for _ in range(CALLS_PER_PATTERN):
        arguments = index_arguments(rng)
        after = {name: value.copy() for name, value in arguments.items()}
        with contextlib.suppress(TooLong):
            try:
                function, doubts, spread, inner = verdict_for(kernel, arguments)
            except ValueError as error:
                assert "index space" in str(error)
                continue
            run = BruteForce(source, after, spread.axes if spread else 0, inner)
            try:
                assert_needed_checks_are_kept(function, doubts, run)
                assert not run.races(), "the proof accepts a race"
                if not ran and run.indices:
                    takers = [tier for tier in tiers if spread or tier == "cpu"]
                    ran.update(agreeing_tiers(kernel, source, arguments, takers, run, after))
            except AssertionError as error:
                error.add_note(
                    str({name: x.shape if x.ndim and name != "data" else x for name, x in after.items()})
                )
                raise
            covers.add(f"index patterns that the proof {'accepts' if spread else 'refuses'}")
            if inner:
                covers.add("index patterns with a parallel inner loop")
    return ran, covers


def check_folds(source, tiers):
    """Integer reductions and scatters must give what the loop gives in order, be it parallel or not."""
    kernel, rng = loaded(source)
    shapes = {"x": 9, "y": 9, "out": 9, "bins": (4, 2)}
    ran, covers = set(), set()
    for _ in range(CALLS_PER_PATTERN):
        arguments = {name: rng.integers(0, 16, shape, np.int32) for name, shape in shapes.items()}
        spread = verdict_for(kernel, arguments)[2]
        covers.add(f"fold patterns that the proof {'accepts' if spread else 'refuses'}")
        expected = {name: array.copy() for name, array in arguments.items()}
        with np.errstate(all="ignore"):
            wanted = [int(x) for x in kernel.py_func(**expected)]
        takers = [tier for tier in tiers if spread or tier == "cpu"]
        for tier, results, found in outcomes(kernel, source, arguments, takers):
            np.testing.assert_equal(([int(x) for x in results], found), (wanted, expected), tier)
            ran.add(tier)
    return ran, covers
