"""The verifier refuses each kind of malformed IR, and the tests run it after every pass."""

import dataclasses
import importlib
import inspect
import pkgutil
import re

import pytest

import treadle as td
import treadle.compiler.passes
from tests.oracle import floats
from tests.verification import functions_made
from treadle import Array, f32, ir
from treadle.ir import F32, I32, ONE, ZERO
from treadle.ir.verify import MalformedError, verify

N, X = ir.Param("n", I32), ir.Param("x", F32)
ARRAY = ir.Buffer("a", (N,), 8, I32)
LOCAL = ir.Buffer("near", (ONE,), 4, I32, "local")
VAR, INDEX = ir.Var("v", I32), ir.Slot("i", I32)
LEFT, RIGHT, RESULT = (ir.Slot(name, I32) for name in ("left", "right", "result"))
SITE = ir.Site(0, IndexError, "", None)


def store(value, buffer=ARRAY, offset=0):
    return ir.Store(buffer, (ZERO,), ir.const(I32, offset), value.type, value)


def parallel(*body, index=INDEX):
    return ir.Parallel((index,), (N,), list(body))


def summing(*body, **changes):
    reduction = ir.Reduction((VAR,), (ZERO,), (LEFT,), (RIGHT,), (LEFT + RIGHT,), (N,), (RESULT,), True)
    body = list(body) or [ir.Set(VAR, INDEX)]
    return ir.Parallel((INDEX,), (N,), body, (dataclasses.replace(reduction, **changes),))


def check(body):
    verify(ir.Function("f", (ARRAY,), (N, X), body))


def test_sound_ir_passes():
    check([summing(), store(RESULT), parallel(store(INDEX, LOCAL), store(INDEX, offset=4))])


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ([ir.If(N > 0, [get := ir.Get(VAR)]), store(get)], "the value of a Get is out of scope"),
        ([parallel(), store(INDEX)], "Slot(i: i32) is out of scope"),
        ([store(INDEX)], "Slot(i: i32) is out of scope"),
        ([store(ir.Param("m", I32))], "Param(m: i32) is out of scope"),
        ([store(N, ir.Buffer("b", (N,), 4, I32))], "b is not passed"),
        ([store(N)] * 2, "stands in two places"),
        ([parallel(ir.For(INDEX, ZERO, N, ONE, []))], "defined where it is already in use"),
        ([store(ir.Op("add", I32, (N, X), False))], "`add` has operands of the wrong type"),
        ([store(ir.Op("lt", I32, (N, N), False))], "`lt` has operands of the wrong type"),
        ([store(ir.op("select", N, N, ONE))], "`select` has operands of the wrong type"),
        ([store(ir.cast(ir.bitcast(X, ir.I64), I32))], "`bitcast` has operands of the wrong type"),
        ([ir.Set(VAR, X)], "a Set has operands of the wrong type"),
        ([ir.Bound(X, N, SITE)], "a Bound has operands of the wrong type"),
        ([ir.Check(N > 0, SITE, (N,))], "a Check has operands of the wrong type"),
        ([ir.Subgroup("xor", (X,))], "a Subgroup has operands of the wrong type"),
        ([store(X)], "used as another type"),
        ([store(N, offset=8)], "past its element"),
        ([store(N, offset=2)], "not aligned"),
        ([ir.Atomic(ARRAY, (ZERO,), ZERO, I32, "compare_exchange", (N,))], "does not suit"),
        ([ir.Fresh(ARRAY)], "only a local array"),
        ([ir.Loop([parallel(ir.Break())])], "a jump has no loop"),
        ([ir.Loop([ir.Attempt([ir.Continue()])])], "a jump has no loop"),
        ([parallel(parallel(index=LEFT))], "a Parallel stands in a parallel loop"),
        ([parallel(ir.Barrier())], "wait for one another"),
        ([ir.Set(VAR, N), parallel(ir.Get(VAR))], "`v` is private to an iteration"),
        ([parallel(store(N, LOCAL)), store(N, LOCAL)], "`near` is private to an iteration"),
        ([summing(initial=(X,))], "differ in number or type"),
        ([summing(merged=(LEFT + INDEX,))], "other than its two neighbours"),
        ([summing(ir.If(N > 0, [ir.Set(VAR, N)]))], "may leave no value in `v`"),
        ([summing(ir.Set(VAR, LEFT))], "Slot(left: i32) is out of scope"),
        ([summing(ir.Set(VAR, RESULT))], "Slot(result: i32) is out of scope"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_malformed_ir_is_refused(body, complaint):
    with pytest.raises(MalformedError, match=re.escape(complaint)):
        check(body)


def test_a_faulty_pass_is_caught_where_it_ends():
    class DropsLoads(ir.Rewriter):
        def statement(self, statement):
            if not isinstance(statement, ir.Load):
                super().statement(statement)

    load = ir.Load(ARRAY, (ZERO,), ZERO, I32)
    function = ir.Function("f", (ARRAY,), (N,), [load, store(load + 1)])
    with pytest.raises(MalformedError, match="out of scope"):
        DropsLoads().function(function)


def test_what_every_pass_returns_has_been_verified():
    """It finds the passes by their signatures, so a new one is among them."""

    @td.kernel
    def halve(x: Array[f32]) -> None:
        for i in range(len(x)):
            x[i] /= 2

    with functions_made() as made:
        halve.source("cpu", floats(5))
    found = []
    for module in pkgutil.walk_packages(treadle.compiler.passes.__path__, "treadle.compiler.passes."):
        for candidate in vars(importlib.import_module(module.name)).values():
            if inspect.isfunction(candidate) and candidate.__module__ == module.name:
                signature = inspect.signature(candidate)
                needed = [
                    each.annotation for each in signature.parameters.values() if each.default is each.empty
                ]
                if needed == ["ir.Function"] == [signature.return_annotation]:
                    found.append(candidate)
    assert len(found) >= 5
    for each in found:
        with functions_made() as verified:
            result = each(made[0])
        assert result is made[0] or result is verified[-1], each
