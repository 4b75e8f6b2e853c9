"""A tensor's state: its value, device and gradient, and how those are read and changed."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Awaitable, Callable
from typing import Any, ClassVar, Self

import numpy as np

import treadle as td
from treadle.nn import gradients, indexing, rules, sharing
from treadle.nn.elementwise import converted, copied, full, whole
from treadle.nn.gradients import Cut, Edge, Origin, Outcome
from treadle.nn.graph import F32, DType, Value, evaluate, stored
from treadle.nn.hosting import value_of
from treadle.nn.layouts import Shape
from treadle.nn.leaves import Leaf, deliver
from treadle.nn.passing import Header, Parcel, Role, TrainableTensor
from treadle.nn.places import Place


class _DataAttribute:
    """`x.data()` reads a tensor, and `x.data` is also PyTorch's attribute: a tensor that can be assigned."""

    def __get__(self, tensor: Variable | None, owner: Any = None) -> Any:
        if tensor is None:
            return Variable._read
        alias = tensor._data_class(tensor._value, tensor._device)
        alias._is_state, alias._reader = True, tensor._read
        return alias

    def __set__(self, tensor: Variable, source: Any) -> None:
        tensor._set_data(source)


class Variable:
    """`Tensor` adds the operations. A tensor with no device, such as a new module's, goes with any."""

    __array_ufunc__ = None
    _tensor: ClassVar[Any]
    _data_class: ClassVar[Any]
    _device_class: ClassVar[Any]

    _is_state = False
    """Whether `+=` changes it in place, as it does a parameter or a gradient."""
    _dense: tuple[int, Value] | None = None
    """A view's elements in order, with the version of its node that they come from."""
    _window: td.Resident | None = None
    """What `resident()` last gave for a view. Writes to it count for as long as anyone holds it."""
    _leaf: Leaf | None = None
    """Its gradient, once it has had one or has required one."""
    _gradient_of: Leaf | None = None
    _header: Header | None = None
    """What it was made from, if it stands for another tensor in a recording."""
    _was_lent = False
    """Whether its storage was lent when a program last looked, before recording or replaying."""

    def __init__(self, value: Value, device: Place | None, origin: Origin | None = None) -> None:
        if not isinstance(value, Value):
            raise TypeError("a tensor is made by device.tensor(values), where device = nn.Device()")
        self._held = value
        self._device = device
        self._origin = origin

    @property
    def _value(self) -> Value:
        self._held = value = sharing.latest(self._held)
        return value

    @property
    def shape(self) -> Shape:
        return self._held.shape

    @property
    def dtype(self) -> DType:
        return self._held.dtype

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
            node = value.node
            if not self._dense or self._dense[0] != node.version or node.is_captured or node.lent_on:
                self._dense = node.version, whole(value)
            value = self._dense[1]
        if value.node.storage is None:
            evaluate(self.device.tier, [value.node])
        return value

    def _reported(self, read: Callable[[td.Resident], Any]) -> Any:
        device = self.device
        with td.trace() as device.last_report:
            return read(self._evaluated().storage)

    def _read(self) -> Any:
        """Computes what is pending, waits, and gives a fresh NumPy array."""
        return self._reported(td.Resident.read).reshape(self.shape)

    data = _DataAttribute()

    def _set_data(self, source: Any) -> None:
        """As in PyTorch it shares the storage of the source, and earlier aliases keep the old contents."""
        source = self._lifted(source)
        if source.dtype != self.dtype:
            raise TypeError(
                f"`data` of {source.dtype} does not fit a tensor of {self.dtype}; convert it first"
            )
        value = self._matching(source, "`data`")
        if value.node is self._value.node and value.layout == self._held.layout:
            return
        self._held, self._dense, self._window = whole(value), None, None
        if self._gradient_of:
            self._gradient_of.assign(self.device.tier, self._held)

    def data_async(self) -> Awaitable[Any]:
        """As `data`, to be awaited. The work is queued now."""
        reading = self._reported(td.Resident.read_async)

        async def shaped() -> Any:
            return (await reading).reshape(self.shape)

        return shaped()

    def resident(self) -> td.Resident:
        """Queues what is pending, and gives the tensor's own storage. With no axes, it has the shape (1,)."""
        device = self.device
        with td.trace() as device.last_report:
            lent = sharing.lend(device.tier, self._value)
        self._window = None if self._held.is_whole else lent
        return lent

    def item(self) -> Any:
        if self._held.size != 1:
            raise ValueError(f"a tensor of shape {self.shape} is not one number; use data(), or reduce it")
        return self._read().item()

    def tolist(self) -> Any:
        return self._read().tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if copy is False:
            raise ValueError("a tensor cannot be seen from NumPy without a copy; leave `copy=False` out")
        return np.asarray(self._read(), dtype)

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
        is_free = rule in rules.NEED_ONLY_SHAPES or (rule is indexing.subscript and len(tensors) == 1)
        has_graph = gradients.is_enabled.get() and any(each._origin for each in tensors)
        given = [
            each._as_input(device, has_graph and not is_free) if isinstance(each, Variable) else each
            for each in operands
        ]
        value, pullbacks = rule(*given, **options)
        if not (has_graph and value.dtype == F32):
            return self._tensor(value, device)
        edges = [
            Edge(each._origin, pullback)
            for each, pullback in zip(operands, pullbacks, strict=False)
            if isinstance(each, Variable) and each._origin and pullback
        ]
        if all(isinstance(edge.source, Cut) for edge in edges):
            return self._tensor(value, device, edges[0].source if edges else None)
        if is_free:
            return self._tensor(value, device, Origin(value.shape, edges))
        nodes = [each.node for each in given if isinstance(each, Value)]
        result = None if value.node in nodes else value.node
        return self._tensor(value, device, Origin(value.shape, edges, nodes, result))

    def _as_input(self, device: Place | None, is_saved: bool) -> Value:
        """A gradient rule reads what it saves much later, so of lent storage it gets a copy."""
        value = self._value
        if not value.node.lent_on:
            return value
        value.node.lent_on = (device or self.device).tier
        return copied(value) if is_saved else value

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
        return self._origin is not None and not isinstance(self._origin, Cut)

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted and self.dtype != F32:
            raise TypeError(f"only a tensor of floats can require a gradient, not one of {self.dtype}")
        if not self.is_leaf:
            if not wanted:
                raise RuntimeError("only a leaf can stop requiring a gradient; use detach()")
        elif wanted:
            self._held, self._origin, self._is_state = whole(self._value), self._own_leaf(), True
        elif self.requires_grad:
            self._origin = None
        if self._leaf:
            self._leaf.is_wanted = self._origin is self._leaf

    def _own_leaf(self) -> Leaf:
        if not self._leaf:
            self._leaf = Leaf(self.shape)
            self._leaf.is_wanted = False
        return self._leaf

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    @property
    def is_leaf(self) -> bool:
        return self._origin is None or isinstance(self._origin, (Leaf, Cut))

    @property
    def grad(self) -> Any:
        """What `backward()` has added up for a leaf, or None."""
        value = self._leaf and self._leaf.shown()
        if not value:
            return None
        gradient = self._derived(value)
        gradient._is_state, gradient._gradient_of = True, self._leaf
        return gradient

    @grad.setter
    def grad(self, gradient: Any) -> None:
        if gradient is None:
            if self._leaf:
                self._leaf.clear(self.device.tier)
        elif not self.is_leaf or self.dtype != F32:
            raise RuntimeError("only a leaf that holds floats can be given a gradient")
        else:
            value = self._matching(gradient, "a gradient")
            self._held = whole(self._value)
            self._own_leaf().assign(
                self.device.tier, copied(value) if value.node is self._held.node else value
            )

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
                "this tensor depends on none with requires_grad=True, or was computed under no_grad(), "
                "so there is nothing to differentiate"
            )
        if gradient is None and self._held.size != 1:
            raise ValueError(f"backward() of the shape {self.shape} needs a gradient; pass one, or use sum()")
        seed = full(self.shape, 1.0) if gradient is None else self._matching(gradient, "a gradient")
        seed = copied(seed) if seed.node.lent_on else seed
        deliver(self.device.tier, gradients.backpropagate(self._origin, seed, retain=retain_graph))

    def detach(self) -> Any:
        """The same storage, with no gradient."""
        detached = self._derived(self._value)
        detached._is_state = self._is_state
        return detached

    @property
    def _is_whole(self) -> bool:
        """A program's stand-in for a view is a copy, so a change in place would be lost."""
        is_copy = self._header and self._header.role == "view" and td.is_recording()
        return self._held.is_whole and not is_copy

    def copy_(self, source: Any) -> Self:
        """Overwrites it now. What was computed from it earlier keeps the old contents."""
        if self.requires_grad and (gradients.is_enabled.get() or not self.is_leaf):
            raise RuntimeError(
                "a tensor that requires a gradient is changed in place only as a leaf, under no_grad()"
            )
        if not self._is_whole:
            raise RuntimeError(
                "a slice or transpose cannot be changed in place; use where() on the whole tensor"
            )
        source = self._lifted(source)
        device = common_device([self, source]) or self.device
        new, _ = rules.expand(converted(source._value, self.dtype), self.shape)
        sharing.overwrite(device.tier, self._value, whole(new))
        if not self.requires_grad:
            is_cut = source._origin and self.dtype == F32 and gradients.is_enabled.get()
            self._origin = gradients.CUT_BY_COPY if is_cut else None
        return self

    def _become(self, result: Any) -> Self:
        """As `copy_` of a result that was computed from it, but the gradient passes, and it need not run."""
        if self.requires_grad and self.is_leaf and gradients.is_enabled.get():
            raise RuntimeError(
                "a leaf that requires a gradient cannot be changed in place; leave `inplace` out"
            )
        is_stored = self._value.node.storage is not None and self._is_whole
        if self._is_state or (is_stored and not self._origin):
            return self.copy_(result)
        self._held, self._dense, self._header = result._value, None, None
        self._origin = result._origin or self._origin
        return self

    def zero_(self) -> Self:
        return self.copy_(self._derived(full(self.shape, 0)))

    def fill_(self, value: Any) -> Self:
        return self.copy_(value)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle has the contents, and no graph."""
        kind = self._tensor if isinstance(self, self._data_class) else type(self)
        return _restored, (kind, self._read(), self._device, isinstance(self._origin, Leaf))

    @functools.cached_property
    def _sources(self) -> list[Leaf]:
        """The leaves that a computed tensor came from."""
        assert self._origin
        return [each for each in gradients.ancestors(self._origin) if isinstance(each, Leaf)]

    def __treadle_watch__(self) -> tuple[Any, ...]:
        """A program asks before it records or replays, which is the last moment to need the old contents."""
        if not self._held.is_settled:
            self._held = sharing.protected(self.device.tier, self._value)
        node = self._held.node
        node.is_captured = True
        if node.lent_on and not td.is_recording():
            self._was_lent = True
        if self._leaf:
            return node.storage, self._was_lent, *self._leaf.watched(self)
        leaves = () if self.is_leaf else self._sources
        watched = (each for leaf in leaves for each in leaf.watched(self))
        return node.storage, self._was_lent, *watched

    def __treadle_flush__(self) -> None:
        """At the end of a recording, what the host still holds of it must be computed by the program."""
        node = self._value.node
        if node.making or node.readers:
            evaluate(self.device.tier, (), [node])

    def __treadle_parts__(self) -> tuple[Any, ...]:
        if isinstance(self._origin, Leaf) and not (self._header and td.is_recording()):
            return self._anchor, Header.of(None, self.shape, False, False, "trainable"), *self.shape
        value = self._held
        if not (value.is_settled and value.is_whole):
            value = self._evaluated()
            # The program may write an argument. A recording's own results need no such care.
            if value.node.readers or (value.node.savers and not td.is_recording()):
                value = sharing.protected(self.device.tier, value)
        header = self._header if self._header and td.is_recording() else None
        if header is None:
            has_graph = self._origin is not None and gradients.is_enabled.get()
            role: Role = "view" if not self._held.is_whole else "state" if self._is_state else "plain"
            header = Header.of(self._device, value.shape, has_graph, bool(value.node.lent_on), role)
        return value.storage, header, *value.shape

    def __treadle_shape__(self) -> Shape | None:
        return Parcel(self._tensor, self.__treadle_parts__()).__treadle_shape__()

    @functools.cached_property
    def _anchor(self) -> TrainableTensor:
        return TrainableTensor(self)

    def __treadle_rebuild__(self, parts: tuple[Any, ...]) -> Any:
        """A loop turns the extents into Scalars even where it leaves the tensor alone."""
        if parts[1].role == "trainable" or (parts[0] is self._held.node.storage and self._held.is_whole):
            return self
        return Parcel(type(self), parts).__treadle_rebuild__(parts)

    @classmethod
    def _from_parts(cls, parts: tuple[Any, ...]) -> Any:
        storage, header = parts[:2]
        made = cls._tensor(stored(storage, header.shape), header.device)
        made._origin = gradients.CUT_BY_PROGRAM if header.has_graph else None
        if header.is_lent:
            made._held.node.lent_on = made.device.tier
        if td.is_recording():
            made._header, made._is_state = header, header.role == "state"
        return made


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
