"""What kernels leave out is a `CompileError` with the author's line, a caret and a remedy."""

import dataclasses
import functools
import importlib.util
import textwrap
import types

import numpy as np
import pytest

import treadle as td
from tests.samples import total
from treadle import Array, f32

HEAD = """\
import math, random
import numpy as np
import treadle as td
from treadle import Array, Array2D, f32, i32, u32, vec3

TABLE = np.zeros(3)

@td.struct
class Point:
    x: f32

def factorial(n):
    return 1 if n < 2 else n * factorial(n - 1)

def nudge(point):
    point.x += 1

def clear(items):
    for k in range(len(items)):
        items[k] = 0

def prompt(x):
    input(x)

@td.kernel
def refused(x: Array[f32], n: Array[i32], u: u32, raw: Array2D[td.u8], points: Array[Point]):
    for i in range(len(x)):
"""

# A loop's body, the text under the caret, a part of the cause, and a part of the remedy.
REFUSALS = [
    ("x[i] = sum([k for k in range(3)])", "[k for k in range(3)]", "comprehension", "`for` loop"),
    ("y = {1: 2}", "{1: 2}", "dict", "struct"),
    ("y = f'{i}'", "f'{i}'", "f-string", "plain string"),
    ("x[i] = 1j", "x[i]", "complex", ".real"),
    ("yield i", "yield i", "yield", "array"),
    ("try:\n    pass\nfinally:\n    pass", "try:", "try", "`if`"),
    ("with open('f'):\n    pass", "with open('f'):", "with", "outside"),
    ("match i:\n    case 1:\n        pass", "match i:", "match", "elif"),
    ("global G", "global G", "global", "array"),
    ("import os", "import os", "import", "top of the file"),
    ("class C:\n    pass", "class C:", "class", "struct"),
    ("del i", "del i", "del", "Remove"),
    ("x[i] = np.random.rand()", "np.random.rand()", "rand", "td.random"),
    ("x[i] = random.random()", "random.random()", "random", "td.random"),
    ("x[i] = random.uniform(0, 1)", "random.uniform(0, 1)", "uniform", "td.random"),
    ("x[i] = math.ulp(x[i])", "math.ulp(x[i])", "ulp", "plain Python"),
    ("x[i] = math.sqroot(2)", "math.sqroot", "sqroot", "name"),
    ("x[i] = math.sqrt(1, 2)", "math.sqrt(1, 2)", "too many", "arguments"),
    ("y = str(i)", "str(i)", "str", "kernel language"),
    ("x[i] = missing", "missing", "not defined", "Define"),
    ("x[i] = TABLE[i]", "TABLE", "captured array", "argument"),
    ("x[i] = factorial(i)", "factorial(n - 1)", "recursion", "loop"),
    ("x[i] = factorial()", "factorial()", "missing", "parameters"),
    ("x[i] = later\nlater = later", "later", "before it is assigned", "Give it a value"),
    ("n[i] = x[i]", "n[i]", "needs a cast", "td.i32("),
    ("n[i] += 0.5", "n[i]", "needs a cast", "td.i32("),
    ("k = n[i]\nk /= 2", "k", "needs a cast", "td.i32("),
    ("n[i] = n[i] + u", "n[i] + u", "i32 and u32", "td.u32("),
    ("raw[i, 0] = n[i]", "raw[i, 0]", "needs a cast", "td.u8("),
    ("n[i] += 1 << 40", "n[i] += 1 << 40", "does not fit i32", "Cast"),
    ("x[i] = x[i / 2]", "x[i / 2]", "must be an integer", "//"),
    ("x[i] = x[i, 0]", "x[i, 0]", "too many", "Give it 1"),
    ("x[i] = x[i] << 1", "x[i] << 1", "integers", "bitcast"),
    ("y = [1.0]\ny.append(2.0)", "y.append", "append", "td.local"),
    ("x[i] = vec3(1, 2)", "vec3(1, 2)", "3 components", "swizzle"),
    ("x[i] = vec3(1)", "x[i]", "cannot hold vec3", "f32"),
    ("x[i] = vec3(1).w", "vec3(1).w", "no component", "xyz"),
    ("x[i] = vec3(1)[3]", "vec3(1)[3]", "out of range", "0 to 2"),
    ("x[i] = vec3(1).norm()", "vec3(1).norm", "norm", "td.length"),
    ("y = vec3(1) + td.vec2(1)", "vec3(1) + td.vec2(1)", "vec3 and vec2", "same type"),
    ("v = vec3(1)\nv.xx = 2", "v.xx", "twice", "once"),
    ("if vec3(1) > 0:\n    pass", "vec3(1) > 0", "neither true nor false", "any("),
    ("x[i] = points[i].y", "points[i].y", "no attribute", "fields are x"),
    ("points[i] = Point()", "Point()", "missing", "fields are x"),
    ("p = points[i]\np.x = 1", "p.x", "would be lost", "Store `p` back"),
    ("for p in points:\n    p.x *= 2", "p.x", "would be lost", "Store `p` back"),
    ("nudge(points[i])", "point.x", "would be lost", "return it"),
    ("clear(td.local(f32, 4))", "items[k]", "would be lost", "return it"),
    ("def order(s):\n    s[0] = min(s)\norder([x[i], 1])", "s[0]", "would be lost", "return it"),
    ("y = td.local(f32, i)", "td.local(f32, i)", "constant", "literal"),
    ("for k in range(x[i]):\n    pass", "range(x[i])", "integers", "int("),
    ("for k in range(0, 9, 0):\n    pass", "range(0, 9, 0)", "step", "positive"),
    ("for k in i:\n    pass", "i", "cannot run over", "range(n)"),
    ("a, b = x.shape", "a, b", "unpacked", "Give it 1"),
    ("y = 1.0\nif x[i] > 0:\n    y = 'a'\nx[i] = y", "y", "cannot hold", "f32"),
    ("y = x if x[i] > 0 else n", "x if x[i] > 0 else n", "another rank or dtype", "astype"),
]


def refusal(folder, text):
    path = folder / "author.py"
    path.write_text(text, encoding="utf-8")
    spec = importlib.util.spec_from_file_location("author", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    arguments = (
        np.zeros(1, f32),
        np.zeros(1, "i4"),
        0,
        np.zeros((1, 1), "u1"),
        np.zeros(1, module.Point.dtype),
    )
    with pytest.raises(td.CompileError) as caught:
        module.refused(*arguments)
    assert caught.value.__cause__ is None
    return caught.value


def in_a_loop(body):
    return HEAD + textwrap.indent(body, " " * 8) + "\n"


@pytest.mark.parametrize(("body", "marked", "cause", "remedy"), REFUSALS, ids=[row[0] for row in REFUSALS])
def test_refusals(tmp_path, body, marked, cause, remedy):
    text = in_a_loop(body)
    error = refusal(tmp_path, text)
    assert cause in error.message
    assert remedy in error.remedy
    assert (error.span.text, error.span.source) == (marked, text.splitlines()[error.span.line - 1])
    assert error.span.outermost.line > HEAD.count("\n")


def test_the_whole_text_of_an_error_in_a_helper(tmp_path):
    assert str(refusal(tmp_path, in_a_loop("größe = prompt(i)"))).splitlines() == [
        "`input` is not available in a kernel",
        f'  File "{tmp_path / "author.py"}", line 23',
        "    input(x)",
        "    ^^^^^^^^",
        "  called from",
        f'  File "{tmp_path / "author.py"}", line 28',
        "    größe = prompt(i)",
        "            ^^^^^^^^^",
        "Use a function of the kernel language, such as `math.sqrt`, or write it in plain Python.",
    ]


def test_very_deep_nesting_is_refused(tmp_path):
    error = refusal(tmp_path, in_a_loop("x[i] = " + " if x[i] > 0 else ".join(["x[0]"] * 400)))
    assert "too deeply" in error.message


def method(self, x: f32): ...
def unknown(x: str): ...
def bare(x: Array): ...
def numpy_array(x: np.ndarray): ...
def half(x: Array[np.str_]): ...
def undefined(x: "Missing"): ...  # noqa: F821
def variadic(*x: f32): ...
def returns_nothing(x: f32) -> f32: ...


def returns_something(x: f32) -> None:
    return x


def returns_a_float(x: f32) -> int:
    return x


def returns_sometimes(x: f32):
    if x > 0:
        return x


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (method, "staticmethod"),
        (functools.wraps(half)(lambda *args: None), "below its other decorators"),
        (unknown, "str is not a kernel type"),
        (bare, "needs an element type"),
        (numpy_array, r"Array\[f32\]"),
        (half, "<U0"),
        (undefined, "Missing"),
        (variadic, "any number"),
        (returns_nothing, "returns nothing"),
        (returns_something, "declared as None"),
        (returns_a_float, "needs a cast"),
        (returns_sometimes, "on some paths"),
    ],
)
def test_bad_signatures_are_refused_at_the_first_call(function, text):
    kernel = td.kernel(function)
    with pytest.raises(td.CompileError, match=text) as caught:
        kernel(1.0)
    assert caught.value.span.file == __file__
    assert caught.value.remedy


def test_a_function_without_source():
    scope = {"f32": f32}
    exec("def lost(x: f32) -> f32: return x", scope)
    with pytest.raises(td.CompileError, match="no source"):
        td.kernel(scope["lost"])(1.0)


def test_a_kernel_compiles_once_the_cause_is_gone():
    @td.kernel
    def late(x: f32) -> f32:
        return helper(x)

    with pytest.raises(td.CompileError, match="`helper` is not defined"):
        late(1.0)
    helper = abs
    assert late(-2.0) == 2


@pytest.mark.parametrize(
    ("function", "remedy"),
    [
        (td.sum, "Use `np.sum`"),
        (td.inclusive_scan, "Use `np.cumsum`"),
        (td.zeros_like, "Use `np.zeros_like`"),
        (td.resident, "from a @td.program"),
        (td.grad(total), "from a @td.program"),
    ],
)
def test_a_function_for_the_host_is_refused_at_the_authors_line(function, remedy):
    @td.jit
    def mistaken(x):
        return function(x)

    with pytest.raises(td.CompileError, match="cannot be called in compiled code") as caught:
        mistaken(np.ones(3, np.float32))
    assert caught.value.span.text == "function(x)" and remedy in caught.value.remedy


class Doubled:
    def __init__(self, function):
        functools.update_wrapper(self, function)

    def __call__(self, x):
        return 2 * self.__wrapped__(x)


def test_a_wrapper_object_is_compiled_with_its_own_call():
    @Doubled
    def successor(x):
        return x + 1

    @td.program
    def unchanged(x):
        return x

    @td.jit
    def both(x):
        return successor(unchanged(x))

    assert both(3) == 8


def test_arithmetic_on_a_resident_names_the_remedy():
    r = td.zeros(3)
    for mistake in (lambda: r * 2, lambda: 1.5 - r, lambda: r @ r):
        with pytest.raises(TypeError, match=r"under @td\.jit"):
            mistake()


STATE = types.SimpleNamespace(u=np.ones(3), by_name={"u": np.ones(3)})


def rebinds_an_attribute():
    STATE.u = STATE.u * 2


def rebinds_an_item():
    STATE.by_name["u"], _ = STATE.u, 0


def appends():
    out = []
    out.append(1.0)


def adds_arrays_to_zero():
    return sum(STATE.u * k for k in range(3))


@dataclasses.dataclass
class Halved:
    r: float = dataclasses.field(compare=False)

    def __init__(self, r):
        self.r = r / 2


@dataclasses.dataclass
class Labelled:
    label: float = dataclasses.field(compare=False)


MATRIX = np.ones((2, 2)).view(np.matrix)


@pytest.mark.parametrize(
    ("function", "remedy"),
    [
        (lambda: Halved(4.0).r, "Make it on the host"),
        (lambda: Labelled(1.0) == Labelled(2.0), "Compare the fields"),
        (lambda: (MATRIX * MATRIX).sum(), "np.asarray"),
        (lambda: np.gradient(STATE.u > 0), "astype"),
        (rebinds_an_attribute, "`STATE.u[...] = `"),
        (rebinds_an_item, "`STATE.by_name['u'][...] = `"),
        (appends, "np.empty"),
        (adds_arrays_to_zero, "np.zeros_like"),
    ],
)
def test_a_habit_of_numpy_code_that_cannot_compile_names_its_remedy(function, remedy):
    with pytest.raises(td.CompileError) as caught:
        td.jit(function)()
    assert remedy in caught.value.remedy
    assert STATE.u.tolist() == STATE.by_name["u"].tolist() == [1, 1, 1]


def test_a_captured_objects_array_may_be_changed_in_place():
    state = types.SimpleNamespace(u=np.ones(2), by_name={"z": np.ones(2, complex)})

    def changes():
        state.u += 1
        state.u[...] = state.u * 2
        state.by_name["z"].imag = state.u

    td.jit(td.jit(changes))()
    assert state.by_name["z"].tolist() == [1 + 4j] * 2


def test_a_captured_objects_property_sees_what_the_function_changes():
    class Pond:
        u = np.ones(4)

        @property
        def energy(self):
            return (self.u**2).sum()

    pond = Pond()

    @td.jit
    def energies():
        found = np.empty(2)
        for i in range(2):
            pond.u[...] *= 0.5
            found[i] = pond.energy
        return found

    assert energies().tolist() == [1, 0.25]
    assert energies().tolist() == [1 / 16, 1 / 64]


def test_a_dict_argument_names_the_remedy():
    with pytest.raises(TypeError, match=r"`x`: a dict cannot be passed.*@dataclass"):
        td.jit(lambda x: x)({"rate": 0.5})
