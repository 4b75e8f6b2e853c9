"""Generates reductions that guard their own operands, so that Python skips code that would fail.

Whether such a loop runs in parallel is the compiler's choice, so every reduction here is exact in any
order. The data is coarse, to give ties, zeros of both signs, and answers that are known early.
"""

import math

from .writer import Writer

_PARAMETERS = "a: Array[{0}], b: Array[{0}], short: Array[{0}], at: Array[i32]"


class Guards(Writer):
    def __init__(self, random):
        super().__init__(random)
        self.type = self.pick("f32", "f32", "i32", "f64")

    def safe(self):
        return self.pick("a[i]", "a[i]", "b[i]", "-a[i]", "a[i] * b[i]", "b[i - 1]")

    def risky(self):
        """`short` may be shorter than the loop, and `at` may hold indices that are out of range."""
        return self.pick("short[i]", "short[i]", "b[at[i]]", "a[i + 1]", "short[at[i]]", self.safe())

    def test(self, operand):
        return f"{self.safe()} {self.pick('<', '<=', '>', '!=', '==')} {operand}"

    def guarded(self, condition, *statements):
        if self.one_in(5):
            statements = (f"assert {self.test(self.pick('1', 'b[i]'))} or i < 3", *statements)
        self.line(f"if {condition}:")
        for statement in statements:
            self.line(f"    {statement}")

    def flag(self, name):
        self.covers.add("guarded and, or")
        is_all = self.one_in(2)
        logic, undecided = ("and", name) if is_all else ("or", f"not {name}")
        test = self.test(self.risky())
        forms = [
            lambda: self.line(f"{name} = {name} {logic} {test}"),
            lambda: self.line(f"{name} = {name} {logic} {self.test('1')} {logic} {test}"),
            lambda: self.line(f"{name} = {test} {logic} {name}"),
            lambda: self.line(f"{name} = ({test}) if {undecided} else {not is_all}"),
            lambda: self.guarded(undecided, f"{name} = {test}"),
            lambda: self.guarded(f"{undecided} and {test}", f"{name} = {not is_all}"),
        ]
        self.pick(forms[0], *forms)()
        start = self.pick(str(is_all), str(is_all), f"len(a) {'==' if is_all else '!='} len(short)")
        return {name: start}

    def start(self, is_least):
        return self.pick("a[0]", "b[-1]", f"{self.type}({self.pick('0', '9' if is_least else '-9')})")

    def contest(self, name):
        self.covers.add("guarded argmin, argmax")
        operator, payload = self.pick("<", "<", ">", ">", "<=", ">="), f"{name}_payload"
        entry = self.safe() if not self.one_in(5) else self.risky()
        mirrored = operator.translate(str.maketrans("<>", "><"))
        wins = self.pick(f"{entry} {operator} {name}", f"{name} {mirrored} {entry}")
        wins = self.pick(wins, wins, f"{wins} and {self.test(self.risky())}", f"{self.test('1')} and {wins}")
        carried = self.pick(self.risky(), self.risky(), f"{self.type}(i)")
        together = [f"{name}, {payload} = {entry}, {carried}"]
        self.guarded(wins, *self.pick(together, [f"{name} = {entry}", f"{payload} = {carried}"]))
        return {name: self.start("<" in operator), payload: f"{self.type}(-1)"}

    def extreme(self, name):
        self.covers.add("min, max with either operand first")
        function = self.pick("min", "max")
        operands = self.random.sample([name, self.safe()], 2)
        operator = self.pick("<", ">", "<=", ">=")
        if self.one_in(4):
            self.line(f"{name} = {operands[0]} if {operands[0]} {operator} {operands[1]} else {operands[1]}")
        elif self.one_in(4):
            self.guarded(self.test("b[i]"), f"{name} = {function}({', '.join(operands)})")
        else:
            self.line(f"{name} = {function}({', '.join(operands)})")
        return {name: self.start(function == "min")}

    def trial(self, number, length):
        values = [0, 1, -1, 2, -2, 3] if self.type == "i32" else [0.0, -0.0, 0.0, -0.0, 1.0, -1.0, 2.0, -2.0]
        values = self.random.sample(values, self.between(2, 6))
        values += [math.nan] * (self.type != "i32" and self.one_in(6))

        def array(length):
            return self.array(self.type, length, self.random.choices(values, k=self.pick(3, 5, 7, 11)))

        places = [self.between(-2, 1) for _ in range(self.between(2, 9))] + [999] * self.one_in(2)
        short = self.pick("n - 1", "n // 2 + 1")
        arguments = (
            f"a={array('n')}, b={array('n')}, short={array(short)}, at={self.array('i32', 'n', places)}"
        )
        return f"def trial{number}():\n    n = {length}\n    return kernel({arguments})"

    def case(self):
        starts, self.depth = {}, 2
        for _ in range(1 + self.one_in(4)):
            starts |= self.pick(self.flag, self.contest, self.extreme)(self.fresh("v"))
        head = ["@td.kernel", f"def kernel({_PARAMETERS.format(self.type)}):"]
        head += [f"    {name} = {start}" for name, start in starts.items()]
        lines = [*head, "    for i in unproved(len(a)):", *self.lines, f"    return ({', '.join(starts)},)"]
        length = self.pick(5, 9, 40, 70, 300)
        return self.module("\n".join(lines), *(self.trial(number, length) for number in range(6)))
