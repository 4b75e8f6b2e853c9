"""Generators of small loops that may or may not be free of races, as source text.

`races.py` checks them, on arguments that it makes from the `SEED` at the end of the text.
"""

from .writer import Case, Writer

INDICES_HEADER = (
    "def kernel(a: Array[i32], b: Array2D[i32], v: Array[ivec2], data: Array[i32], h: int, w: int, c: int):"
)
_HUGE = ("65536", "1073741824", "2147483647", "(-2147483648)")


class Indices(Writer):
    """A line has at most one index that may fail. Reads stand in assertions, so that none is dead."""

    def __init__(self, random):
        super().__init__(random)
        self.indices = []
        self.places = []

    def factor(self):
        return self.pick(*_HUGE) if self.one_in(25) else self.pick("w", "2", "h", "c", "1", "3", "4", "(-1)")

    def term(self, depth):
        if not depth or self.one_in(4):
            return self.pick(*self.indices, *self.indices[:1]) if self.indices else self.pick(*"whc")
        inner = self.term(depth - 1)
        form = self.between(0, 15)
        if form < 3:
            return f"({inner} {self.pick('+', '-')} {self.factor()})"
        if form < 6:
            return f"({inner} * {self.factor()} {self.pick('+', '+', '-')} {self.term(depth - 1)})"
        if form < 8:
            return f"({inner} * {self.factor()})"
        if form < 10:
            return f"({inner} {self.pick('//', '%')} {self.factor()})"
        if form == 10:
            return f"({inner} {self.pick('>>', '&', '<<', '^', '|')} {self.pick('1', '3', '2', 'w', '31')})"
        if form == 11:
            return f"{self.pick('min', 'max')}({inner}, {self.pick(self.factor(), self.term(depth - 1))})"
        if form == 12:
            return f"({inner} if {self.condition(0)} else {self.term(depth - 1)})"
        if form == 13:
            return f"({self.pick('len(a) - 1', 'w', '-1', self.term(depth - 1))} - {inner})"
        if form == 14:
            divisor, scale = self.factor(), self.factor()
            return f"({inner} // {divisor} * {scale} + {inner} % {divisor})"
        casts = ("i32(u32({0}) >> 1)", "i32(u32({0}) % 5)", "i32(i64(i32({0})) * 65536 * 32768 >> 31)")
        return self.pick("abs({0})", "data[{0} & 7]", "({0} * {0})", *casts).format(inner)

    def condition(self, depth):
        if depth and self.one_in(3):
            joined = f"{self.condition(depth - 1)} {self.pick('and', 'or')} {self.condition(depth - 1)}"
            return f"{self.pick('', 'not ')}({joined})"
        left = self.pick(*self.indices, self.term(1)) if depth else self.term(0)
        right = self.pick(self.factor(), "0", "len(a)", "len(b)", self.term(0), "data[0]")
        return f"{left} {self.pick('<', '>=', '==', '>', '<=', '!=')} {right}"

    def place(self):
        """Often an earlier one again, or one near it, since that is where a proof can go wrong."""
        if self.places and not self.one_in(3):
            array, indices = self.pick(*self.places)
            shifted = [f"{indices[0]} {self.pick('+', '-')} {self.factor()}", *indices[1:]]
            indices = self.pick(indices, shifted, indices[::-1])
        else:
            array = self.pick("a", "a", "b", "b", "v")
            indices = [self.term(self.between(0, 2)) for _ in range(1 + (array == "b"))]
            if array == "b" and self.one_in(5):
                divisor = self.factor()
                indices = [f"{indices[0]} // {divisor}", f"{indices[0]} % {divisor}"]
            self.places.append((array, indices))
        component = self.pick("[0]", "[1]", f"[{self.term(0)} & 1]") if array == "v" else ""
        return f"{array}[{', '.join(indices)}]{component}"

    def axis(self):
        stop = self.pick("w", "h", "len(a)", "len(b)", "3", self.term(1), "data[1]")
        start = self.pick("1", "c", "(-2)", self.term(1))
        step = self.pick("2", "-1", "w | 1", "-3", "data[2] | 1")
        return f"range({self.pick(stop, stop, f'{start}, {stop}', f'{start}, {stop}, {step}')})"

    def loop(self, depth):
        name, header = self.fresh("i"), self.axis()
        self.block(f"for {name} in {header}:", depth, name)

    def counted_while(self, depth):
        name = self.fresh("k")
        self.line(f"{name} = {self.pick('0', 'c', self.term(0))}")
        self.block(f"while {name} < {self.pick('w', 'h')}:", depth, name)
        # At the end of the block, where a `continue` would skip it for ever, the brute force gives up.
        self.line(f"    {name} += {self.pick('1', '2')}")

    def block(self, header, depth, *names):
        indices, places = self.indices, self.places
        self.indices, self.places = [*indices, *names], list(places)
        self.nested(header, lambda: [self.statement(depth) for _ in range(self.pick(1, 1, 2, 2, 3))])
        self.indices, self.places = indices, self.places if self.indices == indices else places

    def assign(self):
        """A local that holds an index, and that branches and inner loops may change."""
        held = [name for name in self.indices if name.startswith("t")]
        if held and not self.one_in(4):
            self.line(f"{self.pick(*held)} {self.pick('=', '+=', '-=')} {self.pick('1', self.term(1))}")
        else:
            self.line(f"{(name := self.fresh('t'))} = {self.pick('0', self.term(1))}")
            self.line(f"if {self.condition(1)}: {name} = {self.term(1)}")
            self.indices = [*self.indices, name, name]

    def statement(self, depth):
        form = self.between(0, 11 if depth else 5)
        if self.one_in(6):
            self.assign()
        if form < 3:
            self.line(f"{self.place()} = {self.indices[-1]} + {100 * len(self.lines)}")
        elif form < 5:
            self.line(f"assert {self.place()} != -99")
        elif form == 5:
            self.line(self.pick(f"if {self.condition(1)}: continue", f"assert {self.condition(1)}"))
        elif form < 8:
            self.block(f"if {self.condition(1)}:", depth - 1)
            if self.one_in(3):
                self.block("else:", depth - 1)
        else:
            (self.counted_while if form == 11 else self.loop)(depth - 1)

    def case(self):
        if self.one_in(6):
            self.line("if data[3] > 2: c = data[4] & 3")
        if self.one_in(5):
            update = self.pick(
                "c += 1", "c += k", "c = max(c, k)", "c = min(c, k - 1)", "c -= 1", "c += 1 << 30"
            )
            self.line(f"c = {self.pick('0', 'w', '1')}")
            self.nested("for k in counted(8):", lambda: self.line(f"if data[k] > 2: {update}"))
        self.loop(2)
        return Case("\n".join([INDICES_HEADER, *self.lines, f"SEED = {self.between(0, 9999)}", ""]))


class Folds(Writer):
    """Updates of locals and of bins that look more or less like reductions and scatters."""

    def __init__(self, random):
        super().__init__(random)
        self.operator = self.pick("({} + {})", "min({}, {})", "({} ^ {})", "max({}, {})", "({} * {})")
        self.logic = self.pick("and", "or")
        self.better = self.pick("<", ">")
        kinds = (self.accumulate, self.decide, self.contest, self.scatter)
        self.kinds = [self.pick(*kinds), self.pick(*kinds)]

    def entry(self):
        if self.one_in(12):
            return self.pick("total", "best", "arg", "copy", "int(flag)", "bins[0][0]")
        return self.pick("x[i]", "y[i]", "i", "1", "x[i] - y[i]")

    def test(self):
        return (
            self.pick("flag", "not flag")
            if self.one_in(10)
            else f"{self.entry()} {self.pick('<', '>', '!=')} 7"
        )

    def combined(self, held):
        if self.one_in(8):
            return self.pick("{0} - {1}", "{1} - {0}", "{0} | {1}", "{1}", "0").format(held, self.entry())
        made = self.operator.format(*self.pick((held, self.entry()), (self.entry(), held)))
        return f"{made} if {self.test()} else {self.pick(held, held, '0')}" if self.one_in(6) else made

    def accumulate(self, depth):
        if self.one_in(4):
            self.line("copy = total")
            self.statements(depth - 1)
            self.line(f"total = {self.combined('copy')}")
        else:
            self.line(f"total = {self.combined('total')}")

    def decide(self, depth):
        form = self.between(0, 3)
        undecided = "flag" if (self.logic == "and") != self.one_in(8) else "not flag"
        if form == 0:
            self.line(f"flag = flag {self.logic} {self.test()}")
        elif form == 1:
            self.line(f"if {self.test()}: flag = {(self.logic == 'or') != self.one_in(8)}")
        else:
            more = f" and {self.test()}" * self.one_in(4)
            self.nested(f"if {undecided}{more}:", lambda: self.beside(f"flag = {self.test()}", depth))

    def contest(self, depth):
        held = "best"
        if self.one_in(4):
            self.line(f"{(held := 'copy')} = best")
            self.statements(depth - 1)
        entry = self.entry()
        wins = f"{entry} {self.pick('<', '>', '<=') if self.one_in(8) else self.better} {held}"
        forms = (
            wins,
            wins,
            f"{wins} and {self.test()}",
            f"{self.test()} and {wins}",
            f"{wins} or {self.test()}",
        )
        update = f"best, arg = {entry}, i" if not self.one_in(6) else self.pick(f"best = {entry}", "arg = i")
        if self.one_in(8):
            self.line(f"best = {entry} if {wins} else {held}")
        else:
            self.nested(f"if {self.pick(*forms)}:", lambda: self.beside(update, depth))

    def scatter(self, depth):
        place = f"bins[{self.pick('x[i] & 3', 'y[i] & 3', '0')}]{self.pick('[0]', '[1]', '[y[i] & 1]')}"
        if self.one_in(3):
            self.line(f"{(held := self.fresh('old'))} = {place}")
            self.statements(depth - 1)
            self.line(f"{place} = {self.combined(held)}")
        else:
            self.line(f"{place} = {self.combined(place)}")

    def beside(self, text, depth):
        self.line(text)
        if self.one_in(3):
            self.statements(depth - 1)

    def statements(self, depth):
        for _ in range(self.pick(1, 1, 2) if depth >= 0 else 0):
            form = self.between(0, 9 if depth else 6)
            if form < 6:
                self.pick(*self.kinds)(depth)
            elif form == 6:
                self.line(self.pick(f"out[i] = {self.entry()}", f"if {self.test()}: continue", "copy = 1"))
            else:
                header = "for _ in range(y[i] & 3):" if form == 9 else f"if {self.test()}:"
                self.nested(header, lambda: self.statements(depth - 1))

    def case(self):
        self.line("total, best, arg, flag = y[0], y[1], -1, y[2] > 7")
        self.nested("for i in range(len(x)):", lambda: (self.line("copy = 0"), self.statements(2)))
        self.line("return total, best, arg, flag")
        header = "def kernel(x: Array[i32], y: Array[i32], out: Array[i32], bins: Array[ivec2]):"
        return Case("\n".join([header, *self.lines, f"SEED = {self.between(0, 9999)}", ""]))
