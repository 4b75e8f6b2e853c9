"""Reductions: within a chunk of iterations, and then across the chunks.

Chunks start at multiples of their size, a power of two, so each is a subtree of the whole tree. Pairing
the even with the odd lanes of two vectors of nodes gives one vector of the nodes a level above them.
"""

from __future__ import annotations

from treadle import ir
from treadle.backends.cpu.emit.emitters import Emitter, TaskEmitter
from treadle.backends.cpu.layouts import SLOT
from treadle.backends.llvm.instructions import StackSlot, Term, constant

MAX_CHUNKS = 512
BLOCK_VECTORS = 64
"""How many vectors of iterations are collected before they are folded: a power of four."""
_ANCESTORS = (BLOCK_VECTORS - 1) // 3 + 3
"""The vectors of the levels above a block, each after a spare one into which padding may run."""
_LEVELS = 32
_EVEN_IN_HALVES = (0, 2, 8, 10, 4, 6, 12, 14)

Node = list[Term]
"""One term for each scalar of a reduction."""


def _merge(code: Emitter, reduction: ir.Reduction, left: Node, right: Node) -> Node:
    slots: tuple[ir.Value, ...] = (*reduction.left, *reduction.right)
    merged = code.evaluate(reduction.merged, dict(zip(slots, left + right, strict=True)))
    return [code.spread(term, left[0].lanes) for term in merged]


class _Nodes:
    """An array of nodes in memory, with a column for each scalar."""

    def __init__(self, code: Emitter, reduction: ir.Reduction, columns: list[str], lanes: int) -> None:
        self._code = code
        self._columns = [(column, var.type) for column, var in zip(columns, reduction.partials, strict=True)]
        self._lanes = lanes

    def read(self, position: Term | int) -> Node:
        code = self._code
        return [
            code.load(code.advance(column, position, type.size), type, self._lanes)
            for column, type in self._columns
        ]

    def write(self, position: Term | int, node: Node) -> None:
        code = self._code
        for (column, type), term in zip(self._columns, node, strict=True):
            code.store(code.advance(column, position, type.size), code.spread(term, self._lanes))


class Roots:
    """Each chunk's result, below the frame."""

    def __init__(self, task: TaskEmitter, reduction: ir.Reduction) -> None:
        self.reduction = reduction
        self._offsets = [task.reserve(SLOT * MAX_CHUNKS) for _ in reduction.partials]

    def nodes(self, code: Emitter) -> _Nodes:
        return _Nodes(code, self.reduction, [code.in_frame(offset) for offset in self._offsets], 1)

    def finish(self, code: Emitter, chunks: Term) -> None:
        """Folds the chunks, of which there is at least one, and defines the reduction's results."""
        reduction, nodes = self.reduction, self.nodes(code)
        gap = code.cell_of(constant(ir.I32, 1))
        with code.repeat() as end:
            step = code.get(gap)
            code.jump_unless(code.op("lt", step, chunks), end)
            doubled = code.op("add", step, step)
            with code.count(step, chunks, doubled) as right:
                left = code.op("sub", right, step)
                nodes.write(left, _merge(code, reduction, nodes.read(left), nodes.read(right)))
            code.set(gap, doubled)
        results = _merge(code, reduction, code.values(reduction.initial), nodes.read(0))
        code.terms.update(zip(reduction.results, results, strict=True))


class LaneFold:
    """A chunk's part of a reduction whose order does not matter: each lane keeps a running total."""

    def __init__(self, code: Emitter, roots: Roots) -> None:
        self.reduction = roots.reduction
        self._code = code
        self._roots = roots
        self._identity = [code.spread(term, code.lanes) for term in code.values(self.reduction.identity)]
        self._carry: list[StackSlot] = [code.cell_of(term) for term in self._identity]

    def add(self, partials: Node, mask: Term | None, position: Term) -> None:
        """Takes a vector of iterations, the first of which is at `position` in its block."""
        code = self._code
        if mask:
            partials = [code.op("select", mask, *pair) for pair in zip(partials, self._identity, strict=True)]
        self._hold(_merge(code, self.reduction, self._held(), partials))

    def add_four(self, vectors: list[Node], position: Term) -> None:
        """Takes four whole vectors. All that came before them in the block came in fours."""
        for partials in vectors:
            self.add(partials, None, position)

    def finish(self, chunk: Term) -> None:
        code = self._code
        with code.count(0, code.lanes.bit_length() - 1):
            self._hold(self._pair(self._held(), self._identity))
        self._roots.nodes(code).write(chunk, [code.lane(term, 0) for term in self._held()])

    def _held(self) -> Node:
        return [self._code.get(cell) for cell in self._carry]

    def _hold(self, node: Node) -> None:
        for cell, term in zip(self._carry, node, strict=True):
            self._code.set(cell, term)

    def _pair(self, left: Node, right: Node) -> Node:
        code = self._code
        if code.lanes > 1:
            halves = list(zip(left, right, strict=True))
            left, right = (
                [code.shuffle(low, high, range(parity, 2 * code.lanes, 2)) for low, high in halves]
                for parity in (0, 1)
            )
        return _merge(code, self.reduction, left, right)


class TreeFold(LaneFold):
    """A chunk's part of a reduction in tree order.

    Iterations are collected by their flat number, so rows of any length fill a block without gaps. Each
    block folds to one vector, which joins a stack that carries like a binary counter.
    """

    def __init__(self, code: Emitter, roots: Roots) -> None:
        super().__init__(code, roots)
        self._block = self._vectors(BLOCK_VECTORS + _ANCESTORS)
        self._stack = self._vectors(_LEVELS)
        self._blocks = code.cell_of(constant(ir.I32, 0))
        self._appended = code.cell_of(constant(ir.I32, 0))

    def _vectors(self, count: int) -> _Nodes:
        code = self._code
        columns = [code.allocate(count * code.lanes * var.type.size) for var in self.reduction.partials]
        return _Nodes(code, self.reduction, columns, code.lanes)

    def add(self, partials: Node, mask: Term | None, position: Term) -> None:
        # The lanes past a row's end are overwritten by the next row, or by the padding.
        self._block.write(position, partials)

    def add_four(self, vectors: list[Node], position: Term) -> None:
        code, lanes = self._code, self._code.lanes
        appended = code.op("rsh", position, 2)
        spread = ([code.spread(term, lanes) for term in node] for node in vectors)
        self._block.write(code.op("add", appended, (BLOCK_VECTORS + 1) * lanes), self._grandparent(*spread))
        code.set(self._appended, code.op("add", appended, lanes))

    def _grandparent(self, a: Node, b: Node, c: Node, d: Node) -> Node:
        """Folds four vectors into one. Eight lanes are shuffled across halves only once, as that is slow."""
        code = self._code
        if code.lanes != 8 or any(term.type.size != 4 for term in a):
            return self._pair(self._pair(a, b), self._pair(c, d))

        def within_halves(left: Node, right: Node) -> Node:
            even, odd = (
                [
                    code.shuffle(*pair, [at + parity for at in _EVEN_IN_HALVES])
                    for pair in zip(left, right, strict=True)
                ]
                for parity in (0, 1)
            )
            return _merge(code, self.reduction, even, odd)

        mixed = within_halves(within_halves(a, b), within_halves(c, d))
        return [code.shuffle(term, term, [0, 4, 1, 5, 2, 6, 3, 7]) for term in mixed]

    def close_block(self, filled: Term) -> None:
        code, lanes, block = self._code, self._code.lanes, self._block
        # Each four vectors' grandparent is appended to the next level, which `add_four` may have begun. Only
        # the last four of a level are padded, so that a short block takes little time.
        start, room, count, done = 0, BLOCK_VECTORS * lanes, filled, code.get(self._appended)
        while room > lanes:
            above, rounded = (
                start + room + lanes,
                code.op("and", code.op("add", count, 4 * lanes - 1), -4 * lanes),
            )
            with code.count(count, rounded, lanes) as position:
                block.write(code.op("add", position, start), self._identity)
            count = code.op("rsh", rounded, 2)
            with code.count(done, count, lanes) as position:
                first = code.op("add", code.op("mul", position, 4), start)
                a, b, c, d = (block.read(code.op("add", first, number * lanes)) for number in range(4))
                block.write(code.op("add", position, above), self._grandparent(a, b, c, d))
            start, room, done = above, room // 4, constant(ir.I32, 0)
        code.set(self._appended, constant(ir.I32, 0))
        self._hold(block.read(start))
        blocks = code.get(self._blocks)
        carries = code.op("popcount", code.op("and", blocks, code.op("not", code.op("add", blocks, 1))))
        top = code.op("mul", carries, lanes)
        with code.count(0, top, lanes) as position:
            self._hold(self._pair(self._stack.read(position), self._held()))
        self._stack.write(top, self._held())
        code.set(self._blocks, code.op("add", blocks, 1))

    def finish(self, chunk: Term) -> None:
        code = self._code
        blocks = code.get(self._blocks)
        self._hold(self._identity)
        with code.count(0, code.op("sub", _LEVELS, code.op("clz", blocks))) as level:
            occupied = code.op("ne", code.op("and", code.op("rsh", blocks, level), 1), 0)
            waiting, held = self._stack.read(code.op("mul", level, code.lanes)), self._held()
            left = [code.op("select", occupied, *pair) for pair in zip(waiting, held, strict=True)]
            right = [code.op("select", occupied, *pair) for pair in zip(held, self._identity, strict=True)]
            self._hold(self._pair(left, right))
        super().finish(chunk)
