"""Reverse-mode differentiation. A backward pass adds nodes to the deferred graph, as a forward pass does."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import NamedTuple

import treadle as td
from treadle.nn.elementwise import apply, copied
from treadle.nn.folds import plus, summed_to
from treadle.nn.graph import Node, Value, evaluate, evaluating, in_order, overwrite, stored
from treadle.nn.layouts import Shape

Pullback = Callable[[Value], Value]
"""From the gradient of a result to that of one operand, or of what the operand was broadcast to.

What it captures is kept for the backward pass. It is dropped at once if its operand needs no gradient.
"""
Outcome = tuple[Value, Sequence[Pullback | None]]
"""What a rule gives: the result, and a pullback for each of its first operands."""

is_enabled = ContextVar("treadle_gradients", default=True)


@contextlib.contextmanager
def no_grad() -> Iterator[None]:
    """Operations in the block, or in the decorated function, record no gradient rules."""
    token = is_enabled.set(False)
    try:
        yield
    finally:
        is_enabled.reset(token)


class Edge(NamedTuple):
    source: Origin
    pullback: Pullback


class Origin:
    """How a tensor depends on those that need gradients."""

    def __init__(self, shape: Shape, edges: Sequence[Edge] = (), operands: Sequence[Node] = ()) -> None:
        self.shape = shape
        self.edges: Sequence[Edge] | None = edges
        """None once a backward pass has released them."""
        self.versions = [(weakref.ref(node), node.version) for node in operands]

    @property
    def holds_values(self) -> bool:
        """Only then has it anything to release, or that a change in place could spoil."""
        return bool(self.versions)

    def checked_edges(self) -> Sequence[Edge]:
        if self.edges is None:
            raise RuntimeError(
                "an earlier backward() released this graph; compute the result again, or give that call "
                "retain_graph=True"
            )
        if any((node := held()) and node.version != version for held, version in self.versions):
            raise RuntimeError(
                "a tensor that this result was computed from has since been changed in place, as by an "
                "optimiser's step(); call backward() before the change"
            )
        return self.edges


class Leaf(Origin):
    """Where gradients end up. Its gradient is a whole node that nothing else has."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.gradient: Value | None = None
        self.home: Value | None = None
        """A replay runs no Python, so a leaf that a program has captured keeps its gradient in one place."""

    def settle(self, tier: str) -> None:
        """Gives the gradient its home, and computes whatever still needs its present contents."""
        if self.home is None:
            self.home = stored(td.zeros(self.shape), self.shape)
            self.home.node.is_captured = True
            if self.gradient is not None:
                self.replace(tier, self.gradient)
        if self.home.node.readers:
            evaluate(tier, (), [self.home.node])

    def replace(self, tier: str, gradient: Value | None) -> None:
        if self.home is None:
            self.gradient = gradient and copied(gradient)
        elif gradient is None:
            self.settle(tier)
            self.home.storage.fill(0.0)
        else:
            overwrite(tier, [(self.home, copied(gradient))])
            self.gradient = self.home


@td.kernel
def accumulate(gradient: td.Array[td.f32], total: td.Array[td.f32]) -> None:
    for i in range(len(total)):
        total[i] += gradient[i]


def backpropagate(tier: str, root: Origin, seed: Value, *, retain: bool) -> None:
    order = in_order([root], lambda origin: [edge.source for edge in origin.checked_edges()])
    gradients = {root: seed}
    for origin in reversed(order):
        if not isinstance(origin, Leaf):
            gradient = gradients.pop(origin)
            for source, pullback in origin.edges or ():
                part = summed_to(pullback(gradient), source.shape)
                gradients[source] = apply(plus, gradients[source], part) if source in gradients else part
            origin.edges = None if origin.holds_values and not retain else origin.edges
    arriving = []
    for leaf, gradient in gradients.items():
        assert isinstance(leaf, Leaf)
        if leaf.home:
            is_usable = gradient.is_whole and gradient.node is not leaf.home.node
            arriving.append((leaf.home, gradient if is_usable else copied(gradient)))
            leaf.gradient = leaf.home
        else:
            leaf.gradient = apply(plus, leaf.gradient, gradient) if leaf.gradient else copied(gradient)
    if arriving:
        with evaluating(tier, [new.node for _, new in arriving], [home.node for home, _ in arriving]) as work:
            for home, new in arriving:
                accumulate(work.storage_of(new.node), home.storage)
