"""Optimisers. Their state and their settings are on the device, so a recorded step replays as it is.

Each kernel writes one array, which lets WebGL2 run it, and the other tiers fuse those of a parameter.
"""

from __future__ import annotations

import itertools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

import treadle as td
from treadle import Array, f32, i32
from treadle.nn.autograd import enabling
from treadle.nn.conversion import host_array
from treadle.nn.elementwise import apply
from treadle.nn.graph import F32, Evaluation, NodeView, Recipe, copy
from treadle.nn.hazards import change
from treadle.nn.optimiser_states import OptimiserState, nested
from treadle.nn.tensors import Tensor, require_tensor

__all__ = ["SGD", "Adam", "AdamW"]

_RATE, _DECAY, _SHRINK, _EPS, _KEEP_1, _TAKE_1, _KEEP_2, _TAKE_2, _LOG_KEEP_1, _LOG_KEEP_2 = range(10)
"""Where each number is in a group's settings. A moment keeps some of itself, and takes some gradient."""
_NEGLIGIBLE = 1e-36
"""A moment that fades below this becomes 0. Subnormal numbers are slow on a CPU, and a GPU may flush them."""
_FORMS = ("momentum", "nesterov", "maximize")
"""The options that decide which calls a step makes."""

Floats = Array[f32]
_Due = dict[int, list[td.Resident]]
"""For the position of each parameter to update: its gradient, its weights and its two moments."""


@td.kernel
def count_step(steps: Array[i32], first: i32, stop: i32) -> None:
    for k in range(len(steps)):
        steps[k] = min(steps[k], 2**31 - 2) + (1 if first <= k // 2 < stop else 0)


@td.kernel
def count_step_if(flag: Array[i32], steps: Array[i32], at: i32) -> None:
    for k in range(len(steps)):
        steps[k] = min(steps[k], 2**31 - 2) + (flag[0] if k // 2 == at else 0)


@td.kernel
def copy_if(flag: Array[i32], source: Floats, out: Floats) -> None:
    for i in range(len(out)):
        out[i] = source[i] if flag[0] else out[i]


@td.kernel
def correct_bias(settings: Floats, steps: Array[i32], corrections: Floats) -> None:
    """For each parameter, the size of its step and the root of its second correction."""
    for k in range(len(corrections)):
        share = -math.expm1(steps[k] * settings[_LOG_KEEP_1 + k % 2])
        corrections[k] = settings[_RATE] / share if k % 2 == 0 else math.sqrt(share)


def _decayed(settings: Any, gradient: float, weight: float) -> Any:
    return gradient if settings[_DECAY] == 0.0 else gradient + settings[_DECAY] * weight


def _flushed(moment: float) -> float:
    return 0.0 if abs(moment) < _NEGLIGIBLE else moment


@td.kernel
def first_moment(settings: Floats, gradient: Floats, weights: Floats, moment: Floats) -> None:
    for i in range(len(moment)):
        change = _decayed(settings, gradient[i], weights[i]) - moment[i]
        moment[i] = _flushed(moment[i] + settings[_TAKE_1] * change)


@td.kernel
def second_moment(settings: Floats, gradient: Floats, weights: Floats, moment: Floats) -> None:
    for i in range(len(moment)):
        g = _decayed(settings, gradient[i], weights[i])
        moment[i] = _flushed(settings[_KEEP_2] * moment[i] + settings[_TAKE_2] * g * g)


@td.kernel
def adam(
    settings: Floats, corrections: Floats, k: i32, first: Floats, second: Floats, weights: Floats
) -> None:
    for i in range(len(weights)):
        spread = math.sqrt(second[i]) / corrections[2 * k + 1] + settings[_EPS]
        weights[i] = weights[i] * settings[_SHRINK] - corrections[2 * k] * first[i] / spread


@td.kernel
def momentum(
    settings: Floats, steps: Array[i32], k: i32, gradient: Floats, weights: Floats, moment: Floats
) -> None:
    for i in range(len(moment)):
        g = _decayed(settings, gradient[i], weights[i])
        moment[i] = (
            g if steps[2 * k] == 1 else _flushed(settings[_KEEP_1] * moment[i] + settings[_TAKE_1] * g)
        )


@td.kernel
def sgd(settings: Floats, gradient: Floats, weights: Floats) -> None:
    for i in range(len(weights)):
        weights[i] -= settings[_RATE] * _decayed(settings, gradient[i], weights[i])


@td.kernel
def sgd_with_momentum(
    settings: Floats, nesterov: bool, gradient: Floats, moment: Floats, weights: Floats
) -> None:
    for i in range(len(weights)):
        ahead = _decayed(settings, gradient[i], weights[i]) + settings[_KEEP_1] * moment[i]
        weights[i] -= settings[_RATE] * (ahead if nesterov else moment[i])


class _Candidate(NamedTuple):
    """A parameter that may have a gradient."""

    weights: NodeView
    gradient: NodeView
    flag: td.Resident | None
    """The flag on the device that says whether it has one, or None if it certainly has."""


def _pending(parameter: Tensor, maximize: bool) -> _Candidate | None:
    leaf = parameter._leaf
    if not leaf or leaf.is_present is False or not (leaf.is_wanted or leaf.may_be_present()):
        return None
    gradient = apply(lambda g: -g, leaf.value, name="neg") if maximize else leaf.value
    return _Candidate(parameter._value, gradient, None if leaf.is_present else leaf.flag)


def _is_immutable(value: Any) -> bool:
    return all(map(_is_immutable, value)) if type(value) is tuple else isinstance(value, (int, float, str))


class _ParamGroup:
    """The state on the device of one of `param_groups`. A Resident takes no memory until a call uses it."""

    checked: Sequence[Any] = ()
    """The names and values of the options that gave `numbers`, unless one of those can change in place."""

    def __init__(self, options: dict[str, Any], numbers: list[float]) -> None:
        self.options = options
        """Its dict in `param_groups`, when that was last looked at."""
        self.parameters: list[Tensor] = list(options["params"])
        self.numbers = self._sent = numbers
        self.settings = td.resident(np.array(numbers, np.float32))
        self.steps = td.zeros(2 * len(self.parameters), i32)
        """Each parameter's count twice, so that counting shares a dispatch with `correct_bias`."""
        self.corrections = td.zeros(2 * len(self.parameters))
        self.moments = [(td.zeros(each.numel()), td.zeros(each.numel())) for each in self.parameters]

    def send_settings(self, *, always: bool = False) -> None:
        if always or self.numbers != self._sent:
            numbers = np.array(self.numbers, np.float32)
            if td.is_recording():
                copy(numbers, self.settings)
            else:
                self.settings.write(numbers)
            self._sent = self.numbers


class _GroupForm(NamedTuple):
    """What decides the calls of a group's step."""

    moments: int
    is_nesterov: bool
    due: tuple[tuple[int, bool], ...]
    """The position of each parameter that may have a gradient, and whether only its flag can tell."""


class _GroupStep(NamedTuple):
    form: _GroupForm
    settings: td.Resident
    steps: td.Resident
    corrections: td.Resident


def _step(work: Evaluation, update: Callable[..., None], forms: Sequence[_GroupForm], *arrays: Any) -> None:
    """The arrays are all the weights, all the gradients, and then each group's state.

    If only the device knows of a gradient, a copy is updated, and kept if there is one.
    """
    count = sum(len(form.due) for form in forms)
    weights, gradients, rest = iter(arrays), iter(arrays[count:]), iter(arrays[2 * count :])
    for form in forms:
        group, due, flags = _GroupStep(form, *itertools.islice(rest, 3)), {}, {}
        for at, has_flag in form.due:
            due[at] = [next(gradients), next(weights), next(rest), next(rest)]
            flags[at] = next(rest) if has_flag else None
        if form.moments:
            _count(group.steps, flags)
        trials = []
        for at, flag in flags.items():
            for k in range(1, 1 if flag is None else 2 + form.moments):
                trials.append((flag, trial := work.copy_of(due[at][k]), due[at][k]))
                due[at][k] = trial
        update(group, due)
        for each in trials:
            copy_if(*each)


def _count(steps: td.Resident, flags: dict[int, td.Resident | None]) -> None:
    """Counts a step for each parameter that has a gradient, as PyTorch does.

    `flags` has, for each position, the flag that says so, or None if the host knows that it has one.
    """
    certain = [at for at, flag in flags.items() if flag is None]
    for _, run in itertools.groupby(enumerate(certain), lambda pair: pair[1] - pair[0]):
        found = [position for _, position in run]
        count_step(steps, found[0], found[-1] + 1)
    for at, flag in flags.items():
        if flag is not None:
            count_step_if(flag, steps, at)


_Group = _ParamGroup
"""Its name in optimisers that version 0.1 pickled."""


class _Optimiser(ABC):
    _lacking: ClassVar[tuple[str, ...]] = ("differentiable",)
    """PyTorch's options that would change the result, and are refused if a group turns them on."""
    _moment_names: ClassVar[tuple[str, ...]]

    def __init__(self, params: Iterable[Any], **defaults: Any) -> None:
        if isinstance(params, Tensor):
            raise TypeError("an optimiser takes several parameters, as in model.parameters() or [tensor]")
        given = list(params)
        if not given:
            raise ValueError("the optimiser was given no parameters")
        self.defaults = defaults
        self._options: list[dict[str, Any]] = []
        self._groups: list[_ParamGroup] = []
        self._is_inspected = False
        """Whether the Python of a recording has used `param_groups`. Each step then sends its settings."""
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also takes the state of version 0.1, which had fewer options and kept each count of steps once."""
        vars(self).update(state)
        if groups := vars(self).pop("param_groups", None):
            self._options, self._is_inspected = groups, False
            for options in (self.defaults, *groups):
                options |= {"maximize": False, "decoupled_weight_decay": isinstance(self, AdamW)}
            for group in self._groups:
                group.steps, group._sent = td.resident(group.steps.read().repeat(2)), group.numbers

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """A list with a dict for each group of parameters, which holds its `params` and its options.

        A change to an option, such as `lr`, applies from the next step.
        """
        self._is_inspected |= td.is_recording()
        return self._options

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._options = groups

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds more parameters, given as a dict with `params` and any options that differ for them."""
        given = param_group["params"]
        parameters = [
            require_tensor(each, "a parameter") for each in ([given] if isinstance(given, Tensor) else given)
        ]
        if not all(each.is_leaf for each in parameters):
            raise ValueError("a parameter was computed from others; optimise those, or detach() it")
        every = [*self._parameters(), *parameters]
        if len(set(map(id, every))) < len(every):
            raise ValueError("a parameter was given to the optimiser twice; give it once")
        options = self.defaults | param_group | {"params": parameters}
        self._groups.append(_ParamGroup(options, self._checked_numbers(options)))
        self._options.append(options)

    def _parameters(self) -> list[Tensor]:
        return [each for group in self._groups for each in group.parameters]

    def _checked_numbers(self, options: dict[str, Any]) -> list[float]:
        for name in ("lr", "weight_decay", "eps", "momentum"):
            if not options.get(name, 0) >= 0:
                raise ValueError(f"`{name}` must be a number that is not negative, not {options[name]}")
        for name in self._lacking:
            if options.get(name):
                raise ValueError(f"{type(self).__name__} does not support `{name}`; leave that option out")
        return list(map(float, self._numbers(options)))

    @abstractmethod
    def _numbers(self, options: dict[str, Any]) -> list[float]: ...

    @abstractmethod
    def _moments(self, group: _ParamGroup) -> int:
        """How many moments each parameter has. With none, its steps are not counted either."""

    @staticmethod
    @abstractmethod
    def _update(group: _GroupStep, due: _Due) -> None:
        """Makes the calls of one step, for the parameters at these positions."""

    def _read_options(self) -> None:
        if len(self._options) != len(self._groups):
            raise ValueError("a group was added to `param_groups` or removed from it; use add_param_group()")
        for group, options in zip(self._groups, self._options, strict=True):
            listed = options["params"]
            if len(listed) != len(group.parameters) or not all(map(operator.is_, listed, group.parameters)):
                raise ValueError("a group's `params` have changed; use add_param_group(), or a new optimiser")
            group.options = options
            # A program asks before every replay, and mostly the options are the very same numbers.
            values = [*options, *options.values()]
            if not (len(values) == len(group.checked) and all(map(operator.is_, values, group.checked))):
                group.numbers = self._checked_numbers(options)
                is_fixed = all(each is listed or _is_immutable(each) for each in values)
                group.checked = values if is_fixed else ()

    def state_dict(self) -> dict[str, Any]:
        """Waits, and gives a copy of the moments, step counts and options, in PyTorch's form.

        `nn.save` can write it to a file.
        """
        self._read_options()
        state, groups, numbers = {}, [], itertools.count()
        for group in self._groups:
            groups.append(group.options | {"params": [next(numbers) for _ in group.parameters]})
            for at, parameter, steps, moments in zip(
                groups[-1]["params"], group.parameters, group.steps.read()[::2], group.moments, strict=True
            ):
                if steps:
                    arrays = {"step": steps} | {
                        x: y.reshape(parameter.shape)
                        for x, y in zip(self._moment_names, moments, strict=False)
                    }
                    state[at] = {
                        x: parameter.device.tensor(y, parameter.shape * (x != "step"))
                        for x, y in arrays.items()
                    }
        return OptimiserState(state=state, param_groups=groups)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restores a state from `state_dict()`, from `nn.load` or from PyTorch's optimiser.

        If the state does not fit, it raises `ValueError` and changes nothing.
        """
        state, groups = nested(state_dict)
        theirs, ours = (
            [len(each["params"]) for each in groups],
            [len(each.parameters) for each in self._groups],
        )
        if theirs != ours:
            raise ValueError(f"the state has groups of {theirs} parameters, and this optimiser of {ours}")
        changes = [{x: y for x, y in each.items() if x != "params"} for each in groups]
        writes: list[tuple[td.Resident, Any]] = []
        for group, given, options in zip(self._groups, groups, changes, strict=True):
            self._checked_numbers(group.options | options)
            entries = [state.get(at, {}) for at in given["params"]]
            counts = [int(each.get("step", bool(each))) for each in entries]
            writes.append((group.steps, np.repeat(np.array(counts, np.int32), 2)))
            for parameter, entry, moments in zip(group.parameters, entries, group.moments, strict=True):
                for name, moment in zip(self._moment_names, moments, strict=False):
                    if entry and (name not in entry or np.shape(entry[name]) != parameter.shape):
                        raise ValueError(
                            f"the state has no `{name}` of the shape {parameter.shape}; it is for another "
                            "kind of optimiser, or another model"
                        )
                    writes.append(
                        (
                            moment,
                            host_array(entry[name], F32).reshape(-1)
                            if entry
                            else np.zeros(moment.shape, F32),
                        )
                    )
        for resident, contents in writes:
            resident.write(contents)
        for options, changed in zip(self._options, changes, strict=True):
            options.update(changed)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Sets the `grad` of every parameter to None, or with `set_to_none=False` to zeros."""
        for parameter in self._parameters():
            if set_to_none:
                parameter.grad = None
            elif parameter._leaf:
                parameter._leaf.zero(parameter.device.tier)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient. It queues the work, and does not wait.

        A `closure` is called first, to compute the loss and its gradients, and `step` gives its result.
        """
        with enabling(True):
            loss = closure() if closure else None
        self._read_options()
        by_tier: dict[str, dict[_ParamGroup, dict[int, _Candidate]]] = {}
        for group in self._groups:
            group.send_settings(always=self._is_inspected)
            for at, each in enumerate(group.parameters):
                if pending := _pending(each, group.options["maximize"]):
                    by_tier.setdefault(each.device.tier, {}).setdefault(group, {})[at] = pending
        for tier, groups in by_tier.items():
            every = [each for own in groups.values() for each in own.values()]
            forms, state = [], list[Any]()
            for group, own in groups.items():
                due = tuple([(at, each.flag is not None) for at, each in own.items()])
                forms.append(_GroupForm(self._moments(group), bool(group.options.get("nesterov")), due))
                state += group.settings, group.steps, group.corrections
                for at, (_, _, flag) in own.items():
                    state += [*group.moments[at], *[flag] * (flag is not None)]
            recipe = Recipe(_step, (type(self)._update, tuple(forms)))
            change(tier, recipe, [each.weights for each in every], [each.gradient for each in every], state)
        return loss

    def __treadle_watch__(self) -> list[Any]:
        """A program asks before each replay, so new settings get to the device with no new recording.

        A program whose own Python reads or changes them does depend on them.
        """
        self._read_options()
        watched: list[Any] = []
        for group in self._groups:
            if not self._is_inspected:
                group.send_settings()
            watched += map(bool, map(group.options.get, _FORMS))
            watched += group.parameters
            if self._is_inspected or td.is_recording():
                watched += group.numbers
        return watched


class SGD(_Optimiser):
    """Stochastic gradient descent, with momentum if asked, as `torch.optim.SGD` does it.

    `params` has tensors, as `model.parameters()` does, or a dict of `params` and options for each group of
    them. `lr` is the learning rate, and `weight_decay` times a weight is added to its gradient. With
    `maximize`, the steps go up the gradient.
    """

    _moment_names = ("momentum_buffer",)

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        options = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, **options, nesterov=nesterov, maximize=maximize)

    def _numbers(self, options: dict[str, Any]) -> list[float]:
        if options["nesterov"] and (options["dampening"] or not options["momentum"]):
            raise ValueError("Nesterov's method needs a momentum, and no dampening")
        return [options["lr"], options["weight_decay"], 1, 0, options["momentum"], 1 - options["dampening"]]

    def _moments(self, group: _ParamGroup) -> int:
        return 1 if group.options["momentum"] else 0

    @staticmethod
    def _update(group: _GroupStep, due: _Due) -> None:
        for at, (gradient, weights, moment, _) in due.items():
            if group.form.moments:
                momentum(group.settings, group.steps, at, gradient, weights, moment)
                sgd_with_momentum(group.settings, group.form.is_nesterov, gradient, moment, weights)
            else:
                sgd(group.settings, gradient, weights)


class Adam(_Optimiser):
    """The optimiser that scales each step by running moments of the gradient, as `torch.optim.Adam` does.

    `betas` says how much of the first and of the second moment each step keeps, and `eps` is added to the
    divisor. The other arguments are those of `nn.optim.SGD`.
    """

    _lacking = ("differentiable", "amsgrad")
    _moment_names = ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
    ) -> None:
        options = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, **options, decoupled_weight_decay=isinstance(self, AdamW))

    def _numbers(self, options: dict[str, Any]) -> list[float]:
        first, second = betas = options["betas"]
        if not (0 <= first < 1 and 0 <= second < 1):
            raise ValueError(f"each of `betas` must be at least 0 and under 1, but they are {betas}")
        # How much of a weight is added to its gradient, and how much of it is kept.
        rate, share = options["lr"], options["weight_decay"]
        decay = (0, 1 - rate * share) if options["decoupled_weight_decay"] else (share, 1)
        logs = [math.log(beta) if beta else -math.inf for beta in betas]
        return [options["lr"], *decay, options["eps"], first, 1 - first, second, 1 - second, *logs]

    def _moments(self, group: _ParamGroup) -> int:
        return 2

    @staticmethod
    def _update(group: _GroupStep, due: _Due) -> None:
        correct_bias(group.settings, group.steps, group.corrections)
        for at, (gradient, weights, first, second) in due.items():
            first_moment(group.settings, gradient, weights, first)
            second_moment(group.settings, gradient, weights, second)
            adam(group.settings, group.corrections, at, first, second, weights)


class AdamW(Adam):
    """Adam whose weight decay shrinks the weights directly, as in `torch.optim.AdamW`."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, maximize=maximize)
