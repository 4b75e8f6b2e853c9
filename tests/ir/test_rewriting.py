"""Rewrites share what they do not change, and a clone shares nothing."""

import gc
import weakref

from treadle import ir
from treadle.compiler.passes.simplify import simplify
from treadle.ir import I32, ONE, ZERO

N, K = ir.Param("n", I32), ir.Param("k", I32)
ARRAY = ir.Buffer("a", (N,), 4, I32)


def loop_that_adds(value):
    index = ir.Slot("i", I32)
    load = ir.Load(ARRAY, (index,), ZERO, I32)
    return ir.For(index, ZERO, N, ONE, [load, ir.Store(ARRAY, (index,), ZERO, I32, load + value)])


def function_of(*body):
    return ir.Function("f", (ARRAY,), (N, K), list(body))


def test_a_rewrite_that_changes_nothing_gives_the_same_function():
    function = function_of(loop_that_adds(K))
    assert ir.Rewriter().function(function) is function
    assert simplify(function) is function


def test_a_rewrite_rebuilds_only_the_path_to_a_change():
    function = function_of(first := loop_that_adds(1), second := loop_that_adds(K))
    kept, rebuilt = ir.Rewriter({K: ir.const(I32, 5)}).function(function).body
    assert kept is first and rebuilt is not second
    load, store = rebuilt.body
    assert load is second.body[0] and store.value is load + 5
    assert second.body[1].value is load + K


def test_a_clone_may_stand_beside_its_original():
    [clone] = ir.Cloner().block([loop := loop_that_adds(K)])
    assert clone.index is not loop.index and set(ir.walk([clone])).isdisjoint(ir.walk([loop]))
    assert clone.body[0].indices == (clone.index,)


def test_equal_operations_are_one_object_for_as_long_as_one_is_held():
    held, dropped = N * K + 1, weakref.ref(N * K + 2)
    for number in range(20_000):
        _ = K + number
    gc.collect()
    assert N * K + 1 is held and dropped() is None
