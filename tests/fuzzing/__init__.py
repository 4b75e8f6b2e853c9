"""What the fuzzers share: generated source as a module, and a run of Hypothesis that lasts a given time.

A fuzzer starts from a fixed seed. With TREADLE_FUZZ_SECONDS it runs for that long from a fresh one, which
it prints, and which TREADLE_FUZZ_SEED brings back.
"""

import itertools
import linecache
import os
import secrets
import time
from collections import Counter

import hypothesis
import pytest

import treadle as td

_ASKED_SECONDS = float(os.environ.get("TREADLE_FUZZ_SECONDS", 0))
_files = itertools.count()

time_limit = pytest.mark.timeout(_ASKED_SECONDS + 900)
"""Leaves Hypothesis time to shrink a failure."""


def load(source, names):
    """Runs source text as a module that starts with `names`, in a way that lets Treadle find the text."""
    file = f"<generated {next(_files) % 64}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    module = dict(names)
    exec(compile(source, file, "exec"), module)
    return module


def available_tiers():
    return [adapter.tier for adapter in td.adapters() if adapter.available]


def is_fair(refusal):
    """Whether the one tier that a `TierError` names may decline a parallel kernel for the reason it gives."""
    ((tier, reason),) = refusal.reasons.items()
    lacks_something = any(words in reason for words in ("64-bit", "storage buffers"))
    return "shader compiler" not in reason and (tier == "webgl2" or lacks_something)


def fuzz(cases, check, *, seconds):
    """Calls `check` on cases until the time is up, and counts the labels that it returns."""
    first_seed = int(os.environ.get("TREADLE_FUZZ_SEED", secrets.randbits(32) if _ASKED_SECONDS else 0))
    print(f"TREADLE_FUZZ_SEED={first_seed}")
    tally = Counter()
    started = time.monotonic()
    has_failed = False

    def has_time():
        return time.monotonic() - started < (_ASKED_SECONDS or seconds) or tally["cases"] < 20

    class TimeIsUp(BaseException):
        """Hypothesis would take an `Exception` for a failure."""

    def trial(case):
        nonlocal has_failed
        if not has_failed and not has_time():
            raise TimeIsUp
        try:
            tally.update(["cases", *check(case)])
        except Exception:
            has_failed = True
            raise

    settings = hypothesis.settings(
        max_examples=500,
        deadline=None,
        database=None,
        derandomize=False,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    try:
        for seed in itertools.count(first_seed):
            hypothesis.seed(seed)(settings(hypothesis.given(cases)(trial)))()
    except TimeIsUp:
        print(f"{time.monotonic() - started:.0f} s:", dict(tally))
    return tally


class Writer:
    """Source text, made by choices that Hypothesis can shrink. The first option is the simplest."""

    def __init__(self, draw):
        self._draw = draw
        self._names = itertools.count()
        self.lines = []
        self.depth = 1

    def between(self, low, high):
        return low + self._draw(hypothesis.strategies.sampled_from(range(high - low + 1)))

    def pick(self, *options):
        return options[self.between(0, len(options) - 1)]

    def one_in(self, count):
        return self.between(1, count) == count

    def fresh(self, stem):
        return f"{stem}{next(self._names)}"

    def line(self, text):
        self.lines.append("    " * self.depth + text)

    def nested(self, header, fill):
        self.line(header)
        self.depth += 1
        fill()
        self.depth -= 1
