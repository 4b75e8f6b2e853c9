"""Random programs, as text that runs both under Treadle and, with stand-ins for its names, in NumPy."""

import types

import numpy as np

import treadle as td
from treadle import Array, f32

ARRAYS = ("a", "b", "c", "d")
FLOATS = ("s", "t")


@td.kernel
def blend(x: Array[f32], k: f32, y: Array[f32]) -> None:
    for i in range(len(y)):
        y[i] = y[i] * 0.5 + x[i] * (k / (1 + abs(k)))


@td.kernel
def turn(x: Array[f32], y: Array[f32]) -> None:
    for i in range(len(y)):
        y[i] = x[i - 1] + 0.25


@td.kernel
def clip(y: Array[f32], k: f32) -> None:
    for i in range(1, len(y)):
        if y[i] > k:
            y[i] = 0.75


@td.kernel
def lead(x: Array[f32], y: Array[f32]) -> None:
    first = x[0]
    for i in range(len(y)):
        y[i] = y[i] * 0.75 - first


@td.kernel
def total(x: Array[f32]) -> f32:
    found = 0.0
    for i in range(len(x)):
        found += x[i]
    return found / len(x)


KERNELS = {"td": td, "blend": blend, "turn": turn, "clip": clip, "lead": lead, "total": total}


def _total(x):
    level = x
    while len(level) > 1:
        even = len(level) & ~1
        level = np.concatenate([level[0:even:2] + level[1:even:2], level[even:]])
    return (f32(0) + level[0]) / f32(len(x))


def _loop(predicate=None, *, max_iterations, min_iterations=0, lowering):
    for i in range(max_iterations):
        if predicate and i >= min_iterations and not predicate():
            return
        yield np.int32(i)


ORACLE = {
    "td": types.SimpleNamespace(copy=np.copy, zeros_like=np.zeros_like, loop=_loop),
    "blend": lambda x, k, y: np.copyto(y, y * f32(0.5) + x * (f32(k) / (1 + abs(f32(k))))),
    "turn": lambda x, y: np.copyto(y, np.roll(x, 1) + f32(0.25)),
    "clip": lambda y, k: np.copyto(y[1:], f32(0.75), where=y[1:] > f32(k)),
    "lead": lambda x, y: np.copyto(y, y * f32(0.75) - x[0]),
    "total": _total,
}


class Writer:
    """The four names always hold four different arrays, so no call takes one twice."""

    def __init__(self, random, *, has_control):
        self.random = random
        self.has_control = has_control

    def number(self):
        pick, (x, y) = self.random.choice, self.random.sample(FLOATS, 2)
        plain = [
            x,
            f"{x} * 0.5 + {y}",
            f"{x} - 0.125",
            f"total({pick(ARRAYS)})",
            f"{pick(ARRAYS)}[1]",
            f"-{x}",
        ]
        return pick(plain + [f"({x} if {self.condition()} else {y} + 1)"] * self.has_control)

    def condition(self, loops=0):
        pick = self.random.choice
        simple = ["s > t", "s < 0.3", f"total({pick(ARRAYS)}) > 0.1", "n % 2 == 0", "n < 3"]
        simple += [f"i{loops} % 3 == 1", f"i{loops} > 1"] * bool(loops)
        return pick([*simple, f"{pick(simple)} and not {pick(simple)}", f"{pick(simple)} or {pick(simple)}"])

    def simple(self):
        x, y, z = self.random.sample(ARRAYS, 3)
        return self.random.choice(
            [
                *[f"blend({x}, {self.number()}, {y})"] * 3,
                f"turn({x}, {y})",
                f"clip({x}, {self.number()})",
                f"lead({x}, {y})",
                f"{self.random.choice(FLOATS)} = {self.number()}",
                "s, t = t, s",
                "n += 1",
                *[f"if {self.condition()}: n += 1"] * (2 * self.has_control),
                f"{x}, {y} = {y}, {x}",
                f"{x}, {y}, {z} = {y}, {z}, {x}",
                f"{x} = td.copy({y})",
                f"{x} = td.zeros_like({y})",
                f"new = td.zeros_like({x}); blend({x}, t, new); blend(new, s, {y})",
                f"{x}.fill({self.number()})",
            ]
        )

    def block(self, depth, loops):
        lines = []
        for _ in range(
            self.random.randint(1, 3) if depth else self.random.randint(3, 6 if self.has_control else 14)
        ):
            roll = self.random.random() if self.has_control and depth < 3 else 1
            if roll < 0.25 and loops < 2:
                most = self.random.randint(0, 5)
                test = self.random.choice(["None", f"lambda: {self.condition()}"])
                bounds = f"max_iterations={most}, min_iterations={self.random.randint(0, min(most, 2))}"
                lines += [f"for i{loops + 1} in td.loop({test}, {bounds}, lowering=lowering):"]
                lines += self.block(depth + 1, loops + 1)
            elif roll < 0.45:
                lines += [f"if {self.condition(loops)}:", *self.block(depth + 1, loops)]
                lines += [self.random.choice(["    break", "    continue", "    pass"])] * bool(loops)
                lines += ["else:", *self.block(depth + 1, loops)] if self.random.random() < 0.4 else []
            else:
                lines.append(self.simple())
        return [f"    {line}" for line in lines]

    def text(self):
        head = ["def text(a, b, c, d, s, t, lowering):", "    n = 0"]
        return "\n".join([*head, *self.block(0, 0), "    return a, b, c, d, s, t, n", ""])
