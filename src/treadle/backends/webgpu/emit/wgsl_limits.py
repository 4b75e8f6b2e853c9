"""The sizes past which a browser refuses a shader that native drivers take."""

from __future__ import annotations

from treadle import ir
from treadle.backends.webgpu.passes.shader import LoweredShader
from treadle.errors import Declined

_MOST_PRIVATE_BYTES = 1 << 16
"""Of one array that belongs to an invocation. It is Chromium's limit; WGSL itself guarantees only 8,192."""
_MOST_MEMBERS = 16383
"""Of a struct, such as the block of uniforms."""


def require_browser_sizes(shader: LoweredShader) -> None:
    """Raises `Declined`, so that the build fails and not the page."""
    function = shader.function
    for access in ir.walk(function.body):
        if isinstance(access, ir.Access) and access.buffer.space == "local":
            nbytes = int(ir.number_of(access.buffer.shape[0]) or 0) * access.buffer.itemsize
            line = f" at line {access.span.line}" if access.span else ""
            _require_private(f"the local array `{access.buffer.name}`{line}", nbytes)
    for value in ir.postorder(ir.roots(function.body)):
        if ir.is_op(value, "pick"):
            length = len(value.args) - 1
            _require_private(f"a table of {length:,} numbers", length * max(value.type.size, 4))
    if len(function.params) > _MOST_MEMBERS:
        raise Declined(
            f"it takes {len(function.params):,} numbers by value, and a browser allows {_MOST_MEMBERS:,}; "
            "pass an Array instead"
        )


def _require_private(subject: str, nbytes: int) -> None:
    if nbytes > _MOST_PRIVATE_BYTES:
        raise Declined(
            f"{subject} takes {nbytes:,} bytes, and a browser allows {_MOST_PRIVATE_BYTES:,}; "
            "make it smaller, or pass an Array in its place"
        )
