"""Programs as their fields write them for NumPy. Each tests `@td.jit`, and is a line of the `numpy` row."""

from benchmarks.corpus import algebra, data, fields, networks, particles, sequences, signals  # noqa: F401
from benchmarks.corpus.registry import PROGRAMS

__all__ = ["PROGRAMS"]
