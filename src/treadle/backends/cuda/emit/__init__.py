"""Writes a kernel as LLVM IR for NVIDIA's GPUs, and has LLVM turn that into PTX."""
