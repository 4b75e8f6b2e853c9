"""Runs the examples of the manual's pages, and writes what they print into the pages.

The `python` blocks of a page run in order, as one script called example.py. What one prints, warnings
included, stands in a `text` block straight after it. A block that opens with `python title="app.py"` is saved
under that name instead, for the commands of `console` blocks, each of which starts with `$ treadle`.

In an output, `...` stands for any text that differs between machines. An output that still matches is kept.
A picture that the page shows and its script saves is copied beside the page.
"""

import argparse
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

EXAMPLE = re.compile(
    r"^```python(?: title=\"(?P<file>[\w.]+)\")?\n(?P<code>(?:.*\n)*?)```\n"
    r"(?:\n```text\n(?P<output>(?:.*\n)*?)```\n)?"
    r"|^```console\n(?P<commands>(?:.*\n)*?)```\n",
    re.MULTILINE,
)
COMMAND = re.compile(r"^\$ (treadle .*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
END_OF_BLOCK = "<end of block>"
RUNNER = """
import runpy, warnings
warnings.showwarning = lambda message, kind, *_: print(f"{kind.__name__}: {message}")
runpy.run_path("example.py", run_name="__main__")
"""


def _blocks(text):
    return [each["code"] for each in EXAMPLE.finditer(text) if each["code"] and not each["file"]]


def script_of(text, between=""):
    return "".join(f"{code}{between}\n\n" for code in _blocks(text))


def matches(shown, printed):
    pattern = ".*?".join(map(re.escape, shown.split("...")))
    return bool(re.fullmatch(pattern, printed, re.DOTALL))


def _run(folder, arguments, environment, **streams):
    command = [sys.executable, "-X", "utf8", *arguments]
    done = subprocess.run(
        command, cwd=folder, env=environment, stdout=subprocess.PIPE, encoding="utf-8", **streams
    )
    relative = re.sub(re.escape(str(folder)) + r"[/\\]", "", done.stdout)
    done.stdout = "".join(f"{line.rstrip()}\n" for line in relative.splitlines())
    return done


def with_outputs(text, environment=None, pictures=None):
    """Returns a page's text with what its examples print now. Raises `RuntimeError` if its script fails.

    `pictures` is the folder to copy the page's pictures to, if any.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        for each in EXAMPLE.finditer(text):
            if each["file"]:
                (folder / each["file"]).write_text(each["code"], "utf-8")
        (folder / "example.py").write_text(script_of(text, f"print({END_OF_BLOCK!r})"), "utf-8")
        done = _run(folder, ["-c", RUNNER], environment, stderr=subprocess.PIPE)
        if done.returncode or "Traceback" in done.stderr:
            raise RuntimeError(f"the page's script failed:\n{done.stderr}")
        for picture in folder.glob("*.png"):
            if pictures and f"]({picture.name})" in text:
                shutil.copy(picture, pictures)
        outputs = iter(done.stdout.split(f"{END_OF_BLOCK}\n"))

        def command(found):
            arguments = ["-u", "-m", *shlex.split(found[1])]
            printed = _run(folder, arguments, environment, stderr=subprocess.STDOUT).stdout
            return found[0] if matches(found[2], printed) else f"$ {found[1]}\n{printed}"

        def example(found):
            if found["commands"]:
                return f"```console\n{COMMAND.sub(command, found['commands'])}```\n"
            if found["file"] or matches(found["output"] or "", printed := next(outputs)):
                return found[0]
            return f"```python\n{found['code']}```\n" + (printed and f"\n```text\n{printed}```\n")

        return EXAMPLE.sub(example, text)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pages", type=Path, nargs="+")
    for page in parser.parse_args().pages:
        try:
            text = page.read_text("utf-8")
            if (now := with_outputs(text, pictures=page.parent)) != text:
                page.write_text(now, "utf-8", newline="\n")
                print(f"{page}: rewrote an output")
        except (OSError, RuntimeError) as error:
            sys.exit(f"{page}: {error}")


if __name__ == "__main__":
    main()
