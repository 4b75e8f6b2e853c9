"""The IR's interpreter: against plain Python and the tiers, before and after each pass."""

import copy
import math
import warnings
from dataclasses import replace

import numpy as np
import pytest

import treadle as td
from tests import released
from tests.interpreting import interpreted
from tests.oracle import assert_same, floats, integers
from tests.released import kernels
from tests.released.fingerprints import fingerprints
from tests.verification import functions_made
from treadle import Array, Array2D, f32, i32, i64, ir, u32
from treadle.backends.shaders.harden import OPAQUE_ZERO, harden
from treadle.compiler.passes.legalise import legalise, library
from treadle.ir.interpreter import interpret
from treadle.ir.verify import MalformedError, verify_part
from treadle.target import Target


def arithmetic(x: Array[f32], y: Array[f32], gain: f32) -> None:
    for i in range(len(x)):
        x[i] = max(x[i] * y[i] + gain, np.floor(y[-1 - i])) / np.sqrt(abs(y[i])) - f32(i)


def control_flow(k: Array[i32], table: Array[i32]) -> None:
    for i in range(len(k) - 1, -1, -2):
        if k[i] % 5 == 0:
            continue
        n, steps, seen = abs(k[i]), 0, td.local(i32, 40)
        while n != 1 and steps < 30:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            seen[n % 40] += 1
            steps += 1
            if seen[n % 40] > 1:
                break
        for j in range(steps, 0, -3):
            n += table[j % 7] << (j & 3)
        k[i] = n * steps


def exact_folds(x: Array2D[f32], k: Array[i64]) -> tuple[f32, i32, i64, bool]:
    best, at, total, some = x[0, 0], 0, i64(0), False
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            if x[i, j] < best:
                best, at = x[i, j], i * 100 + j
    for i in range(len(k)):
        total += k[i] * k[i] // 3 + at
        some = some or k[i] > 15
    return best, at, total, some


def scatter(keys: Array[i32], sums: Array[i32], flags: Array[u32], image: Array[td.u8]) -> None:
    for i in range(len(keys)):
        sums[keys[i]] += i
        flags[i % 3] |= u32(1) << u32(abs(keys[i]))
        image[i] = td.u8(abs(keys[i]) * 9)


def in_order(x: Array[f32]) -> f32:
    total = f32(0)
    for i in range(1, len(x)):
        x[i] += x[i - 1] * x[i]
        total += x[i]
    return total


def float_sum(x: Array[f32], y: Array[f32]) -> f32:
    total = y[0]
    for i in range(len(x)):
        total += x[i] * y[i]
    return total


def maths(x: Array[f32]) -> None:
    for i in range(len(x)):
        x[i] = td.fma(math.sin(x[i]), math.exp(x[i]), x[i] % 0.7)


KEYS = integers(37, low=-5, high=5)
AS_IN_PYTHON = {
    arithmetic: (floats(37), floats(37, seed=1), f32(0.1)),
    control_flow: (integers(37, high=200), integers(7)),
    exact_folds: (np.rint(floats(7, 5)), integers(37, dtype=i64)),
    scatter: (KEYS, np.zeros(5, i32), np.zeros(3, u32), np.zeros(37, td.u8)),
    in_order: (floats(37) / 4,),
}
CORPUS = AS_IN_PYTHON | {float_sum: (floats(37), floats(37, seed=1)), maths: (floats(9),)}


def forms_of(function, args):
    """The function after the front end and after every pass on its way to the CPU, then as a GPU has it."""
    with functions_made() as made, td.using(prefer=["cpu"]), warnings.catch_warnings():
        warnings.simplefilter("ignore", td.SequentialWarning)
        td.kernel(function).source("cpu", *args)
    forms = [each for each in made if each.name == function.__name__ and not verify_part(each)]
    specialised = next(each for each in forms if isinstance(each.body[0], ir.Attempt))
    legal = legalise(specialised, Target(i64=True, bit_counts=frozenset()))
    fusing = Target(i64=True, fused_fma=frozenset(["f32"]), keeps_fma=True)
    hardened = harden(legal, Target()), harden(legalise(specialised, fusing), fusing)
    return [*forms, legal, *(replace(each, params=(*each.params, OPAQUE_ZERO)) for each in hardened)]


def run(form, args):
    """The results or the error, and the arrays as they are afterwards."""
    arrays = [each.copy() for each in args if isinstance(each, np.ndarray)]
    known = {OPAQUE_ZERO: 0}
    for buffer, array in zip(form.buffers, arrays, strict=True):
        known.update(zip(buffer.shape, array.shape, strict=True))
    rest = iter(each for each in args if not isinstance(each, np.ndarray))
    numbers = [known[param] if param in known else next(rest) for param in form.params]
    results, (failure,) = interpret(form, arrays, numbers, library)
    return failure.error() if failure else results, arrays


def called(function, args):
    args = copy.deepcopy(args)
    with np.errstate(all="ignore"):
        result = function(*args)
    results = () if result is None else result if isinstance(result, tuple) else (result,)
    return results, [each for each in args if isinstance(each, np.ndarray)]


def assert_alike(actual, expected):
    assert list(actual[0]) == list(expected[0])
    for pair in zip(actual[1], expected[1], strict=True):
        assert_same(*pair)


def is_parallel(form):
    return any(isinstance(each, ir.Parallel) for each in ir.walk(form.body))


@pytest.mark.parametrize("function", AS_IN_PYTHON)
def test_every_pass_keeps_the_meaning_of_the_python(function):
    forms, expected = forms_of(function, CORPUS[function]), called(function, CORPUS[function])
    assert len(forms) >= 6 and not is_parallel(forms[0])
    assert is_parallel(forms[-1]) == (function is not in_order)
    for form in forms:
        assert_alike(run(form, CORPUS[function]), expected)


@pytest.mark.parametrize("function", [each for each in CORPUS if each is not in_order])
def test_every_tier_agrees_with_every_parallel_form(function, tier):
    expected = called(td.kernel(function), CORPUS[function])
    forms = list(filter(is_parallel, forms_of(function, CORPUS[function])))
    assert len(forms) >= 4
    for form in forms:
        assert_alike(run(form, CORPUS[function]), expected)


def test_a_float_sum_is_in_order_before_the_proof_and_in_tree_order_after_it():
    x, y = args = CORPUS[float_sum]
    level = x * y
    while len(level) > 1:
        even = len(level) & ~1
        level = np.concatenate([level[0:even:2] + level[1:even:2], level[even:]])
    assert y[0] + level[0] != float_sum(x, y)
    for form in forms_of(float_sum, args):
        assert run(form, args)[0] == (y[0] + level[0] if is_parallel(form) else float_sum(x, y),)


def test_a_failure_is_pythons_first_before_the_proof_and_the_earliest_lines_after_it():
    args = floats(8), np.array([1, -9, 2000, 20, 2000], i32), floats(5)
    for form in forms_of(kernels.fragile.py_func, args):
        error, _ = run(form, args)
        assert type(error) is (ValueError if is_parallel(form) else IndexError)
    args[1][2::2] = 0
    for form in forms_of(kernels.fragile.py_func, args):
        assert "index -9, length 8" in str(run(form, args)[0])


@pytest.mark.parametrize(
    "name",
    [
        *("kernels.structs", "kernels.index_spaces", "kernels.bytes_and_bools", "kernels.failures"),
        *("kernels.an_entry", "kernels.an_entry_with_barriers", "programs.a_fuse_scope", "programs.relax"),
        *("programs.nested_loops", "programs.resources", "saved.atomics", "saved.barriers", "saved.failures"),
        *("saved.types", "saved.leading_zeros"),
    ],
)
def test_it_gives_the_released_bits_of_entries_fused_calls_and_programs(name):
    with interpreted():
        assert fingerprints(released.CASES[name]("webgpu")) == released.frozen()[name]["bits"]


@td.compute(workgroup_size=(4, 4))
def across_lanes(k: Array[i32], out: Array2D[i32]) -> None:
    i = td.group_id().x * 16 + td.subgroup_id() * td.subgroup_size() + td.subgroup_lane()
    v = k[i]
    results = (
        *(td.subgroup_add(v), td.subgroup_min(v), td.subgroup_max(v), td.subgroup_and(v | 3)),
        *(
            td.subgroup_or(v & 9),
            td.subgroup_xor(v),
            td.subgroup_inclusive_add(v),
            td.subgroup_exclusive_add(v),
        ),
        *(i32(td.subgroup_ballot(v > 0)), td.subgroup_any(v > 17), td.subgroup_all(v > -18)),
        *(td.subgroup_broadcast(v, 3), td.subgroup_shuffle_xor(v, 5), td.subgroup_shuffle_up(v, 1)),
    )
    for row, result in enumerate(results):
        out[row, i] = result


def test_subgroups():
    with interpreted():
        across_lanes.dispatch(2, k := integers(32), out := np.zeros((14, 32), i32))
    for v, actual in zip(k.reshape(4, 8), np.split(out, 4, axis=1), strict=True):
        expected = (
            *(v.sum(), v.min(), v.max(), np.bitwise_and.reduce(v | 3), np.bitwise_or.reduce(v & 9)),
            *(np.bitwise_xor.reduce(v), v.cumsum(), v.cumsum() - v, (v > 0) @ (1 << np.arange(8))),
            *((v > 17).any(), (v > -18).all(), v[3], v[np.arange(8) ^ 5], v[[0, *range(7)]]),
        )
        assert np.array_equal(actual, np.broadcast_arrays(*expected))


def test_an_operation_that_uses_barriers_and_subgroups():
    x = floats(300)
    with interpreted():
        assert_same(td.inclusive_scan(x), td.reference.inclusive_scan(x))


@td.compute(workgroup_size=4)
def fails_before_a_barrier(index: Array[i32], x: Array[f32]) -> None:
    tile, t = td.shared(i32, 4, zeroed=False), td.local_id().x
    tile[t] = index[index[td.global_id().x]]
    td.barrier()
    if tile[3 - t] > 0:
        x[td.global_id().x] = 1.0


def test_a_failed_invocation_does_not_hold_up_its_workgroup():
    with interpreted(), pytest.raises(IndexError, match="index 50, length 8"):
        fails_before_a_barrier.dispatch(2, np.array([0, 1, 50, 3, 60, 5, 6, 7], i32), floats(8))


def _launch(body):
    counters = tuple(ir.Slot("counter", ir.I32) for _ in range(6))
    return [ir.Workgroups(counters, (*[ir.ONE] * 5, ir.const(ir.I32, 2)), body(counters[-1]))]


_OUT = ir.Buffer("out", (ir.ONE,), 4, ir.I32)
_N = ir.Param("n", ir.I32)


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ([unset := ir.Get(ir.Var("v", ir.I32)), ir.If(unset > 0, [])], "a branch depends on an unspecified"),
        ([ir.Load(_OUT, (ir.op("lsh", _N, _N),), ir.ZERO, ir.I32)], "an address depends on an unspecified"),
        ([ir.Store(_OUT, (_N,), ir.ZERO, ir.I32, _N)], "the unchecked index 32 is out of range"),
        (_launch(lambda x: [ir.If(x > 0, [ir.Barrier()])]), "only some invocations reach"),
        ([ir.Barrier()], "outside an entry"),
    ],
)
def test_what_the_ir_leaves_undefined_is_an_error(body, complaint):
    with pytest.raises(MalformedError, match=complaint):
        interpret(ir.Function("f", (_OUT,), (_N,), body), [np.zeros(1, i32)], [32], library)
