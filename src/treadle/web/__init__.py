"""A plan as a web page, which runs it on a browser's WebGPU."""

from treadle.web.sites import build

__all__ = ["build"]
