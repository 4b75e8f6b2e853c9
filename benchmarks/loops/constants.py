"""Both sides use these. They have a module of their own, so that Numba's side need not import Treadle."""

RATE, VOLATILITY = 0.02, 0.3
MOST_ESCAPES = 256
DIFFUSION = 0.1
DT = 1e-3
