"""Matches a call of a NumPy function against NumPy's own signature, so that each argument means the same."""

from __future__ import annotations

import inspect
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from treadle.frontend.builder import Builder
from treadle.frontend.originals import np
from treadle.frontend.registry import INTRINSICS, intrinsic
from treadle.frontend.scalars import arithmetic
from treadle.frontend.values import ArrayView, Data, identical, is_encoded, is_of, shown
from treadle.lang.types import FixedType, ShapedType, StructType

IN_SCIPY = {"erf": math.erf, "erfc": math.erfc, "gamma": math.gamma, "gammaln": math.lgamma}
"""The functions of `scipy.special` that are those of `math`."""


def _unary(x, /, out=None, *, where=True, casting="same_kind", order="K", dtype=None, subok=True): ...  # type: ignore[no-untyped-def]
def _binary(x1, x2, /, out=None, *, where=True, casting="same_kind", order="K", dtype=None, subok=True): ...  # type: ignore[no-untyped-def]
def _dot(a, b, out=None): ...  # type: ignore[no-untyped-def]
def _where(condition, x, y, /): ...  # type: ignore[no-untyped-def]
def _clip(self, min=None, max=None, out=None): ...  # type: ignore[no-untyped-def]


_WRITTEN_IN_C: dict[Any, Callable[..., Any]] = {np.dot: _dot, np.where: _where, np.ndarray.clip: _clip}
"""Stand-ins for the signatures that `inspect` cannot read before NumPy 2.4, as it cannot a ufunc's."""


def is_numpy(function: Any) -> bool:
    is_function = not isinstance(function, type) and str(getattr(function, "__module__", "")).startswith(
        "numpy"
    )
    return is_function or isinstance(function, np.ufunc) or function is np.ndarray.clip


def adopt_from_scipy(function: Any) -> None:
    """Registers one of SciPy's ufuncs when it is first called, since SciPy is not imported for it."""
    name = getattr(function, "__name__", "") if isinstance(function, np.ufunc) else ""
    is_scipys = name in IN_SCIPY and getattr(sys.modules.get("scipy.special"), name, None) is function
    if is_scipys and id(function) not in INTRINSICS:
        intrinsic(function)(INTRINSICS[id(IN_SCIPY[name])].handler)


def is_for_arrays(b: Builder, function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
    """Whether a call is for the table of NumPy's functions, and not for a kernel's numbers and vectors."""
    if any(function is each for each in (sum, min, max, any, all)):
        return (
            bool(arguments)
            and isinstance(arguments[0], ArrayView)
            and (function is sum or len(arguments) == 1)
        )
    is_method = isinstance(getattr(function, "__self__", None), np.ufunc)
    if not (is_numpy(function) or is_method or function is np.ndarray or function is np.dtype):
        return False
    values = [
        x for each in (*arguments, *keywords.values()) for x in (each if type(each) is tuple else [each])
    ]
    if id(function) not in INTRINSICS or any(isinstance(x, ArrayView) or is_encoded(x) for x in values):
        return True
    return b.numpy_rules and not any(is_of(x, ShapedType) or is_of(x, StructType) for x in values)


@cache
def _signature(function: Any) -> inspect.Signature:
    if isinstance(function, np.ufunc):
        return inspect.signature(_unary if function.nin == 1 else _binary)
    return inspect.signature(_WRITTEN_IN_C.get(function, function))


def bound(
    b: Builder,
    function: Any,
    handler: Callable[..., Any],
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
) -> tuple[list[Any], dict[str, Any]]:
    """Gives the handler's arguments: NumPy's required ones by position, and the others by NumPy's names.

    An argument that the handler does not take is refused, unless it is given its default value.
    """
    name, signature, taken = f"np.{function.__name__}", _signature(function), _signature(handler).parameters
    # The handler knows the keywords of the newest NumPy, which the installed one may lack.
    options = {key: x for key, x in keywords.items() if key in taken and key not in signature.parameters}
    options = {key: x for key, x in options.items() if taken[key].kind is inspect.Parameter.KEYWORD_ONLY}
    try:
        given = signature.bind(*arguments, **{key: x for key, x in keywords.items() if key not in options})
    except TypeError as error:
        raise b.error(f"`{name}` in a kernel: {error}", "Check the arguments of the call.") from None
    required = []
    for key, value in given.arguments.items():
        parameter = signature.parameters[key]
        if parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD:
            required.append(_as_array(b, name, value) if isinstance(function, np.ufunc) else value)
        elif key in taken:
            options[key] = value
        elif not _is_default(parameter, value):
            refused = next(iter(value)) if parameter.kind is parameter.VAR_KEYWORD else key
            raise b.error(
                f"`{name}` in a kernel does not take the argument `{refused}`",
                _REMEDIES.get(refused, "Leave it out, or write what it does with a loop or an expression."),
            )
    return required, options


_REMEDIES = {
    "out": "Assign the result instead.",
    "axis": "Index the rows or components that you mean. For the larger of two numbers, use `np.maximum`.",
    "dtype": "Cast the arguments instead, as in `td.f64(x)`.",
    "where": "Use a conditional expression or `np.where` instead.",
}


def _is_default(parameter: inspect.Parameter, value: Any) -> bool:
    return identical(value, parameter.default) or (parameter.name == "keepdims" and value is False)


def _as_array(b: Builder, name: str, value: Any) -> Any:
    """Makes a vector of a ufunc's list or tuple, which `np.add` must not join nor `np.multiply` repeat."""
    made = arithmetic.as_vector(b, value)
    if isinstance(made, tuple) or (isinstance(made, Data) and isinstance(made.type, FixedType)):
        raise b.error(
            f"`{name}` in a kernel cannot take {shown(value)}",
            "Give it numbers, or vectors, lists or tuples of two to four numbers. For more, write a loop.",
        )
    return made
