"""Generates well-typed expressions of the kernel language, as text.

Beside the language's types there are two for weak numbers, `int` and `float`. An expression of those always
has a part that is known only at run time, since Python itself computes what is made of literals alone.
"""

from .writer import NARROW, VECTORS, WIDE, Writer, scalar_of

WEAK = ("int", "float")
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
_WEAK_LITERALS = {
    "int": ["1", "2", "3", "7", "(-5)", "1000", "65537", "100003", "16777217", "1000000007", "2147483647"],
    "float": ["0.1", "0.5", "1.0", "3.0", "(-0.7)", "1e-3", "1e9", "1.7e12", "math.pi"],
}


class Expressions(Writer):
    """Every expression has exactly the type that was asked for."""

    def __init__(self, random, *, has_64_bits, has_weak):
        super().__init__(random)
        self.numbers = NARROW + WIDE * has_64_bits
        self.weak = WEAK * has_weak
        self.types = [*self.numbers, "f32", "i32", "bool", *self.weak * 2]
        self.types += [self.pick(*VECTORS)] * (2 - has_weak)
        self.parameters = {}
        self.readable = {}
        """Locals, and elements that only this iteration uses, with their types."""
        self.finished = {}
        """The arrays that earlier loops wrote."""
        self.local_arrays = {}
        self.may_fail = self.in_loop = self.in_helper = False
        self.may_keep_64 = has_64_bits
        """Whether a weak number may come from a 64-bit value."""

    def parameter(self, name, annotation):
        self.parameters[name] = annotation
        return name

    def size(self):
        return self.parameter("n", "i32")

    def index(self, length, depth):
        if self.weak and not self.may_fail and self.one_in(3):
            # Whatever width the compiler gives this weak index, it is the same number.
            self.covers.add("weak indices")
            return f"({self.value('int', depth)} & 1023) % {length}"
        index = self.value(self.pick("i32", *(each for each in self.numbers if each[0] != "f")), depth)
        index = index if index.startswith("i32(") else f"i32({index})"
        if length == self.size() and self.may_fail and not self.in_helper and self.one_in(2):
            self.covers.add("indices that may be out of range")
            near = ["i + 1", "2 * i", "-2 - i", f"i + {index} % 3"] * self.in_loop
            return self.pick(*near, f"{index} % (n + 3)", f"{index} % (n + 2) - n - 2", index)
        return f"{index} % {length}{self.pick('', f' - {length}')}"

    def element(self, type):
        stored = "u8" if type == "i32" and self.one_in(4) else type
        array = self.parameter(f"{self.pick('x', 'x', 'y')}_{stored}", f"Array[{stored}]")
        return f"{array}[{self.pick('i', 'i', 'i', 'i - 1', '-1 - i') if self.in_loop else '-1'}]"

    def leaf(self, type):
        known = [name for name, held in self.readable.items() if held == type]
        if known and (self.in_helper or not self.one_in(3)):
            return self.pick(*known)
        if self.in_helper:
            name = self.pick(*(name for name, held in self.readable.items() if held == "i32"))
            return f"({name} > 3)" if type == "bool" else f"{type}({name})"
        if type in WEAK:
            return self._weak_leaf(type)
        if type != "bool" and self.one_in(12):
            return f"{type}({self.literal(type)})"
        if self.one_in(8):
            return self.parameter(f"given_{type}", type)
        return "i32(i)" if type == "i32" and self.in_loop and self.one_in(4) else self.element(type)

    def literal(self, type):
        return self.pick(*_WEAK_LITERALS.get(type) or _LITERALS[scalar_of(type)[0]])

    def value(self, type, depth):
        if depth <= 0 or self.one_in(6):
            return self.leaf(type)
        if self.one_in(6):
            return self.pick(self._chosen, self._gathered, self.called, self._chosen)(type, depth - 1)
        if type == "bool":
            return self._condition(depth - 1)
        if type in WEAK:
            return (self._weak_integer if type == "int" else self._weak_float)(depth - 1)
        if self.one_in(4):
            return (self._vector if type in VECTORS else self._converted)(type, depth - 1)
        return self._computed(type, depth - 1)

    def weak_for(self, type):
        """The weak types that go with a type, in arithmetic or as what is stored in it."""
        if type in VECTORS or type in ("bool", "u32"):
            return ()
        return self.weak if type[0] == "f" else self.weak[:1]

    def storable(self, type, depth):
        """A value that may be stored in, passed as or returned as `type`."""
        if self.weak_for(type) and self.one_in(2):
            self.covers.add(f"weak numbers stored in {type[1:]} bits")
            return self.value(self.pick(*self.weak_for(type)), depth)
        return self.value(type, depth)

    def operands(self, type, depth):
        first = self.value(type, depth)
        if self.one_in(4):
            second = self.literal(type)
        elif self.weak_for(type) and self.one_in(2):
            second = self.value(self.pick(*self.weak_for(type)), depth)
        else:
            second = self.value(scalar_of(type) if self.one_in(4) else type, depth)
        return (second, first) if self.one_in(3) else (first, second)

    def called(self, type, depth):
        """A generator that can write statements makes this the call of a helper."""
        return self.leaf(type)

    def _chosen(self, type, depth):
        if self.weak_for(type) and not self.in_helper and self.one_in(2):
            # The condition is an element, so that the compiler cannot drop an arm and its type with it.
            first, second = self.operands(type, depth)
            return f"({first} if {self.element('bool')} else {second})"
        return f"({self.value(type, depth)} if {self.value('bool', depth)} else {self.value(type, depth)})"

    def _gathered(self, type, depth):
        sources = [(name, length) for name, (held, length) in self.local_arrays.items() if held == type]
        if not self.in_helper and type not in WEAK:
            sources += [(name, "n") for name, held in self.finished.items() if held == type]
            sources = sources or [(self.parameter(f"x_{type}", f"Array[{type}]"), "n")]
        if not sources:
            return self.leaf(type)
        name, length = self.pick(*sources)
        return f"{name}[{self.index(length, depth)}]"

    def _condition(self, depth):
        form = self.between(0, 7)
        if form == 4:
            operator = self.pick("and", "or", "&", "|", "^", "==", "!=")
            return f"({self.value('bool', depth)} {operator} {self.value('bool', depth)})"
        if form == 5:
            return f"(not {self.value('bool', depth)})"
        if form == 6:
            return f"np.{self.pick('isnan', 'isinf', 'isfinite')}({self.value('f32', depth)})"
        type = self.pick(*self.numbers, *self.weak)
        left, right = self.operands(type, depth)
        chained = f" <= {self.value(type, depth)}" if form == 7 and right[-1] == "]" else ""
        return f"({left} {self.pick('<', '<=', '>', '>=', '==', '!=')} {right}{chained})"

    def _converted(self, type, depth):
        form = self.between(0, 6)
        others = [each for each in self.numbers if each[1:] == type[1:] and each != type]
        if form == 2:
            # A small integer's bits are those of a subnormal number, unless an exponent bit is set.
            exponent = f" | {1 << int(type[1:]) - 3}" * (type[0] == "f")
            return f"td.bitcast({self.value(self.pick(*others), depth)}{exponent}, {type})"
        if form == 3 and type in NARROW:
            length = self.between(2, 4)
            vector = self.value(_VECTOR_OF[type, length], depth)
            part = f"[{self.index(length, depth)}]" if self.one_in(2) else f".{self.pick(*'xyzw'[:length])}"
            return vector + part
        if form == 4 and type[0] == "f":
            whole = self.pick(*others)
            return f"{type}({self.value(whole, depth)} / {self.value(whole, depth)})"
        if form == 5 and type[0] == "f":
            mixed = self.pick(*(each for each in self.numbers if each != "f64"))
            return f"({self.value(type, depth)} {self.pick(*'+*-')} {self.value(mixed, depth)})"
        if form == 6 and type == "i64":
            narrow = self.value(self.pick("i32", "u32"), depth)
            return f"({self.value(type, depth)} {self.pick(*'+*-')} {narrow})"
        source = self.pick(*self.numbers, "bool", *self.weak * 2)
        return f"{type}({self.value(source, depth)})"

    def _vector(self, type, depth):
        self.covers.add("vectors")
        scalar, length = VECTORS[type]
        form = self.between(0, 3)
        if form == 0:
            return f"{type}({', '.join(self.storable(scalar, depth - 1) for _ in range(length))})"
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
            own = (
                ["np.floor", "np.ceil", "np.trunc", "np.rint", "np.sqrt"]
                if is_float
                else ["~", "td.popcount"]
            )
            return f"({self.pick('-', 'abs', *own)}({self.value(type, depth)}))"
        if form == 9 and not is_float:
            amount = self.pick(self.value(type, depth), str(self.between(0, 33)))
            return f"({self.value(type, depth)} {self.pick('<<', '>>')} {amount})"
        left, right = self.operands(type, depth)
        if form == 9:
            if self.one_in(2):
                return f"np.copysign({left}, {right})"
            if self.one_in(3) and type not in VECTORS:
                return f"({left} {self.pick('%', '//')} {right})"
            return f"td.fma({left}, {right}, {self.value(type, depth)})"
        operators = [*"+-*+-*/"] if is_float else [*"+-*%&|^", "//"]
        return f"({left} {self.pick(*operators)} {right})"

    def _weak_leaf(self, type):
        if self.one_in(4):
            return self.parameter(f"given_{type}", type)
        if self.may_keep_64 and self.one_in(12):
            self.covers.add("literals that need 64 bits")
            return f"{type}(i64({self._weak_leaf('int')} {self.pick(*'*+-')} 10_000_000_019) % 1_000_003)"
        if self.one_in(4):
            sources = [each for each in self.numbers if self.may_keep_64 or each in NARROW]
            return f"{type}({self.element(self.pick(*(each for each in sources if each[0] != 'u')))})"
        whole = (
            "i" if self.in_loop and not self.one_in(4) else f"len({self.element('f32').partition('[')[0]})"
        )
        return (
            f"({whole} {self.pick(*'*+')} {self.literal(type)})"
            if type == "float" or self.one_in(2)
            else whole
        )

    def _weak_integer(self, depth):
        form = self.between(0, 11)
        if form == 0:
            function = self.pick("int", "int", "round", "math.floor", "math.ceil")
            return f"{function}({self.value(self.pick('f32', 'float'), depth)})"
        if form == 1:
            return f"int({self.value(self.pick('i32', 'bool'), depth)})"
        if form == 2:
            return f"({self.pick('-', 'abs', '~')}({self.value('int', depth)}))"
        if form == 3:
            amount = self.pick(f"({self.value('i32', depth)} & 63)", str(self.between(0, 31)))
            base = self.pick(self.value("int", depth), *["1", "3"] * (amount[0] == "("))
            return f"({base} {self.pick('<<', '<<', '>>')} {amount})"
        if form == 4:
            return (
                f"({self.value('int', depth)} ** {self.pick('2', '3', '(' + self.value('i32', 0) + ' & 7)')})"
            )
        left, right = self.operands("int", depth)
        if form == 5:
            return f"{self.pick('min', 'max')}({left}, {right})"
        return f"({left} {self.pick(*'+-***%&|^', '//')} {right})"

    def _weak_float(self, depth):
        form = self.between(0, 9)
        whole = self.pick("int", "int", "i32")
        if form == 0:
            return f"({self.value(whole, depth)} / {self.value(self.pick('int', 'i32'), depth)})"
        if form == 1:
            return f"math.sqrt({self.value(self.pick(whole, 'float'), depth)})"
        if form == 2:
            return f"float({self.value(self.pick(whole, 'f32'), depth)})"
        if form == 3:
            return f"({self.pick('-', 'abs', 'np.floor')}({self.value('float', depth)}))"
        if form == 4:
            return f"({self.value('float', depth)} {self.pick(*'+-*/')} {self.value(whole, depth)})"
        left, right = self.operands("float", depth)
        if form == 5:
            return f"{self.pick('min', 'max')}({left}, {right})"
        return f"({left} {self.pick(*'+-**/')} {right})"
