"""Canvases, meshes and draws."""
