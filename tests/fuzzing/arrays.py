"""Generates NumPy programs for `@td.jit`, and checks each against its undecorated self.

A statement is kept only if NumPy runs it. Floats hold small whole numbers, so every order of summing gives
the same bits.
"""

import warnings

import numpy as np

import treadle as td

from . import Discard, Fault, comparison, load
from .writer import Case

_DTYPES = (
    "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64 complex64 complex128"
)
_LARGEST = 500
_HEAD = "import numpy as np\n\nimport treadle as td\n\n\n"
_TAIL = """

def trial(run=None):
    given = arguments()
    return (run or td.jit(program))(*given), given
"""


class Arrays:
    def __init__(self, random):
        self.random, self.lines, self.covers, self.index = random, [], set(), None
        self.dtypes = [*random.sample(_DTYPES.split(), 2), random.choice(["int32", "float32", "float64"])]
        self.names, made = ["a", "b", "c"], []
        self.values = {}
        for name in self.names:
            if self.values and random.random() < 0.3:
                self.covers.add("overlapping arguments")
                text = self.any_view(random.choice(list(self.values)))
            else:
                shape = [
                    random.choice([0, 1, 2, 3, 3, 4, 5, 5, 19][random.random() < 0.8 :])
                    for _ in range(random.randint(1, 3))
                ]
                text = f"(np.arange({np.prod(shape)}) * {random.randint(1, 9)} % 7 - 1)"
                text += f".reshape({shape}).astype('{self.dtype()}')"
                text += random.choice(["", "", "", ".T", "[::-1]", ".T.copy().T"])
            self.values[name] = eval(text, {"np": np, **self.values})
            made.append(f"    {name} = {text}\n")
        self.arguments = f"def arguments():\n{''.join(made)}    return a, b, c, {random.randint(0, 4)}\n\n\n"

    def dtype(self):
        return self.random.choice(self.dtypes)

    def source(self, lines, result):
        body = "".join(f"    {line}\n" for line in [*lines, f"return {result}"])
        return f"{_HEAD}{self.arguments}def program(a, b, c, n):\n{body}{_TAIL}"

    def any_cut(self):
        ends = ["", "", "0", "1", "2", "-1", "-2", "9", "n", "-n"]
        ends += [self.index, f"{self.index} + 1"] * 2 if self.index else []
        choice = self.random.choice
        return f"{choice(ends)}:{choice(ends)}{choice(['', '', ':2', ':-1', ':-2'])}"

    def any_view(self, name):
        rank, choice = self.values[name].ndim, self.random.choice
        if not self.lines and len(self.values) < 3:
            cuts = [choice([":", "1:", ":-1", "::2", "::-1"]) for _ in range(rank)]
            return f"{name}[{', '.join(cuts)}]{choice(['', '.T'])}"
        cuts = [
            choice([":", self.any_cut(), self.any_cut(), "0", "-1", self.index or ":"]) for _ in range(rank)
        ]
        cuts[self.random.randrange(rank)] = choice([":", self.any_cut()])
        return choice([name, f"{name}.T", f"{name}[{', '.join(cuts)}]", f"{name}[{', '.join(cuts)}]"])

    def view(self, shape):
        """A view of some array that broadcasts to the shape."""
        name, choice, cuts = self.random.choice(self.names), self.random.choice, []
        name += choice(["", "", ".T"])
        own = eval(name, self.values).shape
        for extent, wanted in zip(
            own, [None] * (len(own) - len(shape)) + list(shape[-len(own) :]), strict=True
        ):
            if wanted is None or wanted > extent:
                cuts.append("0" if wanted is None else ":1")
            else:
                start = self.random.randint(0, extent - wanted)
                cuts.append(
                    choice(
                        [
                            f"{start}:{start + wanted}",
                            f"{start + wanted - 1 - extent}:{start - 1 - extent}:-1",
                        ]
                    )
                )
        return name if own == shape and self.random.random() < 0.6 else f"{name}[{', '.join(cuts)}]"

    def expression(self, shape, depth=2):
        choice = self.random.choice
        if not depth or self.random.random() < 0.2:
            return self.view(shape)
        x, y = (
            self.expression(shape, depth - 1),
            choice([self.expression(shape, depth - 1)] * 3 + ["2", "1.0", "n"]),
        )
        axis = self.random.randrange(-len(shape), 0)
        return choice(
            [
                *[f"({x} {choice(['+', '-', '*', '+', '-', '<', '==', '>=', '&', '|', '^'])} {y})"] * 6,
                f"np.where({self.view(shape)} > 1, {x}, {y})",
                f"np.{choice(['minimum', 'maximum'])}({x}, {y})",
                f"({x} != 1).astype(np.{self.dtype()})",
                f"({x} + {self.view(shape)}.{choice(['sum', 'max', 'any'])}({axis}, keepdims=True))",
                f"({x} - {self.any_view(choice(self.names))}.{choice(['sum', 'min', 'all'])}())",
                f"np.{choice(['flip', 'cumsum'])}({x}, axis={axis})",
                f"np.roll({x}, n, axis={axis})",
                f"{x}.copy()",
            ]
        )

    def statement(self, depth):
        choice, name = self.random.choice, self.random.choice(self.names)
        shape, kind = (
            self.values[name].shape,
            choice(
                ["new", "new", "store", "store", "update", "mask", "take", "rebind", "swap", "loop", "if"]
            ),
        )
        self.covers.add(f"array statement: {kind}")
        if kind in ("loop", "if") and depth < 2:
            outer, self.index = self.index, "ij"[depth] if kind == "loop" else self.index
            head = (
                f"for {self.index} in range({choice(['n', '3', f'len({name})', '2, -1, -1'])}):"
                if kind == "loop"
                else f"if {choice(['n % 2', f'{name}.any()', f'{outer or 0} == 1'])}:"
            )
            body = [
                f"    {line}" for _ in range(self.random.randint(1, 3)) for line in self.statement(depth + 1)
            ]
            self.index = outer
            return [head, *body]
        if kind == "new" and not depth:
            x, axis = self.expression(shape), self.random.randrange(len(shape))
            whole = [
                x,
                x,
                self.any_view(name),
                f"{x}.reshape(-1)",
                f"{x}[{name} > 1]",
                f"np.concatenate(({x}, {name}), {axis})",
            ]
            whole += [
                f"{x}.sum({axis})",
                f"({x} > 1).argmax({axis})",
                f"{x} @ {name}.swapaxes(-1, -2)",
                f"np.sort({x} > 2, {axis})",
            ]
            return [f"t{len(self.names)} = {choice(whole)}"]
        if kind == "rebind":
            truths = f"({self.expression(shape)} > 1).astype({name}.dtype)"
            return [f"{name} = {truths} + {choice([name, f'np.ones_like({name})'])}"]
        if kind == "swap":
            alike = [
                x
                for x in self.names
                if (self.values[x].dtype, self.values[x].ndim) == (self.values[name].dtype, len(shape))
            ]
            other = choice(alike)
            return [choice([f"{name}, {other} = {other}, {name}", f"{name} = {other}"])]
        if kind == "mask":
            mask = choice([f"{name} > 1", f"{self.expression(shape, 1)} != 2"])
            return [
                f"m = {mask}",
                f"{name}[m] {choice(['=', '+='])} {choice(['True', f'{name}[m]', f'{name}[m][::-1]'])}",
            ]
        if kind == "take":
            return [f"{name}[[0, -1, 0]] {choice(['=', '+='])} {name}[[-1, 1, 1]]"]
        target = self.any_view(name)
        scope = {**self.values, "np": np, "i": 1, "j": 1}
        own = eval(target, scope).shape
        source = choice(
            [self.expression(own), self.expression(own), f"{target}[::-1]", self.any_view(name), "True"]
        )
        if self.values[name].dtype.kind in "iu" and np.result_type(eval(source, scope)).kind == "f":
            # NumPy does not define what a float becomes in an integer type that cannot hold it.
            source = f"{source}.astype(np.int32)"
        return [f"{target}[...] {choice(['+=', '-=', '*=']) if kind == 'update' else '='} {source}"]

    def is_kept(self, lines):
        names = [
            *self.names,
            *(line.split()[0] for line in lines[:1] if line.startswith(f"t{len(self.names)} =")),
        ]
        scope = {}
        # Each statement is watched, since an overflow on the way may leave no trace at the end.
        watched = [
            x
            for line in [*self.lines, *lines]
            for x in (
                [line]
                if line.endswith(":")
                else [line, f"{line[: -len(line.lstrip())]}small({', '.join(self.names[:3])})"]
            )
        ]
        exec(self.source(watched, f"{', '.join(names)}, n"), scope)
        scope["small"] = _require_small
        *values, n = scope["trial"](scope["program"])[0]
        _require_small(*values)
        if all(isinstance(x, np.ndarray) and x.ndim for x in values):
            self.names, self.values = names, dict(zip(names, values, strict=True), n=n)
            return True
        return False

    def case(self):
        wanted = self.random.randint(2, 7)
        with warnings.catch_warnings(action="error"), np.errstate(all="raise"):
            self.is_kept([])
            self.lines.append("pass")
            for _ in range(60):
                try:
                    if wanted and self.is_kept(lines := self.statement(0)):
                        self.lines += lines
                        wanted -= 1
                except (ValueError, TypeError, IndexError, ArithmeticError, Warning):
                    self.index = None
        result = ", ".join(self.random.sample(self.names, min(len(self.names), 3)))
        return Case(self.source(self.lines, result), frozenset(self.covers))


def _require_small(*arrays):
    if any(x.dtype.kind in "fc" and x.size and np.abs(x).max() > _LARGEST for x in map(np.asarray, arrays)):
        raise OverflowError


def _difference(found, expected):
    if isinstance(expected, tuple):
        return next(filter(None, map(_difference, found, expected)), None)
    found, expected = np.asarray(found), np.asarray(expected)
    is_equal = found.dtype == expected.dtype and np.array_equal(found, expected)
    return None if is_equal else f"gave {found!r}, not {expected!r}"


def check(source, tiers):
    module, ran = load(source, {}), set()
    scope = module if isinstance(module, dict) else vars(module)
    try:
        expected = scope["trial"](scope["program"])
    except Exception:
        raise Discard("NumPy refuses it") from None
    for tier in tiers:
        try:
            with comparison.on_tier(tier):
                found = scope["trial"]()
        except Exception as error:
            if isinstance(error, td.TierError) and (tier == "webgl2" or "in order" in str(error)):
                continue
            raise comparison.unexpected(tier, error) from None
        if difference := _difference(found, expected):
            raise Fault(tier, "a wrong value", difference)
        ran.add(tier)
    return ran, set()
