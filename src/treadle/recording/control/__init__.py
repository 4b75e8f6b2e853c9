"""Records a program's loops and branches on device values.

`rewriting.py` turns the function's control flow into calls of `hooks.py`. On a device value those open one of
the `constructs.py`, which record graph nodes, and `carrying.py` handles the names that they rebind.
"""
