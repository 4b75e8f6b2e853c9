"""A proof holds for all the numbers that satisfy its guards, and those are few and wide."""

import cProfile
import pstats
import random

import numpy as np
import pytest

import treadle as td
from tests.fuzzing import load, races
from tests.fuzzing.families import FAMILIES
from treadle.compiler.analysis.fits import FitFinder
from treadle.compiler.analysis.known import Known
from treadle.compiler.analysis.proof import Prover
from treadle.compiler.proofs import prover_of

HEADER = "def kernel(a: Array[i32], x: Array[i32], m: Array2D[i32], h: int, w: int, o: int):"
EDGES = [0, 1, 2, 3, 255, 46340, 46341, 65535, 65536, 2**30, 2**31 - 2, 2**31 - 1]


class Concrete(Known):
    """Gives plain integers, so that the proof that it is compared with uses no symbolic arithmetic."""

    def number(self, value):
        found = super().number(value)
        return found if found is None else int(found)


class Proofs:
    def __init__(self, kernel, arguments):
        instance, _ = kernel._bind(tuple(arguments))
        self.function = prover_of(instance.routine).function
        self.extents = {extent for buffer in self.function.buffers for extent in buffer.shape}
        self.prover = Prover(self.function)
        self.finder = FitFinder(self.prover)

    def prove(self, numbers, kind=Known):
        known = kind(self.function.params, numbers)
        try:
            result = self.finder.find(known), self.prover.prove(known)
        except ValueError as too_many_iterations:
            result = str(too_many_iterations)
        return result, known.guards()

    def numbers(self, rng):
        small = [rng.randint(0, 9), rng.randint(2, 40)]
        sizes = [*small, *small, small[0] * small[1], 1000, *rng.choices(EDGES, k=rng.choice([0, 0, 3]))]
        signs = [[1] if param in self.extents else [1, 1, 1, -1] for param in self.function.params]
        return [rng.choice(sizes) * rng.choice(each) for each in signs]

    def moved_to_an_edge(self, rng, numbers, guards):
        """Moves one number as far towards another as the guards allow, since a wrong guard shows there."""
        at = rng.randrange(len(numbers))
        lowest = 0 if self.function.params[at] in self.extents else -(2**31)
        inside, outside = numbers[at], rng.choice([lowest - 1, 2**31, max(self.numbers(rng)[at], lowest) + 1])
        while abs(inside - outside) > 1:
            middle = (inside + outside) // 2
            holds = guards.hold([*numbers[:at], middle, *numbers[at + 1 :]])
            inside, outside = (middle, outside) if holds else (inside, middle)
        return [*numbers[:at], inside, *numbers[at + 1 :]]

    def compare_with_fresh_proofs(self, rng):
        """Returns how many other calls the first proofs served."""
        served = 0
        for _ in range(3):
            numbers = self.numbers(rng)
            result, guards = self.prove(numbers)
            assert guards.hold(numbers)
            assert result == self.prove(numbers, Concrete)[0]
            for _ in range(8):
                if numbers != (numbers := self.moved_to_an_edge(rng, numbers, guards)):
                    assert result == self.prove(numbers, Concrete)[0], (numbers, guards)
                    served += 1
        return served


def proofs_of(body):
    lines = [f"{'    ' * depth}{text}" for depth, text in enumerate(body.replace(": ", ":\n").split("\n"), 1)]
    return proofs_for([HEADER, *lines])


def proofs_for(lines):
    kernel = td.kernel(load("\n".join(lines), races.NAMES | {"td": td})["kernel"])
    return Proofs(kernel, [np.zeros(4, np.int32), np.zeros(4, np.int32), np.zeros((2, 2), np.int32), 1, 1, 1])


WIDE = [
    "for i in range(w): a[i] = x[i + o]",
    "for i in range(w): a[i + o] += x[i]",
    "for i in range(h): for j in range(w): a[i * w + j] += 1",
    "for i in range(h): for j in range(w): for c in range(4): a[(i * w + j) * 4 + c] = x[j + o]",
    "for i in range(h * w): m[i // w, i % w] = 1",
    "for i in range(len(x)): a[x[i]] += 1",
    "for i in range(w): a[i] = x[(i + 1) % w] + x[max(i - 1, 0)] + int((i + 1) / h)",
    "for i in range(1, h - 1): for j in range(1, w - 1): m[i, j] = x[(i - 1) * w + j] + x[i * w + j + 1]",
    "for i in range(0, len(a), w): a[i] = 0",
    "for i in range(1, w): a[i] += a[i - 1]",
]
NARROW = [
    "for i in range(w): a[i + o] = a[i]",
    "for i in range(w): a[i] = int((i * h + o) / 3)",
    "for i in range(h): for j in range(i + 1, w): m[j, i] = m[i, j]",
    "for i in range(h): for j in range(w): a[i * o + j] = 1",
    f"for i in range(w): a[{'(' * 20}i{' * 2147483647 + o)' * 20} % h] = 1",
    "for i in range(w): if i & o == 0: a[i] = a[i ^ o]",
]


@pytest.mark.parametrize("body", WIDE)
def test_new_offsets_and_sizes_satisfy_the_first_guards(body):
    proofs = proofs_of(body)

    def numbers(length, side, **scalars):
        lengths = {"a": length, "x": length, "m": side}
        return [(lengths | scalars)[param.name[0]] for param in proofs.function.params]

    _, guards = proofs.prove(numbers(5000, 50, h=20, w=30, o=0))
    assert len(guards.ranges) <= 12
    assert guards.hold(numbers(5000, 50, h=20, w=30, o=17))
    assert guards.hold(numbers(900_001, 700, h=333, w=512, o=1000))


@pytest.mark.parametrize("body", WIDE + NARROW)
def test_common_loops_agree_with_fresh_proofs(body):
    proofs, rng = proofs_of(body), random.Random(body)
    assert sum(proofs.compare_with_fresh_proofs(rng) for _ in range(2)) > 10


def compare_generated(seeds):
    served = 0
    for seed in seeds:
        kernel, rng = races.loaded(FAMILIES["indices"].case(seed).source)
        proofs = Proofs(kernel, races.index_arguments(rng).values())
        served += proofs.compare_with_fresh_proofs(random.Random(seed))
    return served


@pytest.mark.parametrize("first", range(0, 60, 15))
def test_generated_loops_agree_with_fresh_proofs(first):
    assert compare_generated(range(first, first + 15)) > 75


@pytest.mark.parametrize(
    "line", ["a[i] += x[i + {k}]", "a[i * 1000 + {k}] = 1", "a[x[i] + {k}] += 1", "a[i + 1] += a[i]"]
)
def test_the_work_of_a_proof_grows_in_line_with_the_accesses(line):
    def calls(count):
        rules = [f"        if x[i] > {k}: {line.format(k=k)}" for k in range(count)]
        proofs = proofs_for([HEADER, "    for i in range(w):", *rules])
        profile = cProfile.Profile()
        profile.runcall(proofs.prove, [10**6 if x in proofs.extents else 9 for x in proofs.function.params])
        return pstats.Stats(profile).total_calls

    assert calls(80) < 4.8 * calls(20)
