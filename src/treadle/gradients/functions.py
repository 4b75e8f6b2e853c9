"""A gradient as a program, which records a function's forward run and its backward run together."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from treadle import ir
from treadle.errors import CapacityError, CompileError
from treadle.frontend import source
from treadle.gradients.pullbacks import with_pullback
from treadle.gradients.recording import GradientRecorder, has_floats
from treadle.gradients.runs import ForwardRun
from treadle.graph.nodes import Call, walk
from treadle.lang.gradients import differentiator
from treadle.programs.decorator import Program
from treadle.programs.wrappers import Wrapper
from treadle.recording.invocations import Invocation
from treadle.recording.recorders import ProgramRecorder, recorder_now
from treadle.recording.structures import leaves_of, mapped
from treadle.runtime import array_calls, deferral, queue
from treadle.runtime.guesses import Guesses, guessing
from treadle.runtime.kernels import Kernel
from treadle.runtime.residents import Resident, raw_storage
from treadle.runtime.scalars import Scalar, mark_of, scalar, value_type

Gives = Literal["gradient", "value and gradient", "pullback"]
Wrt = int | str | Sequence[int | str]
_FIRST_ITERATIONS, _ITERATIONS_IN_A_PROGRAM = 1 << 8, 1 << 12
"""For a loop with no known bound. Only a call of the gradient itself can be made again with more room."""


class Gradient(Wrapper):
    """The derivative of a function, as `td.grad`, `td.value_and_grad` and `td.vjp` make it.

    Call it with the function's arguments. It is a program, so another program may call it, and its plan can
    be saved or built into a web page.
    """

    _kind = "gradient of"

    def __init__(self, function: Any, wrt: Wrt, gives: Gives) -> None:
        if not isinstance(function, (Kernel, Program)):
            raise TypeError(
                "a gradient is taken of a function that has @td.kernel, @td.jit or @td.program, "
                f"not of {function!r}"
            )
        super().__init__(function)
        self._given, self._gives = wrt, gives
        self._subject = f"the gradient of `{self.__wrapped__.__name__}`"
        self._is_single = not isinstance(wrt, (tuple, list))
        self.positions = [
            *map(self._position, [wrt] if isinstance(wrt, (int, str)) or self._is_single else wrt)
        ]
        """Those of the parameters that it is taken in."""
        if not self.positions or len(set(self.positions)) < len(self.positions):
            raise ValueError(f"`wrt` must name each of some parameters once, but it is {wrt!r}")
        self._guesses = Guesses(_FIRST_ITERATIONS)

    def __reduce__(self) -> tuple[Any, ...]:
        return Gradient, (self.function, self._given, self._gives)

    def _position(self, which: Any) -> int:
        names = self.names
        if isinstance(which, bool) or not isinstance(which, (int, np.integer, str)):
            raise TypeError(f"`wrt` is a parameter's name or position, or a tuple of them, not {which!r}")
        if which not in (names if isinstance(which, str) else range(-len(names), len(names))):
            raise ValueError(
                f"`wrt` is {which!r}, but the parameters of `{self.__wrapped__.__name__}` are "
                f"({', '.join(names)})"
            )
        return names.index(which) if isinstance(which, str) else int(which) % len(names)

    def _in_order(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        given = [self.converted(*pair) for pair in enumerate(self.ordered(args, kwargs))]
        for at in self.positions:
            given[at] = mapped(given[at], functools.partial(self.variable, self.names[at]))
        return tuple(given)

    def _refusal(self, problem: str, remedy: str) -> CompileError:
        written = source.definition(self.__wrapped__)
        return CompileError(problem, written.span(written.node), remedy)

    def _check_variables(self, args: tuple[Any, ...]) -> None:
        for at in self.positions:
            name, leaves = self.names[at], leaves_of(args[at])
            kinds = [each.dtype for each in leaves if isinstance(each, (Resident, np.ndarray, np.generic))]
            if any(x.kind == "c" or x == np.float16 for x in kinds) or complex in map(type, leaves):
                raise self._refusal(
                    f"a gradient cannot be taken in `{name}`, which has complex numbers or float16",
                    "Pass arrays of f32 or f64.",
                )
            if not any(has_floats(x) or (isinstance(x, np.ndarray) and x.dtype.kind in "fV") for x in leaves):
                raise TypeError(
                    f"{self._subject} is taken in `{name}`, which holds no floats; pass floats, such as "
                    "1.0 for 1, or name another parameter with `wrt`"
                )

    def _run_function(self, args: tuple[Any, ...]) -> Any:
        recorder = recorder_now()
        assert recorder
        self._check_variables(args)
        if differentiator.get():
            return GradientRecorder(recorder).opaque(lambda: self._record(recorder, args), "a gradient")
        return self._record(recorder, args)

    def _call_function(self, guesses: Guesses | None, args: tuple[Any, ...]) -> Any:
        bound = self.bound(args)
        token = guessing.set(guesses if isinstance(self.function, Kernel) else None)
        try:
            return self.function(*bound.args, **bound.kwargs)
        except CompileError as error:
            if "cannot be recorded in a program" in str(error):
                error.add_note("A gradient is a program, in which a float that `wrt` names is a Scalar.")
            raise
        finally:
            guessing.reset(token)

    def _record(self, recorder: ProgramRecorder, args: tuple[Any, ...]) -> Any:
        guesses = self._guesses if recorder.functions == [self] else None
        run = ForwardRun(recorder, functools.partial(self._call_function, guesses), args, self.positions)
        result, is_pullback = run.result, self._gives == "pullback"
        if not is_pullback and (given := _unless_one_float(result)):
            raise TypeError(
                f"{self._subject} needs a function that returns one float, but it returns {given}; "
                "return a sum, or use td.vjp"
            )
        written = run.written_arguments(self.names) if is_pullback else {}
        iterations = guesses.iterations if guesses else _ITERATIONS_IN_A_PROGRAM
        forward, backward, numbers, is_guessed = run.differentiate(
            written, iterations, gives_result=self._gives != "gradient"
        )
        self._guesses.is_relied_on |= is_guessed and bool(guesses)
        if is_pullback:
            pullback = with_pullback(recorder, forward, backward, numbers, is_single=self._is_single)
            run.write_slices_back()
            return result, pullback
        recorder.block += forward
        gradients = backward.record(recorder, [scalar(1, result.dtype)], {})
        run.write_slices_back()
        gradients = gradients[0] if self._is_single else gradients
        return gradients if self._gives == "gradient" else (result, gradients)

    def _eagerly(self, args: tuple[Any, ...]) -> Any:
        return self._replayed(args)

    def _replayed(self, args: tuple[Any, ...]) -> Any:
        with queue.LOCK:
            while True:
                invocation, recording, replay = self.chosen(args)
                if any(x in replay.written for pair in replay.graph.aliases.items() for x in pair):
                    raise TypeError(
                        f"{self._subject} is passed an array that the function also captures, and writes "
                        "it; pass a copy"
                    )
                if not self._guesses.is_relied_on:
                    return self._finished(recording.call(replay, invocation), invocation)
                deferral.refuse(f"{self._subject}, which must wait to learn how much it has to save,")
                given = [
                    *zip(recording.graph.arguments, invocation.arrays, strict=True),
                    *((x, x) for x in replay.captured),
                ]
                undo = array_calls.restorer([array for name, array in given if name in replay.written])
                try:
                    made = recording.call(replay, invocation)
                    # A pullback could not record its forward run again, so it is tried now.
                    queue.raise_marked(_mark_among(made[1]() if self._gives == "pullback" else made))
                    return self._finished(made, invocation)
                except CapacityError as error:
                    undo()
                    self._guesses.revise(error)
                    self.forget_recordings()

    def uses_f32(self, args: tuple[Any, ...]) -> bool:
        """Whether any arithmetic of a call with these arguments has only 32 bits."""
        with queue.LOCK:
            graph = self.chosen(self._in_order(args, {}))[1].graph
        bodies = (node.routine.function.body for node in walk(graph.nodes) if isinstance(node, Call))
        return any(x.type is ir.F32 and not x.static for body in bodies for x in ir.postorder(ir.roots(body)))

    def _finished(self, made: Any, invocation: Invocation) -> Any:
        if self._gives == "pullback" and not invocation.is_queued:
            return made[0], dataclasses.replace(made[1], _stays=False)
        return made


def _unless_one_float(result: Any) -> str | None:
    if isinstance(result, Scalar):
        return None if result.dtype.kind == "f" and not result.shape else str(value_type(result))
    if isinstance(result, Resident):
        return "an array"
    return "nothing" if result is None else f"a {type(result).__name__}"


def _mark_among(result: Any) -> Any:
    leaf = next((each for each in leaves_of(result) if isinstance(each, (Resident, Scalar))), None)
    return None if leaf is None else mark_of(leaf) if isinstance(leaf, Scalar) else raw_storage(leaf).mark


def grad(f: Any, wrt: Wrt = 0) -> Gradient:
    """Makes a `td.Gradient`, which takes the arguments of `f` and gives the gradient of its result.

    `f` is a kernel, a `td.jit` function or a program that returns one float. `wrt` says with respect to which
    parameter, by name or position. A tuple of parameters gives a tuple of gradients.

        d_angle, d_gravity = td.grad(swing, wrt=("angle", "gravity"))(angles, 9.8)

    A gradient has its parameter's type and shape. It is taken at the value that the parameter had at the
    call, and the call changes its arguments just as `f` does. If the result depends on something that cannot
    be differentiated, the call raises `td.CompileError`.
    """
    return Gradient(f, wrt, "gradient")


def value_and_grad(f: Any, wrt: Wrt = 0) -> Gradient:
    """Makes a function that takes the arguments of `f`, and gives the pair `(result, gradient)`.

    `f` and `wrt` are as for `td.grad`.
    """
    return Gradient(f, wrt, "value and gradient")


def vjp(f: Any, wrt: Wrt = 0) -> Gradient:
    """Makes a function that takes the arguments of `f`, and gives the pair `(result, pullback)`.

    Use it where `f` returns arrays, several things or nothing. The `td.Pullback` computes vector-Jacobian
    products: it turns a loss's gradients with respect to the outputs of `f` into its gradient with respect to
    the parameters that `wrt` names. `f` and `wrt` are otherwise as for `td.grad`.
    """
    return Gradient(f, wrt, "pullback")
