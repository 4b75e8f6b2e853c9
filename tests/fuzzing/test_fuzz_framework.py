"""The fuzzer itself: its oracle knows the right answers, and it finds, survives and shrinks faults."""

import math
import os
import runpy
import threading

import numpy as np
import pytest

from tests.fuzzing import Discard, Fault, comparison, oracle
from tests.fuzzing.__main__ import main
from tests.fuzzing.campaign import Campaign
from tests.fuzzing.families import FAMILIES, Family
from tests.fuzzing.workers import Worker
from tests.fuzzing.writer import Writer


def case(signature, body, arguments):
    kernel = "\n    ".join([f"@td.kernel\ndef kernel{signature}:", *body])
    return Writer(None).module(kernel, f"def trial():\n    return kernel({arguments})").source


def summed(start, term):
    return [f"s = {start}", "for i in range(len(x)):", f"    s += {term}", "return s"]


@pytest.mark.parametrize(
    ("signature", "body", "arguments", "expected"),
    [
        ("(k: int) -> i64", ["return k * k"], "99_999", 9_999_800_001),
        ("(k: int) -> i32", ["return k * k"], "99_999", 1_409_865_409),
        ("(k: i32) -> i64", ["return k * k"], "99_999", 1_409_865_409),
        ("(k: int) -> f32", ["return 1.0 / (k * k)"], "65_536", 2.0**-32),
        ("(t: f64) -> i64", ["return int(t)"], "1.7e12", 1_700_000_000_000),
        ("(t: f64) -> i32", ["return int(t)"], "1.7e12", 2**31 - 1),
        ("(dt: float, x: f64)", ["return dt * x"], "0.1, 1.0", 0.1),
        ("(k: int, x: f64)", ["return x / math.sqrt(k)"], "2, 1.0", 1 / math.sqrt(2)),
        ("(c: bool, x: f32) -> f64", ["return 0.1 if c else x"], "True, 1.0", float(np.float32(0.1))),
        ("(x: Array[i32]) -> i64", summed("0", "x[i]"), "np.full(4, 2**30, 'i4')", 2**32),
        ("(x: Array[i32]) -> i64", summed("x[0]", "x[i]"), "np.full(3, 2**30, 'i4')", 0),
        ("(x: Array[f32])", summed("0.0", "x[i]"), "np.float32([2**24, 0, 1, 1])", 2**24 + 2),
    ],
)
def test_the_oracle_follows_the_rules_of_arithmetic(signature, body, arguments, expected):
    assert oracle.outcomes(case(signature, body, arguments))["trial"]["result"].item() == expected


def test_the_oracle_blames_the_earliest_line_and_then_its_earliest_iteration():
    body = ["for i in range(9):", "    a = x[i]", "    assert i != 0"]
    source = case("(x: Array[f32])", body, "np.ones(5, 'f4')")
    (failure,) = oracle.outcomes(source)["trial"].failures
    assert (source.splitlines()[failure.line - 1].strip(), failure.numbers) == ("a = x[i]", (5, 5))


def test_a_case_that_meets_a_subnormal_is_discarded():
    with pytest.raises(Discard, match="subnormal"):
        oracle.outcomes(case("(x: f32)", ["return x * x * 0"], "1e-20"))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_seed_gives_the_same_case_again(family):
    assert FAMILIES[family].case(7) == FAMILIES[family].case(7) != FAMILIES[family].case(8)


def test_a_zero_of_the_wrong_sign_is_a_fault():
    source = case("(x: f32)", ["return x"], "0.0 if __name__ == 'oracle' else -0.0")
    with pytest.raises(Fault, match=r"a wrong value on cpu\n.* is \[-0.0\], not \[0.0\]"):
        comparison.check(source, ["cpu"])


def misbehave(source, tiers):
    if source == "crash":
        os._exit(3)
    if source == "hang":
        threading.Event().wait()
    return tiers, []


def test_a_worker_outlives_a_crash_and_a_hang():
    worker = Worker()
    assert str(worker.run(misbehave, "crash", [], 120).fault) == "a crash\nThe process ended with code 3."
    assert worker.run(misbehave, "hang", [], 0.2).fault.symptom == "a hang"
    assert worker.run(misbehave, "", ["cpu"], 120).tiers == {"cpu"}
    worker.close()


def rejects_multiplication(source, tiers):
    """Stands for a compiler that gets every valid kernel wrong if it stores a certain product."""
    ran = oracle.outcomes(source).get("trial")
    if isinstance(ran, dict) and "y[i] = " in source and "x[i] * k" in source and "called(kernel," in source:
        raise Fault("cpu", "a wrong value")
    return tiers, []


class Padded(Writer):
    def case(self):
        body = [
            "t = x[0] + 1",
            "for i in range(len(x)):",
            "    if x[i] > t:",
            "        y[i] = abs(x[i] * k) - t",
        ]
        kernel = "\n    ".join(["@td.kernel\ndef kernel(x: Array[f32], y: Array[f32], k: f32):", *body])
        arrays = ", ".join(f"{name}={self.random_array('f32', 9, 0)}" for name in "xy")
        return self.module(kernel, f"def trial():\n    return called(kernel, {arrays}, k=2.0)")


def test_a_fault_is_shrunk_to_a_script_that_runs_alone(tmp_path, capsys):
    campaign = Campaign({"padded": Family(Padded, 1, rejects_multiplication)}, ["cpu"], tmp_path, programs=1)
    campaign.run()
    (path,) = campaign.reproducers
    text = path.read_text(encoding="utf-8")
    assert "x[i] * k" in text and "abs" not in text and "if x" not in text and "t = " not in text
    assert "--families padded --seed 0 --programs 1" in text
    runpy.run_path(str(path), run_name="__main__")
    assert "\ntrial " in capsys.readouterr().out
    assert "padded: a wrong value" in campaign.report()


def test_the_command_reports_what_ran_on_each_tier(tmp_path, capsys):
    options = "--seed 1 --programs 3 --jobs 2 --tiers cpu --families kernels --out"
    assert main([*options.split(), str(tmp_path)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].split()[:3] == ["programs", "cpu", "faults"]
    assert lines[3].split()[:4] == ["all", "3", "3", "0"]
    assert lines[-1] == "3 programs (3 on cpu), 0 with faults."
