"""The rewrites of IR that suit it to vectors of iterations."""
