"""A function as a sequence of draws, for one call's sizes.

Only an iteration that owns an element has a fragment in the array's draw, and one whose index is out of
range owns none. So a loop that can fail is first drawn over its iterations, for its checks alone.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace

from treadle import ir
from treadle.backends.base import Compilation
from treadle.backends.gpu import words
from treadle.backends.gpu.failures import flatten_checks
from treadle.backends.gpu.memory import FAULTS, SCALARS
from treadle.backends.gpu.stages import Stage, StagedFunction
from treadle.backends.shaders.addressing import ARGUMENTS, arena_in_scalars
from treadle.backends.shaders.harden import OPAQUE_ZERO
from treadle.backends.webgl2.code import (
    COUNT_TEXTURE,
    SCALARS_TEXTURE,
    ArrayDraw,
    CheckDraw,
    FragmentCode,
    GlCode,
    GlDraw,
    SerialDraw,
)
from treadle.backends.webgl2.dialect import uniforms_format
from treadle.backends.webgl2.emit.glsl import emit_glsl
from treadle.backends.webgl2.passes.fragments import (
    PLACE,
    QUERY,
    TEXEL,
    Answerer,
    LoweredFragment,
    finish_fragment,
    give,
    most_words,
)
from treadle.backends.webgl2.passes.journal import Journal
from treadle.backends.webgl2.passes.ownership import Inverse, invert, own_store, owner_of
from treadle.compiler.analysis.effects import Effects, holds
from treadle.compiler.analysis.known import Known
from treadle.compiler.passes.subroutines import CallRewriter
from treadle.compiler.passes.trees import spell_trees
from treadle.errors import Declined
from treadle.ir.counting import flat_index, product, unflatten
from treadle.symbolic import expr_of
from treadle.target import Target

FIRST = ir.Param("first", ir.I32)
"""The iteration of a `CheckDraw`'s first fragment, since a large one is drawn in parts."""


class GlCompilation(Compilation):
    """A function for WebGL2. It keeps its shaders, since calls of other sizes mostly need the same.

    `row` is the number of texels in a row of the device's textures. Raises `Declined`.
    """

    def __init__(self, function: ir.Function, target: Target, row: int) -> None:
        loops = (each for each in ir.walk_all(function) if type(each) in (ir.For, ir.Loop))
        if any(holds(loop, ir.Parallel) for loop in loops):
            raise Declined("it has a time loop, whose steps only a tier with compute shaders repeats")
        if any(isinstance(statement, ir.Workgroups) for statement in ir.walk(function.body)):
            raise Declined("it has no compute shaders, so it runs no entries")
        if function.calls > 1:
            raise Declined("it takes calls one at a time")
        if any(result.type.size == 8 for result in function.results):
            raise Declined("it returns a 64-bit number, which GLSL ES 3.00 lacks; use f32, i32 and u32")
        for name in function.aggregates:
            raise Declined(
                f"`{name}` is passed by value, which here only numbers and vectors are; "
                "pass its parts, or an Array of it"
            )
        self._function = function = spell_trees(CallRewriter().function(function))
        self._target = target
        self._row = row
        self._stages = StagedFunction(function, Answerer(), move_arena=arena_in_scalars)
        self._loops = [stage.gated_loop if stage.loop else None for stage in self._stages.stages]
        self._stores = [own_store(loop) if loop else None for loop in self._loops]
        self._params = (FIRST, QUERY, OPAQUE_ZERO, *self._stages.params)
        self._uniforms = uniforms_format(self._params)
        self._textures = {buffer: position for position, buffer in enumerate(function.buffers)}
        self._textures |= {SCALARS: SCALARS_TEXTURE, ARGUMENTS: COUNT_TEXTURE}
        self._draws: dict[Hashable, GlDraw | None] = {}

    def code(self, known: Known) -> GlCode:
        function = self._function
        for buffer in function.buffers:
            nbytes = buffer.itemsize * math.prod(
                0 if each is None else each for each in map(known.number, buffer.shape)
            )
            if nbytes > (limit := self._target.binding_bytes):
                raise Declined(
                    f"`{buffer.name}` takes {nbytes:,} bytes, and a texture holds at most {limit:,}"
                )
        made: list[GlDraw | None] = []
        for stage, loop, store in zip(self._stages.stages, self._loops, self._stores, strict=True):
            iterations = known.number(product(loop.extents)) if loop else 0
            checks = self._once(self._checks, loop, store) if iterations != 0 else None
            made.append(self._once(self._serial, stage, loop if checks and iterations is None else None))
            if checks:
                made.append(CheckDraw(checks.shader, None if iterations is None else expr_of(iterations)))
            if loop and store and iterations != 0:
                made.append(self._once(self._array, loop, store, invert(loop, store, known.number)))
        draws, results = tuple(filter(None, made)), tuple(result.type for result in function.results)
        arrays, first_result = len(function.buffers), self._stages.words
        return GlCode(draws, arrays, self._uniforms, results, first_result, most_words(function))

    def _emit(self, fragment: LoweredFragment) -> FragmentCode:
        textures = tuple(self._textures[buffer] for buffer in fragment.textures.values())
        outputs = fragment.outputs
        return FragmentCode(emit_glsl(fragment, self._row), textures, TEXEL in outputs, FAULTS in outputs)

    def _once(self, make: Callable[..., GlDraw | None], *arguments: object) -> GlDraw | None:
        key = (make.__name__, *(id(each) if isinstance(each, Stage) else each for each in arguments))
        if key not in self._draws:
            self._draws[key] = make(*arguments)
        return self._draws[key]

    def _with_body(self, body: ir.Block) -> ir.Function:
        return replace(self._function, params=self._params, body=body, results=())

    def _serial(self, stage: Stage, counted: ir.Parallel | None) -> GlDraw | None:
        code = self._stages.serial_code(stage)
        if counted:
            count = ir.cast(product(counted.extents), ir.U32)
            code += self._stages.fetch([words.store(ARGUMENTS, ir.ZERO, count)])
        journal = Journal()
        fragment = finish_fragment(self._with_body(code), self._target, journal.lower)
        sections = tuple((self._textures[buffer], run.start, run.stop) for buffer, run in journal.sections)
        return fragment and SerialDraw(self._emit(fragment), sections)

    def _checks(self, loop: ir.Parallel, store: ir.Store | None) -> GlDraw | None:
        if not Effects(loop.body).can_fail:
            return None
        iteration = FIRST + PLACE
        indices = unflatten(iteration, loop.extents)
        counters: dict[ir.Value, ir.Value] = dict(zip(loop.counters, indices, strict=True))
        body = flatten_checks(_OwnElement(counters, store, stores=False).run(loop.body), Answerer())
        exists = ir.cast(iteration, ir.U32) < ir.cast(product(loop.extents), ir.U32)
        fragment = finish_fragment(self._with_body(self._stages.fetch([ir.If(exists, body)])), self._target)
        return fragment and CheckDraw(self._emit(fragment), None)

    def _array(self, loop: ir.Parallel, store: ir.Store, inverse: Inverse) -> GlDraw | None:
        owned, counters = owner_of(PLACE, store.buffer, loop, inverse)
        body = _OwnElement(counters, store, stores=True).run(loop.body)
        fragment = finish_fragment(self._with_body(self._stages.fetch([ir.If(owned, body)])), self._target)
        return fragment and ArrayDraw(self._emit(fragment), self._textures[store.buffer])


class _OwnElement(ir.Rewriter):
    """A loop's body with its own element in a variable, and with either its stores or its checks."""

    def __init__(
        self, counters: Mapping[ir.Value, ir.Value], store: ir.Store | None, *, stores: bool
    ) -> None:
        super().__init__(counters)
        self._store = store
        self._stores = stores
        self._word = ir.Var("own", ir.U32)
        self._place = ir.Var("stored", ir.I32)
        """The flat index of the own element once it has been stored, and -1 until then."""
        self._may_have_stored = False
        self._has_stored = False
        """Whether every path to here has stored, so that the array need be neither read nor copied."""

    def run(self, body: ir.Block) -> ir.Block:
        unset = [ir.Set(self._place, ir.const(ir.I32, -1)), ir.Set(self._word, ir.const(ir.U32, 0))]
        return [*unset, *self.block(body)]

    def block(self, block: ir.Block) -> ir.Block:
        before = self._has_stored
        made = super().block(block)
        self._has_stored = before
        return made

    def statement(self, statement: ir.Statement) -> None:
        self._may_have_stored |= isinstance(statement, (ir.Store, ir.For, ir.Loop))
        if isinstance(statement, ir.Access) and self._store and statement.buffer is self._store.buffer:
            self._access(statement, statement.indices == self._store.indices)
        elif not (isinstance(statement, ir.Check) and self._stores):
            super().statement(statement)

    def _access(self, access: ir.Access, is_own: bool) -> None:
        place = flat_index(self.values(access.indices), access.buffer.shape)
        if isinstance(access, ir.Store):
            word = ir.bitcast(self.value(access.value), ir.U32)
            self.out += [ir.Set(self._place, place), ir.Set(self._word, word)]
            if self._stores:
                self.emit(give(word))
            self._has_stored = True
            return
        assert isinstance(access, ir.Load)
        found = ir.bitcast(self.emit(ir.Get(self._word)), access.type)
        if not (is_own and self._has_stored):
            was_stored = ir.op("eq", self.emit(ir.Get(self._place)), place) & self._may_have_stored
            found = ir.select(was_stored, found, self.emit(self.copy(access)))
        self.mapping[access] = found
