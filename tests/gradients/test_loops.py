"""Gradients of loops that overwrite, branch, stop early and share memory."""

import math

import numpy as np
import pytest

import treadle as td
from tests.gradients.differences import check

X, Y = np.random.default_rng(0).uniform(0.3, 1.3, (2, 40))
GRID = np.random.default_rng(1).uniform(0.3, 1.3, (7, 9))
AT = np.random.default_rng(2).integers(0, 40, 40)
PARALLEL, IN_ORDER = {}, {}


def case(*arguments, table=PARALLEL):
    return lambda function: table.setdefault(function.__name__, (function, *arguments))[0]


@case(X, Y, 0.7)
def a_sum(x, y, a):
    total = 0.0
    for i in range(len(x)):
        total += a * x[i] * math.sin(y[i])
    return total


@case(X, Y)
def overwritten_elements(x, y):
    for i in range(len(x)):
        x[i] = x[i] * y[i]
        y[i] = x[i] * x[i] + y[i]
        x[i] *= y[i]


@case(X, Y, AT)
def a_gather(x, y, at):
    for i in range(len(x)):
        y[i] *= x[at[i]] * x[0]


@case(X, Y, AT)
def a_scatter(x, y, at):
    for i in td.parallel(len(x)):
        y[at[i]] += x[i] * x[i]
    return np.sum(y * y)


@case(X, Y)
def a_wrapped_stencil(x, y):
    n = len(x)
    for i in range(n):
        y[i] = x[i - 1] * x[(i + 1) % n] - x[i] ** 2


@case(GRID, 0.1, 5)
def a_time_loop(u, k, steps):
    v = u.copy()
    for _ in range(steps):
        v[1:-1, 1:-1] = u[1:-1, 1:-1] + k * (u[:-2, 1:-1] * u[2:, 1:-1] - u[1:-1, :-2] * u[1:-1, 2:])
        u, v = v, u
    return u, np.abs(u - v).max()


@case(X, Y, 101)
def a_long_time_loop(x, v, steps):
    for step in range(steps):
        v -= 0.01 * np.sin(x) * (1 + step % 3)
        x += 0.01 * v
    return np.sum(x * v)


@case(X)
def a_while_time_loop(x):
    while np.sum(x) < 100:
        x += 0.1 * np.sin(x) ** 2 + 0.1
    return np.sum(x * x)


@case(X, Y)
def inner_recurrences(x, y):
    for i in range(len(x)):
        a, b = x[i], 1.0
        for j in range(3 * i):
            a, b = math.sin(a * b) + 0.1, a * y[j % 40]
            if a > 0.95:
                break
            if j % 3:
                continue
            b += a
        x[i] = a * b


@case(X)
def an_inner_while(x):
    for i in range(len(x)):
        a = x[i]
        while a < 30:
            a += 0.01 * math.sqrt(a)
        x[i] = a


@case(X, Y)
def branches_and_kinks(x, y):
    total = 0.0
    for i in range(len(x)):
        if x[i] > y[i]:
            total += math.sqrt(x[i] - y[i])
        else:
            total += max(x[i], 0.7) * min(y[i], 1.0) + abs(x[i] - 0.8)
    return total


@case(X, Y)
def other_folds(x, y):
    product, least, best, at = 1.0, 9.0, 0.0, -1
    for i in range(len(x)):
        product *= x[i]
        least = min(least, x[i] * y[i])
        if y[i] * y[i] > best:
            best, at = y[i] * y[i], i
    return product, least, best, at


@case(X)
def a_local_array(x):
    for i in range(len(x)):
        table = td.local(td.f64, 100)
        table[0] = x[i]
        for j in range(1, 100):
            table[j] = math.cos(table[j - 1]) * table[j // 2] + x[i]
        x[i] = table[99 - i]


@case(GRID)
def running_sums_along_rows(a):
    for i in range(a.shape[0]):
        for j in range(1, a.shape[1]):
            a[i, j] = a[i, j] * a[i, j - 1] + 0.1


@case(X)
def overlapping_slices(x):
    x[1:] *= x[:-1]
    x[::-1] += np.exp(-x)
    return x[3] * x[5]


@case(X, Y, AT)
def selections(x, y, at):
    y[at] = x * x
    np.add.at(x, at, y)
    return x[at] * y, np.where(x > 1, np.log(x - 1), 0)


@case(X, Y)
def sorts_and_scans(x, y):
    return np.sort(x) * np.cumsum(y), np.cumprod(x), y[np.argsort(x)]


@case(GRID, GRID.T + 1)
def products_and_solves(a, b):
    square = a @ b + 5 * np.eye(7)
    return (
        np.linalg.solve(square, a),
        np.linalg.inv(square) @ a[:, 0],
        np.linalg.cholesky(a @ a.T + np.eye(7)),
    )


@case(GRID)
def reductions_along_axes(a):
    return a.sum(0), a.max(1), a.prod(1), a.std(0), np.linalg.norm(a, axis=1), a.mean(), a.var()


@case(X, 0.7)
def a_serial_product_in_a_time_loop(x, a):
    product, steps = 1.0, 0
    while steps < 3 and x[0] < 9:
        steps += 1
        for i in range(len(x)):
            product *= 1 + 0.01 * a * x[i]
        x *= 1 + 0.1 * product
    return product


@case(X, Y, table=IN_ORDER)
def a_recurrence(x, y):
    for i in range(1, len(x)):
        x[i] = math.sin(x[i - 1] * x[i]) + y[i] * x[i // 2]


@case(1.3, 20_000, table=IN_ORDER)
def a_long_scalar_loop(a, steps):
    x, v = a, 0.0
    for _ in range(steps):
        v -= 1e-3 * a * math.sin(x)
        x += 1e-3 * v
    return x


@case(X, table=IN_ORDER)
def an_insertion_sort(x):
    for i in range(1, len(x)):
        j = i
        while j > 0 and x[j - 1] > x[j]:
            x[j - 1], x[j] = x[j] * 1.001, x[j - 1]
            j -= 1


@pytest.mark.parametrize("name", PARALLEL)
def test_a_parallel_function_has_the_slopes_of_its_python(name, compute_tier):
    check(*PARALLEL[name])


@pytest.mark.parametrize("name", IN_ORDER)
def test_a_sequential_function_has_the_slopes_of_its_python(name, cpu):
    check(*IN_ORDER[name])
