"""Runs a case's own text in plain Python, with stand-ins for the names that it imports from Treadle.

Kernels are rewritten only where their rules go beyond Python's: a local has one type on all paths, a
parallel loop folds floats in tree order, and a failure ends only its own iteration. A case's kernel code is
its functions under `@td.kernel`, and those named `helper...`.
"""

import ast
import builtins
import contextlib
import copy
import itertools
import math
import operator
import typing
from collections import defaultdict
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from . import Discard, arithmetic
from .arithmetic import I32, U8, Type, Typed, Vector, is_literal, lifted, number, promoted, stored_as
from .writer import DTYPES, VECTORS

_FILE = "<oracle>"
_MOST_WHILE_TRIPS = 100_000


def tree(values, merge=operator.add):
    """Folds a NumPy array, or a list, in tree order."""
    while len(values) > 1:
        even = len(values) & ~1
        if isinstance(values, list):
            values = [*map(merge, values[0:even:2], values[1:even:2]), *values[even:]]
        else:
            values = np.concatenate([merge(values[0:even:2], values[1:even:2]), values[even:]])
    return values[0]


class Failure(NamedTuple):
    """For an index out of range, `numbers` are the index and the length."""

    line: int
    error: type
    numbers: tuple

    @classmethod
    def of(cls, error):
        steps = [step for step in _steps(error.__traceback__) if step.tb_frame.f_code.co_filename == _FILE]
        return cls(steps[-1].tb_lineno, type(error), error.args)


def _steps(step):
    return [step, *_steps(step.tb_next)] if step else []


class Failed(Exception):
    """The call must fail, with any one of `failures`."""

    def __init__(self, failures):
        self.failures = failures


class Memory:
    """An array as a kernel sees it, and also a Resident."""

    def __init__(self, array):
        self.array = array

    def _position(self, index):
        index = operator.index(index)
        if not -len(self.array) <= index < len(self.array):
            raise IndexError(index, len(self.array))
        return index

    def __getitem__(self, index):
        element = self.array[self._position(index)]
        return arithmetic.typed(element.astype(I32) if element.dtype == U8 else element)

    def __setitem__(self, index, value):
        self.array[self._position(index)] = stored_as(value, self.array.dtype)

    def fill(self, value):
        self.array[...] = stored_as(value, self.array.dtype)


class _Blank(Memory):
    """Has an element at every index, for the survey of types."""

    def __init__(self, like):
        super().__init__(np.ones((1, *like.shape[1:]), like.dtype))

    def _position(self, index):
        return 0


class _Local:
    """A local, a conditional expression or a helper's result, which has one type for all that it is given.

    That type may depend on a path that is not taken. So the kernel is first surveyed: run with every branch
    taken and every loop's body entered, which leaves a value of the right type in `example`.
    """

    def __init__(self):
        self.example = None
        self.first_site = None
        self.starts_from_literal = False

    def survey(self, site, value):
        if isinstance(value, (Memory, list)):
            return self.store(value)
        if self.first_site is None:
            self.first_site, self.starts_from_literal = site, is_literal(value)
        is_alone = self.example is None or (site == self.first_site and is_literal(self.example))
        self.example = value if is_alone else promoted(value, self.example)
        return self.store(value)

    def store(self, value):
        if isinstance(value, list):
            return Memory(np.array([item.bits for item in value]))
        if isinstance(value, Vector):
            return Vector(value.bits.copy())
        if isinstance(value, Memory) or is_literal(self.example):
            return value
        return promoted(value, self.example)

    def term(self, held, value):
        """What is added to the local or subtracted. A counter stays weak though that is an `i32`."""
        is_counter = self.starts_from_literal and not isinstance(held, Typed)
        if is_counter and type(value) is Typed and value.bits.dtype == I32:
            return arithmetic.widthless(value)
        return value


class _ParallelLoop:
    """Gathers the iterations' failures, and their values for the float sums and products."""

    def __init__(self, symbols, earlier, may_run_in_order):
        self._folds = [
            (position, operator.mul if symbol == "*" else operator.add, old, [])
            for position, (symbol, old) in enumerate(zip(symbols, earlier, strict=True))
            if arithmetic.is_float(old)
        ]
        self._identities = [_identity(merge, old) for _, merge, old, _ in self._folds]
        self._failures = {}
        self._may_run_in_order = may_run_in_order

    def begin(self, values):
        for (position, *_), identity in zip(self._folds, self._identities, strict=True):
            values[position] = identity
        return values

    def end(self, values):
        for position, _, _, column in self._folds:
            column.append(values[position])

    def fail(self, error):
        """Keeps each line's earliest failing iteration."""
        failure = Failure.of(error)
        self._failures.setdefault(failure.line, failure)

    def finish(self, values):
        if self._failures:
            first_in_order = list(self._failures.values())[:1] * self._may_run_in_order
            raise Failed([self._failures[min(self._failures)], *first_in_order])
        for position, merge, old, column in self._folds:
            values[position] = merge(old, tree(column, merge)) if column else old
        return values


def _identity(merge, like):
    start = -0.0 if merge is operator.add else 1.0
    return Vector(np.full_like(like.bits, start)) if isinstance(like, Vector) else promoted(start, like)


def _template(text, place, **parts):
    """The statements of `text`, at the line of `place`, with each name in `parts` replaced by its tree."""

    class Fill(ast.NodeTransformer):
        def visit_Name(self, node):
            return parts.get(node.id, node)

        def visit_Expr(self, node):
            return parts.get(getattr(node.value, "id", None)) or self.generic_visit(node)

    module = ast.parse(text)
    for node in ast.walk(module):
        ast.copy_location(node, place)
    return Fill().visit(module).body


class _Typing(ast.NodeTransformer):
    """Passes whatever is stored in a local through that local's `_Local`. It keeps the line numbers."""

    def __init__(self, function):
        self._function = function

    def _local(self, name):
        return f"_locals[{self._function + '.' + name!r}]"

    def _stored(self, name, value):
        return _template(f"{self._local(name)}.store(VALUE)", value, VALUE=value)[0].value

    def visit_IfExp(self, node):
        self.generic_visit(node)
        name = f"choice at {node.lineno}:{node.col_offset}:{node.end_col_offset}"
        node.body, node.orelse = self._stored(name, node.body), self._stored(name, node.orelse)
        return node

    def visit_Return(self, node):
        self.generic_visit(node)
        if self._function.startswith("helper"):
            node.value = self._stored("result", node.value)
        return node

    def visit_FunctionDef(self, node):
        self.generic_visit(node)
        if not node.decorator_list:
            for parameter in node.args.args:
                text = f"{parameter.arg} = _passed({parameter.arg}, TYPE)"
                node.body[:0] = _template(text, node, TYPE=parameter.annotation or ast.Constant(None))
        return node

    def visit_Assign(self, node):
        self.generic_visit(node)
        (target,) = node.targets
        if isinstance(target, ast.Tuple):
            node.value.elts = list(map(self._assigned, target.elts, node.value.elts))
        else:
            node.value = self._assigned(target, node.value)
        return node

    def _assigned(self, target, value):
        if isinstance(target, ast.Name):
            return self._stored(target.id, value)
        return _template("_copied(VALUE)", value, VALUE=value)[0].value

    def visit_AugAssign(self, node):
        self.generic_visit(node)
        if not isinstance(node.target, ast.Name):
            return node
        name, value = node.target.id, node.value
        if isinstance(node.op, (ast.Add, ast.Sub)):
            value = _template(f"{self._local(name)}.term({name}, VALUE)", node, VALUE=value)[0].value
        updated = ast.copy_location(ast.BinOp(ast.Name(name, ast.Load()), node.op, value), node)
        return ast.copy_location(ast.Assign([node.target], self._stored(name, updated)), node)


class _Survey(ast.NodeTransformer):
    """Turns a function that has been through `_Typing` into straight-line code that takes every path."""

    def __init__(self):
        self._sites = itertools.count()

    def visit_Call(self, node):
        self.generic_visit(node)
        if isinstance(node.func, ast.Attribute) and node.func.attr == "store":
            node.func.attr = "survey"
            node.args.insert(0, ast.Constant(next(self._sites)))
        return node

    def visit_IfExp(self, node):
        self.generic_visit(node)
        return _template("(A, B, C)[-1]", node, A=node.test, B=node.body, C=node.orelse)[0].value

    def visit_BoolOp(self, node):
        self.generic_visit(node)
        return _template("bool(ALL)", node, ALL=ast.Tuple(node.values, ast.Load()))[0].value

    def visit_Compare(self, node):
        self.generic_visit(node)
        operands = ast.Tuple([node.left, *node.comparators], ast.Load())
        return _template("bool(ALL)", node, ALL=operands)[0].value

    def visit_If(self, node):
        self.generic_visit(node)
        return [ast.Expr(node.test), *node.body, *node.orelse]

    visit_While = visit_If

    def visit_For(self, node):
        self.generic_visit(node)
        indices = [name.id for name in ast.walk(node.target) if isinstance(name, ast.Name)]
        return [ast.Expr(node.iter), *_template(" = ".join([*indices, "_index"]), node), *node.body]

    def visit_Assert(self, node):
        return ast.Expr(self.visit(node.test))

    def visit_Break(self, node):
        return ast.Pass()

    visit_Continue = visit_Break

    def visit_Return(self, node):
        return _template("_result = VALUE", node, VALUE=self.visit(node.value or ast.Constant(None)))

    def visit_FunctionDef(self, node):
        self.generic_visit(node)
        node.body = [*_template("_result = None", node), *node.body, *_template("return _result", node)]
        node.decorator_list = []
        return node


class _BoundedWhile(ast.NodeTransformer):
    """Shrinking may take away what ends a loop."""

    def visit_While(self, node):
        self.generic_visit(node)
        node.body = [*_template("_count_trip()", node), *node.body]
        return node


_PARALLEL_LOOP = """
_loop = _ParallelLoop({symbols!r}, [{names}], {may_run_in_order})
for TARGET in INDICES:
    [{names}] = _loop.begin([{names}])
    try:
        for _once in (0,):
            BODY
    except (IndexError, AssertionError) as _error:
        _loop.fail(_error)
    _loop.end([{names}])
[{names}] = _loop.finish([{names}])
"""


def _breaks(statements):
    return any(
        isinstance(each, ast.Break) or (isinstance(each, ast.If) and _breaks(each.body + each.orelse))
        for each in statements
    )


def _parallel_loops(statements):
    """Each top-level `for` with no `break` of its own, and the operator of each name that it folds into."""
    for statement in statements:
        if isinstance(statement, ast.If):
            yield from _parallel_loops(statement.body + statement.orelse)
        elif isinstance(statement, ast.For) and not _breaks(statement.body):
            symbols, assigned = {}, set()
            for node in ast.walk(statement):
                if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
                    symbols[node.target.id] = "*" if isinstance(node.op, ast.Mult) else "+"
                elif isinstance(node, ast.Assign):
                    assigned.update(ast.unparse(node.targets[0]).strip("()").split(", "))
            yield statement, {name: symbol for name, symbol in symbols.items() if name not in assigned}


class _Parallelising(ast.NodeTransformer):
    def __init__(self, loops):
        self._loops = loops

    def visit_For(self, node):
        if node not in self._loops:
            return node
        text = _PARALLEL_LOOP.format(
            symbols=list(self._loops[node].values()),
            names=", ".join(self._loops[node]),
            may_run_in_order="unproved" in ast.unparse(node.iter),
        )
        return _template(text, node, TARGET=node.target, INDICES=node.iter, BODY=node.body)


def _range(*bounds):
    return map(arithmetic.weak, range(*bounds))


def _device_loop(predicate=None, *, max_iterations, min_iterations=0, lowering="auto"):
    for iteration in range(max_iterations):
        if predicate and iteration >= min_iterations and not predicate():
            return
        yield Typed(np.int32(iteration))


class _ArrayType:
    def __class_getitem__(cls, element):
        return cls


def _passed(value, annotation):
    """An argument or a result, as its annotation converts it."""
    if isinstance(value, np.ndarray) and annotation is _ArrayType:
        return Memory(value)
    if typing.get_origin(annotation) is tuple:
        return tuple(_passed(*pair) for pair in zip(value, typing.get_args(annotation), strict=True))
    if isinstance(annotation, Type):
        return annotation(value)
    if annotation in (arithmetic.to_int, arithmetic.to_float, bool):
        return number(annotation(value))
    return value


class _Callable:
    """A kernel or a program. `survey` is given the arguments of its first call."""

    def __init__(self, function, survey=None):
        self._function, self._survey = function, survey
        self.py_func = self

    def __call__(self, *positional, **named):
        code, annotations = self._function.__code__, self._function.__annotations__
        named.update(zip(code.co_varnames[: len(positional)], positional, strict=True))
        arguments = {name: _passed(value, annotations.get(name)) for name, value in named.items()}
        if self._survey:
            self._survey(self._function.__name__, arguments)
            self._survey = None
        return _passed(self._function(**arguments), annotations.get("return"))


class _Overlay:
    """A module with some of its names replaced."""

    def __init__(self, module, **names):
        vars(self).update(names, _module=module)

    def __getattr__(self, name):
        return getattr(self._module, name)


def _zeros(shape, type):
    return Memory(np.zeros((operator.index(shape), *type.shape), type.dtype))


_MATH = _Overlay(
    math,
    sqrt=lambda x: math.sqrt(x) if is_literal(x) else arithmetic.sqrt(x),
    **{name: arithmetic.rounding(getattr(np, name)) for name in ("floor", "ceil", "trunc")},
)
_NUMPY = _Overlay(
    np,
    sqrt=arithmetic.sqrt,
    copysign=arithmetic.copysign,
    minimum=arithmetic.minimum,
    maximum=arithmetic.maximum,
    **{name: lifted(getattr(np, name)) for name in ("floor", "ceil", "trunc", "rint")},
    **{name: lifted(getattr(np, name), compares=True) for name in ("isnan", "isinf", "isfinite")},
)
_TREADLE = {
    **{name: Type(dtype) for name, dtype in DTYPES.items()},
    **{name: Type(DTYPES[scalar], length) for name, (scalar, length) in VECTORS.items()},
    "Array": _ArrayType,
    "parallel": _range,
    "grid": lambda *axes: itertools.product(*map(_range, axes)),
    "local": lambda type, length: _zeros(length, type),
    "bitcast": arithmetic.bitcast,
    "popcount": arithmetic.popcount,
    "fma": arithmetic.fma,
    "program": _Callable,
    "loop": _device_loop,
    "using": lambda **settings: contextlib.nullcontext(),
    "fuse": lambda: contextlib.nullcontext(SimpleNamespace(scratch=_zeros)),
    "resident": lambda array: Memory(array.copy()),
    "scalar": number,
    "copy": lambda memory: Memory(memory.array.copy()),
    "zeros_like": lambda memory: Memory(np.zeros_like(memory.array)),
}
_BUILTINS = {
    **vars(builtins),
    "range": _range,
    "len": lambda memory: arithmetic.weak(len(memory.array)),
    "min": arithmetic.minimum,
    "max": arithmetic.maximum,
    "int": arithmetic.to_int,
    "float": arithmetic.to_float,
    "round": arithmetic.rounding(np.rint),
}


def _is_kernel_code(node):
    return isinstance(node, ast.FunctionDef) and (
        node.name.startswith("helper") or "td.kernel" in map(ast.unparse, node.decorator_list)
    )


def _compiled(statements):
    return compile(ast.fix_missing_locations(ast.Module(statements, [])), _FILE, "exec")


def _load(source):
    statements, surveys = ast.parse(source).body, []
    for function in filter(_is_kernel_code, statements):
        loops = dict(_parallel_loops(function.body)) if function.decorator_list else {}
        _Typing(function.name).visit(function)
        surveys.append(_Survey().visit(copy.deepcopy(function)))
        _Parallelising(loops).visit(_BoundedWhile().visit(function))
    trips = itertools.count()

    def count_trip():
        if next(trips) > _MOST_WHILE_TRIPS:
            raise Discard("a loop that does not end")

    def survey(name, arguments):
        scope = dict(module)
        exec(_compiled(surveys), scope)
        blanks = {key: _Blank(x.array) if isinstance(x, Memory) else x for key, x in arguments.items()}
        # A type that a later line stores reaches the earlier lines in the next pass.
        for _ in range(3):
            scope[name](**blanks)

    treadle = SimpleNamespace(**_TREADLE, kernel=lambda function: _Callable(function, survey))
    stand_ins = {"treadle": treadle, "math": _MATH, "numpy": _NUMPY}
    module = {
        "__name__": "oracle",
        "__builtins__": _BUILTINS
        | {"__import__": lambda name, *rest: stand_ins.get(name) or builtins.__import__(name, *rest)},
        "_locals": defaultdict(_Local),
        "_ParallelLoop": _ParallelLoop,
        "_passed": _passed,
        "_copied": lambda value: Vector(value.bits.copy()) if isinstance(value, Vector) else value,
        "_count_trip": count_trip,
        "_index": arithmetic.weak(1),
    }
    exec(_compiled(statements), module)
    return module


def trials(module):
    return {name: trial for name, trial in module.items() if name.startswith("trial")}


def flattened(value, to_array, path="result"):
    """The arrays and numbers inside tuples and dicts, by where they are."""
    if isinstance(value, (tuple, dict)):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {
            place: leaf
            for key, item in items
            for place, leaf in flattened(item, to_array, f"{path}[{key!r}]").items()
        }
    return {} if value is None else {path: to_array(value)}


def _to_array(value):
    if isinstance(value, Memory):
        return value.array
    return value if isinstance(value, np.ndarray) else np.asarray(number(value).bits)


def outcomes(source):
    """For each trial by name, the arrays that it gives by their places, or a `Failed`."""
    found = {}
    with np.errstate(all="ignore"):
        for name, trial in trials(_load(source)).items():
            try:
                found[name] = flattened(trial(), _to_array)
            except Failed as failed:
                found[name] = failed
            except (IndexError, AssertionError) as error:
                found[name] = Failed([Failure.of(error)])
    return found
