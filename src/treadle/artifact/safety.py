"""Checks that a function from a file keeps the rules that the front end keeps, so its proof can be trusted.

The prover takes some things on the front end's word: that an index has passed a `Bound`, that a step is not
0, and so on. Each of those is either checked here, or gets a check of its own, which the proof then drops.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from treadle import ir
from treadle.artifact.fields import Damage, require
from treadle.compiler.analysis.uniformity import require_uniform
from treadle.ir.verify import MalformedError, verify
from treadle.lang.workgroups import LARGEST_SHARED, counts_fit
from treadle.render.pixels import Pixels
from treadle.runtime.storage import Storage

_MOST_OFFSET_TERMS = 256


def made_safe(function: ir.Function) -> ir.Function:
    """Adds the run-time checks that a function lacks. Raises `Damage` if no check can make it safe."""
    try:
        verify(function)
        for buffer in function.buffers:
            _check_buffer(buffer)
        return _CheckInserter(function).function(function)
    except (MalformedError, Damage) as problem:
        raise Damage(f"in `{function.name}`, {problem}") from None


def padded(nbytes: int) -> int:
    """Rounds a size up to 16 bytes, as WebGPU buffers are, since operations read the last 16 whole."""
    return max(nbytes, 1) + 15 & ~15


def check_views(
    views: Sequence[tuple[ir.Buffer, Sequence[ir.Value]]],
    storages: Sequence[Storage],
    *,
    is_padded: bool = False,
) -> None:
    """Each buffer, with the extents that a call gives it, must lie within the memory that it is given."""
    require(len(views) == len(storages), "a call has the wrong number of arrays")
    for (buffer, shape), storage in zip(views, storages, strict=True):
        extents = [int(each.value) if isinstance(each, ir.Const) else -1 for each in shape]
        require(min(extents) >= 0, f"an extent of `{buffer.name}` is not a known size")
        require(not isinstance(storage, Pixels), f"a canvas is passed for `{buffer.name}`")
        count, room = math.prod(extents), padded(storage.nbytes) if is_padded else storage.nbytes
        require(
            count <= ir.I32.highest and count * buffer.itemsize <= room,
            f"`{buffer.name}` is seen as {count * buffer.itemsize:,} bytes, and has {storage.nbytes:,}",
        )
        # On a GPU an iteration that has failed loads the first element, even of an empty array.
        require(
            buffer.itemsize <= padded(storage.nbytes or storage.itemsize),
            f"an element of `{buffer.name}` is larger than its array",
        )


def _check_buffer(buffer: ir.Buffer) -> None:
    require(
        0 < len(buffer.shape) <= 32 and all(extent.type is ir.I32 for extent in buffer.shape),
        f"`{buffer.name}` has an impossible shape",
    )
    require(
        buffer.itemsize % (buffer.unit.size if buffer.unit else 4) == 0,
        f"the elements of `{buffer.name}` are not aligned",
    )
    if buffer.space != "storage":
        most = LARGEST_SHARED if buffer.space == "shared" else ir.I32.highest
        require(0 < buffer.nbytes <= most, f"the {buffer.space} array `{buffer.name}` has an impossible size")


def _launch_of(function: ir.Function) -> ir.Workgroups | None:
    """Returns an entry's workgroups, which only checks may precede, or None for any other function."""
    launches = [each for each in ir.walk(function.body) if isinstance(each, ir.Workgroups)]
    if not launches:
        return None
    *before, launch = function.body
    is_alone = launches == [launch] and all(isinstance(each, ir.Check) for each in before)
    require(is_alone and not function.results, "an entry does something outside its workgroups")
    extents = launches[0].extents
    size = [ir.number_of(extent) or 0 for extent in extents[3:]]
    require(
        len(extents) == 6 and min(size) > 0 and math.prod(size) <= ir.I32.highest,
        "an entry's workgroups have an impossible size",
    )
    require(all(buffer.space == "shared" for buffer in launches[0].unset), "only shared memory may be unset")
    return launches[0]


def _offsets(offset: ir.Value) -> tuple[int, int, int]:
    """Returns an offset's least and greatest values, and a number that divides all its values."""
    found: dict[ir.Value, tuple[int, int, int]] = {}
    terms = ir.postorder([offset])
    require(len(terms) <= _MOST_OFFSET_TERMS, "an offset has too many terms")
    for term in terms:
        args = [found[arg] for arg in term.args]
        if isinstance(term, ir.Const) and term.type is ir.I32:
            found[term] = (int(term.value),) * 3
        elif isinstance(term, ir.Bound) and isinstance(term.extent, ir.Const):
            found[term] = 0, max(int(term.extent.value) - 1, 0), 1
        elif ir.is_op(term, "add"):
            (low, high, step), (other_low, other_high, other_step) = args
            found[term] = low + other_low, high + other_high, math.gcd(step, other_step)
        elif ir.is_op(term, "mul"):
            ends = [a * b for a in args[0][:2] for b in args[1][:2]]
            found[term] = min(ends), max(ends), args[0][2] * args[1][2]
        elif ir.is_op(term, "pick"):
            lows, highs, steps = zip(*args[1:], strict=True)
            found[term] = min(lows), max(highs), math.gcd(*steps)
        else:
            raise Damage("an offset does not come from constants and checked indices")
        require(max(map(abs, found[term])) <= ir.I32.highest, "an offset is past its element")
    return found[offset]


def _is_ticket(index: ir.Value) -> bool:
    return isinstance(index, ir.Atomic) and index.operation == "add" and index.operands == (ir.ONE,)


class _CheckInserter(ir.Rewriter):
    def __init__(self, function: ir.Function) -> None:
        super().__init__()
        self._launch = _launch_of(function)
        self._extents = {extent for buffer in function.buffers for extent in buffer.shape}

    def _is_length(self, value: ir.Value) -> bool:
        """Whether it is an extent or a count capped at one. A needless check of it could hide a reduction."""
        if ir.is_op(value, "cast") and ir.is_op(least := value.args[0], "min") and least.type is ir.U32:
            return any(ir.cast(extent, ir.U32) is least.args[1] for extent in self._extents)
        return value in self._extents

    def statement(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Access():
                self._access(statement)
                return
            case ir.Fresh():
                _check_buffer(statement.buffer)
            case ir.Bound():
                if not self._is_length(statement.extent):
                    self._check(statement.extent >= 0, statement.site)
            case ir.For() | ir.Loop():
                require(statement.mode == "plain" or not self._launch, "an entry has a parallel loop")
                if isinstance(statement, ir.For):
                    site = ir.Site(0, ValueError, "the step of a range must not be 0", statement.span)
                    self._check(ir.op("ne", statement.step, 0), site)
            case ir.Barrier():
                require(self._launch, "a barrier stands outside an entry")
            case ir.Workgroups():
                site = ir.Site(0, ValueError, "the counts of workgroups are out of range", statement.span)
                self._check(counts_fit(statement.counts, math.prod(statement.size)), site)
                require_uniform(statement)
        super().statement(statement)

    def _check(self, condition: ir.Value, site: ir.Site) -> None:
        if condition is not ir.TRUE:
            self.emit(ir.Check(self.value(condition), site))

    def _access(self, access: ir.Access) -> None:
        buffer, storage = access.buffer, access.storage
        _check_buffer(buffer)
        require(self._launch or buffer.space != "shared", "shared memory is used outside an entry")
        low, high, step = _offsets(access.offset)
        require(
            low >= 0 and high + storage.size <= buffer.itemsize,
            f"an offset is past its element of `{buffer.name}`",
        )
        require(step % storage.size == buffer.itemsize % storage.size == 0, "an offset is not aligned")
        is_reserved = isinstance(access, ir.Store) and access.reserved
        if is_reserved:
            require(all(map(_is_ticket, access.indices)), "a store claims a slot that no counter gave it")
        site = ir.Site(0, IndexError, f"index out of range for `{buffer.name}`", access.span)
        indices = []
        for index, extent in zip(access.indices, buffer.shape, strict=True):
            checked = self.value(index)
            if not _is_within(index, extent):
                # A slot is tested as unsigned, and in that form the proof sees that the test suffices.
                checked = self.emit(
                    ir.Bound(ir.cast(checked, ir.U32) if is_reserved else checked, extent, site)
                )
            indices.append(checked)
        self.emit(self.copy(access, indices=tuple(indices)))


def _is_within(index: ir.Value, extent: ir.Value) -> bool:
    if isinstance(index, ir.Const) and isinstance(extent, ir.Const):
        return 0 <= index.value < extent.value
    return isinstance(index, ir.Bound) and index.extent is extent
