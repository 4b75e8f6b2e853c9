"""Generates the statements inside a kernel's loops and helpers, as text."""

from .expressions import WEAK, Expressions
from .writer import VECTORS


class Statements(Expressions):
    def __init__(self, random, **options):
        super().__init__(random, **options)
        self.assignable = {}
        self.updates = []
        """Each writes a statement that updates one of the loop's reductions or scatters."""
        self.jumps = []
        self.helpers = []

    def scoped(self, fill, **changes):
        """What `fill` declares is forgotten afterwards."""
        names = {"readable", "assignable", "local_arrays", *changes}
        saved = {name: getattr(self, name) for name in names}
        vars(self).update({name: dict(saved[name]) for name in names - changes.keys()}, **changes)
        result = fill()
        vars(self).update(saved)
        return result

    def block(self, header, depth, first=lambda: None, **changes):
        def fill():
            first()
            self.statements(self.pick(1, 1, 2), depth)

        self.scoped(lambda: self.nested(header, fill), **changes)

    def statements(self, count, depth):
        for _ in range(count):
            options = [self.declare, self.assign, self.assign, self.assign]
            options += [self.update] * 2 * bool(self.updates) + [self.jump] * bool(self.jumps)
            if not self.in_helper:
                options += [self.check] * 2 * self.may_fail + [self.local_array] * self.in_loop
                options += [self.from_literal] * len(self.weak) * self.in_loop
            if depth:
                options += [lambda: self.branch(depth - 1)] * 2
                options += [lambda: self.inner_loop(depth - 1)] * 2 * self.in_loop
            self.pick(*options)()

    def held(self, type, depth):
        """A value for a local. A weak one stays clear of 64-bit values, which would change its type."""
        return self.scoped(lambda: self.value(type, depth), may_keep_64=self.may_keep_64 and type not in WEAK)

    def declare(self, type=None, start=None):
        type, name = type or self.pick(*self.types), self.fresh("v")
        self.line(f"{name} = {start or self.held(type, 2)}")
        self.readable[name] = self.assignable[name] = type
        return name

    def from_literal(self):
        """A local that starts from a literal. It stays weak, counts, or takes the type that it is given."""
        name, index = self.fresh("v"), self.fresh("k")
        type = self.pick(*self.weak, "counter", "counter", *(each for each in self.numbers if each != "u32"))
        self.covers.add("counters" if type == "counter" else "locals that start from a literal")
        starts = ["0", "1", "1000"] * (type != "float") + ["0.1", "0.0"] * (type[0] == "f")
        self.line(f"{name} = {self.pick(*starts)}")
        term = self.value(self.pick("i32", "i32", "bool"), 1) if type == "counter" else self.held(type, 1)
        if type == "counter" or self.one_in(2):
            self.line(f"for {index} in range({self.element('i32')} & 7):")
            self.line(f"    {name} {self.pick('+', '+', '-')}= {term}")
        else:
            self.line(f"if {self.element('bool')}:")
            self.line(f"    {name} = {term}")
        self.readable[name] = "int" if type == "counter" else type

    def assign(self):
        if not self.assignable:
            self.declare()
        target, type = self.pick(*self.assignable.items())
        if type == "u8":
            self.line(f"{target} = td.u8({self.value('i32', 2)})")
            return
        if type in VECTORS and self.one_in(2):
            scalar, length = VECTORS[type]
            part = self.pick(".x", f".{'xyzw'[length - 1]}", ".yx", None) or f"[{self.index(length, 1)}]"
            target, type = target + part, f"{type[:-1]}2" if part == ".yx" else scalar
        twins = [name for name, held in self.assignable.items() if held == type and name not in target]
        if twins and self.one_in(5):
            other = self.pick(*twins)
            self.line(f"{target}, {other} = {other}, {target}")
            return
        operator = self.pick("", *("&|^" if type == "bool" else "+-*"))
        # A local that is given a weak number outright would be weak from there on.
        may_be_weak = type not in WEAK and (operator or target.endswith("]")) and "." not in target
        self.line(f"{target} {operator}= {(self.storable if may_be_weak else self.held)(type, 2)}")

    def local_array(self):
        self.covers.add("local arrays")
        if self.local_arrays and not self.one_in(4):
            name, (type, length) = self.pick(*self.local_arrays.items())
            self.line(f"{name}[{self.index(length, 1)}] = {self.storable(type, 2)}")
            return
        name, length = self.fresh("t"), self.pick(2, 3, 5, 20)
        type = self.pick(*(each for each in self.types if each not in (*WEAK, "bool")))
        listed = length < 5 and f"[{', '.join(self.value(type, 0) for _ in range(length))}]"
        self.line(f"{name} = {listed or f'td.local({type}, {length})'}")
        self.line(f"{name}[{self.index(length, 0)}] = {self.value(type, 1)}")
        self.local_arrays[name] = (type, length)

    def update(self):
        self.pick(*self.updates)()

    def jump(self):
        jump = self.pick(*self.jumps)
        self.nested(f"if {self.value('bool', 1)}:", lambda: self.line(jump()))

    def check(self):
        self.covers.add("assertions")
        self.line(f"assert {self.value('bool', 1)} or {self.value('i32', 1)} % 8 != 3")

    def branch(self, depth):
        self.covers.add("branches")
        self.block(f"if {self.value('bool', 2)}:", depth)
        if self.one_in(5):
            self.block(f"elif {self.value('bool', 1)}:", depth)
        if self.one_in(3):
            self.block("else:", depth)

    def inner_loop(self, depth):
        self.covers.add("inner loops")
        name = self.fresh("k")
        jumps = [lambda: "break", lambda: "continue", *self.jumps[-1:] * self.in_helper]
        if self.one_in(4):
            self.line(f"{name} = {self.value('i32', 1)} % 5")
            header = f"while {name} > 0{self.pick('', ' and ' + self.value('bool', 1))}:"
            readable = self.readable | {name: "i32"}
            self.block(header, depth, lambda: self.line(f"{name} -= 1"), jumps=jumps, readable=readable)
            return
        start, stop, step = (self.pick(fixed, None) or f"{self.value('i32', 0)} % 6" for fixed in "142")
        bounds = self.pick(stop, f"{start}, {stop}", f"{stop}, -2, -2", f"{start}, {stop}, ({step} - 3) | 1")
        # Over constant bounds the compiler may unroll, and the index is then a literal.
        is_weak = self.weak and "%" in bounds
        readable = self.readable | ({name: "int"} if is_weak else {f"i32({name})": "i32"})
        self.block(f"for {name} in range({bounds}):", depth, jumps=jumps, readable=readable)

    def observed(self, type):
        """A value that the latest locals have a part in, so that their code is not dead."""
        number = "i32" if type in ("bool", "u8") else type
        parts = [(name, held) for name, held in self.readable.items() if name[0] == "v"]
        parts += [(f"{name}[{self.index(n, 0)}]", held) for name, (held, n) in self.local_arrays.items()]
        total = self.value(number, 2) if parts or number != type or self.in_helper else self.storable(type, 3)
        for name, held in parts[-3:]:
            if held == number or held in self.weak_for(number):
                total = f"{total} + {name}"
            elif number not in WEAK:
                part = f".{self.pick(*'xyzw'[: VECTORS[held][1]])}" if held in VECTORS else ""
                total = f"{total} + {number}({name}{part})"
        return {"bool": f"({total}) % 2 == 1", "u8": f"td.u8({total})"}.get(type, total)

    def called(self, type, depth):
        """Writes a helper and gives its call. A weak argument stays weak unless it is annotated."""
        if self.in_helper or self.helpers:
            return self.leaf(type)
        self.covers.add("helpers")
        taken = {self.fresh("p"): each for each in (type, "i32", self.pick(*self.types))}
        name, lines = self.fresh("helper"), []
        self.helpers.append("")
        annotated = [each for each, held in taken.items() if held not in WEAK and self.one_in(2)]
        arguments = [
            (self.storable if x in annotated else self.held)(held, depth) for x, held in taken.items()
        ]

        def fill():
            self.statements(self.between(0, 2), 1)
            self.line(f"return {self.observed(type)}")

        returns = [lambda: f"return {self.value(type, 1)}"]
        fresh = {"assignable": {}, "local_arrays": {}, "updates": [], "lines": lines, "depth": 1}
        self.scoped(fill, readable=dict(taken), jumps=returns, in_helper=True, **fresh)
        listed = ", ".join(f"{each}: {held}" if each in annotated else each for each, held in taken.items())
        self.helpers[0] = "\n".join([f"def {name}({listed}):", *lines])
        return f"{name}({', '.join(arguments)})"
