"""Checks that all the invocations that must reach a barrier or a subgroup operation together do so."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from treadle import ir
from treadle.compiler.analysis.effects import Effects
from treadle.errors import CompileError


class Divergence(IntEnum):
    """The largest group of invocations that is sure to agree on a value. A higher level diverges more."""

    WORKGROUP = 0
    SUBGROUP = 1
    INVOCATION = 2


class _Control(NamedTuple):
    level: Divergence
    cause: str = ""


_Holder = ir.Value | ir.Var | ir.Buffer
_UNIFORM = _Control(Divergence.WORKGROUP)
_PER_LANE = ("inclusive_add", "exclusive_add", "shuffle")


def require_uniform(launch: ir.Workgroups) -> None:
    """Raises `CompileError` for the first such statement that only some invocations may reach."""
    if any(isinstance(statement, (ir.Barrier, ir.Subgroup)) for statement in ir.walk(launch.body)):
        for error in _DivergenceAnalysis(launch).errors:
            raise error


def uniform_loops(launch: ir.Workgroups) -> dict[ir.Statement, Divergence]:
    """Returns the loops whose every iteration a whole workgroup or subgroup runs, and which of the two."""
    return _DivergenceAnalysis(launch).loops


class _DivergenceAnalysis:
    """Walks the body again and again, until no value is found to diverge further."""

    def __init__(self, launch: ir.Workgroups) -> None:
        self._launch = launch
        self._written = Effects(launch.body).written
        self._levels: dict[_Holder, Divergence] = dict.fromkeys(launch.counters[3:], Divergence.INVOCATION)
        self._exits: dict[ir.Statement, _Control] = {}
        """For each loop, how far its `break`s and `continue`s diverge."""
        self._operations: dict[ir.Value, Divergence] = {}
        self.errors: list[CompileError] = []
        self.loops: dict[ir.Statement, Divergence] = {}
        before = None
        while before != (before := (dict(self._levels), dict(self._exits))):
            self._operations, self.errors, self.loops = {}, [], {}
            self._block(self._launch.body, _UNIFORM, None, _UNIFORM)

    def _of(self, *values: ir.Value) -> Divergence:
        found = self._operations
        for value in ir.postorder(values, found):
            if self._tells_subgroups_apart(value):
                found[value] = Divergence.SUBGROUP
            else:
                found[value] = max((found[arg] for arg in value.args), default=self._held(value))
        return max((found[value] for value in values), default=Divergence.WORKGROUP)

    def _held(self, thing: _Holder) -> Divergence:
        return self._levels.get(thing, Divergence.WORKGROUP)

    def _tells_subgroups_apart(self, value: ir.Value) -> bool:
        """Recognises `index >> 5`, `index // 32` and `index < 64`, for subgroups of up to 32 lanes."""
        if not isinstance(value, ir.Op) or len(value.args) != 2:
            return False
        index, lanes = self._launch.local_index, self._launch.subgroup_size
        left, right = value.args
        edge = ir.number_of(right if left is index else left)
        if edge is None or (left is not index and right is not index):
            return False
        if left is not index:
            return value.name == "le" and edge % lanes == 0
        if value.name == "shr":
            return edge >= lanes.bit_length() - 1
        return value.name in ("floordiv", "lt") and edge % lanes == 0

    def _widen(self, thing: _Holder, *levels: Divergence) -> None:
        self._levels[thing] = max(self._held(thing), *levels)

    def _block(self, block: ir.Block, control: _Control, loop: ir.Statement | None, within: _Control) -> None:
        """`within` is the part of `control` that is due to branches inside `loop`."""
        for statement in block:
            given = self._of(*ir.inputs(statement))
            if isinstance(statement, ir.If):
                branch = _Control(given, "a branch, or an early `return`, on a value that differs among them")
                for arm in ir.blocks(statement):
                    self._block(arm, max(control, branch), loop, max(within, branch))
            elif isinstance(statement, (ir.For, ir.Loop)):
                line = f" at line {statement.span.line}" if statement.span else ""
                leaving = max(given, self._exits.get(statement, _UNIFORM).level)
                trips = _Control(leaving, f"the loop{line}, whose iterations differ among them")
                if isinstance(statement, ir.For):
                    self._widen(statement.index, given)
                if (level := max(control.level, leaving)) < Divergence.INVOCATION:
                    self.loops[statement] = level
                self._block(statement.body, max(control, trips), statement, _UNIFORM)
            elif isinstance(statement, (ir.Break, ir.Continue)) and loop:
                self._exits[loop] = max(self._exits.get(loop, within), within)
            elif isinstance(statement, ir.Attempt):
                self._block(statement.body, control, loop, within)
            else:
                self._simple(statement, given, control)

    def _simple(self, statement: ir.Statement, given: Divergence, control: _Control) -> None:
        match statement:
            case ir.Set():
                self._widen(statement.var, given, control.level)
            case ir.Get():
                self._widen(statement, self._held(statement.var))
            case ir.Bound():
                self._widen(statement, given)
            case ir.Store() if statement.buffer.space == "local":
                self._widen(statement.buffer, given, control.level)
            case ir.Load() if statement.buffer.space != "storage" or statement.buffer not in self._written:
                self._widen(statement, given, self._held(statement.buffer))
            case ir.Barrier() if control.level > Divergence.WORKGROUP:
                self._refuse(statement, "barrier", "workgroup", control.cause)
            case ir.Subgroup():
                self._subgroup(statement, control)
            case ir.Value():
                self._widen(statement, Divergence.INVOCATION)

    def _subgroup(self, statement: ir.Subgroup, control: _Control) -> None:
        if control.level > Divergence.SUBGROUP:
            self._refuse(statement, "subgroup operation", "subgroup", control.cause)
        if statement.operation == "broadcast" and self._of(statement.operands[1]) > Divergence.SUBGROUP:
            message = "the lane to broadcast from may differ among the lanes of a subgroup"
            self.errors.append(CompileError(message, statement.span, "Use `td.subgroup_shuffle`."))
        self._widen(
            statement, Divergence.INVOCATION if statement.operation in _PER_LANE else Divergence.SUBGROUP
        )

    def _refuse(self, statement: ir.Barrier | ir.Subgroup, name: str, group: str, cause: str) -> None:
        self.errors.append(
            CompileError(
                f"this {name} is under non-uniform control flow: every invocation of a {group} must reach "
                f"it, but it depends on {cause}",
                statement.span,
                f"Move the {name} out, and guard only the loads and stores. Control flow may depend on "
                "arguments, `td.group_id()`, and an element of a shared or read-only array that all pick.",
            )
        )
