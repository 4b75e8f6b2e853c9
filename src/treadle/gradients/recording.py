"""Records a function for its gradient, with what it says of its own derivatives."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from treadle import ir
from treadle.compiler.gradients.sweeps import refusal
from treadle.compiler.gradients.tapes import Leaves
from treadle.compiler.gradients.uses import assigned_by, numbers_used, written_by
from treadle.errors import CompileError
from treadle.graph.nodes import (
    Allocate,
    ArrayName,
    Carry,
    CustomNode,
    Held,
    Node,
    as_value,
    next_serial,
    walk,
)
from treadle.lang.gradients import CustomGradient, differentiator
from treadle.lang.types import resolve_value
from treadle.recording.recorders import ProgramRecorder, author_span
from treadle.recording.results import detached
from treadle.recording.structures import leaves_of, mapped, parts_of
from treadle.runtime import creation
from treadle.runtime.residents import Resident, ResidentView, raw_storage
from treadle.runtime.scalars import Scalar, WeakScalar, Widening, scalar, value_type, widened


def floats_of(dtype: np.dtype[Any]) -> tuple[int, Leaves]:
    """The size of an array's element, and where its floats are."""
    leaves = resolve_value(dtype).leaves if dtype.kind in "fV" else ()
    return dtype.itemsize, tuple(leaf for leaf in leaves if leaf[1].is_float)


def has_floats(leaf: Any) -> bool:
    if isinstance(leaf, Scalar):
        return any(type.is_float for _, type in value_type(leaf).leaves)
    return isinstance(leaf, Resident) and bool(floats_of(leaf.dtype)[1])


@contextlib.contextmanager
def differentiating(recording: GradientRecorder | None) -> Iterator[None]:
    token = differentiator.set(recording)
    try:
        yield
    finally:
        differentiator.reset(token)


class GradientRecorder:
    def __init__(self, recorder: ProgramRecorder) -> None:
        self.recorder = recorder

    def values_of(self, number: Scalar) -> list[ir.Value]:
        pairs = zip(self.recorder.numbers_of(number), value_type(number).leaves, strict=True)
        return [as_value(each, type.loaded) for each, (_, type) in pairs]

    def held(self, number: Scalar, carry: Carry) -> Scalar:
        """Returns an equal Scalar whose numbers nothing else has."""
        values = self.values_of(number)
        own = [Held("number", each.type) for each in values]
        carry.numbers += zip(own, values, strict=True)
        return self.recorder.scalar_of(value_type(number), own)

    def primals_of(self, leaf: Any) -> list[Any]:
        """What the graph calls a Resident, or a Scalar's numbers."""
        return self.values_of(leaf) if isinstance(leaf, Scalar) else [raw_storage(leaf)]

    def recorded(self, function: Callable[[], Any]) -> tuple[list[Node], Any]:
        """Gives a function's nodes, and its result with arrays and numbers of its own."""
        recorder, first, nodes = self.recorder, next_serial(), list[Node]()
        with recorder.into(nodes):
            result = detached(
                function(), lambda x: x.serial > first and recorder.allocated.get(x) == recorder.depth
            )
            nodes.append(carry := Carry())
            return nodes, mapped(
                result, lambda leaf: self.held(leaf, carry) if isinstance(leaf, Scalar) else leaf
            )

    def unallocated(self, shape: tuple[int, ...], dtype: np.dtype[Any], is_blank: bool = False) -> Resident:
        """A new array whose `Allocate` node the caller will place."""
        with self.recorder.into([]):
            return creation.allocated(shape, dtype, is_blank)

    def outside(self, nodes: list[Node]) -> list[Any]:
        """The arrays and numbers that some nodes take from elsewhere."""
        own = {x.array for x in walk(nodes) if isinstance(x, Allocate)} | assigned_by(nodes)
        own |= {name for x in walk(nodes) if isinstance(x, Carry) for name, _ in x.arrays}
        used = [*(array for node in walk(nodes) for array in node.mentions()), *numbers_used(nodes)]
        return [each for each in dict.fromkeys(used) if each not in own]

    def opaque(self, function: Callable[[], Any], what: str) -> Any:
        """Records work through which a gradient is an error."""
        with differentiating(None):
            nodes, result = self.recorded(function)
        given = [x for leaf in leaves_of(result) if has_floats(leaf) for x in self.primals_of(leaf)]
        outputs = [(each, None) for each in (*given, *written_by(nodes).intersection(self.outside(nodes)))]
        self.recorder.block.append(
            CustomNode(nodes, [], outputs, [], [], self.outside(nodes), refusal(what, author_span()))
        )
        return result

    def stopped(self, value: Any) -> Any:
        def stop(leaf: Any) -> Any:
            if not has_floats(leaf):
                return copy.deepcopy(leaf) if isinstance(leaf, (Resident, np.ndarray)) else leaf
            nodes, made = self.recorded(lambda: leaf)
            # The copy may be given other contents later, whose cotangents end here.
            copies = [raw_storage(made)] if isinstance(made, Resident) else []
            outputs = [(each, ArrayName.blank(each.nbytes, each.itemsize)) for each in copies]
            self.recorder.block.append(CustomNode(nodes, [], outputs, [], []))
            if isinstance(leaf, WeakScalar):
                return WeakScalar(made, Widening(lambda: self.stopped(widened(leaf))))
            return made

        return mapped(value, stop)

    def custom(self, function: CustomGradient, args: tuple[Any, ...]) -> Any:
        name, span = getattr(function, "__name__", "forward"), author_span()
        if not any(map(has_floats, leaves_of(args))):
            return function.forward(*args)
        args = mapped(args, lambda leaf: creation.copy(leaf) if isinstance(leaf, ResidentView) else leaf)
        outputs: list[tuple[Any, Any]] = []

        def cotangent_of(leaf: Any) -> Any:
            if not has_floats(leaf):
                return leaf
            if isinstance(leaf, Resident):
                made = self.unallocated(leaf.shape, leaf.dtype, is_blank=True)
                outputs.append((raw_storage(leaf), raw_storage(made)))
                return made
            numbers = [Held("cotangent", x.type) if x.type.is_float else x for x in self.values_of(leaf)]
            outputs.extend(
                pair for pair in zip(self.values_of(leaf), numbers, strict=True) if pair[0].type.is_float
            )
            return self.recorder.scalar_of(value_type(leaf), numbers)

        with differentiating(None):
            forward, result = self.recorded(lambda: function.forward(*args))
            cotangent, backward = mapped(result, cotangent_of), list[Node]()
            with self.recorder.into(backward):
                returned = function.backward(cotangent, *args)
                is_bare = len(args) == 1 and not (isinstance(returned, tuple) and parts_of(args[0]) is None)
                pairs = list(
                    self._paired(
                        f"the backward function of `{name}`", args, (returned,) if is_bare else returned
                    )
                )
        taken = {x for leaf in leaves_of(args) if has_floats(leaf) for x in self.primals_of(leaf)}
        taken.update(ir.leaves(each for each in taken if isinstance(each, ir.Value)))
        if not written_by(forward).isdisjoint(self.outside(forward)):
            raise CompileError(
                f"`{name}` has a custom gradient, so it cannot write an array that it did not make",
                span,
                "Return a new array.",
            )
        inputs = [pair for x, y in pairs for pair in zip(self.primals_of(x), self.primals_of(y), strict=True)]
        elements = [
            isinstance(x, Resident) and floats_of(x.dtype) for x, _ in pairs for _ in self.primals_of(x)
        ]
        strays = [each for each in self.outside(forward) if each not in taken]
        error = CompileError(
            f"`{name}` has a custom gradient, and captures a value that needs one",
            span,
            "Pass that value as an argument.",
        )
        self.recorder.block.append(CustomNode(forward, backward, outputs, inputs, elements, strays, error))
        return result

    def _paired(self, subject: str, argument: Any, share: Any) -> Iterator[tuple[Any, Any]]:
        """Yields each array and Scalar of floats that has been given a gradient, with that."""
        if share is None or not any(map(has_floats, leaves_of(argument))):
            return
        parts: Sequence[Any] | None = parts_of(argument)
        if parts is not None:
            if len(shares := parts_of(share) or ()) != len(parts):
                raise TypeError(f"{subject} must give {len(parts)} gradients, or None for each that is zero")
            for pair in zip(parts, shares, strict=True):
                yield from self._paired(subject, *pair)
        elif isinstance(argument, Scalar):
            yield argument, scalar(share, value_type(argument))
        elif not isinstance(share, Resident) or (share.shape, share.dtype) != (
            argument.shape,
            argument.dtype,
        ):
            raise TypeError(
                f"{subject} must give a Resident of {argument.dtype} and the shape {argument.shape}, "
                f"not {share!r}"
            )
        else:
            yield argument, creation.copy(share) if isinstance(share, ResidentView) else share
