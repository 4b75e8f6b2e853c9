"""Whatever takes a host array refuses a masked one, as a kernel does, since it would ignore the mask."""

import numpy as np
import pytest

import treadle as td
from tests.recording.test_programs import total_of
from treadle import Array, f32, linalg, vec2, vec4

MASKED = np.ma.array(np.ones(3, f32), mask=[False, True, False])
INDICES = np.ma.array(np.arange(3, dtype=np.int32), mask=MASKED.mask)
PLAIN, MATRIX = np.ones(3, f32), np.eye(3, dtype=f32)


@td.program
def unannotated(x):
    return total_of(x)


@td.program
def annotated(x: Array[f32]):
    return total_of(x)


@td.program
def in_a_dict(arrays):
    return total_of(arrays["x"])


@td.program
def captures():
    return total_of(MASKED)


@td.program
def returns_it():
    return MASKED


@td.fragment
def shade(centre: vec2, x: Array[f32]) -> vec4:
    return vec4(x[0], 0.0, 0.0, 1.0)


USES = {
    "unannotated": lambda: unannotated(MASKED),
    "annotated": lambda: annotated(MASKED),
    "in_a_dict": lambda: in_a_dict({"x": MASKED}),
    "captured": captures,
    "returned": returns_it,
    "py_func": lambda: unannotated.py_func(MASKED),
    "plan": lambda: unannotated.plan(MASKED),
    "after_a_plain_one": lambda: (unannotated(PLAIN), unannotated(MASKED)),
    "cg_b": lambda: linalg.cg(MATRIX, MASKED),
    "cg_x0": lambda: linalg.cg(MATRIX, PLAIN, MASKED),
    "cg_a": lambda: linalg.cg(np.ma.masked_equal(MATRIX, 0), PLAIN),
    "csr": lambda: linalg.csr(np.ma.masked_equal(MATRIX, 0)),
    "spmv_x": lambda: linalg.spmv(MATRIX, MASKED, PLAIN.copy()),
    "spmv_out": lambda: linalg.spmv(MATRIX, PLAIN, MASKED.copy()),
    "resident": lambda: td.resident(MASKED),
    "copy": lambda: td.copy(MASKED),
    "write": lambda: td.zeros(3).write(MASKED),
    "fill": lambda: td.zeros((2, 3)).fill(MASKED),
    "sum": lambda: td.sum(MASKED),
    "sort": lambda: td.sort_by(MASKED),
    "sort_key": lambda: td.sort_by(PLAIN, key=MASKED),
    "scan": lambda: td.inclusive_scan(MASKED),
    "compact_keep": lambda: td.compact(PLAIN, MASKED > 0),
    "histogram": lambda: td.histogram(INDICES, 3),
    "scatter_add": lambda: td.scatter_add(PLAIN.copy(), INDICES, PLAIN),
    "mesh": lambda: td.Mesh(np.ma.masked_equal(MATRIX, 0)),
    "mesh_indices": lambda: td.Mesh(MATRIX, INDICES),
    "draw": lambda: shade.draw(td.Canvas(2, 2, "cpu"), MASKED),
    "texture": lambda: td.program(takes_an_image)(np.ma.masked_equal(np.zeros((1, 1, 4), np.uint8), 0)),
}


def takes_an_image(image: td.Texture):
    pass


@pytest.mark.parametrize("name", USES)
def test_a_masked_array_is_refused(cpu, name):
    with pytest.raises(TypeError, match="mask would be ignored"):
        USES[name]()
