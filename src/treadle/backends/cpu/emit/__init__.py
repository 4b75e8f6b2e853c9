"""Legalised IR as LLVM IR text, vectorised across the iterations of each parallel loop."""
