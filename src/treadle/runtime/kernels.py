"""`@td.kernel`: a Python function that is compiled at its first call."""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal, Self, overload

import numpy as np

from treadle import frontend, ir
from treadle.backends.registry import HOST
from treadle.bounded import keep
from treadle.errors import Span, describe
from treadle.graph.routines import Routine
from treadle.lang.gradients import differentiator
from treadle.runtime import array_calls, calls, deferral, queue
from treadle.runtime.arguments import Binding, bound_again, in_order, is_repeatable
from treadle.runtime.compiled import proofs_of
from treadle.runtime.executor import executable_of
from treadle.runtime.operands import Operands, host_numbers
from treadle.runtime.residents import Resident
from treadle.runtime.scalars import scalars_of
from treadle.runtime.settings import Settings, current
from treadle.runtime.shortcuts import MISS, Shortcuts, add_shortcut
from treadle.runtime.tiers import candidates
from treadle.runtime.translations import Instance, translated

_MOST_TRANSLATIONS = 16
_TYPICAL = 16
_SMALL_COPY = 1 << 15
"""Copying an array of fewer bytes at each call costs less than compiling a kernel again for its layout."""
_NUMBA_OPTIONS = ("nopython", "parallel", "cache", "nogil", "boundscheck", "error_model")

Maths = Literal["exact", "fast"]


class Decorated:
    """The base of kernels, entries, shaders and programs. Like a function, each is its own copy."""

    __qualname__: str
    __wrapped__: Any
    _subject: str
    _kind = "kernel"

    def __init__(self, function: Callable[..., Any], scope: Mapping[str, Any]) -> None:
        functools.update_wrapper(self, function, updated=())  # type: ignore[arg-type, unused-ignore]
        # Under `functools.wraps(other)`, the function's attributes include what `other` has cached of itself.
        vars(self).update({name: value for name, value in vars(function).items() if name not in dir(self)})
        frontend.remember(function, scope)

    def __repr__(self) -> str:
        return f"<treadle {self._kind} {self.__wrapped__.__qualname__}>"

    def _made_from(self) -> tuple[Any, ...]:
        """Returns the function and the options with which a pickled copy calls `__init__`."""
        return (self.__wrapped__,)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> str | tuple[Any, ...]:
        from treadle.runtime.pickling import is_importable, packed

        return self.__qualname__ if is_importable(self) else packed(self)


class Compiled(Decorated):
    """A Python function with a translation for each combination of its parameters' types."""

    def __init__(self, function: Callable[..., Any], math: Maths, scope: Mapping[str, Any]) -> None:
        if isinstance(function, Compiled) and type(function) is type(self):
            # A notebook may run `f = td.jit(f)` again.
            function = function.py_func
        if not inspect.isfunction(function):
            raise TypeError(f"expected a function written with `def`, not {function!r}; pass options by name")
        if math not in ("exact", "fast"):
            raise ValueError(f'math must be "exact" or "fast", not {math!r}')
        super().__init__(function, scope)
        self.py_func = function
        """The undecorated function, which runs with Python's own arithmetic and suits a debugger."""
        self._fast = math == "fast"
        self._subject = f"{self._kind} `{function.__name__}`"
        self._instances: dict[Hashable, Instance] = {}
        self._warned: set[Span | None] = set()

    def _made_from(self) -> tuple[Any, ...]:
        return self.py_func, "fast" if self._fast else "exact"

    @functools.cached_property
    def _parameters(self) -> tuple[frontend.ParameterSpec, ...]:
        return frontend.signature(self.py_func).parameters

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.py_func, follow_wrapped=False)

    def _in_order(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """Returns one argument for each parameter."""
        self._parameters  # noqa: B018 - a parameter that no kernel may have is the error to show first
        return in_order(self._subject, self._signature, args, kwargs)

    def _translate(self, types: tuple[Any, ...]) -> frontend.Translation:
        return frontend.translate(self.py_func, types, fast=self._fast)

    def _instance(self, types: tuple[Any, ...]) -> Instance:
        found = self._instances.get(types)
        if found is None or not found.captures.unchanged():
            found = translated(self.py_func, types, (self._kind, self._fast), lambda: self._translate(types))
            found.routine.warned = self._warned
            keep(self._instances, types, found, 256)
        return found

    def _bind(self, args: tuple[Any, ...]) -> tuple[Instance, Binding]:
        binding = Binding(self._subject, self._parameters, args)
        instance = self._instance(tuple(binding.types))
        binding.settle(instance.routine.param_types)
        binding.check_sharing(instance.routine.writes)
        return instance, binding


def subject_of(function: Decorated) -> str:
    """Returns the words by which messages name a function, such as "kernel `saxpy`"."""
    return function._subject


def arguments_of(function: Compiled, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Returns one argument for each parameter."""
    return function._in_order(args, kwargs)


def instance_of(kernel: Compiled, types: tuple[Any, ...]) -> Instance:
    """Returns a kernel's translation for parameters of these types, whatever their annotations say."""
    return kernel._instance(types)


class Kernel(Compiled):
    """A function that `@td.kernel` or `@td.jit` compiles. Call it as you would call the plain function.

    It is compiled at its first call for each combination of argument types, and the result is kept on disk
    for later processes. It can be pickled.
    """

    has_numpy_rules = False

    def __init__(self, function: Callable[..., Any], math: Maths, scope: Mapping[str, Any]) -> None:
        super().__init__(function, math, scope)
        code = self.py_func.__code__
        self._arity = -1 if code.co_kwonlyargcount else code.co_argcount
        self._decorator = "jit" if self.has_numpy_rules else "kernel"
        self._shortcuts = Shortcuts()
        self._translations: dict[Hashable, list[Instance]] = {}
        """For each combination of types. One differs from another in what it assumed of the numbers."""
        self._bound_before: dict[Hashable, tuple[Instance, Sequence[Any]]] = {}
        self._latest: tuple[Instance, list[Any]] | None = None
        """The last call that took the general path, with its relevant numbers, for `explain` and `source`."""

    @functools.cached_property
    def _parameters(self) -> tuple[frontend.ParameterSpec, ...]:
        return frontend.signature(self.py_func, self._decorator).parameters

    def _translation(self, types: tuple[Any, ...], numbers: Sequence[Any] | None) -> Instance:
        """With no numbers, any translation will do, and a new one is made for typical sizes."""

        def suits(instance: Instance) -> bool:
            if numbers is None:
                return True
            extents = [extent for array in instance.captures.arrays for extent in array.shape or (1,)]
            return not instance.prologue or instance.prologue.numbers([*numbers, *extents]) is not None

        is_differentiated = differentiator.get() is not None
        known = self._translations.get(key := (types, is_differentiated), [])
        for instance in known:
            if instance.captures.unchanged() and suits(instance):
                return instance

        def translate() -> frontend.Translation:
            return frontend.translate(
                self.py_func,
                types,
                fast=self._fast,
                decorator=self._decorator,
                numbers=itertools.repeat(_TYPICAL) if numbers is None else numbers,
                is_differentiated=is_differentiated,
            )

        made = translated(
            self.py_func,
            types,
            (self._decorator, self._fast, "call", is_differentiated),
            translate,
            suits=suits,
        )
        made.routine.warned = self._warned
        current = [each for each in known if each.captures.unchanged()]
        keep(self._translations, key, [made, *current[: _MOST_TRANSLATIONS - 1]], 256)
        return made

    def _bind(self, args: tuple[Any, ...]) -> tuple[Instance, Binding]:
        made = self._bound(args, {} if self.has_numpy_rules else None)
        if self._kind == "kernel" and not self.has_numpy_rules and _copies_for_the_cpu(*made):
            # Strides may hide from the proof what it sees in rows, and the order of a sum must not change.
            in_place = self._bound(args, {})
            return in_place if _parallel_axes(*in_place) == _parallel_axes(*made) else made
        return made

    def _bound(
        self, args: tuple[Any, ...], groups: Mapping[str, Any] | None, copies_slices: bool = False
    ) -> tuple[Instance, Binding]:
        binding = Binding(
            self._subject,
            self._parameters,
            args,
            groups,
            copies_slices=copies_slices,
            is_jit=self.has_numpy_rules,
        )
        instance = self._translation(tuple(binding.types), binding.hints)
        routine, _, captures, prologue = instance
        if self.has_numpy_rules and not groups and (groups := binding.overlapping(routine.writes)):
            return self._bound(args, groups)
        if not self.has_numpy_rules and binding.has_disjoint_slices(routine.writes):
            # The race proof can tell arrays apart only if they are separate buffers.
            return self._bound(args, groups, True)
        binding.add_captured(captures.arrays)
        binding.settle(prologue.interface.param_types if prologue else routine.param_types)
        if self.has_numpy_rules:
            _require_writable(routine, binding)
        binding.check_sharing(routine.writes)
        return instance, binding

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the function on the first tier that accepts it, and returns its result.

        If every array is a host array, such as NumPy's, the call waits and returns NumPy values. If an
        argument is a Resident or a Scalar, the call is queued and returns Residents and Scalars, and an error
        such as a bad index is raised when a result is read or by `td.wait()`.

        Raises `TypeError` for an argument that does not fit its parameter, `td.CompileError` for code that
        Treadle cannot compile, `td.RaceError` if a loop that was declared parallel may race, and
        `td.TierError` if no allowed tier can run the call.
        """
        if kwargs or len(args) != self._arity:
            args = self._in_order(args, kwargs)
        if (result := self._shortcuts.latest(*args)) is MISS and (
            result := self._shortcuts.other(args)
        ) is MISS:
            return self._call_generally(args)
        return result

    def _call_generally(self, args: tuple[Any, ...]) -> Any:
        with queue.LOCK:
            settings, recorder = current(), deferral.active()
            instance, operands = self._bind_recorded(args, settings) if recorder else self._bind(args)
            routine, result, captures, prologue = instance
            if recorder:
                recorder.depends_on(captures)
            may_repeat = not (settings.is_recording or captures.arrays)
            if prologue:
                assert isinstance(operands, Binding)
                plan = array_calls.ArrayCall(instance, operands, operands.is_queued)
                self._latest = instance, host_numbers(plan.operands(operands).numbers)
                made = array_calls.call(instance, operands, settings)
                if may_repeat and plan.is_repeatable:
                    add_shortcut(self._shortcuts, operands, instance, plan.settings_for(settings), plan)
                return made
            self._latest = instance, host_numbers(operands.numbers)
            numbers, mark = calls.submit(routine, operands, settings)
            if may_repeat and isinstance(operands, Binding):
                add_shortcut(self._shortcuts, operands, instance, settings)
            is_scalar = recorder or operands.is_queued
            return result and (scalars_of(result, numbers, mark) if is_scalar else result.build(numbers))

    def _bind_recorded(self, args: tuple[Any, ...], settings: Settings) -> tuple[Instance, Operands]:
        """A recorded call has no fast path, so it at least remembers how such arguments were bound."""
        key = (
            settings,
            not differentiator.get(),
            *[each._key if type(each) is Resident else type(each) for each in args],
        )
        instance, types = self._bound_before.get(key) or (None, ())
        if instance and instance.captures.unchanged() and (operands := bound_again(types, args)):
            return instance, operands
        instance, binding = self._bind(args)
        if is_repeatable(binding.types, args) and not (instance.prologue or instance.captures.arrays):
            keep(self._bound_before, key, (instance, binding.types))
        return instance, binding

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """Returns a text that says what each loop became, each array's role, and which tiers can run it.

        Pass the arguments of a call to learn also where that call would run, and why. The function does not
        run. With no arguments, the text is for an earlier call if there was one, and otherwise for typical
        sizes.

        Raises `TypeError` if it needs arguments to know the parameters' types, and `td.CompileError` or
        `td.RaceError` where a call would.
        """
        from treadle.runtime.explanations import explain

        with queue.LOCK:
            return explain(*self._example(args, kwargs))

    def source(self, tier: str, /, *args: Any, **kwargs: Any) -> str:
        """Returns the code that is generated for a tier, which this machine need not have.

        `tier` is `"cuda"` for PTX, `"webgpu"` for WGSL, `"webgl2"` for GLSL or `"cpu"` for LLVM IR. The
        further arguments are used as by `explain`. Raises `td.TierError` if the tier cannot run the function.
        """
        from treadle.runtime.explanations import source

        with queue.LOCK:
            return source(tier, *self._example(args, kwargs)[:2])

    def _example(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Routine, list[Any] | None, Operands | None]:
        from treadle.runtime.explanations import typical_types

        if args or kwargs:
            instance, binding = self._bind(self._in_order(args, kwargs))
            operands = _operands(instance, binding)
            return instance.routine, operands.numbers, operands
        if self._latest and self._latest[0].captures.unchanged():
            return self._latest[0].routine, self._latest[1], None
        types = typical_types(self._subject, self._parameters)
        return self._translation(types, None).routine, None, None


def _operands(instance: Instance, binding: Binding) -> Operands:
    """The operands of a call, less the function's own arrays."""
    plan = instance.prologue and array_calls.ArrayCall(instance, binding, binding.is_queued)
    return plan.operands(binding) if plan else binding


def _parallel_axes(instance: Instance, binding: Binding) -> object:
    summary = proofs_of(instance.routine).find(host_numbers(_operands(instance, binding).numbers))[1]
    return summary.axes, len(summary.conflicts)


def _copies_for_the_cpu(instance: Instance, binding: Binding) -> bool:
    """Whether the call would go to the CPU tier, with a copy of a large array of another layout."""
    hosts = [each.array for each in binding.given if not each.strided and isinstance(each.array, np.ndarray)]
    if deferral.active() or all(each.flags.c_contiguous or each.nbytes < _SMALL_COPY for each in hosts):
        return False
    settings = executable_of(instance.routine).placer.place(_operands(instance, binding), current()).settings
    return next(iter(candidates(settings)))[1] is HOST


def _require_writable(routine: Routine, binding: Binding) -> None:
    """Raises what NumPy would at the first store to a read-only array."""
    for each in binding.given:
        if (
            routine.writes[each.buffer]
            and isinstance(each.array, np.ndarray)
            and not each.array.flags.writeable
        ):
            function = routine.function
            stores = (x for x in ir.walk(function.body) if isinstance(x, ir.Access) and x.writes)
            span = next(store.span for store in stores if store.buffer is function.buffers[each.buffer])
            message = f"in kernel `{routine.name}`: assignment destination is read-only"
            raise ValueError(describe(message, span, f"Pass a copy for `{each.name}`."))


class Jit(Kernel):
    """What `@td.jit` makes of a function: a kernel whose numbers and arrays have NumPy's types."""

    has_numpy_rules = True


@overload
def kernel(function: Callable[..., Any], /, *, math: Maths = "exact") -> Kernel: ...
@overload
def kernel(*, math: Maths = "exact") -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(function: Callable[..., Any] | None = None, /, *, math: Maths = "exact") -> Any:
    """Marks a function of loops over typed arrays, to be compiled for a GPU or for all CPU cores.

    Use it as `@td.kernel` or `@td.kernel(math="fast")`. It returns a `Kernel`, and compiles nothing until the
    first call. A loop runs in parallel if Treadle can prove that its iterations do not race.

    With `math="exact"` every tier gives the same bits. With `math="fast"` a tier may contract float
    operations and use the hardware's maths functions, so results differ between tiers. Raises `TypeError` for
    anything but a function, and `ValueError` for another `math`.
    """
    if function is None:
        return lambda function: Kernel(function, math, sys._getframe(1).f_locals)
    return Kernel(function, math, sys._getframe(1).f_locals)


@overload
def jit(function: Callable[..., Any], /, *, math: Maths = "exact", **options: Any) -> Kernel: ...
@overload
def jit(*, math: Maths = "exact", **options: Any) -> Callable[[Callable[..., Any]], Kernel]: ...
def jit(function: Callable[..., Any] | None = None, /, *, math: Maths = "exact", **options: Any) -> Any:
    """Marks a function that was written for NumPy or Numba, to be compiled for a GPU or for all CPU cores.

    Use it as `@td.jit` or `@td.jit(math="fast")`. The function needs no annotations, and its numbers and
    arrays follow NumPy's rules for types. It returns a `Kernel`, and compiles nothing until the first call.
    `math` is as for `td.kernel`.

    Numba's `fastmath=True` means `math="fast"`. Its `nopython`, `parallel`, `cache`, `nogil`, `boundscheck`
    and `error_model` are accepted, and change nothing. Any other option raises `TypeError`.
    """
    math = "fast" if options.pop("fastmath", False) else math
    if unknown := [name for name in options if name not in _NUMBA_OPTIONS]:
        raise TypeError(
            f"jit() has no option `{unknown[0]}`; it takes math, fastmath, {', '.join(_NUMBA_OPTIONS)}"
        )
    if function is None:
        return lambda function: Jit(function, math, sys._getframe(1).f_locals)
    return Jit(function, math, sys._getframe(1).f_locals)
