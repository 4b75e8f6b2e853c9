"""The one queue: the order of effects, waiting, and the marks that failed calls leave."""

import asyncio
import gc
import itertools
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import treadle as td
from tests.conftest import TIERS, missing_tiers
from tests.processes import run_script
from tests.samples import add, failed, gather, placed, ramp, same, saxpy, shift, stir, total
from treadle import Array, f32, i32


@td.kernel
def insist(x: Array[f32], limit: f32) -> None:
    for i in range(len(x)):
        assert x[i] <= limit, "too large"
        x[i] += 1.0


def present_tiers():
    return [name for name in TIERS if name not in missing_tiers()]


@pytest.mark.parametrize("seed", range(6))
def test_any_mixture_of_calls_and_tiers_equals_numpy_in_that_order(seed):
    rng = np.random.default_rng(seed)
    model = [rng.random(33, np.float32) for _ in range(4)]
    residents = [td.resident(each) for each in model]
    snapshots = []
    for _ in range(250):
        (a, b), amount = rng.permutation(4)[:2], np.float32(rng.random() - 0.5)
        with td.using(prefer=[str(rng.choice(present_tiers()))]):
            match rng.integers(10):
                case 0:
                    model[a] = rng.random(33, np.float32)
                    residents[a].write(model[a])
                case 1:
                    residents[a].write(residents[b])
                    model[a] = model[b]
                case 2:
                    residents[a].fill(amount)
                    model[a] = np.full(33, amount)
                case 3:
                    residents[a].destroy()
                    residents[a], model[a] = td.copy(residents[b]), model[b]
                case 4:
                    snapshots += [(td.copy(residents[a]), model[a]), (residents[a][7], model[a][7])]
                case 5:
                    saxpy(amount, model[b], residents[a])
                    model[a] = amount * model[b] + model[a]
                case 6:
                    shift(residents[a], residents[b][0] * amount)
                    model[a] = model[a] + model[b][0] * amount
                case _:
                    saxpy(amount, residents[b], residents[a])
                    model[a] = amount * model[b] + model[a]
    for actual, expected in [*snapshots, *zip(residents, model, strict=True)]:
        same(actual, expected)


def test_thousands_of_calls_keep_their_order(tier):
    r, expected = td.zeros(3, i32), 0
    for by in range(2000):
        stir(r, by)
        expected = (31 * expected + by) % 2**32
    assert r.read().view(np.uint32).tolist() == [expected] * 3


def test_a_host_array_is_taken_as_it_was_at_the_call(tier):
    x, y = np.empty(100, np.float32), td.zeros(100)
    for value in range(20):
        x[:] = value
        saxpy(1.0, x, y)
    x[:] = -1
    assert (y.read() == 190).all()


def test_only_a_call_that_writes_a_host_array_waits(tier):
    x, y, out = td.resident(ramp(4)), td.zeros(4), ramp(4)
    with td.trace() as report:
        saxpy(1.0, x, y)
        saxpy(1.0, ramp(4), y)
        assert report.readbacks == 0
        add(x, y, out)
    same(out, 3 * ramp(4))


def test_threads_on_different_tiers_lose_no_update():
    shared = td.zeros(50)

    def work(name):
        own = td.zeros(50)
        with td.using(prefer=[name]):
            for count in range(1, 41):
                shift(shared, 1.0)
                shift(own, 2.0)
                assert count % 10 or (own.read() == 2 * count).all()

    names = present_tiers() * 2
    with ThreadPoolExecutor(len(names)) as pool:
        list(pool.map(work, names))
    assert (shared.read() == 40 * len(names)).all()


def test_a_call_follows_one_that_another_thread_made_before_it(tier):
    r = td.zeros(1, i32)

    def call(by):
        with td.using(prefer=[tier]):
            stir(r, by)

    for by in (1, 2):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(call, by).result()
    stir(r, 3)
    assert int(r[0]) == (31 + 2) * 31 + 3


@pytest.mark.parametrize("free", [td.Resident.destroy, lambda r: None], ids=["destroy", "collect"])
def test_freeing_takes_its_turn(tier, free):
    y = td.zeros(1000)
    for value in range(30):
        x = td.resident(np.full(1000, value, np.float32))
        saxpy(1.0, x, y)
        free(x)
        del x
    gc.collect(0)
    assert (y.read() == sum(range(30))).all()


def test_writing_takes_its_turn(tier):
    x, y = placed(ramp(5)), td.zeros(5)
    for factor in range(2, 6):
        saxpy(1.0, x, y)
        x.write(factor * ramp(5))
    same(y, 10 * ramp(5))


def test_read_async_takes_its_turn_when_it_is_called(tier):
    async def main():
        r, readings = td.resident(ramp(5)), []
        for _ in range(4):
            readings.append(r.read_async())
            shift(r, 1.0)
        r.destroy()
        return await asyncio.gather(*reversed(readings))

    same(asyncio.run(main()), np.stack([ramp(5) + by for by in (3, 2, 1, 0)]))


@pytest.mark.parametrize("shape", [(0,), (3, 5), (2_500_001,)])
def test_read_async_of_any_size(tier, shape):
    values = ramp(np.prod(shape)).reshape(shape)
    same(asyncio.run(placed(values).read_async()), values)
    same(asyncio.run(td.zeros(shape).read_async()), 0 * values)


def test_a_cancelled_read_harms_nothing(tier):
    async def main():
        task = asyncio.ensure_future(r.read_async())
        await asyncio.sleep(0)
        task.cancel()
        shift(r, 1.0)
        return await r.read_async()

    r = placed(ramp(100_000))
    same(asyncio.run(main()), ramp(100_000) + 1)


def test_a_call_that_waits_raises_at_once(tier):
    with pytest.raises(IndexError) as caught:
        gather(ramp(2), np.array([0, 2], np.int32), ramp(2))
    assert re.search(r"gather.*`values`.*line \d+.*values\[index\[i\]\]", str(caught.value), re.DOTALL)
    with pytest.raises(IndexError):
        gather(td.zeros(2), td.full(2, -3), ramp(2))
    with pytest.raises(AssertionError, match="too large"):
        insist(ramp(3), 1.0)


READS = {
    "read": lambda r: r.read(),
    "asarray": np.asarray,
    "read_async": lambda r: asyncio.run(r.read_async()),
    "element": lambda r: float(r[0]),
    "view": lambda r: r.reshape(2, 2).read(),
    "copy": lambda r: td.copy(r).read(),
    "host array": lambda r: saxpy(1.0, r, ramp(4)),
}


@pytest.mark.parametrize("read", READS)
def test_a_mark_is_raised_by_every_read(tier, read):
    r = failed()
    for _ in range(2):
        with pytest.raises(IndexError, match="gather"):
            READS[read](r)


def test_a_mark_spreads_to_what_later_calls_write_and_no_further(tier):
    values, index, marked = placed(ramp(4)), td.full(4, 9), td.zeros(4)
    beside, second, third, unrelated = (placed(ramp(4)) for _ in range(4))
    gather(values, index, marked)
    add(marked, beside, second)
    with td.using(prefer=["cpu"]):
        saxpy(0.0, second, third)
    saxpy(1.0, values, unrelated)
    add(values, beside, marked)
    for each in (third, second, marked):
        with pytest.raises(IndexError, match="gather"):
            each.read()
    same(values, ramp(4))
    same(beside, ramp(4))
    same(unrelated, 2 * ramp(4))
    assert (index.read() == 9).all()


@pytest.mark.parametrize("mend", ["write", "write a Resident", "fill", "fill a Scalar"])
def test_write_and_fill_remove_a_mark_but_wait_still_reports_it(tier, mend):
    r, ones = failed(), np.ones(4, np.float32)
    value = {"write": ones, "write a Resident": placed(ones), "fill": 1, "fill a Scalar": placed(ones)[0]}[
        mend
    ]
    getattr(r, mend.split()[0])(value)
    shift(r, 1.0)
    same(r, 2 * ones)
    with pytest.raises(IndexError):
        td.wait()


def test_writing_a_marked_resident_passes_its_mark(tier):
    r = placed(ramp(4))
    r.write(failed())
    with pytest.raises(IndexError):
        r.read()


def test_a_result_is_marked(compute_tier):
    result = total(failed())
    for read in (float, int, bool, str, td.Scalar.read):
        with pytest.raises(IndexError):
            read(result)


@pytest.mark.parametrize(("first", "second"), list(itertools.product(TIERS, repeat=2)))
def test_wait_raises_each_error_once_and_the_earliest_first(first, second):
    if {first, second} & set(missing_tiers()):
        pytest.skip("a tier is missing")
    with td.using(prefer=[first]):
        insist(earlier := td.resident(ramp(4)), 1.0)
    with td.using(prefer=[second]):
        later = failed()
        add(later, earlier, both := td.zeros(4))
    with pytest.raises(AssertionError, match="insist"):
        td.wait()
    with pytest.raises(IndexError, match="gather"):
        td.wait()
    td.wait()
    with pytest.raises(AssertionError, match="insist"):
        both.read()


def test_an_error_is_not_lost_with_its_resident(tier):
    failed().destroy()
    with pytest.raises(IndexError):
        td.wait()


def test_one_failure_among_thousands_of_calls_marks_only_its_own(tier):
    outs = [td.zeros(2) for _ in range(1200)]
    for number, out in enumerate(outs):
        insist(out, -1.0 if number == 1100 else 0.0)
    for number in (0, 511, 512, 1024, 1099, 1101, 1199):
        assert outs[number].read().tolist() == [1, 1]
    with pytest.raises(AssertionError):
        outs[1100].read()


def test_a_long_chain_of_marks(tier):
    r = td.zeros(1)
    for _ in range(1500):
        insist(r, 700.0)
    with pytest.raises(AssertionError):
        r.read()


def test_an_error_left_at_exit_is_printed(tier, tmp_path):
    script = """
        @td.kernel
        def reach(x: Array[f32], at: i32, out: Array[f32]) -> None:
            for i in range(len(out)):
                out[i] = x[at]

        reach(td.zeros(2), 5, noticed := td.zeros(2))
        try:
            noticed.read()
        except IndexError:
            print("noticed")
        reach(td.zeros(2), 5, td.zeros(2))
    """
    done = run_script(tmp_path, script, TREADLE_PREFER=tier)
    assert done.stdout == "noticed\n"
    assert done.stderr.count("IndexError") == 1 and "x[at]" in done.stderr and "more" not in done.stderr
