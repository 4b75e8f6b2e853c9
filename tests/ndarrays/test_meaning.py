"""What `@td.jit` must share with NumPy beyond values: aliasing, layouts, orders of sums and errors."""

import math
import tracemalloc
import warnings

import numpy as np
import pytest

import treadle as td
from tests.ndarrays.comparing import assert_alike, check
from treadle import Array, f32, frontend, nn

RNG = np.random.default_rng(5)
TABLE = np.arange(4.0)


def tree(v):
    while len(v) > 1:
        even = len(v) & ~1
        v = np.concatenate([v[0:even:2] + v[1:even:2], v[even:]])
    return v[0]


def test_the_right_side_is_evaluated_first(compute_tier):
    def shifts(a, m):
        a[1:] = a[:-1]
        a[:] = a[::-1]
        a[2:] += a[:-2]
        m += m.T
        m[0] = m[:, 1]
        m -= m[0]
        m[:, :] = m @ m
        a[[1, 1, 2]] = a[3:6]

    check(shifts, RNG.random(40), RNG.random((6, 6)))


def test_an_expression_keeps_the_values_that_its_operands_had(compute_tier):
    def stale(a, n):
        before, row = a * 2, a[1:]
        a[:] = 1
        total = a + before
        for _ in range(n):
            row += total[1:]
        same = total
        same[0] = -1
        return before, total, row

    check(stale, RNG.random(30), 3)


def test_names_follow_their_arrays_through_branches_and_loops(compute_tier):
    def rebinding(a, b, n):
        x, history = a, np.zeros(0)
        for step in range(n):
            previous = x
            x = b if step % 3 == 1 else x + 1
            previous[0] += 10
            history = np.append(history, x.sum())
        return x, history[history > 30]

    for n in (0, 1, 5):
        check(rebinding, RNG.random(20), RNG.random(20), n)


def test_an_array_that_outgrows_its_room_changes_the_arguments_once(compute_tier):
    def doubling(a):
        a += 1
        x = a
        while len(x) < 5000:
            x = np.concatenate((x, x))
        return x

    check(doubling, np.arange(3.0))


@pytest.mark.parametrize(
    "views",
    [
        lambda m: (m, m),
        lambda m: (m[1:], m[:-1]),
        lambda m: (m, m.T),
        lambda m: (m[:, ::2], m[:, 1::2]),
        lambda m: (m[::-1], m),
        lambda m: (np.asfortranarray(m), m),
        lambda m: (m.T[::2, 1:4], m.astype(">f8")[:3, :3]),
    ],
)
def test_arguments_may_overlap_and_have_any_layout(views, compute_tier):
    def update(x, y):
        x += y
        for i in range(len(x)):
            x[i, 0] = y[i, 0] + y[-1, -1]
        return x * y

    ours, theirs = np.arange(36.0).reshape(6, 6), np.arange(36.0).reshape(6, 6)
    with td.using(prefer=[compute_tier, "cpu"]):
        assert_alike((td.jit(update)(*views(ours)), ours), (update(*views(theirs)), theirs))


def test_a_column_major_argument_may_swap_with_its_row_major_copy():
    def swapping(u):
        v = u.copy()
        for _ in range(3):
            v[1:] = u[:-1] + 1
            u, v = v, u
        return u

    check(swapping, np.asfortranarray(RNG.random((4, 5))))


def test_results_are_the_arguments_and_views_that_numpy_gives(compute_tier):
    @td.jit
    def results(a):
        made = a + 1
        return a, a[1:, ::-2], made, made, None

    a = np.asfortranarray(RNG.random((4, 5)))
    same, view, made, again, nothing = results(a)
    assert same is a and made is again and nothing is None
    assert np.shares_memory(view, a) and np.array_equal(view, a[1:, ::-2])
    assert made.flags.f_contiguous and made.flags.writeable


@pytest.mark.parametrize("length", [1, 3, 4, 16, 17, 100, 1000])
def test_sums_are_in_tree_order_wherever_they_stand(length, compute_tier):
    @td.jit
    def sums(m):
        rows = np.zeros(len(m), m.dtype)
        for i in range(len(m)):
            rows[i] = m[i].sum()
        return m.sum(), m.T.sum(), m.sum(1), m.T.copy().sum(0), rows, m[0] @ m[1]

    m = (RNG.normal(size=(3, length)) * 10.0 ** RNG.integers(-3, 4, (3, length))).astype(np.float32)
    rows = np.array([tree(row) for row in m])
    assert_alike(
        sums(m), (tree(m.ravel()), tree(m.T.ravel()), rows, rows, rows, tree(m[0] * m[1])), exact=True
    )


@pytest.mark.parametrize("shape", [(7, 5, 9), (40, 1000, 33), (2, 7001, 3), (9, 500, 1), (1, 777, 20)])
def test_a_product_has_the_bits_of_a_tensors(shape, cpu):
    m, k, n = shape
    a, b = RNG.normal(size=(m, k)).astype(np.float32), RNG.normal(size=(k, n)).astype(np.float32)
    device = nn.Device("cpu")
    expected = (device.tensor(a) @ device.tensor(b)).data()
    product = td.jit(lambda x, y: x @ y)
    assert_alike(product(a, b), expected, exact=True)
    assert n > 1 or np.array_equal(product(a, b[:, 0]), expected[:, 0])
    assert m > 1 or np.array_equal(product(a[0], b), expected[0])


def test_a_running_sum_has_the_bits_of_a_scan(compute_tier):
    x = RNG.normal(size=1234).astype(np.float32)
    assert_alike(td.jit(lambda x: x.cumsum())(x), td.reference.inclusive_scan(x), exact=True)


def test_a_long_sort_is_stable(compute_tier):
    check(lambda x: (np.argsort(x, kind="stable"), np.sort(x)), RNG.integers(0, 50, 3000))


def test_python_numbers_have_64_bits_and_give_way_to_dtypes():
    def numbers(x, k, n, dt):
        count, total, t = 0, 0.0, 0.0
        for i in range(len(x)):
            count += k[i]
            total += x[i]
            t += 0.1
        return count, total, t, n * n * len(x), x * (dt / n**2), math.floor(dt * 1e12), 0.1, k[0] + 1

    x, k = np.ones(4, np.float32), np.full(4, 2**30, np.int32)
    expected = (
        np.int64(2**32),
        np.float32(4),
        0.4,
        4 * 10**10,
        x * (0.3 / 10**10),
        3 * 10**11,
        0.1,
        k[0] + 1,
    )
    assert_alike(td.jit(numbers)(x, k, 10**5, 0.3), expected, exact=True)


def test_arithmetic_on_python_arguments_needs_no_f64_on_the_device(webgpu):
    with td.using(limits={"f64": 0}):
        check(lambda x, dt, dx: x * (dt / dx**2), np.ones(5, np.float32), 0.1, 0.3, exact=True)


def test_other_sizes_and_numbers_need_no_other_translation(monkeypatch):
    @td.jit
    def window(a, b, start, scale):
        return (a[start:] * scale).sum() + (a[1:] + b[:-1]).max()

    translations, translate = [], frontend.translate
    monkeypatch.setattr(frontend, "translate", lambda *x, **y: translations.append(x) or translate(*x, **y))
    for size, start, scale in [(9, 2, 0.5), (100, -3, 2.0), (5, 77, 1.0)]:
        a = RNG.random(size)
        assert_alike(window(a, a + 1, start, scale), window.py_func(a, a + 1, start, scale))
    assert len(translations) == 1


def test_an_extent_of_one_broadcasts_although_an_earlier_call_had_none():
    add = td.jit(lambda a, b, axis: (a + b).sum(axis))
    for shapes, axis in [
        (((3, 4), (3, 4)), 0),
        (((3, 1), (3, 4)), 0),
        (((3, 4), (1, 1)), 1),
        (((1, 0), (2, 1)), 1),
    ]:
        a, b = (RNG.random(shape) for shape in shapes)
        assert_alike(add(a, b, axis), (a + b).sum(axis))


def test_a_captured_array_is_passed_at_each_call(monkeypatch):
    scale = td.jit(lambda x: x * TABLE)
    monkeypatch.setitem(globals(), "TABLE", np.arange(4.0))
    assert_alike(scale(2), 2 * TABLE)
    TABLE[1] = 9
    assert_alike(scale(2), 2 * TABLE)
    monkeypatch.setitem(globals(), "TABLE", np.ones((2, 2), np.int32))
    assert_alike(scale(2), 2 * TABLE)


@pytest.mark.parametrize(
    ("function", "error", "text"),
    [
        (lambda m: m + m.T, ValueError, r"broadcast together with shapes \(2,3\) \(3,2\)"),
        (lambda m: m @ m, ValueError, "3 is not 2"),
        (lambda m: m.sum(axis=2), np.exceptions.AxisError, "axis 2 is out of bounds"),
        (lambda m: m[:0].max(), ValueError, "zero-size array"),
        (lambda m: m.reshape(4, -1), ValueError, "cannot reshape array of size 6"),
        (lambda m: np.linalg.inv(m[:, :2]), np.linalg.LinAlgError, "Singular"),
        (lambda m: np.linalg.cholesky(-m[:, :2]), np.linalg.LinAlgError, "positive definite"),
        (lambda m: np.zeros(1 - len(m)), ValueError, "negative dimensions"),
        (lambda m: m[[0, 2]], IndexError, "index 2, length 2"),
        (lambda m: m[m[0] > 0], IndexError, "boolean index did not match"),
        (lambda m: m[0, 0, 0], IndexError, "too many"),
        (lambda m: np.concatenate((m, m.T)), ValueError, "must match exactly"),
        (lambda m: np.add(m, 1j, out=m), TypeError, "Cannot cast"),
        (lambda m: (m > 0) - (m > 1), TypeError, "boolean subtract"),
        (lambda m: 1 if m > 0 else 2, ValueError, "ambiguous"),
        (lambda m: m[m > 0] + m[0, :2], ValueError, r"shapes \(6,\) \(2,\)"),
    ],
)
def test_bad_input_raises_what_numpy_raises_with_the_line(function, error, text, compute_tier):
    with pytest.raises(error):
        function(np.ones((2, 3)))
    with pytest.raises(error, match=text) as caught:
        td.jit(function)(np.ones((2, 3)))
    assert "lambda m:" in str(caught.value)


def test_what_cannot_be_passed_or_compiled_is_named():
    def clear(a):
        a[1:] = 0

    with pytest.raises(ValueError, match=r"read-only(.|\n)*a\[1:\] = 0"):
        td.jit(clear)(np.broadcast_to(1.0, 3))
    for array in (np.array(["a"]), np.array([None])):
        with pytest.raises(TypeError, match="parameter `a`"):
            td.jit(clear)(array)
    with pytest.raises(td.CompileError, match=r"`einsum`(.|\n)*Use `@`"):
        td.jit(lambda a: np.einsum("i,i", a, a))(np.ones(2))
    with pytest.raises(td.CompileError, match="'where'"):
        td.jit(lambda a: a.sum(where=a > 0))(np.ones(2))
    with pytest.raises(TypeError, match="no option `inline`"):
        td.jit(inline="always")


def test_numbas_options_and_foreign_annotations_change_nothing():
    @td.jit(nopython=True, parallel=True, cache=True, error_model="numpy")
    def total(a: np.ndarray, b: Array[f32], scale: float = 0.1) -> float:
        s = 0.0
        for i in td.prange(len(a)):
            s += a[i] * scale + b[i]
        return s

    assert total(np.ones(1), np.zeros(1, np.float32)) == 0.1
    with pytest.raises(TypeError, match="parameter `b`"):
        total(np.ones(1), np.zeros(1))


def test_a_kernel_has_array_expressions_with_its_own_types(compute_tier):
    @td.kernel
    def centred(x: Array[f32], k):
        return x - x.mean() + k * 0.5 + np.zeros(len(x))

    assert_alike(centred(np.float32([1, 2, 6]), np.int32([2, 4, 6])), np.float32([-1, 1, 6]))


def test_a_time_loop_runs_on_a_gpu_with_no_warning_and_raises_its_earliest_error(compute_tier):
    @td.kernel
    def steps(x: Array[f32], count: int, limit: f32):
        for step in range(count):
            for i in range(len(x)):
                assert x[i] < limit, f"step {step}"
                x[i] += 1

    x = np.zeros(100, np.float32)
    with warnings.catch_warnings(action="error"):
        steps(x, 300, 1000)
    assert (x == 300).all() and "a time loop" in steps.explain()
    with pytest.raises(AssertionError, match="step 5\n"):
        steps(x, 9, 305)


def test_a_while_time_loop_needs_peeks_on_webgpu(webgpu):
    def halving(x):
        while x.max() > 1:
            x /= 2

    check(halving, np.arange(100.0))
    with td.using(peek=False), pytest.raises(td.TierError, match="peek=False"):
        td.jit(halving)(np.arange(100.0))


def test_residents_give_residents_with_no_readback(compute_tier):
    @td.jit
    def scaled(m, by):
        return (m / by).T, m.sum()

    m = RNG.random((3, 4))
    with td.trace() as report:
        made, total = scaled(td.resident(m), 2.0)
        again, _ = scaled(made[1:, ::-1], total)
    assert isinstance(again, td.Resident) and isinstance(total, td.Scalar) and report.readbacks == 0
    assert_alike(again, ((m / 2).T[1:, ::-1] / m.sum()).T)


def test_slices_of_a_resident_are_views(compute_tier):
    @td.kernel
    def double(x: Array[f32]):
        for i in range(len(x)):
            x[i] *= 2

    host = np.arange(12, dtype=np.float32).reshape(3, 4)
    resident = td.resident(host)
    for each in (host, resident):
        double(each[:, 1])
        each[1:, ::2] = each[:-1, 1::2]
        each.T[0, :2] = [7, 8]
        each[2, 3] = -1
    assert_alike((resident, resident[::-1].T, resident[1:, 1][1]), (host, host[::-1].T, host[2, 1]))
    assert td.sum(resident[:, 2]).read() == host[:, 2].sum()


def test_it_takes_its_place_in_programs_and_fuse_scopes(compute_tier):
    @td.jit
    def smooth(u, rate):
        u[1:-1] += rate * (u[2:] - 2 * u[1:-1] + u[:-2])
        return u * 2

    @td.program
    def thrice(u, rate: f32):
        for _ in td.loop(max_iterations=3):
            u = smooth(u, rate)
        return u

    u = RNG.random(50).astype(np.float32)
    expected = smooth.py_func(smooth.py_func(smooth.py_func(u.copy(), 0.25), 0.25), 0.25)
    assert_alike(thrice(td.resident(u), 0.25), expected, exact=True)
    with td.fuse():
        made = smooth(smooth(smooth(td.resident(u), 0.25), 0.25), 0.25)
    assert_alike(made, expected, exact=True)


def test_a_saved_plan_keeps_array_statements_and_the_order_of_their_sums(compute_tier, tmp_path):
    @td.jit
    def whiten(m):
        for _ in range(2):
            m -= m.sum(1)[:, None] / 7
        return m @ m.T

    @td.program
    def twice(m):
        return whiten(whiten(m))

    m = RNG.random((20, 50)).astype(np.float32)
    twice.plan(m).save(tmp_path / "a.trdl")
    assert_alike(td.load(tmp_path / "a.trdl")(m.copy()), whiten(whiten(m.copy())), exact=True)


def test_a_random_f64_has_more_digits_of_the_same_f32(compute_tier):
    @td.jit
    def draws(n):
        wide, narrow, normal = np.empty(n), np.empty(n), np.empty(n)
        for i in range(n):
            wide[i], narrow[i] = td.random(1, i, dtype=td.f64), td.random(1, i)
            normal[i] = td.random_normal(1, i, dtype=td.f64)
        return wide, narrow, normal

    wide, narrow, normal = draws(20_000)
    assert wide[7] == td.random(1, 7, dtype=td.f64) != np.float32(wide[7])
    assert np.array_equal(np.floor(wide * 2**24) / 2**24, narrow)
    assert abs(normal.mean()) < 0.03 and abs(normal.std() - 1) < 0.03


@td.kernel
def add_into(source: td.Array[td.f32], target: td.Array[td.f32]):
    for i in range(len(target)):
        target[i] += source[i]


@td.compute(workgroup_size=1)
def add_in_groups(source: td.Array[td.f32], target: td.Array[td.f32]):
    target[td.global_id().x] += source[td.global_id().x]


@td.program
def add_in_a_program(source, target):
    add_into(source, target)
    return target[1:]


@pytest.mark.parametrize(
    "add", [add_into, add_in_a_program, lambda *arrays: add_in_groups.dispatch(3, *arrays)]
)
def test_every_kind_of_call_writes_a_slice_unless_it_meets_another(add, compute_tier):
    r, expected = td.arange(6, dtype=td.f32), np.arange(6, dtype=np.float32)
    for source, target in [(np.s_[::2], np.s_[1::2]), (np.s_[3:], np.s_[2::-1])]:
        made = add(r[source], r[target])
        expected[target] += expected[source]
        np.testing.assert_array_equal(r.read(), expected)
        assert made is None or made.read().tolist() == expected[target][1:].tolist()
    for source in (r[1:4], r):
        with pytest.raises(TypeError, match=r"td\.copy"):
            add(source, r[:3])


def test_what_needs_a_residents_own_memory_refuses_a_slice():
    @td.program
    def swap(r, steps: int):
        a, b = r[:2], r[2:]
        for _ in td.loop(max_iterations=steps):
            add_into(a, b)
            a, b = b, a

    for use in (lambda r: td.share(r[1:]), lambda r: swap(r, 3)):
        with pytest.raises((TypeError, td.CompileError), match="whole Resident"):
            use(td.zeros(4))


@pytest.mark.parametrize("view", [np.asfortranarray, lambda a: a[::2, ::-3]])
def test_an_annotated_kernel_copies_no_large_array_for_the_cpu(view, cpu):
    @td.kernel
    def double(a: td.Array2D[td.f32]) -> td.f32:
        total = 0.0
        for i in range(a.shape[0]):
            for j in range(a.shape[1]):
                a[i, j] *= 2
                total += a[i, j]
        return total

    a = view(np.random.default_rng(0).random((900, 1200), np.float32))
    dense = a.copy(order="C")
    assert double(a) == double(dense)
    tracemalloc.start()
    double(a)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < a.nbytes / 10
    np.testing.assert_array_equal(a, 2 * dense)


def test_a_repeated_call_gives_fresh_arrays_and_follows_its_numbers(compute_tier):
    @td.jit
    def shifted(a, offset, scale):
        b = np.cumsum(a)
        return b[offset:] * np.float32(scale / 2), a

    for move in (np.array, td.resident):
        a = move(np.arange(9, dtype=np.float32))
        numbers = [(1, 1.0), (1, 1.0), (1, 1.0), (1, 0.0), (1, -0.0), (3, 1.0), (3, 1.0), (1, 1.0)]
        made = [shifted(a, *each) for each in numbers]
        for (found, same), each in zip(made, numbers, strict=True):
            assert np.asarray(found).tobytes() == shifted.py_func(np.asarray(a), *each)[0].tobytes()
            assert same is a


def test_the_idioms_of_older_numpy_code(compute_tier):
    def idioms(a, out):
        from math import pi

        import numpy as xp

        b = a + 1
        b.shape = -1
        with xp.errstate(divide="ignore"):
            b = pi / xp.floor(b)
        a.max(0, out)
        return b, a.var(1, None, None, 1), xp.sum(a, 0, None, None, True)

    check(idioms, np.arange(6.0).reshape(2, 3) - 1, np.zeros(3))


def test_a_new_shape_that_another_name_would_miss_is_refused():
    def through_a_second_name(a):
        b = c = a + 1
        b.shape = -1
        return c

    def on_an_argument(a):
        a.shape = -1

    for function in (through_a_second_name, on_an_argument):
        with pytest.raises(td.CompileError, match="reshape"):
            td.jit(function)(np.ones((2, 2)))


@pytest.mark.parametrize("transposed", [(), (0,), (1,)])
def test_products_of_every_outline(transposed, compute_tier):
    product, rng = td.jit(lambda a, b: a @ b), np.random.default_rng(0)
    for m, k, n in [(40, 3, 3), (3, 700, 40), (13, 70, 45), (30, 401, 2), (12, 5, 33)]:
        sides = [rng.integers(-9, 9, shape).astype(np.float32) for shape in ((m, k), (k, n))]
        a, b = (np.asfortranarray(x) if at in transposed else x for at, x in enumerate(sides))
        np.testing.assert_array_equal(product(a, b), a @ b)


def _long_rows(a, counts):
    lagged = np.zeros(3, a.dtype)
    for lag in range(3):
        lagged[lag] += np.sum(a[0, lag:] * a[1, : a.shape[1] - lag])
    return a.sum(1), a.max(1), a.argmin(1), counts.sum(1), (a > 0.999).any(1), a.std(1), lagged


@pytest.mark.parametrize("length", [127, 128, 513, 3000, 20_001])
def test_a_workgroup_that_shares_long_rows_keeps_their_bits(length, compute_gpu):
    rng = np.random.default_rng(length)
    a, counts = rng.standard_normal((3, length), np.float32), rng.integers(0, 99, (2, length), np.int32)
    a[2, [5, -1]] = a[2].min()
    with td.using(prefer=["cpu"]):
        expected, _ = check(_long_rows, a, counts)
    assert_alike(td.jit(_long_rows)(a, counts), expected, exact=True)


@pytest.mark.parametrize("length", [0, 255, 256, 70_000])
def test_a_store_through_a_mask_that_is_made_twice(length, compute_tier):
    def inverted(a):
        a[a > 0] = 1 / a[a > 0]

    check(inverted, np.random.default_rng(0).standard_normal(length, np.float32), exact=True)


def test_nan_to_num_treats_both_parts_of_a_complex_number(cpu):
    def cleaned(z):
        return np.nan_to_num(z, nan=2.0, posinf=3.0), np.nan_to_num(z[1])

    check(cleaned, np.array([complex(np.nan, np.inf), complex(-np.inf, 1)], np.complex64), exact=True)
