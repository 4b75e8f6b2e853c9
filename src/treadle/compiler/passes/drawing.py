"""A draw's two stages as shaders. Each is a function with no parallel loop, which stores to `OUTPUTS`.

A vertex stage cannot report a fault on every device, so its checks only keep it inside its arrays here, and
an ordinary kernel reports them.
"""

from __future__ import annotations

from dataclasses import replace

from treadle import ir
from treadle.backends.gpu import memory, words
from treadle.backends.gpu.failures import flatten_checks
from treadle.backends.gpu.reporting import Reporter
from treadle.backends.shaders.addressing import own_views
from treadle.backends.shaders.cutoffs import may_run_long
from treadle.backends.shaders.harden import OPAQUE_ZERO
from treadle.backends.webgl2.passes.fragments import Fragment, finish_fragment
from treadle.backends.webgl2.passes.queries import Answerer
from treadle.backends.webgpu.passes.faults import FaultReporter
from treadle.backends.webgpu.passes.shader import LoweredShader, finish_shader
from treadle.compiler.passes.numbering import positioned
from treadle.target import Target

CLIP_SIZE = 4
OUTPUTS = ir.Buffer("outputs", (ir.const(ir.I32, 2 * CLIP_SIZE),), 4, ir.U32)
"""The bits of a vertex's clip position and then its varying, or of a fragment's colour."""

VERTEX, INSTANCE = ir.builtin("vertex"), ir.builtin("instance")
COLUMN, ROW = ir.builtin("pixel", 0), ir.builtin("pixel", 1)
_WIDEST = ir.const(ir.I32, 1 << 15)
"""No device has a canvas with longer rows."""
VARYING = tuple(ir.builtin("varying", axis, ir.F32) for axis in range(4))


def give(values: tuple[ir.Value, ...]) -> ir.Block:
    bits = (ir.bitcast(value, ir.U32) for value in values)
    return [words.store(OUTPUTS, ir.const(ir.I32, place), word) for place, word in enumerate(bits)]


def uniforms_of(function: ir.Function) -> tuple[ir.Param, ...]:
    return (*function.params, memory.FAULT_BASE, OPAQUE_ZERO)


def _ordered(function: ir.Function) -> ir.Function:
    """A stage whose failures are ordered by pixel, if the pixel alone decides what a fragment reports."""
    if set(VARYING).isdisjoint(ir.leaves(ir.roots(function.body))):
        return replace(function, body=positioned(function.body, (ROW, COLUMN), (_WIDEST,)))
    return _Untied().function(function)


class _Untied(ir.Rewriter):
    """A mesh's fragments have no order, so among the checks of one line the earliest decides."""

    def statement(self, statement: ir.Statement) -> None:
        changes = {"site": statement.site._replace(tied=0)} if isinstance(statement, ir.Check) else {}
        self.emit(self.copy(statement, **changes))


def _flattened(
    function: ir.Function, target: Target, reporter: Reporter | None
) -> tuple[ir.Function, Target]:
    made = replace(function, params=uniforms_of(function), body=flatten_checks(function.body, reporter))
    return made, target._replace(cuts_loops=target.cuts_loops and bool(reporter))


def stage_shader(function: ir.Function, target: Target, *, reports: bool) -> LoweredShader:
    """For WebGPU. Raises `Declined`."""
    function = _ordered(function) if reports else function
    faults, views = FaultReporter(function, runs_once=False), {**own_views(), OUTPUTS: OUTPUTS}
    function, target = _flattened(function, target, faults if reports else None)
    return finish_shader(function, (1, 1, 1), views, target, faults, OUTPUTS)


def gl_stage(function: ir.Function, target: Target) -> Fragment:
    """It reports nothing. Raises `Declined`."""
    made = finish_fragment(*_flattened(function, target, None), output=OUTPUTS)
    assert made
    return made


def gl_checks(function: ir.Function, target: Target) -> Fragment | None:
    """A fragment stage that gives only its fault. None if it cannot fail."""
    function, target = _flattened(_ordered(function), target, Answerer())
    may_be_cut = target.cuts_loops and may_run_long(function.body)
    return finish_fragment(_WithoutOutputs(keep_work=may_be_cut).function(function), target)


class _WithoutOutputs(ir.Rewriter):
    """Only a loop that still runs can be seen to be cut short, which is what `keep_work` is for."""

    def __init__(self, *, keep_work: bool) -> None:
        super().__init__()
        self._keep_work = keep_work

    def statement(self, statement: ir.Statement) -> None:
        if not (isinstance(statement, ir.Store) and statement.buffer is OUTPUTS):
            super().statement(statement)
        elif self._keep_work:
            zero = zero_from(self.value(statement.value))
            self.emit(ir.If(ir.op("ne", zero, 0), [memory.report_code(0, zero)]))


def zero_from(value: ir.Value) -> ir.Value:
    """A u32 zero, for which a shader must still compute the value."""
    return ir.bitcast(value, ir.U32) * OPAQUE_ZERO
