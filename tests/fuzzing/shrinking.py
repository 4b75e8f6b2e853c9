"""Shrinks a case as a syntax tree, by small edits that are kept for as long as it shows the same fault.

An edit need not leave a valid program: the oracle or the compiler then gives another symptom, and the edit
is dropped.
"""

import ast
import functools
import time

from .writer import SCAFFOLDING


def _nodes(tree):
    """All but those of the small functions that cases share, which would only become harder to read."""
    yield tree
    for statement in tree.body:
        if getattr(statement, "name", None) not in SCAFFOLDING:
            yield from ast.walk(statement)


def _blocks(tree):
    for node in _nodes(tree):
        for field in ("body", "orelse"):
            if isinstance(block := getattr(node, field, None), list) and block:
                yield block


def _replace(block, start, stop, statements):
    block[start:stop] = statements
    if not block:
        block.append(ast.Pass())


def _definitions(tree):
    """Later ones go first, since those are the trials, which make every other attempt slower."""
    for position in reversed(range(len(tree.body))):
        yield functools.partial(_replace, tree.body, position, position + 1, [])


def _sizes(tree):
    for node in _nodes(tree):
        if isinstance(node, ast.Assign) and type(size := getattr(node.value, "value", None)) is int:
            for smaller in sorted({1, 2, 9, size // 2, size - 1} if size > 1 else ()):
                if 0 < smaller < size and (smaller < size - 1 or size < 10):
                    yield functools.partial(setattr, node.value, "value", smaller)


def _statements(tree):
    for block in _blocks(tree):
        for position, statement in reversed(list(enumerate(block))):
            for inner in ([], getattr(statement, "body", None), getattr(statement, "orelse", None)):
                if inner == [] or (inner and not isinstance(statement, (ast.FunctionDef, ast.ClassDef))):
                    yield functools.partial(_replace, block, position, position + 1, inner)


def _parameters(tree):
    """Removes a parameter that nothing reads, along with the keyword arguments for it."""

    def remove(name):
        for node in _nodes(tree):
            if isinstance(node, ast.arguments):
                node.args = [each for each in node.args if each.arg != name]
            elif isinstance(node, ast.Call):
                node.keywords = [each for each in node.keywords if each.arg != name]

    for function in tree.body:
        if isinstance(function, ast.FunctionDef):
            read = {node.id for node in ast.walk(function) if isinstance(node, ast.Name)}
            yield from (functools.partial(remove, x.arg) for x in function.args.args if x.arg not in read)


def _operands(node):
    """The expressions inside one that could stand in its place."""
    if isinstance(node, ast.Call):
        return node.args
    if isinstance(node, (ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Attribute)):
        return [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
    return []


def _expressions(tree):
    for parent in _nodes(tree):
        if isinstance(parent, ast.List):
            continue
        for field, held in ast.iter_fields(parent):
            for position, node in enumerate(held if isinstance(held, list) else [held]):
                operands = _operands(node)
                for smaller in [*operands, *(inner for each in operands for inner in _operands(each))]:
                    if isinstance(held, list):
                        yield functools.partial(held.__setitem__, position, smaller)
                    else:
                        yield functools.partial(setattr, parent, field, smaller)


def _lists(tree):
    for node in _nodes(tree):
        if isinstance(node, ast.List) and (length := len(node.elts)) > 1:
            for kept in (node.elts[:1], node.elts[: length // 2], node.elts[length // 2 :], node.elts[:-1]):
                yield functools.partial(setattr, node, "elts", kept)


_PASSES = (_definitions, _sizes, _statements, _parameters, _expressions, _parameters, _lists)


def shrink(source, still_fails, seconds):
    """The smallest text found in the time given for which `still_fails` holds."""
    deadline = time.monotonic() + seconds
    tried = {source}
    before = None
    while source != before:
        before = source
        for edits_of in _PASSES:
            position = 0
            while time.monotonic() < deadline:
                tree = ast.parse(source)
                edits = list(edits_of(tree))
                if position >= len(edits):
                    break
                edits[position]()
                candidate = ast.unparse(tree) + "\n"
                if candidate not in tried and still_fails(candidate):
                    source = candidate
                else:
                    position += 1
                tried.add(candidate)
    return source
