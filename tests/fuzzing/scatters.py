"""Generates loops that scatter floats, and checks them against sums in rational arithmetic."""

from collections import defaultdict
from types import SimpleNamespace

import numpy as np

import treadle as td
from tests.exact_sums import exact_sum, same_bits

from . import load
from .races import outcomes
from .writer import Writer


class Scatters(Writer):
    """Each destination has an index that comes from the data, so that no iteration owns its elements."""

    def __init__(self, random):
        super().__init__(random)
        self.type, self.counters = self.pick("f32", "f32", "f64"), ["i"]

    def term(self):
        counter = self.pick(*self.counters)
        made = self.pick(
            "x[i]", "x[i]", "-x[i]", "x[at[i]]", f"x[(i + {counter}) % len(x)]", "0.1", "-0.0", "0.0"
        )
        return f"({made} if {self.test()} else x[i - 1])" if self.one_in(6) else made

    def test(self):
        return f"(at[i] + {self.pick(*self.counters)}) % {self.between(2, 4)} {self.pick('==', '!=')} 0"

    def index(self, extent):
        made = f"({self.pick('at[i]', 'at[i]', 'at[at[i]]')} + {self.pick('0', *self.counters)}) % {extent}"
        return f"{made} - {extent}" if self.one_in(5) else made

    def update(self):
        sign, row = self.pick("+=", "+=", "-="), self.index("len(v)")
        vector = f"td.{'d' * (self.type == 'f64')}vec3({self.term()}, {self.term()}, {self.term()})"
        cover, text = self.pick(
            ("floats", f"a[{self.index('len(a)')}] {sign} {self.term()}"),
            ("two axes", f"g[{self.index('len(g)')}, {self.index('g.shape[1]')}] {sign} {self.term()}"),
            ("vectors", f"v[{row}] {sign} {vector}"),
            ("components", f"v[{row}][{self.pick('0', '2', 'at[i] % 3')}] {sign} {self.term()}"),
        )
        self.covers.add(f"exact scatters into {cover}")
        self.line(text)

    def statements(self, depth):
        for _ in range(self.between(1, 3)):
            form = self.between(0, 7 if depth else 4)
            if form < 4:
                self.update()
            elif form == 4:
                self.line(self.pick("out[i] = x[i]", f"if {self.test()}: continue"))
            elif form == 5:
                self.nested(f"if {self.test()}:", lambda: self.statements(depth - 1))
            else:
                self.counters.append(counter := self.fresh("j"))
                trips = self.pick("(0, 1, 2)", "range(2)", "range(at[i] % 4)")
                self.nested(f"for {counter} in {trips}:", lambda: self.statements(depth - 1))
                self.counters.pop()

    def case(self):
        self.nested("for i in td.parallel(len(x)):", lambda: (self.update(), self.statements(2)))
        vector = f"Array[td.{'d' * (self.type == 'f64')}vec3]"
        header = f"def kernel(x, at, out, a, g: td.Array2D[{self.type}], v: {vector}):"
        return self.module(
            "\n".join([header, *self.lines]), f"SEED, TYPE = {self.between(0, 10**6)}, {self.type}"
        )


class _Terms:
    """Stands for an array, or for a part of one, and lists what is added to each number."""

    def __init__(self, array, listed, at=()):
        self.shape, self._array, self._listed, self._at = array.shape, array, listed, at

    def __len__(self):
        return self.shape[0]

    def __getitem__(self, index):
        return _Terms(self._array, self._listed, (*self._at, *np.ravel(index)))

    def __setitem__(self, index, value):
        pass

    def __iadd__(self, terms):
        at = tuple(index % extent for index, extent in zip(self._at, self.shape, strict=False))
        for rest, term in np.ndenumerate(np.asarray(terms, self._array.dtype)):
            self._listed[(*at, *rest)].append(term)

    def __isub__(self, terms):
        self.__iadd__(-np.asarray(terms, self._array.dtype))


def _numbers(rng, shape, dtype):
    """Of a narrow or a wide range, with cancellation, ties, subnormals, zeros and at times infinities."""
    info = np.finfo(dtype)
    centre, spread = rng.choice([0, 0, info.minexp, info.maxexp]), rng.choice([1, 12, 40, 2 * info.maxexp])
    exponents = np.clip(centre + rng.integers(-spread, spread, 9), info.minexp - info.nmant, info.maxexp - 1)
    pool = np.ldexp(rng.choice([1, 1.5, 1 + info.eps, 2 - info.eps, rng.uniform(1, 2)], 9), exponents)
    pool = [*pool, 0.0, *[np.inf, np.nan][: rng.choice([0, 0, 0, 1, 2])]]
    return (rng.choice(pool, shape) * rng.choice([1, -1], shape)).astype(dtype)


def check(source, tiers):
    module, plain, ran = load(source, {}), load(source, {}), set()
    kernel, rng, dtype = td.kernel(module["kernel"]), np.random.default_rng(module["SEED"]), module["TYPE"]
    plain["td"] = SimpleNamespace(parallel=range, vec3=lambda *x: x, dvec3=lambda *x: x)
    # A lone iteration would own every element, and so add in order.
    for n in rng.choice([2, 7, 60, 500], 3):
        shapes = {
            "a": rng.choice([1, 3, 40, 70_000]),
            "g": rng.integers(1, 9, 2),
            "v": (rng.choice([1, 30]), 3),
        }
        arguments = {
            name: _numbers(rng, shape, dtype) for name, shape in (shapes | {"x": n, "out": n}).items()
        }
        arguments["at"] = rng.integers(0, n, n, np.int32)
        expected, listed = {k: x.copy() for k, x in arguments.items()}, defaultdict(lambda: defaultdict(list))
        plain["kernel"](**expected | {name: _Terms(expected[name], listed[name]) for name in shapes})
        for name, places in listed.items():
            for at, terms in places.items():
                expected[name][at] = exact_sum([expected[name][at], *terms], dtype)
        for tier, error, found in outcomes(kernel, source, arguments, tiers):
            assert error is None, error
            for name in expected:
                same_bits(found[name], expected[name])
            ran.add(tier)
    return ran, set()
