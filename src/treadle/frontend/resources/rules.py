"""The rules for structured resources that take a whole loop, or a whole function, to check."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from treadle import ir
from treadle.errors import CompileError, RaceError, Span

_FAMILIES = {"sub": "add", **{name: name for name in ("add", "min", "max", "and_", "or_", "xor")}}
"""The updates whose order cannot show, as long as a loop keeps to one family."""
_RESERVATIONS = ("append", "claim")
_UNORDERED = (
    "write the outermost loop as `for i in td.unordered(n)`; what depends on the order then varies from run "
    "to run"
)

_Loop = ir.For | ir.Loop


class Use(NamedTuple):
    resource: str
    operation: str
    """The method that the author called, or `count`."""


class Uses:
    """A log of what a function does with its structured resources, which the rules below check."""

    def __init__(self) -> None:
        self.by_statement: dict[ir.Statement, Use] = {}
        self.kinds: dict[ir.Buffer, str] = {}
        """For the buffer of each resource, whether it is a `workspace`, `atomics` or an `append list`."""
        self.slots: dict[ir.Statement, tuple[ir.Statement, Span]] = {}
        """For each store through a slot: the claim that made the slot, and where the store is."""
        self.strays: dict[str, str] = {}
        """For each counter that claims slots of a workspace other than its target, that workspace."""

    def note(self, statement: ir.Statement, resource: str, operation: str) -> None:
        self.by_statement[statement] = Use(resource, operation)


def check_function(function: ir.Function, uses: Uses) -> None:
    """Checks the rules that hold in kernels, entries and shaders alike."""
    for counter, workspace in uses.strays.items():
        raise TypeError(
            f"`{function.name}`, parameter `{counter}`: it claims slots of `{workspace}`, which is not this "
            f"counter's target; pass its target, or a counter made by td.counter(target={workspace})"
        )
    if uses.slots:
        _spend_slots(function.body, uses, set(), set(), set())
    for store in ir.walk(function.body) if uses.kinds else ():
        if (
            isinstance(store, ir.Store)
            and not store.reserved
            and uses.kinds.get(store.buffer) == "append list"
        ):
            raise CompileError(
                f"the elements of the append list `{store.buffer.name}` cannot be assigned",
                store.span,
                "To change elements, keep them in a td.Workspace, and claim its slots with a counter. To add "
                f"one more at the end, use `{store.buffer.name}.append(value)`.",
            )


def _spend_slots(
    block: ir.Block, uses: Uses, made: set[ir.Statement], spent: set[ir.Statement], outer: set[ir.Statement]
) -> set[ir.Statement]:
    """Refuses a second use of a slot, and gives those now used. `outer` were claimed outside this loop."""
    for statement in block:
        if statement in uses.slots:
            claim, span = uses.slots[statement]
            if claim in spent or claim in outer:
                where = "in a loop that does not claim it" if claim in outer else "a second time"
                raise CompileError(
                    f"a slot can be used only once, and here it is used {where}",
                    span,
                    "To keep every value, claim a new slot for each store. To keep only the last, hold it in "
                    "a local and store that once.",
                )
            spent = spent | {claim}
        elif isinstance(statement, ir.If):
            arms = [(_spend_slots(arm, uses, made, spent, outer), arm) for arm in ir.blocks(statement)]
            spent = spent.union(*(after for after, arm in arms if not ir.ends_in_jump(arm)))
        elif isinstance(statement, _Loop):
            _spend_slots(statement.body, uses, made, spent, set(made))
        elif statement in uses.by_statement:
            made.add(statement)
    return spent


def apply_to_loops(function: ir.Function, uses: Uses) -> ir.Function:
    """Checks a kernel's top-level loops, and makes those that use a resource parallel or an error."""
    if not (uses.kinds or uses.by_statement):
        return function
    racing: set[ir.Statement] = set()
    for loop in _outermost_loops(function.body):
        if loop not in uses.by_statement:
            rules = _LoopRules(loop, uses)
            rules.check()
            racing.update(each for each in rules.accesses if each.buffer in rules.written)
            if loop.mode in ("range", "quiet") and rules.uses_a_resource():
                loop.mode = "required"
    return _PlainLoads(racing).function(function)


def with_plain_loads(function: ir.Function) -> ir.Function:
    """Makes an entry or a shader read the atomics that it never updates as an ordinary array.

    WebGPU binds atomics as writable, and the same Resident could then not be bound for another parameter.
    """
    accesses = [each for each in ir.walk(function.body) if isinstance(each, ir.Access)]
    written = {each.buffer for each in accesses if not _only_reads(each)}
    if not any(isinstance(each, ir.Atomic) and each.buffer not in written for each in accesses):
        return function
    return _PlainLoads({each for each in accesses if each.buffer in written}).function(function)


def _outermost_loops(block: ir.Block) -> Iterator[_Loop]:
    for statement in block:
        if isinstance(statement, _Loop):
            yield statement
        else:
            for inner in ir.blocks(statement):
                yield from _outermost_loops(inner)


class _PlainLoads(ir.Rewriter):
    """Turns atomic loads that race with no update into ordinary ones, which may be shared or vectorised."""

    def __init__(self, racing: set[ir.Statement]) -> None:
        super().__init__()
        self._racing = racing

    def statement(self, statement: ir.Statement) -> None:
        if isinstance(statement, ir.Atomic) and _only_reads(statement) and statement not in self._racing:
            place = (statement.buffer, self.values(statement.indices), statement.offset, statement.storage)
            self.mapping[statement] = self.emit(ir.Load(*place, span=statement.span))
        else:
            super().statement(statement)


def _only_reads(access: ir.Access) -> bool:
    return access.operation == "load" if isinstance(access, ir.Atomic) else isinstance(access, ir.Load)


def _quoted(access: ir.Access, beside: ir.Access | None = None) -> str:
    assert access.span
    is_elsewhere = beside and beside.span and beside.span[:2] != access.span[:2]
    return f"`{access.span.text}`" + (f" (line {access.span.line})" if is_elsewhere else "")


class _LoopRules:
    def __init__(self, loop: _Loop, uses: Uses) -> None:
        self._loop = loop
        self._uses = uses
        self._inside = {
            each: uses.by_statement[each] for each in ir.walk(loop.body) if each in uses.by_statement
        }
        self.accesses = [each for each in ir.walk(loop.body) if isinstance(each, ir.Access)]
        self.written = {each.buffer for each in self.accesses if not _only_reads(each)}

    def uses_a_resource(self) -> bool:
        noted, kinds = self._uses.by_statement, self._uses.kinds
        bounds = [leaf for leaf in ir.leaves(ir.inputs(self._loop)) if isinstance(leaf, ir.Load)]
        return any(
            each.buffer in kinds or (each in noted and noted[each].resource)
            for each in self.accesses + bounds
        )

    def check(self) -> None:
        for statement, (resource, operation) in self._inside.items():
            assert isinstance(statement, (ir.Access, ir.For))
            if operation in ("clear", "reset"):
                raise RaceError(
                    f"`{resource}.{operation}()` cannot stand in a loop, whose other iterations may use it",
                    statement.span,
                    "If once is enough, move it before the loop, to the kernel's top level, or call it on "
                    "the host. If every iteration must start afresh, make the loop's body a kernel, and call "
                    "that from a Python loop or a td.loop.",
                )
            if self._loop.mode != "unordered" and operation not in (*_FAMILIES, "load", "count"):
                raise RaceError(
                    f"`{resource}.{operation}` exposes order, so it is allowed only in td.unordered",
                    statement.span,
                    f"If any order will do, {_UNORDERED}."
                    + " td.compact keeps values in their order." * (operation in _RESERVATIONS),
                )
        for buffer in dict.fromkeys(each.buffer for each in self.accesses if each.buffer in self.written):
            accesses = [each for each in self.accesses if each.buffer is buffer]
            kind = self._uses.kinds.get(buffer)
            if kind == "atomics":
                self._one_family(accesses)
            elif kind == "workspace":
                self._one_role(accesses)
            else:
                self._unread_while_filled(accesses)

    def _one_family(self, accesses: list[ir.Access]) -> None:
        if self._loop.mode == "unordered":
            return
        first = next(each for each in accesses if not _only_reads(each))
        name, operation = self._inside[first]
        for access in accesses:
            other = self._inside[access].operation
            if _FAMILIES.get(other) != _FAMILIES[operation]:
                raise RaceError(
                    f"this loop uses both `{operation}` and `{other}` on the atomics `{name}`, so the result "
                    "would depend on the order of its iterations",
                    access.span,
                    f"If every `{operation}` may come before every `{other}`, or after, split it into two "
                    f"loops. If any order will do, {_UNORDERED}. For the result of running in order, use an "
                    "Array in a loop over `range`.",
                )

    def _one_role(self, accesses: list[ir.Access]) -> None:
        name = accesses[0].buffer.name
        write = next(each for each in accesses if isinstance(each, ir.Store))
        for access in accesses:
            is_reserved = isinstance(access, ir.Store) and access.reserved
            if write.reserved or is_reserved:
                if write.reserved != is_reserved:
                    raise RaceError(
                        f"this loop stores to the workspace `{name}` through slots, and also uses it as "
                        f"{_quoted(access if write.reserved else write, access)}",
                        access.span,
                        "A workspace has one role in a loop. If the indexed elements may be used before all "
                        "the slots are filled, or after, use two loops.",
                    )
            elif isinstance(access, ir.Store) and not self._is_own(access):
                raise self._not_owned(access)
        for access in () if write.reserved else accesses:
            if not self._is_own(access):
                raise RaceError(
                    f"this loop gathers from the workspace `{name}` as {_quoted(access)}, and also writes "
                    f"{_quoted(write, access)}",
                    access.span,
                    f"If every iteration should see `{name}` as it was before the loop, use two loops: one "
                    "that gathers into another array, then one that writes. If an iteration needs what an "
                    "earlier one wrote, that changes the result: use an Array in a loop over `range`, or "
                    "td.inclusive_scan for a running sum.",
                )

    def _not_owned(self, store: ir.Store) -> RaceError:
        name = store.buffer.name
        index = self._loop.index.name if isinstance(self._loop, ir.For) else "i"
        return RaceError(
            f"a loop may write the workspace `{name}` only at its own index, not as {_quoted(store)}",
            store.span,
            f"Use an Array, which may be written anywhere. Or loop over the elements of `{name}`, and let "
            f"each iteration compute its own `{name}[{index}]`; to move elements so, use two loops, of which "
            "the first gathers. If any free place will do, claim a slot with a counter.",
        )

    def _is_own(self, access: ir.Access) -> bool:
        (bound,) = access.indices
        index = bound.index if isinstance(bound, ir.Bound) else bound
        while ir.is_op(index, "cast") and index.args[0].type.is_int:
            index = index.args[0]
        return isinstance(self._loop, ir.For) and index is self._loop.index

    def _unread_while_filled(self, accesses: list[ir.Access]) -> None:
        """Refuses reading a list in a loop that fills it. Any index reads the header, so that is enough."""
        fillers = [self._inside[each] for each in accesses if each in self._inside]
        for name, operation in (use for use in fillers if use.operation in _RESERVATIONS):
            for read in filter(_only_reads, accesses):
                is_list = operation == "append"
                does, subject = ("appends to", "it or its count") if is_list else ("claims slots with", "it")
                raise RaceError(
                    f"this loop {does} `{name}`, so it cannot also read {subject}, as {_quoted(read)} does",
                    read.span,
                    "To read what was there before the loop, or what is there after it, use two loops; an "
                    "earlier count can be kept in a local. For a position that grows in order, use "
                    "td.exclusive_scan or td.compact.",
                )
