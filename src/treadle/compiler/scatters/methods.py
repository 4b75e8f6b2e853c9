"""Chooses how an exact scatter is made. The result is the same either way, so only time and memory count."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from treadle import ir
from treadle.compiler.analysis.effects import Effects
from treadle.compiler.analysis.known import Known
from treadle.compiler.analysis.ranges import Facts
from treadle.compiler.scatters.digits import FixedPoint
from treadle.ir.counting import product
from treadle.target import Target

_LEAST_BUDGET, _BUDGET_PER_BYTE = 500 << 20, 6
"""The memory for digits. What is left of the promised limit is for copies of the loop's other arrays."""
SPARSE = 16
"""With this many numbers for each term, it pays to list the numbers that have terms."""
_SMALL = 1 << 16
_FEW_TERMS, _FEW_WORDS = 1 << 20, 1 << 21
_MOST_COPIES, _TERMS_PER_COPY = 32, 256
_UNKNOWN = 1 << 62
_Place = tuple[ir.Buffer, ir.Number | None]


class Destination(NamedTuple):
    """The floats of one type in a buffer, to which a loop may add."""

    buffer: ir.Buffer
    type: ir.ScalarType
    offsets: tuple[int, ...]

    def numbers(self, type: ir.ScalarType) -> ir.Value:
        return ir.cast(product(self.buffer.shape), type) * len(self.offsets)


class ScatterMethod(NamedTuple):
    word: ir.ScalarType
    may_overflow: bool
    """Whether a word may lack room for all the terms, so that each update must look at its old value."""
    is_narrow: bool = False
    """Whether an `f32` has digits of 16 bits, so that a term is a single update."""
    is_sparse: bool = False
    passes: int = 1
    """The loop is run so many times, each for a window of the numbers."""
    copies: int = 1
    """Sets of digits, among which the updates are spread so as not to wait for each other."""
    is_surveyed: bool = True
    """Whether reductions find which planes are in use. For few numbers it is quicker to read them all."""
    in_step: bool = False
    """Whether all numbers are rounded over the same planes, as the lanes of a CPU's vector need."""

    def format(self, type: ir.ScalarType) -> FixedPoint:
        return FixedPoint(type, 16 if self.is_narrow and type is ir.F32 else 32)

    def pieces(self, type: ir.ScalarType) -> int:
        return 3 if type is ir.F64 else 1 if self.is_narrow else 2

    def planes(self, type: ir.ScalarType) -> int:
        """One for each digit, and one for the flags."""
        reach = self.pieces(type) + 2 * self.may_overflow
        return self.format(type).places + reach

    @property
    def spare_words(self) -> int:
        return self.copies * ir.ReplicatedAtomic.SPARE_BYTES // self.word.size

    def words(self, counts: dict[ir.ScalarType, int]) -> int:
        """How much memory it needs for so many numbers of each type. `Digits` lays that out."""
        return self.spare_words + sum(
            self.copies * self.planes(type) * -(-count // self.passes)
            + (count // SPARSE + 2) * self.is_sparse
            for type, count in counts.items()
        )


def is_sum(statement: ir.Statement) -> bool:
    return isinstance(statement, ir.Atomic) and statement.operation == "sum"


def destinations_of(loop: ir.Parallel) -> list[Destination]:
    offsets: dict[tuple[ir.Buffer, ir.ScalarType], set[int]] = {}
    for update in ir.walk(loop.body):
        if isinstance(update, ir.Atomic) and is_sum(update):
            fixed, every = ir.number_of(update.offset), range(0, update.buffer.itemsize, update.type.size)
            offsets.setdefault((update.buffer, update.type), set()).update(
                every if fixed is None else [int(fixed)]
            )
    return [Destination(*key, tuple(sorted(found))) for key, found in offsets.items()]


def elements_of(buffer: ir.Buffer, known: Known) -> int:
    return math.prod(known.number(extent) or 0 for extent in buffer.shape)


def _most_terms(block: ir.Block, facts: Facts) -> Iterator[tuple[_Place, int]]:
    """Yields, for each update, where it goes and how often one iteration can make it."""
    for statement in block:
        trips = _UNKNOWN if isinstance(statement, ir.Loop) else 1
        if isinstance(statement, ir.Atomic) and is_sum(statement):
            yield (statement.buffer, ir.number_of(statement.offset)), 1
        elif isinstance(statement, ir.For) and any(map(is_sum, ir.walk(statement.body))):
            low, high = facts.span(statement.stop - statement.start)
            is_rising = (ir.number_of(statement.step) or 0) > 0
            trips = max(high, 0) if is_rising and low > statement.index.type.lowest else max(high, -low)
        for inner in ir.blocks(statement):
            yield from ((place, trips * count) for place, count in _most_terms(inner, facts))


def choose_method(loop: ir.Parallel, target: Target, known: Known) -> tuple[ScatterMethod, int]:
    """Returns the method, and the bytes that it needs. Each comparison leaves a guard in `known`."""
    facts, counts = Facts(known), Counter[ir.ScalarType]()
    for each in destinations_of(loop):
        counts[each.type] += elements_of(each.buffer, known) * len(each.offsets)
    iterations = math.prod(max(facts.span(extent)[1], 0) for extent in loop.extents)
    by_place = Counter[_Place]()
    for place, count in _most_terms(loop.body, facts):
        by_place[place] += count * iterations
    terms, numbers = sum(by_place.values()), sum(counts.values())
    on_one = terms if any(offset is None for _, offset in by_place) else max(by_place.values())

    arrays = [each for each in Effects(loop.body).accesses if each.space == "storage"]
    ample = _BUDGET_PER_BYTE * sum(elements_of(each, known) * each.itemsize for each in arrays)
    budget = min(max(_LEAST_BUDGET, ample), target.binding_bytes & ~15, 4 * ir.I32.highest)

    def fitted(method: ScatterMethod) -> ScatterMethod:
        method = method._replace(is_sparse=bool(numbers > _SMALL and terms * SPARSE <= numbers))
        method = method._replace(passes=max(int(method.words(counts) * method.word.size // budget), 1))
        while method.words(counts) * method.word.size > budget and method.passes < numbers:
            method = method._replace(passes=method.passes + 1 + method.passes // 16)
        return method

    def cost(method: ScatterMethod) -> int:
        updates = max(method.pieces(type) for type in counts) + 3 * (method.word is ir.I32)
        return method.passes * (4 + updates)

    methods = [ScatterMethod(ir.I32, True)]
    if target.i64_atomics:
        methods += [
            ScatterMethod(ir.I64, bool(on_one >= 1 << 31)),
            ScatterMethod(ir.I64, bool(on_one > 1 << 24), True),
        ]
    method = min(map(fitted, methods), key=cost)
    if method.passes == 1 and not method.is_sparse:
        copies = _copies(target, terms, numbers)
        while copies > 1 and copies * method.words(counts) * method.word.size > budget:
            copies //= 2
        method = method._replace(copies=copies, in_step=not target.workgroups)
        is_small = terms <= _FEW_TERMS and method.words(counts) <= _FEW_WORDS and copies == 1
        if is_small and target.workgroups and not target.has_cheap_reductions:
            method = method._replace(is_surveyed=False)
    elif not method.is_sparse:
        method = method._replace(in_step=not target.workgroups)
    return method, method.words(counts) * method.word.size


def _copies(target: Target, terms: int, numbers: int) -> int:
    if not target.workgroups:
        copies = target.threads
        while copies > 1 and numbers > _SMALL and numbers * copies > terms:
            copies //= 2
        return copies
    crowded = numbers * _MOST_COPIES <= _SMALL and numbers * _MOST_COPIES * _TERMS_PER_COPY <= terms
    return _MOST_COPIES if crowded else 1
