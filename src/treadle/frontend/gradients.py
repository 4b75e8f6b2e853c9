"""Translates what has a derivative of its own. Only a function that is differentiated gets a `Rule`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from treadle import ir
from treadle.frontend import calls
from treadle.frontend.builder import Builder
from treadle.frontend.conversions import convert, materialise, unpacked
from treadle.frontend.registry import intrinsic
from treadle.frontend.scalars import arithmetic
from treadle.frontend.values import ArrayView, Data, Leaves, shown
from treadle.lang import gradients


def _ruled(b: Builder, values: Sequence[ir.Value], arguments: Sequence[ir.Value] = (), **how: Any) -> Leaves:
    results = tuple(ir.Slot("result", each.type) for each in values)
    return b.emit(ir.Rule((*arguments,), (*values,), results, span=b.span(), **how)).results


def refused(b: Builder, what: str, arguments: Sequence[ir.Value], values: Leaves) -> Leaves:
    return _ruled(b, values, arguments, refusal=what) if b.is_differentiated else values


@intrinsic(gradients.stop_gradient)
def _stop_gradient(b: Builder, x: Any) -> Any:
    if isinstance(x, ArrayView):
        from treadle.frontend.ndarrays import elementwise

        return elementwise.mapped(b, lambda each: _stop_gradient(b, each), x, element=x.element)
    if type(x) is tuple:
        return tuple(_stop_gradient(b, each) for each in x)
    if not (b.is_differentiated and isinstance(x, Data) and any(leaf.type.is_float for leaf in x.leaves)):
        return x
    if x.weak and not b.numpy_rules:
        return arithmetic.componentwise(b, lambda leaf: _ruled(b, [leaf])[0], [x])
    return replace(x, leaves=_ruled(b, x.leaves))


def _numbers_in(value: Any) -> Iterator[Data]:
    if isinstance(value, tuple):
        for each in value:
            yield from _numbers_in(each)
    elif isinstance(value, Data):
        yield value


def _with_leaves(value: Any, leaves: Iterator[ir.Value]) -> Any:
    if type(value) is tuple:
        return tuple(_with_leaves(each, leaves) for each in value)
    return Data(value.type, tuple(next(leaves) for _ in value.leaves)) if isinstance(value, Data) else value


def _shares(b: Builder, argument: Any, share: Any) -> Iterator[ir.Value]:
    """Yields a cotangent for each of an argument's leaves."""
    if type(argument) is tuple and share is not None:
        if not isinstance(share, tuple) or len(share) != len(argument):
            raise b.error(
                f"a backward function gives {shown(share)} for {len(argument)} arguments",
                "Return a tuple with the gradient of each, or None in its place.",
            )
        for pair in zip(argument, share, strict=True):
            yield from _shares(b, *pair)
        return
    for each in _numbers_in(argument):
        is_zero = share is None or not any(leaf.type.is_float for leaf in each.leaves)
        yield from (
            (ir.const(x.type, 0) for x in each.leaves)
            if is_zero
            else convert(b, share, each.type, "the gradient").leaves
        )


def with_rule(
    b: Builder,
    arguments: Sequence[Any],
    forward: Callable[[], Any],
    backward: Callable[..., Any],
    nearby: Callable[[Any], Any] | None = None,
) -> Any:
    """Gives what `forward` does. `backward` takes its cotangent, its value and the arguments."""
    if not b.is_differentiated:
        return forward()
    arguments = tuple(
        materialise(b, x, "an argument") if isinstance(x, Data) and x.weak else x for x in arguments
    )
    b.is_differentiated = False
    try:
        made = forward()
        result = unpacked(materialise(b, made, "the result of a function with a custom gradient"))
        taken, given = (
            [leaf for each in _numbers_in(x) for leaf in each.leaves] for x in (arguments, result)
        )
        moved = tuple(leaf for each in _numbers_in(nearby(result)) for leaf in each.leaves) if nearby else ()
        params = [ir.Param("operand", each.type) for each in (*given, *taken, *given)]
        cotangent, operands, value = _with_leaves((result, arguments, result), iter(params))

        def translate() -> list[ir.Value]:
            shares = backward(cotangent, value, *operands)
            is_bare = len(operands) == 1 and (not isinstance(shares, tuple) or type(operands[0]) is tuple)
            return list(_shares(b, operands, (shares,) if is_bare else shares))

        shares = b.within(body := ir.Block(), translate)
    finally:
        b.is_differentiated = True
    if any(isinstance(each, ir.Access) and each.buffer.space != "local" for each in ir.walk(body)):
        raise b.error(
            "a backward function in a kernel cannot use an array", "Pass it the elements that it needs."
        )
    function = ir.Function("backward", (), (*params,), body, (*shares,))
    return _with_leaves(result, iter(_ruled(b, given, taken, backward=function, nearby=moved)))


def by_library(b: Builder, name: str, arguments: Sequence[Any], forward: Callable[[], Any]) -> Any:
    """Gives a function of the library its derivative, if it has one of its own."""
    if not b.is_differentiated or not any(
        x.type.is_float for each in _numbers_in((*arguments,)) for x in each.leaves
    ):
        return forward()
    from treadle.lang.derivatives import DERIVATIVES, NEARBY

    def call(function: Any, *operands: Any) -> Any:
        with b.under_rules(numpy=False):
            return calls.call(b, function, operands, {})

    if name not in DERIVATIVES:
        return forward()
    nearby = partial(call, NEARBY[name]) if name in NEARBY else None
    return with_rule(b, arguments, forward, partial(call, DERIVATIVES[name]), nearby)


@intrinsic(gradients.custom_gradient)
def _custom_gradient(b: Builder, forward: Any, backward: Any) -> Any:
    raise b.error(
        "`custom_gradient` cannot be called in a kernel", "Make the helper outside, and call it here."
    )


def call_custom(b: Builder, function: gradients.CustomGradient, arguments: Sequence[Any]) -> Any:
    forward = b.captures.attribute(function, "forward")

    def holds_array(value: Any) -> bool:
        return isinstance(value, ArrayView) or (
            isinstance(value, tuple) and (type(value) is not tuple or any(map(holds_array, value)))
        )

    if b.is_differentiated and holds_array((*arguments,)):
        raise b.error(
            "in a kernel, a function with a custom gradient cannot take an array",
            "Pass it one element at a time, or call it in a program, on Residents.",
        )

    def backward(cotangent: Any, value: Any, *operands: Any) -> Any:
        return calls.call(b, b.captures.attribute(function, "backward"), (cotangent, *operands), {})

    return with_rule(b, arguments, lambda: calls.call(b, forward, arguments, {}), backward)
