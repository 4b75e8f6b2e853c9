"""Finds the signatures, docstrings and members of Treadle's public names, for the reference and its tests."""

from __future__ import annotations

import ast
import functools
import importlib
import inspect
import itertools
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

import treadle

MODULES = {
    "td": "treadle",
    "td.reference": "treadle.reference",
    "linalg": "treadle.linalg",
    "spatial": "treadle.spatial",
    "nn": "treadle.nn",
    "nn.functional": "treadle.nn.functional",
    "nn.optim": "treadle.nn.optim",
    "treadle.torch": "treadle.torch",
    "treadle.dask": "treadle.dask",
    "treadle.web": "treadle.web",
}
"""The public modules, by the names under which the manual uses them."""
OPTIONAL = {"treadle.torch": "torch", "treadle.dask": "dask"}
"""The modules that need another package. They are read from their source, so that it may be missing."""
INTERNAL = {
    "Array": "ndim",
    "ArrayND": "ndim",
    "Array2D": "ndim",
    "Array3D": "ndim",
    "Array4D": "ndim",
    "Gradient": "positions uses_f32",
    "Kernel": "has_numpy_rules",
    "Shader": "attribute_type bind further_names input_types",
    "Wrapper": "bound chosen converted forget_recordings function names ordered type_of variable",
    "_FixedSize": "fill",
}
"""The members that lack an underscore only because other packages use them, by their classes."""
INTERNAL_EVERYWHERE = {"component", "extents", "forward"}


@functools.cache
def _syntax(module: str) -> ast.Module:
    path = Path(treadle.__file__).parents[1].joinpath(*module.split("."))
    return ast.parse((path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_bytes())


def _targets(statement: ast.stmt) -> list[str]:
    """Lists the names, and the attributes of `self`, that a statement assigns."""
    match statement:
        case ast.Assign(targets=targets):
            parts = [part for each in targets for part in getattr(each, "elts", [each])]
        case ast.AnnAssign(target=target):
            parts = [target]
        case _:
            return []
    return [text.removeprefix("self.") for text in map(ast.unparse, parts)]


def _attribute_docstrings(body: list[ast.stmt]) -> dict[str, str]:
    """Finds the strings that follow assignments, which Python itself does not keep."""
    found = {}
    for statement, following in itertools.pairwise([*body, None]):
        match statement, following:
            case ast.FunctionDef(name="__init__", body=inner) | ast.If(orelse=inner), _:
                found |= _attribute_docstrings(inner)
            case _, ast.Expr(value=ast.Constant(value=str(text))):
                found |= dict.fromkeys(_targets(statement), text)
    return found


@functools.cache
def _class_attributes(cls: type) -> dict[str, str]:
    classes = (each for each in ast.walk(_syntax(cls.__module__)) if isinstance(each, ast.ClassDef))
    return _attribute_docstrings(next(each for each in classes if each.name == cls.__name__).body)


def _home(module: str, name: str) -> str:
    """Follows a module's import of a name to the module that defines it."""
    for node in ast.walk(_syntax(module)):
        if isinstance(node, ast.ImportFrom) and any(name == (x.asname or x.name) for x in node.names):
            return str(node.module)
    return module


def _outline(module: str) -> SimpleNamespace:
    """Stands for a module of plain functions, with their signatures and docstrings but no bodies."""
    (listing,) = (each for each in _syntax(module).body if _targets(each) == ["__all__"])
    made: dict[str, Any] = {"__all__": ast.literal_eval(listing.value)}
    for name in made["__all__"]:
        (node,) = (each for each in _syntax(_home(module, name)).body if getattr(each, "name", "") == name)
        header = f"from __future__ import annotations\ndef {name}({ast.unparse(node.args)}):"
        exec(f"{header} {ast.get_docstring(node)!r}", made)
    return SimpleNamespace(**made)


@functools.cache
def module_for(prefix: str) -> Any:
    return _outline(prefix) if prefix in OPTIONAL else importlib.import_module(MODULES[prefix])


def exports(prefix: str, module: Any) -> set[str]:
    """Gives the paths of a module's public names, with those that a package leaves out of `__all__`."""
    names = {*module.__all__}
    if hasattr(module, "__path__"):
        members = inspect.getmembers(module, lambda value: not inspect.ismodule(value))
        names |= {name for name, _ in members if name[0] != "_" or name == "__version__"}
    return {f"{prefix}.{name}" for name in names} - MODULES.keys()


def members(cls: type) -> dict[str, type]:
    """Gives a class's public members, each with the class that defines it. Those of its bases come first."""
    found = {}
    for owner in reversed([each for each in cls.__mro__ if each.__module__.startswith("treadle.")]):
        hidden = {*INTERNAL.get(owner.__name__, "").split(), *INTERNAL_EVERYWHERE}
        documented = _class_attributes(owner)
        assigned = [name for name in documented if name not in vars(owner)]
        for name in (*inspect.get_annotations(owner), *assigned, *vars(owner)):
            is_public = name[0] != "_" or (owner, name) == (treadle.Pullback, "__call__")
            if is_public and name not in hidden:
                found[name] = owner
    return found


def resolve(path: str) -> Any:
    """Gives what a path such as `td.Resident.read` names. An attribute that only instances have is None."""
    owner, _, name = path.rpartition(".")
    return getattr(module_for(owner), name) if owner in MODULES else getattr(resolve(owner), name, None)


def docstring(path: str) -> str:
    """Gives the docstring that was written for this very name, or "" if there is none."""
    (owner, _, name), value = path.rpartition("."), resolve(path)
    if owner in MODULES:
        text = _attribute_docstrings(_syntax(_home(MODULES[owner], name)).body).get(name)
    else:
        text = owner and _class_attributes(members(resolve(owner))[name]).get(name)
    if not text and inspect.isclass(value) and value.__module__.startswith("treadle."):
        # A dataclass or a named tuple with no docstring makes one of its signature.
        text = None if str(value.__doc__).startswith(f"{value.__name__}(") else value.__doc__
    elif not text and (inspect.isfunction(value) or isinstance(value, (property, functools.cached_property))):
        text = value.__doc__
    return inspect.cleandoc(text or "")


def parameters(function: Any, *, is_method: bool = False) -> str:
    """Spells a signature with no annotations, and the same on every machine."""
    given = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    if inspect.isclass(function) and hasattr(function, "_function"):
        # Such a layer takes the options of its function, which follow the tensors.
        return re.sub(r"^\(input(, target)?(, )?", "(", parameters(function._function))
    if given and given[0].name == "self":
        # Some of a tensor's methods are functions of `nn` too.
        given[:1] = [] if is_method else [inspect.Parameter("tensor", inspect.Parameter.POSITIONAL_ONLY)]
    text = str(inspect.Signature(given)).replace(repr(np.float32), "f32").replace("'", '"')
    return re.sub(r"<object object at \w+>", "...", text)
