"""What every generator shares: random choices, indented lines, and arguments written out as text."""

import itertools
import math
import struct
from typing import NamedTuple

DTYPES = {
    "f32": "float32",
    "f64": "float64",
    "i32": "int32",
    "i64": "int64",
    "u32": "uint32",
    "u64": "uint64",
    "u8": "uint8",
    "bool": "bool_",
}
NARROW = ("f32", "i32", "u32")
WIDE = ("f64", "i64", "u64")
VECTORS = {
    f"{prefix}vec{length}": (scalar, length)
    for prefix, scalar in zip(("", "i", "u"), NARROW, strict=True)
    for length in (2, 3, 4)
}

_FLOAT_EDGES = [0.0, 0.0, 0.5, 1.0, 1.5, 2.5, 1e-9, 0.49999997, 8388607.5, 3e38, math.inf, math.nan]
_FLOAT_EDGES += [2.0**power * scale for power in (24, 31, 32, 53, 63, 64) for scale in (1, 1 - 2.0**-24)]
_INTEGER_EDGES = [0, 32, 64, 2**24, 2**30, 2**31, 2**32, 2**53, 2**62 + 2**38, 2**63]

SCAFFOLDING = {
    "unproved": "unproved = range  # Such a loop may run in order.",
    "repeated": (
        "def repeated(dtype, n, values):\n"
        "    period = np.array(values, dtype)\n"
        "    return period[np.arange(n) % period.shape[0]]"
    ),
    "called": (
        "def called(kernel, **arguments):\n"
        "    return kernel(**arguments), {name: x for name, x in arguments.items() if np.ndim(x)}"
    ),
}


class Case(NamedTuple):
    """A module's text, and the features that the report should count for it."""

    source: str
    covers: frozenset[str] = frozenset()


def scalar_of(type):
    return VECTORS.get(type, (type,))[0]


class Writer:
    """A generator. It is made from a `random.Random`, and its method `case` gives a `Case`."""

    def __init__(self, random):
        self.random = random
        self._names = itertools.count()
        self.lines = []
        self.depth = 1
        self.covers = set()

    def between(self, low, high):
        return self.random.randint(low, high)

    def pick(self, *options):
        return self.random.choice(options)

    def one_in(self, count):
        return self.random.randrange(count) == 0

    def fresh(self, stem):
        return f"{stem}{next(self._names)}"

    def line(self, text):
        self.lines.append("    " * self.depth + text)

    def nested(self, header, fill):
        self.line(header)
        self.depth += 1
        fill()
        self.depth -= 1

    def datum(self, type, edge_share):
        """A Python value for an element. With the chance `edge_share`, it is one where arithmetic is hard."""
        random, is_edge = self.random, self.random.random() < edge_share
        if type in VECTORS:
            scalar, length = VECTORS[type]
            return [self.datum(scalar, edge_share) for _ in range(length)]
        if type == "bool":
            return self.one_in(2)
        if type[0] == "f":
            if is_edge:
                return random.choice(_FLOAT_EDGES) * self.pick(1, -1)
            value = random.gauss(0, 10.0 ** self.between(-2, 3))
            return value if type == "f64" else float(f"{struct.unpack('f', struct.pack('f', value))[0]:.8g}")
        bits = int(type[1:])
        if is_edge:
            value = random.choice(_INTEGER_EDGES) + self.between(-1, 1)
        else:
            value = random.getrandbits(bits) if self.one_in(4) else self.between(-9, 40)
        offset = 2 ** (bits - 1) if type[0] == "i" else 0
        return (value + offset) % 2**bits - offset

    def array(self, type, length, values):
        """The text of an array that repeats `values`."""
        return f"repeated(np.{DTYPES[scalar_of(type)]}, {length}, {values})"

    def random_array(self, type, length, edge_share):
        values = [self.datum(type, edge_share) for _ in range(self.pick(5, 7, 9, 11, 13, 17))]
        return self.array(type, length, values)

    def module(self, *definitions, imports=()):
        """A case from its top-level definitions, after the imports and the small functions that they use."""
        body = "\n\n\n".join(definitions)
        types = [name for name in ("Array", *DTYPES, *VECTORS) if name != "bool" and name in body]
        head = [*imports, "import math", "from math import inf, nan", "", "import numpy as np", ""]
        head += ["import treadle as td", *[f"from treadle import {', '.join(types)}"] * bool(types)]
        used = [text for name, text in SCAFFOLDING.items() if f"{name}(" in body]
        return Case("\n\n\n".join(["\n".join(head), *used, body]) + "\n", frozenset(self.covers))
