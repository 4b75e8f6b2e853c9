"""For a program that rebinds its arrays in too many ways to emit its calls for each.

The arrays that names pass among themselves become the rows of one array, and each name a number that picks a
row. That costs a copy in and a copy out for each of the caller's arrays, and nothing for a rebinding.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from treadle import ir
from treadle.compiler.fusion.outlines import outline_of
from treadle.compiler.passes.specialise import Specialised
from treadle.compiler.proofs import ProvedCall, Variant, proved
from treadle.graph import own_routines
from treadle.graph.nodes import (
    Allocate,
    ArrayName,
    Branch,
    Call,
    Carry,
    Command,
    Held,
    LoopNode,
    Node,
    Section,
    walk,
)
from treadle.graph.routines import Routine
from treadle.lang.types import scalar_type


class Pool(ArrayName):
    """Its rows are arrays of their own, so a call may take it twice."""

    def __init__(self, names: list[ArrayName]) -> None:
        super().__init__(len(names) * names[0].nbytes, names[0].itemsize)
        self.is_blank = True
        self.rows = {name: Held("row", ir.I32) for name in names}


class Pooling:
    def __init__(
        self, nodes: list[Node], lasting: Collection[ArrayName], same: Mapping[ArrayName, ArrayName]
    ) -> None:
        self._same = same
        pairs = [pair for node in walk(nodes) if isinstance(node, Carry) for pair in node.arrays]
        classes: dict[ArrayName, list[ArrayName]] = {}
        for pair in pairs:
            members = (classes.get(array, [array]) for array in (same.get(each, each) for each in pair))
            joined = list(dict.fromkeys(itertools.chain(*members)))
            classes.update(dict.fromkeys(joined, joined))
        pools = [Pool(names) for first, names in classes.items() if first is names[0]]
        self._pools = {name: pool for pool in pools for name in pool.rows}
        born = {node.array for node in walk(nodes) if isinstance(node, Allocate)}.difference(lasting)
        self._fixed = [
            name for name in self._pools if name not in born and all(name is not each for each, _ in pairs)
        ]
        body = self._block(nodes)
        written = {array for node in walk(body) if isinstance(node, Call) for array in node.written()}
        first_rows = [
            (row, ir.const(ir.I32, at)) for pool in pools for at, row in enumerate(pool.rows.values())
        ]
        self.nodes: list[Node] = [
            *map(Allocate, pools),
            Carry([*first_rows]),
            *(self._copy(name, name, pooled=1) for name in self._fixed if name not in lasting),
            *body,
            *(self._copy(name, name, pooled=0) for name in self._fixed if self._pools[name] in written),
        ]

    def _row(self, array: ArrayName) -> Held:
        name = self._same.get(array, array)
        return self._pools[name].rows[name]

    def _block(self, nodes: list[Node]) -> list[Node]:
        return [made for node in nodes for made in self._node(node)]

    def _node(self, node: Node) -> Iterator[Node]:
        if isinstance(node, Allocate) and node.array in self._pools:
            yield from self._birth(node.array)
        elif isinstance(node, Carry):
            yield Carry(
                [*node.numbers, *((self._row(name), self._row(array)) for name, array in node.arrays)]
            )
        elif isinstance(node, ProvedCall):
            yield from self._recorded_call(node)
        elif isinstance(node, Command):
            copies = {
                array: ArrayName.blank(array.nbytes, array.itemsize)
                for array in node.arrays
                if self._same.get(array, array) in self._pools
            }
            for array, copy in copies.items():
                yield from (Allocate(copy), self._copy(array, copy, pooled=0))
            yield replace(node, arrays=[copies.get(array, array) for array in node.arrays])
        elif isinstance(node, Branch):
            yield replace(node, then=self._block(node.then), otherwise=self._block(node.otherwise))
        elif isinstance(node, LoopNode):
            yield replace(node, test=self._block(node.test), body=self._block(node.body))
        else:
            yield replace(node, body=self._block(node.body)) if isinstance(node, Section) else node

    def _birth(self, array: ArrayName) -> Iterator[Node]:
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
            unit = _unit(array)
            yield self._call(self._own(own_routines.zeroer(1, unit.size, unit), [array]), [0])

    def _copy(self, source: ArrayName, target: ArrayName, *, pooled: int) -> ProvedCall:
        """`pooled` says which of the two is a row."""
        return self._call(
            self._own(own_routines.copier(scalar_type(_unit(source))), [source, target]), [pooled]
        )

    def _own(self, routine: Routine, arrays: list[ArrayName]) -> ProvedCall:
        numbers = [array.nbytes // _unit(array).size for array in arrays]
        return proved(Call.of(routine, arrays, numbers))

    def _recorded_call(self, call: ProvedCall) -> Iterator[Node]:
        """A loop cannot write a pool that it sees with two shapes, so a row with another shape is copied."""
        pools = {at: self._pools.get(self._same.get(array, array)) for at, array in enumerate(call.arrays)}
        pooled = [at for at, pool in pools.items() if pool]
        reaches = outline_of(call.variant, call.relevant_numbers).reaches
        views = {pools[at]: reaches[at].view for at in pooled if reaches[at].writes}
        copies = {
            at: ArrayName.blank(call.arrays[at].nbytes, call.arrays[at].itemsize)
            for at in pooled
            if views.get(pools[at], reaches[at].view) != reaches[at].view
        }
        for at, copy in copies.items():
            yield from (Allocate(copy), self._copy(call.arrays[at], copy, pooled=0))
        yield self._call(call, pooled, copies)
        yield from (self._copy(copies[at], call.arrays[at], pooled=1) for at in copies if reaches[at].writes)

    def _call(
        self, call: ProvedCall, pooled: list[int], copies: Mapping[int, ArrayName] | None = None
    ) -> ProvedCall:
        """The arrays at the positions `pooled` become rows, unless `copies` has one in their place."""
        if not pooled:
            return call
        function, sites = call.variant.function, list(call.variant.sites)
        arrays, buffers, copies = list(call.arrays), list(function.buffers), copies or {}
        rows = {at: ir.Param("row", ir.I32) for at in pooled}
        pools = {at: self._pools[self._same.get(arrays[at], arrays[at])] for at in pooled}
        for at, pool in pools.items():
            arrays[at] = copies.get(at, pool)
            if at not in copies:
                shape = (ir.const(ir.I32, len(pool.rows)), *buffers[at].shape)
                buffers[at] = replace(buffers[at], shape=shape)
        checks: ir.Block = []
        reaches = outline_of(call.variant, call.relevant_numbers).reaches
        for a, b in itertools.combinations(pooled, 2):
            if pools[a] is pools[b] and (reaches[a].writes or reaches[b].writes):
                sites.append(ir.Site(len(sites), TypeError, "the same Resident is passed twice", None))
                checks.append(ir.Check(ir.op("ne", rows[a], rows[b]), sites[-1]))
        body = _Rows(
            {function.buffers[at]: (buffers[at], row) for at, row in rows.items() if at not in copies}
        ).function(function)
        made = replace(
            body, buffers=tuple(buffers), params=(*function.params, *rows.values()), body=checks + body.body
        )
        variant = Variant(Specialised(made, tuple(sites), call.variant.scratch), call.variant.loops)
        numbers = [*call.numbers, *(self._row(call.arrays[at]) for at in pooled)]
        return replace(call, arrays=arrays, numbers=numbers, variant=variant, clears=False)


def _unit(array: ArrayName) -> ir.ScalarType:
    return ir.U8 if array.nbytes % 4 else ir.U32


class _Rows(ir.Rewriter):
    def __init__(self, rows: Mapping[ir.Buffer, tuple[ir.Buffer, ir.Value]]) -> None:
        super().__init__()
        self._rows = rows

    def statement(self, statement: ir.Statement) -> None:
        if isinstance(statement, ir.Access) and statement.buffer in self._rows:
            pool, row = self._rows[statement.buffer]
            self.emit(self.copy(statement, buffer=pool, indices=(row, *self.values(statement.indices))))
        else:
            super().statement(statement)
