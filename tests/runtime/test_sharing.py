"""`td.share`, and the order among Treadle's work and that of PyTorch, CuPy and JAX on the GPU."""

import contextlib
import gc
import os
import time
import weakref

import numpy as np
import pytest

import treadle as td
from tests.samples import failed, gather, ramp, same, saxpy, shift, total
from treadle import Array, f32, i32

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def test_on_the_cpu_each_side_sees_what_the_other_writes(tier):
    r = td.resident(ramp(6).reshape(2, 3))
    with td.using(prefer=["cpu"]):
        seen = np.from_dlpack(td.share(r))
    seen[0, 0] = 10
    shift(r.ravel(), 1.0)
    td.wait()
    same(seen, f32([[11, 2, 3], [4, 5, 6]]))
    r.write(ramp(6).reshape(2, 3))
    r.destroy()
    same(seen, ramp(6).reshape(2, 3))


def test_shared_memory_that_is_passed_beside_its_resident_is_refused(cpu):
    for _ in range(2):
        saxpy(1.0, ramp(4), r := td.zeros(4))
    with pytest.raises(TypeError, match="overlaps"):
        saxpy(1.0, np.from_dlpack(td.share(r)), r)


def test_what_cannot_be_shared_is_refused(cpu):
    with pytest.raises(TypeError, match=r"td\.resident"):
        td.share(ramp(4))
    with pytest.raises(TypeError, match="structs"):
        td.share(td.zeros(2, np.dtype([("a", f32), ("b", i32)])))
    with pytest.raises(TypeError, match="counts"):
        td.share(td.append_list(f32, 4))
    with pytest.raises(TypeError, match="from_dlpack"):
        np.asarray(td.share(shared := td.zeros(2)))
    with pytest.raises(ValueError, match="keep 2 elements"):
        shared.write(ramp(3))
    with pytest.raises(IndexError):
        td.share(failed())
    with pytest.raises(BufferError, match="read"):
        np.from_dlpack(td.share(td.zeros(2)), copy=True)
    with pytest.raises(TypeError, match="fuse"), td.fuse():
        td.share(td.zeros(2))


def test_a_read_only_resident_is_shared_read_only(cpu):
    (r := td.zeros(2)).make_read_only("it is a constant")
    assert not np.from_dlpack(td.share(r)).flags.writeable


@pytest.mark.filterwarnings("ignore::treadle.SequentialWarning")
def test_a_shared_resident_stays_on_cuda(cuda):
    @td.kernel
    def running(x: Array[f32]):
        for i in range(1, len(x)):
            x[i] += x[i - 1]

    r = td.full(4, 1.0)
    assert td.share(r).__dlpack_device__() == (2, 0)
    with td.using(prefer=None):
        running(r)
    with td.trace() as report:
        shift(r, 1.0)
    same(r, f32([2, 3, 4, 5]))
    assert report.uploads == 0 and r.__dlpack_device__() == (1, 0)


class Torch:
    def __init__(self):
        self.module = torch = pytest.importorskip("torch")
        if not torch.cuda.is_available():
            pytest.skip("this PyTorch has no CUDA")
        self.from_dlpack = torch.from_dlpack

    def array(self, values):
        return self.module.tensor(values, device="cuda")

    def to_host(self, array):
        return array.cpu().numpy()

    def side_stream(self):
        self.module.cuda.synchronize()
        return self.module.cuda.stream(self.module.cuda.Stream())

    def dawdle(self):
        self.module.cuda._sleep(400_000_000)


class CuPy:
    def __init__(self):
        self.module = cupy = pytest.importorskip("cupy")
        self.from_dlpack, self.array, self.to_host = cupy.from_dlpack, cupy.asarray, cupy.asnumpy
        body = "for (long long start = clock64(); clock64() - start < n;);"
        self._sleep = cupy.RawKernel(f'extern "C" __global__ void sleep(long long n) {{ {body} }}', "sleep")
        self._sleep((1,), (1,), (np.int64(0),))

    def side_stream(self):
        self.module.cuda.Device().synchronize()
        return self.module.cuda.Stream(non_blocking=True)

    def dawdle(self):
        self._sleep((1,), (1,), (np.int64(400_000_000),))


@pytest.fixture(params=[Torch, CuPy])
def library(request, cuda):
    return request.param()


@pytest.fixture(params=["default", "side"])
def stream(request, library):
    return library.side_stream if request.param == "side" else contextlib.nullcontext


@td.kernel
def slowly_add_two(x: Array[f32], trips: i32):
    for i in range(len(x)):
        two = f32(i)
        for _ in range(trips):
            two = two * 0.5 + 1.0
        x[i] += two


LONG = 40_000_000


def test_a_call_comes_between_the_librarys_work_and_the_host_does_not_wait(library, stream):
    x = library.array(np.zeros(64, f32))
    for trips in (99, 99, LONG):
        with stream():
            start = time.perf_counter()
            library.dawdle()
            x += 1
            x *= 2
            slowly_add_two(x, trips)
            queued = time.perf_counter() - start
            x *= 3
            found = library.to_host(x)
    same(found, np.full(64, ((2 + 2) * 3 * 2 + 4) * 3 * 6 + 12, f32))
    assert 4 * queued < time.perf_counter() - start


def test_a_program_and_a_fuse_scope_keep_that_order_too(library, stream):
    @td.program
    def twice(x):
        for _ in td.loop(max_iterations=2):
            slowly_add_two(x, LONG // 4)

    for _ in range(2):
        x = library.array(np.zeros(64, f32))
        with stream():
            library.dawdle()
            x += 1
            twice(x)
            x *= 2
            with td.fuse():
                slowly_add_two(x[1:], LONG // 4)
                shift(x[1:], 1.0)
            same(library.to_host(x * 1), f32([10] + [13] * 63))


def test_shared_memory_is_ordered_in_both_directions(library, stream):
    for trips in (99, LONG):
        slowly_add_two(r := td.zeros(64), trips)
        shared = td.share(r)
        with stream():
            slowly_add_two(r, trips)
            x = library.from_dlpack(shared)
            x *= 2
            library.dawdle()
            x += 1
            slowly_add_two(r, trips)
            x *= 2
            library.dawdle()
            x += 1
            same(r, np.full(64, 23, f32))


def test_shared_memory_lasts_while_either_side_holds_it(library):
    x = library.from_dlpack(td.share(r := td.full(1 << 20, 7.0)))
    r.destroy()
    td.wait()
    shift(other := td.zeros(1 << 20), 1.0)
    assert (library.to_host(x) == 7).all() and float(total(other)) == 1 << 20


def test_an_array_that_is_dropped_lasts_until_its_call_has_run(library):
    out = td.zeros(64)
    with library.side_stream():
        x = library.array(np.ones(64, f32))
    library.module.cuda.Device().synchronize() if isinstance(library, CuPy) else library.side_stream()
    slowly_add_two(out, LONG)
    saxpy(1.0, x, out)
    address = x.data.ptr if isinstance(library, CuPy) else x.data_ptr()
    del x
    gc.collect()
    fresh = [library.array(np.zeros(64, f32)) for _ in range(4)]
    assert address not in [x.data.ptr if isinstance(library, CuPy) else x.data_ptr() for x in fresh]
    same(out, np.full(64, 3, f32))


def test_views_of_a_librarys_array(library):
    values = ramp(48).reshape(6, 8)
    x = library.array(values)
    for view in (lambda a: a[1], lambda a: a[:, 3], lambda a: a.T[2, 1:], lambda a: a[2], lambda a: a[3]):
        shift(view(x), 100.0)
        view(values)[:] += 100
    same(library.to_host(x), values)
    same(td.sort_by(x.T[0]), np.sort(values.T[0]))


def test_a_failure_is_raised_by_the_first_call_after_the_device_reports_it(library):
    x, other = library.array(np.zeros(2, f32)), td.zeros(2)
    for _ in range(3):
        gather(td.zeros(4), td.resident([1, 9]), x)
        library.to_host(x)
        with pytest.raises(IndexError, match="index 9"):
            shift(other, 1.0)


def test_tensors_that_pytorch_does_not_share(cuda):
    torch = Torch().module
    x = torch.zeros(4, device="cuda")
    shift(x, 1.0), shift(x, 1.0)
    for wrong, words in [
        (x.clone().requires_grad_(), "detach"),
        (x.bfloat16(), "bfloat16"),
        (x.double(), "float64"),
        (x[:1].expand(4), "overlap"),
        (torch.complex(x, x).conj().imag, "resolve_neg"),
    ]:
        with pytest.raises(TypeError, match=words):
            shift(wrong, 1.0)
    gone = weakref.ref(x.untyped_storage())
    del x, wrong
    td.wait()
    assert gone() is None


def test_jax_arrays_are_read_only(cuda):
    jax = pytest.importorskip("jax")
    x = jax.device_put(ramp(1000), jax.devices("gpu")[0])
    with td.trace() as report:
        saxpy(2.0, x + 1, y := td.zeros(1000))
    assert (report.uploads, report.readbacks) == (0, 0)
    with pytest.raises(TypeError, match="read-only"):
        shift(x, 1.0)
    same(np.asarray(jax.numpy.from_dlpack(td.share(y))), 2 * ramp(1000) + 2)


@pytest.mark.filterwarnings("ignore::treadle.RecordingWarning")
def test_a_program_sees_the_present_contents_of_an_array_that_it_captures(library):
    weights = library.array(ramp(8))

    @td.program
    def weigh(y):
        saxpy(1.0, weights[::2] * 2, y)
        saxpy(1.0, weights[1::2], y)

    weigh(y := td.zeros(4))
    weights.fill_(1.0) if isinstance(library, Torch) else weights.fill(1.0)
    weigh(y)
    same(y, 2 * ramp(8)[::2] + ramp(8)[1::2] + 3)
