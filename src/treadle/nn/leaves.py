"""The leaves of the backward graph, where gradients accumulate, and whether each has a gradient now."""

from __future__ import annotations

import contextvars
from collections.abc import Mapping, Sequence
from typing import Any

import treadle as td
from treadle.nn.autograd import GradFn, is_enabled
from treadle.nn.elementwise import copied, whole
from treadle.nn.graph import I32, Evaluation, NodeView, Recipe, copy, lasting, lasting_copy, stored, zeros
from treadle.nn.hazards import change, latest, overwrite, protected
from treadle.nn.layouts import Shape


class Leaf(GradFn):
    """The gradient of one tensor.

    A replay runs no Python. So once a program has captured the leaf, its gradient stays in one array, which
    holds zeros while there is none, and a flag on the device says whether there is one.
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.is_wanted = False
        """Whether its tensor requires a gradient now. One that stops keeps the gradient that it has."""
        self.flag: td.Resident | None = None
        self._value: NodeView | None = None
        self._is_present: bool | None = False
        """Whether there is a gradient, or None if only the flag on the device knows."""
        self._is_recorded = False
        """Whether `_is_present` describes a point in a recording, rather than the calls that were queued."""
        self._is_shown = False
        """Whether `grad` has handed out a tensor that may share `_value`."""
        self._is_borrowed = False
        """Whether `_value` is that of a tensor that was assigned to `grad`."""
        self._has_had_one = False
        self._was_missed = False
        """Whether a recording assumes that the leaf has never had a gradient."""
        self._last_known: bool | None = None
        """Whether there was a gradient when the host last knew, outside a recording."""
        self._replayed: set[bool] = set()
        """What recordings have set the flag to, and so what a replay may have done since then."""
        self._last_noted: bool | None = None
        """What the present recording has last set the flag to, if anything."""
        self._is_asked = False
        """Whether the Python of some recording has asked if there was a gradient when its program began."""
        self._answer: bool | None = None
        """If one has asked, the answer for the program that is about to run. Another answer records anew."""

    @property
    def is_present(self) -> bool | None:
        """Whether there is a gradient, or None if only `flag` says. It does not wait."""
        if self._is_recorded and not td.is_recording():
            self._is_present, self._is_recorded = None, False
        return self._is_present

    @property
    def value(self) -> NodeView:
        """The gradient, which must not be known to be absent."""
        assert self._value
        self._value = latest(self._value)
        return self._value

    def may_be_present(self) -> bool:
        """Whether there may be a gradient. If only the device knows, it is left for the device to decide."""
        if self.is_present is None and not self._has_had_one:
            self._was_missed |= td.is_recording()
            return False
        return self.is_present is not False

    def shown(self) -> NodeView | None:
        """Gives the gradient for `tensor.grad`, or None. After a replay this waits for the flag."""
        if not self.may_be_present():
            return None
        if self.is_present is None:
            self._is_recorded = td.is_recording()
            self._is_present = self._assumed() if self._is_recorded else self._queued()
        if not self._is_present:
            return None
        self._is_shown = True
        return self.value

    def _queued(self) -> bool:
        """Gives the flag as the queued calls leave it, and waits only if a replay may have changed it."""
        if self._last_known is None or (not self._last_known) in self._replayed:
            assert self.flag is not None
            # Nothing is being recorded in an empty context, so reading is allowed there.
            self._last_known = bool(contextvars.Context().run(self.flag.read)[0])
        return self._last_known

    def _assumed(self) -> bool:
        """Decides, while recording, whether `grad` is None, and records a check of that for each replay."""
        self._is_asked |= self._last_noted is None
        is_present = self._queued() if self._last_noted is None else self._last_noted
        require_flag(self.flag, int(is_present))
        return is_present

    def note(self, is_present: bool) -> None:
        """Records whether there is a gradient now, on the host and in the flag."""
        self._has_had_one |= is_present
        if self.flag is not None and self.is_present is not is_present:
            self.flag.fill(int(is_present))
        self._is_present, self._is_recorded = is_present, self.flag is not None and td.is_recording()
        if self._is_recorded:
            self._replayed.add(is_present)
            self._last_noted = is_present
        else:
            self._last_known = is_present

    def clear(self, tier: str) -> None:
        if self.flag is None:
            self._value, self._is_borrowed = None, False
        else:
            self._unshare(tier)
            self.value.storage.fill(0.0)
        self.note(False)

    def zero(self, tier: str) -> None:
        """Overwrites the gradient with zeros, if there is one."""
        if self.may_be_present():
            overwrite(tier, self.value, zeros(self.shape))

    def assign(self, tier: str, gradient: NodeView) -> None:
        """Sets the gradient. As in PyTorch it shares the given storage, unless a program captured it."""
        is_same = self._value and gradient.node is self.value.node and gradient.is_whole
        if self.flag is None and not is_same:
            self._value, self._is_borrowed = whole(gradient), True
        elif not is_same:
            gradient = copied(gradient)
            self._unshare(tier)
            overwrite(tier, self.value, gradient)
        self.note(True)

    def _unshare(self, tier: str) -> None:
        """Gives a copy to the tensors that show the gradient, since in PyTorch they outlive `grad = None`."""
        if not self._is_shown:
            return
        node = protected(tier, self.value).node
        assert node.storage is not None
        self._value, self._is_shown = stored(node.storage, self.shape), False
        self._value.node.lent_on, node.lent_on = node.lent_on, None
        if node.handle():
            node.storage = lasting_copy(node.storage)

    def watched(self, tensor: Any) -> tuple[Any, ...]:
        """Gives what a recording assumes about the leaf. The tensor supplies the tier for any work.

        A program asks before it records or replays, and at each end of a device loop or branch. Past those
        points the host does not know whether there is a gradient.
        """
        if self.flag is None:
            self._settle(tensor.device.tier)
        if (self._is_shown or self._is_asked or self._last_noted is not None) and not td.is_recording():
            self._unshare(tensor.device.tier)
            self._last_noted = None
            if self._is_asked:
                self._answer = self._queued() if self.is_present is None else self.is_present
        self._is_present, self._is_recorded = None, False
        return self.is_wanted and is_enabled.get(), self._was_missed and self._has_had_one, self._answer

    def _settle(self, tier: str) -> None:
        if not self._value:
            self._value = stored(td.zeros(self.shape), self.shape)
        else:
            self._value = protected(tier, copied(self.value) if self._is_borrowed else self.value)
        with lasting():
            self.flag = td.full(1, int(bool(self._is_present)), I32)


@td.kernel
def require_flag(flag: td.Array[td.i32], expected: td.i32) -> None:
    if flag[0] != expected:
        raise RuntimeError(
            "this program uses a tensor's `grad` where only the device knows whether it is None, which its "
            "Python cannot follow. Start from a `grad` of zeros and clear it with zero_(), so that it is "
            "never None, or leave the update to an optimiser of nn.optim"
        )


@td.kernel
def accumulate(gradient: td.Array[td.f32], total: td.Array[td.f32]) -> None:
    for i in range(len(total)):
        total[i] += gradient[i]


def _add_up(work: Evaluation, are_first: Sequence[bool], *arrays: td.Resident) -> None:
    for is_first, total, part in zip(are_first, arrays, arrays[len(are_first) :], strict=False):
        (copy if is_first else accumulate)(part, total)


def deliver(tier: str, gradients: Mapping[GradFn, NodeView]) -> None:
    """Adds each gradient to that of its leaf: in place, as PyTorch does, if the leaf has one already."""
    arriving: dict[Leaf, tuple[NodeView, NodeView]] = {}
    wanted = {leaf: each for leaf, each in gradients.items() if isinstance(leaf, Leaf) and leaf.is_wanted}
    held = {leaf.value.node for leaf in wanted if leaf.is_present is not False}
    for leaf, gradient in wanted.items():
        if not leaf._value:
            # A first gradient need not be computed yet.
            leaf._value, leaf._is_shown = copied(gradient), False
            leaf.note(True)
        else:
            # A gradient may be one that is about to change, as in `y.backward(x.grad)`.
            is_usable = gradient.is_whole and gradient.node not in held
            arriving[leaf] = leaf.value, gradient if is_usable else copied(gradient)
    if not arriving:
        return
    totals, parts = zip(*arriving.values(), strict=True)
    change(tier, Recipe(_add_up, (tuple([leaf._is_present is False for leaf in arriving]),)), totals, parts)
    for leaf in arriving:
        leaf.note(True)
