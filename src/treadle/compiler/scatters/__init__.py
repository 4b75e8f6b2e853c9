"""Lowers the scatters that no hardware has: exact sums, float extremes, and stores of which the last wins."""
