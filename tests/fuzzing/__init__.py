"""Generates kernels and programs, and compares them with plain Python on every tier.

A case is the text of a Python module. Its functions named `trial...` make arguments, call the module's
kernels or programs, and return what should be compared. The same text runs under Treadle (`comparison.py`)
and under stand-ins for Treadle's names (`oracle.py`). So a case can be shrunk as text, whichever generator
wrote it, and a shrunk case is its own reproducer.

To add a generator, subclass `writer.Writer`, give it a row in `families.py`, and give the oracle a stand-in
for each new name that its text uses. A new tier needs nothing here: `td.adapters()` lists it.
"""

import itertools
import linecache

_files = itertools.count()


def load(source, names):
    """Runs source text as a module that starts with `names`, in a way that lets Treadle find the text."""
    file = f"<generated {next(_files) % 64}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    module = {"__name__": "generated", **names}
    exec(compile(source, file, "exec"), module)
    return module


class Discard(Exception):
    """The case is outside what Treadle promises, as when a subnormal arises, so it proves nothing."""


class Fault(Exception):
    """Treadle did something wrong. Shrinking keeps `tier` and `symptom` the same, while `detail` may vary."""

    def __init__(self, tier, symptom, detail=""):
        super().__init__(tier, symptom, detail)
        self.tier, self.symptom, self.detail = tier, symptom, detail

    def __str__(self):
        return f"{self.symptom}{f' on {self.tier}' if self.tier else ''}\n{self.detail}".rstrip()
