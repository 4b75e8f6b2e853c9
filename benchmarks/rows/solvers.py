"""`cg-small` and `cg-large`: conjugate gradients on a grid's matrix, and on an irregular one."""

import numpy as np

import treadle as td
from benchmarks import sides
from benchmarks.contests import Contest, row, uniform
from treadle import f32, linalg

TIERS = ("cuda", "webgpu", "cpu")


def finite_elements(side):
    """Stiffness and lumped mass of linear triangles on jittered points, numbered to keep the band narrow.

    Each quadrilateral is cut along its shorter diagonal, so a row has 5 to 9 entries.
    """
    from scipy import sparse
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    n = side * side
    points = np.indices((side, side), f32).reshape(2, n) + f32(0.6) * uniform(2, n, seed=2)
    a = np.arange(n, dtype=np.int32).reshape(side, side)[:-1, :-1].ravel()
    b, c, d = a + 1, a + side + 1, a + side
    cut = np.hypot(*(points[:, a] - points[:, c])) < np.hypot(*(points[:, b] - points[:, d]))
    corners = np.hstack([np.where(cut, [a, b, c], [a, b, d]), np.where(cut, [a, c, d], [b, c, d])])
    x, y = points[:, np.roll(corners, 1, axis=0)] - points[:, np.roll(corners, -1, axis=0)]
    area = np.abs(x[0] * y[1] - x[1] * y[0]) / 2
    local = (x[:, None] * x + y[:, None] * y) / (4 * area) + np.eye(3, dtype=f32)[..., None] * area / 3000
    rows, columns = np.broadcast_arrays(corners[:, None], corners)
    matrix = sparse.csr_matrix((local.ravel(), (rows.ravel(), columns.ravel())), (n, n), f32)
    order = reverse_cuthill_mckee(matrix, symmetric_mode=True)
    return matrix[order][:, order].sorted_indices()


def poisson(side):
    from scipy import sparse

    line = sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return sparse.csr_matrix(sparse.kronsum(line, line), dtype=f32)


def scipy_cg(a, b, iterations):
    from scipy.sparse.linalg import cg

    return cg(a, b, rtol=0, maxiter=iterations)[0]


def cupy_cg(a, b, iterations):
    import inspect

    import cupy
    from cupyx.scipy.sparse import csr_matrix
    from cupyx.scipy.sparse.linalg import cg

    # CuPy 14 renamed `tol`.
    options = {"rtol" if "rtol" in inspect.signature(cg).parameters else "tol": 0.0, "atol": 0.0}
    return sides.on_cupy(
        lambda a, b: cg(a, b, maxiter=iterations, **options)[0], csr_matrix(a), cupy.asarray(b)
    )


def jax_cg(a, b, iterations):
    import jax
    from jax.experimental import sparse
    from jax.scipy.sparse.linalg import cg

    @jax.jit
    def solve(b, *matrix):
        rows = sparse.CSR(matrix, shape=a.shape)
        return cg(lambda x: sparse.csr_matvec(rows, x), b, tol=0.0, maxiter=iterations)[0]

    return sides.on_jax(solve, *map(sides.jax_array, (b, a.data, a.indices, a.indptr)))


def jax_cg_in_columns(a, b, iterations, *, by_diagonals):
    """The forms that Treadle itself copies a matrix to: its diagonals, or rows padded to one length."""
    import jax
    import jax.numpy as jnp
    from jax.scipy.sparse.linalg import cg

    n = len(b)
    if by_diagonals:
        offsets = list(map(int, a.todia().offsets))
        matrix = [[np.pad(a.diagonal(k), (max(-k, 0), max(k, 0))) for k in offsets]]

        def product(diagonals, x):
            reach = max(map(abs, offsets))
            padded = jnp.pad(x, reach)
            return sum(d * padded[reach + k :][:n] for d, k in zip(diagonals, offsets, strict=True))
    else:
        places = a.indptr[:-1] + np.arange(np.diff(a.indptr).max())[:, None]
        is_stored, places = places < a.indptr[1:], np.minimum(places, a.nnz - 1)
        matrix = [list(np.where(is_stored, a.data[places], 0)), list(a.indices[places])]

        def product(values, columns, x):
            pairs = zip(values, columns, strict=True)
            return sum(
                v * x.at[c].get(mode="promise_in_bounds", wrap_negative_indices=False) for v, c in pairs
            )

    @jax.jit
    def solve(b, *matrix):
        return cg(lambda x: product(*matrix, x), b, tol=0.0, maxiter=iterations)[0]

    return sides.on_jax(solve, *map(sides.jax_array, (b, *matrix)))


def cg_contest(machine, side, min_ratio, *, is_regular=True):
    # The CPU takes fewer iterations of the largest problems, of which SciPy needs seconds for 200.
    iterations = machine.pick(gpu=200, cpu=200 if side < 1024 else 40, small=10)
    a, b = (poisson if is_regular else finite_elements)(side), uniform(side * side).copy()

    def ours():
        return sides.on_treadle(
            lambda a, b: linalg.cg(a, b, rtol=0, maxiter=iterations).x, linalg.csr(a), td.resident(b)
        )

    form = "diagonals" if is_regular else "padded rows"
    on_gpu = {
        f"jax.jit, by {form}": lambda: jax_cg_in_columns(a, b, iterations, by_diagonals=is_regular),
        "jax.jit, cuSPARSE": lambda: jax_cg(a, b, iterations),
        "CuPy": lambda: cupy_cg(a, b, iterations),
    }
    on_cpu = {"SciPy": lambda: sides.on_host(scipy_cg, a, b, iterations)}
    if is_regular:
        on_cpu["SciPy, by diagonals"] = lambda: sides.on_host(scipy_cg, a.todia(), b, iterations)
    matrix = f"Poisson on {side} x {side}" if is_regular else f"finite elements on {len(b):,} points"
    return Contest(
        work=f"one of {iterations} iterations, f32 {matrix}",
        ours=ours,
        peers=machine.pick(gpu=on_gpu, cpu=on_cpu),
        expected=scipy_cg(a, b, iterations),
        # Far from convergence, rounding alone moves SciPy's own iterate for the irregular system by 7%.
        tolerance=1e-2 if is_regular else 0.15,
        units=iterations,
        min_ratio=min_ratio,
    )


@row("cg-small", tiers=TIERS)
def cg_small_row(machine):
    for side, on_cuda, on_gpu in [(16, 3, 1.5)] if machine.is_small else [(128, 3, 1.5), (512, 4.5, 3)]:
        yield cg_contest(machine, side, machine.pick(cuda=on_cuda, gpu=on_gpu, cpu=None))


@row("cg-large", tiers=TIERS)
def cg_large_row(machine):
    target = machine.pick(cuda=1.2, gpu=None, cpu=None)
    yield cg_contest(machine, machine.pick(gpu=2048, cpu=2048, small=64), target)
    yield cg_contest(machine, machine.pick(gpu=1448, cpu=1024, small=64), target, is_regular=False)
