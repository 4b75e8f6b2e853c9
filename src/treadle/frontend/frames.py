"""The frame of one inlined call, and how its locals are assigned, read, and merged where paths meet."""

from __future__ import annotations

import ast
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, TypeVar

from treadle import ir
from treadle.errors import CompileError, Span
from treadle.frontend import variables
from treadle.frontend.arrays import aliasing, memory
from treadle.frontend.builder import Builder
from treadle.frontend.conversions import Kind, join, kind_of
from treadle.frontend.scalars import accumulators
from treadle.frontend.source import Definition, writes
from treadle.frontend.values import UNNAMED, ArrayView, Data, Restricted, identical, is_of, outlives_block
from treadle.frontend.variables import UNKNOWN, LocalBinding, Web
from treadle.lang.types import FixedType, ValueType

Scope = dict[str, LocalBinding]
RESULT = "return"
"""The name under which a frame keeps its result. No local can have it."""


@dataclass
class OpenLoop:
    """A loop whose body is being translated, with the scopes at each `break` and `continue` so far."""

    heads: Scope
    """For each name that the body assigns, the binding that merges its values at the top of the body."""
    own: Mapping[str, int]
    """For each name that is unbound before the loop, how many assignments to it the loop has."""
    stopped: ir.Var | None
    """A flag that `break` sets, if the loop has several axes or an `else` and so needs to know."""
    breaks: list[Scope] = field(default_factory=list)
    continues: list[Scope] = field(default_factory=list)


class Frame:
    """The state of one call of the kernel or of a helper, while its body is translated in place."""

    def __init__(self, key: int, definition: Definition, owner: FunctionType | Frame) -> None:
        self.key = key
        self.definition = definition
        self.owner = owner
        """Where other names are found: a host function's closure and globals, or the enclosing frame."""
        self.module: str = (
            owner.module if isinstance(owner, Frame) else str(owner.__globals__.get("__name__"))
        )
        self.is_library = self.module.startswith("treadle.lang.")
        """Whether the code is the language's own. Errors in it are reported at the user's call."""
        self.is_array_library = self.module.startswith("treadle.lang.arrays.")
        """Whether the code is that of one of NumPy's functions. See `treadle.lang.arrays`."""
        self.numpy_rules: bool = owner.numpy_rules if isinstance(owner, Frame) else self.is_array_library
        """Whether numbers follow NumPy's rules for types here, as under `@td.jit`, or else a kernel's."""
        self.has_wide_defaults: bool = isinstance(owner, Frame) and owner.has_wide_defaults
        """Whether the dtypes `int` and `float` have 64 bits. The library does as its caller does."""
        self.caller: Frame | None = None
        self.call: Span | None = None
        self.stage: object = None
        """In the outermost frame of an entry or a shader, what tells its code where it is running."""
        self.functions: list[object] = []
        """The arguments that are functions, which tell recursion from nested use of one helper."""
        self.scope: Scope = {}
        self.is_live = True
        """Whether the current point can be reached. It is False after a jump."""
        self.loops: list[OpenLoop] = []
        self.declared: dict[str, Callable[[Any, str], Any]] = {}
        """For each annotated local, a function that converts a value to its type, or names it in an error."""
        self.bindings: dict[TypeVar, ValueType] = dict(owner.bindings) if isinstance(owner, Frame) else {}
        self.buffers: dict[tuple[str, ValueType], ir.Buffer] = {}
        self.result_annotation: Any = UNKNOWN
        self.receiver: str | None = None
        """The name of `self`, in a struct's method."""
        self.consumer: Callable[[Any], None] | None = None
        """In a generator, what translates the body of the loop that takes each item."""
        self.returns: list[tuple[Scope, Span]] = []
        self.returned = ir.Var("returned", ir.BOOL)
        self.last_exit: ir.Block | None = None
        """The block that holds the latest `return`."""
        self.tests_returned = False
        self.stored: list[tuple[str, Web]] = []
        """The webs that have been given variables, each with its local's name."""
        self.prologue: ir.Block = []

    def span(self, node: ast.AST) -> Span:
        return self.call if self.is_library and self.call else self.definition.span(node, self.call)

    def callers(self) -> Iterator[Frame]:
        """Yields this frame, and then those that it was called from."""
        frame: Frame | None = self
        while frame is not None:
            yield frame
            frame = frame.caller

    def loop_mode(self, written: ir.LoopMode) -> ir.LoopMode:
        if not self.is_array_library:
            is_quiet = written == "range" and self.has_wide_defaults
            return "plain" if self.is_library else "quiet" if is_quiet else written
        return "steps" if written == "range" else "scatter" if written == "unordered" else "array"

    def has_local(self, name: str) -> bool:
        return name in self.definition.parameters or name in self.definition.writes.assigned


def _subject(name: str) -> str:
    return "the result" if name == RESULT else f"`{name}`"


def _variables(b: Builder, frame: Frame, web: Web, name: str) -> tuple[ir.Var, ...]:
    if web.key not in b.variables:
        frame.stored.append((name, web))
        b.variables[web.key] = tuple(
            ir.Var(name, scalar) for scalar in variables.leaf_types(b, web.layout, web.key)
        )
    return b.variables[web.key]


def cleared(b: Builder, scope: Scope, names: Container[str] | None = None) -> ir.Block:
    """Gives statements that zero the current frame's variables which hold nothing in `scope`.

    The analyses cannot see that a flag keeps a path from reading such a variable. Without these statements
    they would take it to carry a value from an earlier iteration, and the loop would not be parallel.
    """
    return [
        ir.Set(variable, ir.const(variable.type, 0))
        for name, web in b.frame.stored
        if (names is None or name in names)
        and not (name in scope and b.inferred.webs.get(scope[name].key) is web)
        for variable in (*b.variables[web.key], *([b.flags[web.key]] if web.key in b.flags else []))
    ]


def without(frame: Frame, scope: Scope, skipped: Sequence[ast.AST]) -> Scope:
    """Gives the scope on a path that skips some code, if the kernel's arguments alone decide the skip.

    Earlier iterations then skipped it too, so they have left nothing in a name that only this code assigns.
    """
    if not frame.loops:
        return scope
    never = {
        name for name, times in writes(skipped).assigned.items() if frame.loops[0].own.get(name) == times
    }
    return {name: binding for name, binding in scope.items() if name not in never}


def _flag(b: Builder, frame: Frame, web: Web, name: str) -> ir.Var:
    if web.key not in b.flags:
        b.flags[web.key] = ir.Var(name, ir.BOOL)
        frame.prologue.append(ir.Set(b.flags[web.key], ir.FALSE))
    return b.flags[web.key]


def _restricted(b: Builder, name: str, value: Any, in_tuple: bool = False) -> Any:
    """Lets a resource or a slot refuse the name, or say what the name will stand for."""
    if isinstance(value, tuple):
        for item in value:
            _restricted(b, name, item, True)
    if not isinstance(value, Restricted):
        return value
    role = "parameter" if isinstance(b.node, ast.arg) else "item" if in_tuple else "local"
    return value.bound_to(b, name, "result" if name == RESULT else role)


def assign(b: Builder, name: str, value: Any, previous: Data | None = None) -> None:
    """Binds a local to a value. If only a part of it changes, `previous` is its whole old value."""
    frame = b.frame
    if name in frame.scope and isinstance(held := frame.scope[name].value, Restricted):
        held.replaced(b)
    given = value = _restricted(b, name, value)
    accumulators.note_assignment(b, name, value)
    if (
        isinstance(value, ArrayView)
        and value.buffer.name == UNNAMED
        and not frame.is_library
        and name != RESULT
    ):
        value.buffer.name = name
        if model := getattr(getattr(value.buffer, "pointer", None), "model", None):
            model.name = name
    if name in frame.declared:
        value = frame.declared[name](value, _subject(name))
    if name in frame.definition.writes.mutated and is_of(value, FixedType):
        value = memory.spill(b, name, value)
    binding = LocalBinding(b, name, value, [frame.scope[name]] if previous else [], assigned=value)
    frame.scope[name] = binding
    if previous:
        b.changes.setdefault((name, frame, b.node), []).append(binding)
    else:
        binding.is_copy = isinstance(value, Data) and all(isinstance(leaf, ir.Load) for leaf in value.leaves)
        aliasing.note_assignment(b, name, binding, given)
    web = b.inferred.webs.get(binding.key)
    if web is None:
        return
    try:
        leaves = variables.flatten(b, value, web.layout, web.key, _subject(name))
    except CompileError as error:
        b.errors.append(error)
        return
    span = b.span()
    kept = previous.leaves if previous and previous.type == value.type and not previous.weak else ()
    for position, (variable, leaf) in enumerate(zip(_variables(b, frame, web, name), leaves, strict=True)):
        if not kept or leaf is not kept[position]:
            b.emit(ir.Set(variable, leaf, span))
    if web.flagged:
        b.emit(ir.Set(_flag(b, frame, web, name), ir.TRUE, span))
    if any(name in loop.heads and b.inferred.webs.get(loop.heads[name].key) is web for loop in frame.loops):
        # Each update of a value that a loop carries reads it afresh, which keeps reductions plain.
        binding.value = UNKNOWN
    elif isinstance(web.layout, Kind) and not (web.layout.weak and web.layout.weak.is_literal):
        binding.value = variables.rebuild(b, web.layout, iter(leaves), web.key, [], _subject(name))


def read(b: Builder, frame: Frame, name: str) -> Any:
    binding = frame.scope.get(name)
    if binding is not None:
        b.seen.append(binding)
        if binding.value is UNKNOWN or binding.key in (b.inferred.stored or ()):
            b.reads[binding] = None
        if binding.value is not UNKNOWN:
            return aliasing.mentioned(b, binding.value, binding)
    web = b.inferred.webs.get(binding.key) if binding else None
    if binding and binding.guess and not web:
        # With nothing inferred yet, a guess lets this pass go on to find the other assignments.
        web = Web(b.fresh_key(), binding.guess[1], False)
    if not (binding and web):
        raise b.error(f"{_subject(name)} is read before it is assigned", "Give it a value before this line.")
    if name == RESULT:
        b.results.add(binding.key)
    span = b.span()
    if binding.key in b.inferred.unbound:
        assigned = b.emit(ir.Get(_flag(b, frame, web, name), span))
        b.check(assigned, UnboundLocalError, f"local `{name}` is read before it is assigned")
    leaves = [b.emit(ir.Get(variable, span)) for variable in _variables(b, frame, web, name)]
    b.late_checks.append((binding, web.layout, _subject(name), b.frame, b.node))
    values = variables.values_for(binding, web.layout)
    value = variables.rebuild(b, web.layout, iter(leaves), web.key, values, _subject(name))
    return aliasing.mentioned(b, value, binding)


def check_reads(b: Builder) -> None:
    """Checks, once all loops are closed, that no read chooses between compile-time values at run time."""
    for binding, layout, subject, frame, node in b.late_checks:
        b.frame, b.node = frame, node
        leaves = [ir.const(scalar, 0) for scalar in variables.leaf_types(b, layout, binding.key)]
        variables.rebuild(
            b, layout, iter(leaves), binding.key, variables.values_for(binding, layout), subject
        )


def check_changes(b: Builder) -> None:
    """Refuses a change to a copy that is never read, since its author meant to change the original."""
    seen = variables.sources_of(b.seen) if b.changes else set()
    for (name, frame, node), bindings in b.changes.items():
        if seen.isdisjoint(bindings) and any(each.is_copy for each in variables.sources_of(bindings)):
            b.frame, b.node = frame, node
            raise lost_change(b, name)


def lost_change(b: Builder, name: str) -> CompileError:
    return b.error(
        f"`{name}` is a copy, and nothing reads it after this change, so the change would be lost",
        f"Store `{name}` back in its array or return it, or change the element itself, as in `a[i].x = ...`.",
    )


def merge(b: Builder, scopes: Sequence[Scope], outer: Scope, condition: ir.Value | None = None) -> Scope:
    """Gives the scope where several paths meet, all of which began with the scope `outer`.

    If `condition` is given, there are two paths, and it is true on the first.
    """
    merged: Scope = {}
    changed: set[str] = set()
    for scope in scopes:
        merged |= scope
        changed.update(name for name, _ in scope.items() ^ outer.items())
    junction = object()
    for name in filter(changed.__contains__, merged):
        sources = [scope.get(name) for scope in scopes]
        merged[name] = binding = LocalBinding(b, name, UNKNOWN, sources, junction)
        values = [source.value if source else UNKNOWN for source in sources]
        if any(value is UNKNOWN for value in values):
            continue
        if all(identical(value, values[0]) for value in values):
            if condition is not None or outlives_block(values[0]):
                binding.value = variables.shared_value(b, values)
        elif condition is not None and condition.static and all(map(outlives_block, values)):
            binding.value = _selected(b, binding.key, condition, values)
    return merged


def _selected(b: Builder, key: int, condition: ir.Value, values: Sequence[Any]) -> Any:
    first, second = map(kind_of, values)
    kind = join(first, second) if first and second else None
    if not (first and kind) or variables.is_float_into_integer(first, kind):
        return UNKNOWN
    key = b.inferred.key(key, "selected")
    try:
        sides = [variables.flatten(b, value, kind, key, "") for value in values]
    except CompileError:
        # It is an error only if the local is read, and then its web reports it.
        return UNKNOWN
    leaves = (ir.select(condition, *pair) for pair in zip(*sides, strict=True))
    return variables.rebuild(b, kind, leaves, key, values, "")


def changes_in_place(binding: LocalBinding | None) -> bool:
    """Whether storing through a name changes the local itself, and not memory that it refers to."""
    if binding is None:
        return False
    values = variables.assignments(binding.reaching()) if binding.value is UNKNOWN else [binding.value]
    return any(isinstance(value, Data) for value in values)
