"""The WebGL2 tier: GLSL ES 3.00 fragment shaders over R32UI textures, through moderngl."""
