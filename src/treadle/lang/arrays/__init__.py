"""NumPy's functions, written in the kernel language. `frontend/ndarrays/table.py` lists them.

This code is compiled into its caller, and differs from a user's in four ways. It follows NumPy's rules for
types under either decorator. Its integer indices are not checked, and must not be negative. A `parallel` loop
is trusted to be free of races, while an `unordered` one is proved, and may scatter integers. A `range` loop
runs in order.
"""
