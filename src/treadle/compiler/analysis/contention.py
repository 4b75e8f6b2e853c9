"""Finds the atomic updates and appends that a worker may collect privately, and then apply in one go."""

from __future__ import annotations

from typing import NamedTuple

from treadle import ir
from treadle.compiler.analysis.effects import Effects

_FAMILIES = {"add": "add", "sub": "add", "min": "min", "max": "max", "and": "and", "or": "or", "xor": "xor"}


def scatters(loop: ir.Parallel) -> dict[ir.Buffer, str]:
    """Returns the buffers that a loop only updates, in one way and ignoring the old value, with that way."""
    accesses = [access for access in ir.walk(loop.body) if isinstance(access, ir.Access)]
    if not any(isinstance(access, ir.Atomic) for access in accesses):
        return {}
    used = set(ir.leaves(ir.roots(loop.body)))
    found: dict[ir.Buffer, str] = {}
    for access in accesses:
        family = ""
        if isinstance(access, ir.Atomic) and access.storage is access.buffer.unit and access not in used:
            family = _FAMILIES.get(access.operation, "")
        if found.setdefault(access.buffer, family) != family:
            found[access.buffer] = ""
    return {buffer: family for buffer, family in found.items() if family and buffer.space == "storage"}


class Append(NamedTuple):
    """An atomic that takes a slot from a counter, and the stores that fill it. Nothing else uses the slot."""

    taken: ir.Atomic
    following: ir.Block
    """The statements after `taken` in its block, up to the one that holds the stores."""
    reads: ir.Block
    """The reads in `following`, at any depth, that make the value. They may run even if there is no room."""
    stores: list[ir.Store]

    @property
    def elements(self) -> ir.Buffer:
        return self.stores[0].buffer


def appends(body: ir.Block) -> list[Append]:
    """Returns the appends to lists whose counter and elements the body uses for nothing else."""
    statements = list(ir.walk(body))
    if not any(isinstance(each, ir.Store) and each.reserved for each in statements):
        return []
    users: dict[ir.Value, set[ir.Statement]] = {
        each: set() for each in statements if isinstance(each, ir.Atomic)
    }
    for statement in statements:
        for leaf in ir.leaves(ir.inputs(statement)):
            users.get(leaf, set()).add(statement)
    found = [
        append
        for block in (body, *(inner for each in statements for inner in ir.blocks(each)))
        for position, each in enumerate(block)
        if isinstance(each, ir.Atomic)
        and (append := _append_at(each, block[position + 1 :]))
        and users[each] <= set(ir.walk(append.following))
        and _is_self_contained(append)
    ]
    accesses = Effects(body).accesses

    def is_alone(append: Append) -> bool:
        buffers = (append.taken.buffer, append.elements)
        alike = [other for other in found if (other.taken.buffer, other.elements) == buffers]
        theirs = {inner for other in alike for inner in ir.walk([other.taken, *other.following])}
        return all(theirs.issuperset(accesses[buffer]) for buffer in buffers)

    return list(filter(is_alone, found))


def _append_at(taken: ir.Atomic, rest: ir.Block) -> Append | None:
    """Matches what the front end emits: a guard against wrapping, perhaps reads, then a guarded store."""
    if taken.operation != "add" or taken.operands != (ir.ONE,) or {*taken.indices, taken.offset} != {ir.ZERO}:
        return None
    first = rest[0] if rest else None
    if not (isinstance(first, ir.If) and len(first.then) == 1 and not first.otherwise):
        return None
    if not (isinstance(first.then[0], ir.Atomic) and first.then[0].buffer is taken.buffer):
        return None
    reads: ir.Block = []
    guard = _after_reads(rest[1:], reads)[:1]
    following = rest[: 2 + len(reads)]
    inside, conditions = guard, set()
    while len(inside) == 1 and isinstance(inside[0], ir.If) and not inside[0].otherwise:
        conditions.add(inside[0].condition)
        inside = _after_reads(inside[0].then, reads)
    stores = [each for each in inside if isinstance(each, ir.Store) and each.reserved]
    if len(conditions) != 1 or not stores or stores != inside:
        return None
    (has_room,) = conditions
    if not (
        ir.is_op(has_room, "lt") and has_room.args[0] is ir.cast(taken, ir.U32) and has_room.args[1].static
    ):
        return None
    is_whole = sum(store.storage.size for store in stores) == stores[0].buffer.itemsize
    fits = is_whole and all(store.indices == (taken,) for store in stores)
    return Append(taken, following, reads, stores) if fits else None


def _after_reads(block: ir.Block, reads: ir.Block) -> ir.Block:
    count = next((at for at, each in enumerate(block) if not isinstance(each, (ir.Load, ir.Get))), len(block))
    reads += block[:count]
    return block[count:]


def _is_self_contained(append: Append) -> bool:
    values = [*ir.roots(append.reads), *(store.value for store in append.stores)]
    return append.taken not in ir.leaves(values)
