"""Generates well-typed kernels as source text. Their loops are parallel, but for those over `in_order`."""

from typing import NamedTuple

from hypothesis import strategies

from . import Writer

NARROW = ("f32", "i32", "u32")
WIDE = ("f64", "i64", "u64")
VECTORS = {
    f"{prefix}vec{length}": (scalar, length)
    for prefix, scalar in zip(("", "i", "u"), NARROW, strict=True)
    for length in (2, 3, 4)
}
_VECTOR_OF = {parts: name for name, parts in VECTORS.items()}
_LITERALS = {
    "f": [
        "1.0",
        "0.0",
        "(-0.0)",
        "(-1.0)",
        "0.1",
        "2.0",
        "3",
        "0.5",
        "(-7.25)",
        "1e10",
        "3e38",
        "inf",
        "nan",
    ],
    "i": ["1", "0", "(-1)", "2", "3", "(-7)", "8", "31", "32", "255", "65536", "2147483647", "(-2147483648)"],
    "u": ["1", "0", "2", "3", "7", "8", "31", "32", "64", "255", "65536", "2147483648", "4294967295"],
}
BINS = 5


class Program(NamedTuple):
    """The function `kernel` takes `parameters`. Arrays have `height * width` elements, but for `bins...`."""

    source: str
    parameters: dict[str, str]
    height: int
    width: int
    seed: int

    def __repr__(self):
        return f"{self.height} by {self.width}, seed {self.seed}:\n{self.source}"


def scalar_of(type):
    return VECTORS.get(type, (type,))[0]


class _Expressions(Writer):
    """Every expression has exactly the type that was asked for."""

    def __init__(self, draw):
        super().__init__(draw)
        self.numbers = NARROW + WIDE if self.one_in(3) else NARROW
        self.types = [*self.numbers, "f32", "i32", "bool", *(self.pick(*VECTORS) for _ in range(2))]
        self.parameters = {"height": "i32", "width": "i32", "n": "i32"}
        self.readable = {}
        """Locals, and elements that only this iteration uses, with their types."""
        self.finished = {}
        """The arrays that earlier loops wrote."""
        self.local_arrays = {}
        self.may_fail = self.one_in(6)
        self.in_loop = False
        self.in_helper = False
        self.helpers = []

    def parameter(self, stem, annotation):
        self.parameters[stem] = annotation
        return stem

    def index(self, length, depth):
        index = self.value(self.pick("i32", *(each for each in self.numbers if each[0] != "f")), depth)
        if self.may_fail and not self.in_helper and length == "n" and self.one_in(4):
            return f"i32({index}) % (n + 1) - {self.pick('0', 'n', '1', '(n + 1)')}"
        return f"i32({index}) % {length}{self.pick('', f' - {length}')}"

    def leaf(self, type):
        known = [name for name, held in self.readable.items() if held == type]
        if known and not self.one_in(3):
            return self.pick(*reversed(known))
        if self.in_helper or self.one_in(10):
            if known:
                return self.pick(*known)
            return f"(f32(1) {self.pick('<', '>')} 2)" if type == "bool" else f"{type}({self.literal(type)})"
        if self.one_in(8):
            return self.parameter(f"given_{type}", type)
        stored = "u8" if type == "i32" and self.one_in(3) else type
        array = self.parameter(f"{self.pick('x', 'y')}_{stored}", f"Array[{stored}]")
        return f"{array}[{self.pick('i', 'i', 'i', 'i - 1', 'n - 1 - i') if self.in_loop else '-1'}]"

    def literal(self, type):
        return self.pick(*_LITERALS[scalar_of(type)[0]])

    def value(self, type, depth):
        if depth <= 0 or self.one_in(6):
            return self.leaf(type)
        if self.one_in(5):
            return self.pick(self._chosen, self._gathered, self._called, self._chosen)(type, depth - 1)
        if type == "bool":
            return self._condition(depth - 1)
        if self.one_in(4):
            return (self._vector if type in VECTORS else self._converted)(type, depth - 1)
        return self._computed(type, depth - 1)

    def operands(self, type, depth):
        first = self.value(type, depth)
        if self.one_in(4):
            second = self.literal(type)
        else:
            second = self.value(scalar_of(type) if self.one_in(4) else type, depth)
        return (second, first) if self.one_in(3) else (first, second)

    def _chosen(self, type, depth):
        return f"({self.value(type, depth)} if {self.value('bool', depth)} else {self.value(type, depth)})"

    def _gathered(self, type, depth):
        sources = [(name, length) for name, (held, length) in self.local_arrays.items() if held == type]
        if not self.in_helper:
            sources += [(name, "n") for name, held in self.finished.items() if held == type]
            sources = sources or [(self.parameter(f"x_{type}", f"Array[{type}]"), "n")]
        if not sources:
            return self.leaf(type)
        name, length = self.pick(*sources)
        return f"{name}[{self.index(length, depth)}]"

    def _called(self, type, depth):
        if self.in_helper or len(self.helpers) > 1:
            return self.leaf(type)
        taken = {self.fresh("p"): each for each in (type, "i32", self.pick(*self.types))}
        arguments = ", ".join(self.value(each, depth) for each in taken.values())
        return f"{self.helper(taken, type)}({arguments})"

    def _condition(self, depth):
        form = self.between(0, 7)
        if form == 4:
            operator = self.pick("and", "or", "&", "|", "^", "==", "!=")
            return f"({self.value('bool', depth)} {operator} {self.value('bool', depth)})"
        if form == 5:
            return f"(not {self.value('bool', depth)})"
        if form == 6:
            return f"np.{self.pick('isnan', 'isinf', 'isfinite')}({self.value('f32', depth)})"
        type = self.pick(*self.numbers)
        left, right = self.operands(type, depth)
        chained = f" <= {self.value(type, depth)}" if form == 7 else ""
        return f"({left} {self.pick('<', '<=', '>', '>=', '==', '!=')} {right}{chained})"

    def _converted(self, type, depth):
        form = self.between(0, 5)
        others = [each for each in self.numbers if each[1:] == type[1:] and each != type]
        if form == 2:
            return f"td.bitcast({self.value(self.pick(*others), depth)}, {type})"
        if form == 3 and type in NARROW:
            length = self.between(2, 4)
            vector = self.value(_VECTOR_OF[type, length], depth)
            dynamic = self.one_in(2)
            return vector + (
                f"[{self.index(length, depth)}]" if dynamic else f".{self.pick(*'xyzw'[:length])}"
            )
        if form == 4 and type[0] == "f":
            whole = self.pick(*others)
            return f"({self.value(whole, depth)} / {self.value(whole, depth)})"
        if form == 5 and type[0] == "f":
            mixed = self.pick(*(each for each in self.numbers if each != "f64"))
            return f"({self.value(type, depth)} {self.pick(*'+*-')} {self.value(mixed, depth)})"
        return f"{type}({self.value(self.pick(*self.numbers, 'bool'), depth)})"

    def _vector(self, type, depth):
        scalar, length = VECTORS[type]
        form = self.between(0, 3)
        if form == 0:
            return f"{type}({', '.join(self.value(scalar, depth - 1) for _ in range(length))})"
        if form == 1:
            return f"{type}({self.value(self.pick(scalar, _VECTOR_OF[self.pick(*NARROW), length]), depth)})"
        source = self.between(2, 4)
        letters = "".join(self.pick(*"xyzw"[:source]) for _ in range(length))
        return f"{self.value(_VECTOR_OF[scalar, source], depth)}.{letters}"

    def _computed(self, type, depth):
        is_float = scalar_of(type)[0] == "f"
        form = self.between(0, 9)
        if form == 6:
            return f"{self.pick('min', 'max')}({', '.join(self.operands(type, depth))})"
        if form in (7, 8):
            special = ["np.floor", "np.ceil", "np.trunc", "np.rint", "np.sqrt"] if is_float else ["~"]
            counting = ["td.popcount"] * (not is_float)
            return f"({self.pick('-', 'abs', *special, *counting)}({self.value(type, depth)}))"
        left, right = self.operands(type, depth)
        if form == 9 and is_float:
            if self.one_in(2):
                return f"np.copysign({left}, {right})"
            if self.one_in(2) and type not in VECTORS:
                return f"({left} {self.pick('%', '//')} {right})"
            return f"td.fma({left}, {right}, {self.value(type, depth)})"
        operators = [*"+-*+-*/"] if is_float else [*"+-*%&|^", "//", "<<", ">>"]
        return f"({left} {self.pick(*operators)} {right})"


class _Statements(_Expressions):
    def __init__(self, draw):
        super().__init__(draw)
        self.assignable = {}
        self.updates = []
        """Each writes a statement that updates one of the loop's reductions or scatters."""
        self.jumps = []

    def scoped(self, fill, **changes):
        """What `fill` declares is forgotten afterwards."""
        names = {"readable", "assignable", "local_arrays", *changes}
        saved = {name: getattr(self, name) for name in names}
        vars(self).update({name: dict(saved[name]) for name in names - changes.keys()}, **changes)
        fill()
        vars(self).update(saved)

    def block(self, header, depth, first=lambda: None, **changes):
        def fill():
            first()
            self.statements(self.between(1, 3), depth)

        self.scoped(lambda: self.nested(header, fill), **changes)

    def statements(self, count, depth):
        for _ in range(count):
            options = [self.declare, self.assign, self.assign, self.local_array]
            options += [self.update] * 2 * bool(self.updates) + [self.jump] * bool(self.jumps)
            options += [self.check] * (self.may_fail and not self.in_helper)
            if depth:
                options += [lambda: self.branch(depth - 1)] * 2
                options += [lambda: self.inner_loop(depth - 1)] * 2 * self.in_loop
            self.pick(*options)()

    def declare(self, type=None, stem="v"):
        type, name = type or self.pick(*self.types), self.fresh(stem)
        self.line(f"{name} = {self.value(type, 2)}")
        self.readable[name] = self.assignable[name] = type
        return name

    def assign(self):
        if not self.assignable:
            self.declare()
        target, type = self.pick(*reversed(self.assignable.items()))
        if type == "u8":
            self.line(f"{target} = td.u8({self.value('i32', 2)})")
            return
        if type in VECTORS and self.one_in(2):
            type, length = VECTORS[type]
            part = self.pick(".x", f".{'xyzw'[length - 1]}", ".yx", None) or f"[{self.index(length, 1)}]"
            target, type = target + part, _VECTOR_OF[type, 2] if part == ".yx" else type
        twins = [name for name, held in self.assignable.items() if held == type and name not in target]
        if twins and self.one_in(5):
            other = self.pick(*twins)
            self.line(f"{target}, {other} = {other}, {target}")
        else:
            operator = self.pick("", *("&|^" if type == "bool" else "+-*"))
            self.line(f"{target} {operator}= {self.value(type, 3)}")

    def local_array(self):
        if not self.in_loop:
            self.declare()
        elif self.local_arrays and not self.one_in(4):
            name, (type, length) = self.pick(*self.local_arrays.items())
            self.line(f"{name}[{self.index(length, 1)}] = {self.value(type, 2)}")
        else:
            name, type, length = self.fresh("t"), self.pick(*self.types), self.pick(2, 3, 5, 20)
            listed = length < 5 and f"[{', '.join(self.value(type, 1) for _ in range(length))}]"
            self.line(f"{name} = {listed or f'td.local({type}, {length})'}")
            self.line(f"{name}[{self.index(length, 0)}] = {self.value(type, 1)}")
            self.local_arrays[name] = (type, length)

    def update(self):
        self.pick(*self.updates)()

    def jump(self):
        jump = self.pick(*self.jumps)
        self.nested(f"if {self.value('bool', 2)}:", lambda: self.line(jump()))

    def check(self):
        self.line(f"assert {self.value('bool', 2)} or {self.value('i32', 1)} % 8 != 3")

    def branch(self, depth):
        self.block(f"if {self.value('bool', 2)}:", depth)
        if self.one_in(4):
            self.block(f"elif {self.value('bool', 1)}:", depth)
        if self.one_in(2):
            self.block("else:", depth)

    def inner_loop(self, depth):
        name = self.fresh("k")
        jumps = [lambda: "break", lambda: "continue", *self.jumps[-1:] * self.in_helper]
        readable = self.readable | {name: "i32"}
        if self.one_in(4):
            self.line(f"{name} = {self.value('i32', 1)} % 5")
            header = f"while {name} > 0{self.pick('', ' and ' + self.value('bool', 1))}:"
            self.block(header, depth, lambda: self.line(f"{name} -= 1"), jumps=jumps, readable=readable)
            return
        start, stop, step = (self.pick(fixed, None) or f"{self.value('i32', 1)} % 6" for fixed in "142")
        bounds = self.pick(stop, f"{start}, {stop}", f"{stop}, -2, -2", f"{start}, {stop}, ({step} - 3) | 1")
        self.block(f"for {name} in range({bounds}):", depth, jumps=jumps, readable=readable)

    def observed(self, type):
        """A value that the locals in scope have a part in, so that their code is not dead."""
        number = "i32" if type in ("bool", "u8") else type
        total = self.value(number, 2)
        names = [
            *self.assignable,
            *(f"{name}[{self.index(n, 0)}]" for name, (_, n) in self.local_arrays.items()),
        ]
        types = [*self.assignable.values(), *(held for held, _ in self.local_arrays.values())]
        for name, held in list(zip(names, types, strict=True))[-4:]:
            part = f"{name}.{self.pick(*'xyzw'[: VECTORS[held][1]])}" if held in VECTORS else name
            total = f"{total} + {number}({name if held == number else part})"
        return {"bool": f"({total}) % 2 == 1", "u8": f"td.u8({total})"}.get(type, total)

    def helper(self, taken, type):
        name, lines = self.fresh("helper"), []

        def fill():
            self.statements(self.between(0, 3), 2)
            self.line(f"return {self.observed(type)}")

        returns = [lambda: f"return {self.value(type, 1)}"]
        fresh = {"assignable": {}, "local_arrays": {}, "updates": [], "lines": lines, "depth": 1}
        self.scoped(fill, readable=dict(taken), jumps=returns, in_helper=True, **fresh)
        self.helpers.append("\n".join([f"def {name}({', '.join(taken)}):", *lines]))
        return name


class _Kernel(_Statements):
    def program(self):
        is_simple = self.numbers == NARROW and not self.one_in(2)
        for _ in range(1 if is_simple else self.pick(1, 1, 2, 3)):
            if not is_simple:
                self.statements(self.between(0, 2), 1)
            self.parallel_loop(is_simple)
        if self.readable:
            self.line(f"return ({', '.join(self.readable)},)")
        listed = ", ".join(f"{name}: {annotation}" for name, annotation in self.parameters.items())
        source = "\n".join([*self.helpers, f"def kernel({listed}):", *self.lines, ""])
        shape = self.pick((1, 67), (5, 7), (1, 1), (3, 1), (4, 16), (2, 9), (1, 37), (2, 130))
        return Program(source, self.parameters, *shape, self.between(0, 9999))

    def reduction(self):
        """Declares one. The oracle knows by their names which are float sums and products."""
        type = self.pick(*self.types)
        kind = scalar_of(type)[0]
        operator = self.pick(*{"b": ["and", "or", "^"], "f": [*"++*<>", "min", "max"]}.get(kind, "+*&|^<>m"))
        operator = self.pick("min", "max") if operator == "m" else operator
        if operator in "<>" and type in VECTORS:
            operator = "+"
        name = self.declare(type, {"f+": "sum", "f*": "product"}.get(kind + operator, "fold"))
        names = [name, self.declare("i32", "arg")] if operator in "<>" else [name]

        def update():
            entry = self.value(type, 2)
            if operator in "<>":
                self.line(f"{(held := self.fresh('e'))} = {entry}")
                self.line(f"if {held} {operator} {name}: {', '.join(names)} = {held}, i")
            elif operator in ("min", "max"):
                self.line(f"{name} = {operator}({name}, {entry})")
            elif operator in ("and", "or"):
                # Python would skip a failing right side once the answer is known.
                self.line(f"{(held := self.fresh('e'))} = {entry}")
                self.line(f"{name} = {name} {operator} {held}")
            else:
                self.line(f"{name} {self.pick('+', '-') if operator == '+' else operator}= {entry}")

        return names, update

    def scatter(self):
        type, operator = self.pick("i32", "u32"), self.pick("+", "&", "|", "^", "min", "max")
        bins = self.parameter(self.fresh("bins"), f"Array[{type}]")

        def update():
            self.line(f"{(key := self.fresh('key'))} = {self.index(BINS, 1)}")
            place, entry = f"{bins}[{key}]", self.value(type, 2)
            if operator in ("min", "max"):
                self.line(f"{place} = {operator}({place}, {entry})")
            else:
                self.line(f"{place} {self.pick('+', '-') if operator == '+' else operator}= {entry}")

        return update

    def parallel_loop(self, is_simple):
        """A simple loop is of the kind that WebGL2 takes."""
        folds = [] if is_simple else [self.reduction() for _ in range(self.pick(0, 1, 1, 2, 3))]
        updates = [update for _, update in folds] + (
            [self.scatter()] if not is_simple and self.one_in(4) else []
        )
        types = [self.pick(*NARROW)] if is_simple else [self.pick(*self.types, "u8") for _ in range(2)]
        outputs = {self.parameter(self.fresh("out"), f"Array[{type}]"): type for type in types}
        own = {f"{name}[i]": type for name, type in outputs.items()}
        header = self.pick(
            *["i in range(n)"] * 4,
            "i in td.parallel(n)",
            "i in range(1, n - 1)",
            "i in range(n - 1, -1, -1)",
            "i in range(1, n, 3)",
            "row, column in td.grid(height, width)",
            *["i in in_order(n)"] * (not is_simple),
        )

        def body():
            if header.startswith("row"):
                self.line("i = row * width + column")
            if "in_order" in header:
                self.line("if i > 50: break")
            self.declare()
            self.statements(self.between(0, 5), 2)
            for update in updates:
                update()
            for place, type in own.items():
                self.assignable.pop(place)
                self.line(f"{place} = {self.observed(type)}")

        hidden = {name for names, _ in folds for name in names}
        readable = {name: type for name, type in self.readable.items() if name not in hidden}
        loaded = {name: type.replace("u8", "i32") for name, type in own.items()}
        changes = {"readable": readable | loaded | {"i": "i32"}, "assignable": dict(own), "updates": updates}

        def loop():
            jumps = [lambda: "continue"]
            self.scoped(lambda: self.nested(f"for {header}:", body), in_loop=True, jumps=jumps, **changes)

        if not is_simple and self.one_in(5):
            self.nested(f"if {self.value('bool', 1)}:", loop)
        else:
            loop()
        self.finished.update({name: type.replace("u8", "i32") for name, type in outputs.items()})


@strategies.composite
def programs(draw):
    return _Kernel(draw).program()
