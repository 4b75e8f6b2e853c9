"""From a function with parallel loops to a sequence of shaders."""
