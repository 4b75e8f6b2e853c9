"""Workspaces, atomics, append lists, counters and float scatters give what NumPy gives."""

import asyncio
import enum
import pickle
import warnings
from typing import TypeVar

import numpy as np
import pytest

import treadle as td
from treadle import Array, Array2D, f32, i32, u32

T = TypeVar("T")
SIZES = [0, 1, 15, 257, 70_001, 700_001]


class Colour(enum.IntEnum):
    RED = 0
    BLUE = 7


@td.struct
class Body:
    position: td.vec3
    colour: Colour
    mass: f32


def random_integers(size, low, high, dtype=np.int32):
    return np.random.default_rng(size).integers(low, high, size).astype(dtype)


@td.kernel
def pick(values: Array[f32], picked: td.AppendList[u32]) -> None:
    picked.reset()
    for i in td.unordered(len(values)):
        if values[i] > 0.0:
            picked.append(td.u32(i))


@td.kernel
def extend(n: i32, picked: td.AppendList[i32]) -> None:
    for i in td.unordered(n):
        picked.append(i)


@td.kernel
def keep_odd(values: Array[i32], storage: td.Workspace[td.ivec2], cursor: td.Counter) -> None:
    for i in td.unordered(len(values)):
        if values[i] % 2:
            slot = storage.claim(cursor)
            if slot.valid:
                storage.store(slot, td.ivec2(i, values[i]))


@td.kernel
def copy_out(source: Array[T], out: Array[T]) -> i32:
    for i in range(len(source)):
        out[i] = source[i]
    return len(source)


def test_a_workspace_is_zeroed_kept_and_changed_in_place(compute_tier):
    @td.kernel
    def step(scratch: td.Workspace[td.vec4], out: Array[f32]) -> None:
        for i in range(len(scratch)):
            scratch[i].zx += td.vec2(i, 1.0)
            scratch[i][3] = scratch[i].x * 2.0
        for i in range(len(out)):
            out[i] = scratch[len(scratch) - 1 - i].z

    scratch, out = td.workspace(td.vec4, 300), td.zeros(300)
    np.testing.assert_array_equal(scratch.read(), np.zeros((300, 4), np.float32), strict=True)
    step(scratch, out)
    step(scratch, out)
    np.testing.assert_array_equal(scratch.read(), [[2, 0, 2 * i, 4] for i in range(300)])
    np.testing.assert_array_equal(out.read(), 2 * np.arange(300)[::-1])


@pytest.mark.parametrize(
    ("element", "value"),
    [
        (i32, -3),
        (u32, 2**32 - 1),
        (f32, 0.5),
        (td.vec3, td.vec3(1, 2, 3)),
        (td.uvec2, td.uvec2(4, 5)),
        (td.mat2, td.mat2(1, 2, 3, 4)),
        (Colour, Colour.BLUE),
        (Body, Body(td.vec3(1, 2, 3), Colour.BLUE, 4.0)),
    ],
)
def test_every_kind_of_element(compute_tier, element, value):
    @td.kernel
    def use(value: element, scratch: td.Workspace[element], items: td.AppendList[element]) -> None:
        scratch.clear(value)
        for i in td.unordered(len(scratch)):
            items.append(scratch[i])

    scratch, items = td.workspace(element, 5), td.append_list(element, 9)
    use(value, scratch, items)
    expected = np.repeat(td.resident(value, element).read(), 5, axis=0)
    np.testing.assert_array_equal(items.read(), expected, strict=True)
    scratch.reset()
    assert not scratch.read().view(np.uint8).any()
    scratch.clear(value)
    np.testing.assert_array_equal(scratch.read(), expected, strict=True)
    scratch.clear()
    assert not scratch.read().view(np.uint8).any()


def test_resources_may_be_generic_and_go_through_helpers(compute_tier):
    def push_twice(target, value):
        target.append(value)
        target.append(value + value)

    @td.kernel
    def double(source: td.Workspace[T], items: td.AppendList[T]) -> None:
        for i in td.unordered(source.shape[0]):
            push_twice(items, source[i])

    for dtype in (np.float32, np.int32):
        source, items = td.workspace(dtype, 3), td.append_list(dtype, 6)
        source.write([1, 10, 100])
        double(source, items)
        assert sorted(items.read()) == [1, 2, 10, 20, 100, 200]
    assert "items" in double.explain()


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
@pytest.mark.parametrize(("size", "bins"), [(0, 3), (1000, 7), (700_001, 256), (700_001, 50_000)])
def test_each_family_of_atomics_is_exact_and_wraps(compute_tier, dtype, size, bins):
    @td.kernel
    def update(
        keys: Array[i32],
        values: Array[dtype],
        total: td.Atomics[dtype],
        low: td.Atomics[dtype],
        high: td.Atomics[dtype],
    ) -> None:
        for i in range(len(keys)):
            total.add(keys[i], values[i])
            total.sub(keys[i], 3)
            low.min(keys[i], values[i])
            high.max(keys[i], values[i])

    @td.kernel
    def combine(
        keys: Array[i32],
        values: Array[dtype],
        every: td.Atomics[dtype],
        some: td.Atomics[dtype],
        odd: td.Atomics[dtype],
    ) -> None:
        for i in range(len(keys)):
            every.and_(keys[i], values[i] | 0x0F0F0F0F)
            some.or_(keys[i], values[i] & 0x0F0F0F0F)
            odd.xor(keys[i], values[i])

    keys = random_integers(size, -bins, bins)
    values = random_integers(size + 1, 0, 2**32, np.uint32).view(dtype)[1:]
    made = [td.atomics(dtype, bins) for _ in range(6)]
    for each in made:
        each.clear(0x12345678)
    update(keys, values, *made[:3])
    combine(keys, values, *made[3:])
    operands = [values - 3, values, values, values | 0x0F0F0F0F, values & 0x0F0F0F0F, values]
    functions = [np.add, np.minimum, np.maximum, np.bitwise_and, np.bitwise_or, np.bitwise_xor]
    for each, function, operand in zip(made, functions, operands, strict=True):
        expected = np.full(bins, 0x12345678, dtype)
        function.at(expected, keys, operand)
        np.testing.assert_array_equal(each.read(), expected, strict=True)


def test_a_later_loop_may_load_or_use_another_family(compute_tier):
    @td.kernel
    def tally(keys: Array[i32], bins: td.Atomics[i32], out: Array[i32]) -> i32:
        bins.clear(1)
        for i in range(len(keys)):
            bins.add(keys[i], 1)
        for i in range(len(keys)):
            out[i] = bins.load(keys[i])
        for k in range(len(bins)):
            bins.min(k, 5)
        return bins.load(0)

    keys, bins, out = random_integers(100, 0, 20), td.atomics(i32, 20), np.zeros(100, np.int32)
    first = tally(keys, bins, out)
    counts = np.bincount(keys, minlength=20) + 1
    np.testing.assert_array_equal(out, counts[keys])
    np.testing.assert_array_equal(bins.read(), np.minimum(counts, 5))
    assert int(first) == min(counts[0], 5)


@pytest.mark.parametrize("size", [1, 100, 600_001])
def test_fetch_add_hands_out_each_number_once(compute_tier, size):
    @td.kernel
    def tickets(state: td.Atomics[u32], out: Array2D[u32]) -> None:
        for i in td.unordered(len(out)):
            out[i, 0] = state.fetch_add(0, 3)
            if i % 3 == 0:
                out[i, 1] = state.fetch_add(1 + i % 2, 1)
            out[i, 2] = state.exchange(3, td.u32(i + 1))

    state, out = td.atomics(u32, 4), np.zeros((size, 3), np.uint32)
    tickets(state, out)
    np.testing.assert_array_equal(np.sort(out[:, 0]), 3 * np.arange(size))
    for start in (0, 3):
        np.testing.assert_array_equal(np.sort(out[start::6, 1]), np.arange(len(out[start::6])))
    np.testing.assert_array_equal(np.sort([*out[:, 2], state.read()[3]]), np.arange(size + 1))
    assert state.read()[0] == 3 * size


def test_fetch_min_fetch_max_store_and_load_in_one_loop(compute_tier):
    @td.kernel
    def race(values: Array[i32], state: td.Atomics[i32], seen: Array2D[i32]) -> None:
        for i in td.unordered(len(values)):
            seen[i, 0] = state.fetch_min(0, values[i])
            seen[i, 1] = state.fetch_max(1, values[i])
            seen[i, 2] = state.load(1)
            state.store(2, values[i])

    values, state, seen = random_integers(5000, -999, 999), td.atomics(i32, 3), np.zeros((5000, 3), np.int32)
    race(values, state, seen)
    low, high, last = state.read()
    assert (low, high) == (values.min(), values.max()) and last in values
    assert np.isin(seen, [0, *values]).all()
    assert (seen[:, 0] <= 0).all() and (seen[:, 2] >= np.maximum(values, seen[:, 1])).all()


def test_compare_exchange_builds_a_hash_set(compute_tier):
    @td.kernel
    def insert(keys: Array[i32], table: td.Atomics[i32], fresh: td.AppendList[i32]) -> None:
        table.clear(-1)
        for i in td.unordered(len(keys)):
            at = keys[i] * 31 % len(table)
            while True:
                old = table.compare_exchange(at, -1, keys[i])
                if old == -1:
                    fresh.append(keys[i])
                if old == -1 or old == keys[i]:
                    break
                at = (at + 1) % len(table)

    keys, table, fresh = random_integers(50_000, 0, 9000), td.atomics(i32, 16_001), td.append_list(i32, 9000)
    insert(keys, table, fresh)
    np.testing.assert_array_equal(np.sort(fresh.read()), np.unique(keys))
    np.testing.assert_array_equal(np.sort(table.read()[table.read() >= 0]), np.unique(keys))


@pytest.mark.parametrize("size", SIZES)
def test_append_keeps_each_value_once(compute_tier, size):
    values, picked = random_integers(size, -5, 5, np.float32), td.append_list(u32, size)
    for _ in range(2):
        pick(values, picked)
    np.testing.assert_array_equal(np.sort(picked.read()), np.flatnonzero(values > 0))
    assert picked.count.read() == len(picked) == (values > 0).sum()
    assert not picked.overflowed


@pytest.mark.parametrize("size", [300, 600_001])
def test_appends_beside_reductions_inner_loops_and_other_lists(compute_tier, size):
    @td.kernel
    def sort_out(
        values: Array[i32], even: td.AppendList[i32], odd: td.AppendList[td.ivec3], runs: td.AppendList[i32]
    ) -> i32:
        total = 0
        for i in td.unordered(len(values)):
            total += values[i]
            if values[i] == 0:
                continue
            if values[i] % 2:
                odd.append(td.ivec3(i, values[i], -i))
            else:
                even.append(i)
                even.append(-i - 1)
            for _ in range(values[i] - 6):
                runs.append(i)
        return total

    values = random_integers(size, 0, 10)
    even, odd, runs = (td.append_list(element, 2 * size) for element in (i32, td.ivec3, i32))
    assert int(sort_out(values, even, odd, runs)) == values.sum()
    at = np.flatnonzero((values % 2 == 0) & (values > 0))
    np.testing.assert_array_equal(np.sort(even.read()), np.sort([*at, *(-at - 1)]))
    at, rows = np.flatnonzero(values % 2), odd.read()
    np.testing.assert_array_equal(rows[np.argsort(rows[:, 0])], np.stack([at, values[at], -at], axis=1))
    np.testing.assert_array_equal(np.sort(runs.read()), np.repeat(np.arange(size), np.maximum(values - 6, 0)))


@pytest.mark.parametrize(("capacity", "tries"), [(0, 5), (1, 2), (100, 101), (1000, 700_001)])
def test_a_full_list_drops_appends_and_says_so(compute_tier, capacity, tries):
    picked = td.append_list(i32, capacity)
    extend(capacity, picked)
    before, contents = picked.overflowed, picked.read()
    extend(tries, picked)
    after = picked.overflowed
    with pytest.warns(RuntimeWarning, match="dropped") as caught:
        np.testing.assert_array_equal(picked.read(), contents)
    assert caught[0].filename == __file__
    assert picked.count.read() == capacity
    picked.reset()
    assert (after.dtype, bool(before), bool(after), bool(picked.overflowed)) == (np.bool_, False, True, False)
    extend(tries, picked)
    with pytest.warns(RuntimeWarning):
        kept = picked.read()
    assert len(np.unique(kept)) == capacity and ((kept >= 0) & (kept < tries)).all()


@pytest.mark.parametrize("start", [2**31 - 5, 2**32 - 2**30 - 5])
@pytest.mark.parametrize("tries", [1000, 600_001])
def test_the_counter_of_a_full_list_never_wraps(compute_tier, start, tries):
    """Billions of appends would take minutes, so the header starts where they would have left it."""
    picked = td.append_list(i32, 10)
    picked._header.write(np.array([start], np.uint32).view(np.int32))
    extend(tries, picked)
    extend(tries, picked)
    assert 10 < picked._header.read().view(np.uint32)[0] < 2**32 - 2**30
    with pytest.warns(RuntimeWarning):
        assert list(picked.read()) == [0] * 10


@pytest.mark.parametrize(("size", "capacity"), [(0, 4), (1000, 1000), (1000, 17), (600_001, 400_000), (9, 0)])
def test_slots_are_distinct_and_run_out(compute_tier, size, capacity):
    values, storage = random_integers(size, 0, 100), td.workspace(td.ivec2, capacity)
    cursor = td.counter(target=storage)
    keep_odd(values, storage, cursor)
    wanted = (values % 2).sum()
    count, rows = cursor.read(), storage.read()
    assert (count, cursor.count.maximum) == (min(wanted, capacity), capacity)
    assert bool(cursor.overflowed) == (wanted > capacity)
    assert len(np.unique(rows[:count, 0])) == count and not rows[count:].any()
    assert (values[rows[:count, 0]] == rows[:count, 1]).all() and (rows[:count, 1] % 2).all()
    cursor.reset()
    assert cursor.read() == 0


def test_a_slot_may_be_stored_in_either_branch_and_its_name_reused_in_another_loop(compute_tier):
    @td.kernel
    def fill(storage: td.Workspace[i32], cursor: td.Counter, missed: td.Atomics[i32]) -> None:
        cursor.reset()
        for i in td.unordered(4):
            slot = storage.claim(cursor)
            if i % 2:
                storage.store(slot, 1)
            else:
                storage.store(slot, 2)
        for _ in td.unordered(5):
            for value in (3, 3):
                slot = storage.claim(cursor)
                if not slot.valid:
                    missed.add(0, 1)
                storage.store(slot, value)

    storage, missed = td.workspace(i32, 7), td.atomics(i32, 1)
    fill(storage, td.counter(target=storage), missed)
    assert (sorted(storage.read()), missed.read()[0]) == ([1, 1, 2, 2, 3, 3, 3], 7)


def test_single_operations_run_at_the_top_level(compute_tier):
    @td.kernel
    def once(
        a: td.Atomics[i32], items: td.AppendList[i32], storage: td.Workspace[i32], cursor: td.Counter
    ) -> tuple[i32, bool]:
        a.store(0, 5)
        items.append(a.fetch_add(0, 2))
        items.append(a.compare_exchange(0, 7, 9) + len(items))
        slot = storage.claim(cursor)
        if slot.valid:
            storage.store(slot, items[-1])
        storage[1] = storage[0] + cursor.count
        return a.load(0), items.overflowed

    items, storage = td.append_list(i32, 2), td.workspace(i32, 2)
    last, overflowed = once(td.atomics(i32, 1), items, storage, td.counter(storage))
    assert (int(last), bool(overflowed), list(items.read()), list(storage.read())) == (
        9,
        False,
        [5, 8],
        [8, 9],
    )


@pytest.mark.parametrize("capacity", [0, 70_000, 400_000])
def test_many_wide_appends_and_claims(compute_tier, capacity):
    """More than a workgroup or a thread can collect before it hands them over."""

    @td.kernel
    def emit(
        keys: Array[i32], items: td.AppendList[td.ivec4], storage: td.Workspace[td.ivec4], cursor: td.Counter
    ) -> None:
        for i in td.unordered(len(keys)):
            for k in range(keys[i]):
                items.append(td.ivec4(i, k, i + k, 7))
        for i in td.unordered(len(keys)):
            slot = storage.claim(cursor)
            if slot.valid:
                storage.store(slot, td.ivec4(i, 0, i, keys[i] * 0 + 7))

    keys = random_integers(80_000, 0, 9)
    items, storage = td.append_list(td.ivec4, capacity), td.workspace(td.ivec4, capacity)
    emit(keys, items, storage, cursor := td.counter(storage))
    with warnings.catch_warnings(action="ignore"):
        kept = [(items.read(), keys), (storage.read()[: cursor.read()], np.ones_like(keys))]
    for rows, wanted in kept:
        i, k, both, seven = rows.T
        assert len(np.unique(9 * i + k)) == len(rows) == min(wanted.sum(), capacity)
        assert (k < wanted[i]).all() and (both == i + k).all() and (seven == 7).all()


def test_a_claimed_slot_that_is_not_stored_keeps_its_value(compute_tier):
    @td.kernel
    def some(n: i32, is_on: bool, storage: td.Workspace[i32], cursor: td.Counter) -> None:
        for i in td.unordered(n):
            slot = storage.claim(cursor)
            if slot.valid and i % 2 == 0:
                storage.store(slot, 1)
        for _ in td.unordered(n):
            slot = storage.claim(cursor)
            if slot.valid and is_on:
                storage.store(slot, 2)

    storage = td.workspace(i32, 100_000)
    storage.clear(3)
    some(40_000, False, storage, cursor := td.counter(storage))
    assert (cursor.read(), list(np.bincount(storage.read()))) == (80_000, [0, 20_000, 0, 80_000])


def test_one_word_is_exchanged_by_one_iteration_first(compute_tier):
    @td.kernel
    def elect(flag: td.Atomics[i32], won: Array[i32]) -> None:
        for i in td.unordered(len(won)):
            if i % 5 > 2:
                won[i] = 1 - flag.exchange(0, 1)

    won = np.zeros(1000, np.int32)
    elect(td.atomics(i32, 1), won)
    assert np.abs(won).sum() == 1


def test_appends_and_small_scatters_are_collected_before_they_are_handed_over():
    @td.kernel
    def count(keys: Array[i32], bins: td.Atomics[i32]) -> None:
        for i in range(len(keys)):
            bins.add(keys[i], 1)

    keys = td.zeros(1 << 20, i32)
    assert "memcpy" in pick.source("cpu")
    assert "var<workgroup>" in pick.source("webgpu", td.zeros(1 << 20), td.append_list(u32, 9))
    assert "var<workgroup>" in count.source("webgpu", keys, td.atomics(i32, 1000))
    assert "var<workgroup>" not in count.source("webgpu", keys, td.atomics(i32, 100_000))


def test_resources_in_an_entry(compute_tier):
    @td.compute(workgroup_size=32)
    def entry(n: td.Count, state: td.Atomics[i32], items: td.AppendList[i32]) -> None:
        if td.global_id().x < n:
            for _ in range(2):
                items.append(state.fetch_add(0, 1))
            td.atomic_max(state, 1, td.global_id().x)

    source, state, items = td.append_list(i32, 100), td.atomics(i32, 2), td.append_list(i32, 200)
    extend(70, source)
    entry.dispatch((source.count + 31) // 32, source.count, state, items)
    assert sorted(items.read()) == list(range(140))
    assert list(state.read()) == [140, 69]


def test_float_scatter_of_any_rank_and_of_vectors(compute_tier):
    @td.kernel
    def deposit(keys: Array[i32], flat: Array[f32], grid: Array2D[f32], forces: Array[td.vec3]) -> None:
        for i in td.unordered(len(keys)):
            flat[keys[i]] += 0.5
            grid[keys[i] % 3, keys[i] // 3] -= 0.25
            forces[keys[i]] += td.vec3(1.0, 2.0, keys[i])

    keys = random_integers(20_000, 0, 30)
    flat, grid, forces = (np.zeros(shape, np.float32) for shape in (30, (3, 10), (30, 3)))
    deposit(keys, flat, grid, forces)
    counts = np.bincount(keys)
    np.testing.assert_array_equal(flat, counts / 2)
    np.testing.assert_array_equal(grid, -counts.reshape(10, 3).T / 4)
    np.testing.assert_array_equal(forces, np.stack([counts, 2 * counts, counts * np.arange(30)], axis=1))


def test_three_of_them_pass_as_read_only_arrays(compute_tier):
    scratch, bins, items = td.workspace(i32, 3), td.atomics(i32, 3), td.append_list(i32, 8)
    scratch.clear(4)
    bins.clear(td.scalar(5))
    extend(1, items)
    for source, expected in ((scratch, [4, 4, 4]), (bins, [5, 5, 5]), (items, [0, -1, -1])):
        out = np.full(3, -1, np.int32)
        assert int(copy_out(source, out)) == len(source)
        assert list(out) == expected
        with pytest.raises(TypeError, match=r"`out`.*read-only as an Array; declare the parameter as td\."):
            copy_out(out, source)


def test_copying_a_workspace_reads_nothing_back(compute_tier):
    storage, target = td.workspace(td.ivec2, 1), td.zeros(1, td.ivec2)
    keep_odd(np.array([2, 5], np.int32), storage, td.counter(storage))
    with td.trace() as report:
        copies = [td.copy(storage), td.resident(storage), target, td.zeros_like(storage)]
        target.write(storage)
    assert report.readbacks == 0
    assert [each.read().tolist() for each in copies] == [[[1, 5]]] * 3 + [[[0, 0]]]


def test_a_fused_scope_gives_what_single_calls_give(compute_tier):
    @td.kernel
    def add(items: Array[i32], bins: td.Atomics[i32]) -> None:
        for i in range(len(items)):
            bins.add(items[i] % 4, 1)

    @td.kernel
    def cap(items: Array[i32], bins: td.Atomics[i32]) -> None:
        for i in range(len(items)):
            bins.min(items[i] % 2, 7)

    a, b, bins = td.append_list(i32, 90_000), td.append_list(i32, 10), td.atomics(i32, 4)
    extend(5, a)
    with td.fuse() as scope:
        a.reset()
        bins.clear(1)
        extend(40_000, a)
        extend(40_000, b)
        early = a.count + 0
        extend(40_000, a)
        add(a, bins)
        cap(a, bins)
        flags = a.overflowed, b.overflowed
    assert scope.report.readbacks == 0
    assert (int(early), list(map(bool, flags))) == (40_000, [False, True])
    np.testing.assert_array_equal(np.sort(a.read()), np.arange(80_000) // 2)
    assert list(bins.read()) == [7, 7, 20_001, 20_001]


def test_a_reset_in_a_fused_scope_removes_a_mark_in_its_turn(compute_tier):
    @td.kernel
    def fail(n: i32, items: td.AppendList[i32]) -> None:
        for i in td.unordered(n):
            items.append(i)
            assert i < 2

    items = td.append_list(i32, 9)
    with td.fuse():
        fail(3, items)
        items.reset()
        fail(2, items)
    assert sorted(items.read()) == [0, 1]
    with pytest.raises(AssertionError):
        td.wait()


def test_they_move_between_tiers(webgpu):
    items = td.append_list(i32, 10)
    for name in ("webgpu", "cpu", "webgpu"):
        with td.using(prefer=[name]):
            extend(2, items)
    assert sorted(items.read()) == [0, 0, 0, 1, 1, 1]


def test_an_index_out_of_range_marks_what_the_call_may_write(compute_tier):
    @td.kernel
    def fail(
        k: i32,
        bins: td.Atomics[i32],
        items: td.AppendList[i32],
        storage: td.Workspace[i32],
        cursor: td.Counter,
    ) -> None:
        for i in td.unordered(4):
            items.append(i)
            slot = storage.claim(cursor)
            storage.store(slot, i)
            bins.add(k, 1)

    bins, items, storage = td.atomics(i32, 4), td.append_list(i32, 9), td.workspace(i32, 9)
    cursor, out = td.counter(storage), td.zeros(9, i32)
    fail(4, bins, items, storage, cursor)
    copy_out(items, out)
    for marked in (bins, items, items.count, items.overflowed, storage, cursor, out):
        with pytest.raises(IndexError, match="bins"):
            marked.read()
    bins.clear(0), items.reset(), storage.clear(0), cursor.reset()
    fail(3, bins, items, storage, cursor)
    assert (bins.read()[3], sorted(items.read()), storage.read().sum(), cursor.read()) == (
        4,
        [0, 1, 2, 3],
        6,
        4,
    )


def test_a_list_cannot_be_read_past_its_count(compute_tier):
    @td.kernel
    def at(items: td.AppendList[i32], k: i32) -> i32:
        return items[k]

    items = td.append_list(i32, 9)
    extend(1, items)
    assert int(at(items, -1)) == 0
    with pytest.raises(IndexError, match="items"):
        int(at(items, 1))


def test_they_follow_the_rules_of_residents(compute_tier):
    before = td.memory()
    items, storage = td.append_list(i32, 9), td.workspace(td.ivec2, 4)
    cursor = td.counter(storage)
    extend(1, items)
    pending = [each.read_async() for each in (items, items.count, storage, cursor)]
    keep_odd(np.ones(1, np.int32), storage, cursor)
    extend(1, items)

    async def gathered():
        return [np.asarray(await each).tolist() for each in pending]

    assert asyncio.run(gathered()) == [[0], 1, [[0, 0]] * 4, 0]
    assert np.asarray(items).tolist() == pickle.loads(pickle.dumps(items)).read().tolist() == [0, 0]
    assert (items.shape, storage.shape, storage.dtype, int(storage[0, 1])) == ((2,), (4, 2), np.int32, 1)
    count = items.count
    for each in (items, storage, cursor):
        each.destroy()
    for use in (items.read, items.reset, count.read, storage.clear, cursor.reset, lambda: extend(1, items)):
        with pytest.raises(TypeError, match="destroyed"):
            use()
    assert td.memory().bytes <= before.bytes


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: td.workspace(td.f64, 4), TypeError, "use i32, u32, f32"),
        (lambda: td.append_list(bool, 4), TypeError, "use i32, u32, f32"),
        (lambda: td.atomics(f32, 4), TypeError, "i32 or u32"),
        (lambda: td.atomics(Colour, 4), TypeError, "i32 or u32"),
        (lambda: td.workspace(f32, (2, 2)), TypeError, "is an integer"),
        (lambda: td.workspace(f32, -1), ValueError, "negative"),
        (lambda: td.append_list(f32, 2**31), ValueError, "at most"),
        (lambda: td.counter(td.zeros(4)), TypeError, "td.workspace"),
        (lambda: td.workspace(f32, 4).write(np.zeros(5, np.float32)), ValueError, "size is fixed"),
        (lambda: extend(1, td.zeros(4, i32)), TypeError, "`picked`.*td.append_list"),
        (lambda: extend(1, td.workspace(i32, 4)), TypeError, "`picked`.*td.append_list"),
        (lambda: extend(1, td.append_list(u32, 4)), TypeError, "`picked`.*holds u32"),
        (lambda: keep_odd(td.zeros(1, i32), td.workspace(td.ivec2, 1), 0), TypeError, "`cursor`.*td.counter"),
    ],
)
def test_bad_input_names_its_cause(make, error, text):
    with pytest.raises(error, match=text):
        make()


def test_one_resource_cannot_be_passed_twice():
    @td.kernel
    def both(items: td.AppendList[i32], source: Array[i32]) -> None:
        for i in td.unordered(len(source)):
            items.append(source[i])

    items, other = td.append_list(i32, 4), td.append_list(i32, 4)
    both(items, other)
    both(items, other)
    with pytest.raises(TypeError, match=r"`source`.*same Resident"):
        both(items, items)


def test_a_counter_goes_only_with_its_target():
    @td.kernel
    def move(source: td.Workspace[i32], storage: td.Workspace[i32], cursor: td.Counter) -> None:
        for i in td.unordered(len(source)):
            slot = storage.claim(cursor)
            storage.store(slot, source[i])

    a, b, c = (td.workspace(i32, 4) for _ in range(3))
    cursor = td.counter(target=b)
    for _ in range(2):
        move(a, b, cursor)
    for pair in ((b, a), (a, c)):
        with pytest.raises(TypeError, match=r"`cursor`.*not .*target.*td\.counter\(target="):
            move(*pair, cursor)
    assert cursor.read() == 4
