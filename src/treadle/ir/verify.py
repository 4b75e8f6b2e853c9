"""Checks that a function keeps the IR's rules of scope, type and nesting."""

from __future__ import annotations

from collections.abc import Iterable

from treadle import ir
from treadle.ir.primitives import is_well_typed

_FLOAT_ATOMICS = ("add", "sum", "min", "max")
_ATOMIC_ARITIES = {
    "sum": 1,
    **dict.fromkeys(["add", "sub", "min", "max", "and", "or", "xor", "exchange"], 1),
    "load": 0,
    "compare_exchange": 2,
}
_SUBGROUP_OPERANDS = {
    **dict.fromkeys(
        ["add", "min", "max", "inclusive_add", "exclusive_add"], ((ir.I32,), (ir.U32,), (ir.F32,))
    ),
    **dict.fromkeys(["and", "or", "xor"], ((ir.I32,), (ir.U32,))),
    **dict.fromkeys(["any", "all", "ballot"], ((ir.BOOL,),)),
    **dict.fromkeys(["broadcast", "shuffle"], ((ir.I32, ir.U32), (ir.U32, ir.U32), (ir.F32, ir.U32))),
}


class MalformedError(Exception):
    """A bug in the pass that made the function."""


def verify(function: ir.Function) -> None:
    for thing in verify_part(function):
        if isinstance(thing, ir.Value):
            raise MalformedError(f"{thing!r} is out of scope")
        raise MalformedError(f"{thing.name} is not passed")


def verify_part(function: ir.Function) -> list[ir.Value | ir.Buffer]:
    """For a function whose signature or enclosing loop is still to come.

    It gives the parameters, loop indices and storage buffers that the function uses and defines nowhere.
    """
    return _Verifier(function).run()


class _Verifier:
    def __init__(self, function: ir.Function) -> None:
        self._function = function
        self._buffers = set(function.buffers)
        self._seen: set[ir.Statement] = set()
        self._scope: dict[ir.Value, None] = dict.fromkeys(function.params)
        """In the order of definition, so that a block's own values can be dropped when it ends."""
        self._slots: set[ir.Value] = set()
        self._undefined: dict[ir.Value | ir.Buffer, None] = {}
        self._parallel: ir.Parallel | None = None
        self._is_private: dict[ir.Var | ir.Buffer, bool] = {}

    def run(self) -> list[ir.Value | ir.Buffer]:
        function = self._function
        _require(len(self._scope) == len(function.params), "a parameter is passed twice")
        _require(len(self._buffers) == len(function.buffers), "a buffer is passed twice")
        self._extend(function.body, in_loop=False)
        self._use(function.results)
        for slot in self._slots.intersection(self._undefined):
            raise MalformedError(f"{slot!r} is out of scope")
        return list(self._undefined)

    def _use(self, values: Iterable[ir.Value]) -> None:
        scope = self._scope
        for value in ir.postorder(values, scope):
            if isinstance(value, ir.Op):
                _verify_operation(value)
            elif isinstance(value, ir.Statement):
                raise MalformedError(f"the value of a {type(value).__name__} is out of scope")
            elif not isinstance(value, (ir.Const, ir.Builtin)):
                self._undefined[value] = None
            scope[value] = None

    def _define(self, slots: Iterable[ir.Slot]) -> None:
        for slot in slots:
            _require(slot not in self._scope, f"{slot!r} is defined where it is already in use")
            self._slots.add(slot)
            self._scope[slot] = None

    def _block(self, block: ir.Block, in_loop: bool, defined: Iterable[ir.Slot] = ()) -> None:
        count = len(self._scope)
        self._define(defined)
        self._extend(block, in_loop)
        while len(self._scope) > count:
            self._scope.popitem()

    def _extend(self, block: ir.Block, in_loop: bool) -> None:
        for statement in block:
            if statement in self._seen:
                raise MalformedError(f"a {type(statement).__name__} stands in two places")
            self._seen.add(statement)
            self._use(ir.inputs(statement))
            if not _is_well_typed(statement):
                raise MalformedError(f"a {type(statement).__name__} has operands of the wrong type")
            if statement.nested:
                self._compound(statement, in_loop)
            else:
                self._simple(statement, in_loop)

    def _simple(self, statement: ir.Statement, in_loop: bool) -> None:
        match statement:
            case ir.Get() | ir.Set():
                self._touch(statement.var)
            case ir.Access():
                self._access(statement)
            case ir.SubroutineCall():
                _require(not self._parallel, "a subroutine is called in a parallel loop")
                self._undefined |= {each: None for each in statement.buffers if each not in self._buffers}
                self._define(statement.results)
            case ir.Rule():
                self._define(statement.results)
            case ir.Fresh():
                _require(statement.buffer.space == "local", "only a local array can be made fresh")
            case ir.Break() | ir.Continue():
                _require(in_loop, "a jump has no loop")
            case ir.Barrier() | ir.Subgroup():
                # A shader is one invocation's code, so there they stand in no loop at all.
                _require(
                    type(self._parallel) is not ir.Parallel, "independent iterations wait for one another"
                )
        if isinstance(statement, ir.Value):
            self._scope[statement] = None

    def _compound(self, statement: ir.Statement, in_loop: bool) -> None:
        if isinstance(statement, (ir.Parallel, ir.DeviceLoop)):
            _require(not self._parallel, f"a {type(statement).__name__} stands in a parallel loop")
        if isinstance(statement, ir.Parallel):
            self._parallel_loop(statement)
        elif isinstance(statement, ir.For):
            self._block(statement.body, True, [statement.index])
        else:
            may_jump = isinstance(statement, ir.Loop) or (in_loop and not isinstance(statement, ir.Attempt))
            for inner in ir.blocks(statement):
                self._block(inner, may_jump)

    def _parallel_loop(self, loop: ir.Parallel) -> None:
        self._parallel = loop
        self._block(loop.body, False, loop.counters)
        assigned = _always_assigned(loop.body)
        for reduction in loop.reductions:
            _verify_reduction(reduction)
            self._use(leaf for leaf in ir.postorder(reduction.merged) if leaf.static)
            for partial in reduction.partials:
                _require(partial in assigned, f"an iteration may leave no value in `{partial.name}`")
        self._parallel = None
        self._define(slot for reduction in loop.reductions for slot in reduction.results)

    def _touch(self, place: ir.Var | ir.Buffer) -> None:
        is_private = self._parallel is not None
        if self._is_private.setdefault(place, is_private) is not is_private:
            raise MalformedError(
                f"`{place.name}` is private to an iteration, and is used outside its loop too"
            )

    def _access(self, access: ir.Access) -> None:
        buffer, storage, offset = access.buffer, access.storage, ir.number_of(access.offset)
        # Iterations may read a table that was filled before their loop.
        if buffer.space == "local" and not (self._parallel and isinstance(access, ir.Load)):
            self._touch(buffer)
        elif buffer.space == "storage" and buffer not in self._buffers:
            self._undefined[buffer] = None
        is_punned = isinstance(access, ir.Atomic) and buffer.unit and buffer.unit.size == storage.size
        if buffer.unit not in (None, storage) and not (is_punned and storage.is_int):
            raise MalformedError(f"`{buffer.name}` is used as another type than it has")
        if offset is not None and not 0 <= offset <= buffer.itemsize - storage.size:
            raise MalformedError(f"an offset is past its element of `{buffer.name}`")
        _require(not offset or offset % storage.size == 0, "an offset is not aligned")
        if isinstance(access, ir.Atomic):
            suits = access.operation in _FLOAT_ATOMICS if storage.is_float else storage.size in (4, 8)
            _require(
                suits
                and len(access.operands) == _ATOMIC_ARITIES[access.operation]
                and buffer.space != "local",
                f"an atomic `{access.operation}` does not suit `{buffer.name}`",
            )


def _verify_operation(operation: ir.Op) -> None:
    name = operation.name
    if not is_well_typed(name, operation.type, [arg.type for arg in operation.args]):
        raise MalformedError(f"`{name}` has operands of the wrong type")
    if name == "lane":
        _require(ir.number_of(operation.args[1]) in range(4), "a lane is not a constant from 0 to 3")


def _verify_reduction(reduction: ir.Reduction) -> None:
    r = reduction
    rows = {
        tuple(each.type for each in row)
        for row in (r.partials, r.identity, r.left, r.right, r.merged, r.initial, r.results)
    }
    _require(len(rows) == 1 and r.partials, "the parts of a reduction differ in number or type")
    _require(all(isinstance(each, ir.Const) for each in r.identity), "a reduction's identity is no constant")
    for value in ir.postorder(r.merged, {*r.left, *r.right}):
        if isinstance(value, ir.Op):
            _verify_operation(value)
        else:
            _require(value.static, "a reduction merges with something other than its two neighbours")


def _always_assigned(block: ir.Block) -> set[ir.Var]:
    """The variables that a parallel loop's body sets on every path on which no check fails."""
    found: set[ir.Var] = set()
    for statement in block:
        if isinstance(statement, ir.Set):
            found.add(statement.var)
        elif isinstance(statement, ir.Attempt):
            found |= _always_assigned(statement.body)
        elif isinstance(statement, ir.If):
            found |= _always_assigned(statement.then) & _always_assigned(statement.otherwise)
    return found


def _is_well_typed(statement: ir.Statement) -> bool:
    match statement:
        case ir.Get():
            return statement.type is statement.var.type
        case ir.Set():
            return statement.value.type is statement.var.type
        case ir.Access():
            return _is_well_typed_access(statement)
        case ir.If():
            return statement.condition.type is ir.BOOL
        case ir.Check():
            fields = [field.type for field in statement.site.fields]
            return (
                statement.condition.type is ir.BOOL and [value.type for value in statement.values] == fields
            )
        case ir.Bound():
            return statement.index.type.is_int and statement.extent.type is ir.I32
        case ir.For():
            return statement.index.type.is_int and all(
                value.type is statement.index.type for value in ir.inputs(statement)
            )
        case ir.Attempt():
            return all(value.type is ir.I32 for value in ir.inputs(statement))
        case ir.Parallel():
            return (
                len(statement.extents) == len(statement.counters) > 0
                and all(value.type is ir.I32 for value in (*statement.extents, *statement.counters))
                and not (isinstance(statement, ir.Workgroups) and statement.reductions)
            )
        case ir.SubroutineCall(function=callee):
            given, taken = (*statement.arguments, *statement.results), (*callee.params, *callee.results)
            is_whole = len(statement.buffers) == len(callee.buffers)
            return is_whole and [each.type for each in given] == [each.type for each in taken]
        case ir.Subgroup():
            return (
                tuple(value.type for value in statement.operands) in _SUBGROUP_OPERANDS[statement.operation]
            )
    return True


def _is_well_typed_access(access: ir.Access) -> bool:
    values: tuple[ir.Value, ...] = ()
    if isinstance(access, ir.Store):
        values = (access.value,)
    elif isinstance(access, ir.Atomic):
        values = access.operands
    elif isinstance(access, ir.Load):
        values = (access,)
    return (
        len(access.indices) == len(access.buffer.shape)
        and all(value.type is ir.I32 for value in (*access.indices, access.offset))
        and all(value.type is access.storage.loaded for value in values)
    )


def _require(holds: object, complaint: str) -> None:
    if not holds:
        raise MalformedError(complaint)
