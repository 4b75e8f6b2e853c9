"""The passes that only WebGPU needs: planning and folding dispatches, its fault words, and its limits."""
