"""Cuts a function at its parallel loops, and routes the numbers that cross a cut through device memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from treadle import ir
from treadle.backends.gpu import memory
from treadle.backends.gpu.collecting import Omitter
from treadle.backends.gpu.failures import Reporter, flatten_checks
from treadle.backends.gpu.fingerprints import ConstantFolder
from treadle.backends.gpu.geometry import Geometry
from treadle.backends.gpu.sequence import Enter, FlatSequence, Leave
from treadle.backends.gpu.timeloops import as_device_loops
from treadle.backends.gpu.trees import Node, Tree
from treadle.backends.gpu.words import word_count
from treadle.compiler.analysis.effects import Effects
from treadle.compiler.passes.simplify import simplify
from treadle.compiler.passes.unroll import unroll_short_loops
from treadle.errors import Declined
from treadle.ir.primitives import MATHS

_SLOW = frozenset(["div", "sqrt", *MATHS])
_OWN_BINDINGS = 3
"""Serial code may need the scalars, the partials, and a buffer in which to size later launches."""


@dataclass
class Stage:
    """Serial code, which one invocation runs, and then perhaps a parallel loop."""

    runs: list[tuple[ir.Value, ir.Block]] = field(default_factory=list)
    """The serial code, as blocks that each run under a condition."""
    loop: ir.Parallel | None = None
    condition: ir.Value = ir.TRUE
    """The loop runs only if this holds."""
    bracket: Enter | Leave | None = None
    """A stage may end not with a loop, but with the start or the end of stages that repeat."""
    buffers: set[ir.Buffer] = field(default_factory=set)
    """The arrays that the serial code uses."""

    @property
    def gated_loop(self) -> ir.Parallel:
        """The stage's loop, with no iterations unless its condition holds."""
        assert self.loop
        first, *rest = self.loop.extents
        return replace(self.loop, extents=(ir.select(self.condition, first, 0), *rest))


class StagedFunction:
    """A function as a list of stages. Raises `Declined`.

    A number that crosses from stage to stage has a home in `SCALARS`, whose address `as_address` may wrap.
    So have the parameters `on_device`, whose addresses the host passes. `move_arena` puts an arena there too.
    `deliver` leaves a result at the address that the host has passed for it.
    """

    def __init__(
        self,
        function: ir.Function,
        reporter: Reporter,
        on_device: Collection[ir.Param] = (),
        storage_buffers: int = 1 << 16,
        move_arena: Callable[[ir.Block, ir.Buffer], ir.Block] | None = None,
        as_address: Callable[[ir.Const], ir.Value] = lambda constant: constant,
        deliver: Callable[[ir.Value, ir.Value], ir.Block] = memory.store_scalar,
    ) -> None:
        self._storage_buffers = storage_buffers
        self._bindings = bindings = max(storage_buffers - _OWN_BINDINGS, 1)
        """How many of the call's arrays one shader can be sure to bind."""
        self._homes: dict[ir.Value | ir.Var, ir.Value] = {x: ir.Param(x.name, ir.I32) for x in on_device}
        addresses = tuple(ir.Param("result", ir.I32) for _ in function.results)
        passed = [self._homes.get(param, param) for param in function.params]
        self.params = (*(param for param in passed if isinstance(param, ir.Param)), *addresses)
        """What the host passes: the function's parameters, then where to leave each result."""
        body = unroll_short_loops(as_device_loops(function.body))
        for address, result in zip(addresses, function.results, strict=True):
            body += deliver(address, result)
        body = simplify(replace(function, body=flatten_checks(body, reporter), results=())).body
        self.words = 0
        """How many words of `SCALARS` it needs for itself."""
        for buffer in function.buffers:
            if buffer.is_arena and move_arena:
                body, self.words = move_arena(body, buffer), buffer.itemsize // 4

        self.stages = [Stage()]
        written = {buffer.memory for buffer in Effects(body).written}
        self._constant = {buffer for buffer in function.buffers if buffer.memory not in written}
        self._repeated: set[ir.Load] = set()
        """Loads that each dispatch repeats for itself, which saves a dispatch that would make them first."""
        sequence = FlatSequence(body, bindings)
        self._direct = sequence.direct
        self._changed: set[ir.Var] = set()
        """The variables that the last block of serial code has set."""
        for item in sequence.items:
            self._place(*item)
        self._assign_homes(as_address)

    def _place(self, condition: ir.Value, statement: ir.Statement) -> None:
        statement = self._within_bindings(condition, statement)
        stage = self.stages[-1]
        if isinstance(statement, ir.Parallel):
            before = self.stages[-2].loop if len(self.stages) > 1 else None
            if type(statement) is ir.Parallel and (stage.runs or (before and before.reductions)):
                statement = self._without_slow_invariants(statement)
            stage.loop, stage.condition = statement, condition
        elif isinstance(statement, (Enter, Leave)):
            stage.bracket = statement
        elif isinstance(statement, ir.Load) and condition is ir.TRUE and self._is_repeatable(statement):
            self._repeated.add(statement)
        else:
            self._add_to_run(condition, statement)
        if stage.loop or stage.bracket:
            self.stages.append(Stage())

    def _add_to_run(self, condition: ir.Value, statement: ir.Statement) -> None:
        if not self._fits(statement):
            self.stages.append(Stage())
        stage = self.stages[-1]
        if not (stage.runs and stage.runs[-1][0] is condition):
            stage.runs.append((condition, []))
            self._changed.clear()
        run = stage.runs[-1][1]
        run += (*self._late_reads(statement, run), statement)
        self._changed.update(Effects([statement]).assigned)
        stage.buffers.update(self._buffers_of(statement))

    def _repeated_in(self, statement: ir.Statement) -> list[ir.Load]:
        leaves = ir.free_values([statement]) if self._repeated else ()
        return [leaf for leaf in leaves if isinstance(leaf, ir.Load) and leaf in self._repeated]

    def _buffers_of(self, statement: ir.Statement) -> set[ir.Buffer]:
        return {*Effects([statement]).accesses, *(load.buffer for load in self._repeated_in(statement))}

    def _within_bindings(self, condition: ir.Value, statement: ir.Statement) -> ir.Statement:
        """If it has too many arrays to bind, the single numbers that it reads come through `SCALARS`.

        A count is such a number, so any number of counts cost a shader one binding.
        """
        room = self._bindings
        if isinstance(statement, ir.Parallel):
            room = self._storage_buffers - 1 - bool(statement.reductions)
        arrays = {each for each in self._buffers_of(statement) if each.space == "storage"}
        if len(arrays - memory.OWN_VIEWS.keys()) <= room or isinstance(statement, ir.Value):
            return statement
        written = {buffer.memory for buffer in Effects([statement]).written}
        inside = (each for each in ir.walk([statement]) if isinstance(each, ir.Load) and _is_single(each))
        earlier: dict[ir.Value, ir.Value] = {}
        for load in (*self._repeated_in(statement), *inside):
            if load.buffer.memory not in written:
                earlier[load] = moved = replace(load)
                self._add_to_run(condition, moved)
        return Omitter(earlier, earlier).block([statement])[0]

    def _late_reads(self, statement: ir.Statement, run: ir.Block) -> list[ir.Get]:
        """A run makes its direct reads as it starts, which is too early for a variable that it has set."""
        return [
            leaf
            for leaf in (ir.free_values([statement]) if self._direct and self._changed else ())
            if isinstance(leaf, ir.Get) and leaf in self._direct and leaf.var in self._changed
            if leaf not in run
        ]

    def _without_slow_invariants(self, loop: ir.Parallel) -> ir.Parallel:
        """Moves slow operations that no iteration changes into the serial code, which must run anyway.

        An exact division, for one, takes over a hundred instructions.
        """
        invariant = set(ir.free_values([loop])) - self._repeated
        slow: set[ir.Value] = set()
        used = ir.roots(loop.body)
        for value in ir.postorder(used):
            if isinstance(value, ir.Op) and invariant.issuperset(value.args):
                invariant.add(value)
                if value.name in _SLOW or not slow.isdisjoint(value.args):
                    slow.add(value)
            else:
                used += value.args
        hoisted: dict[ir.Value, ir.Value] = {}
        for value in dict.fromkeys(each for each in used if each in slow and not each.static):
            hoisted[value] = read = ir.Get(var := ir.Var("invariant", value.type))
            self._place(ir.TRUE, ir.Set(var, value))
            self._place(ir.TRUE, read)
        return replace(loop, body=ir.Rewriter(hoisted).block(loop.body)) if hoisted else loop

    def _fits(self, statement: ir.Statement) -> bool:
        """Whether the last stage's shader can bind what the statement needs too."""
        held = self.stages[-1].buffers
        both = held | self._buffers_of(statement)
        if not held or both == held or any(buffer.space == "local" for buffer in held):
            return True
        return len(both) <= self._bindings and len({buffer.memory for buffer in both}) == len(both)

    def _is_repeatable(self, load: ir.Load) -> bool:
        return load.buffer in self._constant and all(map(self.is_on_host, ir.inputs(load)))

    def _assign_homes(self, as_address: Callable[[ir.Const], ir.Value]) -> None:
        runs = [ir.If(condition, block) for stage in self.stages for condition, block in stage.runs]
        loops = [ir.If(stage.condition, [stage.loop]) for stage in self.stages if stage.loop]
        free = (leaf for each in runs + loops for leaf in ir.free_values([each]) if not leaf.static)
        crossing = [x.var if isinstance(x, ir.Get) and x in self._direct else x for x in free]
        brackets = (stage.bracket for stage in self.stages)
        crossing += (each.running for each in brackets if isinstance(each, Enter) and each.running)
        effects = [Effects([each]) for each in runs]
        users = Counter(var for each in effects for var in {**each.read, **each.assigned})
        crossing += (var for var, count in users.items() if count > 1)
        for buffer, count in Counter(buffer for stage in self.stages for buffer in stage.buffers).items():
            if count > 1 and buffer.space == "local":
                raise Declined(f"the local array `{buffer.name}` is used on both sides of a parallel loop")
        for thing in crossing:
            if thing not in self._homes and thing not in self._repeated:
                self._homes[thing] = as_address(ir.const(ir.I32, self.words))
                self.words += word_count(thing.type)

    def address_of(self, var: ir.Var) -> int:
        return int(ir.number_of(ConstantFolder().value(self._homes[var])) or 0)

    def is_on_host(self, value: ir.Value) -> bool:
        return value.static and self._homes.keys().isdisjoint(ir.leaves([value]))

    def _spill(self, value: ir.Value, computed: ir.Value) -> ir.Block:
        """Leaves a value where other dispatches look for it, if any does."""
        return memory.store_scalar(self._homes[value], computed) if value in self._homes else []

    def fetch(self, block: ir.Block) -> ir.Block:
        """Returns the block, after loads of whatever it uses from other dispatches."""
        rewriter = _Router(self._homes)
        for leaf in ir.free_values(block):
            if leaf in self._homes:
                rewriter.mapping[leaf] = memory.load_scalar(rewriter.out, self._homes[leaf], leaf.type)
            elif isinstance(leaf, ir.Get):
                rewriter.statement(leaf)
            elif isinstance(leaf, ir.Load):
                rewriter.emit(rewriter.copy(leaf))
        rewriter.extend(block)
        return rewriter.out

    def serial_code(self, stage: Stage) -> ir.Block:
        code: ir.Block = []
        for condition, block in stage.runs:
            spills = [spill for x in block if isinstance(x, ir.Value) for spill in self._spill(x, x)]
            code += self.fetch([ir.If(condition, block + spills)])
        return code

    def outline_of_reductions(self, stage: Stage) -> ir.Block:
        """Returns all that `after_reductions` takes from the stage, in a form that is quick to compare."""
        loop = replace(stage.gated_loop, body=[])
        return self.fetch([loop, *(spill for each in ir.outputs(loop) for spill in self._spill(each, each))])

    def store_reductions(self, stage: Stage, root: Node) -> ir.Block:
        """Returns code that leaves the results of the stage's reductions, given the root of their tree."""
        reductions = stage.gated_loop.reductions
        initial = tuple(value for reduction in reductions for value in reduction.initial)
        results = [slot for reduction in reductions for slot in reduction.results]
        pairs = zip(results, Tree(reductions).merge(initial, root), strict=True)
        return [each for pair in pairs for each in self._spill(*pair)]

    def after_reductions(
        self,
        stage: Stage,
        geometry: Geometry,
        then: ir.Block,
        gather: Callable[..., Node] = Tree.gather_partials,
    ) -> ir.Block:
        """Returns code in which a workgroup folds the roots of the stage's tiles, then runs `then` once."""
        loop, code = stage.gated_loop, ir.Block()
        tree = Tree(loop.reductions, geometry.lanes)
        node = gather(tree, code, geometry.tiles(loop.extents), geometry.workgroup)
        code += tree.across_workgroup(
            node, geometry.workgroup, lambda x: self.store_reductions(stage, x) + then
        )
        return self.fetch(code)


def _is_single(load: ir.Load) -> bool:
    """Whether it reads a fixed place in an array of one element, which is safe on any path."""
    is_fixed = all(isinstance(each, ir.Const) for each in ir.inputs(load))
    return is_fixed and load.buffer.space == "storage" and load.buffer.shape == (ir.ONE,)


class _Router(ir.Rewriter):
    """Turns the uses of variables that have homes into accesses to memory."""

    def __init__(self, homes: dict[ir.Value | ir.Var, ir.Value]) -> None:
        super().__init__()
        self._homes = homes

    def statement(self, statement: ir.Statement) -> None:
        if isinstance(statement, ir.Get) and statement.var in self._homes:
            self.mapping[statement] = memory.load_scalar(self.out, self._homes[statement.var], statement.type)
        elif isinstance(statement, ir.Set) and statement.var in self._homes:
            self.out += memory.store_scalar(self._homes[statement.var], self.value(statement.value))
        else:
            super().statement(statement)
