"""The CPU tier: native code from LLVM, run on a pool of threads."""
