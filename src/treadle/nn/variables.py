"""A tensor's state, and how it changes: its value, device and gradient, and which tensor it is a view of.

As in PyTorch, every name and every view of a tensor sees a change in place, and so do their backward graphs.
"""

from __future__ import annotations

import functools
import math
import numbers
import weakref
from collections.abc import Awaitable, Callable
from typing import Any, ClassVar, Self

import numpy as np

import treadle as td
from treadle.nn import autograd, hazards, indexing, rules
from treadle.nn.autograd import Cut, Edge, GradFn, Outcome
from treadle.nn.conversion import value_of
from treadle.nn.devices import DeviceBase
from treadle.nn.elementwise import apply, assembled, converted, copied, full, whole
from treadle.nn.graph import F32, DType, NodeView, evaluate
from treadle.nn.layouts import Layout, Shape
from treadle.nn.leaves import Leaf, deliver
from treadle.nn.reductions import summed_to

_FIXED = (
    "a broadcast cannot be changed in place, nor can a leaf that requires a gradient, or a view of one, "
    "except under no_grad(); change a clone(), or leave `inplace` out"
)


class _DataAttribute:
    """`x.data()` reads a tensor, and `x.data` is also PyTorch's attribute: a tensor that can be assigned."""

    def __get__(self, tensor: Variable | None, owner: Any = None) -> Any:
        if tensor is None:
            return Variable._read
        alias = tensor._alias(tensor._data_class)
        alias._is_state, alias._reader = True, tensor._read
        return alias

    def __set__(self, tensor: Variable, source: Any) -> None:
        tensor._set_data(source)


class Variable:
    """The base of `Tensor`. `Passable` adds the hooks for programs.

    A tensor with no device, such as a new module's, goes with any.
    """

    __array_ufunc__ = None
    _tensor: ClassVar[Any]
    _data_class: ClassVar[Any]
    _device_class: ClassVar[Any]

    _is_state = False
    """Whether it is a parameter or a gradient, for which `+=` is `copy_` and records no gradient."""
    _base: Any = None
    """The tensor that it is a view of. That one is all of its node, in order, and is no view itself."""
    _views: set[weakref.ref[Any]] | None = None
    """The tensors whose `_base` it is."""
    _may_be_strided = False
    """Whether it is a result, such as a convolution's, that may not be in order though it is no view."""
    _dense: tuple[tuple[int, int], NodeView] | None = None
    """A dense copy of a view, with the serial and the version of the node that it was made from."""
    _mirror: td.Resident | None = None
    """What `resident()` last gave for a view. Writes to it count for as long as anyone holds it."""
    _leaf: Leaf | None = None
    """Its gradient, once it has had one or has required one."""
    _gradient_of: Leaf | None = None

    def __init__(self, value: NodeView, device: DeviceBase | None, grad_fn: GradFn | None = None) -> None:
        if not isinstance(value, NodeView):
            raise TypeError("a tensor is made by device.tensor(values), where device = nn.Device()")
        self._held, self._device, self._grad_fn = value, device, grad_fn

    @property
    def _value(self) -> NodeView:
        value = self._held
        if value.newest[0] is not value.handle or value.node.mirrors:
            self._held = value = hazards.latest(value)
        return value

    def _put_in_order(self) -> None:
        """Makes a strided result dense before it is shared, as in PyTorch, where `view()` is no copy."""
        if self._may_be_strided:
            self._held, self._may_be_strided = whole(self._value), False

    def _attach(self, viewed: Variable) -> None:
        """Makes it a view of the other tensor, so that it can follow when the graph of that one changes."""
        self._base = base = viewed if viewed._base is None else viewed._base
        if base._views is None:
            base._views = set()
        base._views.add(weakref.ref(self, base._views.discard))

    def _live_views(self) -> list[Any]:
        views = (each() for each in list(self._views or ()))
        return [view for view in views if view is not None and view._base is self]

    def _alias(self, kind: Any) -> Any:
        """Makes a tensor of the given class that has the same storage, and no backward graph."""
        autograd.refuse_in_gradient("a tensor's detach() or data")
        self._put_in_order()
        alias = kind(self._value, self._device)
        if self._base is not None:
            alias._attach(self._base.detach())
        return alias

    @property
    def shape(self) -> Shape:
        """The length of each axis, as a tuple."""
        return self._held.shape

    @property
    def dtype(self) -> DType:
        """The NumPy dtype of the elements: `f32`, `i32` or `bool`."""
        return self._held.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def device(self) -> Any:
        """The `nn.Device` that computes the tensor. For a tensor that has none yet, it is a default one."""
        return self._device or default_device(self._device_class)

    def __repr__(self) -> str:
        """Describes the tensor without computing it."""
        needs = ", requires_grad=True" * self.requires_grad
        return f"Tensor(shape={self.shape}, dtype={self.dtype}, device={self._device}{needs})"

    def _evaluated(self) -> NodeView:
        value = self._value
        if not value.is_whole:
            node = value.node
            key = node.serial, node.version
            if not self._dense or self._dense[0] != key or node.is_captured or node.lent_on:
                self._dense = key, whole(value)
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
    """`x.data()` computes what is pending, waits, and gives the contents as a new NumPy array.

    Without the call, `x.data` is what it is in PyTorch: an alias of the tensor that has no gradient. It can
    be assigned a tensor of the same shape and dtype.
    """

    def _set_data(self, source: Any) -> None:
        """As in PyTorch it shares the storage of the source, and earlier aliases keep the old contents."""
        source = self._lifted(source)
        if source.dtype != self.dtype:
            raise TypeError(
                f"`data` of {source.dtype} does not fit a tensor of {self.dtype}; convert it first"
            )
        source._put_in_order()
        value = self._matching(source, "`data`")
        if value.node is self._value.node and value.layout == self._held.layout:
            return
        old = self._derived(self._value, self._grad_fn)
        for view in self._live_views():
            view._attach(old)
        self._held, self._base, self._dense, self._mirror = whole(value), None, None, None
        if self._gradient_of:
            self._gradient_of.assign(self.device.tier, self._held)

    def data_async(self) -> Awaitable[Any]:
        """Queues the work of `data()` now, and gives an awaitable for the NumPy array."""
        reading = self._reported(td.Resident.read_async)

        async def shaped() -> Any:
            return (await reading).reshape(self.shape)

        return shaped()

    def resident(self) -> td.Resident:
        """Queues what is pending, and gives the tensor's own storage as a `td.Resident` for your kernels.

        It does not wait. For a tensor with no axes, the Resident has the shape `(1,)`.
        """
        device = self.device
        self._put_in_order()
        with td.trace() as device.last_report:
            lent = hazards.lend(device.tier, self._value)
        self._mirror = None if self._held.is_whole else lent
        return lent

    def item(self) -> Any:
        """Waits, and gives the only element as a Python number. Any other size is a `ValueError`."""
        if self._held.size != 1:
            raise ValueError(f"a tensor of shape {self.shape} is not one number; use data(), or reduce it")
        return self._read().item()

    def numpy(self) -> Any:
        """Waits, and gives the contents as a new NumPy array, as `data()` does."""
        return self._read()

    def tolist(self) -> Any:
        """Waits, and gives the contents as nested lists of Python numbers."""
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

    def _derived(self, value: NodeView, grad_fn: GradFn | None = None) -> Any:
        return self._tensor(value, self._device, grad_fn)

    def _call(self, rule: Callable[..., Outcome], *operands: Any, **options: Any) -> Any:
        """Applies a rule to the values of the tensors among its operands, and extends the backward graph."""
        tensors = [each for each in operands if isinstance(each, Variable)]
        device = common_device(tensors)
        is_view = rule in rules.VIEWS or (rule is indexing.subscript and len(tensors) == 1)
        is_free = is_view or rule in rules.NEED_ONLY_SHAPES
        if is_view and self._may_be_strided:
            self._put_in_order()
        has_graph = autograd.is_enabled.get() and any(each._grad_fn for each in tensors)
        if has_graph and autograd.is_in_operation.get():
            raise RuntimeError(
                "the function of nn.op captures a tensor that requires a gradient, and would give it none; "
                "pass that tensor as an argument, or use it outside the operation"
            )
        given = [
            each._as_input(device, has_graph and not is_free) if isinstance(each, Variable) else each
            for each in operands
        ]
        value, pullbacks = rule(*given, **options)
        made = self._tensor(value, device)
        if not is_view:
            made._may_be_strided = rule is indexing.subscript
        elif value.node is self._held.node:
            made._attach(self)
        if has_graph and value.dtype == F32:
            edges = [
                (each._grad_fn, pullback)
                for each, pullback in zip(operands, pullbacks, strict=False)
                if isinstance(each, Variable) and each._grad_fn and pullback
            ]
            nodes = [] if is_free else [each.node for each in given if isinstance(each, NodeView)]
            result = None if is_free or value.node in nodes else value.node
            made._grad_fn = autograd.linked(value.shape, edges, nodes, result)
        return made

    def _as_input(self, device: DeviceBase | None, is_saved: bool) -> NodeView:
        """Gives the value for a rule. If the rule saves it for a backward pass, lent storage is copied."""
        value = self._value
        if not value.node.lent_on:
            return value
        value.node.lent_on = (device or self.device).tier
        return copied(value) if is_saved else value

    def _lifted(self, other: Any) -> Any:
        """Makes a tensor of an operand, unless it is one."""
        return other if isinstance(other, Variable) else self._derived(value_of(other))

    def _operand(self, other: Any) -> Any:
        """Makes a tensor or a Python number of an operand."""
        if isinstance(other, (bool, np.bool_)):
            return bool(other)
        if isinstance(other, numbers.Real):
            return int(other) if isinstance(other, numbers.Integral) else float(other)
        return self._lifted(other)

    @property
    def requires_grad(self) -> bool:
        """Whether `backward()` passes gradients to this tensor. It can be set on a leaf of floats."""
        return self._grad_fn is not None and not isinstance(self._grad_fn, Cut)

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted and self.dtype != F32:
            raise TypeError(f"only a tensor of floats can require a gradient, not one of {self.dtype}")
        if not self.is_leaf:
            if not wanted:
                raise RuntimeError("only a leaf can stop requiring a gradient; use detach()")
        elif wanted:
            self._grad_fn = self._leaf = self._leaf or Leaf(self.shape)
            self._held, self._base, self._is_state = whole(self._value), None, True
        elif self.requires_grad:
            self._grad_fn = None
        if self._leaf:
            self._leaf.is_wanted = self._grad_fn is self._leaf

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Sets `requires_grad`, and gives the tensor itself."""
        self.requires_grad = requires_grad
        return self

    @property
    def is_leaf(self) -> bool:
        """Whether the tensor is a start of the backward graph, and no result of an operation in it."""
        return self._grad_fn is None or isinstance(self._grad_fn, (Leaf, Cut))

    @property
    def grad(self) -> Any:
        """The gradient that `backward()` has added up for a leaf, or None. Assign None to clear it."""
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
            if not self._held.is_whole:
                self._held, self._base = whole(self._value), None
            self._leaf = self._leaf or Leaf(self.shape)
            self._leaf.assign(self.device.tier, copied(value) if value.node is self._value.node else value)

    def _matching(self, other: Any, what: str) -> NodeView:
        other = self._lifted(other)
        common_device([self, other])
        if other.shape != self.shape:
            raise ValueError(f"{what} of shape {other.shape} does not fit a tensor of shape {self.shape}")
        return converted(other._value, self.dtype)

    def backward(self, gradient: Any = None, retain_graph: bool = False) -> None:
        """Adds the gradient of this tensor to the `grad` of each leaf that it was computed from.

        A tensor of several elements needs `gradient`: the loss's gradient with respect to this tensor. The
        backward graph is released afterwards, unless `retain_graph` is true.
        """
        if not self._grad_fn:
            raise RuntimeError(
                "this tensor depends on none with requires_grad=True, or was computed under no_grad(), "
                "so there is nothing to differentiate"
            )
        if gradient is None and self._held.size != 1:
            raise ValueError(f"backward() of the shape {self.shape} needs a gradient; pass one, or use sum()")
        seed = full(self.shape, 1.0) if gradient is None else self._matching(gradient, "a gradient")
        seed = copied(seed) if seed.node.lent_on else seed
        deliver(self.device.tier, autograd.backpropagate(self._grad_fn, seed, retain=retain_graph))

    def detach(self) -> Any:
        """Gives a tensor that shares this one's storage, and requires no gradient."""
        detached = self._alias(self._tensor)
        detached._is_state = self._is_state
        return detached

    def copy_(self, source: Any) -> Self:
        """Overwrites the tensor with `source`, which is broadcast, and gives the tensor itself.

        What was computed from the tensor earlier keeps the old contents. No gradient is recorded, so a tensor
        that requires one can be overwritten only as a leaf, under `nn.no_grad()`.
        """
        if self.requires_grad and (autograd.is_enabled.get() or not self.is_leaf):
            raise RuntimeError(
                "a tensor that requires a gradient is changed in place only as a leaf, under no_grad()"
            )
        if self._is_fixed:
            raise RuntimeError(_FIXED)
        source = self._lifted(source)
        device = common_device([self, source]) or self.device
        new, _ = rules.expand(converted(source._value, self.dtype), self.shape)
        hazards.overwrite(device.tier, self._value, new)
        if source._grad_fn and self.dtype == F32 and autograd.is_enabled.get():
            self._rebase(autograd.CUT_BY_COPY)
        elif isinstance(self._grad_fn, Cut) and self._base is None:
            self._rebase(None)
        return self

    def zero_(self) -> Self:
        """Sets every element to zero in place, as `copy_` would, and gives the tensor itself."""
        return self.copy_(self._derived(full(self.shape, 0)))

    def fill_(self, value: Any) -> Self:
        """Sets every element to `value` in place, as `copy_` would, and gives the tensor itself."""
        return self.copy_(value)

    @property
    def _is_fixed(self) -> bool:
        """Whether PyTorch refuses any change in place: it is a broadcast, or a leaf or a view of one."""
        base = self if self._base is None else self._base
        return (isinstance(base._grad_fn, Leaf) and autograd.is_enabled.get()) or self._held.layout.repeats

    def _augmented(self, result: Any) -> Any:
        """Stores the result of `+=` or its like. Where PyTorch would refuse, only the name is rebound."""
        if self._is_state:
            if result.dtype == F32 != self.dtype:
                raise RuntimeError(f"a tensor of {self.dtype} would lose the fraction; write x = x + y")
            return self.copy_(result)
        if self._is_fixed or (result.shape, result.dtype) != (self.shape, self.dtype):
            return result
        return self._become(result)

    def _become(self, result: Any) -> Self:
        """Stores a result computed from this tensor. Unlike `copy_`, it is lazy and keeps gradients."""
        if self._is_fixed:
            raise RuntimeError(_FIXED)
        if self._is_state:
            return self.copy_(result)
        self._put_in_order()
        self._device = result._device
        hazards.replace(self.device.tier, self._value, result._value)
        if result._grad_fn:
            self._rebase(result._grad_fn)
        return self

    def _rebase(self, grad_fn: GradFn | None) -> None:
        """Gives it the graph of its new contents, and passes that on to its base and to the other views."""
        base = self if self._base is None else self._base
        if grad_fn and base is not self:
            base._set_grad_fn(_patched(base.shape, base._grad_fn, self._held.layout, grad_fn))
        self._set_grad_fn(grad_fn)
        for view in base._live_views():
            if view is not self:
                view._set_grad_fn(base._grad_fn and _viewed(base.shape, base._grad_fn, view._held.layout))

    def _set_grad_fn(self, grad_fn: GradFn | None) -> None:
        self._grad_fn = grad_fn

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle has the contents, and no graph."""
        kind = self._tensor if isinstance(self, self._data_class) else type(self)
        return _restored, (kind, self._read(), self._device, isinstance(self._grad_fn, Leaf))


def _patched(shape: Shape, old: GradFn | None, slot: Layout, new: GradFn) -> GradFn | None:
    """Makes the backward graph of a tensor of which one slice has new contents."""

    def outside(g: NodeView) -> NodeView:
        is_inside = assembled(shape, F32, [(full(slot.shape, 1.0), slot)])
        return apply(lambda g, is_inside: 0.0 if is_inside > 0.0 else g, g, is_inside, name="select")

    edges: list[Edge] = [(new, lambda g: whole(g).seen_as(slot))]
    if old and slot.size < math.prod(shape):
        edges.append((old, outside))
    return autograd.linked(shape, edges)


def _viewed(shape: Shape, base: GradFn, view: Layout) -> GradFn | None:
    """Makes the backward graph of a view of a tensor that has this shape and graph."""
    once = tuple(extent if stride else min(extent, 1) for extent, stride in zip(*view[:2], strict=True))
    slot = view._replace(shape=once)
    return autograd.linked(
        view.shape, [(base, lambda g: assembled(shape, F32, [(summed_to(g, once), slot)]))]
    )


@functools.cache
def default_device(device_class: Any) -> Any:
    return device_class()


def _restored(kind: type[Variable], array: Any, device: DeviceBase | None, requires_grad: bool) -> Variable:
    made = object.__new__(kind)
    Variable.__init__(made, value_of(array), device)
    return made.requires_grad_(requires_grad)


def common_device(tensors: list[Variable]) -> DeviceBase | None:
    """Gives the one device of some tensors. A parameter that has none yet takes the first that it meets."""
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
