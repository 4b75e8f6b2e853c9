"""Kernels, programs and values on their way to other processes."""

import copy
import pickle
import sys
import textwrap

import cloudpickle
import numpy as np
import pytest

import treadle as td
from tests.processes import PREAMBLE, run_python, run_script
from tests.samples import failed, ramp, same, shift, total
from treadle import Array, f32
from treadle.runtime import pickling

SENDER = """
    import enum, pickle
    from typing import TypeVar

    T = TypeVar("T")
    SCALE = 3.0

    class Mode(enum.IntEnum):
        KEEP = 0
        FLIP = 1

    @td.struct
    class Pair:
        low: f32
        high: f32

    def scaled(v: f32) -> f32:
        wide: td.f64 = v
        return f32(wide * SCALE)

    def stepper(step):
        @td.kernel
        def move(x: Array[f32]) -> None:
            for i in range(len(x)):
                x[i] += (lambda v: scaled(v))(step)
        return move

    @td.kernel
    def span(x: Array[T], mode: Mode = Mode.FLIP) -> f32:
        pair = Pair(x[0], x[len(x) - 1])
        return pair.low - pair.high if mode == Mode.FLIP else pair.high - pair.low

    @td.kernel(math="fast")
    def stray(x: Array[f32], at: i32) -> f32:
        return x[at]

    @td.compute(workgroup_size=4)
    def number(x: Array[f32]) -> None:
        x[td.global_id().x] = td.local_id().x

    @td.fragment
    def red(uv) -> td.vec4:
        return td.vec4(1.0, 0.0, 0.0, 1.0)

    @td.program
    def climb(x: Array[f32], depth=1):
        if depth:
            return climb(x, depth - 1)
        steps = 0
        for _ in td.loop(lambda: stray(x, 0) < 20.0, max_iterations=50):
            stepper(2.0)(x)
            steps += 1
        return steps

    with open("sent", "wb") as file:
        pickle.dump((stepper(2.0), span, stray, number, red, climb), file)
"""
RECEIVER = """
    import pickle

    with open("sent", "rb") as file:
        move, span, stray, number, red, climb = pickle.load(file)
    move(x := np.arange(8, dtype=np.float32))
    assert x.tolist() == list(range(6, 14)) and span(x) == -7 and span(x, 0) == 7
    assert pickle.loads(pickle.dumps(span))(x) == -7
    number.dispatch(2, x)
    assert x.tolist() == [0, 1, 2, 3] * 2
    assert climb(x) == 4 and x[1] == 25
    red.draw(canvas := td.Canvas(2, 2))
    assert canvas.read()[0, 0].tolist() == [255, 0, 0, 255]
    try:
        stray(x, 8)
    except IndexError as error:
        print(error)
"""
IN_IPYTHON = """
import sys
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
for cell in sys.stdin.read().split("\\n\\n@"):
    shell.run_cell(cell if cell.startswith("import") else "@" + cell, store_history=True).raise_error()
"""


@pytest.mark.parametrize("origin", ["script", "postponed annotations", "notebook"])
def test_what_main_defines_runs_where_its_source_is_not(tmp_path, origin):
    sender = tmp_path / "script.py"
    future = "from __future__ import annotations\n" * (origin == "postponed annotations")
    sender.write_text(future + PREAMBLE + textwrap.dedent(SENDER))
    if origin == "notebook":
        pytest.importorskip("IPython")
        with sender.open() as cells:
            run_python("-c", IN_IPYTHON, cwd=tmp_path, stdin=cells, IPYTHONDIR=tmp_path)
    else:
        run_python(sender, cwd=tmp_path)
    # The receiver takes the sender's file name, so a kernel that read that file would find other code.
    assert "return x[at]" in run_script(tmp_path, RECEIVER, TREADLE_PREFER="cpu").stdout


def test_a_spawned_pool_takes_closures_and_the_scripts_own_types(tmp_path):
    script = """
        import multiprocessing

        @td.struct
        class Gain:
            by: f32

        def apply(kernel, gain):
            return kernel(np.ones(4, np.float32), gain)

        if __name__ == "__main__":
            offset = 1.0

            @td.kernel
            def weigh(x: Array[f32], gain: Gain) -> f32:
                result = offset
                for i in range(len(x)):
                    result += gain.by * x[i]
                return result

            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(*pool.starmap(apply, [(weigh, Gain(2.0)), (weigh, Gain(3.0))], 1))
    """
    assert run_script(tmp_path, script, TREADLE_PREFER="cpu").stdout == "9.0 13.0\n"


def test_a_module_that_the_receiver_lacks_can_be_sent_by_value(tmp_path):
    module = tmp_path / "absent.py"
    module.write_text(PREAMBLE + "@td.kernel\ndef twice(v: f32) -> f32:\n    return 2 * v\n")
    script = """
        import cloudpickle, os, pickle, sys
        import absent

        cloudpickle.register_pickle_by_value(absent)
        data = pickle.dumps(absent.twice)
        os.remove(sys.modules.pop("absent").__file__)
        print(pickle.loads(data)(4.0), "absent" in sys.modules)
    """
    assert run_script(tmp_path, script, TREADLE_PREFER="cpu").stdout == "8.0 False\n"


def scaler(factor):
    @td.kernel
    def scale(x: Array[f32]) -> None:
        for i in range(len(x)):
            x[i] *= factor

    return scale


@pytest.mark.parametrize("pickler", [pickle, cloudpickle])
def test_a_closure_keeps_what_it_captured_and_compiles_once_for_all_its_copies(tier, pickler):
    data = pickler.dumps([scaler(2.0), scaler(5.0), total])
    double, quintuple, importable = pickle.loads(data)
    double(x := ramp(4))
    quintuple(x)
    same(x, 10 * ramp(4))
    assert importable is total and pickle.loads(data)[0] is double
    assert copy.deepcopy(double) is double


def test_each_copy_of_a_program_has_its_own_captured_arrays(compute_tier):
    tally = td.zeros(1)

    @td.program
    def count():
        shift(tally, 1.0)
        return total(tally)

    count()
    data = pickle.dumps(count)
    assert [float(pickle.loads(data)()) for _ in range(2)] == [2, 2]
    assert tally.read()[0] == 1


def test_another_python_version_is_refused():
    load, (data,) = scaler(2.0).__reduce__()
    with pytest.raises(pickle.UnpicklingError, match=r"Python 3\.2,"):
        load(bytes([3, 2]) + data[2:])


@td.struct
class Body:
    position: td.vec3
    mass: f32


@pytest.mark.parametrize(
    "value",
    [np.uint64(2**63 + 1), np.float64(0.1), np.True_, td.vec3(1, 2, 3), td.ivec2(1, -2), td.mat2(1, 2, 3, 4)],
    ids=str,
)
def test_a_scalar_keeps_its_type(value):
    made = td.scalar(value)
    copied = pickle.loads(pickle.dumps(made))
    assert (copied.dtype, copied.shape, repr(copied)) == (made.dtype, made.shape, repr(made))
    same(copied.read(), np.asarray(value))


@pytest.mark.parametrize("dtype", [np.float64, np.int64, np.uint8, bool, Body.dtype], ids=str)
@pytest.mark.parametrize("shape", [(0,), (2, 3)], ids=str)
def test_a_resident_keeps_its_type_and_shape(dtype, shape):
    values = np.ones(shape, dtype)
    same(pickle.loads(pickle.dumps(td.resident(values))).read(), values)


def test_a_marked_resident_is_not_pickled_as_a_sound_one(tier):
    with pytest.raises(IndexError):
        pickle.dumps(failed())


def test_errors_keep_their_text_and_place():
    @td.kernel
    def racy(x: Array[f32]) -> None:
        for i in td.parallel(len(x)):
            x[0] = i

    with pytest.raises(td.RaceError) as raised:
        racy(ramp(4))
    for error in (raised.value, td.DeviceError("lost"), td.TierError("it", {"cpu": "no"})):
        copied = pickle.loads(pickle.dumps(error))
        assert (type(copied), str(copied), vars(copied)) == (type(error), str(error), vars(error))


def test_a_loaded_plan_goes_with_its_present_state_and_no_file(compute_tier, tmp_path):
    state = td.zeros(3)

    @td.program
    def tick(step: td.f32):
        state.fill(state[0] + step)
        return td.sum(state)

    with pytest.raises(TypeError, match=r"save\(\) the plan"):
        pickle.dumps(tick.plan(1.0))
    tick.plan(1.0).save(path := tmp_path / "tick.trdl")
    loaded = td.load(path)
    path.unlink()
    assert float(loaded(1.0)) == 3
    assert float(pickle.loads(pickle.dumps(loaded))(2.0)) == 9
    assert float(loaded(1.0)) == 6


def test_a_task_that_cloudpickle_sent_finds_its_lambdas_in_the_script(tmp_path):
    run_script(
        tmp_path,
        """
        import cloudpickle

        def task(block):
            @td.kernel
            def double(x: Array[f32]) -> None:
                for i in range(len(x)):
                    x[i] *= 2.0

            double(block)
            return td.sort_by(block, key=lambda v: -v)

        data = cloudpickle.dumps(task)
        assert cloudpickle.loads(data)(np.float32([1, 2])).tolist() == [4, 2]
        """,
        TREADLE_PREFER="cpu",
    )


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("runtime.parcels", "_restore"),
        ("runtime.parcels", "_type_of_script"),
        ("runtime.kernels", "Kernel.__init__"),
        ("recording.programs", "Program"),
        ("recording.programs", "Program.__init__"),
        ("recording.programs", "program"),
        ("recording.loops", "loop"),
        ("graph.scopes", "fuse"),
        ("artifact", "load"),
        ("runtime.cells", "memory"),
        ("runtime.queue", "wait"),
        ("nn.gradients", "no_grad"),
        ("nn.places", "manual_seed"),
    ],
)
def test_the_names_in_a_pickle_of_the_first_release_are_found(module, name):
    named = pickle.PROTO + b"\4" + pickle.GLOBAL + f"treadle.{module}\n{name}\n".encode() + pickle.STOP
    found = pickling.unpack(bytes(sys.version_info[:2]) + named + pickle.dumps([]))
    assert found.__name__ == name.split(".")[-1]
