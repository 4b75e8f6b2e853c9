"""Generates functions that overwrite, loop, jump and alias, and checks their gradients by a complex step.

NumPy orders complex numbers by their real parts. So the same text, given arguments with tiny imaginary parts,
takes the same path and carries an exact derivative along.
"""

import copy
from types import SimpleNamespace

import numpy as np

import treadle as td

from . import Discard, Fault, comparison, load
from .writer import Writer

_STEP = 1e-100
_TRIAL = """def trial():
    rng = np.random.default_rng({seed})
    x, y, g = (rng.uniform(-1, 1, shape) for shape in ({n}, {n}, ({n}, 3)))
    return x, {y}, g, np.float64(rng.uniform(-1, 1)), rng.integers(0, {n}, {n})"""


class Gradients(Writer):
    def __init__(self, random):
        super().__init__(random)
        self.numbers, self.indices, self.loops, self.is_aliased = ["a"], [], 0, self.one_in(8)
        self.fixed_loops = 0
        """How many of the loops around, from the outermost, no jump may end."""

    def index(self):
        i = self.pick(*self.indices[-2:], *self.indices[:1] * 3) if self.indices else self.pick("0", "1", "2")
        return self.pick(i, i, i, i, f"{i} - 1", f"({i} + 1) % n", f"n - 1 - {i}", f"at[{i}]", "1")

    def element(self, index=None):
        at, column = index or self.index(), self.pick("0", "2", *[f"{j} % 3" for j in self.indices[1:]])
        return self.pick(f"x[{at}]", f"x[{at}]", f"y[{at}]", f"y[{at}]", f"g[{at}, {column}]")

    def combined(self, leaf, depth, choices):
        if not depth or self.one_in(5):
            return leaf()
        p, q = (self.combined(leaf, depth - 1, choices) for _ in range(2))
        smooth = [
            f"({p} + {q})",
            f"({p} - {q})",
            f"({p} * {q})",
            f"({p} * {q})",
            f"soft({p})",
            f"np.sin({p})" if self.one_in(4) else p,
        ]
        return self.pick(
            *smooth, f"({p} / (2 + soft({q})))", f"(0.6 * {p})", self.pick(*choices).format(p, q)
        )

    def number(self, depth=2):
        def leaf():
            counted = [f"(a * {i})" for i in self.indices[-1:]]
            return self.pick(
                self.element(), self.element(), self.pick(*self.numbers, *counted), self.numbers[-1]
            )

        choices = ["max({}, {} + 0.01)", "min({}, 0.3)", "({0} if {0} > 0.11 else {1})"]
        return self.combined(leaf, depth, [*choices, "(np.sqrt({0} - 0.1) if {0} > 0.2 else {1})"])

    def slice(self):
        return "g[1:, 1]" if self.one_in(8) else self.pick("x", "y") + self.pick("[1:]", "[:-1]", "[:0:-1]")

    def array(self):
        def leaf():
            return self.pick(
                self.slice(), self.slice(), self.slice(), "x[at[1:]]", f"({self.number(0)} * y[1:])"
            )

        return self.combined(
            leaf, 2, ["np.where({0} > 0.11, {0}, {1})", "np.cumsum({}) * 0.3", "np.sort({})"]
        )

    def test(self):
        counted = [f"{i} % 3 == 1" for i in self.indices[-1:]]
        return self.pick(f"{self.number(1)} > 0.13", f"{self.number(0)} < -0.21", *counted)

    def block(self, header, fill, index=None, is_loop=True):
        numbers, indices = list(self.numbers), list(self.indices)
        self.indices += [index] * bool(index)
        self.loops += is_loop
        self.nested(header, fill)
        self.loops -= is_loop
        self.numbers, self.indices = numbers, indices

    def scalar_statements(self, depth, own=None, private=0):
        """With `own`, they store only that element, and only the locals from `private` on."""
        for _ in range(self.between(1, 2 + (not depth))):
            form, mine = self.between(0, 10 if depth else 5), self.numbers[private:]

            def inner():
                self.scalar_statements(depth - 1, own, private)

            if form < 2:
                target = own or self.element()
                self.line(f"{target} {self.pick('=', '=', '+=', '*=')} soft({self.number()})")
            elif form < 4 and mine:
                self.line(f"{self.pick(*mine)} {self.pick('=', '+=', '*=')} soft({self.number()})")
                self.covers.add("gradients of overwritten locals")
            elif form < 5 or (form == 5 and self.loops <= self.fixed_loops):
                self.line(f"{(name := self.fresh('t'))} = {self.number()}")
                self.numbers.append(name)
            elif form == 5:
                self.line(f"if {self.test()}: {(jump := self.pick('break', 'continue'))}")
                self.covers.add(f"gradients through {jump}")
            elif form < 8:
                self.block(f"if {self.test()}:", inner, is_loop=False)
                if self.one_in(2):
                    self.block("else:", inner, is_loop=False)
            elif form < 10:
                trips = self.pick("3", "n", "n - 1, -1, -2", *self.indices[-1:])
                self.block(f"for {(j := self.fresh('j'))} in range({trips}):", inner, j)
            else:
                self.while_loop(inner, self.pick(3, 9, 70))

    def while_loop(self, inner, most):
        self.line(f"{(k := self.fresh('k'))} = 0")
        header = f"while {k} < {most} and {self.number(0)} < 0.9:"
        self.block(header, lambda: (self.line(f"{k} += 1"), inner()))
        self.covers.add("gradients of while loops")

    def parallel_loop(self):
        i, private, total = self.fresh("i"), len(self.numbers), self.pick("s", "p", "m", None)
        target = self.pick("out", "out", "x", "y")

        def body():
            outer, self.fixed_loops = self.fixed_loops, self.loops
            self.scalar_statements(2, f"{target}[{i}]", private)
            self.fixed_loops = outer
            term = f"soft({self.number(1)})"
            self.line(
                {"s": f"s += {term}", "p": f"p *= 1 + 0.2 * {term}", "m": f"m = max(m, {term})"}.get(
                    total, f"w[at[{i}]] += {term}"
                )
            )

        is_scatter = not total and target == "out"
        self.block(f"for {i} in {'td.parallel' if is_scatter else 'range'}(n):", body, i)
        self.line(
            self.pick("x += out * 0.5", "y[:] = out", "a = a * 0.5 + soft(s + p + m)", "y *= 1 + soft(w)")
        )

    def statements(self, depth):
        for _ in range(self.between(1, 2)):
            form = self.between(0, 10 if depth else 7)

            def inner():
                self.statements(depth - 1)

            if form < 3:
                self.parallel_loop()
            elif form < 5:
                self.line(f"{self.slice()} {self.pick('=', '=', '+=', '*=')} soft({self.array()})")
                self.covers.add("gradients of array statements")
            elif form == 5:
                self.line(f"a = soft(np.{self.pick('sum', 'max', 'mean')}({self.array()}))")
            elif form == 6:
                self.line(self.pick("x, y = y, x", "x, y = y, x", "y = soft(x * y)", "y[at] = x * a"))
                self.covers.add("gradients of rebound arrays")
            elif form == 7:
                self.scalar_statements(2 if depth == 2 else 0)
            elif form == 8:
                self.block(f"for {self.fresh('step')} in range({self.pick(2, 5, 19)}):", inner)
                self.covers.add("gradients of time loops")
            elif form == 9:
                self.while_loop(inner, self.pick(3, 20))
            else:
                self.block(f"if {self.test()}:", inner, is_loop=False)

    def function(self, name, depth):
        self.lines, self.numbers = [f"def {name}(x, y, g, a, at):"], ["a"]
        self.line("n, s, p, m = len(x), a * 0, a * 0 + 1, a * 0 - 2")
        self.line("out, w = np.zeros_like(x), np.zeros_like(x)")
        self.line("x[0] = x[0] * 0.9" if self.is_aliased else "pass")
        self.statements(depth)
        self.line(f"return a + s + p + np.sum(x * y + w * out) + {self.number(1)}")
        return "\n".join(self.lines)

    def program_statements(self, depth):
        for _ in range(self.between(1, 3)):
            form, test = self.between(0, 8 if depth else 5), self.pick("a > 0.13", "td.sum(x) < 0.7")

            def inner():
                self.line(f"a = {self.pick('first', 'second')}(x, y, g, a, at) * 0.1")
                self.program_statements(depth - 1)

            if form < 2:
                self.line(f"a = {self.pick('first', 'second')}({self.pick('x, y', 'y, x')}, g, a, at) * 0.1")
            elif form < 5:
                self.line(
                    self.pick(
                        "x, y = y, x", "y = td.copy(x)", "a = a * 0.5 + td.max(y) * 0.1", "x = td.sort_by(x)"
                    )
                )
            elif form == 5:
                self.line(f"if {test}: {self.pick('break', 'continue')}" if self.loops else "pass")
            elif form == 6:
                self.block(f"if {test}:", inner, is_loop=False)
            else:
                options = f"{self.pick('', 'lambda: a < 0.3, ')}max_iterations={self.pick(2, 5, 19)}"
                self.block(f"for _ in td.loop({options}{self.pick('', ', checkpoint=2')}):", inner)

    def case(self):
        if not self.is_aliased and self.one_in(8):
            parts = [f"@td.jit\n{self.function(name, 0)}" for name in ("first", "second")]
            self.lines = ["@td.program\ndef whole(x, y, g, a, at):"]
            self.program_statements(2)
            parts.append("\n".join([*self.lines, "    return a + td.sum(x)"]))
            self.covers.add("gradients of programs")
        else:
            parts = [f"@td.jit\n{self.function('whole', 2)}"]
        self.covers.update(["gradients with one array passed twice"] * self.is_aliased)
        trial = _TRIAL.format(
            seed=self.between(0, 10**6), n=self.pick(3, 7, 37), y="x" if self.is_aliased else "y"
        )
        return self.module("def soft(v):\n    return v / (1 + v * v)", *parts, trial)


def _loop(predicate=lambda: True, *, max_iterations, checkpoint=None):
    for iteration in range(max_iterations):
        if not predicate():
            return
        yield iteration


def _by_complex_step(source, arguments, ways):
    """Gives the result and the arrays afterwards."""
    plain = SimpleNamespace(jit=lambda f: f, program=lambda f: f, parallel=range, loop=_loop)
    vars(plain).update(sum=np.sum, max=np.max, copy=np.copy, sort_by=np.sort)
    x, y, *rest = (each + 1j * _STEP * way for each, way in zip(arguments, ways, strict=False))
    given = x, x if arguments[0] is arguments[1] else y, *rest
    with np.errstate(all="ignore"):
        return load(source.replace("import treadle as td", ""), {"td": plain})["whole"](
            *given, arguments[-1]
        ), given[:3]


def _differentiated(whole, arguments, weights):
    """With weights for the arrays that change it uses `td.vjp`, and otherwise `td.value_and_grad`."""
    wrt = "x", "y", "g", "a"
    if not weights:
        return td.value_and_grad(whole, wrt)(*arguments)
    value, pullback = td.vjp(whole, wrt)(*arguments)
    return value, pullback(1.0, **weights)


def _is_close(found, expected):
    return np.allclose(found, expected.real, 1e-8, 1e-8)


def check(source, tiers):
    module, rng, ran, first = load(source, {}), np.random.default_rng(0), set(), None
    arguments = module["trial"]()
    is_aliased, ways = (
        arguments[0] is arguments[1],
        [rng.uniform(-1, 1, np.shape(x))[()] for x in arguments[:4]],
    )
    value, after = _by_complex_step(source, arguments, ways)
    changed = {
        name: x for name, x, old in zip("xyg", after, arguments, strict=False) if (x.real != old).any()
    }
    weights = {
        name: rng.uniform(-1, 1, x.shape) for name, x in changed.items() if len(source) % 2 and not is_aliased
    }
    slope = (value + sum(np.sum(weights[name] * changed[name]) for name in weights)).imag / _STEP
    if not abs(slope) < 1e5:
        raise Discard("its gradient is too steep to compare")
    for tier in tiers:
        try:
            with comparison.on_tier(tier):
                found, gradients = _differentiated(
                    module["whole"], given := copy.deepcopy(arguments), weights
                )
        except Exception as error:
            if isinstance(error, td.TierError) and (tier == "webgl2" or "in order" in str(error)):
                continue
            raise comparison.unexpected(tier, error) from None
        if not all(map(_is_close, (found, *given), (value, *after))):
            raise Fault(tier, "another value or effect than Python's")
        terms = [
            x * y
            for at, (x, y) in enumerate(zip(gradients, ways, strict=True))
            if not (is_aliased and at == 1)
        ]
        if not abs(sum(map(np.sum, terms)) - slope) <= 1e-7 * (1 + sum(np.abs(x).sum() for x in terms)):
            raise Fault(
                tier, "a wrong gradient", f"it gives the slope {sum(map(np.sum, terms))}, not {slope}"
            )
        if not all(map(np.array_equal, gradients, first := first or gradients)):
            raise Fault(tier, "other bits than another tier's")
        ran.add(tier)
    return ran, set()
