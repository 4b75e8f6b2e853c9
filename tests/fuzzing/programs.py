"""Generates sequences of kernel calls: fuse scopes, and programs with loops, branches and captures."""

from .expressions import Expressions
from .writer import Writer

ARRAYS = ("a", "b", "c", "d")
FLOATS = ("s", "t")

_KERNELS = {
    "blend": """(x: Array[f32], k: f32, y: Array[f32]):
    for i in range(len(y)):
        y[i] = y[i] * 0.5 + x[i] * k""",
    "turn": """(x: Array[f32], y: Array[f32]):
    for i in range(len(y)):
        y[i] = x[i - 1] + 0.25""",
    "clip": """(y: Array[f32], k: f32):
    for i in range(1, len(y)):
        if y[i] > k:
            y[i] = 0.75""",
    "lead": """(x: Array[f32], y: Array[f32]):
    first = x[0]
    for i in range(len(y)):
        y[i] = y[i] * 0.75 - first""",
    "total": """(x: Array[f32]) -> f32:
    found = 0.0
    for i in range(len(x)):
        found += x[i]
    return found * 0.125""",
    "gain": """(y: Array[f32]):
    for i in range(len(y)):
        y[i] = y[i] * GAIN + 0.125""",
    "probe": """(x: Array[f32], offset: i32, y: Array[f32]):
    for i in range(len(y)):
        y[i] += x[i + offset]""",
    "precise": """(y: Array[f32], k: float):
    for i in range(len(y)):
        y[i] = f32(f64(y[i]) + k * 1e6 - np.floor(f64(k * 1e6)))""",
}

_OPTIONS = "@dataclasses.dataclass\nclass Options:\n    k: float\n\n\n"
_CAPTURES = {
    # For each kind: its definition, how a program reads it, and how a trial changes it.
    "a global": ("{0} = 1.0", "{0}", "globals()['{0}'] = {1}"),
    "a dict": ("{0} = {{'k': [1.0]}}", "{0}['k'][0]", "{0}['k'][0] = {1}"),
    "a UserDict": ("{0} = collections.UserDict(k=1.0)", "{0}['k']", "{0}['k'] = {1}"),
    "a deque": ("{0} = collections.deque([1.0])", "{0}[-1]", "{0}[0] = {1}"),
    "an attribute": ("{0} = types.SimpleNamespace(k=1.0)", "{0}.k", "{0}.k = {1}"),
    "getattr": ("{0} = types.SimpleNamespace(k=1.0)", "getattr({0}, 'K'.lower())", "{0}.k = {1}"),
    "vars": ("{0} = types.SimpleNamespace(k=1.0)", "dict(**vars({0})).popitem()[1]", "{0}.k = {1}"),
    "a dataclass": (_OPTIONS + "{0} = Options(1.0)", "dataclasses.astuple({0})[0]", "{0}.k = {1}"),
    "a class attribute": ("class {0}:\n    k = 1.0", "{0}().k", "{0}.k = {1}"),
    "a function": ("{0} = lambda: 1.0", "{0}()", "globals()['{0}'] = lambda: {1}"),
    "a default argument": ("{0} = lambda k=1.0: k", "{0}()", "{0}.__defaults__ = ({1},)"),
    "a closure": ("{0} = (lambda k: lambda: k)(1.0)", "{0}()", "{0}.__closure__[0].cell_contents = {1}"),
    "a NumPy array": ("{0} = np.ones(3)", "{0}.sum().item()", "{0}[1] = {1} - 2"),
}


class Calls(Writer):
    """A fuse scope. The four names always hold four different arrays, so no call takes one twice."""

    has_control = False

    def __init__(self, random, *, may_fail=True):
        super().__init__(random)
        self.may_fail = may_fail and self.one_in(6)
        self.has_weak = self.one_in(4)
        self.definitions = []
        self.captures = []
        """For each: how to read it, and how to change it."""

    def number(self, depth=1):
        x, y = self.random.sample(FLOATS, 2)
        array = self.pick(*ARRAYS)
        forms = [x, f"{x} * 0.5 + {y}", f"{x} - 0.125", f"total({array})", f"{array}[1]", f"-{x}"]
        forms += [f"{x} * {read}" for read, _ in self.captures]
        if self.has_control and depth:
            forms += [
                f"({x} if {self.condition()} else {self.number(0)})",
                f"{self.pick('min', 'max')}(s, t)",
            ]
        return self.pick(*forms)

    def generated_kernel(self):
        """A map whose expression is random, so that fusion meets more than the few kernels above."""
        writer = Expressions(self.random, has_64_bits=False, has_weak=False)
        writer.in_helper = True
        writer.readable = {"x[i]": "f32", "y[i]": "f32", "k": "f32", "i32(i)": "i32"}
        name = self.fresh("generated")
        head = f"@td.kernel\ndef {name}(x: Array[f32], k: f32, y: Array[f32]):"
        self.definitions.append(
            f"{head}\n    for i in range(len(y)):\n        y[i] = {writer.value('f32', 2)}"
        )
        return name

    def call(self):
        x, y, z = self.random.sample(ARRAYS, 3)
        number = self.pick(self.number(), self.number(), "0.3", *(read for read, _ in self.captures))
        if self.one_in(12):
            return f"{self.generated_kernel()}({x}, {number}, {y})"
        forms = [
            *[f"blend({x}, {number}, {y})"] * 3,
            f"turn({x}, {y})",
            f"clip({x}, {number})",
            f"lead({x}, {y})",
            f"gain({x})",
            f"{self.pick(*FLOATS)} = {self.number()}",
            "s, t = t, s",
            f"{x}, {y} = {y}, {x}",
            f"{x}, {y}, {z} = {y}, {z}, {x}",
            f"{x} = td.copy({y})",
            f"{x} = td.zeros_like({y})",
            f"new = {self.temporary(x)}; blend({x}, t, new); blend(new, s, {y})",
            f"{x}.fill({number})",
        ]
        offset = self.pick("0", "-1", "1", *["n", "n - 2"] * self.has_control)
        forms += [f"probe({x}, {offset}, {y})"] * 3 * self.may_fail
        weak = self.pick("0.1", *["w", "w * 0.1"] * self.has_control, *(read for read, _ in self.captures))
        forms += [f"precise({x}, {weak})"] * 4 * self.has_weak
        if self.has_weak and self.has_control:
            self.covers.add("programs with weak numbers")
            forms += ["w += 0.1", "w = w * 0.7 + 0.3", f"blend({x}, w, {y})", f"precise({x}, w + n / 7)"] * 2
        return self.pick(*forms, *["n += 1"] * 2 * self.has_control)

    def temporary(self, like):
        return self.pick(f"td.zeros_like({like})", f"scope.scratch(len({like}), f32)")

    def arguments(self):
        arrays = [[round(self.random.gauss(0, 1), 3) for _ in range(self.pick(5, 7, 11))] for _ in ARRAYS]
        residents = [f"td.resident({self.array('f32', 'size', values)})" for values in arrays]
        return [*residents, *(f"td.scalar(np.float32({self.random.gauss(0, 1):.3f}))" for _ in FLOATS)]

    def size(self):
        return self.pick(2, 5, 5, 9, 9, 17, 33, 70, *[300] * self.one_in(3))

    def finish(self, *definitions):
        text = "\n".join(definitions)
        kernels = [f"@td.kernel\ndef {name}{rest}" for name, rest in _KERNELS.items() if f"{name}(" in text]
        imports = [f"import {name}" for name in ("collections", "dataclasses", "types")]
        return self.module("GAIN = 0.5", *self.definitions, *kernels, *definitions, imports=imports)

    def case(self):
        self.covers.add("fuse scopes")
        self.line(f"size = {self.size()}")
        self.line(f"a, b, c, d, s, t = {', '.join(self.arguments())}")
        header = f"with td.using(fusion={not self.one_in(6)}), td.fuse() as scope:"
        self.nested(header, lambda: [self.line(self.call()) for _ in range(self.between(2, 6))])
        return self.finish("\n".join(["def trial0():", *self.lines, "    return a, b, c, d, s, t"]))


class Program(Calls):
    """A function under `@td.program`, named `program`. The first trial passes it `arguments0()`."""

    has_control = True

    def temporary(self, like):
        return f"td.zeros_like({like})"

    def condition(self, loops=0):
        simple = ["s > t", "s < 0.3", f"total({self.pick(*ARRAYS)}) > 0.1", "n % 2 == 0", "n < 3"]
        simple += [f"i{loops} % 3 == 1", f"i{loops} > 1"] * bool(loops)
        simple += [f"{read} > 0" for read, _ in self.captures]
        first, second = self.random.sample(simple, 2)
        return self.pick(first, first, first, f"{first} and not {second}", f"{first} or {second}")

    def block(self, depth, loops):
        for _ in range(self.pick(1, 1, 2, 3) if depth else self.between(2, 4)):
            roll = self.random.random() * (1 + depth) if depth < 3 else 1
            if roll < 0.3 and loops < 2:
                self.loop(depth, loops)
            elif roll < 0.5:
                self.branch(depth, loops)
            else:
                self.line(self.call())

    def loop(self, depth, loops):
        most, lowering = self.between(0, 5), self.pick("auto", "unroll", "dynamic")
        self.covers.update(["programs with loops", *["programs with nested loops"] * bool(loops)])
        test = self.pick("None", f"lambda: {self.condition()}")
        bounds = f"max_iterations={most}, min_iterations={self.between(0, min(most, 2))}"
        header = f"for i{loops + 1} in td.loop({test}, {bounds}, lowering={lowering!r}):"
        self.nested(header, lambda: self.block(depth + 1, loops + 1))

    def branch(self, depth, loops):
        self.covers.add("programs with branches")
        self.nested(f"if {self.condition(loops)}:", lambda: self.block(depth + 1, loops))
        if loops and not self.one_in(3):
            self.line(f"    {self.pick('break', 'continue')}")
        if self.one_in(3):
            self.nested("else:", lambda: self.block(depth + 1, loops))

    def capture(self):
        kind, name = self.pick(*_CAPTURES), self.fresh("captured")
        definition, read, change = _CAPTURES[kind]
        self.definitions.append(definition.format(name))
        self.captures.append((read.format(name), change.replace("{0}", name)))
        self.line(f"blend(a, {read.format(name)}, b)")
        return kind

    def trials(self, kinds):
        """The second replays the first's recording on new data, and a third changes a capture first."""
        size, is_eager = self.size(), self.one_in(10) and not self.may_fail
        self.covers.update(["programs run by py_func"] * is_eager)
        call = f"with td.using(fusion={not self.one_in(6)}):\n        return program{'.py_func' * is_eager}"
        changes = {kind: change for kind, (_, change) in zip(kinds, self.captures, strict=True)}
        if any("gain(" in line for line in self.lines) and self.one_in(2):
            changes["a kernel's global"] = "globals()['GAIN'] = {1}"
        for number in range(2 + bool(changes)):
            arguments = ", ".join([*self.arguments(), repr(self.random.random())])
            yield f"def arguments{number}():\n    size = {size}\n    return {arguments}"
            lines = [f"def trial{number}():"]
            if number == 2:
                kind = self.pick(*changes)
                self.covers.add(f"a capture that changes: {kind}")
                lines.append(changes[kind].replace("{1}", self.pick("0.75", "-0.5", "2.1")))
            yield "\n    ".join([*lines, f"{call}(*arguments{number}())"])

    def case(self):
        kinds = [self.capture()] if self.one_in(3) else []
        self.line("n = 0")
        self.block(0, 0)
        head = ["@td.program", "def program(a, b, c, d, s, t, w: float):"]
        return self.finish(
            "\n".join([*head, *self.lines, "    return a, b, c, d, s, t, n"]), *self.trials(kinds)
        )
