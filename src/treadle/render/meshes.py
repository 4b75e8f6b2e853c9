"""`td.Mesh`, `td.quad` and `td.draw`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle import ir
from treadle.frontend import ParameterSpec
from treadle.graph.pipelines import INSTANCES, VEC2, Blend, RenderPipeline, ShaderStage
from treadle.lang import parallel
from treadle.lang.markers import i32, i64
from treadle.lang.types import ArrayType, TupleType, ValueType, VectorType, resolve_value, scalar_type
from treadle.render.drawings import drawing_for, operands_for, submit
from treadle.render.pixels import pixels_of
from treadle.render.shaders import Fragment, Shader, Vertex
from treadle.runtime import host_arrays, queue
from treadle.runtime.arguments import Binding
from treadle.runtime.creation import resident, zeros
from treadle.runtime.kernels import kernel, subject_of
from treadle.runtime.residents import Resident, adopted
from treadle.runtime.scalars import Scalar, as_snapshot
from treadle.structured.counts import is_resident, parts
from treadle.symbolic import evaluate

if TYPE_CHECKING:
    from treadle.render.canvases import Canvas

_I32 = scalar_type(ir.I32)
_INSTANCE_COUNT = (ParameterSpec("instances", _I32),)
_NARROWED = {"f": np.float32, "i": np.int32, "u": np.uint32}


class Mesh:
    """Triangles for `td.draw`. Each three `positions`, or each three `indices` into them, make one.

    `positions` has the shape `(n, 2)`, `(n, 3)` or `(n, 4)`. `attributes` is a dict of further arrays with
    `n` elements each. A vertex's element goes to the vertex function's parameter of the same name.

    A host array is copied, while a Resident is drawn with the contents that it has at each draw.
    """

    _attributes: Mapping[str, Resident] = MappingProxyType({})
    _has_live_indices = False
    """A mesh that an earlier release pickled lacks these two."""

    def __init__(
        self, positions: Any, indices: Any = None, attributes: Mapping[str, Any] | None = None
    ) -> None:
        self._positions = _positions_of(positions)
        self._attributes = _attributes_of({} if attributes is None else attributes)
        self._indices: Resident | None = None
        self._needed = 0
        """How many positions the indices call for, if the host has seen them."""
        if is_resident(indices):
            self._indices, self._has_live_indices = _whole(indices, "indices"), True
        elif indices is not None:
            _check_indices(numbers := _on_host(indices))
            if numbers.size and numbers.min() < 0:
                raise ValueError(f"a mesh's indices cannot be negative, but one is {numbers.min()}")
            self._needed = int(numbers.max()) + 1 if numbers.size else 0
            self._check_positions(has_indices=True)
            self._indices = resident(numbers.reshape(-1), np.int32)
        self._check()

    def __repr__(self) -> str:
        corners = len(self._positions) if self._indices is None else self._indices.size
        return f"Mesh({corners // 3} triangles)"

    def _check_positions(self, *, has_indices: bool) -> None:
        shape, dtype = self._positions.shape, self._positions.dtype
        if dtype != np.float32:
            raise TypeError(
                f"a mesh's Resident must hold f32, not {dtype}; pass td.resident(positions, td.f32)"
            )
        if shape[1:] not in ((2,), (3,), (4,)):
            raise ValueError(f"a mesh's positions must have the shape (n, 2), (n, 3) or (n, 4), not {shape}")
        if not has_indices and shape[0] % 3:
            raise ValueError(
                f"{shape[0]} positions are not whole triangles; give three for each, or pass indices"
            )
        if self._needed > shape[0]:
            raise ValueError(
                f"the index {self._needed - 1} is out of range for a mesh of {shape[0]} positions"
            )

    def _check(self) -> VectorType:
        """Checks the arrays, whose shapes a `write()` may have changed. Returns the type of a position."""
        self._check_positions(has_indices=self._indices is not None)
        count, components = self._positions.shape
        if self._has_live_indices:
            _check_indices(self._indices)
        for name, values in self._attributes.items():
            if len(values) != count:
                raise ValueError(
                    f"the attribute {name!r} has {len(values)} elements, but the mesh has {count} positions; "
                    "give one for each position"
                )
        return VectorType(ir.F32, components)

    def _bind(self, attributes: Sequence[str]) -> tuple[ValueType, Binding]:
        """Returns the type of a position, and as operands the positions, the indices and these attributes."""
        position = self._check()
        arrays: list[tuple[str, ValueType, Resident]] = [("positions", position, self._positions)]
        if (indices := self._indices) is not None:
            flat = indices if indices.ndim == 1 else indices.reshape(-1)
            if flat.dtype.itemsize == 8:
                # Not every tier that draws has numbers of 64 bits.
                _narrow(wide := flat, flat := zeros(len(wide), np.int32))
            arrays.append(("indices", _element_of(flat), flat))
        arrays += ((name, _element_of(self._attributes[name]), self._attributes[name]) for name in attributes)
        parameters = [ParameterSpec(name, ArrayType(element, 1)) for name, element, _ in arrays]
        return position, Binding("the mesh", parameters, [x for _, _, x in arrays], copies_slices=True)


@kernel
def _narrow(wide: Any, narrow: Any) -> None:
    """An index that does not fit stays out of range."""
    for i in parallel(len(narrow)):
        narrow[i] = i32(min(max(i64(wide[i]), -(2**31)), 2**31 - 1))


def _element_of(array: Resident) -> ValueType:
    return resolve_value(np.dtype((array.dtype, array.shape[1:])))


def _check_indices(indices: Any) -> None:
    if indices.size and indices.dtype.kind not in "iu":
        raise TypeError(f"a mesh's indices must be integers, not {indices.dtype}; convert them with astype()")
    if indices.size % 3 or indices.shape[1:] not in ((), (3,)):
        raise ValueError(f"a mesh's indices must come in threes, but they have the shape {indices.shape}")


def _on_host(given: Any) -> Any:
    """Converts anything to a NumPy array, but refuses a masked one."""
    return host_arrays.view_of(np.asanyarray(adopted(given)))


def _whole(given: Any, part: str) -> Resident:
    elements, count = parts(given)
    if count is not None:
        raise TypeError(
            f"a mesh's {part} cannot have a count; pass the list in `args`, and draw one instance for each "
            "of its elements with `instances=`"
        )
    return elements


def _positions_of(given: Any) -> Resident:
    if is_resident(given):
        return _whole(given, "positions")
    corners = _on_host(given)
    is_in_threes = corners.ndim == 3 and corners.shape[1] == 3
    return resident(corners.reshape(-1, corners.shape[2]) if is_in_threes else corners, np.float32)


def _attributes_of(given: Any) -> dict[str, Resident]:
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise TypeError(
            "a mesh's `attributes` must be a dict of arrays, by the names of the vertex function's parameters"
        )
    return {name: _attribute_of(name, values) for name, values in given.items()}


def _attribute_of(name: str, given: Any) -> Resident:
    """An array is copied in 32 bits, as the positions are."""
    if is_resident(given):
        return _whole(given, "attributes")
    values = _on_host(given)
    if values is None or not values.ndim or values.dtype.kind not in "biufV":
        raise TypeError(
            f"the attribute {name!r} must be an array of real numbers or of structs, with one element for "
            "each position; pass what all vertices share in `args`"
        )
    return resident(values, _NARROWED.get(values.dtype.kind))


class _Quad(Mesh):
    """The class of `td.quad`. The vertex stage computes its corners, so it needs no memory."""

    def __init__(self) -> None:
        pass

    def __repr__(self) -> str:
        return "td.quad"

    def __reduce__(self) -> str:
        return "quad"

    def _bind(self, attributes: Sequence[str]) -> tuple[ValueType, Binding]:
        return VEC2, Binding("the mesh", (), ())


quad: Mesh = _Quad()
"""The `td.Mesh` of two triangles that span -1 to 1 in x and y."""


def draw(
    canvas: Canvas,
    vertex: Vertex,
    fragment: Fragment,
    mesh: Mesh = quad,
    instances: Any = 1,
    blend: Blend = None,
    args: Mapping[str, Any] | None = None,
    *,
    depth: bool = False,
) -> None:
    """Draws instances of a mesh on a canvas, in order. The draw is queued, as a kernel's call is.

    - `vertex` is a function under `@td.vertex`, which places each corner.
    - `fragment` is a function under `@td.fragment`, which colours each pixel.
    - `instances` is an integer, an integer Scalar or a `td.Count`.
    - `blend` is None to replace the pixel, `"alpha"` to mix by the new alpha, or `"add"` to add to the pixel.
    - `args` is a dict with the further parameters of both functions, by name.
    - With `depth=True`, a fragment is skipped where such a draw has put a nearer one since the canvas was
      cleared.

    A failure in either function marks the canvas, so that reading it raises the error until `clear()`.
    """
    pixels = pixels_of(canvas, "the first argument of td.draw()")
    for name, given, kind, remedy in (
        ("vertex", vertex, Vertex, "a function marked @td.vertex"),
        ("fragment", fragment, Fragment, "a function marked @td.fragment"),
        ("mesh", mesh, Mesh, "td.quad or a td.Mesh(positions, indices)"),
        ("args", {} if args is None else args, Mapping, "a dict of the functions' parameters by name"),
        ("depth", depth, (bool, np.bool_), "True or False"),
    ):
        if not isinstance(given, kind):
            shown = (
                subject_of(given) if isinstance(given, Shader) else f"a value of type {type(given).__name__}"
            )
            raise TypeError(f"td.draw(), parameter `{name}`: expected {remedy}, but got {shown}")
    if not (blend is None or (isinstance(blend, str) and blend in ("alpha", "add"))):
        raise ValueError(f'blend must be None, "alpha" or "add", not {blend!r}')
    with queue.LOCK:
        used = [name for name in vertex.further_names if name in mesh._attributes]
        position, shape = mesh._bind(used)
        positions, indices, *_ = (*shape.types[: len(shape.types) - len(used)], None, None)
        stored = dict(zip(used, shape.types[len(shape.types) - len(used) :], strict=True))
        (placing, placed), (shading, shaded) = _bind_functions(vertex, fragment, position, stored, args or {})
        pipeline = RenderPipeline(
            f"{vertex.py_func.__name__} + {fragment.py_func.__name__}",
            shading,
            placing,
            positions,
            indices,
            blend,
            "test" if depth else None,
            tuple(stored.values()),
            mesh._has_live_indices,
        )
        if depth:
            # A clear that was recorded before this draw must find them too.
            pixels.require_depths()
        operands = operands_for(pixels, shape, placed, shaded, instances=_bind_instances(instances))
        count, most = operands.numbers[INSTANCES], ir.I32.highest
        if isinstance(count, int) and count * evaluate(pipeline.corners, operands.numbers) > most:
            raise ValueError(f"a draw has at most {most:,} corners, over all its instances; split it")
        submit(drawing_for(pipeline), operands)


def _bind_functions(
    vertex: Vertex,
    fragment: Fragment,
    position: ValueType,
    stored: Mapping[str, Any],
    args: Mapping[str, Any],
) -> tuple[tuple[ShaderStage, Binding], tuple[ShaderStage, Binding]]:
    inputs = vertex.input_types(position, _I32)
    if inputs[0].count < position.count:
        raise TypeError(
            f"{subject_of(vertex)} takes its position as {inputs[0]}, but the mesh's are {position}; "
            "change the annotation"
        )
    names = dict.fromkeys(vertex.further_names + fragment.further_names)
    for name in args:
        if name not in names:
            raise TypeError(
                f"td.draw(): `args` has {name!r}, which neither {subject_of(vertex)} nor "
                f"{subject_of(fragment)} takes; their further parameters are ({', '.join(names)})"
            )
        if name in stored:
            raise TypeError(
                f"td.draw(): {name!r} is both in `args` and among the mesh's attributes; rename one"
            )

    def bind(
        shader: Shader, inputs: tuple[ValueType, ...], attributes: Mapping[str, ValueType]
    ) -> tuple[ShaderStage, Binding]:
        own = {name: args[name] for name in shader.further_names if name in args}
        # Arguments that are complete and in order need no slow matching with the signature.
        if len(own) == len(shader.further_names):
            return shader.bind(inputs, tuple(own.values()), {})
        return shader.bind(inputs, (), own, attributes)

    attributes = {name: vertex.attribute_type(name, array.element) for name, array in stored.items()}
    placing, placed = bind(vertex, inputs, attributes)
    assert isinstance(placing.result, TupleType)
    varying = placing.result.items[1]
    if (taken := fragment.input_types(varying)) != (varying,):
        raise TypeError(
            f"{subject_of(vertex)} gives the varying as {varying}, but {subject_of(fragment)} takes "
            f"{taken[0]} first; make them the same"
        )
    return (placing, placed), bind(fragment, taken, {})


def _bind_instances(instances: Any) -> Binding:
    instances = as_snapshot(instances)
    binding = Binding("td.draw()", _INSTANCE_COUNT, [instances])
    if not isinstance(instances, Scalar) and binding.numbers[0] < 0:
        raise ValueError(f"the number of instances cannot be negative, but it is {instances}")
    return binding
