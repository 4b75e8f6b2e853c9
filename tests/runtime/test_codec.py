import dataclasses
import json
import struct
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest

import treadle as td
from treadle import cache, codec, ir
from treadle.errors import Span

SPAN = Span("a.py", 1, 2, 3, "x[i] = '\udc80é\n'", Span("b.py", 4, 5, 6, "f()"))
SAMPLES = [
    *(None, True, 1, 1.0, 0.0, -0.0, float("inf"), -(1 << 20000), "1", b"1", b"\n", "", b""),
    *((), [], {}, frozenset(), (1, True, 1.0), [1], {1: 2}, {2: 1}, (b"a", b"bc", b"a"), SPAN, tuple(SPAN)),
    frozenset(["a", "b", (1, ir.F32)]),
    ir.Site(3, IndexError, "out", SPAN, fields=(ir.Field(0, ir.I32),)),
    td.RaceError,
]


@pytest.mark.parametrize("at", range(len(SAMPLES)))
def test_plain_data_comes_back(at):
    back = codec.decode(codec.encode(SAMPLES[at]))
    assert back == SAMPLES[at] and type(back) is type(SAMPLES[at])
    assert codec.digest(back) == codec.digest(SAMPLES[at])


def test_digests_differ():
    assert len(set(map(codec.digest, SAMPLES))) == len(SAMPLES)


def test_a_nan_keeps_its_bits():
    bits = bytes.fromhex("fff8000000000123")
    assert struct.pack(">d", codec.decode(codec.encode(struct.unpack(">d", bits)[0]))) == bits


def test_a_digest_ignores_which_parts_are_one_object():
    part = ([1000], "ab")
    assert codec.digest(part, part) == codec.digest(([int("1000")], "".join("ab")), ([1000], "ab"))


def test_equal_lists_come_back_apart():
    first, second = codec.decode(codec.encode([[], []]))
    assert first is not second


def test_a_digest_is_the_same_in_another_process():
    script = "from treadle import codec; print(codec.digest(frozenset('abcdefgh')))"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert printed.stdout.strip() == codec.digest(frozenset("abcdefgh"))


class Foreign(NamedTuple):
    x: int


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: int


@pytest.mark.parametrize(
    "value",
    [Foreign(1), Frozen(1), {1}, np.int32(1), np.float64(1), len, int, ir.ZERO, ir.Break(), SystemExit],
)
def test_anything_else_is_refused(value):
    with pytest.raises(TypeError, match="no plain data"):
        cache.put("key", [value])


@pytest.mark.parametrize(
    "name",
    [("os", "getcwd"), ("builtins", "eval"), ("treadle.cache", "os"), ("treadle.__main__", "main")],
)
def test_decoding_finds_only_plain_data(name):
    rows = json.loads(codec.encode(ValueError))
    rows[0][1:] = name
    with pytest.raises(ValueError, match="no plain data"):
        codec.decode(json.dumps(rows).encode() + b"\n")


def test_every_truncation_is_noticed():
    data = codec.encode((SPAN, b"some bytes"))
    for length in range(len(data)):
        with pytest.raises(ValueError, match="cannot be decoded"):
            codec.decode(data[:length])


def test_users_exceptions_of_one_name_stay_apart():
    errors = [type("Diverged", (ValueError,), {}) for _ in range(2)]
    assert codec.decode(codec.encode(errors)) == errors
    assert codec.digest(errors[0]) != codec.digest(errors[1])
