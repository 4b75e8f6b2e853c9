"""Reverse-mode differentiation, from a graph to a graph. `reversal.py` is the way in."""
