"""What a kernel's author imports: types, and the functions that the compiler knows."""

# mypy: implicit-reexport
# ruff: noqa: F401

from treadle.lang.intrinsics import (
    bitcast,
    clamp,
    cross,
    det,
    dot,
    eye,
    fma,
    fract,
    grid,
    inverse,
    length,
    local,
    mix,
    normalize,
    outer,
    parallel,
    popcount,
    smoothstep,
    sqrt,
    unordered,
)
from treadle.lang.markers import Array, Array2D, Array3D, Array4D, Fixed, f32, f64, i32, i64, u8, u32, u64
from treadle.lang.randomness import random, random_normal, random_u32
from treadle.lang.structs import struct
from treadle.lang.vectors import ivec2, ivec3, ivec4, mat2, mat3, mat4, uvec2, uvec3, uvec4, vec2, vec3, vec4
