"""Rows that the host bounds: `call`, `read` and `transfer`."""

import functools

import treadle as td
from benchmarks import sides
from benchmarks.contests import Contest, row, uniform
from benchmarks.rows import streaming

TINY = 256


@row("call")
def call_row(machine):
    in_numba = {
        "Numba": functools.partial(streaming.numba_saxpy, parallel=False),
        "Numba, parallel": streaming.numba_saxpy,
    }
    yield streaming.saxpy_contest(
        machine,
        TINY,
        work=f"saxpy on {TINY} f32, sustained",
        rivals=machine.pick(gpu=None, cpu=in_numba),
        bytes=None,
        min_ratio=machine.pick(cuda=1.2, gpu=None, cpu=None),
        max_seconds=machine.pick(gpu=None, cpu=2.5e-6),
    )


@row("read", tiers=("cuda", "webgpu"))
def read_row(machine):
    x = uniform(TINY)
    yield Contest(
        work=f"sum {TINY} f32, then read the Scalar",
        ours=lambda: sides.on_treadle(lambda x: float(streaming.total(x)), td.resident(x)),
        peers={"PyTorch": lambda: sides.on_host(lambda x: x.sum().item(), sides.torch_array(x))},
        expected=streaming.tree_sum(x),
        is_exact=True,
        min_ratio=machine.pick(cuda=1.0, gpu=None, cpu=None),
    )


def on_device(values):
    """A Resident goes to the device at its first use, which here leaves its values as they are."""
    made = td.resident(values)
    streaming.saxpy(0.0, td.zeros_like(made), made)
    return made


@row("transfer", tiers=("cuda", "webgpu", "webgl2"))
def transfer_row(machine):
    x = uniform(streaming.stream_length(machine))
    size = f"{x.nbytes / 2**20:g} MiB"

    def upload():
        target = on_device(uniform(len(x), seed=1))

        def step():
            target.write(x)
            td.wait()

        return sides.on_treadle(step, output=target)

    def torch_upload():
        import torch

        return sides.on_torch(torch.empty(len(x), device="cuda").copy_, torch.from_numpy(x.copy()))

    yield Contest(
        work=f"{size} up, from ordinary memory",
        ours=upload,
        peers={"PyTorch": torch_upload},
        expected=x,
        is_exact=True,
        bytes=x.nbytes,
        min_bandwidth=machine.pick(cuda=12e9, gpu=None, cpu=None),
    )
    yield Contest(
        work=f"{size} down, into a new array",
        ours=lambda: sides.on_treadle(on_device(x).read),
        peers={"PyTorch": lambda: sides.on_torch(sides.torch_array(x).cpu)},
        expected=x,
        is_exact=True,
        bytes=x.nbytes,
        min_bandwidth=machine.pick(cuda=12e9, gpu=None, cpu=None),
    )
