"""Generates helpers that yield, and code that consumes them. Python runs the same text on small integers."""

import numpy as np

import treadle as td

from . import load
from .races import outcomes
from .writer import Writer


class Generators(Writer):
    def __init__(self, random):
        super().__init__(random)
        self.helpers, self.names, self.in_helper = [], [], True

    def number(self):
        name, other = self.pick(*self.names), self.pick(*self.names)
        return self.pick(
            name, name, f"x[{name} % len(x)]", f"({name} + {other}) % 17", f"({name} * 3 + 1) % 11"
        )

    def test(self):
        return f"{self.number()} {self.pick('<', '>', '!=', '% 3 ==')} {self.between(0, 6)}"

    def source(self, depth=1):
        forms = [f"range({self.number()} % 4)", f"({self.number()}, {self.number()})"]
        forms += [f"{helper}(x, {self.number()})" for helper in self.helpers] * 2
        if depth and self.one_in(4):
            self.covers.add("generator expressions")
            return f"({self.clauses(self.number, depth - 1)})"
        return self.pick(*forms)

    def clauses(self, element, depth=0):
        known, text = len(self.names), ""
        for _ in range(self.pick(1, 1, 2)):
            text += f" for {(name := self.fresh('e'))} in {self.source(depth)}"
            self.names.append(name)
            text += f" if {self.test()}" * self.one_in(3)
        text = element() + text
        del self.names[known:]
        return text

    def folded(self):
        function = self.pick("sum", "sum", "min", "max", "any", "all")
        self.covers.add(f"{function} of a generator")
        if function in ("any", "all"):
            return f"int({function}({self.clauses(self.test)}))"
        return f"{function}(({self.clauses(self.number)}){'' if function == 'sum' else ', default=5'})"

    def loop(self, depth):
        if self.one_in(4):
            self.line(f"{(name := self.fresh('w'))} = {self.number()} % 4")
            header, first = f"while {name} > 0:", f"{name} -= 1"
        else:
            header, first = f"for {(name := self.fresh('j'))} in {self.source()}:", "pass"
        self.names.append(name)
        self.nested(header, lambda: (self.line(first), self.statements(depth - 1, in_loop=True)))
        self.names.pop()

    def statements(self, depth, in_loop=False):
        for _ in range(self.between(1, 3)):
            form = self.between(0, 8 if depth else 5)
            if form < 2 and self.in_helper:
                self.line(f"yield from {self.source()}" if self.one_in(5) else f"yield {self.number()}")
            elif form < 4:
                self.line(f"state = (state * 5 + {self.folded() if form == 3 else self.number()}) % 1009")
            elif form < 6:
                leaving = ["break", "continue"] * in_loop + ["return"] * self.in_helper
                self.line(f"if {self.test()}: {self.pick(*leaving, 'state += 1')}")
            elif form == 6:
                self.nested(f"if {self.test()}:", lambda: self.statements(depth - 1, in_loop))
            else:
                self.loop(depth)

    def case(self):
        definitions = []
        for _ in range(self.between(1, 2)):
            self.lines, self.names = [f"def {(name := self.fresh('items'))}(x, state):"], ["state"]
            self.statements(self.pick(1, 1, 2))
            self.line(f"yield {self.number()}")
            definitions.append("\n".join(self.lines))
            self.helpers.append(name)
        self.lines = ["def kernel(x: Array[i32], out: Array[i32]):", "    for i in range(len(out)):"]
        self.names, self.in_helper, self.depth = ["state", "i"], False, 2
        self.line("state = x[i]")
        self.loop(2)
        self.line(f"out[i] = state + {self.folded()}")
        return self.module(*definitions, "\n".join(self.lines), f"SEED = {self.between(0, 9999)}")


def check(source, tiers):
    module, ran = load(source, {}), set()
    x = np.random.default_rng(module["SEED"]).integers(0, 50, 40, np.int32)
    module["kernel"](x.tolist(), expected := [0] * len(x))
    for tier, error, found in outcomes(td.kernel(module["kernel"]), source, {"x": x, "out": 0 * x}, tiers):
        assert error is None, error
        assert found["out"].tolist() == expected, f"{tier} gives other numbers than Python"
        ran.add(tier)
    return ran, set()
