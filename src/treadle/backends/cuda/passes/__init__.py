"""The passes that only CUDA needs: planning kernels, and writing the code of each."""
