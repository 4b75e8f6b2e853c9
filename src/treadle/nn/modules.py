"""`Module`: an object whose attributes hold parameters and other modules."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, Self

from treadle.nn.conversion import host_array, refuse_masks, value_of
from treadle.nn.elementwise import copied
from treadle.nn.graph import F32
from treadle.nn.hazards import upload
from treadle.nn.tensors import Device, Tensor

_MOST_NAMED = 8
_switching: ContextVar[tuple[Module, ...]] = ContextVar("treadle_switching", default=())
"""The modules whose `train` is running. A module may refer to one around it."""


class Parameter(Tensor):
    """A tensor that a module trains, made from a copy of an array or a tensor.

    It is saved and loaded with its module even if it requires no gradient.
    """

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        dtype = F32 if requires_grad else None
        if isinstance(data, Tensor):
            super().__init__(copied(data._value, dtype), data._device)
        else:
            super().__init__(value_of(data, dtype), None)
        self._is_state, self.requires_grad = True, requires_grad


class _Keys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def _members(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The modules and tensors in an attribute, through lists, tuples and dicts."""
    if isinstance(value, (Module, Tensor)):
        yield name, value
    elif isinstance(value, (list, tuple, dict)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _members(f"{name}.{key}", item)


def _is_parameter(value: Any) -> bool:
    return isinstance(value, Parameter) or (
        isinstance(value, Tensor) and value.is_leaf and value.requires_grad
    )


class Module:
    """The base of layers and models. Subclass it, set layers as attributes, and define `forward`.

    Calling a module calls its `forward`. Its parameters are each `nn.Parameter`, and each leaf tensor that
    requires a gradient, among its attributes and those of its submodules, also inside lists, tuples and
    dicts.
    """

    training = True
    """Whether the module is in training mode, as it is at first. `train()` and `eval()` set it."""
    _buffers: Mapping[str, bool] = MappingProxyType({})
    """The names of its buffers, each with whether it is saved."""
    _lacking: ClassVar[Mapping[str, Any]] = {}
    """Options of PyTorch's module that this one lacks, each with the value that it behaves as if it had."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._lacking and value != self._lacking[name]:
            raise ValueError(
                f"{type(self).__name__} does not support `{name}`, so it must stay {self._lacking[name]!r}"
            )
        super().__setattr__(name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(self, "forward"):
            raise TypeError(f"{type(self).__name__} cannot be called, since it has no forward() method")
        return self.forward(*args, **kwargs)

    def _own(self) -> Iterator[tuple[str, Any]]:
        return (member for name, value in vars(self).items() for member in _members(name, value))

    def _walk(self, name: str = "", around: tuple[Module, ...] = ()) -> Iterator[tuple[str, Any]]:
        """Yields every path to a module or tensor, but for those that lead back to an enclosing module."""
        yield name, self
        around = (*around, self)
        for key, member in sorted(self._own(), key=lambda pair: isinstance(pair[1], Module)):
            path = f"{name}.{key}" if name else key
            if isinstance(member, Tensor):
                yield path, member
            elif member not in around:
                yield from member._walk(path, around)

    def named_modules(self) -> Iterator[tuple[str, Module]]:
        """Yields a `(path, module)` pair for this module and for each submodule at any depth."""
        return _once(pair for pair in self._walk() if isinstance(pair[1], Module))

    def modules(self) -> Iterator[Module]:
        """Yields this module and each submodule at any depth, once each."""
        return (module for _, module in self.named_modules())

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """Yields a `(name, module)` pair for each direct submodule."""
        return _once(pair for pair in self._own() if isinstance(pair[1], Module))

    def children(self) -> Iterator[Module]:
        """Yields each direct submodule once."""
        return (module for _, module in self.named_children())

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        """Yields a `(path, parameter)` pair for each parameter, with paths such as "layer.weight"."""
        return _once(pair for pair in self._walk() if _is_parameter(pair[1]))

    def parameters(self) -> Iterator[Tensor]:
        """Yields the parameters of this module and its submodules. A shared one comes only once."""
        return (parameter for _, parameter in self.named_parameters())

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Sets the attribute `name` to a buffer: a tensor of the module's state that is not trained.

        A `persistent` buffer is part of `state_dict()`.
        """
        if not isinstance(tensor, Tensor | None):
            raise TypeError(f"the buffer `{name}` must be a tensor or None, not a {type(tensor).__name__}")
        if not name or "." in name or (hasattr(self, name) and name not in self._buffers):
            raise KeyError(f"{name!r} cannot name a buffer; use a new attribute's name, with no dot")
        self._buffers = {**self._buffers, name: persistent}
        setattr(self, name, tensor)

    def _buffers_by_path(self) -> dict[str, bool]:
        modules = (pair for pair in self._walk() if isinstance(pair[1], Module))
        return {f"{path}.{x}" if path else x: y for path, each in modules for x, y in each._buffers.items()}

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        """Yields a `(path, tensor)` pair for each buffer of this module and its submodules."""
        buffers = self._buffers_by_path()
        return _once(pair for pair in self._walk() if pair[0] in buffers)

    def buffers(self) -> Iterator[Tensor]:
        """Yields the buffers of this module and its submodules."""
        return (buffer for _, buffer in self.named_buffers())

    def _state(self) -> dict[str, Tensor]:
        buffers = self._buffers_by_path()
        return {name: member for name, member in self._walk() if buffers.get(name, _is_parameter(member))}

    def state_dict(self) -> dict[str, Tensor]:
        """Gives a dict of the parameters and the persistent buffers, by path, which `nn.save` takes.

        As in PyTorch they share the module's storage, so `clone()` those that must not change.
        """
        return {name: parameter.detach() for name, parameter in self._state().items()}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> _Keys:
        """Copies a dict of tensors or arrays into the parameters and buffers of the same paths.

        If any does not fit, it raises `ValueError` and changes nothing. With `strict=False`, keys may be
        missing or unknown, and the result lists them as `missing_keys` and `unexpected_keys`.
        """
        own = self._state()
        keys = _Keys(
            [key for key in own if key not in state_dict], [key for key in state_dict if key not in own]
        )
        problems = [f"`{key}` is missing" for key in keys.missing_keys if strict]
        problems += [f"`{key}` is not one of its parameters" for key in keys.unexpected_keys if strict]
        arrays = {}
        for key in own.keys() & state_dict.keys():
            refuse_masks(state_dict[key])
            try:
                arrays[key] = array = host_array(state_dict[key], own[key].dtype)
            except (TypeError, ValueError, OverflowError) as error:
                problems.append(f"`{key}` cannot be converted ({error})")
                continue
            if array.shape != own[key].shape:
                problems.append(f"`{key}` has the shape {array.shape} instead of {own[key].shape}")
        if problems:
            more = f"; and {len(problems) - _MOST_NAMED} more" if len(problems) > _MOST_NAMED else ""
            listed = "; ".join(sorted(problems)[:_MOST_NAMED])
            raise ValueError(
                f"the state does not fit this {type(self).__name__}, so nothing was loaded: {listed}{more}"
            )
        for key, array in arrays.items():
            if not own[key]._value.is_whole:
                own[key].data = own[key].clone()
            upload(own[key].device.tier, own[key]._value, array.reshape(-1))
        return keys

    def to(self, device: Device) -> Self:
        """Moves the module's tensors, which stay the same objects, to a device. It gives the module."""
        if not isinstance(device, Device):
            raise TypeError(f'to() takes a device, such as nn.Device("cpu"), not {device!r}')
        for _, member in self._walk():
            if isinstance(member, Tensor):
                member._device = device
        return self

    def train(self, mode: bool = True) -> Self:
        """Turns training mode on or off, which affects dropout and batch norm, and gives the module.

        As in PyTorch it calls `train` on each child, which a subclass may override.
        """
        if isinstance(mode, str):
            raise ValueError(f"train() takes True or False, not {mode!r}")
        around = _switching.get()
        if self not in around:
            self.training = mode
            token = _switching.set((*around, self))
            try:
                for child in self.children():
                    child.train(mode)
            finally:
                _switching.reset(token)
        return self

    def eval(self) -> Self:
        """Turns training mode off, as `train(False)` does, and gives the module."""
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Sets whether the float parameters require gradients, and gives the module."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad and parameter.dtype == F32
        return self

    def zero_grad(self) -> None:
        """Sets the `grad` of every parameter to None."""
        for parameter in self.parameters():
            parameter.grad = None

    def __repr__(self) -> str:
        lines = "".join(f"\n({name}): {x if isinstance(x, Module) else x.shape}" for name, x in self._own())
        inside = lines and lines.replace("\n", "\n  ") + "\n"
        return f"{type(self).__name__}({inside})"

    def __treadle_watch__(self) -> tuple[Any, ...]:
        kind, attributes = type(self), vars(self)
        if "training" in attributes:
            del (attributes := attributes.copy())["training"]
        return kind, getattr(kind, "forward", None), self.training, *attributes.values()


def _once(pairs: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    seen: dict[int, tuple[str, Any]] = {}
    for pair in pairs:
        seen.setdefault(id(pair[1]), pair)
    return iter(seen.values())


class ModuleList(Module):
    """A list of modules, which are named by their positions. It can be indexed, sliced and looped over."""

    def __init__(self, modules: Iterable[Module] = ()) -> None:
        self._items: dict[str, Any] = {}
        for module in () if modules is None else modules:
            self.append(module)

    def __setattr__(self, name: str, value: Any) -> None:
        """As in PyTorch, a module that is set by name replaces the item of that name, or becomes the last."""
        items = vars(self).get("_items")
        if items is not None and (name in items or (isinstance(value, Module) and name not in vars(self))):
            items[name] = value
        else:
            super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["_items"][name]
        except KeyError:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}") from None

    def append(self, module: Any) -> Self:
        """Adds a module at the end, and gives the list itself."""
        if not callable(module):
            raise TypeError(f"{type(self).__name__} holds modules, not a {type(module).__name__}")
        self._items[str(len(self))] = module
        return self

    def _own(self) -> Iterator[tuple[str, Any]]:
        return ((name.removeprefix("_items."), member) for name, member in super()._own())

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items.values())

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return list(self)[index]
        # As in PyTorch, only the items of a Sequential keep their names.
        items = dict(list(self._items.items())[index])
        return Sequential(items) if isinstance(self, Sequential) else Sequential(*items.values())


class Sequential(ModuleList):
    """A module that calls modules or functions in turn, each on the result of the one before.

    Given one dict instead, it names the modules by their keys.
    """

    def __init__(self, *modules: Any) -> None:
        is_named = len(modules) == 1 and isinstance(modules[0], Mapping)
        super().__init__(modules[0].values() if is_named else modules)
        if is_named:
            self._items = dict(modules[0])

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input
