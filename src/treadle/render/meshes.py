"""`td.Mesh`, `td.quad` and `td.draw`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle import ir
from treadle.frontend import ParameterSpec
from treadle.graph.pipelines import INSTANCES, VEC2, Blend, RenderPipeline, ShaderStage
from treadle.lang.types import ArrayType, TupleType, ValueType, VectorType, scalar_type
from treadle.render.drawings import drawing_for, operands_for, submit
from treadle.render.pixels import pixels_of
from treadle.render.shaders import Fragment, Shader, Vertex
from treadle.runtime import host_arrays, queue
from treadle.runtime.arguments import Binding
from treadle.runtime.creation import resident
from treadle.runtime.kernels import subject_of
from treadle.runtime.residents import Resident, adopted
from treadle.runtime.scalars import Scalar, as_snapshot
from treadle.structured.counts import is_resident, parts
from treadle.symbolic import evaluate

if TYPE_CHECKING:
    from treadle.render.canvases import Canvas

_I32 = scalar_type(ir.I32)
_INDICES = ArrayType(_I32, 1)
_INSTANCE_COUNT = (ParameterSpec("instances", _I32),)


class Mesh:
    """Triangles: three positions each, or three `indices` into the positions.

    `positions` has the shape `(n, 2)`, `(n, 3)` or `(n, 4)`. An array is copied, while a Resident of f32
    is drawn as it is at each draw. The indices are read and checked once.
    """

    def __init__(self, positions: Any, indices: Any = None) -> None:
        self._positions = _positions_of(positions)
        self._indices: Resident | None = None
        self._needed = 0
        """How many positions the indices call for."""
        if indices is not None:
            numbers = _on_host(indices)
            if numbers.size and numbers.dtype.kind not in "iu":
                raise TypeError(
                    f"a mesh's indices must be integers, not {numbers.dtype}; convert them with astype()"
                )
            if numbers.size % 3 or numbers.shape[1:] not in ((), (3,)):
                raise ValueError(
                    f"a mesh's indices must come in threes, but they have the shape {numbers.shape}"
                )
            if numbers.size and numbers.min() < 0:
                raise ValueError(f"a mesh's indices cannot be negative, but one is {numbers.min()}")
            self._needed = int(numbers.max()) + 1 if numbers.size else 0
            self._position_type(has_indices=True)
            self._indices = resident(numbers.reshape(-1), np.int32)
        self._position_type(has_indices=indices is not None)

    def __repr__(self) -> str:
        corners = len(self._positions if self._indices is None else self._indices)
        return f"Mesh({corners // 3} triangles)"

    def _position_type(self, *, has_indices: bool) -> VectorType:
        """Checks the positions, whose shape a `write()` may have changed."""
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
        return VectorType(ir.F32, shape[1])

    def _bind(self) -> tuple[ValueType, Binding]:
        """Returns the type of a position, and the mesh's arrays as operands."""
        position = self._position_type(has_indices=self._indices is not None)
        parameters = [ParameterSpec("positions", ArrayType(position, 1)), ParameterSpec("indices", _INDICES)]
        arrays = [self._positions] if self._indices is None else [self._positions, self._indices]
        return position, Binding("the mesh", parameters[: len(arrays)], arrays)


def _on_host(given: Any) -> Any:
    """Converts anything to a NumPy array, but refuses a masked one."""
    return host_arrays.view_of(np.asanyarray(adopted(given)))


def _positions_of(given: Any) -> Resident:
    if not is_resident(given):
        corners = _on_host(given)
        is_in_threes = corners.ndim == 3 and corners.shape[1] == 3
        return resident(corners.reshape(-1, corners.shape[2]) if is_in_threes else corners, np.float32)
    elements, count = parts(given)
    if count is not None:
        raise TypeError(
            "a mesh's positions cannot have a count; pass the list in `args`, and draw one instance for each "
            "of its elements with `instances=`"
        )
    return elements


class _Quad(Mesh):
    """The class of `td.quad`. The vertex stage computes its corners, so it needs no memory."""

    def __init__(self) -> None:
        pass

    def __repr__(self) -> str:
        return "td.quad"

    def __reduce__(self) -> str:
        return "quad"

    def _bind(self) -> tuple[ValueType, Binding]:
        return VEC2, Binding("the mesh", (), ())


quad: Mesh = _Quad()
"""Two triangles that span -1 to 1."""


def draw(
    canvas: Canvas,
    vertex: Vertex,
    fragment: Fragment,
    mesh: Mesh = quad,
    instances: Any = 1,
    blend: Blend = None,
    args: Mapping[str, Any] | None = None,
) -> None:
    """Draws instances of a mesh, in order. `args` gives the further parameters of both functions by name.

    `instances` is an integer, an integer Scalar or a `td.Count`. `blend` is None, `"alpha"` or `"add"`.
    """
    pixels = pixels_of(canvas, "the first argument of td.draw()")
    for name, given, kind, remedy in (
        ("vertex", vertex, Vertex, "a function marked @td.vertex"),
        ("fragment", fragment, Fragment, "a function marked @td.fragment"),
        ("mesh", mesh, Mesh, "td.quad or a td.Mesh(positions, indices)"),
        ("args", {} if args is None else args, Mapping, "a dict of the functions' parameters by name"),
    ):
        if not isinstance(given, kind):
            shown = (
                subject_of(given) if isinstance(given, Shader) else f"a value of type {type(given).__name__}"
            )
            raise TypeError(f"td.draw(), parameter `{name}`: expected {remedy}, but got {shown}")
    if not (blend is None or (isinstance(blend, str) and blend in ("alpha", "add"))):
        raise ValueError(f'blend must be None, "alpha" or "add", not {blend!r}')
    with queue.LOCK:
        position, shape = mesh._bind()
        (placing, placed), (shading, shaded) = _bind_functions(vertex, fragment, position, args or {})
        positions, indices, *_ = (*shape.types, None, None)
        name = f"{vertex.py_func.__name__} + {fragment.py_func.__name__}"
        pipeline = RenderPipeline(name, shading, placing, positions, indices, blend)
        operands = operands_for(pixels, shape, placed, shaded, instances=_bind_instances(instances))
        count, most = operands.numbers[INSTANCES], ir.I32.highest
        if isinstance(count, int) and count * evaluate(pipeline.corners, operands.numbers) > most:
            raise ValueError(f"a draw has at most {most:,} corners, over all its instances; split it")
        submit(drawing_for(pipeline), operands)


def _bind_functions(
    vertex: Vertex, fragment: Fragment, position: ValueType, args: Mapping[str, Any]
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

    def bind(shader: Shader, inputs: tuple[ValueType, ...]) -> tuple[ShaderStage, Binding]:
        own = {name: args[name] for name in shader.further_names if name in args}
        # Arguments that are complete and in order need no slow matching with the signature.
        is_complete = len(own) == len(shader.further_names)
        return shader.bind(inputs, tuple(own.values()), {}) if is_complete else shader.bind(inputs, (), own)

    placing, placed = bind(vertex, inputs)
    assert isinstance(placing.result, TupleType)
    varying = placing.result.items[1]
    if (taken := fragment.input_types(varying)) != (varying,):
        raise TypeError(
            f"{subject_of(vertex)} gives the varying as {varying}, but {subject_of(fragment)} takes "
            f"{taken[0]} first; make them the same"
        )
    return (placing, placed), bind(fragment, taken)


def _bind_instances(instances: Any) -> Binding:
    instances = as_snapshot(instances)
    binding = Binding("td.draw()", _INSTANCE_COUNT, [instances])
    if not isinstance(instances, Scalar) and binding.numbers[0] < 0:
        raise ValueError(f"the number of instances cannot be negative, but it is {instances}")
    return binding
