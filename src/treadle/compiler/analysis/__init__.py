"""Analyses of the IR: what a function reads and writes, the ranges of its integers, and the race proof."""
