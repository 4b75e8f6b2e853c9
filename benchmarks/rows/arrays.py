"""`numpy`: each program of the corpus with only `@td.jit` added, beside NumPy and Numba, or beside CuPy."""

import copy
import types
from functools import partial

import numpy as np

import treadle as td
from benchmarks.contests import Contest, Side, row
from benchmarks.corpus import PROGRAMS

_EVERY = 11
"""With small sizes only one program in so many is run, since the tests run them all."""
_BY_ELEMENT = {
    *("checksum", "cholesky_by_rows", "drawdown", "edit_distance", "gauss_seidel", "gram_schmidt"),
    *("lennard_jones", "runge_kutta", "sparse_rows", "symmetric_update", "viterbi"),
}
"""Nobody would give these to CuPy, since they loop over single elements or short rows. It takes up to minutes
for one, which would flatter the mean, so a GPU leaves them out."""


def _with_helpers(function, change, **names):
    """The same text, with `change` applied to it and to the helpers that it calls."""
    scope = function.__globals__ | names
    for name in function.__code__.co_names:
        if isinstance(helper := scope.get(name), types.FunctionType):
            scope[name] = _with_helpers(helper, change, **names)
    return change(types.FunctionType(function.__code__, scope, function.__name__))


def _side(function, arguments, changed, move=np.array, wait=lambda last: None, fetch=np.asarray):
    """Each step first restores the arguments that the program changes, and gives its results and those."""
    given = [move(x) if isinstance(x, np.ndarray) else x for x in arguments]
    pairs = [(given[at], move(arguments[at])) for at in changed]

    def step():
        for array, original in pairs:
            array[...] = original
        made = function(*given)
        return (*(made if isinstance(made, tuple) else [made] * (made is not None)), *(x for x, _ in pairs))

    return Side(step, wait, lambda made: np.concatenate([_as_floats(fetch(each)) for each in made]))


def _as_floats(value):
    value = np.ravel(value)
    return np.concatenate([value.real, value.imag]) if value.dtype.kind == "c" else value.astype(float)


def _in_numba(function, arguments, changed, **options):
    import numba

    return _side(_with_helpers(function, numba.njit(**options)), arguments, changed)


def _in_cupy(function, arguments, changed):
    import cupy

    def wait(last):
        cupy.cuda.Device().synchronize()

    return _side(
        _with_helpers(function, lambda f: f, np=cupy), arguments, changed, cupy.array, wait, cupy.asnumpy
    )


def _on_host(value):
    return value.read() if isinstance(value, (td.Scalar, td.Resident)) else value


@row("numpy", tiers=("cuda", "cpu"))
def numpy_row(machine):
    for name, sample in list(PROGRAMS.items())[:: _EVERY if machine.is_small else 1]:
        if machine.is_gpu and name in _BY_ELEMENT:
            continue
        function, arguments = (
            sample.function,
            sample.arguments(sample.small if machine.is_small else sample.large),
        )
        function(*(after := copy.deepcopy(arguments)))
        changed = [
            at for at, pair in enumerate(zip(arguments, after, strict=True)) if not np.array_equal(*pair)
        ]
        plain, given = _side(function, arguments, changed), (function, arguments, changed)
        on_cpu = {
            "NumPy": partial(_side, *given),
            "Numba": partial(_in_numba, *given),
            "Numba, parallel": partial(_in_numba, *given, parallel=True),
        }

        def ours(function=function, arguments=arguments, changed=changed):
            return _side(
                td.jit(function), arguments, changed, machine.array, lambda last: td.wait(), _on_host
            )

        yield Contest(
            work=name,
            ours=ours,
            peers=machine.pick(gpu={"CuPy": partial(_in_cupy, *given)}, cpu=on_cpu),
            expected=plain.result(plain.step()),
            tolerance=1e-3,
            min_mean_ratio=machine.pick(gpu=3, cpu=1.5),
            min_ratio=machine.pick(gpu=None, cpu=0.6),
        )
