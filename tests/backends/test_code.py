"""A tier's code is plain data: it serves a range of sizes, and another process loads it with no compiler."""

import pytest

from tests.conftest import require
from tests.processes import run_script
from treadle import codec, ir
from treadle.compiler.analysis.known import Known
from treadle.runtime.settings import current
from treadle.runtime.tiers import driver_for

N, TRIPS = ir.Param("n", ir.I32), ir.Param("trips", ir.I32)


def compilation_on(tier):
    """Stores `trips * i` at each index `i`, by adding in an inner loop."""
    require(tier)
    out, i, total = ir.Buffer("out", (N,), 4, ir.I32), ir.Slot("i", ir.I32), ir.Var("total", ir.I32)
    inner = ir.For(
        ir.Slot("j", ir.I32), ir.ZERO, TRIPS, ir.ONE, [old := ir.Get(total), ir.Set(total, old + i)]
    )
    body = [ir.Set(total, ir.ZERO), inner, last := ir.Get(total), ir.Store(out, (i,), ir.ZERO, ir.I32, last)]
    function = ir.Function("f", (out,), (N, TRIPS), [ir.Parallel((i,), (N,), body)])
    return driver_for(tier, current()).compile(function, frozenset(), ())


def test_the_cpus_code_changes_only_where_an_inner_loop_must_look_for_ctrl_c():
    compilation = compilation_on("cpu")
    code = compilation.code(known := Known((N, TRIPS), (100, 3)))
    assert known.guards().hold((1 << 30, 100_000)) and not known.guards().hold((100, 1 << 30))
    assert compilation.code(Known((N, TRIPS), (100, 1 << 30))) != code


@pytest.mark.parametrize("tier", ["cpu", "webgl2", "webgpu"])
def test_another_process_runs_it_on_other_sizes_without_a_compiler(tier, tmp_path):
    compilation = compilation_on(tier)
    code = compilation.code(known := Known((N, TRIPS), (100, 3)))
    assert known.guards().hold((5, 7))
    (tmp_path / "code").write_bytes(codec.encode(code))
    script = f"""
        import re, sys
        from treadle import codec
        from treadle.backends.registry import BACKENDS

        before = set(sys.modules)
        driver = BACKENDS[{tier!r}].open()
        with open("code", "rb") as file:
            launch = driver.load(codec.decode(file.read()), (5, 7))
        launch.run((out := driver.allocate(20, 4)).handle, 5, 7)
        driver.download(out, found := np.empty(20, np.uint8))
        new = set(sys.modules) - before
        print(found.view(np.int32), [name for name in new if re.match("treadle.*(emit|passes|compil)", name)])
    """
    # The first process may have to compile the thread pool.
    *_, last = (run_script(tmp_path, script, TREADLE_NUM_THREADS=2) for _ in range(2))
    assert last.stdout == "[ 0  7 14 21 28] []\n"
