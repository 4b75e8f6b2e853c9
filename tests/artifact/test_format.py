"""The `.trdl` format: its tags, its limits, and what the reader does with files that break its rules."""

import copy
import hashlib
import json
import random
import re
import struct
import time

import numpy as np
import pytest

import treadle as td
from tests.processes import ROOT, run_python
from tests.released.survey import TAGS
from tests.saved_programs import CORPUS, N, floats, mirrored
from treadle.artifact import tags
from treadle.ir.primitives import PRIMITIVES

TABLES = {
    table: getattr(
        tags, {"memory": "MEMORIES", "parameter kind": "PARAMETERS"}.get(table, f"{table.upper()}S")
    )
    for table in TAGS
}
STATEMENT, NODE = tags.STATEMENTS.index, tags.NODES.index


def test_tags_keep_their_numbers():
    for table, names in TAGS.items():
        assert list(TABLES[table][: len(names.split())]) == names.split()


def test_every_operation_of_the_front_end_has_a_tag():
    assert set(tags.OPERATIONS) == {name for name, each in PRIMITIVES.items() if not each.machine}


def test_the_docs_list_every_tag_in_order():
    page = (ROOT / "docs" / "format.md").read_text(encoding="utf-8")
    for names in TABLES.values():
        assert f"`{' '.join(names)}`" in page


def packed(document, contents=b""):
    """A file with a right checksum, made from the docs and not by Treadle."""
    text = document if isinstance(document, bytes) else json.dumps(document).encode()
    header = struct.pack("<4sIQQ", b"TRDL", 1, len(text), len(contents))
    return header + hashlib.sha256(header + text + contents).digest() + text + contents


def unpacked(data):
    (length,) = struct.unpack_from("<Q", data, 8)
    return json.loads(data[56 : 56 + length]), data[56 + length :]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    path, made = tmp_path_factory.mktemp("files") / "a.trdl", {}
    with td.using(prefer=["cpu"]):
        for name, (program, make) in CORPUS.items():
            program.plan(*make(0)).save(path)
            made[name] = path.read_bytes()
    return made


@pytest.fixture
def load(tmp_path, cpu):
    def load_bytes(data):
        (tmp_path / "a.trdl").write_bytes(data)
        return td.load(tmp_path / "a.trdl")

    return load_bytes


def test_every_truncation_and_every_changed_byte_is_refused(load):
    data = (ROOT / "tests" / "revision_1.trdl").read_bytes()
    places = [*range(64), *range(64, len(data), 7), len(data) - 1]
    flipped = [data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :] for at in places]
    for damaged in [*(data[:at] for at in places), *flipped, data + b"\0"]:
        with pytest.raises(td.ArtifactError, match=r"reads revision 1\. Rebuild.*treadle build"):
            load(damaged)


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (packed(b"[" * 1_000_000), "nests more than 256 deep"),
        (packed(b'["\\\\",' + b"[" * 300), "nests more than 256 deep"),
        (packed(b'{"a":' * 100_000), "an object"),
        (packed(b"[1.5]"), "no integer"),
        (packed(b"[NaN]"), "no integer"),
        (packed(b"[" + b"9" * 100_000 + b"]"), "not JSON"),
        (packed(b'["\\ud800"]'), "not Unicode"),
        (packed(b'["\xff"]'), "not JSON"),
        (struct.pack("<4sIQQ32x", b"TRDL", 1, 1 << 40, 0), "past 33,554,432 bytes"),
        (struct.pack("<4sIQQ32x", b"TRDL", 1, 0, 1 << 60), "its header says"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_file_past_a_limit_is_refused_at_once(load, data, complaint):
    start = time.process_time()
    with pytest.raises(td.ArtifactError, match=complaint):
        load(data)
    assert time.process_time() - start < 2


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(td.ArtifactError, match="not a regular file"):
        td.load(tmp_path)


class Editable:
    """A file's structure, with ways to find things in it."""

    def __init__(self, data):
        self.document, self.contents = unpacked(data)
        self.form = self.document[6][0]

    def function(self, name):
        return next(function for function, _, _ in self.document[4] if function[0] == name)

    def statements(self, name, kind):
        def walk(block):
            for statement in block:
                yield statement
                places = {"if": (2, 3), "for": (5,), "loop": (1,), "workgroups": (2,)}
                for place in places.get(tags.STATEMENTS[statement[0]], ()):
                    yield from walk(statement[place])

        return [each for each in walk(self.function(name)[4]) if each[0] == STATEMENT(kind)]

    def bytes(self):
        return packed(self.document, self.contents)


def setting(find, place, value):
    return lambda file: find(file).__setitem__(place, value(file) if callable(value) else value)


def first(name, kind):
    return lambda file: file.statements(name, kind)[0]


def unchecked_lookup(file):
    """`table[index[i]]` takes the loaded number, and not the `bound` of it."""
    bounds = file.statements("look_up", "bound")
    file.statements("look_up", "load")[-1][2] = [bounds[1][1]]
    bounds[1][:] = bounds[0]


def racing_store(file):
    """Every iteration of a loop that is declared parallel stores to the element that its data picks."""
    file.statements("look_up", "for")[0][6] = tags.MODES.index("parallel")
    file.statements("look_up", "store")[0][2] = file.statements("look_up", "load")[-1][2]


def short_capture(file):
    file.document[3][0][1:], file.contents = [96, 4, 96], file.contents[:96]


BREACHES = {
    "past its element": ("weighed", setting(first("saxpy", "constant"), 2, 4)),
    "from constants and checked": ("weighed", setting(first("saxpy", "store"), 3, 1)),
    "no counter gave it": ("weighed", setting(first("saxpy", "store"), 7, True)),
    "operands of the wrong type": ("weighed", setting(first("saxpy", "store"), 6, 1)),
    "`mul` has operands of the wrong type": (
        "weighed",
        setting(lambda file: file.statements("saxpy", "operation")[0][3], 0, 1),
    ),
    "as another type": ("weighed", setting(lambda file: file.function("saxpy")[2][0], 4, 1)),
    "not in scope": ("relax", setting(lambda file: file.function("inner"), 5, [12])),
    "in `saxpy`, a jump has no loop": (
        "weighed",
        lambda file: file.function("saxpy")[4].append([STATEMENT("continue")]),
    ),
    "loaded: a jump has no loop": ("weighed", lambda file: file.form[5].append([NODE("break")])),
    "a barrier stands outside": (
        "weighed",
        lambda file: file.function("saxpy")[4].append([STATEMENT("barrier"), None, False]),
    ),
    "is seen as 384 bytes, and has 192": (
        "weighed",
        setting(lambda file: file.function("saxpy")[2][0], 3, 8),
    ),
    "is seen as 192 bytes, and has 96": ("weighed", short_capture),
    "says it does not": ("weighed", setting(lambda file: file.document[4][0], 2, [False] * 3)),
    "free of races": ("weighed", racing_store),
    "born in the program": ("weighed", setting(lambda file: file.form[2], 0, [0, 0])),
    "a result has the wrong size": ("weighed", setting(lambda file: file.form[8], 3, [N + 1])),
    "outside its range": ("nested", setting(lambda file: file.form, 1, 0)),
    "outside its workgroups": (
        "entry",
        lambda file: file.function("tally")[4].append(file.statements("tally", "check")[0]),
    ),
    "no canvas, or one of another size": ("picture", setting(lambda file: file.document[2][0][2], 2, 11)),
}


@pytest.mark.parametrize("complaint", BREACHES)
def test_a_breach_of_the_rules_is_refused(files, load, complaint):
    name, alter = BREACHES[complaint]
    alter(file := Editable(files[name]))
    with pytest.raises(td.ArtifactError, match=re.escape(complaint)):
        load(file.bytes())


def test_an_index_without_a_check_gets_one(files, tmp_path, compute_tier):
    unchecked_lookup(file := Editable(files["weighed"]))
    (path := tmp_path / "a.trdl").write_bytes(file.bytes())
    x, index = floats(0), np.arange(N, dtype=np.int32)
    assert np.array_equal(td.load(path)(x, index), CORPUS["weighed"][0](x, index))
    with pytest.raises(IndexError, match="out of range for `table`"):
        td.load(path)(x, index + (1 << 28))


def test_a_barrier_that_only_some_invocations_reach_is_refused(tmp_path, compute_gpu):
    mirrored.plan(floats(0)).save(path := tmp_path / "a.trdl")
    file = Editable(path.read_bytes())
    launch, (barrier,) = file.statements("mirror", "workgroups")[0], file.statements("mirror", "barrier")
    lane = file.statements("mirror", "store")[0][2][0]
    barrier[:] = [STATEMENT("for"), "k", launch[1][0], lane, launch[1][0], [barrier[:]], 4, None, 0]
    path.write_bytes(file.bytes())
    with pytest.raises(td.ArtifactError, match="barrier"):
        td.load(path)


def altered(data, seed):
    """One to three changes anywhere in the structure, most of which keep it well formed."""
    chance = random.Random(seed)
    document, contents = unpacked(data)
    for _ in range(chance.choice([1, 1, 2, 3])):
        arrays = [document[2], *document[3:]]
        for array in arrays:
            arrays += (item for item in array if isinstance(item, list))
        array = chance.choice([each for each in arrays if each])
        at, other = chance.randrange(len(array)), chance.randrange(len(array))
        item = array[at]
        if isinstance(item, bool):
            array[at] = not item
        elif isinstance(item, int):
            near = [item + 1, item - 1, item + 1, item - 1, 2 * item, item + 4, 0, 1, chance.randrange(12)]
            array[at] = chance.choice([*near, -1, (1 << 31) - 1, 1 << 64, None])
        elif isinstance(item, str):
            array[at] = chance.choice(["", "a b", '"\n*/ {}', "\0", "é" * 300, "__class__", "main", 0])
        elif (choice := chance.random()) < 0.4:
            del array[at]
        elif choice < 0.7:
            array.insert(other, copy.deepcopy(item))
        else:
            array[at], array[other] = array[other], item
    return packed(document, contents)


def fuzz(folder, seeds):
    """In a process of its own, since the fault that it looks for would end one."""
    outcomes = dict.fromkeys(["refused", "loaded", "ran"], 0)
    for seed in seeds:
        name = sorted(CORPUS)[seed % len(CORPUS)]
        original = (folder / f"{name}.trdl").read_bytes()
        (path := folder / "altered.trdl").write_bytes(data := altered(original, seed))
        print(name, seed, flush=True)
        try:
            loaded = td.load(path)
        except td.ArtifactError:
            outcomes["refused"] += 1
            continue
        outcomes["loaded"] += 1
        if may_run_long(original, data):
            continue
        try:
            loaded(*CORPUS[name][1](0))
            td.wait()
            outcomes["ran"] += 1
        except (TypeError, IndexError, AssertionError, ValueError, OverflowError, td.TierError) as error:
            # The plan's own complaints name it or its kernel. One from inside Treadle would not.
            assert "`" in str(error), error
    return outcomes


def may_run_long(original, data):
    """A valid plan may loop for ever, as its source could have."""
    before, after = Editable(original), Editable(data)
    if b"2147483647" in data:
        return True
    whiles = [each[0] for each in before.document[4] if before.statements(each[0][0], "loop")]
    return any(function not in [each[0] for each in after.document[4]] for function in whiles)


def test_an_altered_file_with_a_right_checksum_is_refused_or_runs(files, tmp_path):
    for name, data in files.items():
        (tmp_path / f"{name}.trdl").write_bytes(data)
    script = "import json, pathlib, sys; from tests.artifact.test_format import fuzz; "
    script += "print(json.dumps(fuzz(pathlib.Path(sys.argv[1]), range(240))))"
    output = run_python("-c", script, tmp_path, cwd=ROOT, TREADLE_PREFER="cpu").stdout
    outcomes = json.loads(output.splitlines()[-1])
    assert outcomes["refused"] > 100
    assert outcomes["ran"] > 10
