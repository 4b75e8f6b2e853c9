"""Scan, sort and the other whole-array operations, written in the kernel language."""
