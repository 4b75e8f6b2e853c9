"""The kinds of case that are generated, how each is checked, and how often it is chosen."""

import random
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from . import arrays, comparison, generators, gradients, guards, kernels, patterns, programs, races, scatters


class Family(NamedTuple):
    """`check` takes a case's text and the tiers, as `comparison.check` does."""

    writer: Callable
    weight: float
    check: Callable = comparison.check

    def case(self, seed):
        return self.writer(random.Random(f"case {seed}")).case()


def _large(random):
    return kernels.Kernel(
        random, is_large=True, has_weak=random.random() < 0.5, may_fail=random.random() < 0.3
    )


FAMILIES = {
    "kernels": Family(kernels.Kernel, 22),
    "failures": Family(partial(kernels.Kernel, may_fail=True), 10),
    "large": Family(_large, 1),
    "fusion": Family(programs.Calls, 6),
    "programs": Family(programs.Program, 12),
    "indices": Family(patterns.Indices, 7, races.check_indices),
    "folds": Family(patterns.Folds, 5, races.check_folds),
    "guards": Family(guards.Guards, 7),
    "arrays": Family(arrays.Arrays, 15, arrays.check),
    "scatters": Family(scatters.Scatters, 8, scatters.check),
    "generators": Family(generators.Generators, 8, generators.check),
    "gradients": Family(gradients.Gradients, 6, gradients.check),
    "widths": Family(partial(kernels.Kernel, has_weak=True), 26),
}
