"""Finds a function's syntax tree, and the spans and names in it."""

from __future__ import annotations

import ast
import linecache
import os
import sys
import time
import warnings
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from treadle.errors import CompileError, Span

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_STARTED = time.time()
DELEGATED = ".item"
"""The local through which `yield from` passes each item. No name of the author's starts with a dot."""
_TIMED_CELL = "<timed exec>"
_SENT = "<dynamic-code>"
"""What cloudpickle puts in the place of a file's name, as when Dask sends a task."""
_ADOPTED = "__treadle_texts__"
_REMEMBERED: WeakKeyDictionary[FunctionType, list[str]] = WeakKeyDictionary()
REWRITTEN: WeakSet[CodeType] = WeakSet()
"""The code of the functions inside programs, which was rewritten and no longer matches its text."""
_FOUND: WeakKeyDictionary[FunctionType, tuple[CodeType, Definition]] = WeakKeyDictionary()


class Writes(NamedTuple):
    """The names that some code assigns, and those that it stores through, as `v` in `v.x = 0`."""

    assigned: Counter[str]
    """How many assignments each name has. It is ordered, so that one source always gives the same IR."""
    mutated: Counter[str]
    augmented: Counter[str]
    """How many of its assignments are augmented ones, which do not rebind a name that holds an array."""


def own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yields every node under these that is not inside a nested function or a generator expression."""
    stack = list(nodes)
    while stack:
        node = stack.pop()
        yield node
        if not isinstance(node, FunctionNode | ast.GeneratorExp):
            stack += ast.iter_child_nodes(node)


def root_of(node: ast.AST | None) -> tuple[ast.AST | None, int]:
    """What a chain of attributes and subscripts starts from, and its length: `a` and 2 for `a[i].x`."""
    steps = 0
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node, steps = node.value, steps + 1
    return node, steps


def nested_in(code: CodeType) -> list[CodeType]:
    """The code of the functions, lambdas, comprehensions and classes inside some code, at any depth."""
    inner = [each for each in code.co_consts if isinstance(each, CodeType)]
    return [*inner, *(deeper for each in inner for deeper in nested_in(each))]


def cells_of(function: Any) -> dict[str, CellType]:
    """The cells of a function's closure, by the names of their variables."""
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def writes(nodes: Iterable[ast.AST]) -> Writes:
    found = Writes(Counter(), Counter(), Counter())
    for node in own_nodes(nodes):
        if isinstance(node, ast.FunctionDef):
            found.assigned[node.name] += 1
        elif isinstance(node, ast.alias):
            found.assigned[node.asname or node.name] += 1
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            found.augmented[node.target.id] += 1
        elif isinstance(node, ast.YieldFrom):
            found.assigned[DELEGATED] += 1
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            root, _ = root_of(node)
            if isinstance(root, ast.Name):
                (found.assigned if root is node else found.mutated)[root.id] += 1
    return found


class Definition:
    """The syntax tree of a `def` or a `lambda`, with the file that it is in."""

    def __init__(self, node: FunctionNode, file: str, lines: list[str]) -> None:
        self.node = node
        self.file = file
        self.lines = lines
        self.name = "<lambda>" if isinstance(node, ast.Lambda) else node.name
        self._inner: dict[FunctionNode, Definition] = {}

    def inner(self, node: FunctionNode) -> Definition:
        """A function that is defined inside this one."""
        return self._inner.setdefault(node, Definition(node, self.file, self.lines))

    @cached_property
    def body(self) -> list[ast.stmt]:
        if isinstance(self.node, ast.Lambda):
            return [ast.copy_location(ast.Return(self.node.body), self.node.body)]
        return self.node.body

    @cached_property
    def extent(self) -> int:
        """The number of the first line of code after it. Only the text up to there can change its meaning."""
        later = range((self.node.end_lineno or 0) + 1, len(self.lines) + 1)
        return next((at for at in later if self.lines[at - 1].strip()[:1] not in ("", "#")), later.stop)

    @cached_property
    def writes(self) -> Writes:
        return writes(self.body)

    @cached_property
    def yields(self) -> bool:
        return any(isinstance(node, (ast.Yield, ast.YieldFrom)) for node in own_nodes(self.body))

    @cached_property
    def parameters(self) -> dict[str, ast.arg]:
        listed = self.node.args
        every = (*listed.posonlyargs, *listed.args, listed.vararg, *listed.kwonlyargs, listed.kwarg)
        return {parameter.arg: parameter for parameter in every if parameter}

    @cached_property
    def only_stored(self) -> set[str]:
        """The parameters that are never read, so that a store to a copy of one would be lost."""
        nodes = [node for statement in self.body for node in ast.walk(statement)]
        calls_or_results = (node.value for node in nodes if isinstance(node, (ast.Expr, ast.Return)))
        if len(self.writes.mutated) == 1 and all(
            isinstance(x, ast.Constant | None) for x in calls_or_results
        ):
            return self.parameters.keys() & self.writes.mutated
        harmless: set[ast.AST | None] = set()
        for node in nodes:
            if isinstance(getattr(node, "ctx", None), ast.Store):
                harmless.add(root_of(node)[0])
            elif isinstance(node, ast.Call) and getattr(node.func, "id", None) == "len":
                harmless.update(node.args)
        used = {node.id for node in nodes if isinstance(node, ast.Name) and node not in harmless}
        return self.parameters.keys() - used

    def span(self, node: Any, caller: Span | None = None) -> Span:
        """The span of a node's first line, or of a loop's header."""
        source = self.lines[node.lineno - 1].rstrip("\r\n")
        last = node.iter if isinstance(node, ast.For) else node.test if isinstance(node, ast.While) else node
        encoded = source.encode(errors="replace")
        end = last.end_col_offset if last.end_lineno == node.lineno else len(encoded)
        column, end_column = (len(encoded[:at].decode(errors="ignore")) for at in (node.col_offset, end))
        return Span(self.file, node.lineno, column, end_column, source, caller)


def remember_text(function: FunctionType) -> None:
    """Keeps the file as it is now, since it may be edited before the first call."""
    file = function.__code__.co_filename
    if _ADOPTED not in function.__globals__:
        linecache.checkcache(file)
        _REMEMBERED[function] = linecache.getlines(file, function.__globals__)


def adopt_text(function: FunctionType, lines: list[str]) -> None:
    """Sets the source of a function from another process. Those that it defines find it in their globals."""
    _REMEMBERED[function] = lines
    function.__globals__.setdefault(_ADOPTED, {})[function.__code__.co_filename] = lines


def _file_of(function: FunctionType) -> str:
    file = function.__code__.co_filename
    return str(function.__globals__.get("__file__") or file) if file == _SENT else file


def definition(function: FunctionType, span: Span | None = None) -> Definition:
    """Finds a function's syntax tree, and makes sure that it is the text that Python compiled."""
    code = function.__code__
    cached = _FOUND.get(function)
    if cached and cached[0] is code:
        return cached[1]
    file = _file_of(function)
    any_text = False
    for lines in _texts(function):
        any_text = any_text or bool(lines)
        text = "".join(lines)
        try:
            node = _locate(_parse(text), code)
        except RecursionError:
            raise CompileError(
                f"{file} has an expression or a chain of `elif`s that is too long for Python's `ast` module",
                span,
                "Split it into statements of at most 2,000 terms.",
            ) from None
        # From the text, since Python compiles a tree only to a third of the depth.
        if node and (_is_trusted(function) or _compiles_to(text, code)):
            _FOUND[function] = code, Definition(node, file, lines)
            return _FOUND[function][1]
    if any_text and os.path.exists(file):
        raise CompileError(
            f"{file} has changed since `{code.co_name}` was defined, so its source is lost",
            span,
            "Reload the module, or start Python again.",
        )
    if code.co_filename == _SENT:
        raise CompileError(
            f"`{code.co_name}` was sent from another process without its source",
            span,
            "Use it in a @td.kernel or @td.program that the sender defines, since those pickle with theirs.",
        )
    raise CompileError(
        f"Python has kept no source for `{code.co_name}`, which was defined in {file}",
        span,
        "Define it in a file, a notebook or IPython, not through exec(), a pipe or the plain prompt.",
    )


def excerpt(function: FunctionType, extent: int) -> tuple[str, str]:
    """The file's name and the function's lines, as `definition` would first try them. Nothing is parsed."""
    code, found = _FOUND.get(function, (None, None))
    lines = found.lines if found and code is function.__code__ else next(filter(None, _texts(function)), [])
    return _file_of(function), "".join(lines[function.__code__.co_firstlineno - 1 : extent])


def _texts(function: FunctionType) -> Iterator[list[str]]:
    """Yields the texts that may hold the function's source, the likeliest first."""
    file = function.__code__.co_filename
    if function in _REMEMBERED:
        yield _REMEMBERED[function]
    yield function.__globals__.get(_ADOPTED, {}).get(file, [])
    file = _file_of(function)
    yield linecache.getlines(file, function.__globals__)
    linecache.checkcache(file)
    yield linecache.getlines(file, function.__globals__)
    # From Python 3.13, what was typed at the prompt is kept by code object.
    yield getattr(linecache, "_getlines_from_code", lambda code: [])(function.__code__)
    if file == "<string>" and sys.argv[:1] == ["-c"] and len(sys.orig_argv) > len(sys.argv):
        yield [f"{line}\n" for line in sys.orig_argv[-len(sys.argv)].split("\n")]
    if file == _TIMED_CELL:
        yield from _timed_cells()
    if file == "<stdin>" and os.path.isfile("/dev/stdin"):
        text = os.pread(0, os.fstat(0).st_size, 0).decode(errors="replace")
        yield [f"{line}\n" for line in text.split("\n")]


def _timed_cells() -> Iterator[list[str]]:
    """IPython keeps the text of a `%%time` cell only in its history."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    for cell in reversed(shell.history_manager.input_hist_raw if shell else ()):
        magic, _, body = cell.lstrip().partition("\n")
        if shell and magic.startswith("%%time"):
            yield shell.transform_cell(body).splitlines(keepends=True)


@lru_cache(maxsize=32)
def _parse(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def _is_trusted(function: FunctionType) -> bool:
    """Whether the text may be taken as the function's without compiling it again to compare."""
    file = function.__code__.co_filename
    if function.__code__ in REWRITTEN or file in function.__globals__.get(_ADOPTED, ()):
        return True
    if file in ("<string>", "<stdin>", _TIMED_CELL, _SENT):
        return False
    # pytest rewrites assertions, so its modules never compile to the same code.
    rewritten = "@pytest_ar" in function.__globals__
    return rewritten or not os.path.isfile(file) or os.path.getmtime(file) < _STARTED


def _compiles_to(module: str | ast.Module, code: CodeType) -> bool:
    return _essence(code) in map(_essence, _code_by_line(module).get(code.co_firstlineno, ()))


@lru_cache(maxsize=4)
def _code_by_line(module: str | ast.Module) -> dict[int, list[CodeType]]:
    found: dict[int, list[CodeType]] = {}
    with warnings.catch_warnings(action="ignore"), suppress(SyntaxError):
        compiled = compile(module, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        for each in (compiled, *nested_in(compiled)):
            found.setdefault(each.co_firstlineno, []).append(each)
    return found


def _essence(code: CodeType) -> object:
    constants = [_essence(held) if isinstance(held, CodeType) else repr(held) for held in code.co_consts]
    return code.co_code, code.co_names, code.co_varnames, constants


def _locate(tree: ast.Module, code: CodeType) -> FunctionNode | None:
    """Finds the node that some code was compiled from. Lambdas on one line differ by their columns."""
    line = code.co_firstlineno
    lambdas: list[ast.Lambda] = []
    start, stop = (
        bisect_left(tree.body, at, key=lambda node: node.end_lineno or 0) for at in (line, line + 1)
    )
    stack: list[Any] = tree.body[start : stop + 1]
    while stack:
        node = stack.pop()
        decorators = getattr(node, "decorator_list", None)
        first = decorators[0].lineno if decorators else getattr(node, "lineno", line)
        if not first <= line <= getattr(node, "end_lineno", line):
            continue
        if isinstance(node, ast.Lambda):
            if first == line and code.co_name == "<lambda>":
                lambdas.append(node)
        elif isinstance(node, FunctionNode) and first == line and vars(node)["name"] == code.co_name:
            return node
        stack += ast.iter_child_nodes(node)
    if len(lambdas) < 2:
        return lambdas[0] if lambdas else None
    places = [
        ((first, column), (last, end))
        for first, last, column, end in code.co_positions()
        if first and last and column is not None and end
    ]

    def fit(candidate: ast.Lambda) -> tuple[int, tuple[int, int]]:
        body = candidate.body
        start, stop = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
        return sum(start <= begin and end <= stop for begin, end in places), start

    best = max(lambdas, key=fit)
    if fit(best)[0]:
        return best
    # From Python 3.12 a lambda that gives a constant has no instruction in its body.
    return next((each for each in lambdas if _compiles_to(_module_of(each), code)), None)


def _module_of(expression: ast.expr) -> ast.Module:
    return ast.Module([ast.copy_location(ast.Expr(expression), expression)], [])
