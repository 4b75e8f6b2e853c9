"""The queue, the values that live in it, and calls."""
