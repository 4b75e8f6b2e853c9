"""`matmul`: matrix products of tensors and of NumPy code, against BLAS."""

import numpy as np

import treadle as td
from benchmarks import sides
from benchmarks.contests import Contest, row, uniform
from treadle import nn

CHECKED_ROWS = 8


@td.jit
def multiplied(a, b):
    return a @ b


def of_arrays(machine, a, b):
    return sides.on_treadle(multiplied, machine.array(a), machine.array(b))


def of_tensors(machine, a, b):
    device = nn.Device(machine.tier)
    x, y = (device.tensor(each.T).T if np.isfortran(each) else device.tensor(each) for each in (a, b))

    @td.program
    def product():
        return x @ y

    return sides.on_treadle(product)


def cublas_product(a, b):
    import torch

    torch.backends.cuda.matmul.allow_tf32 = False
    return sides.on_torch(torch.matmul, sides.torch_array(a), sides.torch_array(b))


def product_contest(machine, work, a, b, min_ratio=None, ours=of_arrays):
    checked = np.linspace(0, len(a) - 1, CHECKED_ROWS).astype(int)
    return Contest(
        work=work,
        ours=lambda: ours(machine, a, b),
        peers=machine.pick(
            gpu={"cuBLAS": lambda: cublas_product(a, b)},
            cpu={"NumPy": lambda: sides.on_host(np.matmul, a, b)},
        ),
        expected=a[checked].astype(np.result_type(a, np.float64)) @ b,
        sample=lambda out: out[checked],
        flops=(8 if a.dtype.kind == "c" else 2) * a.size * (b.size // len(b)),
        min_ratio=min_ratio,
    )


@row("matmul", tiers=("cuda", "webgpu", "cpu"))
def matmul_row(machine):
    n = machine.pick(gpu=4096, cpu=1024, small=64)
    a, b = np.array(uniform(n, n)), np.array(uniform(n, n, seed=1))
    small = np.array(uniform(n // 8, n // 8))
    for x, y, target in ((a, b, 0.85), (small, small.copy(), 0.6)):
        target = machine.pick(cuda=target, gpu=None, cpu=target)
        yield product_contest(machine, f"{len(x)}³ f32 tensors", x, y, target, of_tensors)
        yield product_contest(machine, f"{len(x)}³ f32", x, y, target)
    yield product_contest(machine, f"{n}³ tensors, a @ b.T", a, b.T, ours=of_tensors)
    yield product_contest(machine, f"{n}³ tensors, a.T @ b", a.T, b, ours=of_tensors)
    if machine.tier != "webgpu":
        for x, y, target in ((a, b, 0.85), (small, small, 0.6)):
            wide = x.astype(np.float64), y.astype(np.float64)
            yield product_contest(machine, f"{len(x)}³ f64", *wide, machine.pick(gpu=None, cpu=target))
        yield product_contest(machine, f"{n}³ complex128", a + 1j * b.astype(float), b - 1j * a.astype(float))
        tall = np.array(uniform(4 * n, 4 * n), np.float64)
        yield product_contest(machine, f"{4 * n}² f64 by a vector", tall, tall[0].copy())
