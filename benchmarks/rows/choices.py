"""Rows for what is decided at each call: `offsets` needs a proof to hold, and `placement` needs a tier."""

import dataclasses
import functools
import itertools

import numpy as np

import treadle as td
from benchmarks import sides
from benchmarks.contests import Contest, row, uniform
from benchmarks.rows import nbody, streaming
from treadle import Array, f32, i32

WINDOW = 256
OFFSETS = 1 << 22


@td.kernel
def window(x: Array[f32], o: i32, out: Array[f32]) -> None:
    for i in range(len(out)):
        out[i] = x[i + o]


@row("offsets")
def offsets_row(machine):
    x = uniform(OFFSETS + WINDOW)

    def side(offsets):
        source, out = machine.array(x), machine.array(np.zeros(WINDOW, f32))
        return sides.on_treadle(lambda: window(source, next(offsets), out), output=out)

    yield Contest(
        work=f"x[i + o] on {WINDOW} f32, with a new o at every call",
        ours=lambda: side(itertools.count(7)),
        peers={"Treadle, the same o": lambda: side(itertools.repeat(7))},
        expected=x[7:][:WINDOW],
        is_exact=True,
        min_ratio=1 / 1.2,
    )


def preferring(tiers, make_side):
    """The settings change once for each turn, so that changing them is not timed."""

    def within(function, *args):
        with td.using(prefer=tiers):
            return function(*args)

    side = make_side()
    made = dataclasses.replace(side, step=functools.partial(within, side.step))
    made.seconds = functools.partial(within, side.seconds)
    return made


def placements(machine, make_side):
    """The fields of a contest between Treadle's own choice of a tier and each tier by name."""
    return {
        "ours": lambda: preferring(None, make_side),
        "peers": {
            f"Treadle on {tier}": functools.partial(preferring, [tier], make_side)
            for tier in ("cpu", machine.tier)
        },
        "min_ratio": 1 / 1.2,
    }


@row("placement", tiers=("cuda", "webgpu"))
def placement_row(machine):
    for n in [1000] if machine.is_small else [1000, 10**6, 5 * 10**7]:
        x, y = uniform(n), uniform(n, seed=1)
        yield Contest(
            work=f"saxpy on NumPy arrays of {n:,} f32, with no prefer",
            expected=y + f32(streaming.FACTOR) * x,
            **placements(machine, lambda: streaming.our_saxpy(x, y.copy())),
        )
    bodies = nbody.random_bodies(machine)

    # With math="fast" a call's tier does not depend on its size, so only the default maths needs a choice.
    exact = td.kernel(nbody.pull.py_func)

    def pull(bodies):
        out = np.zeros((len(bodies), 3), f32)
        return sides.on_treadle(exact, bodies, out, output=out)

    for chosen in [bodies] if machine.is_small else [bodies[:1024], bodies[:8192], bodies]:
        work = f"{len(chosen):,} bodies in NumPy arrays, with no prefer"
        yield nbody.nbody_contest(chosen, work=work, **placements(machine, functools.partial(pull, chosen)))
