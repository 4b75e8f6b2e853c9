"""Turns a program's graph, with its loops, branches and rebound arrays, into IR functions."""
