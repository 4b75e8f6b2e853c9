"""The CPU back end, on IR that is built by hand, against NumPy and plain Python."""

import gc
import os
import random
import signal
import subprocess
import sys
import weakref
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from llvmlite.binding.ffi import ObjectRef

import treadle as td
from tests.processes import needs_fork
from treadle import codec, ir
from treadle.backends.cpu import jit, native
from treadle.backends.cpu.compilation import compile_function
from treadle.backends.cpu.emit.function import emit
from treadle.backends.cpu.layouts import Machine
from treadle.backends.host import address_of
from treadle.ir import BOOL, F32, F64, I32, I64, ONE, U8, U32, U64, ZERO
from treadle.ir.verify import verify

MACHINES = [(1, 1), (4, 3), (16, 2)]
on_each_machine = pytest.mark.parametrize(("lanes", "threads"), MACHINES)
N, W = ir.Param("n", I32), ir.Param("w", I32)


def array(type, *shape, itemsize=None):
    return ir.Buffer("a", shape or (N,), itemsize or type.size, type)


def load(buffer, *indices, offset=0):
    return ir.Load(buffer, indices, ir.const(I32, offset), buffer.unit)


def store(buffer, indices, value, offset=0):
    indices = indices if isinstance(indices, tuple) else (indices,)
    return ir.Store(buffer, indices, ir.const(I32, offset), buffer.unit, value)


def site(order):
    return ir.Site(order, IndexError, "", None)


def machine_with(lanes):
    host = jit.host().machine
    return Machine(lanes, host.avx512 and lanes == 16, host.avx2)


def build(buffers, params, body, results=(), lanes=16, threads=2, calls=1):
    """A function of arrays and numbers."""
    function = ir.Function("f", tuple(buffers), tuple(params), body, tuple(results), calls)
    verify(function)
    executable = native.NativeFunction(compile_function(function, machine_with(lanes)), threads)
    return lambda *args: executable.run(
        *(address_of(arg) if isinstance(arg, np.ndarray) else arg for arg in args)
    )


def reduction(identity, merge, initial, any_order=False):
    left, right, results = (tuple(ir.Slot("s", each.type) for each in identity) for _ in range(3))
    partials = tuple(ir.Var("p", each.type) for each in identity)
    return ir.Reduction(partials, identity, left, right, merge(left, right), initial, results, any_order)


def tree(v):
    while len(v) > 1:
        even = len(v) & ~1
        v = np.concatenate([v[0:even:2] + v[1:even:2], v[even:]])
    return v[0]


@on_each_machine
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_sums_are_in_tree_order(rank, lanes, threads):
    extents = tuple(ir.Param("n", I32) for _ in range(rank))
    counters = tuple(ir.Slot("i", I32) for _ in range(rank))
    x = array(F32, *extents)
    total = reduction((ir.const(F32, -0.0),), lambda a, b: (a[0] + b[0],), (ir.const(F32, 0.5),))
    body = [element := load(x, *counters), ir.Set(total.partials[0], element)]
    run = build([x], extents, [ir.Parallel(counters, extents, body, (total,))], total.results, lanes, threads)
    shapes = {
        1: [(n,) for n in (*range(70), 255, 256, 257, 769, 4097, 65_536, 100_003, 1_000_001)],
        2: [(0, 5), (5, 0), (1, 1), (7, 3), (33, 17), (9001, 1), (3, 70_001), (517, 263), (256, 256)],
        3: [(2, 0, 2), (3, 5, 7), (61, 53, 47), (20_000, 2, 3)],
    }
    for shape in shapes[rank]:
        data = np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)
        assert run(data, *shape) == (0, np.float32(0.5) + tree(data.ravel()) if data.size else 0.5), shape


@on_each_machine
def test_reductions_of_several_scalars_and_of_any_order(lanes, threads):
    x, i = array(F64), ir.Slot("i", I32)
    none = (ir.const(F64, np.inf), ir.const(I32, -1))
    least = reduction(
        none, lambda a, b: tuple(ir.select(b[0] < a[0], *pair) for pair in zip(b, a, strict=True)), none
    )
    count = reduction((ir.const(I64, 0),), lambda a, b: (a[0] + b[0],), (ir.const(I64, 7),), any_order=True)
    found = reduction((ir.FALSE,), lambda a, b: (a[0] | b[0],), (ir.FALSE,), any_order=True)
    element = load(x, i)
    values = (element, i, ir.cast(element, I64) + 1, element < 1)
    sets = map(ir.Set, least.partials + count.partials + found.partials, values)
    loop = ir.Parallel((i,), (N,), [element, *sets], (least, count, found))
    run = build([x], [N], [loop], least.results + count.results + found.results, lanes, threads)
    for n in (1, 19, 1000, 200_001):
        data = np.random.default_rng(n).integers(0, 5000, n).astype(np.float64)
        assert run(data, n) == (0, data.min(), data.argmin(), 7 + data.sum() + n, data.min() < 1)


def awkward(type):
    if type.is_float:
        values = [0.0, -0.0, 0.5, -1.5, 2.5, 7.25, 2.0**31, -(2.0**31), 3e9, 1e19, -1e30, np.inf, np.nan]
    else:
        values = [0, 1, 2, 7, 31, 1000, type.highest, type.lowest, type.wrap(-1), type.wrap(-7)]
    return [grid.ravel() for grid in np.meshgrid(*[np.array(values, type.dtype)] * 2)]


def saturated(values, type):
    return [0 if v != v else int(min(max(v, type.lowest), type.highest)) for v in values.tolist()]


def operation_cases(type, x, y, a, b):
    cases = [(x + y, a + b), (x - y, a - b), (x * y, a * b), (-x, -a), (ir.op("abs", x), abs(a))]
    cases += [(x < y, a < b), (x <= y, a <= b), (ir.op("eq", x, y), a == b), (ir.op("ne", x, y), a != b)]
    cases += [(ir.op("min", x, y), np.where((b < a) | (b != b), b, a))]
    cases += [(ir.op("max", x, y), np.where((b > a) | (b != b), b, a))]
    cases += [(ir.cast(x, to), a.astype(to.dtype)) for to in (F32, F64)]
    cases += [(ir.op("pick", ir.cast(x < y, I32), x, y), np.where(a < b, b, a))]
    if type.is_float:
        cases += [
            (ir.op(name, x), getattr(np, name)(a)) for name in ("sqrt", "floor", "ceil", "trunc", "rint")
        ]
        cases += [(ir.cast(x, to), saturated(a, to)) for to in (I32, U32, I64, U64)]
        return [*cases, (ir.op("div", x, y), a / b), (ir.op("fma", x, 2.0, y), a * 2 + b)]
    pairs = list(zip(a.tolist(), b.tolist(), strict=True))
    quotients = [abs(p) // abs(q) * (-1 if p * q < 0 else 1) if q not in (0, -1) else 0 for p, q in pairs]
    usable = ir.op("ne", y, 0) & (ir.op("ne", y, -1) if type.is_signed else True)
    cases += [(ir.select(usable, ir.op("quot", x, y), 0), quotients)]
    remainders = [p % q if p >= 0 and q > 0 else 0 for p, q in pairs]
    cases += [(ir.select((x >= 0) & (y > 0), ir.op("rem", x, y), 0), remainders)]
    cases += [(ir.op("lsh", x, y & 31), a << (b & 31)), (ir.op("rsh", x, y & 31), a >> (b & 31))]
    cases += [(ir.cast(x, to), a.astype(to.dtype)) for to in (I32, U32, I64, U64)]
    bits = [p % (1 << type.bits) for p, _ in pairs]
    cases += [(ir.op("popcount", x), [p.bit_count() for p in bits]), (~x ^ y, ~a ^ b)]
    return [*cases, (ir.op("clz", x), [type.bits - p.bit_length() for p in bits])]


@pytest.mark.parametrize("lanes", [1, 16])
@pytest.mark.parametrize("type", [F32, F64, I32, U32, I64, U64], ids=str)
def test_operations_mean_what_numpy_means(type, lanes):
    a, b = awkward(type)
    i, left, right = ir.Slot("i", I32), array(type), array(type)
    x, y = load(left, i), load(right, i)
    with np.errstate(all="ignore"):
        cases = operation_cases(type, x, y, a, b)
    outputs = [array(value.type) for value, _ in cases]
    body = [x, y, *(store(output, i, value) for output, (value, _) in zip(outputs, cases, strict=True))]
    results = [np.zeros(len(a), value.type.dtype) for value, _ in cases]
    build([left, right, *outputs], [N], [ir.Parallel((i,), (N,), body)], lanes=lanes)(a, b, *results, len(a))
    for result, (value, expected) in zip(results, cases, strict=True):
        assert repr(result.tolist()) == repr(np.array(expected, result.dtype).tolist()), value


@pytest.mark.parametrize("lanes", [1, 8, 16])
def test_fast_roots_are_close_and_keep_zero_and_infinity(lanes):
    i, source, outputs = ir.Slot("i", I32), array(F32), [array(F32), array(F32)]
    x = load(source, i)
    root = ir.op("sqrt", x, fast=True)
    divisors = (root, ir.op("mul", x, root, fast=True))
    stores = [store(o, i, ir.op("div", 3.0, d, fast=True)) for o, d in zip(outputs, divisors, strict=True)]
    run = build([source, *outputs], [N], [ir.Parallel((i,), (N,), [x, *stores])], lanes=lanes)
    data = np.array([0, np.inf, -1, *np.geomspace(1e-9, 1e9, 50)], np.float32)
    actual = np.zeros((2, len(data)), np.float32)
    run(data, *actual, len(data))
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(actual, [3 / np.sqrt(data), 3 / (data * np.sqrt(data))], rtol=2e-6)


class RandomProgram:
    """One loop body twice over: as IR, and as Python that runs one iteration at a time."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.i, self.out = ir.Slot("i", I32), array(I32)
        self.local = ir.Buffer("t", (ir.const(I32, 4),), 4, I32, "local")
        self.lines = ["def iteration(i, n, out):", " v0, v1, v2, t = i, 1, 2, [0] * 4"]
        self.names = 3
        variables = {f"v{k}": ir.Var("v", I32) for k in range(3)}
        body = list(map(ir.Set, variables.values(), (self.i, ONE, ir.const(I32, 2))))
        body += [store(self.local, ir.const(I32, k), ZERO) for k in range(4)]
        body += self.block(1, variables, {"i": self.i, "n": N}, in_loop=False)
        gets = [*map(ir.Get, variables.values()), load(self.local, ONE)]
        self.body = [*body, *gets, store(self.out, self.i, gets[0] + gets[1] * 3 + gets[2] * 5 + gets[3])]
        self.lines.append(" out[i] = v0 + v1 * 3 + v2 * 5 + t[1]")

    def expression(self, block, variables, values):
        name = self.random.choice([*variables, *values])
        if name in variables:
            block.append(ir.Get(variables[name]))
        value, k = block[-1] if name in variables else values[name], self.random.randrange(1, 9)
        return (value * k + k) & 255, f"(({name} * {k} + {k}) & 255)"

    def block(self, depth, variables, values, in_loop):
        block, pick = [], self.random

        def say(line):
            self.lines.append(" " * depth + line)

        say("pass")
        for _ in range(pick.randrange(2, 5)):
            value, text = self.expression(block, variables, values)
            other, other_text = self.expression(block, variables, values)
            self.names += 1
            name = f"v{self.names}"
            kinds = ["set", "new", "local", "check"] + ["if", "if", "for", "while"] * (depth < 4)
            match pick.choice(kinds + ["jump"] * 3 * in_loop):
                case "set":
                    target = pick.choice(list(variables))
                    say(f"{target} = {text} + {other_text}")
                    block.append(ir.Set(variables[target], value + other))
                case "new":
                    say(f"{name} = {text}")
                    variables = {**variables, name: ir.Var(name, I32)}
                    block.append(ir.Set(variables[name], value))
                case "local":
                    say(f"t[{text} & 3] = t[{other_text} & 3] + {text}")
                    block += [old := load(self.local, other & 3), store(self.local, value & 3, old + value)]
                case "check":
                    say(f"if {text} + {other_text} >= 400: return {self.names}")
                    block.append(ir.Check(value + other < 400, site(self.names)))
                case "jump":
                    jump = pick.choice([ir.Break, ir.Continue])
                    say(f"if {text} % 4 < 1: {jump.__name__.lower()}")
                    block.append(ir.If((value & 3) < 1, [jump()]))
                case "if":
                    say(f"if {text} < {other_text}:")
                    then = self.block(depth + 1, variables, values, in_loop)
                    say("else:")
                    block.append(
                        ir.If(value < other, then, self.block(depth + 1, variables, values, in_loop))
                    )
                case "for":
                    say(f"for {name} in range({text} & 1, {other_text} & 7):")
                    index = ir.Slot(name, I32)
                    body = self.block(depth + 1, variables, {**values, name: index}, in_loop=True)
                    block.append(ir.For(index, value & 1, other & 7, ONE, body))
                case "while":
                    say(f"{name} = {text} & 3")
                    say(f"while ({name} := {name} - 1) >= 0:")
                    fuel = ir.Var(name, I32)
                    head = [left := ir.Get(fuel), ir.Set(fuel, left - 1), ir.If(left < 1, [ir.Break()])]
                    body = self.block(depth + 1, variables, values, in_loop=True)
                    block += [ir.Set(fuel, value & 3), ir.Loop(head + body)]
        return block


@pytest.fixture
def always_vectorise(monkeypatch):
    monkeypatch.setattr("treadle.backends.cpu.emit.cost.Cost.typical", lambda self: 0.0)


@pytest.mark.parametrize("seed", range(int(os.environ.get("TREADLE_TEST_PROGRAMS", "16"))))
def test_masked_control_flow_means_what_python_means(seed, always_vectorise):
    program = RandomProgram(seed)
    loop = ir.Parallel((program.i,), (N,), [ir.Attempt(program.body)])
    run = build([program.out], [N], [ir.Attempt([loop])], lanes=(4, 8, 16, 1)[seed % 4])
    exec("\n".join(program.lines), namespace := {})
    for n in (3, 37, 150):
        actual, expected = np.full((2, n + 20), -1, np.int32)
        failures = set(filter(None, (namespace["iteration"](i, n, expected) for i in range(n))))
        assert run(actual, n) == (0xFFFFFFFF - min(failures) if failures else 0,)
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("lanes", [4, 16])
@pytest.mark.parametrize(
    ("type", "fields"), [(F32, 2), (F32, 3), (F64, 4), (I32, 7), (U8, 3), (BOOL, 1)], ids=str
)
def test_fields_of_elements_are_moved_alone(type, fields, lanes, always_vectorise):
    i = ir.Slot("i", I32)
    source, target = (array(type, itemsize=fields * type.size) for _ in range(2))
    value = load(source, i, offset=(fields - 1) * type.size)
    run = build(
        [source, target], [N], [ir.Parallel((i,), (N,), [value, store(target, i, value)])], lanes=lanes
    )
    data = np.random.default_rng(0).integers(0, 3, (61, fields)).astype(type.dtype)
    actual = np.ones((70, fields), type.dtype)
    expected = actual.copy()
    expected[:61, 0] = data[:, -1]
    run(data, actual, 61)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_a_stencil_with_two_results_fills_rows_of_every_length(lanes, always_vectorise):
    i, j, padded = ir.Slot("i", I32), ir.Slot("j", I32), ir.Param("padded", I32)
    source, sums, ends = array(I32, N, padded), array(I32, N, W), array(I32, N, W)
    left, middle, right = loads = [load(source, i, j + shift) for shift in range(3)]
    stores = [store(sums, (i, j), left + middle + right), store(ends, (i, W - 1 - j), right - left + j)]
    loop = ir.Parallel((i, j), (N, W), loads + stores)
    run = build([source, sums, ends], [N, W, padded], [loop], lanes=lanes)
    for width in (*range(1, 50), 20_011):
        data = np.random.default_rng(width).integers(0, 1000, (3, width + 2), np.int32)
        actual = np.full((2, 4, width), -1, np.int32)
        run(data, actual[0], actual[1], 3, width, width + 2)
        np.testing.assert_array_equal(actual[0, :3], data[:, :-2] + data[:, 1:-1] + data[:, 2:])
        np.testing.assert_array_equal(actual[1, :3, ::-1], data[:, 2:] - data[:, :-2] + np.arange(width))
        assert (actual[:, 3] == -1).all()


@on_each_machine
def test_negative_indices_wrap_and_a_failure_ends_the_call(lanes, threads):
    x, y, i, shift = array(I32), array(I32), ir.Slot("i", I32), ir.Param("shift", I32)
    index = ir.select(i + shift < 0, i + shift + N, i + shift)
    check = ir.Check(ir.cast(index, U32) < ir.cast(N, U32), site(5))
    loop = ir.Parallel((i,), (N,), [ir.Attempt([check, value := load(x, index), store(y, i, value)], 1)])
    body = [ir.Attempt([loop, store(x, ZERO, ir.const(I32, -1))], 1), ir.Attempt([store(x, ONE, N)], 0)]
    run = build([x, y], [N, shift], body, (), lanes, threads, calls=2)
    n = 100_001
    for by, fault in ((-21, 0), (1 << 30, 0xFFFFFFFF - 5), (0, 0), (1, 0xFFFFFFFF - 5)):
        data, out = np.arange(n, dtype=np.int32), np.zeros(n, np.int32)
        assert run(data, out, n, by) == (0, fault)
        assert data[:2].tolist() == [0 if fault else -1, n]
        assert fault or np.array_equal(out, np.roll(np.arange(n), -by))


@on_each_machine
@pytest.mark.parametrize(
    ("type", "name", "ufunc"),
    [(U32, "add", np.add), (I32, "sub", np.subtract), (I64, "min", np.minimum), (F32, "add", np.add)],
)
def test_scatters_are_exact(type, name, ufunc, lanes, threads):
    keys, bins, i = array(I32), array(type, W), ir.Slot("i", I32)
    key = load(keys, i)
    update = ir.Atomic(bins, (key,), ZERO, type, name, (ir.cast(i & 7, type),))
    run = build([keys, bins], [N, W], [ir.Parallel((i,), (N,), [key, update])], (), lanes, threads)
    for n, width in ((50, 7), (200_003, 256), (100_000, 90_000)):
        data = np.random.default_rng(n).integers(0, width, n, np.int32)
        actual, expected = np.full((2, width), 3, type.dtype)
        ufunc.at(expected, data, (np.arange(n) & 7).astype(type.dtype))
        run(data, actual, n, width)
        np.testing.assert_array_equal(actual, expected)


@on_each_machine
def test_atomics_hand_out_each_slot_once(lanes, threads, always_vectorise):
    cursor, out, i = array(I32, ONE), array(I32), ir.Slot("i", I32)
    slot = ir.Atomic(cursor, (ZERO,), ZERO, I32, "add", (ONE,))
    swap = ir.Atomic(out, (slot,), ZERO, I32, "compare_exchange", (ZERO, i))
    loop = ir.Parallel((i,), (N,), [ir.If(ir.op("eq", i & 3, 1), [slot, swap])])
    count, picked = np.zeros(1, np.int32), np.zeros(100_001, np.int32)
    build([cursor, out], [N], [loop], (), lanes, threads)(count, picked, len(picked))
    np.testing.assert_array_equal(np.sort(picked[: count[0]]), np.arange(1, len(picked), 4))


def test_a_local_array_larger_than_any_stack():
    size = ir.const(I32, 5_000_000)
    local, out = ir.Buffer("t", (size,), 4, I32, "local"), array(I32)
    i, k = ir.Slot("i", I32), ir.Slot("k", I32)
    fill = ir.For(k, ZERO, size, ONE, [store(local, k, k + i)])
    body = [ir.Fresh(local), fill, value := load(local, i * 1000), store(out, i, value)]
    result = np.zeros(6, np.int32)
    build([out], [N], [ir.Parallel((i,), (N,), body)])(result, 6)
    assert result.tolist() == [1001 * i for i in range(6)]


@on_each_machine
def test_parallel_loops_in_a_serial_loop_see_outer_values(lanes, threads):
    x, i, step = array(I32), ir.Slot("i", I32), ir.Slot("step", I64)
    first = load(x, ZERO)
    body = [old := load(x, i), store(x, i, old + first + ir.cast(step, I32))]
    steps = ir.For(step, ir.const(I64, 0), ir.const(I64, 9), ir.const(I64, 1), [first])
    steps.body.append(ir.Parallel((i,), (N,), body))
    actual, expected = np.tile(np.arange(80_001, dtype=np.int32), (2, 1))
    for number in range(9):
        expected += expected[0] + number
    build([x], [N], [steps], (), lanes, threads)(actual, len(actual))
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("lanes", [1, 4, 16])
def test_a_table_from_outside_and_rows_of_uneven_length(lanes, always_vectorise):
    table = ir.Buffer("t", (ir.const(I32, 4),), 8, F64, "local")
    x, out, total = array(F64, N, W), array(F64), ir.Var("total", F64)
    i, j = ir.Slot("i", I32), ir.Slot("j", I32)
    fill = [store(table, ir.const(I32, k), ir.const(F64, k + 0.5)) for k in range(4)]
    inner = [element := load(x, i, j), weight := load(table, (i + j) & 3), old := ir.Get(total)]
    row = ir.For(j, i & 3, ir.op("min", i, W), ONE, [*inner, ir.Set(total, old + element * weight)])
    body = [ir.Set(total, ir.const(F64, 0)), row, result := ir.Get(total), store(out, i, result)]
    run = build([x, out], [N, W], [*fill, ir.Parallel((i,), (N,), body)], lanes=lanes)
    data, actual = np.random.default_rng(0).integers(0, 99, (131, 45)).astype(np.float64), np.zeros(131)
    run(data, actual, *data.shape)
    terms = ([data[i, j] * ((i + j) % 4 + 0.5) for j in range(i % 4, min(i, 45))] for i in range(131))
    assert actual.tolist() == [sum(row) for row in terms]


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_rows_that_lanes_walk_along_are_read_whole_and_in_order(lanes, always_vectorise, monkeypatch):
    """The two arrays have tiles of different lengths, and polls cut the rows at places that suit neither."""
    monkeypatch.setattr("treadle.backends.cpu.emit.polls.BETWEEN_POLLS", 1000)
    x, y, out, total = array(F64, N, W), array(F32, N, W), array(F64), ir.Var("total", F64)
    i, j, first = ir.Slot("i", I32), ir.Slot("j", I32), ir.Param("first", I32)
    inner = [wide := load(x, i, j), narrow := load(y, i, j), old := ir.Get(total)]
    step = ir.If(narrow > 0, [ir.Set(total, old * 0.75 + wide)], [ir.Set(total, old + ir.cast(narrow, F64))])
    row = ir.For(j, first, W, ONE, [*inner, step])
    body = [ir.Set(total, ir.const(F64, 0)), row, result := ir.Get(total), store(out, i, result)]
    run = build([x, y, out], [N, W, first], [ir.Parallel((i,), (N,), body)], lanes=lanes)
    random = np.random.default_rng(0)
    for width in (*range(36), 1001):
        a, b = random.standard_normal((37, width)), random.standard_normal((37, width), np.float32)
        for start in (0, 3):
            actual, expected = np.ones(37), np.zeros(37)
            run(a, b, actual, 37, width, start)
            for k in range(start, width):
                expected = np.where(b[:, k] > 0, expected * 0.75 + a[:, k], expected + b[:, k])
            assert actual.tolist() == expected.tolist(), (width, start)


def test_every_type_passes_in_and_out():
    params = [ir.Param("p", type) for type in (BOOL, I32, U32, I64, U64, F32, F64)]
    numbers = (True, -(2**31), 2**32 - 1, -(2**63), 2**64 - 1, 1.5, 0.1)
    assert build([], params, [], params)(*numbers) == (0, *numbers)


def test_addresses_of_views_and_read_only_arrays():
    data = np.arange(10.0)
    for view in (data, data[3:], data[::-1], np.frombuffer(b"12345678"), np.zeros(0)):
        assert address_of(view) == view.ctypes.data
    with pytest.raises(TypeError, match="bytearray"):
        address_of(bytearray(8))


@pytest.mark.parametrize("setting", ["0", "-1", "many", "1.5", "99999"])
def test_a_bad_thread_count_is_named(setting, monkeypatch):
    monkeypatch.setenv("TREADLE_NUM_THREADS", setting)
    with pytest.raises(ValueError, match="TREADLE_NUM_THREADS"):
        td.adapters()


def test_code_comes_from_the_cache_and_is_freed(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path))
    function = ir.Function("f", (), (N,), [], (N * 3,))
    code = compile_function(function, machine_with(4))
    monkeypatch.delattr(jit, "_compile")
    assert compile_function(function, machine_with(4)) == code
    executable = native.load(code)
    assert native.load(codec.decode(codec.encode(code))) is executable
    assert executable.run(5) == (0, 15)
    engine = weakref.ref(executable._engine)
    del executable
    gc.collect()
    assert engine() is None


def test_ctrl_c_leaves_no_object_of_llvms_half_built(tmp_path, monkeypatch, request):
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(sys, "unraisablehook", (ignored := []).append)
    function, construct = ir.Function("f", (), (N,), [], (N * 5,)), ObjectRef.__init__

    def interrupted(self, pointer):
        signal.raise_signal(signal.SIGINT)
        construct(self, pointer)

    code = compile_function(function, machine_with(1))
    # A shell starts a background job with SIGINT ignored.
    request.addfinalizer(
        partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    )
    with monkeypatch.context() as patch:
        patch.setattr(ObjectRef, "__init__", interrupted)
        for step in (lambda: compile_function(function, machine_with(4)), lambda: native.load(code)):
            with pytest.raises(KeyboardInterrupt):
                step()
    gc.collect()
    assert not ignored
    assert native.load(code).run(3) == (0, 15)


FORKING = """
import os, sys, time
from tests.backends.test_llvm import *
x, i = array(I32), ir.Slot("i", I32)
run = build([x], [N], [ir.Parallel((i,), (N,), [old := load(x, i), store(x, i, old + 1)])], threads=3)
data = np.zeros(300_000, np.int32)
run(data, len(data))
child = os.fork()
for pause in (0, 0.01, 0, 0.001):
    time.sleep(pause)
    run(data, len(data))
assert (data == 5).all()
sys.exit(child and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@needs_fork
def test_a_forked_child_works_and_both_exit():
    done = subprocess.run([sys.executable, "-c", FORKING], cwd=Path(__file__).parents[2], timeout=60)
    assert done.returncode == 0


@pytest.mark.parametrize("n", [1, 2, 17, 100])
def test_a_masked_load_stays_before_the_store_to_its_place(cpu, n):
    @td.kernel
    def exchange(x: td.Array[td.i32], y: td.Array[td.i32]) -> td.i32:
        least = 1000
        for i in range(len(x)):
            least = min(x[i], least)
            x[i] = i
        for i in range(len(x)):
            old = -1
            if i % 3:
                old = x[i]
                x[i] = 7
            y[i] = old
        return least

    x, y = np.full(n, 99, np.int32), np.zeros(n, np.int32)
    assert exchange(x, y) == 99
    assert y.tolist() == [i if i % 3 else -1 for i in range(n)]


def test_equal_loops_share_one_function_and_each_reports_its_own_failure():
    arrays, loops = [array(I32) for _ in range(3)], []
    for call, x in enumerate(arrays):
        i = ir.Slot("i", I32)
        body = [old := load(x, i), ir.Check(old >= 0, site(call + 1)), store(x, i, old + 1)]
        loops.append(ir.Attempt([ir.Parallel((i,), (N,), [ir.Attempt(body, call)])], call))
    module, _ = emit(ir.Function("f", tuple(arrays), (N,), loops, (), 3), machine_with(4), frozenset())
    assert module.text().count("i32 %chunk, i32 %worker)") == 1
    data = [np.full(9, each, np.int32) for each in (-1, 5, -1)]
    assert build(arrays, [N], loops, calls=3)(*data, 9) == (site(1).code, 0, site(3).code)
    assert (data[1] == 6).all()
