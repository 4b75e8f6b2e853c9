"""Every NumPy function that compiled code may call on arrays, and how a call finds its translation.

The manual's list of what is supported is made from `GROUPS`.
"""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

from treadle import ir
from treadle.frontend import calls
from treadle.frontend.builder import Builder
from treadle.frontend.ndarrays import elementwise, selection, views
from treadle.frontend.ndarrays import functions as own
from treadle.frontend.ndarrays.elementwise import as_array
from treadle.frontend.originals import np
from treadle.frontend.registry import INTRINSICS, intrinsic
from treadle.frontend.scalars import dtypes, ufuncs
from treadle.frontend.values import BOOL, ArrayView, Partial, is_cut, is_scalar, number, shown
from treadle.lang.arrays import (
    creation,
    linalg,
    manipulation,
    pointwise,
    products,
    scans,
    searching,
    statistics,
    support,
)

Definition = Callable[..., Any]
"""A function of the kernel language, or one whose first parameter is the `Builder`."""


def _from(module: Any, names: str, prefix: str = "") -> dict[str, Definition]:
    return {prefix + name: getattr(module, name) for name in names.split()}


GROUPS: dict[str, dict[str, Definition]] = {
    "New arrays": {
        "empty": own.zeros,
        "ndarray": own.zeros,
        "empty_like": own.zeros_like,
        **_from(own, "zeros ones full zeros_like ones_like full_like array asarray ascontiguousarray copy"),
        **_from(
            creation, "arange linspace logspace eye identity tri tril triu diag meshgrid indices fromfunction"
        ),
        **_from(
            manipulation,
            "concatenate stack hstack vstack dstack column_stack append repeat tile roll pad diff gradient",
        ),
    },
    "Views": {
        **_from(
            own,
            "reshape ravel transpose swapaxes moveaxis squeeze expand_dims broadcast_to diagonal real imag",
        ),
        **_from(manipulation, "flip fliplr flipud atleast_1d atleast_2d"),
    },
    "Shapes and types": _from(own, "shape ndim size dtype result_type iscomplexobj broadcast_shapes"),
    "Elementwise": {
        **_from(own, "where astype"),
        **dict.fromkeys(["round", "around"], own.rounded),
        **_from(pointwise, "clip isclose angle sinc nan_to_num polyval"),
    },
    "Selection and stores": {
        "nonzero": own.nonzero,
        **_from(searching, "flatnonzero argwhere"),
        **_from(manipulation, "take take_along_axis fill_diagonal copyto"),
    },
    "Reductions": {
        **own.REDUCTIONS,
        "amin": own.REDUCTIONS["min"],
        "amax": own.REDUCTIONS["max"],
        "linalg.norm": statistics.norm,
        **_from(statistics, "mean average var std ptp median count_nonzero trace"),
        "trapezoid": manipulation.trapezoid,
        **_from(scans, "cumsum cumprod"),
        **_from(pointwise, "allclose array_equal"),
    },
    "Products": _from(products, "matmul dot vdot inner outer cross convolve"),
    "Sorting and statistics": {
        **_from(searching, "sort argsort unique searchsorted digitize interp"),
        **_from(statistics, "histogram bincount cov corrcoef"),
    },
    "Linear algebra": _from(linalg, "solve inv det cholesky", "linalg."),
}
_BY_NAME = {name: definition for group in GROUPS.values() for name, definition in group.items()}
_NAMES = {id(reduce(getattr, name.split("."), np)): name for name in _BY_NAME}

METHODS: dict[str, Any] = {
    **{
        name: _BY_NAME[name]
        for name in (
            *own.REDUCTIONS,
            *(
                "mean",
                "var",
                "std",
                "cumsum",
                "cumprod",
                "trace",
                "dot",
                "argsort",
                "searchsorted",
                "nonzero",
            ),
            *("astype", "round", "clip", "take", "repeat", "ravel", "swapaxes", "squeeze", "diagonal"),
        )
    },
    "copy": own.copy_in_rows,
    "flatten": own.flatten,
    "item": own.item,
    "fill": manipulation.fill,
    "reshape": own.reshape_to,
    "transpose": own.transpose_to,
    "sort": searching.sort_in_place,
    **dict.fromkeys(["conj", "conjugate"], np.conjugate),
}
PROPERTIES: dict[str, Definition] = {"T": own.transpose, **_from(own, "real imag shape ndim size")}

UFUNCS = sorted(
    {
        each.__name__: each
        for each in vars(np).values()
        if isinstance(each, np.ufunc) and id(each) in INTRINSICS
    }.keys()
    - {"matmul"}
)
REDUCES = {
    "add": "sum",
    "multiply": "prod",
    "minimum": "min",
    "maximum": "max",
    "logical_or": "any",
    "logical_and": "all",
}
ACCUMULATES = {"add": "cumsum", "multiply": "cumprod"}


_FROM_OUT = {
    **dict.fromkeys(["sum", "prod"], (3, "out keepdims initial")),
    **dict.fromkeys(["mean", "cumsum", "cumprod", "clip", "take"], (3, "out keepdims")),
    **dict.fromkeys(["var", "std"], (3, "out ddof keepdims")),
    **dict.fromkeys(["min", "max", "amin", "amax", "any", "all", "ptp"], (2, "out keepdims initial")),
    **dict.fromkeys(["argmin", "argmax", "dot", "matmul", "outer", "median"], (2, "out")),
    **dict.fromkeys(["round", "around", "concatenate", "stack"], (2, "out")),
    "trace": (5, "out"),
}
"""The place of `out` among NumPy's parameters, and their names from there on. No definition has `out`."""
_INSTEAD = {
    **dict.fromkeys(["einsum", "tensordot", "kron"], "Use `@`, or broadcast and then `sum`."),
    **dict.fromkeys(["lstsq", "pinv"], "Use `np.linalg.solve` on the normal equations."),
    **dict.fromkeys(["percentile", "quantile", "partition"], "Use `np.sort`, and index the result."),
    **dict.fromkeys(["split", "array_split", "delete", "insert"], "Use slices and `np.concatenate`."),
    **dict.fromkeys(["nansum", "nanmean", "nanmin", "nanmax"], "Select with `a[~np.isnan(a)]` first."),
    **dict.fromkeys(["select", "choose", "piecewise"], "Use `np.where`."),
}


class _Listed(NamedTuple):
    """A function or a method, as a value of the kernel language."""

    name: str
    definition: Any


def nearest(name: str) -> str:
    """Says what to use in the place of one of NumPy's functions that is not supported."""
    alike = difflib.get_close_matches(name, [*_BY_NAME, *UFUNCS], 1, 0.7)
    hint = _INSTEAD.get(name) or (f"The nearest that works is `np.{alike[0]}`." if alike else "")
    remedy = "with a loop, or call it outside the compiled function and pass the result in."
    return f"{hint} Otherwise write it {remedy}" if hint else f"Write it {remedy}"


def is_listed(function: Any) -> bool:
    owner = getattr(function, "__self__", function)
    return id(function) in _NAMES or (isinstance(owner, np.ufunc) and id(owner) in INTRINSICS)


def call(b: Builder, function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    if id(function) in _NAMES:
        name = _NAMES[id(function)]
        return _call_named(b, _Listed(f"np.{name}", _BY_NAME[name]), *arguments, **keywords)
    if isinstance(function, np.ufunc):
        return _bound(b, f"np.{function.__name__}", partial(_ufunc, function), arguments, keywords)
    ufunc, method = function.__self__, function.__name__
    named = {"reduce": REDUCES, "accumulate": ACCUMULATES}.get(method, {}).get(ufunc.__name__)
    if named:
        keywords = keywords if len(arguments) > 1 else {"axis": 0, **keywords}
        return call(b, getattr(np, named), arguments, keywords)
    if method not in ("outer", "at") or ufunc.nin != 2:
        raise b.error(f"`np.{ufunc.__name__}.{method}` is not available in a kernel", "Write it as a loop.")
    handler = partial(_outer if method == "outer" else _at, ufunc)
    return _bound(b, f"np.{ufunc.__name__}.{method}", handler, arguments, keywords)


@intrinsic(_Listed)
def _call_named(b: Builder, named: _Listed, /, *arguments: Any, **keywords: Any) -> Any:
    name, definition = named
    first, later = _FROM_OUT.get(name.removeprefix("np."), (len(arguments), ""))
    by_place = dict(zip(later.split(), arguments[first:], strict=False))
    if by_place.keys() & keywords or len(arguments) > first + len(by_place):
        raise b.error(f"`{name}` is given too many arguments", "Give the later ones by name, each once.")
    arguments, keywords = arguments[:first], keywords | by_place
    out = keywords.pop("out", None)
    if isinstance(definition, np.ufunc) or definition.__module__.startswith("treadle.lang."):
        made = calls.call(b, definition, arguments, keywords)
    else:
        made = _bound(b, name, definition, arguments, keywords)
    return (
        made
        if out is None
        else own.store_result(b, out, made, f"`{name}`", is_exact=not name.endswith("clip"))
    )


def _bound(b: Builder, name: str, handler: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    signature = (
        calls.signature_of(handler) if not isinstance(handler, partial) else inspect.signature(handler)
    )
    try:
        signature.bind(b, *arguments, **keywords)
    except TypeError as error:
        taken = ", ".join(list(signature.parameters)[1:])
        raise b.error(f"`{name}` in a kernel: {error}", f"Its parameters here are: {taken}.") from None
    return handler(b, *arguments, **keywords)


def _ufunc(ufunc: Any, b: Builder, /, *x: Any, out: Any = None, where: Any = True, dtype: Any = None) -> Any:
    name = f"ufunc '{ufunc.__name__}'"
    if len(x) == ufunc.nin + 1 and out is None:
        *operands, out = x
        x = tuple(operands)
    if len(x) != ufunc.nin:
        raise b.error(f"{name} takes {ufunc.nin} operands, but is given {len(x)}", "Check the call.")
    if where is not True and out is None:
        raise b.error(f"with `where`, {name} needs `out`", "Give it `out`, or use `np.where`.")
    wanted = dtype and dtypes.element_type(b, dtype).dtype

    def one(*values: Any) -> Any:
        if wanted is not None or ufuncs.applies(b, *values):
            return ufuncs.apply(b, ufunc, values, wanted)
        return INTRINSICS[id(ufunc)].handler(b, *values)

    made = elementwise.mapped(b, one, *x)
    mask = None if where is True else as_array(b, where, BOOL)
    return made if out is None else own.store_result(b, out, made, name, mask)


def _outer(ufunc: Any, b: Builder, A: Any, B: Any, /) -> Any:
    return elementwise.outer(b, partial(_ufunc, ufunc, b), as_array(b, A), as_array(b, B))


def _at(ufunc: Any, b: Builder, a: Any, indices: Any, values: Any, /) -> None:
    items = indices if isinstance(indices, tuple) else (indices,)
    arrays = [x if is_cut(x) else as_array(b, x) for x in items]
    if not isinstance(a, ArrayView) or not any(isinstance(each, ArrayView) for each in arrays):
        raise b.error("`at` needs an array, and integers or arrays to index it", "Use `+=` for a slice.")
    selection.ByIndices.of(b, a, arrays).update(b, values, ufunc)


def call_builtin(b: Builder, function: Any, array: ArrayView, *rest: Any, **keywords: Any) -> Any:
    """Translates `sum`, `min`, `max`, `any` or `all` of one array."""
    if function is sum:
        return calls.call(b, statistics.builtin_sum, [array, *rest], keywords)
    if len(array.shape) != 1 or keywords:
        name = function.__name__
        raise b.error(f"`{name}` takes an array of one axis, and nothing else", f"Use `np.{name}`.")
    return own.REDUCTIONS[function.__name__](b, array)


def attribute(b: Builder, owner: Any, name: str) -> Any:
    """Gives a property or a bound method of an array or of a NumPy scalar."""
    if name in PROPERTIES:
        return owner if is_scalar(owner) and name == "T" else PROPERTIES[name](b, owner)
    if name in METHODS:
        return Partial(_Listed, (_Listed(name, METHODS[name]), owner))
    if name in ("itemsize", "nbytes"):
        itemsize = as_array(b, owner).element.itemsize
        return (
            itemsize if name == "itemsize" else calls.call(b, np.multiply, [own.size(b, owner), itemsize], {})
        )
    remedy = f"It has {', '.join(sorted([*PROPERTIES, 'dtype', *METHODS]))}."
    raise b.error(f"{shown(owner)} has no `{name}` in a kernel", remedy)


def grid(b: Builder, owner: Any, index: Any) -> Any:
    """Translates `np.mgrid[...]` and `np.ogrid[...]`."""
    cuts = index if isinstance(index, tuple) else (index,)
    if not all(isinstance(cut, slice) and cut.stop is not None for cut in cuts):
        raise b.error("a grid takes slices that have an end", "Write it as in `np.mgrid[0:n, 0:m]`.")
    triples = [(cut.start, cut.stop, cut.step) for cut in cuts]
    return calls.call(b, creation.grid_of, [owner is np.ogrid, *triples], {})


def _unsupported(b: Builder, what: str, remedy: str) -> None:
    raise b.error(f"{what} is not available in a kernel", remedy)


intrinsic(support.tabulate)(own.tabulate)
intrinsic(support.blank)(own.blank)
intrinsic(support.regrouped)(own.regrouped)
intrinsic(support.unsupported)(_unsupported)
intrinsic(support.constant)(lambda b, value: views.constant_of(b, value, "this option"))
intrinsic(support.is_differentiated)(lambda b: b.is_differentiated)
intrinsic(support.in_reverse)(lambda b: number(ir.REVERSE))
intrinsic(support.pair_up)(own.pair_up)
intrinsic(support.is_in_loop)(lambda b: b.is_in_loop)
intrinsic(support.is_surely_below)(lambda b, x, limit: b.sizes.at_most(views.integer(b, x), limit - 1))
intrinsic(support.axis_index)(lambda b, axis, ndim: views.axis_of(b, axis, ndim))
intrinsic(support.axis_tuple)(lambda b, axis, ndim: views.axes_of(b, axis, ndim))
intrinsic(support.fastest_axis)(lambda b, a: views.moving_axes(a)[-1])
