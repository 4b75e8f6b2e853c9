"""Turns timings into records for JSON, and records into lines of text."""

import statistics
import textwrap

from benchmarks.contests import Contest, Machine
from benchmarks.measure import Timing

_COLUMNS = "{:<11} {:<24} {:>10} {:>7} {:>15} {:>7}  {}"
HEADING = _COLUMNS.format("row", "side", "median", "spread", "rate", "ratio", "target")


def record_of(name: str, contest: Contest, timings: list[Timing], machine: Machine) -> dict:
    ours = timings[0]
    best = min((each.median for each in timings if each.counts and each.samples), default=None)
    ratio = best / ours.median if best and ours.samples else None
    target, is_met = (None, None) if machine.is_small else _verdict(contest, ours, ratio)
    sides = [_side_record(timing, contest) for timing in timings]
    return {
        "row": name,
        "work": contest.work,
        "ratio": ratio,
        "target": target,
        "met": is_met,
        "mean_target": contest.min_mean_ratio,
        "sides": sides,
    }


def _verdict(contest: Contest, ours: Timing, ratio: float | None) -> tuple[str | None, bool | None]:
    if contest.min_ratio:
        return f"{contest.min_ratio:.3g}", ratio and ratio >= contest.min_ratio
    seconds = ours.median if ours.samples else None
    if contest.max_seconds:
        return f"under {duration(contest.max_seconds)}", seconds and seconds < contest.max_seconds
    if contest.min_bandwidth:
        is_met = seconds and contest.bytes / seconds > contest.min_bandwidth
        return f"over {contest.min_bandwidth / 1e9:g} GB/s", is_met
    return None, None


def _side_record(timing: Timing, contest: Contest) -> dict:
    if timing.problem:
        return {"name": timing.name, "problem": timing.problem}
    return {
        "name": timing.name,
        "in_ratio": timing.counts,
        "seconds": timing.median,
        "spread": timing.spread,
        "first_seconds": timing.first,
        "gb_per_s": contest.bytes and contest.bytes / timing.median / 1e9,
        "gflop_per_s": contest.flops and contest.flops / timing.median / 1e9,
        "repetitions": timing.repetitions,
        "samples": timing.samples,
    }


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 10 else (1e3, "ms") if seconds >= 0.01 else (1e6, "µs")
    return f"{figure(seconds * scale)} {unit}"


def figure(number: float) -> str:
    return f"{number:,.{(number < 100) + (number < 10)}f}"


def lines_of(record: dict) -> list[str]:
    ours, *others = record["sides"]
    ratio = f"{record['ratio']:.2f}" if record["ratio"] else ""
    verdict = (record["target"] or "") + {True: ": met", False: ": MISSED", None: ""}[record["met"]]
    lines = [f"{record['row']:<11} {record['work']}", _side_line(ours, ratio, verdict)]
    for side in others:
        is_extra = "seconds" in ours and not side.get("in_ratio", True)
        lines.append(_side_line(side, f"({side['seconds'] / ours['seconds']:.2f})" if is_extra else "", ""))
    return lines


def summary_of(records: list[dict]) -> str:
    """Sums up the lines of a corpus. It is empty if no peer ran."""
    if not (ratios := [record["ratio"] for record in records if record["ratio"]]):
        return ""
    mean, target = statistics.geometric_mean(ratios), records[0]["mean_target"]
    text = f"Over {len(ratios)} programs the geometric mean is {mean:.2f}, "
    text += f"and the lowest ratio {min(ratios):.2f}."
    text += f" The target for the mean is {target:g}{'' if mean >= target else ', and is missed'}."
    firsts = {}
    for side in (side for record in records for side in record["sides"] if "seconds" in side):
        firsts.setdefault(side["name"], []).append(side["first_seconds"])
    medians = (f"{name} {duration(statistics.median(x))} ({len(x)} programs)" for name, x in firsts.items())
    return f"{text} Median first calls: {'; '.join(medians)}."


def _side_line(side: dict, ratio: str, verdict: str) -> str:
    if "problem" in side:
        return f"{'':<11} {side['name']:<24} {textwrap.shorten(side['problem'], 300)}"
    rates = ((side["gflop_per_s"], "GFLOP/s"), (side["gb_per_s"], "GB/s"))
    rate = next((f"{figure(value)} {unit}" for value, unit in rates if value), "")
    median, spread = duration(side["seconds"]), f"±{side['spread']:.1%}"
    return _COLUMNS.format("", side["name"], median, spread, rate, ratio, verdict).rstrip()
