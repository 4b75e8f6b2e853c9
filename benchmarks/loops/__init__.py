"""Six ordinary loops, each written three times: for Treadle, for Numba and in CUDA C."""
