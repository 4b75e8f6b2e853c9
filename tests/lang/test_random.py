import math
import warnings

import numpy as np
import pytest

import treadle as td
from treadle import Array, f32, i32, i64, u32, u64

MASK = 2**32 - 1
COUNT = 1 << 16


def threefry(key, counter):
    """Threefry-2x32-20 on Python integers."""
    keys = [*key, key[0] ^ key[1] ^ 0x1BD11BDA]
    a, b = (counter[0] + keys[0]) & MASK, (counter[1] + keys[1]) & MASK
    for step in range(20):
        turn = (13, 15, 26, 6, 17, 29, 16, 24)[step % 8]
        a = (a + b) & MASK
        b = ((b << turn | b >> (32 - turn)) & MASK) ^ a
        if step % 4 == 3:
            n = step // 4 + 1
            a, b = (a + keys[n % 3]) & MASK, (b + keys[(n + 1) % 3] + n) & MASK
    return a, b


def expected_word(seed, index, stream=0):
    return threefry((seed & MASK, stream & MASK), (index & MASK, 0))[0]


@td.kernel
def fill_words(seed: i32, first: i32, stream: i32, out: Array[u32]) -> None:
    for i in range(len(out)):
        out[i] = td.random_u32(seed, first + i, stream)


@td.kernel
def fill_uniform(seed: i32, out: Array[f32]) -> None:
    for i in range(len(out)):
        out[i] = td.random(seed, i)


@td.kernel
def fill_normal(seed: i32, out: Array[f32]) -> None:
    for i in range(len(out)):
        out[i] = td.random_normal(seed, i)


def filled(kernel, dtype, *arguments, count=COUNT):
    out = np.zeros(count, dtype)
    kernel(*arguments, out)
    return out


def kolmogorov_statistic(probabilities):
    ranks = (np.arange(len(probabilities)) + 0.5) / len(probabilities)
    return np.abs(np.sort(probabilities) - ranks).max() * math.sqrt(len(probabilities))


@pytest.mark.parametrize(
    ("key", "counter", "answer"),
    [
        ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
        ((MASK, MASK), (MASK, MASK), (0x1CB996FC, 0xBB002BE7)),
        ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_the_oracle_gives_the_published_answers(key, counter, answer):
    assert threefry(key, counter) == answer


@pytest.mark.parametrize(
    "arguments",
    [
        (0, 0, 0),
        (1, 2, 3),
        (-1, -2, -3),
        (MASK, 2**31, 7),
        (2**70 + 5, -(2**40), 0),
        (np.int64(-9), u32(4), 1),
    ],
)
def test_the_host_takes_any_integer_without_a_warning(arguments):
    word = expected_word(*map(int, arguments))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        results = td.random_u32(*arguments), td.random(*arguments), td.random_normal(*arguments)
    assert [type(result) for result in results] == [np.uint32, np.float32, np.float32]
    assert results[:2] == (word, (word >> 8) / 2**24)


@pytest.mark.parametrize(("seed", "first", "stream"), [(0, 0, 0), (-5, -100, 3), (2**31 - 1, 2**30, -1)])
def test_a_kernel_gives_threefry(tier, seed, first, stream):
    words = filled(fill_words, u32, seed, first, stream, count=200)
    assert words.tolist() == [expected_word(seed, first + i, stream) for i in range(200)]


def test_wide_arguments_wrap(tier):
    @td.kernel
    def fill(seed: i64, stream: u64, out: Array[u32]) -> None:
        for i in range(len(out)):
            out[i] = td.random_u32(seed, u32(i), stream=stream)

    seed, stream = -(2**40) - 3, 2**63 + 9
    assert filled(fill, u32, seed, stream, count=9).tolist() == [
        expected_word(seed, i, stream) for i in range(9)
    ]


def test_uniform_numbers(tier):
    values = filled(fill_uniform, f32, 11)
    assert values[:50].tolist() == [td.random(11, i) for i in range(50)]
    assert 0 <= values.min() <= values.max() < 1
    assert kolmogorov_statistic(values) < 2
    for other in (np.roll(values, 1), filled(fill_uniform, f32, 12), abs(filled(fill_normal, f32, 11))):
        assert abs(np.corrcoef(values, other)[0, 1]) < 4 / math.sqrt(COUNT)


def test_normal_numbers(tier):
    values = filled(fill_normal, f32, 5)
    np.testing.assert_allclose(values[:50], [td.random_normal(5, i) for i in range(50)], rtol=2e-6)
    assert kolmogorov_statistic([0.5 + 0.5 * math.erf(v / math.sqrt(2)) for v in values.tolist()]) < 2
    with td.using(prefer=["cpu"]):
        assert values.tobytes() == filled(fill_normal, f32, 5).tobytes()
