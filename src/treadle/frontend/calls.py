"""Translates calls. Intrinsics and types have handlers, and every other function is inlined."""

from __future__ import annotations

import ast
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import FunctionType, GenericAlias
from typing import Any, TypeVar

from treadle import ir
from treadle.frontend import frames, host, source, statements
from treadle.frontend.arrays import aliasing, constructors, numpy_calls
from treadle.frontend.builder import Builder
from treadle.frontend.captures import is_ours
from treadle.frontend.conversions import convert, kind_of, unpacked
from treadle.frontend.frames import RESULT, Frame
from treadle.frontend.originals import copy, np
from treadle.frontend.refusals import refuse_if_for_the_host, unavailable, unsupported
from treadle.frontend.registry import INTRINSICS, intrinsic
from treadle.frontend.scalars import casts
from treadle.frontend.signatures import annotation_of, bind_variables, is_ignored
from treadle.frontend.source import Definition
from treadle.frontend.values import (
    U8,
    ArrayView,
    Closure,
    Data,
    Generator,
    Keywords,
    Partial,
    Restricted,
    class_of,
    is_literal,
    is_number,
    shown,
)
from treadle.frontend.variables import UNKNOWN
from treadle.lang.gradients import CustomGradient
from treadle.lang.types import ArrayType, FixedType, NumberType, ValueType, resolve

_FOREIGN = ("numpy", "scipy", "math", "random", "statistics", "builtins", "time", "torch")
_LIBRARIES = sys.stdlib_module_names | {"treadle", *_FOREIGN}
_DEEPEST = 64
_PROTOCOLS = {id(len): "__len__", id(iter): "__iter__"}
Inlined = Closure | FunctionType


@intrinsic(copy.copy, copy.deepcopy, np.copy)
def _copy(b: Builder, value: Any, /) -> Any:
    if isinstance(value, ArrayView):
        return call(b, np.copy, [value], {})
    if isinstance(value, Restricted):
        raise b.error(f"{shown(value)} cannot be copied in a kernel", "Pass a second array, and fill it.")
    return tuple(_copy(b, item) for item in value) if type(value) is tuple else aliasing.copied(value)


def takes_places(function: Any) -> bool:
    """Whether a function wants arguments that lie in memory as `Place`s, before they are loaded."""
    function = function.function if isinstance(function, Partial) else function
    return id(function) in INTRINSICS and INTRINSICS[id(function)].places


def is_the_users(function: Any) -> bool:
    """Whether it is written in Python, and is no part of Treadle, the standard library or NumPy's like."""
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    return isinstance(function, FunctionType) and package not in _LIBRARIES


def defines(cls: type[Any], method: str) -> bool:
    """Whether the user wrote this method of the class, as opposed to `@td.struct` or `object`."""
    found = getattr(cls, method, None)
    return isinstance(found, FunctionType) and not found.__module__.startswith("treadle.lang.")


def call(b: Builder, function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    if isinstance(function, Partial):
        keywords = {**function.keywords, **keywords}
        return call(b, function.function, (*function.arguments, *arguments), keywords)
    method = _PROTOCOLS.get(id(function))
    if method and arguments and defines(cls := class_of(arguments[0]), method):
        return call(b, b.captures.attribute(cls, method), arguments, keywords)
    if arguments and isinstance(arguments[0], Generator) and function in (sum, min, max, any, all, enumerate):
        from treadle.frontend import generators

        return generators.call_builtin(b, function, arguments, keywords)
    if isinstance(function, CustomGradient) and not keywords:
        from treadle.frontend import gradients

        return gradients.call_custom(b, function, arguments)
    name, module = getattr(function, "__name__", None), str(getattr(function, "__module__", ""))
    numpy_calls.adopt_from_scipy(function)
    if numpy_calls.is_for_arrays(b, function, arguments, keywords):
        from treadle.frontend.ndarrays import table

        if module == "builtins":
            return table.call_builtin(b, function, *arguments, **keywords)
        if table.is_listed(function):
            return table.call(b, function, arguments, keywords)
    if id(function) in INTRINSICS:
        handler = INTRINSICS[id(function)].handler
        if numpy_calls.is_numpy(function):
            arguments, keywords = numpy_calls.bound(b, function, handler, arguments, keywords)
        # Binding is slow, and most calls plainly match.
        if keywords or len(arguments) + 1 != _positional_count(handler):
            try:
                signature_of(handler).bind(b, *arguments, **keywords)
            except TypeError as error:
                raise b.error(f"`{name}` in a kernel: {error}", "Check the arguments of the call.") from None
        if b.numpy_rules and (module == "math" or function is round):
            from treadle.frontend.scalars import python_calls

            return python_calls.call(b, str(name), handler, arguments, keywords)
        return handler(b, *arguments, **keywords)
    if name == "prange" and module.startswith("numba."):
        return call(b, range, arguments, keywords)
    if isinstance(function, (type, np.dtype, ValueType, GenericAlias, TypeVar)):
        return constructors.construct(b, function, arguments, keywords)
    is_foreign = module.partition(".")[0] in _FOREIGN
    if isinstance(function, Closure) or (isinstance(function, FunctionType) and not is_foreign):
        refuse_if_for_the_host(b, function)
        return _inline(b, function, arguments, keywords, b.frame.has_wide_defaults)
    if isinstance(is_jit := getattr(type(function), "has_numpy_rules", None), bool):
        return _inline(b, b.captures.attribute(function, "py_func"), arguments, keywords, is_jit)
    cls = class_of(function) or type(function)
    # A wrapper with a `__call__` of its own may compute anything. Only a plain program means what it wraps.
    stands_for_wrapped = "__treadle_program__" in vars(cls) or not defines(cls, "__call__")
    for wrapped in ("py_func", "__wrapped__") if stands_for_wrapped else ("py_func",):
        if not is_foreign and isinstance(getattr(function, wrapped, None), FunctionType):
            return call(b, b.captures.attribute(function, wrapped), arguments, keywords)
    if not is_foreign and defines(cls, "__call__"):
        refuse_if_for_the_host(b, function)
        return call(b, b.captures.attribute(cls, "__call__"), (function, *arguments), keywords)
    if callable(function):
        raise unavailable(b, function)
    raise b.error(f"{shown(function)} cannot be called", "Call a function or a type.")


signature_of = cache(inspect.signature)


@cache
def _positional_count(handler: Callable[..., Any]) -> int:
    return sum(each.kind < each.VAR_POSITIONAL for each in signature_of(handler).parameters.values())


def _inline(
    b: Builder, function: Inlined, arguments: Sequence[Any], keywords: Mapping[str, Any], is_jit: bool
) -> Any:
    """`is_jit` says whose rules a user's function follows: its own decorator's, or else its caller's."""
    span = b.span()
    if isinstance(function, Closure):
        frame = Frame(b.fresh_key("call"), function.definition, function.frame)
    else:
        frame = Frame(b.fresh_key("call"), source.definition(function, span), function)
        frame.has_wide_defaults = is_jit and (frame.is_array_library or not frame.is_library)
        if frame.is_array_library:
            from treadle.frontend.ndarrays import table  # noqa: F401 - it registers what the library calls
        elif not frame.is_library:
            frame.numpy_rules = is_jit
            b.captures.function(function, frame.definition.extent)
    frame.caller, frame.call = b.frame, span
    values = _bind(b, frame.definition, function, arguments, keywords)
    frame.functions = [value for value in values.values() if isinstance(value, Inlined)]
    _refuse_recursion(b, frame)
    if isinstance(function, FunctionType) and not frame.is_library:
        _apply_annotations(b, frame, function, values)
    first = next(iter(values), None)
    if first == "self" and isinstance(values[first], Data):
        frame.receiver = first
    return Generator(frame, values, b.aliasing.regions) if frame.definition.yields else run(b, frame, values)


def _refuse_recursion(b: Builder, frame: Frame) -> None:
    """Refuses a function inside itself, unless it was given other functions, as in `twice(twice(f))`."""
    for depth, active in enumerate(b.frame.callers(), 1):
        same = active.definition is frame.definition and active.owner is frame.owner
        if (same and active.functions == frame.functions) or depth > _DEEPEST:
            raise b.error(
                f"`{frame.definition.name}` calls itself, and recursion is not supported in a kernel",
                "Write it as a loop, with `td.local(T, n)` if it needs a stack.",
            )


def _bind(
    b: Builder,
    definition: Definition,
    function: Inlined,
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
) -> dict[str, Any]:
    """Matches a call's arguments to a helper's parameters, as Python does."""
    listed = definition.node.args
    positional = [parameter.arg for parameter in (*listed.posonlyargs, *listed.args)]
    by_name = [parameter.arg for parameter in (*listed.args, *listed.kwonlyargs)]

    def refuse(problem: str) -> Exception:
        remedy = f"Its parameters are: {', '.join(definition.parameters) or 'none'}."
        return b.error(f"`{definition.name}` {problem}", remedy)

    values = dict(zip(positional, arguments, strict=False))
    if listed.vararg:
        values[listed.vararg.arg] = tuple(arguments[len(positional) :])
    elif len(arguments) > len(positional):
        raise refuse(f"takes {len(positional)} positional arguments, but is given {len(arguments)}")
    extra = Keywords()
    for name, value in keywords.items():
        if name in by_name and name in values:
            raise refuse(f"is given `{name}` twice")
        if name not in by_name and not listed.kwarg:
            raise refuse(f"has no parameter `{name}`")
        (values if name in by_name else extra)[name] = value
    if listed.kwarg:
        values[listed.kwarg.arg] = extra
    for name in definition.parameters:
        if name not in values:
            values[name] = _default(b, function, positional, name)
        if values[name] is UNKNOWN:
            raise refuse(f"is missing the argument `{name}`")
    return {name: values[name] for name in definition.parameters}


def _default(b: Builder, function: Inlined, positional: list[str], name: str) -> Any:
    if isinstance(function, Closure):
        return function.defaults.get(name, UNKNOWN)
    if is_ours(function):
        defaults = dict(zip(positional[::-1], (function.__defaults__ or ())[::-1], strict=False))
        defaults |= function.__kwdefaults__ or {}
    elif name in positional:
        given = b.captures.attribute(function, "__defaults__") or ()
        defaults = dict(zip(positional[::-1], given[::-1], strict=False))
    else:
        defaults = b.captures.attribute(function, "__kwdefaults__") or {}
        b.captures.entry(defaults, name)
    return host.capture(b, defaults[name], name) if name in defaults else UNKNOWN


def _apply_annotations(b: Builder, frame: Frame, function: FunctionType, values: dict[str, Any]) -> None:
    """Converts a helper's arguments to their declared types. Annotations that name none are ignored."""
    annotations = {}
    for name in (*values, RESULT):
        try:
            annotations[name] = annotation_of(function, name)
        except Exception:
            annotations[name] = inspect.Parameter.empty
    pairs: list[tuple[Any, ValueType | ArrayType]] = []
    for name, value in values.items():
        annotation, subject = annotations[name], f"parameter `{name}` of `{function.__name__}`"
        declared = annotation if isinstance(annotation, TypeVar) else _declared(annotation, {})
        actual = (
            value.element if isinstance(value, ArrayView) else kind.type if (kind := kind_of(value)) else None
        )
        if actual is not None:
            pairs.insert(len(pairs) if is_literal(value) else 0, (declared, actual))
        values[name] = (
            value
            if is_ignored(annotation, frame.numpy_rules)
            else _annotated(b, value, annotation, {}, subject)
        )
    frame.bindings = {**b.frame.bindings, **bind_variables(pairs)}
    frame.result_annotation = (
        UNKNOWN if is_ignored(annotations[RESULT], frame.numpy_rules) else annotations[RESULT]
    )


def _declared(annotation: Any, bindings: Mapping[TypeVar, ValueType]) -> ValueType | ArrayType | None:
    if annotation is inspect.Parameter.empty:
        return None
    try:
        return resolve(annotation, bindings)
    except TypeError:
        return None


def _annotated(
    b: Builder, value: Any, annotation: Any, bindings: Mapping[TypeVar, ValueType], subject: str
) -> Any:
    """Converts a helper's argument or result to its declared type. `int` and `float` narrow nothing."""
    declared = _declared(annotation, bindings)
    kind = kind_of(value)
    if not isinstance(declared, ValueType) or (kind is None and not isinstance(value, tuple)):
        return value
    if isinstance(declared, NumberType) and (declared == U8 or not is_number(value)):
        return value
    if annotation in (int, float, bool):
        return casts.as_float(b, value) if annotation is float else value
    converted = convert(b, value, declared, subject)
    converted = aliasing.copied(converted) if isinstance(declared, FixedType) else converted
    return converted if is_number(converted) else unpacked(converted)


def checked_result(b: Builder, value: Any) -> Any:
    """Checks the value of a `return` against the function's annotation and other returns, and converts it."""
    frame = b.frame
    if frame.consumer:
        return None
    annotation, subject = frame.result_annotation, f"the result of `{frame.definition.name}`"
    earlier = [scope[RESULT].assigned for scope, _ in frame.returns[:1]]
    if earlier and (earlier[0] is None) != (value is None):
        raise b.error(
            f"`{frame.definition.name}` returns a value on some paths and nothing on others",
            "End every path with a `return` of the same type.",
        )
    if frame.caller is not None:
        return value if annotation is UNKNOWN else _annotated(b, value, annotation, frame.bindings, subject)
    if annotation is None and value is not None:
        raise b.error(
            f"{subject} is declared as None, but this is {shown(value)}", "Annotate the result's type."
        )
    declared = _declared(annotation, frame.bindings) if annotation is not UNKNOWN else None
    if isinstance(declared, ValueType):
        if value is None:
            raise b.error(
                f"{subject} is {declared}, but this path returns nothing", "End every path with a `return`."
            )
        return convert(b, value, declared, subject)
    return value


def run(b: Builder, frame: Frame, values: Mapping[str, Any]) -> Any:
    """Translates a function's body into the current block, and gives its result."""
    caller, call_node, out, start = b.frame, b.node, b.out, len(b.out)
    definition = frame.definition
    b.frame, b.node = frame, definition.node
    if isinstance(definition.node, ast.AsyncFunctionDef):
        raise unsupported(b, definition.node)
    for name, value in values.items():
        b.node = definition.parameters[name]
        frames.assign(b, name, value)
        frame.scope[name].is_copy = True
    outer, errors = dict(frame.scope), len(b.errors)
    statements.block(b, definition.body)
    if frame.is_live:
        b.node = definition.body[-1]
        if len(b.errors) > errors and frame.returns:
            frame.is_live = False
        else:
            statements.finish(b, None)
    is_straight = len(frame.returns) == 1 and frame.last_exit is out
    b.out, b.node = out, definition.node
    if frame.tests_returned:
        frame.prologue.append(ir.Set(frame.returned, ir.FALSE))
    else:
        _drop(out, start, frame.returned)
    scopes = [scope for scope, _ in frame.returns]
    frame.scope = scopes[0] if is_straight else frames.merge(b, scopes, outer)
    result = frames.read(b, frame, RESULT) if scopes else None
    if frame.prologue and frame.caller:
        frame.prologue += frames.cleared(b, outer)
    out[start:start] = frame.prologue
    b.frame, b.node = caller, call_node
    return result


def _drop(block: ir.Block, start: int, flag: ir.Var) -> None:
    """Removes the assignments to a flag that nothing tests."""
    stack = [(block, start)]
    while stack:
        block, start = stack.pop()
        block[start:] = [x for x in block[start:] if not (isinstance(x, ir.Set) and x.var is flag)]
        stack += ((inner, 0) for statement in block[start:] for inner in ir.blocks(statement))
