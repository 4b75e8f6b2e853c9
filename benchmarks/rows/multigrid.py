"""`multigrid`: conjugate gradients with a V-cycle, on a hierarchy that PyAMG builds."""

import functools

import numpy as np
from scipy.sparse.linalg import cg, spsolve

import treadle as td
from benchmarks import sides
from benchmarks.contests import Contest, row, uniform
from benchmarks.rows.solvers import poisson
from treadle import linalg

RTOL = 1e-8


def our_side(a, b, build):
    return sides.on_treadle(
        lambda a, b: linalg.cg(a, b, rtol=RTOL, preconditioner=build()).x, linalg.csr(a), td.resident(b)
    )


def scipy_side(a, b, build):
    return sides.on_host(lambda: cg(a, b, rtol=RTOL, M=build().aspreconditioner())[0])


@row("multigrid", tiers=("cuda", "cpu"))
def multigrid_row(machine):
    import pyamg

    side = machine.pick(gpu=400, cpu=400, small=20)
    a, b = poisson(side).astype(np.float64), uniform(side * side).astype(np.float64)
    build, expected = functools.partial(pyamg.ruge_stuben_solver, a), spsolve(a, b)
    for work, hierarchy in (("with", build), ("without", functools.cache(build))):
        yield Contest(
            work=f"f64 Poisson on {side} x {side}, to {RTOL}, {work} the set-up",
            ours=functools.partial(our_side, a, b, hierarchy),
            peers={"SciPy with PyAMG": functools.partial(scipy_side, a, b, hierarchy)},
            expected=expected,
            min_ratio=1,
        )
