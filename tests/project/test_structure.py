"""Each class name has one meaning, no package uses another's private names, and imports form no cycle."""

import ast
import functools
from collections import defaultdict
from pathlib import Path

import treadle

SOURCE = Path(treadle.__file__).parent
PUBLIC_IN_PYTHON = {"_", "_asdict", "_exit", "_fields", "_make", "_replace"}
USE_PRIVATE_PARTS_OF_LIBRARIES = {"treadle.backends.webgpu.native", "treadle.recording.guards.native_state"}
"""These reach into wgpu and PyTorch, whose private names may happen to be Treadle's too."""


@functools.cache
def modules():
    """The syntax tree of each module, by its dotted name."""
    found = {}
    for path in sorted(SOURCE.rglob("*.py")):
        parts = path.relative_to(SOURCE.parent).with_suffix("").parts
        found[".".join(parts).removesuffix(".__init__")] = ast.parse(path.read_text(encoding="utf-8"))
    return found


def package_of(module):
    return ".".join(module.split(".")[:2])


def reused_class_names(trees):
    homes = defaultdict(set)
    for module, tree in trees.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].add(module)
    return {name: sorted(found) for name, found in homes.items() if len(found) > 1}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in PUBLIC_IN_PYTHON


def defined_names(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                yield name
            case ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name, ctx=ast.Store()):
                yield name


def used_names(tree):
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=name) | ast.alias(name=name):
                yield name, node.lineno
            case ast.Call(
                func=ast.Name(id="getattr" | "hasattr" | "setattr"), args=[_, ast.Constant(str(name)), *_]
            ):
                yield name, node.lineno


def foreign_private_names(trees):
    """Each use of a private name that only other packages define, with its module and line."""
    owners = defaultdict(set)
    for module, tree in trees.items():
        for name in filter(is_private, defined_names(tree)):
            owners[name].add(package_of(module))
    return [
        (module, line, name)
        for module, tree in trees.items()
        for name, line in used_names(tree)
        if name in owners and package_of(module) not in owners[name]
    ]


def imported_modules(node, trees):
    """The modules that are imported anywhere under `node`, but for those that only a type checker imports."""
    match node:
        case ast.If(test=ast.Name(id="TYPE_CHECKING"), orelse=children):
            pass
        case ast.Import(names=names):
            return {each.name for each in names} & trees.keys()
        case ast.ImportFrom(module=parent, names=names):
            return {
                name if (name := f"{parent}.{each.name}") in trees else parent for each in names
            } & trees.keys()
        case _:
            children = ast.iter_child_nodes(node)
    return set().union(*(imported_modules(child, trees) for child in children))


def import_cycles(trees):
    """The sets of modules that import each other in a circle."""
    imports = {module: imported_modules(tree, trees) - {module} for module, tree in trees.items()}

    def reachable(start):
        seen, pending = set(), [start]
        while pending:
            new = imports[pending.pop()] - seen
            seen |= new
            pending += new
        return seen

    reach = {module: reachable(module) for module in trees}
    return {
        frozenset(other for other in seen if module in reach[other]) for module, seen in reach.items()
    } - {frozenset()}


def test_each_class_name_has_one_meaning():
    assert reused_class_names(modules()) == {}


def test_no_package_uses_the_private_names_of_another():
    found = foreign_private_names(modules())
    assert [use for use in found if use[0] not in USE_PRIVATE_PARTS_OF_LIBRARIES] == []


def test_the_only_import_cycle_is_the_front_ends_recursion_over_syntax():
    cycles = import_cycles(modules())
    assert [{package_of(module) for module in cycle} for cycle in cycles] == [{"treadle.frontend"}], cycles
    assert {"treadle.frontend.statements", "treadle.frontend.expressions"} <= cycles.pop()


def test_the_checks_find_what_they_look_for():
    texts = {
        "treadle.a": "class Node:\n  def _hidden(self):\n    from treadle import b",
        "treadle.b": "from treadle.a import Node\nclass _Node: pass\nNode()._hidden()",
        "treadle.c": "import treadle.a\nif TYPE_CHECKING:\n  import treadle.d",
        "treadle.d": "import treadle.c",
    }
    trees = {module: ast.parse(text) for module, text in texts.items()}
    assert reused_class_names(trees) == {"Node": ["treadle.a", "treadle.b"]}
    assert foreign_private_names(trees) == [("treadle.b", 3, "_hidden")]
    assert import_cycles(trees) == {frozenset(["treadle.a", "treadle.b"])}
