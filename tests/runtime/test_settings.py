"""Which tier a call takes: `configure`, `using`, the environment, and refusals."""

import asyncio
import contextlib
import itertools
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import treadle as td
from tests.conftest import TIERS, require
from tests.processes import run_script
from tests.samples import add, ramp, same, shift, total
from treadle import Array, f32, f64
from treadle.runtime.settings import current

PRINT_TIER = """
    @td.kernel
    def clear(x: Array[f32]) -> None:
        for i in range(len(x)):
            x[i] = 0.0

    def show():
        try:
            with td.trace() as report:
                clear(np.ones(3, np.float32))
            print(report.tier)
        except (ValueError, td.TierError) as error:
            print(type(error).__name__, error)

    show()
"""


@pytest.fixture(autouse=True)
def restores_the_defaults():
    yield
    td.configure(prefer=None, limits=None)


def tier_of(kernel=shift, *args):
    with td.trace() as report:
        kernel(*args or (td.zeros(3), 1.0))
    return report.tier


def default_tier():
    return next(each.tier for each in td.adapters() if each.available and not each.software)


def test_the_default_order_puts_software_adapters_after_the_cpu():
    assert tier_of() == default_tier()


@pytest.mark.parametrize("name", TIERS)
def test_configure_holds_for_every_thread_until_it_is_restored(name):
    require(name)
    td.configure(prefer=[name, "cpu"])
    td.configure(limits={"storage_buffers": 8})
    with ThreadPoolExecutor(1) as pool:
        assert tier_of() == pool.submit(tier_of).result() == name
    td.configure(prefer=None)
    assert tier_of() == default_tier()


def test_using_nests_and_outranks_configure(webgpu):
    td.configure(prefer=["cpu"])
    assert tier_of() == "webgpu"
    with pytest.raises(KeyError), td.using(prefer=["cpu"]):
        with td.using(limits={"storage_buffers": 8}):
            assert tier_of() == "cpu"
        with td.using(prefer=None):
            assert tier_of() == default_tier()
        raise KeyError
    assert tier_of() == "webgpu"


def test_using_belongs_to_one_thread(webgpu):
    td.configure(prefer=["cpu"])
    with ThreadPoolExecutor(1) as pool:
        assert (tier_of(), pool.submit(tier_of).result()) == ("webgpu", "cpu")


def test_using_belongs_to_one_task(webgpu):
    async def task(name):
        with td.using(prefer=[name]):
            await asyncio.sleep(0)
            found = tier_of()
            await asyncio.sleep(0)
            return found

    async def main():
        return await asyncio.gather(task("cpu"), task("webgpu"), task("cpu"))

    assert asyncio.run(main()) == ["cpu", "webgpu", "cpu"]


def test_a_call_goes_down_the_list(webgl2):
    with td.using(prefer=["webgl2", "cpu"]):
        assert (tier_of(), tier_of(total, ramp(3))) == ("webgl2", "cpu")


def test_when_all_decline_each_gives_its_reason():
    @td.kernel
    def running(x: Array[f32]) -> None:
        for i in range(1, len(x)):
            x[i] += x[i - 1]

    x = ramp(4)
    gpus = td.using(prefer=["webgpu", "webgl2"])
    with gpus, pytest.warns(td.SequentialWarning), pytest.raises(td.TierError, match="running") as caught:
        running(x)
    error = caught.value
    assert isinstance(error, RuntimeError) and list(error.reasons) == ["webgpu", "webgl2"]
    assert all(reason and reason in str(error) for reason in error.reasons.values())
    assert pickle.loads(pickle.dumps(error)).reasons == error.reasons
    same(x, ramp(4))
    assert tier_of(running, x) == "cpu"
    same(x, np.cumsum(ramp(4)))


@td.kernel
def halve(x: Array[f64]) -> None:
    for i in range(len(x)):
        x[i] /= 2


@pytest.mark.parametrize(
    ("limits", "kernel", "make", "reason"),
    [
        ({"f64": False}, halve, lambda: [np.ones(3)], "f64"),
        ({"binding_bytes": 1024}, shift, lambda: [td.zeros(1000), 1.0], "`x` takes 4,000 bytes"),
        ({"storage_buffers": 2}, add, lambda: [td.zeros(3) for _ in range(3)], "buffers"),
    ],
)
def test_a_lowered_limit_makes_webgpu_decline(webgpu, limits, kernel, make, reason):
    assert tier_of(kernel, *make()) == "webgpu"
    with td.using(limits=limits):
        with pytest.raises(td.TierError, match=reason):
            kernel(*make())
        with td.using(prefer=["webgpu", "cpu"]):
            assert tier_of(kernel, *make()) == "cpu"
    assert tier_of(kernel, *make()) == "webgpu"


@pytest.mark.parametrize("size", [1, 24, 32, 100])
def test_the_workgroup_size_changes_no_bit(compute_gpu, size):
    x = np.random.default_rng(0).random(10_001, np.float32)
    with td.using(limits={"workgroup_size": size}), td.trace() as report:
        limited = total(x)
    assert report.groups[0].workgroup <= size
    with td.using(prefer=["cpu"]):
        assert limited == total(x)


@pytest.mark.parametrize(
    ("settings", "error", "text"),
    [
        ({"prefer": ["metal"]}, ValueError, "cuda, webgpu, webgl2, cpu"),
        ({"cuda_device": -1}, ValueError, "counted from 0"),
        ({"cuda_device": "cuda:0"}, TypeError, "such as 0"),
        ({"prefer": []}, ValueError, "None"),
        ({"prefer": 3}, TypeError, "list"),
        ({"prefer": {"cpu", "webgpu"}}, TypeError, "list"),
        ({"prefer": ["webgl2"], "limits": {"buffers": 8}}, ValueError, "storage_buffers"),
        ({"limits": {"storage_buffers": 0}}, ValueError, "positive"),
        ({"limits": {"storage_buffers": 2.5}}, ValueError, "positive"),
        ({"limits": 8}, TypeError, "dict"),
        ({"tier": "cpu"}, TypeError, "tier"),
    ],
)
def test_a_wrong_setting_changes_nothing(settings, error, text):
    for function in (td.configure, td.using):
        with pytest.raises(error, match=text):
            function(**settings)
    assert tier_of() == default_tier()


def test_the_environment_sets_the_default(tier, tmp_path):
    script = PRINT_TIER + '    td.configure(prefer=["cpu"]); show(); td.configure(prefer=None); show()'
    printed = run_script(tmp_path, script, TREADLE_PREFER=f" {tier.upper()}, cpu").stdout
    assert printed.split() == [tier, "cpu", tier]


def test_a_wrong_tier_in_the_environment_is_named(tmp_path):
    printed = run_script(tmp_path, PRINT_TIER, TREADLE_PREFER="gpu").stdout
    assert printed.startswith("ValueError TREADLE_PREFER names the unknown tier 'gpu'")


def test_the_cpu_tier_loads_no_graphics_library(tmp_path):
    script = PRINT_TIER + '    import sys; print(*{"wgpu", "moderngl"} & set(sys.modules))'
    assert run_script(tmp_path, script, TREADLE_PREFER="cpu").stdout.split() == ["cpu"]


@pytest.mark.skipif(sys.platform != "linux", reason="it hides the drivers as Linux's loaders allow")
def test_a_machine_with_no_graphics_driver_quietly_uses_the_cpu(tmp_path):
    loaders = ["VK_ICD_FILENAMES", "VK_DRIVER_FILES", "__EGL_VENDOR_LIBRARY_FILENAMES"]
    hidden = dict.fromkeys(loaders, tmp_path / "none.json") | {
        "DISPLAY": "",
        "WAYLAND_DISPLAY": "",
        "CUDA_VISIBLE_DEVICES": "",
    }
    script = PRINT_TIER + '    td.configure(prefer=["webgpu", "webgl2"]); show(); print(*td.adapters())'
    done = run_script(tmp_path, script, **hidden)
    assert done.stdout.startswith("cpu\nTierError")
    assert done.stdout.count("install") >= 4
    assert done.stderr == ""


@pytest.mark.parametrize("moment", range(12))
def test_ctrl_c_never_leaves_a_blocks_settings_in_force(moment):
    """Python raises KeyboardInterrupt as a function starts, or as a built-in one returns."""
    before, block, events = current(), td.using(fusion=False), itertools.count()

    def interrupt(frame, event, argument):
        if event in ("call", "c_return") and next(events) == moment:
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        sys.setprofile(interrupt)
        try:
            with block:
                pass
        finally:
            sys.setprofile(None)
    del block
    assert current() is before
