"""Reverse-mode differentiation. A backward pass adds nodes to the deferred graph, as a forward pass does."""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar, Token
from typing import Any

from treadle.errors import CompileError, CutGraph
from treadle.lang.gradients import differentiator
from treadle.nn.elementwise import apply
from treadle.nn.graph import LazyNode, NodeView, in_order
from treadle.nn.layouts import Shape
from treadle.nn.reductions import plus, summed_to

Pullback = Callable[[NodeView], NodeView]
"""Maps the gradient of a result to that of one operand, or of what the operand was broadcast to.

What it captures is kept for the backward pass. It is dropped at once if its operand needs no gradient.
"""
Outcome = tuple[NodeView, Sequence[Pullback | None]]
"""What a rule gives: the result, and a pullback for each of its first operands."""
Edge = tuple["GradFn", Pullback]
"""Leads from a result to the backward graph of one operand."""

is_enabled = ContextVar("treadle_gradients", default=True)


@contextlib.contextmanager
def enabling(enabled: bool) -> Iterator[None]:
    if not enabled:
        refuse_in_gradient("nn.no_grad()")
    token = is_enabled.set(enabled)
    try:
        yield
    finally:
        is_enabled.reset(token)


is_in_operation = ContextVar("treadle_in_operation", default=False)
"""Whether a function is being recorded whose gradient `nn.op` derives."""


def refuse_in_gradient(what: str) -> None:
    """`td.grad` sees only the kernels of tensors, and not what their graph says of their gradients."""
    if differentiator.get():
        remedy = (
            "Use td.stop_gradient or td.custom_gradient on Residents there, or differentiate with backward()."
        )
        raise CompileError(f"{what} cannot be used in a function whose gradient is derived", None, remedy)


class no_grad:
    """Turns gradients off in a `with` block, or in a function or generator that it decorates.

    Results that are computed there do not require a gradient, and nothing is kept for `backward()`.
    """

    def __init__(self) -> None:
        self._tokens: list[Token[bool]] = []

    def __enter__(self) -> None:
        refuse_in_gradient("nn.no_grad()")
        self._tokens.append(is_enabled.set(False))

    def __exit__(self, *error: object) -> None:
        is_enabled.reset(self._tokens.pop())

    def __call__(self, function: Any) -> Any:
        """Decorates a function. A generator's body runs after the call returns, so each step is wrapped."""
        if not inspect.isgeneratorfunction(function):
            return enabling(False)(function)

        @functools.wraps(function)
        def generate(*args: Any, **options: Any) -> Any:
            generator = function(*args, **options)
            resume, given = generator.send, None
            while True:
                try:
                    with enabling(False):
                        item = resume(given)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, given = generator.send, (yield item)
                except BaseException as error:
                    resume, given = generator.throw, error

        return generate


class GradFn:
    """A node of the backward graph, like PyTorch's `grad_fn`: with an edge to each operand that has one."""

    has_served = False
    """Whether a backward pass has gone through it."""

    def __init__(
        self,
        shape: Shape,
        edges: Sequence[Edge] = (),
        operands: Sequence[LazyNode] = (),
        result: LazyNode | None = None,
    ) -> None:
        """`operands` and `result` are the arrays that the pullbacks read: none, if they need only shapes."""
        self.shape = shape
        self.edges: Sequence[Edge] | None = edges
        """The edges, or None once a backward pass has released them."""
        self.versions = [(weakref.ref(node), node.version) for node in operands]
        self._savers = []
        for node in filter(None, (*operands, result)):
            node.savers[weakref.ref(self, node.savers.pop)] = node is result
            self._savers.append(node.savers)

    def release(self) -> None:
        """Lets go of the values that the pullbacks hold. Pullbacks that hold none can be used again."""
        if self.versions:
            self.edges = None
            for savers in self._savers:
                savers.pop(weakref.ref(self), None)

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


class Cut(GradFn):
    """Stands for a graph that was left behind. A backward pass that reaches it would miss some gradient."""

    def __init__(self, problem: str) -> None:
        super().__init__(())
        self._problem = problem

    def checked_edges(self) -> Sequence[Edge]:
        raise CutGraph(f"backward() would miss a part of the gradient: {self._problem}")


CUT_BY_PROGRAM = Cut(
    "a tensor that requires one was returned or changed by a program, or rebound in a td.loop or a device "
    "branch. A program passes gradients only if an argument requires one, and only to results that it has "
    "not itself differentiated. Pass such a tensor as an argument, call the program's py_func, or detach() "
    "the tensor if its gradient is not wanted"
)
CUT_BY_COPY = Cut(
    "a tensor that requires one was written into another in place, which records no gradient. Use the tensor "
    "itself, or detach() it if its gradient is not wanted"
)


def linked(shape: Shape, edges: Sequence[Edge], *saved: Any) -> GradFn | None:
    """Makes a `GradFn`, unless no edge leads to a leaf. `saved` are the remaining arguments of that class."""
    if any(not isinstance(source, Cut) for source, _ in edges):
        return GradFn(shape, edges, *saved)
    return edges[0][0] if edges else None


def backpropagate(root: GradFn, seed: NodeView, *, retain: bool) -> dict[GradFn, NodeView]:
    """Gives the gradient of each leaf, as nodes that are not computed yet."""
    order = in_order([root], lambda grad_fn: [source for source, _ in grad_fn.checked_edges()])
    gradients = {root: seed}
    for grad_fn in reversed(order):
        if grad_fn.edges:
            gradient, grad_fn.has_served = gradients.pop(grad_fn), True
            for source, pullback in grad_fn.edges:
                part = summed_to(pullback(gradient), source.shape)
                gradients[source] = apply(plus, gradients[source], part) if source in gradients else part
            if not retain:
                grad_fn.release()
    return gradients
