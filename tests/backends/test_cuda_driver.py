"""What only the CUDA tier has: its ways of running loops, its memory, and its faults. It needs the GPU."""

import asyncio
import sys
import threading

import numpy as np
import pytest

import treadle as td
from tests.backends.test_cuda_code import descend
from tests.processes import run_with_samples
from tests.samples import gather, placed, ramp, same, saxpy, shift, total
from treadle import Array, Fixed, f32, i32, u8
from treadle.backends.cuda import discovery, state
from treadle.backends.cuda.passes import planning
from treadle.errors import Declined
from treadle.runtime.settings import current
from treadle.runtime.tiers import driver_for


@pytest.fixture(params=["cooperative", "graph"])
def looping(request, cuda, monkeypatch):
    """Makes the same small loops run in each of the two ways."""
    if request.param == "graph":
        monkeypatch.setattr(planning, "_LARGEST_COOPERATIVE", -1)
    return lambda function: td.program(getattr(function, "__wrapped__", function))


def on_both(program, *arrays):
    """Gives what the program returns and leaves in its arrays, on CUDA and on the CPU."""
    outcomes = []
    for tier in ("cuda", "cpu"):
        with td.using(prefer=[tier]), td.trace() as report:
            returned = program(*(given := list(map(td.resident, arrays))))
        assert (report.tier, report.readbacks, report.peeks) == (tier, 0, 0)
        outcomes.append([np.asarray(each.read()).tobytes() for each in (*given, *(returned or ()))])
    return outcomes


@pytest.mark.parametrize("n", [3, 700, 5000, 70_001])
def test_a_loop_gives_the_bits_of_the_cpu(looping, n, monkeypatch):
    r = np.float32(np.sin(np.arange(n)))
    ours, theirs = on_both(looping(descend), r * 0, r, r, r * 0)
    assert ours == theirs


@td.kernel
def log_step(history: Array[f32], count: Array[i32], value: f32) -> f32:
    history[count[0] % len(history)] = value
    count[0] += 1
    return history[0]


@td.kernel
def rotate(x: Array[f32], out: Array[f32]):
    for i in range(len(out)):
        out[i] = x[(i + 1777) % len(x)] * 0.5 + 1.0


def test_nested_loops_branches_and_serial_code_that_writes(looping):
    def nested(x, y, history, count):
        trips = 0
        for outer in td.loop(max_iterations=7):
            for inner in td.loop(max_iterations=1000):
                rotate(x, y)
                rotate(y, x)
                trips += 1
                if inner >= outer:
                    break
            if outer % 2 == 0:
                shift(x, log_step(history, count, total(x)) / 1e4)
        return trips, total(x)

    ours, theirs = on_both(looping(nested), ramp(9000), ramp(9000), ramp(3), np.zeros(1, i32))
    assert ours == theirs


def test_a_loop_that_ends_early_costs_only_the_trips_that_ran(looping):
    def count_up(x):
        for _ in td.loop(lambda: total(x) < 5 * len(x), max_iterations=2**31 - 1):
            shift(x, 1.0)

    looping(count_up)(x := td.zeros(5000))
    same(x, np.full(5000, 5, f32))


@td.kernel
def advance(index: Array[i32]):
    for i in range(len(index)):
        index[i] += 1


def test_a_failure_ends_a_loop_in_every_workgroup(looping):
    def walk(values, index, out):
        for _ in td.loop(max_iterations=2**31 - 1):
            gather(values, index, out)
            advance(index)

    index = np.zeros(20_000, i32)
    index[12_345] = 3
    looping(walk)(td.zeros(10), td.resident(index), td.zeros(len(index)))
    with pytest.raises(IndexError, match="index 10, length 10"):
        td.wait()


def test_subnormals_are_kept(cuda):
    @td.kernel
    def scatter(index: Array[i32], terms: Array[f32], out: Array[f32]):
        for i in td.unordered(len(index)):
            out[index[i]] += terms[i]

    tiny = np.float32(1e-42) * ramp(100)
    saxpy(0.5, tiny, y := tiny.copy())
    same(y, np.float32(0.5) * tiny + tiny)
    scatter(np.arange(100, dtype=i32) % 2, tiny, out := np.zeros(2, f32))
    same(out, tiny.reshape(50, 2).sum(axis=0))


def test_an_array_may_be_larger_than_four_gibibytes(cuda):
    @td.kernel
    def number(x: Array[td.f64]):
        for i in range(len(x)):
            x[i] = i

    n = (1 << 29) + 1001
    if driver_for("cuda", current()).context.memory_bytes < 4 * 8 * n:
        pytest.skip("the GPU is too small")
    number(x := td.zeros(n, td.f64))
    assert float(x[-1]) == int(td.argmax(x)) == n - 1
    assert float(td.sum(x)) == pytest.approx(n * (n - 1) // 2, rel=1e-14)


def test_arguments_larger_than_a_kernel_takes_by_value(cuda):
    @td.kernel
    def look_up(table: Fixed[f32, 1100], out: Array[f32]):
        for i in range(len(out)):
            out[i] = table[0] + table[1099]

    look_up(ramp(1100), out := np.zeros(3, f32))
    same(out, np.full(3, 1099, f32))


@pytest.mark.parametrize("n", [0, 1, 65_537, 3 << 20, (70 << 20) + 3])
def test_transfers_of_any_size_keep_their_order(cuda, n):
    @td.kernel
    def touch(x: Array[u8]):
        for i in range(min(len(x), 1)):
            x[i] = x[i]

    first, second = np.random.default_rng(n).integers(0, 256, (2, n), np.uint8)
    touch(r := td.resident(first))
    earlier = r.read_async()
    r.write(second)
    same(r, second)
    same(asyncio.run(earlier), first)


def test_more_scalars_than_there_was_room_for(cuda):
    x = placed(ramp(4))
    sums = [total(x) for _ in range(state._FIRST_NUMBER_WORDS)]
    assert {float(each) for each in sums[::97]} == {6} and float(sums[0] + sums[-1]) == 12


def test_more_calls_that_may_fail_than_there_are_fault_words(cuda):
    values, good, bad, out = placed(ramp(4)), td.zeros(2, i32), td.full(2, 7), td.zeros(2)
    for call in range(20_000):
        gather(values, bad if call == 9000 else good, td.zeros(2) if call == 9000 else out)
    with pytest.raises(IndexError, match="index 7"):
        td.wait()
    same(out, np.zeros(2, f32))


def test_running_out_of_memory_harms_nothing(cuda, tmp_path):
    script = """
        small, held = placed(ramp(4)), []
        from treadle.runtime.settings import current
        from treadle.runtime.tiers import driver_for

        driver = driver_for("cuda", current())
        for nbytes in (1 << 46, driver.context.memory_bytes - 4096):
            try:
                held.append(driver.allocate(nbytes, 4))
            except MemoryError:
                print("MemoryError")
        shift(small, 1.0)
        print(small.read())
    """
    done = run_with_samples(tmp_path, script, TREADLE_PREFER="cuda")
    assert (done.stdout, done.stderr) == ("MemoryError\nMemoryError\n[1. 2. 3. 4.]\n", "")


def test_a_lost_device_marks_what_it_held(cuda, tmp_path):
    script = """
        from treadle.runtime.settings import current
        from treadle.runtime.tiers import driver_for

        x = placed(ramp(4))
        sum_of_x = total(x)
        context = driver_for("cuda", current()).context
        for use in (lambda: context.fail("a kernel", 700), x.read, sum_of_x.read):
            try:
                use()
            except td.DeviceError as error:
                print("error 700" in str(error))
        with td.using(prefer=["cpu"]):
            x.write(ramp(4))
            print(total(x).read())
    """
    assert run_with_samples(tmp_path, script, TREADLE_PREFER="cuda").stdout == "True\nTrue\nTrue\n6.0\n"


def test_a_thread_that_has_never_used_cuda(cuda):
    def work():
        with td.using(prefer=["cuda"]):
            shift(x, 1.0)

    shift(x := td.zeros(4), 1.0)
    shift(x, 1.0)
    for thread in (threads := [threading.Thread(target=work) for _ in range(8)]):
        thread.start()
    for thread in threads:
        thread.join()
    same(x, np.full(4, 10, f32))


DECLINES = """
        try:
            with td.using(prefer=["cuda"], cuda_device=DEVICE):
                shift(td.zeros(2), 1.0)
        except td.TierError as error:
            print(error.reasons["cuda"], flush=True)
"""


@pytest.mark.parametrize(
    ("device", "variables", "reason"), [(0, {"CUDA_VISIBLE_DEVICES": ""}, "VISIBLE"), (99, {}, "device 99")]
)
def test_a_device_that_is_not_visible_is_declined(cuda, tmp_path, device, variables, reason):
    assert reason in run_with_samples(tmp_path, DECLINES.replace("DEVICE", str(device)), **variables).stdout


def test_an_old_driver_or_gpu_is_declined():
    with pytest.raises(Declined, match=r"CUDA 12\.2; install version 550"):
        discovery.require_version(12020)
    with pytest.raises(Declined, match=r"6\.1, and 7\.0"):
        discovery.require_capability("a GPU", 6, 1)


@pytest.mark.parametrize(
    ("visible", "count"), [(None, 2), ("1", 1), ("1, 0", 2), ("0,7,1", 1), ("GPU-8f", 1), ("-1", 0), ("", 0)]
)
def test_a_look_counts_the_visible_devices(monkeypatch, visible, count):
    monkeypatch.setattr(discovery, "_installed_models", lambda: [("a GPU", 8, 6, 12040)] * 2)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    if not count:
        with pytest.raises(Declined, match="CUDA_VISIBLE_DEVICES"):
            discovery.look_at(0)
    else:
        assert [bool(discovery.look_at(at)) for at in range(3)] == [at < count for at in range(3)]


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_only_a_call_starts_cuda_and_a_later_child_is_declined(cuda, tmp_path):
    script = f"""
        import ctypes, os
        from treadle.backends.cuda.discovery import DRIVER_LIBRARY

        def in_child(work):
            if not (child := os.fork()):
                work()
                os._exit(0)
            os.waitpid(child, 0)

        def try_to_call():
            DEVICE = 0{DECLINES.replace(chr(10), chr(10) + "    ")}
        assert td.adapters()[0].available and "cuda: yes" in shift.explain(td.zeros(2), 1.0)
        shift(ramp(9), 1.0)
        in_child(lambda: print(ctypes.CDLL(DRIVER_LIBRARY).cuInit(0), flush=True))
        try_to_call()
        in_child(try_to_call)
    """
    first, second = run_with_samples(tmp_path, script).stdout.splitlines()
    assert first == "0" and "fork" in second


@pytest.mark.parametrize("wait", ["td.wait()", "x.read()", "float(total(x))"])
def test_ctrl_c_ends_a_wait(cuda, tmp_path, wait):
    script = f"""
        import signal, threading, time
        from tests.keyboard import press_ctrl_c

        @td.kernel
        def churn(x: Array[f32], n: i32):
            for i in range(len(x)):
                for _ in range(n):
                    x[i] = x[i] * 0.5 + 1.0

        signal.signal(signal.SIGINT, signal.default_int_handler)
        churn(x := td.zeros(32), 1)
        {wait}
        churn(x, 400_000_000)
        threading.Timer(0.05, press_ctrl_c).start()
        start = time.perf_counter()
        try:
            {wait}
        except KeyboardInterrupt:
            interrupted = time.perf_counter() - start
        print(float(total(x)), 2 * interrupted < time.perf_counter() - start)
    """
    assert run_with_samples(tmp_path, script, TREADLE_PREFER="cuda").stdout == "64.0 True\n"


def test_blocks_that_atomics_may_crowd_are_aligned_and_can_be_freed(cuda):
    driver = driver_for("cuda", current())
    driver.context.enter()
    sizes = [512, 16 << 10, 4096, 65 << 10, 1 << 20]
    addresses = list(map(driver.pool.take, sizes))
    assert not any(addresses[at] % (16 << 10) for at in (1, 3, 4))
    for pair in zip(addresses, sizes, strict=True):
        driver.pool.give(*pair)
    driver.trim()
    assert total(td.resident(np.ones(1 << 14, np.float32))).read() == 1 << 14
