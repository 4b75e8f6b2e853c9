"""The `tier` fixture, which runs a test once on each tier that this machine has."""

import gc
import getpass
import os
import tempfile
import zlib

import pytest

os.environ.setdefault(
    "TREADLE_CACHE_DIR", os.path.join(tempfile.gettempdir(), f"treadle-tests-{getpass.getuser()}")
)
os.environ.pop("TREADLE_PREFER", None)

import treadle as td
from tests import assembly, verification

verification.install()

DRAWING_TIERS = ("webgpu", "webgl2", "cpu")
TIERS = ("cuda", *DRAWING_TIERS)
COMPUTE_GPUS = ("cuda", "webgpu")
"""The tiers that take every entry, and keep their Scalars on a device."""


def missing_tiers():
    return {adapter.tier: adapter.reason for adapter in td.adapters() if not adapter.available}


def require(name):
    """With TREADLE_REQUIRE_TIERS=1, as in CI, a tier that software can provide fails its tests if absent."""
    reason = missing_tiers().get(name)
    if reason:
        is_required = os.environ.get("TREADLE_REQUIRE_TIERS") and name != "cuda"
        (pytest.fail if is_required else pytest.skip)(f"{name}: {reason}")


def on_tiers(*names):
    @pytest.fixture(params=names)
    def fixture(request):
        require(request.param)
        with td.using(prefer=[request.param]):
            yield request.param

    return fixture


@pytest.fixture(autouse=True, scope="module")
def earlier_objects_are_not_searched_again():
    """The caches that other modules have filled would make each of this one's collections take seconds."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def own_cache_if_patched(request):
    """No key of the disk cache covers a patch of Treadle, so such a test must neither read nor feed it."""
    if "monkeypatch" in request.fixturenames:
        folder = request.getfixturevalue("tmp_path_factory").mktemp("cache")
        request.getfixturevalue("monkeypatch").setenv("TREADLE_CACHE_DIR", str(folder))


@pytest.fixture(autouse=True)
def ptx_assembles_without_a_gpu():
    """Where CUDA cannot run, whatever a test compiles for WebGPU is compiled for CUDA too, and assembled."""
    if "cuda" not in missing_tiers() or not assembly.is_possible():
        yield
        return
    with assembly.graphs_for_webgpu() as compiled:
        yield
    assembly.assemble_all(compiled)


tier = on_tiers(*TIERS)
compute_tier = on_tiers("cuda", "webgpu", "cpu")
"""The tiers that take every parallel kernel."""
compute_gpu = on_tiers(*COMPUTE_GPUS)
cuda = on_tiers("cuda")
webgpu = on_tiers("webgpu")
webgl2 = on_tiers("webgl2")
cpu = on_tiers("cpu")


@pytest.fixture(params=DRAWING_TIERS)
def canvas_on(request):
    """Makes canvases on each tier in turn. Unlike under `tier`, WebGL2 may decline nothing."""
    require(request.param)
    return lambda width, height: td.Canvas(width, height, tier=request.param)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """WebGL2 takes few kinds of kernel, so under `tier` a reasoned refusal is a right answer from it."""
    try:
        return (yield)
    except td.TierError as error:
        if item.funcargs.get("tier") != "webgl2" or "shader compiler" in error.reasons.get("webgl2", ""):
            raise


@pytest.fixture(autouse=True)
def leaves_no_error_behind():
    """An error that nothing raised would surface in some later test."""
    yield
    td.wait()


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the tests in tests/slow.txt")
    parser.addoption(
        "--sample", metavar="FILE", help="run a sample of the tests, as in tools/ports/arm64.txt"
    )


def sampled(path):
    """Returns whether to run a test. The last line that starts its id decides, and the id's hash draws."""
    lines = (line.partition("#")[0].split() for line in path.read_text(encoding="utf-8").splitlines())
    rates = [(prefix, int(percent)) for percent, prefix in filter(None, lines)]

    def is_chosen(name):
        percent = next((percent for prefix, percent in reversed(rates) if name.startswith(prefix)), 0)
        return zlib.crc32(name.encode()) % 100 < percent

    return is_chosen


def pytest_collection_modifyitems(config, items):
    def keep(is_wanted):
        config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item.nodeid)])
        items[:] = [item for item in items if is_wanted(item.nodeid)]

    if config.getoption("--quick"):
        slow = set((config.rootpath / "tests" / "slow.txt").read_text(encoding="utf-8").splitlines())
        keep(lambda name: name not in slow)
    if sample := config.getoption("--sample"):
        keep(sampled(config.invocation_params.dir / sample))


def pytest_terminal_summary(terminalreporter):
    for adapter in td.adapters():
        terminalreporter.line(f"{'tested' if adapter.available else 'SKIPPED'} {adapter}")
