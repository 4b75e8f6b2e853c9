"""Runs plain Python loops and NumPy code on any GPU, or on every core of a machine without one.

Write `import treadle as td`, and start with one of these:

- `@td.jit` compiles a function as it was written for NumPy or Numba.
- `@td.kernel` compiles a function of loops over arrays.
- `td.resident` puts an array on the device, where it stays between calls.
- `@td.program` records many calls, with their loops and branches, and replays them as one.
- `td.grad` differentiates any of these functions.

A call runs on one of four tiers: "cuda", "webgpu", "webgl2" or "cpu". `td.adapters()` shows which of them
this machine has, and `td.configure` chooses among them.
"""

import importlib as _importlib
import typing as _typing

from treadle.errors import (
    ArtifactError,
    CompileError,
    DeviceError,
    RaceError,
    RecordingWarning,
    SequentialWarning,
    TierError,
)
from treadle.lang.gradients import custom_gradient, stop_gradient
from treadle.lang.intrinsics import (
    bitcast,
    clamp,
    cross,
    det,
    diag,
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
from treadle.lang.small_matrices import eigh, polar, solve, svd
from treadle.lang.structs import struct
from treadle.lang.vectors import (
    dmat2,
    dmat3,
    dmat4,
    dvec2,
    dvec3,
    dvec4,
    ivec2,
    ivec3,
    ivec4,
    mat2,
    mat3,
    mat4,
    uvec2,
    uvec3,
    uvec4,
    vec2,
    vec3,
    vec4,
)
from treadle.lang.workgroups import (
    atomic_add,
    atomic_and,
    atomic_compare_exchange,
    atomic_exchange,
    atomic_load,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_store,
    atomic_sub,
    atomic_xor,
    barrier,
    global_id,
    group_id,
    local_id,
    num_groups,
    shared,
    shared_bytes,
    subgroup_add,
    subgroup_all,
    subgroup_and,
    subgroup_any,
    subgroup_ballot,
    subgroup_broadcast,
    subgroup_exclusive_add,
    subgroup_id,
    subgroup_inclusive_add,
    subgroup_lane,
    subgroup_max,
    subgroup_min,
    subgroup_or,
    subgroup_shuffle,
    subgroup_shuffle_down,
    subgroup_shuffle_up,
    subgroup_shuffle_xor,
    subgroup_size,
    subgroup_xor,
)
from treadle.runtime.calls import wait
from treadle.runtime.creation import arange, copy, full, resident, zeros, zeros_like
from treadle.runtime.deferral import is_recording
from treadle.runtime.kernels import Kernel, jit, kernel
from treadle.runtime.reports import Group, Report, trace
from treadle.runtime.residents import Resident
from treadle.runtime.scalars import Scalar, maximum, minimum, scalar, where
from treadle.runtime.settings import configure, using
from treadle.runtime.storage import Memory, memory
from treadle.runtime.textures import Texture
from treadle.runtime.tiers import Adapter, adapters

_LATER = {
    "treadle.artifact.loaded": "LoadedPlan load",
    "treadle.gradients": "check_grad grad value_and_grad vjp",
    "treadle.gradients.functions": "Gradient",
    "treadle.gradients.pullbacks": "Pullback",
    "treadle.recording.scopes": "FuseScope fuse",
    "treadle.ops.public": "argmax argmin argsort compact exclusive_scan group_by histogram inclusive_scan "
    "reduce scatter_add sort_by take max min sum",
    "treadle.recording.arenas": "Arena ArenaSlot arena",
    "treadle.recording.control.loops": "loop",
    "treadle.programs.decorator": "Program program",
    "treadle.programs.plans": "Plan",
    "treadle.recording.hierarchy": "PlanNode Predicate",
    "treadle.render.canvases": "Canvas Window",
    "treadle.render.meshes": "Mesh draw quad",
    "treadle.render.shaders": "FragmentFunction VertexFunction fragment vertex",
    "treadle.runtime.devices": "Runtime",
    "treadle.runtime.entries": "Entry compute",
    "treadle.runtime.sharing": "share",
    "treadle.structured.counts": "Count CountedArray",
    "treadle.structured.resources": "AppendList Atomics Counter Workspace "
    "append_list atomics counter workspace",
}
"""Loaded at their first use, so that a program with only kernels starts sooner."""
_DEFINED_AS = {
    "CountedArray": "Counted",
    "FragmentFunction": "Fragment",
    "FuseScope": "Scope",
    "LoadedPlan": "Loaded",
    "VertexFunction": "Vertex",
}
"""The classes whose names in their own modules would say too little here. Pickles use those names."""

if _typing.TYPE_CHECKING:
    from treadle import reference
    from treadle.artifact.loaded import Loaded as LoadedPlan
    from treadle.artifact.loaded import load
    from treadle.gradients import check_grad, grad, value_and_grad, vjp
    from treadle.gradients.functions import Gradient
    from treadle.gradients.pullbacks import Pullback
    from treadle.ops.public import (
        argmax,
        argmin,
        argsort,
        compact,
        exclusive_scan,
        group_by,
        histogram,
        inclusive_scan,
        reduce,
        scatter_add,
        sort_by,
        take,
    )
    from treadle.ops.public import max as max
    from treadle.ops.public import min as min
    from treadle.ops.public import sum as sum
    from treadle.programs.decorator import Program, program
    from treadle.programs.plans import Plan
    from treadle.recording.arenas import Arena, ArenaSlot, arena
    from treadle.recording.control.loops import loop
    from treadle.recording.hierarchy import PlanNode, Predicate
    from treadle.recording.scopes import Scope as FuseScope
    from treadle.recording.scopes import fuse
    from treadle.render.canvases import Canvas, Window
    from treadle.render.meshes import Mesh, draw, quad
    from treadle.render.shaders import Fragment as FragmentFunction
    from treadle.render.shaders import Vertex as VertexFunction
    from treadle.render.shaders import fragment, vertex
    from treadle.runtime.devices import Runtime
    from treadle.runtime.entries import Entry, compute
    from treadle.runtime.sharing import share
    from treadle.structured.counts import Count
    from treadle.structured.counts import Counted as CountedArray
    from treadle.structured.resources import (
        AppendList,
        Atomics,
        Counter,
        Workspace,
        append_list,
        atomics,
        counter,
        workspace,
    )
else:

    def __getattr__(name: str) -> object:
        if name in ("reference", "spatial", "torch"):
            return _importlib.import_module(f"treadle.{name}")
        for module, names in _LATER.items():
            if name in names.split():
                found = getattr(_importlib.import_module(module), _DEFINED_AS.get(name, name))
                return globals().setdefault(name, found)
        raise AttributeError(f"module 'treadle' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), "reference", *" ".join(_LATER.values()).split()})


prange = range
"""Python's `range`, under Numba's name. In compiled code, any loop over `range` may run in parallel."""

__version__ = "0.1.0"
"""The release of Treadle, as a string."""

# `min`, `max` and `sum` are left out: after `from treadle import *`, kernels still need Python's own.
__all__ = [
    "Adapter",
    "AppendList",
    "Arena",
    "ArenaSlot",
    "Array",
    "Array2D",
    "Array3D",
    "Array4D",
    "ArtifactError",
    "Atomics",
    "Canvas",
    "CompileError",
    "Count",
    "CountedArray",
    "Counter",
    "DeviceError",
    "Entry",
    "Fixed",
    "FragmentFunction",
    "FuseScope",
    "Gradient",
    "Group",
    "Kernel",
    "LoadedPlan",
    "Memory",
    "Mesh",
    "Plan",
    "PlanNode",
    "Predicate",
    "Program",
    "Pullback",
    "RaceError",
    "RecordingWarning",
    "Report",
    "Resident",
    "Runtime",
    "Scalar",
    "SequentialWarning",
    "Texture",
    "TierError",
    "VertexFunction",
    "Window",
    "Workspace",
    "adapters",
    "append_list",
    "arange",
    "arena",
    "argmax",
    "argmin",
    "argsort",
    "atomic_add",
    "atomic_and",
    "atomic_compare_exchange",
    "atomic_exchange",
    "atomic_load",
    "atomic_max",
    "atomic_min",
    "atomic_or",
    "atomic_store",
    "atomic_sub",
    "atomic_xor",
    "atomics",
    "barrier",
    "bitcast",
    "check_grad",
    "clamp",
    "compact",
    "compute",
    "configure",
    "copy",
    "counter",
    "cross",
    "custom_gradient",
    "det",
    "diag",
    "dmat2",
    "dmat3",
    "dmat4",
    "dot",
    "draw",
    "dvec2",
    "dvec3",
    "dvec4",
    "eigh",
    "exclusive_scan",
    "eye",
    "f32",
    "f64",
    "fma",
    "fract",
    "fragment",
    "full",
    "fuse",
    "global_id",
    "grad",
    "grid",
    "group_by",
    "group_id",
    "histogram",
    "i32",
    "i64",
    "inclusive_scan",
    "inverse",
    "is_recording",
    "ivec2",
    "ivec3",
    "ivec4",
    "jit",
    "kernel",
    "length",
    "load",
    "local",
    "local_id",
    "loop",
    "mat2",
    "mat3",
    "mat4",
    "maximum",
    "memory",
    "minimum",
    "mix",
    "normalize",
    "num_groups",
    "outer",
    "parallel",
    "polar",
    "popcount",
    "prange",
    "program",
    "quad",
    "random",
    "random_normal",
    "random_u32",
    "reduce",
    "reference",
    "resident",
    "scalar",
    "scatter_add",
    "share",
    "shared",
    "shared_bytes",
    "smoothstep",
    "solve",
    "sort_by",
    "sqrt",
    "stop_gradient",
    "struct",
    "subgroup_add",
    "subgroup_all",
    "subgroup_and",
    "subgroup_any",
    "subgroup_ballot",
    "subgroup_broadcast",
    "subgroup_exclusive_add",
    "subgroup_id",
    "subgroup_inclusive_add",
    "subgroup_lane",
    "subgroup_max",
    "subgroup_min",
    "subgroup_or",
    "subgroup_shuffle",
    "subgroup_shuffle_down",
    "subgroup_shuffle_up",
    "subgroup_shuffle_xor",
    "subgroup_size",
    "subgroup_xor",
    "svd",
    "take",
    "trace",
    "u8",
    "u32",
    "u64",
    "unordered",
    "using",
    "uvec2",
    "uvec3",
    "uvec4",
    "value_and_grad",
    "vec2",
    "vec3",
    "vec4",
    "vertex",
    "vjp",
    "wait",
    "where",
    "workspace",
    "zeros",
    "zeros_like",
]
