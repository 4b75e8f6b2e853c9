"""Lowering to fragment shaders, each of whose invocations can write only its own texel."""
