"""`treadle explain`: finds the functions and plans of a file, and arguments to explain them for."""

from __future__ import annotations

import inspect
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import treadle as td
from treadle.artifact.loaded import Loaded
from treadle.cli import scripts
from treadle.cli.scripts import Mistake
from treadle.cli.targets import GivenArguments, NamedFile, is_program, made_by
from treadle.programs.decorator import Program, latest_replay
from treadle.programs.plans import Plan, planned_call
from treadle.programs.typical import typical_arguments
from treadle.recording.explanations import PlanDescription
from treadle.render.shaders import Shader
from treadle.runtime.explanations import NeedsArguments
from treadle.runtime.kernels import Decorated, subject_of


def explain(target: NamedFile, texts: Sequence[str], script_arguments: Sequence[str] | None) -> None:
    """Prints the explanations. With `script_arguments`, the file first runs as a script."""
    if scripts.is_saved_plan(target.path):
        if target.name or texts or script_arguments is not None:
            raise Mistake(f"{target.path} is one saved plan, so it takes no name, --arg or --run")
        print(_of_plan(td.load(target.path)))
        return
    if texts and not target.name:
        raise Mistake(f"--arg needs the name of one function, as in {target.path}:name")
    if script_arguments is None:
        module = scripts.imported(target.path)
    else:
        module = scripts.run_to_its_end(target.path, script_arguments)
    if not target.name:
        _explain_all(target, module)
        return
    found, arguments = target.found_in(module), GivenArguments(texts, module)
    if not (isinstance(found, Decorated) or is_program(found)):
        made, arguments = made_by(target, found, arguments), GivenArguments((), module)
        if not isinstance(made, (Decorated, Plan, Loaded)):
            raise Mistake(
                f"`{target.name}` {'is' if made is found else 'returns'} a value of type "
                f"{type(made).__name__}; name a function that has one of Treadle's decorators, such as "
                "@td.jit, a plan, or a function that returns a plan"
            )
        found = made
    try:
        print(_explanation(found, arguments))
    except NeedsArguments as need:
        raise Mistake(_advice(target, found, need, script_arguments is not None)) from None


def _explain_all(file: NamedFile, module: types.ModuleType) -> None:
    names: dict[Any, str] = {}
    for name, value in _defined_in(vars(module), module.__name__):
        names.setdefault(value, name)
    planned = {planned_call(each).recording.program for each in names if isinstance(each, Plan)}
    names = {value: name for value, name in names.items() if value not in planned}
    if not names:
        raise Mistake(
            f"{file} defines nothing to explain at its top level or in a class; mark a function with "
            "@td.jit or @td.kernel"
        )
    failures, has_run = 0, module.__name__ == "__main__"
    for value, name in names.items():
        try:
            text = _explanation(value, GivenArguments((), module))
        except td.CompileError as error:
            failures += 1
            text = f"{subject_of(value)} does not compile: {error}"
        except NeedsArguments as need:
            text = _advice(file._replace(name=name), value, need, has_run)
        except (TypeError, td.TierError) as error:
            text = f"`{name}` cannot be explained here: {error}"
        print(text, end="\n\n")
    if failures:
        things = "kernels" if all(isinstance(each, td.Kernel) for each in names) else "functions"
        raise Mistake(f"{failures} of the {len(names)} {things} in {file} cannot be compiled")


def _defined_in(
    names: Mapping[str, Any], module: str, within: tuple[type, ...] = ()
) -> Iterator[tuple[str, Any]]:
    for name, value in list(names.items()):
        value = value.__func__ if isinstance(value, staticmethod) else value
        if isinstance(value, Plan) or (isinstance(value, Decorated) and value.__module__ == module):
            yield name, value
        elif isinstance(value, type) and value.__module__ == module and value not in within:
            yield from ((f"{name}.{x}", y) for x, y in _defined_in(vars(value), module, (*within, value)))


def _of_plan(plan: Plan | Loaded | PlanDescription) -> str:
    return f"{plan.tree()}\n\n{plan.explain()}"


def _explanation(found: Any, arguments: GivenArguments) -> str:
    if isinstance(found, (Plan, Loaded)):
        return _of_plan(found)
    if isinstance(found, (td.Kernel, Shader)):
        return str(arguments.call(found.explain))
    if arguments or not inspect.signature(found).parameters:
        return _of_plan(arguments.call(found.plan))
    program = found if isinstance(found, Program) else found.func
    if latest := latest_replay(program):
        return _of_plan(PlanDescription.of(*latest))
    typical = typical_arguments(program, () if found is program else found.args)
    shown = ", ".join(f"{name}={text}" for name, (_, text) in typical.items())
    try:
        plan = program.plan(
            *(() if found is program else found.args), **{x: y for x, (y, _) in typical.items()}
        )
    except (td.CompileError, td.TierError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise NeedsArguments(subject_of(program), f"cannot be recorded for {shown} ({cause})") from None
    return f"For typical arguments: {shown}\n{_of_plan(plan)}"


def _advice(target: NamedFile, found: Any, need: NeedsArguments, has_run: bool) -> str:
    """Says how to supply the arguments, as commands that can be copied."""
    names = found.further_names if isinstance(found, Shader) else list(inspect.signature(found).parameters)
    options = ["--arg GROUPS"] * isinstance(found, td.Entry) + [f'--arg "{name}=..."' for name in names]
    command = f"treadle explain {scripts.quoted(str(target))}"
    lines = [
        f"{need.problem}.",
        "Give it the arguments of a call, as Python expressions such as np.zeros(8):",
        f"  {command} {' '.join(options)}",
    ]
    if not (has_run or isinstance(found, Shader)):
        lines += ["Or run the script first, and explain the call that it makes:", f"  {command} --run"]
    if is_program(found):
        lines.append("If a function in the file returns its plan, you can name that function instead.")
    return "\n".join(lines)
