"""The CUDA tier: PTX from LLVM, run through NVIDIA's driver alone."""
