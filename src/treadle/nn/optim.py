"""Optimisers. Their state and their settings are on the device, so a recorded step replays as it is.

Each kernel writes one array, which lets WebGL2 run it, and the other tiers fuse those of a parameter.
"""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

import treadle as td
from treadle import Array, f32, i32
from treadle.nn.graph import evaluating
from treadle.nn.tensors import Tensor, require_tensor

__all__ = ["SGD", "Adam", "AdamW"]

_RATE, _DECAY, _SHRINK, _EPS, _KEEP_1, _TAKE_1, _KEEP_2, _TAKE_2, _LOG_KEEP_1, _LOG_KEEP_2 = range(10)
"""Where each number is in a group's settings. A moment keeps some of itself, and takes some gradient."""
_NEGLIGIBLE = 1e-36
"""A moment that fades below this becomes 0. Subnormal numbers are slow on a CPU, and a GPU may flush them."""

Floats = Array[f32]
_Due = dict[int, tuple[td.Resident, td.Resident]]
"""The weights and the gradient of each parameter that has one, by its position in its group."""


@td.kernel
def count_step(steps: Array[i32], first: i32, stop: i32) -> None:
    for k in range(first, stop):
        steps[k] = min(steps[k], 2**31 - 2) + 1


@td.kernel
def correct_bias(settings: Floats, steps: Array[i32], corrections: Floats) -> None:
    """For each parameter, the size of its step and the root of its second correction."""
    for k in range(len(corrections)):
        share = -math.expm1(steps[k // 2] * settings[_LOG_KEEP_1 + k % 2])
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
        moment[i] = g if steps[k] == 1 else _flushed(settings[_KEEP_1] * moment[i] + settings[_TAKE_1] * g)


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


class _Group:
    """The device's side of one of `param_groups`. A Resident takes no memory until a call uses it."""

    def __init__(self, options: dict[str, Any], numbers: list[float]) -> None:
        self.options = options
        self.parameters: list[Tensor] = list(options["params"])
        self.numbers = numbers
        self.settings = td.resident(np.array(numbers, np.float32))
        self.steps = td.zeros(len(self.parameters), i32)
        self.corrections = td.zeros(2 * len(self.parameters))
        self.moments = [(td.zeros(each.numel()), td.zeros(each.numel())) for each in self.parameters]

    def count(self, positions: list[int]) -> None:
        """As in PyTorch, a parameter's steps are those in which it had a gradient."""
        for _, run in itertools.groupby(enumerate(positions), lambda pair: pair[1] - pair[0]):
            found = [position for _, position in run]
            count_step(self.steps, found[0], found[-1] + 1)


class _Optimiser(ABC):
    def __init__(self, params: Iterable[Any], **defaults: Any) -> None:
        if isinstance(params, Tensor):
            raise TypeError("an optimiser takes several parameters, as in model.parameters() or [tensor]")
        given = list(params)
        if not given:
            raise ValueError("the optimiser was given no parameters")
        self.defaults = defaults
        self.param_groups: list[dict[str, Any]] = []
        """Each has `params` and the options. A change, such as of `lr`, applies from the next step."""
        self._groups: list[_Group] = []
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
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
        self._groups.append(_Group(options, self._checked_numbers(options)))
        self.param_groups.append(options)

    def _parameters(self) -> list[Tensor]:
        return [each for group in self._groups for each in group.parameters]

    def _checked_numbers(self, options: dict[str, Any]) -> list[float]:
        for name in ("lr", "weight_decay", "eps", "momentum"):
            if not options.get(name, 0) >= 0:
                raise ValueError(f"`{name}` must be a number that is not negative, not {options[name]}")
        return self._numbers(options)

    @abstractmethod
    def _numbers(self, options: dict[str, Any]) -> list[float]: ...

    @abstractmethod
    def _update(self, group: _Group, due: _Due) -> None:
        """Makes the calls of one step."""

    def _send_settings(self) -> None:
        for group in self._groups:
            if (numbers := self._checked_numbers(group.options)) != group.numbers:
                group.settings.write(np.array(numbers, np.float32))
                group.numbers = numbers

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self._parameters():
            if set_to_none:
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad.zero_()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Queues the pending gradients and the update in one fuse scope, and does not wait."""
        loss = closure() if closure else None
        self._send_settings()
        gradients = {each: each.grad._value for each in self._parameters() if each.grad is not None}
        for tier in dict.fromkeys(each.device.tier for each in gradients):
            due = {each: gradient for each, gradient in gradients.items() if each.device.tier == tier}
            nodes = [each._value.node for each in due]
            with evaluating(tier, [gradient.node for gradient in due.values()], nodes) as work:
                for group in self._groups:
                    own = {
                        at: (work.storage_of(each._value.node), work.storage_of(due[each].node))
                        for at, each in enumerate(group.parameters)
                        if each in due
                    }
                    group.count(list(own))
                    self._update(group, own)
            for node in nodes:
                node.version += 1
        return loss

    def __treadle_watch__(self) -> list[Any]:
        """A program asks before each replay, so new settings get to the device with no new recording."""
        self._send_settings()
        forms = [bool(group.options.get(name)) for group in self._groups for name in ("momentum", "nesterov")]
        return [*forms, *self._parameters()]


class SGD(_Optimiser):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
        )

    def _numbers(self, options: dict[str, Any]) -> list[float]:
        if options["nesterov"] and (options["dampening"] or not options["momentum"]):
            raise ValueError("Nesterov's method needs a momentum, and no dampening")
        return [options["lr"], options["weight_decay"], 1, 0, options["momentum"], 1 - options["dampening"]]

    def _update(self, group: _Group, due: _Due) -> None:
        for at, (weights, gradient) in due.items():
            moment = group.moments[at][0]
            if group.options["momentum"]:
                momentum(group.settings, group.steps, at, gradient, weights, moment)
                sgd_with_momentum(group.settings, bool(group.options["nesterov"]), gradient, moment, weights)
            else:
                sgd(group.settings, gradient, weights)


class Adam(_Optimiser):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)

    def _decay(self, rate: float, decay: float) -> tuple[float, float]:
        """How much of a weight is added to its gradient, and how much of it is kept."""
        return decay, 1

    def _numbers(self, options: dict[str, Any]) -> list[float]:
        first, second = betas = options["betas"]
        if not (0 <= first < 1 and 0 <= second < 1):
            raise ValueError(f"each of `betas` must be at least 0 and under 1, but they are {betas}")
        decay = self._decay(options["lr"], options["weight_decay"])
        logs = [math.log(beta) if beta else -math.inf for beta in betas]
        return [options["lr"], *decay, options["eps"], first, 1 - first, second, 1 - second, *logs]

    def _update(self, group: _Group, due: _Due) -> None:
        correct_bias(group.settings, group.steps, group.corrections)
        for at, (weights, gradient) in due.items():
            first, second = group.moments[at]
            first_moment(group.settings, gradient, weights, first)
            second_moment(group.settings, gradient, weights, second)
            adam(group.settings, group.corrections, at, first, second, weights)


class AdamW(Adam):
    """Adam whose weight decay shrinks the weights directly."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)

    def _decay(self, rate: float, decay: float) -> tuple[float, float]:
        return 0, 1 - rate * decay
