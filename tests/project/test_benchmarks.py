"""The harness runs, and cannot be fooled by a wrong result. No timing is tested."""

import json
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

from benchmarks import memory, publish, sides
from benchmarks.contests import Contest, Machine, Side, rows_for
from benchmarks.measure import MIN_REPETITIONS, WrongResult, check, measure
from benchmarks.report import lines_of, record_of
from tests.processes import ROOT, run_python

SMALL = Machine("cpu", is_small=True)


def test_the_command_prints_and_saves_its_rows(compute_tier, tmp_path):
    file = tmp_path / "results.json"
    options = ["--tier", compute_tier, "--small", "--only", "exactness", "--json", file]
    printed = run_python("-m", "benchmarks", *options, cwd=ROOT).stdout
    assert "no target applies" in printed
    assert "GB/s" in printed and "GFLOP/s" in printed
    run = json.loads(file.read_text())
    assert run["tier"] == compute_tier
    assert run["rows"] and all(row["ratio"] > 0 for row in run["rows"])


@pytest.mark.parametrize("name", sorted({*rows_for("webgpu"), *rows_for("cpu")} - {"exactness"}))
def test_our_side_of_every_row_is_right(compute_tier, name):
    rows = rows_for(compute_tier)
    for contest in rows[name](Machine(compute_tier, is_small=True)) if name in rows else ():
        side = contest.ours()
        side.wait(first := side.step())
        check(
            contest.sample(side.result(first)), contest.expected, 0 if contest.is_exact else contest.tolerance
        )


def test_an_unknown_row_is_refused():
    assert "saxpy" in run_python("-m", "benchmarks", "--only", "saxby", cwd=ROOT, status=2).stderr


def test_peers_that_are_missing_or_wrong_are_reported_and_not_timed():
    x = np.arange(4.0)
    peers = {
        "absent": lambda: __import__("no_such_library"),
        "wrong": lambda: sides.on_host(np.negative, x),
        "sound": lambda: sides.on_host(np.copy, x),
    }
    contest = Contest(work="copy", ours=lambda: sides.on_host(x.copy), peers=peers, expected=x, min_ratio=1e9)
    record = record_of("copy", contest, measure(contest, SMALL), Machine("cpu", is_small=False))
    ours, absent, wrong, sound = record["sides"]
    assert absent["problem"] == "no_such_library is not installed"
    assert wrong["problem"].startswith("WrongResult")
    assert record["ratio"] == sound["seconds"] / ours["seconds"]
    assert "MISSED" in lines_of(record)[1]


def test_many_repetitions_are_queued_for_each_wait():
    queued = [0]

    def step():
        queued[-1] += 1
        return 1

    ours = Side(step, lambda last: queued.append(0))
    [timing] = measure(Contest(work="count", ours=lambda: ours, expected=1), SMALL)
    assert queued[-2] == timing.repetitions >= MIN_REPETITIONS


@pytest.mark.parametrize("result", [[1.0, 2.1], [1.0, np.nan], [1.0], [[1.0, 2.0]]])
def test_a_wrong_result_is_caught(result):
    with pytest.raises(WrongResult):
        check(np.array(result), np.array([1.0, 2.0]), 1e-3)


def timed(name, seconds, **rest):
    return {"name": name, "in_ratio": name != "Treadle", "seconds": seconds, "spread": 0.01} | rest


def test_a_run_is_published_as_a_table_and_a_chart(tmp_path):
    ours, peers = timed("Treadle", 4e-4, gb_per_s=25), [timed("slow", 9e-4), timed("<fast>", 2e-4)]
    record = {
        "row": "copy",
        "work": "a*x",
        "ratio": 0.5,
        "target": "1",
        "met": False,
        "sides": [ours, *peers],
    }
    run = {"tier": "cpu", "adapter": "A & B", "small": False, "python": "3", "versions": {}, "rows": [record]}
    file, page = tmp_path / "results.json", tmp_path / "performance.md"
    file.write_text(json.dumps(run))
    page.write_text("before\n<!-- cpu table -->\nstale\n<!-- end of cpu table -->\nafter\n")
    publish.main([str(file), "--docs", str(tmp_path), "--gb-per-s", "100"])
    text = page.read_text(encoding="utf-8")
    assert text.startswith("before\n") and text.endswith("\nafter\n") and "stale" not in text
    assert "| <fast>, 200 µs ±1.0% | 0.50 | 1, **missed** | 25.0 GB/s | 25% | slow 900 µs |" in text
    assert {"copy, against <fast>", "0.50"} <= set(
        ElementTree.parse(tmp_path / "speed-cpu.svg").getroot().itertext()
    )

    for unfit in (json.dumps(run | {"small": True}), json.dumps(run | {"rows": []}), "{}", "[]", "text"):
        file.write_text(unfit)
        with pytest.raises(SystemExit):
            publish.main([str(file), "--docs", str(tmp_path)])
        assert page.read_text(encoding="utf-8") == text


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the process's size from /proc")
def test_the_peak_of_a_call_is_seen():
    assert memory.peak_of(np.copy, np.ones(1 << 24)) == pytest.approx(1, abs=0.1)
    assert memory.peak_of(np.sum, np.ones(1 << 24)) < 0.1


def test_each_row_comes_from_its_median_run():
    ratios = [{"a": 1, "b": 9}, {"a": 3, "b": 8}, {"a": 2, "b": 7}, {"c": 5}]
    runs = [
        {"versions": {}, "rows": [{"row": row, "work": "", "ratio": ratio} for row, ratio in each.items()]}
        for each in ratios
    ]
    assert [record["ratio"] for record in publish.typical(runs)["rows"]] == [2, 8, 5]
