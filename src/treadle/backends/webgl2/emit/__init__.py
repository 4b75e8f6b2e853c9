"""IR to GLSL ES 3.00."""
