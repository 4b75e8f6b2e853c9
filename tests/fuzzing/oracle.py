"""Runs a generated kernel's own text in Python, on numbers that follow the kernel language's rules in NumPy.

Nothing here comes from Treadle.
"""

import ast
import contextlib
import functools
import itertools
import math
import operator
import traceback
from fractions import Fraction
from types import SimpleNamespace

import numpy as np

from .kernels import VECTORS, scalar_of

DTYPES = {
    "f32": "f4",
    "f64": "f8",
    "i32": "i4",
    "i64": "i8",
    "u32": "u4",
    "u64": "u8",
    "u8": "u1",
    "bool": "?",
}
_LEAST_NORMAL = {"f": 2.0**-126, "d": 2.0**-1022}
_FILE = "<oracle>"


class Exempt(Exception):
    """A subnormal has arisen, or a NaN's bits were read. Tiers may differ from there on."""


class Failed(Exception):
    """The call fails at `line`, with one of `errors`."""

    def __init__(self, line, errors):
        self.line, self.errors = line, errors


def tree(values, merge=operator.add):
    """Folds a NumPy array, or a list, in tree order."""
    while len(values) > 1:
        even = len(values) & ~1
        if isinstance(values, list):
            values = [*map(merge, values[0:even:2], values[1:even:2]), *values[even:]]
        else:
            values = np.concatenate([merge(values[0:even:2], values[1:even:2]), values[even:]])
    return values[0]


class Number:
    """A scalar or a vector. It may be a view of an array's element, so that its parts can be stored."""

    def __init__(self, bits):
        bits = np.asarray(bits)
        if tiny := _LEAST_NORMAL.get(bits.dtype.char):
            for x in bits.ravel().tolist():
                if 0 < abs(x) < tiny:
                    raise Exempt
        vars(self)["bits"] = bits

    def __bool__(self):
        return bool(self.bits)

    def __index__(self):
        return int(self.bits)

    def __getitem__(self, index):
        return Number(self.bits[int(index)])

    def __setitem__(self, index, value):
        self.bits[int(index)] = value.bits

    def __getattr__(self, letters):
        return Number(self.bits[_positions(letters)])

    def __setattr__(self, letters, value):
        self.bits[_positions(letters)] = value.bits


def _positions(letters):
    if not set(letters) <= set("xyzw"):
        raise AttributeError(letters)
    positions = ["xyzw".index(letter) for letter in letters]
    return positions if len(positions) > 1 else positions[0]


def _bits(value):
    return value.bits if isinstance(value, Number) else value


def _promoted(values):
    """A literal takes the other operand's type, and an integer a float's. No other types are mixed."""
    typed = [value.bits.dtype for value in values if isinstance(value, Number)]
    dtype = next((each for each in typed if each.kind == "f"), typed[0])
    return [np.asarray(_bits(value), dtype) for value in values]


def _lifted(function):
    return lambda *values: Number(function(*_promoted(values)))


def _divide(a, b):
    dtype = f"f{a.itemsize}"
    return a.astype(dtype) / b.astype(dtype)


def _floor_divide(a, b):
    Number(a % b)
    return a // b


def _without_nan(bits):
    if bits.dtype.kind == "f" and np.isnan(bits).any():
        raise Exempt
    return bits


def _fma(a, b, c):
    if not all(map(np.isfinite, (a, b))):
        return a * b + c
    if not np.isfinite(c):
        return c
    exact = Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c))
    if exact == 0:
        return a * b + c
    unit = Fraction(2) ** (abs(exact.numerator).bit_length() - exact.denominator.bit_length())
    unit = max(unit / 2 ** np.finfo(a.dtype).nmant, Fraction(float(np.finfo(a.dtype).smallest_subnormal)))
    rounded = round(exact / unit) * unit
    size = math.inf if abs(rounded) >= 2**1024 else float(abs(rounded))
    return a.dtype.type(size if exact > 0 else -size)


def _each(function):
    def apply(*arrays):
        arrays = np.broadcast_arrays(*arrays)
        results = [function(*row) for row in zip(*(array.flat for array in arrays), strict=True)]
        return np.array(results, arrays[0].dtype).reshape(arrays[0].shape)

    return _lifted(apply)


def _define_operators():
    for name in ("add", "sub", "mul", "mod", "and", "or", "xor", "lshift", "rshift", "truediv", "floordiv"):
        own = {"truediv": _divide, "floordiv": _floor_divide}
        function = _lifted(own.get(name) or getattr(operator, f"__{name}__"))
        setattr(Number, f"__{name}__", function)
        setattr(Number, f"__r{name}__", lambda a, b, function=function: function(b, a))
    for name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "invert"):
        setattr(Number, f"__{name}__", _lifted(getattr(operator, name)))


_define_operators()


class Type:
    def __init__(self, name):
        self.dtype = np.dtype(DTYPES[scalar_of(name)])
        self.shape = VECTORS[name][1:] if name in VECTORS else ()

    def __call__(self, *parts):
        converted = [self._convert(x) for part in parts for x in np.asarray(_bits(part)).flat]
        return Number(np.full(self.shape, converted if self.shape else converted[0], self.dtype))

    def _convert(self, x):
        if x.dtype.kind == "f" and self.dtype.kind != "f":
            limits = np.iinfo(self.dtype)
            return 0 if np.isnan(x) else int(min(max(float(x), limits.min), limits.max))
        return x.astype(self.dtype)


class Memory:
    def __init__(self, array):
        self.array = array

    def __getitem__(self, index):
        element = self.array[int(index), ...]
        return Number(element.astype("i4") if element.dtype == "u1" else element)

    def __setitem__(self, index, value):
        self.array[int(index)] = _bits(value)


def _by_value(value):
    if isinstance(value, tuple):
        return tuple(map(_by_value, value))
    if isinstance(value, list):
        return Memory(np.array([_bits(item) for item in value]))
    return Number(value.bits.copy()) if isinstance(value, Number) else value


def _range(*bounds):
    return [Number(np.int32(index)) for index in range(*bounds)]


_NAMES = {
    **{name: Type(name) for name in (*DTYPES, *VECTORS)},
    "inf": math.inf,
    "nan": math.nan,
    "range": _range,
    "in_order": _range,
    "min": _lifted(lambda a, b: np.where((b < a) | (b != b), b, a)),
    "max": _lifted(lambda a, b: np.where((b > a) | (b != b), b, a)),
    "np": SimpleNamespace(
        copysign=_lifted(lambda a, b: np.copysign(a, _without_nan(b))),
        **{
            name: _lifted(getattr(np, name))
            for name in ("floor", "ceil", "trunc", "rint", "sqrt", "isnan", "isinf", "isfinite")
        },
    ),
    "td": SimpleNamespace(
        u8=Type("u8"),
        parallel=_range,
        grid=lambda *axes: itertools.product(*map(_range, axes)),
        local=lambda type, length: Memory(np.zeros((length, *type.shape), type.dtype)),
        bitcast=lambda x, type: Number(_without_nan(x.bits).view(type.dtype)),
        popcount=_each(lambda x: (int(x) % 256**x.itemsize).bit_count()),
        fma=_each(_fma),
    ),
    "by_value": _by_value,
}


class _ParallelLoop:
    """Gathers the iterations' failures, and their values for the float sums and products."""

    def __init__(self, names, earlier):
        self._merges = [operator.add if name.startswith("sum") else operator.mul for name in names]
        self._earlier = earlier
        self._failures = []
        self._exempt_rows = []
        self.values = []

    def identities(self):
        starts = (-0.0 if merge is operator.add else 1.0 for merge in self._merges)
        return [
            Number(np.full_like(old.bits, start)) for old, start in zip(self._earlier, starts, strict=True)
        ]

    @contextlib.contextmanager
    def iteration(self, row):
        try:
            yield
        except (IndexError, AssertionError) as error:
            self._failures.append((_line_of(error), type(error)))
        except Exempt:
            self._exempt_rows.append(int(row()))

    def finish(self):
        if self._exempt_rows:
            raise Exempt(*self._exempt_rows)
        if self._failures:
            first = min(line for line, _ in self._failures)
            raise Failed(first, tuple({error for line, error in self._failures if line == first}))
        if not self.values:
            return self._earlier
        columns = zip(self._merges, self._earlier, zip(*self.values, strict=True), strict=True)
        return [merge(old, tree(list(column), merge)) for merge, old, column in columns]


def _line_of(error):
    return [
        line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_name == "kernel"
    ][-1]


class _Rewriter(ast.NodeTransformer):
    """Keeps the line numbers."""

    _LOOP = """
loop = ParallelLoop({names!r}, [{listed}])
for _ in _:
    [{listed}] = loop.identities()
    with loop.iteration(lambda: i):
        for once in [0]:
            pass
    loop.values.append([{listed}])
[{listed}] = loop.finish()
"""

    def visit_arg(self, node):
        node.annotation = None
        return node

    def visit_Assign(self, node):
        node.value = ast.Call(ast.Name("by_value", ast.Load()), [node.value], [])
        return node

    def visit_For(self, node):
        self.generic_visit(node)
        if ast.unparse(node.target).startswith("k") or "in_order" in ast.unparse(node.iter):
            return node
        updated = [ast.unparse(each.target) for each in ast.walk(node) if isinstance(each, ast.AugAssign)]
        names = sorted({name for name in updated if name.startswith(("sum", "product"))})
        made = ast.parse(self._LOOP.format(names=names, listed=", ".join(names))).body
        made[1].target, made[1].iter = node.target, node.iter
        made[1].body[1].body[0].body = node.body
        return made


@functools.lru_cache(maxsize=1)
def _function(source):
    module = {**_NAMES, "ParallelLoop": _ParallelLoop}
    exec(compile(ast.fix_missing_locations(_Rewriter().visit(ast.parse(source))), _FILE, "exec"), module)
    return module["kernel"]


def evaluate(program, arguments):
    """Changes the arrays as the kernel would, and gives its results. Raises `Exempt` or `Failed`."""
    passed = {
        name: Memory(arguments[name]) if annotation.startswith("Array") else Number(arguments[name])
        for name, annotation in program.parameters.items()
    }
    try:
        with np.errstate(all="ignore"):
            return [np.asarray(_bits(result)) for result in _function(program.source)(**passed) or ()]
    except (IndexError, AssertionError) as error:
        raise Failed(_line_of(error), (type(error),)) from None
