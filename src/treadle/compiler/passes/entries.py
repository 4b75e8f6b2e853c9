"""Workgroups as plain parallel loops, for a tier that has threads but no workgroups."""

from __future__ import annotations

from dataclasses import replace

from treadle import ir
from treadle.compiler.analysis.effects import Effects, holds
from treadle.errors import Declined


def as_parallel_loops(function: ir.Function) -> ir.Function:
    """Raises `Declined`."""
    has_entry = any(holds(statement, ir.Workgroups) for statement in function.body)
    return _Lowerer().function(function) if has_entry else function


def _refuse_what_needs_a_gpu(launch: ir.Workgroups) -> None:
    for statement in ir.walk(launch.body):
        if isinstance(statement, ir.Barrier):
            line = f" at line {statement.span.line}" if statement.span else ""
            raise Declined(f"it uses a barrier, `td.barrier()`{line}, which needs WebGPU or CUDA")
    for name in launch.textures:
        raise Declined(f"it uses a texture, `{name}`, which needs WebGPU; an Array2D works on every tier")
    if launch.subgroup_size > 1:
        raise Declined(f"it was compiled for subgroups of {launch.subgroup_size} lanes")


class _Lowerer(ir.Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self._private: dict[ir.Buffer, ir.Buffer] = {}

    def statement(self, statement: ir.Statement) -> None:
        if isinstance(statement, ir.Workgroups):
            _refuse_what_needs_a_gpu(statement)
            launch = ir.Rewriter(self.mapping).rewritten(statement)
            shared = [buffer for buffer in Effects(launch.body).accesses if buffer.space == "shared"]
            loop = self._by_workgroup(launch, shared) if shared else _by_invocation(launch)
            self.emit(replace(loop, is_coarse=launch.size == (1, 1, 1) and holds(launch, ir.For)))
        elif isinstance(statement, ir.Access) and statement.buffer in self._private:
            self._private_access(statement)
        else:
            super().statement(statement)

    def _by_workgroup(self, launch: ir.Workgroups, shared: list[ir.Buffer]) -> ir.Parallel:
        """A workgroup's invocations take turns, so what they share is private to one iteration."""
        self._private = {buffer: replace(buffer, space="local") for buffer in shared}
        body = self.block(launch.body)
        for counter, extent in zip(launch.counters[:2:-1], launch.extents[:2:-1], strict=True):
            if extent is not ir.ONE:
                body = [ir.For(counter, ir.ZERO, extent, ir.ONE, body)]
        clearing = [statement for buffer in self._private.values() for statement in _clear(buffer)]
        return ir.Parallel(launch.counters[:3], launch.extents[:3], clearing + body, span=launch.span)

    def _private_access(self, access: ir.Access) -> None:
        buffer = self._private[access.buffer]
        if not isinstance(access, ir.Atomic):
            self.emit(self.copy(access, buffer=buffer))
            return
        place = (buffer, self.values(access.indices), self.value(access.offset), access.storage)
        old = self.mapping[access] = self.emit(ir.Load(*place))
        operands = self.values(access.operands)
        if access.operation == "exchange":
            self.emit(ir.Store(*place, operands[0]))
        elif access.operation == "compare_exchange":
            self.emit(ir.Store(*place, ir.select(ir.op("eq", old, operands[0]), operands[1], old)))
        elif access.operation != "load":
            self.emit(ir.Store(*place, ir.op(access.operation, old, operands[0])))


def zero_element(buffer: ir.Buffer, indices: tuple[ir.Value, ...]) -> ir.Block:
    unit = buffer.unit or (ir.U8 if buffer.itemsize % 4 else ir.U32)
    zero = ir.const(unit.loaded, 0)
    return [
        ir.Store(buffer, indices, ir.const(ir.I32, offset), unit, zero)
        for offset in range(0, buffer.itemsize, unit.size)
    ]


def _clear(buffer: ir.Buffer) -> ir.Block:
    indices = tuple(ir.Slot("index", ir.I32) for _ in buffer.shape)
    block = zero_element(buffer, indices)
    for index, extent in zip(indices[::-1], buffer.shape[::-1], strict=True):
        block = [ir.For(index, ir.ZERO, extent, ir.ONE, block)]
    return [ir.Fresh(buffer), *block]


def _by_invocation(launch: ir.Workgroups) -> ir.Parallel:
    """Counting global ids gives long rows, which vectorise however small the workgroup is."""
    counters = tuple(ir.Slot(f"global_{axis}", ir.I32) for axis in "xyz")
    mapping: dict[ir.Value, ir.Value] = {}
    for axis, (counter, size) in enumerate(zip(counters, launch.size, strict=True)):
        if size > 1:
            mapping[launch.local_id[axis]] = ir.op("mod", counter, size)
        mapping[launch.group_id[axis]] = ir.op("floordiv", counter, size)
        mapping[launch.global_id[axis]] = counter
    extents = tuple(count * size for count, size in zip(launch.counts, launch.size, strict=True))
    return _trimmed(
        ir.Parallel(counters[::-1], extents[::-1], ir.Rewriter(mapping).block(launch.body), span=launch.span)
    )


def _trimmed(loop: ir.Parallel) -> ir.Parallel:
    """A guard such as `if i < len(a)` around the whole body becomes the loop's extent, and needs no mask."""
    attempt = loop.body[0] if len(loop.body) == 1 and isinstance(loop.body[0], ir.Attempt) else None
    block = attempt.body if attempt else loop.body
    guard = block[0] if len(block) == 1 else None
    if not isinstance(guard, ir.If) or (guard.then and guard.otherwise):
        return loop
    extents = dict(zip(loop.counters, loop.extents, strict=True))
    remaining = ir.TRUE
    for part in _conjuncts(guard.condition, bool(guard.then)):
        counter, limit = part.args if ir.is_op(part, "lt") else (None, part)
        if (
            isinstance(counter, ir.Slot)
            and counter in extents
            and extents.keys().isdisjoint(ir.leaves([limit]))
        ):
            extents[counter] = ir.op("min", extents[counter], ir.op("max", limit, 0))
        else:
            remaining &= part
    body = guard.then or guard.otherwise
    body = body if remaining is ir.TRUE else [ir.If(remaining, body)]
    body = [replace(attempt, body=body)] if attempt else body
    trimmed = replace(loop, extents=tuple(extents.values()), body=body)
    return _trimmed(trimmed) if remaining is ir.TRUE else trimmed


def _conjuncts(condition: ir.Value, holds: bool) -> list[ir.Value]:
    """Conditions that are all true just when this one is `holds`."""
    if ir.is_op(condition, "not"):
        return _conjuncts(condition.args[0], not holds)
    if ir.is_op(condition, "and" if holds else "or"):
        return [part for arg in condition.args for part in _conjuncts(arg, holds)]
    if not holds and ir.is_op(condition, "le") and condition.args[0].type.is_int:
        return [condition.args[1] < condition.args[0]]
    return [condition if holds else ~condition]
