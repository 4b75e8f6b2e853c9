"""The list of tiers. A new tier needs a folder with a `Backend`, and a place in this list."""

from treadle.backends.cpu.driver import CPU
from treadle.backends.cpu.driver import HOST as HOST
from treadle.backends.cuda.backend import CUDA
from treadle.backends.webgl2.backend import WEBGL2
from treadle.backends.webgpu.backend import WEBGPU

BACKENDS = {backend.name: backend for backend in (CUDA, WEBGPU, WEBGL2, CPU)}
"""In the order in which tiers are tried by default."""
TIERS = list(BACKENDS)


def require_tier(name: object) -> None:
    if not isinstance(name, str) or name not in BACKENDS:
        raise ValueError(f"there is no tier called {name!r}; the tiers are {', '.join(TIERS)}")
