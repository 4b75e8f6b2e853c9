"""The WebGPU tier, on wgpu."""
