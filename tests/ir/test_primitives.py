"""Each primitive of the IR, for every type that it takes, on each emitter and against an independent oracle.

A batch of primitives is one function of hand-built IR. It reads and writes 32-bit words, as every tier can.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np
import pytest

import treadle as td
from tests.conftest import require
from tests.primitive_oracles import ORACLES, edges, expected, operands
from treadle import ir
from treadle.backends.gpu.words import from_words, to_words
from treadle.graph.routines import Routine
from treadle.ir.primitives import MATHS, PRIMITIVES, apply, fold, is_specified, is_well_typed
from treadle.ir.verify import MalformedError
from treadle.runtime import calls, queue
from treadle.runtime.operands import Operands
from treadle.runtime.settings import current

TYPES = (ir.BOOL, ir.I32, ir.U32, ir.I64, ir.U64, ir.F32, ir.F64)
EMITTERS = {"llvm": "cpu", "llvm scalars": "cpu", "ptx": "cuda", "wgsl": "webgpu", "glsl": "webgl2"}
MOST_OPERANDS = 4


class Form(NamedTuple):
    """A primitive with its types. Compilers have special rules for a constant operand, and a repeated one."""

    name: str
    result: ir.ScalarType
    operands: tuple[ir.ScalarType, ...]
    constant: tuple[int, bytes] | None = None
    """The operand's position and its bits."""
    is_repeated: bool = False

    def fixed(self, row):
        if self.is_repeated:
            return row[0], row[0]
        if not self.constant:
            return row
        at, bits = self.constant
        return (*row[:at], np.frombuffer(bits, self.operands[at].dtype)[0], *row[at + 1 :])


def forms_of(source):
    for name, primitive in PRIMITIVES.items():
        chosen = {"select": (ir.BOOL, source, source), "pick": (ir.I32, source, source, source)}
        types = chosen.get(name, (source,) * primitive.arity)
        yield from (Form(name, result, types) for result in TYPES if is_well_typed(name, result, types))


def special_cases(form):
    if len(form.operands) == 2 and form.name not in MATHS:
        yield form._replace(is_repeated=True)
        for at, number in itertools.product((0, 1), edges(form.operands[0].dtype.type)[:9]):
            yield form._replace(constant=(at, number.tobytes()))


def batches():
    """GLSL refuses a whole function for one type that it lacks, so a batch has one set of 64-bit types."""
    found = {}
    for source in TYPES:
        for form in forms_of(source):
            is_wider = form.result.size > source.size or (form.result is ir.F64 and source.is_int)
            kind = " maths" if form.name in MATHS else ""
            if is_wider and form.result.size == 8:
                kind = " to f64" if form.result is ir.F64 else " widened"
            found.setdefault(f"{source}{kind}", []).append(form)
            found.setdefault(f"{source} special cases", []).extend(special_cases(form))
    return found


BATCHES = batches()


@functools.cache
def trials(form):
    """Each tuple of operands whose result is specified, with that result."""
    kinds = [type.dtype.type for type in form.operands]
    if form.constant or form.is_repeated:
        rows = [form.fixed(row * 2) for row in operands(kinds[:1], 48)]
    else:
        rows = operands(kinds, 1200 if len(kinds) > 1 else 200)
    results = (expected(form.name, form.result.dtype.type, row) for row in rows)
    return [(row, result) for row, result in zip(rows, results, strict=True) if result is not None]


def routine_for(forms, count, is_parallel):
    """`out[f, w, i]` is word `w` of what form `f` gives for the operands whose words are `given[f, i]`."""
    shape = tuple(ir.const(ir.I32, extent) for extent in (len(forms), 2, count))
    given = ir.Buffer("given", (shape[0], shape[2], ir.const(ir.I32, 2 * MOST_OPERANDS)), 4, ir.U32)
    out = ir.Buffer("out", shape, 4, ir.U32)
    axes = row, word, column = tuple(ir.Slot(name, ir.I32) for name in ("row", "word", "column"))
    words = [
        ir.Load(given, (row, column, ir.const(ir.I32, at)), ir.ZERO, ir.U32)
        for at in range(2 * MOST_OPERANDS)
    ]
    # Each operand and each result passes through a selection, or bitcasts on both sides would cancel.
    chosen = {form.result: ir.const(form.result, 0) for form in forms}
    always = ir.Param("always", ir.BOOL)
    for number, form in enumerate(forms):
        args = [
            ir.select(always, from_words(words[2 * at :], type), 0) for at, type in enumerate(form.operands)
        ]
        args = [
            each if isinstance(each, ir.Value) else ir.const(type, each.item())
            for each, type in zip(form.fixed(args), form.operands, strict=True)
        ]
        is_truth = form.name == "cast" and form.result is ir.BOOL
        value = ir.cast(*args, ir.BOOL) if is_truth else ir.op(form.name, *args, type=form.result)
        chosen[form.result] = ir.select(ir.op("eq", row, number), value, chosen[form.result])
    bits = ir.const(ir.U32, 0)
    for value in chosen.values():
        low, high, *_ = *to_words(value), ir.const(ir.U32, 0)
        bits |= ir.select(ir.op("eq", word, 0), low, high)
    body = [*words, ir.Store(out, axes, ir.ZERO, ir.U32, bits)]
    for index, extent in zip(axes[::-1], shape[::-1], strict=True):
        nest = "axis" if is_parallel and index is not column else "none"
        body = [
            ir.For(index, ir.ZERO, extent, ir.ONE, body, "parallel" if is_parallel else "plain", nest=nest)
        ]
    return Routine.of(ir.Function("primitives", (given, out), (always,), body))


def launch(routine, emitter, arrays, numbers):
    passed = Operands(arrays, numbers, is_queued=False)
    with td.using(prefer=[EMITTERS[emitter]]), queue.LOCK:
        calls.submit(routine, passed, current())


def computed(forms, emitter):
    """For each form, its results for the operands of its trials."""
    count = max(len(trials(form)) for form in forms)
    given = np.zeros((len(forms), count, MOST_OPERANDS), np.uint64)
    for rows, form in zip(given, forms, strict=True):
        for at, column in enumerate(zip(*(row for row, _ in trials(form)), strict=True)):
            rows[: len(column), at] = np.array(column).view(f"u{column[0].itemsize}")
    out = np.zeros((len(forms), 2, count), np.uint32)
    launch(
        routine_for(forms, count, emitter != "llvm scalars"), emitter, [given.view(np.uint32), out], [True]
    )
    whole = out[:, 0] | out[:, 1].astype(np.uint64) << 32
    return [
        bits[: len(trials(form))].astype(f"u{form.result.size}").view(form.result.dtype)
        for form, bits in zip(forms, whole, strict=True)
    ]


def is_right(form, actual, wanted):
    if not form.result.is_float or not np.isfinite(wanted) or not wanted or form.name not in MATHS:
        return actual.tobytes() == wanted.tobytes() or (actual != actual and wanted != wanted)
    # The promise is 4 ulp of the true value, and the oracle may itself be 1 ulp from that.
    return abs(float(actual) - float(wanted)) <= 5 * float(np.spacing(abs(wanted) / 2)) * 2


def is_near_underflow(number):
    """A GPU may flush a subnormal number to zero, and so one that is rounded up to the least normal one."""
    return number.dtype.kind == "f" and 0 < abs(number) <= np.finfo(number.dtype).tiny


def assert_right(forms, results, emitter):
    wrong = [
        f"{form.name}{row} gave {actual!r} for {wanted!r} ({form})"
        for form, actuals in zip(forms, results, strict=True)
        for (row, wanted), actual in zip(trials(form), actuals, strict=True)
        if not is_right(form, actual, wanted)
        if (EMITTERS[emitter] in ("cpu", "cuda") and form.name not in MATHS)
        or not any(map(is_near_underflow, (*row, wanted)))
    ]
    assert not wrong, f"{len(wrong)} are wrong, such as:\n" + "\n".join(wrong[:: len(wrong) // 12 + 1])


@pytest.mark.parametrize("emitter", EMITTERS)
@pytest.mark.parametrize("batch", BATCHES)
def test_an_emitter_gives_the_right_bits_or_refuses(batch, emitter):
    require(EMITTERS[emitter])
    forms = [form for form in BATCHES[batch] if trials(form)]
    try:
        results = computed(forms, emitter)
    except td.TierError as error:
        assert emitter == "glsl" and "64" in error.reasons["webgl2"]
        assert all(ir.F64 in (form.result, *form.operands) for form in forms)
        return
    assert_right(forms, results, emitter)


@pytest.mark.parametrize("batch", ["i64", "u64", "f32 widened", "i32 widened", "i64 special cases"])
def test_wgsl_gives_the_right_bits_on_a_device_without_64_bit_integers(batch, webgpu):
    forms = [form for form in BATCHES[batch] if trials(form)]
    with td.using(limits={"i64": 0, "f64": 0}):
        assert_right(forms, computed(forms, "wgsl"), "wgsl")


@pytest.mark.parametrize("emitter", EMITTERS)
def test_quads_are_for_shaders_alone(emitter):
    """Only the lowering of memory for a GPU makes them, so the LLVM emitter refuses them."""
    require(EMITTERS[emitter])
    eight, index, is_low = ir.const(ir.I32, 8), ir.Slot("index", ir.I32), ir.Param("is_low", ir.BOOL)
    given, out = (ir.Buffer(name, (eight,), 4, ir.U32) for name in ("given", "out"))
    words = [ir.Load(given, (ir.const(ir.I32, at),), ir.ZERO, ir.U32) for at in range(8)]
    quad = ir.select(is_low, ir.op("quad", *words[:4]), ir.op("quad", *words[4:]))
    lanes = [ir.op("lane", quad, ir.const(ir.I32, at)) for at in (3, 1, 0, 2)]
    body = [*words, ir.Store(out, (index,), ir.ZERO, ir.U32, ir.op("pick", index & 3, *lanes))]
    loop = ir.For(index, ir.ZERO, eight, ir.ONE, body, "plain" if emitter == "llvm scalars" else "parallel")
    routine = Routine.of(ir.Function("quads", (given, out), (is_low,), [loop]))
    arrays = [np.arange(8, dtype=np.uint32) + 0xFFFF_FFF0, np.zeros(8, np.uint32)]
    if "llvm" in emitter:
        with pytest.raises(MalformedError, match="`quad` must be legalised"):
            launch(routine, emitter, arrays, [False])
    else:
        launch(routine, emitter, arrays, [False])
        assert list(arrays[1] - 0xFFFF_FFF0) == [7, 5, 4, 6] * 2


def test_no_primitive_is_left_out():
    tried = {(form.name, form.operands[-1].dtype.kind) for forms in BATCHES.values() for form in forms}
    tried |= {("quad", "u"), ("lane", "V"), ("lane", "i"), ("select", "V")}
    assert tried == {(name, kind) for name, primitive in PRIMITIVES.items() for kind in primitive.kinds}
    assert set(ORACLES) == set(PRIMITIVES) - {"quad", "lane"}


@pytest.mark.parametrize("source", TYPES, ids=str)
def test_the_declared_meanings_and_constant_folding_are_right(source):
    for form in (form for form in forms_of(source) if form.name not in MATHS):
        for row, wanted in trials(form):
            with np.errstate(all="ignore"):
                assert is_specified(form.name, form.result, row), (form, row)
                assert is_right(form, apply(form.name, form.result, row), wanted), (form, row)
            folded = fold(form.name, form.result, source, [number.item() for number in row])
            assert folded is None or is_right(form, form.result.dtype.type(folded), wanted), (form, row)


def test_a_choice_keeps_the_sign_of_a_constant_zero(tier):
    def clamp(x: td.Array[td.f32], out: td.Array[td.f32]):
        for i in range(len(x)):
            value = x[i]
            if value < 0.0:
                value = -0.0
            out[i] = value

    x = np.float32([0.0, -0.0, -1.0, 1.0] * 10)
    td.kernel(clamp)(x, out := np.zeros_like(x))
    assert out.tobytes() == np.where(x < 0, np.float32(-0.0), x).tobytes()
