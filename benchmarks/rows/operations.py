"""The operations on `i32`: `scan`, `histogram`, `compact` and `sort`."""

import functools

import numpy as np

import treadle as td
from benchmarks import sides
from benchmarks.contests import Contest, row
from benchmarks.rows.streaming import stream_length

TIERS = ("cuda", "webgpu", "cpu")
BINS = 256


@functools.lru_cache(maxsize=1)
def integers(n):
    return np.random.default_rng(0).integers(-(2**31), 2**31, n, np.int32)


def is_positive(value):
    return value > 0


def torch_side(function, x):
    import torch

    return sides.on_torch(functools.partial(function, torch), sides.torch_array(x))


def cupy_side(function, x):
    import cupy

    return sides.on_cupy(functools.partial(function, cupy), cupy.asarray(x))


def numpy_side(function, x):
    return sides.on_host(functools.partial(function, np), x)


def numba_side(name, x, *args):
    """A loop of `numba_peers`, which is given its result's memory. One in parts has a part for each core."""
    import numba

    from benchmarks.loops import numba_peers

    parts = [numba.get_num_threads()] if name.endswith("_in_parts") else []
    peer = sides.in_numba(getattr(numba_peers, name), parallel=bool(parts))
    return sides.on_host(peer, x, *(args or [np.empty_like(x)]), *parts)


def numba_peers(name, x):
    return {
        "Numba": lambda: numba_side(name, x),
        "Numba, parallel": lambda: numba_side(f"{name}_in_parts", x),
    }


def cumulative(library, x):
    """Every peer would otherwise widen to 64 bits, and write twice as much."""
    return library.cumsum(x, 0, dtype=library.int32)


def counting(library, x):
    return library.bincount(x, minlength=BINS)


def masking(library, x):
    return x[x > 0]


def sorting(library, x):
    return library.sort(x)


def peers_for(machine, function, x, *, gpu=None, cpu=None):
    """The same spelling in each library, beside any faster one that a library has."""
    on_gpu = {"PyTorch": lambda: torch_side(function, x), "CuPy": lambda: cupy_side(function, x)}
    return machine.pick(
        gpu=on_gpu | (gpu or {}), cpu={"NumPy": lambda: numpy_side(function, x)} | (cpu or {})
    )


@row("scan", tiers=TIERS)
def scan_row(machine):
    x = integers(stream_length(machine))
    yield Contest(
        work=f"inclusive scan of {len(x):,} i32",
        ours=lambda: sides.on_treadle(td.inclusive_scan, machine.array(x)),
        peers=peers_for(machine, cumulative, x, cpu=numba_peers("scan", x)),
        expected=cumulative(np, x),
        bytes=2 * x.nbytes,
        min_ratio=machine.pick(cuda=1.25, gpu=None, cpu=1.0),
    )


@row("histogram", tiers=TIERS)
def histogram_row(machine):
    x = integers(stream_length(machine)) & (BINS - 1)
    in_numba = {"Numba, parallel": lambda: numba_side("histogram_in_parts", x, BINS)}
    histc = {"PyTorch histc": lambda: torch_side(lambda torch, x: torch.histc(x, BINS, 0, BINS), x)}
    yield Contest(
        work=f"{len(x):,} i32 into {BINS} bins",
        ours=lambda: sides.on_treadle(td.histogram, machine.array(x), BINS),
        peers=peers_for(machine, counting, x, gpu=histc, cpu=in_numba),
        expected=counting(np, x),
        bytes=x.nbytes,
        min_ratio=machine.pick(cuda=2.9, gpu=None, cpu=1.0),
    )


@row("compact", tiers=TIERS)
def compact_row(machine):
    x = integers(stream_length(machine))
    compress = {"np.compress": lambda: numpy_side(lambda np, x: np.compress(x > 0, x), x)}
    yield Contest(
        work=f"keep the positive half of {len(x):,} i32",
        ours=lambda: sides.on_treadle(td.compact, machine.array(x), is_positive),
        peers=peers_for(machine, masking, x, cpu=compress | numba_peers("compact", x)),
        expected=np.compress(x > 0, x),
        bytes=1.5 * x.nbytes,
        min_ratio=machine.pick(cuda=3.3, gpu=None, cpu=1.0),
    )


@row("sort", tiers=TIERS)
def sort_row(machine):
    x = integers(stream_length(machine))
    if not machine.is_gpu:
        yield Contest(
            work=f"stable argsort of {len(x):,} i32",
            ours=lambda: sides.on_treadle(td.argsort, x),
            peers={"NumPy": lambda: numpy_side(lambda np, x: np.argsort(x, kind="stable"), x)},
            expected=np.argsort(x, kind="stable"),
        )
    with_indices = {"PyTorch": lambda: torch_side(lambda torch, x: torch.sort(x).values, x)}
    yield Contest(
        work=f"sort {len(x):,} i32",
        ours=lambda: sides.on_treadle(td.sort_by, machine.array(x)),
        peers=peers_for(machine, sorting, x, gpu=with_indices),
        expected=np.sort(x),
        min_ratio=machine.pick(cuda=0.95, gpu=None, cpu=1.0),
    )
