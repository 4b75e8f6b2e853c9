"""Ctrl-C during one long call on the CPU tier, and loops that are long enough to look for it."""

import numpy as np
import pytest

import treadle as td
from tests.processes import EMULATOR, run_with_samples
from treadle import Array, i32, i64, u32

SCRIPT = """
import os, signal, threading, time, warnings
from tests.keyboard import press_ctrl_c

warnings.simplefilter("ignore", td.SequentialWarning)
signal.signal(signal.SIGINT, signal.default_int_handler)
slowdown = int(os.environ["SLOWDOWN"])

@td.kernel
def endless(x: Array[i32], n: i32):
    while x[0] < n:
        x[0] = (x[0] + 1) % 1000

@td.kernel
def in_order(x: Array[i32], n: i32):
    for i in range(td.i64(n) * n):
        x[0] = x[0] * x[0] + 1

@td.kernel
def searching(x: Array[i32], n: i32):
    for _ in range(n):
        for j in range(n):
            x[0] = (x[0] + 1) % 50
            if j > 5000 + x[1]:
                break

@td.kernel
def nested(x: Array[i32], n: i32):
    for i in range(n):
        for j in range(n):
            for k in range(len(x) // 1000):
                x[k] = x[k + 1] * x[k] + 1

@td.kernel
def churn(x: Array[i32], n: i32):
    for i in range(len(x)):
        for _ in range(n):
            x[i] = x[i] * x[i] + 1

@td.kernel
def last_iteration(x: Array[i32], n: i32):
    for i in range(len(x)):
        v = x[i]
        while n > 0 and i == len(x) - 1 and v != 2:
            v = v * v | 1
        x[i] = v

@td.kernel
def flat(x: Array[i32], n: i32):
    most = td.f64(0)
    for i in range(n):
        most = max(most, abs(np.tan(np.sin(td.f64(i)))) ** 1.5)
    x[0] = 77 + (most > 0)

@td.kernel
def step(x: Array[i32]):
    for i in range(len(x)):
        x[i] = x[i] * x[i] + 1

@td.program
def rounds(x: Array[i32], n: i32):
    for _ in td.loop(lambda: n > 0, max_iterations=2**31 - 1):
        step(x)

def interrupt(start):
    # Processor time measures the call's own progress, however busy the machine is.
    while time.process_time() < start + 0.1 * slowdown:
        time.sleep(0.01)
    sent.append(time.process_time())
    press_ctrl_c()

def sized(x, n):
    # With its length known, a short inner loop has no polls of its own.
    churn(x, int(n))

x, sent, threads = td.zeros(4096, i32), [], int(os.environ["TREADLE_NUM_THREADS"])
for work in map(globals().get, os.environ["WORK"].split()):
    work(x, td.scalar(0, i32))
    x.fill(0)
    threading.Thread(target=interrupt, args=[time.process_time()]).start()
    try:
        work(x, td.scalar(2**31 - 1, i32))
    except KeyboardInterrupt:
        print(time.process_time() - sent[-1] < threads * slowdown, x.read()[0] != 78)
    x.fill(2)
    step(x)
    assert (x.read() == 5).all()
"""


@pytest.mark.parametrize(
    ("threads", "names"),
    [
        (1, "endless in_order searching nested churn last_iteration flat rounds sized"),
        (2, "last_iteration rounds"),
    ],
)
def test_ctrl_c_ends_any_long_call_within_a_second_and_later_calls_work(tmp_path, threads, names):
    settings = {"TREADLE_PREFER": "cpu", "TREADLE_NUM_THREADS": threads}
    slowdown = 15 if EMULATOR == "qemu" else 1
    done = run_with_samples(
        tmp_path, SCRIPT, WORK=names, SLOWDOWN=slowdown, timeout=120 * slowdown, **settings
    )
    assert done.stdout == "True True\n" * len(names.split())


@pytest.mark.parametrize(
    ("dtype", "start"), [(i32, -5), (i32, 2**31 - 1 - 3 * 10**6), (u32, 2**32 - 1 - 3 * 10**6), (i64, 2**40)]
)
def test_a_loop_that_is_cut_into_strips_makes_each_trip_once(cpu, dtype, start):
    @td.kernel
    def add_up(ends: Array[dtype], out: Array[i64]):
        for i in range(len(out)):
            total = i64(i)
            for k in range(ends[0], ends[1]):
                if k % 4 == 1:
                    continue
                total += i64(k - ends[0])
            out[i] = total

    add_up(np.array([start, start + 3 * 10**6], dtype), out := np.zeros(2, np.int64))
    trips = np.arange(3 * 10**6)
    assert out.tolist() == [trips[(trips + start) % 4 != 1].sum() + i for i in range(2)]


def test_a_loop_that_breaks_out_of_a_strip_stops_there(cpu):
    @td.kernel
    def add_up(stops: Array[i32], out: Array[i64]):
        for i in range(len(out)):
            total = i64(0)
            for k in range(-5, stops[0]):
                if k == stops[i]:
                    break
                total += k
            out[i] = total

    stops = [2**21, -5, 0, 2**20 + 3, *range(10**5, 2 * 10**6, 10**5), 2**21 - 1]
    add_up(np.array(stops, i32), out := np.zeros(len(stops), np.int64))
    assert out.tolist() == [stop * (stop - 1) // 2 - 15 for stop in stops]


def test_a_parallel_loop_that_is_cut_into_blocks_makes_each_iteration_once(cpu):
    @td.kernel
    def count(rows: i32, columns: i32):
        total = i64(0)
        for i, j in td.grid(rows, columns):
            mixed = i
            for _ in range(1000):
                mixed = mixed * 3 + j
            total += i64(i * columns + j) + i64(mixed & 1)
        return total

    i, j = np.mgrid[:1501, :301]
    assert count(1501, 301) == (i * 301 + j + i % 2).sum()
