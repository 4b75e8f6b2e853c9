"""NumPy's functions in a kernel: an argument that is accepted means what it means to NumPy."""

import ast
import inspect
import linecache

import numpy as np
import pytest

import treadle as td
from tests.oracle import agrees, floats
from treadle.frontend.arrays.numpy_calls import _signature, is_numpy
from treadle.frontend.registry import INTRINSICS

FUNCTIONS = {each.function.__name__: each.function for each in INTRINSICS.values() if is_numpy(each.function)}
UNITS = {np.dot: "v", np.matmul: "m", np.cross: "v", np.outer: "v", np.linalg.norm: "v"}
UNITS |= dict.fromkeys([np.transpose, np.trace, np.linalg.det, np.linalg.inv], "m")
ACCEPTED = {"clip": {"a_min", "a_max", "min", "max"}, "round": {"decimals"}, "around": {"decimals"}}


def kernel_of(expression, result="f32", **names):
    text = (
        f"def k(x: td.Array[td.f32], p: td.Array[bool], q: td.Array[bool], out: td.Array[{result}]):\n"
        "    for i in range(len(out)):\n"
        "        a, v, m = x[i], td.vec3(x[i], 1.5, -x[i]), td.mat2(x[i], 1.0, 2.0, 3.0)\n"
        f"        out[i] = {expression}\n"
    )
    file = f"<{expression}>"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    scope = {"td": td, "np": np, "f32": td.f32, "i32": td.i32, **names}
    exec(compile(ast.parse(text), file, "exec"), scope)
    return td.kernel(scope["k"])


def arguments(result="f32"):
    p, q = np.array([[0, 0, 1, 1] * 3, [0, 1, 0, 1] * 3], bool)
    # Sums of quarters are exact, so that the order in which NumPy adds them cannot show.
    return np.round(floats(12) * 4) / 4, p, q, np.zeros(12, {"f32": "f4", "i32": "i4", "bool": "?"}[result])


@pytest.mark.parametrize(
    "expression",
    [
        "np.clip(a, None, 1.5) + np.clip(a, -1, None) + np.clip(a, 2, 1)",
        "np.clip(a, a_min=-1.0, a_max=None) + np.clip(a=a, a_max=0.5, a_min=0.0)",
        "v.clip(0.0)[2] + v.clip(max=1.0)[1] + v.clip(None, 0.5)[0] + np.clip(v, None, 1.5)[0]",
        "np.round(a=a, decimals=1) + np.around(a, 0) + round(2.675, 2)",
        "np.sum(a=v, axis=None, keepdims=False) + np.linalg.norm(x=v, ord=None) + np.trace(m, 0)",
        "np.sum((v, v)) + np.max([v, -v * 3]) + np.min([[a, 1.0], [2.0, -a]]) + np.max(a)",
        "np.add((a, a), (a, a))[1] + np.multiply([a, a], 2)[1] + np.sqrt(a * a, where=True)",
        "np.dot(a=v, b=v) + np.cross(a=v, b=v * v)[0]",
    ],
)
def test_accepted_arguments_mean_the_same(tier, expression):
    agrees(kernel_of(expression), *arguments())


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_other_argument_is_refused_by_name(name):
    function = FUNCTIONS[name]
    parameters = list(_signature(function).parameters.values())
    named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    required = [UNITS.get(function, "a") for each in named if each.default is each.empty]
    options = [each for each in named[len(required) :] if each.name not in ACCEPTED.get(name, ())]
    calls = [(each.name, [*required, f"{each.name}=7"]) for each in options]
    following = named[len(required) : len(required) + 1]
    if following and following[0] in options and following[0].kind is not inspect.Parameter.KEYWORD_ONLY:
        calls.append((following[0].name, [*required, "7"]))
    for refused, given in [*calls, ("unheard_of", [*required, "unheard_of=7"])]:
        with pytest.raises(td.CompileError, match=rf"[`']{refused}[`']"):
            kernel_of(f"function({', '.join(given)})", function=function)(*arguments())


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("np.hypot(a, a, a)", "`out`"),
        ("np.max(a, 1.0)", "np.maximum"),
        ("np.clip(a, low=0, high=1)", "low"),
        ("np.clip(a, 0.0)", "a_max"),
        ("np.add((1, 2, 3, 4, 5), (1, 2, 3, 4, 5))[0]", "two to four"),
    ],
)
def test_what_numpy_would_read_otherwise_is_refused(expression, words):
    with pytest.raises(td.CompileError, match=words):
        kernel_of(expression)(*arguments())


@pytest.mark.parametrize("result", ["bool", "i32"])
@pytest.mark.parametrize(
    "expression",
    [
        "~(p[i] * q[i])",
        "~(p[i] + q[i])",
        "p[i] + q[i] + (a > 0)",
        "p[i] * q[i] + ~p[i] * (a > 0)",
        "~abs(p[i]) ^ np.add(p[i], q[i] if a > 0 else False)",
        "~((a > 0) * (a < 2))",
        "~((a > 1) + (a < -1) + (a == 0))",
    ],
)
def test_arithmetic_on_the_bools_of_arrays_is_numpys(tier, expression, result):
    agrees(kernel_of(expression, result), *arguments(result))
