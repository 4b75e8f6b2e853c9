"""`scaling`: ten times the data may cost twelve times the time. The peer takes it a tenth at a time."""

import numpy as np

import treadle as td
from benchmarks import sides
from benchmarks.contests import Contest, row, uniform
from benchmarks.rows import streaming
from benchmarks.rows.operations import integers

PARTS = 10


def contest(work, function, arrays, combine, expected):
    """`combine` makes the result of the whole from those of the parts."""

    def in_parts():
        parts = list(zip(*(np.split(each, PARTS) for each in arrays()), strict=True))
        side = sides.on_treadle(lambda: [function(*part) for part in parts])
        side.result = combine
        return side

    return Contest(
        work=work,
        ours=lambda: sides.on_treadle(function, *arrays()),
        peers={"Treadle, in tenths": in_parts},
        expected=expected,
        min_ratio=round(PARTS / 12, 2),
    )


def saxpy(x, y):
    streaming.saxpy(streaming.FACTOR, x, y)
    return y


@row("scaling", tiers=("cpu",))
def scaling_row(machine):
    # A tenth must not fit the last level of the cache either.
    n = PARTS * (1 << 10 if machine.is_small else 1 << 24)
    x = uniform(n)
    after = x + streaming.FACTOR * x
    yield contest(f"saxpy on {n:,} f32", saxpy, lambda: (x, x.copy()), np.concatenate, after)
    yield contest(f"sum of {n:,} f32", streaming.total, lambda: (x,), np.sum, x.sum(dtype=np.float64))
    keys = integers(n)
    yield contest(
        f"sort {n:,} i32", td.sort_by, lambda: (keys,), lambda parts: np.sort(parts, None), np.sort(keys)
    )
