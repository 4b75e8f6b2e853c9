"""The elementwise operations, each beside its derivatives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from treadle.nn.autograd import Outcome, Pullback
from treadle.nn.elementwise import Function, apply, converted
from treadle.nn.graph import BOOL, F32, I32, DType, NodeView
from treadle.nn.layouts import broadcast

Kind = Literal["number", "logical", "float", "comparison", "bits", "choice"]
"""How operands are promoted. A "logical" operation is as a "number" one, but gives a bool for bools."""

_ROOT_2_OVER_PI = math.sqrt(2 / math.pi)
_CUBIC = 0.044715


def common_type(operands: Sequence[NodeView | float]) -> DType:
    kinds = {
        each.dtype.kind if isinstance(each, NodeView) else np.dtype(type(each)).kind for each in operands
    }
    return F32 if "f" in kinds else I32 if "i" in kinds else BOOL


def unchanged(g: Any) -> Any:
    return g


class Pointwise:
    """An elementwise operation, with a derivative for each operand.

    A derivative names what it needs as its parameters: `g` is the result's gradient, `y` the result, and `a`
    to `c` the operands. Only those values are kept for the backward pass.
    """

    def __init__(self, name: str, kind: Kind, function: Function, *derivatives: Function | None) -> None:
        self._name, self._kind, self._function, self._derivatives = name, kind, function, derivatives

    def __call__(self, *given: NodeView | float) -> Outcome:
        broadcast([each.shape for each in given if isinstance(each, NodeView)], self._name)
        conditions = int(self._kind == "choice")
        dtype = self._working_type(given[conditions:])
        operands = [*given[:conditions], *(_as(each, dtype) for each in given[conditions:])]
        is_bool = self._kind == "comparison" or (self._kind == "logical" and common_type(given) == BOOL)
        result_type = BOOL if is_bool else dtype
        result = apply(self._function, *operands, dtype=result_type, name=self._name)
        known = dict(zip("yabc", [result, *operands], strict=False))
        return result, [each and self._pullback(each, known) for each in self._derivatives]

    def _working_type(self, operands: Sequence[NodeView | float]) -> DType:
        dtype = common_type(operands)
        if self._kind == "bits" and dtype == F32:
            raise TypeError(f"{self._name} takes bool or integer tensors; compare floats first")
        if self._kind == "float":
            return F32
        return I32 if dtype == BOOL and self._kind in ("number", "logical", "comparison") else dtype

    def _pullback(self, derivative: Function, known: dict[str, NodeView | float]) -> Pullback:
        if derivative is unchanged:
            return unchanged
        code = derivative.__code__
        needed = [known[name] for name in code.co_varnames[1 : code.co_argcount]]
        return lambda g: apply(derivative, g, *needed, name=f"{self._name}_backward")


def _as(operand: NodeView | float, dtype: DType) -> NodeView | float:
    if isinstance(operand, NodeView):
        return converted(operand, dtype)
    return float(operand) if dtype == F32 else bool(operand) if dtype == BOOL else int(operand)


def _share(g: float, ours: float, theirs: float) -> float:
    """One operand's share of the gradient of a maximum. Equal operands get half each."""
    return 0.0 if ours < theirs else 0.5 * g if ours == theirs else g


def _sigmoid(a: float) -> float:
    return 1.0 / (1.0 + math.exp(-a))


def _gelu_slope(a: float) -> float:
    return 0.5 * (1.0 + math.erf(a * math.sqrt(0.5))) + a * math.exp(-0.5 * a * a) * (0.5 * _ROOT_2_OVER_PI)


def _bend(a: float) -> float:
    return math.tanh(_ROOT_2_OVER_PI * (a + _CUBIC * a * a * a))


def _tanh_gelu_slope(a: float) -> float:
    bend = _bend(a)
    return 0.5 * (1.0 + bend) + 0.5 * a * (1.0 - bend * bend) * _ROOT_2_OVER_PI * (1.0 + 3 * _CUBIC * a * a)


add = Pointwise("add", "logical", lambda a, b: a + b, unchanged, unchanged)
sub = Pointwise("sub", "number", lambda a, b: a - b, unchanged, lambda g: -g)
mul = Pointwise("mul", "logical", lambda a, b: a * b, lambda g, b: g * b, lambda g, a: g * a)
div = Pointwise("div", "float", lambda a, b: a / b, lambda g, b: g / b, lambda g, y, b: -g * (y / b))
floor_divide = Pointwise("floor_divide", "number", lambda a, b: a // b, lambda g: 0.0, lambda g: 0.0)
remainder = Pointwise("remainder", "number", lambda a, b: a % b, unchanged, lambda g, a, b: -g * (a // b))
maximum = Pointwise(
    "maximum",
    "logical",
    lambda a, b: max(a, b),
    lambda g, a, b: _share(g, a, b),
    lambda g, a, b: _share(g, b, a),
)
minimum = Pointwise(
    "minimum",
    "logical",
    lambda a, b: min(a, b),
    lambda g, a, b: _share(g, b, a),
    lambda g, a, b: _share(g, a, b),
)
at_least = Pointwise(
    "clamp",
    "number",
    lambda a, b: max(a, b),
    lambda g, a, b: g if a >= b else 0.0,
    lambda g, a, b: g if a < b else 0.0,
)
at_most = Pointwise(
    "clamp",
    "number",
    lambda a, b: min(a, b),
    lambda g, a, b: g if a <= b else 0.0,
    lambda g, a, b: g if a > b else 0.0,
)
between = Pointwise(
    "clamp",
    "number",
    lambda a, b, c: min(max(a, b), c),
    lambda g, a, b, c: g if b <= a <= c else 0.0,
    lambda g, a, b, c: g if a < b < c else 0.0,
    lambda g, a, b, c: g if a > c or c < b else 0.0,
)
power = Pointwise(
    "pow",
    "number",
    lambda a, b: a**b,
    lambda g, a, b: 0.0 if b == 0.0 else g * (b * a ** (b - 1.0)),
    lambda g, y, a, b: 0.0 if a == 0.0 and b >= 0.0 else g * (y * math.log(a)),
)
atan2 = Pointwise(
    "atan2",
    "float",
    lambda a, b: math.atan2(a, b),
    lambda g, a, b: 0.0 if a == 0.0 and b == 0.0 else g * b / (a * a + b * b),
    lambda g, a, b: 0.0 if a == 0.0 and b == 0.0 else -g * a / (a * a + b * b),
)
copysign = Pointwise(
    "copysign",
    "float",
    lambda a, b: math.copysign(a, b),
    lambda g, y, a: g * (np.sign(y) * np.sign(a)),
    lambda g: 0.0,
)
hypot = Pointwise(
    "hypot", "float", lambda a, b: math.hypot(a, b), lambda g, y, a: g * (a / y), lambda g, y, b: g * (b / y)
)
where = Pointwise(
    "where",
    "choice",
    lambda a, b, c: b if a else c,
    None,
    lambda g, a: g if a else 0.0,
    lambda g, a: 0.0 if a else g,
)

eq = Pointwise("eq", "comparison", lambda a, b: a == b)
ne = Pointwise("ne", "comparison", lambda a, b: a != b)
lt = Pointwise("lt", "comparison", lambda a, b: a < b)
le = Pointwise("le", "comparison", lambda a, b: a <= b)
gt = Pointwise("gt", "comparison", lambda a, b: a > b)
ge = Pointwise("ge", "comparison", lambda a, b: a >= b)
isnan = Pointwise("isnan", "comparison", lambda a: math.isnan(a))
isinf = Pointwise("isinf", "comparison", lambda a: math.isinf(a))
isfinite = Pointwise("isfinite", "comparison", lambda a: math.isfinite(a))
both = Pointwise("and", "bits", lambda a, b: a & b)
either = Pointwise("or", "bits", lambda a, b: a | b)
differing = Pointwise("xor", "bits", lambda a, b: a ^ b)

neg = Pointwise("neg", "number", lambda a: -a, lambda g: -g)
absolute = Pointwise("abs", "number", lambda a: abs(a), lambda g, a: 0.0 if math.isnan(a) else g * np.sign(a))
sign = Pointwise("sign", "logical", lambda a: int(a > 0) - int(a < 0), lambda g: 0.0)
floor = Pointwise("floor", "number", lambda a: np.floor(a), lambda g: 0.0)
ceil = Pointwise("ceil", "number", lambda a: np.ceil(a), lambda g: 0.0)
trunc = Pointwise("trunc", "number", lambda a: np.trunc(a), lambda g: 0.0)
nearest = Pointwise("round", "number", lambda a: np.rint(a), lambda g: 0.0)
square = Pointwise("square", "number", lambda a: a * a, lambda g, a: g * (2.0 * a))
cube = Pointwise("cube", "number", lambda a: a * a * a, lambda g, a: g * (3.0 * a * a))
reciprocal = Pointwise("reciprocal", "float", lambda a: 1.0 / a, lambda g, y: -g * (y * y))
sqrt = Pointwise("sqrt", "float", lambda a: math.sqrt(a), lambda g, y: g / (2.0 * y))
rsqrt = Pointwise("rsqrt", "float", lambda a: 1.0 / math.sqrt(a), lambda g, y: -0.5 * g * (y * y * y))
exp = Pointwise("exp", "float", lambda a: math.exp(a), lambda g, y: g * y)
expm1 = Pointwise("expm1", "float", lambda a: math.expm1(a), lambda g, y: g * (y + 1.0))
log = Pointwise("log", "float", lambda a: math.log(a), lambda g, a: g / a)
log1p = Pointwise("log1p", "float", lambda a: math.log1p(a), lambda g, a: g / (a + 1.0))
log2 = Pointwise("log2", "float", lambda a: math.log2(a), lambda g, a: g / (a * math.log(2)))
log10 = Pointwise("log10", "float", lambda a: math.log10(a), lambda g, a: g / (a * math.log(10)))
sin = Pointwise("sin", "float", lambda a: math.sin(a), lambda g, a: g * math.cos(a))
cos = Pointwise("cos", "float", lambda a: math.cos(a), lambda g, a: -g * math.sin(a))
tan = Pointwise("tan", "float", lambda a: math.tan(a), lambda g, y: g * (1.0 + y * y))
asin = Pointwise("asin", "float", lambda a: math.asin(a), lambda g, a: g / math.sqrt(1.0 - a * a))
acos = Pointwise("acos", "float", lambda a: math.acos(a), lambda g, a: -g / math.sqrt(1.0 - a * a))
atan = Pointwise("atan", "float", lambda a: math.atan(a), lambda g, a: g / (1.0 + a * a))
sinh = Pointwise("sinh", "float", lambda a: math.sinh(a), lambda g, a: g * math.cosh(a))
cosh = Pointwise("cosh", "float", lambda a: math.cosh(a), lambda g, a: g * math.sinh(a))
tanh = Pointwise("tanh", "float", lambda a: math.tanh(a), lambda g, y: g * (1.0 - y * y))
erf = Pointwise("erf", "float", lambda a: math.erf(a), lambda g, a: g * math.exp(-a * a) * (2 / math.pi**0.5))
sigmoid = Pointwise("sigmoid", "float", _sigmoid, lambda g, y: g * (1.0 - y) * y)
silu = Pointwise(
    "silu",
    "float",
    lambda a: a / (1.0 + math.exp(-a)),
    lambda g, a: g * _sigmoid(a) * (1.0 + a * (1.0 - _sigmoid(a))),
)
relu = Pointwise("relu", "number", lambda a: max(a, 0), lambda g, y: 0.0 if y <= 0.0 else g)
gelu = Pointwise(
    "gelu", "float", lambda a: 0.5 * a * (1.0 + math.erf(a * math.sqrt(0.5))), lambda g, a: g * _gelu_slope(a)
)
tanh_gelu = Pointwise(
    "gelu", "float", lambda a: 0.5 * a * (1.0 + _bend(a)), lambda g, a: g * _tanh_gelu_slope(a)
)
deviation = Pointwise(
    "sqrt", "float", lambda a: math.sqrt(a), lambda g, y: 0.0 if y == 0.0 else g / (2.0 * y)
)
"""The root of a variance. As in PyTorch, its gradient is 0 where all the elements are equal."""
inverse_root = Pointwise(
    "rsqrt", "float", lambda a: 1.0 / math.sqrt(a), lambda g, y: -0.5 * g * (y * y * abs(y))
)
"""`x ** -0.5`, whose gradient at -0.0 has another sign than that of `rsqrt`."""

_PLAIN_POWERS = {2: square, 3: cube, 0.5: sqrt, -0.5: inverse_root, -1: reciprocal}


def raised(base: NodeView | float, exponent: NodeView | float) -> Outcome:
    if isinstance(base, NodeView) and base.dtype == F32 and exponent in _PLAIN_POWERS:
        return _PLAIN_POWERS[exponent](base)
    return power(base, exponent)
