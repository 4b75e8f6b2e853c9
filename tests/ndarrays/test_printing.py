"""`print` in compiled code."""

import numpy as np
import pytest

import treadle as td


def chatter(x, steps):
    print("start", len(x), x[0], sep="|")
    while steps > 0:
        for i in range(len(x) - 1, -1, -1):
            x[i] += 1
            if i % 40 == 0:
                print(f"{steps}: x[{i}] = {x[i]:.2f}", x[i] > 50, (i, 0.5), end=";\n")
        steps -= 1
    print()


def test_it_prints_what_python_would_in_the_same_order(compute_tier, capsys):
    x = np.arange(100, dtype=np.float32) / 3
    chatter(x.copy(), 3)
    expected = capsys.readouterr().out
    td.jit(chatter)(x.copy(), 3)
    td.jit(chatter)(td.resident(x), 3)
    assert capsys.readouterr().out == 2 * expected


def test_what_precedes_a_failure_is_printed(compute_tier, capsys):
    @td.kernel
    def failing(x: td.Array[td.f32]):
        print("looking at", len(x))
        return x[9]

    with pytest.raises(IndexError):
        failing(np.zeros(2, np.float32))
    assert capsys.readouterr().out == "looking at 2\n"


def test_too_much_is_cut_short_with_a_note(compute_tier, capsys):
    @td.jit
    def flood(n):
        for i in range(n):
            print(i)

    flood(200_000)
    printed = capsys.readouterr()
    assert 60_000 < len(printed.out.split()) < 200_000
    assert "more than the 1 MiB" in printed.err
