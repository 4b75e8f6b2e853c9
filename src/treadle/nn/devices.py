"""The part of a device that does not depend on tensors: its tier, its last report and its random numbers."""

from __future__ import annotations

import math
import operator
import weakref
from typing import Any, ClassVar

import numpy as np

import treadle as td
from treadle.backends.registry import BACKENDS, HOST
from treadle.nn.elementwise import apply
from treadle.nn.graph import BOOL, I32, PREFERENCES, NodeView, Recipe, deferred, evaluate, stored
from treadle.nn.hazards import upload
from treadle.nn.layouts import Shape, dense


class Seeds:
    """The last seed, the generator of new modules' weights, and the devices that draw for dropout."""

    seed = 0
    host = np.random.default_rng(0)
    devices: ClassVar[weakref.WeakSet[DeviceBase]] = weakref.WeakSet()


def manual_seed(seed: int) -> None:
    """Seeds the random numbers of new modules' weights, and those of dropout and `randn` on every device.

    The seed is 0 until this is called, so runs repeat.
    """
    Seeds.seed = operator.index(seed) % 2**64
    Seeds.host = np.random.default_rng(Seeds.seed)
    for device in Seeds.devices:
        upload(device.tier, device._draws, _first_draw())


def _first_draw() -> Any:
    """The state from which a device draws: the seed, and a count of draws that starts at 0."""
    return np.array([(Seeds.seed ^ Seeds.seed >> 32) % 2**32, 0], np.uint32).view(np.int32)


@td.kernel
def draw(draws: td.Array[td.i32], key: td.Array[td.i32]) -> None:
    for i in range(len(key)):
        key[i] = draws[i]
    for i in range(len(draws)):
        draws[i] += i


@td.kernel(math="fast")
def _probe(x: td.f32) -> td.f32:
    """Its bits may depend on the tier, so it follows the default order however little work it is."""
    return math.sin(x)


def _first_tier() -> str:
    """Returns the tier that the settings put first if it is a full GPU tier, and otherwise the CPU's."""
    with td.trace() as report:
        _probe(0.0)
    return report.tier if report.tier and BACKENDS[report.tier].has_workgroups else HOST.name


_DRAW = Recipe(lambda work, out, draws: draw(draws, out))


class DeviceBase:
    __slots__ = ("__weakref__", "_draws", "_tier", "last_report")

    def __init__(self, tier: str = "auto") -> None:
        if tier not in ("auto", *PREFERENCES):
            names = ", ".join(f'"{each}"' for each in PREFERENCES)
            raise ValueError(f'a device\'s tier is "auto" or one of {names}, not {tier!r}')
        self._tier = _first_tier() if tier == "auto" else tier
        self.last_report: Any = None
        """The `td.Report` of the last read of one of the device's tensors, or None before the first."""
        self._draws = stored(td.resident(_first_draw()), (2,))
        Seeds.devices.add(self)

    @property
    def tier(self) -> str:
        """The name of the tier that computes the device's tensors."""
        return self._tier

    def __repr__(self) -> str:
        return f"Device({self._tier!r})"

    def __treadle_watch__(self) -> tuple[()]:
        return ()

    def _next_key(self) -> tuple[NodeView, ...]:
        """Gives a seed and a stream. The device counts the draws, so that each replay has another one."""
        key = deferred((2,), I32, _DRAW, self._draws)
        return tuple(key.seen_as(dense((), at)) for at in range(2))

    def _normal(self, shape: Shape) -> NodeView:
        seed, stream = self._next_key()
        # The numbers must not depend on the order in which tensors are read.
        evaluate(self._tier, [seed.node])
        return apply(
            lambda seed, index, stream: td.random_normal(seed, index, stream),
            seed,
            dense(shape),
            stream,
            name="randn",
        )

    def _survivors(self, shape: Shape, share: float) -> NodeView:
        """Makes dropout's mask."""
        seed, stream = self._next_key()
        return apply(
            lambda seed, index, stream, share: td.random(seed, index, stream) >= share,
            *(seed, dense(shape), stream, share),
            dtype=BOOL,
            name="dropout_mask",
        )
