"""Control flow, assignment and failures, against the kernel's own Python."""

import itertools

import numpy as np
import pytest

import treadle as td
from tests.oracle import agrees, assert_same, floats, integers
from treadle import Array, Array2D, f32, i32, i64, u32


def chained_comparison(n, a):
    return (0 < n < 1) + 2 * (-3 <= n < a[3] + 14 != 7) + 4 * (0 <= n * 9 < len(a) > a[n * 9])


def guarded_index(n, a):
    k = n + 20
    return (k < len(a) and a[k] > 0) + 2 * (k >= len(a) or a[k] > 5) + (a[k] if k < len(a) else -1)


def operands_of_and_and_or(n, a):
    return (n % 3 and n % 5) + 10 * (n % 2 or n % 7 or 9) + 100 * (not n)


def swap_in_a_branch(n, a):
    p, q = 1, 2
    if n % 2:
        p, q = q, p
    return 10 * p + q


def rotation_in_a_loop(n, a):
    p, q, r = 0, 1, n
    for _ in range(n):
        p, q, r = q, p + q, r - p
    return p + r


def nested_and_starred_targets(n, a):
    (p, q), r = divmod(n, 5), n
    first, *rest = p, q, r
    s = t = first + len(rest)
    return s + t * rest[1] + rest[0]


def augmented_operators(n, a):
    n += 50
    n *= 7
    n -= 3
    n //= 2
    n %= 97
    n **= 2
    n <<= 3
    n >>= 1
    n |= 5
    n &= 0xFF7
    n ^= 9
    return n


def elif_ladder(n, a):
    if n < -5:
        k = 1
    elif n < 0:
        return 77
    elif n in (3, 4, 11):
        k = a[n]
    elif n not in [5, 6]:
        k = 3
    else:
        k = 4
    return k * 2


def membership_of_a_range(n, a):
    return (n in range(3, 9)) + 2 * (n not in range(20, -7, -3)) + 4 * (3 in range(n))


def collatz(n, a):
    steps = 0
    while n > 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


def break_and_continue(n, a):
    total = 0
    for j in range(30):
        if j == n:
            break
        if j % 3 == 0:
            continue
        k = 0
        while True:
            k += 1
            if k % 2:
                continue
            if k > j:
                break
            total += k
    return total


def else_of_loops(n, a):
    for j in range(2, n):
        if n % j == 0:
            break
    else:
        j = 100
    while n > 5:
        n -= 4
        if n == 7:
            break
    else:
        n += 1000
    return j + n


def return_from_nested_loops(n, a):
    for j in range(6):
        for k in range(j):
            if j * k == n:
                return 10 * j + k
        if j == -n:
            return -j
    return -99


def loop_that_always_returns(n, a):
    for j in range(3, 9):
        return a[n] * j


def index_outlives_its_loop(n, a):
    j = -1
    for j in range(n):  # noqa: B007
        n -= 1
    return j * 100 + n


def index_is_reassigned(n, a):
    total = 0
    for j in range(5):
        j *= n
        total += j
    return total


def inner_grid(n, a):
    total = 0
    for j, k in td.grid(range(1, 4), n):
        if j * k == 14:
            break
        total += j * k
    return total


def iterators(n, a):
    total = 0
    for j, value in enumerate(a, 1):
        total += j * value if j < n else 0
    for j, value in zip(range(n), reversed(a), strict=False):
        total ^= j + value
    for j in reversed(range(2, n, 3)):
        total = total * 3 % 1001 + j
    for dx, dy in ((0, 1), (1, 0), (-1, n)):
        total += dx * 7 + dy
    for step in [1, 5, n]:
        if step == 5:
            continue
        total -= step
    return total


SQUARES = [k * k for k in range(100)]


def tables_and_ndindex(n, a):
    total = SQUARES[n]
    for square in SQUARES:
        total += square if square < 9 * n else 0
    for j, k in np.ndindex((3, 2)):
        total += j * n + k
    return total


def assignment_expression(n, a):
    while (half := n // 2) > 2:
        n = half
    return n + half


def name_changes_type(n, a):
    value = n * 0.5
    value = value > 1
    value = td.ivec2(n, value)
    return value.x + value.y


def annotated_local(n, a):
    wide: f32 = n
    count: int
    count = 3
    return int(wide / 2 * count)


def negative_indices(n, a):
    return a[n] + a[-1] + (1, 2, 3)[n % 3 - 3]


@pytest.mark.parametrize(
    "function",
    [
        chained_comparison,
        guarded_index,
        operands_of_and_and_or,
        swap_in_a_branch,
        rotation_in_a_loop,
        nested_and_starred_targets,
        augmented_operators,
        elif_ladder,
        membership_of_a_range,
        collatz,
        break_and_continue,
        else_of_loops,
        return_from_nested_loops,
        loop_that_always_returns,
        index_outlives_its_loop,
        index_is_reassigned,
        inner_grid,
        iterators,
        tables_and_ndindex,
        assignment_expression,
        name_changes_type,
        annotated_local,
        negative_indices,
    ],
)
def test_it_means_what_the_python_means(tier, function):
    @td.kernel
    def elementwise(x: Array[i32], out: Array[i32]) -> None:
        for i in range(len(x)):
            out[i] = function(x[i], x)

    x = list(range(-12, 29))
    out = np.zeros(len(x), i32)
    elementwise(i32(x), out)
    assert out.tolist() == [function(n, x) for n in x]


def test_a_local_that_the_arguments_leave_unassigned_is_not_carried(tier):
    @td.kernel
    def search(limit: i32, on: bool, x: Array[i32]) -> None:
        for i in range(len(x)):
            for steps in range(limit):
                if steps * steps > x[i]:
                    break
            for k in range(3):
                last = x[i] * k
            if on:
                extra = x[i] + 1
            x[i] = steps + last + (extra if on else 0)

    for on in (True, False):
        agrees(search, 4, on, integers(20))
    with pytest.raises(UnboundLocalError, match="`steps`"):
        search(0, True, integers(20))


def test_a_local_that_is_carried_keeps_the_loop_in_order(cpu):
    @td.kernel
    def fill(x: Array[i32]) -> None:
        for i in range(len(x)):
            for k in range(x[i]):
                latest = k
            x[i] = latest

    with pytest.warns(td.SequentialWarning, match="`latest`"):
        agrees(fill, i32([3, 0, 0, 5, 0]))


def test_ranges_with_any_step(tier):
    @td.kernel
    def sums(bounds: Array2D[i32], out: Array[i32]) -> None:
        for k in range(len(out)):
            total = 0
            for i in range(bounds[k, 0], bounds[k, 1], bounds[k, 2]):
                total += i % 1000 + 1
            out[k] = total

    top = 2**31 - 1
    bounds = list(itertools.product([-9, 0, 88], [-1, 0, 50], [-8, -1, 1, 7]))
    bounds += [(top - 5, top, 3), (-top, top, top), (top, -top - 1, -top - 1)]
    agrees(sums, i32(bounds), np.zeros(len(bounds), i32))


def test_a_parallel_range_with_a_step_from_an_argument(tier):
    @td.kernel
    def total(step: i32) -> i32:
        result = 0
        for i in range(88, -1, step):
            result += i + 1
        return result

    assert (total(-8), total(3)) == (540, 0)
    with pytest.raises(ValueError, match="step"):
        total(0)


@pytest.mark.parametrize("dtype", [u32, i64])
def test_ranges_and_indices_of_other_types(tier, dtype):
    @td.kernel
    def gather(n: dtype, index: Array[dtype], x: Array[f32], out: Array[f32]) -> None:
        for i in range(n):
            out[i] = x[index[i]]

    agrees(gather, 6, integers(9, low=0, high=5, dtype=dtype), floats(5), np.zeros(9, f32))
    with pytest.raises(IndexError):
        gather(1, np.array([2**32 - 1], dtype), floats(5), np.zeros(1, f32))


def test_top_level_statements_run_as_written(tier):
    @td.kernel
    def normalise(x: Array[f32], on: bool) -> f32:
        x[0] = x[1] + 1
        peak = 0.0
        for i in range(len(x)):
            peak = max(peak, x[i])
        if not on or peak == 0:
            return -1.0
        for i in range(len(x)):
            x[i] /= peak
        return peak + x[0]

    for on in (True, False):
        agrees(normalise, f32([0, 1.5, 3]), on)


def test_reductions_start_from_the_earlier_value(tier):
    @td.kernel
    def survey(x: Array[f32]) -> tuple[i32, f32, i32, bool, bool]:
        count, peak, least, where = 1, x[0], np.inf, -1
        some, every = False, True
        for i in range(len(x)):
            if x[i] < -1.5:
                count += 1
            peak = max(peak, x[i])
            if x[i] < least:
                least, where = x[i], i
            some = some or x[i] > 3.9
            every = every and x[i] < 0
        return count, peak, where, some, every

    agrees(survey, f32([-3, -1, -2]))
    agrees(survey, np.round(floats(20_000)))


def test_awkward_names(tier):
    @td.kernel
    def main(storage: Array[f32], packed: f32, main: f32, gl_x: f32, größe: i32) -> None:
        for loop in range(größe):
            var, __x, float = packed, main, gl_x
            storage[loop] = var + __x * float

    agrees(main, floats(5), 1.0, 2.0, 3.0, 4)


@pytest.mark.parametrize("index", [5, -6, 2**31 - 1, -(2**31)])
def test_an_index_out_of_range_names_kernel_line_and_array(tier, index):
    @td.kernel
    def gather(at: Array[i32], table: Array[f32], out: Array[f32]) -> None:
        for i in range(len(at)):
            out[i] = table[at[i]]

    with pytest.raises(IndexError) as caught:
        gather(i32([0, index, 1]), floats(5), np.zeros(3, f32))
    for part in ("gather", "`table`", f"line {gather.py_func.__code__.co_firstlineno + 3}"):
        assert part in str(caught.value)


def test_each_axis_is_checked_and_no_other_memory_is_touched(tier):
    @td.kernel
    def fill(n: i32, out: Array2D[f32]) -> None:
        for i in range(len(out)):
            for j in range(n):
                out[i, j] = 1

    memory = np.zeros((4, 3), f32)
    with pytest.raises(IndexError, match="axis 1"):
        fill(4, memory[1:3])
    assert_same(memory[[0, 3]], np.zeros((2, 3), f32))


def bad_component(n):
    return td.ivec3(1, 2, 3)[n]


def failed_assert(n):
    assert n < 3, "too large"
    return n


def raises(n):
    if n == 3:
        raise ValueError("three")
    return n


def unbound(n):
    if n < 3:
        value = n
    return value


def earliest_line_wins(n):
    assert n != 3, "first"
    assert n != 0, "second"
    return n


def failure_ends_the_iteration(n):
    assert n != 3, "stop"
    while n == 3:
        pass
    return n


@pytest.mark.parametrize(
    ("function", "error", "text"),
    [
        (bad_component, IndexError, "ivec3"),
        (failed_assert, AssertionError, "too large"),
        (raises, ValueError, "three"),
        (unbound, UnboundLocalError, "`value`"),
        (earliest_line_wins, AssertionError, "first"),
        (failure_ends_the_iteration, AssertionError, "stop"),
    ],
)
def test_failures(tier, function, error, text):
    @td.kernel
    def update(x: Array[i32]) -> None:
        for i in range(len(x)):
            x[i] = function(x[i])

    agrees(update, i32([1, 2]))
    with pytest.raises(error, match=text):
        update(i32([0, 1, 2, 3]))
