"""The front end's driver: from a Python function and concrete parameter types to an IR function.

The function's body is interpreted over symbolic values (`values.py`), which emits IR through a `Builder`. The
types of locals and the widths of numbers are not known beforehand, so the body is translated repeatedly, each
pass using what the last one inferred, until nothing changes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from types import FunctionType
from typing import Any, NamedTuple

from treadle import ir
from treadle.errors import CompileError
from treadle.frontend import calls, frames, nesting, source, variables
from treadle.frontend.arrays import aliasing, memory
from treadle.frontend.builder import Builder, Inference
from treadle.frontend.captures import Captures
from treadle.frontend.conversions import materialise
from treadle.frontend.interface import Interface
from treadle.frontend.parameters import Deferred, declare, with_parts
from treadle.frontend.resources import rules
from treadle.frontend.resources.workgroups import EntryContext
from treadle.frontend.signatures import (
    bind_variables,
    evaluated_annotations,
    is_ignored,
    plain_function,
    signature,
)
from treadle.frontend.values import ArrayView, Data, class_of, number
from treadle.lang.callables import Constant
from treadle.lang.textures import TextureType
from treadle.lang.types import ArrayType, LaidOutArray, NumberType, ValueType, VectorType
from treadle.lang.workgroups import counts_fit
from treadle.target import Target

# Importing these enters their handlers in the tables of intrinsics and of parameters.
from treadle.frontend import bundles, gradients  # noqa: F401  # isort: skip
from treadle.frontend.resources import subgroups  # noqa: F401  # isort: skip
from treadle.frontend.scalars import functions  # noqa: F401  # isort: skip

_MOST_PASSES = 100


class Translation(NamedTuple):
    """A translated function, the type of its result, and the host values that were compiled into it."""

    function: ir.Function
    result: ValueType | None
    captures: Captures
    interface: Interface | None = None


def translate(
    function: Callable[..., Any],
    types: Sequence[Any],
    *,
    fast: bool = False,
    stage: object = None,
    decorator: str | None = None,
    numbers: Iterable[Any] | None = None,
    is_differentiated: bool = False,
) -> Translation:
    """Translates a kernel, given one concrete type for each parameter.

    For an entry or a shader, `stage` is the object that answers its questions about where it is running.
    `numbers` are those of the present call, with None for any on a device. Only with them can a function
    have arrays of its own.
    """
    plain = plain_function(function)
    parameters = signature(plain, decorator).parameters

    def prepare(b: Builder) -> None:
        frame, b.is_differentiated = b.frame, is_differentiated
        frame.stage = stage
        frame.numpy_rules = frame.has_wide_defaults = decorator == "jit"
        frame.bindings = bind_variables(
            [(each.type, type) for each, type in zip(parameters, types, strict=True)]
        )
        annotation = dict(evaluated_annotations(plain)).get("return", variables.UNKNOWN)
        frame.result_annotation = (
            variables.UNKNOWN if is_ignored(annotation, frame.numpy_rules) else annotation
        )

    named = dict(zip((each.name for each in parameters), types, strict=True))
    return _translate(plain, named, fast, prepare, parallel_loops=stage is None, numbers=numbers)


def translate_entry(
    function: Callable[..., Any], types: Sequence[Any], size: tuple[int, int, int], target: Target, fast: bool
) -> Translation:
    """Translates a `@td.compute` entry. The IR function takes the three counts of workgroups last."""
    context = EntryContext(size, target)
    made = translate(function, types, fast=fast, stage=context)
    definition = source.definition(plain_function(function))
    span = definition.span(definition.node)
    if made.result is not None:
        raise CompileError(
            f"entry `{definition.name}` returns {made.result}, but its invocations have nowhere to return to",
            span,
            "Store the result in an array.",
        )
    for statement in ir.walk(made.function.body):
        if isinstance(statement, (ir.For, ir.Loop)):
            statement.mode = "plain"
    message = f"group counts must not be negative, nor make more than {ir.I32.highest:,} invocations"
    fits = ir.Check(counts_fit(context.counts, math.prod(size)), ir.Site(0, ValueError, message, span))
    named = zip(definition.parameters, types, strict=True)
    sampled = tuple(name for name, type in named if isinstance(type, TextureType))
    launch = replace(context.launch, body=[ir.Attempt(made.function.body)], span=span, textures=sampled)
    params = (*made.function.params, *context.counts)
    return made._replace(function=replace(made.function, params=params, body=[fits, launch]))


def translate_helper(function: Callable[..., Any], types: Sequence[Any]) -> Translation:
    """Translates a function that has no annotations, such as one that combines Scalars."""
    plain = plain_function(function)
    names = source.definition(plain).parameters
    return _translate(plain, dict(zip(names, types, strict=True)), False, lambda b: None)


def _translate(
    function: FunctionType,
    types: dict[str, Any],
    fast: bool,
    prepare: Callable[[Builder], None],
    parallel_loops: bool = True,
    numbers: Iterable[Any] | None = None,
) -> Translation:
    if not all(
        isinstance(each, (ValueType, Constant)) or type(each) in (ArrayType, LaidOutArray)
        for each in types.values()
    ):
        # These register the other kinds of parameter, which most kernels have no need to load.
        from treadle.frontend.resources import containers, textures  # noqa: F401
    declared = {name: declare(type, name) for name, type in types.items()}
    params = tuple(param for each in declared.values() for param in each.params)
    hints = None if numbers is None else dict[ir.Value, Any](zip(params, numbers, strict=False))
    b, returned = _converge(
        function, {name: each.value for name, each in declared.items()}, fast, prepare, hints
    )
    has_arrays = not isinstance(returned, Data | None)
    result = returned
    if has_arrays:
        result = materialise(b, tuple(returned.values), "") if returned.values else None
    captured = [x.buffer for x in b.inferred.captured.values() if isinstance(x.buffer, ir.Buffer)]
    buffers = (*(buffer for each in declared.values() for buffer in each.buffers), *captured)
    params += tuple(extent for buffer in captured for extent in buffer.shape if isinstance(extent, ir.Param))
    by_value = {name: type for name, type in types.items() if isinstance(type, ValueType)}
    aggregates = tuple(
        name for name, type in by_value.items() if not isinstance(type, (NumberType, VectorType))
    )
    made = ir.Function(
        function.__name__, buffers, params, b.out, result.leaves if result else (), aggregates=aggregates
    )
    finisher = None
    if (
        has_arrays
        or b.arrays.has_references
        or b.sizes.guards.keys() - {ir.TRUE}
        or b.numpy_rules
        or b.arrays.log
    ):
        from treadle.frontend.ndarrays.prologues import Finisher

        finisher = Finisher(b, made, returned if has_arrays else None)
        made = finisher.resolved()
    _prune(made.body, made.results)
    rules.check_function(made, b.uses)
    made = rules.apply_to_loops(made, b.uses) if parallel_loops else rules.with_plain_loads(made)
    made = _narrow_parameters(made, b.wide_parameters)
    made, interface = finisher.split(made, params) if finisher and hints is not None else (made, None)
    return Translation(made, result.type if result else None, b.captures, interface)


def template(
    function: Callable[..., Any], types: Sequence[ir.ScalarType]
) -> tuple[tuple[ir.Param, ...], tuple[ir.Value, ...]]:
    """Translates one of the compiler's own branch-free functions to pure values over its parameters."""
    plain = plain_function(function)
    names = source.definition(plain).parameters
    params = tuple(ir.Param(name, type) for name, type in zip(names, types, strict=True))
    b, result = _converge(plain, {param.name: number(param) for param in params}, False, lambda b: None)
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
    function: FunctionType,
    values: dict[str, Any],
    fast: bool,
    prepare: Callable[[Builder], None],
    numbers: dict[ir.Value, Any] | None = None,
) -> tuple[Builder, Any]:
    """Repeats the translation until the types that a pass infers are those that it started from."""
    definition = source.definition(function)
    span = definition.span(definition.node)
    inferred, captures = Inference(), Captures()
    history = [inferred.state()]
    error: CompileError | None = None
    while len(history) < _MOST_PASSES:
        b = Builder(inferred, fast, captures, numbers)
        b.frame, b.node = frames.Frame(-1, definition, function), definition.node
        captures.function(function, definition.extent)
        prepare(b)
        try:
            result = _one_pass(b, values)
        except RecursionError:
            raise nesting.too_deep(span) from None
        variables.solve(b)
        if b.arrays.expressions:
            from treadle.frontend.ndarrays import fusion

            fusion.plan(b)
        error, state = b.errors[0] if b.errors else error, inferred.state()
        nesting.require_room(nesting.depth_of(b.out), span)
        if state == history[-1] and not b.errors:
            return b, result
        if state in history:
            if state == history[-1] or inferred.stored is not None:
                break
            inferred.stored, history = set(), []
        history.append(state)
    raise (
        error
        or CompileError("the types of the locals do not settle", span, "Annotate them, as in `x: f32 = 0`.")
    ).with_traceback(None)


def _one_pass(b: Builder, values: dict[str, Any]) -> Any:
    """Gives the result as `Data`, or as `Results` if it holds an array or None."""
    frame, node = b.frame, b.node
    try:
        others = with_parts(values)
        started = {name: x.start(b, others) if isinstance(x, Deferred) else x for name, x in values.items()}
        for view in _arrays_in(tuple(started.values())):
            b.arrays.note_argument(view)
        result = calls.run(b, frame, started)
        frames.check_reads(b)
        frames.check_changes(b)
        aliasing.check(b)
        b.frame, b.node = frame, node
        if b.arrays.copies:
            from treadle.frontend.ndarrays import carried

            carried.check(b)
        _refuse_dataclasses(b, result)
        if isinstance(result, ArrayView) and not result.shape:
            result = memory.load(b, result.place(()))
        if _arrays_in(result) or (isinstance(result, tuple) and any(each is None for each in result)):
            from treadle.frontend.ndarrays import results

            return results.taken_apart(b, result)
        return None if result is None else materialise(b, result, "a kernel's result", as_result=True)
    except CompileError as error:
        b.errors.append(error)
        return None
    except (RecursionError, MemoryError, Warning):
        raise
    except Exception as error:
        if b.errors:
            return None  # A helper that could not be translated has given nothing to go on with.
        # Captured objects can run any code when they are compared or inspected.
        raise b.error(
            f"this cannot be compiled ({type(error).__name__}: {error})",
            "Rewrite it with numbers, vectors, structs, arrays and plain functions.",
        ) from error


def _refuse_dataclasses(b: Builder, result: Any) -> None:
    if isinstance(result, tuple):
        if (cls := class_of(result)) and not issubclass(cls, tuple):
            raise b.error(f"a kernel cannot return a {cls.__name__}", "Return its fields as a tuple.")
        for item in result:
            _refuse_dataclasses(b, item)


def _arrays_in(value: Any) -> list[ArrayView]:
    if isinstance(value, tuple):
        return [view for item in value for view in _arrays_in(item)]
    return [value] if isinstance(value, ArrayView) else []


def _prune(body: ir.Block, results: Sequence[ir.Value]) -> None:
    """Drops unused reads, so that `q = p[j]` loads only the fields of `q` that are used later."""
    used = set(ir.postorder([*ir.roots(body), *results]))
    stack = [body]
    while stack:
        block = stack.pop()
        block[:] = [each for each in block if not isinstance(each, (ir.Get, ir.Load)) or each in used]
        stack += [inner for statement in block for inner in ir.blocks(statement)]


def _narrow_parameters(function: ir.Function, offered: Sequence[ir.Param]) -> ir.Function:
    """Narrows the offered parameters whose 64 bits are unused, so that no 64-bit device is needed.

    An integer that is also used in 32 bits is passed in 32, so that a number that does not fit is refused.
    """
    if not offered:
        return function
    live, direct = _live_values(function)
    mapping: dict[ir.Value, ir.Value] = {}
    passed: dict[ir.Param, ir.Param] = {}
    for param in offered:
        narrow = ir.Param(param.name, ir.F32 if param.type.is_float else ir.I32)
        narrowed = ir.cast(param, narrow.type)
        takes_all = param in direct or any(param in x.args and x is not narrowed for x in live)
        if not takes_all or (param.type.is_int and narrowed in live):
            mapping |= {narrowed: narrow, param: ir.cast(narrow, param.type)}
            passed[param] = narrow
    params = tuple(passed.get(param, param) for param in function.params)
    return replace(ir.Rewriter(mapping).function(function), params=params) if passed else function


def _live_values(function: ir.Function) -> tuple[set[ir.Value], set[ir.Value]]:
    """Gives all the values that effects and results depend on, and those that a statement uses directly."""
    stored: dict[ir.Var | ir.Buffer, list[ir.Value]] = {}
    pending = list(function.results)
    for statement in ir.walk(function.body):
        if isinstance(statement, ir.Set):
            stored.setdefault(statement.var, []).append(statement.value)
        elif isinstance(statement, ir.Store) and statement.buffer.space == "local":
            stored.setdefault(statement.buffer, []).extend(ir.inputs(statement))
        else:
            pending += ir.inputs(statement)
    live: set[ir.Value] = set()
    direct: set[ir.Value] = set()
    while pending:
        direct.update(pending)
        found, pending = ir.postorder(pending, live), []
        live.update(found)
        for value in found:
            if isinstance(value, (ir.Get, ir.Load)):
                pending += stored.pop(value.var if isinstance(value, ir.Get) else value.buffer, ())
    return live, direct
