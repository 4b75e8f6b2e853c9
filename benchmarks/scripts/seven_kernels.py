"""From the first import to the results of seven kernels: `saxpy` and the six ordinary loops.

Its argument: `treadle`, `numba`, `serial-numba`, or `python` for the results that the others must give.
"""

import sys
from pathlib import Path

from stopwatch import Stopwatch

sys.path.insert(0, str(Path(__file__).parents[2]))
watch = Stopwatch()
import numpy as np  # noqa: E402

state = np.linspace(1, 2, 64 * 8, dtype=np.float32).reshape(64, 8)
if sys.argv[1].endswith("numba"):
    import numba

    from benchmarks.loops import numba_peers as loops

    compiled = numba.njit(cache=True, parallel=sys.argv[1] == "numba", fastmath=True, error_model="numpy")
    particles = state
else:
    import treadle as td
    from benchmarks.loops import ours as loops

    compiled = td.kernel(math="fast") if sys.argv[1] == "treadle" else lambda function: function
    particles = state.view(loops.Particle.dtype).reshape(64).view(np.recarray)

x, positions = np.linspace(1, 2, 64, dtype=np.float32), np.arange(65, dtype=np.int32)
arguments = {
    "saxpy": (np.float32(2), x, x.copy()),
    "black_scholes": (x, x, x, np.zeros_like(x)),
    "mandelbrot": (np.zeros((8, 8), np.int32),),
    "heat": (x.reshape(4, 4, 4), np.zeros((4, 4, 4), np.float32)),
    "csr": (positions, positions, x, x, np.zeros_like(x)),
    "pairwise": (x.reshape(8, 8), np.zeros((8, 8), np.float32)),
    "particles": (particles,),
}
for name, given in arguments.items():
    compiled(getattr(loops, name))(*given)
outputs = [state if given[-1] is particles else given[-1] for given in arguments.values()]
watch.report(lambda: [float(np.log(output.sum())) for output in outputs])
