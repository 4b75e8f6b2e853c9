"""Rewrites a program's syntax tree so that its control flow calls `hooks.py`, where it can be recorded."""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterable
from dataclasses import dataclass
from types import CellType, FunctionType
from typing import Any

from treadle.errors import CompileError, Span
from treadle.frontend import nesting, source

CONTROL, SITES, FRAME = "_treadle_control", "_treadle_sites", "_treadle_frame"
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_CASTS = {f"{kind}{bits}" for kind in ("f", "i", "u", "float", "int", "uint") for bits in (32, 64)}
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass(eq=False)
class ControlSite:
    """A loop, branch, jump or condition in the program's source."""

    number: int
    """Its position among the sites, which is higher than that of any construct around it."""
    span: Span
    text: str
    assigned: tuple[str, ...] = ()
    """The names that a loop or branch binds."""
    targets: frozenset[str] = frozenset()
    """Those of the names whose earlier values do not matter: loop indices and nested functions."""
    has_else: bool = False
    index: str | None = None
    """The name that a `for` binds, if nothing else in it does."""
    leaves: bool = False
    """Whether it holds a `return` or a `raise`."""


def _own(nodes: Iterable[ast.AST]) -> list[ast.AST]:
    """Every node that is in the same scope, in the order of the text."""
    found: list[ast.AST] = []
    for node in nodes:
        found.append(node)
        if isinstance(node, _COMPREHENSIONS):
            found += (each.target for each in ast.walk(node) if isinstance(each, ast.NamedExpr))
        elif not isinstance(node, _SCOPES):
            found += _own(ast.iter_child_nodes(node))
    return found


def _bound(nodes: Iterable[ast.AST]) -> list[str]:
    names = [
        node.id if isinstance(node, ast.Name) else getattr(node, "name", None)
        for node in _own(nodes)
        if (isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load))
        or isinstance(node, (*_SCOPES, ast.MatchAs, ast.MatchStar))
    ]
    return list(dict.fromkeys(filter(None, names)))


def rewritten(function: FunctionType, control: object) -> FunctionType:
    """Compiles the rewritten program, as a function with the same globals and closure."""
    definition, code = source.definition(function), function.__code__
    nesting.require_room(nesting.depth_of_syntax(definition.node), definition.span(definition.node))
    node = copy.deepcopy(definition.node)
    if not isinstance(node, ast.FunctionDef) or _is_generator(node):
        raise CompileError(
            "a program must be a plain function",
            definition.span(node),
            "Write it with `def`, and without `yield`.",
        )
    rewriter = _ControlRewriter(definition)
    node.decorator_list, node.name = [], "_treadle_program"
    cells = source.cells_of(function) | {CONTROL: CellType(control), SITES: CellType(rewriter.sites)}
    module = ast.parse(f"def outer({', '.join(cells)}): pass")
    vars(module.body[0])["body"] = [rewriter.visit(node)]
    try:
        compiled = compile(ast.fix_missing_locations(module), code.co_filename, "exec", dont_inherit=False)
    except SyntaxError as error:
        message = f"the program cannot be recorded: {error.msg}"
        raise CompileError(
            message, definition.span(definition.node), "Move some of it into another program."
        ) from None
    made = next(each for each in source.nested_in(compiled) if each.co_name == node.name)
    source.REWRITTEN.update(source.nested_in(made))
    made = made.replace(co_name=code.co_name, co_qualname=code.co_qualname)
    return FunctionType(
        made, function.__globals__, None, None, tuple(cells[name] for name in made.co_freevars)
    )


def _is_generator(function: ast.FunctionDef) -> bool:
    return any(isinstance(node, (ast.Yield, ast.YieldFrom)) for node in _own(function.body))


class _Filler(ast.NodeTransformer):
    def __init__(self, parts: dict[str, Any]) -> None:
        self._parts = parts

    def visit_Name(self, node: ast.Name) -> Any:
        return self._parts.get(node.id, node)

    def visit_Expr(self, node: ast.Expr) -> Any:
        held = self._parts.get(getattr(node.value, "id", ""))
        return (held or ast.Pass()) if isinstance(held, list) else self.generic_visit(node)


def _filled(template: str, at: ast.AST, **parts: Any) -> Any:
    """Parses a template, replaces its capitalised names by the parts, and places it at a node's position."""
    statements = ast.parse(template).body
    for node in (each for statement in statements for each in ast.walk(statement)):
        ast.copy_location(node, at)
    return _Filler(parts).visit(ast.Module(statements, [])).body


def _expression(template: str, at: ast.AST, **parts: Any) -> Any:
    return _filled(template, at, **parts)[0].value


class _ControlRewriter(ast.NodeTransformer):
    def __init__(self, definition: source.Definition) -> None:
        self._definition = definition
        self.sites: list[ControlSite] = []
        self._loops: list[str] = []
        self._outside: set[str] = set()

    def _site(self, node: ast.AST, shown: ast.AST | None = None, body: Iterable[ast.AST] = ()) -> str:
        own = _own(body)
        indices = _bound(each.target for each in own if isinstance(each, ast.For))
        targets = frozenset([*indices, *(each.name for each in own if isinstance(each, ast.FunctionDef))])
        assigned = tuple(name for name in _bound(body) if name not in self._outside)
        has_else = isinstance(node, ast.For) and bool(node.orelse)
        span = self._definition.span(shown if shown and isinstance(node, ast.If) else node)
        site = ControlSite(
            len(self.sites), span, ast.unparse(shown) if shown else "", assigned, targets, has_else
        )
        if isinstance(node, ast.For) and isinstance(node.target, ast.Name):
            site.index = None if node.target.id in ("_", *_bound(node.body)) else node.target.id
        site.leaves = any(isinstance(each, (ast.Return, ast.Raise)) for each in own)
        self.sites.append(site)
        return f"{SITES}[{len(self.sites) - 1}]"

    def _block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        visited = (self.visit(statement) for statement in statements)
        return [each for made in visited for each in (made if isinstance(made, list) else [made])]

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        if node.decorator_list or _is_generator(node):
            return node
        outer = self._loops, self._outside
        declared = (each for each in _own(node.body) if isinstance(each, (ast.Global, ast.Nonlocal)))
        self._loops, self._outside = [], {name for each in declared for name in each.names}
        parameters = [each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)]
        names = "".join(
            f"{name}, " for name in (*parameters, *_bound(node.body)) if name not in self._outside
        )
        # Naming the locals in a lambda makes them cells, which a loop or branch can then read and rebind.
        node.body = _filled(f"{FRAME} = {CONTROL}.ProgramFrame(lambda: ({names}))", node) + self._block(
            node.body
        )
        self._loops, self._outside = outer
        return node

    def visit_ClassDef(self, node: ast.AST) -> Any:
        return node

    visit_AsyncFunctionDef = visit_ClassDef

    def visit_If(self, node: ast.If) -> Any:
        site = self._site(node, node.test, node.body + node.orelse)
        name = f"_treadle_branch{len(self.sites)}"
        template = f"""
{name} = {FRAME}.branch(TEST, {site})
with {name}:
    if {name}.takes(True):
        THEN
with {name}:
    if {name}.takes(False):
        OTHERWISE
"""
        parts = {"THEN": self._block(node.body), "OTHERWISE": self._block(node.orelse)}
        return _filled(template, node.test, TEST=self.visit(node.test), **parts)

    def _loop_body(self, site: str, body: list[ast.stmt]) -> list[ast.stmt]:
        self._loops.append(site)
        made = self._block(body)
        self._loops.pop()
        return made

    def visit_For(self, node: ast.For) -> Any:
        call = node.iter if isinstance(node.iter, ast.Call) else ast.Call(node.iter, [], [])
        given = [*call.args[:1], *(each.value for each in call.keywords if each.arg == "predicate")]
        predicate = given[0].body if given and isinstance(given[0], ast.Lambda) else next(iter(given), None)
        site = self._site(node, predicate, [node])
        name, iterable = f"_treadle_loop{len(self.sites)}", self.visit(node.iter)
        node.iter = _expression(name, node.iter)
        node.body, node.orelse = self._loop_body(site, node.body), self._block(node.orelse)
        return _filled(
            f"with {FRAME}.iterate(OVER, {site}) as {name}:\n LOOP", node.iter, OVER=iterable, LOOP=[node]
        )

    def visit_While(self, node: ast.While) -> Any:
        site = self._site(node)
        node.test = _expression(f"{CONTROL}.repeats(TEST, {site})", node.test, TEST=self.visit(node.test))
        node.body, node.orelse = self._loop_body(site, node.body), self._block(node.orelse)
        return node

    def visit_Break(self, node: ast.AST) -> Any:
        kind = type(node).__name__.lower()
        call = f"{FRAME}.jump({kind!r}, {self._site(node)}, {self._loops[-1]})"
        # Outside every loop the template would not compile, but it parses.
        return _filled(f"if {call}:\n {kind}\ncontinue", node)

    visit_Continue = visit_Break

    def visit_Return(self, node: ast.AST) -> Any:
        kind = type(node).__name__.lower()
        return [*_filled(f"{FRAME}.leave({kind!r}, {self._site(node)})", node), self.generic_visit(node)]

    visit_Raise = visit_Return

    def visit_Assert(self, node: ast.Assert) -> Any:
        """For a device to test, the message is taken apart into values, conversions and formats."""
        message = copy.deepcopy(node.msg) or ast.Constant("assertion failed")
        pieces = [
            [self.visit(part.value), ast.Constant(part.conversion), part.format_spec or ast.Constant("")]
            if isinstance(part, ast.FormattedValue)
            else [self.visit(part), ast.Constant(-1), ast.Constant("")]
            for part in (message.values if isinstance(message, ast.JoinedStr) else [message])
        ]
        listed = ast.Tuple([ast.Tuple(piece, ast.Load()) for piece in pieces], ast.Load())
        call = f"{CONTROL}.asserted(TEST, {self._site(node)}, lambda: PIECES)"
        node.test = _expression(call, node.test, TEST=self.visit(node.test), PIECES=listed)
        return node

    def _can_wait(self, node: ast.AST) -> bool:
        """Whether an expression means the same inside a lambda."""
        return not any(isinstance(each, ast.NamedExpr) for each in ast.walk(node))

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        if not self._can_wait(node):
            return self.generic_visit(node)
        site = self._site(node, node)
        *rest, made = map(self.visit, node.values)
        for left in reversed(rest):
            template = f"{CONTROL}.short_circuit({isinstance(node.op, ast.Or)}, LEFT, lambda: RIGHT, {site})"
            made = _expression(template, node, LEFT=left, RIGHT=made)
        return made

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if not isinstance(node.op, ast.Not):
            return self.generic_visit(node)
        return _expression(f"{CONTROL}.negate(VALUE)", node, VALUE=self.visit(node.operand))

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        if not self._can_wait(node):
            return self.generic_visit(node)
        template = f"{CONTROL}.choose(TEST, lambda: THEN, lambda: OTHERWISE, {self._site(node, node.test)})"
        parts = map(self.visit, (node.test, node.body, node.orelse))
        return _expression(template, node, **dict(zip(("TEST", "THEN", "OTHERWISE"), parts, strict=True)))

    def visit_Compare(self, node: ast.Compare) -> Any:
        test = node.ops[0]
        if len(node.ops) == 1 and isinstance(test, (ast.In, ast.NotIn, ast.Is, ast.IsNot)):
            is_search = isinstance(test, (ast.In, ast.NotIn))
            call = "contains(A, B)" if is_search else f"identical(A, B, {self._site(node)})"
            sides = {"A": self.visit(node.left), "B": self.visit(node.comparators[0])}
            found = _expression(f"{CONTROL}.{call}", node, **sides)
            is_negated = isinstance(test, (ast.NotIn, ast.IsNot))
            return _expression(f"{CONTROL}.negate(A)", node, A=found) if is_negated else found
        if len(node.ops) == 1 or not self._can_wait(node):
            return self.generic_visit(node)
        site = self._site(node, node)
        left, middle = (_expression(f"_treadle_{side}{len(self.sites)}", node) for side in ("left", "middle"))
        first = ast.copy_location(ast.Compare(left, node.ops[:1], [middle]), node)
        rest = ast.copy_location(ast.Compare(middle, node.ops[1:], node.comparators[1:]), node)
        both = f"{CONTROL}.short_circuit(False, FIRST, lambda: REST, {site})"
        operands = {"A": self.visit(node.left), "B": self.visit(node.comparators[0])}
        template = f"(lambda {left.id}, {middle.id}: {both})(A, B)"
        return _expression(template, node, FIRST=first, REST=self.visit(rest), **operands)

    def visit_Call(self, node: ast.Call) -> Any:
        self.generic_visit(node)
        if getattr(node.func, "id", "") in ("min", "max"):
            node.func, node.args = _expression(f"{CONTROL}.extreme", node.func), [node.func, *node.args]
        elif getattr(node.func, "id", getattr(node.func, "attr", "")) in _CASTS:
            node.func, node.args = _expression(f"{CONTROL}.cast", node.func), [node.func, *node.args]
        return node
