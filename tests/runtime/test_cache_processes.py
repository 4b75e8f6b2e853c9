"""The disk cache as separate processes see it."""

import json
import os
import pickletools
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.conftest import TIERS, require
from tests.processes import run_python, run_script
from treadle import codec

SCRIPT = """
    import os

    FACTOR = float(os.environ["FACTOR"])
    exec(os.environ["START"])

    @td.kernel
    def total(x: Array[f32]) -> f32:
        result = 0.0
        for i in range(len(x)):
            result += FACTOR * x[i]
        return result

    print(total(np.ones(10, np.float32)))
"""

EVERYTHING = """
    import json, os, sys, warnings
    from treadle import nn

    td.configure(prefer=list(dict.fromkeys([os.environ["TIER"], "cpu"])))

    @td.kernel
    def wave(x: Array[f32], a: f32) -> None:
        for i in range(len(x)):
            x[i] = np.sin(x[i]) * a

    @td.kernel
    def running(x: Array[f32]) -> None:
        for i in range(1, len(x)):
            x[i] += x[i - 1]

    class Negative(ValueError):
        pass

    @td.kernel
    def checked(x: Array[f32]) -> None:
        for i in range(len(x)):
            if x[i] < 1:
                raise Negative(f"at {i}")

    @td.compute(workgroup_size=8)
    def mirror(x: Array[f32]) -> None:
        x[td.global_id().x] = 7 - td.local_id().x

    @td.program
    def settle(x: Array[f32], a: f32):
        for _ in td.loop(max_iterations=3):
            wave(x, a + 1)
        return td.sum(td.inclusive_scan(x))

    @td.fragment
    def shade(at: td.vec2, x: Array[f32]):
        return td.vec4(x[int(at.x)] / 8, 0, 0, 1)

    @td.vertex
    def place(at: td.vec2, instance: i32, x: Array[f32]):
        return td.vec4(at, 0, 1), at / x[instance + 1]

    @td.fragment
    def tint(at: td.vec2):
        return td.vec4(at, 0, 1)

    def call(x):
        wave(x, 2.0)
        return x.read()

    def warning(x):
        with warnings.catch_warnings(record=True) as given:
            running(x)
        return [str(each.message) for each in given][0]

    def failure(x):
        try:
            checked(x)
            td.wait()
        except Negative as error:
            return str(error)
        raise AssertionError("nothing was raised")

    def entry(x):
        mirror.dispatch(1, x)
        return x.read()

    def scope(x):
        with td.fuse():
            wave(x, 2.0)
            wave(x, 3.0)
        return x.read()

    def operations(x):
        return (td.sum(td.sort_by(x, lambda v: -v)) * 2 + 1).read()

    def program(x):
        return settle(x, 0.5).read()

    def draws(x):
        shade.draw(canvas := td.Canvas(8, 2, os.environ["TIER"].replace("cuda", "cpu")), x)
        td.draw(canvas, place, tint, instances=td.sum(td.resident([1, 1])), blend="add", args={"x": x})
        return canvas.read()

    def tensors(x):
        w = nn.Device(os.environ["TIER"]).tensor(x.read(), shape=(2, 4), requires_grad=True)
        (w @ w.transpose(0, 1)).sum().backward()
        return w.grad.data()

    found = {}
    for part in (call, warning, failure, entry, scope, operations, program, tensors, draws):
        before = set(sys.modules) if found else set()
        result = np.asarray(part(td.resident(np.arange(8, dtype=f32)))).tolist()
        found[part.__name__] = result, sorted(set(sys.modules) - before)
    print(json.dumps(found))
"""
COMPILER = re.compile(r"treadle\.(frontend\.(translation|calls)|compiler\.(?!schedule)|.*\.(emit|passes))")


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def result(folder, cache, *, factor=1, start=""):
    folder.mkdir(exist_ok=True)
    done = run_script(
        folder, SCRIPT, FACTOR=factor, START=start, TREADLE_CACHE_DIR=cache, TREADLE_PREFER="cpu"
    )
    assert done.stderr == ""
    return float(done.stdout)


def entries(cache):
    """Storing an entry again replaces its file, and so its inode."""
    return {path: path.stat().st_ino for path in cache.rglob("*") if path.is_file()}


def contents(cache):
    return {path: path.read_bytes() for path in entries(cache)}


@pytest.mark.parametrize("name", TIERS)
def test_a_second_process_gives_the_same_without_loading_the_compiler(name, tmp_path, cache):
    require(name)

    def run():
        return json.loads(run_script(tmp_path, EVERYTHING, TIER=name, TREADLE_CACHE_DIR=cache).stdout)

    cold, stored, warm = run(), entries(cache), run()
    assert any(map(COMPILER.match, cold["call"][1]))
    assert {part: each[0] for part, each in warm.items()} == {part: each[0] for part, each in cold.items()}
    loaded = {part: list(filter(COMPILER.match, modules)) for part, (_, modules) in warm.items()}
    assert loaded == {part: [] for part in warm}
    assert entries(cache) == stored


def test_every_entry_is_plain_data_or_machine_code(tmp_path, cache):
    assert result(tmp_path, cache) == 10
    payloads = [data[32:] for data in contents(cache).values()]
    assert [codec.decode(data) for data in payloads if data.startswith(b"[")]
    for data in payloads:
        with pytest.raises(ValueError, match=r"opcode|pickle"):
            list(pickletools.genops(data))


def test_processes_share_it(tmp_path, cache):
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda n: result(tmp_path / str(n), cache, factor=n), [1, 2, 3])) == [10, 20, 30]
    stored = entries(cache)
    assert result(tmp_path / "2", cache, factor=2) == 20
    assert entries(cache) == stored


DAMAGES = {
    "truncated": lambda data, other: data[: len(data) // 2],
    "flipped": lambda data, other: data[:-3] + bytes([data[-3] ^ 1]) + data[-2:],
    "swapped": lambda data, other: other,
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_what_is_damaged_is_made_again(damage, tmp_path, cache):
    assert result(tmp_path, cache) == 10
    sound = contents(cache)
    before = list(sound.values())
    for at, path in enumerate(sound):
        path.write_bytes(DAMAGES[damage](before[at], before[at - 1]))
    assert result(tmp_path, cache) == 10
    assert contents(cache) == sound


def test_a_folder_that_cannot_be_made_costs_only_time(tmp_path, cache):
    cache.write_text("a file is in the way")
    assert result(tmp_path, cache) == 10


@pytest.mark.skipif(sys.platform == "win32", reason="it needs POSIX's permissions and limits")
def test_a_cache_that_takes_no_writes_still_serves_what_it_has(tmp_path, cache):
    assert result(tmp_path, cache) == 10
    stored = entries(cache)
    for path in (cache, *cache.rglob("*")):
        path.chmod(0o500)
    # Permissions do not stop root, but a limit on the size of files does, as a full disk would.
    full = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))"
    assert [result(tmp_path, cache, factor=each, start=full) for each in (1, 2)] == [10, 20]
    assert entries(cache) == stored


def test_an_edit_of_treadle_itself_is_noticed(tmp_path, cache):
    """The edit keeps the file's size and, where the system notes every change, its time of modification."""
    shutil.copytree(Path(codec.__file__).parent, tmp_path / "treadle")
    script = "from treadle import cache; print(cache.fetch('key')); cache.put('key', 1)"

    def fetched():
        return run_python("-c", script, cwd=tmp_path, TREADLE_CACHE_DIR=cache).stdout.strip()

    assert [fetched(), fetched()] == ["None", "1"]
    path = tmp_path / "treadle" / "compiler" / "pipeline.py"
    status = path.stat()
    path.write_bytes(path.read_bytes().replace(b"a", b"b", 1))
    if sys.platform != "win32":
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert fetched() == "None"


def twice(folder, cache, script, tier="cpu", **second):
    """What a script prints with an empty cache, and then with the same cache and some variables set."""
    variables = {"TREADLE_CACHE_DIR": cache, "TREADLE_PREFER": tier}
    return [run_script(folder, script, **variables | more).stdout.split() for more in ({}, second)]


def test_a_loaded_translation_watches_its_captures_and_brings_its_own_ir(tmp_path, cache):
    script = """
        import os, sys
        FACTORS = [2]

        @td.kernel
        def scale(x: Array[i32]) -> None:
            for i in range(len(x)):
                x[i] *= FACTORS[0]

        x = td.resident(np.ones(1, i32))
        scale(x)
        if "AGAIN" in os.environ:
            # Nothing has compiled this group yet, and the capture changes before anything does.
            with td.fuse():
                scale(x)
                scale(x)
                FACTORS[0] = 5
            print(x.read()[0], "treadle.frontend.translation" in sys.modules)
            scale(x)
        print(x.read()[0])
    """
    assert twice(tmp_path, cache, script, AGAIN=1) == [["2"], ["8", "False", "40"]]


def test_a_function_that_replaces_one_of_maths_before_the_first_call_is_compiled(tmp_path, cache):
    script = """
        import math, os
        if "REPLACE" in os.environ:
            math.sqrt = lambda v: -v

        @td.kernel
        def root(x: f32) -> f32:
            return math.sqrt(x) + np.sqrt(9.0)

        print(root(4.0))
    """
    assert twice(tmp_path, cache, script, REPLACE=1) == [["5.0"], ["-1.0"]]


def test_an_entry_is_translated_again_for_other_limits(tmp_path, cache):
    require("webgpu")
    script = """
        import os
        td.configure(limits={"shared_bytes": int(os.environ.get("BYTES", 4096))})

        @td.compute(workgroup_size=1)
        def room(out: Array[i32]) -> None:
            out[0] = td.shared_bytes()

        room.dispatch(1, out := np.zeros(1, i32))
        print(out[0])
    """
    assert twice(tmp_path, cache, script, "webgpu", BYTES=1024) == [["4096"], ["1024"]]
