"""Decides which consecutive calls run as one loop, and merges their functions."""
