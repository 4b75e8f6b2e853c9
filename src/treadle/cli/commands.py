"""The commands and their options."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import treadle as td
from treadle.backends.webgpu.backend import WEBGPU
from treadle.cli import scripts, tables
from treadle.cli.scripts import Mistake, reporting_mistakes
from treadle.programs.decorator import Program
from treadle.programs.plans import Plan
from treadle.runtime.kernels import subject_of
from treadle.runtime.settings import current
from treadle.runtime.timings import Timings, timing

app = typer.Typer(
    help="Run plain Python loops on any GPU, or on every core.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

File = Annotated[Path, typer.Argument(help="A Python file.", metavar="FILE", show_default=False)]


def _show_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"treadle {td.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    # A script that is run keeps the streams that Python would give it.
    if context.invoked_subcommand != "run":
        scripts.use_utf8_in_pipes()


@app.command()
def doctor() -> None:
    """List each tier's adapter, features and limits, and check that it gives the same bits."""
    from treadle.cli.doctor import examine

    with reporting_mistakes():
        is_sound = examine()
    raise typer.Exit(0 if is_sound else 1)


@app.command()
def explain(file: File) -> None:
    """Say what each kernel in a file compiles to, and which tiers can run it."""
    with reporting_mistakes():
        module = scripts.imported(file)
        kernels = dict.fromkeys(_kernels_in(vars(module), module.__name__))
        if not kernels:
            raise Mistake(
                f"{file} defines no kernel at its top level or in a class; mark one with @td.kernel"
            )
        failures = 0
        for kernel in kernels:
            try:
                print(kernel.explain(), end="\n\n")
            except td.CompileError as error:
                failures += 1
                print(f"{subject_of(kernel)} does not compile: {error}", end="\n\n")
            except TypeError as error:
                print(f"{subject_of(kernel)} depends on its call: {error}", end="\n\n")
        if failures:
            raise Mistake(f"{failures} of the {len(kernels)} kernels in {file} cannot be compiled")


def _kernels_in(names: Any, module: str, within: tuple[type, ...] = ()) -> Iterator[td.Kernel]:
    for value in list(names.values()):
        value = value.__func__ if isinstance(value, staticmethod) else value
        if isinstance(value, td.Kernel) and value.py_func.__module__ == module:
            yield value
        elif isinstance(value, type) and value.__module__ == module and value not in within:
            yield from _kernels_in(vars(value), module, (*within, value))


@app.command()
def build(
    target: Annotated[
        str, typer.Argument(help="A plan in a file, or a function that returns one.", metavar="FILE:NAME")
    ],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The .trdl file to write.")] = None,
    web: Annotated[
        Path | None, typer.Option(help="The folder for a page that runs the plan.", metavar="DIR")
    ] = None,
    explain_passes: Annotated[
        bool, typer.Option("--explain-passes", help="Print what the compiler made of the plan.")
    ] = False,
) -> None:
    """Save a plan for td.load, or build it into a web page."""
    with reporting_mistakes():
        if not (output or web or explain_passes):
            raise Mistake("say what to build: -o FILE.trdl, --web DIR, or both")
        # What is built runs elsewhere, so it may need WebGPU although TREADLE_PREFER leaves that out.
        prefer = current().prefer
        with td.using(prefer=[*prefer, WEBGPU.name]) if prefer else contextlib.nullcontext():
            plan = _plan_named(target)
        if explain_passes:
            print(plan.explain())
        if output:
            plan.save(output)
            print(f"wrote {output} ({output.stat().st_size:,} bytes)")
        if web:
            from treadle.web import build as build_site

            build_site(plan, web)
            print(f"wrote {web / 'index.html'}; serve it with: python -m http.server -b localhost -d {web}")


def _plan_named(target: str) -> Plan:
    file, _, name = target.rpartition(":")
    if not file or not all(map(str.isidentifier, name.split("."))):
        raise Mistake(f"name the plan after the file, as in app.py:plan, not {target}")
    module = scripts.imported(Path(file))
    try:
        found: Any = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        plans = ", ".join(each for each, value in vars(module).items() if isinstance(value, Plan))
        remedy = f"its plans are: {plans}" if plans else f"add `{name} = some_program.plan(...)`"
        raise Mistake(f"{file} has no `{name}`; {remedy}") from None
    if isinstance(found, Program):
        raise Mistake(
            f"`{name}` is a program, and a file needs its shapes and types; add `plan = {name}.plan(...)` "
            f"with example arguments, and build {file}:plan"
        )
    is_maker = callable(found) and not isinstance(found, td.Kernel)
    plan = found() if is_maker else found
    if not isinstance(plan, Plan):
        raise Mistake(
            f"`{name}` {'returns' if is_maker else 'is'} a value of type {type(plan).__name__}, not a plan; "
            "make one with `program.plan(...)`, from a function marked @td.program"
        )
    return plan


@app.command(context_settings={"ignore_unknown_options": True})
def run(
    file: File,
    arguments: Annotated[list[str] | None, typer.Argument(help="For the script.", show_default=False)] = None,
    trace_passes: Annotated[
        bool, typer.Option("--trace-passes", help="Print each pass with its tier, workgroup and time.")
    ] = False,
) -> None:
    """Run a script."""
    with reporting_mistakes(), contextlib.ExitStack() as stack:
        if trace_passes and file.is_file():
            stack.callback(tables.show_passes, timings := Timings())
            stack.callback(scripts.escape_unencodable)
            stack.enter_context(timing(timings))
        scripts.execute(file, "__main__", arguments or ())
        td.wait()


def main() -> None:
    app(prog_name="treadle")
