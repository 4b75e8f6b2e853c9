"""A tensor's state: its value, device and gradient, and how those are read and changed."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Awaitable, Callable
from typing import Any, ClassVar, Self

import numpy as np

import treadle as td
from treadle.nn import gradients, indexing, rules
from treadle.nn.elementwise import converted, full, whole
from treadle.nn.gradients import Edge, Leaf, Origin, Outcome
from treadle.nn.graph import F32, DType, Value, evaluate, overwrite, stored
from treadle.nn.hosting import value_of
from treadle.nn.layouts import Shape
from treadle.nn.places import Place


class Variable:
    """`Tensor` adds the operations. A tensor with no device, such as a new module's, goes with any."""

    __array_ufunc__ = None
    _tensor: ClassVar[Any]
    _device_class: ClassVar[Any]

    def __init__(self, value: Value, device: Place | None, origin: Origin | None = None) -> None:
        if not isinstance(value, Value):
            raise TypeError("a tensor is made by device.tensor(values), where device = nn.Device()")
        self._value = value
        self._device = device
        self._origin = origin
        self._is_state = False
        """Whether `+=` changes it in place, as it does a parameter or a gradient."""
        self._dense: tuple[int, Value] | None = None
        """A view's elements in order, with the version of its node that they come from."""

    @property
    def shape(self) -> Shape:
        return self._value.shape

    @property
    def dtype(self) -> DType:
        return self._value.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def device(self) -> Any:
        return self._device or _default_device(self._device_class)

    def __repr__(self) -> str:
        """It computes nothing."""
        needs = ", requires_grad=True" * self.requires_grad
        return f"Tensor(shape={self.shape}, dtype={self.dtype}, device={self._device}{needs})"

    def _evaluated(self) -> Value:
        value = self._value
        if not value.is_whole:
            if not self._dense or self._dense[0] != value.node.version or value.node.is_captured:
                self._dense = value.node.version, whole(value)
            value = self._dense[1]
        if value.node.storage is None:
            evaluate(self.device.tier, [value.node])
        return value

    def _reported(self, read: Callable[[td.Resident], Any]) -> Any:
        device = self.device
        with td.trace() as device.last_report:
            return read(self._evaluated().storage)

    def data(self) -> Any:
        """Computes what is pending, waits, and gives a fresh NumPy array."""
        return self._reported(td.Resident.read).reshape(self.shape)

    def data_async(self) -> Awaitable[Any]:
        """As `data`, to be awaited. The work is queued now."""
        reading = self._reported(td.Resident.read_async)

        async def shaped() -> Any:
            return (await reading).reshape(self.shape)

        return shaped()

    def resident(self) -> td.Resident:
        """Queues what is pending, and gives the tensor's own storage. With no axes, it has the shape (1,)."""
        storage: td.Resident = self._reported(lambda storage: storage.reshape(self.shape))
        return storage

    def item(self) -> Any:
        if self._value.size != 1:
            raise ValueError(f"a tensor of shape {self.shape} is not one number; use data(), or reduce it")
        return self.data().item()

    def tolist(self) -> Any:
        return self.data().tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if copy is False:
            raise ValueError("a tensor cannot be seen from NumPy without a copy; leave `copy=False` out")
        return np.asarray(self.data(), dtype)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def _derived(self, value: Value, origin: Origin | None = None) -> Any:
        return self._tensor(value, self._device, origin)

    def _call(self, rule: Callable[..., Outcome], *operands: Any, **options: Any) -> Any:
        """Applies a rule to the values of the tensors among its operands, and notes how to go back."""
        tensors = [each for each in operands if isinstance(each, Variable)]
        device = common_device(tensors)
        value, pullbacks = rule(
            *[each._value if isinstance(each, Variable) else each for each in operands], **options
        )
        edges = [
            Edge(each._origin, pullback)
            for each, pullback in zip(operands, pullbacks, strict=False)
            if isinstance(each, Variable) and each._origin and pullback
        ]
        if not (edges and value.dtype == F32 and gradients.is_enabled.get()):
            return self._tensor(value, device)
        is_free = rule in rules.NEED_ONLY_SHAPES or (rule is indexing.subscript and len(tensors) == 1)
        nodes = [] if is_free else [each._value.node for each in tensors]
        return self._tensor(value, device, Origin(value.shape, edges, nodes))

    def _lifted(self, other: Any) -> Any:
        """As a tensor."""
        return other if isinstance(other, Variable) else self._derived(value_of(other))

    def _operand(self, other: Any) -> Any:
        """As a tensor or a Python number."""
        if isinstance(other, (bool, np.bool_)):
            return bool(other)
        if isinstance(other, numbers.Real):
            return int(other) if isinstance(other, numbers.Integral) else float(other)
        return self._lifted(other)

    @property
    def requires_grad(self) -> bool:
        return self._origin is not None

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted and self.dtype != F32:
            raise TypeError(f"only a tensor of floats can require a gradient, not one of {self.dtype}")
        if wanted and not self._origin:
            self._value, self._origin, self._is_state = whole(self._value), Leaf(self.shape), True
        elif not wanted:
            if not self.is_leaf:
                raise RuntimeError("only a leaf can stop requiring a gradient; use detach()")
            self._origin = None

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    @property
    def is_leaf(self) -> bool:
        return self._origin is None or isinstance(self._origin, Leaf)

    @property
    def grad(self) -> Any:
        """What `backward()` has added up for a leaf, or None."""
        if not isinstance(self._origin, Leaf) or not self._origin.gradient:
            return None
        gradient = self._derived(self._origin.gradient)
        gradient._is_state = True
        return gradient

    @grad.setter
    def grad(self, gradient: Any) -> None:
        if not isinstance(self._origin, Leaf):
            if gradient is not None:
                raise RuntimeError("only a leaf that requires a gradient can be given one")
        elif gradient is None:
            self._origin.replace(self.device.tier, None)
        else:
            self._origin.replace(self.device.tier, self._matching(gradient, "a gradient"))

    def _matching(self, other: Any, what: str) -> Value:
        other = self._lifted(other)
        common_device([self, other])
        if other.shape != self.shape:
            raise ValueError(f"{what} of shape {other.shape} does not fit a tensor of shape {self.shape}")
        return converted(other._value, self.dtype)

    def backward(self, gradient: Any = None, retain_graph: bool = False) -> None:
        """Adds this tensor's gradient to the `grad` of each leaf that it was computed from."""
        if not self._origin:
            raise RuntimeError(
                "this tensor depends on none with requires_grad=True, or was computed under no_grad() or "
                "returned by a program, so there is nothing to differentiate"
            )
        if gradient is None and self._value.size != 1:
            raise ValueError(f"backward() of the shape {self.shape} needs a gradient; pass one, or use sum()")
        seed = full(self.shape, 1.0) if gradient is None else self._matching(gradient, "a gradient")
        gradients.backpropagate(self.device.tier, self._origin, seed, retain=retain_graph)

    def detach(self) -> Any:
        """The same storage, with no gradient."""
        detached = self._derived(self._value)
        detached._is_state = self._is_state
        return detached

    def copy_(self, source: Any) -> Self:
        """Overwrites it now. What was computed from it earlier keeps the old contents."""
        if self._origin and (gradients.is_enabled.get() or not self.is_leaf):
            raise RuntimeError(
                "a tensor that requires a gradient is changed in place only as a leaf, under no_grad()"
            )
        if not self._value.is_whole:
            raise RuntimeError(
                "a slice or transpose cannot be changed in place; use where() on the whole tensor"
            )
        source = self._lifted(source)
        device = common_device([self, source]) or self.device
        new, _ = rules.expand(converted(source._value, self.dtype), self.shape)
        overwrite(device.tier, [(self._value, whole(new))])
        return self

    def zero_(self) -> Self:
        return self.copy_(self._derived(full(self.shape, 0)))

    def fill_(self, value: Any) -> Self:
        return self.copy_(value)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle has the contents, and no graph."""
        return _restored, (type(self), self.data(), self._device, isinstance(self._origin, Leaf))

    def __treadle_watch__(self) -> tuple[Any, ...]:
        """A program asks before it records or replays, which is the last moment to need the old contents."""
        node, leaf = self._value.node, self._origin
        node.is_captured = True
        if node.storage is None or node.readers:
            evaluate(self.device.tier, (), [node])
        if isinstance(leaf, Leaf):
            if not leaf.home or leaf.home.node.readers:
                leaf.settle(self.device.tier)
            return node.storage, leaf.home and leaf.home.storage
        return (node.storage,)

    def __treadle_parts__(self) -> tuple[Any, ...]:
        if self._is_state and self._origin:
            # Its gradient belongs to this very object, so the program must capture it.
            return (self._anchor,)
        return self._evaluated().storage, self._device, *self.shape

    def __treadle_shape__(self) -> Shape | None:
        return _Parcel(self.__treadle_parts__()).__treadle_shape__()

    @functools.cached_property
    def _anchor(self) -> TrainableTensor:
        return TrainableTensor(self)

    def __treadle_rebuild__(self, parts: tuple[Any, ...]) -> Any:
        return _Parcel(parts).__treadle_rebuild__(parts)


class TrainableTensor:
    """Stands for the tensor among a program's arguments, and so errors show its name."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Variable) -> None:
        self.tensor = tensor

    def __treadle_watch__(self) -> tuple[Variable]:
        return (self.tensor,)


class _Parcel:
    """A tensor's parts, while a program has put something else in the place of its storage."""

    def __init__(self, parts: tuple[Any, ...]) -> None:
        self._parts = parts

    def __treadle_parts__(self) -> tuple[Any, ...]:
        return self._parts

    def __treadle_shape__(self) -> Shape | None:
        """Of the array that stands for the tensor in a saved plan. None for one that is captured."""
        return None if isinstance(self._parts[0], TrainableTensor) else self._parts[2:] or (1,)

    def __treadle_rebuild__(self, parts: tuple[Any, ...]) -> Any:
        if isinstance(parts[0], td.Resident):
            return Variable._tensor(stored(parts[0], parts[2:]), parts[1])
        return _Parcel(parts)


@functools.cache
def _default_device(device_class: Any) -> Any:
    return device_class()


def _restored(kind: type[Variable], array: Any, device: Place | None, requires_grad: bool) -> Variable:
    made = object.__new__(kind)
    Variable.__init__(made, value_of(array), device)
    return made.requires_grad_(requires_grad)


def common_device(tensors: list[Variable]) -> Place | None:
    """A parameter that has no device yet takes the one that it first meets."""
    devices = list(dict.fromkeys(each._device for each in tensors if each._device))
    if len(devices) > 1:
        raise ValueError(
            f"these tensors belong to different devices, {devices[0]} and {devices[1]}; each nn.Device() is "
            "one of its own, even on the same tier, so move one with .to(device)"
        )
    for each in tensors:
        if each._is_state and devices:
            each._device = devices[0]
    return devices[0] if devices else None
