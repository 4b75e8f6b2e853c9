"""Operations as nodes of a graph: what is fixed at the call, and what is left to the compiler."""

import numpy as np
import pytest

import treadle as td
from tests.processes import run_script
from treadle import reference
from treadle.compiler import pipeline

X = np.random.default_rng(0).integers(-200, 200, 9001, np.int32)


def above_each_limit(x):
    results = []
    for limit in (-100, 0, 100):
        results.append(td.compact(x, lambda v: v > limit))
    return results


def test_a_function_captures_what_it_did_at_the_call(compute_tier):
    x = td.resident(X)
    with td.fuse():
        in_scope = above_each_limit(x)
    for results in (in_scope, td.program(above_each_limit)(x)):
        for result, limit in zip(results, (-100, 0, 100), strict=True):
            np.testing.assert_array_equal(result.read(), X[limit < X])


def test_a_plan_is_saved_with_what_its_functions_captured(cpu, tmp_path):
    limit = [0]

    @td.program
    def kept(x):
        return td.compact(x, lambda v: v > limit[0])

    plan = kept.plan(td.resident(X))
    limit[0] = 100
    plan.save(tmp_path / "kept.trdl")
    np.testing.assert_array_equal(td.load(tmp_path / "kept.trdl")(X), X[X > 0])


def test_an_error_in_a_function_is_raised_at_the_call(cpu):
    x = td.resident(X)
    with td.fuse():
        with pytest.raises(td.CompileError, match=r"lambda a, b: str\(a\)"):
            td.reduce(x, 0, lambda a, b: str(a))
        total = td.reduce(x, 0, lambda a, b: a + b)
    assert total.read() == X.sum()


def test_a_scope_that_raises_marks_results_but_not_what_is_added_to(cpu):
    x = td.resident(abs(X))
    with pytest.raises(KeyError), td.fuse():
        counts, totals = td.histogram(x, 201), td.zeros(201, td.i32)
        td.scatter_add(totals, x, x)
        raise KeyError
    assert not totals.read().any()
    with pytest.raises(TypeError, match="did not run"):
        counts.read()


def test_a_function_may_have_loops_local_arrays_and_checks(compute_tier):
    def digit_sum(v, table):
        digits, rest, count = td.local(td.i32, 4), abs(v), 0
        while rest:
            digits[count], rest, count = rest % 10, rest // 10, count + 1
        total = 0
        for k in range(count):
            total += table[digits[k]]
        return total

    table = np.arange(10, dtype=np.int32)
    expected = reference.histogram(X, 20, digit_sum, args=(table,))
    np.testing.assert_array_equal(td.histogram(X, 20, digit_sum, args=(table,)), expected)
    with pytest.raises(IndexError, match=r"table\[digits\[k\]\]"):
        td.histogram(X, 20, digit_sum, args=(table[:9],))


def test_a_loop_in_combine_runs_in_order_for_the_initial_value_too(compute_tier):
    def combine(a, b, terms):
        for k in range(len(terms)):
            a += terms[k]
        return a + b

    terms, values = np.float32([1e8, 1, -1e8, 1]), np.float32([0])
    expected = reference.reduce(values, 0.0, combine, args=(terms,), order="tree")
    assert td.reduce(values, 0.0, combine, args=(terms,)) == expected == 1


def test_booleans_reach_a_function_as_numpys(cpu):
    assert td.reduce(X > 198, False, lambda a, b: a + b) is np.True_


@pytest.mark.parametrize(
    ("name", "rest"),
    [("sort_by", ()), ("inclusive_scan", ()), ("histogram", (200,)), ("compact", (lambda v: v > 99,))],
)
def test_one_schedule_serves_a_range_of_lengths(compute_tier, monkeypatch, name, rest):
    values, operation = np.resize(abs(X) % 200, 80_000), getattr(td, name)
    operation(values[:70_000], *rest)
    monkeypatch.delattr(pipeline, "compile_graph")
    for length in (60_001, 69_999, 80_000):
        expected = getattr(reference, name)(values[:length], *rest)
        np.testing.assert_array_equal(operation(values[:length], *rest), expected)


def test_a_program_is_recorded_once_whichever_tier_takes_it(webgpu, capsys):
    @td.program
    def sums(x):
        print("recording")
        return td.inclusive_scan(x)

    with td.using(prefer=["webgpu", "cpu"], limits={"f64": False}):
        plan = sums.plan(td.zeros(100, td.f64))
    assert (plan.tier, capsys.readouterr().out) == ("cpu", "recording\n")
    (node,) = plan.nodes
    assert node.name == "inclusive_scan"
    assert [each.name for each in node.children] == ["sum_blocks", "scan_blocks", "scan_blocks"]


def test_a_second_process_neither_expands_nor_translates(tmp_path):
    script = """
        import os, sys

        td.configure(prefer=["cpu"])
        x = np.arange(int(os.environ["LENGTH"]), dtype=np.int32)
        print(td.sort_by(x, lambda v, m: v % m, args=(7,))[1], td.reduce(x[:99], 0, max))
        print({"treadle.ops.algorithms", "treadle.frontend.translation"}.isdisjoint(sys.modules))
    """
    runs = [run_script(tmp_path, script, LENGTH=n, TREADLE_CACHE_DIR=tmp_path / "cache") for n in (500, 600)]
    assert [each.stdout.split() for each in runs] == [["7", "98", "False"], ["7", "98", "True"]]
