"""What every example does around its subject: it checks its extra and its paths, and shows its progress."""

import argparse
import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path

import treadle as td

PICTURES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".pdf", ".bmp", ".gif", ".ppm")
PLOTS = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".pdf", ".svg", ".eps", ".ps")
"""The endings of the files that Pillow writes here, and of those that Matplotlib writes."""


def fail(message):
    """Ends the example with one line, whatever a library's message in it looks like."""
    sys.exit(" ".join(line.strip() for line in message.splitlines() if line.strip()))


@contextlib.contextmanager
def extra(name, cause=None):
    """Says how to install the extra if an import in the block fails."""
    try:
        yield
    except ImportError as error:
        fail(f'{cause or error}. In {Path(__file__).resolve().parents[1]}, run: pip install ".[{name}]"')


def at_least(least):
    """Returns the type of an option that counts something."""

    def integer(text):
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, not {text}")
        return int(text)

    return integer


def _tier(name):
    for adapter in () if name == "auto" else td.adapters():
        if adapter.tier == name and not adapter.available:
            raise argparse.ArgumentTypeError(str(adapter))
    return name


def _obstacle(path, endings):
    """Says why a file cannot be written, or returns None. It leaves an existing file as it is."""
    try:
        if not path.parent.is_dir():
            return "name a file in a folder that exists"
        if path.exists() and not path.is_file():
            return "it is a folder or a device; name a file"
        if endings and path.suffix.lower() not in endings:
            return f"its name must end in one of {' '.join(endings)}"
        if path.exists() and not os.access(path, os.W_OK):
            return "it is read-only"
        with tempfile.TemporaryDirectory(dir=path.resolve().parent) as folder:
            Path(folder, path.name).touch()
    except OSError as error:
        return error.strerror
    return None


def _is_same_file(one, other):
    try:
        return one.samefile(other)
    except OSError:
        return os.path.realpath(one) == os.path.realpath(other)


class ExampleParser(argparse.ArgumentParser):
    """A command line that has `--explain`, checks its outputs at once, and reports a mistake in one line."""

    def __init__(self, about):
        super().__init__(description=about.splitlines()[0])
        self.add_argument("--explain", action="store_true", help="also print how and where Treadle ran it")
        self._endings = {}

    def add_picture(self, default, *other_flags, endings=PICTURES):
        about = "the picture to write (default: %(default)s)"
        self.add_output("-o", "--output", *other_flags, endings=endings, default=default, help=about)

    def add_output(self, *flags, endings=(), **settings):
        self._endings[self.add_argument(*flags, type=Path, **settings).dest] = endings

    def add_tier(self):
        tiers = ["auto", "cuda", "webgpu", "webgl2", "cpu"]
        self.add_argument("--tier", type=_tier, default="auto", choices=tiers, help="where the model runs")

    def error(self, message):
        self.exit(2, f"{self.prog}: {message}\n")

    def options(self):
        options = self.parse_args()
        if getattr(options, "window", False):
            return options
        paths = {name: value for name, value in vars(options).items() if isinstance(value, Path)}
        for name in filter(paths.__contains__, self._endings):
            path = paths.pop(name)
            for other in paths.values():
                if _is_same_file(path, other):
                    self.error(f"the result would replace {other}; name another file with --{name}")
            if obstacle := _obstacle(path, self._endings[name]):
                self.error(f"cannot write {path}: {obstacle}")
        return options


@contextlib.contextmanager
def writing(path):
    """Gives the block another path to write to. That file replaces `path` only once it is whole."""
    target = path.resolve()
    try:
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            yield (draft := Path(folder, path.name))
            draft.replace(target)
    except (OSError, ValueError) as error:
        fail(f"Cannot write {path}: {getattr(error, 'strerror', None) or error}")
    print(f"Wrote {path}")


class Phase:
    """A part of an example's work. A loop over it counts its `total` steps, and `seconds` is its duration."""

    def __init__(self, total):
        self.total, self.done, self.seconds = total, 0, 0.0

    def __iter__(self):
        while self.done < self.total:
            yield self.done
            self.done += 1


def _progress_bar(description, counted):
    """The work only counts its steps. Rich's own thread looks at that count, four times a second."""
    from rich import progress
    from rich.console import Console
    from rich.live import Live

    console = Console(stderr=True)
    columns = [progress.SpinnerColumn(), "{task.description}", progress.TimeElapsedColumn()]
    if counted.total:
        columns += [progress.BarColumn(), progress.MofNCompleteColumn()]
    bar = progress.Progress(*columns, console=console)
    task = bar.add_task(description, total=counted.total)

    def current():
        bar.update(task, completed=counted.done)
        return bar.get_renderable()

    # Rich would send what is printed to the terminal, even if the user has redirected it to a file.
    return Live(console=console, get_renderable=current, transient=True, redirect_stdout=sys.stdout.isatty())


@contextlib.contextmanager
def phase(description, total=None, *, explain=False):
    """Times a block, and shows its progress on a terminal. It never waits for the device or reads from it.

    With `explain`, it then prints where the block's calls ran and what they transferred.
    """
    counted = Phase(total)
    with contextlib.ExitStack() as stack:
        if sys.stderr.isatty():
            stack.enter_context(_progress_bar(description, counted))
        report = stack.enter_context(td.trace()) if explain else None
        start = time.perf_counter()
        yield counted
        counted.seconds = time.perf_counter() - start
    if report is not None:
        print(f"{description}: {report}")
        print(*(f"  {each}" for each in td.adapters() if each.tier == report.tier))
