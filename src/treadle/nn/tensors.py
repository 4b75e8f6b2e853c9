"""`Tensor` with its operations, and the `Device` that makes one."""

from __future__ import annotations

import builtins
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import treadle as td
from treadle.nn import graph, indexing, pointwise, reductions, rules
from treadle.nn.autograd import Outcome
from treadle.nn.conversion import tensor_type, value_of
from treadle.nn.devices import DeviceBase
from treadle.nn.elementwise import apply, full, reshaped
from treadle.nn.graph import BOOL, F32, I32, PREFERENCES
from treadle.nn.layouts import Shape, along, axes_of, axis_of, integers, replaced, resolved
from treadle.nn.program_hooks import Passable
from treadle.nn.variables import Variable, default_device

Rule = Callable[..., Outcome]

_PYTHON_TYPES: dict[Any, Any] = {F32: float, I32: int, BOOL: bool}


def _unary(rule: Rule) -> Callable[[Tensor], Tensor]:
    return lambda self: self._then(rule)


def _binary(rule: Rule) -> Callable[[Tensor, Any], Tensor]:
    return lambda self, other: self._then(rule, self._operand(other))


def _operators(rule: Rule) -> tuple[Callable[[Tensor, Any], Tensor], ...]:
    """Makes the three methods of an operator, as `__add__`, `__radd__` and `__iadd__`."""
    plain = _binary(rule)
    return (
        plain,
        lambda self, other: self._call(rule, self._operand(other), self),
        lambda self, other: self._augmented(plain(self, other)),
    )


def _in_place(name: str) -> Callable[..., Tensor]:
    def change(self: Tensor, *args: Any, **options: Any) -> Tensor:
        result = getattr(Tensor, name)(self, *args, **options)
        if result.requires_grad or (result.dtype == F32 and self.dtype != F32):
            raise RuntimeError(f"{name}_() would lose a gradient or a fraction; write x = x.{name}(...)")
        return self.copy_(result)

    return change


def _equality(rule: Rule) -> Callable[[Any, Any], Any]:
    compare = _binary(rule)
    return lambda self, other: (
        NotImplemented if other is None or isinstance(other, str) else compare(self, other)
    )


def _reduction(method: Callable[..., Tensor], name: str = "") -> Callable[..., Tensor]:
    """Gives a reduction PyTorch's arguments, with NumPy's `axis` and `keepdims` as other spellings."""

    def reduce(
        self: Tensor, dim: Any = None, keepdim: bool = False, *, axis: Any = None, keepdims: bool = False
    ) -> Tensor:
        if axis is not None and dim is not None:
            raise TypeError(f"{reduce.__name__}() takes `dim` or `axis`, not both")
        return method(self, axis if dim is None else dim, keepdim or keepdims)

    reduce.__name__, reduce.__doc__ = name or method.__name__, method.__doc__
    reduce.__qualname__ = f"Tensor.{reduce.__name__}"
    return reduce


def _extremes(combine: reductions.Combine, pairwise: Rule) -> tuple[Callable[..., Tensor], ...]:
    """Makes the three reductions to one end of the range, as `amax`, `max` and `argmax`."""

    def plain(x: Tensor, dim: Any, keepdim: bool, nans_tie: bool = False) -> Tensor:
        axes = axes_of(dim, x.shape)
        return x._then(rules.extreme, combine, axes, nans_tie)._without(axes, keepdim)

    def ranked(x: Tensor, dim: Any, keepdim: bool) -> Tensor:
        """Over one dimension, the result also has `values` and `indices`, and unpacks into those."""
        if isinstance(dim, Tensor):
            return x._then(pairwise, dim)
        if dim is None or isinstance(dim, (tuple, list)):
            return plain(x, dim, keepdim, True)
        axis = axis_of(dim, x.shape)
        best = x._then(rules.first_extreme, combine, axis) if x.shape else x.clone()
        return _Extremes(best._without((axis,), keepdim), position(x, dim, keepdim))

    def position(x: Tensor, dim: Any, keepdim: bool) -> Tensor:
        if dim is None or not x.shape:
            return position(x.flatten(), dim or 0, False).reshape([1] * x.ndim * keepdim)
        axis = axis_of(dim, x.shape)
        return x._then(rules.arg_extreme, combine, axis)._without((axis,), keepdim)

    name = combine.__name__
    return _reduction(plain, f"a{name}"), _reduction(ranked, name), _reduction(position, f"arg{name}")


class Tensor(Passable):
    """An array with gradients, whose operations are recorded and then computed when a result is read.

    `Device.tensor` makes one, of `f32`, `i32` or `bool`. Its methods mean what they do in PyTorch.

    The operators `+ - * / // % ** @ & | ^ ~` and the comparisons broadcast, and an operand may be a tensor, a
    number, an array or a `td.Scalar`. A subscript may have integers, slices, None, `...`, and lists, arrays
    or tensors of integers. Elements cannot be assigned.

    A reduction such as `sum` works over `dim`, which is an axis, a tuple of axes, or None for all. With
    `keepdim` those axes stay, with a length of 1. NumPy's `axis` and `keepdims` are other spellings.

    Shapes are checked at once, and a mistake is a `ValueError`. An index out of range is an `IndexError` when
    the result is read.
    """

    def _then(self, rule: Rule, *operands: Any, **options: Any) -> Tensor:
        """Applies a rule to this tensor and some further operands."""
        result: Tensor = self._call(rule, self, *operands, **options)
        return result

    __add__, __radd__, __iadd__ = _operators(pointwise.add)
    __sub__, __rsub__, __isub__ = _operators(pointwise.sub)
    __mul__, __rmul__, __imul__ = _operators(pointwise.mul)
    __truediv__, __rtruediv__, __itruediv__ = _operators(pointwise.div)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(pointwise.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(pointwise.remainder)
    __pow__, __rpow__, __ipow__ = _operators(pointwise.raised)
    __and__, __rand__, __iand__ = _operators(pointwise.both)
    __or__, __ror__, __ior__ = _operators(pointwise.either)
    __xor__, __rxor__, __ixor__ = _operators(pointwise.differing)
    mul, remainder = __mul__, __mod__
    """These give `x * other` and `x % other`."""
    eq = __eq__ = _equality(pointwise.eq)
    """Gives the `bool` tensor `x == other`."""
    ne = __ne__ = _equality(pointwise.ne)
    """Gives the `bool` tensor `x != other`."""
    lt = __lt__ = _binary(pointwise.lt)
    """Gives the `bool` tensor `x < other`."""
    le = __le__ = _binary(pointwise.le)
    """Gives the `bool` tensor `x <= other`."""
    gt = __gt__ = _binary(pointwise.gt)
    """Gives the `bool` tensor `x > other`."""
    ge = __ge__ = _binary(pointwise.ge)
    """Gives the `bool` tensor `x >= other`."""
    __hash__ = object.__hash__
    maximum, minimum = _binary(pointwise.maximum), _binary(pointwise.minimum)
    """These give the greater and the lesser of each pair of elements."""
    atan2, hypot = _binary(pointwise.atan2), _binary(pointwise.hypot)
    """These give the angle, and the distance from the origin, of each point `(other, x)`."""
    copysign = _binary(pointwise.copysign)
    """Gives each element's magnitude with the sign of `other`."""

    neg = __neg__ = _unary(pointwise.neg)
    """Gives `-x`."""
    abs = __abs__ = _unary(pointwise.absolute)
    """Gives each element's absolute value."""
    sign, square, reciprocal = _unary(pointwise.sign), _unary(pointwise.square), _unary(pointwise.reciprocal)
    """These give each element's sign (-1, 0 or 1), `x * x` and `1 / x`."""
    floor, ceil = _unary(pointwise.floor), _unary(pointwise.ceil)
    """These round each element down and up."""
    trunc, round = _unary(pointwise.trunc), _unary(pointwise.nearest)
    """These round each element towards zero, and to the nearest whole number with ties to even."""
    sqrt, rsqrt, erf = _unary(pointwise.sqrt), _unary(pointwise.rsqrt), _unary(pointwise.erf)
    """These give each element's square root, the reciprocal of that root, and the error function."""
    exp, expm1 = _unary(pointwise.exp), _unary(pointwise.expm1)
    """These give `exp(x)`, and `exp(x) - 1` with no loss of accuracy near zero."""
    log, log1p = _unary(pointwise.log), _unary(pointwise.log1p)
    """These give the natural logarithm, and `log(1 + x)` with no loss of accuracy near zero."""
    log2, log10 = _unary(pointwise.log2), _unary(pointwise.log10)
    """These give each element's logarithm to the base 2 and to the base 10."""
    sin, cos, tan = _unary(pointwise.sin), _unary(pointwise.cos), _unary(pointwise.tan)
    """These give each element's sine, cosine and tangent, for angles in radians."""
    asin, acos, atan = _unary(pointwise.asin), _unary(pointwise.acos), _unary(pointwise.atan)
    """These give each element's inverse sine, cosine and tangent, in radians."""
    sinh, cosh, tanh = _unary(pointwise.sinh), _unary(pointwise.cosh), _unary(pointwise.tanh)
    """These give each element's hyperbolic sine, cosine and tangent."""
    isnan, isinf, isfinite = _unary(pointwise.isnan), _unary(pointwise.isinf), _unary(pointwise.isfinite)
    """These give `bool` tensors that tell which elements are NaN, are infinite, and are neither."""
    relu, sigmoid, clone = _unary(pointwise.relu), _unary(pointwise.sigmoid), _unary(rules.clone)
    """These give `max(x, 0)`, `1 / (1 + exp(-x))`, and a copy through which gradients pass."""

    def _times(self, other: Any, alpha: Any) -> Any:
        is_one = type(alpha) is builtins.int and alpha == 1
        return self._operand(other if is_one else self._operand(other) * alpha)

    def add(self, other: Any, *, alpha: Any = 1) -> Tensor:
        """Gives `x + alpha * other`."""
        return self._then(pointwise.add, self._times(other, alpha))

    def sub(self, other: Any, *, alpha: Any = 1) -> Tensor:
        """Gives `x - alpha * other`."""
        return self._then(pointwise.sub, self._times(other, alpha))

    def div(self, other: Any, *, rounding_mode: str | None = None) -> Tensor:
        """Gives `x / other`. A `rounding_mode` of "floor" rounds down, and "trunc" rounds towards zero."""
        if rounding_mode not in (None, "floor", "trunc"):
            raise ValueError(f'`rounding_mode` must be None, "floor" or "trunc", not {rounding_mode!r}')
        if rounding_mode != "trunc":
            rule = pointwise.floor_divide if rounding_mode else pointwise.div
            return self._then(rule, self._operand(other))
        if (floored := self.div(other, rounding_mode="floor")).dtype == F32:
            return self.div(other).trunc()
        return floored.add((floored < 0) & (self % other != 0))

    def pow(self, exponent: Any) -> Tensor:
        """Gives `x ** exponent`."""
        return self._then(pointwise.raised, self._operand(exponent))

    def __pos__(self) -> Tensor:
        return self

    def __invert__(self) -> Tensor:
        return self ^ (True if self.dtype == BOOL else -1)

    def clamp(self, min: Any = None, max: Any = None) -> Tensor:
        """Limits each element to the range from `min` to `max`. One of the two may be left out."""
        if min is None and max is None:
            raise TypeError("clamp() needs `min`, `max` or both")
        if min is None:
            return self._then(pointwise.at_most, self._operand(max))
        if max is None:
            return self._then(pointwise.at_least, self._operand(min))
        return self._then(pointwise.between, self._operand(min), self._operand(max))

    add_, sub_, mul_, div_, clamp_ = map(_in_place, ("add", "sub", "mul", "div", "clamp"))
    """These do `add`, `sub`, `mul`, `div` and `clamp` in place, and give the tensor itself.

    They record no gradient, so one that would lose a gradient or a fraction is a `RuntimeError`.
    """

    def where(self, condition: Any, other: Any) -> Tensor:
        """Gives this tensor's elements where the condition holds, and those of `other` elsewhere."""
        return where(self._lifted(condition), self, other)

    def masked_fill(self, mask: Any, value: Any) -> Tensor:
        """Gives a tensor of the same dtype, with `value` where `mask` is true and this tensor elsewhere."""
        value = self._operand(value)
        if self.dtype == I32 and isinstance(value, float) and not math.isfinite(value):
            raise OverflowError(f"masked_fill: {value} does not fit a tensor of integers; call float() first")
        value = value.to(self.dtype) if isinstance(value, Tensor) else _PYTHON_TYPES[self.dtype](value)
        return where(self._lifted(mask), value, self)

    def softmax(self, dim: builtins.int) -> Tensor:
        """Turns the scores along the axis `dim` into probabilities that add up to 1."""
        return self._then(rules.softmax, axes_of(dim, self.shape))

    def log_softmax(self, dim: builtins.int) -> Tensor:
        """Gives the logarithm of `softmax(dim)`, computed so that it does not underflow."""
        return self._then(rules.log_softmax, axes_of(dim, self.shape))

    def matmul(self, other: Any) -> Tensor:
        """Gives the matrix product `x @ other`. Either may be a vector, and batch axes broadcast."""
        return self._then(rules.matmul, self._lifted(other))

    __matmul__ = matmul

    def __rmatmul__(self, other: Any) -> Any:
        return self._lifted(other).matmul(self)

    def _without(self, axes: Shape, keepdim: builtins.bool = False) -> Tensor:
        return self if keepdim else self.reshape([n for axis, n in enumerate(self.shape) if axis not in axes])

    def _count(self, dim: Any) -> builtins.int:
        return math.prod(self.shape[axis] for axis in axes_of(dim, self.shape))

    @_reduction
    def sum(self, dim: Any, keepdim: builtins.bool) -> Tensor:
        """Gives the sum over the axes `dim`, or by default over all."""
        axes = axes_of(dim, self.shape)
        return self._then(rules.total, axes)._without(axes, keepdim)

    @_reduction
    def mean(self, dim: Any, keepdim: builtins.bool) -> Tensor:
        """Gives the mean over the axes `dim`, or by default over all."""
        return self.float().sum(dim, keepdim) / self._count(dim)

    def var(
        self,
        dim: Any = None,
        unbiased: builtins.bool | None = None,
        keepdim: builtins.bool = False,
        *,
        correction: builtins.float | None = None,
        **spellings: Any,
    ) -> Tensor:
        """Gives the variance over the axes `dim`, or by default over all.

        For `n` elements it divides by `n - correction`. The correction is 1 by default, and 0 with
        `unbiased=False`. As in PyTorch, a lone bool argument is `unbiased`.
        """
        if isinstance(dim, builtins.bool) and unbiased is None:
            dim, unbiased = None, dim
        lost = 0 if unbiased is not None and not unbiased else 1 if correction is None else correction

        def var(x: Tensor, dim: Any, keepdim: builtins.bool) -> Tensor:
            return (x - x.mean(dim, True)).square().sum(dim, keepdim) / builtins.max(x._count(dim) - lost, 0)

        return _reduction(var)(self, dim, keepdim, **spellings)

    def std(self, *args: Any, **options: Any) -> Tensor:
        """Gives the standard deviation, which is the square root of `var` with the same arguments."""
        return self.var(*args, **options)._then(pointwise.deviation)

    def norm(self, p: Any = "fro", dim: Any = None, keepdim: builtins.bool = False) -> Tensor:
        """Gives the `p`-norm of the elements over `dim`, taken as one vector. "fro" is the Euclidean norm.

        Where all those elements are zero, so is the gradient.
        """
        if self.dtype != F32:
            raise TypeError(f"norm() takes floats, not {self.dtype}; call float() first")
        if p in ("fro", 2, None):
            return self.square().sum(dim, keepdim)._then(pointwise.deviation)
        if isinstance(p, str):
            raise ValueError(f'`p` of norm() must be a number or "fro", not {p!r}')
        if math.isinf(p):
            return (Tensor.amax if p > 0 else Tensor.amin)(self.abs(), dim, keepdim)
        if p in (0, 1):
            return (self.abs() if p else (self != 0).float()).sum(dim, keepdim)
        total = (self.abs() ** p).sum(dim, keepdim)
        return where(total == 0, 0.0, where(total == 0, 1.0, total) ** (1 / p))

    def cumsum(self, dim: builtins.int) -> Tensor:
        """Gives the running sums along the axis `dim`."""
        rows = self.transpose(0, dim) if self.shape else self.reshape(1)
        made = rows._then(rules.running_total)
        return made.transpose(0, dim).contiguous() if self.shape else made.reshape(())

    amax, max, argmax = _extremes(builtins.max, pointwise.maximum)
    """`amax` and `max` give the greatest elements over `dim`, and `argmax` gives their indices.

    Over a single axis, the result of `max` is also PyTorch's pair: it has `values` and `indices`, and unpacks
    into them. `x.max(other)` with a tensor is `x.maximum(other)`.
    """
    amin, min, argmin = _extremes(builtins.min, pointwise.minimum)
    """`amin` and `min` give the least elements over `dim`, and `argmin` gives their indices.

    Over a single axis, the result of `min` is also PyTorch's pair: it has `values` and `indices`, and unpacks
    into them. `x.min(other)` with a tensor is `x.minimum(other)`.
    """

    def size(self, dim: builtins.int | None = None) -> Any:
        """Gives the shape, or the length of the axis `dim`."""
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> builtins.int:
        """Gives the number of axes."""
        return self.ndim

    def numel(self) -> builtins.int:
        """Gives the number of elements."""
        return math.prod(self.shape)

    def __len__(self) -> builtins.int:
        if not self.shape:
            raise TypeError("a tensor with no axes has no length; use item()")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> Tensor:
        items = index if isinstance(index, tuple) else (index,)
        return self._then(indexing.subscript, *map(self._subscript, items))

    def _subscript(self, item: Any) -> Any:
        if isinstance(item, (list, tuple, range)):
            return self._derived(value_of(item, None if item else I32))
        is_array = getattr(item, "shape", ()) or isinstance(item, td.Scalar)
        return self._lifted(item) if is_array else item

    def __setitem__(self, index: Any, value: Any) -> None:
        """`x[i] += y` ends by assigning the slice that it has changed to itself. Nothing else is taken."""
        part, given = self[index]._value, value._value if isinstance(value, Tensor) else None
        if not (given and given.node is part.node and given.layout == part.layout):
            raise TypeError(
                "a tensor's elements cannot be assigned; use copy_() on a slice, where(), masked_fill() or "
                "nn.cat()"
            )

    def gather(self, dim: builtins.int, index: Any) -> Tensor:
        """Picks elements along an axis. For `dim=0`, the result's `[i, j]` is `x[index[i, j], j]`."""
        return self._then(indexing.gather, self._lifted(index), axis_of(dim, self.shape))

    def index_add(self, dim: builtins.int, index: Any, source: Any, *, alpha: Any = 1) -> Tensor:
        """Gives a copy in which `alpha` times slice `i` of `source` is added to slice `index[i]`.

        The slices lie along the axis `dim`. Those for one index are summed in the order of `td.scatter_add`.
        """
        axis, index, source = axis_of(dim, self.shape), self._lifted(index), self._lifted(source)
        if not self.shape or index.ndim > 1 or source.shape != replaced(self.shape, axis, index.numel()):
            raise ValueError(
                f"index_add: a source of shape {source.shape} must have a slice of the shape {self.shape}, "
                f"along axis {axis}, for each of the indices, whose shape is {index.shape}"
            )
        if source.dtype != self.dtype or self.dtype == BOOL:
            raise TypeError(
                f"index_add: cannot add {source.dtype} to {self.dtype}; convert them to one type of numbers"
            )
        index = index._derived(indexing.checked(index.reshape(-1)._value, self.shape[axis]))
        sums = source.transpose(0, axis)._then(indexing.put, index, self.shape[axis])
        return self.add(sums.transpose(0, axis), alpha=alpha)

    def tril(self, diagonal: builtins.int = 0) -> Tensor:
        """Gives the lower triangle of the last two axes, with zeros above it.

        A positive `diagonal` keeps that many more diagonals, and a negative one that many fewer.
        """
        if self.ndim < 2:
            raise ValueError(f"tril() needs at least two axes, not the shape {self.shape}")
        shape, reach = self.shape[-2:], builtins.max(-(2**30), builtins.min(operator.index(diagonal), 2**30))
        is_above = apply(
            lambda i, j, k: j - i > k, along(shape, 0), along(shape, 1), reach, dtype=BOOL, name="tril"
        )
        return self.masked_fill(self._derived(is_above), 0)

    def split(self, split_size: Any, dim: builtins.int = 0) -> tuple[Tensor, ...]:
        """Cuts the tensor along `dim` into a tuple of views.

        `split_size` is a list of their lengths, or one length for all, of which the last may fall short.
        """
        if not self.shape:
            raise ValueError("split() needs a tensor with an axis")
        extent = self.shape[axis := axis_of(dim, self.shape)]
        sizes = integers(split_size, "`split_size`")
        if not isinstance(split_size, (tuple, list)) and sizes[0] > 0:
            sizes = tuple(builtins.min(sizes[0], extent - at) for at in range(0, extent or 1, sizes[0]))
        if builtins.sum(sizes) != extent or any(each < 0 for each in sizes):
            raise ValueError(f"split: cannot cut an axis of {extent} into parts of {split_size}")
        ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return tuple(self[(*[slice(None)] * axis, slice(*pair))] for pair in ends)

    def chunk(self, chunks: builtins.int, dim: builtins.int = 0) -> tuple[Tensor, ...]:
        """Cuts the tensor along `dim` into at most `chunks` views of one length, but for a shorter last."""
        if operator.index(chunks) < 1:
            raise ValueError(f"`chunks` must be at least 1, not {chunks}")
        extent = (self.shape or (1,))[axis_of(dim, self.shape)]
        return self.split(-(-extent // chunks) or [0] * chunks, dim)

    def reshape(self, *shape: Any) -> Tensor:
        """Gives the same elements with another shape, in which one length may be -1."""
        return self._then(rules.reshape, resolved(shape, self.shape))

    view = reshape
    """This is another name for `reshape`."""

    def flatten(self, start_dim: builtins.int = 0, end_dim: builtins.int = -1) -> Tensor:
        """Merges the axes from `start_dim` to `end_dim`, both included, into one."""
        shape, start, stop = self.shape, axis_of(start_dim, self.shape), axis_of(end_dim, self.shape) + 1
        if start >= stop:
            raise ValueError(f"flatten: dimension {start_dim} comes after {end_dim} in the shape {shape}")
        return self.reshape(*shape[:start], math.prod(shape[start:stop]), *shape[stop:])

    def unsqueeze(self, dim: builtins.int) -> Tensor:
        """Gives a view with a new axis of length 1 at the position `dim`."""
        axis = axis_of(dim, self.shape, extra=1)
        return self.reshape(*self.shape[:axis], 1, *self.shape[axis:])

    def squeeze(self, dim: Any = None) -> Tensor:
        """Gives a view without the axes of length 1: all of them, or only those among `dim`."""
        axes = () if isinstance(dim, (tuple, list)) and not dim else axes_of(dim, self.shape)
        return self._without(tuple(axis for axis in axes if self.shape[axis] == 1))

    def expand(self, *shape: Any) -> Tensor:
        """Gives a view that is broadcast to a shape. A length of -1 leaves that axis as it is."""
        return self._then(rules.expand, integers(shape, "a shape"))

    def permute(self, *dims: Any) -> Tensor:
        """Gives a view whose axes are this tensor's, in the order of `dims`."""
        return self._then(rules.permute, tuple(axis_of(dim, self.shape) for dim in integers(dims, "`dims`")))

    def transpose(self, dim0: builtins.int, dim1: builtins.int) -> Tensor:
        """Gives a view with two axes swapped."""
        first, second = axis_of(dim0, self.shape), axis_of(dim1, self.shape)
        return self.permute([{first: second, second: first}.get(axis, axis) for axis in range(self.ndim)])

    @property
    def T(self) -> Tensor:
        """A view with all axes in reverse order."""
        return self.permute(list(reversed(range(self.ndim))))

    @property
    def mT(self) -> Tensor:
        """A view with the last two axes swapped."""
        return self.transpose(-2, -1)

    def t(self) -> Tensor:
        """Gives the transpose of a tensor that has at most two axes."""
        if self.ndim > 2:
            raise ValueError(f"t() takes at most two axes, not the shape {self.shape}; use transpose()")
        return self.T

    def contiguous(self) -> Tensor:
        """Gives the tensor itself if it is all of its storage, in order, and otherwise a dense copy."""
        self._put_in_order()
        return self if self._value.is_whole else self.clone()

    def to(self, target: Any) -> Tensor:
        """Gives the tensor on an `nn.Device`, or with a NumPy dtype, or with both of another tensor's."""
        if isinstance(target, Tensor):
            return self.to(target.dtype).to(target._device) if target._device else self.to(target.dtype)
        if not isinstance(target, DeviceBase):
            return self._cast(target)
        if target is self._device:
            return self
        moved = self.clone()
        moved._device = target
        return moved

    def _cast(self, target: Any) -> Tensor:
        """Integers of 8 or 16 bits wrap as that type does, and are then held as `i32`."""
        try:
            asked = np.dtype(target)
        except TypeError:
            raise TypeError(
                f'to() takes a NumPy dtype, a tensor or an nn.Device("cpu"), not {target!r}'
            ) from None
        dtype = tensor_type(asked)
        if dtype == F32 and asked.itemsize < 4:
            raise TypeError(f"a tensor cannot be rounded to {asked}; its floats are f32")
        result = self if dtype == self.dtype else self._then(rules.clone, dtype)
        if dtype == I32 and asked.itemsize < 4:
            limits = np.iinfo(asked)
            return ((result - limits.min) & (limits.max - limits.min)) + limits.min
        return result

    def float(self) -> Tensor:
        """Gives the tensor as `f32`."""
        return self.to(F32)

    def int(self) -> Tensor:
        """Gives the tensor as `i32`. Floats are rounded towards zero."""
        return self.to(I32)

    def bool(self) -> Tensor:
        """Gives the tensor as `bool`, which is true where an element is not zero."""
        return self.to(BOOL)


class _Extremes(Tensor):
    """The result of `max(dim)`: a tensor of the values, and also PyTorch's pair of values and indices."""

    def __init__(self, values: Tensor, indices: Tensor) -> None:
        super().__init__(values._value, values._device, values._grad_fn)
        self._attach(values)
        self.values, self.indices = values, indices

    def __reduce__(self) -> tuple[Any, ...]:
        return _Extremes, (self.values, self.indices)

    def __treadle_parts__(self) -> tuple[Any, ...]:
        """It is still a pair on the other side of a program."""
        return *super().__treadle_parts__(), self.indices

    @classmethod
    def _from_parts(cls, parts: tuple[Any, ...]) -> Any:
        made = cls(values := super()._from_parts(parts), parts[-1])
        made._spec = values._spec
        return made

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.values, self.indices))

    def __len__(self) -> int:
        return 2

    def __getitem__(self, index: Any) -> Tensor:
        return (self.values, self.indices)[index] if isinstance(index, int) else self.values[index]


class _DataAlias(Tensor):
    """What `x.data` gives: PyTorch's alias without a gradient, which reads the tensor when it is called."""

    _reader: Callable[[], Any]

    def __call__(self) -> Any:
        return self._reader()


class Device(DeviceBase):
    """Makes tensors, and says on which tier they are computed.

    `tier` is "cuda", "webgpu", "webgl2" or "cpu". The default, "auto", is CUDA or WebGPU if the settings put
    one of them first, and otherwise the CPU. Mixing the tensors of two devices is a `ValueError`, even if
    both have the same tier.
    """

    __slots__ = ()

    def tensor(
        self, values: Any, shape: Any = None, *, dtype: Any = None, requires_grad: bool = False
    ) -> Tensor:
        """Makes a tensor with a private copy of a number, a list, an array, a Resident or a tensor.

        Floats become `f32` and integers `i32`, and `bool` is the only other type. With `shape`, the values
        are reshaped.
        """
        if dtype is None and requires_grad and not hasattr(values, "dtype"):
            dtype = F32
        dtype = None if dtype is None else tensor_type(dtype)
        if isinstance(values, Tensor):
            value, _ = rules.clone(values._value, dtype)
        else:
            with td.using(prefer=PREFERENCES[self.tier]):
                value = value_of(values, dtype)
        value = value if shape is None else reshaped(value, resolved(shape, value.shape))
        return Tensor(value, self).requires_grad_(requires_grad)

    def zeros(self, *size: Any, dtype: Any = None, requires_grad: bool = False) -> Tensor:
        """Makes a tensor of zeros on this device, by default of `f32`."""
        return zeros(*size, dtype=dtype, device=self, requires_grad=requires_grad)

    def ones(self, *size: Any, dtype: Any = None, requires_grad: bool = False) -> Tensor:
        """Makes a tensor of ones on this device, by default of `f32`."""
        return ones(*size, dtype=dtype, device=self, requires_grad=requires_grad)

    def randn(self, *size: Any, dtype: Any = None, requires_grad: bool = False) -> Tensor:
        """Makes a tensor of standard normal numbers on this device. They follow `nn.manual_seed`."""
        return randn(*size, dtype=dtype, device=self, requires_grad=requires_grad)

    def __deepcopy__(self, memo: Any) -> Device:
        """A copy of a model stays on its device."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Device, (self.tier,)


Variable._tensor, Variable._data_class, Variable._device_class = Tensor, _DataAlias, Device


def require_tensor(given: Any, what: str) -> Tensor:
    if not isinstance(given, Tensor):
        raise TypeError(f"{what} must be a tensor, not a {type(given).__name__}; use device.tensor(values)")
    return given


def where(condition: Tensor, input: Any, other: Any) -> Tensor:
    """Gives the elements of `input` where the `bool` tensor `condition` holds, and of `other` elsewhere."""
    if require_tensor(condition, "the condition of where()").dtype != BOOL:
        raise TypeError(
            f"the condition of where() holds {condition.dtype}; make it a comparison, as in x > 0"
        )
    return condition._then(pointwise.where, condition._operand(input), condition._operand(other))


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Joins tensors along their axis `dim`. Their other axes must have the same lengths."""
    parts = [require_tensor(each, "each part of cat()") for each in tensors]
    if not parts:
        raise ValueError("cat() needs at least one tensor")
    return parts[0]._then(rules.cat, *parts[1:], dim=dim)


def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Joins tensors of one shape along a new axis, which is at the position `dim` in the result."""
    parts = [require_tensor(each, "each part of stack()") for each in tensors]
    if len(shapes := list(dict.fromkeys(each.shape for each in parts))) != 1:
        raise ValueError(f"stack() needs tensors of one shape, but is given {shapes or 'none'}")
    return cat([each.unsqueeze(dim) for each in parts], dim)


def _new(
    make: Callable[[Shape, Any], Any], size: Any, dtype: Any, device: Any, requires_grad: bool
) -> Tensor:
    if min(shape := integers(size, "a shape"), default=0) < 0:
        raise ValueError(f"the shape {shape} has a negative extent")
    if not isinstance(device, Device | None):
        raise TypeError(f'`device` must be one such as nn.Device("cpu"), not {device!r}')
    return Tensor(make(shape, F32 if dtype is None else tensor_type(dtype)), device).requires_grad_(
        requires_grad
    )


def zeros(*size: Any, dtype: Any = None, device: Device | None = None, requires_grad: bool = False) -> Tensor:
    """Makes a tensor of zeros, by default of `f32`. With no `device`, it goes with tensors of any device."""
    return _new(graph.zeros, size, dtype, device, requires_grad)


def ones(*size: Any, dtype: Any = None, device: Device | None = None, requires_grad: bool = False) -> Tensor:
    """Makes a tensor of ones, by default of `f32`. With no `device`, it goes with tensors of any device."""
    return _new(lambda shape, dtype: full(shape, 1, dtype), size, dtype, device, requires_grad)


def randn(*size: Any, dtype: Any = None, device: Device | None = None, requires_grad: bool = False) -> Tensor:
    """Makes a tensor of standard normal numbers, which follow `nn.manual_seed`.

    With no `device`, it goes with tensors of any device.
    """
    if dtype is not None and tensor_type(dtype) != F32:
        raise TypeError(f"randn() makes floats, not {np.dtype(dtype)}")
    return _new(
        lambda shape, _: (device or default_device(Device))._normal(shape), size, F32, device, requires_grad
    )
