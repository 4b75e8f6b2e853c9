"""A cached translation is never used after anything that it depends on has changed.

Each case is a module with two versions, written as `<<first|second>>`. One process fills the cache with the
first versions. With that cache, the second versions must give what they give with an empty one.
"""

import json
import re
import textwrap

import pytest

from tests.processes import run_script

IMPORTS = """
import copy, dataclasses, enum, functools, math, sys, types, typing
from collections.abc import Callable
import numpy as np
import treadle as td
from treadle import Array, f32, f64, i32
"""


def module(text, helpers=""):
    """The text defines `run`. It may import `helpers` from a file of its own."""
    return IMPORTS + textwrap.dedent(text), textwrap.dedent(helpers)


def returning(expression, setup="", helpers="", *, before=""):
    """A kernel whose own text, and the line after it, are the same in both versions."""
    kernel = (
        f"@td.kernel\ndef k(x: f32):\n    {before or 'pass'}\n    return {expression}\nrun = lambda: k(1.7)"
    )
    return module(f"{textwrap.dedent(setup)}\n{kernel}", helpers)


def struct(members, fields="a: f32"):
    return f"@td.struct\nclass S:\n    {fields}\n" + textwrap.indent(textwrap.dedent(members), "    ")


def failing(statement, setup=""):
    return returning("x", setup, before=statement)


CASES = {
    "source": returning("x * <<2|3>>"),
    "annotation of a local": returning("y / 3", before="y: <<f32|f64>> = 1"),
    "a last line without bytecode": returning(
        "f(x)", "def f(v):\n    return v\n    <<|>>\n", before="<<pass|y: 5 = 1>>"
    ),
    "line number": failing("assert x < 0", "<<|\n>>"),
    "comment on a failing line": failing("assert x < 0  # <<one|two>>"),
    "float": returning("x * C", "C = <<2.0|3.0>>"),
    "sign of zero": returning("x * C", "C = <<0.0|-0.0>>"),
    "sign of a NaN": returning("math.copysign(x, C)", "C = <<math.nan|-math.nan>>"),
    "int or float": returning("C", "C = <<1|1.0>>"),
    "int or bool": returning("C", "C = <<1|True>>"),
    "huge int": returning("C % 7", "C = 10**5000 + <<1|2>>"),
    "NumPy number": returning("C", "C = np.<<int32|uint32>>(1)"),
    "float subclass": returning("x * C", "C = type('F', (float,), {})(<<2|3>>)"),
    "string": returning("len(C)", "C = '<<a|ab>>'"),
    "range": returning("len(C)", "C = range(<<2|3>>)"),
    "nested tuple": returning("x * C[1][0]", "C = (1, (<<2|3>>, 4))"),
    "list in a tuple": returning("x * C[0][1]", "C = ([1, <<2|3>>],)"),
    "dict": returning("x * C['a', 1]", "C = {('a', 1): <<2|3>>}"),
    "dict by object": returning("x * C[K]", "A, B = object(), object()\nC, K = {A: 2, B: 3}, <<A|B>>"),
    "dict by dtype": returning("C[x.dtype]", "C = type('D', (dict,), {'get': lambda *_: <<2|3>>})()"),
    "dict with __getitem__": returning(
        "C[0]", "C = type('D', (dict,), {'__getitem__': lambda *_: <<2|3>>})({0: 1})"
    ),
    "truth of a dict": returning("x if C else -x", "C = {<<|1: 2>>}"),
    "equal dicts": returning("x if A == B else -x", "A, B = {1: 2}, {1: <<2|3>>}"),
    "equal objects": returning(
        "x if A == B else -x", "A, B = (types.SimpleNamespace(n=n) for n in (2, <<2|3>>))"
    ),
    "identical objects": returning("x if A is B else -x", "A = object()\nB = <<A|object()>>"),
    "vector": returning("C * x", "C = td.vec2(1, <<2|3>>)"),
    "kind of vector": returning("C", "C = td.<<ivec2|uvec2>>(1, 2)"),
    "attribute": returning("x * C.inner.n", "N = types.SimpleNamespace\nC = N(inner=N(n=<<2|3>>))"),
    "property": returning("x * C.n", "C = type('P', (), {'n': property(lambda self: <<2|3>>)})()"),
    "class attribute": returning("x * C.n", "class C:\n    n = <<2|3>>"),
    "bound method": returning(
        "F(x)", "class C:\n    def f(self, v): return v * self.n\nc = C()\nc.n, F = <<2|3>>, c.f"
    ),
    "callable object": returning("F(x)", "class C:\n    def __call__(self, v): return v * <<2|3>>\nF = C()"),
    "callable that gains __wrapped__": returning(
        "F(x)",
        "class C:\n    def __call__(self, v): return v\nF = C()\nF.<<other|__wrapped__>> = lambda v: -v",
    ),
    "object that becomes an array": returning(
        "C.n", "C = type('C', (), {'n': 1, '<<other|__array__>>': None})()"
    ),
    "partial": returning("F(x)", "def f(a, v): return a * v\nF = functools.partial(f, <<2|3>>)"),
    "partial's keywords": returning(
        "F(x)", "def f(v, a=2): return a * v\nF = functools.partial(f, <<|a=3>>)"
    ),
    "closure": returning("F(x)", "def make(n):\n    return lambda v: v * n\nF = make(<<2|3>>)"),
    "closure's list": returning("F(x)", "def make(n):\n    return lambda v: v * n[0]\nF = make([<<2|3>>])"),
    "lambdas on one line": returning("F(x)", "G = lambda v: v * 2, lambda v: v * 3\npass\nF = G[<<0|1>>]"),
    "default": returning("f(x)", "N = <<2|3>>\ndef f(v, n=N): return v * n"),
    "keyword default": returning("f(x)", "N = <<2|3>>\ndef f(v, *, n=N): return v * n"),
    "swapped code": returning(
        "f(x)", "def f(v): return v\ndef g(v): return -v\npass\n<<|f.__code__ = g.__code__>>"
    ),
    "helper's annotation": returning("f(x)", "T = <<f32|f64>>\ndef f(v: T): return v / 3"),
    "helper's quoted annotation": returning("f(x)", "T = <<f32|f64>>\ndef f(v) -> 'T': return v"),
    "annotation that comes to exist": returning("f(x)", "<<U|T>> = f64\ndef f(v) -> 'T': return v"),
    "helper in another file": returning(
        "h.f(x)", "import HELPERS as h", "def g(v): return v * <<2|3>>\n\npass\ndef f(v): return g(v)"
    ),
    "global of another file": returning(
        "f(x)", "from HELPERS import f", "N = <<2|3>>\ndef f(v): return v * N"
    ),
    "helper's line number": returning(
        "f(x)", "from HELPERS import f", "<<|\n>>def f(v):\n    assert v < 0\n    return v"
    ),
    "helper edited after its import": returning(
        "h.f(x)",
        "import HELPERS as h\n<<|open(h.__file__, 'w').write('def f(v): return -v')>>",
        "def f(v): return v",
    ),
    "helper imported before an edit back": returning(
        "h.f(x)",
        "import HELPERS as h\n<<|open(h.__file__, 'w').write('def f(v): return +v')>>",
        "def f(v): return <<+|->>v",
    ),
    "kernel as a helper": returning("f(x)", "@td.kernel\ndef f(v: f32): return v * <<2|3>>"),
    "shadowed builtin": returning("abs(x)", "<<other|abs>> = lambda v: -v"),
    "another builtin": returning("F(x, 2)", "F = <<min|max>>"),
    "another ufunc": returning("F(x)", "F = np.<<sin|cos>>"),
    "another intrinsic": returning("F(x)", "F = td.<<sqrt|fract>>"),
    "math's function or NumPy's": returning("F(x)", "F = <<math|np>>.floor"),
    "another module": returning("M.floor(x)", "M = <<math|np>>"),
    "type": returning("T(x)", "T = <<f32|f64>>"),
    "dtype": returning("T.type(x)", "T = np.dtype('<<f4|f8>>')"),
    "finfo": returning("np.finfo(T).eps", "T = <<f32|f64>>"),
    "float_info": returning("sys.float_info.<<min|max>>"),
    "parts of the result": returning(
        "x, C, (td.ivec2(1), td.mat2(x) > 1), E.A", "C = <<1|True>>\nE = enum.IntEnum('E', 'A')"
    ),
    "Fixed": returning("T()", "T = td.Fixed[f32, <<2|3>>]"),
    "__class_getitem__": returning("C[1]", "class C:\n    def __class_getitem__(cls, key): return <<2|3>>"),
    "struct's field type": returning("S(x).a", struct("", "a: <<f32|f64>>")),
    "struct's field order": returning("S(x, 2).a", struct("<<b|a>>: f32", "<<a|b>>: f32")),
    "struct as the result": returning("S(x)", struct("", "<<a|b>>: f32")),
    "struct's default": returning("S().a", struct("", "a: f32 = <<2|3>>")),
    "struct's vector default": returning("S().a", struct("", "a: td.vec2 = td.vec2(<<2|3>>)")),
    "struct's factory": returning(
        "S().a", "N = <<2|3>>\n" + struct("", "a: f32 = dataclasses.field(default_factory=lambda: N)")
    ),
    "struct's method": returning("S(x).f()", struct("def f(self): return self.a * <<2|3>>")),
    "struct's property": returning("S(x).p", struct("@property\ndef p(self): return self.a * <<2|3>>")),
    "method that becomes static": returning(
        "S(x).f(2)", struct("<<#|>>@staticmethod\ndef f(a, b=5): return b")
    ),
    "struct that gains an operator": returning(
        "S(x) + S(x)",
        "def one(a, b): return 1\ndef two(a, b): return 2\n"
        + struct("__radd__ = one\n<<other|__add__>> = two"),
    ),
    "struct that gains copy": returning("S(x).copy()", struct("def <<other|copy>>(self): return 1")),
    "struct that gains __post_init__": returning("S(x).a", struct("def <<other|__post_init__>>(self): pass")),
    "captured struct": returning("C.a", struct("") + "\nC = S(<<2|3>>)"),
    "captured record": returning("C.a", struct("") + "\nC = np.array([(<<2|3>>,)], S.dtype)[0]"),
    "plain array in a struct": returning("C.a", struct("", "a: td.vec2") + "\nC = S(np.array([1, <<2|3>>]))"),
    "latest struct of a layout": returning(
        "C.f()",
        struct("def f(self): return 1")
        + "\nC, OLD = np.zeros(1, S.dtype)[0], S\n"
        + "<<#|>>S = td.struct(type('S', (S,), {'f': lambda self: 2}))",
    ),
    "enum's value": returning("E.A + 0", "class E(enum.IntEnum):\n    A = <<2|3>>"),
    "enum's members": returning("E(int(x))", "class E(enum.IntEnum):\n    A = 0\n    B = <<1|2>>"),
    "enum's length": returning("len(E)", "E = enum.IntEnum('E', '<<A|A B>>')"),
    "plain enum": returning("x if C is E.A else -x", "E = enum.Enum('E', 'A B')\nC = E.<<A|B>>"),
    "enum in a loop": returning(
        "x if C in E else -x", "E, F = enum.Enum('E', 'A'), enum.Enum('E', 'A')\nC = <<E|F>>.A"
    ),
    "named tuple's order": returning(
        "P(x, 2.0).a", "import collections\nP = collections.namedtuple('P', '<<a b|b a>>')"
    ),
    "named tuple's default": returning("P().a", "class P(typing.NamedTuple):\n    a: int = <<2|3>>"),
    "named tuple's __new__": returning(
        "P(x).a",
        "N = <<2|3>>\nclass P(typing.NamedTuple('P', [('a', int)])):\n"
        "    def __new__(cls, a): return super().__new__(cls, N)",
    ),
    "string in a message": failing("assert x < 0, f'{C}'", "C = '<<one|two>>'"),
    "object in a message": failing("assert x < 0, f'{C!r}'", "C = types.SimpleNamespace(n=<<2|3>>)"),
    "exception": failing("if x > 0: raise E('no')", "E = <<ValueError|TypeError>>"),
    "user's exception": failing("if x > 0: raise E('no')", "class E(<<ValueError|TypeError>>): pass"),
    "exceptions of one name": failing(
        "if x > 0: raise E('no')",
        "A, B = (type('E', (base,), {}) for base in (KeyError, OSError))\nE = <<A|B>>",
    ),
    "kernel's result": module(
        "T = <<f32|f64>>\n@td.kernel\ndef k(x: f32) -> 'T': return x\nrun = lambda: k(1.7)"
    ),
    "kernel's closure": module("""
        def make(n):
            @td.kernel
            def k(x: f32): return x * n
            return k
        run = lambda: make(<<2|3>>)(1.7)
    """),
    "local that only an annotation names": module("""
        def make(T):
            @td.kernel
            def k(x: 'f32', unused: 'T'):
                y: 'T' = 1
                return y / 3
            return k
        run = lambda: make(<<f32|f64>>)(1.7, 1)
    """),
    "argument's type": module("""
        T = typing.TypeVar("T")
        @td.kernel
        def k(x: Array[T]): return x[0]
        pass
        run = lambda: k(np.ones(1, <<f32|i32>>))
    """),
    "function as an argument": module("""
        N = <<2|3>>
        @td.kernel
        def k(f: Callable, x: f32): return f(x)
        run = lambda: k(lambda v: v * N, 1.7)
    """),
    "math": module("""
        MATH = "<<exact|fast>>"
        @td.kernel(math=MATH)
        def k(x: f32): return x * x + x
        run = lambda: (k(1.5), "contract" in k.source("cpu") or "fast" in k.source("cpu"))
    """),
    "workgroup size": module("""
        SIZE = <<2|3>>
        @td.compute(workgroup_size=SIZE)
        def k(out: Array[i32]): out[td.global_id().x] = 1
        def run():
            k.dispatch(1, out := np.zeros(4, i32))
            return out
    """),
    "entry's capture": module("""
        N = <<2|3>>
        @td.compute(workgroup_size=1)
        def k(out: Array[i32]): out[0] = N
        def run():
            k.dispatch(1, out := np.zeros(1, i32))
            return out
    """),
    "operation's function": module("""
        N = <<2|3>>
        run = lambda: td.reduce(np.ones(4, f32), 0.0, lambda a, b: a + b * N)
    """),
    "program's kernel": module("""
        N = <<2|3>>
        @td.kernel
        def k(x: Array[f32]):
            for i in range(len(x)): x[i] *= N
        @td.program
        def p(x: Array[f32]):
            k(x)
            k(x)
        def run():
            p(x := np.ones(2, f32))
            return x
    """),
    "shader": module("""
        N = <<0.0|1.0>>
        @td.fragment
        def shade(at: td.vec2): return td.vec4(N, 0, 0, 1)
        def run():
            shade.draw(canvas := td.Canvas(1, 1))
            return canvas.read()
    """),
    # These come last, since they change modules that the others use.
    "math's constant": returning("x * math.tau", "math.tau = <<2.0|3.0>>"),
    "math's function replaced by another": returning("math.tanh(x)", "<<|math.tanh = math.cosh>>"),
    "NumPy's function replaced": returning("np.sinh(x)", "<<|np.sinh = lambda v: -v>>"),
}
UNCACHED = {"dict by dtype", "__class_getitem__", "named tuple's __new__"}

RUNNER = """
    import importlib, json, sys
    from treadle import frontend

    def spy(name):
        return lambda *args, **kwargs: translated.append(name) or getattr(real, name)(*args, **kwargs)

    from treadle.frontend import translation as real
    for name in ("translate", "translate_entry", "translate_helper"):
        setattr(frontend, name, spy(name))

    outcomes = []
    for number in range({count}):
        translated = []
        try:
            outcome = importlib.import_module(f"case_{{number}}").run()
            outcome = type(outcome), getattr(outcome, "dtype", None), outcome
        except Exception as error:
            outcome = type(error).__mro__, str(error)
        outcomes.append([repr(outcome), translated])
    print(json.dumps(outcomes))
"""


def outcomes(folder, version, cache):
    for number, texts in enumerate(CASES.values()):
        for name, text in zip(("case", "helpers"), texts, strict=True):
            text = re.sub(r"<<(.*?)\|(.*?)>>", rf"\{version}", text, flags=re.DOTALL)
            (folder / f"{name}_{number}.py").write_text(text.replace("HELPERS", f"helpers_{number}"))
    variables = {"TREADLE_CACHE_DIR": folder / cache, "TREADLE_PREFER": "cpu", "PYTHONDONTWRITEBYTECODE": 1}
    done = run_script(folder, RUNNER.format(count=len(CASES)), **variables)
    return dict(zip(CASES, json.loads(done.stdout), strict=True))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("changes")
    plan = {"first": (1, "a"), "again": (1, "a"), "changed": (2, "a"), "fresh": (2, "b"), "back": (1, "a")}
    return {name: outcomes(folder, *how) for name, how in plan.items()}


def test_every_change_gives_what_an_empty_cache_does(runs):
    def results(name):
        return {case: outcome for case, (outcome, _) in runs[name].items()}

    assert [case for case in CASES if results("first")[case] == results("fresh")[case]] == []
    assert results("changed") == results("fresh")
    assert results("again") == results("back") == results("first")


def test_what_has_not_changed_is_not_translated_again(runs):
    assert all(translated for _, translated in runs["first"].values())
    for name in ("again", "back"):
        assert {case for case, (_, translated) in runs[name].items() if translated} == UNCACHED
