"""Reads a kernel's parameters and result type from its annotations."""

from __future__ import annotations
import __future__

import ast
import contextlib
import functools
import inspect
import re
import sys
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, GenericAlias
from typing import Annotated, Any, NamedTuple, TypeVar, get_args, get_origin
from weakref import WeakKeyDictionary

import numpy as np

from treadle.errors import CompileError
from treadle.frontend import source
from treadle.lang.bundles import fields_of, is_record
from treadle.lang.callables import CallableType
from treadle.lang.markers import Array, ArrayND, Fixed
from treadle.lang.types import (
    ArrayType,
    FixedType,
    GenericFixed,
    NumberType,
    ValueType,
    WeakType,
    resolve,
    resolve_value,
)

_SCOPES: WeakKeyDictionary[FunctionType, dict[str, Any]] = WeakKeyDictionary()
_TYPE_LIKE = (type, np.dtype, TypeVar, GenericAlias)


class InferredType:
    """What a parameter with no annotation is declared as."""

    def __str__(self) -> str:
        return "any type"


INFERRED = InferredType()


class BundleSpec(NamedTuple):
    """The declaration of a parameter whose annotation is a dataclass, a named tuple or a tuple of arrays."""

    cls: type
    annotations: tuple[Any, ...] = ()
    """Those of a plain tuple's items."""


@functools.lru_cache(maxsize=1024)
def field_annotations(cls: Any) -> tuple[Any, ...]:
    """One that cannot be evaluated says nothing."""
    found: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        for name, annotation in inspect.get_annotations(base).items():
            found[name] = getattr(annotation, "__forward_arg__", annotation)
            if isinstance(found[name], str):
                with contextlib.suppress(Exception):
                    found[name] = eval(found[name], vars(sys.modules[base.__module__]))
    return tuple(None if isinstance(x := found.get(name), str) else x for name in fields_of(cls))


def item_type(annotation: Any, is_jit: bool) -> Any:
    """An item of a bundle takes its value's type, unless its annotation is one of Treadle's."""
    if annotation is None or is_ignored(annotation, is_jit):
        return INFERRED
    try:
        return declared_type(annotation)
    except TypeError:
        return INFERRED


class ParameterSpec(NamedTuple):
    name: str
    type: Any
    """A `ValueType`, an `ArrayType`, a `TypeVar`, or another kind of parameter that `declared_type` gives."""
    default: Any = inspect.Parameter.empty


class Signature(NamedTuple):
    parameters: tuple[ParameterSpec, ...]
    returns: ValueType | None
    """None if there is no result, if it has no annotation, or if its type depends on a `TypeVar`."""


def remember(function: Callable[..., Any], frame_locals: Mapping[str, Any]) -> None:
    """Keeps what may be gone by the first call: the source, and the locals that annotations name."""
    if isinstance(function, FunctionType):
        source.remember_text(function)
        frame_locals = ChainMap(dict(frame_locals), *_enclosing_locals(function))
        text = " ".join(held for held in _annotations(function).values() if isinstance(held, str))
        names = set(re.findall(r"\w+", text))
        if function.__code__.co_flags & __future__.annotations.compiler_flag:
            # The annotations of its locals then leave no trace in its closure.
            names.update(name for name, held in frame_locals.items() if isinstance(held, _TYPE_LIKE))
        _SCOPES[function] = {name: frame_locals[name] for name in names if name in frame_locals}


def _enclosing_locals(function: FunctionType) -> Iterator[dict[str, Any]]:
    """Yields the locals of the still running functions around this one, the innermost first."""
    if function.__code__.co_flags & __future__.annotations.compiler_flag:
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            inside = f"{frame.f_code.co_qualname}.<locals>."
            if frame.f_globals is function.__globals__ and function.__qualname__.startswith(inside):
                yield dict(frame.f_locals)


def remembered(function: FunctionType) -> Mapping[str, Any]:
    """The locals around a kernel that its annotations may name."""
    return _SCOPES.get(function, {})


def _annotations(function: FunctionType) -> dict[str, Any]:
    try:
        return function.__annotations__
    except NameError:
        # From Python 3.14 annotations are evaluated here. Their text gives the better error later.
        node = source.definition(function).node
        written = {name: node.annotation for name, node in source.definition(function).parameters.items()}
        written["return"] = getattr(node, "returns", None)
        return {name: ast.unparse(text) for name, text in written.items() if text}


def annotation_of(function: FunctionType, name: str) -> Any:
    """Gives an annotation as an object, or `inspect.Parameter.empty`. Evaluating it may raise anything."""
    annotation = _evaluated(function, name)
    # `-> (vec4, f32)` can only mean `tuple[vec4, f32]`.
    return GenericAlias(tuple, annotation) if type(annotation) is tuple else annotation


def evaluated_annotations(function: FunctionType) -> tuple[tuple[str, Any], ...]:
    """The name and the object of each annotation, leaving out those that cannot be evaluated."""
    found = []
    for name in _annotations(function):
        with contextlib.suppress(Exception):
            found.append((name, annotation_of(function, name)))
    return tuple(found)


def _evaluated(function: FunctionType, name: str) -> Any:
    annotation = _annotations(function).get(name, inspect.Parameter.empty)
    if not isinstance(annotation, str):
        return annotation
    scope = dict(remembered(function))
    scope.update((variable.__name__, variable) for variable in getattr(function, "__type_params__", ()))
    for free, cell in source.cells_of(function).items():
        with contextlib.suppress(ValueError):
            scope.setdefault(free, cell.cell_contents)
    annotation = eval(annotation, function.__globals__, scope)
    return eval(annotation, function.__globals__, scope) if isinstance(annotation, str) else annotation


def plain_function(function: object) -> FunctionType:
    if not isinstance(function, FunctionType):
        raise CompileError(
            f"a kernel must be a Python function, not a {type(function).__name__}",
            None,
            "Write it with `def`.",
        )
    return function


def declared_type(annotation: Any) -> Any:
    """The type that an annotation declares. A class may supply its own, by `__treadle_parameter__`."""
    origin = get_origin(annotation) or annotation
    if origin is Callable:
        return CallableType()
    if hasattr(origin, "__treadle_parameter__"):
        return origin.__treadle_parameter__(*get_args(annotation))
    if origin is Fixed and isinstance(variable := next(iter(get_args(annotation)), None), TypeVar):
        return GenericFixed(variable, resolve_value(annotation, {variable: resolve_value(bool)}).shape[0])
    if isinstance(annotation, TypeVar):
        return annotation
    if is_record(origin):
        return BundleSpec(origin)
    try:
        found = resolve(annotation)
    except TypeError:
        if origin is not tuple:
            raise
        items = get_args(annotation)
        return BundleSpec(tuple, () if ... in items else items)
    return WeakType(found.scalar) if isinstance(found, NumberType) and is_weak(annotation) else found


def is_weak(annotation: Any) -> bool:
    """Whether an annotation is `int` or `float`, which give a number no width."""
    annotation = get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation
    if type(annotation).__name__ == "TypeAliasType":
        return is_weak(annotation.__value__)
    return annotation is int or annotation is float


PYTHON_NUMBERS = ("bool", "int", "float", "complex")


def is_ignored(annotation: Any, is_jit: bool) -> bool:
    """Whether `@td.jit` passes over an annotation, as it does all that are not Treadle's own."""
    if not is_jit or isinstance(annotation, TypeVar):
        return False
    if (
        annotation is None
        or any(annotation is each for each in (bool, int, float, complex))
        or is_weak(annotation)
    ):
        return True
    if (get_origin(annotation) or annotation) is tuple:
        return not get_args(annotation) or any(is_ignored(each, is_jit) for each in get_args(annotation))
    try:
        return isinstance(declared_type(annotation), CallableType)
    except TypeError:
        return True


def signature(function: Callable[..., Any], decorator: str | None = None) -> Signature:
    """Under the `decorator` "kernel" or "jit", a parameter with no annotation takes its argument's type."""
    is_jit = decorator == "jit"
    plain = plain_function(function)

    def refuse(name: str, message: str, remedy: str) -> CompileError:
        written = source.definition(plain)
        parameter = written.parameters.get(name)
        node = (parameter.annotation or parameter) if parameter else getattr(written.node, "returns", None)
        return CompileError(message, written.span(node or written.node), remedy)

    def evaluated(name: str, subject: str) -> Any:
        try:
            return annotation_of(plain, name)
        except Exception as error:
            if is_jit:
                return inspect.Parameter.empty
            message = f"the annotation of {subject} cannot be evaluated: {error}"
            raise refuse(name, message, "Define or import what it names before the kernel.") from None

    parameters = []
    for name, given in inspect.signature(plain, follow_wrapped=False).parameters.items():
        subject = f"parameter `{name}` of kernel `{plain.__name__}`"
        if given.kind in (given.VAR_POSITIONAL, given.VAR_KEYWORD):
            remedy = "List each parameter by name."
            if hasattr(plain, "__wrapped__"):
                remedy = (
                    f"Put `@td.{decorator or 'kernel'}` directly on the function, below its other decorators."
                )
            raise refuse(name, f"{subject} takes any number of arguments", remedy)
        annotation = evaluated(name, subject)
        remedy = (
            f"Annotate it, as in `{name}: f32`, `{name}: Array[f32]` or, for a function, `{name}: Callable`."
        )
        if name == "self":
            remedy = (
                "A kernel is no method: make it a `@staticmethod`, and pass it what it uses of `self`. Or "
                "make the class a @dataclass, and call the plain method from a compiled function."
            )
        if (
            decorator
            and name != "self"
            and (annotation is given.empty or annotation is Any or is_ignored(annotation, is_jit))
        ):
            parameters.append(ParameterSpec(name, INFERRED, given.default))
            continue
        if annotation is given.empty:
            raise refuse(name, f"{subject} has no type annotation", remedy)
        try:
            declared = declared_type(annotation)
        except TypeError as error:
            raise refuse(name, f"{subject}: {error}", remedy) from None
        parameters.append(ParameterSpec(name, declared, given.default))

    subject = f"the result of kernel `{plain.__name__}`"
    annotation = evaluated("return", subject)
    if any(annotation is x for x in (None, inspect.Parameter.empty, Any)) or is_ignored(annotation, is_jit):
        return Signature(tuple(parameters), None)
    if decorator and _has_arrays(annotation):
        return Signature(tuple(parameters), None)
    variables = bind_variables([(parameter.type, resolve(float)) for parameter in parameters])
    try:
        returns = resolve_value(annotation, variables)
    except TypeError as error:
        remedy = "Return numbers, vectors or a tuple of them, and write arrays through parameters."
        raise refuse("return", f"{subject}: {error}", remedy) from None
    is_generic = isinstance(annotation, TypeVar) or bool(getattr(annotation, "__parameters__", False))
    return Signature(tuple(parameters), None if is_generic else returns)


def _has_arrays(annotation: Any) -> bool:
    origin = get_origin(annotation) or annotation
    if origin is tuple:
        return any(map(_has_arrays, get_args(annotation)))
    return isinstance(origin, type) and issubclass(origin, (Array, ArrayND, np.ndarray))


def bind_variables(pairs: list[tuple[Any, ValueType | ArrayType]]) -> dict[TypeVar, ValueType]:
    """Works out what each `TypeVar` stands for, from pairs of a declared and an actual type."""
    bindings: dict[TypeVar, ValueType] = {}
    for pair in pairs:
        holders = (GenericFixed, FixedType) if isinstance(pair[0], GenericFixed) else ArrayType
        variable, actual = (side.element if isinstance(side, holders) else side for side in pair)
        if isinstance(variable, TypeVar) and isinstance(actual, ValueType):
            bindings.setdefault(variable, actual)
    return bindings
