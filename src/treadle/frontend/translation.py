"""From a Python function to an IR function."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from treadle import ir
from treadle.errors import CompileError
from treadle.frontend import calls, frames, source, webs
from treadle.frontend.builder import Builder, Plan
from treadle.frontend.captures import Captures
from treadle.frontend.conversions import materialise, unpacked
from treadle.frontend.signatures import annotation_of, bind_variables, plain_function, signature
from treadle.frontend.values import Data, View, number
from treadle.lang.types import ArrayType, ValueType

_MOST_PASSES = 100


class Translation(NamedTuple):
    function: ir.Function
    arguments: tuple[ir.Buffer | tuple[ir.Param, ...], ...]
    """For each parameter, its buffer or the `Param`s of its leaves."""
    result: ValueType | None
    captures: Captures


def translate(
    function: Callable[..., Any], types: Sequence[ValueType | ArrayType], *, fast: bool = False
) -> Translation:
    """The IR of a kernel, given one concrete type for each parameter."""
    plain = plain_function(function)
    parameters = signature(plain).parameters
    arguments: list[ir.Buffer | tuple[ir.Param, ...]] = []
    params: list[ir.Param] = []
    values: dict[str, Any] = {}
    for (name, *_), type in zip(parameters, types, strict=True):
        if isinstance(type, ArrayType):
            assert isinstance(type.element, ValueType)
            own = tuple(ir.Param(f"{name}.shape[{axis}]", ir.I32) for axis in range(type.ndim))
            buffer = ir.Buffer(name, own, type.element.itemsize, type.element.unit)
            arguments.append(buffer)
            values[name] = View(buffer, type.element)
        else:
            own = tuple(ir.Param(name, storage.loaded) for _, storage in type.leaves)
            arguments.append(own)
            values[name] = unpacked(Data(type, own))
        params += own

    def prepare(frame: frames.Frame) -> None:
        frame.bindings = bind_variables(
            [(each.type, type) for each, type in zip(parameters, types, strict=True)]
        )
        annotation = annotation_of(plain, "return")
        frame.result_annotation = webs.UNKNOWN if annotation is inspect.Parameter.empty else annotation

    b, result = _converge(plain, values, fast, prepare)
    results = result.leaves if result else ()
    _prune(b.out, results)
    buffers = tuple(argument for argument in arguments if isinstance(argument, ir.Buffer))
    made = ir.Function(plain.__name__, buffers, tuple(params), b.out, results)
    return Translation(made, tuple(arguments), result.type if result else None, b.captures)


def template(
    function: Callable[..., Any], types: Sequence[ir.ScalarType]
) -> tuple[tuple[ir.Param, ...], tuple[ir.Value, ...]]:
    """One of the compiler's own branch-free functions, as a pure graph over its parameters."""
    plain = plain_function(function)
    names = source.definition(plain).parameters
    params = tuple(ir.Param(name, type) for name, type in zip(names, types, strict=True))
    b, result = _converge(plain, {param.name: number(param) for param in params}, False, lambda frame: None)
    if (
        result is None
        or not all(leaf.static for leaf in result.leaves)
        or any(isinstance(statement, ir.Check) for statement in ir.walk(b.out))
    ):
        raise CompileError(
            f"`{plain.__name__}` is not a pure function of its parameters",
            b.span(),
            "Use conditional expressions, and no loops, checks or early returns.",
        )
    return params, result.leaves


def _converge(
    function: FunctionType, values: dict[str, Any], fast: bool, prepare: Callable[[frames.Frame], None]
) -> tuple[Builder, Data | None]:
    """Translates again and again, until the locals' types are those that the last pass assumed."""
    definition = source.definition(function)
    span = definition.span(definition.node)
    plan = Plan()
    history = [plan.state()]
    error: CompileError | None = None
    while len(history) < _MOST_PASSES:
        b = Builder(plan, fast)
        b.frame, b.node = frames.Frame(-1, definition, function), definition.node
        prepare(b.frame)
        try:
            result = _one_pass(b, values)
        except RecursionError:
            raise CompileError(
                f"`{definition.name}` nests its expressions, branches or calls too deeply",
                span,
                "Split the deepest one into several statements.",
            ) from None
        webs.solve(b)
        error, state = b.errors[0] if b.errors else error, plan.state()
        if state == history[-1] and not b.errors:
            return b, result
        if state in history:
            break
        history.append(state)
    raise (
        error
        or CompileError("the types of the locals do not settle", span, "Annotate them, as in `x: f32 = 0`.")
    ).with_traceback(None)


def _one_pass(b: Builder, values: dict[str, Any]) -> Data | None:
    frame, node = b.frame, b.node
    try:
        result = calls.run(b, frame, values)
        frames.check_reads(b)
        b.frame, b.node = frame, node
        return None if result is None else materialise(b, result, "a kernel's result")
    except CompileError as error:
        b.errors.append(error)
        return None


def _prune(body: ir.Block, results: Sequence[ir.Value]) -> None:
    """Drops the reads that nothing uses, so that `q = p[j]` touches only the fields that `q` is asked for."""
    used = set(ir.postorder([*ir.roots(body), *results]))
    stack = [body]
    while stack:
        block = stack.pop()
        block[:] = [each for each in block if not isinstance(each, (ir.Get, ir.Load)) or each in used]
        stack += [inner for statement in block for inner in ir.blocks(statement)]
