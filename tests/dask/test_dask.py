"""`treadle.dask` against one machine, in this process and on a cluster of two on loopback."""

import os
from pathlib import Path

import numpy as np
import pytest

import treadle as td
from tests.processes import EMULATOR, run_script
from tests.samples import same
from treadle import Array, f32

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
tdd = pytest.importorskip("treadle.dask")


@pytest.fixture(autouse=True)
def in_this_thread():
    with dask.config.set(scheduler="synchronous"), td.using(prefer=["cpu"]):
        yield


def rough(shape, dtype=np.float32):
    """Of many sizes and both signs, so that any other order of additions shows."""
    random = np.random.default_rng(5)
    return (random.normal(size=shape) * 10.0 ** random.integers(-3, 4, shape)).astype(dtype)


def tree(values, combine=np.add):
    while len(values) > 1:
        even = len(values) & ~1
        values = np.concatenate([combine(values[0:even:2], values[1:even:2]), values[even:]])
    return values[0]


def uneven(length, pieces, seed):
    cuts = np.sort(np.random.default_rng(seed).integers(0, length + 1, pieces - 1))
    return (tuple(np.diff([0, *cuts, length]).tolist()),)


@pytest.mark.parametrize("seed", range(8))
def test_any_chunks_give_the_tree(seed):
    values = rough([1, 2, 37, 64, 100, 1000, 1025, 4099][seed])
    lazy = da.from_array(values, uneven(len(values), 2 + 7 * seed, seed))
    same(tdd.sum(lazy).compute(), tree(values))
    expected = np.float32(3) - tree(values, np.subtract)
    same(tdd.reduce(lazy, 3.0, lambda a, b: a - b).compute(), expected)


def test_every_tier_gives_those_bits(compute_tier):
    values = rough(300)
    same(tdd.sum(da.from_array(values, 96)).compute(), tree(values))
    same(tdd.reduce(da.from_array(values, 96), 0.0, lambda a, b: a + b).compute(), tree(values))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.uint8, bool])
@pytest.mark.parametrize(("shape", "chunks"), [((), ()), ((0,), 1), ((13, 7), (4, 3)), ((3, 0), 2)], ids=str)
def test_sums_of_any_shape_and_type(dtype, shape, chunks):
    values = np.asarray(abs(rough(shape, np.float64)) % 200).astype(dtype)
    lazy = tdd.sum(da.from_array(values, chunks))
    expected = np.asarray(td.sum(values.ravel()))
    assert (lazy.shape, lazy.dtype) == ((), expected.dtype)
    same(lazy.compute(), expected)


def test_chunks_of_unknown_length():
    values = rough(500)
    lazy = da.from_array(values, 60)
    same(tdd.sum(lazy[lazy > 0]).compute(), tree(values[values > 0]))
    same(tdd.sum(lazy[lazy > 1e9]).compute(), np.float32(0))


@td.struct
class Span:
    low: f32
    high: f32


def test_reducing_matrices_structs_and_nothing():
    steps = np.eye(2, dtype=np.float32) + rough((50, 2, 2)) / np.float32(1e4)
    product = tdd.reduce(da.from_array(steps, (7, 1, 2)), td.eye(2), lambda a, b: a @ b)
    same(product.compute(), np.asarray(td.reduce(steps, td.eye(2), lambda a, b: a @ b)))

    spans = rough((50, 2)).view(Span.dtype).ravel()
    hull = tdd.reduce(
        da.from_array(spans, 9), Span(0.0, 0.0), lambda a, b: Span(min(a.low, b.low), max(a.high, b.high))
    ).compute()
    assert (hull["low"], hull["high"]) == (spans["low"].min(), spans["high"].max())
    assert tdd.reduce(da.zeros(0, dtype=np.int32), 7, lambda a, b, c: a * b + c, args=(1,)).compute() == 7


def test_histograms():
    values = np.random.default_rng(0).integers(0, 100, 1000).astype(np.int32)
    lazy = da.from_array(values, uneven(1000, 40, 0))
    same(tdd.histogram(lazy, 100).compute(), np.bincount(values, minlength=100).astype(np.uint32))
    expected = np.bincount(values % 7).astype(np.uint32)
    same(tdd.histogram(lazy, 7, lambda v, m: v % m, args=(7,)).compute(), expected)
    same(tdd.histogram(lazy, 7, lazy.rechunk(300) % 7).compute(), expected)
    with pytest.raises(IndexError):
        tdd.histogram(lazy, 99).compute()


def test_nothing_is_computed_early_but_mistakes_are_raised_early():
    def explode(block):
        raise ZeroDivisionError

    lazy = da.zeros(8, chunks=4, dtype=np.float32).map_blocks(explode, meta=np.empty(0, np.float32))
    with pytest.raises(ZeroDivisionError):
        (tdd.sum(lazy) + 1).compute()
    with pytest.raises(TypeError, match="takes a Dask array"):
        tdd.sum(np.ones(3))
    with pytest.raises(td.CompileError):
        tdd.reduce(lazy, 0.0, lambda a, b: str(a))
    with pytest.raises(TypeError):
        tdd.histogram(lazy, 4)
    with pytest.raises(ValueError, match="one element for each"):
        tdd.histogram(lazy, 4, np.zeros(7, np.int32))


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    distributed = pytest.importorskip("distributed")
    if EMULATOR == "wine":
        pytest.skip("Dask's LocalCluster never finishes starting under Wine")
    with (
        dask.config.set({"temporary-directory": str(tmp_path_factory.mktemp("dask"))}),
        distributed.LocalCluster(
            host="127.0.0.1",
            n_workers=2,
            threads_per_worker=2,
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            memory_limit=0,
            silence_logs=50,
            env={"TREADLE_PREFER": "cpu"},
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as made,
    ):
        yield made


def test_a_cluster_gives_one_machines_bits_though_a_worker_is_killed(client, tmp_path):
    factor, fuse = 1.5, tmp_path / "fuse"

    @td.kernel
    def bend(x: Array[f32], out: Array[f32]) -> None:
        for i in range(len(x)):
            out[i] = x[i] * factor + 1.0

    def bent(block, block_id=None):
        if block_id == (5,) and not Path(fuse).exists():
            Path(fuse).touch()
            os._exit(1)
        bend(block, out := np.empty_like(block))
        return out

    values = rough(20_000)
    lazy = da.from_array(values, uneven(len(values), 12, 1)).map_blocks(bent, meta=values[:0])
    results = [
        tdd.sum(lazy),
        tdd.reduce(lazy, 0.0, lambda a, b: a - b),
        tdd.histogram(lazy, 2, lambda v: v > factor),
    ]
    summed, reduced, counts = client.compute(results, sync=True)
    expected = values * np.float32(factor) + np.float32(1)
    assert fuse.exists()
    same(summed, tree(expected))
    same(reduced, -tree(expected, np.subtract))
    assert counts.tolist() == [(expected <= factor).sum(), (expected > factor).sum()]


def test_workers_run_a_script_whose_file_is_gone(client, tmp_path):
    script = """
        import os, dask.array as da, distributed, treadle.dask

        @td.kernel
        def square(x: Array[f32]) -> None:
            for i in range(len(x)):
                x[i] *= x[i]

        @td.program
        def fourth(x):
            square(y := td.copy(x))
            square(y)
            return y

        powers = da.arange(6, chunks=2, dtype="f4").map_blocks(fourth, meta=np.empty(0, "f4"))
        largest = treadle.dask.reduce(powers, 0.0, lambda a, b: max(a, b))
        os.remove(__file__)
        with distributed.Client(os.environ["SCHEDULER"]):
            print(powers.compute().tolist(), largest.compute())
    """
    done = run_script(tmp_path, script, SCHEDULER=client.scheduler.address)
    assert done.stdout == "[0.0, 1.0, 16.0, 81.0, 256.0, 625.0] 625.0\n"
