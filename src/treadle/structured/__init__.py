"""Counts, counted arrays, and the four structured resources. Each is made of plain Residents."""
