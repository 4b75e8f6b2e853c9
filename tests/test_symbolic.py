"""Within its guards, a computation on `SymInt`s gives the result that plain integers do."""

import math
import operator
import random

import pytest

from treadle import ir
from treadle.compiler.analysis.known import Known
from treadle.symbolic import Assumptions, Guards, evaluate, expr_of, maximum

ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.and_]
CHOICES = [min, max, maximum, operator.xor, lambda a, b: abs(a).bit_length(), lambda a, b: a >> 2]
COMPARISONS = [operator.lt, operator.le, operator.eq, operator.ne, operator.gt, lambda a, b: a < 2.5]


def computed(seed, numbers):
    rng = random.Random(seed)
    pool = [*numbers, rng.randint(-4, 9), rng.randint(-4, 9)]
    for _ in range(6):
        operation = rng.choice(ARITHMETIC * 2 + CHOICES + COMPARISONS)
        try:
            pool.append(operation(rng.choice(pool), rng.choice(pool)) + 0)
        except ZeroDivisionError:
            pool.append(77)
    return pool


def test_guards_keep_every_result_true():
    rng, reused = random.Random(0), 0
    for seed in range(600):
        first, assumptions = [rng.randint(-9, 30) for _ in range(3)], Assumptions()
        symbols = [assumptions.integer(position, number) for position, number in enumerate(first)]
        exprs, guards = list(map(expr_of, computed(seed, symbols))), assumptions.guards()
        assert guards.hold(first)
        for _ in range(20):
            numbers = [each + rng.choice([0, 0, 1, -1, rng.randint(-30, 30)]) for each in first]
            if guards.hold(numbers):
                reused += numbers != first
                assert [evaluate(expr, numbers) for expr in exprs] == computed(seed, numbers), (seed, numbers)
    assert reused > 3000


def test_guards_that_follow_from_others_are_left_out():
    assumptions = Assumptions()
    offset, count, length = (assumptions.integer(*each) for each in enumerate([3, 10, 50]))
    assert 0 <= offset <= 900 and 0 < count <= 900 and count > -5 and 0 <= length <= 1000
    assert offset + count <= length and 2 * offset + 2 * count < 2 * length + 2 and offset + count < 1500
    assert (
        assumptions.guards().python("onm")
        == "0 <= o <= 900 and 1 <= n <= 900 and 0 <= m <= 1000 and (o + n + (-1 * m)) <= 0"
    )


def test_guards_combine_and_are_substituted():
    both = Guards(((("number", 0), 0, None),)).substituted([("number", 1)]) & Guards(
        ((("number", 1), None, 5),)
    )
    assert both == Guards(((("number", 1), 0, 5),))
    assert [both.hold([None, number]) for number in (-1, 0, 5, 6, None)] == [False, True, True, False, False]
    assert Guards().hold([])


@pytest.mark.parametrize("number", [0.0, -0.0, 0.5, math.inf, math.nan])
def test_a_float_is_pinned_by_its_bits(number):
    known = Known([param := ir.Param("x", ir.F32)], [number])
    assert known.guards() == Guards()
    assert repr(known.number(param)) == repr(number)
    assert [known.guards().hold([each]) for each in (number, -number, 1.0)] == [True, False, False]


def test_known_agrees_with_constant_folding():
    rng, reused = random.Random(1), 0
    names = ["add", "sub", "mul", "min", "max", "floordiv", "mod", "shl", "shr", "and", "or", "xor"]
    edges = [0, 1, 2, 7, 31, 32, -1, -8, 46341, 2**31 - 1, -(2**31)]
    params = [ir.Param(name, ir.I32) for name in "abc"]
    for _ in range(400):
        pool = [*params, ir.const(ir.I32, rng.choice(edges))]
        for _ in range(4):
            type = rng.choice([ir.I32, ir.I32, ir.U32, ir.I64])
            left, right = (ir.cast(rng.choice(pool), type) for _ in range(2))
            name = rng.choice([*names, "select"])
            pool.append(
                ir.select(left < right, left, right + 1) if name == "select" else ir.op(name, left, right)
            )
        first = [rng.choice(edges) for _ in params]
        known = Known(params, first)
        exprs, guards = [expr_of(known.number(value)) for value in pool], known.guards()
        assert guards.hold(first)
        for numbers in [first, *([each + rng.randint(-2, 2) for each in first] for _ in range(8))]:
            if guards.hold(numbers):
                reused += 1
                constants = ir.Rewriter(
                    {p: ir.const(ir.I32, n) for p, n in zip(params, numbers, strict=True)}
                )
                assert [evaluate(expr, numbers) for expr in exprs] == [constants.value(v).value for v in pool]
    assert reused > 800
