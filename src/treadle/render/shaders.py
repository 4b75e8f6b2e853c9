"""`@td.vertex` and `@td.fragment`."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import FunctionType, MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar, overload

from treadle import frontend, ir
from treadle.errors import CompileError
from treadle.frontend import source
from treadle.frontend.signatures import BundleSpec
from treadle.graph.pipelines import (
    MOST_VARYING,
    POSITIONS,
    VEC2,
    VEC4,
    ShaderStage,
    is_varying,
    takes_attribute,
)
from treadle.lang.bundles import BundleType
from treadle.lang.types import TupleType, ValueType, WeakType, scalar_type
from treadle.render.drawings import covering, operands_for, submit
from treadle.render.pixels import pixels_of
from treadle.runtime import deferral, queue
from treadle.runtime.arguments import Binding
from treadle.runtime.kernels import Compiled, Maths, arguments_of, instance_of, subject_of
from treadle.runtime.tiers import expect_draws

if TYPE_CHECKING:
    from treadle.render.canvases import Canvas


_Given = TypeVar("_Given")


def _with_first_open(function: FunctionType) -> FunctionType:
    """Gives an unannotated first parameter a type variable, in a copy, so that it takes what a draw gives."""
    first = next(iter(inspect.signature(function, follow_wrapped=False).parameters.values()), None)
    if first is None or first.annotation is not first.empty:
        return function
    made = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    made.__kwdefaults__, made.__qualname__ = function.__kwdefaults__, function.__qualname__
    made.__doc__ = function.__doc__
    made.__annotations__ = {first.name: _Given, **function.__annotations__}
    return made


class _Supplied(NamedTuple):
    """One of a shader's first parameters."""

    role: str
    allows: Callable[[Any], bool]
    allowed: str


class Attribute(NamedTuple):
    """The type of a vertex function's parameter that takes one of the mesh's attributes."""

    type: ValueType


_VARYING = (
    f"a float, a float vector, or a tuple or a struct, with at most {MOST_VARYING} numbers of 32 bits in all"
)


def _strong(type: Any) -> Any:
    return scalar_type(type.scalar) if isinstance(type, WeakType) else type


class Shader(Compiled):
    """A function of a draw. The draw supplies its first parameters, and the caller the further ones."""

    _inputs: tuple[_Supplied, ...]
    _result: str
    """What it must return, in words."""

    def __init__(self, function: Callable[..., Any], math: Maths, scope: Mapping[str, Any]) -> None:
        opened = _with_first_open(function) if isinstance(function, FunctionType) else function
        super().__init__(opened, math, scope)
        expect_draws()
        self._checked_inputs: dict[tuple[ValueType, ...], tuple[ValueType, ...]] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"{subject_of(self)} runs only in a draw; pass it to td.draw(), call a fragment function's "
            "`.draw(canvas, ...)`, or debug it with `.py_func`"
        )

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """Returns a text that says what the function reads, what it checks, and which tiers can draw it.

        The arguments are those of its further parameters. Without them, the text is for typical sizes. A
        first parameter that has no annotation is taken to be a `vec2`. Nothing is drawn.

        Raises `TypeError` if it needs arguments to know the parameters' types, and `td.CompileError` where a
        draw would.
        """
        from treadle.render.explanations import VERTEX_INPUTS, explain
        from treadle.runtime.explanations import typical_types

        with queue.LOCK:
            inputs = self.input_types(*VERTEX_INPUTS[: len(self._inputs)])
            try:
                if args or kwargs:
                    stage, binding = self.bind(inputs, args, kwargs)
                    return explain(self._kind, stage, binding.numbers)
                made = instance_of(self, (*inputs, *typical_types(subject_of(self), self._further)))
            except CompileError as error:
                first = frontend.signature(self.py_func).parameters[0]
                if not isinstance(first.type, (TypeVar, BundleSpec)):
                    raise
                raise TypeError(
                    f"{subject_of(self)} does not compile with a vec2 for `{first.name}`; annotate that "
                    "parameter with a number, vector or struct type, or explain a program that draws with it"
                ) from error
            assert made.result
            return explain(self._kind, ShaderStage(made.routine, inputs, made.result), None)

    def _refusal(self, problem: str, remedy: str, parameter: str | None = None) -> CompileError:
        written = source.definition(self.py_func)
        node = written.parameters[parameter] if parameter else getattr(written.node, "returns", None)
        return CompileError(f"{subject_of(self)} {problem}", written.span(node or written.node), remedy)

    def input_types(self, *offered: ValueType) -> tuple[ValueType, ...]:
        """The types of its first parameters. One that has no annotation takes the type that is offered."""
        checked = self._checked_inputs
        return checked.get(offered) or checked.setdefault(offered, self._check(offered))

    def _check(self, offered: tuple[ValueType, ...]) -> tuple[ValueType, ...]:
        parameters, found = frontend.signature(self.py_func).parameters, []
        if len(parameters) < len(self._inputs):
            wanted = " and ".join(role for role, _, _ in self._inputs)
            raise self._refusal(
                f"must take {wanted} first", "Add the parameters, even if it does not use them."
            )
        for parameter, (role, allows, allowed), given in zip(parameters, self._inputs, offered, strict=False):
            found.append(
                type := given if isinstance(parameter.type, (TypeVar, BundleSpec)) else parameter.type
            )
            if not allows(_strong(type)):
                raise self._refusal(
                    f"takes {role} as `{parameter.name}`, which cannot be {type}",
                    f"Annotate it as {allowed}, and put further parameters after it.",
                    parameter.name,
                )
        return tuple(found)

    @functools.cached_property
    def _further(self) -> tuple[frontend.ParameterSpec, ...]:
        return frontend.signature(self.py_func).parameters[len(self._inputs) :]

    @functools.cached_property
    def further_names(self) -> list[str]:
        return [each.name for each in self._further]

    def attribute_type(self, name: str, stored: ValueType) -> ValueType:
        """Returns the type in which a further parameter takes an attribute's elements."""
        declared = _strong(next(each.type for each in self._further if each.name == name))
        if isinstance(declared, TypeVar):
            return stored
        if not (isinstance(declared, ValueType) and takes_attribute(declared, stored)):
            raise TypeError(
                f"{subject_of(self)} takes `{name}` as {declared}, but the mesh's attribute has {stored} for "
                "each vertex; change the annotation"
            )
        return declared

    def bind(
        self,
        inputs: tuple[ValueType, ...],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        attributes: Mapping[str, ValueType] = MappingProxyType({}),
    ) -> tuple[ShaderStage, Binding]:
        """Translates the shader for the types of what the draw supplies, and binds the further arguments."""
        first, further = len(inputs), self._further
        if kwargs or attributes or len(args) != len(further):
            args = arguments_of(self, (*inputs, *args), {**kwargs, **attributes})[first:]
        passed = [at for at, each in enumerate(further) if each.name not in attributes]
        binding = Binding(subject_of(self), [further[at] for at in passed], [args[at] for at in passed])
        bound = iter(binding.types)
        types = [Attribute(attributes[x.name]) if x.name in attributes else next(bound) for x in further]
        routine, result, captures, _ = instance_of(self, (*inputs, *types))
        assert result
        stage = ShaderStage(routine, (*inputs, *attributes.values()), result)
        binding.settle(stage.passed_types)
        binding.check_sharing(routine.writes)
        if recorder := deferral.active():
            recorder.depends_on(captures)
        return stage, binding

    def _translate(self, types: tuple[Any, ...]) -> frontend.Translation:
        seen = [x.type if isinstance(x, Attribute) else x for x in types]
        if isinstance(declared := frontend.signature(self.py_func).parameters[0].type, BundleSpec):
            if not (
                isinstance(seen[0], TupleType)
                and len(seen[0].items) == len(getattr(declared.cls, "_fields", ()))
            ):
                raise self._refusal(
                    f"takes a {declared.cls.__name__} first, but is given {seen[0]}",
                    "Use the same named tuple, or a `@td.struct`, in both functions.",
                )
            seen[0] = BundleType(tuple(seen[0].items), declared.cls)
        made = super()._translate(tuple(seen))
        # What the draw supplies comes first, wherever the attributes stand among the function's parameters.
        names = {
            x.name
            for x, type in zip(self._further, types[len(self._inputs) :], strict=True)
            if isinstance(type, Attribute)
        }
        params, first = made.function.params, sum(each.count for each in types[: len(self._inputs)])
        further = sorted(params[first:], key=lambda param: param.name not in names)
        made = made._replace(function=replace(made.function, params=(*params[:first], *further)))
        for each in ir.walk(made.function.body):
            if isinstance(each, ir.Access) and each.buffer.space != "local" and each.writes:
                raise CompileError(
                    f"{subject_of(self)} writes `{each.buffer.name}`, and a draw writes only its canvas",
                    each.span,
                    "Write the array in a kernel, before or after the draw.",
                )
        if not self._is_result(made.result):
            raise self._refusal(f"returns {made.result or 'nothing'}", f"Return {self._result}.")
        return made

    def _is_result(self, result: ValueType | None) -> bool:
        return result == VEC4


class Vertex(Shader):
    """What `@td.vertex` makes of a function. Pass it to `td.draw`."""

    _kind = "vertex function"
    _inputs = (
        _Supplied("the mesh's position", POSITIONS.__contains__, "vec2 or vec3 or vec4"),
        _Supplied("the instance's number", lambda type: type == scalar_type(ir.I32), "i32"),
    )
    _result = f"a tuple of a vec4 in clip space and the varying for the fragment function: {_VARYING}"

    def _is_result(self, result: ValueType | None) -> bool:
        items = result.items if isinstance(result, TupleType) else ()
        return len(items) == 2 and items[0] == VEC4 and is_varying(items[1])


class Fragment(Shader):
    """A function that `@td.fragment` has marked. Call its `draw`, or pass it to `td.draw`."""

    _kind = "fragment function"
    _inputs = (_Supplied("the pixel's centre or the vertex function's varying", is_varying, _VARYING),)
    _result = "a td.vec4 of red, green, blue and alpha, each from 0 to 1"

    def draw(self, canvas: Canvas, /, *args: Any, **kwargs: Any) -> None:
        """Queues a draw that sets every pixel of `canvas` to the colour that the function returns.

        The function's first parameter gets the pixel's centre as a `vec2`, with row 0 at the top. `args` and
        `kwargs` go to its further parameters. Raises `TypeError` for an argument that does not fit,
        `td.CompileError` if the function cannot be compiled, and `td.TierError` if the canvas's tier cannot
        run it.
        """
        with queue.LOCK:
            pixels = pixels_of(canvas, f"{subject_of(self)}: the first argument of draw()")
            if (inputs := self.input_types(VEC2)) != (VEC2,):
                raise TypeError(
                    f"{subject_of(self)} takes {inputs[0]} first, but draw() gives it the pixel's centre; "
                    "annotate that parameter as td.vec2, or use td.draw() with a vertex function"
                )
            stage, binding = self.bind(inputs, args, kwargs)
            submit(stage.routine.derived(covering), operands_for(pixels, binding))


@overload
def vertex(function: Callable[..., Any], /, *, math: Maths = "exact") -> Vertex: ...
@overload
def vertex(*, math: Maths = "exact") -> Callable[[Callable[..., Any]], Vertex]: ...
def vertex(function: Callable[..., Any] | None = None, /, *, math: Maths = "exact") -> Any:
    """Marks a function that places one corner of a triangle, and returns it in a form for `td.draw`.

    The function takes the mesh's position, the instance's number as an `i32`, and any further parameters. It
    returns a `vec4` in clip space and a varying, which is the value that the fragment function gets,
    interpolated. It may read arrays, but not write them. `math` is as for `td.kernel`.
    """
    if function is None:
        return lambda function: Vertex(function, math, sys._getframe(1).f_locals)
    return Vertex(function, math, sys._getframe(1).f_locals)


@overload
def fragment(function: Callable[..., Any], /, *, math: Maths = "exact") -> Fragment: ...
@overload
def fragment(*, math: Maths = "exact") -> Callable[[Callable[..., Any]], Fragment]: ...
def fragment(function: Callable[..., Any] | None = None, /, *, math: Maths = "exact") -> Any:
    """Marks a function that gives one pixel's colour, and returns a `FragmentFunction`.

    The function takes the pixel's centre, or in `td.draw` the vertex function's varying, and then any further
    parameters. It returns a `vec4` of red, green, blue and alpha, each from 0 to 1. It may read arrays, but
    not write them. `math` is as for `td.kernel`.
    """
    if function is None:
        return lambda function: Fragment(function, math, sys._getframe(1).f_locals)
    return Fragment(function, math, sys._getframe(1).f_locals)
