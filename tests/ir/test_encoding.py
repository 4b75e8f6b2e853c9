import re

import numpy as np

import treadle as td
from treadle import Array, f32, frontend, ir
from treadle.ir.encoding import decode, describe, encode
from treadle.ir.printer import show
from treadle.ir.verify import verify
from treadle.lang.types import resolve
from treadle.target import Target


def shuffled(x: Array[f32], a: f32) -> None:
    near, far = td.shared(f32, 8, zeroed=False), td.shared(f32, 8, zeroed=False)
    i = td.local_id().x
    near[i], far[i] = x[i] * -0.0, np.sin(a)
    td.barrier()
    while near[i] < a:
        near[i] += 1
    assert far[7 - i] > 0, f"at {i}"
    td.atomic_add(x, 0, near[7 - i])


def translated():
    return frontend.translate_entry(shuffled, [resolve(Array[f32]), resolve(f32)], (8, 1, 1), Target(), True)


def test_a_function_comes_back_whole():
    function = translated().function
    back = decode(encode(function))
    verify(back)
    assert re.sub(r"0x\w+", "", show(back)) == re.sub(r"0x\w+", "", show(function))
    for name in ("site", "span"):
        held = [[getattr(each, name, None) for each in ir.walk(one.body)] for one in (back, function)]
        assert held[0] == held[1] and any(held[0])
    assert {buffer.name for buffer in back.body[-1].unset} == {"near", "far"}
    assert encode(back) == encode(function) == encode(translated().function)


def test_a_long_chain_of_operations_needs_no_recursion():
    value = param = ir.Param("x", ir.F32)
    for _ in range(5000):
        value = value * param
    back = decode(encode(ir.Function("chain", (), (param,), [], (value,))))
    assert len(ir.postorder(back.results)) == 5001


def test_a_description_depends_on_how_leaves_are_named_and_not_on_which_they_are():
    a, b = ir.Param("a", ir.I32), ir.Param("b", ir.I32)
    assert (
        describe([a - b], [a, b].index) == describe([b - a], [b, a].index) != describe([b - a], [a, b].index)
    )
