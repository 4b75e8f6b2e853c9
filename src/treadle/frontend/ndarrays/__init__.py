"""NumPy's arrays inside a function: views, expressions, stores, temporaries and NumPy's functions.

An array statement becomes an ordinary loop of the IR. `table.py` lists every supported function, and those
that need no help from the translator are written in the kernel language, in `treadle.lang.arrays`.
"""
