"""Runs a case under Treadle on each tier, and compares what it gives with what the oracle gives."""

import contextlib
import re
import traceback
import warnings

import numpy as np

import treadle as td
from tests.interpreting import interpreted

from . import Discard, Fault, load, oracle

_CHECKS = (IndexError, AssertionError)
_SHARING = ("the change would be lost", "keeps a copy")
"""From the errors for code that could tell a copied vector from a shared one, which generators may write."""


def available_tiers():
    return [adapter.tier for adapter in td.adapters() if adapter.available]


def on_tier(tier):
    """The IR's interpreter may stand in for a tier, to tell a back end's fault from a shared pass's."""
    return interpreted() if tier == "interpreter" else td.using(prefer=[tier])


def may_run_in_order(source):
    return "in unproved(" in source


def is_fair(refusal, source):
    """Whether the one tier that a `TierError` names may decline the case for the reason that it gives."""
    ((tier, reason),) = refusal.reasons.items()
    if "shader compiler" in reason:
        return False
    if "64-bit" in reason:
        return bool(re.search(r"\b[fiu]64\b", source))
    return (
        tier == "webgl2" or "storage buffers" in reason or ("in order" in reason and may_run_in_order(source))
    )


def unexpected(tier, error):
    """The fault for an exception, with a symptom that does not change when lines move or names go."""
    message = str(getattr(error, "message", error)).strip().partition("\n")[0]
    symptom = f"{type(error).__name__}: {re.sub(r'`.*?`|<.*?>|[0-9]+', '_', message)[:100]}"
    return Fault(tier, symptom, "".join(traceback.format_exception(error, limit=-5)))


def _drain_errors():
    while True:
        with contextlib.suppress(*_CHECKS):
            return td.wait()


def _outcome(trial):
    try:
        result = trial()
        td.wait()
        return oracle.flattened(result, np.asarray)
    except _CHECKS as error:
        return error
    finally:
        _drain_errors()


def _reports(error, failure):
    numbers = "(index {}, length {})".format(*failure.numbers) if failure.numbers else ""
    text = str(error)
    return type(error) is failure.error and numbers in text and re.search(rf"line {failure.line}\b", text)


def _differences(found, expected):
    if found.keys() != expected.keys():
        yield f"gave {list(found)}, not {list(expected)}"
        return
    for place, wanted in expected.items():
        got = found[place]
        if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
            yield f"{place} is {got.dtype}{list(got.shape)}, not {wanted.dtype}{list(wanted.shape)}"
            continue
        got, wanted, bits = got.ravel(), wanted.ravel(), f"u{got.itemsize}"
        wrong = np.flatnonzero((got.view(bits) != wanted.view(bits)) & ((got == got) | (wanted == wanted)))
        if len(wrong):
            first = wrong[:4]
            yield f"{place} at {first.tolist()} is {got[first].tolist()}, not {wanted[first].tolist()}"


def _compare(tier, name, found, expected):
    if isinstance(expected, oracle.Failed):
        if not any(_reports(found, failure) for failure in expected.failures):
            wanted = " or ".join(f"{x.error.__name__}{x.numbers} at line {x.line}" for x in expected.failures)
            if isinstance(found, Exception):
                raise Fault(tier, "the wrong failure", f"{name}() should raise {wanted}, not: {found}")
            raise Fault(tier, "a missed failure", f"{name}() should raise {wanted}")
    elif isinstance(found, Exception):
        raise unexpected(tier, found)
    elif differences := list(_differences(found, expected)):
        raise Fault(tier, "a wrong value", "\n".join(f"{name}(): {each}" for each in differences))


def check(source, tiers):
    """Gives the tiers that ran the case and any further features that it covered, or raises `Fault`."""
    expected = oracle.outcomes(source)
    covers = {"calls that fail" for outcome in expected.values() if isinstance(outcome, oracle.Failed)}
    ran = set()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore" if may_run_in_order(source) else "error", td.SequentialWarning)
        # A trial may change captured values, so every tier runs it before any runs the next.
        for name, trial in oracle.trials(load(source, {})).items():
            for tier in tiers:
                try:
                    with on_tier(tier):
                        found = _outcome(trial)
                except Exception as error:
                    if isinstance(error, td.TierError) and is_fair(error, source):
                        continue
                    if isinstance(error, td.CompileError) and any(words in str(error) for words in _SHARING):
                        raise Discard("a change that Python would share") from None
                    raise unexpected(tier, error) from None
                _compare(tier, name, found, expected[name])
                ran.add(tier)
    return ran, covers
