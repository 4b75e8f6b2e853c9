"""Pages that `treadle.web.build` writes, in a real browser."""

import dataclasses
import io
import itertools
import json
import math
import random
import runpy

import numpy as np
import pytest
import scipy.sparse
from PIL import Image

import treadle as td
from tests.browsers import page_on
from tests.fuzzing import load, oracle
from tests.fuzzing.programs import Program
from tests.processes import ROOT
from tests.render import test_attributes, test_depth
from tests.samples import inner, norm2, saxpy, xpby
from treadle import Array, f32, f64, i32, linalg, vec2, vec4
from treadle.web import build

OPEN = """async folder => {
  await window.plan?.destroy();
  window.device ??= await (await navigator.gpu.requestAdapter()).requestDevice();
  window.plan = null;
  window.plan = await (await import(`./${folder}/treadle.js`)).load({device});
}"""
PLAIN = """const plain = value => ArrayBuffer.isView(value) ? Array.from(value)
  : Array.isArray(value) ? value.map(plain)
  : value && typeof value === "object"
    ? Object.fromEntries(Object.entries(value).map(([key, part]) => [key, plain(part)])) : value;"""


class Site:
    def __init__(self, folder, page):
        self.folder, self.page, self._numbers = folder, page, itertools.count()

    def built(self, plan):
        name = f"plan{next(self._numbers)}"
        build(plan, self.folder / name)
        return name

    def load(self, program, *args):
        """It is then `plan` in the page."""
        with td.using(prefer=["cpu", "webgpu"]):
            self.page.evaluate(OPEN, self.built(program.plan(*args)))

    def visit(self, plan, script=""):
        page = self.page.context.browser.new_page()
        page.add_init_script(script)
        page.goto(f"{self.page.url}{self.built(plan)}/")
        return page

    def value(self, expression, given=None):
        return self.page.evaluate(f"async given => {{ {PLAIN} return plain(await ({expression})); }}", given)

    def failure(self, expression):
        described = "error => ({...error, name: error.name, message: error.message})"
        return self.value(f"(async () => {expression})().then(() => null, {described})")

    def pixels(self, canvas):
        data = np.array(self.value("plan.pixels()"), np.uint8)
        return data.reshape(canvas.height, canvas.width, 4)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    with page_on(folder) as page:
        yield Site(folder, page)


def bits(values):
    return np.asarray(values, np.float32).view(np.uint32).tolist()


def randoms(count, seed=0):
    return np.random.default_rng(seed).standard_normal(count, np.float32)


@td.program
def cg(a, b: Array[f32], x: Array[f32], tol: f32, lowering):
    r, p, q = td.copy(b), td.copy(b), td.zeros_like(b)
    rr = norm2(r)
    steps = 0
    for _ in td.loop(lambda: td.sqrt(rr) > tol, max_iterations=100_000, lowering=lowering):
        linalg.spmv(a, p, q)
        alpha = rr / inner(p, q)
        saxpy(alpha, p, x)
        saxpy(-alpha, q, r)
        new_rr = norm2(r)
        xpby(r, new_rr / rr, p)
        rr = new_rr
        steps += 1
    return rr, steps


@pytest.mark.parametrize("lowering", ["unroll", "dynamic"])
def test_conjugate_gradient_has_the_bits_of_the_cpu_tier(site, lowering):
    n = 1500
    a = linalg.csr(scipy.sparse.diags([-1.0, 2.05, -1.0], [-1, 0, 1], (n, n), dtype=np.float32))
    site.load(cg, a, randoms(n), np.zeros(n, np.float32), 1e-3, lowering)
    for b, tol, call in [
        (randoms(n), 1e-3, "plan.run()"),
        (randoms(n, 1), 0.5, "plan.run({b: given, x: new Float32Array(given.length), tol: 0.5})"),
    ]:
        with td.using(prefer=["cpu"]):
            rr, steps = cg(a, b, x := np.zeros(n, np.float32), tol, lowering)
        found = site.value(call, b.tolist())
        assert (bits(found[0]), found[1]) == (bits(float(rr)), int(steps))
        assert int(steps) > 10
        assert bits(site.value("plan.read('x')")) == bits(x)
    assert 0 < site.value("plan.peeks") < 10


@td.program
def operations(x: Array[f32], k: Array[i32], small: Array[td.u8], least: f32):
    kept = td.compact(x, lambda v, least: v > least, args=(least,))
    return {
        "sorted": td.sort_by(x, key=small),
        "scanned": td.exclusive_scan(k),
        "kept": kept,
        "count": kept.count,
        "largest": td.max(kept),
        "bins": td.histogram(k, 50),
    }


def test_operations_are_right(site):
    """The keys are bytes, since a software adapter takes seconds to compile each pass of a sort."""
    x, k = randoms(20_011), np.random.default_rng(2).integers(0, 50, 20_011, np.int32)
    site.load(operations, x, k, k.astype(np.uint8), 0.0)
    found = site.value("plan.run({least: 0.5})")
    assert bits(found["sorted"]) == bits(x[np.argsort(k, kind="stable")])
    assert found["scanned"] == (np.cumsum(k) - k).tolist()
    assert bits(found["kept"]) == bits(x[x > 0.5])
    assert (found["count"], found["largest"]) == ((x > 0.5).sum(), x.max())
    assert found["bins"] == np.bincount(k).tolist()


@pytest.mark.parametrize("seed", range(3))
def test_random_programs_give_the_bits_of_numpy(site, seed):
    source = Program(random.Random(seed), may_fail=False).case().source
    module = load(source, {})
    site.load(module["program"], *module["arguments0"]())
    expected = oracle.outcomes(source)["trial0"].values()
    for found, wanted in zip(site.value("plan.run()"), expected, strict=True):
        np.testing.assert_array_equal(np.asarray(found, np.float32), wanted)


@td.program
def tally(arrays, total: f32):
    for _ in td.loop(lambda: total < 100.0, max_iterations=9):
        if total > 0.0:
            for array in arrays:
                total += array[0]
    return total


def test_scalar_code_may_use_more_arrays_than_one_shader_binds(site):
    site.load(tally, [np.full(2, k, np.float32) for k in range(10)], 1.0)
    assert site.value("Promise.all([plan.run(), plan.run({total: -1})])") == [1 + 3 * 45, -1]


@td.kernel
def maths(x: Array[f32], out: Array[vec4]) -> None:
    for i in range(len(out)):
        v = x[i]
        out[i] = vec4(math.exp(v) / v, math.sin(40.0 * v), math.sqrt(abs(v)) * v + v, td.fma(v, v, -v))


@td.program
def evaluate(x: Array[f32], nothing: Array[f32]):
    total = td.arena().allocate("total", f32)
    total.assign(total + norm2(x) + norm2(nothing))
    maths(x, out := td.zeros(len(x), vec4))
    return out, total, td.copy(nothing)


def test_maths_slots_and_empty_arrays_have_the_bits_of_the_cpu_tier(site, cpu):
    args = randoms(3001), np.zeros(0, np.float32)
    site.load(evaluate, *args)
    for _ in range(2):
        for found, wanted in zip(site.value("plan.run()"), evaluate(*args), strict=True):
            assert bits(np.ravel(found)) == bits(np.ravel(wanted))


@td.compute(workgroup_size=64)
def halve_until_small(x: Array[f32], rounds: Array[i32]) -> None:
    tile, own = td.shared(f32, 64), td.local_id().x
    tile[own] = x[td.global_id().x]
    td.barrier()
    while tile[0] > 1.0:
        td.barrier()
        tile[own] *= 0.5
        if own == 0:
            rounds[td.group_id().x] += 1
        td.barrier()
    x[td.global_id().x] = tile[63 - own]


@td.program
def entries(x: Array[f32], rounds: Array[i32], groups: i32):
    if td.sum(x) > 0.0:
        halve_until_small.dispatch(groups, x, rounds)


def test_barriers_may_depend_on_shared_memory_and_on_scalars(site):
    x = np.arange(5, 197, dtype=np.float32)
    site.load(entries, x, np.zeros(3, np.int32), 3)
    assert site.value("plan.run({groups: 2})") is None
    assert site.value("plan.read('rounds')") == [3, 7, 0]
    assert site.value("plan.read('x')") == [*x[63::-1] / 8, *x[127:63:-1] / 128, *x[128:]]


@td.kernel
def gather(x: Array[f32], index: Array[i32], out: Array[f32]) -> None:
    for i in range(len(out)):
        assert index[i] != 77
        out[i] = x[index[i]]


@td.program
def gathered(x: Array[f32], index: Array[i32]):
    out = td.zeros(len(index), f32)
    gather(x, index, out)
    return out


def test_a_failure_is_thrown_with_its_line_and_later_runs_work(site):
    site.load(gathered, np.arange(3, dtype=np.float32), np.array([0, 3], np.int32))
    first = gather.py_func.__code__.co_firstlineno
    error = site.failure("plan.run()")
    assert (error["name"], error["kernel"], error["line"]) == ("IndexError", "gather", first + 4)
    assert 'File "test_web.py"' in error["message"]
    assert "x[index[i]]" in error["message"]
    error = site.failure("plan.step({index: [77, 0]})")
    assert (error["name"], error["line"]) == ("AssertionError", first + 3)
    assert site.value("Promise.all([plan.run({index: [2, -2]}), plan.run({index: [0, 2]})])") == [
        [2, 1],
        [0, 2],
    ]


@td.struct
class Wind:
    push: vec2
    is_on: bool


@dataclasses.dataclass
class Flock:
    places: td.Resident
    picked: td.AppendList


@td.kernel
def blow(wind: Wind, places: Array[vec2], picked: td.AppendList[i32], edge: Array[f32]) -> vec2:
    picked.reset()
    for i in td.unordered(len(places)):
        if wind.is_on:
            places[i] += wind.push
        if places[i].x > edge[0]:
            picked.append(i)
    return places[0]


EDGE = td.resident([2.5], f32)


@td.program
def drift(flock, wind: Wind, times: i32, label):
    first = None
    for _ in range(times):
        first = blow(wind, flock.places, flock.picked, EDGE)
    return first, label, flock.picked.count > 1


def load_drift(site):
    flock = Flock(td.resident([[0, 0], [1, 0], [2, 0]], f32), td.append_list(i32, 8))
    site.load(drift, flock, Wind(vec2(0.5, 1.0), True), 2, "text")


def test_arguments_keep_their_structure_and_their_state(site):
    load_drift(site)
    assert site.value("plan.run()") == [[1, 2], "text", False]
    assert site.value("plan.read('flock')") == {"places": [1, 2, 2, 2, 3, 2], "picked": [2]}
    assert site.value("plan.run({wind: {push: [0.5, -1]}})") == [[2, 0], "text", True]
    assert sorted(site.value("plan.read('flock', 'picked')")) == [1, 2]
    assert site.value("plan.run({wind: {is_on: false}, flock: {places: [[9, 8], [0, 0], [0, 0]]}})")[0] == [
        9,
        8,
    ]
    site.value("plan.reset()")
    assert site.value("plan.read('wind')") == {"push": [0.5, 1], "is_on": True}
    assert site.value("plan.read('flock')") == {"places": [0, 0, 1, 0, 2, 0], "picked": []}


def test_wrong_inputs_are_refused_and_change_nothing(site):
    load_drift(site)
    for given, name, words in [
        ("{nothing: 1}", "TypeError", "flock, wind, times, label"),
        ("{times: 3}", "RangeError", "recorded for `times` = 2"),
        ("{times: 2.5}", "RangeError", "cannot hold 2.5"),
        ("{label: 'other'}", "TypeError", "compiled in"),
        ("{wind: {is_on: false, push: [1]}}", "TypeError", "`wind.push` takes a list of 2"),
        ("{wind: {push: ['1', 2]}}", "TypeError", "`wind.push.0` takes float32"),
        ("{flock: {places: [1, 2]}}", "RangeError", "takes 6 values, but got 2"),
        ("{flock: {places: new Int32Array(6)}}", "TypeError", "takes a Float32Array"),
    ]:
        error = site.failure(f"plan.set({given})")
        assert (error["name"], words in error["message"]) == (name, True), error
    assert site.value("plan.run()")[0] == [1, 2]
    assert "draws on 0" in site.failure("plan.pixels()")["message"]
    assert "destroyed" in site.failure("{ plan.destroy(); await plan.run(); }")["message"]


@td.fragment
def shade(at: vec2, field: Array[f32], gain: f32) -> vec4:
    return vec4(field[i32(at.x)] * gain, at.y / 255.0, 0.25, 1.0)


@td.vertex
def place(corner: vec2, instance: i32, xs: Array[f32], y: f32):
    return vec4(corner.x * 0.125 + xs[instance], corner.y * 0.25 + y, 0.0, 1.0), 0.2


@td.fragment
def tint(red: f32) -> vec4:
    return vec4(red, 0.0, 0.4, 1.0)


SQUARE = td.Mesh([[-1, -1], [1, -1], [1, 1], [-1, 1]], [0, 1, 2, 0, 2, 3])


@td.program
def scene(canvas, field: Array[f32], xs: Array[f32], gain: f32):
    canvas.clear((0.0, 0.2, 0.0))
    if gain > 0.0:
        shade.draw(canvas, field, gain / td.max(field))
    chosen = td.compact(xs, lambda x: x < 0.6)
    for row in td.loop(max_iterations=2):
        y = row.astype(f32) - 0.5
        td.draw(
            canvas, place, tint, mesh=SQUARE, instances=chosen.count, blend="add", args={"xs": chosen, "y": y}
        )
    td.draw(canvas, place, tint, instances=1, args={"xs": xs, "y": gain * 0.0})


def test_draws_match_the_cpu_tier(site):
    field, xs = np.arange(32, dtype=np.float32), np.array([-0.75, 0.75, 0.0, 0.5], np.float32)
    site.load(scene, td.Canvas(32, 16), field, xs, 1.0)
    for gain in (1.0, 0.5, -1.0):
        with td.using(prefer=["cpu"]):
            scene(canvas := td.Canvas(32, 16, tier="cpu"), field, xs, gain)
        site.value("plan.step({gain: given})", gain)
        np.testing.assert_array_equal(site.pixels(canvas), canvas.read())


def test_a_page_tests_depths_and_takes_attributes(site):
    @td.program
    def frame(canvas, z: f32, background: Array[td.vec4]):
        test_depth.two_sheets(canvas, z, background)
        td.draw(
            canvas,
            test_attributes.as_struct,
            test_attributes.from_struct,
            mesh,
            args={"gain": 1.0},
            depth=True,
        )

    corners = td.resident(np.float32([[-1, -1, 0.5], [1, -1, 0.5], [-1, 1, 0.5]]))
    mesh = td.Mesh(corners, td.resident(np.arange(3)), {"tint": np.ones((3, 3)), "glow": np.ones(3)})
    site.load(frame, td.Canvas(8, 7), 0.3, background := np.zeros((1, 4), np.float32))
    for z in (0.3, 0.6, 0.9):
        frame(canvas := td.Canvas(8, 7, tier="cpu"), z, background)
        site.value("plan.step({z: given})", z)
        site.value("(plan.set({z: 0.1}), plan.preview())")
        np.testing.assert_array_equal(site.pixels(canvas), canvas.read())


@td.program
def overreach(canvas, field: Array[f32], xs: Array[f32], instances: i32, is_shaded: bool):
    td.draw(canvas, place, tint, instances=instances, args={"xs": xs, "y": 0.0})
    if is_shaded:
        shade.draw(canvas, field, 1.0)


def test_a_draw_reports_the_earliest_failure(site):
    site.load(overreach, td.Canvas(8, 8), np.ones(4, np.float32), np.zeros(2, np.float32), 2, False)
    assert site.failure("plan.run()") is None
    assert "field[i32(at.x)]" in site.failure("plan.run({is_shaded: true})")["message"]
    assert "xs[instance]" in site.failure("plan.run({instances: 3})")["message"]
    assert site.failure("plan.animate(document.createElement('canvas')).done")["name"] == "IndexError"


def await_frames(page):
    """Until at least one whole frame has begun and ended."""
    status = "document.getElementById('status').textContent"
    page.get_by_role("status").get_by_text("Frame").wait_for(timeout=120_000)
    page.wait_for_function(f"now => {status}.slice(6) - now > 1", arg=page.evaluate(f"+{status}.slice(6)"))


def screenshot(page):
    return np.asarray(Image.open(io.BytesIO(page.locator("canvas").screenshot())).convert("RGB"))


@td.program
def fade(canvas, field: Array[f32], gain: f32):
    shade.draw(canvas, field, gain)


@pytest.mark.parametrize("is_software", ["true", "false"])
def test_the_page_shows_the_canvas_and_follows_its_fields(site, is_software):
    claim = f"Object.defineProperty(GPUAdapterInfo.prototype, 'isFallbackAdapter', {{value: {is_software}}})"
    page = site.visit(fade.plan(td.Canvas(64, 48), np.ones(64, np.float32), 1.0), claim)
    await_frames(page)
    page.get_by_label("gain").fill("0.2")
    page.keyboard.press("Enter")
    await_frames(page)
    page.get_by_role("button", name="Pause").click()
    page.get_by_role("button", name="Play").wait_for()
    assert screenshot(page)[10, 30].tolist() == [51, 10, 64]
    page.close()


@td.program
def ticking(canvas, field: Array[f32], clock: Array[f32], gain: f32):
    clock.fill(clock[0] + 1)
    shade.draw(canvas, field, gain)


@pytest.mark.parametrize("is_software", ["true", "false"])
def test_a_paused_page_redraws_after_an_edit_or_a_reset_and_does_not_advance(site, is_software):
    claim = f"Object.defineProperty(GPUAdapterInfo.prototype, 'isFallbackAdapter', {{value: {is_software}}})"
    page = site.visit(ticking.plan(td.Canvas(64, 48), np.ones(64, np.float32), td.zeros(1), 1.0), claim)

    def clock_and_red():
        return page.evaluate("plan.read('clock').then(clock => clock[0])"), screenshot(page)[10, 30, 0]

    await_frames(page)
    page.get_by_role("button", name="Pause").click()
    page.get_by_role("button", name="Play").wait_for()
    ticks, red = clock_and_red()
    assert (ticks > 0, red) == (True, 255)
    page.get_by_label("gain").fill("0.2")
    page.keyboard.press("Enter")
    assert clock_and_red() == (ticks, 51)
    page.get_by_role("button", name="Reset").click()
    assert clock_and_red() == (0, 255)
    assert (page.get_by_label("gain").input_value(), page.inner_text("#error")) == ("1", "")
    page.close()


def test_the_particle_example_draws(site):
    with td.using(prefer=["cpu"]):
        page = site.visit(runpy.run_path(str(ROOT / "examples" / "particles.py"))["plan"](20_000))
    await_frames(page)
    page.get_by_role("button", name="Pause").click()
    page.get_by_role("button", name="Play").wait_for()
    paused = screenshot(page)
    left, right = (half[half.max(axis=2) > 200].mean(axis=0) for half in np.hsplit(paused, 2))
    assert left[0] > left[2], "the left jet is red"
    assert right[2] > right[0], "the right jet is blue"
    page.evaluate("plan.animate(document.querySelector('canvas'), {frames: 2}).done")
    assert (screenshot(page) != paused).any()
    assert not page.inner_text("#error")
    page.close()


@pytest.mark.parametrize("name", ["mpm", "sph"])
def test_a_simulation_on_a_page_has_the_bits_of_the_cpu_tier(site, name):
    example = runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    canvas, state = td.Canvas(*example["SIZE"], tier="cpu"), example["start"](600)
    site.load(example["frame"], td.Canvas(*example["SIZE"]), *state)
    for _ in range(2):
        site.value("plan.step()")
        with td.using(prefer=["cpu"]):
            example["frame"](canvas, *state)
    name = {"mpm": "points", "sph": "x"}[name]
    found = site.value("plan.read(given).then(data => [...new Uint8Array(data.buffer)])", name)
    assert bytes(found) == state[0].read().tobytes()
    assert (np.abs(site.pixels(canvas).astype(int) - canvas.read()) > 2).mean() < 0.002


def test_names_stay_text(site):
    markup = "</script><img src=x onerror='window.injected=1'>"

    def named(x: Array[f32]):
        return {markup: td.sum(x), "__proto__": markup}

    named.__name__ = markup
    page = site.visit(td.program(named).plan(np.ones(3, np.float32)))
    page.get_by_text("Ran in").wait_for()
    assert page.title() == page.inner_text("h1") == markup
    assert f"result = {{{markup}: 3, __proto__: {markup}}}" in page.inner_text("#output")
    assert page.locator("img").count() == 0
    page.close()


def test_a_browser_without_webgpu_is_told_so(site):
    plan = gathered.plan(np.ones(3, np.float32), np.zeros(2, np.int32))
    page = site.visit(plan, "delete Navigator.prototype.gpu")
    page.get_by_role("alert").get_by_text("This browser has no WebGPU").wait_for()
    assert all(x in page.inner_text("#error") for x in ("no CPU fallback", "Chrome", "Firefox", "Safari"))
    page.close()


@td.kernel
def wide(x: Array[f64]) -> None:
    for i in range(len(x)):
        x[i] *= 0.5


@td.kernel
def running(x: Array[f32]) -> None:
    for i in range(1, len(x)):
        x[i] += x[i - 1]


@td.kernel
def crowded(
    a: Array[f32],
    b: Array[f32],
    c: Array[f32],
    d: Array[f32],
    e: Array[f32],
    f: Array[f32],
    g: Array[f32],
    h: Array[f32],
    out: Array[f32],
) -> None:
    for i in range(len(out)):
        out[i] = a[i] + b[i] + c[i] + d[i] + e[i] + f[i] + g[i] + h[i]


@td.program
def calling(kernel, *args):
    kernel(*args)


@td.program
def wide_number(scale: f64):
    return scale > 1.0


@pytest.mark.filterwarnings("ignore::treadle.SequentialWarning")
@pytest.mark.parametrize(
    ("program", "args", "words"),
    [
        (calling, (wide, np.ones(4)), "kernel `wide`.*f64"),
        (calling, (running, np.ones(4, np.float32)), "kernel `running`.*must run in order"),
        (calling, (crowded, *np.ones((9, 4), np.float32)), "kernel `crowded`.*9 storage buffers"),
        (calling, (td.inclusive_scan, np.ones(4)), "inclusive_scan.*f64"),
        (wide_number, (2.0,), "program `wide_number`.*f64"),
        (fade, (td.Canvas(9000, 1), np.ones(4, np.float32), 1.0), "draw of `shade`.*8,192"),
    ],
)
def test_what_has_no_webgpu_form_fails_the_build_by_name(cpu, tmp_path, program, args, words):
    with pytest.raises(td.TierError, match=f"(?s){words}"):
        build(program.plan(*args), tmp_path / "site")
    assert not (tmp_path / "site").exists()


def test_a_build_is_the_same_whichever_tier_made_the_plan(compute_tier, tmp_path):
    args = np.ones(3, np.float32), np.zeros(2, np.int32)
    assert build(gathered.plan(*args), tmp_path / "one") == tmp_path / "one" / "index.html"
    with td.using(prefer=["cpu"]):
        build(gathered.plan(*args), tmp_path / "other")
    one, other = (json.loads((tmp_path / name / "plan.json").read_text()) for name in ("one", "other"))
    assert one == other
    with pytest.raises(TypeError, match="expected a plan"):
        build(gathered, tmp_path)
