"""Generates whole kernels, with trials that call them. Their loops are parallel, but for `unproved` ones."""

from .expressions import WEAK
from .statements import Statements
from .writer import NARROW, VECTORS, scalar_of

_BINS = 5
_SHAPES = [(1, 37), (5, 7), (1, 1), (3, 1), (4, 16), (2, 9), (1, 5), (1, 67), (2, 130)]
_LARGE_SHAPES = [(1, 100_003), (317, 331), (2, 65_537), (128, 1024)]
_CORE_WEBGPU = 'limits={"f64": False, "i64": False, "storage_buffers": 8}'


class Kernel(Statements):
    """With `is_large`, one short loop over more than 100,000 elements: the oracle is slow."""

    def __init__(self, random, *, has_weak=False, may_fail=False, is_large=False):
        has_64_bits = random.random() < (0.7 if has_weak else 0.25)
        super().__init__(random, has_64_bits=has_64_bits, has_weak=has_weak)
        self.may_fail, self.is_large = may_fail, is_large
        self.is_simple = not has_64_bits and self.one_in(2)
        """A simple kernel is of the kind that WebGL2 takes."""
        if is_large:
            self.types = [each for each in self.types if each not in VECTORS]
            self.covers.add("arrays of over 100,000 elements")
        self.covers.update(["64-bit types"] * has_64_bits + ["weak numbers"] * has_weak)

    def case(self):
        for _ in range(1 if self.is_simple or self.is_large else 1 + self.one_in(6)):
            if not self.is_simple:
                self.statements(self.pick(0, 0, 1, 2), 1)
            self.top_level_loop()
        results = dict(self.readable)
        if results:
            self.line(f"return ({', '.join(results)},)")
        returns = ""
        if set(results.values()) & set(WEAK) and not self.one_in(4):
            widths = ["32", *["64"] * 2 * ("f64" in self.numbers)]
            types = [held[0] + self.pick(*widths) if held in WEAK else held for held in results.values()]
            returns = f" -> tuple[{', '.join(types)}]"
        listed = ", ".join(f"{name}: {annotation}" for name, annotation in self.parameters.items())
        kernel = "\n".join(["@td.kernel", f"def kernel({listed}){returns}:", *self.lines])
        is_core = self.numbers == NARROW and self.one_in(2)
        self.covers.update(["WebGPU without 64-bit types"] * is_core)
        shape = self.pick(*(_LARGE_SHAPES if self.is_large else _SHAPES))
        shares = [self.pick(0, 0.02)] if self.is_large else [0, 0.3]
        trials = [self.trial(number, shape, share, is_core) for number, share in enumerate(shares)]
        return self.module(*self.helpers, kernel, *trials)

    def argument(self, name, annotation, edge_share):
        if name in ("n", "height", "width"):
            return name
        if annotation in WEAK:
            integer = self.pick(self.between(-9, 99), self.between(-(2**31), 2**31 - 1))
            return repr(self.datum("f64", 0) if annotation == "float" else integer)
        if not annotation.startswith("Array"):
            return f"{self.array(annotation, 1, [self.datum(annotation, edge_share)])}[0]"
        return self.random_array(annotation[6:-1], _BINS if name.startswith("bins") else "n", edge_share)

    def trial(self, number, shape, edge_share, is_core):
        lines = [f"height = {shape[0]}", f"width = {shape[1]}", "n = height * width"]
        arguments = [f"{name}={self.argument(name, x, edge_share)}" for name, x in self.parameters.items()]
        call = f"return called(kernel, {', '.join(arguments)})"
        lines += [f"with td.using({_CORE_WEBGPU}):", f"    {call}"] if is_core else [call]
        return "\n    ".join([f"def trial{number}():", *lines])

    def reduction(self):
        """Declares one. Gives its names with their types, and a function that writes an update of it."""
        type = self.pick(*self.types)
        kind = scalar_of(type)[0]
        operators = {"b": ["and", "or", "^"], "f": [*"+++*<>", "min", "max"]}
        operator = self.pick(*operators.get(kind, [*"+++*&|^<>", "min", "max"]))
        if operator in "<>" and (type in VECTORS or type in WEAK):
            operator = "+"
        self.covers.add("argmin and argmax" if operator in "<>" else "reductions")
        is_counter = type == "int" and operator == "+" and self.one_in(2)
        self.covers.update(["counters"] * is_counter)
        name = self.declare(type, self.pick("0", "1") + ".0" * (kind == "f") if type in WEAK else None)
        names = {name: type, self.declare("i32"): "i32"} if operator in "<>" else {name: type}

        def update():
            entry = self.held(self.pick("i32", "i32", "bool") if is_counter else type, 2 - self.is_large)
            if operator in ("<", ">", "and", "or"):
                # Python would skip a right side that fails once the answer is known: see `guards.py`.
                self.line(f"{(held := self.fresh('e'))} = {entry}")
                entry = held
            if operator in "<>":
                self.nested(
                    f"if {entry} {operator} {name}:",
                    lambda: self.line(f"{', '.join(names)} = {entry}, i32(i)"),
                )
            elif operator in ("min", "max"):
                self.line(f"{name} = {operator}({', '.join(self.random.sample([name, entry], 2))})")
            elif operator in ("and", "or"):
                self.line(f"{name} = {name} {operator} {entry}")
            else:
                self.line(f"{name} {self.pick('+', '+', '-') if operator == '+' else operator}= {entry}")

        return names, update

    def scatter(self):
        self.covers.add("integer scatters")
        type, operator = self.pick("i32", "u32"), self.pick("+", "&", "|", "^", "min", "max")
        bins = self.parameter(self.fresh("bins"), f"Array[{type}]")

        def update():
            self.line(f"{(key := self.fresh('key'))} = {self.index(_BINS, 1)}")
            # An operand that folds to a constant, as in `a[k] &= 0`, can leave a plain store: a race.
            mask = self.parameter(f"masks_{type}", f"Array[{type}]")
            place, entry = f"{bins}[{key}]", f"({self.value(type, 1)} ^ {mask}[i])"
            if operator in ("min", "max"):
                self.line(f"{place} = {operator}({place}, {entry})")
            else:
                self.line(f"{place} {self.pick('+', '-') if operator == '+' else operator}= {entry}")

        return update

    def header(self):
        n = self.size()
        axes = [f"range({n})"] * 4 + [f"td.parallel({n})", f"range(1, {n} - 1)", f"range(1, {n}, 3)"]
        axes += [f"range({n} - 1, -1, -1)", *[f"unproved({n})"] * (not self.is_simple)]
        if self.one_in(8):
            return (
                f"row, column in td.grid({self.parameter('height', 'i32')}, {self.parameter('width', 'i32')})"
            )
        return f"i in {self.pick(*axes)}"

    def top_level_loop(self):
        count = 0 if self.is_simple else self.pick(0, 1, 1) if self.is_large else self.pick(0, 1, 1, 2)
        # A reduction that still holds its literal would be computed with by Python, so none sees another.
        folds = [self.scoped(self.reduction) for _ in range(count)]
        updates = [update for _, update in folds]
        updates += [self.scatter()] if not self.is_simple and self.one_in(6) else []
        stored = NARROW if self.is_simple else [each for each in (*self.types, "u8") if each not in WEAK]
        count = 1 if self.is_simple or not updates else 0 if self.is_large else self.pick(0, 1, 1, 2)
        types = [self.pick(*stored) for _ in range(count)]
        outputs = {self.parameter(self.fresh("out"), f"Array[{type}]"): type for type in types}
        own = {f"{name}[i]": type for name, type in outputs.items()}
        header = self.header()

        def body():
            if header.startswith("row"):
                self.line("i = row * int(width) + column" if self.weak else "i = row * width + column")
            if "unproved" in header:
                self.covers.add("loops that run in order")
                self.nested("if i > 50:", lambda: self.line("break"))
            if self.may_fail and self.one_in(2):
                self.declare("f32", f"{self.parameter('x_f32', 'Array[f32]')}[{self.index('n', 0)}]")
            self.statements(
                self.pick(0, 0, 1) if self.is_large else self.pick(1, 1, 2, 3), 2 * (not self.is_large)
            )
            for update in updates:
                update()
            for place, type in own.items():
                self.line(f"{place} = {self.observed(type)}")

        readable = self.readable | {name: type.replace("u8", "i32") for name, type in own.items()}
        changes = {"readable": readable, "assignable": dict(own), "updates": updates}

        def loop():
            jumps = [lambda: "continue"]
            self.scoped(lambda: self.nested(f"for {header}:", body), in_loop=True, jumps=jumps, **changes)

        if not self.is_simple and self.one_in(6):
            self.nested(f"if {self.value('bool', 1)}:", loop)
        else:
            loop()
        for names, _ in folds:
            self.readable |= names
            # Any other assignment would keep a weak reduction from being a counter.
            self.assignable |= {name: type for name, type in names.items() if type not in WEAK}
        self.finished.update({name: type.replace("u8", "i32") for name, type in outputs.items()})
