"""Finds what a program's Python reads from the host, so that a replay runs only while that is unchanged.

`observer.py` follows the code that runs, `builder.py` walks the objects that this code can reach, and
`kinds.py` has the guards that they make.
"""
