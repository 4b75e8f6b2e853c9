"""The commands and their options."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

import treadle as td
from treadle.backends.webgpu.backend import WEBGPU
from treadle.cli import outputs, scripts, tables
from treadle.cli.scripts import Mistake, reporting_mistakes
from treadle.cli.targets import NamedFile, plan_named
from treadle.runtime.settings import current
from treadle.runtime.timings import Timings, timing

app = typer.Typer(
    help="Treadle runs NumPy code and Python loops on any GPU, or on every CPU core. Start with `doctor`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Values = Annotated[
    list[str] | None,
    typer.Option(
        "--arg",
        "-a",
        metavar="[NAME=]VALUE",
        help="An argument for the function, as a Python expression that may use np, td and the file's own "
        "names. Repeat the option for each argument.",
        show_default=False,
    ),
]
ScriptArguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="ARGS",
        help="Arguments for the script. Put -- before any that this command would take as its own.",
        show_default=False,
    ),
]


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


@app.command(short_help="Check which GPUs Treadle can use on this machine.")
def doctor() -> None:
    """List each tier's adapter, features and limits, and check that it gives the right bits.

    A tier is one way to run code: cuda, webgpu, webgl2 or cpu. The exit status is 1 if a tier fails.
    """
    from treadle.cli.doctor import examine

    with reporting_mistakes():
        is_sound = examine()
    raise typer.Exit(0 if is_sound else 1)


@app.command(short_help="Say what the compiler makes of a file's functions or of a saved plan.")
def explain(
    target: Annotated[
        str,
        typer.Argument(
            help="A Python file, one function or plan in it, or a .trdl file.",
            metavar="FILE[:NAME]",
            show_default=False,
        ),
    ],
    arguments: ScriptArguments = None,
    values: Values = None,
    runs: Annotated[
        bool,
        typer.Option("--run", help="Run the file as a script first, and explain the calls that it made."),
    ] = False,
) -> None:
    """Say which loops run in parallel, which calls are fused, and which tiers can run them.

    \b
    Examples:
      treadle explain app.py
      treadle explain app.py --run
      treadle explain app.py:step --arg "np.zeros((64, 64))" --arg dt=0.1
      treadle explain app.trdl
    """
    from treadle.cli import explanations

    with reporting_mistakes():
        if arguments and not runs:
            raise Mistake(
                f"explain takes one file, but got {arguments[0]} too; name a function as {target}:name, give "
                "its arguments with --arg, or add --run to pass arguments to the script"
            )
        explanations.explain(NamedFile.of(target), values or (), (arguments or ()) if runs else None)


@app.command(short_help="Save a program's plan as a .trdl file or as a web page.")
def build(
    target: Annotated[
        str,
        typer.Argument(
            help="A plan in a Python file, a function that returns one, or a program.",
            metavar="FILE:NAME",
            show_default=False,
        ),
    ],
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", help="The .trdl file to write.", metavar="FILE", show_default=False),
    ] = None,
    web: Annotated[
        str | None,
        typer.Option(help="The folder for a page that runs the plan.", metavar="DIR", show_default=False),
    ] = None,
    values: Values = None,
    explain_passes: Annotated[
        bool, typer.Option("--explain-passes", help="Print what the compiler made of the plan.")
    ] = False,
) -> None:
    """Save a plan for td.load, or build it into a web page.

    A plan is a @td.program that has been recorded for arguments of certain shapes and types, as
    program.plan(...) returns it.

    \b
    Examples:
      treadle build app.py:plan -o app.trdl
      treadle build app.py:make_plan --arg size=512 --web site
    """
    from treadle.web import sites

    with reporting_mistakes():
        named, folder = NamedFile.of(target), Path(web) if web else None
        scripts.require_script(named.path)
        if not named.name:
            raise Mistake(f"name the plan after the file, as in {named.path}:plan")
        if output is None and web is None and not explain_passes:
            raise Mistake("say what to build: -o FILE.trdl, --web DIR, or both")
        if "" in (output, web):
            raise Mistake("the path to write is empty; name a file after -o, or a folder after --web")
        if folder:
            outputs.check_folder(folder, sites.FILES)
        if output:
            outputs.check_file(output, named.path, folder)
        # The file's own code may change the working directory.
        here = Path.cwd()
        # What is built runs elsewhere, so it may need WebGPU although TREADLE_PREFER leaves that out.
        prefer = current().prefer
        with td.using(prefer=[*prefer, WEBGPU.name]) if prefer else contextlib.nullcontext():
            plan = plan_named(named, scripts.imported(named.path), values or ())
        if explain_passes:
            print(plan.explain())
        if output:
            with outputs.writing(output):
                if Path(output).parent == folder:
                    (here / folder).mkdir(parents=True, exist_ok=True)
                plan.save(here / output)
            print(f"wrote {output} ({(here / output).stat().st_size:,} bytes)")
        if folder:
            with outputs.writing(folder):
                sites.build(plan, here / folder)
            print(f"wrote {(folder / 'index.html').as_posix()}")
            print(f"serve it with: python -m http.server -b localhost -d {scripts.quoted(str(folder))}")
            print("then open http://localhost:8000 in a browser that has WebGPU")


@app.command(
    short_help="Run a script, and on request time each pass.",
    context_settings={"ignore_unknown_options": True},
)
def run(
    file: Annotated[Path, typer.Argument(help="A Python file.", metavar="FILE", show_default=False)],
    arguments: ScriptArguments = None,
    trace_passes: Annotated[
        bool, typer.Option("--trace-passes", help="Print each pass with its tier, workgroup and time.")
    ] = False,
) -> None:
    """Run a script as python would, and wait for the work that it queued."""
    with reporting_mistakes(), scripts.failing_as_python_does(), contextlib.ExitStack() as stack:
        scripts.require_script(file)
        if trace_passes:
            stack.callback(tables.show_passes, timings := Timings())
            stack.callback(scripts.escape_unencodable)
            stack.enter_context(timing(timings))
        scripts.execute(file, "__main__", arguments or ())
        td.wait()


def main() -> None:
    app(prog_name="treadle")
