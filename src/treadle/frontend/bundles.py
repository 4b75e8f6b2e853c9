"""Declares bundles and translated functions as parameters. Calling such a function copies its IR."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from treadle import ir
from treadle.frontend.builder import Builder
from treadle.frontend.conversions import materialise, unpacked
from treadle.frontend.parameters import Declared, Deferred, declare
from treadle.frontend.registry import intrinsic
from treadle.frontend.values import BOOL, ArrayView, Data, NamedItems, Partial
from treadle.lang.bundles import BundleType, InlinedType, as_element
from treadle.lang.types import ValueType


@declare.register
def _declare_bundle(type: BundleType, name: str) -> Declared:
    named = {each: declare(item, each) for item, each in zip(type.items, type.names(name), strict=True)}
    parts = list(named.values())

    def start(b: Builder, others: Mapping[str, Any]) -> Any:
        items = [x.start(b, others) if isinstance(x := part.value, Deferred) else x for part in parts]
        return NamedItems.of(type.cls, items) if type.cls else tuple(items)

    buffers = tuple(buffer for part in parts for buffer in part.buffers)
    params = tuple(param for part in parts for param in part.params)
    return Declared(
        Deferred(start, parts={each: part.value for each, part in named.items()}), buffers, params
    )


@intrinsic(as_element)
def _as_element(b: Builder, value: Data) -> Data:
    return replace(value, is_byte=True) if value.type == BOOL else value


@dataclass(eq=False)
class _Inlined:
    """A translated function, with the caller's buffers and numbers that stand for its first ones."""

    function: ir.Function
    buffers: tuple[ir.Buffer, ...]
    params: tuple[ir.Param, ...]
    result: ValueType


@declare.register
def _declare_inlined(type: InlinedType, name: str) -> Declared:
    function: ir.Function = type.routine.function
    params: dict[Any, Any] = {
        param: ir.Param(param.name, param.type) for param in function.params[: type.params]
    }
    buffers = tuple(
        replace(buffer, shape=ir.substitute(buffer.shape, params))
        for buffer in function.buffers[: type.buffers]
    )
    inlined = _Inlined(function, buffers, tuple(params.values()), type.result)
    return Declared(Partial(_Inlined, (inlined,)), inlined.buffers, inlined.params)


@intrinsic(_Inlined)
def _call_inlined(b: Builder, inlined: _Inlined, /, *arguments: Any) -> Any:
    """A row of an array is passed as the whole array and its index, and anything else by value."""
    buffers: list[ir.Buffer] = []
    values: list[ir.Value] = []
    for argument in arguments:
        if isinstance(argument, ArrayView):
            assert isinstance(argument.buffer, ir.Buffer)
            buffers.append(argument.buffer)
            values += [*argument.buffer.shape, *argument.fixed]
        else:
            values += materialise(b, argument, "an argument").leaves
    function = inlined.function
    copier = _BodyCopier(b, dict(zip(function.params, [*inlined.params, *values], strict=True)))
    copier.own.update(zip(function.buffers, [*inlined.buffers, *buffers], strict=True))
    b.out += copier.block(function.body)
    return unpacked(Data(inlined.result, copier.values(function.results)))


class _BodyCopier(ir.Cloner):
    """Gives each copy its own variables and local arrays, and numbers its sites anew."""

    def __init__(self, b: Builder, params: Mapping[ir.Value, ir.Value]) -> None:
        super().__init__(params)
        self._builder = b
        self.own: dict[Any, Any] = {}

    def statement(self, statement: ir.Statement) -> None:
        changes: dict[str, Any] = {}
        for name, old in vars(statement).items():
            if isinstance(old, (ir.Var, ir.Buffer)):
                fresh = ir.Var(old.name, old.type) if isinstance(old, ir.Var) else replace(old)
                changes[name] = self.own.setdefault(old, fresh)
            elif isinstance(old, ir.Site):
                changes[name] = old._replace(order=self._builder.site(old.error, old.message).order)
        if isinstance(statement, (ir.For, ir.Loop)):
            # As in the reference, a function's loops run in order, even where it is called outside any other.
            changes["mode"] = "plain"
        self.emit(self.clone(statement, **changes))
