"""The code of the CUDA tier, which needs no GPU to be looked at."""

import re

import numpy as np
import pytest

import treadle as td
from tests import assembly
from tests.processes import run_with_samples
from tests.samples import inner, norm2, saxpy, shift, total, xpby
from treadle import Array, f32, vec4
from treadle.backends.cuda.code import WhileNode, kernels_in
from treadle.backends.cuda.portable import UnopenedDriver
from treadle.compiler.pipeline import compile_graph
from treadle.compiler.schedule import CompileOptions
from treadle.programs.plans import planned_call
from treadle.runtime import queue

needs_ptxas = pytest.mark.skipif(not assembly.is_possible(), reason="NVIDIA's ptxas is not installed")


def code_of(program, *args):
    with td.using(prefer=["cpu"]), queue.LOCK:
        graph = planned_call(program.plan(*args)).recording.graph
        _, schedule = compile_graph(graph, UnopenedDriver(), CompileOptions(), [None] * len(graph.inputs), ())
    (step,) = schedule.steps
    return step.code


def test_default_maths_is_rounded_one_operation_at_a_time():
    text = saxpy.source("cuda")
    assert "mul.rn.f32" in text and "add.rn.f32" in text and "fma" not in text and ".ftz" not in text
    assert "fma.rn.f32" in td.kernel(saxpy.py_func, math="fast").source("cuda")


def test_a_map_moves_sixteen_bytes_at_a_time():
    assert re.search(r"st\.global\.v4", saxpy.source("cuda"))


def test_a_reduction_ends_in_the_kernel_that_makes_it():
    assert total.source("cuda").startswith("// kernel 1 of 1\n")


def test_no_store_takes_the_low_bits_of_a_wider_register():
    @td.kernel
    def low_bits(x: Array[td.f64], words: Array[td.u32], octets: Array[td.u8]):
        words[0] = td.u32(td.bitcast(x[0] + 1.0, td.u64))
        octets[0] = td.u8(td.bitcast(f32(x[1]) + 1.0, td.u32))

    text = low_bits.source("cuda")
    assert len(re.findall(r"st\.global\.[bu](8|32)", text)) >= 2
    assert not re.search(r"st\.\S+(32\s+\[.*\], %rd|8\s+\[.*\], %rd?)\d", text)


def test_a_negation_is_hidden_from_the_assembler():
    @td.kernel
    def largest(x: Array[td.i32]):
        x[0] = max(x[1], -x[2], x[3] * -4096)

    assert "max.s32" in (text := largest.source("cuda")) and "neg.s32" not in text


def test_an_authors_name_stays_out_of_the_code():
    def θ(x: Array[f32]):
        x[0] = 1.0

    θ.__name__ = θ.__qualname__ = 'a"; .entry b'
    assert td.kernel(θ).source("cuda").count(".entry") == 1


@needs_ptxas
def test_a_local_array_that_loops_index_lives_in_registers():
    @td.kernel
    def moments(x: Array[vec4], out: Array[f32]):
        for i in range(len(out)):
            sums = td.local(f32, 24)
            for j in range(len(x)):
                for k in range(24):
                    sums[k] = sums[k] * x[j].x + x[j].y
            for k in range(24):
                out[i] += sums[k]

    assert " 0 bytes stack frame" in assembly.assemble(moments.source("cuda"), 90, "-v")


@td.kernel
def difference(p: Array[f32], q: Array[f32]):
    for i in range(len(q)):
        q[i] = 2.5 * p[i] - p[i - 1] - p[(i + 1) % len(p)]


@td.program
def descend(x, r, p, q):
    rr = norm2(r)
    for _ in td.loop(lambda: rr > 1e-6, max_iterations=1000):
        difference(p, q)
        alpha = rr / inner(p, q)
        saxpy(alpha, p, x)
        saxpy(-alpha, q, r)
        old, rr = rr, norm2(r)
        xpby(r, rr / old, p)


def test_a_loop_of_small_steps_is_one_kernel_with_a_barrier_for_each_dependence():
    code = code_of(descend, *(td.zeros(1 << 14) for _ in range(4)))
    (loop,) = (each for each in code.steps if each.is_cooperative)
    # One more barrier follows the loop, before its numbers are stored.
    assert code.modules[loop.module].count("atom.release") <= 4 + 1


def test_a_loop_of_large_steps_is_a_node_of_a_graph():
    code = code_of(descend, *(td.zeros(1 << 22) for _ in range(4)))
    (loop,) = (each for each in code.steps if isinstance(each, WhileNode))
    assert code.is_graph and not any(each.is_cooperative for each in kernels_in(code.steps))
    assert len(loop.body) <= 4


def test_copies_of_a_call_share_a_kernel():
    @td.program
    def many(x, y):
        for _ in range(20):
            difference(x, y)
            difference(y, x)

    code = code_of(many, td.zeros(100), td.zeros(100))
    assert (len(code.steps), len(code.modules)) == (40, 1)


def test_a_kernel_that_cannot_be_parallel_is_declined():
    @td.kernel
    def running(x: Array[f32]):
        for i in range(1, len(x)):
            x[i] += x[i - 1]

    with pytest.raises(td.TierError, match="in order"):
        running.source("cuda", np.zeros(9, f32))
    assert "cuda: yes" in shift.explain()


def test_without_a_gpu_the_tier_costs_nothing_and_prints_nothing(tmp_path):
    script = """
        from treadle.backends.cuda import discovery

        discovery.may_have_device = lambda: False
        shift(x := td.zeros(3), 2.0)
        print(x.read(), td.adapters()[0].reason)
        print([name for name in sys.modules if name.startswith("treadle.backends.cuda.api")])
    """
    done = run_with_samples(tmp_path, script, TREADLE_PREFER="cuda,cpu")
    assert re.fullmatch(r"\[2. 2. 2.\] no NVIDIA GPU.*550 or later\n\[\]\n", done.stdout) and not done.stderr
