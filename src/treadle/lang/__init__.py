"""The kernel language's types and built-in functions. The names here are those that Treadle's kernels use."""

# mypy: implicit-reexport
# ruff: noqa: F401

from treadle.lang.intrinsics import bitcast, local, parallel, popcount, sqrt
from treadle.lang.markers import Array, Array2D, f32, f64, i32, u8, u32, u64
from treadle.lang.structs import struct
from treadle.lang.vectors import ivec4, vec2, vec4
