"""Helpers, lambdas, captured values, and the places where a kernel may be written."""

import functools
import importlib.util
import math
import sys
import textwrap
import types
from typing import NamedTuple

import numpy as np
import pytest

import treadle as td
from tests.oracle import agrees, floats
from tests.processes import run_python
from treadle import Array, Array2D, f32, i32

GAIN = 2


def mapping(function):
    @td.kernel
    def update(x: Array[f32]) -> None:
        for i in range(len(x)):
            x[i] = function(x[i])

    return update


def at_one(kernel):
    x = np.ones(1, f32)
    kernel(x)
    return x[0]


def affine(x, /, slope=2.0, *, offset=0.5):
    return slope * x + offset


def twice(function):
    return lambda x: function(function(x))


def polynomial(x, *coefficients, **options):
    total = 0.0
    for coefficient in coefficients:
        total = total * x + coefficient
    return affine(total, **options)


def split(x):
    if x < 0:
        return -1, -x
    return 1, x


def signed_root(x: f32) -> f32:
    """A docstring is no statement."""
    sign, size = split(x)
    return sign * np.sqrt(size)


def with_inner_functions(x):
    shift = x * 2

    def moved(y, by=1):
        return y + shift * by

    first = moved(x)
    shift = x * 3
    return first + moved(x, by=2) + (lambda: shift)()


def optional(x, limit=None, mode="double"):
    x = x * 2 if mode == "double" else x
    return x if limit is None else min(x, limit)


def logged(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        return function(*arguments) + 1

    return wrapper


class Settings(NamedTuple):
    gain: float
    taps: tuple[int, ...]


class Filter:
    gain = 3.0

    def __call__(self, x):
        return self.scaled(x) + 1

    def scaled(self, x):
        return self.gain * x


SETTINGS = Settings(0.25, (1, 2, 4))
TABLE = {"offset": 1.5}
FUNCTIONS = {
    "keywords": lambda x: affine(x) + affine(x, 3, offset=x) + affine(x, slope=-1),
    "functions as arguments": lambda x: twice(twice(affine))(x) + twice(lambda y: y * x)(x),
    "any number of arguments": lambda x: polynomial(x, 1, *(2, x), offset=3),
    "tuples and annotations": signed_root,
    "inner functions": with_inner_functions,
    "None and strings": lambda x: optional(x) + optional(x, 1.0, "plain"),
    "a decorator": logged(affine),
    "partial": functools.partial(affine, slope=7.0),
    "a callable object": Filter(),
    "a bound method": Filter().scaled,
    "captured containers": lambda x: x * SETTINGS.gain + SETTINGS.taps[int(abs(x)) % 3] + TABLE["offset"],
    "a named tuple made inside": lambda x: Settings(gain=x, taps=(1, 2)).gain + Settings(x, (x, 3))[1][0],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_any_plain_function_may_be_called(tier, name):
    agrees(mapping(FUNCTIONS[name]), floats(23))


def test_lambdas_on_one_line_are_told_apart(tier):
    functions = [lambda x: x + 1, lambda x: x + 2, (lambda k: lambda x: x + k)(3), lambda x: 5, lambda x: 6]
    assert [at_one(mapping(function)) for function in functions] == [2, 3, 4, 5, 6]


def test_helpers_take_arrays_and_rows_by_reference(tier):
    def total(row):
        result = 0.0
        for value in row:
            result += value
        return result

    def put(out, i, value):
        if value < 0:
            return
        out[i] = value

    @td.kernel
    def sums(x: Array2D[f32], out: Array[f32]) -> None:
        for i in range(len(x)):
            put(out, i, total(x[i]))

    agrees(sums, floats(20, 6), floats(20))


def test_a_kernel_calls_a_kernel_and_its_loop_is_parallel(tier):
    double = mapping(lambda x: 2 * x)

    @td.kernel
    def quadruple(x: Array[f32]) -> None:
        double(x)
        double(x)

    assert at_one(quadruple) == 4


def test_a_kernel_takes_keywords_and_defaults(tier):
    @td.kernel
    def shift(x: Array[f32], by: f32 = 2.0, *, times: i32 = 1) -> None:
        for i in range(len(x)):
            x[i] += by * times

    x = np.zeros(1, f32)
    shift(x)
    shift(times=3, x=x, by=10)
    assert x[0] == 32


def test_a_changed_global_is_seen(tier, monkeypatch):
    kernel = mapping(lambda x: x * GAIN)
    assert at_one(kernel) == 2
    for gain in (2.5, -0.0, 0.0, f32(3), True, 2):
        monkeypatch.setitem(globals(), "GAIN", gain)
        assert at_one(kernel).tobytes() == f32(gain).tobytes()


def test_changed_cells_attributes_and_items_are_seen(tier):
    gain, settings, taps, table, direction = 1, types.SimpleNamespace(k=0), [0], {"k": 0}, td.vec2(0)
    kernel = mapping(lambda x: x * gain + settings.k + sum(taps) + table["k"] + direction.y)
    assert at_one(kernel) == 1
    gain = 2
    assert at_one(kernel) == 2
    settings.k = 10
    assert at_one(kernel) == 12
    taps.append(100)
    assert at_one(kernel) == 112
    table["k"] = 1000
    assert at_one(kernel) == 1112
    direction.y = 0.5
    assert at_one(kernel) == 1112.5


def test_a_helper_of_a_helper_is_redefined(tier):
    def inner(x):
        return x + 1

    def outer(x):
        return 10 * inner(x)

    kernel = mapping(outer)
    assert at_one(kernel) == 20

    def inner(x):  # noqa: F811
        return x + 2

    assert at_one(kernel) == 30
    inner = math.sqrt  # noqa: F811
    assert at_one(kernel) == 10


def load(path, text):
    path.write_text(textwrap.dedent(text))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_postponed_annotations(tier, tmp_path):
    module = load(
        tmp_path / "postponed.py",
        """
        from __future__ import annotations
        import treadle as td

        def make(element):
            @td.struct
            class Pair:
                low: element
                high: element

            def width(pair: Pair) -> element:
                return pair.high - pair.low

            @td.kernel
            def update(x: td.Array[element]) -> None:
                for i in range(len(x)):
                    top: element = 5
                    x[i] = width(Pair(x[i], top))

            return update
        """,
    )
    assert at_one(module.make(f32)) == 4


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the syntax is new in Python 3.12")
def test_type_parameters_and_aliases(tmp_path):
    module = load(
        tmp_path / "generic.py",
        """
        import treadle as td

        type Gain = td.f32

        @td.kernel
        def update[T](x: td.Array[T], gain: Gain = 3) -> None:
            for i in range(len(x)):
                x[i] *= T(gain)
        """,
    )
    assert at_one(module.update) == 3


SCRIPT = """
import numpy as np, treadle as td

def helper(x):
    return x + 1

@td.kernel
def update(x: td.Array[td.f32]) -> None:
    for i in range(len(x)):
        x[i] = (lambda y: 10 * y)(helper(x[i]))

x = np.ones(1, np.float32)
"""


def test_a_file_that_is_edited_before_the_first_call(tmp_path):
    module = load(tmp_path / "edited.py", SCRIPT)
    (tmp_path / "edited.py").write_text(SCRIPT.replace("10 * y", "700 * y").replace("x + 1", "x + 55"))
    assert at_one(module.update) == 20


def test_ipython(cpu, tmp_path, monkeypatch):
    pytest.importorskip("IPython")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    cells = [SCRIPT, "update(x)", "def helper(x):\n    return x + 2", "%time update(x)", "print('is', x[0])"]
    program = f"""
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
for cell in {cells!r}:
    shell.run_cell(cell, store_history=True).raise_error()
"""
    assert run_python("-c", program, TREADLE_PREFER=cpu).stdout.endswith("is 220.0\n")


def test_a_timed_cell_of_ipython(cpu, tmp_path, monkeypatch):
    pytest.importorskip("IPython")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    timed = [f"%%time\n{SCRIPT}", "%%time\ndef helper(x):\n    return x + 2"]
    program = f"""
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
for cell in {[timed[0], "update(x)", timed[1], "update(x); print('is', x[0])"]!r}:
    shell.run_cell(cell, store_history=True).raise_error()
"""
    assert run_python("-c", program, TREADLE_PREFER=cpu).stdout.endswith("is 220.0\n")


def test_a_postponed_annotation_from_two_functions_out(tier, tmp_path):
    module = load(
        tmp_path / "nested.py",
        """
        from __future__ import annotations
        import treadle as td

        def make(element):
            def build():
                @td.kernel
                def update(x: td.Array[element]) -> None:
                    x[0] += 3

                return update

            return build()
        """,
    )
    assert at_one(module.make(f32)) == 4


def test_a_command_line_program():
    assert run_python("-c", SCRIPT + "update(x); print(x[0])", "an argument").stdout == "20.0\n"


@pytest.mark.skipif(sys.platform == "win32", reason="standard input has no name to read it by")
def test_a_file_on_standard_input(tmp_path):
    (tmp_path / "script").write_text(SCRIPT + "update(x); print(x[0])")
    with (tmp_path / "script").open() as file:
        assert run_python(stdin=file).stdout == "20.0\n"
