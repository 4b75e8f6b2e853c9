"""The `treadle` command."""

from treadle.cli.commands import main

__all__ = ["main"]
