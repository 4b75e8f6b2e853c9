"""How each library waits and hands over a result.

Each function makes the side whose step is `function(*args)`. Its result is what that returns, or `output` for
a function that works in place.
"""

import functools
import os

import numpy as np

import treadle as td
from benchmarks.contests import Side

# JAX would otherwise take three quarters of the GPU's memory from the other sides.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def _side(function, args, output, wait, to_host):
    step = functools.partial(function, *args)
    return Side(step, wait, lambda first: to_host(first if output is None else output))


def on_treadle(function, *args, output=None):
    return _side(function, args, output, lambda last: td.wait(), np.asarray)


def on_host(function, *args, output=None):
    """For NumPy, SciPy, Numba, and any other step that waits by itself."""
    return _side(function, args, output, lambda last: None, np.asarray)


def on_torch(function, *args, output=None):
    import torch

    def wait(last):
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    return _side(function, args, output, wait, lambda tensor: tensor.detach().cpu().numpy())


def on_cupy(function, *args, output=None):
    import cupy

    return _side(function, args, output, lambda last: cupy.cuda.Device().synchronize(), cupy.asnumpy)


def on_jax(function, *args):
    import jax

    return _side(function, args, None, jax.block_until_ready, np.asarray)


def torch_array(values):
    import torch

    return torch.from_numpy(np.array(values)).cuda()


def jax_array(values):
    """It fails where JAX has no GPU, rather than be timed on the CPU."""
    import jax

    return jax.device_put(values, jax.devices("gpu")[0])


def in_numba(function, *, parallel=True):
    import numba

    return numba.njit(parallel=parallel, fastmath=True, error_model="numpy")(function)


def as_cuda_graph(step, *args):
    """The side that replays what a PyTorch step launches. The step runs a few times first."""
    import torch

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        first = step(*args).detach().clone()
        step(*args)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        step(*args)
    # The graph has only the addresses of the step's tensors, so the side must keep them alive.
    return on_torch(lambda *kept: graph.replay(), step, args, output=first)
