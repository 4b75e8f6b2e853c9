"""Recorded calls: which of them fuse, and how they become one function."""
