"""A replay never uses a stale value, and a program whose captures are unchanged is recorded once."""

import abc
import argparse
import array
import builtins
import codecs
import collections
import configparser
import contextlib
import contextvars
import copy
import cProfile
import ctypes
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import importlib
import inspect
import io
import itertools
import json
import logging
import math
import operator
import os
import pathlib
import pickle
import profile
import random
import re
import sqlite3
import sys
import threading
import time
import types
import typing
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import treadle as td
from treadle import Array, f32, linalg, nn

pytestmark = pytest.mark.filterwarnings("error::treadle.RecordingWarning")


@td.kernel
def store(out: Array[f32], scale: f32) -> None:
    for i in range(len(out)):
        out[i] = scale


def storing(read):
    """A function that calls a program which stores `read()`, and a list with an item for each recording."""
    recordings, out = [], td.zeros(1)

    @td.program
    def program(out):
        recordings.append(1)
        store(out, read())

    def call():
        program(out)
        return out.read()[0]

    return call, recordings


class Plain:
    scale = 1.0

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def get(self):
        return self.scale

    @property
    def doubled(self):
        return 2 * self.scale

    def __float__(self):
        return self.scale


class Slotted:
    __slots__ = ("__hidden", "scale")

    def __init__(self):
        self.scale = self.__hidden = 1.0

    def hidden(self):
        return self.__hidden


@dataclasses.dataclass
class Options:
    scale: float = 1.0


def first(**values):
    return next(iter(values.values()))


def setting(owner, name="scale"):
    return lambda value: setattr(owner, name, value)


def putting(container, key):
    return lambda value: operator.setitem(container, key, value)


NAME = "".join(["sca", "le"])
CHANGING = []
"""Each gives a function that reads 1.0 from the host, and one that changes that value."""


def changing(make):
    CHANGING.append(make)
    return make


def by_reflection(name, read, kind=Options):
    def make():
        options = kind()
        return lambda: read(options), setting(options)

    make.__name__ = name
    changing(make)


by_reflection("asdict", lambda options: first(**dataclasses.asdict(options)))
by_reflection("astuple", lambda options: dataclasses.astuple(options)[0])
by_reflection("replace", lambda options: first(**vars(dataclasses.replace(options))))
by_reflection("vars", lambda options: first(**vars(options)))
by_reflection("dunder_dict", lambda options: first(**options.__dict__))
by_reflection("computed_name", lambda options: getattr(options, NAME))
by_reflection("attrgetter", lambda options: operator.attrgetter(NAME)(options))
by_reflection("mapped_vars", lambda options: first(**next(map(vars, [options]))))
by_reflection("template", lambda options: float(("{0." + NAME + "}").format(options)))
by_reflection("deepcopy", lambda options: first(**vars(copy.deepcopy([options])[0])))
by_reflection("pickled", lambda options: first(**vars(pickle.loads(pickle.dumps(options)))))
by_reflection("as_json", lambda options: first(**json.loads(json.dumps(options, default=vars))))
by_reflection("as_text", lambda options: float(repr(options)[14:-1]))
by_reflection("slots", lambda options: getattr(options, NAME), Slotted)
by_reflection("named_slot", lambda options: options.scale, Slotted)
by_reflection("hides_the_class", lambda options: options.scale, Plain)
by_reflection("hides_it_unnamed", lambda options: getattr(options, NAME), Plain)
by_reflection("method", lambda options: options.get(), Plain)
by_reflection("a_property", lambda options: options.doubled / 2, Plain)
by_reflection("conversion", float, Plain)
by_reflection("appears", lambda options: getattr(options, "scale", 1.0), types.SimpleNamespace)
by_reflection(
    "namespace_text", lambda each: float(str(each)[16:-1]), lambda: types.SimpleNamespace(scale=1.0)
)
by_reflection("arguments", lambda options: first(**vars(options)), lambda: argparse.Namespace(scale=1.0))


def by_item(name, make_container, key, read=None):
    def make():
        held = make_container()
        return lambda: float(read(held) if read else held[key]), putting(held, key)

    make.__name__ = name
    changing(make)


by_item("user_dict", lambda: collections.UserDict(a=1.0), "a")
by_item("user_list", lambda: collections.UserList([1.0]), 0)
by_item("chain_map", lambda: collections.ChainMap({}, {"a": 1.0}), "a")
by_item("ordered_dict", lambda: collections.OrderedDict(a=1.0), "a")
by_item("new_key", dict, "a", lambda held: held.get("a", 1.0))
by_item("deque", lambda: collections.deque([1.0]), 0)
by_item("numpy_array", lambda: np.ones(3), 1)
by_item("object_array", lambda: np.array([1.0, None]), 0)
by_item("vector", lambda: td.vec2(1.0, 1.0), 0)
by_item("array_module", lambda: array.array("d", [1.0]), 0)
by_item("ctypes_array", lambda: (ctypes.c_double * 1)(1.0), 0)
by_item("torch_tensor", lambda: pytest.importorskip("torch").ones(2), 0)
by_item("torch_reduction", lambda: pytest.importorskip("torch").ones(1), 0, lambda held: held.sum().item())


@changing
def torch_parameter():
    layer = pytest.importorskip("torch").nn.Linear(1, 1)
    layer.weight.data.fill_(1.0)
    return lambda: layer.weight.item(), layer.weight.data.fill_


@changing
def sparse_matrix():
    matrix = pytest.importorskip("scipy.sparse").csr_array(np.eye(2))
    matrix.diagonal()
    return lambda: matrix.diagonal()[0], putting(matrix.data, 0)


@changing
def config_parser():
    parser = configparser.ConfigParser()
    parser["run"] = {"scale": "1"}
    return lambda: parser.getfloat("run", "scale"), lambda value: parser.set("run", "scale", str(value))


@changing
def environment():
    return lambda: float(os.getenv("TREADLE_TEST_SCALE")), lambda v: os.environ.update(
        TREADLE_TEST_SCALE=str(v)
    )


@changing
def a_set():
    held = {1.0}
    return lambda: max(held), held.add


@changing
def dict_order():
    held = {1.0: None, 2.0: None, 3.0: None}
    return lambda: next(iter(held)), lambda value: held.update({value - 1: held.pop(value - 1)})


@changing
def mapping_proxy():
    proxy = types.MappingProxyType(held := {"a": 1.0})
    return lambda: proxy["a"], putting(held, "a")


@changing
def class_attribute():
    base = type("Base", (), {"scale": 1.0})
    options = type("Derived", (base,), {})()
    return lambda: options.scale, setting(base)


@changing
def attribute_of_a_generated_class():
    kind = dataclasses.make_dataclass("Kind", [], namespace={"scale": 1.0})
    return lambda: kind.scale, setting(kind)


@changing
def replaced_method():
    kind = type("Kind", (), {"__float__": lambda self: 1.0})
    options = kind()
    return lambda: float(options), lambda value: setattr(kind, "__float__", lambda self: value)


@changing
def private_slot():
    options = Slotted()
    return options.hidden, setting(options, "_Slotted__hidden")


@changing
def forwarded_attribute():
    class Forwarding:
        def __getattr__(self, name):
            return held[name]

    held, options = {"scale": 1.0}, Forwarding()
    return lambda: options.scale, putting(held, "scale")


@changing
def partial_keywords():
    read = functools.partial(first, scale=1.0)
    return read, putting(read.keywords, "scale")


@changing
def default_argument():
    def read(scale=1.0):
        return scale

    return read, lambda value: setattr(read, "__defaults__", (value,))


@changing
def function_attribute():
    def read():
        return read.scale

    read.scale = 1.0
    return read, setting(read)


@changing
def closure_behind_a_library():
    scale = 1.0

    @functools.singledispatch
    def read(value):
        raise NotImplementedError

    read.register(int, lambda value: scale)

    def change(value):
        nonlocal scale
        scale = value

    return lambda: read(0), change


@changing
def context_manager():
    options = Options()

    @contextlib.contextmanager
    def scope():
        yield options.scale

    def read():
        with scope() as scale:
            return scale

    return read, setting(options)


@changing
def cached_object():
    settings = functools.cache(lambda: Options())
    settings()
    return lambda: settings().scale, lambda value: setattr(settings(), "scale", value)


@changing
def cleared_cache():
    held = [1.0]
    read = functools.lru_cache(lambda: held[0])
    read()
    return read, lambda value: (held.insert(0, value), read.cache_clear())


@changing
def returned_by_a_helper():
    options = Options()

    def current():
        return options

    return lambda: first(**vars(current())), setting(options)


@changing
def thread_local():
    local = threading.local()
    local.scale = 1.0
    return lambda: local.scale, setting(local)


@changing
def context_variable():
    variable = contextvars.ContextVar("scale", default=1.0)
    return lambda: variable.get(), variable.set


@changing
def weak_reference():
    reference = weakref.ref(options := Options())
    return lambda: reference().scale, setting(options)


@changing
def logging_level():
    log = logging.Logger("scales", 1)
    return lambda: log.getEffectiveLevel(), lambda value: log.setLevel(int(value))


by_item("bfloat16", lambda: (torch := pytest.importorskip("torch")).ones(2, dtype=torch.bfloat16), 0)
by_item("pandas_series", lambda: pytest.importorskip("pandas").Series({"a": 1.0}), "a")


@changing
def pandas_strings():
    column = pytest.importorskip("pandas").Series(["1"])
    return lambda: float(column[0]), lambda value: column.__setitem__(0, str(value))


@changing
def sparse_tensor():
    tensor = pytest.importorskip("torch").ones(1).to_sparse()
    return lambda: tensor.to_dense().item(), tensor.values().fill_


@changing
def nested_items():
    held = {"run": Plain(table={0: 1.0})}
    return lambda: held["run"].table[0], lambda value: held.update(run=Plain(table={0: value}))


@changing
def shape_of_an_array():
    table = np.zeros((1, 6))
    return lambda: table.shape[0], lambda value: table.resize((int(value), 6 // int(value)), refcheck=False)


@changing
def length_of_a_list():
    held = Plain(rows=[0])
    return lambda: (lambda owner: len(owner.rows))(held), held.rows.append


@changing
def base_of_a_view():
    view = np.ones(4)[:1]
    return lambda: view.base[3], putting(view.base, 3)


@changing
def replaced_class():
    def kind(value):
        return type("Kind", (), {"get": lambda self: value})

    options = kind(1.0)()
    return lambda: options.get(), lambda value: setattr(options, "__class__", kind(value))


@changing
def subclasses():
    kinds = [base := type("Base", (), {}), type("Derived", (base,), {})]
    return lambda: len(base.__subclasses__()), lambda _: kinds.append(type("Derived", (base,), {}))


@changing
def signature():
    def function(scale=1.0): ...

    def read():
        return inspect.signature(function).parameters["scale"].default

    return read, lambda value: setattr(function, "__defaults__", (value,))


@changing
def registered_implementation():
    read = functools.singledispatch(lambda _: 1.0)
    return lambda: read(0), lambda value: read.register(int, lambda _: value)


@changing
def read_in_a_class_body():
    options = Options()

    def read():
        class Local:
            found = options.scale

        return Local.found

    return read, setting(options)


@changing
def seed_of_pytorch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(1)
    return lambda: torch.initial_seed(), lambda value: torch.manual_seed(int(value))


@pytest.mark.parametrize("make", CHANGING)
def test_a_change_is_seen_and_nothing_else_records(cpu, make, monkeypatch):
    monkeypatch.setenv("TREADLE_TEST_SCALE", "1")
    read, change = make()
    call, recordings = storing(read)
    assert ([call(), call()], len(recordings)) == ([1, 1], 1)
    for value in (2.0, 3.0):
        change(value)
        assert ([call(), call()], len(recordings)) == ([value, value], value)


def test_keywords_from_a_dataclass_on_every_tier(tier):
    options, out = Options(), td.zeros(2)

    @td.program
    def program(out):
        store(out, **dataclasses.asdict(options))

    for options.scale in (1.0, 2.0):
        program(out)
        assert out.read().tolist() == [options.scale] * 2


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A package in a folder like the one that pip installs to."""
    (package := tmp_path / "site-packages" / "vendor").mkdir(parents=True)
    (package / "__init__.py").write_text("def scale():\n    from . import cfg\n    return cfg.SCALE\n")
    (package / "cfg.py").write_text("SCALE = 1.0\ndef get():\n    return globals()['SCALE'.upper()]\n")
    monkeypatch.syspath_prepend(package.parent)
    yield
    for name in ("vendor", "vendor.cfg"):
        sys.modules.pop(name, None)


def imports_a_module():
    import vendor.cfg

    return vendor.cfg.SCALE


def imports_a_name():
    from vendor.cfg import SCALE

    return SCALE


def imports_by_a_string():
    return importlib.import_module("vendor.cfg").SCALE


def calls_an_installed_helper():
    import vendor

    return vendor.scale()


def calls_a_helper_that_uses_globals():
    from vendor import cfg

    return cfg.get()


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize(
    "read",
    [
        imports_a_module,
        imports_a_name,
        imports_by_a_string,
        calls_an_installed_helper,
        calls_a_helper_that_uses_globals,
    ],
)
def test_a_module_is_followed_wherever_it_is(cpu, installed, read, is_loaded):
    if is_loaded:
        importlib.import_module("vendor.cfg")
    call, recordings = storing(read)
    assert [call(), call()] == [1, 1]
    sys.modules["vendor.cfg"].SCALE = 2.0
    assert ([call(), call()], len(recordings)) == ([2, 2], 2)


def test_arguments_that_are_changed_in_place(cpu):
    @dataclasses.dataclass
    class State:
        out: td.Resident
        gain = 1.0

        def __post_init__(self):
            self.table, self.steps = [1.0], 0

    recordings = []

    @td.program
    def program(state, options, names):
        recordings.append(1)
        store(state.out, state.gain * state.table[0] * options.scale * len(names))

    state, options, names = State(td.zeros(1)), Plain(), {"a"}
    changes = [
        lambda: None,
        lambda: state.table.insert(0, 2.0),
        lambda: setattr(State, "gain", 2.0),
        lambda: setattr(state, "gain", 4.0),
        lambda: setattr(options, "scale", 2.0),
        lambda: names.add("b"),
    ]
    for done, change in enumerate(changes):
        change()
        for state.steps in range(2):
            program(state, options, names)
        assert (state.out.read()[0], len(recordings)) == (2**done, done + 1)


def test_a_method_called_add_is_no_log(cpu):
    class Adder(Plain):
        def add(self, out):
            store(out, self.scale)

    adder, out = Adder(), td.zeros(1)

    @td.program
    def program(out):
        adder.add(out)

    for adder.scale in (1.0, 2.0):
        program(out)
        assert out.read()[0] == adder.scale


def test_a_counter_that_only_a_helper_or_a_kernel_reads(cpu):
    count, state, rows = 0, {"time": 0}, [Options(0.0)]
    row = rows[0]

    @td.kernel
    def stores_count(out: Array[f32]) -> None:
        out[0] = count

    def stores_time(out):
        store(out, state["time"])

    def counts(out):
        nonlocal count
        count += 1
        stores_count(out)

    def ticks(out):
        state["time"] += 1
        stores_time(out)

    def changes_an_alias(out):
        rows[0].scale += 1
        store(out, row.scale)

    for program in map(td.program, (counts, ticks, changes_an_alias)):
        for expected in (1, 2, 3):
            program(out := np.zeros(1, f32))
            assert out[0] == expected


class Colour(enum.Enum):
    RED = 1.0


class Shape(abc.ABC):
    @abc.abstractmethod
    def area(self): ...


class Simulation(Shape):
    """What it holds besides `scale` changes, or cannot be compared, but is not read."""

    def __init__(self):
        self.scale, self.steps, self.lock = 1.0, 0, threading.Lock()
        self.source, self.generator = io.StringIO("1"), np.random.default_rng()

    def area(self):
        with self.lock:
            return helper(self) if hasattr(self, "scale") else 0.0


class Pair(typing.NamedTuple):
    low: float
    high: float


def helper(simulation):
    return simulation.scale


LOG, PATTERN, FILE = logging.getLogger("guards"), re.compile(r"\d+"), pathlib.Path("runs") / "1.txt"
TABLE, PAIR, SIMULATION, SEED = np.arange(3.0), Pair(1.0, 2.0), Simulation(), 7


def logs():
    LOG.warning("recording %s", SIMULATION)
    logging.getLogger(__name__).info("a step")
    print("a step", file=sys.stderr)
    return 1.0


def warns():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.warn("a step", stacklevel=1)
    return 1.0


def uses_scipy():
    from scipy import sparse, special

    return special.gamma(2.0) * sparse.eye_array(3).toarray()[0, 0]


STEADY = {
    "numpy": lambda: (
        np.linalg.norm(np.linspace(0, 1, 2)) * np.float32(1) * TABLE[1] * np.sign(np.finfo(f32).eps)
    ),
    "seeded": lambda: np.random.default_rng(0).integers(1, 2) * random.Random(0).randint(1, 1),
    "legacy_seed": lambda: np.random.RandomState(0).randint(1, 2) * np.random.RandomState(SEED).randint(1, 2),
    "distribution": lambda: 2 * importlib.import_module("scipy.stats").norm.cdf(0.0),
    "one_variable": lambda: float(os.environ.get("TREADLE_TEST_ABSENT", 1)),
    "math": lambda: math.sqrt(math.cos(0.0)) * float(fractions.Fraction(1) * int(decimal.Decimal(1))),
    "logging": logs,
    "warnings": warns,
    "scipy": uses_scipy,
    "enum": lambda: Colour.RED.value * Colour(1.0).value * len(Colour),
    "records": lambda: PAIR.low * dataclasses.replace(Options(), scale=1.0).scale * PAIR._asdict()["low"],
    "text": lambda: float(PATTERN.match(FILE.stem)[0]) * float(re.sub("a", "", "a1")) * json.loads("1"),
    "dates": lambda: (datetime.date(2000, 1, 2) - datetime.date(2000, 1, 1)).days,
    "tools": lambda: functools.reduce(operator.mul, itertools.repeat(1.0, 2)) * collections.Counter("a")["a"],
    "cache": functools.cache(lambda: 1.0),
    "unread_attributes": lambda: SIMULATION.area() * isinstance(SIMULATION, Shape),
    "a_clock_that_is_not_read": lambda: time.time() if PAIR.low < 0 else 1.0,
}


@pytest.mark.parametrize("name", STEADY)
def test_ordinary_python_records_once(cpu, name, monkeypatch):
    call, recordings = storing(STEADY[name])
    for SIMULATION.steps in range(3):
        assert call() == 1
        monkeypatch.setenv("TREADLE_TEST_SCALE", str(SIMULATION.steps))
        np.random.random(), random.random(), re.compile(f"{name}{SIMULATION.steps}")
        SIMULATION.generator.random(), logging.getLogger(f"guards.{name}").error("between calls")
    assert len(recordings) == 1


def test_printing_in_a_notebook_records_once(cpu, monkeypatch):
    class Console(io.TextIOBase):
        def __init__(self):
            self.messages = []

        def write(self, text):
            self.messages.append((time.time(), text))

    monkeypatch.setattr(sys, "stdout", console := Console())
    call, recordings = storing(lambda: print("a", end="") or sys.stdout.write("b") or 1.0)
    assert [call(), call(), len(recordings)] == [1, 1, 1]
    assert "".join(text for _, text in console.messages) == "ab"


def test_training_and_solving_record_once(cpu):
    device, recordings = nn.Device("cpu"), []
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 1)).to(device)
    optimiser, matrix = nn.optim.Adam(model.parameters()), linalg.csr(2 * np.eye(2, dtype=f32))

    @td.program
    def step(x, b):
        recordings.append(1)
        optimiser.zero_grad()
        (model(x) ** 2).mean().backward()
        optimiser.step()
        return linalg.cg(matrix, b).x

    for k in range(3):
        optimiser.param_groups[0]["lr"] /= 2
        assert step(device.tensor(np.ones((2, 2), f32)), td.full(2, 2.0 * k)).read().tolist() == [k, k]
    assert len(recordings) == 1


@pytest.fixture
def readers(tmp_path):
    """Functions that read what cannot be compared, by the words that name it in the warning."""
    generator, legacy, numbers = np.random.default_rng(0), random.Random(0), (k for k in range(9))
    cycle, source, file = itertools.cycle([1.0]), io.StringIO("123"), tmp_path / "scale.txt"
    file.write_text("1")
    nn.save({"scale": np.ones(1, f32)}, weights := tmp_path / "weights.safetensors")
    wrapped = codecs.getreader("ascii")(io.BytesIO(b"1\n"))
    pointer, no_seed = ctypes.pointer(ctypes.c_float(1)), None
    shared, sources = dict.fromkeys("ab", np.random.default_rng(0)), {"k0": io.StringIO("1\n2\n3\n")}
    with contextlib.closing(sqlite3.connect(":memory:")) as database, ThreadPoolExecutor(1) as pool:
        yield {
            "`generator` .a random": lambda: generator.random(),
            "`legacy` .a random": lambda: legacy.uniform(0, 1),
            "random.random` .a random": lambda: random.random(),
            "np.random.rand` .a random": lambda: np.random.rand(),
            "getrandbits` .a random": lambda: np.random.default_rng().random(),
            "Random..` .a random": lambda: random.Random().random(),
            "`numbers` .an iterator": lambda: next(numbers),
            "`cycle` .an iterator": lambda: next(cycle),
            "time.time` .a clock": lambda: time.time(),
            "datetime.now` .a clock": lambda: datetime.datetime.now().second,
            "`read` .a clock": functools.partial(time.perf_counter),
            "`source` .a file": lambda: float(source.read(1)),
            "read_text` .a file": lambda: float(file.read_text()),
            "loadtxt` .": lambda: float(np.loadtxt(file)),
            "`database` .": lambda: database.execute("select 1").fetchone()[0],
            r"load\(path\)` .a file": lambda: len(nn.load(weights)),
            "`pointer` .": lambda: pointer[0],
            "datetime64.'now'.` .a clock": lambda: np.datetime64("now").astype(int) % 2,
            "SystemRandom": lambda: np.random.RandomState(no_seed).rand(),
            "`shared` .a random": lambda: (lambda held: held["a"].random())(shared),
            "`sources..k0..` .a file": lambda: float(next(sources[f"k{len(sources) - 1}"])),
            "`wrapped.*` .a file": lambda: len(wrapped.readline()),
            "`pool": lambda: pool.submit(float, 1).result(),
        }


def test_what_cannot_be_compared_records_anew_with_one_warning(cpu, readers):
    for words, read in readers.items():
        call, recordings = storing(read)
        with pytest.warns(td.RecordingWarning, match=words) as caught:
            call(), call(), call()
        assert (len(caught), len(recordings), caught[0].filename) == (1, 3, __file__), words


def test_a_generator_that_is_put_back_advances_again(cpu):
    generator = random.Random()
    call, _ = storing(generator.random)
    oracle = random.Random(0)
    expected = [np.float32(oracle.random()), oracle.random()]
    with pytest.warns(td.RecordingWarning):
        for _ in range(2):
            generator.seed(0)
            assert [call(), generator.random()] == expected


def test_a_program_that_alternates_keeps_both_recordings(cpu):
    options = Options()
    call, recordings = storing(lambda: options.scale)
    for options.scale in (1.0, 2.0) * 3:
        assert call() == options.scale
    assert len(recordings) == 2


def test_a_program_that_changes_what_it_reads_does_so_at_each_call(cpu):
    scales = [1.0, 2.0]
    call, _ = storing(lambda: scales.reverse() or scales[0])
    assert [call() for _ in range(5)] == [2, 1, 2, 1, 2]


def test_the_generator_of_pytorch(cpu):
    torch = pytest.importorskip("torch")
    call, _ = storing(lambda: torch.rand(1).item())
    with pytest.warns(td.RecordingWarning, match="torch.default_generator"):
        assert len({call(), call(), call()}) == 3


def test_recording_under_a_profiler(cpu):
    options = Options()
    call, recordings = storing(lambda: options.scale)
    with cProfile.Profile() as profiler:
        assert [call(), call(), len(recordings)] == [1, 1, 1]
        helper(options)
    assert helper.__code__ in [each.code for each in profiler.getstats()]
    assert sys.getprofile() is None


def test_recording_under_the_profiler_that_keeps_a_stack(cpu):
    call, recordings = storing(lambda: 1.0)
    assert [profile.Profile().runcall(call), call(), len(recordings)] == [1, 1, 1]


def test_printing_through_a_write_that_each_cell_replaces(cpu, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.StringIO())
    call, recordings = storing(lambda: print("a") or 1.0)
    history = []
    for cell in range(3):
        sys.stdout.write = lambda text, cell=cell: history.append((cell, text))
        assert call() == 1
    assert (len(recordings), history) == (1, [(0, "a"), (0, "\n")])


def test_another_thread_may_use_the_global_generators(cpu):
    torch = pytest.importorskip("torch")
    asked, done = threading.Lock(), threading.Lock()
    asked.acquire(), done.acquire()

    def draw():
        with asked:
            np.random.rand(), random.random(), torch.rand(1)
        done.release()

    def read():
        one = np.linspace(0, 1, 2)[1] * torch.ones(1).item()
        asked.release(), done.acquire(timeout=10)
        return one

    threading.Thread(target=draw, daemon=True).start()
    call, recordings = storing(read)
    assert [call(), call(), len(recordings)] == [1, 1, 1]


def test_global_generators_that_libraries_draw_from(cpu):
    torch, stats = pytest.importorskip("torch"), pytest.importorskip("scipy.stats")
    sparse = pytest.importorskip("scipy.sparse")
    for read in (
        lambda: stats.norm.rvs(),
        lambda: sparse.random(1, 1, 1.0).toarray()[0, 0],
        lambda: torch.nn.init.normal_(torch.empty(1)).item(),
        lambda draw=functools.partial(torch.rand, 1): draw().item(),  # noqa: B008
    ):
        call, _ = storing(read)
        with pytest.warns(td.RecordingWarning, match="a random generator"):
            assert len({call(), call(), call()}) == 3


def test_a_forked_generator_and_requires_grad(cpu):
    torch = pytest.importorskip("torch")
    tensor = torch.ones(1)

    def read():
        with torch.random.fork_rng(devices=[]):
            return torch.rand(1).item() + tensor.requires_grad

    call, _ = storing(read)
    for change in (lambda: torch.manual_seed(1), lambda: torch.manual_seed(2), tensor.requires_grad_):
        change()
        assert call() == call() == f32(read())


class Holding(nn.Module):
    def __init__(self, **attributes):
        super().__init__()
        vars(self).update(attributes)

    def forward(self):
        return self.scale


@dataclasses.dataclass
class Job:
    scale: float
    source: object
    draws: object
    workers: object


def torch_module(**attributes):
    module = pytest.importorskip("torch").nn.Identity()
    vars(module).update(attributes)
    return module


class Dotted(dict):
    __getattr__ = dict.get


class StrictlyDotted(dict):
    __getattr__ = dict.__getitem__


@pytest.mark.parametrize("is_argument", [False, True])
@pytest.mark.parametrize(
    ("kind", "read"),
    [
        (dict, lambda held: held["scale"]),
        (dict, lambda held: held.get("scale")),
        (collections.OrderedDict, lambda held: held["scale"]),
        (torch_module, lambda held: held.scale * held.training),
        (Dotted, lambda held: held.scale),
        (StrictlyDotted, lambda held: held.scale),
        (types.SimpleNamespace, lambda held: held.scale),
        (Job, lambda held: held.scale),
        (Holding, lambda held: held()),
    ],
)
def test_resources_that_are_held_but_not_used(cpu, kind, read, is_argument):
    source, draws, recordings, out = io.StringIO("123"), np.random.default_rng(), [], td.zeros(1)
    held = kind(scale=2.0, source=source, draws=draws, workers=[ThreadPoolExecutor(1)])

    @td.program
    def program(out, given):
        recordings.append(1)
        store(out, read(held if given is None else given))

    for _ in range(3):
        program(out, held if is_argument else None)
        source.read(1), draws.random()
    assert (out.read()[0], len(recordings)) == (2, 1)


def test_a_device_loop_may_not_advance_an_iterator_that_only_a_helper_names(cpu):
    held = {"numbers": iter([1.0, 2.0])}

    def advance(given):
        return next(given["numbers"])

    @td.program
    def program(out):
        for _ in td.loop(max_iterations=2):
            store(out, advance(held))

    with pytest.raises(td.CompileError, match="is changed inside this device loop"):
        program(td.zeros(1))


def test_sizes_and_types_need_no_contents(cpu):
    tensor, matrix = pytest.importorskip("torch").ones(2), pytest.importorskip("scipy.sparse").eye(2).tocsr()
    table, recordings, out = np.ones(2), [], td.zeros(1)

    class Solver(Plain):
        @td.program
        def step(self, out):
            recordings.append(1)
            store(
                out, len(tensor) * tensor.size(0) * matrix.shape[0] * len(self.table) * table.dtype.itemsize
            )

    solver = Solver(table=table)
    for tensor[0] in (1.0, 2.0, 3.0):
        table[0] = matrix.data[0] = tensor[0].item()
        solver.step(out)
    assert (out.read()[0], len(recordings)) == (128, 1)


def test_lists_that_are_equal_but_no_longer_one(cpu):
    ours = theirs = [1]
    out = td.zeros(1)

    @td.program
    def program(out):
        store(out, float(ours is theirs))

    for theirs in (ours, [1]):
        program(out)
        assert out.read()[0] == (ours is theirs)


def test_the_state_of_the_interpreter(cpu, monkeypatch, tmp_path):
    parser = argparse.ArgumentParser()
    parser.add_argument("--scale", type=float, default=1.0)
    monkeypatch.setattr(sys, "argv", ["script"])
    monkeypatch.setattr(builtins, "GAIN", 1.0, raising=False)
    (tmp_path / "optional_scale.py").write_text("SCALE = 2.0")

    def optional():
        try:
            from optional_scale import SCALE
        except ImportError:
            return 1.0
        del sys.modules["optional_scale"]
        return SCALE

    for read, change in [
        (lambda: parser.parse_args().scale, lambda: sys.argv.append("--scale=2")),
        (lambda: GAIN, lambda: monkeypatch.setattr(builtins, "GAIN", 2.0)),  # noqa: F821
        (lambda: 1 + ("a_plugin" in sys.modules), lambda: monkeypatch.setitem(sys.modules, "a_plugin", math)),
        (optional, lambda: monkeypatch.syspath_prepend(tmp_path)),
    ]:
        call, recordings = storing(read)
        assert [call(), call(), len(recordings)] == [1, 1, 1]
        change()
        assert call() == 2
