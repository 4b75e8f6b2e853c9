"""The passes that only WebGPU needs: planning dispatches, and fitting a shader to a device's limits."""
