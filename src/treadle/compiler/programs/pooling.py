"""Rewrites a program that rebinds its arrays in too many ways for its calls to be emitted for each.

The arrays that names pass among themselves become the rows of one array, and each name a number that picks a
row. That costs a copy in and a copy out for each of the caller's arrays, and nothing for a rebinding.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from treadle import ir
from treadle.compiler.fusion.outlines import outline_of
from treadle.compiler.passes.specialise import Specialised
from treadle.compiler.proofs import ProvedCall, Variant, proved
from treadle.graph import own_routines
from treadle.graph.graphs import Graph
from treadle.graph.nodes import Allocate, ArrayName, Call, Carry, Command, Held, Node, transformed, walk
from treadle.graph.routines import Routine
from treadle.lang.types import scalar_type


class Pool(ArrayName):
    """Has a row for each of some names. The rows are arrays of their own, so a call may take it twice."""

    is_blank = True

    def __init__(self, names: list[ArrayName]) -> None:
        super().__init__(len(names) * names[0].nbytes, names[0].itemsize)
        self.rows = {name: Held("row", ir.I32) for name in names}


class Pooling:
    """Leaves the rewritten program, in which no `Carry` rebinds an array, in `nodes`."""

    def __init__(self, graph: Graph, nodes: list[Node]) -> None:
        same, lasting = graph.aliases, {*graph.outputs, *graph.kept}
        pairs = [pair for node in walk(nodes) if isinstance(node, Carry) for pair in node.arrays]
        classes: dict[ArrayName, list[ArrayName]] = {}
        for pair in pairs:
            members = (classes.get(array, [array]) for array in (same.get(each, each) for each in pair))
            joined = list(dict.fromkeys(itertools.chain(*members)))
            classes.update(dict.fromkeys(joined, joined))
        pools = [Pool(names) for first, names in classes.items() if first is names[0]]
        self._pools = {name: pool for pool in pools for name in pool.rows}
        self._rows = {name: row for pool in pools for name, row in pool.rows.items()}
        temporaries = {node.array for node in walk(nodes) if isinstance(node, Allocate)} - lasting
        rebound = {name for name, _ in pairs}
        self._fixed = [name for name in self._pools if name not in temporaries and name not in rebound]
        """The names that keep their rows, since those stand for memory that the caller sees."""
        for alias, name in same.items():
            if name in self._pools:
                self._pools[alias], self._rows[alias] = self._pools[name], self._rows[name]
        body = transformed(nodes, self._node)
        written = {array for node in walk(body) if isinstance(node, Call) for array in node.written()}
        self.nodes: list[Node] = [
            *map(Allocate, pools),
            Carry(
                [(row, ir.const(ir.I32, at)) for pool in pools for at, row in enumerate(pool.rows.values())]
            ),
            *(self._copy(name, name, into_pool=True) for name in self._fixed if name not in lasting),
            *body,
            *(self._copy(name, name) for name in self._fixed if self._pools[name] in written),
        ]

    def _node(self, node: Node) -> Iterator[Node]:
        if isinstance(node, Allocate) and node.array in self._pools:
            yield from self._allocation(node.array)
        elif isinstance(node, Carry):
            yield Carry(
                [*node.numbers, *((self._rows[name], self._rows[array]) for name, array in node.arrays)]
            )
        elif isinstance(node, ProvedCall):
            yield from self._recorded_call(node)
        elif isinstance(node, Command):
            copies = {x: ArrayName.blank(x.nbytes, x.itemsize) for x in node.arrays if x in self._pools}
            for array, copy in copies.items():
                yield from (Allocate(copy), self._copy(array, copy))
            yield replace(node, arrays=[copies.get(array, array) for array in node.arrays])
        else:
            yield node

    def _allocation(self, array: ArrayName) -> Iterator[Node]:
        """There are as many rows as names, so the other names always leave one free."""
        rows = self._pools[array].rows
        if array not in self._fixed:
            free = ir.ZERO
            for row in range(1, len(rows)):
                is_taken = ir.FALSE
                for other in (held for name, held in rows.items() if name is not array):
                    is_taken |= ir.op("eq", other, row)
                free = ir.select(is_taken, free, row)
            yield Carry([(rows[array], free)])
        if not array.is_blank:
            word = word_of(array)
            yield self._pooled(_flat_call(own_routines.zeroer(1, word.size, word), [array]), [0], {})

    def _copy(self, source: ArrayName, target: ArrayName, *, into_pool: bool = False) -> ProvedCall:
        copier = own_routines.copier(scalar_type(word_of(source)))
        return self._pooled(_flat_call(copier, [source, target]), [1 if into_pool else 0], {})

    def _recorded_call(self, call: ProvedCall) -> Iterator[Node]:
        """A loop cannot write a pool that it sees with two shapes, so a row with another shape is copied."""
        pools = {at: self._pools[array] for at, array in enumerate(call.arrays) if array in self._pools}
        reaches = outline_of(call.variant, call.relevant_numbers).reaches
        views = {pool: reaches[at].view for at, pool in pools.items() if reaches[at].writes}
        copies = {
            at: ArrayName.blank(call.arrays[at].nbytes, call.arrays[at].itemsize)
            for at, pool in pools.items()
            if views.get(pool, reaches[at].view) != reaches[at].view
        }
        for at, copy in copies.items():
            yield from (Allocate(copy), self._copy(call.arrays[at], copy))
        yield self._pooled(call, list(pools), copies) if pools else call
        yield from (
            self._copy(copies[at], call.arrays[at], into_pool=True) for at in copies if reaches[at].writes
        )

    def _pooled(self, call: ProvedCall, pooled: list[int], copies: Mapping[int, ArrayName]) -> ProvedCall:
        """The arrays at the positions `pooled` become rows, unless `copies` has one in their place."""
        pools = {at: self._pools[call.arrays[at]] for at in pooled}
        distinct = tuple(
            (a, b)
            for a, b in itertools.combinations(pooled, 2)
            if pools[a] is pools[b] and (call.writes[a] or call.writes[b])
        )
        counts = tuple((at, 0 if at in copies else len(pool.rows)) for at, pool in pools.items())
        return replace(
            call,
            arrays=[copies.get(at) or pools.get(at, array) for at, array in enumerate(call.arrays)],
            numbers=[*call.numbers, *(self._rows[call.arrays[at]] for at in pooled)],
            variant=_over_rows(call.variant, counts, distinct),
            clears=False,
        )


@functools.lru_cache(maxsize=256)
def _over_rows(
    variant: Variant, counts: tuple[tuple[int, int], ...], distinct: tuple[tuple[int, int], ...]
) -> Variant:
    """Returns a variant that also takes a row for each buffer in `counts`, and checks that some pairs differ.

    `counts` pairs a buffer's position with the rows of its pool, or with 0 if it is given a copy of its row.
    """
    function, sites, buffers = variant.function, list(variant.sites), list(variant.function.buffers)
    rows = {at: ir.Param("row", ir.I32) for at, _ in counts}
    checks: ir.Block = []
    for a, b in distinct:
        sites.append(ir.Site(len(sites), TypeError, "the same Resident is passed twice", None))
        checks.append(ir.Check(ir.op("ne", rows[a], rows[b]), sites[-1]))
    places = {}
    for at, count in counts:
        if count:
            buffers[at] = replace(buffers[at], shape=(ir.const(ir.I32, count), *buffers[at].shape))
            places[function.buffers[at]] = buffers[at], rows[at], 0
    body = checks + Relocator(places).block(function.body)
    made = replace(function, buffers=tuple(buffers), params=(*function.params, *rows.values()), body=body)
    return Variant(Specialised(made, tuple(sites), variant.scratch), variant.loops)


def _flat_call(routine: Routine, arrays: list[ArrayName]) -> ProvedCall:
    return proved(Call.of(routine, arrays, [array.nbytes // word_of(array).size for array in arrays]))


def word_of(array: ArrayName) -> ir.ScalarType:
    """Returns the type in which an array is zeroed or copied, whatever its elements are."""
    return ir.U8 if array.nbytes % 4 else ir.U32


class Relocator(ir.Rewriter):
    """Moves each of some buffers into a row of a larger one, at an offset in bytes from each element.

    If the larger buffer has no further axis, the smaller has one element, and that row is its place.
    """

    def __init__(self, places: Mapping[ir.Buffer, tuple[ir.Buffer, ir.Value, int]]) -> None:
        super().__init__()
        self._places = places

    def statement(self, statement: ir.Statement) -> None:
        if isinstance(statement, ir.Access) and statement.buffer in self._places:
            buffer, row, offset = self._places[statement.buffer]
            indices = (row, *self.values(statement.indices))[: len(buffer.shape)]
            self.emit(
                self.copy(
                    statement, buffer=buffer, indices=indices, offset=self.value(statement.offset) + offset
                )
            )
        else:
            super().statement(statement)
