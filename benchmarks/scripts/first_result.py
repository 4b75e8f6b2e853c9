"""From the first import to the first result. Its argument: `treadle`, `numba` or `serial-numba`."""

import sys

from stopwatch import Stopwatch

watch = Stopwatch()
if sys.argv[1] == "treadle":
    import numpy as np

    import treadle as td

    @td.kernel
    def saxpy(a: td.f32, x: td.Array[td.f32], y: td.Array[td.f32]) -> None:
        for i in range(len(y)):
            y[i] += a * x[i]

else:
    import numba
    import numpy as np

    @numba.njit(parallel=sys.argv[1] == "numba", fastmath=True)
    def saxpy(a, x, y):
        for i in numba.prange(len(y)):
            y[i] += a * x[i]


x, y = np.ones(1000, np.float32), np.ones(1000, np.float32)
saxpy(np.float32(2), x, y)
watch.report(lambda: float(y.sum()))
