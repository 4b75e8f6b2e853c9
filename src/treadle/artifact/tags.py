"""Every enumeration in the format. A tag is its position, so new ones go at the end and none ever moves."""

from __future__ import annotations

from treadle import ir
from treadle.backends.registry import HOST
from treadle.backends.webgpu.backend import WebGpuBackend

REVISION = 1

SCALARS = ("bool", "i32", "u32", "i64", "u64", "f32", "f64", "u8")
TYPES = ("number", "vector", "matrix", "fixed", "tuple", "struct", "encoded")
ENCODED = ("int8", "int16", "uint16", "float16", "complex64", "complex128")
SPACES = ("storage", "shared", "local")
ERRORS = ("IndexError", "AssertionError", "ValueError", "OverflowError", "UnboundLocalError", "TypeError")
OPERATIONS = (
    *("add", "sub", "mul", "div", "floordiv", "mod", "neg", "abs", "min", "max"),
    *("and", "or", "xor", "not", "shl", "shr", "popcount", "clz", "eq", "ne"),
    *("lt", "le", "sqrt", "fma", "floor", "ceil", "trunc", "rint", "select", "pick"),
    *("cast", "bitcast", "exp", "expm1", "log", "log1p", "log2", "log10", "erf", "sin"),
    *("cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "atan2", "hypot"),
    "pow",
)
ATOMICS = ("add", "sub", "min", "max", "and", "or", "xor", "exchange", "load", "compare_exchange", "sum")
MODES = (
    "range",
    "parallel",
    "unordered",
    "assumed",
    "plain",
    "quiet",
    "array",
    "tree",
    "steps",
    "ordered",
    "scatter",
    "required",
)
NESTS = ("none", "syntax", "axis")
STATEMENTS = (
    *("constant", "operation", "get", "set", "load", "store", "atomic", "fresh", "bound", "check"),
    *("if", "for", "loop", "break", "continue", "barrier", "workgroups", "check_showing"),
)
VALUES = ("constant", "operation", "captured", "held")
CAPTURES = ("array", "canvas")
MEMORIES = ("argument", "captured", "temporary", "slot")
NODES = (
    *("call", "draw", "clear", "birth", "carry", "break", "continue", "branch", "loop", "program"),
    "operation",
)
LOWERINGS = ("auto", "unroll", "dynamic")
BLENDS = ("none", "alpha", "add")
TIERS = ANY, CPU, WEBGPU = "any", HOST.name, WebGpuBackend.name
"""A file has one form of a plan for any tier, or one each for these two."""
PARAMETERS = ("positional_only", "positional_or_keyword", "var_positional", "keyword_only", "var_keyword")
PARTS = (
    *("none", "bool", "int", "float", "str", "value", "named", "array", "scalar", "tuple"),
    *("list", "dict", "namedtuple", "dataclass", "object", "workspace", "atomics", "append_list", "counted"),
    *("count", "counter", "canvas", "texture", "mesh"),
)

SCALAR_TYPES = {scalar.name: scalar for scalar in ir.BY_DTYPE.values()}
