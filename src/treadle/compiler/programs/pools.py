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
from treadle.graph.nodes import Allocate, Branch, Call, Carry, Held, Loop, Node, Opaque, Section, walk
from treadle.lang.types import scalar_type
from treadle.runtime import own_routines
from treadle.runtime.routines import Routine, Variant
from treadle.runtime.settings import Settings
from treadle.runtime.storage import Storage, blank_storage


class Pool(Storage):
    """Its rows are arrays of their own, so a call may take it twice."""

    def __init__(self, names: list[Storage]) -> None:
        super().__init__(len(names) * names[0].nbytes, names[0].itemsize)
        self.is_blank = True
        self.rows = {name: Held("row", ir.I32) for name in names}


class Pooling:
    def __init__(
        self,
        nodes: list[Node],
        lasting: Collection[Storage],
        same: Mapping[Storage, Storage],
        settings: Settings,
    ) -> None:
        self._same = same
        self._settings = settings
        pairs = [pair for node in walk(nodes) if isinstance(node, Carry) for pair in node.arrays]
        classes: dict[Storage, list[Storage]] = {}
        for pair in pairs:
            members = (classes.get(storage, [storage]) for storage in (same.get(each, each) for each in pair))
            joined = list(dict.fromkeys(itertools.chain(*members)))
            classes.update(dict.fromkeys(joined, joined))
        pools = [Pool(names) for first, names in classes.items() if first is names[0]]
        self._pools = {name: pool for pool in pools for name in pool.rows}
        born = {node.storage for node in walk(nodes) if isinstance(node, Allocate)}.difference(lasting)
        self._fixed = [
            name for name in self._pools if name not in born and all(name is not each for each, _ in pairs)
        ]
        body = self._block(nodes)
        written = {
            storage
            for node in walk(body)
            if isinstance(node, Call)
            for storage, writes in zip(node.storages, node.routine.writes, strict=True)
            if writes
        }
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

    def _row(self, storage: Storage) -> Held:
        name = self._same.get(storage, storage)
        return self._pools[name].rows[name]

    def _block(self, nodes: list[Node]) -> list[Node]:
        return [made for node in nodes for made in self._node(node)]

    def _node(self, node: Node) -> Iterator[Node]:
        if isinstance(node, Allocate) and node.storage in self._pools:
            yield from self._birth(node.storage)
        elif isinstance(node, Carry):
            yield Carry(
                [*node.numbers, *((self._row(name), self._row(storage)) for name, storage in node.arrays)]
            )
        elif isinstance(node, Call):
            yield from self._recorded_call(node)
        elif isinstance(node, Opaque):
            copies = {
                storage: blank_storage(storage.nbytes, storage.itemsize)
                for storage in node.storages
                if self._same.get(storage, storage) in self._pools
            }
            for storage, copy in copies.items():
                yield from (Allocate(copy), self._copy(storage, copy, pooled=0))
            yield replace(node, storages=[copies.get(storage, storage) for storage in node.storages])
        elif isinstance(node, Branch):
            yield replace(node, then=self._block(node.then), otherwise=self._block(node.otherwise))
        elif isinstance(node, Loop):
            yield replace(node, test=self._block(node.test), body=self._block(node.body))
        else:
            yield replace(node, body=self._block(node.body)) if isinstance(node, Section) else node

    def _birth(self, storage: Storage) -> Iterator[Node]:
        """There are as many rows as names, so the other names always leave one free."""
        rows = self._pools[storage].rows
        if storage not in self._fixed:
            free = ir.ZERO
            for row in range(1, len(rows)):
                is_taken = ir.FALSE
                for other in (held for name, held in rows.items() if name is not storage):
                    is_taken |= ir.op("eq", other, row)
                free = ir.select(is_taken, free, row)
            yield Carry([(rows[storage], free)])
        if not storage.is_blank:
            unit = _unit(storage)
            yield self._call(self._own(own_routines.zeroer(1, unit.size, unit), [storage]), [0])

    def _copy(self, source: Storage, target: Storage, *, pooled: int) -> Call:
        """`pooled` says which of the two is a row."""
        return self._call(
            self._own(own_routines.copier(scalar_type(_unit(source))), [source, target]), [pooled]
        )

    def _own(self, routine: Routine, storages: list[Storage]) -> Call:
        numbers = [storage.nbytes // _unit(storage).size for storage in storages]
        return Call.own(routine.name, routine, storages, numbers, self._settings, clears=False)

    def _recorded_call(self, call: Call) -> Iterator[Node]:
        """A loop cannot write a pool that it sees with two shapes, so a row with another shape is copied."""
        pools = {
            at: self._pools.get(self._same.get(storage, storage)) for at, storage in enumerate(call.storages)
        }
        pooled = [at for at, pool in pools.items() if pool]
        reaches = outline_of(call.variant, call.known).reaches
        views = {pools[at]: reaches[at].view for at in pooled if reaches[at].writes}
        copies = {
            at: blank_storage(call.storages[at].nbytes, call.storages[at].itemsize)
            for at in pooled
            if views.get(pools[at], reaches[at].view) != reaches[at].view
        }
        for at, copy in copies.items():
            yield from (Allocate(copy), self._copy(call.storages[at], copy, pooled=0))
        yield self._call(call, pooled, copies)
        yield from (
            self._copy(copies[at], call.storages[at], pooled=1) for at in copies if reaches[at].writes
        )

    def _call(self, call: Call, pooled: list[int], copies: Mapping[int, Storage] | None = None) -> Call:
        """The arrays at the positions `pooled` become rows, unless `copies` has one in their place."""
        if not pooled:
            return call
        function, sites = call.variant.function, list(call.variant.sites)
        storages, buffers, copies = list(call.storages), list(function.buffers), copies or {}
        rows = {at: ir.Param("row", ir.I32) for at in pooled}
        pools = {at: self._pools[self._same.get(storages[at], storages[at])] for at in pooled}
        for at, pool in pools.items():
            storages[at] = copies.get(at, pool)
            if at not in copies:
                shape = (ir.const(ir.I32, len(pool.rows)), *buffers[at].shape)
                buffers[at] = replace(buffers[at], shape=shape)
        checks: ir.Block = []
        reaches = outline_of(call.variant, call.known).reaches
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
        numbers = [*call.numbers, *(self._row(call.storages[at]) for at in pooled)]
        return replace(call, storages=storages, numbers=numbers, variant=variant, clears=False)


def _unit(storage: Storage) -> ir.ScalarType:
    return ir.U8 if storage.nbytes % 4 else ir.U32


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
