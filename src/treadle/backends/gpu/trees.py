"""Reductions in tree order on a GPU: within an invocation, across a workgroup, and over the workgroups.

Every split is at a power of two and missing leaves are the identity, so the fold is in tree order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

from treadle import ir
from treadle.backends.gpu import memory, words
from treadle.ir.counting import ceil_div

Node = tuple[ir.Value, ...]
"""One value of the tree: the scalars of all a loop's reductions together."""

_RADIX = 16
_LOCAL_ID = ir.builtin("local_id")


class Tree:
    """Writes the code that folds all of one loop's reductions together."""

    def __init__(self, reductions: Sequence[ir.Reduction], lanes: int = 1) -> None:
        """With more than one lane to a subgroup, it folds a workgroup by shuffles."""
        self._reductions, self._lanes = reductions, lanes
        self.partials = [var for reduction in reductions for var in reduction.partials]
        self.identity: Node = tuple(value for reduction in reductions for value in reduction.identity)
        self.width = sum(words.word_count(var.type) for var in self.partials)
        """The number of words in a node."""

    def merge(self, left: Node, right: Node) -> Node:
        merged: list[ir.Value] = []
        for reduction in self._reductions:
            mine = slice(len(merged), len(merged) + len(reduction.partials))
            operands = zip((*reduction.left, *reduction.right), (*left[mine], *right[mine]), strict=True)
            merged += ir.substitute(reduction.merged, dict(operands))
        return tuple(merged)

    def fold(self, nodes: Sequence[Node]) -> Node:
        """Folds a number of nodes that is a power of two."""
        half = len(nodes) // 2
        return self.merge(self.fold(nodes[:half]), self.fold(nodes[half:])) if half else nodes[0]

    def _to_words(self, node: Node) -> list[ir.Value]:
        return [word for value in node for word in words.to_words(value)]

    def _from_words(self, flat: Sequence[ir.Value]) -> Node:
        remaining = iter(flat)
        return tuple(
            words.from_words([next(remaining) for _ in range(words.word_count(var.type))], var.type)
            for var in self.partials
        )

    def _array(self, length: int, space: Literal["shared", "local"]) -> ir.Buffer:
        size = ir.const(ir.I32, length * self.width)
        return ir.Buffer("tree", (size,), 4, ir.U32, space)

    def _put(self, array: ir.Buffer, index: ir.Value, node: Node) -> ir.Block:
        length = ir.op("floordiv", array.shape[0], self.width)
        return [words.store(array, index + length * at, x) for at, x in enumerate(self._to_words(node))]

    def _take(self, out: ir.Block, array: ir.Buffer, index: ir.Value) -> Node:
        length = ir.op("floordiv", array.shape[0], self.width)
        loads = [words.load(array, index + length * part) for part in range(self.width)]
        out += loads
        return self._from_words(loads)

    def across_workgroup(self, node: Node, size: int, finish: Callable[[Node], ir.Block]) -> ir.Block:
        """Folds each invocation's node. The first invocation then runs what `finish` makes of the root."""
        if self._lanes > 1:
            return self._by_shuffles(node, size, finish)
        code: ir.Block = []
        active = code
        while size > 1:
            radix = min(size, _RADIX)
            # One spare word after each run keeps the readers in different banks.
            level = self._array(size + size // radix, "shared")
            active += self._put(level, _LOCAL_ID + ir.op("floordiv", _LOCAL_ID, radix), node)
            size //= radix
            active = []
            code += [ir.Barrier(), ir.If(size > _LOCAL_ID, active)]
            node = self.fold([self._take(active, level, _LOCAL_ID * (radix + 1) + k) for k in range(radix)])
        active += finish(node)
        return code

    def to_whole_workgroup(self, code: ir.Block, node: Node, size: int) -> Node:
        """Folds each invocation's node, and gives them all the root."""
        told = self._array(1, "shared")
        code += [
            *self.across_workgroup(node, size, lambda root: self._put(told, ir.ZERO, root)),
            ir.Barrier(),
        ]
        return self._take(code, told, ir.ZERO)

    def _by_shuffles(self, node: Node, size: int, finish: Callable[[Node], ir.Block]) -> ir.Block:
        code: ir.Block = []
        lanes, count = self._lanes, size // self._lanes
        node, first = self.across_lanes(code, node, lanes), code
        if count > 1:
            roots, first = self._array(count, "shared"), []
            put = self._put(roots, ir.op("floordiv", _LOCAL_ID, lanes), node)
            code += [ir.If(ir.op("eq", _LOCAL_ID & lanes - 1, 0), put), ir.Barrier()]
            code.append(ir.If(lanes > _LOCAL_ID, first))
            node = self.across_lanes(first, self._take(first, roots, _LOCAL_ID & count - 1), count)
        first.append(ir.If(ir.op("eq", _LOCAL_ID, 0), finish(node)))
        return code

    def across_lanes(self, out: ir.Block, node: Node, count: int) -> Node:
        """Folds the nodes of a subgroup's first `count` lanes. The root is right in the first lane only."""
        lane = _LOCAL_ID & self._lanes - 1
        for level in range(count.bit_length() - 1):
            node = self.merge(node, self.from_lane(out, node, lane ^ 1 << level))
        return node

    def from_lane(self, out: ir.Block, node: Node, lane: ir.Value) -> Node:
        moved = [ir.Subgroup("shuffle", (word, ir.cast(lane, ir.U32))) for word in self._to_words(node)]
        out += moved
        return self._from_words(moved)

    def leave_partial(self, tile: ir.Value, node: Node) -> ir.Block:
        """Stores a tile's root. Word by word, four neighbouring tiles share a quad, to be read at once."""
        start = (tile >> 2) * (4 * self.width) + (tile & 3)
        return [words.store(memory.PARTIALS, start + 4 * at, x) for at, x in enumerate(self._to_words(node))]

    def partial_bytes(self, tiles: int) -> int:
        return 16 * self.width * (tiles // 4 + 1)

    def gather_partials(self, code: ir.Block, tiles: ir.Value, size: int) -> Node:
        """Each of `size` neighbouring invocations folds its share of the partials, in runs that it stacks."""
        run = _RADIX if self.width <= 4 else 4
        needed = ir.op("max", ceil_div(tiles, run * size), 1)
        runs = ir.ONE << ir.op("sub", 32, ir.op("clz", needed - 1))  # The next power of two.
        stack = self._array(32, "local")
        top = [ir.Var("folded", var.type) for var in self.partials]
        number, level = ir.Slot("run", ir.I32), ir.Slot("level", ir.I32)

        body: ir.Block = []
        first = ((_LOCAL_ID & size - 1) * runs + number) * run
        nodes = [node for at in range(0, run, 4) for node in self._four_partials(body, first + at, tiles)]
        body += map(ir.Set, top, self.fold(nodes))
        # As in counting in binary: each trailing one of the run's number is a finished subtree to its left.
        carries = ir.op("popcount", number & ~(number + 1))
        carry: ir.Block = []
        carry += map(ir.Set, top, self.merge(self._take(carry, stack, level), _read(carry, top)))
        body.append(ir.For(level, ir.ZERO, carries, ir.ONE, carry))
        body += self._put(stack, carries, _read(body, top))
        code.append(ir.For(number, ir.ZERO, runs, ir.ONE, body))
        return _read(code, top)

    def _four_partials(self, out: ir.Block, first: ir.Value, tiles: ir.Value) -> list[Node]:
        start = ir.select(first < tiles, first >> 2, 0) * self.width
        quads = [words.load(memory.PARTIAL_QUADS, start + part) for part in range(self.width)]
        out += quads
        return self.four_nodes(list(map(words.lanes, quads)), first, tiles)

    def four_nodes(self, quads: Sequence[Sequence[ir.Value]], first: ir.Value, tiles: ir.Value) -> list[Node]:
        """Gives the roots of four tiles from their words, and the identity for a tile past the last."""
        nodes = []
        for lane, flat in enumerate(zip(*quads, strict=True)):
            node, exists = self._from_words(flat), first + lane < tiles
            nodes.append(tuple(ir.select(exists, *pair) for pair in zip(node, self.identity, strict=True)))
        return nodes


def _read(out: ir.Block, variables: Sequence[ir.Var]) -> Node:
    gets = tuple(map(ir.Get, variables))
    out += gets
    return gets
