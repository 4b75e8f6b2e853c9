"""How deeply a function's branches and loops nest, and the room on Python's stack that compiling them takes.

Every `elif`, every further operand of `and` or `or`, and all that follows a guarded `continue` or `return` is
one level deeper, so generated code easily nests hundreds deep. The passes recurse over blocks.
"""

from __future__ import annotations

import ast
import sys

from treadle import ir
from treadle.errors import CompileError, Span

DEEPEST = 256
_FRAMES_PER_LEVEL = 16
"""More Python frames than any pass uses for one level of nesting."""
_ALWAYS_FITS = 32
"""Python's default limit has room for this many levels."""


def too_deep(span: Span | None) -> CompileError:
    return CompileError(
        f"this code nests too deeply: the limit is {DEEPEST} levels, where each `elif`, each operand of "
        "`and` or `or`, each early `continue` or `return`, and in a program each term of a sum, is one",
        span,
        "Look the values up in an array or a tuple, or split the chain into several statements.",
    )


def require_room(depth: int, span: Span) -> None:
    """Refuses too deep a nest, or raises Python's recursion limit. It stays raised for later passes."""
    if depth > DEEPEST:
        raise too_deep(span)
    if depth > _ALWAYS_FITS:
        sys.setrecursionlimit(max(sys.getrecursionlimit(), 1000 + _FRAMES_PER_LEVEL * depth))


def depth_of(body: ir.Block) -> int:
    """The depth that the body will have once each `continue` is a branch around the rest of its loop."""
    blocks = [body]
    for block in blocks:
        blocks += (inner for statement in block for inner in ir.blocks(statement))
    depths: dict[int, int] = {}
    continuing: set[int] = set()
    for block in reversed(blocks):
        deepest = guards = 0
        for statement in block:
            inner = list(map(id, ir.blocks(statement)))
            deepest = max([deepest, *(guards + 1 + depths[each] for each in inner)])
            is_guard = isinstance(statement, ir.If) and not continuing.isdisjoint(inner)
            guards += is_guard
            if is_guard or isinstance(statement, ir.Continue):
                continuing.add(id(block))
        depths[id(block)] = deepest
    return depths[id(body)]


def depth_of_syntax(node: ast.AST) -> int:
    depth, level = 0, [node]
    while level := [child for each in level for child in ast.iter_child_nodes(each)]:
        depth += 1
    return depth
